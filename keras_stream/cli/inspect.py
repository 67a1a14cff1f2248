"""`keras-stream inspect`: what a path holds, and the Python that loads it."""

import argparse
import contextlib
from collections.abc import Iterator

import numpy as np

from keras_stream._util.checks import counted, in_bytes, some_of
from keras_stream.cli import describe
from keras_stream.cli.describe import Report
from keras_stream.cli.flags import flag_with
from keras_stream.cli.output import emit, explain, shortened, table
from keras_stream.cli.paths import find_one
from keras_stream.loader.parent.loader import Loader
from keras_stream.loader.parent.options import Options
from keras_stream.preview.overviews import is_huge
from keras_stream.source import Source
from keras_stream.sources.detect.call import Call
from keras_stream.sources.detect.files import FoundFiles, Headers
from keras_stream.sources.detect.found import Found, Layout
from keras_stream.sources.detect.layouts import ARRAYS, IMAGES, SCANS
from keras_stream.sources.detect.shards import FoundShards
from keras_stream.sources.detect.stores import FoundStore
from keras_stream.sources.detect.tables import FoundTable
from keras_stream.storage.split_names import SplitOfClasses

_TALLIES = (
    "formats",
    "sizes",
    "spacings",
    "orientations",
    "dtypes",
    "sampling_rates",
    "channels",
    "arrays",
)
_MOST_TALLIED = 5
_MOST_DECODED = 64
_MOST_SCANS_DECODED = 3


def inspect(options: argparse.Namespace) -> None:
    found = find_one(options)
    opened = found.open(found.usual_size)
    call = opened.call
    report: Report = {"path": found.path, "kind": found.kind}
    if isinstance(found, FoundFiles):
        headers = describe.headers_of(found)
        report |= describe.describe_files(found, headers)
        report["misfits"] = _misfits(opened.source, _doubtful(found, headers))
        if report["misfits"] or report["unreadable"]:
            call = call.with_options(on_error="skip")
        lines = list(_file_lines(report, found.sample_kind.files.noun, options))
    elif isinstance(found, FoundShards):
        report |= describe.describe_shards(found)
        lines = list(_shard_lines(report, options))
    else:
        report |= _describe_rows(found)
        lines = list(_row_lines(report, options))
    report |= _python(found, call, options.path)
    emit(options, report, [*lines, *_python_lines(report, call)])


def _describe_rows(found: Found) -> Report:
    if isinstance(found, FoundTable):
        return describe.describe_table(found)
    if isinstance(found, FoundStore):
        return describe.describe_store(found)
    return describe.describe_windows(found)


def _python(found: Found, call: Call, root: str) -> Report:
    """The line that loads the data and, if that is one of the splits in `root`, that for all."""
    python = call.python()
    if isinstance(found.path, SplitOfClasses):  # No path names that split alone.
        splits = call.for_splits(root).python()
        return {"python": f'{splits}["train"]', "splits": splits}
    if python and found.path != root and found.layout is not Layout.TABLE_OF_FILES:
        return {"python": python, "splits": call.for_splits(root).python()}
    return {"python": python}


def _python_lines(report: Report, call: Call) -> Iterator[str]:
    if report["python"] is None:
        yield from ("", "To load it, convert it with `keras-stream pack`.")
        return
    if "splits" in report:
        yield from ("", "To load all its splits:", f"sets = {report['splits']}")
    modules = ", ".join([*call.modules(), "keras_stream as ks"])
    yield from ("", f"To load it, after `import {modules}`:", f"seq = {report['python']}")


def _doubtful(found: FoundFiles, headers: Headers) -> list[int]:
    """The samples of which only decoding can tell whether they load with the rest."""
    if found.sample_kind is ARRAYS:
        return list(headers.by_index)
    if found.sample_kind is SCANS:
        return list(headers.by_index)[:: 1 + len(headers.by_index) // _MOST_SCANS_DECODED]
    if found.sample_kind is not IMAGES:
        return []
    if found.mask_folder or "color_mode" in found.whole.call.keywords:
        return list(headers.by_index)
    return [
        index
        for index, image in headers.by_index.items()
        if image.format == "TIFF" or image.dtype.kind != "u"
    ]


def _misfits(source: Source, doubtful: list[int]) -> list[Report]:
    """The samples that do not load with the rest, among some of the doubtful ones."""
    chosen = doubtful[:: 1 + len(doubtful) // _MOST_DECODED]
    if not (some := np.array([index for index in chosen if not is_huge(source, index)])).size:
        return []
    with contextlib.closing(Loader(source, Options(workers=0, on_error="skip"))) as loader:
        failures = [read.failure for read in loader.read_here(some) if read.failure]
    return [{"key": failure.key, "reason": failure.error} for failure in failures]


def _spell(tally: dict[str, int]) -> str:
    first = list(tally.items())[:_MOST_TALLIED]
    shown = ", ".join(f"{name} ({count:,})" for name, count in first)
    return f"{shown} and {len(tally) - len(first):,} more" if len(tally) > len(first) else shown


def _file_lines(report: Report, noun: str, options: argparse.Namespace) -> Iterator[str]:
    is_sampled = report["looked_at"] < report["samples"]
    size = f"about {in_bytes(report['bytes'])}" if is_sampled else in_bytes(report["bytes"])
    yield f"{report['path']}: {counted(report['samples'], noun)}, {size}"
    yield f"Extensions: {_spell(report['extensions'])}"
    if report["masks"]:
        yield f"Each has a mask in {report['masks']}"
    if names := report.get("mask_classes"):
        yield f"The masks have {counted(len(names), 'class', 'classes')}: {some_of(names)}"
    if "boxes" in report:
        boxes = counted(report["boxes"], "box", "boxes")
        shapes = f" with {' and '.join(report['with_boxes'])}" if report["with_boxes"] else ""
        yield f"They have {boxes}{shapes}, from {report['annotations']}"
    if classes := report["classes"]:
        yield from ("", f"{counted(len(classes), 'class', 'classes')}:")
        yield from shortened(table((name, f"{count:,}") for name, count in classes.items()))
    yield ""
    yield f"In a sample of {report['looked_at']:,} files:" if is_sampled else "The files:"
    rows = [(key.replace("_", " "), _spell(report[key])) for key in _TALLIES if report.get(key)]
    for name, span in report["ranges"].items():
        if span["min"] != span["max"] or name == "seconds":
            rows.append((name, "{min:g} to {max:g}, median {median:g}".format(**span)))
    if report["unreadable"]:
        rows.append(("unreadable", f"{report['unreadable']:,}; `keras-stream check` lists them"))
    yield from table(rows)
    if advice := list(_advice(report)):
        yield from ("", *advice)
    if misfits := report["misfits"]:
        yield from ("", "These do not load with the rest, so the line below leaves them out:")
        yield from shortened(
            f"  {misfit['key']}: {explain(misfit['reason'], options)}" for misfit in misfits
        )


def _advice(report: Report) -> Iterator[str]:
    if report.get("huge"):
        yield "Scenes this large are best not decoded whole. Train on `seq.patches(256)`."
    if report["kind"] == SCANS.name:
        spans = report["ranges"].values()
        if any(span["min"] != span["max"] for span in spans):
            usual = tuple(round(span["median"], 3) for span in spans)
            yield f"The spacings differ. Add `spacing={usual}` to give all scans the median one."
        if len(report["sizes"]) > 1:
            yield "The sizes differ. Train on `seq.patches(96)`, or give a crop as `augment`."


def _remarks(part: Report, noun: str, lack: str = "missing") -> str:
    remarks = [_spell(part["images"]) if part.get("images") else part.get("encoding")]
    if names := part.get("class_names"):
        remarks.append(f"{counted(len(names), 'class', 'classes')}: {some_of(names)}")
    if part.get("missing"):
        remarks.append(f"{lack} in {counted(part['missing'], noun)}")
    return "; ".join(filter(None, remarks))


def _row_lines(report: Report, options: argparse.Namespace) -> Iterator[str]:
    size = "" if report["bytes"] is None else f", {in_bytes(report['bytes'])}"
    files = f" in {counted(report['files'], 'file')}" if report["files"] else ""
    yield from (f"{report['path']}: {counted(report['samples'], 'sample')}{files}{size}", "")
    rows = [
        (name, column["dtype"], column["shape"], _remarks(column, "sample", "missing or bad"))
        for name, column in report["columns"].items()
    ]
    yield from table([("name", "dtype", "shape", ""), *rows])
    if notes := [*(explain(error, options) for error in report["unread"]), *report["notes"]]:
        yield from ("", *shortened(notes))


def _shard_lines(report: Report, options: argparse.Namespace) -> Iterator[str]:
    yield (
        f"{report['path']}: {counted(report['samples'], 'record')} in "
        f"{counted(report['shards'], 'shard')}, {in_bytes(report['bytes'])} uncompressed"
    )
    yield f"Compression: {', '.join(report['compression'])}"
    if report["damaged"]:
        yield f"Damaged: {counted(report['damaged'], 'place')}; `keras-stream check` lists them"
    rows, notes = [("feature", "kind", "dtype", "shape", "")], []
    for name, feature in report["features"].items():
        shape = "?" if feature["shape"] is None else str(feature["shape"])
        remarks = _remarks(feature, "record")
        rows.append((name, feature["kind"], feature["dtype"] or "?", shape, remarks))
        if feature["problem"]:
            notes += ["", explain(feature["problem"], options)]
        if feature["candidates"] is not None:
            size = " to ".join(f"{size:,}" for size in dict.fromkeys(feature["bytes"]))
            notes += ["", f"{name!r} holds {size} bytes whose dtype is stored nowhere. These fit:"]
            notes += table(feature["candidates"].items())
            notes.append(f"It loads as bytes until you say which: {flag_with('--feature', name)}")
    yield from ("", *table(rows), *notes)
