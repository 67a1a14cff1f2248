"""In every format, cells keep what they hold, and no row comes or goes in silence."""

import cProfile
import datetime
import decimal
import json
import lzma
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import keras_stream as ks
from keras_stream.sources.files.finding import read_table
from tests.support.helpers import ORDERED
from tests.support.tables import rows, tar, whole, write

KINDS = ["csv", "jsonl", "parquet", "arrow", "pandas", "pandas with Arrow", "polars", "lazy"]


def holder(tmp_path, kind, columns):
    table = pa.table(columns)
    if kind in ("polars", "lazy"):
        frame = pytest.importorskip("polars").from_arrow(table)
        return frame.lazy() if kind == "lazy" else frame
    if kind.startswith("pandas"):
        return table.to_pandas(types_mapper=pd.ArrowDtype if "Arrow" in kind else None)
    return write(tmp_path / f"t.{kind}", table)


def column(table, name, **options):
    return whole(rows(table, name, **options))[0]


@pytest.mark.parametrize("kind", KINDS)
def test_nan_is_a_null(tmp_path, kind):
    table = holder(tmp_path, kind, {"file": ["a", "b"], "v": [1.5, np.nan]})
    with pytest.raises(ValueError, match=r"row 1 .*is null.*default"):
        rows(table, "v")
    assert column(table, "v", default=7).tolist() == [1.5, 7]
    np.testing.assert_array_equal(column(table, "v", default=np.nan), [1.5, np.nan])
    assert read_table(table, ["file", "v"]).columns["v"] == [1.5, ""]


@pytest.mark.parametrize("kind", KINDS)
def test_na_values_match_text_and_numbers_however_spelt(tmp_path, kind):
    columns = {"t": ["NA", "gone"], "i": [-999, 1], "f": pa.array([0.5, -999], pa.float32())}
    table, default = holder(tmp_path, kind, columns), {"t": "x", "i": 0, "f": 0}
    assert column(table, "t").tolist() == ["NA", "gone"]
    (x,) = rows(table, na_values=["gone", "-999.00"], default=default)[0]
    assert [values.tolist() for values in x.values()] == [["NA", "x"], [0, 1], [0.5, 0]]


@pytest.mark.parametrize("kind", KINDS)
def test_columns_go_by_number_and_in_any_letter_case(tmp_path, kind):
    table = holder(tmp_path, kind, {"a": [1, 2], "My Label": [0, 1], "b": [3, 4]})
    for label in ["my_label"] if kind == "jsonl" else ["my_label", 1]:
        x, y = rows(table, y=label)[0]
        assert ([values.tolist() for values in x.values()], y.tolist()) == (
            [[1, 2], [3, 4]],
            [0, 1],
        )


@pytest.mark.parametrize("kind", KINDS)
def test_a_default_fills_a_wholly_empty_column(tmp_path, kind):
    table = holder(tmp_path, kind, {"n": [1, 2], "pool": pa.array([None, None], pa.float64())})
    assert column(table, "pool", default={"pool": 0.5}).tolist() == [0.5, 0.5]
    assert column(table, "pool", default={"pool": "no"}).tolist() == ["no", "no"]
    with pytest.raises(ValueError, match="no column 'poll'"):
        rows(table, "poll", default=0)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_lists_of_integers_are_categories(tmp_path, kind):
    seq = rows(holder(tmp_path, kind, {"ids": [[50, 7], [9, 7]]}), "ids", categorical=["ids"])
    names = np.array(seq.vocabularies["ids"])[seq[0][0]]
    assert names.tolist() == [["50", "7"], ["9", "7"]]


@pytest.mark.parametrize("kind", ["parquet", "pandas with Arrow", "polars"])
def test_lists_keep_their_type_and_their_nulls(tmp_path, kind):
    lists = pa.array([[1, 2], [None, 4]], pa.list_(pa.uint8()))
    table = holder(tmp_path, kind, {"file": ["a", "b"], "v": lists})
    expected = np.uint8([[1, 2], [9, 4]])
    np.testing.assert_array_equal(column(table, "v", default=9), expected, strict=True)
    first, second = read_table(table, ["file", "v"]).columns["v"]
    assert (first.dtype, second) == (np.uint8, ["", 4])


def test_a_list_of_files_gets_the_odd_cells_of_a_frame_as_they_are():
    frame = pd.DataFrame({"file": [Path("a"), 12, "007"], "y": [{"b", "a"}, ["c"], "d"]})
    assert read_table(frame, ["file", "y"]).columns == {
        "file": ["a", 12, "007"],
        "y": [["a", "b"], ["c"], "d"],
    }


def test_infinity_is_told(tmp_path):
    path = write(tmp_path / "t.csv", {"ratio": [1.5, np.inf]})
    with pytest.warns(ks.KerasStreamWarning, match="'ratio' has infinity"):
        rows(path)
    assert column(path, "ratio", na_values="inf", default=0).tolist() == [1.5, 0]


def test_true_among_amounts_needs_a_cast(tmp_path):
    (path := tmp_path / "t.jsonl").write_text('{"v": 250}\n{"v": true}\n{"v": 3}')
    with pytest.raises(ValueError, match=r"row 1 .*holds True.*cast"):
        rows(path, "v")
    assert column(path, "v", cast={"v": "int32"}).tolist() == [250, 1, 3]


@pytest.mark.parametrize("axes", [(0, 1, 2, 3), (0, 2, 1, 3), (0, 3, 2, 1)])
def test_tensors_keep_their_shape(tmp_path, axes):
    stored = np.arange(48, dtype="float32").reshape(2, 2, 3, 4).transpose(axes)
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(stored)
    with_null = pa.concat_arrays([tensors, pa.nulls(1, tensors.type)])
    found = column(write(tmp_path / "t.arrow", {"x": with_null}), "x", default=-1)
    np.testing.assert_array_equal(found[:2], stored)
    assert (found[2] == -1).all()


def test_tensors_whose_axes_read_two_ways_are_refused(tmp_path):
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(
        np.ones((2, 2, 3, 4)).transpose(0, 2, 3, 1)
    )
    with pytest.raises(ValueError, match="ascontiguousarray"):
        rows(write(tmp_path / "t.arrow", {"x": tensors}))


def test_far_times_of_spark(tmp_path):
    times = [datetime.datetime(2020, 1, 1), datetime.datetime(9999, 12, 31)]
    options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
    pq.write_table(pa.table({"until": times}), tmp_path / "t.parquet", **options)
    assert column(tmp_path / "t.parquet", "until").astype("datetime64[us]").tolist() == times


def test_large_decimals(tmp_path):
    ids, price = [10**30 + 1, 2], decimal.Decimal("12345678901234567890.12")
    columns = {"id": pa.array(ids, pa.decimal128(38)), "price": [price] * 2}
    path = write(tmp_path / "t.parquet", columns)
    assert column(path, "id").tolist() == list(map(str, ids))
    assert column(path, "id", cast={"id": "float64"}).tolist() == [1e30, 2]
    assert column(path, "price").tolist() == [float(price)] * 2
    assert column(path, "price", cast={"price": "string"}).tolist() == [str(price)] * 2


def test_partitions_keep_their_zeros(tmp_path):
    table = pa.table({"v": [1, 2], "zip": ["01234", "1234"], "month": ["01", "10"]})
    pq.write_to_dataset(table, tmp_path, ["zip", "month"])
    assert column(tmp_path, "zip").tolist() == ["01234", "1234"]
    assert column(tmp_path, "month", cast={"month": "string"}).tolist() == ["01", "10"]


def test_csv_files_in_partitions(tmp_path):
    for year in (2023, 2024):
        write(tmp_path / f"year={year}/a.csv", {"v": [1]})
    assert rows(tmp_path, "v", "year")[0][1].tolist() == [2023, 2024]


@pytest.mark.parametrize("orient", ["columns", "index", "split", "table", "records", "lists"])
@pytest.mark.parametrize("indent", [None, 2])
def test_json_as_pandas_saves_it(tmp_path, orient, indent):
    frame = pd.DataFrame({"a": [5, 6, 7], "y": [0, 1, 0]}, index=[10, 2, 1])
    if orient == "lists":
        (tmp_path / "t.json").write_text(json.dumps(frame.to_dict("list"), indent=indent))
    else:
        frame.to_json(tmp_path / "t.json", orient=orient, indent=indent)
    x, y = rows(tmp_path / "t.json", y="y")[0]
    assert (list(x), x["a"].tolist(), y.tolist()) == (["a"], [5, 6, 7], [0, 1, 0])


def test_one_json_object_of_lists_may_be_a_record(tmp_path):
    for name in ("a.json", "b.json", "c.jsonl"):
        (tmp_path / name).write_text('{"ids": [1, 2], "mask": [1, 1]}\n')
    assert column(tmp_path / "c.jsonl", "ids").tolist() == [[1, 2]]
    with pytest.raises(ValueError, match="one record, or 2 rows saved by columns"):
        rows(tmp_path / "*.json", "ids")


@pytest.mark.parametrize("kind", ["csv", "parquet", "feather"])
def test_a_saved_pandas_index_is_no_input(tmp_path, kind):
    frame, path = pd.DataFrame({"a": [5, 6, 7]}, index=[9, 3, 4]), tmp_path / f"t.{kind}"
    getattr(frame, f"to_{kind}")(path)
    if kind == "csv":
        pd.read_csv(path).to_csv(path)
    assert list(rows(path)[0][0]) == ["a"]


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_empty_shards_are_passed_over(tmp_path, kind):
    table = pa.table({"x": [1.5, 2.5]})
    write(tmp_path / f"part-1.{kind}", table)
    if kind == "parquet":
        options = {"compression": "none", "use_dictionary": False}
        pq.write_table(table.slice(0, 0), tmp_path / "part-0.parquet", **options)
    else:
        (tmp_path / f"part-0.{kind}").touch()
    assert rows(tmp_path)[0][0]["x"].tolist() == [1.5, 2.5]
    if kind != "parquet":
        (tmp_path / f"download.{kind}").touch()
        with pytest.warns(ks.KerasStreamWarning, match="download.* is empty"):
            rows(tmp_path)


def test_a_delta_table_has_the_files_of_its_log(tmp_path):
    def commit(version, *actions):
        (log / f"{version:020}.json").write_text("\n".join(map(json.dumps, actions)))

    (log := tmp_path / "_delta_log").mkdir()
    for number in range(3):
        write(tmp_path / f"day=a b/{number}.parquet", {"v": [number]})
    first, second = ({"path": f"day=a%20b/{number}.parquet"} for number in range(2))
    commit(0, {"add": first})
    commit(1, {"remove": first}, {"add": second})
    for table in (tmp_path, tmp_path / "*/*.parquet", tmp_path / "day=a b"):
        assert column(table, "v").tolist() == [1]
    (log / f"{0:020}.json").unlink()
    with pytest.raises(ValueError, match="lacks some of its versions"):
        rows(tmp_path)
    pq.write_table(pa.table({"add": [first]}), log / f"{0:020}.checkpoint.parquet")
    assert column(tmp_path, "v").tolist() == [1]
    commit(2, {"add": {**second, "deletionVector": {"cardinality": 1}}})
    with pytest.raises(ValueError, match="deletion vectors"):
        rows(tmp_path)


def test_an_iceberg_table_is_refused(tmp_path):
    write(tmp_path / "data/0.parquet", {"v": [1]})
    (tmp_path / "metadata").mkdir()
    (tmp_path / "metadata/v1.metadata.json").touch()
    with pytest.raises(ValueError, match="Iceberg"):
        rows(tmp_path)


def test_a_data_set_that_is_filtered_anew_has_its_new_rows(tmp_path):
    datasets.Dataset.from_dict({"v": list(range(4))}).save_to_disk(tmp_path / "set")
    dataset = datasets.load_from_disk(tmp_path / "set")
    for chosen in ([0, 1], [2, 3]):
        part = dataset.select(chosen[::-1], keep_in_memory=True, new_fingerprint="same")
        assert column(part, "v").tolist() == chosen[::-1]


def test_a_declared_class_of_minus_one_is_no_label():
    dataset = datasets.Dataset.from_dict({"file": ["a", "b"], "y": [1, -1]})
    dataset = dataset.cast_column("y", datasets.ClassLabel(names=["no", "yes"]))
    table = read_table(dataset, ["file", "y"])
    assert (table.columns["y"], table.class_names) == ([1, ""], {"y": ["no", "yes"]})


def test_members_of_a_shard_take_any_compression(tmp_path):
    shard = tar(tmp_path / "a.tar", {"a.txt.xz": lzma.compress(b"one"), "b.txt": b"two"})
    assert ks.WebDatasetSequence(shard, "txt", **ORDERED)[0][0].tolist() == ["one", "two"]


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_work_grows_no_faster_than_the_columns(tmp_path, kind):
    def calls(count):
        names = [f"c{number}" for number in range(count)]
        path = write(tmp_path / f"{count}.{kind}", dict.fromkeys(names, (1, 2)))
        with cProfile.Profile() as profile:
            rows(path, {"row": names})
        return sum(entry.callcount for entry in profile.getstats())

    calls(2)
    assert calls(200) < 5.5 * calls(40)


def test_categories_match_however_each_container_spells_them(tmp_path):
    frame = pd.DataFrame(
        {
            "flag": [True, False],
            "whole": [2.0, 1.0],
            "small": np.float32([0.3, 0.1]),
            "day": pd.to_datetime(["2020-01-02", "2020-01-01"]),
        }
    )
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "a.csv", index=False)
    tables, names = [frame, tmp_path / "a.parquet", tmp_path / "a.csv"], list(frame.columns)
    for first in tables:
        train = ks.TableSequence(first, {"row": names}, categorical=names, **ORDERED)
        for other in tables:
            assert train.like(other)[0][0]["row"].tolist() == [[1] * 4, [0] * 4]


def test_the_bins_of_pandas_are_classes(tmp_path):
    frame = pd.DataFrame({"a": [1, 5, 9, 2]})
    frame["bin"] = pd.cut(frame["a"], [0, 3, 6, 10])
    frame.to_csv(tmp_path / "a.csv", index=False)
    for table in (frame, tmp_path / "a.csv"):
        seq = ks.TableSequence(table, "a", "bin", **ORDERED)
        assert seq.class_names == ["(0, 3]", "(3, 6]", "(6, 10]"]
        assert seq[0][1].tolist() == [0, 1, 2, 0]


@pytest.mark.filterwarnings("ignore:Skipped")
def test_a_label_of_empty_text_is_a_null():
    frame = pd.DataFrame({"a": [1, 2, 3], "y": ["cat", "", "dog"]})
    assert ks.TableSequence(frame, "a", "y", on_error="skip", **ORDERED)[0][0].tolist() == [1, 3]
    assert ks.TableSequence(frame, "a", "y", default={"y": "dog"}).labels.tolist() == [0, 1, 1]


def test_a_number_that_may_mean_two_columns_is_refused(tmp_path):
    frame = pd.DataFrame(np.arange(12).reshape(4, 3) + 0.5)
    frame.to_csv(tmp_path / "indexed.csv")
    frame.set_axis(["2", "0", "1"], axis=1).to_parquet(tmp_path / "moved.parquet")
    for name, first in (("indexed.csv", 0.5), ("moved.parquet", 1.5)):
        with pytest.raises(ValueError, match="as text"):
            ks.TableSequence(tmp_path / name, 0, 1)
        assert ks.TableSequence(tmp_path / name, "0", "1", **ORDERED)[0][0][0] == first


def test_a_header_is_no_sample_where_columns_go_by_number(tmp_path):
    rows = [[5, 6, 1], [7, 8, 0], [3, 9, 1]]
    pd.DataFrame(rows).to_csv(tmp_path / "integers.csv", index=False)
    assert ks.TableSequence(tmp_path / "integers.csv", 0, 2).labels.tolist() == [1, 0, 1]
    np.savetxt(tmp_path / "counted.csv", np.arange(9).reshape(3, 3), "%d", ",")
    assert ks.TableSequence(tmp_path / "counted.csv", 0, 2).labels.tolist() == [2, 5, 8]
    (tmp_path / "texts.csv").write_text("text,label\nfine,good\nawful,bad\n")
    with pytest.raises(ValueError, match="seems to have a header"):
        ks.TableSequence(tmp_path / "texts.csv", 0, 1)


def test_a_count_may_be_named_with_a_hash(tmp_path):
    (tmp_path / "a.csv").write_text("# of rooms,y\n3,0\n4,1\n")
    x, _ = ks.TableSequence(tmp_path / "a.csv", y="y", **ORDERED)[0]
    assert x["# of rooms"].tolist() == [3, 4]


def test_like_says_where_the_advised_option_belongs():
    train = ks.TableSequence(pd.DataFrame({"a": [1.0, 2.0], "y": [0, 1]}), "a", "y")
    with pytest.raises(ValueError, match=r"options of the original sequence.*default"):
        train.like(pd.DataFrame({"a": [1.0, None]}))
