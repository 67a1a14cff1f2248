"""Puts one column of labels into each kind of container, and opens it."""

import json

import pandas as pd
import polars
import pyarrow as pa
import pyarrow.parquet as pq

import keras_stream as ks
from tests.support.records import tf_write
from tests.support.tables import tar

IMAGE = "0.png"
PLAIN = {"shuffle": False, "workers": 0, "batch_size": 1000, "verbose": False}


def _columns(labels):
    return {"file": [IMAGE] * len(labels), "n": list(range(len(labels))), "y": labels}


def _frame(labels):
    return pd.DataFrame(_columns(labels), index=range(len(labels), 0, -1))


def _polars(labels):
    return polars.DataFrame(_columns(labels))


def _csv(labels):
    _frame(labels).to_csv("table.csv")
    return "table.csv"


def _jsonl(labels):
    with open("table.jsonl", "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in pa.table(_columns(labels)).to_pylist())
    return "table.jsonl"


def _parquet(labels):
    pq.write_table(pa.table(_columns(labels)), "table.parquet")
    return "table.parquet"


def _listed(hold):
    def opened(labels, **options):
        paths = [IMAGE] * len(labels)
        return ks.ImageListSequence(paths, hold(labels), image_size=4, **PLAIN, **options)

    return opened


def _from_table(save):
    def opened(labels, **options):
        options = {"image_size": 4, **PLAIN, **options}
        return ks.ImageListSequence.from_table(save(labels), "file", "y", **options)

    return opened


def _table(save):
    return lambda labels, **options: ks.TableSequence(save(labels), "n", "y", **PLAIN, **options)


def _windows(labels, **options):
    options |= {"horizon": [0], "batch_transform": lambda x, y: (x, y[:, 0])}
    return ks.WindowSequence(_parquet(labels), "y", 1, columns=["n"], **PLAIN, **options)


def _webdataset(labels, **options):
    records = ({"n": number, "y": label} for number, label in enumerate(labels))
    tar("shard.tar", {f"{row['n']:03}.json": json.dumps(row).encode() for row in records})
    return ks.WebDatasetSequence("shard.tar", "json.n", "json.y", **PLAIN, **options)


def _tfrecord(labels, **options):
    def stored(value):
        if isinstance(value, list):
            return list(map(stored, value))
        if isinstance(value, bool):
            return int(value)
        return value.encode() if isinstance(value, str) else value

    tf_write("shard.tfrecord", [{"n": n, "y": stored(label)} for n, label in enumerate(labels)])
    return ks.TFRecordSequence("shard.tfrecord", "n", "y", **PLAIN, **options)


AS_WRITTEN = {
    "list": _listed(list),
    "Series": _listed(lambda labels: _frame(labels)["y"]),
    "from_table, CSV": _from_table(_csv),
    "table, CSV": _table(_csv),
}
"""These keep Python's containers, or the text that Python writes for them."""

TYPED = {
    "from_table, DataFrame": _from_table(_frame),
    "from_table, JSON": _from_table(_jsonl),
    "from_table, Parquet": _from_table(_parquet),
    "table, DataFrame": _table(_frame),
    "table, Polars": _table(_polars),
    "table, JSON": _table(_jsonl),
    "table, Parquet": _table(_parquet),
    "WebDataset": _webdataset,
    "TFRecord": _tfrecord,
}
"""In these, a list of numbers is a stored array."""

WITH_LISTS = AS_WRITTEN | TYPED
ALL = WITH_LISTS | {"windows": _windows}
