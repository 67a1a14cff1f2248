"""One view of a source: its samples, their order, and the passes that are read from it."""

import contextlib
import dataclasses
import random
import threading
import time
import weakref
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import counted
from keras_stream._util.trees import Array, Tree
from keras_stream.loader import plan, setup, strata
from keras_stream.loader.batch_steps import batch_steps_of, run_steps
from keras_stream.loader.collate import finish
from keras_stream.loader.look_ahead import TASKS_PER_WORKER, LookAhead
from keras_stream.loader.mode import ONE_DRAW, ORDERED, Mode
from keras_stream.loader.options import Options
from keras_stream.loader.passes import Cursor, Passes, Position
from keras_stream.loader.pipeline import Batch, Pipeline, none_readable
from keras_stream.loader.read_here import Outcome, read_here
from keras_stream.loader.recoding import Recoding
from keras_stream.loader.state import read_state, write_state
from keras_stream.loader.steps import centred_steps
from keras_stream.order.batches import BatchSampler, Draws, Side, ZipMap
from keras_stream.order.samplers import (
    Mixing,
    Samples,
    derive_key,
    shuffled_range,
    take,
)
from keras_stream.order.shares import Hosts
from keras_stream.source import Sample, Source
from keras_stream.workers.pool import Pool, PoolClosed

FindHosts = Callable[[Options], Hosts]
_SEARCH_CHUNK = 256


def named_hosts(options: Options) -> Hosts:
    return Hosts(options.num_shards or 1, options.shard_index or 0)


class Delivery(NamedTuple):
    """One batch on its way out."""

    cursor: Cursor
    rows: Array
    """The sample numbers; none for a stand-in."""
    cache_hits: int
    asked: float
    delivered: float


class Loader:
    """Gives the batches of some samples of a source. Its views share workers and cache."""

    def __init__(
        self,
        source: Source,
        options: Options,
        find_hosts: FindHosts = named_hosts,
        pipelines: Sequence[Pipeline] = (),
        sides: Sequence[Side] = (),
        mixing: Mixing | None = None,
        columns: Callable[[Any], Array] | None = None,
    ) -> None:
        """`pipelines` are those of the parts of a zip or a join. Only a zip has `sides`."""
        self.sides, self._mixing, self._find_hosts = sides, mixing, find_hosts
        self.shuffles_in_training = options.shuffle
        """Stays True in the ordered views of a loader that shuffles."""
        self.mode = Mode()
        self.columns = columns
        """Gives a column of the data's table, by name, for each sample of the source."""
        self.fetcher = setup.new_fetcher(source, options, pipelines)
        self._later_steps = setup.batch_steps(options, {})[1]
        if any(step.mixes_labels for step in self._later_steps):
            self._vary(options, options, (), {})
        self._choose_seed(options.seed)
        self._detach()
        self._become_view(range(len(source)), options, None)

    @property
    def pipeline(self) -> Pipeline:
        return self.fetcher.pipeline

    @property
    def source(self) -> Source:
        return self.fetcher.pipeline.source

    @property
    def random(self) -> bool:
        return self.mode.random

    @property
    def is_filled(self) -> bool:
        return self.mode.is_filled

    @property
    def keeps_one_draw(self) -> bool:
        return self.mode.random and self.mode.is_fixed

    def _vary(
        self,
        before: Options,
        options: Options,
        changed: Collection[str],
        decoding: Mapping[str, Any],
    ) -> None:
        mixes = any(step.mixes_labels for step in options.batch_steps())
        counts = strata.class_counts(self) if mixes else {}
        recoding = self.mode.recoding
        if mixes and recoding:
            counts |= {path: count for path, (_, count) in recoding.labels.tables.items()}
        self.fetcher = setup.varied_fetcher(
            self.fetcher, before, options, changed, decoding, counts, recoding
        )
        self._later_steps = setup.batch_steps(options, counts)[1]

    def view(
        self,
        samples: Samples | None = None,
        ordered: bool = False,
        hosts: Hosts | None = None,
        decoding: Mapping[str, Any] | None = None,
        as_long: bool = False,
        mode: Mode | None = None,
        **changes: Any,
    ) -> "Loader":
        """Some of the samples, with other options, on the same workers.

        With `as_long`, the pass of a mix has as many samples as the view.
        """
        view = Loader.__new__(Loader)
        view.__setstate__(vars(self))
        options = dataclasses.replace(
            self.options.ordered() if ordered else self.options, **changes
        )
        view.mode = mode or (ORDERED if ordered else self.mode)
        is_recoded = view.mode.recoding is not self.mode.recoding
        if decoding or is_recoded or changes.keys() & setup.PIPELINE_OPTIONS:
            view._vary(self.options, options, changes, decoding or {})
        view._settle_crops(options)
        if as_long and self._mixing:
            view._mixing = dataclasses.replace(self._mixing, count=len(self._mixing.groups))
        if "shuffle" in changes and not ordered:
            view.shuffles_in_training = options.shuffle
        if "seed" in changes:
            view._choose_seed(options.seed)
        samples = self.samples if samples is None else samples
        view._become_view(samples, options, hosts)
        self._views.add(view)
        return view

    def _settle_crops(self, options: Options) -> None:
        pipelines = list(self.pipeline.all())
        if self.random:
            centres = False
        elif self.mode.centres_crops:
            centres = any(centred_steps(own.augment) for own in pipelines)
        else:
            is_batched = (options.batch_size or 1) > 1
            centres = is_batched and any(own.needs_crop_to_batch() for own in pipelines)
        if centres != self.pipeline.centres_crops:
            self.fetcher = setup.cropping_fetcher(self.fetcher, options, centres)

    def for_scores(self, recoding: Recoding | None = None, shuffle: bool = False) -> "Loader":
        """The view that a model is scored on: every sample once, and the same in every pass.

        With `shuffle`, the order is one fixed random one, so that its start is a fair sample.
        """
        keeps_draw = self.keeps_one_draw
        mode = Mode(keeps_draw, True, centres_crops=True, is_filled=True, recoding=recoding)
        changes: dict[str, Any] = {"drop_remainder": False}
        crops = [step.centred() for step in batch_steps_of(self.options.batch_augment, True)]
        if any(crops) and not keeps_draw:
            steps = batch_steps_of(self.options.batch_transform, False)
            changes["batch_transform"] = [*steps, *filter(None, crops)]
        samples = None
        if shuffle and self.sides:  # The rows of a zip are never shuffled, only its sides.
            samples = take(self.samples, shuffled_range(len(self.samples), 0))
        elif shuffle:
            changes.update(shuffle=True, seed=self._seed if keeps_draw else 0)
        return self.view(samples, ordered=True, mode=mode, **changes)

    def with_one_draw(self, samples: Samples | None = None) -> "Loader":
        """An ordered view that augments, alike in every pass and in every run."""
        return self.view(samples, ordered=True, mode=ONE_DRAW, seed=self.options.seed or 0)

    def augmented_in_order(self, augment: Any, passes: int) -> list["Loader"]:
        """Views that give every sample once, each with other draws of `augment` and of no more."""
        plain = self.view(ordered=True, mode=ONE_DRAW)
        options = dataclasses.replace(plain.options, augment=augment, batch_augment=None)
        plain._vary(plain.options, options, [setup.AUGMENT_OF_SIDES], {})
        plain.options = options
        depth = max(1, self.max_queue_size // passes)
        return [
            plain.view(seed=derive_key(self._seed, n), max_queue_size=depth) for n in range(passes)
        ]

    def _choose_seed(self, seed: int | None) -> None:
        # `keras.utils.set_random_seed` seeds Python's generator.
        self._seed = random.getrandbits(48) if seed is None else seed
        self._seed_is_random = seed is None

    def each_once(self, shuffle: bool, unpadded: bool = False) -> "Loader":
        """A view that gives every sample, unaugmented and always in batches.

        With `unpadded`, it gives the values that a model would get, and no others.
        """
        changes: dict[str, Any] = {"batch_size": self.options.batch_size or 1}
        if unpadded and self.pipeline.pads and not self.source.fixed_shapes:
            changes.update(batch_size=1, buckets=None)
        mode = Mode(random=False, centres_crops=unpadded)
        return self.view(ordered=True, mode=mode, shuffle=shuffle, drop_remainder=False, **changes)

    def _become_view(self, samples: Samples, options: Options, hosts: Hosts | None) -> None:
        self.samples, self.options = samples, options
        self.passes = Passes()
        self._hosts = hosts or self._find_hosts(options)
        self.data_digest: str | None = None
        self.has_text = False
        self._plan()

    def __getstate__(self) -> dict[str, Any]:
        self.fetcher.take_up_changes(between_passes=True)  # The copy will know no earlier state.
        own = ("_views", "_lock", "_ahead", "observers")
        return {name: value for name, value in vars(self).items() if name not in own}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self.__dict__.update(saved)
        self._detach()

    def _detach(self) -> None:
        self.observers: list[Callable[[Delivery], None]] = []
        self._views: weakref.WeakSet[Loader] = weakref.WeakSet()
        self._lock = threading.RLock()
        self._ahead: LookAhead | None = None

    # The order.

    def __len__(self) -> int:
        return self.batches.share.steps

    @property
    def hosts(self) -> Hosts:
        """A distribution may be set up after the loader is made, so this looks again."""
        if self._hosts.engine is None and (hosts := self._find_hosts(self.options)) != self._hosts:
            self._hosts = hosts
            self._plan()
        return self._hosts

    @property
    def batches(self) -> BatchSampler:
        _ = self.hosts
        return self._batches

    @property
    def max_queue_size(self) -> int:
        return self.options.max_queue_size or TASKS_PER_WORKER * max(1, self.fetcher.workers.size)

    @property
    def active_mixing(self) -> Mixing | None:
        is_drawn = self.random and self.options.shuffle and not self.mode.is_fixed
        return self._mixing if is_drawn else None

    def _plan(self) -> None:
        options, hosts, size = self.options, self._hosts, self.options.batch_size or 1
        # Hosts cannot agree on a random seed. A zip's seed decides who gets which sample, so
        # there they must not differ either.
        if hosts.total > 1 and (self._seed_is_random or self.sides):
            self._seed = 0
        seed = self._seed
        share, sampler, buckets = plan.order(self, hosts, seed)
        sides = [
            dataclasses.replace(side, shuffle=side.shuffle and options.shuffle)
            for side in self.sides
        ]
        zip_map = ZipMap(sides, seed, self.random, self.pipeline.skip)
        self._batches = BatchSampler(
            share, sampler, size, seed, self.random, buckets, zip_map, hosts, self.mode.is_fixed
        )
        self._ahead, self._first_good = None, 0

    # Labels.

    @property
    def decode_option_names(self) -> list[str]:
        return [name for own in self.pipeline.all() for name in own.source.decode_option_names]

    @property
    def class_names(self) -> Any:
        return self.source.class_names

    def labels(self) -> Tree:
        """The label of every sample of the source."""
        if (labels := self.fetcher.survey("labels")) is not None:
            return labels if np.ma.is_masked(labels) else np.asarray(labels)
        return self.source.labels()

    # Reading.

    def __iter__(self) -> Iterator[Batch]:
        """One pass as it is read: failures are not reported, and a batch may have no values."""
        cursor = self.passes.begin(len(self), start=self.passes.upcoming)
        return (self._read(cursor, step) for step in range(cursor.start, cursor.steps))

    def fetch(self, cursor: Cursor, index: int) -> Batch:
        """A batch that always has values: where it has no rows, they are those of a stand-in.

        What went wrong on the way is told to the user.
        """
        asked = time.perf_counter()
        batch = self._read(cursor, index, stand_in=True)
        for observer in self.observers:
            observer(Delivery(cursor, batch.rows, batch.cache_hits, asked, time.perf_counter()))
        self.passes.note_read(cursor)
        if not cursor.probing:
            self.fetcher.reports.record(batch)
            if cursor.finished:
                self.fetcher.reports.sum_up()
        return batch

    def peek(self, count: int) -> list[Batch]:
        """The next few batches, without using them up."""
        cursor = self.passes.peek(len(self), probing=True)
        return [self.fetch(cursor, index) for index in range(min(count, len(self)))]

    def read_here(
        self, samples: Array | None = None, whole_batches: bool = True
    ) -> Generator[Outcome, None, None]:
        """Read these samples, or those that come next, in this process. It uses none up."""
        if samples is not None:
            draws: Iterable[Draws] = [self.batches.draws_of(samples)]
        else:
            number, first = self.passes.next_to_read()
            draws = (self.batches.draws(number, step) for step in range(first, len(self)))
        self.fetcher.take_up_changes(between_passes=True)
        with self.fetcher.reading_here():
            later = self._later_steps if whole_batches else None
            yield from read_here(self.pipeline, draws, self.fetcher.workers.uses_processes, later)

    def _read(self, cursor: Cursor, index: int, stand_in: bool = False) -> Batch:
        fetcher = self.fetcher
        with self._lock:
            fetcher.take_up_changes(between_passes=cursor.served == cursor.start)
            position, upcoming = cursor.advance(index)
            ahead = self._ahead
            is_empty = self._batches.is_empty(position.step)
            is_ready = ahead and position in ahead.ready and not is_empty
            if ahead and is_ready and not (ahead.pool.closed or cursor.cancelled):
                return ahead.ready.pop(position)  # Most small batches take this short way.
            has_read, fetcher.has_read = fetcher.has_read, True
            with contextlib.nullcontext() if has_read else fetcher.reading_here():
                while True:
                    pool = fetcher.workers.pool(lambda: cursor.cancelled)
                    with contextlib.suppress(PoolClosed):  # If another view closed it, start anew.
                        ahead = self._look_ahead(pool)
                        is_first = not ahead.dtypes
                        if is_empty:
                            batch = Batch(None, np.zeros(0, np.int64))
                        else:
                            batch = ahead.get(position, upcoming, cursor.sequential)
                        if batch.values is None and stand_in:
                            self._stand_in(ahead, position, batch)
                        if batch.values is not None and self.pipeline.is_finished_later(
                            self.random
                        ):
                            batch.values = self._finish_here(batch.values, position)
                        if is_first and ahead.dtypes:
                            self.pipeline.check_pad_value(ahead.dtypes)
                            self.has_text = any(it.hasobject for it in ahead.dtypes.values())
                        return batch

    def _finish_here(self, values: Sample, position: Position) -> Sample:
        draws, done = self._batches.draws(*position), self.pipeline.batch_steps
        values = run_steps(self._later_steps, values, self.source, draws, done)
        return finish(self.source, values, np.empty)

    def _look_ahead(self, pool: Pool) -> LookAhead:
        ahead = self._ahead
        if ahead is None or ahead.pool is not pool:
            self.fetcher.fill_blocks(pool, self._batches.share.samples)
            ahead = LookAhead(self.fetcher, pool, self._batches, self.options.max_queue_size)
            self._ahead = ahead
        return ahead

    def _stand_in(self, ahead: LookAhead, position: Position, batch: Batch) -> None:
        """Give a batch without a good sample the values of the view's first good one."""
        samples, failures = self.samples, batch.failures
        for start in range(self._first_good, len(samples), _SEARCH_CHUNK):
            indices = take(samples, np.arange(start, min(len(samples), start + _SEARCH_CHUNK)))
            draws = self._batches.draws_of(indices, position.pass_number)
            found = self.fetcher.result(ahead.pool, self.fetcher.submit(ahead.pool, draws, True))
            if found.values is not None:
                self._first_good = start + int((indices == found.rows[0]).argmax())
                ahead.note(found)
                batch.values, batch.varying_axes = found.values, found.varying_axes
                return
            failures = failures or found.failures
        raise none_readable(counted(len(samples), "sample"), failures[0])

    def close(self) -> None:
        self._cancel()
        self.fetcher.close()
        self.fetcher.reports.sum_up()

    def _cancel(self) -> None:
        self.passes.cancel_open()
        self._ahead = None
        for view in list(self._views):
            view._cancel()

    # The position.

    def get_state(self, position: Position | None = None) -> dict[str, Any]:
        return write_state(self, self._seed, position or self.passes.position)

    def set_state(self, saved: Any) -> Position:
        chosen = None if self.options.seed is None else self._seed
        seed, position = read_state(self, saved, chosen)
        if seed != self._seed:
            self._seed, self._seed_is_random = seed, False
            self._plan()
        self.passes.move_to(position)
        return position


class HasLoader:
    """What a sequence is to the parts that must not import Keras."""

    @property
    def _ks_loader(self) -> Loader:
        raise NotImplementedError


def loader_of(sequence: HasLoader) -> Loader:
    return sequence._ks_loader


def changes_batches(sequence: Any) -> bool:
    """Whether a user's subclass has a `__getitem__`, which reading the loader would skip."""
    return not type(sequence).__getitem__.__module__.startswith("keras_stream.")
