"""The arguments that say which rows make a window and its targets."""

import dataclasses
from typing import Any

import numpy as np

from keras_stream._util.checks import check_integer, is_integer
from keras_stream.errors import ArgumentError


@dataclasses.dataclass
class WindowOptions:
    """The shape of windows. `WindowSequence` says what each option means."""

    sequence_length: int
    sequence_stride: int = 1
    sampling_rate: int = 1
    start_index: int | None = None
    end_index: int | None = None
    horizon: Any = None

    def __post_init__(self) -> None:
        for name in ("sequence_length", "sequence_stride", "sampling_rate"):
            setattr(self, name, check_integer(name, getattr(self, name), 1))
        if is_integer(self.horizon):
            count = check_integer("horizon", self.horizon, 1, "a list of steps")
            self.horizon = range(1, count + 1)
        elif np.iterable(self.horizon) and list(self.horizon):
            self.horizon = [check_integer("horizon", step, 0) for step in self.horizon]
        elif self.horizon is not None:
            raise ArgumentError(
                f"`horizon` must be a number of steps, or a list of steps. Found {self.horizon!r}."
            )

    def bounds(self, count: int) -> tuple[int, int]:
        """The first of `count` rows to use, and the one after the last."""
        first = check_integer("start_index", self.start_index or 0, 0)
        end = check_integer("end_index", count if self.end_index is None else self.end_index, 1)
        if not first < end <= count:
            raise ArgumentError(
                f"`start_index` and `end_index` must be in order, within the {count:,} rows. "
                f"Received: {self.start_index} and {self.end_index}."
            )
        return first, end

    @property
    def span(self) -> int:
        """The number of rows from a window's first to its last, or to its last target."""
        ahead = self.horizon[-1] if isinstance(self.horizon, range) else max(self.horizon or [0])
        return int((self.sequence_length - 1 + ahead) * self.sampling_rate + 1)

    @property
    def ahead(self) -> Any:
        """How far after a window's first row each of its targets is."""
        if self.horizon is None:
            return np.int64(0)
        return (self.sequence_length - 1 + np.array(self.horizon)) * self.sampling_rate

    @property
    def has_last_row(self) -> bool:
        """True if a target comes from the window's own last row."""
        return self.horizon is not None and 0 in self.horizon
