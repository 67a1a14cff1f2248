"""`keras-stream check`: finds bad samples, odd dtypes, and duplicates that spoil training."""

import argparse
import contextlib
import itertools
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import counted
from keras_stream._util.machine import automatic_workers
from keras_stream._util.progress import progress_bar
from keras_stream._util.trees import Array
from keras_stream.cli.comparing import comparisons, inputs_of
from keras_stream.cli.describe import Report, tally
from keras_stream.cli.flags import flag_with
from keras_stream.cli.left_out import files_left_out
from keras_stream.cli.output import emit, explain, shortened
from keras_stream.cli.paths import check_flags, find, splits_of
from keras_stream.cli.summaries import Comparison, Summaries
from keras_stream.errors import warn
from keras_stream.loader.parent.loader import Loader
from keras_stream.loader.parent.options import Options
from keras_stream.sources.detect.found import Found

_FINDINGS = ("bad", "odd", "conflicts", "leaks", "unchecked")
_FINITE = "finite"
_MOST_PER_BATCH = 256
_MOST_NAMED_ALIKE = 4
# What is kept of each good sample. "shared" is the digest to compare with the other argument's.
_SUMMARY = np.dtype(
    {
        "names": ["index", "own", "shared", "finite", "form", "label"],
        "formats": ["i8", "2u8", "2u8", "?", "O", "O"],
    }
)


class _Checked(NamedTuple):
    """One set, with a summary of each of its good samples."""

    found: Found
    rows: Array

    def key(self, row: int) -> str:
        return self.found.whole.source.key(int(self.rows["index"][row]))


def check(options: argparse.Namespace) -> int:
    paths = [options.path] if options.other is None else [options.path, options.other]
    each = "Each is checked as a set that must share no sample with the others."
    sides = [[find(split, options) for split in splits_of(path, options, each)] for path in paths]
    sets = [found for side in sides for found in side]
    check_flags(options, sets)
    report: Report = {
        "samples": sum(len(found.whole.source) for found in sets),
        "repeats": 0,
        "copies": [],
        **{name: [] for name in _FINDINGS},
        "compared": None,
    }
    shared = None
    if options.other is not None:
        shared = comparisons(inputs_of(sides[0][0]), inputs_of(sides[1][0]))
        report["compared"] = shared is not None

    checked = []
    for number, (path, side) in enumerate(zip(paths, sides, strict=True)):
        comparison = shared[number] if shared else None
        splits = [_check_one(found, comparison, options.workers, report) for found in side]
        for first, second in itertools.combinations(splits, 2):
            report["leaks"] += _leaks(first, second, "own")
        report["unchecked"] += files_left_out(path, side)
        checked.append(splits)
    if shared:
        for first, second in itertools.product(*checked):
            report["leaks"] += _leaks(first, second, "shared")
    has_findings = any(report[name] for name in _FINDINGS)
    report["ok"] = report["compared"] is not False and not has_findings
    emit(options, report, _lines(report, options))
    return 0 if report["ok"] else 1


def _check_one(
    found: Found, comparison: Comparison | None, workers: Any, report: Report
) -> _Checked:
    """Add the findings within one set to the report."""
    for name in found.untyped:
        flag = flag_with("--feature", name)
        warn(f"{name!r} has no stored dtype. To check its values, pass `{flag}`.")
    report["bad"] += [{"key": found.path, "reason": fault} for fault in found.faults.values()]
    rows = _summarise(Summaries(found, comparison), workers, report["bad"])
    checked = _Checked(found, rows)
    usual = next(iter(tally(rows["form"])), "")
    for row in np.flatnonzero(rows["form"] != usual).tolist():
        report["odd"].append({"key": checked.key(row), "found": rows["form"][row], "usual": usual})
    for row in np.flatnonzero(~rows["finite"]).tolist():
        report["odd"].append(
            {"key": checked.key(row), "found": "NaN or infinity", "usual": _FINITE}
        )
    for group in _duplicates(rows["own"]):
        if len(set(rows["label"][group])) > 1:
            members = [{"key": checked.key(row), "label": rows["label"][row]} for row in group]
            report["conflicts"].append(members)
        else:
            report["repeats"] += len(group) - 1
            report["copies"].append(list(map(checked.key, group)))
    return checked


def _summarise(summaries: Summaries, workers: Any, bad: list[Report]) -> Array:
    """A row for each good sample. The others are added to `bad`."""
    total = len(summaries)
    rows, good = np.zeros(total, _SUMMARY), np.zeros(total, bool)
    rows["index"] = np.arange(total)
    size = max(1, min(_MOST_PER_BATCH, total // (8 * automatic_workers())))  # Work for all cores.
    reading = Options(size, shuffle=False, workers=workers, on_error="skip")
    with (
        contextlib.closing(Loader(summaries, reading)) as loader,
        progress_bar("Checking", "samples", total) as bar,
    ):
        for batch in loader:
            bad += ({"key": failure.key, "reason": failure.error} for failure in batch.failures)
            bar.update(len(batch.rows) + len(batch.failures))
            if not batch.values:
                continue
            good[batch.rows] = True
            for name, column in batch.values[0].items():
                # Few of the texts differ, so the rows share them.
                is_text = column.dtype.hasobject
                rows[name][batch.rows] = list(map(sys.intern, column)) if is_text else column
    return rows[good]


def _duplicates(digests: Array) -> list[list[int]]:
    """The rows of each digest that occurs more than once."""
    order = np.lexsort(digests.T)
    ranked = digests[order]
    bounds = np.flatnonzero(np.r_[True, (ranked[1:] != ranked[:-1]).any(axis=1), True])
    repeated = np.flatnonzero(np.diff(bounds) > 1)
    return sorted(order[bounds[at] : bounds[at + 1]].tolist() for at in repeated)


def _leaks(first: _Checked, second: _Checked, digest: str) -> Iterator[dict[str, list[str]]]:
    boundary = len(first.rows)
    for group in _duplicates(np.concatenate([first.rows[digest], second.rows[digest]])):
        if group[0] < boundary <= group[-1]:
            yield {
                "first": [first.key(row) for row in group if row < boundary],
                "second": [second.key(row - boundary) for row in group if row >= boundary],
            }


def _same(names: list[str]) -> str:
    line = "  " + " = ".join(names[:_MOST_NAMED_ALIKE])
    more = len(names) - _MOST_NAMED_ALIKE
    return f"{line} and {more:,} more" if more > 0 else line


def _odd(finding: Report) -> str:
    line = f"  {finding['key']}: {finding['found']}"
    return line if finding["usual"] == _FINITE else f"{line}, where most are {finding['usual']}"


def _lines(report: Report, options: argparse.Namespace) -> Iterator[str]:
    sections = {
        "Cannot be read": [
            f"  {bad['key']}: {explain(bad['reason'], options)}" for bad in report["bad"]
        ],
        "Unlike the rest": list(map(_odd, report["odd"])),
        "The same content with different labels": [
            _same([f"{member['key']} ({member['label']})" for member in group])
            for group in report["conflicts"]
        ],
        "In both sets (a leak)": [
            _same([leak["first"][0], *leak["second"]]) for leak in report["leaks"]
        ],
        "Left out of the data, and not checked": [f"  {path}" for path in report["unchecked"]],
    }
    for title, lines in sections.items():
        if lines:
            yield from (f"{title}: {len(lines):,}", *shortened(lines), "")
    if report["repeats"]:
        yield f"Exact copies with the same label, which count as no problem: {report['repeats']:,}"
        yield from shortened(map(_same, report["copies"]))
    problems = sum(map(len, sections.values()))
    verdict = counted(problems, "problem") if problems else "no problems"
    if report["compared"] is False:
        verdict += " within the sets, but leaks between them could not be looked for"
    yield f"Checked {counted(report['samples'], 'sample')}: {verdict}."
