"""Finds out where a Keras layer takes each pixel, and checks that against a made-up picture."""

import contextlib
from typing import Any

import cv2
import keras
import numpy as np

from keras_stream._util.trees import Array
from keras_stream.bridge.layer_shares import TRIAL_SIZE, Shape, trial_seeds
from keras_stream.bridge.seeded_layer import SeededLayer
from keras_stream.errors import ArgumentError
from keras_stream.media.image.pixel_map import PixelMap

# Pixel numbers travel as float32 in two digits of this base, above any value that fills a border.
_BASE, _OFFSET = 1 << 22, 1 << 17
# The two shades of the picture, as shares of the value range. Few colour changes reverse them.
_DARK, _LIGHT = 0.38, 0.47
_MOST_WRONG = 0.01


class Tracer:
    """Runs a layer on images, and gives the map of where the pixels of its result come from.

    The quick way is to send pixel numbers along as a mask. If a trial shows that the layer's masks
    end elsewhere than its pixels, or it takes none, the map is read off images for each batch.
    """

    def __init__(self, layer: SeededLayer, shape: Shape, result_shape: Shape, mixes: bool) -> None:
        self._layer, self._mixes = layer, mixes
        shape = (TRIAL_SIZE, *shape)
        self._shrinks_by, self._top = 1, 255
        seeds, picture = trial_seeds(layer, 4), self._picture(shape, 1)

        def repeats() -> bool:
            tried = seeds[: len(seeds) // 4]
            return all(np.allclose(layer(picture, n), layer(picture, n)) for n in tried)

        self._repeats = repeats()
        if not self._repeats and keras.backend.backend() == "torch":
            layer.seeds_torch = True
            self._repeats = repeats()
        self._shrinks_by = max(1, min(_size(shape)) // min(_size((1, *result_shape))))
        if not any(self._contrast(shape, seed).any() for seed in seeds):
            self._top = 1  # It clips to a smaller range.
        maps = self._maps_of_masks(shape, seeds)
        self._trusts_masks = bool(maps)
        maps = maps or [self._read(shape, seed) for seed in seeds[:3]]
        self.fills = not all(found.is_shown.all() for found in maps)
        self.moves = not all(found.is_identity for found in maps)
        self.mirrors = any(found.has_mirror_images() for found in maps)
        self._may_move = self.moves or (layer.training and bool(layer.seeds))

    def run(self, images: Array, seed: int, **targets: Any) -> tuple[dict[str, Any], PixelMap]:
        """The layer's results for the images and any `targets`, and the map of that draw."""
        if self._trusts_masks:
            return self._run_with_numbers(images, seed, **targets)
        results = self._layer.with_targets(images, seed, **targets)
        if self._may_move:
            return results, self._read(images.shape, seed)
        return results, PixelMap.identity(len(images), _size(images.shape))

    def _maps_of_masks(self, shape: Shape, seeds: range) -> list[PixelMap]:
        """The maps that the layer's masks give, or none if one of them is wrong."""
        maps = []
        with contextlib.suppress(Exception):  # Many layers take no masks.
            for seed in seeds:
                results, found = self._run_with_numbers(self._picture(shape, 1), seed)
                if not self._agrees(found, shape, self._contrast(shape, seed, results["images"])):
                    return []
                maps.append(found)
            return maps
        return []

    def _run_with_numbers(
        self, images: Array, seed: int, **targets: Any
    ) -> tuple[dict[str, Any], PixelMap]:
        count, height, width = images.shape[:3]
        total = (count if self._mixes else 1) * height * width
        numbers = np.arange(total, dtype=np.int32).reshape(-1, height, width)

        def moved(digits: Array, **more: Any) -> tuple[dict[str, Any], Array]:
            mask = _spread(digits + _OFFSET, (count, height, width, 1))
            results = self._layer.with_targets(images, seed, segmentation_masks=mask, **more)
            return results, results["segmentation_masks"][..., 0] - _OFFSET

        results, digits = moved(numbers % _BASE, **targets)
        is_shown = (digits >= 0) & (digits < _BASE) & (digits == np.rint(digits))
        found = np.where(is_shown, digits, 0).astype(np.int32)
        if total > _BASE:
            found += np.where(is_shown, moved(numbers // _BASE)[1], 0).astype(np.int32) * _BASE
        is_shown &= found < total
        samples, places = np.divmod(np.where(is_shown, found, 0), height * width)
        rows, columns = np.divmod(places, width)
        return results, PixelMap(
            (height, width), is_shown, rows, columns, samples if self._mixes else None
        )

    def _read(self, shape: Shape, seed: int) -> PixelMap:
        """The map of one draw, from the layer's images alone."""
        contrast = self._contrast(shape, seed)
        still = PixelMap.identity(shape[0], _size(shape))
        if not self._mixes and self._agrees(still, shape, contrast, exactly=True):
            return still
        if self._repeats:
            found = self._map_of_ramps(shape, seed)
            if self._agrees(found, shape, contrast):
                return found
        if not self._mixes and self._agrees(still, shape, contrast):
            return still
        if not self._repeats:
            problem = "moves pixels by draws that do not repeat"
            fix = "Let it draw from a `keras.random.SeedGenerator` that it keeps as an attribute"
        elif self._mixes:
            problem, fix = "blends samples", "Use CutMix for masks, or leave the layer out"
        else:
            problem = "blends pixels from several places, or changes colours as it moves them"
            fix = "Give it as a list of layers that each do one thing, or use `ks.augment`"
        raise ArgumentError(
            f"{self._layer.name} cannot move boxes, keypoints, masks or target images, since it "
            f"{problem}. {fix}."
        )

    def _map_of_ramps(self, shape: Shape, seed: int) -> PixelMap:
        """Send each coordinate through as a ramp of brightness from 0 to 1."""
        size = _size(shape)
        ramps = np.ogrid[: shape[0], : size[0], : size[1]]

        def result(plane: Any) -> Array:
            return _plane(self._layer(_spread(plane, shape), seed))

        dark = result(np.zeros((1, 1, 1)))
        weights = result(np.ones((1, 1, 1))) - dark  # Less where a border is blended in.
        is_shown = np.abs(weights) > np.abs(weights).max(axis=(1, 2), keepdims=True) / 2
        weights[~is_shown] = 1

        def coordinates(ramp: Array) -> Array:
            found = (result(ramp / ramp.size) - dark) / weights * ramp.size
            inside: Array = np.nan_to_num(found).clip(0, ramp.size - 1)
            return inside

        samples = None
        if self._mixes:
            blend = coordinates(ramps[0])
            samples = np.rint(blend).astype(np.int32)
            is_shown &= np.abs(blend - samples) < 0.01
        return PixelMap(size, is_shown, coordinates(ramps[1]), coordinates(ramps[2]), samples)

    def _pattern(self, shape: Shape) -> Array:
        """Squares of 1 and -1 at random, large enough to last through a blur or a shrinking."""
        height, width = _size(shape)
        side = int(np.clip(min(height, width) // self._shrinks_by // 8, 2, 8)) * self._shrinks_by
        cells = (shape[0], height // side + 1, width // side + 1)
        signs = np.random.default_rng(0).choice(np.array([-1, 1], np.int8), cells)
        return signs.repeat(side, axis=1).repeat(side, axis=2)[:, :height, :width]

    def _picture(self, shape: Shape, sign: int) -> Array:
        return _spread(np.where(self._pattern(shape) == sign, _LIGHT, _DARK) * self._top, shape)

    def _contrast(self, shape: Shape, seed: int, result: Array | None = None) -> Array:
        """What the layer makes of the picture, less what it makes of its negative.

        That leaves the moved pattern, whatever the colours become. Noise and fills cancel out.
        """
        own = _plane(self._layer(self._picture(shape, 1), seed) if result is None else result)
        if self._repeats:
            contrast = own - _plane(self._layer(self._picture(shape, -1), seed))
        else:
            contrast = own - own.mean(axis=(1, 2), keepdims=True)
        return np.where(np.abs(contrast) > 1e-4 * np.abs(own).max(), contrast, 0)

    def _agrees(
        self, found: PixelMap, shape: Shape, contrast: Array, exactly: bool = False
    ) -> bool:
        """True if the map takes the pattern to where the layer has taken it."""
        expected = found.take(self._pattern(shape), 0)
        if expected.shape != contrast.shape:
            return False
        near, everywhere = np.ones((3, 3), np.uint8), []
        for signs, seen in zip(expected.astype(np.float32), contrast, strict=True):
            is_inner = cv2.erode(signs, near) == cv2.dilate(signs, near)
            if _wrong_share(signs[is_inner], seen[is_inner]) > _MOST_WRONG:
                return False
            everywhere.append(_wrong_share(signs, seen))
        # The edges show errors below a pixel, but a change of colour may spoil them in a sample.
        return not any(everywhere) if exactly else bool(np.median(everywhere) <= _MOST_WRONG)


def _wrong_share(signs: Array, contrast: Array) -> float:
    """The share of the clear pixels that have another sign. A layer may invert them all."""
    is_clear = np.abs(contrast) > np.abs(contrast).max(initial=0) / 2
    if not is_clear.any():
        return 0.0
    products = signs[is_clear] * contrast[is_clear]
    return float(1 - max((products > 0).mean(), (products < 0).mean()))


def _size(shape: Shape) -> tuple[int, int]:
    """The height and width of a batch of images or clips."""
    return (shape[2], shape[3]) if len(shape) == 5 else (shape[1], shape[2])


def _spread(planes: Array, shape: Shape) -> Array:
    """A batch of this shape that has the planes in all channels and frames."""
    planes = planes[..., None] if len(shape) > 3 else planes
    return np.broadcast_to(planes[:, None] if len(shape) == 5 else planes, shape).astype(np.float32)


def _plane(batch: Array) -> Array:
    """One plane for each sample: the mean of its channels and frames."""
    axes: dict[int, tuple[int, ...]] = {3: (), 4: (3,), 5: (1, 4)}
    planes: Array = batch.mean(axis=axes[batch.ndim], dtype=np.float32)
    return planes
