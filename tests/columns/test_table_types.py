"""Tables whose types, headers and files could be read in two ways."""

import datetime
import json
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import keras_stream as ks
from tests.support.tables import rows, tar, whole, write


def text(path, content):
    path.write_text(content)
    return path


def test_integers_that_are_class_names_map_by_name(tmp_path):
    train = rows(
        text(tmp_path / "a.csv", "a,y\n0,1\n0,2\n0,3\n0,other\n"), "a", "y", label_mode="int"
    )
    file = text(tmp_path / "b.csv", "a,y\n0,3\n0,1\n0,2\n")
    assert whole(rows(file, "a", "y", class_names=train.class_names))[1].tolist() == [2, 0, 1]
    assert whole(rows(file, "a", "y", class_names=list("abcd")))[1].tolist() == [3, 1, 2]


@pytest.mark.parametrize("x", ["c", {"row": ["c", "n"]}])
def test_codes_of_different_vocabularies_are_not_joined(x):
    one, other = (pd.DataFrame({"c": list(own), "n": [1, 2]}) for own in ("uv", "vu"))
    first = rows(one, x, categorical=["c"])
    with pytest.raises(ValueError, match="different vocabularies"):
        ks.concat(first, rows(other, x, categorical={"c": ["v", "u"]}))
    assert ks.concat(first, rows(other, x, categorical=first.vocabularies)).num_samples == 4


def test_times_in_different_units_are_refused(tmp_path):
    for unit in ("ms", "us"):
        second = pa.array([datetime.timedelta(seconds=1)], pa.duration(unit))
        write(tmp_path / f"{unit}.parquet", {"t": second})
    with pytest.raises(ValueError, match="counts time in us, but earlier files count it in ms"):
        rows(tmp_path)


def test_a_header_is_not_guessed(tmp_path, cli):
    bare = text(tmp_path / "b.csv", "5.1,3.5,setosa\n4.9,3,setosa\n6.2,2,other\n")
    with pytest.raises(ValueError, match="seems to have no header"):
        rows(bare)
    report = cli("inspect", bare, "--y", 2, "--json")
    assert eval(report["python"]).num_samples == report["samples"] == 3
    pd.DataFrame(np.ones((2, 3))).to_csv(tmp_path / "c.csv", index=False)
    assert rows(tmp_path / "c.csv").num_samples == 2


@pytest.mark.parametrize("late", ["02134", "0x10"])
def test_a_late_id_is_not_made_a_number(tmp_path, late):
    text(tmp_path / "1.csv", "zip\n94110\n")
    text(tmp_path / "2.csv", f"zip\n{late}\n2134\n")
    with pytest.raises(ValueError, match=late):
        rows(tmp_path, "zip")
    assert whole(rows(tmp_path, "zip", cast={"zip": "string"}))[0][1] == late


@pytest.mark.parametrize("names", ["trainset testset", "TrainData TestData", "train holdout"])
def test_other_spellings_of_splits(tmp_path, names):
    for name in names.split():
        write(tmp_path / f"{name}.parquet", {"a": [1]})
    with pytest.raises(ValueError, match="different splits"):
        rows(tmp_path)


def test_json_lines_in_a_zip(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("rows.jsonl", '{"a": 1}\n{"a": 2}\n')
    assert whole(rows(tmp_path / "a.zip/rows.jsonl", "a"))[0].tolist() == [1, 2]


@pytest.mark.parametrize("kind", ["frame", "parquet", "jsonl", "csv"])
def test_numbers_as_categories_and_as_text(tmp_path, kind):
    columns = {"c": [10, 1, 2, 1]}
    table = pd.DataFrame(columns) if kind == "frame" else write(tmp_path / f"a.{kind}", columns)
    seq = rows(table, "c", categorical=["c"])
    assert seq.vocabularies == {"c": ["1", "2", "10"]}
    assert whole(seq)[0].tolist() == [2, 0, 1, 0]
    assert whole(rows(table, "c", cast={"c": "string"}))[0].tolist() == ["10", "1", "2", "1"]


def test_a_saved_vocabulary_for_numbered_columns(tmp_path):
    file = text(tmp_path / "a.csv", "1,b\n2,a\n")
    saved = json.loads(json.dumps(rows(file, 1, 0, categorical=[1]).vocabularies))
    assert whole(rows(file, 1, 0, categorical=saved))[0].tolist() == [1, 0]


@pytest.mark.parametrize("pattern", ["", "*/*.parquet", "month=*/*"])
def test_partitions_with_leading_zeros(tmp_path, pattern):
    frame = pd.DataFrame({"a": [1, 2], "month": ["01", "10"]})
    frame.to_parquet(tmp_path, partition_cols=["month"])
    assert whole(rows(tmp_path / pattern, "month"))[0].tolist() == [1, 10]


def test_commands_on_text_and_on_whole_floats(tmp_path, cli):
    first = text(tmp_path / "a.csv", "a,city,label\n1.0,u,0\n2.5,v,1\n")
    second = text(tmp_path / "b.csv", "a,city,label\n1,u,0\n3,v,1\n")
    assert len(cli("check", first, second, "--json", status=1)["leaks"]) == 1
    assert cli("bench", first, "--seconds", 0.01, "--json")["samples"] == 2


def test_members_that_are_not_neighbours_are_refused(tmp_path):
    shard = tar(tmp_path / "a.tar", {"a.txt": b"a", "b.txt": b"b", "a.cls": b"0", "b.cls": b"1"})
    with pytest.raises(ValueError, match="not next to"):
        ks.WebDatasetSequence(shard, "txt", "cls")


def test_a_point_that_may_part_thousands_is_not_guessed(tmp_path):
    file = text(tmp_path / "a.csv", "price;count\n4,5;1.200\n9,25;3\n")
    with pytest.raises(ValueError, match="decimal"):
        rows(file, "count")
    assert whole(rows(file, "count", decimal=","))[0].tolist() == [1200, 3]
