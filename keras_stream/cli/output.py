"""Prints a command's result, for a person or for a script."""

import argparse
import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from keras_stream._util.checks import printable

MOST_LISTED = 20
# The library's messages name Python arguments; here the fix is a flag.
_FLAGS = {
    '`on_error="skip"`': "`--skip-bad`",
    "`overwrite=True`": "`--overwrite`",
    "`image_size=`": "`--size`",
    "`image_size`": "`--size`",
    "`directory=`": "`--directory`",
    "Lower `count` or `size`": "Lower `--count`",
    "out of `x`": "out with `--x`",
    "Raise the limit,": "Raise the limit in Python,",
    "`prefix`": "`--prefix`",
    "Leave it out of `files`.": "Name the shards with a quoted pattern that leaves it out.",
}


def emit(options: argparse.Namespace, report: dict[str, Any], lines: Iterable[str]) -> None:
    if options.json:
        print(json.dumps(report, indent=2))
        return
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        print(printable(line).encode(encoding, "backslashreplace").decode(encoding))


def in_flags(text: str) -> str:
    """Spell a message's fixes as flags, and say so where only Python has the option."""
    for argument, flag in _FLAGS.items():
        text = text.replace(argument, flag)
    text = re.sub(r"`default=\{'(.*?)': \.\.\.\}`", r"`--default \1=VALUE`", text)
    text = re.sub(r"`features=\{'(.*?)': ks\.Feature.*?`", r"`--feature \1=DTYPE:SHAPE`", text)
    return re.sub(
        r"\b([Pp])ass (?=`\w)",
        lambda match: f"{'In' if match[1] == 'P' else 'in'} Python, give the sequence ",
        text,
    )


def complain(message: object) -> None:
    text = str(message).split("\n\nWhere it happened:")[0].replace("\nTo leave", " To leave")
    print(f"keras-stream: {printable(in_flags(text))}", file=sys.stderr)


def table(rows: Iterable[Sequence[object]]) -> Iterator[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield ("  " + "  ".join(map(str.ljust, row, widths))).rstrip()


def shortened(lines: Iterable[str]) -> list[str]:
    listed = list(lines)
    more = len(listed) - MOST_LISTED
    return listed[:MOST_LISTED] + [f"  and {more:,} more; --json lists all"] * (more > 0)
