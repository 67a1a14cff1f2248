"""A preprocessor gives what the model gets in validation, also after it has been saved."""

import io
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import polars as pl
import pytest
import soundfile

import keras_stream as ks
from keras_stream._util.trees import leaves_with_paths, map_leaves
from keras_stream.loader.parent.loader import loader_of
from keras_stream.loader.parent.views import for_scores
from keras_stream.serving import file_format
from tests.serving import cases
from tests.serving.cases import CASES, HERE, ROWS, TEXTS, A
from tests.support.helpers import run_script
from tests.support.mutations import json_mutations, mutations, survives


@pytest.fixture(autouse=True)
def inside(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def exactly(x):
    return [
        (path, leaf.dtype, leaf.shape, leaf.tolist() if leaf.dtype.hasobject else leaf.tobytes())
        for path, leaf in leaves_with_paths(x)
    ]


def validation_inputs(seq, **options):
    """The `x` of each batch of the view that `evaluate` and `predict` read."""
    view = for_scores(loader_of(seq.with_options(**options)))
    return [map_leaves(np.array, batch.values[0]) for batch in view]


def reloaded(seq):
    seq.preprocessor().save("model.json")
    return ks.load_preprocessor("model.json")


@pytest.mark.parametrize("name", CASES)
def test_a_saved_preprocessor_equals_the_validation_view(name):
    seq, requests = CASES[name]()
    (whole,) = validation_inputs(seq, batch_size=64)
    singles = validation_inputs(seq, batch_size=1)
    for preprocessor in (seq.preprocessor(), reloaded(seq)):
        assert exactly(preprocessor.batch(requests)) == exactly(whole)
        assert [exactly(preprocessor(one)) for one in requests] == list(map(exactly, singles))
        assert preprocessor.class_names == seq.class_names
    text = Path("model.json").read_text()
    assert "secret" not in text and str(Path.cwd()) not in text
    preprocessor.save("again.json")
    assert Path("again.json").read_text() == text


def test_a_model_scores_an_upload_as_it_does_in_predict():
    seq, paths = CASES["images, resized_crop"]()
    layers = [
        keras.Input((32, 32, 3), dtype="uint8"),
        keras.layers.Flatten(),
        keras.layers.Dense(2),
    ]
    model = keras.Sequential([layers[0], ks.layers.Normalize(1 / 255), *layers[1:]])
    with paths[2].open("rb") as upload:
        served = model.predict_on_batch(reloaded(seq)(upload))
    np.testing.assert_allclose(served[0], model.predict(seq, verbose=0)[2], atol=1e-5)


def test_a_server_imports_no_framework(tmp_path):
    CASES["images, crop"]()[0].preprocessor().save("image.json")
    CASES["rows, csv"]()[0].preprocessor().save("row.json")
    for name in ("vectorization", "of_transformers"):
        options = {"tokenizer": getattr(cases, name)(), **HERE}
        seq = ks.TableSequence(cases.table([{"text": TEXTS[0]}]), "text", **options)
        seq.preprocessor().save(f"{name}.json")
    code = f"""
import sys, keras_stream as ks
print(ks.load_preprocessor("image.json")("secret/a/0.jpg").shape)
print(ks.load_preprocessor("row.json")({ROWS[1]})["town"])
names = "vectorization.json", "of_transformers.json"
print(*(ks.load_preprocessor(name)("The cat") for name in names))
print({{"keras", "tensorflow", "jax", "torch", "transformers"}} & sys.modules.keys())
"""
    lines = run_script(tmp_path, code).splitlines()
    assert lines == ["(1, 3, 32, 32)", "[1]", "[[2 3]] [[1 0 5 2]]", "set()"]


@pytest.mark.parametrize("name", ["images, resized_crop", "rows, stacked", "text, tokenizers"])
def test_threads_and_copies_give_the_same(name):
    seq, requests = CASES[name]()
    preprocessor = seq.preprocessor()
    expected = [exactly(preprocessor(one)) for one in requests]
    with ThreadPoolExecutor(4) as pool:
        assert list(map(exactly, pool.map(preprocessor, requests * 10))) == expected * 10
    assert exactly(pickle.loads(pickle.dumps(preprocessor))(requests[0])) == expected[0]


def test_ordinary_requests_for_a_table():
    preprocessor = reloaded(cases.rows(default={"rooms": -1, "area": 0.5})[0])
    row = {"town": "Elm", "rooms": None, "area": 1200.0, "sold": False}
    expected = exactly(preprocessor(row))
    for same in (
        {"town": "Elm", "area": 1200, "sold": "false", "price": [1]},
        row | {"comment": [1]},
        row | {"rooms": "NA", "area": " 1.2e3 "},
        row | {"rooms": float("nan"), "area": np.float32(1200)},
        row | {"rooms": pd.NA, "town": b"Elm"},
        pd.Series(row),
    ):
        assert exactly(preprocessor(same)) == expected
    for frame in (pd.DataFrame(ROWS), pl.DataFrame(ROWS)):
        assert exactly(preprocessor.batch(frame)) == exactly(preprocessor.batch(ROWS))
    with pytest.warns(ks.KerasStreamWarning, match="'town' has a value that its vocabulary lacks"):
        assert preprocessor(row | {"town": "Yew"})["town"].tolist() == [3]
    for request, message in [
        (pd.DataFrame([row]), "For several inputs, call `batch`"),
        (row | {"sold": None}, "input 1: column 'sold' is null or absent"),
        (row | {"area": "large"}, "column 'area' holds 'large', but the training data holds float"),
        (row | {"area": "1,5"}, "column 'area' holds '1,5', but text is read with the decimal"),
        (row | {"rooms": "1,200"}, "column 'rooms' is ambiguous"),
        (row | {"rooms": 2.5}, "column 'rooms' holds 2.5"),
        (row | {"area": [1, 2]}, r"column 'area' holds \[1, 2\]"),
        ({"town": "Elm", "Rooms": 2, "sold": True}, "key 'Rooms', but the column is spelt 'rooms'"),
        ({"row": row}, "none of the keys"),
        ([row], "For several inputs, call `batch`"),
    ]:
        with pytest.raises(ks.KerasStreamError, match=message):
            preprocessor.batch([row, request])
    for inputs, message in ((row, "takes a list"), ([], "at least one")):
        with pytest.raises(ks.KerasStreamError, match=message):
            preprocessor.batch(inputs)


def test_columns_of_one_type_keep_their_own_cells_and_errors():
    rows = [{"a": 1.5, "b": 2.5, "c": "x", "d": "y"}, {"a": 3.5, "b": 4.5, "c": "y", "d": "z"}]
    preprocessor = reloaded(ks.TableSequence(cases.table(rows), stack=True, **HERE))
    assert preprocessor.batch(rows).tolist() == [[1.5, 2.5, 0, 0], [3.5, 4.5, 1, 1]]
    with pytest.raises(ks.KerasStreamError, match="input 1: column 'b' is null"):
        preprocessor.batch([rows[0], rows[1] | {"b": None}])


ODD = [
    None,
    True,
    -1,
    1e300,
    10**30,
    "",
    "no such\0",
    "\ud800",
    b"\xff",
    [],
    [[1], 2],
    ["a"],
    {},
    {"a": 1},
]


def with_odd_values(request):
    yield from ODD
    if isinstance(request, dict):
        for key, value in request.items():
            yield from (request | {key: odd} for odd in with_odd_values(value))
    elif isinstance(request, list | tuple) and request:
        yield from ([*request[:-1], odd] for odd in with_odd_values(request[-1]))


@pytest.mark.filterwarnings("ignore::keras_stream.KerasStreamWarning")
@pytest.mark.parametrize(
    "name",
    [
        *("rows, stacked", "imputed, text", "dates, csv", "typed_dates", "lists_and_records"),
        *("records", "records_of_frames_and_masks", "words, tokenizers", "pairs, cut", "zipped"),
        *("listed_with_columns", "audio_segments, padded", "windows, future", "windows_of_arrays"),
        *("text, tokenizers", "array_files"),
    ],
)
def test_odd_requests_raise_only_our_errors(name):
    seq, requests = CASES[name]()
    survives([requests[-1], *with_odd_values(requests[-1])], seq.preprocessor())


def test_bad_files_and_arrays_are_named():
    preprocessor = cases.images(image_size=None, transform=A.CenterCrop(60))[0].preprocessor()
    for request, message in [
        (b"<html>", "Could not read input 0"),
        (Path("absent.jpg"), "absent.jpg"),
        ("secret", "'secret' is no file"),
        (3, "expected a path, bytes"),
        (cases.encoded(cases.photo()), "input 0: the image is 40 x 56, smaller than the crop"),
    ]:
        with pytest.raises(ks.KerasStreamError, match=message):
            preprocessor(request)
    preprocessor = ks.ArraySequence(np.zeros((4, 2), "uint8"), **HERE).preprocessor()
    for request, message in [([[1, 2]], "has shape"), ([1, 256], "256"), (["a", "b"], "numbers")]:
        with pytest.raises(ks.KerasStreamError, match=message):
            preprocessor(request)


def test_a_clip_gets_the_rate_and_channels_of_training():
    upload = io.BytesIO()
    soundfile.write(upload, np.zeros((4410, 2)), 44100, format="WAV")
    assert reloaded(cases.audio()[0])(upload.getvalue()).shape == (1, 800, 1)


def test_a_forecast_is_unscaled_as_predict_does():
    train, _ = cases.sales(impute="previous", scale="series").split(0.3)
    model = keras.Sequential([keras.Input((3, 2)), keras.layers.Flatten(), keras.layers.Dense(2)])
    frame, preprocessor = pd.DataFrame(cases.SALES), reloaded(train)
    inputs = [frame[:16], frame[16:].to_dict("list")]
    outputs = model.predict_on_batch(preprocessor.batch(inputs))
    expected = ks.predict(model, train.forecast(), verbose=False).values
    np.testing.assert_allclose(preprocessor.unscale(outputs, inputs), expected, rtol=1e-5)
    assert not np.allclose(outputs, expected)
    with pytest.warns(ks.KerasStreamWarning, match="scale of all series"):
        preprocessor(frame[:16].assign(shop=3))
    for request, message in [
        (frame[:2], "a window needs 3 rows. Found 2"),
        (frame[12:20], "rows of several series"),
        (frame[:16][::-1], "in the order of time"),
        (frame[:16].drop(14), "gap"),
        (frame[:16].drop(columns="shop"), "needs 'shop'"),
        (frame[9:13], "no value before it"),
    ]:
        with pytest.raises(ks.KerasStreamError, match=message):
            preprocessor(request)


def halve(x, y):
    return x / 2, y


def albumentations_crop():
    import albumentations

    return albumentations.Compose([albumentations.RandomCrop(4, 4), albumentations.Normalize()])


class Shifted(A.CenterCrop):
    pass


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (
            lambda: cases.images(image_size=8, transform=[A.Resize(6), halve]),
            "`transform` has `halve`",
        ),
        (lambda: cases.images(image_size=8, transform=Shifted(4)), "`transform` has `Shifted`"),
        (
            lambda: cases.images(image_size=8, batch_transform=halve),
            r"`batch_transform` has `halve`.*with_options\(batch_transform=None\)",
        ),
        (
            lambda: cases.images(image_size=8, batch_augment=keras.layers.RandomCrop(4, 4)),
            "`batch_augment` has `RandomCrop`",
        ),
        (
            lambda: cases.images(image_size=8, augment=albumentations_crop()),
            "`augment` has `Normalize`",
        ),
        (lambda: cases.text(lambda: lambda text: list(text.encode())), "`tokenizer` has `.*lambda"),
    ],
)
def test_code_of_the_user_runs_but_is_not_saved(make, named):
    seq, requests = make()
    preprocessor = seq.preprocessor()
    assert exactly(preprocessor.batch(requests)) == exactly(validation_inputs(seq)[0])
    with pytest.raises(ks.KerasStreamError, match=named):
        preprocessor.save("model.json")
    assert not list(Path().glob("*model.json*"))


def test_what_has_no_preprocessor_says_why():
    class Changed(ks.ArraySequence):
        def __getitem__(self, index):
            return super().__getitem__(index)

    seq, _ = cases.images(image_size=8)
    padded = seq.with_options(pad_to_aspect_ratio=True)
    np.arange(50, dtype="uint16").tofile("tokens.bin")
    for other, message in [
        (ks.StreamSequence([(1, 2)], **HERE), "Only your own source"),
        (ks.TokenSequence("tokens.bin", 4, dtype="uint16", **HERE), "tokenizer itself"),
        (ks.concat(seq, padded), "0 and 1 read their data in different ways"),
        (ks.ZipSequence(seq, seq), "Sequence 0 of the zip has labels"),
        (Changed(np.eye(2), **HERE), "its own `__getitem__`"),
    ]:
        with pytest.raises(ks.KerasStreamError, match=message):
            other.preprocessor()


STORED = Path(__file__).with_name("version_1")


@pytest.mark.parametrize("name", sorted(path.stem for path in STORED.glob("*.json")))
def test_files_of_version_1_keep_opening(name):
    seq, requests = CASES[name.replace("-", ", ")]()
    found = ks.load_preprocessor(STORED / f"{name}.json").batch(requests)
    assert exactly(found) == exactly(validation_inputs(seq, batch_size=64)[0])


def load(data):
    Path("changed.json").write_bytes(data)
    return ks.load_preprocessor("changed.json")


def test_other_newer_and_oversized_files_are_refused(monkeypatch):
    reloaded(cases.rows()[0])
    data = Path("model.json").read_bytes()
    whole = json.loads(data)
    assert (whole["format"], whole["version"]) == ("keras_stream.preprocessor", 1)
    load(json.dumps(whole, indent=2, sort_keys=True).encode())
    for changed, message in [
        (data.replace(b'"version": 1', b'"version": 2'), "version 2 of the format"),
        (data.replace(b"Elm", b"Elk"), "does not match its checksum"),
        (data[:-30], "is damaged"),
        (pickle.dumps(whole), "is no JSON"),
        (b'{"class_name": "Sequential"}', "is no preprocessor"),
    ]:
        with pytest.raises(ks.KerasStreamError, match=f"'changed.json'.*{message}"):
            load(changed)
    with pytest.raises(ks.KerasStreamError, match=r"absent\.json"):
        ks.load_preprocessor("absent.json")
    monkeypatch.setattr(file_format, "MOST_BYTES", len(data) - 1)
    with pytest.raises(ks.KerasStreamError, match="over the limit"):
        load(data)


def with_checksum(content):
    try:
        checksum = file_format.checksum(json.loads(content))
    except RecursionError:
        checksum = ""
    head = {"format": file_format.FORMAT, "version": 1, "checksum": checksum}
    return json.dumps(head).encode()[:-1] + b', "preprocessor": ' + content + b"}"


@pytest.mark.parametrize("name", ["images, padded_crop", "rows, stacked", "records", "zipped"])
def test_mutated_files_raise_only_our_errors(name):
    seq, requests = CASES[name]()
    expected = exactly(reloaded(seq).batch(requests))
    data = Path("model.json").read_bytes()

    def loads_unchanged(changed):
        assert exactly(load(changed).batch(requests)) == expected

    survives([data, *mutations([data], 60)], loads_unchanged)
    survives(map(with_checksum, json_mutations(json.loads(data)["preprocessor"], 80)), load)


def test_a_file_builds_only_listed_classes():
    reloaded(CASES["images, steps"]()[0])
    content = json.dumps(json.loads(Path("model.json").read_text())["preprocessor"]).encode()
    with pytest.raises(ks.KerasStreamError, match="`step` must be one of"):
        load(with_checksum(content.replace(b'"Resize"', b'"pathlib.Path"')))
