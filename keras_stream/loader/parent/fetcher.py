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
from keras_stream.loader.parent.changes import Change, Changes
from keras_stream.loader.parent.fitting import settle
from keras_stream.loader.parent.options import Options
from keras_stream.loader.parent.preparing import tasks_to_prepare
from keras_stream.loader.worker.pipeline import Batch, Failure, Pipeline, Task, Variation
from keras_stream.loader.worker.steps import Steps, UserStep
from keras_stream.loader.worker.tasks import (
    AuditTask,
    BatchTask,
    FillTask,
    JoinedTask,
    RandomSources,
    SurveyTask,
)
from keras_stream.order.batches import BatchPlan
from keras_stream.order.samples import Samples, as_array
from keras_stream.source import Changing
from keras_stream.workers.memory import WHOLE_TASK
from keras_stream.workers.pool import DerivedHandler, Job, Pool, Watch
from keras_stream.workers.shipping import check_can_ship
from keras_stream.workers.supervisor import Supervisor

_AUDIT_CANDIDATES = 64
_MOST_OF_A_KIND = 100
_WATCHED_PER_BATCH = 32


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
        """Warn of a new topic. Those of one kind, such as "damage: a.jpg", have a limit."""
        if topic not in self._topics:
            self._topics.add(topic)
            kind = topic.partition(": ")[0]
            self._told[kind] += 1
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
    functions: list[object] = []
    for own in pipeline.all():
        functions += [own.transform, own.augment]
        lists = [given for given in functions[-2:] if isinstance(given, Steps)]
        steps = (step for listed in lists for step in listed.steps())
        functions += [step.function for step in steps if isinstance(step, UserStep)]
    functions += [step.function for step in pipeline.batch_steps]
    return list({id(function): function for function in functions if function is not None}.values())


@dataclass
class _Trust:
    """Which other runs' cache entries have been checked, and which of those proved wrong."""

    trusted: set[tuple[int, int]] = field(default_factory=set)
    distrusted: frozenset[int] = frozenset()
    random: frozenset[int] = frozenset()
    """Those of the distrusted that are this run's own, because the source is random."""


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
        self._derived = DerivedHandler(pipeline, self.variation.derive) if base else None
        self.reports: Reports = base.reports if base else Reports(pipeline)
        processes = options.use_multiprocessing and not pipeline.source.needs_threads
        watch = Watch(options.timeout, self.reports.stuck)
        self.workers: Supervisor = (
            base.workers if base else Supervisor(pipeline, options.workers, processes, watch)
        )
        self._trust: _Trust = base._trust if base else _Trust()
        is_only_fitted = self.variation.fitted and not self.variation.decoding
        is_same = base and (base.pipeline.source is pipeline.source or is_only_fitted)
        self._surveys: dict[str, Array] = base._surveys if base and is_same else {}
        self._prepared: set[int] = base._prepared if base else set()
        self.has_read = False
        self._lock = threading.Lock()
        self._must_restart = False
        self._unrefreshed: list[Pipeline] = []
        self.is_cached = any(own.cache for own in pipeline.all())
        # Where the data is copied, an edit that is missed would be missed for good.
        self._is_copied = self.workers.uses_processes or self.is_cached
        self._watched: list[tuple[Pipeline | None, Changes]] = []
        self._next_watched = 0
        if base is None:
            self._take_sources()
        if _functions_of(pipeline):
            functions = functools.partial(_functions_of, pipeline)
            self._watched.append((None, Changes(functions, self.workers.uses_processes)))
        self._tell_variables()

    def _take_sources(self) -> None:
        """Watch the sources and serve their caches, which is the job of a base alone."""
        for own in self.pipeline.all():
            if isinstance(own.source, Changing):
                own.source.refresh()  # It may have changed since its own sequence last looked.
                self._watched.append((own, Changes(own.source.watched, self._is_copied)))
            if own.cache is not None:
                own.cache.take(own.source)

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
        may_be_old = between_passes or self._is_copied or self.workers.size or self._must_restart
        if not (self._watched and may_be_old):
            return
        with self._lock:
            if not (between_passes or self._must_restart or self._may_have_changed()):
                return
            changes = [(own, watch.found(between_passes)) for own, watch in self._watched]
            names = [name for _, change in changes for name in change.settings]
            is_suspect = any(change.is_suspect for _, change in changes)
            if names or (is_suspect and self._why_not_sendable() is None):
                self._must_restart = True
                self._unrefreshed += [
                    own for own, change in changes if own and self._is_new(change)
                ]
            if self._must_restart:
                self._restart(names)
            elif any(change.is_partial for _, change in changes):
                # Reading again what threads have read ahead costs less than looking at everything.
                self.workers.close()
        if names and self._is_copied and self.has_read and not between_passes:
            self.reports.warn_once(
                "changed in mid-pass",
                f"{some_of(filter(None, names))} of the source or a function changed in the middle "
                "of a pass. Later batches have the new values, but each change restarts the "
                "workers and the cache. Make such changes between epochs.",
            )

    def _may_have_changed(self) -> bool:
        """A quick look within a pass. The sources of a large join take turns."""
        first = self._next_watched
        last = first + _WATCHED_PER_BATCH
        self._next_watched = last if last < len(self._watched) else 0
        return any(watch.is_reassigned() for _, watch in self._watched[first:last])

    def _is_new(self, change: Change) -> bool:
        """Whether the user made the change. Reading on worker processes changes nothing here."""
        return bool(change.settings) or (change.is_suspect and self.workers.uses_processes)

    def _restart(self, changed: list[str]) -> None:
        """Stop the workers and take up the changes. If this raises, the next read tries again."""
        self.close()
        self._distrust_cache()
        while self._unrefreshed:
            own = self._unrefreshed[-1]
            assert isinstance(own.source, Changing)
            self._surveys.clear()
            own.source.refresh()
            if own.cache is not None:
                own.cache.reopen(own.source, self.has_read)
            self._unrefreshed.pop()
        self._tell_variables()
        if cause := self._why_not_sendable():
            names = [name for name in changed if name]
            raise ArgumentTypeError(
                f"{some_of(names) if names else 'Something'} of the source or a function changed, "
                f"but it can no longer be sent to the worker processes ({cause}). Reading a sample "
                "yourself may have opened a file in it. Set that attribute back to None, leave it "
                "out in `__getstate__`, or pass `use_multiprocessing=False`."
            ) from cause
        self._must_restart = False

    def _why_not_sendable(self) -> BaseException | None:
        """What now keeps the pipeline from the workers, such as a file that the user has opened."""
        try:
            if self.workers.uses_processes and self.has_read:
                check_can_ship("it", self.pipeline)
        except ArgumentTypeError as error:
            return error.__cause__
        return None

    def _tell_variables(self) -> None:
        for _, watch in self._watched:
            self.workers.variables.update(watch.variables())

    def _distrust_cache(self) -> None:
        self._trust.trusted.clear()
        for own in self.pipeline.all():
            if own.cache is not None:
                own.cache.renew()

    @contextlib.contextmanager
    def reading_here(self) -> Iterator[None]:
        """Meanwhile, changes that reading in this process makes do not count as the user's."""
        with contextlib.ExitStack() as stack:
            if not self.workers.uses_processes:
                for _, watch in self._watched + (self.base._watched if self.base else []):
                    stack.enter_context(watch.by_reading())
            yield

    @functools.cached_property
    def _for_batches(self) -> DerivedHandler | None:
        """The workers may have been started before anything was fitted, so they are told now."""
        if fitted := settle(self.pipeline):
            return DerivedHandler(self.pipeline, self.variation._replace(fitted=fitted).derive)
        return self._derived

    def submit(self, pool: Pool, plan: BatchPlan, first_good_only: bool = False) -> Job:
        task = BatchTask(plan, self._trust.distrusted, first_good_only)
        return pool.submit(Job(task, derived=self._for_batches))

    def submit_joined(self, pool: Pool, plans: Iterable[BatchPlan]) -> Job:
        task = JoinedTask([BatchTask(plan, self._trust.distrusted) for plan in plans])
        return pool.submit(Job(task, derived=self._for_batches))

    def result(self, pool: Pool, job: Job) -> Batch:
        """Wait for a batch."""
        return self._trusted(pool, job.task, self.workers.result(pool, job))

    def joined_results(self, pool: Pool, job: Job) -> list[Batch]:
        """Wait for the batches of `submit_joined`."""
        read = zip(job.task.tasks, self.workers.result(pool, job), strict=True)
        return [self._trusted(pool, task, batch) for task, batch in read]

    def _trusted(self, pool: Pool, task: BatchTask, batch: Batch | RandomSources) -> Batch:
        """The batch, which is read again if it rests on a cache that proves wrong."""
        while True:
            if isinstance(batch, RandomSources):
                self._stop_caching(batch.writers)
            elif self._trust.random <= task.distrusted and all(
                self._trusts(pool, *origin) for origin in batch.from_other_runs.items()
            ):
                batch.rows = task.plan.indices if batch.rows is None else batch.rows
                return batch
            job = self.submit(pool, task.plan, task.first_good_only)
            task, batch = job.task, self.workers.result(pool, job)

    def _stop_caching(self, writers: list[int]) -> None:
        new = set(writers) - self._trust.random
        self._trust.distrusted |= new
        self._trust.random |= new
        for own in self.pipeline.all():
            if own.cache is not None and own.cache.writer in new:
                own.cache.clear(len(own.source))
        self.reports.warn_once(
            "random source",
            "The source gives other values each time that a sample is read, so it is read anew in "
            "each pass, and `cache` has no effect. Move what is random into `augment`.",
        )

    def _map(self, tasks: Iterable[Task], pool: Pool | None = None) -> Iterator[Any]:
        return self.workers.map(tasks, pool, self._derived)

    def _trusts(self, pool: Pool, origin: tuple[int, int], found: list[int]) -> bool:
        """Whether another run's cache entries are right. Only making a few anew can tell."""
        number, writer = origin
        if origin not in self._trust.trusted and writer not in self._trust.distrusted:
            others = spread(len(self.pipeline.owner_of(number).source), _AUDIT_CANDIDATES)
            (verdict,) = self._map([AuditTask(number, np.union1d(found, others), writer)], pool)
            if verdict == "same":
                self._trust.trusted.add(origin)
            else:
                self._trust.distrusted |= {writer}
        return writer not in self._trust.distrusted

    def fill_blocks(self, pool: Pool, samples: Samples) -> None:
        """Fill the caches of data that is stored in blocks. A shuffle would read each often."""
        for own in self.pipeline.all():
            if own.cache is None or not own.cache.block_rows:
                continue
            indices = np.sort(as_array(samples if own is self.pipeline else range(len(own.source))))
            blocks = np.split(indices, np.flatnonzero(np.diff(indices // own.cache.block_rows)) + 1)
            tasks = (FillTask(own.first_number, block) for block in blocks)
            with progress_bar("Filling the cache", "blocks", len(blocks)) as bar:
                for has_room in self._map(tasks, pool):
                    bar.update(1)
                    if not has_room:
                        break

    def prepare_scenes(self, pool: Pool, samples: Samples) -> None:
        """Prepare the scenes of patches. In a batch, workers would wait for the same scene."""
        if self.workers.size < 2:
            return
        if tasks := tasks_to_prepare(self.pipeline, samples, self._prepared):
            total, verbose = sum(len(task.indices) for task in tasks), self.pipeline.source.verbose
            with progress_bar("Preparing", "scenes", total, verbose) as bar:
                for count in self._map(tasks, pool):
                    bar.update(count)

    def survey(self, what: str) -> Array | None:
        """Ask the workers for the labels or lengths of all samples, once. Bad ones are masked."""
        source = self.pipeline.source
        if what not in source.surveys:
            return None
        if what not in self._surveys:
            total, parts = len(source), []
            step = max(16, min(1024, total // 64))
            spans = (np.arange(start, min(total, start + step)) for start in range(0, total, step))
            with progress_bar(f"Reading {what}", "samples", total, source.verbose) as bar:
                for part in self._map(SurveyTask(span, what) for span in spans):
                    parts.append(part)
                    bar.update(len(part))
            self._surveys[what] = np.ma.concatenate(parts)
        return self._surveys[what]
