"""Speaks the `PyDataset` protocol to Keras on behalf of the engine."""

import contextvars
import operator
import time
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from keras_stream._util.trees import Array, Path, Tree, map_leaves
from keras_stream.errors import (
    ArgumentError,
    ArgumentTypeError,
    BatchIndexError,
    ReadOnlyError,
    warn,
)
from keras_stream.loader.passes import Cursor, Position
from keras_stream.loader.pipeline import Result
from keras_stream.order.shares import names_digest
from keras_stream.sequences import backends
from keras_stream.sequences.hosts import TORCH, check_agreement
from keras_stream.sequences.keras_hook import KerasCall, find_keras_call
from keras_stream.sequences.view import Delivery, View


class _Iteration(NamedTuple):
    sequence: "Bridge"
    cursor: Cursor
    feeds_model: bool


# Iteration goes through `self[index]`, so that a subclass's `__getitem__` takes part.
_iteration: contextvars.ContextVar[_Iteration | None] = contextvars.ContextVar(
    "iteration", default=None
)


class Bridge(View):
    """Hands batches to Keras, to `for` loops and to plain indexing."""

    def __len__(self) -> int:
        return self._plan.steps

    @property
    def num_batches(self) -> int:
        """What Keras reads. Where it gives each host every n-th index, this counts all hosts'."""
        return len(self) * (self._hosts.total if self._hosts.keras_deals else 1)

    def __getitem__(self, index: int) -> Any:
        iteration = _iteration.get()
        if iteration is not None and iteration.sequence is self:
            index = _checked_index(index, iteration.cursor.steps)
            return self._serve(iteration.cursor, index, iteration.feeds_model)
        call = find_keras_call()
        index = _checked_index(index, len(self) if call is None else self.num_batches)
        if call is not None and call.probes_shapes:
            return self._probe_shapes(call, index)
        if call is not None and call.reads_pass:
            return self._serve(self._cursor_for(call), index, call.feeds_model)
        return self._serve(self._passes.direct(len(self)), index, feeds_model=False)

    def __iter__(self) -> Iterator[Any]:
        return self._iterate(feeds_model=False)

    def _iterate(self, feeds_model: bool, start: Position | None = None) -> Iterator[Any]:
        cursor = self._begin_pass(feeds_model, start=start or self._passes.upcoming)
        iteration = _Iteration(self, cursor, feeds_model)

        def read(index: int) -> Any:
            token = _iteration.set(iteration)
            try:
                return self[index]
            finally:
                _iteration.reset(token)

        cursor.loop = weakref.ref(read)
        return map(read, range(iteration.cursor.start, len(self)))

    def _begin_pass(self, for_model: bool, **how: Any) -> Cursor:
        steps, hosts = len(self), self._hosts
        # Only a model's pass is sure to run on all hosts; the check through torch never waits.
        if hosts.total > 1 and not self._agreed and (for_model or hosts.engine == TORCH):
            names = names_digest(self._source, range(len(self._source)))
            check_agreement(
                hosts, self._site, names, len(self._source), self._options.batch_size or 1
            )
            self._agreed = True
        if self._dropped:
            self._crew.reports.warn_once(
                f"dropped from {len(self._samples)}",
                f"{self._dropped:,} of {len(self._samples):,} samples are left out of each pass, "
                f"so that all hosts and devices get batches that fit together.",
            )
        return self._passes.begin(steps, **how)

    def _cursor_for(self, call: KerasCall) -> Cursor:
        notes, steps = call.notes(), len(self)
        shuffle = self._options.shuffle or self._hosts.keras_deals
        if self._passes not in notes:
            if call.builds_model():
                notes[self._passes] = self._passes.peek(steps, rebind=shuffle, probing=True)
            else:
                order = None if shuffle else call.order(steps)
                if self._passes.upcoming.step:
                    warn(
                        "Keras reads whole passes, so the one that `set_state` was in starts "
                        "again. To resume `fit` in mid-epoch, use `ks.callbacks.Resume`."
                    )
                notes[self._passes] = self._begin_pass(True, rebind=shuffle, order=order)
        cursor: Cursor = notes[self._passes]
        return cursor

    def _read(self, cursor: Cursor, index: int) -> tuple[Result, Array]:
        asked = time.perf_counter()
        result, rows = self._feed.get(cursor, index)
        for observer in self._observers:
            observer(Delivery(cursor, rows, result.cache_hits, asked, time.perf_counter()))
        self._passes.note_read(cursor)
        reports = self._crew.reports
        if not cursor.probing:
            reports.record(result)
            if cursor.finished:
                reports.sum_up()
        return result, rows

    def _serve(self, cursor: Cursor, index: int, feeds_model: bool) -> Any:
        batch = _for_keras(self._read(cursor, index)[0])
        if not self._on_tensorflow:
            backends.warn_of_narrowing(batch, self._crew.reports)
        if feeds_model:
            self._shapes.check(batch)
        return self._hand_over(batch, feeds_model)

    def _probe_shapes(self, call: KerasCall, index: int) -> Any:
        result, _ = self._read(self._passes.peek(len(self), probing=True), index)
        batch = _for_keras(result)
        if self._crew.pipeline.changes_samples(self._draws) or not self._source.fixed_shapes:
            batch = self._shapes.probe(index, batch, self._varying_axes(result), call.model())
        return self._hand_over(batch, call.feeds_model)

    def _varying_axes(self, result: Result) -> dict[Path, tuple[int, ...]]:
        changed = self._crew.pipeline.changes_samples(self._draws)
        declared = {} if changed else self._source.varying_axes
        return self._source.finished_axes({**result.varying_axes, **declared})

    def _peek(self, count: int) -> list[tuple[Tree, Result]]:
        """The next few batches, without using them up."""
        cursor = self._passes.peek(len(self), probing=True)
        results = [self._read(cursor, index)[0] for index in range(min(count, len(self)))]
        return [(_for_keras(result), result) for result in results]

    def _hand_over(self, batch: Tree, feeds_model: bool) -> Any:
        if self._options.batch_size is None:
            if feeds_model:
                raise ArgumentError("A model needs batches, but this sequence has batch_size=None.")
            return map_leaves(lambda leaf: leaf[0], batch)
        return backends.text_to_tensors(batch) if feeds_model and self._feed.has_text else batch

    def on_epoch_end(self) -> None:
        """Move plain `seq[i]` on to the next pass. Iteration and Keras need no such call.

        Example:

        ```python
        for epoch in range(2):
            for i in range(len(seq)):
                x, y = seq[i]
            seq.on_epoch_end()
        ```
        """
        # Keras also calls this before the first epoch and in the middle of a pass.
        self._passes.end_direct(only_if_finished=find_keras_call() is not None)
        self._crew.reports.sum_up()

    # Keras starts a queue of its own from these three, which would repeat and drop batches.

    @property
    def workers(self) -> int:
        """Always 0, which keeps Keras's queue off. The real count is `num_workers`."""
        # Keras asks this as it wraps the sequence, the one moment before it builds its pipeline.
        if self._on_tensorflow and (call := find_keras_call()) is not None:
            call.steady_prefetching()
        return 0

    @workers.setter
    def workers(self, value: int) -> None:
        raise _read_only("workers")

    @property
    def use_multiprocessing(self) -> bool:
        """Always False, which keeps Keras's queue off."""
        return False

    @use_multiprocessing.setter
    def use_multiprocessing(self, value: bool) -> None:
        raise _read_only("use_multiprocessing")

    @property
    def max_queue_size(self) -> int:
        """The most batches that are read ahead."""
        return self._feed.max_queue_size

    @max_queue_size.setter
    def max_queue_size(self, value: int) -> None:
        raise _read_only("max_queue_size")


def _checked_index(index: int, count: int) -> int:
    try:
        index = operator.index(index)
    except TypeError:
        raise ArgumentTypeError(
            f"A sequence is indexed by batch number. Received: {index!r:.100}."
        ) from None
    if not -count <= index < count:
        raise BatchIndexError(f"There is no batch {index}: the sequence has {count}.")
    return index % count


def _for_keras(result: Result) -> Tree:
    assert result.batch is not None
    x, y, weight = result.batch
    if weight is not None:
        return x, y, weight
    return (x,) if y is None else (x, y)


def _read_only(name: str) -> ReadOnlyError:
    return ReadOnlyError(
        f"`{name}` cannot be set: it would start Keras's own queue, which repeats and drops "
        f"batches. Pass `{name}=` to the constructor instead."
    )
