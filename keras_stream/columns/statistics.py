"""The exact mean, median and most frequent value of columns, in memory that rows do not add to."""

import abc
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.errors import DataError, Fix

MEDIAN, MOST_FREQUENT = "median", "most_frequent"
STRATEGIES = ("mean", MEDIAN, MOST_FREQUENT)
MOST_COUNTED = 1 << 20
"""How many different numbers a column may have for its most frequent one to be found."""
_ROOM = 1 << 22
"""How many numbers the medians of all columns may hold between them."""
_LEAST_BITS, _MOST_BITS = 8, 16


class _Statistic(abc.ABC):
    """Is given the finite values of a column in blocks, in as many passes as it needs."""

    result: float | None = None

    @abc.abstractmethod
    def add(self, values: Array) -> None: ...

    @abc.abstractmethod
    def end_pass(self) -> bool:
        """True if `result` is final."""


class _Mean(_Statistic):
    """It sums in float64, whatever the values are."""

    def __init__(self) -> None:
        self._sum, self._count = 0.0, 0

    def add(self, values: Array) -> None:
        self._sum += float(values.sum(dtype=np.float64))
        self._count += len(values)

    def end_pass(self) -> bool:
        self.result = self._sum / self._count if self._count else None
        return True


class _MostFrequent(_Statistic):
    """Of values that are equally frequent it takes the smallest, as scikit-learn does."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._values: Array = np.zeros(0)
        self._counts: Array = np.zeros(0)
        self._waiting: list[Array] = []
        self._waiting_size = 0

    def add(self, values: Array) -> None:
        self._waiting.append(values.astype(np.float64))
        self._waiting_size += len(values)
        if self._waiting_size >= len(self._values):  # So that merging costs no more than reading.
            self._merge()

    def _merge(self) -> None:
        values = np.concatenate([self._values, *self._waiting])
        counts = np.concatenate([self._counts, np.ones(self._waiting_size)])
        self._values, places = np.unique(values, return_inverse=True)
        self._counts = np.bincount(places, counts)
        self._waiting, self._waiting_size = [], 0
        if len(self._values) > MOST_COUNTED:
            raise DataError(
                f"{self._name} has more than the limit of {MOST_COUNTED:,} different numbers for "
                f"{MOST_FREQUENT!r}.",
                Fix("impute", '"median"', "for amounts"),
            )

    def end_pass(self) -> bool:
        if self._waiting_size:
            self._merge()
        self.result = float(self._values[self._counts.argmax()]) if self._values.size else None
        return True


class _Median(_Statistic):
    """Each pass counts values by their next leading bits, and goes on with the middle ones' bin.

    It ends when the values that are left fit in its `room`, or when no bits are left.
    """

    def __init__(self, room: int) -> None:
        self._bits = min(_MOST_BITS, max(_LEAST_BITS, room.bit_length() - 1))
        self._room = 1 << self._bits
        self._low, self._width = 0, 64
        """The keys that are left are the 2**width from `low` on."""
        self._rank = -1
        """The place of the lower middle value among those, once the first pass has counted."""
        self._is_even = False
        self._bounds = np.float64(-np.inf), np.float64(np.inf)
        self._begin_pass()

    def _begin_pass(self) -> None:
        self._shift = max(0, self._width - self._bits)
        self._counts = np.zeros(0, np.int64)
        self._kept: list[Array] = []
        self._seen = 0
        self._least, self._most = np.inf, -np.inf
        self._next_above = np.inf

    def add(self, values: Array) -> None:
        if self._rank >= 0:
            low, high = self._bounds
            above = values > high
            self._next_above = min(self._next_above, np.where(above, values, np.inf).min())
            values = values[(values >= low) & ~above]
        if not values.size:
            return
        self._least, self._most = min(self._least, values.min()), max(self._most, values.max())
        self._seen += len(values)
        self._kept.append(values.astype(np.float64) + 0.0)  # The sum turns -0.0 into 0.0.
        if self._seen > self._room:
            keys = _keys_of(np.concatenate(self._kept)) - np.uint64(self._low)
            bins = (keys >> np.uint64(self._shift)).view(np.int64)
            counts = np.bincount(bins, minlength=self._room)
            self._counts = self._counts + counts if self._counts.size else counts
            self._kept = []

    def end_pass(self) -> bool:
        if not self._seen:
            return True
        if self._rank < 0:
            self._rank, self._is_even = (self._seen - 1) // 2, self._seen % 2 == 0
        if self._kept:
            lower, *later = np.sort(np.concatenate(self._kept))[self._rank : self._rank + 2]
        elif self._least == self._most:
            lower, later = self._least, [self._least] if self._rank + 1 < self._seen else []
        else:
            self._narrow()
            return False
        upper = [*later, self._next_above][0] if self._is_even else lower
        self.result = float(lower) / 2 + float(upper) / 2
        return True

    def _narrow(self) -> None:
        ends = self._counts.cumsum()
        middle = int(ends.searchsorted(self._rank, "right"))
        self._rank -= int(ends[middle] - self._counts[middle])
        self._low, self._width = self._low + (middle << self._shift), self._shift
        self._bounds = _value_of(self._low), _value_of(self._low + (1 << self._width) - 1)
        self._begin_pass()


def _keys_of(values: Array) -> Array:
    """Unsigned integers that are in the order of these float64 values."""
    bits = values.view(np.int64)
    keys: Array = (bits ^ ((bits >> 63) | np.int64(-(1 << 63)))).view(np.uint64)
    return keys


def _value_of(key: int) -> np.float64:
    """The value of a key, or infinity for the keys beyond it."""
    is_positive = key >> 63
    value = np.uint64(key ^ (1 << 63 if is_positive else (1 << 64) - 1)).view(np.float64)
    return np.float64(np.inf if is_positive else -np.inf) if np.isnan(value) else value


def fit_columns(
    strategies: Sequence[str],
    blocks: Callable[[], Iterable[Sequence[Array]]],
    names: Sequence[object] = (),
) -> list[float | None]:
    """The statistic of each column, or `None` where it has no finite value.

    Args:
        strategies: One of `STRATEGIES` for each column.
        blocks: Begins a pass, which gives some rows at a time: an array of floats for each column.
        names: What errors call the columns.
    """
    room = _ROOM // max(1, list(strategies).count(MEDIAN))

    def statistic(strategy: str, name: object) -> _Statistic:
        if strategy == MOST_FREQUENT:
            return _MostFrequent(f"Column {name!r}")
        return _Median(room) if strategy == MEDIAN else _Mean()

    statistics = list(map(statistic, strategies, names or range(len(strategies))))
    unfinished = list(range(len(statistics)))
    while unfinished:
        for block in blocks():
            for number in unfinished:
                values = np.ascontiguousarray(block[number])
                if (values := values[np.isfinite(values)]).size:
                    statistics[number].add(values)
        unfinished = [number for number in unfinished if not statistics[number].end_pass()]
    return [own.result for own in statistics]
