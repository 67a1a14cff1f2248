"""What a worker does with a task: load, transform, augment and stack its samples."""

import errno
import functools
import random
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import xxhash

from keras_stream._util import network_waits
from keras_stream._util.trees import Array, Path, Tree, map_leaves
from keras_stream.cache.lookup import Cache, Lookup
from keras_stream.errors import (
    ArgumentError,
    ArgumentTypeError,
    DataError,
    KerasStreamError,
    MissingExtraError,
    StorageError,
    builtin_name,
    sample_error,
)
from keras_stream.loader.collate import Collator, flatten
from keras_stream.order.samplers import Task
from keras_stream.source import Reading, Sample, Source
from keras_stream.workers.memory import WHOLE_TASK, Workspace

# These describe the machine or the program, not a sample. Skipping would lose good data.
_NOT_THE_SAMPLE = (
    *(MemoryError, ConnectionError, StorageError),
    *(MissingExtraError, ArgumentError, ArgumentTypeError),
)
_EXHAUSTED = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC)


class Survey(NamedTuple):
    """A task that asks for the labels or lengths of samples."""

    indices: Array
    what: str


class Failure(NamedTuple):
    sample: int
    key: str
    reason: str


@dataclass(slots=True)
class Result:
    """A batch, or `None` if no sample was good, with what happened while it was read."""

    batch: Sample | None
    kept: Array | None = None
    """The sample numbers of the rows, where some of the task's were left out."""
    failures: list[Failure] = field(default_factory=list)
    notices: dict[str, str] = field(default_factory=dict)
    varying_axes: dict[Path, tuple[int, ...]] = field(default_factory=dict)
    cache_hits: int = 0
    seconds: float = 0.0


@dataclass
class Pipeline:
    """A source with the user's functions. This object is all that the workers receive."""

    source: Source
    transform: Callable[..., Any] | None = None
    augment: Callable[..., Any] | None = None
    skip: bool = False
    pad_to_largest: bool = False
    cache: Cache | None = None

    def __call__(self, task: Task | Survey, workspace: Workspace) -> Result | Array:
        network_waits.listener.set(workspace.marker.set_on_network)
        if isinstance(task, Survey):
            return self.source.survey(task.indices, task.what)
        started = time.perf_counter()
        reading = Reading(task.seed, task.pass_number, task.random, workspace.isolated)
        workspace.mark(WHOLE_TASK)
        if workspace.isolated and not self.may_join_batches(task.random):
            _seed_global_generators(task)
        # After a crash or a time-out, even a look at a file must be traceable to its sample.
        lookup = None if task.one_by_one else self.prepare(task.indices, reading)
        result = None
        if not (self.changes_samples(task.random) or task.one_by_one or task.pad_to):
            result = self._read_at_once(task, workspace, reading, lookup)
        if result is None:
            result = self._read_one_by_one(task, workspace, reading, lookup)
        if lookup is not None:
            lookup.flush()
        if result.batch is not None:
            result.batch = self.source.finish(result.batch, workspace.allocate)
        result.notices, result.cache_hits = reading.notices, reading.cache_hits
        result.seconds = time.perf_counter() - started
        return result

    def prepare(self, indices: Array, reading: Reading) -> Lookup | None:
        """Look the samples up in the cache, and start fetching the others."""
        lookup = None if self.cache is None else Lookup(self.cache, self.source, indices, reading)
        self.source.expect(lookup.missing() if lookup else indices, reading)
        return lookup

    def anticipate(self, task: Task | Survey) -> None:
        """Start fetching what a task that waits in line will need."""
        if isinstance(task, Task):
            self.prepare(task.indices, Reading(task.seed, task.pass_number, task.random))

    @property
    def anticipates(self) -> bool:
        return self.source.is_remote

    @property
    def is_cached(self) -> bool:
        return self.cache is not None or self.source.caches_itself

    def close(self) -> None:
        self.source.close()
        if self.cache is not None:
            self.cache.close()

    def changes_samples(self, random: bool) -> bool:
        return self.transform is not None or (random and self.augment is not None)

    def may_join_batches(self, random: bool) -> bool:
        """Whether reading several batches as one and cutting it up gives the same bytes."""
        return self.source.fixed_shapes and not self.changes_samples(random)

    def sample(self, index: int, reading: Reading, lookup: Lookup | None = None) -> Sample:
        steps = getattr(self.augment, "_augment_steps", [self.augment])
        steps = steps if self.augment is not None and reading.random else []
        rng = reading.rng(index) if steps else None
        if steps and hasattr(steps[0], "_rows_needed") and not (self.transform or self.cache):
            reading.rows_needed = functools.partial(steps[0]._rows_needed, rng)
        x, y, weight = self.source.assemble(index, self._load(index, reading, lookup))
        if self.transform is not None:
            x, y, weight = _apply("transform", self.transform, x, y, weight)
        for step in steps:
            x, y, weight = _apply("augment", step, x, y, weight, rng)
        return x, y, weight

    def _load(self, index: int, reading: Reading, lookup: Lookup | None) -> Tree:
        if lookup is not None:
            return lookup.load(index)
        if self.cache is None:
            return self.source.load(index, reading)
        alone = Lookup(self.cache, self.source, np.array([index]), reading)
        loaded = alone.load(index)
        alone.flush()
        return loaded

    def _read_at_once(
        self, task: Task, workspace: Workspace, reading: Reading, lookup: Lookup | None
    ) -> Result | None:
        try:
            if lookup is not None:
                loaded = lookup.load_batch(workspace.allocate)
            else:
                loaded = self.source.load_batch(task.indices, workspace.allocate, reading)
        except _NOT_THE_SAMPLE:
            raise
        except Exception:
            return None  # Reading one by one finds the sample at fault.
        return None if loaded is None else Result(self.source.assemble(task.indices, loaded))

    def _read_one_by_one(
        self, task: Task, workspace: Workspace, reading: Reading, lookup: Lookup | None
    ) -> Result:
        collator = Collator(
            self.source,
            task,
            workspace.allocate,
            self.pad_to_largest,
            self.changes_samples(task.random),
        )
        failures = []
        for position, index in enumerate(task.indices.tolist()):
            workspace.mark(index)
            reading.repeat = 0 if task.repeats is None else int(task.repeats[position])
            try:
                if index in task.condemned:
                    raise sample_error(*task.condemned[index])
                sample = self.sample(index, reading, lookup)
                leaves = flatten(sample)
            except (Exception, SystemExit) as error:
                failures.append(self.failure(index, error))
                continue
            collator.add(position, sample, leaves)
            if task.first_good_only:
                break
        workspace.mark(WHOLE_TASK)
        batch = collator.finish() if collator.positions else None
        complete = len(collator.positions) == len(task.indices)
        kept = None if complete else task.indices[collator.positions]
        return Result(batch, kept, failures, varying_axes=collator.varying_axes)

    def failure(self, index: int, error: BaseException) -> Failure:
        """Describe a bad sample, or raise where it may not be skipped."""
        key = getattr(error, "sample_key", None) or self.source.key(index)
        ours = isinstance(error, KerasStreamError)
        reason = str(error) if ours else f"{type(error).__name__}: {error}"
        skippable = not isinstance(error, _NOT_THE_SAMPLE) and (
            getattr(error, "errno", None) not in _EXHAUSTED
        )
        if self.skip and skippable:
            return Failure(index, key, reason)
        message = f"Could not read sample {key!r}: {reason}"
        if skippable:
            message += '\nTo leave bad samples out, pass `on_error="skip"`.'
        if not ours:
            message += "\n\nWhere it happened:\n" + "".join(traceback.format_exception(error))
        raise sample_error(message, builtin_name(error)) from None


def _seed_global_generators(task: Task) -> None:
    """Users' code often draws from these. On a worker process they are ours to seed."""
    repeat = None if task.repeats is None else task.repeats.tolist()
    facts = [task.seed, task.pass_number, task.indices.tolist(), repeat]
    key = xxhash.xxh3_128_digest(ascii(facts).encode())
    random.seed(key)
    np.random.seed(np.frombuffer(key, np.uint32))


def _own_copy(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray | list) else value


def _apply(
    name: str, function: Callable[..., Any], x: Tree, y: Tree, weight: Tree, *extra: Any
) -> Sample:
    if not getattr(function, "_leaves_input_alone", False):
        # Functions often work in place; that must reach neither the source nor an aliased target.
        x, y = map_leaves(_own_copy, (x, y))
    if getattr(function, "_moves_weights", False):
        x, (y, weight) = function(x, (y, weight), *extra)
        return x, y, weight
    returned = function(x, y, *extra)
    if not isinstance(returned, tuple | list) or len(returned) not in (2, 3):
        raise ArgumentError(
            f"`{name}` must return (x, y), with y=None where there are no labels. "
            f"It returned {type(returned).__name__}."
        )
    return returned[0], returned[1], returned[2] if len(returned) == 3 else weight


_Value = TypeVar("_Value")


def readable(
    pipeline: Pipeline, indices: Iterable[int], read: Callable[[int], _Value]
) -> Iterator[_Value]:
    """What `read` gives for each good sample. At least one must be good."""
    failure, any_good = None, False
    for index in indices:
        try:
            value = read(index)
        except Exception as error:
            failure = pipeline.failure(index, error)
        else:
            any_good = True
            yield value
    if failure is not None and not any_good:
        raise DataError(
            f"None of the samples tried can be read. For example {failure.key!r}: {failure.reason}"
        )
