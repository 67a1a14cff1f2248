"""Pairs of texts and lists of words, against what transformers makes of them."""

import json

import keras
import numpy as np
import pandas as pd
import pytest
import tokenizers
import transformers

import keras_stream as ks
from tests.support.helpers import ORDERED, as_bytes
from tests.support.tables import tar, write

PIECES = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "[MASK]", "a", "b", "##a", "##b"]
PAIR = ("first", "second")
PAIRS = {
    "first": ["a b ab a b a", "b", "ab", "a a"],
    "second": ["ba a", "a bb a b b a b", "", "b"],
    "label": [0, 1, 1, 0],
}
NAMES = ["B", "I", "O"]
WORDS = [["ab", "a", "bab"], ["b"], ["a", "", "abba", "b", "aa"], ["ba", "b"]]
TAGS = [[0, 1, 2], [2], [2, 0, 1, 2, 0], [1, 0]]
TAGGED = {"words": WORDS, "tags": [[NAMES[tag] for tag in tags] for tags in TAGS]}
SETTINGS = [{}, {"padding_side": "left", "truncation_side": "left", "model_max_length": 6}]


def rows(columns, *arguments, **options):
    return ks.TableSequence(pd.DataFrame(columns), *arguments, **{**ORDERED, **options})


def bert(**settings):
    return transformers.BertTokenizer({piece: at for at, piece in enumerate(PIECES)}, **settings)


def roberta(**settings):
    pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", "a", "b", "Ġ", "Ġa", "ab"]
    vocabulary = {piece: at for at, piece in enumerate(pieces)}
    return transformers.RobertaTokenizer(vocabulary, [("Ġ", "a"), ("a", "b")], **settings)


def theirs(tokenizer, length, *texts, **options):
    padding = "max_length" if length else True
    return tokenizer(*texts, truncation=True, max_length=length, padding=padding, **options)


def aligned(encoded, listed, fill=-1):
    """What transformers' guide to token classification does."""
    return [
        [
            fill if word is None or word == before else values[word]
            for before, word in zip(
                [None, *encoded.word_ids(at)], encoded.word_ids(at), strict=False
            )
        ]
        for at, values in enumerate(listed)
    ]


def in_container(kind, columns, folder):
    """The class that reads these columns, where they are, and how their names begin there."""
    samples = pd.DataFrame(columns).to_dict("records")
    if kind == "tfrecord":
        ks.write_tfrecords(samples, folder / "shards")
        return ks.TFRecordSequence, folder / "shards", ""
    if kind == "tar":
        members = {f"{at}.json": json.dumps(row).encode() for at, row in enumerate(samples)}
        tar(folder / "data.tar", members)
        return ks.WebDatasetSequence, folder / "data.tar", "json."
    data = pd.DataFrame(columns) if kind == "frame" else write(folder / f"data.{kind}", columns)
    return ks.TableSequence, data, ""


@pytest.mark.parametrize("make", [bert, roberta, transformers.ByT5Tokenizer])
@pytest.mark.parametrize("length", [None, 8])
@pytest.mark.parametrize("settings", SETTINGS)
def test_a_pair_is_encoded_as_transformers_does(make, length, settings):
    tokenizer = make(**settings)
    expected = theirs(tokenizer, length, *map(PAIRS.get, PAIR), return_token_type_ids=True)
    options = {"tokenizer": {PAIR: tokenizer}, "sequence_length": length, "padding_mask": True}
    for transform in (None, lambda x, y: (x, y)):
        x, _ = rows(PAIRS, PAIR, "label", transform=transform, **options)[0]
        assert {name: values.astype(int).tolist() for name, values in x.items()} == {
            "token_ids": expected["input_ids"],
            "segment_ids": expected["token_type_ids"],
            "padding_mask": expected["attention_mask"],
        }


def test_a_pair_keeps_the_strategy_of_its_tokenizer():
    tokenizer = tokenizers.BertWordPieceTokenizer({piece: at for at, piece in enumerate(PIECES)})
    tokenizer.enable_truncation(11, strategy="only_second")
    tokenizer.enable_padding(pad_id=3, pad_type_id=2)
    expected = tokenizer.encode_batch(list(zip(PAIRS["first"], PAIRS["second"], strict=True)))
    x, _ = rows(PAIRS, y="label", tokenizer={PAIR: tokenizer})[0]
    assert x["token_ids"].tolist() == [row.ids for row in expected]
    assert x["segment_ids"].tolist() == [row.type_ids for row in expected]


def test_a_pair_beside_other_inputs_has_a_name():
    tokenizer = {PAIR: bert()}
    (alone,) = rows(PAIRS, PAIR[::-1], tokenizer=tokenizer)[0]
    (listed,) = rows(PAIRS, tokenizer=tokenizer, lengths=True)[0]
    (named,) = rows(PAIRS, {"text": list(PAIR), "n": "label"}, tokenizer=tokenizer)[0]
    assert as_bytes([alone]) == as_bytes([listed["first"]]) == as_bytes([named["text"]])
    assert listed["first_length"].tolist() == (alone["token_ids"] != 3).sum(axis=1).tolist()


@pytest.mark.parametrize(
    ("x", "tokenizer", "message"),
    [
        ("first", {PAIR: bert()}, "must have both columns"),
        (None, {("first", "label"): bert()}, "'label' does not hold one text"),
        (None, {(*PAIR, "label"): bert()}, "two different columns"),
        (PAIR, {PAIR: lambda a, b: [1]}, "token_type_ids"),
        (PAIR, {PAIR: lambda a, b: bert()(a, b)}, "cut the pair"),
    ],
)
def test_a_pair_that_cannot_be_encoded_is_refused(x, tokenizer, message):
    with pytest.raises(ks.KerasStreamError, match=message):
        rows(PAIRS, x, tokenizer=tokenizer, sequence_length=8)[0]


@pytest.mark.parametrize("make", [bert, roberta])
@pytest.mark.parametrize("length", [None, 7])
@pytest.mark.parametrize("settings", SETTINGS)
def test_labels_and_weights_lie_on_the_first_piece_of_their_word(make, length, settings):
    oracle = make(**settings, add_prefix_space=True)
    expected = theirs(oracle, length, WORDS, is_split_into_words=True)
    weights = [[0.5 + tag for tag in tags] for tags in TAGS]
    options = {"tokenizer": make(**settings), "sequence_length": length, "padding_mask": True}
    for transform in (None, lambda *sample: sample):
        table = TAGGED | {"w": weights}
        x, y, w = rows(table, "words", "tags", sample_weight="w", transform=transform, **options)[0]
        assert x["token_ids"].tolist() == expected["input_ids"]
        assert x["padding_mask"].astype(int).tolist() == expected["attention_mask"]
        assert (y.tolist(), w.tolist()) == (aligned(expected, TAGS), aligned(expected, weights, 0))


@pytest.mark.parametrize("length", [None, 6])
def test_a_function_is_called_on_each_word(length):
    tokenizer = bert()
    options = {"sequence_length": length, "pad_value": 3}
    own = rows(TAGGED, "words", "tags", tokenizer=lambda text: tokenizer(text), **options)
    assert as_bytes(own) == as_bytes(rows(TAGGED, "words", "tags", tokenizer=tokenizer, **options))


@pytest.mark.parametrize("kind", ["frame", "parquet", "jsonl", "tar", "tfrecord"])
def test_pairs_and_words_are_alike_in_every_container(kind, tmp_path):
    tokenizer = bert()
    columns = PAIRS | TAGGED | {"numbers": TAGS, "second": ["b a", "a", "bb", "b"]}
    sequence, data, prefix = in_container(kind, columns, tmp_path)
    pair = tuple(prefix + name for name in PAIR)
    seq = sequence(data, pair, prefix + "label", tokenizer={pair: tokenizer}, **ORDERED)
    expected = theirs(tokenizer, None, *map(columns.get, PAIR))
    for view in (seq, seq.like(data)):
        assert view[0][0]["token_ids"].tolist() == expected["input_ids"]
        assert view[0][0]["segment_ids"].tolist() == expected["token_type_ids"]
    expected = theirs(tokenizer, None, WORDS, is_split_into_words=True)
    for labels in ("tags", "numbers"):
        seq = sequence(data, prefix + "words", prefix + labels, tokenizer=tokenizer, **ORDERED)
        assert labels == "numbers" or seq.class_names == NAMES
        for view in (seq, seq.like(data)):
            assert view[0][0].tolist() == expected["input_ids"]
            assert view[0][1].tolist() == aligned(expected, TAGS)


def test_other_words_get_the_same_classes():
    seq = rows(TAGGED, "words", "tags", tokenizer=bert())
    assert seq.like(pd.DataFrame({"words": [["ab"]], "tags": [["O"]]}))[0][1].tolist() == [
        [-1, 2, -1, -1]
    ]
    assert seq.like(pd.DataFrame({"words": [["ab"]]}))[0][0].tolist() == [[1, 5, 8, 2]]


def test_lists_that_are_equally_long_by_chance_are_aligned():
    seq = rows({"words": WORDS[:1], "tags": TAGS[:1]}, "words", "tags", tokenizer=bert())
    expected = aligned(theirs(bert(), None, WORDS, is_split_into_words=True), TAGS)
    assert seq[0][1].tolist() == [expected[0][:8]]
    assert seq.like(pd.DataFrame({"words": WORDS, "tags": TAGS}))[0][1].tolist() == expected


def test_a_special_token_as_a_word_gets_no_space():
    words = [["a", "</s>", " b", "<mask>"]]
    expected = roberta(add_prefix_space=True)(words, is_split_into_words=True)["input_ids"]
    assert rows({"words": words}, tokenizer=roberta())[0][0]["words"].tolist() == expected


def test_a_label_for_the_whole_text_stays_one():
    table = TAGGED | {"intent": ["go", "stop", "go", "go"], "topics": [["x"], ["x", "y"]] * 2}
    assert rows(table, "words", "intent", tokenizer=bert())[0][1].tolist() == [0, 1, 0, 0]
    hot = rows(table | {"hot": [[1, 0]] * 4}, "words", "hot", tokenizer=bert())
    assert hot[0][1].tolist() == [[1, 0]] * 4
    tags = rows(table, "words", "topics", tokenizer=bert(), label_mode="tags")
    assert tags[0][1].tolist() == [[1, 0], [1, 1]] * 2


def test_labels_that_do_not_fit_their_words_are_refused():
    table = {"words": WORDS, "tags": [*TAGS[:3], [1]], "amounts": [[0.5] * len(w) for w in WORDS]}
    with pytest.raises(
        ks.KerasStreamError, match="list of 1, but needs one item for each of the 2"
    ):
        rows(table, "words", "tags", tokenizer=bert())[0]
    with pytest.warns(ks.KerasStreamWarning):
        assert len(rows(table, "words", "tags", tokenizer=bert(), on_error="skip")[0][0]) == 3
    with pytest.raises(ks.KerasStreamError, match="one class for each word"):
        rows(table, "words", "amounts", tokenizer=bert())
    with pytest.raises(ks.KerasStreamError, match="which is a class"):
        rows(table, "words", "tags", tokenizer=bert(), pad_value={"y": 0})
    with pytest.raises(ks.KerasStreamError, match="to tokenise only one"):
        rows(table | {"more": WORDS}, ["words", "more"], "tags", tokenizer=bert())


def test_workers_buckets_and_the_cache_give_the_same(tmp_path):
    path = write(tmp_path / "data.parquet", PAIRS | TAGGED)
    tokenizer = {PAIR: bert(), "words": roberta()}
    options = {"tokenizer": tokenizer, "batch_size": 2, "buckets": 2, "seed": 0}
    plain = ks.TableSequence(path, ["words", *PAIR], "tags", workers=0, **options)
    cached = ks.TableSequence(path, ["words", *PAIR], "tags", workers=1, cache=True, **options)
    for _ in range(2):
        assert as_bytes(cached) == as_bytes(plain)
    assert all(x["words"].shape == y.shape for x, y in plain)


@pytest.mark.backends
@pytest.mark.parametrize(
    ("side", "options"),
    [("left", {}), ("right", {"sequence_length": 12}), ("right", {"transform": lambda *s: s})],
)
def test_scores_and_predictions_are_those_of_the_words(side, options):
    tokenizer = bert(padding_side=side)
    table = {name: column * 2 for name, column in TAGGED.items()}
    seq = rows(table, "words", "tags", tokenizer=tokenizer, batch_size=2, **options)
    model = keras.Sequential([keras.layers.Embedding(len(PIECES), 3), keras.layers.Softmax()])
    model.build((None, None))
    model.set_weights([np.random.default_rng(0).normal(size=(len(PIECES), 3))])
    model.compile(keras.optimizers.SGD(0.0), "sparse_categorical_crossentropy", metrics=["acc"])
    chances = keras.ops.convert_to_numpy(model(np.arange(len(PIECES))[None]))[0]
    firsts = [[PIECES.index(word[0]) for word in words if word] for words in WORDS]
    found = chances[np.concatenate(firsts)]
    tags = np.concatenate(TAGS)[[bool(word) for words in WORDS for word in words]]
    loss = -np.log(found[np.arange(len(tags)), tags]).mean()
    expected = pytest.approx([loss, (found.argmax(axis=1) == tags).mean()], rel=1e-4)
    assert model.evaluate(seq, verbose=0) == expected
    history = model.fit(seq, verbose=0).history
    assert history["loss"] + history["acc"] == expected

    some = seq.subset([2, 1, 0])
    predictions = ks.predict(model, some, verbose=False)
    samples = ks.by_word(predictions, some)
    assert samples[0].words == ["a", "abba", "b", "aa"]
    assert samples[0].places.tolist() == [0, 2, 3, 4]
    for sample, ids in zip(samples, firsts[2::-1], strict=True):
        np.testing.assert_allclose(sample.values, chances[ids], rtol=1e-5)
    with pytest.raises(ks.KerasStreamError, match="other samples"):
        ks.by_word(predictions, seq)


def test_class_weights_count_words():
    seq = rows(TAGGED, "words", "tags", tokenizer=bert())
    counts = np.bincount(np.concatenate(TAGS))
    assert seq.class_weights() == pytest.approx(dict(enumerate(11 / (3 * counts))))
    assert seq.subset([1, 3]).class_weights() == {0: 1, 1: 1, 2: 1}
    numbered = {"words": WORDS[:2], "tags": [[0, -100, 2], [2]]}
    assert rows(numbered, "words", "tags", tokenizer=bert()).class_weights() == {0: 1.5, 2: 0.75}


@pytest.mark.parametrize("settings", SETTINGS)
def test_a_server_takes_outputs_back_to_words(tmp_path, settings):
    tokenizer = bert(**settings)
    rows(TAGGED, "words", "tags", tokenizer=tokenizer).preprocessor().save(tmp_path / "p.json")
    preprocessor = ks.load_preprocessor(tmp_path / "p.json")
    inputs = [["ab", "", "b"], ["ba"]]
    first, second = preprocessor.by_word(preprocessor.batch(inputs), inputs)
    assert (first.words, first.places.tolist()) == (["ab", "b"], [0, 2])
    assert (first.values.tolist(), second.values.tolist()) == ([5, 6], [6])
    with pytest.raises(ValueError, match="each of the 2 inputs"):
        preprocessor.by_word(preprocessor(inputs[0]), inputs)
