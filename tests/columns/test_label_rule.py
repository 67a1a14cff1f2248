"""One table of cases, which every container must read alike."""

import numpy as np
import pandas as pd
import pytest

import keras_stream as ks
from tests.support import containers
from tests.support.helpers import save_image

ABC = ["a", "b", "c"]
HOT = [[1, 0, 0], [0, 0, 1], [0, 1, 1]]
TAGGED = np.float32([[1, 1, 0], [0, 1, 0], [0, 0, 1]])
TOKENS = np.int32([[3, 1, 1], [2, 5, -1], [7, -1, -1]])
COMPOSED, DECOMPOSED = "b\u00e4r", "ba\u0308r"
IMAGENET = ["tench, Tinca tinca", "goldfish, Carassius auratus", "maillot", "maillot, tank suit"]
MOODS = ["good", "very good", "bad", "very bad"]


@pytest.fixture(autouse=True)
def beside_an_image(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_image(tmp_path / containers.IMAGE, np.zeros((4, 4, 3), np.uint8))


def check_all(openers, labels, options, names, expected):
    for container, opened in openers.items():
        for functions in ({}, {"transform": lambda x, y: (x, y)}):
            data = opened(labels, **options, **functions)
            assert data.class_names == names, container
            np.testing.assert_array_equal(data[0][1], expected, container, strict=True)


def check_refused(openers, labels, options, message):
    for container, opened in openers.items():
        with pytest.raises(ks.KerasStreamError, match=message):
            opened(labels, **options)
            pytest.fail(f"{container} took them")


@pytest.mark.parametrize(
    ("labels", "options", "names", "expected"),
    [
        (["b", "a", "[b]"], {}, ["[b]", "a", "b"], np.int32([2, 1, 0])),
        (["b", "a", "b "], {"class_names": ["b", "a"]}, ["b", "a"], np.int32([0, 1, 0])),
        (["b", "a", "c"], {"label_mode": "categorical"}, ABC, np.eye(3, dtype="f")[[1, 0, 2]]),
        (["no", "yes"], {"label_mode": "binary"}, ["no", "yes"], np.float32([[0], [1]])),
        ([COMPOSED, DECOMPOSED, "a"], {}, ["a", COMPOSED], np.int32([1, 1, 0])),
        (["a", "A", "b"], {}, ["A", "a", "b"], np.int32([1, 0, 2])),
        (["cat", "Cat"], {"class_names": ["cat", "Cat"]}, ["cat", "Cat"], np.int32([0, 1])),
        (["NA", "EU"], {"class_names": ["NA", "EU"]}, ["NA", "EU"], np.int32([0, 1])),
        (["007", "100", "200"], {}, ["007", "100", "200"], np.int32([0, 1, 2])),
        (["1", "2", "other"], {"label_mode": "int"}, ["1", "2", "other"], np.int32([0, 1, 2])),
        (["720p", "1080p"], {}, ["1080p", "720p"], np.int32([1, 0])),
        (IMAGENET, {}, sorted(IMAGENET), np.int32([3, 0, 1, 2])),
        (MOODS, {}, sorted(MOODS), np.int32([1, 3, 0, 2])),
        ([2, 0, 1], {}, ["0", "1", "2"], np.int32([2, 0, 1])),
        ([5, 1, 1], {}, None, np.int32([5, 1, 1])),
        ([2**40, 1], {}, None, np.int64([2**40, 1])),
        ([2, 0], {"class_names": ABC}, ABC, np.int32([2, 0])),
        ([20, 10], {"class_names": ["10", "20"]}, ["10", "20"], np.int32([1, 0])),
        ([2, 0], {"label_mode": "categorical"}, ["0", "1", "2"], np.eye(3, dtype="f")[[2, 0]]),
        ([250, 100], {"label_mode": "float"}, None, np.float32([250, 100])),
        (["2", "0", "1"], {}, ["0", "1", "2"], np.int32([2, 0, 1])),
        ([True, False], {}, ["0", "1"], np.int32([1, 0])),
        ([1.0, 0.0, 0.1], {}, None, np.float32([1, 0, 0.1])),
        (["950.50", "12.25"], {}, None, np.float32([950.5, 12.25])),
        ([1.0, 0.0, 1.0], {"label_mode": "binary"}, ["0", "1"], np.float32([[1], [0], [1]])),
        ([1.5, 0.5], {"label_mode": "int"}, ["0.5", "1.5"], np.int32([1, 0])),
        (["b", "a"], {"label_mode": "text"}, None, np.array(["b", "a"], object)),
    ],
)
@pytest.mark.filterwarnings("ignore:.*Keras narrows 64-bit data")
def test_single_labels(labels, options, names, expected):
    check_all(containers.ALL, labels, options, names, expected)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (["1.5", "2.5", "3.5", "x"], {}, r"expected numbers.*'x'.*label_mode"),
        (["0", "1", "0", "ask"], {}, r"expected numbers.*'ask'.*label_mode"),
        (["$1,200.00", "$950.00", "$5"], {}, "amounts.*label_mode"),
        (["12 \u20ac", "7 \u20ac"], {}, "amounts.*label_mode"),
        (["12%", "7%"], {}, "amounts.*label_mode"),
        (["1.5 kg", "2.25 kg", "3 kg"], {}, "amounts.*label_mode"),
        (["a;b", "b", "c"], {}, "several tags.*label_separator=';'"),
        (["a|b", "c"], {"label_mode": "categorical"}, "several tags.*label_separator"),
        (["a,b", "b", "c"], {"label_mode": "tags"}, "several tags.*label_separator=','"),
        (["a b", "a", "b"], {}, "several tags.*label_separator=' '"),
        (["y/0.wav", "y/1.wav"], {}, "names of files.*label_mode"),
        ([f"a photo of thing {n}" for n in range(10)], {}, "free text.*label_mode"),
        ([f"user{n}" for n in range(150)], {}, "free text.*label_mode"),
        (["male", "female", "NA"], {}, "lack a label.*'NA'.*class_names"),
        (["male", "female", "?"], {"label_mode": "int"}, "lack a label.*class_names"),
        (["cat", "Cat", "dog"], {}, "letter case.*class_names"),
        ([">50K", ">50K.", "low"], {"label_mode": "int"}, "full stop.*class_names"),
        (["(0, 2)", "(4, 6)", "(0, 2)"], {}, "ranges or points.*label_mode"),
        (["['a']", "['b']", "['a', 'b"], {}, "is no whole list"),
        ([str(np.arange(2000))] * 3, {}, "is no whole list"),
        (["a", "d"], {"class_names": ABC}, "'d'.*`class_names` lacks"),
        ([0, 3], {"class_names": ABC}, "from 0 to 3.*3 names"),
        (ABC, {"label_mode": "binary"}, "exactly 2 classes"),
        ([-1, 1], {"label_mode": "categorical"}, "from -1 to 1"),
        (ABC, {"label_mode": "float"}, "expected numbers"),
    ],
)
def test_text_that_is_no_name_is_refused(labels, options, message):
    check_refused(containers.ALL, labels, options, message)


@pytest.mark.parametrize(
    ("labels", "options", "names", "expected"),
    [
        (HOT, {}, None, np.float32(HOT)),
        (HOT, {"class_names": ABC, "label_mode": "categorical"}, ABC, np.float32(HOT)),
        (HOT, {"label_mode": "tags"}, None, np.float32(HOT)),
        ([[1, 0], [0, 1], [1, 0]], {"label_mode": "int"}, None, np.int32([0, 1, 0])),
        ([[0.5, 7.0], [1.0, 4.0]], {}, None, np.float32([[0.5, 7], [1, 4]])),
        ([[3, 7], [1, 4]], {"label_mode": "float"}, None, np.float32([[3, 7], [1, 4]])),
        (["[1, 2]", "[3, 4]"], {}, None, np.float32([[1, 2], [3, 4]])),
        ([["a", "b"], ["b"], ["c"]], {}, ABC, TAGGED),
        (["['a', 'b']", "['b']", "['c']"], {}, ABC, TAGGED),
        (["a;b", "b", "c"], {"label_separator": ";"}, ABC, TAGGED),
        (["2,10", "10", "11"], {"label_separator": ","}, ["2", "10", "11"], TAGGED),
        (["[a, b]", "[b]", "[c]"], {"label_separator": ","}, ABC, TAGGED),
        (ABC, {"label_mode": "tags"}, ABC, np.eye(3, dtype=np.float32)),
        ([["a", "b"], ["b", "b"], ["c"]], {"label_mode": "tags"}, ABC, TAGGED),
        ([[2, 10], [10], [11]], {"label_mode": "tags"}, ["2", "10", "11"], TAGGED),
        ([[0, 1], [1], [2]], {"label_mode": "tags", "class_names": ABC}, ABC, TAGGED),
        ([["O", "O", "B"], ["O", "O"]], {}, ["B", "O"], np.int32([[1, 1, 0], [1, 1, -1]])),
        ([["b", "a"], ["c"]], {"label_mode": "sequence"}, ABC, np.int32([[1, 0], [2, -1]])),
        (["3 1 1", "2  5", "7"], {"label_mode": "sequence"}, None, TOKENS),
        (["1;2", "3;4.5"], {"label_mode": "float", "label_separator": ";"}, None,
         np.float32([[1, 2], [3, 4.5]])),
    ],
)  # fmt: skip
def test_several_values_for_each_sample(labels, options, names, expected):
    check_all(containers.WITH_LISTS, labels, options, names, expected)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([["a", "b"], ["b", "b"], ["c", "a"]], {}, "comes twice.*label_mode"),
        ([[2, 5], [1, 3]], {"label_mode": "categorical"}, "not one-hot.*label_mode"),
        (HOT, {"label_mode": "int"}, "exactly one 1"),
        (HOT, {"class_names": ["a", "b"]}, "2 names, but each row of labels has 3"),
        ([["a"], ["a", "b"]], {"label_mode": "binary"}, "one class or a one-hot row"),
        (["a b", "c", "d"], {"label_mode": "sequence"}, "lists of numbers"),
    ],
)
def test_lists_that_read_two_ways_are_refused(labels, options, message):
    check_refused(containers.WITH_LISTS, labels, options, message)


@pytest.mark.filterwarnings("ignore:.*Keras narrows 64-bit data")
def test_stored_arrays_of_integers_keep_their_type_and_python_lists_need_a_mode():
    ragged, even = [[3, 1, 1], [2, 5], [7]], [[3, 7], [1, 4]]
    check_all(containers.TYPED, ragged, {}, None, TOKENS.astype(np.int64))
    check_all(containers.TYPED, even, {}, None, np.int64(even))
    check_refused(containers.AS_WRITTEN, ragged, {}, "tags or tokens.*label_mode")
    check_all(containers.AS_WRITTEN, ragged, {"label_mode": "sequence"}, None, TOKENS)
    check_all(containers.AS_WRITTEN, even, {}, None, np.float32(even))
    large = [[2**24 + 1, 1], [5, 2]]
    check_all(containers.AS_WRITTEN, large, {}, None, np.int32(large))


@pytest.mark.parametrize("container", [name for name in containers.ALL if "CSV" in name])
def test_na_values_decides_whether_a_word_is_a_class(container):
    opened = containers.ALL[container]
    with pytest.raises(ks.KerasStreamError, match=r"na_values=\['NA'\]"):
        opened(["EU", "NA"])
    assert opened(["EU", "NA"], na_values=[]).class_names == ["EU", "NA"]
    with pytest.raises(ks.KerasStreamError, match=r"null|empty"):
        opened(["EU", "NA"], na_values=["NA"])


def test_several_columns_are_one_row_in_both_readers():
    frame = pd.DataFrame({"file": containers.IMAGE, "n": 1, "cat": [1, 0], "dog": [0, 1]})
    for options, names, expected in [
        ({}, ["cat", "dog"], np.float32([[1, 0], [0, 1]])),
        ({"class_names": ["dog", "cat"]}, ["dog", "cat"], np.float32([[0, 1], [1, 0]])),
        ({"label_mode": "int"}, ["cat", "dog"], np.int32([0, 1])),
    ]:
        y, options = {"kind": ["cat", "dog"]}, {**containers.PLAIN, **options}
        listed = ks.ImageListSequence.from_table(frame, "file", y, image_size=4, **options)
        for data in (listed, ks.TableSequence(frame, "n", y, **options)):
            assert data.class_names == {"kind": names}
            np.testing.assert_array_equal(data[0][1]["kind"], expected, strict=True)
