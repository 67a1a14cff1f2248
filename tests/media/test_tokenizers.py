"""Hugging Face's tokenizers, against what they give when they are called on a batch."""

import collections
import pickle

import keras
import numpy as np
import pandas as pd
import pytest
import tokenizers
import transformers

import keras_stream as ks
from keras_stream.media.tokens.tokenizers import Tokenizer
from keras_stream.sources.text import corpus
from tests.support.helpers import ORDERED
from tests.support.tables import whole

TEXTS = ["a [SEP] b a b </s> a", "b", "", "A b c"]
FRAME = pd.DataFrame({"text": TEXTS, "n": range(4)})
WORDS = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]", "a", "b", "[", "]", "sep"]
VOCABULARY = {word: number for number, word in enumerate(WORDS)}


def bert(**settings):
    return transformers.BertTokenizer(VOCABULARY, **settings)


def translator(**settings):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "▁", "a", "b"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    languages = {"src_lang": "eng_Latn", "tgt_lang": "fra_Latn"}
    return transformers.NllbTokenizer(vocabulary, [], **languages, **settings)


def word_pieces():
    return tokenizers.BertWordPieceTokenizer(VOCABULARY)


def ids_and_mask(seq):
    x = seq[0][0]
    return x["token_ids"].tolist(), x["padding_mask"].astype(int).tolist()


def table(tokenizer, *columns, **options):
    columns = columns or ["text"]
    return ks.TableSequence(FRAME, *columns, tokenizer=tokenizer, **{**ORDERED, **options})


@pytest.mark.parametrize("make", [bert, translator, transformers.ByT5Tokenizer])
@pytest.mark.parametrize("length", [None, 6])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"model_max_length": 4, "truncation_side": "left"},
        {"split_special_tokens": True, "padding_side": "left"},
    ],
)
def test_a_tokenizer_of_transformers_keeps_its_settings(make, length, settings):
    tokenizer = make(**settings)
    seq = table(tokenizer, sequence_length=length, padding_mask=True)
    padding = "max_length" if length else True
    theirs = tokenizer(TEXTS, truncation=True, max_length=length, padding=padding)
    assert ids_and_mask(seq) == (theirs["input_ids"], theirs["attention_mask"])
    on_a_worker = pickle.loads(pickle.dumps(Tokenizer(tokenizer)))
    assert on_a_worker(TEXTS[0]).tolist() == tokenizer(TEXTS[0], truncation=True)["input_ids"]


def test_labels_are_read_in_the_target_language():
    tokenizer, frame = translator(), pd.DataFrame({"en": ["a b"], "fr": ["b a"]})
    both = {"en": tokenizer, "fr": tokenizer}
    x, y = ks.TableSequence(frame, "en", "fr", tokenizer=both, **ORDERED)[0]
    theirs = tokenizer(["a b"], text_target=["b a"])
    assert (x.tolist(), y.tolist()) == (theirs["input_ids"], theirs["labels"])
    assert x[0, 0] != y[0, 0]


@pytest.mark.parametrize("is_ready_made", [True, False])
@pytest.mark.parametrize(
    "padding", [{}, {"direction": "left"}, {"length": 7}, {"pad_to_multiple_of": 4}]
)
def test_a_tokenizer_of_the_tokenizers_library_keeps_its_settings(is_ready_made, padding):
    tokenizer = word_pieces()
    if is_ready_made:
        tokenizer.enable_truncation(5)
    else:
        tokenizer = tokenizers.Tokenizer.from_str(tokenizer.to_str())
        tokenizer.enable_truncation(5, direction="left")
    tokenizer.enable_padding(pad_id=3, **padding)
    theirs = tokenizer.encode_batch(TEXTS)
    expected = [row.ids for row in theirs], [row.attention_mask for row in theirs]
    assert ids_and_mask(table(tokenizer, padding_mask=True)) == expected


@pytest.mark.parametrize(
    "way", ["folder", "records", "cache", "transform", "buckets", "concat", "zip", "worker"]
)
def test_left_padding_holds_however_a_batch_is_made(tmp_path, way):
    tokenizer = bert(padding_side="left")
    options = {"tokenizer": tokenizer, "padding_mask": True, **ORDERED}
    theirs = tokenizer(TEXTS, padding=True)
    if way == "folder":
        for number, text in enumerate(TEXTS):
            (tmp_path / f"{number}.txt").write_text(text)
        seq = ks.TextFolderSequence(tmp_path, labels=None, **options)
    elif way == "records":
        shards = ks.write_tfrecords([{"text": text} for text in TEXTS], tmp_path / "shards")
        seq = ks.TFRecordSequence(shards, "text", **options)
    elif way == "concat":
        halves = [ks.TableSequence(half, "text", **options) for half in (FRAME[:2], FRAME[2:])]
        seq = ks.concat(halves, **ORDERED)
    else:
        options |= {
            "cache": {"cache": tmp_path / "cache"},
            "transform": {"transform": lambda x, y: (x, y)},
            "buckets": {"buckets": [12]},
            "worker": {"workers": 1},
        }.get(way, {})
        seq = ks.TableSequence(FRAME, "text", **options)
    if way == "zip":
        seq = ks.ZipSequence(seq, seq, batch_transform=lambda x, y: (x[0], y), **ORDERED)
    with seq:
        for _ in range(2):
            assert ids_and_mask(seq) == (theirs["input_ids"], theirs["attention_mask"])


def test_labels_for_each_token_stay_with_their_tokens():
    frame = pd.DataFrame({"text": ["a", "a b b"], "tags": [[0, 1, 0], [0, 1, 2, 2, 0]]})
    seq = ks.TableSequence(frame, "text", "tags", tokenizer=bert(padding_side="left"), **ORDERED)
    assert [part[0].tolist() for part in seq[0]] == [[3, 3, 1, 5, 2], [-1, -1, 0, 1, 0]]
    shifted = table(bert(padding_side="left"), transform=lambda ids, _: (ids[:-1], ids[1:]))
    assert [part[1, -3:].tolist() for part in shifted[0]] == [[3, 1, 6], [-1, 6, 2]]


@pytest.mark.backends
@pytest.mark.parametrize("length", [None, 12])
@pytest.mark.parametrize("way", ["transform", "batch_transform", "labels"])
def test_left_padding_counts_in_no_loss(way, length):
    def shift(ids, _):
        return ids[..., :-1], ids[..., 1:]

    tokenizer = bert(padding_side="left")
    if way == "labels":
        frame = pd.DataFrame({"text": TEXTS, "again": TEXTS})
        both = {"text": tokenizer, "again": tokenizer}
        options = {"tokenizer": both, "sequence_length": length, **ORDERED}
        seq = ks.TableSequence(frame, "text", "again", **options)
    else:
        seq = table(tokenizer, sequence_length=length, **{way: shift})
    embedding = keras.layers.Embedding(len(WORDS), len(WORDS), "normal")
    model = keras.Sequential([keras.Input((None,), dtype="int32"), embedding])
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])
    embedding.set_weights([np.eye(len(WORDS))[[0, 5, 2, 3, 0, 6, 2, 0, 0, 0]]])
    x, y = whole(seq)
    is_real = (y >= 0) & (y != tokenizer.pad_token_id)
    if way != "labels":
        is_real &= x != tokenizer.pad_token_id
    is_right = embedding.get_weights()[0].argmax(axis=1)[x] == y
    assert model.evaluate(seq, verbose=0)[1] == pytest.approx(is_right[is_real].mean())


def tagger(classes):
    layers = [keras.layers.Embedding(len(WORDS), classes), keras.layers.Softmax()]
    model = keras.Sequential([keras.Input((None,), dtype="int32"), *layers])
    model.compile(loss="sparse_categorical_crossentropy")
    return model


@pytest.mark.backends
@pytest.mark.parametrize("side", ["x", "y"])
def test_the_side_of_the_padding_changes_no_score_of_next_tokens(side):
    def shift(x, y):
        ids = x if side == "x" else y
        return ids[:, :-1], ids[:, 1:]

    model, columns = tagger(len(WORDS)), ["text"] if side == "x" else ["n", "text"]
    frame = pd.DataFrame({"text": ["a b a", "b a", "b", "a a b b"], "n": range(4)})
    scores = []
    for padding_side, size in [("right", 4), ("left", 1), ("left", 2), ("left", 4)]:
        options = {**ORDERED, "batch_size": size, "batch_transform": shift, "pad_value": 3}
        seq = ks.TableSequence(
            frame, *columns, tokenizer=bert(padding_side=padding_side), **options
        )
        scores.append(model.evaluate(seq, verbose=0))
    assert scores == pytest.approx([scores[0]] * 4, rel=1e-5)


@pytest.mark.backends
@pytest.mark.parametrize(("method", "length"), [("evaluate", 8), ("fit", 4)])
def test_labels_that_lack_the_length_of_their_tokens_are_explained(method, length):
    frame = pd.DataFrame({"text": ["a", "a b b"], "tags": [[0, 1, 0], [0, 1, 2, 2, 0]]})
    seq = ks.TableSequence(
        frame, "text", "tags", tokenizer=bert(), sequence_length=length, **ORDERED
    )
    with pytest.raises(ValueError, match=f"{length} tokens.* 5 labels.*`sequence_length`"):
        getattr(tagger(3), method)(seq, verbose=0)


@pytest.mark.backends
def test_predictions_that_differ_in_length_are_explained():
    if keras.backend.backend() == "tensorflow":
        pytest.skip("Keras joins them into a ragged tensor there.")
    with pytest.raises(ValueError, match=r"`sequence_length`.*ks\.predict"):
        tagger(3).predict(table(bert(), batch_size=2), verbose=0)


def test_a_document_is_whole_and_is_opened_and_closed_once(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "_PIECE_CHARACTERS", 12)
    (tmp_path / "a.txt").write_text(text := "a b b a " * 9)
    cut_short = word_pieces()
    cut_short.enable_truncation(3)
    for tokenizer in (cut_short, bert(model_max_length=3)):
        x, y = whole(ks.TokenSequence(tmp_path / "a.txt", 1, tokenizer=tokenizer, **ORDERED))
        assert [x[0, 0], *y.ravel()] == bert()(text)["input_ids"]


@pytest.mark.parametrize("way", ["transform", "batch_transform", "source", "arrays"])
def test_a_mapping_that_is_no_dict_keeps_its_values(tmp_path, way):
    def encode(texts):
        texts = texts if isinstance(texts, str) else list(texts)
        options = {"padding": "max_length", "max_length": 12, "return_tensors": "np"}
        encoded = bert()(texts, **options)
        if isinstance(texts, str):
            return collections.UserDict({name: row for name, (row,) in encoded.items()})
        return encoded

    if way == "arrays":
        seq = ks.ArraySequence(encode(TEXTS), **ORDERED)
    elif way == "source":
        seq = ks.StreamSequence(list(map(encode, TEXTS)), cache=tmp_path / "cache", **ORDERED)
    else:
        seq = table(None, **{way: lambda texts, y: (encode(texts), y)})
    (x,) = seq[0]
    assert type(x) is dict
    assert {name: ids.tolist() for name, ids in x.items()} == {
        name: ids.tolist() for name, ids in encode(TEXTS).items()
    }
