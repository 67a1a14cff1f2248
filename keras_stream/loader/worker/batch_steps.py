"""What `batch_transform` and `batch_augment` are made of: steps that each change a whole batch."""

import abc
import itertools
import traceback
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_stream._util.trees import (
    Array,
    Tree,
    TreePath,
    leaves_with_paths,
    map_with_paths,
    spell_path,
)
from keras_stream.errors import (
    ArgumentError,
    ArgumentTypeError,
    DataError,
    KerasStreamError,
    builtin_name,
    sample_error,
)
from keras_stream.loader.worker.collate import as_leaf
from keras_stream.loader.worker.steps import Step, UserStep, check_bars_kept
from keras_stream.order.batches import BatchPlan
from keras_stream.parts import NO_CLASS, Part, Role, Y
from keras_stream.roles import are_coordinates
from keras_stream.source import ReadContext, Sample, Source

Arrays = dict[TreePath, Array]
_FIRST_STREAM = 2  # The earlier ones are those of single samples.


@dataclass
class BatchStep:
    """A user's function of a whole batch."""

    function: Callable[..., Any]
    is_random: bool

    runs_in_parent = False
    """Whether it must run in the training process, as must all steps after it."""
    works_in_place = False
    mixes_labels = False
    follows_mixing = False
    """True if an earlier step mixes labels."""
    num_classes = 0
    """The number of classes, if the user has told it to a step that mixes labels."""

    @property
    def name(self) -> str:
        return type(self.function).__name__

    @property
    def crop_size(self) -> tuple[int, int] | None:
        """The height and width of its result, if it crops."""
        return None

    def centred(self) -> "BatchStep | None":
        """The step that gives images the same size without a draw; `None` if it sets no size."""
        return None

    @property
    def option(self) -> str:
        return "batch_augment" if self.is_random else "batch_transform"

    def apply(self, batch: Sample, source: Source, rng: np.random.Generator) -> Sample:
        x, y, _ = batch
        returned = self.function(x, y, rng) if self.is_random else self.function(x, y)
        if not isinstance(returned, tuple | list) or len(returned) not in (2, 3):
            raise ArgumentError(
                f"it must return (x, y), with y=None where there are no labels. It returned "
                f"{type(returned).__name__}."
            )
        return returned[0], returned[1], returned[2] if len(returned) == 3 else batch[2]


class BatchOperation(abc.ABC):
    """A step of ours for whole batches. It draws at random, and is told what each part is."""

    needs_batches = True
    """Makes `augment` and `transform` refuse it."""
    mixes_labels = False
    num_classes = 0

    @abc.abstractmethod
    def apply(
        self,
        arrays: Arrays,
        parts: Mapping[TreePath, Part],
        rng: np.random.Generator,
        is_mixed: bool = False,
    ) -> None:
        """Change the arrays in place, or replace them. `is_mixed` if an earlier step has mixed."""

    def __call__(self, x: Tree, y: Tree, rng: np.random.Generator) -> tuple[Tree, Tree]:
        """Run on copies, for use in a user's own function."""
        if self.num_classes:
            x, y = OneHot({Y: self.num_classes})(x, y)
        arrays = {path: np.array(leaf, order="C") for path, leaf in leaves_with_paths((x, y))}
        self.apply(arrays, {}, rng)
        changed: tuple[Tree, Tree] = map_with_paths(lambda path, _: arrays[path], (x, y))
        return changed


class _OperationStep(BatchStep):
    """Runs a `BatchOperation` on the batch where it lies, which may be shared memory."""

    works_in_place = True

    def __init__(self, operation: BatchOperation) -> None:
        super().__init__(operation, is_random=True)
        self._operation = operation
        self.mixes_labels, self.num_classes = operation.mixes_labels, operation.num_classes

    def apply(self, batch: Sample, source: Source, rng: np.random.Generator) -> Sample:
        arrays = dict(leaves_with_paths(batch))
        self._operation.apply(arrays, source.parts, rng, self.follows_mixing)
        changed: Sample = map_with_paths(lambda path, _: arrays[path], batch)
        return changed


def batch_steps_of(given: Any, is_random: bool) -> list[BatchStep]:
    """The steps of `batch_augment` or `batch_transform`: nothing, a function or a list of them."""
    if given is None:
        return []
    listed = given if isinstance(given, list | tuple) else [given]
    steps = [_as_step(step, is_random) for step in listed]
    for before, step in itertools.pairwise(steps):
        step.follows_mixing = before.mixes_labels or before.follows_mixing
    return steps


def _as_step(given: Any, is_random: bool) -> BatchStep:
    if isinstance(given, BatchStep):
        return given
    if isinstance(given, BatchOperation):
        if not is_random:
            raise ArgumentTypeError(f"{given!r} draws at random. Pass it as `batch_augment`.")
        return _OperationStep(given)
    if isinstance(given, Step) and not all(isinstance(step, UserStep) for step in given.steps()):
        option = "augment" if given.is_random else "transform"
        raise ArgumentTypeError(f"{given!r} works on single samples. Pass it as `{option}`.")
    return BatchStep(given, is_random)


@dataclass
class OneHot:
    """Turns class numbers into one-hot rows, since only rows can be mixed.

    Views that do not mix get rows too, so that one loss serves all.
    """

    class_counts: Mapping[TreePath, int]

    def __call__(self, x: Any, y: Any) -> tuple[Any, Any]:
        def rows(path: TreePath, labels: Any) -> Any:
            count = self.class_counts.get(path)
            if not count or labels.dtype.kind not in "biu" or labels.shape[1:] not in ((), (1,)):
                return labels
            if not 0 <= labels.min() <= labels.max() < count:
                raise DataError(
                    f"labels from {labels.min()} to {labels.max()} are not those of {count} "
                    "classes, so they cannot be mixed. Make them float rows in `batch_transform`."
                )
            return (labels.reshape(-1, 1) == np.arange(count)).astype(np.float32)

        return x, map_with_paths(rows, y, (1,))


def run_steps(
    steps: Sequence[BatchStep],
    batch: Sample,
    source: Source,
    plan: BatchPlan,
    done: Sequence[BatchStep] = (),
    padded: Collection[TreePath] = (),
    has_voids: bool = False,
) -> Sample:
    """Run the steps on a batch. `done` are those that have already run elsewhere.

    `has_voids` is True if a step may have put -1 into a mask of the user's own.
    """
    has_voids = has_voids or source.parts.get(Y, Part()).void == NO_CLASS
    as_read = dict(leaves_with_paths(batch))
    reading = ReadContext(plan.seed, int(np.max(plan.pass_number)))
    number = _FIRST_STREAM + sum(step.is_random for step in done)
    for step in steps:
        if step.is_random:
            number += 1
            if not plan.random:
                continue
        try:
            if step.mixes_labels:
                _check_not_padded(step, batch, source, {path: as_read.get(path) for path in padded})
            if step.works_in_place:
                batch = _writable(batch, as_read)
            y, batch = batch[1], _checked(step.apply(batch, source, reading.rng(plan.step, number)))
            if has_voids and type(step) is BatchStep and getattr(y, "ndim", 0) > 2:
                check_bars_kept(step.option, y, batch[1], axes=3)
        except Exception as error:
            key = source.key(int(plan.indices[0]))
            place = f"`{step.option}` failed on the batch that starts with sample {key!r}: "
            if isinstance(error, KerasStreamError):
                raise error.within(place) from None
            problem, trace = f"{type(error).__name__}: {error}", traceback.format_exc()
            raise sample_error(place + problem, builtin_name(error), trace=trace) from None
    return batch


def _check_not_padded(
    step: BatchStep, batch: Sample, source: Source, padded: Mapping[TreePath, Any]
) -> None:
    """Refuse to mix padding. A part that a function has given another length has none."""
    for path, leaf in leaves_with_paths(batch):
        # Steps that can mix boxes know their padding.
        role = source.parts.get(path, Part()).role
        is_of_boxes = role in (Role.BOX_CLASSES, Role.INSTANCES) or are_coordinates(role)
        if (
            not is_of_boxes
            and leaf.ndim > 1
            and leaf.shape[1:2] == getattr(padded.get(path), "shape", ())[1:2]
        ):
            raise ArgumentError(
                f"{step.name} mixes samples, but {spell_path(path)} is padded to the largest in "
                "its batch, and padding cannot be mixed. Give all samples one shape, as "
                "`image_size`, `duration` or a crop does, or leave this step out."
            )


def _writable(batch: Sample, as_read: Arrays) -> Sample:
    """The batch in arrays that nothing else uses. A function may keep what it has returned."""
    free = {id(leaf) for leaf in as_read.values() if leaf.flags.carray}

    def own(_: TreePath, leaf: Any) -> Any:
        if id(leaf) not in free:
            return np.array(leaf, order="C")
        free.remove(id(leaf))  # x and y may be one array.
        return leaf

    writable: Sample = map_with_paths(own, batch)
    return writable


def _checked(batch: Sample) -> Sample:
    arrays: Sample = map_with_paths(as_leaf, batch)
    sizes = {spell_path(path): leaf.shape[:1] for path, leaf in leaves_with_paths(arrays)}
    if arrays[0] is None or len(set(sizes.values())) != 1 or {(), (0,)} & set(sizes.values()):
        raise DataError(f"x and all other parts need one row for each sample. Found {sizes}.")
    return arrays
