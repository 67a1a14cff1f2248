"""Prints a command's result and its errors, for a person or for a script."""

import argparse
import functools
import json
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from keras_stream._util.checks import printable
from keras_stream.errors import Fix, KerasStreamError

_MOST_LISTED = 20
# The flag that does what a Python argument does.
_FLAGS = {
    "batch_size": "--batch-size",
    "columns": "--x",
    "count": "--count",
    "default": "--default",
    "directory": "--directory",
    "features": "--feature",
    "image_size": "--size",
    "images": "--directory",
    "label_mode": "--label-mode",
    "masks": "--mask",
    "max_gap": "--max-gap",
    "mono": "--mono",
    "num_shards": "--shards",
    "on_error": "--skip-bad",
    "overwrite": "--overwrite",
    "prefix": "--prefix",
    "sampling_rate": "--sampling-rate",
    "series": "--series",
    "times": "--times",
    "workers": "--workers",
    "x": "--x",
    "y": "--y",
}
_AFTER_THE_NAME = {"--default": "=VALUE", "--feature": "=DTYPE:SHAPE"}

# These take a number or one quoted word, which a shell reads as Python does.
_SPELT_AS_IN_PYTHON = ("--batch-size", "--count", "--label-mode", "--shards", "--workers")


def flag_with(flag: str, name: str) -> str:
    """A flag with the name of a column or feature, as it must be typed in a shell."""
    value = name + _AFTER_THE_NAME.get(flag, "")
    separator = "=" if value.startswith("-") else " "  # It would be taken for another flag.
    return f"{flag}{separator}{shlex.quote(value)}"


def _spell(options: argparse.Namespace, fix: Fix) -> str:
    flag = _FLAGS.get(fix.argument)
    if flag is None or flag.removeprefix("--").replace("-", "_") not in options:
        return f"in Python, give the sequence `{fix.argument}={fix.value}` {fix.purpose}".rstrip()
    if fix.name or flag in _AFTER_THE_NAME:
        flag = flag_with(flag, fix.name or "NAME")
    elif fix.value and flag in _SPELT_AS_IN_PYTHON:
        flag = f"{flag} {fix.value}"
    return f"pass `{flag}` {fix.purpose}".rstrip()


def explain(error: BaseException, options: argparse.Namespace) -> str:
    """The problem and its fixes, in the flags of the command that was run."""
    if isinstance(error, KerasStreamError):
        return error.explain(functools.partial(_spell, options))
    return str(error)


def emit(options: argparse.Namespace, report: dict[str, Any], lines: Iterable[str]) -> None:
    """Print the lines, or with `--json` the report. Errors in it are worded as for Python."""
    if options.json:
        print(json.dumps(report, indent=2, default=KerasStreamError.explain))
        return
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        print(printable(line).encode(encoding, "backslashreplace").decode(encoding))


def complain(text: str) -> None:
    print(f"keras-stream: {printable(text)}", file=sys.stderr)


def table(rows: Iterable[Sequence[object]]) -> Iterator[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield ("  " + "  ".join(map(str.ljust, row, widths))).rstrip()


def shortened(lines: Iterable[str]) -> list[str]:
    listed = list(lines)
    if len(listed) <= _MOST_LISTED:
        return listed
    return [*listed[:_MOST_LISTED], f"  and {len(listed) - _MOST_LISTED:,} more; --json lists all"]
