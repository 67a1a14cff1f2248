"""Labels beside a list of files, in the forms that only Python can hold."""

import datetime
import shutil
import warnings

import keras
import numpy as np
import pandas as pd
import pytest

import keras_stream as ks
from tests.support.helpers import save_image, stacked

OPTIONS = {"image_size": 4, "shuffle": False, "workers": 0}
FILES = ["0.png", "1.png", "2.png"]
HOT = [[1, 0, 0], [0, 0, 1], [0, 1, 1]]
TAGGED = np.float32([[1, 1, 0], [0, 1, 0], [0, 0, 1]])
TOKENS = np.int32([[3, 1, 1], [2, 5, -1], [7, -1, -1]])


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for number, name in enumerate(FILES):
        save_image(tmp_path / name, np.full((4, 4, 3), number, np.uint8))


def arrays(rows, dtype=None):
    return [np.array(row, dtype) for row in rows]


@pytest.fixture(params=["list", "Series", "file"])
def labelled(request):
    def make(labels, **options):
        series = pd.Series(labels, index=[7, 5, 6])
        if request.param in ("list", "Series"):
            given = labels if request.param == "list" else series
            return ks.ImageListSequence(FILES, given, **{**OPTIONS, **options})
        pd.DataFrame({"file": FILES, "y": series}).to_csv("table.csv")
        return ks.ImageListSequence.from_table("table.csv", "file", "y", **{**OPTIONS, **options})

    return make


ABC = ["a", "b", "c"]


@pytest.mark.parametrize(
    ("labels", "options", "names", "expected"),
    [
        (arrays(HOT), {"class_names": ABC}, ABC, np.float32(HOT)),
        (arrays(HOT, bool), {"label_mode": "tags"}, None, np.float32(HOT)),
        (arrays(HOT, "float32"), {"label_mode": "categorical"}, None, np.float32(HOT)),
        ([list(row) for row in np.float64(HOT)], {}, None, np.float32(HOT)),
        (np.eye(3).tolist(), {"label_mode": "int"}, None, np.int32([0, 1, 2])),
        (arrays(np.ones((3, 2, 2))), {}, None, np.ones((3, 2, 2), np.float32)),
        ([("a", "b"), ("b",), ("c",)], {}, ABC, TAGGED),
        ([{"a", "b"}, {"b"}, {"c"}], {}, ABC, TAGGED),
        (arrays([["a", "b"], ["b"], ["c"]]), {}, ABC, TAGGED),
        ([list(row) for row in arrays([["a", "b"], ["b"], ["c"]])], {}, ABC, TAGGED),
        ([["a", "b"], ["b", "b"], ["c", "c"]], {"label_separator": ","}, ABC, TAGGED),
        ([["it's", 'x, "y"'], ['x, "y"'], ["z]"]], {}, ["it's", 'x, "y"', "z]"], TAGGED),
        (['["a","b"]', '["b"]', '["\\u00e9"]'], {}, ["a", "b", "\u00e9"], TAGGED),
        (arrays([[0, 1], [1], [2]]), {"label_mode": "tags", "class_names": ABC}, ABC, TAGGED),
        ([{0, 1}, {1}, {2}], {}, ["0", "1", "2"], TAGGED),
        (arrays([[3, 1, 1], [2, 5], [7]]), {}, None, TOKENS),
        (HOT, {"label_mode": "sequence"}, None, np.int32(HOT)),
        ([[1], [], [2, 3]], {"label_mode": "sequence", "pad_value": {"y": 0}}, None,
         np.int32([[1, 0], [0, 0], [2, 3]])),
        ([[0.5], [1.5, 2], [1]], {}, None, np.float32([[0.5, 0], [1.5, 2], [1, 0]])),
    ],
)  # fmt: skip
def test_each_kind_reads_alike_from_any_holder(labelled, labels, options, names, expected):
    data = labelled(labels, **options)
    assert data.class_names == names
    np.testing.assert_array_equal(data[0][1], expected, strict=True)
    one_by_one = labelled(labels, transform=lambda x, y: (x, y), **options)
    np.testing.assert_array_equal(one_by_one[0][1], expected, strict=True)


@pytest.mark.parametrize("labels", [[True, False, True], [True, True, True]])
def test_true_is_always_1(labelled, labels):
    assert labelled(labels)[0][1].tolist() == labels


def test_an_empty_cell_among_tags_is_pointed_out(labelled):
    with pytest.warns(ks.KerasStreamWarning, match="get no tag"):
        assert labelled([["a", "b"], None, ["b"]])[0][1].tolist() == [[1, 1], [0, 0], [0, 1]]
    assert labelled([["a", "b"], [], ["b"]])[0][1].tolist() == [[1, 1], [0, 0], [0, 1]]


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([("cat", 1.5), ("dog", 2.5), ("cat", 1.0)], {}, "names or integers as tags"),
        ([[1, 0], None, [0, 1]], {}, "empty in 1 row"),
        ([[1, 0], [0, float("nan")], [0, 1]], {}, "NaN in"),
        ([1.5, float("inf"), 2.0], {}, "expected numbers"),
        ([["a", 1], ["a"], ["b"]], {}, "both text and integers"),
    ],
)
def test_labels_that_have_no_reading_are_refused(labelled, labels, options, message):
    with pytest.raises(ks.KerasStreamError, match=message):
        labelled(labels, **options)


@pytest.mark.parametrize("label", [{"a": 1}, object(), datetime.date(2020, 1, 1), 1j, [{"a": 1}]])
def test_no_object_becomes_a_class(label):
    with pytest.raises(ks.KerasStreamError, match=r"item 1 .* holds a (dict|object|date|complex)"):
        ks.ImageListSequence(FILES, ["a", label, "b"], **OPTIONS)


def test_the_names_beside_a_folder_are_indexed_by_label():
    assert ks.ImageFolderSequence(".", labels=[1, 2, 3], **OPTIONS).class_names is None
    assert ks.ImageFolderSequence(".", labels=[1, 0, 1], **OPTIONS).class_names == ["0", "1"]


def test_class_names_stay_on_their_columns():
    frame = pd.DataFrame({"file": FILES, "Cat": [1, 0, 0], "dog": [0, 1, 1]})

    def read(names, **options):
        options.update(OPTIONS, class_names=names)
        whole = ks.ImageListSequence.from_table(frame, "file", ["cat", "dog"], **options)
        part = ks.ImageListSequence(FILES, frame[["Cat", "dog"]], **options)
        assert whole[0][1].tolist() == part[0][1].tolist()
        return whole[0][1].tolist()

    assert read(["dog", "cat"]) == [[0, 1], [1, 0], [1, 0]]
    assert read(["dog", "cat"], label_mode="int") == [1, 0, 0]
    assert read(["Katze", "Hund"]) == [[1, 0], [0, 1], [0, 1]]
    for names in (["dog", "bird"], ["cat", "dog", "bird"]):
        with pytest.raises(ks.KerasStreamError, match="`class_names`"):
            read(names)


def test_tags_and_tokens_in_several_columns():
    frame = pd.DataFrame(
        {"file": FILES, "p": ABC, "q": ["b", None, None], "m": 3, "n": [1, None, 2]}
    )
    read = ks.ImageListSequence.from_table
    assert (
        read(frame, "file", ["p", "q"], label_mode="tags", **OPTIONS)[0][1].tolist()
        == TAGGED.tolist()
    )
    tokens = read(frame, "file", ["m", "n"], label_mode="sequence", **OPTIONS)[0][1]
    np.testing.assert_array_equal(tokens, np.int32([[3, 1], [3, -1], [3, 2]]), strict=True)


@pytest.mark.parametrize(
    ("labels", "options", "names"),
    [
        (["label", "b", "c", "b", "b"], {}, ["b", "c"]),
        (["label", 0, 1, 0, 1], {}, ["0", "1"]),
        ([None, 0.5, 1.5, 0.5, 9.5], {}, None),
        (["z|b", "b", "c", "b", "b|c"], {"label_separator": "|"}, ["b", "c"]),
    ],
)
def test_a_row_that_will_be_skipped_makes_no_class(labels, options, names):
    paths = ["file", *FILES, "gone.png"]
    options.update(OPTIONS, sample_weight=range(5), on_error="skip")
    data = ks.ImageListSequence(paths, labels, **options)
    assert (data.class_names, data.file_paths) == (names, paths)
    assert np.ma.getmaskarray(data.labels).reshape(5, -1)[:, 0].tolist() == [1, 0, 0, 0, 0]
    shutil.copy(FILES[0], "file")  # Too late to get a label.
    with pytest.warns(ks.KerasStreamWarning, match="Skipped 2 bad"):
        assert stacked(data, 2).tolist() == [1, 2, 3]


def test_class_numbers_that_move_for_a_missing_class_are_pointed_out():
    with pytest.warns(ks.KerasStreamWarning, match="labels 'a' .* move up"):
        data = ks.ImageListSequence(["gone", *FILES], [*ABC, "b"], on_error="skip", **OPTIONS)
    assert data.class_names == ["b", "c"]


@pytest.mark.backends
def test_tokens_train_with_the_ctc_loss():
    labels = arrays([[1], [2], [1, 2, 1]])
    data = ks.ImageListSequence(FILES, labels, image_size=8, batch_size=1, pad_value=0, workers=1)
    model = keras.Sequential(
        [keras.Input((8, 8, 3)), keras.layers.Reshape((8, 24)), keras.layers.Dense(3)]
    )
    model.compile("adam", keras.losses.CTC())
    with data, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        assert np.isfinite(model.fit(data, epochs=2, verbose=0).history["loss"]).all()


@pytest.mark.parametrize(
    ("names", "expected"), [(["True", "False"], [0, 1, 1]), (["no", "yes"], [1, 0, 0])]
)
def test_truth_values_follow_their_names(labelled, names, expected):
    assert labelled([True, False, False], class_names=names).labels.tolist() == expected


def test_a_name_among_lists_of_tags_is_one_tag(labelled):
    data = labelled([["a", "b"], "b", "c"], label_mode="tags")
    np.testing.assert_array_equal(data.labels, TAGGED)
