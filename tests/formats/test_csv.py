"""How a CSV file is cut into rows and cells, for label tables and for all others alike."""

import bz2
import csv
import gzip
import io
import lzma
import random
import zipfile

import numpy as np
import pandas as pd
import pytest
import zstandard

import keras_stream as ks
from keras_stream.formats.csv import rows as csv_rows
from keras_stream.sources.files.finding import read_table
from tests.support.tables import rows, whole

FILES = ["0.png", "1.png", "2.png", "3.png"]


@pytest.fixture
def saved(tmp_path):
    def save(content, name="table.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return save


@pytest.fixture(params=["list", "sequence"])
def read(request, saved):
    """Gives the cells of some columns, as `from_table` or `TableSequence` gets them."""

    def columns(content, *names, name="table.csv", **options):
        path = saved(content, name)
        if request.param == "list":
            return list(read_table(path, names, **options).columns.values())
        (x,) = whole(rows(path, list(names), batch_size=10_000, **options))
        return [x[str(name)].tolist() for name in names]

    return columns


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(csv_rows, "BLOCK_CHARACTERS", 16)


TEXT = "file,price,count\n0.png,1.5,3\nJosé.png,-2,4\n"
SAVED = {
    "Windows": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "old Mac": TEXT.replace("\n", "\r"),
    "doubled line ends": TEXT.replace("\n", "\r\r\n"),
    "UTF-16": TEXT.replace(",", "\t").encode("utf-16"),
    "decimal commas": "sep=;\n" + TEXT.replace(",", ";").replace(".5", ",5"),
    "bars": TEXT.replace(",", " | "),
    "aligned": TEXT.replace(",", "   \t ").replace("\n", " \n "),
    "titles": f'Sales, as of May\n"second; "title\n\n# a note\n{TEXT}\n,,\n# the end\n\x1a',
    "spreadsheet": "Sales,,,,\n,,,,\n" + TEXT.replace("\n", ",,\n,,,,\n"),
    "title like a column": f"file\n\n{TEXT}",
    "spreadsheet title like a column": f"price,,\n{TEXT}",
    "full-width digits": TEXT.replace("1.5,3", "\uff11\uff0e\uff15,\uff13"),
    "commented header": f"# {TEXT}",
    "comments": TEXT.replace("3\n", '3\n# a "note\n#note\n# file,price,count\n'),
    "letter case": TEXT.replace("file,price", " File,PRICE "),
    "padded quotes": TEXT.replace("0.png,1.5", ' "0.png" , "1.5"'),
    "trailing delimiter": TEXT.replace("3\n", "3,\n").replace("4\n", "4,\n"),
    "joined": TEXT.replace("José", "\ufefffile,price,count\nJosé"),
    "sorted": "0.png,1.5,3\nfile,price,count\nJosé.png,-2,4\n",
    "R": '"file" "price" "count"\n"1" "0.png" 1.5 3\n"2" "José.png" -2 4\n',
    "R with tabs": "file\tprice\tcount\na\t0.png\t1.5\t3\nb\tJosé.png\t-2\t4\n",
    "gzip": gzip.compress(TEXT.encode()),
    "bzip2": bz2.compress(TEXT[:20].encode(), 1) + bz2.compress(TEXT[20:].encode(), 1),
    "xz": lzma.compress(TEXT.encode()),
    "Zstandard": b"\x50\x2a\x4d\x18\0\0\0\0" + zstandard.compress(TEXT.encode()),
}


@pytest.mark.parametrize("how", SAVED)
def test_files_as_people_save_them(read, how):
    expected = [["0.png", "José.png"], [1.5, -2], [3, 4]]
    assert read(SAVED[how], "file", "price", "count") == expected


@pytest.mark.parametrize(
    "how", ["decimal commas", "aligned", "titles", "spreadsheet", "commented header", "R"]
)
def test_the_header_is_found_without_names(saved, how):
    (x,) = rows(saved(SAVED[how]))[0]
    assert (list(x), x["price"].tolist()) == (["file", "price", "count"], [1.5, -2])


def test_a_zip_of_one_file_is_that_file(read, tmp_path):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("list.txt", "0.png 1\n")
    assert read(content.getvalue(), 0, 1, name="list.zip") == [["0.png"], [1]]
    assert read_table(tmp_path / "list.zip", [0]).folder == str(tmp_path)


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("0.png 65\n1.png 970\n", (0, 1)),
        ("65 0.png\r\n970 1.png \r\n", (1, 0)),
        ("2\nBald Young \n0.png  -1 65\n1.png   1 970\n", (0, "Young")),
        ("2\nBald Young \n0.png  -1 65\n1.png   1 970\n", (0, 2)),
        ("2\nimage_id x_1 width\n0.png    95  65\n1.png    72 970\n", ("image_id", "width")),
        ("# file y\n0.png 65\n1.png 970\n", ("file", "y")),
        ("0.png\t65\ta, b, c, d\n1.png\t970\te\n", (0, 1)),
        ("file,y\n0.png,65\n1.png,970\n", (0, 1)),
        (",0,1\n0,0.png,65\n1,1.png,970\n", (1, 2)),
        ("0,1\n0.png,65\n1.png,970\n", (0, 1)),
    ],
)
def test_lists_with_spaces_and_columns_by_number(read, content, columns):
    assert read(content, *columns) == [FILES[:2], [65, 970]]


def test_a_decimal_comma_is_no_delimiter(saved):
    (x,) = rows(saved("1,5;2,5\n3,5;4,25\n"), {"row": [0, 1]})[0]
    assert x["row"].tolist() == [[1.5, 2.5], [3.5, 4.25]]


def test_a_decimal_mark_holds_for_the_later_blocks_of_its_file(saved, small_blocks):
    path = saved("n\tprice\n" + "1\t1.100,5\n" * 9 + "2\t1.250\n" * 9)
    (prices,) = whole(rows(path, "price"))
    assert prices.tolist() == [1100.5] * 9 + [1250] * 9


def test_a_decimal_mark_that_shows_late_does_not_leave_the_start_misread(saved, small_blocks):
    path = saved("n\tprice\n" + "2\t1.250\n" * 40 + "1\t1.100,5\n" * 9)
    with pytest.raises(ValueError, match=r"'price' .* one decimal mark, but has ',' .*decimal="):
        rows(path, "price")
    (prices,) = whole(rows(path, "price", decimal=","))
    assert prices.tolist() == [1250] * 40 + [1100.5] * 9


@pytest.mark.parametrize(
    "content",
    ["file\tarea\tpeople\n0.png\t310,25\t8.470\n", "file;area;people\n0.png;310.25;8,470\n"],
)
def test_other_columns_put_the_usual_decimal_mark_in_doubt(saved, content):
    path, mark = saved(content), "," if "\t" in content else "."
    saved(b"", "0.png")
    with pytest.raises(ValueError, match=r"'people' .* ambiguous"):
        rows(path, "people")
    assert whole(rows(path, "people", decimal=mark))[0].tolist() == [8470]
    with pytest.raises(ValueError, match="or as a thousands mark"):
        ks.ImageListSequence.from_table(path, "file", "people", label_mode="float")


def test_lists_beside_decimal_points_are_not_taken_for_numbers(saved):
    path = saved('file,price,tags\n0.png,1.5,"4,6"\n0.png,2.25,10\n0.png,3.5,"4,11"\n')
    saved(b"", "0.png")
    for read in (
        lambda **options: rows(path, "price", "tags", **options),
        lambda **options: ks.ImageListSequence.from_table(path, "file", "tags", **options),
    ):
        with pytest.raises(ValueError, match=r"'tags' .* may hold lists.*label_separator"):
            read()
        assert read(label_separator=",").class_names == ["4", "6", "10", "11"]
    assert whole(rows(path, "tags", cast={"tags": "float64"}))[0].tolist() == [4.6, 10, 4.11]


def test_that_doubt_goes_to_other_tables_and_to_requests(saved):
    seq = rows(saved("area\tpeople\n310,25\t512\n2,5\t7\n"), {"row": ["area", "people"]})
    with pytest.raises(ValueError, match="or as a thousands mark"):
        seq.like(saved("area\tpeople\n310\t8.470\n", "other.csv"))
    with pytest.raises(ValueError, match="or as a thousands mark"):
        seq.preprocessor()({"area": "3", "people": "8.470"})


def test_like_reads_numbers_that_pandas_has_left_as_text(saved):
    path = saved("age;size\n39;1.100,5\n?;2,5\n41;1.250\n")
    seq = rows(path, {"row": ["age", "size"]}, impute="mean")
    for dtype in None, object:
        (x,) = whole(seq.like(pd.read_csv(path, sep=";", dtype=dtype)))
        assert x["row"].tolist() == [[39, 1100.5], [40, 2.5], [41, 1250]]


def test_a_column_that_a_guessed_encoding_may_hide_names_that_argument(saved):
    with pytest.raises(ValueError, match=r"no column 'Größe'.*`encoding=`.*a guess"):
        rows(saved("Fläche,Stadt\n3,München\n4,Köln\n".encode("cp1252")), "Größe")


def test_spaces_that_only_pandas_keeps_make_no_new_categories(saved):
    path = saved("age, work\n30, Private\n40, State\n")
    for first, other in ((path, pd.read_csv(path)), (pd.read_csv(path), path)):
        seq = rows(first, "work", categorical=["work"])
        assert whole(seq.like(other))[0].tolist() == [0, 1]


def test_spaces_in_names_and_labels_are_not_cut(read):
    assert read("my photo.png\n2024 trip.png\n", 0) == [["my photo.png", "2024 trip.png"]]
    assert read("0.png 1\n1.png 2\n", 0) == [FILES[:2]]
    with pytest.raises(ValueError, match=r"Line 2 .* has 3 cells, but the others have 2"):
        read("0.png cat\n1.png polar bear\n2.png dog\n", 0, 1)
    words = "0.png red fox\n1.png red panda\n"
    with pytest.raises(ValueError, match=r"'red fox' only the first word.*delimiter"):
        read(words, 0, 1)
    assert read(words, 0, 1, delimiter=" ")[1] == ["red", "red"]
    with pytest.raises(ValueError, match=r"Line 2 .* has 3 cells"):
        read(f"file label\n{words}", "file", "label")


def test_only_quoted_text_keeps_its_spaces(read):
    content = 'code,n\n"    return 1", 1\n  bare ,2\n"word "," 3"\n"# title",4\n'
    assert read(content, "code", "n") == [
        ["    return 1", "bare", "word ", "# title"],
        [1, 2, 3, 4],
    ]


@pytest.mark.parametrize("plain_rows", [0, 1100])
@pytest.mark.parametrize(
    "sentences",
    [
        ['"a', "b", 'c"', "d"],
        ['"a', "b", '"c', "d"],
        ["a", "b", "c", '"d'],
        ['"Stop," she said', 'a 5" disk', '"a" or "b"', "d"],
    ],
)
def test_a_stray_quote_in_a_tsv_is_text(read, sentences, plain_rows):
    sentences = ["plain"] * plain_rows + sentences
    for note in ("x", 'x"'):
        lines = [f"{sentence}\t{note}\t{n}\n" for n, sentence in enumerate(sentences)]
        found = read("sentence\tnote\tn\n" + "".join(lines), "sentence", "n")
        assert found == [sentences, list(range(len(sentences)))]


@pytest.mark.parametrize("delimiter", ",;\t|")
def test_what_the_csv_module_writes_comes_back(saved, small_blocks, delimiter):
    rng = random.Random(0)
    pieces = [*',;\t|"\n #', "\r\n", "word", "\u732b", "\u00c3\u00c2", "\u00bd"]
    for _ in range(40):
        notes = ["x" + "".join(rng.choices(pieces, k=rng.randrange(6))) + "y" for _ in FILES]
        writer = csv.writer(text := io.StringIO(), delimiter=delimiter)
        writer.writerows([("note", "file"), *zip(notes, FILES, strict=True)])
        content = text.getvalue().encode(rng.choice(["utf-8", "utf-16"]))
        assert read_table(saved(content), ["file", "note"]).columns == {
            "file": FILES,
            "note": notes,
        }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('0.png,"a\n1.png,b\n2.png,"c\n3.png,d\n', "opens on line 2 .* closes on line 4"),
        ('0.png,"big\n1.png,b\n2.png,12"\n3.png,d\n', "opens on line 2 .* closes on line 4"),
        ('0.png,a\n1.png,"b\n2.png,c\n', "opens on line 3 .* never closes"),
        ('0.png,"a, b" c\n', "line 2 .* in the middle of its cell"),
        ('0.png,"a\nb"\n\n# note\n1.png,b,c\n2.png,c\n', "Line 6 .* has 3 cells"),
        ("0.png,a\n1.png,b\n2.p", "Line 4 .* has 1 cell"),
    ],
)
def test_a_broken_row_is_named_by_its_line(read, small_blocks, content, message):
    with pytest.raises(ValueError, match=message):
        read(f"file,y\n{content}", "file", "y")


def test_rows_know_their_lines(saved):
    path = saved('Title\n\nfile,y\n0.png,"a\nb"\n\n# note\n1.png,\n')
    assert read_table(path, ["file", "y"]).lines == [4, 8]
    with pytest.raises(ValueError, match=r"line 8.*column 'y' is null"):
        rows(path, "y")


def test_quotes_that_may_be_stray_among_text_alone_are_told(read):
    with pytest.warns(ks.KerasStreamWarning, match="look like rows"):
        assert read('a,b\nu,"x\nv,y"\n', "a") == [["u"]]


def test_a_line_with_a_hash_is_a_row_if_it_has_all_its_cells(read):
    content = "file,y\n# a note, with, commas\n#note\n#4.png,a\n# 5.png,a\n0.png,b\n"
    assert read(content, "file") == [["#4.png", "0.png"]]
    for broken in ("text,y\nplain,0\n#fail, worst day,0\n", "text,y\n#win,a\n#fail, day,b\n"):
        with pytest.raises(ValueError, match=r"Line 3 .* has 3 cells"):
            read(broken + "plain,1\n" * 3, "text")
    with pytest.warns(ks.KerasStreamWarning, match="Line 3 .* read as a row"):
        markdown = 'text,y,note\nplain,0,a\n# Title,1,"b, c"\n# Other,0,\n# a note,,\n'
        assert read(markdown, "text") == [["plain", "# Title", "# Other"]]
    with pytest.warns(ks.KerasStreamWarning, match="Line 1 .* taken for a comment"):
        assert read("# made by me, in May\nu,v\nw,x\n", 0) == [["u", "w"]]


def test_one_word_over_one_column_may_be_a_header(read):
    with pytest.warns(ks.KerasStreamWarning, match="taken for a header"):
        assert read("file,y\n0.png,a\n1.png,b\n", 0, 1) == [FILES[:2], ["a", "b"]]
    with pytest.raises(ValueError, match="seems to have a header"):
        read("text,label\n" + "a,1\nb,0\n" * 5, 0, 1)
    assert read("a,\nb,1\nc,2\n", 0) == [["a", "b", "c"]]


def test_a_second_header_is_named_and_spoils_no_type(saved):
    values = {("Close", "ABC"): np.arange(9) + 0.5, ("Volume", "ABC"): np.arange(9)}
    frame = pd.DataFrame(values, pd.bdate_range("2024-01-01", periods=9, name="Date"))
    path = saved(frame.to_csv())
    with pytest.raises(ValueError, match=r"2 rows.*'ABC', as part of a second header.*skip"):
        rows(path, "Close")
    with pytest.warns(ks.KerasStreamWarning, match="Skipped 2"):
        x, y = whole(rows(path, "Close", "Volume", on_error="skip"))
    assert (x.tolist(), y.tolist()) == (frame["Close", "ABC"].tolist(), list(range(9)))


def test_a_last_row_of_totals_is_named(saved):
    with pytest.raises(ValueError, match=r"line 4.*last row of totals.*skip"):
        rows(saved(f"{TEXT}Total,-0.5,7\n\n"), "price")


def test_empty_rows_are_blank_unless_a_default_fills_them(saved, small_blocks):
    path = saved("a,note,b\n1,,1\n,,\n3,,3\n,late,\n" + ",,\n" * 20)
    assert whole(rows(path, "a", default=0))[0].tolist() == [1, 0, 3, 0]
    assert read_table(path, ["a"]).lines == [2, 4, 5]
    assert whole(rows(saved("a\n1\n\n3\n\n"), "a", default=0))[0].tolist() == [1, 0, 3]


def test_one_cell_may_be_longer_than_a_block(read, small_blocks):
    texts = ["short", "word " * 100 + "end", "line\n" * 100]
    content = pd.DataFrame({"text": texts, "n": range(3)}).to_csv(index=False)
    assert read(content, "text", "n") == [texts, [0, 1, 2]]


def test_a_list_has_one_type_for_a_column_of_many_blocks(saved, small_blocks):
    path = saved("file,y\n" + "0.png,1.10\n" * 5 + "1.png,x\n")
    assert read_table(path, ["file", "y"]).columns["y"] == ["1.10"] * 5 + ["x"]


def test_delimiter_and_encoding(read):
    content = "file\u00a6y\n0.png\u00a6\u043a\u043e\u0442, 1\n".encode("cp1251")
    options = {"delimiter": "\u00a6", "encoding": "cp1251"}
    assert read(content, "file", "y", **options)[1] == ["\u043a\u043e\u0442, 1"]
    legacy = "file,y\n0.png,Gr\u00fc\u00dfe vom B\u00e4r\n".encode("cp1252")
    with pytest.warns(ks.KerasStreamWarning, match="not Unicode"):
        assert read(legacy, "y") == [["Gr\u00fc\u00dfe vom B\u00e4r"]]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (b"file\n\xe4.png", {"encoding": "utf-8"}, "is not utf-8 text"),
        (b"file", {"encoding": "klingon"}, "`encoding` must be"),
        (b"file", {"delimiter": ", "}, "`delimiter` must be"),
        (gzip.compress(b"file\n0.png\n", mtime=0)[:-6], {}, "cut short or damaged"),
        (b"PK\3\4", {}, "Excel workbook"),
        (b" \n", {}, "is empty"),
        (b"file,y\n", {}, "has no rows"),
        (b"fiel,y\n0.png,1\n", {}, "no column 'file'.*Did you mean 'fiel'"),
        (b"file,file\na,b\n", {}, "2 columns"),
    ],
)
def test_what_cannot_be_read_names_its_cause(read, content, options, message):
    with pytest.raises(ks.KerasStreamError, match=message):
        read(content, "file", **options)
