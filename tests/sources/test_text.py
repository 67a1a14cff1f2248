"""Text and tokens, against Keras's loader and layer."""

import bz2
import gzip
import pickle

import keras
import numpy as np
import pandas as pd
import pytest
import soundfile

import keras_stream as ks
from keras_stream.sources.text import corpus
from tests.support.helpers import ORDERED, as_bytes, image_folder
from tests.support.models import pooling_model
from tests.support.tables import archived, tar, whole, write

TEXTS = ["Bad film.", "So-so, ÉCLAIR\u00a0film\r\nreally bad", "", "good good GOOD film, the best!"]


def letters(text):
    return [ord(it) % 7 for it in text]


def padded(rows, length=None, fill=0):
    length = length or max(map(len, rows))
    return [[*row[:length], *[fill] * (length - len(row))] for row in rows]


@pytest.fixture
def reviews(tmp_path):
    for number, text in enumerate(TEXTS):
        (folder := tmp_path / "reviews" / ("neg", "pos")[number // 2]).mkdir(0o777, True, True)
        (folder / f"{number}.txt").write_bytes(text.encode())
    return tmp_path / "reviews"


def folder(path, **options):
    return ks.TextFolderSequence(path, **{**ORDERED, **options})


def vectorizer(**options):
    layer = keras.layers.TextVectorization(6, **options)
    layer.adapt(TEXTS)
    return layer


@pytest.mark.parametrize("options", [{}, {"label_mode": "binary"}, {"max_length": 5}])
def test_the_batches_are_those_of_keras(reviews, options):
    theirs = keras.utils.text_dataset_from_directory(reviews, shuffle=False, **options)
    ((texts, labels),), (x, y) = theirs.as_numpy_iterator(), folder(reviews, **options)[0]
    assert [it.encode() for it in x] == texts.tolist()
    assert as_bytes([y]) == as_bytes([labels])


def test_the_mask_comes_from_lengths(reviews, tmp_path, any_workers):
    options = {"tokenizer": letters, "padding_mask": True, "cache": tmp_path / "c", **any_workers}
    for length in (None, 12):
        with folder(reviews, sequence_length=length, **options) as seq:
            for ((x, _),) in (seq, seq):
                assert x["token_ids"].tolist() == padded(list(map(letters, TEXTS)), length)
                assert x["padding_mask"].tolist() == padded([[1] * len(t) for t in TEXTS], length)
                assert (x["token_ids"].dtype, x["padding_mask"].dtype) == (np.int32, bool)


def test_the_cache_follows_the_tokenizer(reviews, tmp_path):
    for shift in (1, 2):
        seq = folder(reviews, tokenizer=lambda text, n=shift: [len(text) + n], cache=tmp_path / "c")
        assert whole(seq)[0][:, 0].tolist() == [len(text) + shift for text in TEXTS]


def test_buckets_decide_the_padding(reviews):
    options = {"buckets": [10, 20], "sequence_length": 20, "batch_size": 2, "shuffle": True}
    seq = folder(reviews, tokenizer=letters, padding_mask=True, **options)
    assert sorted(x["padding_mask"].shape for x, _ in seq) == [(2, 10), (2, 20)]


@pytest.mark.parametrize("cache", [None, True])
def test_the_mask_of_a_function_that_pads(reviews, cache):
    def left_padded(text):
        return {"input_ids": [1, 1, 5], "attention_mask": [0, 0, 1]}

    seq = folder(reviews, tokenizer=left_padded, sequence_length=4, padding_mask=True, cache=cache)
    assert [it[0].tolist() for it in seq[0][0].values()] == [[1, 1, 5, 0], [0, 0, 1, 0]]


def test_pad_value_is_never_passed_over(reviews):
    seq, expected = folder(reviews, tokenizer=letters), padded(list(map(letters, TEXTS)), fill=9)
    with pytest.raises(TypeError, match="cannot change `pad_value`"):
        seq.with_options(pad_value=9)
    assert ks.concat(seq, seq, pad_value=9, **ORDERED)[0][0].tolist() == expected * 2
    assert ks.ZipSequence(seq, seq, pad_value=9, **ORDERED)[0][0][0][0].tolist() == expected


@pytest.mark.backends
def test_the_padding_of_labels_does_not_reach_an_embedding_in_silence(reviews):
    layers = [keras.Input((None,), dtype="int32"), keras.layers.Embedding(7, 2)]
    seq = folder(reviews, tokenizer=lambda text: [1, *letters(text)], pad_value=-1)
    with pytest.raises(ValueError, match="goes into an Embedding"):
        keras.Sequential(layers).predict(seq, verbose=0)


def test_a_row_that_starts_with_a_hashtag_is_no_comment(tmp_path):
    (tmp_path / "a.csv").write_text("text,y\n" + "#win best day,1\n" * 9 + "#fail, worst day,0\n")
    with pytest.raises(ValueError, match=r"Line 11 .* has 3 cells"):
        ks.TableSequence(tmp_path / "a.csv", "text", "y")


@pytest.mark.backends
@pytest.mark.parametrize("way", ["tokenizer", "batch_transform"])
def test_text_vectorization_trains_on_every_backend(reviews, way):
    layer = vectorizer(output_sequence_length=5)
    with folder(reviews, batch_size=3, workers=1, **{way: layer}) as seq:
        np.testing.assert_array_equal(whole(seq)[0], keras.ops.convert_to_numpy(layer(TEXTS)))
        history = pooling_model((5,), "int32").fit(seq, epochs=2, verbose=0).history
    assert history["loss"][1] < history["loss"][0]


@pytest.mark.parametrize(
    "options", [{"standardize": None}, {"standardize": "lower"}, {"split": "character"}]
)
def test_other_vectorizers_give_the_layers_ids(reviews, options):
    layer = vectorizer(**options)
    np.testing.assert_array_equal(folder(reviews, tokenizer=layer)[0][0], layer(TEXTS))


@pytest.mark.parametrize("kind", ["parquet", "records", "tars"])
@pytest.mark.parametrize("length", [None, 6])
def test_text_in_other_sequences(tmp_path, kind, length):
    samples = [{"txt": text, "cls": at} for at, text in enumerate(TEXTS)]
    if kind == "parquet":
        data, make = write(tmp_path / "a.parquet", pd.DataFrame(samples)), ks.TableSequence
    elif kind == "records":
        data, make = ks.write_tfrecords(samples, tmp_path / "shards"), ks.TFRecordSequence
    else:
        pairs = ((f"{s['cls']}.{n}", str(it).encode()) for s in samples for n, it in s.items())
        data, make = tar(tmp_path / "a.tar", list(pairs)), ks.WebDatasetSequence
    options = {"tokenizer": letters, "sequence_length": length, **ORDERED}
    ids = list(map(letters, TEXTS))
    x, y = make(data, "txt", "cls", padding_mask=True, cache=tmp_path / "c", **options)[0]
    assert (x["token_ids"].tolist(), y.tolist()) == (padded(ids, length), [0, 1, 2, 3])
    assert x["padding_mask"].sum(1).tolist() == [len(it[:length]) for it in ids]
    assert make(data, "cls", "txt", **options)[0][1].tolist() == padded(ids, length, -1)
    assert make(data, "txt", buckets=[40], **options)[0][0].shape == (4, 40)
    with pytest.raises(ValueError, match="`tokenizer` is for text"):
        make(data, "cls", **options)


def test_captions_and_transcripts(tmp_path):
    paths = sorted(image_folder(tmp_path / "photos", {"a": 2}).glob("*/*"))
    (tmp_path / "t.csv").write_text(f"file,text\n{paths[0]},007\n{paths[1]},a.png\n")
    options = {"tokenizer": letters, "cache": tmp_path / "c", **ORDERED}
    seq = ks.ImageListSequence.from_table(tmp_path / "t.csv", "file", "text", **options)
    for ((_, y),) in (seq, seq):
        assert y.tolist() == padded([letters("007"), letters("a.png")], fill=-1)
    assert seq.labels.tolist() == ["007", "a.png"]
    soundfile.write(sound := tmp_path / "a.wav", np.zeros(9), 8000)
    labels = {"text": ["ab", "c"], "speaker": ["x", "y"]}
    with pytest.raises(ValueError, match="which outputs"):
        ks.AudioListSequence([sound] * 2, labels, **options)
    options |= {"tokenizer": {"text": letters}, "sequence_length": 3, "pad_value": {"text": 9}}
    y = ks.AudioListSequence([sound] * 2, labels, **options)[0][1]
    assert (y["text"].tolist(), y["speaker"].tolist()) == ([[6, 0, 9], [1, 9, 9]], [0, 1])


def test_files_that_are_not_utf_8(reviews):
    (reviews / "neg/0.txt").write_bytes("Café".encode("utf-8-sig"))
    assert folder(reviews)[0][0][0] == "Café"
    for encoding in ("cp1252", "utf-16", "utf-16-le"):
        (reviews / "neg/0.txt").write_bytes(
            ("Café" if encoding == "cp1252" else "a").encode(encoding)
        )
        with pytest.raises(ValueError, match=r"0\.txt.*not utf-8.*encoding="):
            folder(reviews)[0]
        assert folder(reviews, encoding=encoding, batch_size=1)[0][0][0] in ("Café", "a")


@pytest.mark.parametrize("result", [["a"], [[1]], [0.5], [2**31], np.ones(2, bool), "ab", None])
def test_a_tokenizer_must_give_ids(reviews, result):
    with pytest.raises(ValueError, match="flat list of integers"):
        folder(reviews, tokenizer=lambda text: result, on_error="skip")[0]


def test_the_command_line_on_text(reviews, tmp_path, cli):
    assert eval(cli("inspect", reviews, "--json")["python"]).class_names == ["neg", "pos"]
    labels = cli("preview", reviews, "-o", tmp_path / "a.png", "--json")["labels"]
    assert labels[0] == "neg | Bad film."
    assert cli("bench", reviews, "--seconds", 0.01, "--json")["samples"] == 4
    cli("pack", reviews, tmp_path / "shards")
    assert len(cli("check", reviews, tmp_path / "shards", "--json", status=1)["leaks"]) == 4


def tokens(*arguments, **options):
    return ks.TokenSequence(*arguments, **{**ORDERED, **options})


def stream_of(seq):
    x, y = whole(seq)
    assert (x.dtype, y.dtype) == (np.int32, np.int32)
    np.testing.assert_array_equal(x.ravel()[1:], y.ravel()[:-1])
    return [x[0, 0], *y.ravel()]


def test_each_token_is_predicted_once(tmp_path, any_workers):
    ids = np.arange(1000, 1100)
    ids[:37].astype("uint16").tofile(tmp_path / "0.bin")
    np.save(tmp_path / "1.npy", ids[37:39].astype("uint16"))
    header = np.r_[20240520, 1, 61, [0] * 253].astype("<i4").tobytes()
    (tmp_path / "2.bin").write_bytes(header + ids[39:].astype("<u2").tobytes())
    with ks.TokenSequence(tmp_path, 8, "uint16", batch_size=5, **any_workers) as seq:
        assert stream_of(seq.ordered()) == ids[:97].tolist()
        assert sorted(whole(seq)[1].ravel()) == ids[1:97].tolist()


def test_a_dtype_is_never_guessed(tmp_path):
    np.arange(100, 500, dtype="uint32").tofile(raw := tmp_path / "a.bin")
    with pytest.raises(ValueError, match=r"a\.bin.*dtype="):
        tokens(raw, 8)
    with pytest.warns(ks.KerasStreamWarning, match="Check `dtype`"):
        tokens(raw, 8, "uint16")
    for array, dtype, message in [
        (np.arange(20), "uint16", "holds int64"),
        (np.ones(20), None, "not one run of integers"),
        (np.arange(5), None, "5 tokens in all"),
        (np.arange(20) << 40, None, "does not fit"),
    ]:
        np.save(tmp_path / "a.npy", array)
        with pytest.raises(ValueError, match=message):
            tokens(tmp_path / "a.npy", 8, dtype)[0]
    (tmp_path / "a.npy").write_bytes(pickle.dumps([1] * 99))
    with pytest.raises(ValueError, match="Pickles are never read"):
        tokens(tmp_path / "a.npy", 8, "uint8")


def test_an_archive_is_no_run_of_tokens(tmp_path):
    np.savez(tmp_path / "a.npz", train=np.arange(20))
    with pytest.raises(ValueError, match="an archive"):
        tokens(tmp_path / "a.npz", 8, "uint16")
    assert stream_of(tokens(tmp_path / "a.npz/train.npy", 8)) == list(range(17))


def test_public_tokens(public_data):
    place = public_data / "text/nanogpt_shakespeare_char"
    ranks = {it: at for at, it in enumerate(sorted(set((place / "input.txt").read_text())))}
    made = stream_of(
        tokens(place / "input.txt", 1, None, lambda t: [*map(ranks.get, t)], batch_size=1 << 16)
    )
    stored = stream_of(tokens(place / "val.bin", 1, "uint16", batch_size=1 << 16))
    assert made[-len(stored) :] == stored


def test_text_is_tokenised_once_with_an_end_between_documents(reviews, tmp_path):
    expected = [*letters(TEXTS[0]), 9, *letters(TEXTS[1]), 9, *letters(TEXTS[3])]
    with pytest.raises(ValueError, match="end_token"):
        tokens(reviews, 1, tokenizer=letters)
    table = write(tmp_path / "a.jsonl", {"text": TEXTS})
    for files, column in [
        (reviews, None),
        (archived(reviews, "zip") + "/reviews", None),
        (table, "text"),
        (pd.DataFrame({"text": TEXTS}), "text"),
    ]:
        assert stream_of(tokens(files, 1, None, letters, column=column, end_token=9)) == expected
    assert len(stream_of(tokens(reviews, 1, None, letters, end_token=False))) == len(expected) - 2
    (reviews / "neg/0.txt").write_text("a")
    assert stream_of(tokens(reviews, 1, None, letters, end_token=9))[:2] == [6, 9]


@pytest.mark.parametrize(
    ("name", "pack", "encoding"),
    [
        ("a.txt.gz", gzip.compress, "utf-8"),
        ("a.bz2", bz2.compress, "cp1251"),
        ("a.txt", bytes, "utf-16"),
    ],
)
def test_a_corpus_may_be_compressed_or_in_another_encoding(tmp_path, name, pack, encoding):
    text = "Добрый день\r\n" * 3
    (path := tmp_path / name).write_bytes(pack(text.encode(encoding)))
    assert stream_of(tokens(path, 1, None, letters, encoding=encoding)) == letters(text)
    if encoding != "utf-8":
        with pytest.raises(ValueError, match=f"{name}.* is not utf-8.*encoding="):
            tokens(path, 1, None, letters)


def test_the_table_of_a_corpus_takes_the_encoding(tmp_path):
    (path := tmp_path / "a.csv").write_bytes("\r\n".join(["text,n", "День,1"]).encode("koi8-r"))
    seq = tokens(path, 1, None, letters, column="text", encoding="koi8-r")
    assert stream_of(seq) == letters("День")


def test_a_long_text_is_cut_between_words_and_kept(tmp_path, monkeypatch):
    def lengths(text):
        return list(map(len, text.split()))

    text = "one three\nfourteen a " * 40 + "seventy " * 40
    (tmp_path / "a.txt").write_text(text)
    monkeypatch.setattr(corpus, "_PIECE_CHARACTERS", 37)
    monkeypatch.setattr(corpus, "TASK_CHARACTERS", 100)
    with tokens(tmp_path / "a.txt", 1, None, lengths, workers=2) as seq:
        assert stream_of(seq) == lengths(text)
    monkeypatch.delattr(corpus, "_tasks")
    assert stream_of(tokens(tmp_path / "a.txt", 1, None, lengths)) == lengths(text)


def test_tokens_on_object_storage(tmp_path, upload):
    np.save(tmp_path / "ids.npy", np.arange(50))
    with tokens("s3://bucket/ids.npy", 7, storage_options=upload(tmp_path / "ids.npy")) as seq:
        assert stream_of(seq) == list(range(50))


@pytest.mark.backends
def test_a_language_model_learns(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(800) % 5)
    model = keras.Sequential([keras.Input((8,), dtype="int32"), keras.layers.Embedding(5, 5)])
    model.compile(keras.optimizers.Adam(0.3), keras.losses.SparseCategoricalCrossentropy(True))
    history = model.fit(ks.TokenSequence(tmp_path / "a.npy", 8, workers=0), epochs=4, verbose=0)
    assert history.history["loss"][-1] < 0.1


def test_the_command_line_on_tokens(tmp_path, cli):
    np.arange(50, dtype="uint16").tofile(path := tmp_path / "a.bin")
    assert "--dtype" in cli("inspect", path, "--sequence-length", 8, status=1)
    flags = "--sequence-length", 8, "--dtype", "uint16", "--json"
    assert eval(cli("inspect", path, *flags)["python"]).num_samples == 6
    assert len(cli("check", path, path, *flags, status=1)["leaks"]) == 6
