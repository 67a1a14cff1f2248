"""A request, and a table that is read `like` another, are read as the training rows were."""

import csv
import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import keras_stream as ks
from keras_stream.sources.volumes import loading
from tests.serving import cases
from tests.serving.test_preprocessor import exactly, inside, reloaded  # noqa: F401
from tests.support import dicom
from tests.support.tables import tar

IN_ORDER = {"workers": 0, "shuffle": False}
GERMAN = "area;fee;rooms;y\n1.250;0,5;1;1.000\n980,25;1,5;2;2,5\n2.100,50;2;3;3\n"


def written(name, text, encoding="utf-8"):
    Path(name).write_text(text, encoding)
    return name


def stacked(text, name="train.csv", **options):
    return ks.TableSequence(written(name, text), y="y", stack=True, **IN_ORDER, **options)


def test_a_request_has_the_decimal_mark_of_its_column():
    stacked(GERMAN)  # The second sequence gets its facts from the cache folder.
    preprocessor = reloaded(ks.TableSequence("train.csv", y="y", stack=True, **IN_ORDER))
    row = {"area": "1.250", "fee": "1,250", "rooms": "2"}
    assert preprocessor(row).tolist() == [[1250, 1.25, 2]]
    assert preprocessor(row | {"area": 1.25}).tolist() == [[1.25, 1.25, 2]]
    for cell, message in (({"area": "1.5"}, "decimal mark ','"), ({"rooms": "1.250"}, "ambiguous")):
        with pytest.raises(ks.KerasStreamError, match=message):
            preprocessor(row | cell)
    english = reloaded(stacked("a;b;y\n1.5;1,5;0\n2.5;2,5;1\n", "mixed.csv"))
    assert english({"a": "1,250", "b": "1,250"}).tolist() == [[1250, 1.25]]


@pytest.mark.parametrize(
    ("text", "area"),
    [
        ("area;fee;y\n1.250;1;2.000\n700;2;5\n", 1250),
        ("Area\tfee\n1.250\t1\n700\t2\n", 1250),
        ("area,fee\n1.250,1\n700,2\n", 1.25),
        ("area;fee\n1.250;1\n700.5;2\n", 1.25),
        ("area\tfee\n1.250\t1.5\n700\t2\n", 1.25),
    ],
)
def test_like_keeps_the_decimal_mark_unless_the_file_shows_another(text, area):
    batch = stacked(GERMAN, exclude=["rooms"]).like(written("test.csv", text))[0]
    assert batch[0][0, 0] == area
    assert "y" not in text or batch[1].ravel().tolist() == [2000, 5]


def test_windows_and_lists_of_files_keep_the_decimal_mark():
    train = written("train.csv", "t;sold\n0;1.250\n1;1.300\n2;980,5\n3;1.100,5\n")
    test = written("test.csv", "t;sold\n0;1.250\n1;1.300\n2;7\n")
    windows = ks.WindowSequence(train, "sold", 2, horizon=1, times="t", **IN_ORDER)
    rows = [{"t": 0, "sold": "1.250"}, {"t": 1, "sold": "1.300"}]
    assert reloaded(windows)(rows).ravel().tolist() == [1250, 1300]
    assert windows.like(test)[0][0].ravel().tolist() == [1250, 1300]

    first, second, *_ = cases.photos()
    train = written("files.csv", f"file;kg;town\n{first};1.250;Elm\n{second};2,5;Oak\n")
    options = {"input_columns": ["kg", "town"], "categorical": ["town"], "image_size": 8}
    listed = ks.ImageListSequence.from_table(train, "file", **options, **IN_ORDER)
    x = reloaded(listed)({"file": first, "kg": "1.250", "town": " Oak"})
    assert (x["kg"].tolist(), x["town"].tolist()) == ([1250], [1])
    test = written("more.csv", f"file;kg;town\n{first};1.250;Elm\n")
    assert listed.like(test)[0][0]["kg"].tolist() == [1250]


def test_joined_tables_pool_their_decimal_marks():
    whole = stacked("a;id;y\n1;1;0\n2;2;1\n", "whole.csv", exclude=["id"], cast={"a": "float32"})
    german = stacked("a;y\n1,5;0\n2;1\n", "german.csv", cast={"a": "float32"})
    assert reloaded(ks.concat(whole, german))({"a": "1.250"}).tolist() == [[1250]]
    english = stacked("a;y\n1.5;0\n2;1\n", "english.csv", cast={"a": "float32"})
    with pytest.raises(ks.KerasStreamError, match="read their data in different ways"):
        ks.concat(german, english).preprocessor()


def test_like_keeps_a_code_page_that_was_guessed():
    towns = ["Москва", "Новосибирск", "Екатеринбург", "Нижний Новгород", "Челябинск", "Уж"]
    written("train.csv", "town,y\n" + "".join(f"{town},1\n" for town in towns * 5), "cp1251")
    with pytest.warns(ks.KerasStreamWarning, match="which is a guess"):
        train = ks.TableSequence("train.csv", "town", "y", **IN_ORDER)
    for encoding in ("cp1251", "utf-8"):
        test = written(f"{encoding}.csv", "town,y\nУж,1\n", encoding)  # noqa: RUF001
        assert train.like(test)[0][0].tolist() == ["Уж"]


def test_spaces_around_a_cell_are_read_as_in_the_file():
    text = 'kg,town,note,y\n1.5, Elm , a ,0\n2.5," Oak"," b, c ",1\n3.5,Oak, ,1\n'
    options = {"categorical": ["town"], "default": {"note": "none"}}
    seq = ks.TableSequence(written("train.csv", text), y="y", **options, **IN_ORDER)
    assert exactly(reloaded(seq).batch(csv.DictReader(io.StringIO(text)))) == exactly(seq[0][0])
    frame = ks.TableSequence(pd.DataFrame({"note": [" a "]}), "note", **IN_ORDER)
    assert reloaded(frame)(" a ").tolist() == [" a "]


def test_a_key_may_be_absent_only_beside_those_of_the_training_data():
    seq = stacked("id,area,price,y\n1,1,10,0\n2,2,30,1\n", impute="median", exclude=["id"])
    preprocessor = reloaded(seq)
    for others in ({}, {"id": 7, "y": 1}, {"price": None, "note": 5}, {"price": "", "note": 5}):
        assert preprocessor({"area": 1} | others).tolist() == [[1, 20]]
    with pytest.raises(ks.KerasStreamError, match="lacks the key 'price', and has 'price_eur'"):
        preprocessor({"area": 1, "price_eur": 5, "id": 7})
    with pytest.warns(ks.KerasStreamWarning, match="'area' has infinity, which is kept"):
        assert preprocessor({"area": "inf", "price": 1}).tolist() == [[np.inf, 1]]
    marked = stacked("a,y\n1.5,0\ninf,1\n", "inf.csv", impute="median", na_values=["inf"])
    assert reloaded(marked)("inf").tolist() == [[1.5]]


def test_the_members_of_a_request_are_decoded_as_in_a_shard():
    np.save(array := io.BytesIO(), np.arange(2.0))
    members = {}
    for at in range(3):
        members[f"{at}.json"] = json.dumps({"site": at, "age": at, "note": "a"}).encode()
        members[f"{at}.npy"] = array.getvalue()
    x = {"site": "json.site", "row": "npy"}
    seq = ks.WebDatasetSequence(tar("a.tar", members), x, "json.age", impute="median", **IN_ORDER)
    preprocessor, text = reloaded(seq), '{"site": 40}'
    for given in (json.loads(text), text, text.encode(), io.BytesIO(text.encode())):
        found = preprocessor({"json": given, "npy": array.getvalue()})
        assert (found["site"].tolist(), found["row"].tolist()) == ([40], [[0, 1]])
    assert preprocessor({"json": b'{"note": "b"}', "npy": [0, 1]})["site"].tolist() == [1]
    for given, message in [
        (b'{"site": 4', "cannot be read from 'json'"),
        (b'{"site_id": 4}', "lacks the key 'json.site', and has 'json.site_id'"),
        (40, "expected a dict with 'site' under 'json'"),
    ]:
        with pytest.raises(ks.KerasStreamError, match=message):
            preprocessor({"json": given, "npy": [0, 1]})


@pytest.mark.parametrize("options", [{}, {"transform": lambda x, y: (x, y)}, {"cache": True}])
def test_a_padded_axis_has_at_least_one_position(options):
    options = {"batch_size": 1, **options, **IN_ORDER}
    frame = pd.DataFrame({"text": ["", "ab"], "ids": [[], [1, 2]], "y": [0, 1]})
    tokenizer = {"text": lambda text: list(text.encode())}
    table = ks.TableSequence(frame, y="y", tokenizer=tokenizer, **options)
    for x in (table[0][0], table[0][0], table.preprocessor()({"text": "", "ids": []})):
        assert (x["text"].tolist(), x["ids"].tolist()) == ([[0]], [[0]])
    Path("texts/a").mkdir(parents=True)
    written("texts/a/0.txt", "???")
    texts = ks.TextFolderSequence("texts", tokenizer=cases.vectorization(), **options)
    for x in (texts[0][0], texts[0][0], texts.preprocessor()("")):
        assert x.tolist() == [[0]]


def zipped(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, own in members.items():
            archive.writestr(name, own)
    return content.getvalue()


def test_an_uploaded_series_may_be_a_zip_or_its_slices(monkeypatch):
    Path("ct").mkdir()
    paths = dicom.series(Path("ct"), dicom.noise((4, 6, 5)))
    seq = ks.VolumeSequence(["ct"], **IN_ORDER)
    preprocessor, slices = reloaded(seq), [path.read_bytes() for path in paths]
    litter = {"__MACOSX/._0.dcm": b"junk", "README": b"A scan"}
    upload = zipped(dict(zip(map(str, paths), slices, strict=True)) | litter)
    for request in (upload, io.BytesIO(upload), slices, paths):
        assert exactly(preprocessor(request)) == exactly(seq[0][0])
    assert ks.load_volume([upload, upload]).shape[-1] == 2
    for request, message in [
        (zipped(litter), "the zip holds no DICOM files, but 'README'"),
        (upload[:-30], "list of members cannot be read"),
        (b"a" * 999, "no DICOM file and no zip of a DICOM series"),
    ]:
        with pytest.raises(ks.KerasStreamError, match=message):
            preprocessor(request)
    monkeypatch.setattr(loading, "MAX_INFLATED_BYTES", 100)
    with pytest.raises(ks.KerasStreamError, match="would inflate"):
        preprocessor(upload)


def test_a_batch_transform_of_the_labels_can_be_left_out():
    seq, paths = cases.detection()
    targets = seq.with_options(batch_transform=lambda x, y: (x, y["boxes"]))
    saved = reloaded(targets.with_options(batch_transform=None))
    assert exactly(saved.batch(paths)) == exactly(seq.preprocessor().batch(paths))


def test_only_ids_get_a_position_that_the_data_lacks():
    frame = pd.DataFrame({"amounts": [[], [1.5]], "tags": [[], ["a"]], "y": [0, 1]})
    amounts = ks.TableSequence(frame, "amounts", "y", batch_size=1, **IN_ORDER)
    tags = ks.TableSequence(frame, "tags", "y", categorical=["tags"], batch_size=1, **IN_ORDER)
    assert amounts[0][0].shape == (1, 0)
    assert tags[0][0].tolist() == tags.preprocessor()({"tags": []}).tolist() == [[1]]
