"""The workers of one source, which all its views share, and the checks on what they deliver."""

import contextlib
import functools
import threading
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import counted, some_of
from keras_stream._util.progress import progress_bar
from keras_stream._util.trees import Array, spread
from keras_stream.errors import ArgumentTypeError, warn
from keras_stream.loader.changes import Changes
from keras_stream.loader.options import Options
from keras_stream.loader.pipeline import (
    Audit,
    Batch,
    Failure,
    Fill,
    Pipeline,
    Survey,
    Task,
    Variation,
)
from keras_stream.loader.reads import Read
from keras_stream.order.batches import Draws
from keras_stream.order.samplers import Samples, as_array
from keras_stream.source import Changing, Surveyed
from keras_stream.workers.memory import WHOLE_TASK
from keras_stream.workers.pool import Job, Pool, Variant, Watch
from keras_stream.workers.shipping import check_can_ship
from keras_stream.workers.supervisor import Supervisor

_AUDIT_CANDIDATES = 64
_MOST_OF_A_KIND = 100


class Skipped(NamedTuple):
    """A sample that `on_error="skip"` left out."""

    key: str
    reason: str


class Reports:
    """Skipped samples and warnings from the workers, each told to the user once."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._failures: dict[tuple[int, str], Failure] = {}
        self._summed_up = 0
        self._topics: set[str] = set()
        self._told: Counter[str] = Counter()

    def record(self, batch: Batch) -> None:
        for failure in batch.failures:
            side = self._pipeline.owner_of(failure.sample).source
            self._failures.setdefault((id(side), failure.key), failure)
        for topic, message in batch.notices.items():
            self.warn_once(topic, message)

    def warn_once(self, topic: str, message: str) -> None:
        """Topics such as "damage: a.jpg" are told for each file, up to a limit."""
        if topic not in self._topics:
            self._topics.add(topic)
            self._told[kind := topic.partition(": ")[0]] += 1
            if self._told[kind] < _MOST_OF_A_KIND:
                warn(message)
            elif self._told[kind] == _MOST_OF_A_KIND:
                warn(f"{message} Further such files are not named; `keras-stream check` lists all.")

    def stuck(self, number: int, seconds: float) -> None:
        what = "one batch" if number == WHOLE_TASK else f"sample {self._pipeline.name(number)!r}"
        self.warn_once(
            f"stuck on {number}",
            f"A worker has been reading {what} for {seconds:.0f} s. A mount or the network may "
            "be hung, or a function may never return. Pass `timeout=` to treat such reads as bad "
            "samples; requests to a URL are retried instead.",
        )

    def sum_up(self) -> None:
        """Give one warning for all the samples skipped since the last one."""
        if len(self._failures) == self._summed_up:
            return
        new = list(self._failures.values())[self._summed_up :]
        self._summed_up += len(new)
        examples = "".join(f"\n  {failure.key!r}: {failure.reason}" for failure in new[:3])
        warn(f"Skipped {counted(len(new), 'bad sample')}; `seq.skipped` lists all.{examples}")

    def skipped(self, samples: Samples) -> list[Skipped]:
        failures = sorted(self._failures.values(), key=lambda failure: failure.sample)
        if not isinstance(samples, range):  # A range is all samples, and all sides of a zip.
            own = np.isin([failure.sample for failure in failures], samples)
            failures = [failure for failure, is_own in zip(failures, own, strict=True) if is_own]
        return [Skipped(failure.key, failure.reason) for failure in failures]


def _functions_of(pipeline: Pipeline) -> list[object]:
    of_samples = [it for own in pipeline.all() for it in (own.transform, own.augment)]
    return [
        it for it in (*of_samples, *(it.function for it in pipeline.batch_steps)) if it is not None
    ]


@dataclass
class _Trust:
    """Which other runs' cache entries have been checked, and which of those proved wrong."""

    trusted: set[tuple[int, int]] = field(default_factory=set)
    distrusted: frozenset[int] = frozenset()


class Fetcher:
    """Has batches read, and lets none through that rests on an old source or a stale cache."""

    def __init__(
        self,
        pipeline: Pipeline,
        options: Options,
        base: "Fetcher | None" = None,
        variation: Variation | None = None,
    ) -> None:
        """With a `base`, its workers run this pipeline too, which is a `variation` of its own."""
        self.pipeline, self._options, self.base = pipeline, options, base
        self.variation = variation or Variation()
        self._variant = Variant(pipeline, self.variation.derive) if base else None
        self.reports: Reports = base.reports if base else Reports(pipeline)
        processes = options.use_multiprocessing and not pipeline.source.stays_here
        watch = Watch(options.timeout, self.reports.stuck)
        self.workers: Supervisor = (
            base.workers if base else Supervisor(pipeline, options.workers, processes, watch)
        )
        self._trust: _Trust = base._trust if base else _Trust()
        is_same = base and base.pipeline.source is pipeline.source
        self._surveys: dict[str, Array] = base._surveys if base and is_same else {}
        self.has_read = False
        self._lock = threading.Lock()
        self._watched: list[tuple[Pipeline | None, Changes]] = [
            (own, Changes(own.source.watched))
            for own in pipeline.all()
            if isinstance(own.source, Changing) and not base
        ]
        if _functions_of(pipeline):
            self._watched.append((None, Changes(functools.partial(_functions_of, pipeline))))
        self.is_cached = any(own.cache for own in pipeline.all())
        if not base:
            self._distrust_cache()  # This may be a copy, which will go its own way.

    def __reduce__(self) -> tuple[Any, ...]:
        return Fetcher, (self.pipeline, self._options)

    def close(self) -> None:
        self.workers.close()
        self.pipeline.close()

    def take_up_changes(self, between_passes: bool) -> None:
        """Start anew if the user has changed the source or a function."""
        if self.base:
            self.base.has_read |= self.has_read
            self.base.take_up_changes(between_passes)
        copied = self.workers.uses_processes or self.is_cached
        if not (self._watched and (between_passes or copied or self.workers.size)):
            return
        with self._lock:
            changes = [(own, watch.found(between_passes)) for own, watch in self._watched]
            names = [name for _, change in changes for name in change.settings]
            if not (names or any(change.is_suspect for _, change in changes)):
                return
            if not self._can_restart(names):
                return
            self.close()
            self._distrust_cache()
            for own, change in changes:
                if change.settings and own is not None and isinstance(own.source, Changing):
                    self._surveys.clear()
                    own.source.refresh()
                    if own.cache is not None:
                        own.cache.reopen(own.source, self.has_read)
        if names and copied and self.has_read and not between_passes:
            self.reports.warn_once(
                "changed in mid-pass",
                f"{some_of(filter(None, names))} of the source or a function changed in the middle "
                "of a pass. Later batches have the new values, but each change restarts the "
                "workers and the cache. Make such changes between epochs.",
            )

    def _can_restart(self, changed: list[str]) -> bool:
        """Reading a sample yourself may have opened a file in the source since it was sent."""
        try:
            if self.workers.uses_processes and self.has_read:
                check_can_ship("it", self.pipeline)
        except ArgumentTypeError as error:
            if changed:
                warn(
                    f"{some_of(filter(None, changed))} of the source or a function changed, but "
                    f"the workers keep the old values, because it can no longer be sent to them "
                    f"({error.__cause__}). Close the files that it holds, and make a new sequence."
                )
            return False
        return True

    def _distrust_cache(self) -> None:
        self._trust.trusted.clear()
        for own in self.pipeline.all():
            if own.cache is not None:
                own.cache.renew()

    @contextlib.contextmanager
    def reading_here(self) -> Iterator[None]:
        """Without processes, reading may itself change the source, which must not count."""
        with contextlib.ExitStack() as stack:
            watched = self._watched + (self.base._watched if self.base else [])
            for _, watch in () if self.workers.uses_processes else watched:
                stack.enter_context(watch.by_reading())
            yield

    def submit(self, pool: Pool, draws: Draws, first_good_only: bool = False) -> Job:
        task = Read(draws, self._trust.distrusted, first_good_only)
        return pool.submit(Job(task, variant=self._variant))

    def result(self, pool: Pool, job: Job) -> Batch:
        while True:
            batch: Batch = self.workers.result(pool, job)
            if all(self._trusts(pool, *origin) for origin in batch.from_other_runs.items()):
                batch.rows = job.task.draws.indices if batch.rows is None else batch.rows
                return batch
            job = self.submit(pool, job.task.draws, job.task.first_good_only)

    def _map(self, tasks: Iterable[Task], pool: Pool | None = None) -> Iterator[Any]:
        return self.workers.map(tasks, pool, self._variant)

    def _trusts(self, pool: Pool, origin: tuple[int, int], found: list[int]) -> bool:
        """Nothing but the result can tell whether another run made its samples as this one does."""
        number, writer = origin
        if origin not in self._trust.trusted and writer not in self._trust.distrusted:
            others = spread(len(self.pipeline.owner_of(number).source), _AUDIT_CANDIDATES)
            (verdict,) = self._map([Audit(number, np.union1d(found, others), writer)], pool)
            if verdict == "same":
                self._trust.trusted.add(origin)
            else:
                self._trust.distrusted |= {writer}
            if verdict == "random":
                self.reports.warn_once(
                    "random source",
                    "The source gives other values each time that a sample is read, and the cache "
                    "keeps only this run's first ones. Move what is random into `augment`.",
                )
        return writer not in self._trust.distrusted

    def fill_blocks(self, pool: Pool, samples: Samples) -> None:
        """Cache data that is stored in blocks block by block; a shuffle would read each often."""
        for own in self.pipeline.all():
            if own.cache is None or not own.cache.block_rows:
                continue
            indices = np.sort(as_array(samples if own is self.pipeline else range(len(own.source))))
            blocks = np.split(indices, np.flatnonzero(np.diff(indices // own.cache.block_rows)) + 1)
            tasks = (Fill(own.first_number, block) for block in blocks)
            with progress_bar("Filling the cache", "blocks", len(blocks)) as bar:
                for has_room in self._map(tasks, pool):
                    bar.update(1)
                    if not has_room:
                        break

    def survey(self, what: str) -> Array | None:
        """Ask the workers for the labels or lengths of all samples, once. Bad ones are masked."""
        source = self.pipeline.source
        if not (isinstance(source, Surveyed) and what in source.surveys):
            return None
        if what not in self._surveys:
            total, parts = len(source), []
            step = max(16, min(1024, total // 64))
            spans = (np.arange(at, min(total, at + step)) for at in range(0, total, step))
            with progress_bar(f"Reading {what}", "samples", total, source.verbose) as bar:
                for part in self._map(Survey(span, what) for span in spans):
                    parts.append(part)
                    bar.update(len(part))
            self._surveys[what] = np.ma.concatenate(parts)
        return self._surveys[what]
