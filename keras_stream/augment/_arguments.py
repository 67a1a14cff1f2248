"""Checks the arguments that several steps take, and shows a step by its arguments."""

import math
from typing import Any

import numpy as np

from keras_stream._util.checks import is_real
from keras_stream.errors import ArgumentError


def check_probability(p: Any, name: str = "p") -> float:
    if not (is_real(p) and 0 <= p <= 1):
        raise ArgumentError(f"`{name}` must be a probability from 0 to 1. Received: {name}={p!r}.")
    return float(p)


def check_interval(
    name: str, pair: Any, least: float = -math.inf, most: float = math.inf
) -> tuple[float, float]:
    is_pair = isinstance(pair, tuple | list | np.ndarray) and len(pair) == 2
    are_numbers = is_pair and all(is_real(end) and math.isfinite(end) for end in pair)
    if not (are_numbers and least <= pair[0] <= pair[1] <= most):
        lower = f"{least:g} <= " if math.isfinite(least) else ""
        upper = f" <= {most:g}" if math.isfinite(most) else ""
        raise ArgumentError(
            f"`{name}` must be (low, high) with {lower}low <= high{upper}. Received: "
            f"{name}={pair!r}."
        )
    return float(pair[0]), float(pair[1])


def check_value_range(value_range: Any) -> tuple[float, float] | None:
    if value_range is None:
        return None
    low, high = check_interval("value_range", value_range)
    if low == high:
        raise ArgumentError(f"`value_range` must not be empty. Received: {value_range!r}.")
    return low, high


def as_call(step: object) -> str:
    """The `repr` of a step: its class, called with its public attributes."""
    public = (f"{name}={value!r}" for name, value in vars(step).items() if name[0] != "_")
    return f"{type(step).__name__}({', '.join(public)})"
