"""One view of a source: its samples, their order, and the passes that are read from it."""

import contextlib
import dataclasses
import random
import threading
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import check_flag, check_integer, counted
from keras_stream._util.files import fingerprint
from keras_stream._util.trees import Array
from keras_stream.cache.folder import open_cache
from keras_stream.errors import ArgumentError
from keras_stream.loader.fetcher import Fetcher
from keras_stream.loader.look_ahead import TASKS_PER_WORKER, LookAhead
from keras_stream.loader.options import Options
from keras_stream.loader.passes import Cursor, Passes, Position, conditions, read_state, write_state
from keras_stream.loader.pipeline import Batch, Pipeline, none_readable
from keras_stream.loader.reads import Outcome, read_here
from keras_stream.order.batches import BatchSampler, Draws, Side, ZipMap
from keras_stream.order.samplers import Bucketed, Buckets, Samples, as_array, sampler_for, take
from keras_stream.order.splits import (
    Hosts,
    choose_validation,
    group_values,
    identity_hashes,
    names_digest,
    share_of,
)
from keras_stream.source import Labelled, Source, classes_of
from keras_stream.workers.pool import Pool, PoolClosed
from keras_stream.workers.shipping import check_can_ship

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
        sides: Sequence[tuple[Pipeline, Side]] = (),
    ) -> None:
        self.source, self.sides, self._find_hosts = source, [it for _, it in sides], find_hosts
        self.pipeline = Pipeline(
            source,
            options.transform,
            options.augment,
            pad_to_largest=options.pad_to_largest,
            pad_value=options.pad_value,
            cache=open_cache(source, options.cache, options.cache_limit),
            sides=[pipeline for pipeline, _ in sides],
        ).copy(skip=options.on_error == "skip")
        if options.workers and options.use_multiprocessing and not source.stays_here:
            for own in self.pipeline.all():
                check_can_ship("`transform`", own.transform)
                check_can_ship("`augment`", own.augment)
                check_can_ship("The source", own.source)
        self.fetcher = Fetcher(self.pipeline, options)
        # `keras.utils.set_random_seed` seeds Python's generator.
        self._seed = random.getrandbits(48) if options.seed is None else options.seed
        self._seed_is_random = options.seed is None
        self._detach()
        self._become_view(range(len(source)), options, True, None)

    def view(
        self,
        samples: Samples | None = None,
        ordered: bool = False,
        hosts: Hosts | None = None,
        **changes: Any,
    ) -> "Loader":
        """Some of the samples, on the same workers. `changes` are to options about the order."""
        view = Loader.__new__(Loader)
        view.__setstate__(vars(self))
        options = dataclasses.replace(
            self.options.ordered() if ordered else self.options, **changes
        )
        samples = self.samples if samples is None else samples
        view._become_view(samples, options, self.random and not ordered, hosts)
        self._views.add(view)
        return view

    def each_once(self, shuffle: bool, unpadded: bool = False) -> "Loader":
        """A view that gives every sample, unaugmented and always in batches."""
        changes: dict[str, Any] = {"batch_size": self.options.batch_size or 1}
        if unpadded and self.pipeline.pads and not self.source.fixed_shapes:
            changes.update(batch_size=1, buckets=None)
        return self.view(ordered=True, shuffle=shuffle, drop_remainder=False, **changes)

    def _become_view(
        self, samples: Samples, options: Options, random: bool, hosts: Hosts | None
    ) -> None:
        self.samples, self.options, self.random = samples, options, random
        self.passes = Passes()
        self._hosts = hosts or self._find_hosts(options)
        self._data_digest: str | None = None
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

    def _plan(self) -> None:
        options, hosts, size = self.options, self._hosts, self.options.batch_size or 1
        share = share_of(self.source, self.samples, hosts, size, options.drop_remainder)
        # Hosts cannot agree on a random seed. A zip's seed decides who gets which sample, so
        # there they must not differ either.
        if hosts.total > 1 and (self._seed_is_random or self.sides):
            self._seed = 0
        classes = self.require_classes("balance=True") if options.balance else None
        shuffle, seed = options.shuffle and not self.sides, self._seed
        sampler, buckets = sampler_for(share.samples, shuffle, classes, seed), self._buckets()
        if buckets is not None and shuffle:
            own = buckets.of(as_array(share.samples))
            sampler = Bucketed(sampler, own, share.used, share.steps, size, seed)
        zip_map = ZipMap(self.sides, seed, self.random, self.pipeline.skip)
        self._batches = BatchSampler(share, sampler, size, seed, self.random, buckets, zip_map)
        self._ahead, self._first_good = None, 0

    def _buckets(self) -> Buckets | None:
        if self.options.buckets is None:
            return None
        if self._hosts.equal_sizes and self._hosts.total > 1:
            raise ArgumentError(
                f"`buckets` gives hosts different shapes, which {self._hosts.engine} cannot take."
            )
        if (lengths := self.fetcher.survey("lengths")) is None:
            raise ArgumentError(
                "`buckets` needs samples of varying length: audio without "
                "`output_sequence_length`, array files, or TFRecord features with a first axis "
                "that varies."
            )
        return Buckets.choose(lengths, self.options.buckets)

    # Labels and splits.

    @property
    def class_names(self) -> list[str] | None:
        return self.source.class_names if isinstance(self.source, Labelled) else None

    def labels(self) -> Array | None:
        """The label of every sample of the source."""
        if (labels := self.fetcher.survey("labels")) is not None:
            return labels if np.ma.is_masked(labels) else np.asarray(labels)
        return self.source.labels() if isinstance(self.source, Labelled) else None

    def classes(self) -> Array | None:
        if (labels := self.fetcher.survey("labels")) is not None:
            # A bad sample has no label, and must not count as a class of its own.
            return classes_of(np.ma.filled(labels, labels.min() if np.ma.count(labels) else 0))
        return self.source.classes() if isinstance(self.source, Labelled) else None

    def require_classes(self, purpose: str) -> Array:
        if (classes := self.classes()) is None:
            raise ArgumentError(
                f"`{purpose}` needs one class per sample, known before reading. This sequence has "
                "no such labels; a source of your own can list them in a `labels` attribute."
            )
        return classes

    def split(
        self, fraction: float, stratify: bool = True, groups: Any = None, seed: int = 0
    ) -> tuple[Array, Array]:
        """The samples for training, and those for validation."""
        check_flag("stratify", stratify)
        indices, classes = as_array(self.samples), self.classes() if stratify else None
        chosen = choose_validation(
            identity_hashes(self.source, indices),
            fraction,
            None if classes is None else classes[indices],
            None if groups is None else group_values(groups, self.source, indices),
            check_integer("seed", seed, 0),
        )
        return indices[~chosen], indices[chosen]

    # Reading.

    def __iter__(self) -> Iterator[Batch]:
        """One pass as it is read: failures are not reported, and a batch may have no values."""
        cursor = self.passes.begin(len(self), start=self.passes.upcoming)
        return (self._read(cursor, step) for step in range(cursor.start, cursor.steps))

    def fetch(self, cursor: Cursor, index: int) -> Batch:
        """A batch that is never empty. What went wrong on the way is told to the user."""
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

    def read_here(self, samples: Array | None = None) -> Generator[Outcome, None, None]:
        """Read these samples, or those that come next, in this process. It uses none up."""
        if samples is not None:
            draws: Iterable[Draws] = [self.batches.draws_of(samples)]
        else:
            number, first = self.passes.next_to_read()
            draws = (self.batches.draws(number, step) for step in range(first, len(self)))
        self.fetcher.take_up_changes(between_passes=True)
        with self.fetcher.reading_here():
            yield from read_here(self.pipeline, draws, self.fetcher.workers.uses_processes)

    def _read(self, cursor: Cursor, index: int, stand_in: bool = False) -> Batch:
        fetcher = self.fetcher
        with self._lock:
            fetcher.take_up_changes(between_passes=cursor.served == cursor.start)
            position, upcoming = cursor.advance(index)
            ahead = self._ahead
            if ahead and position in ahead.ready and not (ahead.pool.closed or cursor.cancelled):
                return ahead.ready.pop(position)  # Most small batches take this short way.
            has_read, fetcher.has_read = fetcher.has_read, True
            with contextlib.nullcontext() if has_read else fetcher.reading_here():
                while True:
                    pool = fetcher.workers.pool(lambda: cursor.cancelled)
                    with contextlib.suppress(PoolClosed):  # If another view closed it, start anew.
                        ahead = self._look_ahead(pool)
                        is_first = not ahead.dtypes
                        batch = ahead.get(position, upcoming, cursor.sequential)
                        if batch.values is None and stand_in:
                            self._stand_in(ahead, position, batch)
                        if is_first and ahead.dtypes:
                            self.pipeline.check_pad_value(ahead.dtypes)
                            self.has_text = any(it.hasobject for it in ahead.dtypes.values())
                        return batch

    def _look_ahead(self, pool: Pool) -> LookAhead:
        ahead = self._ahead
        if ahead is None or ahead.pool is not pool:
            self.fetcher.fill_blocks(pool, self._batches.share.samples)
            ahead = LookAhead(self.fetcher, pool, self._batches, self.options.max_queue_size)
            self._ahead = ahead
        return ahead

    def _stand_in(self, ahead: LookAhead, position: Position, batch: Batch) -> None:
        """Keras cannot take an empty batch, so repeat the view's first good sample."""
        samples = self._batches.share.samples
        for start in range(self._first_good, len(samples), _SEARCH_CHUNK):
            indices = take(samples, np.arange(start, min(len(samples), start + _SEARCH_CHUNK)))
            draws = self._batches.draws_of(indices, position.pass_number)
            found = self.fetcher.result(ahead.pool, self.fetcher.submit(ahead.pool, draws, True))
            if found.values is not None:
                self._first_good = start + int((indices == found.rows[0]).argmax())
                ahead.note(found)
                batch.values, batch.varying_axes = found.values, found.varying_axes
                batch.notices["empty batch"] = (
                    "Every sample of a batch was bad. Keras cannot take an empty batch, so "
                    f"{self.source.key(int(found.rows[0]))!r} is repeated in its place."
                )
                return
        raise none_readable(counted(len(samples), "sample"), batch.failures[0])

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
        now = self._conditions()
        return write_state(self._seed, position or self.passes.position, now)

    def set_state(self, saved: Any) -> Position:
        now, chosen = self._conditions(), None if self.options.seed is None else self._seed
        seed, position = read_state(saved, now, len(self), chosen)
        if seed != self._seed:
            self._seed, self._seed_is_random = seed, False
            self._plan()
        self.passes.move_to(position)
        return position

    def _conditions(self) -> dict[str, Any]:
        if self._data_digest is None:
            names = names_digest(self.source, self.samples, ordered=True)
            self._data_digest = fingerprint(names, self.source.signature())
        return conditions(self.options, len(self.samples), self.hosts.total, self._data_digest)


class HasLoader:
    """What a sequence is to the parts that must not import Keras."""

    _ks_loader: Loader


def loader_of(sequence: HasLoader) -> Loader:
    return sequence._ks_loader


def changes_batches(sequence: Any) -> bool:
    """Whether a user's subclass has a `__getitem__`, which reading the loader would skip."""
    return not type(sequence).__getitem__.__module__.startswith("keras_stream.")
