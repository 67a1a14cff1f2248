"""Finds the values of categories in a vocabulary, however a format has spelt them."""

import functools
import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np

_TRUTH_VALUES = {"true": "True", "false": "False"}
_DECIMAL = re.compile(r"-?(0|[1-9]\d{0,14})\.\d+")
_TIME = re.compile(r"(\d{4}-\d\d-\d\d)[ T](\d\d:\d\d:\d\d)(\.0+)?")


def _value_spelt(text: str) -> str:
    """One spelling for the truth values, numbers and times that each format writes in its way.

    Only some readers of a CSV file drop the spaces around its cells.
    """
    text = text.strip()
    if _DECIMAL.fullmatch(text):
        number = float(text)
        return str(int(number)) if number.is_integer() else str(np.float32(number))
    if time := _TIME.fullmatch(text):
        return f"{time[1]} {time[2]}".removesuffix(" 00:00:00")
    return _TRUTH_VALUES.get(text.lower(), text)


def codes_of(texts: Iterable[str], vocabulary: Sequence[str]) -> list[int]:
    """The place of each text in a vocabulary. One that it lacks gets the code after its last."""
    return list(map(code_finder(vocabulary), texts))


def code_finder(vocabulary: Sequence[str]) -> Callable[[str], int]:
    """`codes_of` for one text at a time."""
    exact = {value: code for code, value in enumerate(vocabulary)}

    @functools.cache
    def by_value() -> dict[str, int]:
        return {_value_spelt(value): code for value, code in exact.items()}

    def code_of(text: str) -> int:
        return exact[text] if text in exact else by_value().get(_value_spelt(text), len(vocabulary))

    return code_of
