"""Speaks the `PyDataset` protocol to Keras on behalf of the engine."""

import contextvars
import copy
import dataclasses
import operator
import random
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import TracebackType
from typing import Any, NamedTuple, Self

import keras
import numpy as np

from keras_stream.engine.cache import open_cache
from keras_stream.engine.crew import Crew
from keras_stream.engine.feed import Feed
from keras_stream.engine.options import Options
from keras_stream.engine.passes import Cursor, Passes, Position
from keras_stream.engine.pipeline import Pipeline, Result
from keras_stream.engine.plan import Buckets, Plan, Samples
from keras_stream.engine.shares import Hosts, names_digest, share_of
from keras_stream.engine.shipping import check_can_ship
from keras_stream.errors import (
    ArgumentError,
    ArgumentTypeError,
    BatchIndexError,
    ReadOnlyError,
    warn,
)
from keras_stream.sequences import backends
from keras_stream.sequences.hosts import TORCH, check_agreement, creation_site, find_hosts
from keras_stream.sequences.keras_internals import KerasCall, find_keras_call
from keras_stream.source import Source
from keras_stream.sources.labels import classes_of
from keras_stream.tree import Array, Path, Tree, map_leaves


class Delivery(NamedTuple):
    """One batch on its way out."""

    cursor: Cursor
    rows: Array
    """The sample numbers; none for a stand-in."""
    cache_hits: int
    asked: float
    delivered: float


class _Iteration(NamedTuple):
    sequence: "Bridge"
    cursor: Cursor
    feeds_model: bool


# Iteration goes through `self[index]`, so that a subclass's `__getitem__` takes part.
_iteration: contextvars.ContextVar[_Iteration | None] = contextvars.ContextVar(
    "iteration", default=None
)
_brakes: weakref.WeakKeyDictionary[Cursor, backends.PrefetchBrake] = weakref.WeakKeyDictionary()


class Bridge(keras.utils.PyDataset):  # type: ignore[misc]
    """One view of a source: some of its samples, in one kind of order."""

    def __init__(self, source: Source, options: Options) -> None:
        super().__init__()
        pipeline = Pipeline(
            source,
            options.transform,
            options.augment,
            skip=options.on_error == "skip",
            pad_to_largest=options.pad_to_largest,
            cache=open_cache(source, options.cache, options.cache_limit),
        )
        self._source = source
        self._crew = Crew(pipeline, options)
        if self._crew.uses_processes:
            check_can_ship("`transform`", options.transform)
            check_can_ship("`augment`", options.augment)
            check_can_ship("The source", source)
        # `keras.utils.set_random_seed` seeds Python's generator.
        self._seed = random.getrandbits(48) if options.seed is None else options.seed
        self._seed_is_random = options.seed is None
        self._site = creation_site()
        self._on_tensorflow = keras.backend.backend() == "tensorflow"
        self._become_view(range(len(source)), options, draws=True)

    def _become_view(
        self, samples: Samples, options: Options, draws: bool, hosts: Hosts | None = None
    ) -> None:
        self._samples = samples
        self._options = options
        self._draws = draws
        self._passes = Passes()
        self._data_digest: str | None = None
        self._observers: list[Callable[[Delivery], None]] = []
        self._shapes = backends.TensorFlowShapes()
        self._views: weakref.WeakSet[Bridge] = weakref.WeakSet()
        self._hosts = hosts or find_hosts(options)
        self._replan()

    def _replan(self) -> None:
        self._feed = Feed(self._crew, self._make_plan(), self._options.max_queue_size)
        self._agreed = False

    @property
    def _plan(self) -> Plan:
        """A distribution may be set up after the sequence is made, so look again."""
        if self._hosts.engine is None and (hosts := find_hosts(self._options)) != self._hosts:
            self._hosts = hosts
            self._replan()
        return self._feed.plan

    def _view(
        self, samples: Samples, ordered: bool, hosts: Hosts | None = None, **changes: Any
    ) -> Self:
        """Another view of the same source, on the same workers."""
        view = copy.copy(self)
        options = dataclasses.replace(
            self._options.ordered() if ordered else self._options, **changes
        )
        view._become_view(samples, options, self._draws and not ordered, hosts)
        self._views.add(view)
        return view

    def _make_plan(self) -> Plan:
        options, hosts = self._options, self._hosts
        share = share_of(
            self._source, self._samples, hosts, options.batch_size or 1, options.drop_remainder
        )
        if hosts.total > 1 and self._seed_is_random:
            self._seed = 0  # Hosts cannot agree on a random one.
        if hosts.equal_sizes and hosts.total > 1 and options.buckets:
            raise ArgumentError(
                f"`buckets` gives hosts different shapes, which {hosts.engine} cannot take."
            )
        self._dropped = share.dropped
        return Plan(
            share.samples,
            batch_size=options.batch_size or 1,
            steps=share.steps,
            used=share.used,
            seed=self._seed,
            shuffle=options.shuffle and not self._source.orders_itself,
            random=self._draws,
            balanced_classes=self._require_classes("balance=True") if options.balance else None,
            buckets=None if options.buckets is None else self._make_buckets(options.buckets),
        )

    def _make_buckets(self, buckets: int | Sequence[int]) -> Buckets:
        if not self._source.surveys_lengths:
            raise ArgumentError(
                "`buckets` needs samples of varying length: audio without "
                "`output_sequence_length`, array files, or TFRecord features with a first axis "
                "that varies."
            )
        return Buckets.choose(self._crew.survey("lengths"), buckets)

    def _labels(self) -> Array | None:
        if not self._source.surveys_labels:
            return self._source.list_labels()
        labels = self._crew.survey("labels")
        return labels if np.ma.is_masked(labels) else np.asarray(labels)

    def _classes(self) -> Array | None:
        if not self._source.surveys_labels:
            return self._source.classes
        labels = self._crew.survey("labels")
        # A bad sample has no label, and must not count as a class of its own.
        return classes_of(np.ma.filled(labels, labels.min() if np.ma.count(labels) else 0))

    def _require_classes(self, purpose: str) -> Array:
        classes = self._classes()
        if classes is None:
            raise ArgumentError(
                f"`{purpose}` needs one class per sample, known before reading. This sequence has "
                "no such labels; a source of your own can list them in a `labels` attribute."
            )
        return classes

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self).items()
            if name not in ("_views", "_observers")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _views=weakref.WeakSet(), _observers=[])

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
        reports = self._crew.reports
        if not cursor.probing:
            reports.record(result)
            if cursor.finished:
                reports.sum_up()
        return result, rows

    def _serve(self, cursor: Cursor, index: int, feeds_model: bool) -> Any:
        brake = None
        if (
            feeds_model
            and self._on_tensorflow
            and threading.current_thread() is not threading.main_thread()
        ):
            brake = _brakes.get(cursor) or _brakes.setdefault(cursor, backends.PrefetchBrake())
            brake.wait()
        batch = _for_keras(self._read(cursor, index)[0])
        if brake is not None:
            brake.note(batch)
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

    def close(self) -> None:
        """Stop the workers and free their memory. A later read starts new ones.

        Batches already handed out stay valid. `with seq:` calls this, and so does dropping the
        last view of the data.

        Example:

        ```python
        seq.close()
        ```
        """
        self._cancel()
        self._crew.close()
        self._crew.reports.sum_up()

    def _cancel(self) -> None:
        self._passes.cancel_open()
        self._feed.drop_look_ahead()
        for view in self._views:
            view._cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        self.close()

    # Keras starts a queue of its own from these three, which would repeat and drop batches.

    @property
    def workers(self) -> int:
        """Always 0, which keeps Keras's queue off. The real count is `num_workers`."""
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
