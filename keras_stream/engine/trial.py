"""Tries a few samples before the real work starts."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from keras_stream.engine.pipeline import Pipeline
from keras_stream.errors import DataError

_Value = TypeVar("_Value")


def readable(
    pipeline: Pipeline, indices: Iterable[int], read: Callable[[int], _Value]
) -> Iterator[_Value]:
    """What `read` gives for each good sample. At least one must be good."""
    failure, any_good = None, False
    for index in indices:
        try:
            value = read(index)
        except Exception as error:
            failure = pipeline.failure(index, error)
        else:
            any_good = True
            yield value
    if failure is not None and not any_good:
        raise DataError(
            f"None of the samples tried can be read. For example {failure.key!r}: {failure.reason}"
        )
