"""What `batch_transform` and `batch_augment` are made of: steps that each change a whole batch."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_stream._util.trees import TreePath, leaves_with_paths, map_with_paths, spell_path
from keras_stream.errors import (
    ArgumentError,
    DataError,
    KerasStreamError,
    builtin_name,
    sample_error,
)
from keras_stream.loader.worker.collate import as_leaf
from keras_stream.loader.worker.steps import check_bars_kept
from keras_stream.order.batches import BatchPlan
from keras_stream.parts import NO_CLASS, Y
from keras_stream.source import ReadContext, Sample, Source

_FIRST_STREAM = 2  # The earlier ones are those of single samples.


@dataclass
class BatchStep:
    """A user's function of a whole batch."""

    function: Callable[..., Any]
    is_random: bool

    runs_in_parent = False
    """Whether it must run in the training process, as must all steps after it."""
    mixes_labels = False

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
        if Y in source.parts and source.parts[Y].void == NO_CLASS:
            check_bars_kept(self.option, batch[1], returned[1], axes=3)
        return returned[0], returned[1], returned[2] if len(returned) == 3 else batch[2]


def batch_steps_of(given: Any, is_random: bool) -> list[BatchStep]:
    """The steps of `batch_augment` or `batch_transform`: nothing, a function or a list of them."""
    if given is None:
        return []
    listed = given if isinstance(given, list | tuple) else [given]
    return [step if isinstance(step, BatchStep) else BatchStep(step, is_random) for step in listed]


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
) -> Sample:
    """Run the steps on a batch. `done` are those that have already run elsewhere."""
    reading = ReadContext(plan.seed, int(np.max(plan.pass_number)))
    number = _FIRST_STREAM + sum(step.is_random for step in done)
    for step in steps:
        if step.is_random:
            number += 1
            if not plan.random:
                continue
        try:
            batch = _checked(step.apply(batch, source, reading.rng(plan.step, number)))
        except Exception as error:
            key = source.key(int(plan.indices[0]))
            place = f"`{step.option}` failed on the batch that starts with sample {key!r}: "
            if isinstance(error, KerasStreamError):
                raise error.within(place) from None
            problem, trace = f"{type(error).__name__}: {error}", traceback.format_exc()
            raise sample_error(place + problem, builtin_name(error), trace=trace) from None
    return batch


def _checked(batch: Sample) -> Sample:
    arrays: Sample = map_with_paths(as_leaf, batch)
    sizes = {spell_path(path): leaf.shape[:1] for path, leaf in leaves_with_paths(arrays)}
    if arrays[0] is None or len(set(sizes.values())) != 1 or {(), (0,)} & set(sizes.values()):
        raise DataError(f"x and all other parts need one row for each sample. Found {sizes}.")
    return arrays
