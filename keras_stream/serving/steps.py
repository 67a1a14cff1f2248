"""Describes the steps that a validation view runs, and makes them again from a fixed list."""

from collections.abc import Mapping
from typing import Any

from keras_stream._util.checks import check_choice
from keras_stream._util.trees import TreePath
from keras_stream.augment._centred import CentredCrop, CentredPaddedCrop
from keras_stream.augment._crops import CenterCrop, Resize
from keras_stream.augment._operation import Sizing
from keras_stream.loader.parent.options import Options
from keras_stream.loader.worker.batch_steps import batch_steps_of
from keras_stream.loader.worker.declaring import Declaring
from keras_stream.loader.worker.pipeline import Pipeline
from keras_stream.loader.worker.steps import Step, UserStep, steps_of
from keras_stream.loader.worker.voids import WideningMasks
from keras_stream.parts import Part
from keras_stream.serving.file_format import Description, Unsavable

_STEPS: dict[str, tuple[type[Step], tuple[str, ...]]] = {
    "CenterCrop": (CenterCrop, ("size",)),
    "Resize": (Resize, ("size", "interpolation", "antialias", "shorter_side")),
    "CenterOfRandomCrop": (CentredCrop, ("size", "least_side", "interpolation", "antialias")),
    "CenterOfPaddedRandomCrop": (CentredPaddedCrop, ("size", "fill", "padding_mode")),
    "RoomForVoid": (WideningMasks, ()),
}
"""By their names in the file: each class, with the arguments that it keeps as attributes."""
_NAMES = {kind: name for name, (kind, _) in _STEPS.items()}
_ADVICE = "Do that work in the model or with the steps of `ks.augment`, or use it unsaved."
_BATCH_ADVICE = {
    "batch_transform": (
        "If `batch_transform` leaves `x` alone, save "
        "`seq.with_options(batch_transform=None).preprocessor()`. Otherwise do that work in the "
        "model, or use it unsaved."
    )
}


def describe_steps(pipeline: Pipeline) -> list[Description | Unsavable]:
    each = (inner for step in pipeline.steps(random=False) for inner in step.steps())
    return [_describe(step, pipeline) for step in each if not isinstance(step, Declaring)]


def _describe(step: Step, pipeline: Pipeline) -> Description | Unsavable:
    if (name := _NAMES.get(type(step))) is not None:  # A subclass may do anything.
        arguments = {own: getattr(step, own) for own in _STEPS[name][1]}
        if isinstance(step, Sizing):
            arguments["size"] = step.given_size
        return {"step": name, **arguments}
    if isinstance(step, UserStep):
        return Unsavable(step, step.function, "transform", _ADVICE)
    option = "transform" if step in steps_of("transform", pipeline.transform) else "augment"
    return Unsavable(step, getattr(step, "pipeline", step), option, _ADVICE)


def describe_batch_steps(options: Options) -> list[Unsavable]:
    """Those of `batch_transform`, and the centre crops that stand for those of `batch_augment`."""
    fixed = batch_steps_of(options.batch_transform, False)
    crops = [(step.centred(), step) for step in batch_steps_of(options.batch_augment, True)]
    return [
        Unsavable(runs, given.function, given.option, _BATCH_ADVICE.get(given.option, _ADVICE))
        for runs, given in (*zip(fixed, fixed, strict=True), *crops)
        if runs is not None
    ]


def step_of(description: Description | Unsavable, parts: Mapping[TreePath, Part]) -> Any:
    if isinstance(description, Unsavable):
        return description.value
    check_choice("step", description["step"], _STEPS)
    kind, names = _STEPS[description["step"]]
    if kind is WideningMasks:
        return WideningMasks(parts)
    arguments = {name: description[name] for name in names}
    if isinstance(arguments.get("fill"), list):
        arguments["fill"] = tuple(arguments["fill"])
    return kind(**arguments)
