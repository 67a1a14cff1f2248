"""The workers of one source, shared by all its views and started on first use."""

import atexit
import dataclasses
import os
import threading
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import counted
from keras_stream._util.machine import automatic_workers
from keras_stream._util.progress import progress_bar
from keras_stream._util.trees import Array
from keras_stream.errors import WorkerError, warn
from keras_stream.loader.options import Options
from keras_stream.loader.pipeline import Failure, Pipeline, Result, Survey
from keras_stream.order.samplers import Samples, Task
from keras_stream.source import Source
from keras_stream.workers.memory import WHOLE_TASK
from keras_stream.workers.pool import InlinePool, Interrupted, Job, Pool, ThreadPool, Watch
from keras_stream.workers.process_pool import ProcessPool
from keras_stream.workers.supervisor import in_order

_DEATHS_TO_CONDEMN = 3
_MAX_UNTRACED_DEATHS = 10

_exiting = threading.Event()
atexit.register(_exiting.set)


class Crew:
    def __init__(self, pipeline: Pipeline, options: Options) -> None:
        self.pipeline = pipeline
        self.size = automatic_workers() if options.workers == "auto" else int(options.workers)
        self.uses_processes = bool(
            self.size and options.use_multiprocessing and not pipeline.source.stays_here
        )
        self.reports = Reports(pipeline.source)
        self._options = options
        self._condemned: dict[int, tuple[str, str]] = {}
        self._surveys: dict[str, Array] = {}
        self._pool: Pool | None = None
        self._owner = os.getpid()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Crew, (self.pipeline, self._options)

    def pool(self) -> Pool:
        if self._owner != os.getpid():  # Threads and locks do not survive a fork.
            self._owner, self._lock, self._pool = os.getpid(), threading.Lock(), None
        with self._lock:
            if _exiting.is_set():  # TensorFlow's prefetch thread may still be asking.
                raise WorkerError("The program is exiting, so no more batches are read.")
            if self._pool is None or self._pool.closed:
                self._pool = self._start()
            return self._pool

    def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None and self._owner == os.getpid():
            pool.close()
        self.pipeline.close()

    def survey(self, what: str) -> Array:
        """Ask the workers for the labels or lengths of all samples, once. Bad ones are masked."""
        if what not in self._surveys:
            total = len(self.pipeline.source)
            step = max(16, min(1024, total // 64))
            spans = (np.arange(at, min(total, at + step)) for at in range(0, total, step))
            tasks, parts = (Survey(span, what) for span in spans), []
            shown = self.pipeline.source.shows_progress
            with progress_bar(f"Reading {what}", "samples", total, shown) as bar:
                for part in in_order(self.pool(), tasks, 2 * self.size):
                    parts.append(part)
                    bar.update(len(part))
            self._surveys[what] = np.ma.concatenate(parts)
        return self._surveys[what]

    def submit(self, pool: Pool, task: Task) -> Job:
        if self._condemned:
            known = self._condemned.keys() & task.indices.tolist()
            if known:
                condemned = {index: self._condemned[index] for index in known}
                task = dataclasses.replace(task, condemned=condemned, one_by_one=True)
        return pool.submit(task)

    def result(self, pool: Pool, job: Job) -> Result:
        """Wait for a batch, and redo it if its worker dies."""
        deaths: Counter[int] = Counter()
        while True:
            try:
                result: Result = pool.result(job)
            except Interrupted as interruption:
                self._judge(job.task, interruption, deaths)
                job = self.submit(pool, dataclasses.replace(job.task, one_by_one=True))
            else:
                return result

    def _judge(self, task: Task, interruption: Interrupted, deaths: Counter[int]) -> None:
        sample = interruption.sample
        deaths[sample] += 1
        if sample == WHOLE_TASK:
            if deaths[sample] == _MAX_UNTRACED_DEATHS:
                first = self.pipeline.source.key(int(task.indices[0]))
                raise WorkerError(
                    f"Workers died {deaths[sample]} times while stacking the batch that starts "
                    f"with {first!r} ({interruption}). Try a smaller `batch_size`."
                )
        elif interruption.timed_out:
            self._condemned[sample] = (str(interruption), "TimeoutError")
        elif deaths[sample] == _DEATHS_TO_CONDEMN:
            reason = f"it killed {deaths[sample]} workers in a row ({interruption})."
            self._condemned[sample] = (reason, "RuntimeError")

    def _start(self) -> Pool:
        if not self.size:
            return InlinePool(self.pipeline)
        watch = Watch(self._options.timeout, self.reports.stuck)
        kind = ProcessPool if self.uses_processes else ThreadPool
        return kind(self.pipeline, self.size, watch)


class Skipped(NamedTuple):
    """A sample that `on_error="skip"` left out."""

    key: str
    reason: str


class Reports:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._failures: dict[str, Failure] = {}
        self._summed_up = 0
        self._topics: set[str] = set()

    def record(self, result: Result) -> None:
        for failure in result.failures:
            self._failures.setdefault(failure.key, failure)
        for topic, message in result.notices.items():
            self.warn_once(topic, message)

    def warn_once(self, topic: str, message: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            warn(message)

    def stuck(self, sample: int, seconds: float) -> None:
        what = "one batch" if sample == WHOLE_TASK else f"sample {self._source.key(sample)!r}"
        self.warn_once(
            f"stuck on {sample}",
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
        failures = sorted(self._failures.values())
        if not isinstance(samples, range):
            own = np.isin([failure.sample for failure in failures], samples).tolist()
        else:
            own = [failure.sample in samples for failure in failures]
        return [Skipped(f.key, f.reason) for f, is_own in zip(failures, own, strict=True) if is_own]
