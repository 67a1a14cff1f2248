"""Folders of Parquet files with a log that says which of them still belong to the table."""

import json
import os
import re
import urllib.parse
from collections.abc import Iterator
from typing import Any

from keras_stream._util.checks import some_of
from keras_stream.errors import DataError, MissingFileError
from keras_stream.storage.local import Storage

_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(r"(\d{20})\.checkpoint\.parquet")
_PARTITIONS = re.compile(r"([/\\][^/\\=]+=[^/\\]*)+$")
_OTHER_WAY = "Read it with a library for that format, and pass the DataFrame or save it as Parquet."


def current_files(storage: Storage, paths: list[str], folder: str | None = None) -> list[str]:
    """The Parquet files without those that a Delta Lake table has removed or never committed.

    `folder` is the one that the user has named, of which no file may be missing.
    """
    roots = {path: _PARTITIONS.sub("", os.path.dirname(path)) for path in paths}
    current: dict[str, set[str]] = {}
    for root in set(roots.values()):
        _refuse_others(storage, root)
        if storage.is_folder(log := storage.join(root, "_delta_log")):
            listed = _delta_files(storage, log)
            current[root] = {os.path.normpath(storage.join(root, name)) for name in listed}
            is_whole = folder is not None and os.path.normpath(folder) == os.path.normpath(root)
            missing = current[root] - set(map(os.path.normpath, paths))
            if is_whole and missing:
                raise MissingFileError(f"{log!r} lists {some_of(sorted(missing))}, which are gone.")
    kept = [
        path
        for path in paths
        if roots[path] not in current or os.path.normpath(path) in current[roots[path]]
    ]
    if paths and not kept:
        raise DataError(f"The log of the Delta Lake table has removed {some_of(paths)}.")
    return kept


def _refuse_others(storage: Storage, root: str) -> None:
    """Refuse the formats whose logs we do not read."""
    metadata = storage.join(os.path.dirname(root), "metadata")
    if storage.is_folder(storage.join(root, ".hoodie")):
        kind = "Hudi"
    elif os.path.basename(root) == "data" and storage.is_folder(metadata):
        is_iceberg = any(name.endswith(".metadata.json") for name in storage.names_in(metadata))
        kind = "Iceberg" if is_iceberg else ""
    else:
        return
    if kind:
        raise DataError(
            f"{root!r} belongs to an Apache {kind} table, whose files also hold rows that were "
            f"deleted. {_OTHER_WAY}"
        )


def _delta_files(storage: Storage, log: str) -> set[str]:
    files: dict[str, bool] = {}  # Whether each has rows that are marked as deleted.
    renames_columns = False
    try:
        for actions in _delta_versions(storage, log):
            for removed in filter(None, (action.get("remove") for action in actions)):
                files.pop(urllib.parse.unquote(removed["path"]), None)
            for added in filter(None, (action.get("add") for action in actions)):
                files[urllib.parse.unquote(added["path"])] = bool(added.get("deletionVector"))
            for about in filter(None, (action.get("metaData") for action in actions)):
                settings = dict(about.get("configuration") or {})
                renames_columns = settings.get("delta.columnMapping.mode", "none") != "none"
    except DataError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DataError(f"{log!r} is damaged ({error!r}). Copy it again.") from None
    if renames_columns or any(files.values()):
        feature = "column mapping" if renames_columns else "deletion vectors"
        raise DataError(f"The Delta Lake table with the log {log!r} uses {feature}. {_OTHER_WAY}")
    return set(files)


def _delta_versions(storage: Storage, log: str) -> Iterator[list[dict[str, Any]]]:
    """The actions of the last checkpoint, and then those of each later commit."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    from keras_stream.formats.arrow.files import as_damage

    names = storage.names_in(log)
    commits = {int(found[1]): found[0] for found in map(_COMMIT.fullmatch, names) if found}
    checkpoints = {int(found[1]): found[0] for found in map(_CHECKPOINT.fullmatch, names) if found}
    start = max(checkpoints, default=-1)
    later = sorted(version for version in commits if version > start)
    if later != list(range(start + 1, start + 1 + len(later))) or not (later or checkpoints):
        raise DataError(f"The Delta Lake log {log!r} lacks some of its versions. {_OTHER_WAY}")
    if checkpoints:
        content = storage.read(storage.join(log, checkpoints[start]))
        with as_damage(storage.join(log, checkpoints[start])):
            file = pq.ParquetFile(pa.BufferReader(content))
            if "sidecar" in file.schema_arrow.names and file.read(["sidecar"])[0].drop_null():
                raise DataError(f"The Delta Lake log {log!r} has sidecar files. {_OTHER_WAY}")
            actions = file.read(["add.path", "add.deletionVector", "metaData.configuration"])
        yield actions.to_pylist()
    for version in later:
        lines = storage.read(storage.join(log, commits[version])).splitlines()
        yield [json.loads(line) for line in lines if line.strip()]
