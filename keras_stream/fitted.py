"""What a source learns from its training rows, such as the values that fill its nulls."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

from keras_stream._util.trees import Array

TrainingRows: TypeAlias = Sequence[tuple[Any, Array | range]]
"""Sources that fit the same thing, each with the numbers of its training samples."""


class Learned:
    """The result of `Source.fit`. It is found on first use, so a view that is not read is free."""

    def __init__(self, rows: TrainingRows) -> None:
        self._rows = rows
        self._values: Mapping[str, Any] | None = None

    def values(self) -> Mapping[str, Any]:
        if rows := self._rows:
            self._values = rows[0][0].fit(rows)
            self._rows = ()  # The values alone go to workers, and stay with a model.
        assert self._values is not None
        return self._values

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


class Fitted(NamedTuple):
    """What one view of a source has learned, or has been given."""

    learned: Learned
    is_own: bool = True
    """False if it comes from other rows, so that a part of this view keeps it."""

    @property
    def values(self) -> Mapping[str, Any]:
        """What was learned, as values that JSON can hold."""
        return self.learned.values()

    def passed_on(self) -> "Fitted":
        return self._replace(is_own=False)


def own_or_whole(source: Any) -> Fitted:
    """What a source has been given, or for one that no loader reads, a fit on all its samples."""
    return source.fitted or Fitted(Learned([(source, range(len(source)))]))
