"""`keras-stream inspect`: what a path holds, and the Python that loads it."""

import argparse
import os
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from keras_stream._util.checks import counted, in_bytes, some_of
from keras_stream._util.trees import leaves_with_paths
from keras_stream.cli.data import open_one
from keras_stream.cli.file_data import FileData
from keras_stream.cli.output import emit, in_flags, shortened, table
from keras_stream.cli.shard_data import ShardData
from keras_stream.data.tfrecord.messages import KIND_NAMES
from keras_stream.source import Reading

_NOUNS = {"images": "image", "audio": "audio file", "arrays": "array file"}
_TALLIES = ("formats", "sizes", "dtypes", "sampling_rates", "channels", "arrays")
_ARRAYS_READ = 16


def run(options: argparse.Namespace) -> int:
    data = open_one(options)
    report: dict[str, Any] = {"path": data.path, "kind": data.kind}
    if isinstance(data, ShardData):
        report |= _shard_facts(data)
        lines, bad = list(_shard_lines(report)), {}
    else:
        report |= _file_facts(data)
        lines = list(_file_lines(report))
        bad = {"on_error": "skip"} if report["unreadable"] or report["misfits"] else {}
    report["python"] = python = data.python(None, **bad)
    if python:
        modules = "glob, " * ("(sorted(glob." in python) + "keras_stream as ks"
        lines += ["", f"To load it, after `import {modules}`:", f"seq = {python}"]
    elif isinstance(data, FileData):
        lines += ["", "To load it, convert it with `keras-stream pack`."]
    emit(options, report, lines)
    return 0


def _tally(values: Iterable[object]) -> dict[str, int]:
    return dict(Counter(map(str, values)).most_common())


def _spell(tally: dict[str, int]) -> str:
    shown = ", ".join(f"{name} ({count:,})" for name, count in list(tally.items())[:5])
    return shown + (f" and {len(tally) - 5:,} more" if len(tally) > 5 else "")


def _file_facts(data: FileData) -> dict[str, Any]:
    total, looked, headers = len(data.paths), data.looked_at, data.headers
    facts: dict[str, Any] = {
        "samples": total,
        "classes": _class_counts(data),
        "extensions": _tally(os.path.splitext(data.paths[at])[1].lower() for at in range(total)),
        "looked_at": len(looked),
        "unreadable": len(looked) - len(headers),
        "misfits": [{"key": it.key, "reason": it.reason} for it in data.misfits()],
        "masks": data.pairing and data.pairing.masks,
        "bytes": sum(file.size for file in looked) * total // len(looked),
    }
    if data.kind == "images":
        facts["formats"] = _tally(info.format for info in headers)
        facts["sizes"] = _tally(f"{info.height}x{info.width}" for info in headers)
        facts["dtypes"] = _tally(info.dtype for info in headers)
        spans = {"height": [i.height for i in headers], "width": [i.width for i in headers]}
    elif data.kind == "audio":
        facts["sampling_rates"] = _tally(clip.rate for clip in headers)
        facts["channels"] = _tally(clip.channels for clip in headers)
        spans = {"seconds": [round(clip.frames / clip.rate, 3) for clip in headers]}
    else:
        facts["arrays"], spans = _tally(_array_forms(data)), {}
    facts["ranges"] = {
        name: {"min": min(values), "median": float(np.median(values)), "max": max(values)}
        for name, values in spans.items()
        if values
    }
    return facts


def _class_counts(data: FileData) -> dict[str, int]:
    if data.labels is None or not data.labels.class_names:
        return {}
    names, classes = data.labels.class_names, data.labels.classes
    if classes is None:  # Several classes per sample.
        counts = np.count_nonzero(data.labels.listed().reshape(len(data.paths), -1), axis=0)
    else:
        counts = np.bincount(classes, minlength=len(names))
    return dict(zip(names, counts.tolist(), strict=False))


def _array_forms(data: FileData) -> Iterator[str]:
    source = data.source()
    for index in data.paths.spread(_ARRAYS_READ):
        try:
            for (name,), array in leaves_with_paths(source.load(index, Reading())):
                yield f"{name} {array.dtype} {array.shape}".strip()
        except ValueError:
            yield "unreadable"


def _file_lines(report: dict[str, Any]) -> Iterator[str]:
    sampled = report["looked_at"] < report["samples"]
    size = "about " * sampled + in_bytes(report["bytes"])
    yield f"{report['path']}: {counted(report['samples'], _NOUNS[report['kind']])}, {size}"
    yield f"Extensions: {_spell(report['extensions'])}"
    if report["masks"]:
        yield f"Each has a mask in {report['masks']}"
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
    if report["misfits"]:
        yield from ("", "These do not load with the rest, so the line below leaves them out:")
        yield from shortened(f"  {it['key']}: {in_flags(it['reason'])}" for it in report["misfits"])


def _shard_facts(data: ShardData) -> dict[str, Any]:
    shards = data.opened.shards
    return {
        "shards": len(shards.paths),
        "compression": _tally(kind or "none" for kind in shards.compressions),
        "samples": data.evidence.records,
        "damaged": len(shards.problems),
        "bytes": shards.total_bytes,
        "types_stored_in": data.evidence.stored_in or None,
        "features": {name: _feature_facts(data, name) for name in data.evidence.names},
    }


def _feature_facts(data: ShardData, name: str) -> dict[str, Any]:
    stats, untyped = data.evidence.stats[name], name in data.untyped
    feature = None if untyped else data.features.get(name)
    return {
        "kind": " and ".join(KIND_NAMES[kind] for kind in stats.kinds),
        "dtype": feature and feature.dtype,
        "shape": feature and feature.shape,
        "encoding": feature and feature.encoding,
        "missing": data.evidence.records - stats.present if stats.missing_at else 0,
        "bytes": [min(stats.sizes), max(stats.sizes)] if stats.sizes else None,
        "candidates": data.evidence.candidates(name) if untyped else None,
        "images": _tally(f"{info[0]} {info[1]}x{info[2]} {info[3]}" for info in stats.images)
        if data.images([name])
        else None,
        "class_names": data.opened.class_names.get(name),
        "problem": data.faults.get(name),
    }


def _shard_lines(report: dict[str, Any]) -> Iterator[str]:
    yield (
        f"{report['path']}: {counted(report['samples'], 'record')} in "
        f"{counted(report['shards'], 'shard')}, {in_bytes(report['bytes'])} uncompressed"
    )
    yield f"Compression: {', '.join(report['compression'])}"
    if report["damaged"]:
        yield f"Damaged: {counted(report['damaged'], 'place')}; `keras-stream check` lists them"
    rows, notes = [("feature", "kind", "dtype", "shape", "")], []
    for name, it in report["features"].items():
        remarks = [_spell(it["images"]) if it["images"] else it["encoding"]]
        if names := it["class_names"]:
            remarks.append(f"{counted(len(names), 'class', 'classes')}: {some_of(names)}")
        if it["missing"]:
            remarks.append(f"missing in {counted(it['missing'], 'record')}")
        shape = "?" if it["shape"] is None else str(it["shape"])
        rows.append((name, it["kind"], it["dtype"] or "?", shape, "; ".join(filter(None, remarks))))
        if it["problem"]:
            notes += ["", in_flags(it["problem"])]
        if it["candidates"] is not None:
            size = " to ".join(f"{size:,}" for size in dict.fromkeys(it["bytes"]))
            notes += ["", f"{name!r} holds {size} bytes whose dtype is stored nowhere. These fit:"]
            notes += table(it["candidates"].items())
            notes.append(f"It loads as bytes until you say which: --feature {name}=DTYPE:SHAPE")
    yield from ("", *table(rows), *notes)
