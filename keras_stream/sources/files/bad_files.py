"""Says which file is at fault, and keeps a few bad files from stopping a constructor."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import TypeVar

from keras_stream.errors import BAD_FILE, DataError, KerasStreamError, located

_Read = TypeVar("_Read")


def in_target(path: str) -> AbstractContextManager[None]:
    """Make errors name this file as a sample's target. The loader names the sample itself."""
    return located(f"its target {path!r}: ")


def read_good(
    read: Callable[[int], _Read], indices: Iterable[int], name_of: Callable[[int], str]
) -> dict[int, _Read]:
    """What `read` gives for each of these samples that is good. It raises only if none is.

    The bad ones are reported when they are loaded, where `on_error` applies.
    """
    found, errors = {}, []
    for index in indices:
        try:
            found[index] = read(index)
        except BAD_FILE as error:
            errors.append((index, error))
    if found:
        return found
    index, first = errors[0]
    named = first if isinstance(first, KerasStreamError) else DataError(first)
    raise named.within(f"Could not read {name_of(index)!r}: ") from first.__cause__
