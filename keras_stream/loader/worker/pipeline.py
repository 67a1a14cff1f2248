"""What the workers are given, and what they give back."""

import abc
import bisect
import dataclasses
import functools
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.trees import Array, Tree, TreePath, leaves_with_paths
from keras_stream.cache.folder import Cache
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
from keras_stream.fitted import Fitted
from keras_stream.loader.worker.batch_steps import BatchStep
from keras_stream.loader.worker.declaring import part_names, with_declaring
from keras_stream.loader.worker.padding import Padding
from keras_stream.loader.worker.recoding import Recoding, Renumbering
from keras_stream.loader.worker.steps import (
    Step,
    UserStep,
    centred_steps,
    steps_of,
    unaugmented_steps,
)
from keras_stream.loader.worker.voids import WideningMasks
from keras_stream.order.batches import BatchPlan
from keras_stream.parts import Role
from keras_stream.roles import DeclaredRoles, check_keys, fits, misfit, names_of
from keras_stream.source import ReadContext, Sample, Source
from keras_stream.workers.memory import Workspace

if TYPE_CHECKING:
    from keras_stream.loader.worker.reader import Reader, Shared


class CombinedSource(Source):
    """Numbers and names the samples of a join or a zip. The pipelines of its sides load them."""

    @abc.abstractmethod
    def reader(self, pipeline: "Pipeline", plan: BatchPlan, shared: "Shared") -> "Reader":
        """The reader of one batch, which has a reader for each side."""

    @abc.abstractmethod
    def samples_of_sides(self, indices: Array) -> Iterator[tuple[int, Array]]:
        """The number of each side that these samples come from, and their numbers there."""

    def over(self, sources: Sequence[Source]) -> "CombinedSource":
        """The same samples, of sides that now have these sources."""
        return self

    def roles_for_sides(self, declared: DeclaredRoles) -> DeclaredRoles:
        """Those of its `roles` that are about the samples of its sides too."""
        return declared

    def load(self, index: int, reading: ReadContext) -> Tree:
        raise NotImplementedError("The pipelines of the sides load the samples.")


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


class Variation(NamedTuple):
    """How a view's pipeline differs from the one that its workers were started with."""

    on_top: Mapping[str, Any] = {}
    """New values for fields of the pipeline itself."""
    in_all: Mapping[str, Any] = {}
    """New values for fields of the pipeline and of all its sides."""
    decoding: Mapping[str, Any] = {}
    """New options for decoding, for each source that has them."""
    caches: Mapping[int, Cache | None] = {}
    """New caches, by the place in `Pipeline.all`."""
    fitted: Mapping[int, Fitted] = {}
    """What the sources have learned from training rows, by the same places."""

    def derive(self, pipeline: "Pipeline") -> "Pipeline":
        return pipeline.varied(self)


class _OfSides(NamedTuple):
    """What holds for any side. Each batch asks, and must not go through thousands of them."""

    pads: bool
    fills: bool
    changes_samples: dict[bool, bool]
    """True if a side has steps, by whether the read draws at random."""
    role_keys: set[str]


@dataclass
class Pipeline:
    """A source with the user's functions, its cache and the pipelines of any sides."""

    source: Source
    transform: Callable[..., Any] | None = None
    augment: Callable[..., Any] | None = None
    skip: bool = False
    pad_to_largest: bool = False
    pad_value: Any = None
    roles: DeclaredRoles | None = None
    """The option. The source has these roles, and those of any join around it."""
    cache: Cache | None = None
    sides: Sequence["Pipeline"] = ()
    first_number: int = 0
    """The offset that makes sample numbers unique over all sides, to trace a crash to a sample."""
    batch_steps: Sequence[BatchStep] = ()
    """The steps for whole batches that the workers run."""
    later_steps: Sequence[bool] = ()
    """For each step that the training process runs after those, whether it is random."""
    renumbering: Renumbering | None = None
    """Turns the class numbers of a side into those of its join."""
    recoding: Recoding | None = None
    """Turns classes and categories into the numbers that the model was trained with."""
    centres_crops: bool = False
    """True if reads that draw nothing get centre crops in place of the crops of `augment`."""
    label_lengths_needed: bool = False
    """True once padding has proved to look like labels, so that samples must be stacked here."""

    def __call__(self, task: "Task", workspace: Workspace) -> Any:
        return task.run(self, workspace)

    def anticipate(self, task: "Task") -> None:
        task.anticipate(self)

    @functools.cached_property
    def anticipates(self) -> bool:
        return any(own.source.is_remote for own in self.all())

    @functools.cached_property
    def _of_sides(self) -> _OfSides:
        sides = self.sides
        return _OfSides(
            any(side.pads for side in sides),
            any(side.fills for side in sides),
            {how: any(side.changes_samples(how) for side in sides) for how in (False, True)},
            {key for side in sides for key in side.roles or ()},
        )

    @functools.cached_property
    def _by_number(self) -> list["Pipeline"]:
        return list(self.all())

    def all(self) -> Iterator["Pipeline"]:
        yield self
        for side in self.sides:
            yield from side.all()

    def copy(self, **changes: Any) -> "Pipeline":
        """A copy with these changes, also in its sides."""
        sides = [side.copy(**changes) for side in self.sides]
        copy = dataclasses.replace(self, sides=sides, **changes)
        number = 0
        for pipeline in copy.all():
            pipeline.first_number, number = number, number + len(pipeline.source)
        return copy

    def close(self) -> None:
        for pipeline in self.all():
            vars(pipeline).pop("_of_sides", None)  # The user may have changed a side's steps.
            pipeline.source.close()
            for step in pipeline.steps(random=True):
                step.close()
            if pipeline.cache is not None:
                pipeline.cache.close()

    def steps(self, random: bool) -> list[Step]:
        steps = [*steps_of("transform", self.transform)]
        if random:
            steps += steps_of("augment", self.augment)
        elif self.augment is not None:
            # The centres of a grid's tiles would leave pixels out.
            centres = self.centres_crops and not (self.source.in_patches or self._is_cropped())
            steps += unaugmented_steps(self.augment, centres)
            if self.fills and self._has_masks():
                steps.append(WideningMasks(self.source.parts))
        if not self.source.declared_roles:
            return steps
        sees_all_parts = (random or self.augment is None) and not self._has_batch_functions()
        return with_declaring(steps, self.source, self._own_role_keys() if sees_all_parts else ())

    def _has_masks(self) -> bool:
        roles = {part.role.value for part in self.source.parts.values()}
        return bool({"mask", "volume_mask"} & {*roles, *self.source.declared_roles.values()})

    def _own_role_keys(self) -> list[str]:
        """The keys of `roles` that no side answers for."""
        return [key for key in self.roles or () if key not in self._of_sides.role_keys]

    def _has_batch_functions(self) -> bool:
        own = (type(step) is BatchStep for step in self.batch_steps)
        return bool(self.later_steps) or any(own)

    def _has_user_code(self) -> bool:
        """True if a function may make parts that the sources lack."""
        steps = (step for own in self.all() for step in own.steps(random=True))
        return self._has_batch_functions() or any(isinstance(step, UserStep) for step in steps)

    def declare_roles(self, outer: DeclaredRoles) -> None:
        """Give its sources their roles. `outer` are those of the join or zip around it."""
        declared = {**(self.roles or {}), **outer}
        if isinstance(self.source, CombinedSource):
            for side in self.sides:
                side.declare_roles(self.source.roles_for_sides(declared))
            if declared or any(side.source.declared_roles for side in self.sides):
                self.source = self.source.with_roles({}).over([side.source for side in self.sides])
        source = self.source.with_roles(declared)
        if self.cache is not None and source is not self.source and source.image_options():
            self.cache = self.cache.for_source(source)
        self.source = source

    def check_roles(self, batch: Sample | None = None) -> None:
        """Refuse `roles` that suit no part of this batch, or else of a source that knows its own.

        After a user's function, `Declaring` does that.
        """
        if not self.roles or self._has_user_code():
            return
        found = dict(leaves_with_paths(batch))
        if found or any(path[0] == 0 for path in self.source.parts):
            names = names_of(found).union(*(part_names(own.source) for own in self.all()))
            check_keys(self.roles, names)
        for path, values in found.items():
            part = self.source.parts.get(path)
            if len(path) > 1 and isinstance(path[-1], int) and values.ndim == 1:
                continue  # A class in a tuple has no name by which `roles` could leave it out.
            if part and part.is_declared and not fits(part.role, values.shape[1:]):
                raise misfit(path, part.role, values.shape[1:])

    def _is_cropped(self) -> bool:
        """True if `transform` already crops to the size that `augment` would."""
        own, wanted = centred_steps(self.transform), centred_steps(self.augment)
        size = own[-1].crop_size if own else None
        return bool(size and wanted and size == wanted[-1].crop_size)

    def needs_crop_to_batch(self) -> bool:
        """True if only a step of `augment` is sure to give the images one size."""
        if self.pad_to_largest or self.source.in_patches or not centred_steps(self.augment):
            return False
        if any(step.crop_size for step in centred_steps(self.transform)):
            return False
        parts = self.source.parts.values()
        images = [part for part in parts if part.role in (Role.IMAGE, Role.VOLUME)]
        return any(part.varying for part in images) if images else not self.source.fixed_shapes

    def without_batch_steps(self) -> "Pipeline":
        return dataclasses.replace(self.copy(), batch_steps=(), later_steps=())

    def varied(self, variation: "Variation") -> "Pipeline":
        varied = self.copy(**variation.in_all)
        vars(varied).update(variation.on_top)
        for number, own in reversed(list(enumerate(varied.all()))):
            own.cache = variation.caches.get(number, own.cache)
            if variation.decoding:
                own._change_decoding(variation.decoding)
            if number in variation.fitted:
                own.source = own.source.with_fitted(variation.fitted[number])
        return varied

    def _change_decoding(self, decoding: Mapping[str, Any]) -> None:
        declared, known = self.source.declared_roles, self.source.decode_option_names
        if isinstance(self.source, CombinedSource):
            sources = [side.source for side in self.sides]
            self.source = self.source.with_roles({}).over(sources).with_roles(declared)
        elif changes := {name: value for name, value in decoding.items() if name in known}:
            self.source = self.source.with_roles({}).with_decoding(changes).with_roles(declared)

    def changes_samples(self, random: bool) -> bool:
        return bool(self.steps(random)) or self._of_sides.changes_samples[random]

    def is_finished_later(self, random: bool) -> bool:
        return any(random or not is_random for is_random in self.later_steps)

    def changes_batches(self, random: bool) -> bool:
        on_workers = any(random or not step.is_random for step in self.batch_steps)
        return on_workers or self.is_finished_later(random)

    def has_fixed_shapes(self, random: bool) -> bool:
        """True if all samples have one shape, so that several batches can be read as one."""
        is_changed = self.changes_samples(random) or self.changes_batches(random)
        return self.source.fixed_shapes and not is_changed

    @property
    def pads(self) -> bool:
        return self.pad_to_largest or self.source.pads or self._of_sides.pads

    @property
    def fills(self) -> bool:
        """True if `augment` may give masks new pixels."""
        return self._of_sides.fills or any(step.fills for step in steps_of("augment", self.augment))

    @property
    def may_mark_voids(self) -> bool:
        """True if `augment`, or a Keras layer in `batch_augment`, may give masks new pixels."""
        return self.fills or any(self.later_steps)

    def owner_of(self, number: int) -> "Pipeline":
        """The pipeline or side of a sample that is numbered over all sides."""
        every = self._by_number
        return every[bisect.bisect(every, number, key=lambda own: own.first_number) - 1]

    def name(self, number: int) -> str:
        owner = self.owner_of(number)
        return owner.source.key(number - owner.first_number)

    def check_pad_value(self, dtypes: Mapping[TreePath, np.dtype[Any]]) -> None:
        """Refuse a `pad_value` that is for no part of batches with these `dtypes`."""
        has_text = any(dtype.hasobject for dtype in dtypes.values())
        if isinstance(self.pad_value, str | bytes) and not has_text:
            raise ArgumentError(
                f"`pad_value` is the text {self.pad_value!r}, but all parts are numbers."
            )
        if isinstance(self.pad_value, Mapping):
            names = {part.name for own in self.all() for part in own.source.parts.values()}
            names |= {key for path in dtypes for key in path if isinstance(key, str)}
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
            if not described.problem.endswith((".", "?")):
                described.problem += "."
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
    varying_axes: dict[TreePath, tuple[int, ...]] = field(default_factory=dict)
    cache_hits: int = 0
    from_other_runs: dict[tuple[int, int], list[int]] = field(default_factory=dict)
    """Cached samples that other runs stored, by the pipeline's `first_number` and the writer."""
    seconds: float = 0.0
    padding: dict[TreePath, Padding] = field(default_factory=dict)
    """The padding of each label that was padded to the longest in the batch."""
    input_padding: dict[TreePath, Padding] = field(default_factory=dict)
    """Likewise for each padded input."""

    def __reduce__(self) -> tuple[Any, ...]:  # By position, which is quicker to send.
        return Batch, tuple([getattr(self, name) for name in self.__slots__])
