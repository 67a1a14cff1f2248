"""Prints a command's result and its errors, for a person or for a script."""

import argparse
import functools
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from keras_stream._util.checks import printable
from keras_stream.cli.flags import flag_for
from keras_stream.errors import Fix, KerasStreamError

_MOST_LISTED = 20
_ADVICE = re.compile(r"\b[Pp]ass `(\w+)=([^`]*)`")


def _spell(options: argparse.Namespace, fix: Fix) -> str:
    if flag := flag_for(fix, options):
        return f"pass `{flag}` {fix.purpose}".rstrip()
    return f"in Python, give the sequence `{fix.argument}={fix.value}` {fix.purpose}".rstrip()


def explain(error: BaseException, options: argparse.Namespace) -> str:
    """An error with its fixes, in the flags of the command that was run."""
    if isinstance(error, KerasStreamError):
        return error.explain(functools.partial(_spell, options))
    return str(error)


def explain_warning(message: object, options: argparse.Namespace) -> str:
    """A warning, followed by the flags for any arguments that it advises."""
    text = str(message)
    flags = (flag_for(Fix(*advice), options) for advice in _ADVICE.findall(text))
    spelled = " or ".join(f"`{flag}`" for flag in flags if flag)
    return f"{text} On the command line, that is {spelled}." if spelled else text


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
