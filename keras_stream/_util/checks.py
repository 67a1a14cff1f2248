"""Argument checks, and fragments of messages that are fit to show to a person."""

import difflib
import importlib
import itertools
import numbers
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np

from keras_stream.errors import ArgumentError, ArgumentTypeError, MissingExtraError


def is_integer(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_real(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and value == value


def check_integer(name: str, value: Any, minimum: int, alternative: str = "") -> int:
    if not is_integer(value) or value < minimum:
        raise ArgumentError(
            f"`{name}` must be an integer of at least {minimum}"
            f"{', or ' + alternative if alternative else ''}. Received: {name}={value!r}."
        )
    return int(value)


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool | np.bool_):
        raise ArgumentTypeError(f"`{name}` must be True or False. Received: {name}={value!r}.")


def check_kind(name: str, value: object, kind: Any, expected: str) -> None:
    if not isinstance(value, kind):
        raise ArgumentTypeError(f"`{name}` must be {expected}. Received: {name}={value!r:.200}.")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if not any(
        value is choice or (isinstance(value, str) and value == choice) for choice in choices
    ):
        raise ArgumentError(f"`{name}` must be one of {list(choices)}. Received: {name}={value!r}.")


def check_size(name: str, value: Any) -> tuple[int, int]:
    """Read a (height, width) pair; one integer means a square."""
    pair = (value, value) if is_integer(value) else value
    if not (
        isinstance(pair, tuple | list | np.ndarray)
        and len(pair) == 2
        and all(is_integer(side) and side > 0 for side in pair)
    ):
        raise ArgumentError(
            f"`{name}` must be (height, width), two positive integers with no channel count. "
            f"Received: {name}={value!r}."
        )
    return int(pair[0]), int(pair[1])


def some_of(items: Iterable[object], total: int | None = None, limit: int = 5) -> str:
    """List the first few items. They are quoted, so control characters stay text."""
    if total is None:
        items = list(items)
        total = len(items)
    shown = [repr(item) for item in itertools.islice(items, limit)]
    more = f" and {total - len(shown):,} more" if total > len(shown) else ""
    return (", ".join(shown) or "nothing") + more


def suggestion(name: object, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(str(name), list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def name_or_it(name: str | None) -> str:
    """A file as the subject of a message. It has no `name` where the caller names the sample."""
    return "it" if name is None else repr(name)


def printable(text: object) -> str:
    """Spell out control characters, so that a file name cannot steer a terminal or hide text."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(text))


def in_bytes(size: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 999.95:
            return f"{size:.{0 if unit == 'bytes' else 1}f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def as_names(argument: str, value: Any) -> Any:
    """Check an argument that names features. A list of names becomes a dict of them."""
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, list | tuple) and value and all(isinstance(name, str) for name in value):
        return {name: name for name in value}
    raise ArgumentError(
        f"`{argument}` must be a feature name or a list of names. Received: {value!r:.200}."
    )


def check_class_names(names: Any) -> list[str] | None:
    if names is None:
        return None
    is_list = np.iterable(names) and not isinstance(names, str | bytes | set | frozenset)
    texts = [str(name) for name in names] if is_list else []
    if not texts or len(set(texts)) != len(texts):
        raise ArgumentError(
            f"`class_names` must be a list of different names. Received: {names!r:.300}."
        )
    return texts


def extra(module: str, name: str, purpose: str) -> Any:
    """Import a module that comes with the extra of this name."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs an extra ({error}). From the keras_stream checkout, run "
            f'`pip install ".[{name}]"`.'
        ) from None
