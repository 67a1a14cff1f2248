"""The same rows give the same batches from a table and from records."""

import copy
import io
import pickle

import numpy as np
import pandas as pd
import pytest
import soundfile

import keras_stream as ks
from keras_stream.formats.tfrecord.shards import Shards
from tests.support.helpers import ORDERED, photo
from tests.support.records import tf_feature, tf_write
from tests.support.tables import encoded, write


def _stored(value):
    if isinstance(value, list):
        return list(map(_stored, value))
    return value.encode() if isinstance(value, str) else value


def write_records(path, columns):
    """A record leaves out what is `None`."""
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    present = ({name: cell for name, cell in row.items() if cell is not None} for row in rows)
    return tf_write(path, [{name: _stored(cell) for name, cell in row.items()} for row in present])


class Container:
    """Saves columns in one format, and opens them."""

    def __init__(self, kind, folder):
        self.kind, self._folder, self._count = kind, folder, 0

    def save(self, columns):
        self._count += 1
        path = self._folder / f"{self._count}.{self.kind}"
        return write_records(path, columns) if self.kind == "tfrecord" else write(path, columns)

    def open(self, columns, *arguments, **options):
        sequence = ks.TFRecordSequence if self.kind == "tfrecord" else ks.TableSequence
        return sequence(self.save(columns), *arguments, **{**ORDERED, **options})


@pytest.fixture(params=["parquet", "tfrecord"])
def container(request, tmp_path):
    return Container(request.param, tmp_path)


@pytest.fixture(params=[{}, {"transform": lambda x, y: (x, y)}], ids=["batches", "samples"])
def either_way(request):
    return request.param


def test_rows_codes_and_classes_carry_over_to_other_data(container, either_way):
    columns = {
        "a": [1, 2, 3],
        "b": [0.5, 1.5, 2.5],
        "town": list("nsn"),
        "y": ["dog", "cat", "dog"],
    }
    x = {"row": ["a", "b", "town"]}
    train = container.open(columns, x, "y", categorical="town", **either_way)
    assert train[0][0]["row"].tolist() == [[1, 0.5, 0], [2, 1.5, 1], [3, 2.5, 0]]
    assert (train.vocabularies, train.class_names) == ({"town": ["n", "s"]}, ["cat", "dog"])
    assert train[0][1].tolist() == train.labels.tolist() == [1, 0, 1]
    x, y = train.like(container.save({"a": [4], "b": [0.5], "town": ["s"], "y": ["dog"]}))[0]
    assert (x["row"].tolist(), y.tolist()) == ([[4, 0.5, 1]], [1])
    kept = container.open(columns, "a", "y", label_mode="text", **either_way)
    assert kept[0][1].tolist() == columns["y"]


def test_several_outputs_have_their_own_classes_and_weights(container):
    columns = {"n": range(4), "kind": list("baaa"), "age": [1.5] * 4, "w": [0.5] * 4}
    names = {"kind": ["b", "a"]}
    seq = container.open(
        columns, "n", ["kind", "age"], class_names=names, sample_weight={"age": "w"}
    )
    _, y, weights = seq[0]
    assert (y["kind"].tolist(), y["age"].dtype) == ([0, 1, 1, 1], np.float32)
    assert weights["age"].tolist() == [0.5] * 4
    assert seq.class_weights("kind") == pytest.approx({0: 2, 1: 2 / 3})


@pytest.mark.parametrize("role", ["y", "sample_weight"])
def test_one_default_for_all_fills_no_label_and_no_weight(container, role):
    columns = {"rooms": [None, 3, 5], "price": [1.0, None, 3.0]}
    with pytest.raises(ValueError, match=r"'price'.*default=\{'price'"):
        container.open(columns, "rooms", default=0, **{role: "price"})
    seq = container.open(columns, "rooms", "price", default={"rooms": 0, "price": 9})
    assert [part.tolist() for part in seq[0]] == [[0, 3, 5], [1, 9, 3]]


def test_nan_is_no_label(container, either_way):
    columns = {"n": [1, 2], "y": [0.5, np.nan]}
    with pytest.raises(ValueError, match=r"'y'.*null.*default"):
        container.open(columns, "n", "y", **either_way)[0]
    assert container.open(columns, "n", "y", default={"y": 2})[0][1].tolist() == [0.5, 2]


@pytest.mark.parametrize("default", [2.5, {"gaps": 2.5}])
def test_a_fraction_fills_whole_numbers(container, either_way, default):
    seq = container.open({"gaps": [1, None], "full": [3, 4]}, default=default, **either_way)
    for x in (seq[0][0], seq.like(container.save({"gaps": [1, None], "full": [3, 4]}))[0][0]):
        assert (x["gaps"].tolist(), x["full"].dtype) == ([1, 2.5], np.int64)


@pytest.mark.parametrize("default", [0, {"pool": 0}])
def test_a_default_fills_an_empty_column_but_hides_no_misspelt_name(tmp_path, default):
    (path := tmp_path / "t.csv").write_text("rooms,pool\n3,\n")
    seq = ks.TableSequence(path, {"row": ["rooms", "pool"]}, default=default, **ORDERED)
    assert seq[0][0]["row"].tolist() == [[3, 0]]
    with pytest.raises(ValueError, match="no column 'room'"):
        ks.TableSequence(path, ["room", "pool"], default=default, **ORDERED)


@pytest.mark.parametrize("items", [["apple", "bread", "cheese"], [5, 7, 90]])
def test_padding_is_no_category(container, either_way, items):
    columns = {"history": [items[:2], items[2:]]}
    seq = container.open(columns, "history", categorical="history", **either_way)
    assert seq.vocabularies == {"history": list(map(str, items))}
    assert seq[0][0].tolist() == [[0, 1], [2, 3]]
    with pytest.raises(ValueError, match=r"padded with 0, which is the code of"):
        container.open(columns, "history", categorical="history", pad_value=0)


def test_audio_is_decoded(container):
    waves, clips = [np.linspace(-0.5, 0.5, 50 + extra) for extra in range(2)], []
    for wave in waves:
        soundfile.write(file := io.BytesIO(), wave, 8000, "FLOAT", format="WAV")
        clips.append(file.getvalue())
    (x,) = container.open({"sound": clips}, "sound", lengths=True, channel_axis=False)[0]
    assert x["sound_length"].tolist() == [50, 51]
    np.testing.assert_allclose(x["sound"], [[*waves[0], 0], waves[1]], atol=1e-6)


def test_images_can_be_cast(container):
    columns = {"image": [encoded(photo(), "PNG")]}
    (x,) = container.open(columns, "image", cast={"image": "float32"})[0]
    np.testing.assert_array_equal(x[0], photo().astype(np.float32), strict=True)


def test_any_column_groups_a_split_also_in_a_copy(container):
    seq = container.open({"n": range(40), "user": [f"u{n % 8}" for n in range(40)]}, "n")
    for own in (seq, pickle.loads(pickle.dumps(seq))):
        train, validation = (set(half[0][0] % 8) for half in own.split(0.25, groups="user"))
        assert (len(train), len(validation), train & validation) == (6, 2, set())


def test_workers_get_no_copy_of_a_frame():
    frame = pd.DataFrame({"n": range(40), "user": np.arange(40) % 8, "note": "unread " * 999})
    seq = ks.TableSequence(frame, "n", **ORDERED)
    assert b"unread" not in pickle.dumps(seq)
    assert copy.deepcopy(seq).split(0.25, groups="user")[1].num_samples == 10


# What only records have.


@pytest.fixture
def records(tmp_path):
    return Container("tfrecord", tmp_path)


@pytest.fixture
def records_read(monkeypatch):
    """The number of each record that is read after the shards were indexed."""
    numbers, read = [], Shards.read

    def counted(shards, indices, *arguments):
        numbers.extend(indices.tolist())
        return read(shards, indices, *arguments)

    monkeypatch.setattr(Shards, "read", counted)
    return numbers


@pytest.mark.parametrize(
    ("labels", "options", "names", "dtype"),
    [
        ([2, 0, 1], {}, ["0", "1", "2"], np.int32),
        ([2, 0, 0], {"label_mode": "categorical"}, ["0", "1", "2"], np.float32),
        ([-5, 0, 70_000], {}, None, np.int32),
        ([0, 1, 1], {"features": {"y": ks.Feature("int64")}}, ["0", "1"], np.int64),
    ],
)
def test_integer_labels_cost_no_pass(records, records_read, labels, options, names, dtype):
    seq = records.open({"n": [1, 2, 3], "y": labels}, "n", "y", **options)
    assert (records_read, seq.class_names) == ([], names)
    assert seq[0][1].dtype == dtype


def test_the_pass_for_text_classes_is_made_once(records, records_read):
    path = records.save({"n": [1, 2], "y": ["b", "a"]})
    for _ in range(2):
        assert ks.TFRecordSequence(path, "n", "y", **ORDERED).class_names == ["a", "b"]
    assert records_read == [0, 1]


@pytest.mark.parametrize(
    ("lists", "options", "expected"),
    [
        ([[1, 2], None, [3, 4]], {}, [[1, 2], [0, 0], [3, 4]]),
        ([[1, 2], None, [3]], {"default": 9}, [[1, 2], [0, 0], [3, 0]]),
        ([[1], None, [3]], {"default": {"ids": []}}, [[1], [0], [3]]),
    ],
)
def test_a_list_that_is_left_out_is_empty(records, either_way, lists, options, expected):
    x = records.open({"n": [1, 2, 3], "ids": lists}, "ids", lengths=True, **options, **either_way)[
        0
    ][0]
    assert x["ids"].tolist() == expected
    assert x["ids_length"].tolist() == [len(ids or ()) for ids in lists]


@pytest.mark.parametrize("tags", [["a", None, "b"], [["a"], None, ["b", "b"]], [3, None, 7]])
@pytest.mark.filterwarnings("ignore:.*get no tag")
def test_a_record_without_tags_has_none(records, tags):
    seq = records.open({"n": [1, 2, 3], "tags": tags}, "n", "tags", label_mode="tags")
    assert seq[0][1].tolist() == [[1, 0], [0, 0], [0, 1]]


def test_a_class_of_minus_one_is_no_label(tmp_path):
    for split, labels in (("a", [0, 1]), ("b", [-1, -1]), ("c", [1, -1])):
        samples = [{"n": 1, "y": label} for label in labels]
        ks.write_tfrecords(samples, tmp_path / split, class_names={"y": ["no", "yes"]})
    train = ks.TFRecordSequence(tmp_path / "a", "n", "y", **ORDERED)
    assert len(train.like(tmp_path / "b")[0]) == 1
    with pytest.raises(ValueError, match=r"'y': it is -1.*default.*skip"):
        train.like(tmp_path / "c")
    with pytest.warns(ks.KerasStreamWarning, match="Skipped 1"):
        seq = ks.TFRecordSequence(tmp_path / "c", "n", "y", on_error="skip", **ORDERED)
        assert [y.tolist() for _, y in seq] == [[1]]


def test_lists_of_images_are_padded_and_resized(records):
    image = encoded(photo(), "PNG")
    seq = records.open({"frames": [[image] * 2, None, [image]]}, "frames", lengths=True)
    (x,) = seq[0]
    assert x["frames_length"].tolist() == [2, 0, 1]
    np.testing.assert_array_equal(x["frames"][2], [photo(), 0 * photo()])
    assert seq.with_options(image_size=4)[0][0]["frames"].shape == (3, 2, 4, 4, 3)


def test_truth_values_are_the_same_categories_however_they_are_spelt(tmp_path):
    columns = {"flag": [True, False, True], "y": [1.0, 0.0, 1.0]}
    train = ks.TableSequence(
        write(tmp_path / "a.parquet", columns), "flag", "y", categorical="flag", **ORDERED
    )
    assert train.vocabularies == {"flag": ["False", "True"]}
    for spelling in (["true", "false"], ["True", "False"], ["TRUE", "FALSE"]):
        other = write(tmp_path / f"{spelling[0].encode().hex()}.csv", {"flag": spelling})
        assert train.like(other)[0][0].tolist() == [1, 0]


@pytest.mark.filterwarnings("ignore:.*get no tag")
def test_a_separator_splits_tags_although_a_row_has_none(container):
    columns = {"a": [0.0, 1.0, 2.0], "y": ["beach;sunset", None, "beach"]}
    seq = container.open(columns, "a", "y", label_separator=";")
    assert seq.class_names == ["beach", "sunset"]
    assert seq[0][1].tolist() == [[1, 1], [0, 0], [1, 0]]
    other = seq.like(container.save({"a": [0.0, 1.0], "y": [None, "sunset;beach"]}))
    assert other[0][1].tolist() == [[0, 0], [1, 1]]


@pytest.mark.filterwarnings("ignore:Skipped")
def test_nan_in_a_stacked_row_is_a_null(container, either_way):
    columns = {"a": [1.0, 2.0], "b": [0.5, float("nan")], "y": [0.0, 1.0]}

    def rows(**options):
        seq = container.open(columns, {"row": ["a", "b"]}, "y", **either_way, **options)
        return seq[0][0]["row"]

    with pytest.raises(ValueError, match="default"):
        rows()
    assert rows(default={"b": 7}).tolist() == rows(default=7).tolist() == [[1, 0.5], [2, 7]]
    assert rows(on_error="skip").tolist() == [[1, 0.5]]
    assert np.isnan(rows(default=float("nan"))[1, 1])


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize(("labels", "filler"), [([b"cat", b"dog"], "dog"), ([0, 1], 1)])
def test_an_empty_list_among_single_labels_of_records_is_a_gap(tmp_path, labels, filler):
    empty = tf_feature(labels[0])
    getattr(empty, empty.WhichOneof("kind")).value.pop()
    rows = [{"a": 0.5, "y": label} for label in (labels[0], empty, labels[1])]
    path = tf_write(tmp_path / "a.tfrecord", rows)

    def read(**options):
        return ks.TFRecordSequence(path, "a", "y", **ORDERED, **options)[0][1].tolist()

    with pytest.raises(ValueError, match=r"is empty in .*record 1.*default"):
        read()
    assert read(default={"y": filler}) == [0, 1, 1]
    assert read(on_error="skip") == [0, 1]


def test_advice_names_only_arguments_that_the_sequence_has(container):
    with pytest.raises(ValueError, match="class_names") as caught:
        container.open({"a": [1.0] * 3, "y": ["cat", "NA", "dog"]}, "a", "y")
    assert ("na_values" in str(caught.value)) == (container.kind != "tfrecord")


def test_two_numbers_other_than_0_and_1_are_binary_by_name(container):
    columns = {"a": [1.0, 2.0], "y": [2, 1]}
    with pytest.raises(ValueError, match=r"class_names=\['1', '2'\]"):
        container.open(columns, "a", "y", label_mode="binary")
    seq = container.open(columns, "a", "y", label_mode="binary", class_names=["1", "2"])
    assert seq[0][1].tolist() == [[1], [0]]
