"""Writes tables, archives and WebDataset shards with their own makers' libraries."""

import io
import json
import shutil
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet as pq
from PIL import Image

import keras_stream as ks
from keras_stream._util.trees import leaves_with_paths, map_with_paths
from tests.support.helpers import ORDERED


def _stream(table, path):
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, 7)


def _lines(table, path):
    path.write_text("".join(json.dumps(row) + "\n" for row in table.to_pylist()))


WRITERS = {
    "parquet": lambda table, path: pq.write_table(table, path, row_group_size=7),
    "arrow": _stream,
    "feather": lambda table, path: pyarrow.feather.write_feather(table, path, "zstd", chunksize=7),
    "jsonl": _lines,
    "csv": pyarrow.csv.write_csv,
}


def write(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    WRITERS[path.suffix[1:]](pa.table(columns), path)
    return path


def rows(table, *arguments, **options):
    return ks.TableSequence(table, *arguments, **{**ORDERED, **options})


def whole(batches):
    """All batches as one."""
    batches = list(batches)
    parts = [dict(leaves_with_paths(batch)) for batch in batches]
    return map_with_paths(
        lambda path, _: np.concatenate([part[path] for part in parts]), batches[0]
    )


def encoded(pixels, kind="PNG", **options):
    Image.fromarray(pixels).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return path


def archived(folder, kind):
    return shutil.make_archive(str(folder), kind, folder.parent, folder.name)
