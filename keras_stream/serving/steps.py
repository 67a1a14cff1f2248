"""Describes the steps that a validation view runs, and makes them again from a fixed list."""

from collections.abc import Iterable, Mapping
from typing import Any

from keras_stream._util.checks import check_choice, check_size
from keras_stream._util.trees import TreePath
from keras_stream.augment._centred import CentredCrop, CentredPaddedCrop
from keras_stream.augment._crops import CenterCrop, Resize
from keras_stream.loader.worker.batch_steps import BatchStep
from keras_stream.loader.worker.declaring import Declaring
from keras_stream.loader.worker.steps import Step, UserStep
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


def describe_steps(steps: Iterable[Step]) -> list[Description | Unsavable]:
    each = (inner for step in steps for inner in step.steps())
    return [_describe(step) for step in each if not isinstance(step, Declaring)]


def _describe(step: Step) -> Description | Unsavable:
    if (name := _NAMES.get(type(step))) is None:  # A subclass may do anything.
        code = step.function if isinstance(step, UserStep) else getattr(step, "pipeline", step)
        return Unsavable(step, code, "transform", _ADVICE)
    return {"step": name, **{argument: getattr(step, argument) for argument in _STEPS[name][1]}}


def describe_batch_steps(steps: Iterable[BatchStep]) -> list[Unsavable]:
    return [Unsavable(step, step.function, "batch_transform", _ADVICE) for step in steps]


def step_of(description: Description | Unsavable, parts: Mapping[TreePath, Part]) -> Any:
    if isinstance(description, Unsavable):
        return description.value
    check_choice("step", description["step"], _STEPS)
    kind, names = _STEPS[description["step"]]
    if kind is WideningMasks:
        return WideningMasks(parts)
    arguments = {name: description[name] for name in names}
    if arguments["size"] is not None:
        arguments["size"] = check_size("size", arguments["size"])
    if isinstance(arguments.get("fill"), list):
        arguments["fill"] = tuple(arguments["fill"])
    return kind(**arguments)
