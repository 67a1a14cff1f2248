"""What the text of a table has shown, for later rows that are too few to show it themselves."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Conventions(NamedTuple):
    """How a table is spelt. Other tables that are read like it, and requests, follow this."""

    delimiter: str = ""
    """Empty unless the table is a CSV file."""
    decimals: Mapping[str | int, str] = {}
    """The decimal mark of each column that has shown one."""
    encoding: str = ""
    """Empty unless the table is a text file that has been read."""
    usual_mark: str = "."
    """The decimal mark of a column that shows none; empty if neither can be trusted."""


def settled_marks(shown: Mapping[str | int, Iterable[str]]) -> dict[str | int, str]:
    """From the decimal marks that the chunks of each column had. Two settle nothing."""
    marks = {column: set(own) - {""} for column, own in shown.items()}
    return {column: min(own) for column, own in marks.items() if len(own) == 1}
