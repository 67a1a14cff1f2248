"""The CSV file of predictions, read back with the standard library."""

import csv
import datetime
import gc
import pickle

import keras
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import keras_stream as ks

QUIET = {"workers": 0, "verbose": False}
X = {"row": ["a", "b"]}
TRAIN = pd.DataFrame(
    {
        "a": [-2.0, 1.0, 3.0],
        "b": [0.5, 2.0, -1.0],
        "price": [1.5, 2.5, 3.5],
        "pet": ["cat", "dog", "fox"],
        "sold": ["no", "yes", "no"],
        "tags": ["new", "new old", "old"],
        "kind": [1, 2, 4],
    }
)


def linear(columns, activation=None, loss=None, name=None):
    """A model whose outputs are these sums of a and b."""
    row = keras.Input((2,), name="row")
    layer = keras.layers.Dense(len(columns), activation, use_bias=False, name=name)
    model = keras.Model({"row": row}, layer(row))
    layer.set_weights([np.array(columns, np.float32).T])
    if loss:
        model.compile(loss=loss)
    return model


def unlabelled(y, **options):
    return ks.TableSequence(TRAIN, X, y, **options, **QUIET).like(TRAIN[["a", "b"]])


@pytest.fixture
def lines(tmp_path):
    def written(model, seq, keep=(), **options):
        result = ks.predict(model, seq, verbose=False)
        del seq
        gc.collect(0)
        result.to_csv(tmp_path / "out.csv", keep, **options)
        with open(tmp_path / "out.csv", newline="", encoding="utf-8") as file:
            return list(csv.reader(file))

    return written


def test_kept_cells_are_the_files_own_beside_their_rows(tmp_path, lines):
    (path := tmp_path / "test.csv").write_text(
        'id,long,day,a,b,note\n007,12345678901234567890123,1.2.24,-1.5,0,"x, ""y"""\n'
        "008,1,,,0,bad\n1.10,-5,NA,2,0,\n"
    )
    test = ks.TableSequence(TRAIN, X, "price", on_error="skip", **QUIET).like(path)
    first = ["007", "12345678901234567890123", "1.2.24", 'x, "y"', "-1.5"]
    last, keep = ["1.10", "-5", "NA", "", "2.0"], ["id", "long", "day", "note"]
    model = linear([[1, 0]])
    with pytest.warns(ks.KerasStreamWarning):
        assert lines(model, test, keep) == [[*keep, "price"], first, last]
    joined = ks.concat([test.subset([2]), test.subset([0])])
    assert lines(model, joined, keep)[1:] == [last, first]
    assert lines(model, test.subset([2]), None) == [["key", "price"], [f"{path}#2", "2.0"]]
    with pytest.raises(ValueError, match="no column 'idd'"):
        lines(model, test.subset([2]), ["idd"])


@pytest.mark.parametrize("container", ["frame", "parquet", "jsonl"])
def test_typed_cells(tmp_path, lines, container):
    table = TRAIN.assign(id=[2**62 + 1, 2, 3], day=pd.date_range("2024-12-31", periods=3))
    if container == "parquet":
        table.to_parquet(table := tmp_path / "a.parquet")
    elif container == "jsonl":
        dated = table.assign(day=[str(day.date()) for day in table["day"]])
        dated.to_json(table := tmp_path / "a.jsonl", orient="records", lines=True)
    seq = ks.TableSequence(table, X, "price", **QUIET)
    found = lines(linear([[1, 0]]), seq, ["id", "day", "day.year", "price"])
    assert found[0] == ["id", "day", "day.year", "price", "predicted_price"]
    assert found[1] == [str(2**62 + 1), str(datetime.date(2024, 12, 31)), "2024", "1.5", "-2.0"]


def test_records_and_lists_of_files(tmp_path, lines):
    samples = [{"id": f"0{n}", "a": float(n), "b": 0.0} for n in range(3)]
    ks.write_tfrecords(samples, tmp_path / "shards", verbose=False)
    seq = ks.TFRecordSequence(tmp_path / "shards", X, **QUIET)
    assert lines(linear([[1, 0]]), seq, "id")[::2] == [["id", "prediction"], ["01", "1.0"]]
    for name, shade in {"a": 0, "b": 200}.items():
        Image.new("L", (1, 1), shade).save(tmp_path / f"{name}.png")
    (tmp_path / "a.csv").write_text("id,file,shade\n01,a.png,dark\n,b.png,light\n")
    seq = ks.ImageListSequence.from_table(
        tmp_path / "a.csv", "file", "shade", image_size=1, color_mode="grayscale", **QUIET
    )
    steps = [keras.layers.Flatten(), keras.layers.Activation("sigmoid")]
    model = keras.Sequential([keras.Input((1, 1, 1)), *steps])
    keep = {"Id": "id", "n": [5, -6]}
    assert lines(model, seq, keep) == [
        ["Id", "n", "shade"],
        ["01", "5", "dark"],
        ["", "-6", "light"],
    ]


def test_a_zip_keeps_columns_of_either_side(lines):
    sides = [
        ks.TableSequence(TRAIN[["a", "b", name]], {"row": ["a", "b"]}, shuffle=False, **QUIET)
        for name in ("pet", "sold")
    ]
    both = ks.ZipSequence(*sides, workers=0)
    inputs = tuple({"row": keras.Input((2,))} for _ in sides)
    model = keras.Model(inputs, linear([[1, 0]])(inputs[0]) + 0 * inputs[1]["row"][:, :1])
    assert lines(model, both, ["sold", "pet"])[2] == ["yes", "dog", "1.0"]


def test_one_class_of_several(lines):
    columns, seq = [[-1, 0], [0, 1], [1, 0]], unlabelled("pet")
    assert lines(linear(columns), seq) == [["pet"], ["cat"], ["dog"], ["fox"]]
    expected = keras.ops.convert_to_numpy(
        keras.ops.softmax(TRAIN[["a", "b"]].to_numpy() @ np.array(columns).T)
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    for model in (linear(columns, "softmax"), linear(columns, loss=loss)):
        header, *rows = lines(model, seq, probabilities=True)
        assert header == ["cat", "dog", "fox"]
        np.testing.assert_allclose(np.array(rows, float), expected, rtol=1e-4)


def test_logits_are_never_guessed(lines, tmp_path):
    seq, weights = unlabelled("sold"), [[0, 0.2]]  # It gives 0.1, 0.4 and -0.2.
    with pytest.raises(ValueError, match="from_logits"):
        lines(linear(weights), seq)
    assert lines(linear(weights), seq, from_logits=True)[1:] == [["yes"], ["yes"], ["no"]]
    assert lines(linear(weights, "sigmoid"), seq, threshold=0.55)[1:] == [["no"], ["yes"], ["no"]]
    before = (tmp_path / "out.csv").read_text()
    with pytest.raises(ValueError, match="should have probabilities"):
        lines(linear(weights, loss="binary_crossentropy"), seq)
    assert [path.read_text() for path in tmp_path.glob("*out.csv*")] == [before]
    header, first, *_ = lines(linear(weights), seq, probabilities=True, from_logits=True)
    assert (header, float(first[0])) == (["sold"], pytest.approx(1 / (1 + np.exp(-0.1))))


def test_tags_rows_and_integers(lines):
    both = linear([[1, 0], [0, 1]], "sigmoid")
    tags = unlabelled("tags", label_separator=" ")
    assert lines(both, tags) == [["tags"], ["old"], ["new old"], ["new"]]
    assert lines(both, tags, probabilities=True)[0] == ["new", "old"]
    row = unlabelled({"y": ["price", "kind"]})
    assert lines(linear([[1, 0], [0, 1]]), row)[:2] == [["price", "kind"], ["-2.0", "0.5"]]
    kinds = unlabelled("kind")
    assert lines(linear([[1, 0]], loss="mse"), kinds)[1] == ["-2.0"]
    five = linear([[0, 0], [-1, 0], [0, 1], [0, 0], [1, 0]], "softmax")
    assert lines(five, kinds) == [["kind"], ["1"], ["2"], ["4"]]
    assert lines(linear([[np.nan, 0]] * 3), unlabelled("pet"))[1] == ["NaN"]


@pytest.mark.parametrize("as_dict", [True, False])
def test_several_outputs(lines, as_dict):
    row = keras.Input((2,), name="row")
    heads = {"price": linear([[1, 0]]), "pet": linear([[-1, 0], [0, 1], [1, 0]], "softmax")}
    outputs = {}
    for name, head in heads.items():
        head.name = name
        outputs[name] = head({"row": row})
    model = keras.Model({"row": row}, outputs if as_dict else list(outputs.values()))
    seq = unlabelled(["price", "pet"])
    assert dict(zip(*lines(model, seq)[:2], strict=True)) == {"price": "-2.0", "pet": "cat"}
    assert set(lines(model, seq, probabilities=True)[0]) == {
        "price",
        "pet_cat",
        "pet_dog",
        "pet_fox",
    }


@pytest.mark.backends
def test_classes_are_named_as_the_model_learned_them(lines):
    model = linear([[-9, 0], [0, 9], [9, 0]], "softmax", "sparse_categorical_crossentropy")
    model.fit(ks.TableSequence(TRAIN, X, "pet", **QUIET), verbose=0)
    for y in ("pet", None):
        seq = ks.TableSequence(TRAIN[1:], X, y, **QUIET)
        assert lines(model, seq) == [["pet"], ["dog"], ["fox"]]


def test_text_stays_text_in_a_spreadsheet(lines):
    notes = ["=1+1", " @SUM(A1)", "-2+3", "+cmd", "\t1", "-7", "-1.5e3", "a-b", "two\rlines"]
    table = pd.DataFrame({"=note": notes, "a": -1.0, "b": 0.0, "@y": ["-x", "=y", "=y"] * 3})
    seq = ks.TableSequence(table, X, "@y", class_names=["-x", "=y"], **QUIET)
    model = linear([[0, 0], [1, 0]], "softmax")
    header, *rows = lines(model, seq, ["=note", "a"])
    assert header == ["'=note", "a", "'@y"]
    assert [row[0] for row in rows] == [f"'{note}" for note in notes[:5]] + notes[5:]
    assert (float(rows[0][1]), rows[0][2]) == (-1, "'-x")
    assert lines(model, seq, probabilities=True)[0] == ["'-x", "'=y"]


def test_values_on_disk_and_in_a_pickle(tmp_path):
    values = np.random.default_rng(0).normal(size=(300, 2, 500)).astype(np.float32)
    model = keras.Sequential([keras.Input((2, 500)), keras.layers.Identity()])
    seq = ks.ArraySequence(values, batch_size=150, workers=0)
    result = ks.predict(model, seq, tmp_path / "a.npy", verbose=False)
    with pytest.raises(ValueError, match="has no table"):
        result.to_csv(tmp_path / "a.csv", ["id"])
    pickle.loads(pickle.dumps(result)).to_csv(tmp_path / "a.csv")
    table = pd.read_csv(tmp_path / "a.csv", index_col="key", dtype=np.float32)
    np.testing.assert_array_equal(table.to_numpy(), values.reshape(300, -1))


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_truth_values_and_kept_na_values_are_written_as_the_table_has_them(tmp_path, suffix):
    table = TRAIN.assign(id=[-1, 0, 1], land=["NA", "DE", "FR"], sold=[False, True, True])
    getattr(table, f"to_{suffix}")(path := tmp_path / f"train.{suffix}", index=False)
    seq = ks.TableSequence(path, {"row": ["a", "a"]}, "sold", na_values=["NA", 0], **QUIET)
    ks.predict(linear([[1, 0]], "sigmoid"), seq).to_csv(tmp_path / "out.csv", ["id", "land"])
    lines = (tmp_path / "out.csv").read_text().splitlines()
    assert lines == ["id,land,sold", "-1,NA,False", "0,DE,True", "1,FR,True"]
