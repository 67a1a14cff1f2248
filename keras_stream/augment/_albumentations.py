"""An albumentations pipeline as a step. The library is never imported before the user has."""

import copy
import random
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_stream._util.trees import leaves
from keras_stream.augment._centred import CentredCrop
from keras_stream.augment._crops import RandomResizedCrop, Resize
from keras_stream.augment._targets import Targets
from keras_stream.errors import ArgumentError, ArgumentTypeError
from keras_stream.loader.worker.steps import Roles, Step, Steps
from keras_stream.source import Sample

_SCALING = ("Normalize", "ToFloat", "FromFloat")
_FIXED_SIZING = (
    "Resize",
    "LongestMaxSize",
    "SmallestMaxSize",
    "CenterCrop",
    "Crop",
    "PadIfNeeded",
    "Pad",
)
_RANDOM_CROPS = ("RandomCrop", "CropNonEmptyMaskIfExists", "AtLeastOneBBoxRandomCrop")
_PROBED_SAMPLES = 8


class _Running(threading.local):
    """What one thread has made to run a step. Transforms hold their draws, so each needs copies."""

    def __init__(self) -> None:
        self.pipelines: dict[object, Any] = {}
        self.probed = 0


# It lies outside the steps, which are sent to workers and watched for the user's changes.
_running: weakref.WeakKeyDictionary["Albumentations", _Running] = weakref.WeakKeyDictionary()


def _library() -> Any:
    return sys.modules["albumentations"]


def _is_one_of(transform: Any, *names: str) -> bool:
    return isinstance(transform, tuple(getattr(_library(), name, ()) for name in names))


def with_albumentations(name: str, given: Any) -> Any:
    """The value of the option `name`, with a step in place of each pipeline or transform."""
    if "albumentations" not in sys.modules:
        return given
    if isinstance(given, list | tuple):
        return [with_albumentations(name, step) for step in given]
    if not _is_one_of(given, "BaseCompose", "BasicTransform"):
        return given
    step = Albumentations(given, is_random=name == "augment")
    step.check()
    return step


def _all_within(transform: Any) -> Iterator[Any]:
    yield transform
    for inner in getattr(transform, "transforms", ()):
        yield from _all_within(inner)


def _always_applied(transform: Any) -> Iterator[Any]:
    """The transforms that every sample gets, in their order."""
    if getattr(transform, "p", 1) < 1:
        return
    if _is_one_of(transform, "Compose", "Sequential"):
        for inner in transform.transforms:
            yield from _always_applied(inner)
    else:
        yield transform


class Albumentations(Step):
    """Gives each part of a sample to a pipeline as what it is, with draws that come from `rng`."""

    def __init__(self, pipeline: Any, is_random: bool, is_unaugmented: bool = False) -> None:
        """If it `is_unaugmented`, it stands for a random step, and any draw is a fixed one."""
        self.pipeline, self.is_random, self._is_unaugmented = pipeline, is_random, is_unaugmented

    @property
    def moves_pixels(self) -> bool:
        transforms = _all_within(self.pipeline)
        return not all(_is_one_of(it, "ImageOnlyTransform", "BaseCompose") for it in transforms)

    @property
    def has_functions(self) -> bool:
        """True if it runs functions of the user's, which may move pixels and leave the boxes."""
        return any(_is_one_of(it, "Lambda") for it in _all_within(self.pipeline))

    def check(self) -> None:
        """Refuse what would leave training and validation with different data."""
        always = list(_always_applied(self.pipeline))
        for transform in _all_within(self.pipeline):
            name = type(transform).__name__
            if name.startswith("ToTensor"):
                raise ArgumentError(
                    f"Batches are NumPy arrays on every backend, so leave `{name}` out. For the "
                    'channels in front, pass `data_format="channels_first"`.'
                )
            if _is_one_of(transform, *_SCALING) and not any(transform is it for it in always):
                raise ArgumentError(
                    f"`{name}` would scale only some images. Put it at the top level of the "
                    "`Compose`, with p=1 for both, so that validation can get it too."
                )
            if not self.is_random and 0 < getattr(transform, "p", 1) < 1:
                raise self._is_no_transform(f"{name} with p={transform.p:g}")

    @staticmethod
    def _is_no_transform(what: str) -> ArgumentTypeError:
        return ArgumentTypeError(
            f"`transform` runs in validation too, but it has {what}, which draws at random: pass "
            "it as `augment`."
        )

    # Where nothing is drawn.

    def scaling(self) -> Step | None:
        always = _always_applied(self.pipeline)
        steps = [self._unaugmented(it) for it in always if _is_one_of(it, *_SCALING)]
        return Steps(steps) if steps else None

    def centred(self) -> Step | None:
        steps, last_sizing = [], None
        for transform in _always_applied(self.pipeline):
            if _is_one_of(transform, *_SCALING):
                steps.append(self._unaugmented(transform))
            elif sizing := self._sizing(transform):
                steps.append(last_sizing := sizing)
        if last_sizing is None:
            return None
        centred = Steps(steps)
        centred.crop_size = last_sizing.crop_size
        return centred

    def _sizing(self, transform: Any) -> Step | None:
        """What gives an image the size that this transform does, without a draw."""
        if _is_one_of(transform, *_FIXED_SIZING):
            return self._unaugmented(transform)
        if _is_one_of(transform, *_RANDOM_CROPS):
            return CentredCrop((transform.height, transform.width))
        if _is_one_of(transform, "RandomResizedCrop"):
            return RandomResizedCrop(transform.size, scale=tuple(transform.scale)).centred()
        if _is_one_of(transform, "RandomSizedCrop"):
            return CentredCrop(tuple(transform.size), least_side=1)
        if _is_one_of(transform, "RandomSizedBBoxSafeCrop"):
            return Resize((transform.height, transform.width))
        return None

    def _unaugmented(self, transform: Any) -> Step:
        step = Albumentations(transform, is_random=False, is_unaugmented=True)
        if _is_one_of(transform, "CenterCrop"):
            step.crop_size = transform.height, transform.width
        return step

    # A sample.

    def apply(self, sample: Sample, roles: Roles, rng: Any) -> Sample:
        running = _running.get(self) or _running.setdefault(self, _Running())
        if self.is_random:
            return self._applied(sample, roles, rng, running)
        changed = self._applied(sample, roles, np.random.default_rng(0), running)
        if not self._is_unaugmented and running.probed < _PROBED_SAMPLES:
            running.probed += 1
            again = self._applied(sample, roles, np.random.default_rng(running.probed), running)
            if not all(map(_are_equal, leaves(changed), leaves(again))):
                raise self._is_no_transform(f"{self.pipeline!r:.300}")
        return changed

    def _applied(self, sample: Sample, roles: Roles, rng: Any, running: _Running) -> Sample:
        targets = Targets(sample, roles, self.moves_pixels)
        kinds = tuple(targets.kinds.items())
        if kinds not in running.pipelines:
            running.pipelines[kinds] = self._pipeline_for(targets.kinds)
        pipeline = running.pipelines[kinds]
        # Unlike `set_random_seed`, this does not give every transform the same draws.
        pipeline.set_random_state(rng, random.Random(int(rng.integers(2**63))))
        result = pipeline(**targets.arguments)
        before, after = targets.arguments["image"].dtype, result["image"].dtype
        if self.is_random and after != before and self.scaling() is None:
            raise ArgumentError(
                f"The albumentations pipeline in `augment` turns {before} images into {after}, "
                "which validation would not get. Do that with `A.Normalize`, or in the model."
            )
        return targets.sample_of(result)

    def _pipeline_for(self, kinds: dict[str, str]) -> Any:
        """A copy of the user's pipeline, within one that takes these arguments."""
        library, declared = _library(), getattr(self.pipeline, "processors", {})
        options: dict[str, Any] = {
            "is_check_shapes": getattr(self.pipeline, "is_check_shapes", True)
        }
        if "bboxes" in kinds:  # The user's limits for small and hidden boxes hold.
            own = (
                declared["bboxes"].params
                if "bboxes" in declared
                else library.BboxParams("pascal_voc")
            )
            options["bbox_params"] = params = copy.copy(own)
            params.format, params.label_fields = "pascal_voc", None
        if "keypoints" in kinds:
            if "keypoints" in declared and len(form := declared["keypoints"].params.format) > 2:
                raise ArgumentError(
                    f"The `Compose` takes keypoints as {form!r}, but ours are x, y and any "
                    "visibility. Leave `keypoint_params` out."
                )
            options["keypoint_params"] = library.KeypointParams("xy", remove_invisible=False)
        more = {name: kind for name, kind in kinds.items() if name != kind}
        return library.Compose([copy.deepcopy(self.pipeline)], additional_targets=more, **options)

    def close(self) -> None:
        _running.pop(self, None)

    def __repr__(self) -> str:
        return repr(self.pipeline)


def _are_equal(first: Any, second: Any) -> bool:
    return first is second or np.array_equal(first, second, equal_nan=True)
