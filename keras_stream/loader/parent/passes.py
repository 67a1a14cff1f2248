"""Gives each reader a pass of its own, whatever order it asks in."""

import itertools
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError
from keras_stream.order.legs import Position


class Cursor:
    """One reader's way through one pass.

    With `rebind`, the k-th distinct index that is asked for gets the k-th planned batch, so
    look-ahead is right however the reader shuffles. Otherwise index and step are the same, and
    `order` is the reader's order if it is known.
    """

    def __init__(
        self, start: Position, steps: int, rebind: bool = False, order: Sequence[int] | None = None
    ) -> None:
        self.start = start
        self.served = start.step
        self.steps = steps
        self.cancelled = False
        self.probing = False
        self.sequential = False
        self.is_prefetched = False
        """True if tf.data reads this pass, some batches ahead of its own reader."""
        self.loop: Callable[[], object] = lambda: None
        """A weak reference to the loop that reads this pass, if one does."""
        self._rebind = rebind
        self._order = order
        self._last = start.step - 1
        self._bound: Array = np.zeros(0, np.int32)

    @property
    def finished(self) -> bool:
        return self.served >= self.steps

    @property
    def next_step(self) -> int:
        by_count = self._rebind or self._order is not None or self.finished
        return self.served if by_count else self._last + 1

    def advance(self, index: int) -> tuple[Position, Iterator[Position]]:
        """Return the batch for `index`, and those that will probably be asked for next."""
        if index >= len(self._bound):
            room = np.zeros(max(self.steps, 2 * index + 1) - len(self._bound), np.int32)
            self._bound = np.concatenate([self._bound, room])
        if not self._bound[index]:
            self.served += 1
            self._bound[index] = self.served
        step = min(int(self._bound[index]), self.steps) - 1 if self._rebind else index
        in_order, self._last = self.probing or step in (0, self._last + 1), step
        self.sequential = not self.probing and (self._rebind or (in_order and not self._order))
        upcoming: Iterator[Position] = iter(())
        if self._rebind:
            upcoming = self._from(self.served)
        elif self._order is not None:
            order = self._order
            upcoming = (self.start.at(order[place]) for place in range(self.served, len(order)))
        elif in_order:
            upcoming = self._from(step + 1)
        return self.start.at(step), upcoming

    def _from(self, step: int) -> Iterator[Position]:
        # Running on into the next pass keeps the workers busy between epochs.
        return itertools.chain(
            map(self.start.at, range(step, self.steps)),
            map(self.start.next_pass().at, range(self.steps)),
        )


class Passes:
    """Numbers the passes of one view."""

    def __init__(self) -> None:
        self.upcoming = Position(0, 0)
        self.is_set = False
        """True from `set_state` until the pass that goes on from it begins."""
        self.latest: Cursor | None = None
        self._direct: Cursor | None = None
        self._current: Cursor | None = None
        self._open: weakref.WeakSet[Cursor] = weakref.WeakSet()
        self._lock = threading.Lock()

    def __getstate__(self) -> dict[str, Any]:
        return {"upcoming": self.upcoming, "is_set": self.is_set}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Passes.__init__(self)
        self.move_to(state["upcoming"], state["is_set"])

    def begin(
        self,
        steps: int,
        *,
        start: Position | None = None,
        rebind: bool = False,
        order: Sequence[int] | None = None,
    ) -> Cursor:
        """Start the next pass from its beginning, or go on from `start`."""
        with self._lock:
            start = start or Position(self.upcoming.pass_number, 0)
            self.upcoming, self.is_set = start.next_pass(), False
            cursor = self.latest = self._current = Cursor(start, steps, rebind, order)
            self._open.add(cursor)
            return cursor

    def peek(self, steps: int, probing: bool = False) -> Cursor:
        """Look at the next pass without using it up. What a probe meets is not reported."""
        # A probe looks where a resumed run will go on, so that nothing before that is read.
        start = self.upcoming if probing else Position(self.upcoming.pass_number, 0)
        cursor = Cursor(start, steps, rebind=start.step > 0)
        cursor.probing = probing
        return cursor

    def direct(self, steps: int) -> Cursor:
        """The pass behind plain `seq[i]`, which stays put until `end_direct`."""
        if self._direct is None or self._direct.steps != steps:
            self._direct = self.peek(steps)
        return self._direct

    def end_direct(self, only_if_finished: bool) -> None:
        cursor = self._direct
        if cursor is not None and (cursor.finished or not only_if_finished):
            self._direct = None
            if self._current is cursor:
                self._current = None
            self.upcoming = max(self.upcoming, cursor.start.next_pass())

    def note_read(self, cursor: Cursor) -> None:
        """Make this pass the current one, unless it is a probe, or a look from inside a loop."""
        current = self._current
        in_loop = current is not None and current.loop() is not None and not current.finished
        if not (cursor.probing or (cursor is self._direct and in_loop)):
            self._current = cursor

    def exact_position(self) -> Position:
        """The next batch of the pass that was read last, or else where the next one starts."""
        cursor = self._current
        if cursor is None:
            return self.upcoming
        if cursor.next_step < cursor.steps:
            if cursor.is_prefetched:
                raise ArgumentError(
                    "tf.data has read ahead in this pass, so a state would leave out batches that "
                    "your loop has not got. Call `get_state` between passes, or loop over the "
                    "sequence itself."
                )
            return cursor.start.at(cursor.next_step)
        return max(self.upcoming, cursor.start.next_pass())

    def next_to_read(self) -> Position:
        """The next batch of a running `for` loop, or else the start of the next pass."""
        loop = self.latest
        if loop is not None and loop.loop() is not None and not loop.finished:
            return loop.start.at(loop.served)
        return self.upcoming

    def move_to(self, position: Position, is_set: bool = False) -> None:
        self.upcoming, self.is_set = position, is_set
        self.latest = self._direct = self._current = None

    def cancel_open(self) -> None:
        with self._lock:
            for cursor in self._open:
                cursor.cancelled = True
