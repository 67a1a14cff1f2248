"""Notices when Keras layers are what the batches wait for, and names our steps that do the same."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from keras_stream.bridge.seeded_layer import layers_within
from keras_stream.errors import warn

_WATCHED_SECONDS = 30
_FEWEST_CALLS = 5
# Layers may run beside the model's step, so only a share close to 1 proves that the model waits.
_DOMINANT_SHARE = 0.8
_LAYERS_OF_STEP = {
    "RandAugment": ["RandAugment"],
    "TrivialAugment": [
        *("AugMix", "AutoContrast", "Equalization", "RandomPosterization"),
        *("RandomSharpness", "Solarization"),
    ],
    "ColorJitter": [
        *("RandomBrightness", "RandomColorDegeneration", "RandomColorJitter"),
        *("RandomContrast", "RandomHue", "RandomSaturation"),
    ],
    "RandomGrayscale": ["RandomGrayscale"],
    "RandomBlur": ["RandomGaussianBlur"],
    "RandomAffine": ["RandomRotation", "RandomShear", "RandomTranslation", "RandomZoom"],
    "RandomErasing": ["RandomErasing"],
    "RandomCrop": ["RandomCrop"],
    "RandomFlip": ["RandomFlip"],
    "RandomResizedCrop": ["RandomResizedCrop"],
    "CenterCrop": ["CenterCrop"],
    "Resize": ["Resizing"],
    "MixUp": ["MixUp"],
    "CutMix": ["CutMix", "Mosaic"],
}
_STEP_OF_LAYER = {layer: step for step, layers in _LAYERS_OF_STEP.items() for layer in layers}
_OPTION_OF_STEP = {
    **dict.fromkeys(["MixUp", "CutMix"], "batch_augment"),
    **dict.fromkeys(["CenterCrop", "Resize"], "transform"),
}


class LayerClock:
    """Adds up the time in the layers of a sequence, and warns once if little else takes any."""

    def __init__(self) -> None:
        self._has_warned = False
        self._advice: dict[str, str] = {}
        self._seconds: dict[str, float] = defaultdict(float)
        self._start, self._calls = 0.0, 0

    @contextlib.contextmanager
    def timing(self, layer: Any) -> Iterator[None]:
        name, start = type(layer).__name__, time.perf_counter()
        yield
        now = time.perf_counter()
        if name not in self._advice:  # A first call includes trials and compiling.
            self._advice[name] = _advice(layer)
            self._begin(now)
            return
        self._seconds[name] += now - start
        self._calls += 1
        has_enough_calls = self._calls >= _FEWEST_CALLS * len(self._advice)
        if has_enough_calls and now - self._start >= _WATCHED_SECONDS:
            self._judge(now - self._start)
            self._begin(now)

    def _begin(self, now: float) -> None:
        self._start, self._calls = now, 0
        self._seconds.clear()

    def _judge(self, span: float) -> None:
        total = sum(self._seconds.values())
        if self._has_warned or total < _DOMINANT_SHARE * span:
            return
        self._has_warned = True
        slowest = sorted(self._seconds, key=self._seconds.__getitem__, reverse=True)
        advice = [self._advice[name] for name in slowest if self._seconds[name] > total / 20]
        warn(
            f"Batches wait for Keras layers: they took {min(total / span, 1):.0%} of the last "
            f"{span:.0f} seconds, and run in the training process. Steps on the workers are much "
            f"faster. {' '.join(advice)}"
        )


def _advice(layer: Any) -> str:
    own = _step_like(layer)
    steps = [own] if own else sorted({_step_like(one) for one in layers_within(layer)} - {""})
    named = [f"`ks.augment.{step}` as `{_OPTION_OF_STEP.get(step, 'augment')}`" for step in steps]
    otherwise = "a function of your own, or call the layer in the model"
    return f"For {type(layer).__name__}, use {' and '.join(named) or otherwise}."


def _step_like(layer: Any) -> str:
    names = (kind.__name__ for kind in type(layer).__mro__)
    return next((_STEP_OF_LAYER[name] for name in names if name in _STEP_OF_LAYER), "")
