"""What the workers are given, and the tasks that they run with it."""

import abc
import contextlib
import dataclasses
import functools
import operator
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.trees import Array, Path, map_leaves, spread
from keras_stream.cache.folder import Cache
from keras_stream.cache.lookup import Lookup
from keras_stream.cache.store import encode
from keras_stream.errors import (
    ArgumentError,
    DataError,
    Fix,
    KerasStreamError,
    SampleError,
    blames_sample,
    builtin_name,
    sample_error,
)
from keras_stream.loader.steps import Step, steps_of
from keras_stream.source import Cached, LoadsBatches, Reading, Sample, Source, Stored, Surveyed
from keras_stream.workers.memory import IDLE, Workspace

_AUDITED = 8


class Failure(NamedTuple):
    """A bad sample."""

    sample: int
    """Its number. The sides of a zip count on from the zip's rows."""
    key: str
    error: SampleError

    @property
    def reason(self) -> str:
        return self.error.explain()


def none_readable(tried: str, example: Failure) -> DataError:
    problem = f"None of the {tried} can be read. For example {example.key!r}: "
    return DataError(problem + example.error.problem, *example.error.fixes)


@dataclass
class Pipeline:
    """A source with the user's functions, its cache and, for a zip, the pipelines of its sides."""

    source: Source
    transform: Callable[..., Any] | None = None
    augment: Callable[..., Any] | None = None
    skip: bool = False
    pad_to_largest: bool = False
    pad_value: Any = None
    cache: Cache | None = None
    sides: Sequence["Pipeline"] = ()
    first_number: int = 0
    """Where its samples start in a count over all sides, by which workers take the blame."""

    def __call__(self, task: "Task", workspace: Workspace) -> Any:
        return task.run(self, workspace)

    def anticipate(self, task: "Task") -> None:
        task.anticipate(self)

    @functools.cached_property
    def anticipates(self) -> bool:
        return any(isinstance(it.source, Stored) and it.source.is_remote for it in self.all())

    def all(self) -> Iterator["Pipeline"]:
        yield self
        for side in self.sides:
            yield from side.all()

    def copy(self, **changes: Any) -> "Pipeline":
        """A copy with these changes, also in its sides."""
        copy = dataclasses.replace(self, sides=[it.copy(**changes) for it in self.sides], **changes)
        number = 0
        for pipeline in copy.all():
            pipeline.first_number, number = number, number + len(pipeline.source)
        return copy

    def close(self) -> None:
        for pipeline in self.all():
            pipeline.source.close()
            if pipeline.cache is not None:
                pipeline.cache.close()

    def steps(self, random: bool) -> list[Step]:
        augment = self.augment if random else None
        return [*steps_of("transform", self.transform), *steps_of("augment", augment)]

    def changes_samples(self, random: bool) -> bool:
        return self.transform is not None or (random and self.augment is not None)

    def has_fixed_shapes(self, random: bool) -> bool:
        """If so, reading several batches as one and cutting it up gives the same bytes."""
        return self.source.fixed_shapes and not self.changes_samples(random)

    @property
    def pads(self) -> bool:
        return any(it.pad_to_largest or it.source.pads for it in self.all())

    def owner_of(self, number: int) -> "Pipeline":
        """The pipeline or side of a sample that is numbered over all sides."""
        return [it for it in self.all() if it.first_number <= number][-1]

    def name(self, number: int) -> str:
        owner = self.owner_of(number)
        return owner.source.key(number - owner.first_number)

    def check_pad_value(self, paths: Mapping[Path, np.dtype[Any]]) -> None:
        if isinstance(self.pad_value, str | bytes) and not any(
            it.hasobject for it in paths.values()
        ):
            raise ArgumentError(
                f"`pad_value` is the text {self.pad_value!r}, but all parts are numbers."
            )
        if isinstance(self.pad_value, Mapping):
            names = {part.name for own in self.all() for part in own.source.parts.values()}
            names |= {key for path in paths for key in path if isinstance(key, str)}
            known = ["x", "y", "sample_weight", *sorted(names - {""})]
            if unknown := [name for name in self.pad_value if name not in known]:
                raise ArgumentError(
                    f"`pad_value` names {some_of(unknown)}, but the parts of a batch are "
                    f"{some_of(known, limit=50)}."
                )

    def failure(self, index: int, error: BaseException, key: str | None = None) -> Failure:
        """Describe a bad sample, or raise where it may not be skipped."""
        key, builtin = key or self.source.key(index), builtin_name(error)
        if isinstance(error, KerasStreamError):
            described = sample_error(error.problem, builtin, *error.fixes)
        else:
            trace = "".join(traceback.format_exception(error))
            described = sample_error(f"{type(error).__name__}: {error}", builtin, trace=trace)
        if blames_sample(error):
            if self.skip:
                return Failure(self.first_number + index, key, described)
            described.fixes += (Fix("on_error", '"skip"', "to leave bad samples out"),)
            described.problem += "" if described.problem.endswith((".", "?")) else "."
        raise described.within(f"Could not read sample {key!r}: ") from None


class Task(abc.ABC):
    """One piece of work for a worker."""

    @abc.abstractmethod
    def run(self, pipeline: Pipeline, workspace: Workspace) -> Any: ...

    def anticipate(self, pipeline: Pipeline) -> None:  # noqa: B027
        """Start fetching what it will need, while it waits in line."""


@dataclass(slots=True)
class Batch:
    """The stacked samples, or `None` if none was good, with what happened while they were read."""

    values: Sample | None
    rows: Any = None
    """The sample number of each row. Workers leave it out where all samples were good."""
    failures: list[Failure] = field(default_factory=list)
    notices: dict[str, str] = field(default_factory=dict)
    varying_axes: dict[Path, tuple[int, ...]] = field(default_factory=dict)
    cache_hits: int = 0
    from_other_runs: dict[tuple[int, int], list[int]] = field(default_factory=dict)
    """Cached samples that other runs stored, by the pipeline's `first_number` and the writer."""
    seconds: float = 0.0

    def __reduce__(self) -> tuple[Any, ...]:  # By position, which is quicker to send.
        return Batch, tuple([getattr(self, name) for name in self.__slots__])


@dataclass
class Survey(Task):
    """Read the labels or lengths of some samples."""

    indices: Array
    what: str

    def run(self, pipeline: Pipeline, workspace: Workspace) -> Array:
        assert isinstance(pipeline.source, Surveyed)
        workspace.mark(IDLE)  # `timeout` is for one sample.
        return pipeline.source.survey(self.indices, self.what)


@dataclass
class _CacheTask(Task):
    """Works on some samples of the pipeline, or side, with this `first_number`."""

    first_number: int
    indices: Array

    def run(self, pipeline: Pipeline, workspace: Workspace) -> Any:
        own, reading = pipeline.owner_of(self.first_number), Reading()
        assert own.cache is not None and isinstance(own.source, Cached)
        workspace.mark(IDLE)
        return self._run(own, Lookup(own.cache, own.source, self.indices, reading), workspace)

    @abc.abstractmethod
    def _run(self, pipeline: Pipeline, lookup: Lookup, workspace: Workspace) -> Any: ...


@dataclass
class Audit(_CacheTask):
    """Make a few samples anew that another run has cached, and say "same", "stale" or "random"."""

    writer: int

    def _run(self, pipeline: Pipeline, lookup: Lookup, workspace: Workspace) -> str:
        def make(index: int) -> object:
            return encode(pipeline.source.load(index, Reading()), {})

        found = lookup.by_writer.get(self.writer, [])
        for index in [found[at] for at in spread(len(found), _AUDITED)]:
            try:
                workspace.begin(pipeline.first_number + index)
                cached, fresh = lookup.cached(index), make(index)
                if cached and encode(cached[0], {}) != fresh:
                    return "stale" if make(index) == fresh else "random"
            except (Exception, SystemExit) as error:
                if not blames_sample(error):
                    pipeline.failure(index, error)
                return "stale"  # The read that follows says what is wrong.
        return "same"


class Fill(_CacheTask):
    """Cache neighbouring samples in one go, and say whether there is room for more."""

    def _run(self, pipeline: Pipeline, lookup: Lookup, workspace: Workspace) -> bool:
        source, missing = pipeline.source, lookup.missing()
        assert pipeline.cache is not None and isinstance(source, LoadsBatches)
        with contextlib.suppress(Exception):  # Reading the batches reports whatever is wrong.
            rows = source.load_batch(missing, np.empty, Reading()) if len(missing) else None
            for row, index in enumerate(missing.tolist()):
                lookup.keep(index, map_leaves(operator.itemgetter(row), rows), {})
        lookup.flush()
        return pipeline.cache.writable
