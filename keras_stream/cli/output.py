"""Prints a command's result and its errors, for a person or for a script."""

import argparse
import ast
import functools
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from keras_stream._util.checks import printable
from keras_stream.errors import Fix, KerasStreamError

_MOST_LISTED = 20
# The flag that does what a Python argument does. {} stands for a feature's name.
_FLAG_OF = {
    "on_error": "--skip-bad",
    "image_size": "--size",
    "features": "--feature {}=DTYPE:SHAPE",
    "default": "--default {}=VALUE",
    "masks": "--mask",
    "num_shards": "--shards",
    "batch_size": "--batch-size",
    "images": "--directory",
    **{name: f"--{name}" for name in ("x", "y", "directory", "prefix", "overwrite")},
    **{name: f"--{name}" for name in ("workers", "count", "columns", "series")},
}


def _spell(options: argparse.Namespace, fix: Fix) -> str:
    flag = _FLAG_OF.get(fix.argument, "")
    if flag[2:].split(" ")[0].replace("-", "_") not in options:  # This command has no such flag.
        return f"in Python, give the sequence `{fix.argument}={fix.value}` {fix.purpose}".rstrip()
    if "{}" in flag:
        nodes = ast.walk(ast.parse(fix.value))
        flag = flag.format(next((it.value for it in nodes if isinstance(it, ast.Constant)), "NAME"))
    elif fix.value.isdecimal():
        flag += f" {fix.value}"
    return f"pass `{flag}` {fix.purpose}".rstrip()


def explain(error: BaseException, options: argparse.Namespace) -> str:
    """The problem and its fixes, in the flags of the command that was run."""
    if isinstance(error, KerasStreamError):
        return error.explain(functools.partial(_spell, options))
    return str(error)


def emit(options: argparse.Namespace, report: dict[str, Any], lines: Iterable[str]) -> None:
    """The report may hold errors, which the JSON gives as the library words them."""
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
    more = len(listed) - _MOST_LISTED
    return listed[:_MOST_LISTED] + [f"  and {more:,} more; --json lists all"] * (more > 0)
