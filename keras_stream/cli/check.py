"""`keras-stream check`: finds bad samples, odd dtypes, and duplicates that spoil training."""

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_stream.checks import counted
from keras_stream.cli.data import open_data
from keras_stream.cli.examine import Examined, examine
from keras_stream.cli.output import emit, shortened
from keras_stream.cli.shard_data import ShardData
from keras_stream.errors import warn
from keras_stream.tree import Array

_FINDINGS = ("bad", "odd", "conflicts", "leaks")


def run(options: argparse.Namespace) -> int:
    paths = [options.path] if options.other is None else [options.path, options.other]
    opened = [open_data(path, options) for path in paths]
    sets = [examine(data, options.workers) for data in opened]
    report: dict[str, Any] = {"samples": sum(len(it.source) for it in sets), "repeats": 0}
    report |= {name: [] for name in _FINDINGS}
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
    if len(sets) == 2:
        report["leaks"] = list(_leaks(*sets))
    report["ok"] = not any(report[name] for name in _FINDINGS)
    emit(options, report, _lines(report))
    return 0 if report["ok"] else 1


def _odd(examined: Examined) -> Iterator[dict[str, str]]:
    forms, words = examined.forms, examined.words
    usual = np.bincount(forms, minlength=1).argmax()
    for row in np.flatnonzero(forms != usual).tolist():
        yield {"key": examined.key(row), "found": words[forms[row]], "usual": words[usual]}


def _duplicates(digests: Array) -> list[list[int]]:
    """The rows of each digest that occurs more than once."""
    order = np.lexsort(digests.T)
    ranked = digests[order]
    bounds = np.flatnonzero(np.r_[True, (ranked[1:] != ranked[:-1]).any(axis=1), True])
    repeated = np.flatnonzero(np.diff(bounds) > 1)
    return sorted(order[bounds[at] : bounds[at + 1]].tolist() for at in repeated)


def _member(examined: Examined, row: int) -> dict[str, str]:
    return {"key": examined.key(row), "label": examined.words[examined.labels[row]]}


def _leaks(first: Examined, second: Examined) -> Iterator[dict[str, list[str]]]:
    split = len(first.digests)
    for rows in _duplicates(np.concatenate([first.digests, second.digests])):
        if rows[0] < split <= rows[-1]:
            yield {
                "first": [first.key(row) for row in rows if row < split],
                "second": [second.key(row - split) for row in rows if row >= split],
            }


def _same(names: list[str]) -> str:
    return "  " + " = ".join(names[:4]) + f" and {len(names) - 4:,} more" * (len(names) > 4)


def _lines(report: dict[str, Any]) -> Iterator[str]:
    sections = {
        "Cannot be read": ["  {key}: {reason}".format(**it) for it in report["bad"]],
        "Unlike the rest": [
            "  {key}: {found}, where most are {usual}".format(**it) for it in report["odd"]
        ],
        "The same content with different labels": [
            _same(["{key} ({label})".format(**it) for it in group]) for group in report["conflicts"]
        ],
        "In both sets (a leak)": [_same([it["first"][0], *it["second"]]) for it in report["leaks"]],
    }
    for title, lines in sections.items():
        if lines:
            yield from (f"{title}: {len(lines):,}", *shortened(lines), "")
    if report["repeats"]:
        yield f"Exact copies with the same label, which count as no problem: {report['repeats']:,}"
    found = sum(map(len, sections.values()))
    verdict = counted(found, "problem") if found else "no problems"
    yield f"Checked {counted(report['samples'], 'sample')}: {verdict}."
