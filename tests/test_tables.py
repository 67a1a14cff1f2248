"""No row of a table vanishes in silence."""

import csv
import gzip
import random
from pathlib import Path

import numpy as np
import pytest

import keras_stream as ks
from keras_stream.data.lists.delimited import from_bytes
from tests.helpers import save_image

FILES = ["0.png", "1.png", "2.png", "3.png"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in [*FILES, "#4.png", "# 5.png", "my photo.png"]:
        save_image(tmp_path / name, np.zeros((4, 4, 3), np.uint8))


def read(content, *columns, **options):
    Path("table").write_bytes(content.encode() if isinstance(content, str) else content)
    return ks.ImageListSequence.from_table("table", *columns, workers=0, **options)


def names_of(data):
    return [data.class_names[label] for label in data.labels]


@pytest.mark.parametrize("suffix", [".png", ""])
@pytest.mark.parametrize(
    "sentences",
    [
        ['"a', "b", 'c"', "d"],
        ['"a', "b", '"c', "d"],
        ["a", "b", "c", '"d'],
        ['"Stop," she said', 'a 5" disk', '"a" or "b"', "d"],
    ],
)
def test_a_stray_quote_in_a_tsv_is_text(sentences, suffix):
    rows = [f'{n}{suffix}\t{sentence}\tx"\t{n}\n' for n, sentence in enumerate(sentences)]
    content = "path\tsentence\tnote\tn\n" + "".join(rows)
    assert names_of(read(content, "path", "sentence")) == sentences
    assert read(content, "path", "n").labels.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_what_the_csv_module_writes_comes_back(delimiter):
    rng = random.Random(0)
    pieces = [*',;\t|"\n #', "word", "\u732b", "\u00c3\u00c2", "\u00bd"]
    for _ in range(100):
        notes = ["x" + "".join(rng.choices(pieces, k=rng.randrange(6))) + "y" for _ in FILES]
        with open("table", "w", newline="", encoding=rng.choice(["utf-8", "utf-16"])) as file:
            writer = csv.writer(file, delimiter=delimiter)
            writer.writerows([("note", "file"), *zip(notes, FILES, strict=True)])
        table = from_bytes(Path("table").read_bytes(), "table", ["file", "note"])
        assert table.columns == {"file": FILES, "note": notes}


def test_stray_quotes_in_a_csv_are_pointed_out():
    with pytest.raises(ks.KerasStreamError, match=r"opens on line 2 .* closes on line 4"):
        read('file,y\n0.png,"a\n1.png,b\n2.png,"c\n3.png,d\n', "file", "y")
    with pytest.warns(ks.KerasStreamWarning, match="rows between are read as one cell"):
        assert read('file,y\n0.png,"a\n1.png,b"\n3.png,d\n', "file", "y").num_samples == 2


def test_a_line_with_a_hash_is_a_row_if_its_file_exists():
    content = "file,tags\n# a note, with, commas\n#4.png\n#note,\n# 5.png,a\n#4,\n0.png,b\n"
    assert read(content, "file").file_paths == ["#4.png", "# 5.png", "#4.png", "0.png"]
    with pytest.warns(ks.KerasStreamWarning, match=r"comments: line 2 \('#0.png'\)"):
        assert read("file,y\n#0.png\n1.png,a\n", "file", "y").file_paths == ["1.png"]


def test_rows_above_a_header_that_sorting_has_moved():
    assert names_of(read("0.png,a\nfile,y\nmy photo.png,b\n", "file", "y")) == ["a", "b"]


def test_a_header_is_no_class_where_columns_are_numbered():
    with pytest.warns(ks.KerasStreamWarning, match="taken for a header"):
        assert read("file,y\n0.png,1\n1.png,0\n", 0, 1).class_names == ["0", "1"]
    with pytest.raises(FileNotFoundError, match="If that line is a header"):
        read("id,y\n0,1\n1,0\n", 0, 1)


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("0.png 65\n1.png 970\n", (0, 1)),
        ("65 0.png\r\n970 1.png \r\n", (1, 0)),
        ("2\nBald Young \n0.png  -1 65\n1.png   1 970\n", (0, "Young")),
        ("2\nimage_id x_1 width\n0.png    95  65\n1.png    72 970\n", ("image_id", "width")),
        ('"file" "y"\n"1" "0.png" 65\n"2" "1.png" 970\n', ("file", "y")),
        ("# file y\n0.png 65\n1.png 970\n", ("file", "y")),
        ("0.png\t65\ta, b, c, d\n1.png\t970\te\n", (0, 1)),
    ],
    ids=["ImageNet", "CUB", "CelebA attributes", "CelebA boxes", "R", "savetxt", "commas in tabs"],
)
def test_lists_with_spaces(content, columns):
    data = read(content, *columns)
    assert (data.file_paths, data.labels.tolist()) == (FILES[:2], [65, 970])
    assert read(content, *columns[:1] if columns != (0, "Young") else columns).num_samples == 2


def test_spaces_in_names_and_labels_are_not_cut_in_silence():
    assert read("my photo.png\n", 0).file_paths == ["my photo.png"]
    with pytest.raises(ks.KerasStreamError, match=r"Line 2 .* has 3 cells, but the others have 2"):
        read("0.png cat\n1.png polar bear\n2.png dog\n", 0, 1)


def test_delimiter_and_encoding():
    content = "file:y\n0.png:\u043a\u043e\u0442, 1\n".encode("cp1251")
    assert names_of(read(content, "file", "y", delimiter=":", encoding="cp1251")) == [
        "\u043a\u043e\u0442, 1"
    ]
    legacy = "file,y\n0.png,b\u00e4r\n".encode("cp1252")
    with pytest.warns(ks.KerasStreamWarning, match="Windows-1252 .* 'b\u00e4r'"):
        assert names_of(read(legacy, "file", "y")) == ["b\u00e4r"]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"file\n\xe4.png", {"encoding": "utf-8"}, "is not utf-8 text"),
        (b"file\n\x81\x8d.png\n", {}, "Pass `encoding=`"),
        (b"file", {"encoding": "klingon"}, "`encoding` must be"),
        (b"file", {"delimiter": ", "}, "`delimiter` must be"),
        (gzip.compress(b"file\n0.png\n", mtime=0)[:-6], {}, "truncated or damaged"),
    ],
)
def test_what_cannot_be_read_names_its_cause(content, options, message):
    with pytest.raises(ks.KerasStreamError, match=message):
        read(content, "file", **options)


def test_labels_of_two_words_are_not_cut_in_silence():
    with pytest.warns(ks.KerasStreamWarning, match="'golden eagle' only the first word"):
        read("0.png golden retriever\n1.png golden eagle\n", 0, 1)


def test_a_count_of_the_files_is_not_the_file_of_that_number():
    with pytest.warns(ks.KerasStreamWarning, match="taken for a header"):
        data = read("2\nSmile Male\n1.png -1 1\n2.png 1 -1\n", 0, 1)
    assert (data.file_paths, data.labels.tolist()) == (["1.png", "2.png"], [-1, 1])
