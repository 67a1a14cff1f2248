"""One view of a source: which samples it has, their plan, and the life of its workers."""

import copy
import dataclasses
import random
import weakref
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, NamedTuple, Self

import keras
import numpy as np

from keras_stream._util.trees import Array
from keras_stream.cache.lookup import open_cache
from keras_stream.data.labels import classes_of
from keras_stream.errors import ArgumentError
from keras_stream.loader.fetcher import Crew
from keras_stream.loader.look_ahead import Feed
from keras_stream.loader.options import Options
from keras_stream.loader.passes import Cursor, Passes
from keras_stream.loader.pipeline import Pipeline
from keras_stream.order.samplers import Buckets, Plan, Samples
from keras_stream.order.shares import Hosts, share_of
from keras_stream.sequences import backends
from keras_stream.sequences.hosts import creation_site, find_hosts
from keras_stream.source import Source
from keras_stream.workers.shipping import check_can_ship


class Delivery(NamedTuple):
    """One batch on its way out."""

    cursor: Cursor
    rows: Array
    """The sample numbers; none for a stand-in."""
    cache_hits: int
    asked: float
    delivered: float


class View(keras.utils.PyDataset):  # type: ignore[misc]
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
        self._views: weakref.WeakSet[View] = weakref.WeakSet()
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
        # Hosts cannot agree on a random seed. A zip's seed decides who gets which sample, so
        # there they must not differ either.
        if hosts.total > 1 and (self._seed_is_random or self._source.orders_itself):
            self._seed = 0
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
