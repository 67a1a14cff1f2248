"""`keras-stream check`: finds bad samples, odd dtypes, and duplicates that spoil training."""

import argparse
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_stream._util.checks import counted, some_of
from keras_stream._util.trees import Array
from keras_stream.cli.comparison import Likeness, likenesses
from keras_stream.cli.data import Data, check_flags, open_data
from keras_stream.cli.examine import Examined, examine
from keras_stream.cli.file_data import FileData
from keras_stream.cli.output import emit, in_flags, shortened
from keras_stream.cli.shard_data import ShardData
from keras_stream.cli.unchecked import unchecked_files
from keras_stream.data.detect import find_splits
from keras_stream.errors import warn

_FINDINGS = ("bad", "odd", "conflicts", "leaks", "unchecked")


def _open(path: str, options: argparse.Namespace) -> list[Data]:
    if splits := find_splits(path):
        warn(
            f"The folders in {path!r} are splits, not classes: {some_of(splits)}. "
            "Each is checked as a set that must share no sample with the others."
        )
    return [open_data(split, options) for split in splits or [path]]


def run(options: argparse.Namespace) -> int:
    paths = [options.path] if options.other is None else [options.path, options.other]
    sides = [_open(path, options) for path in paths]
    opened = [data for side in sides for data in side]
    check_flags(options, opened)
    alike = likenesses(sides[0][0], sides[1][0]) if sides[1:] else None
    groups = [
        [examine(data, alike[at] if alike else Likeness(), options.workers) for data in side]
        for at, side in enumerate(sides)
    ]
    sets = [examined for group in groups for examined in group]
    report: dict[str, Any] = {"samples": sum(len(it.source) for it in sets), "repeats": 0}
    report |= {name: [] for name in _FINDINGS}
    report["compared"] = alike is not None if sides[1:] else None
    for path, side in zip(paths, sides, strict=True):
        if folders := [data for data in side if isinstance(data, FileData) and data.is_folder]:
            report["unchecked"] += unchecked_files(path, folders)
    for data, examined in zip(opened, sets, strict=True):
        if isinstance(data, ShardData):
            report["bad"] += [{"key": data.path, "reason": why} for why in data.faults.values()]
            for name in data.untyped:
                warn(f"{name!r} has no stored dtype. To check its values, pass `--feature`.")
        report["bad"] += [{"key": it.key, "reason": it.reason} for it in examined.bad]
        report["odd"] += _odd(examined)
        for rows in _duplicates(examined.digests):
            if len(set(examined.labels[rows].tolist())) > 1:
                report["conflicts"].append([_member(examined, row) for row in rows])
            else:
                report["repeats"] += len(rows) - 1
    for group in groups:
        for first, second in itertools.combinations(group, 2):
            report["leaks"] += _leaks(first, second, [first.digests, second.digests])
    for first, second in itertools.product(*groups) if alike else ():
        report["leaks"] += _leaks(first, second, [first.alike, second.alike])
    report["ok"] = not any(report[name] for name in _FINDINGS)
    emit(options, report, _lines(report))
    return 0 if report["ok"] else 1


def _odd(examined: Examined) -> Iterator[dict[str, str]]:
    forms, words = examined.forms, examined.words
    usual = np.bincount(forms, minlength=1).argmax()
    for row in np.flatnonzero(forms != usual).tolist():
        yield {"key": examined.key(row), "found": words[forms[row]], "usual": words[usual]}
    for row in np.flatnonzero(~examined.finite).tolist():
        yield {"key": examined.key(row), "found": "NaN or infinity", "usual": "finite"}


def _duplicates(digests: Array) -> list[list[int]]:
    """The rows of each digest that occurs more than once."""
    order = np.lexsort(digests.T)
    ranked = digests[order]
    bounds = np.flatnonzero(np.r_[True, (ranked[1:] != ranked[:-1]).any(axis=1), True])
    repeated = np.flatnonzero(np.diff(bounds) > 1)
    return sorted(order[bounds[at] : bounds[at + 1]].tolist() for at in repeated)


def _member(examined: Examined, row: int) -> dict[str, str]:
    return {"key": examined.key(row), "label": examined.words[examined.labels[row]]}


def _leaks(
    first: Examined, second: Examined, digests: list[Array]
) -> Iterator[dict[str, list[str]]]:
    split = len(first.digests)
    for rows in _duplicates(np.concatenate(digests)):
        if rows[0] < split <= rows[-1]:
            yield {
                "first": [first.key(row) for row in rows if row < split],
                "second": [second.key(row - split) for row in rows if row >= split],
            }


def _same(names: list[str]) -> str:
    return "  " + " = ".join(names[:4]) + f" and {len(names) - 4:,} more" * (len(names) > 4)


def _lines(report: dict[str, Any]) -> Iterator[str]:
    sections = {
        "Cannot be read": [f"  {it['key']}: {in_flags(it['reason'])}" for it in report["bad"]],
        "Unlike the rest": [
            "  {key}: {found}".format(**it)
            + f", where most are {it['usual']}" * (it["usual"] != "finite")
            for it in report["odd"]
        ],
        "The same content with different labels": [
            _same(["{key} ({label})".format(**it) for it in group]) for group in report["conflicts"]
        ],
        "In both sets (a leak)": [_same([it["first"][0], *it["second"]]) for it in report["leaks"]],
        "Left out of the data, and not checked": [f"  {path}" for path in report["unchecked"]],
    }
    for title, lines in sections.items():
        if lines:
            yield from (f"{title}: {len(lines):,}", *shortened(lines), "")
    if report["repeats"]:
        yield f"Exact copies with the same label, which count as no problem: {report['repeats']:,}"
    found = sum(map(len, sections.values()))
    verdict = counted(found, "problem") if found else "no problems"
    if report["compared"] is False:
        verdict += " within the sets, but leaks between them could not be looked for"
    yield f"Checked {counted(report['samples'], 'sample')}: {verdict}."
