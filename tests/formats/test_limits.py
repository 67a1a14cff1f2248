"""Input past a limit of docs/limits.md is refused by name, with little memory."""

import gzip
import json
import struct
import zipfile

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pytest
import zarr

import keras_stream as ks
from keras_stream.errors import DataError
from keras_stream.formats import json_files, text_files
from keras_stream.formats.csv import rows as csv_rows
from keras_stream.formats.tfrecord import framing
from tests.support.caps import capped
from tests.support.tables import rows, whole

HERE = {"workers": 0}
HUGE_SHAPES = [(10**15,), (10**9, 10**7), (2, 10**8, 10**6)]


def npy_header(shape):
    text = repr({"descr": "<f4", "fortran_order": False, "shape": shape}).encode() + b"\n"
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(text)) + text + bytes(64)


@pytest.mark.parametrize("shape", [*HUGE_SHAPES, (10**15, 0)])
def test_numpy_files_that_declare_petabytes(tmp_path, shape):
    (tmp_path / "a.npy").write_bytes(npy_header(shape))
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", npy_header(shape))
    for name in ("a.npy", "a.npz/x.npy"):
        with capped(), pytest.raises(DataError, match=r"limit|truncated"):
            ks.ArraySequence(tmp_path / name, **HERE)
    for name, options in [("a.npy", {}), ("a.npz", {"x": "x"})]:
        with capped(), pytest.raises(ks.KerasStreamError, match=rf"{name}.*limit"):
            ks.ArrayFilesSequence([tmp_path / name], **options, **HERE)[0]


@pytest.mark.parametrize("shape", HUGE_SHAPES)
def test_stores_that_declare_petabytes(tmp_path, shape):
    chunks = (1,) * len(shape)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        stores = [
            file.create_dataset("x", shape, "f4", chunks=chunks),
            zarr.create_array(tmp_path / "a.zarr", shape=shape, dtype="f4", chunks=chunks),
        ]
        for store in stores:
            with capped(), pytest.raises(DataError, match=r"`x` .* limit"):
                ks.ArraySequence(store, store, **HERE)


def test_a_small_array_in_a_huge_chunk(tmp_path):
    store = zarr.create_array(tmp_path / "a.zarr", shape=(4,), dtype="f4", chunks=(10**15,))
    with pytest.raises(DataError, match=r"chunks .* limit"):
        ks.ArraySequence(store, **HERE)


@pytest.mark.parametrize("is_nested", [False, True])
def test_arrow_files_of_endless_nulls(tmp_path, is_nested):
    column = pa.Array.from_buffers(pa.null(), 10**15, [None], null_count=10**15)
    if is_nested:
        column = pa.LargeListArray.from_arrays([0, len(column)], column)
    batch = pa.record_batch({"a": column})
    with pa.ipc.new_stream(
        tmp_path / "t.arrow", batch.schema, options=pa.ipc.IpcWriteOptions(allow_64bit=True)
    ) as writer:
        writer.write_batch(batch)
    with capped(), pytest.raises(DataError, match=r"t\.arrow.* limit"):
        rows(tmp_path / "t.arrow", "a", default=0)


def test_an_arrow_buffer_that_claims_to_inflate_to_petabytes(tmp_path):
    pyarrow.feather.write_feather(pa.table({"a": np.zeros(1234)}), path := tmp_path / "t.feather")
    size, huge = (struct.pack("<q", size) for size in (1234 * 8, 10**15))
    assert size in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(size, huge))
    with pytest.raises(DataError, match=r"t\.feather.* damaged"):
        rows(path, "a")


@pytest.mark.parametrize("size", [2**31 - 2, 10**15])
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_record_that_declares_more_than_there_is(tmp_path, size, pack):
    length = struct.pack("<Q", size)
    (tmp_path / "a.tfrecord").write_bytes(
        pack(length + struct.pack("<I", framing.masked_crc(length)) + bytes(99))
    )
    with capped(), pytest.raises(DataError, match=r"a\.tfrecord"):
        ks.TFRecordSequence(tmp_path / "a.tfrecord", **HERE)


@pytest.fixture
def short_rows(monkeypatch):
    for module in (json_files, text_files, csv_rows):
        monkeypatch.setattr(module, "LONGEST_ROW", 1 << 16)
    monkeypatch.setattr(csv_rows, "BLOCK_CHARACTERS", 1 << 12)
    monkeypatch.setattr(json_files, "CHUNK_BYTES", 1 << 12)
    monkeypatch.setattr(json_files, "_LONGEST", 1 << 18)


@pytest.mark.parametrize("ending", ["", ".gz"])
@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("t.jsonl", b'{"a": "', b"x"),
        ("t.jsonl", b'{"a": 1}\n' * 5, b" "),
        ("t.json", b'[{"a": "', b"x"),
        ("t.json", b"[\n", b'{"a": 1},\n'),
        ("t.csv", b"", b"x"),
        ("t.csv", b"a,b\n" + b"1,2\n" * 2000, b"x"),
        ("t.csv", b'a,b\n1,"', b"some words\n"),
    ],
    ids=lambda value: repr(value)[:16],
)
def test_an_endless_line(tmp_path, short_rows, name, start, filler, ending):
    pieces = [start, filler * (2**20 // len(filler))]
    first, more = map(gzip.compress, pieces) if ending else pieces
    (path := tmp_path / (name + ending)).write_bytes(first + more * (2000 if ending else 24))
    with capped(16), pytest.raises(DataError, match=rf"{name}.* limit"):
        rows(path, "a", encoding="utf-8")


def test_a_table_on_one_line_may_be_longer_than_a_row(tmp_path, short_rows):
    (tmp_path / "t.json").write_text(json.dumps([{"a": n} for n in range(9000)]))
    assert whole(rows(tmp_path / "t.json", "a", batch_size=9000))[0].tolist() == list(range(9000))


@pytest.mark.parametrize("depth", [100, 900, 100_000])
@pytest.mark.parametrize("around", [("[", "]"), ('{"a":', "}")])
def test_very_deep_json(tmp_path, depth, around):
    line = f'{{"a": {around[0] * depth}1{around[1] * depth}}}\n'
    (tmp_path / "t.jsonl").write_text(line * 2)
    with pytest.raises(ks.KerasStreamError, match=r"t\.jsonl|'a'"):
        list(rows(tmp_path / "t.jsonl", "a"))


@pytest.mark.parametrize("cell", ["a,", '"a";', "a\t"])
def test_millions_of_columns(tmp_path, cell):
    (tmp_path / "t.csv").write_text((cell * 2_000_000 + "a\n") * 2)
    with capped(100), pytest.raises(DataError, match=r"t\.csv.* more columns than the limit"):
        rows(tmp_path / "t.csv", "a", encoding="utf-8")


def test_columns_that_each_have_a_row_of_their_own_cost_no_square(tmp_path):
    (tmp_path / "t.json").write_text(json.dumps({f"c{n}": {n: n} for n in range(5000)}))
    with capped(60):
        data = rows(tmp_path / "t.json", "c7", default=0, batch_size=5000)
    assert whole(data)[0].tolist() == [7 * (n == 7) for n in range(5000)]


def test_the_bins_of_pandas_in_a_feather_file(tmp_path):
    path = tmp_path / "t.feather"
    pd.DataFrame({"bin": pd.cut([1, 5, 2], [0, 3, 6])}).to_feather(path)
    with pytest.raises(DataError, match=r"t\.feather.*astype\(str\)"):
        rows(path, "bin")  # Now that pandas has registered its type, it fails on that file too.
    registered = pa.array(pd.arrays.IntervalArray.from_breaks([0, 1])).type
    pa.unregister_extension_type("pandas.interval")
    try:
        assert whole(rows(path, "bin"))[0].tolist() == ["(0, 3]", "(3, 6]", "(0, 3]"]
    finally:
        pa.register_extension_type(registered)
