"""`keras-stream inspect`: what a path holds, and the Python that loads it."""

import argparse
import contextlib
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_stream._util.checks import counted, in_bytes, some_of
from keras_stream.cli.dataset import open_one
from keras_stream.cli.output import emit, explain, shortened, table
from keras_stream.data.datasets.base import Call, Dataset
from keras_stream.data.datasets.detect import KINDS
from keras_stream.data.datasets.files import TextFiles
from keras_stream.loader.loader import Loader
from keras_stream.loader.options import Options
from keras_stream.storage.split_names import SplitOfClasses

_NOUNS = {kind.kind: kind.files.noun for kind in (*KINDS, TextFiles)}
_TALLIES = ("formats", "sizes", "dtypes", "sampling_rates", "channels", "arrays")
_MOST_DECODED = 64
_MODULES = ("glob", "h5py", "zarr")


def inspect(options: argparse.Namespace) -> None:
    dataset = open_one(options)
    report = {"path": dataset.path, "kind": dataset.kind, **dataset.describe()}
    if misfits := _misfits(dataset):
        report["misfits"] = misfits
    skip = {"on_error": "skip"} if misfits or report.get("unreadable") else {}
    report["python"] = python = dataset.python(None, **skip)
    is_one_split = dataset.path != options.path or isinstance(dataset.path, SplitOfClasses)
    if is_one_split and isinstance(python, Call) and "from_table" not in python.name:
        report["splits"] = python.for_splits(options.path)
    if isinstance(dataset.path, SplitOfClasses):  # No path names that split alone.
        report["python"] = python = f'{report["splits"]}["train"]'
    spell = (
        _shard_lines if "features" in report else _row_lines if "columns" in report else _file_lines
    )
    lines = list(spell(report, options))
    if python:
        modules = (
            "".join(f"{it}, " for it in _MODULES if re.search(rf"[( ]{it}\.\w+\(", python))
            + "keras_stream as ks"
        )
        if "splits" in report:
            lines += ["", "To load all its splits:", f"sets = {report['splits']}"]
        lines += ["", f"To load it, after `import {modules}`:", f"seq = {python}"]
    elif "features" not in report:
        lines += ["", "To load it, convert it with `keras-stream pack`."]
    emit(options, report, lines)


def _misfits(dataset: Dataset) -> list[dict[str, Any]]:
    """Samples that do not load with the rest, among some of the doubtful ones."""
    if not (doubtful := dataset.doubtful()):
        return []
    some = np.array(doubtful[:: 1 + len(doubtful) // _MOST_DECODED])
    loader = Loader(dataset.source(dataset.image_size()), Options(workers=0, on_error="skip"))
    with contextlib.closing(loader):
        failures = [it.failure for it in loader.read_here(some) if it.failure]
    return [{"key": it.key, "reason": it.error} for it in failures]


def _spell(tally: dict[str, int]) -> str:
    shown = ", ".join(f"{name} ({count:,})" for name, count in list(tally.items())[:5])
    return shown + (f" and {len(tally) - 5:,} more" if len(tally) > 5 else "")


def _file_lines(report: dict[str, Any], options: argparse.Namespace) -> Iterator[str]:
    sampled = report["looked_at"] < report["samples"]
    size = "about " * sampled + in_bytes(report["bytes"])
    yield f"{report['path']}: {counted(report['samples'], _NOUNS[report['kind']])}, {size}"
    yield f"Extensions: {_spell(report['extensions'])}"
    if report["masks"]:
        yield f"Each has a mask in {report['masks']}"
    if "boxes" in report:
        yield f"They have {counted(report['boxes'], 'box', 'boxes')}, from {report['annotations']}"
    if classes := report["classes"]:
        yield from ("", f"{counted(len(classes), 'class', 'classes')}:")
        yield from shortened(table((name, f"{count:,}") for name, count in classes.items()))
    yield from ("", f"In a sample of {report['looked_at']:,} files:" if sampled else "The files:")
    rows = [(key.replace("_", " "), _spell(report[key])) for key in _TALLIES if report.get(key)]
    for name, span in report["ranges"].items():
        if span["min"] != span["max"] or name == "seconds":
            rows.append((name, "{min:g} to {max:g}, median {median:g}".format(**span)))
    if report["unreadable"]:
        rows.append(("unreadable", f"{report['unreadable']:,}; `keras-stream check` lists them"))
    yield from table(rows)
    if misfits := report["misfits"]:
        yield from ("", "These do not load with the rest, so the line below leaves them out:")
        yield from shortened(f"  {it['key']}: {explain(it['reason'], options)}" for it in misfits)


def _remarks(part: dict[str, Any], noun: str, lack: str = "missing") -> str:
    remarks = [_spell(part["images"]) if part.get("images") else part.get("encoding")]
    if names := part.get("class_names"):
        remarks.append(f"{counted(len(names), 'class', 'classes')}: {some_of(names)}")
    if part.get("missing"):
        remarks.append(f"{lack} in {counted(part['missing'], noun)}")
    return "; ".join(filter(None, remarks))


def _row_lines(report: dict[str, Any], options: argparse.Namespace) -> Iterator[str]:
    size = "" if report["bytes"] is None else f", {in_bytes(report['bytes'])}"
    files = f" in {counted(report['files'], 'file')}" if report["files"] else ""
    yield from (f"{report['path']}: {counted(report['samples'], 'sample')}{files}{size}", "")
    rows = [
        (n, it["dtype"], it["shape"], _remarks(it, "sample", "missing or bad"))
        for n, it in report["columns"].items()
    ]
    yield from table([("name", "dtype", "shape", ""), *rows])
    notes = [*(explain(it, options) for it in report["unread"]), *report["notes"]]
    yield from ["", *shortened(notes)] if notes else ()


def _shard_lines(report: dict[str, Any], options: argparse.Namespace) -> Iterator[str]:
    yield (
        f"{report['path']}: {counted(report['samples'], 'record')} in "
        f"{counted(report['shards'], 'shard')}, {in_bytes(report['bytes'])} uncompressed"
    )
    yield f"Compression: {', '.join(report['compression'])}"
    if report["damaged"]:
        yield f"Damaged: {counted(report['damaged'], 'place')}; `keras-stream check` lists them"
    rows, notes = [("feature", "kind", "dtype", "shape", "")], []
    for name, it in report["features"].items():
        shape = "?" if it["shape"] is None else str(it["shape"])
        rows.append((name, it["kind"], it["dtype"] or "?", shape, _remarks(it, "record")))
        if it["problem"]:
            notes += ["", explain(it["problem"], options)]
        if it["candidates"] is not None:
            size = " to ".join(f"{size:,}" for size in dict.fromkeys(it["bytes"]))
            notes += ["", f"{name!r} holds {size} bytes whose dtype is stored nowhere. These fit:"]
            notes += table(it["candidates"].items())
            notes.append(f"It loads as bytes until you say which: --feature {name}=DTYPE:SHAPE")
    yield from ("", *table(rows), *notes)
