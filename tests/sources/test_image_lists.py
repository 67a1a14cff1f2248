"""Path lists and label tables."""

import gzip
import os

import numpy as np
import pandas as pd
import pytest

import keras_stream as ks
from tests.support.helpers import ORDERED, photo, save_image, stacked
from tests.support.models import pooling_model

OPTIONS = {"image_size": 4, "shuffle": False, "workers": 0}
NAMES = ["007.png", "sub/caf\u00e9.jpg", "12.PNG"]
ROWS = [
    ["id", "kind", "score"],
    ["007", "ant", "1.5"],
    ["sub/caf\u00e9", "b\u00e4r", "-2"],
    ["12", "ant", "0.25"],
]


@pytest.fixture
def folder(tmp_path):
    for number, name in enumerate(NAMES):
        save_image(tmp_path / name, np.full((4, 4, 3), 50 * number, np.uint8))
    return tmp_path


def text(rows=ROWS, delimiter=",", end="\n"):
    return "".join(delimiter.join(row) + end for row in rows)


def from_table(folder, content, *columns, **options):
    (folder / "table.csv").write_bytes(content.encode() if isinstance(content, str) else content)
    return ks.ImageListSequence.from_table(folder / "table.csv", *columns, **OPTIONS, **options)


def with_labels(folder, cells, delimiter=",", **options):
    rows = [["id", "y"], *([row[0], cell] for row, cell in zip(ROWS[1:], cells, strict=True))]
    return from_table(folder, text(rows, delimiter), "id", "y", **options)


@pytest.mark.parametrize(
    "content",
    [
        text(),
        text(delimiter="\t"),
        text(delimiter=" , "),
        text(end="\r\n").encode("utf-8-sig"),
        text(end="\r"),
        text(delimiter="\t").encode("utf-16"),
        text().encode("utf-16-be"),
        gzip.compress(text().encode()),
        "sep=;\n" + text(delimiter=";").replace(".", ","),
        "\n" + text(end=",,\n,,,\n\n"),
        'Labels, by kind\n"second; "title\n# id,kind,score\n\n' + text(),
        text([[" ID", "Kind ", "SCORE"], *ROWS[1:]]),
        text([[f'"{cell}"' for cell in row] for row in ROWS])
        .replace("1.5", "1,5")
        .replace("0.25", "0,25"),
        "# " + text(),
        text().replace("/", "\\").replace("caf\u00e9", "cafe\u0301.JPG"),
        text([*ROWS[:2], ROWS[0], ["# note"], *ROWS[2:]]).rstrip(),
    ],
    ids=range(16),
)
def test_tables_as_people_save_them_read_like_clean_ones(folder, content):
    data = from_table(folder, content, "id", "kind")
    assert data.file_paths == [str(folder / name) for name in NAMES]
    assert (data.class_names, data.labels.tolist()) == (["ant", "b\u00e4r"], [0, 1, 0])
    assert data[0][0][:, 0, 0, 0].tolist() == [0, 50, 100]
    np.testing.assert_array_equal(
        from_table(folder, content, "id", "score")[0][1], np.float32([1.5, -2, 0.25]), strict=True
    )


@pytest.mark.parametrize(
    ("cells", "options", "names", "expected"),
    [
        (["2", "0", "1"], {}, ["0", "1", "2"], np.int32([2, 0, 1])),
        (["7", "10", "7"], {}, None, np.int32([7, 10, 7])),
        (["7", "1 200", "7\0"], {}, None, np.int32([7, 1200, 7])),
        (["007", "010", "007"], {}, ["007", "010"], np.int32([0, 1, 0])),
        (["7", "10", "7"], {"label_mode": "float"}, None, np.float32([7, 10, 7])),
        (["1.0", "0.0", "1.0"], {"label_mode": "int"}, ["0", "1"], np.int32([1, 0, 1])),
        (["b", "a", "b"], {"label_mode": "binary"}, ["a", "b"], np.float32([[1], [0], [1]])),
        (
            ["b", "a", "b"],
            {"label_mode": "categorical", "class_names": ["b", "c", "a"]},
            ["b", "c", "a"],
            np.float32([[1, 0, 0], [0, 0, 1], [1, 0, 0]]),
        ),
        (["1", "0", "1"], {"class_names": ["no", "yes"]}, ["no", "yes"], np.int32([1, 0, 1])),
        (
            ["a| b", "c", "b|a|a"],
            {"label_separator": "|"},
            ["a", "b", "c"],
            np.float32([[1, 1, 0], [0, 0, 1], [1, 1, 0]]),
        ),
        (['"1,234.5"', "1e3", "\u22123"], {}, None, np.float32([1234.5, 1000, -3])),
        (["1.234,5", "7", "0,5"], {"delimiter": ";"}, None, np.float32([1234.5, 7, 0.5])),
        (['"1,234"', "1", "2"], {"decimal": ","}, None, np.float32([1.234, 1, 2])),
    ],
)
def test_kinds_of_label(folder, cells, options, names, expected):
    data = with_labels(folder, cells, **options)
    assert data.class_names == names
    np.testing.assert_array_equal(data[0][1], expected, strict=True)


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["a", "", " "], {}, "'y' of .* is empty in 2 rows: line 3, line 4"),
        (["1.5", "n/a", "2.5"], {}, "empty in 1 row: line 3"),
        (["1", "ask", "2"], {}, r"line 3 \('ask'\).*label_mode"),
        (['"1,234"', "1", "2"], {}, "decimal="),
        (["1.234", "1", "2"], {"delimiter": ";"}, "decimal="),
        (["1e99", "1", "2"], {}, "does not fit in float32"),
        (["a", "b,c", "a"], {}, "Line 3 .* has 3 cells"),
        (["a", '"b', "a"], {}, "quote that opens on line 3"),
        (["a", "b", "c"], {"class_names": ["a", "b"]}, "has 'c', which `class_names` lacks"),
        (["0", "1", "2"], {"class_names": ["a", "b"]}, "run from 0 to 2"),
    ],
)
def test_labels_that_cannot_be_trusted_are_reported_up_front(folder, cells, options, message):
    with pytest.raises(ValueError, match=message):
        with_labels(folder, cells, **options)


def test_several_columns_weights_and_no_header(folder):
    content = "007,1,0,0.5\n12,0,1,2\n"
    data = from_table(folder, "id,cat,dog,w\n" + content, "id", ["cat", "dog"], weight_column="w")
    assert [part.tolist() for part in data[0][1:]] == [[[1, 0], [0, 1]], [0.5, 2]]
    assert (data.class_names, data.class_weights()) == (["cat", "dog"], {0: 1, 1: 1})
    assert from_table(folder, content, 0, [1, 2], label_mode="int")[0][1].tolist() == [0, 1]


def test_tables_that_are_not_what_was_asked_for(folder):
    for content, message in (
        (text(), "no column 'knid'.*Did you mean 'kind'"),
        (b"PK\3\4", "Excel workbook"),
        ("", "is empty"),
        ("id,knid\n", "no rows"),
        ("id,knid,knid\n007,a,b\n", "2 columns"),
    ):
        with pytest.raises(ValueError, match=message):
            from_table(folder, content, "id", "knid")


def test_data_frames(folder):
    frame = pd.DataFrame(
        {"Id": ["007", 12], "kind": ["a", "x"], "n": [1.234, 2], "tags": [["a", "b"], ["b"]]},
        index=[9, 3],
    )

    def labels(column):
        return ks.ImageListSequence.from_table(frame, "id", column, folder, **OPTIONS)[0][1]

    assert (labels("kind").tolist(), labels("tags").tolist()) == ([0, 1], [[1, 1], [0, 1]])
    np.testing.assert_array_equal(labels("n"), np.float32([1.234, 2]))
    frame.loc[3, "n"] = np.nan
    with pytest.raises(ValueError, match="empty in 1 row: row 1"):
        labels("n")


def test_missing_files_are_counted_without_a_stat_for_each(folder, monkeypatch):
    content = "id,y\n007,a\n" + "".join(f"gone{n},b\n" for n in range(500))
    calls, stat = [], os.stat
    monkeypatch.setattr(
        os, "stat", lambda *given, **named: calls.append(1) or stat(*given, **named)
    )
    with pytest.raises(
        FileNotFoundError, match=r"500 of the 501 files.*line 3 \(.*gone0'\).*495 more"
    ):
        from_table(folder, content, "id", "y")
    assert len(calls) < 20
    with pytest.warns(ks.KerasStreamWarning, match="Skipped 500"):
        assert (
            len(stacked(from_table(folder, content, "id", "y", on_error="skip", batch_size=501)))
            == 1
        )


def test_an_id_that_fits_two_files_is_refused(folder):
    save_image(folder / "007.jpg", photo())
    with pytest.raises(ValueError, match=r"could mean '007.jpg', '007.png'"):
        from_table(folder, text(), "id")


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (["b", "a", "b"], np.int32([1, 0, 1])),
        (np.int64([5, 2**40, 0]), np.int64([5, 2**40, 0])),
        (pd.Series([0.5, 1e-7, 2], index=[2, 1, 0]), np.float32([0.5, 1e-7, 2])),
        ([[1, 2.5], [3, 4], [5, 6]], np.float32([[1, 2.5], [3, 4], [5, 6]])),
        ([True, False, True], np.int32([1, 0, 1])),
    ],
)
def test_lists(folder, labels, expected):
    paths = [folder / name for name in NAMES]
    data = ks.ImageListSequence(paths, labels, sample_weight=[1, 2, 3], **OPTIONS)
    np.testing.assert_array_equal(data[0][1], expected, strict=True)
    assert (data[0][2].tolist(), data.file_paths) == ([1, 2, 3], list(map(str, paths)))


def test_bad_lists(folder):
    for paths, labels, message in (
        (NAMES, [1], "each of the 3 paths"),
        ([], None, "is empty"),
        ("a.png", None, "list of files"),
    ):
        with pytest.raises(ValueError, match=message):
            ks.ImageListSequence(paths, labels, directory=folder)


@pytest.mark.backends
def test_images_as_targets_and_a_table_through_fit(folder):
    target_options = {"image_size": 8, "color_mode": "grayscale"}
    data = ks.ImageListSequence(
        NAMES, NAMES[::-1], directory=folder, target_options=target_options, **OPTIONS
    )
    assert (data[0][1].shape, data[0][1][:, 0, 0, 0].tolist()) == ((3, 8, 8, 1), [100, 50, 0])
    assert (
        from_table(folder, "in,out\n007,12\n", "in", "out", label_mode="image")[0][1].max() == 100
    )
    history = pooling_model((4, 4, 3), "uint8").fit(
        from_table(folder, text(), "id", "score"), verbose=0
    )
    assert np.isfinite(history.history["loss"]).all()


def test_categories_beside_the_files(tmp_path):
    file = save_image(tmp_path / "a.png", photo())

    def houses(towns, categorical):
        (tmp_path / "a.csv").write_text("file,town\n" + "".join(f"{file},{it}\n" for it in towns))
        options = {"input_columns": ["town"], "categorical": categorical, **ORDERED}
        return ks.ImageListSequence.from_table(tmp_path / "a.csv", "file", **options)

    train = houses(["York", "Bath", "York"], ["town"])
    assert train.ordered().vocabularies == {"town": ["Bath", "York"]}
    assert (train[0][0]["town"].tolist(), train[0][0]["town"].dtype) == ([1, 0, 1], np.int32)
    with pytest.warns(ks.KerasStreamWarning, match="lacks: 'Hull'"):
        assert houses(["York", "Hull"], train.vocabularies)[0][0]["town"].tolist() == [1, 2]
    with pytest.raises(ValueError, match="differ"):
        ks.concat(train, houses(["York"], ["town"]))
    with pytest.raises(ValueError, match="line 3"):
        houses(["York", ""], ["town"])
    with pytest.raises(ValueError, match="`categorical` names 'file'"):
        houses(["York"], ["file"])
