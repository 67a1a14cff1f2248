"""One view of a source: its samples, their order, and the passes that are read from it."""

import contextlib
import dataclasses
import random
import time
import weakref
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.trees import Array, Tree
from keras_stream.loader.parent import fitting, ordering, setup
from keras_stream.loader.parent.look_ahead import TASKS_PER_WORKER
from keras_stream.loader.parent.mode import ORDERED, Mode
from keras_stream.loader.parent.options import Options
from keras_stream.loader.parent.passes import Cursor, Passes
from keras_stream.loader.parent.read_here import Outcome, read_here, to_read_here
from keras_stream.loader.parent.server import BatchServer
from keras_stream.loader.parent.state import read_state, write_state
from keras_stream.loader.worker.pipeline import Batch, Pipeline
from keras_stream.loader.worker.steps import centred_steps
from keras_stream.order import strata
from keras_stream.order.batches import BatchPlan, BatchSampler, Side
from keras_stream.order.groups import Mixing
from keras_stream.order.legs import Leg, Position
from keras_stream.order.samples import Samples
from keras_stream.order.shares import Hosts
from keras_stream.parts import Part, Role, Y
from keras_stream.source import Source

FindHosts = Callable[[Options], Hosts]


def named_hosts(options: Options) -> Hosts:
    """The hosts that `num_shards` and `shard_index` name."""
    return Hosts(options.num_shards or 1, options.shard_index or 0)


class Delivery(NamedTuple):
    """One batch on its way out."""

    cursor: Cursor
    rows: Array
    """The sample numbers. There are none if the values are only filler."""
    cache_hits: int
    asked: float
    delivered: float


class Loader:
    """Some samples of a source, with options and an order. Its views share workers and cache.

    It decides which samples make each batch, and its `BatchServer` gets those batches.
    """

    cut_from: "Loader | None" = None
    """The view whose scenes it has patches of."""
    picked_from: tuple[int, ...] = ()
    """The size of each view that `subset` or `sample` has picked its samples from."""

    def __init__(
        self,
        source: Source,
        options: Options,
        find_hosts: FindHosts = named_hosts,
        pipelines: Sequence[Pipeline] = (),
        sides: Sequence[Side] = (),
        mixing: Mixing | None = None,
    ) -> None:
        """A zip or a join has the `pipelines` of its sides. Only a zip has `sides`."""
        self.sides, self._mixing, self.find_hosts = sides, mixing, find_hosts
        self.training_options = options
        """The options that decide the order in training, which ordered views remember."""
        self.mode = Mode()
        self.fetcher = setup.new_fetcher(source, options, pipelines)
        self._later_steps = setup.batch_steps(options, {})[1]
        if any(step.mixes_labels for step in options.batch_steps()):
            self.vary(options, options, (), {})
        self._choose_seed(options.seed)
        self._forget_users()
        self._become_view(source.first_samples(), options, None)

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

    # Views.

    def vary(
        self,
        before: Options,
        options: Options,
        changed: Collection[str],
        decoding: Mapping[str, Any],
    ) -> None:
        """Take a fetcher whose pipeline follows `options`."""
        mixes = any(step.mixes_labels for step in options.batch_steps())
        counts = strata.class_counts(self) if mixes else {}
        counts = {  # The classes of boxes go with their boxes, and are never blended.
            path: count
            for path, count in counts.items()
            if self.source.parts.get(path, Part()).role is not Role.BOX_CLASSES
        }
        if told := max((step.num_classes for step in options.batch_steps()), default=0):
            counts = dict.fromkeys(counts or [Y], told)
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
        fitted: fitting.FittedSources | None = None,
        **changes: Any,
    ) -> "Loader":
        """Some of the samples, with other options, on the same workers.

        With `as_long`, the pass of a mix has as many samples as the view.
        """
        view = Loader.__new__(Loader)
        vars(view).update(vars(self))
        view._forget_users()
        if changes.get("per_class") and not (self.random or changes.get("shuffle")):
            # Only scores read this view, and they take the groups from here.
            in_training: dict[str, Any] = {**changes, "shuffle": True}
            view.training_options = dataclasses.replace(self.options, **in_training)
            del changes["per_class"]
        options = dataclasses.replace(
            self.options.ordered() if ordered else self.options, **changes
        )
        view.mode = mode or (ORDERED if ordered else self.mode)
        is_recoded = view.mode.recoding is not self.mode.recoding
        if decoding or is_recoded or changes.keys() & setup.PIPELINE_OPTIONS:
            view.vary(self.options, options, changes, decoding or {})
        view._settle_crops(options)
        if fitted:
            view.fetcher = setup.fitted_fetcher(view.fetcher, options, fitted)
        if as_long and self._mixing:
            view._mixing = dataclasses.replace(self._mixing, count=len(self._mixing.groups))
        if changes.keys() & {"shuffle", "per_class"} and not ordered:
            view.training_options = options
        if "seed" in changes:
            view._choose_seed(options.seed)
        samples = self.samples if samples is None else samples
        view._become_view(self.source.in_order(samples) if ordered else samples, options, hosts)
        self._views.add(view)
        return view

    def _settle_crops(self, options: Options) -> None:
        """Decide whether this view gets centre crops in place of the random ones."""
        pipelines = list(self.pipeline.all())
        if self.random:
            centres = False
        elif self.mode.centres_crops:
            centres = any(centred_steps(own.augment) for own in pipelines)
        else:
            is_batched = (options.batch_size or 1) > 1
            centres = is_batched and any(own.needs_crop_to_batch() for own in pipelines)
        if centres != self.pipeline.centres_crops:
            self.fetcher = setup.fetcher_with(self.fetcher, options, centres_crops=centres)

    def _choose_seed(self, seed: int | None) -> None:
        # `keras.utils.set_random_seed` seeds Python's generator.
        self._seed = random.getrandbits(48) if seed is None else seed
        self._seed_is_random = seed is None

    def _become_view(self, samples: Samples, options: Options, hosts: Hosts | None) -> None:
        self.samples, self.options = samples, options
        self.passes = Passes()
        self._saved_seeds: Sequence[int] = ()
        self._shared_out: Loader | None = None
        self._hosts = hosts or self.find_hosts(options)
        self.data_digest: str | None = None
        self._plan()

    def __getstate__(self) -> dict[str, Any]:
        self.fetcher.take_up_changes(between_passes=True)  # The copy will know no earlier state.
        own = ("_views", "server", "observers", "find_seeds")
        return {name: value for name, value in vars(self).items() if name not in own}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self.__dict__.update(saved)
        self._forget_users()
        self._start_server()

    def _forget_users(self) -> None:
        """A new view or a copy has no observers and no views of its own."""
        self.observers: list[Callable[[Delivery], None]] = []
        self.find_seeds: Callable[[], Sequence[int]] | None = None
        """Gives the seed of each host, where the hosts can tell each other."""
        self._views: weakref.WeakSet[Loader] = weakref.WeakSet()

    # The order.

    def __len__(self) -> int:
        return self.batches.share.steps

    @property
    def hosts(self) -> Hosts:
        """The hosts that share the data. A distribution may be set up after the loader is made."""
        if self._hosts.engine is None and (hosts := self.find_hosts(self.options)) != self._hosts:
            upcoming = self.passes.upcoming
            legs = self._legs_up_to(upcoming)
            self._hosts = hosts
            self._plan()
            if upcoming.is_begun:
                position = ordering.go_on_after(self, upcoming.pass_number, legs)
                self.passes.move_to(position, self.passes.is_set)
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
        # Hosts cannot agree on a random seed. A zip's seed decides who gets which sample, so
        # there they must not differ either.
        if self._hosts.total > 1 and (self._seed_is_random or self.sides):
            self._seed = 0
        self._batches = ordering.batches_of(self, self._hosts, self._seed)
        self._start_server()

    def _start_server(self) -> None:
        queue_size = self.options.max_queue_size
        self.server = BatchServer(
            self.fetcher, self._batches, self.samples, self._later_steps, queue_size
        )

    # Labels.

    @property
    def decode_option_names(self) -> list[str]:
        return [name for source in self.sources for name in source.decode_option_names]

    @property
    def class_names(self) -> Any:
        return self.source.class_names

    @property
    def sources(self) -> list[Source]:
        """Its source, and then those of any sides."""
        return [own.source for own in self.pipeline.all()]

    def survey(self, what: str) -> Array | None:
        """The "labels" or "lengths" of all samples of the source, if the workers must read them."""
        return self.fetcher.survey(what)

    def labels(self) -> Tree:
        """The label of every sample of the source."""
        if (labels := self.survey("labels")) is not None:
            return labels if np.ma.is_masked(labels) else np.asarray(labels)
        return self.source.labels()

    # Reading.

    @property
    def has_text(self) -> bool:
        """True once a batch has shown a part that is text."""
        return self.server.has_text

    def __iter__(self) -> Iterator[Batch]:
        """One pass as it is read: failures are not reported, and a batch may have no values."""
        cursor = self.passes.begin(len(self), start=self.passes.upcoming)
        return (self.server.read(cursor, step) for step in range(cursor.start.step, cursor.steps))

    def fetch(self, cursor: Cursor, index: int) -> Batch:
        """A batch that always has values: where it has no rows, they are only filler.

        What went wrong on the way is told to the user.
        """
        asked = time.perf_counter()
        batch = self.server.read(cursor, index, with_filler=True)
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
        plan = self.plans_for(samples)
        with self.reading_here() as pipeline:
            yield from read_here(pipeline, plan, self._later_steps if whole_batches else None)

    def plans_for(self, samples: Array | None) -> Iterable[BatchPlan]:
        if samples is not None:
            return [self.batches.plan_of(samples)]
        first = self.passes.next_to_read()
        return (self.batches.plan_at(first.at(step)) for step in range(first.step, len(self)))

    @contextlib.contextmanager
    def reading_here(self) -> Iterator[Pipeline]:
        """A pipeline that may be read in this process."""
        fetcher = self.fetcher
        fetcher.take_up_changes(between_passes=True)
        fitting.settle(self.pipeline)
        with (
            fetcher.reading_here(),
            to_read_here(self.pipeline, fetcher.workers.uses_processes) as pipeline,
        ):
            yield pipeline

    def close(self) -> None:
        self._cancel()
        self.fetcher.close()
        self.fetcher.reports.sum_up()

    def _cancel(self) -> None:
        self.passes.cancel_open()
        self.server.ahead = None
        for view in list(self._views):
            view._cancel()

    # The position.

    def _legs_up_to(self, position: Position) -> list[Leg]:
        seeds = (self.find_seeds() if self.find_seeds else ()) or self._saved_seeds
        is_known = len(seeds) == self._hosts.total and len(set(seeds)) > 1
        return ordering.legs_up_to(self._batches, position, seeds if is_known else [self._seed])

    def get_state(self, position: Position | None = None) -> dict[str, Any]:
        if self._shared_out is not None and self._shared_out.passes.latest is not None:
            return self._shared_out.get_state()
        _ = self.hosts  # Other hosts would move the position.
        position = position or self.passes.exact_position()
        return write_state(self, position.pass_number, self._legs_up_to(position))

    def set_state(self, state: Any, takes_changed_data: bool = False) -> bool:
        """Go on from a state. Returns False if the data has changed, so that a new pass begins."""
        saved = read_state(self, state, takes_changed_data)
        self._seed_is_random = False
        if saved.seed != self._seed:
            self._seed = saved.seed
            self._plan()
        self._saved_seeds = saved.legs[-1].seeds if saved.legs else ()
        self.passes.move_to(ordering.go_on_after(self, saved.pass_number, saved.legs), is_set=True)
        if self._shared_out is not None:
            self._shared_out.set_state(state, takes_changed_data)
        return saved.is_exact

    def shared_out(self, hosts: Hosts) -> "Loader":
        """A view of one host's share, which takes over the position that this one has and tells."""
        view = self.view(hosts=hosts)
        if self.passes.is_set:
            view.set_state(self.get_state())
        self._shared_out = view
        return view


class HasLoader:
    """The base of all sequences, as the parts that must not import Keras know them."""

    @property
    def _ks_loader(self) -> Loader:
        raise NotImplementedError


def loader_of(sequence: HasLoader) -> Loader:
    return sequence._ks_loader


def changes_batches(sequence: Any) -> bool:
    """Whether a user's subclass has a `__getitem__`, which reading the loader would skip."""
    return not type(sequence).__getitem__.__module__.startswith("keras_stream.")
