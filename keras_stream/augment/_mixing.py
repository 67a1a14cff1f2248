"""Steps for `batch_augment` that mix each sample with the one before it in its batch."""

import abc
import math
from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np

from keras_stream._util.checks import check_integer, is_real
from keras_stream._util.trees import Array, TreePath, spell_path
from keras_stream.augment._arguments import as_call, check_probability
from keras_stream.augment._batch_parts import BatchParts, first_image, mixable, sort_parts
from keras_stream.errors import ArgumentError, DataError
from keras_stream.loader.worker.batch_steps import Arrays, BatchOperation
from keras_stream.parts import Part

_OPENCV_DTYPES = frozenset(map(np.dtype, ["u1", "i1", "u2", "i2", "f4", "f8"]))


class _Mixing(BatchOperation):
    """Mixes the pictures in its own way, and all other parts by the share that each has kept."""

    mixes_labels = True

    def __init__(self, p: float, num_classes: int | None) -> None:
        self.p = check_probability(p)
        if num_classes is not None:
            self.num_classes = check_integer("num_classes", num_classes, 2, "None")

    @abc.abstractmethod
    def _check(self, found: BatchParts, image: Array | None) -> None:
        """Refuse a batch that it cannot mix, whatever is drawn."""

    @abc.abstractmethod
    def _mix(self, found: BatchParts, image: Any, rng: np.random.Generator) -> float:
        """Mix the pictures in place, and return the share that each keeps of itself."""

    def apply(
        self,
        arrays: Arrays,
        parts: Mapping[TreePath, Part],
        rng: np.random.Generator,
        is_mixed: bool = False,
    ) -> None:
        name = type(self).__name__
        first = first_image(arrays, parts)
        found = sort_parts(arrays, parts, name, first, is_mixed)
        if found.refusal:
            raise found.refusal
        image = None if first is None else arrays[first]
        if found.points:
            raise ArgumentError(
                f"{name} mixes samples, but cannot mix the boxes or keypoints in "
                f"{spell_path(next(iter(found.points)))}. Leave this step out."
            )
        self._check(found, image)
        rows = {
            path: mixable(path, leaf, parts.get(path, Part()), name)
            for path, leaf in found.others.items()
        }
        arrays.update(rows)  # Batches that are not mixed have the same dtypes.
        if rng.random() < self.p and len(next(iter(arrays.values()))) > 1:
            share = self._mix(found, image, rng)
            for path, leaf in rows.items():
                arrays[path] = share * leaf + (1 - share) * np.roll(leaf, 1, axis=0)

    def __repr__(self) -> str:
        return as_call(self)


class MixUp(_Mixing):
    """Blends each sample with another of its batch, and their labels alike. For `batch_augment`.

    One share is drawn for each batch, as in torchvision. Images keep their dtype. Class numbers
    become one-hot rows, in validation views too. Target images, float inputs, float labels and
    weights are blended; masks, boxes, keypoints, text and padded parts are refused.

    Args:
        alpha: The share is drawn from Beta(alpha, alpha). With 1, all shares are equally likely;
            with 0.2, most samples stay close to one of the two.
        p: The probability that a batch is mixed.
        num_classes: The width of the one-hot rows. By default it is found from the data.

    Example:

    ```python
    seq = ks.ImageFolderSequence("photos", image_size=32, batch_augment=ks.augment.MixUp(0.2))
    ```
    """

    def __init__(
        self, alpha: float = 1.0, *, p: float = 1.0, num_classes: int | None = None
    ) -> None:
        self.alpha = _checked_alpha("alpha", alpha)
        super().__init__(p, num_classes)

    def _check(self, found: BatchParts, image: Array | None) -> None:
        booleans = [path for path, leaf in found.images.items() if leaf.dtype == bool]
        if masks := [*found.masks, *booleans]:
            raise ArgumentError(
                f"MixUp cannot blend the mask {spell_path(masks[0])}. Use CutMix, or declare it "
                'as an "image" in `roles` if its values may be blended.'
            )

    def _mix(self, found: BatchParts, image: Any, rng: np.random.Generator) -> float:
        share = float(rng.beta(self.alpha, self.alpha))
        for images in found.images.values():
            _blend_with_previous(images, share)
        return share


class CutMix(_Mixing):
    """Pastes a rectangle of another image of the batch into each image. For `batch_augment`.

    One rectangle is drawn for each batch, as in torchvision, and serves all frames of a clip.
    Masks, target images and pixel weights get the same rectangle. Labels and all other parts are
    mixed by its area, as `MixUp` describes.

    Args:
        alpha: The rectangle's share of the area is drawn from Beta(alpha, alpha), before the
            edges of the image cut it.
        p: The probability that a batch is mixed.
        num_classes: The width of the one-hot rows. By default it is found from the data.

    Example:

    ```python
    seq = ks.ImageFolderSequence("photos", image_size=32, batch_augment=ks.augment.CutMix())
    ```
    """

    def __init__(
        self, alpha: float = 1.0, *, p: float = 1.0, num_classes: int | None = None
    ) -> None:
        self.alpha = _checked_alpha("alpha", alpha)
        super().__init__(p, num_classes)

    def _check(self, found: BatchParts, image: Array | None) -> None:
        if image is None:
            raise ArgumentError(
                "CutMix needs images of shape (batch, height, width, channels), but x has none. "
                "Use MixUp for other inputs."
            )
        height, width = _planes(image, image).shape[2:4]
        for path, leaf in (found.images | found.masks).items():
            size = _planes(leaf, image).shape[2:4]
            zoom = size[0] // height
            if size != (zoom * height, zoom * width):
                raise DataError(
                    f"CutMix needs {spell_path(path)} in the size of the images, "
                    f"{(height, width)}, or a whole multiple of it. Found {size}."
                )

    def _mix(self, found: BatchParts, image: Any, rng: np.random.Generator) -> float:
        height, width = _planes(image, image).shape[2:4]
        half = math.sqrt(1 - rng.beta(self.alpha, self.alpha)) / 2
        (top, bottom), (left, right) = _span(height, half, rng), _span(width, half, rng)
        for leaf in (found.images | found.masks).values():
            planes = _planes(leaf, image)
            zoom = planes.shape[2] // height
            _take_from_previous(
                planes[:, :, top * zoom : bottom * zoom, left * zoom : right * zoom]
            )
        return float(1 - (bottom - top) * (right - left) / (height * width))


class MixUpOrCutMix(_Mixing):
    """Chooses `MixUp` or `CutMix` anew for each batch, as ImageNet recipes do. For `batch_augment`.

    Args:
        mixup_alpha: The `alpha` of `MixUp`.
        cutmix_alpha: The `alpha` of `CutMix`.
        p: The probability that a batch is mixed.
        cutmix_p: The probability that a mixed batch gets `CutMix`.
        num_classes: The width of the one-hot rows. By default it is found from the data.

    Example:

    ```python
    mixing = ks.augment.MixUpOrCutMix(mixup_alpha=0.2, cutmix_alpha=1.0)
    seq = ks.ImageFolderSequence("photos", image_size=32, batch_augment=mixing)
    ```
    """

    def __init__(
        self,
        mixup_alpha: float = 1.0,
        cutmix_alpha: float = 1.0,
        *,
        p: float = 1.0,
        cutmix_p: float = 0.5,
        num_classes: int | None = None,
    ) -> None:
        self.mixup_alpha = _checked_alpha("mixup_alpha", mixup_alpha)
        self.cutmix_alpha = _checked_alpha("cutmix_alpha", cutmix_alpha)
        self.cutmix_p = check_probability(cutmix_p, "cutmix_p")
        self._mixup, self._cutmix = MixUp(mixup_alpha), CutMix(cutmix_alpha)
        super().__init__(p, num_classes)

    def _check(self, found: BatchParts, image: Array | None) -> None:
        self._mixup._check(found, image)
        self._cutmix._check(found, image)

    def _mix(self, found: BatchParts, image: Any, rng: np.random.Generator) -> float:
        chosen = self._cutmix if rng.random() < self.cutmix_p else self._mixup
        return chosen._mix(found, image, rng)


def _checked_alpha(name: str, value: Any) -> float:
    if not (is_real(value) and 0 < value < math.inf):
        raise ArgumentError(f"`{name}` must be a number above 0. Received: {name}={value!r}.")
    return float(value)


def _span(length: int, half: float, rng: np.random.Generator) -> tuple[int, int]:
    """The start and end of a stretch around a random pixel. `half` is a share of `length`."""
    centre, reach = int(rng.integers(length)), int(half * length)
    return max(centre - reach, 0), min(centre + reach, length)


def _planes(leaf: Array, image: Array) -> Array:
    """A view whose first axes are the batch, the frames, the height and the width."""
    is_clip = leaf.ndim == 5 or (image.ndim == 5 and leaf.shape == image.shape[:4])
    return leaf if is_clip else leaf[:, None]


def _blend_with_previous(images: Array, share: float) -> None:
    """Blend in place. From the last image to the first, each partner is still unchanged."""
    rows = images.reshape(len(images), 1, -1)
    last = rows[-1].copy()
    for number in reversed(range(len(rows))):
        own, other = rows[number], rows[number - 1] if number else last
        if own.dtype in _OPENCV_DTYPES:
            cv2.addWeighted(own, share, other, 1 - share, 0, dst=own)
        else:
            blend = share * own.astype(np.float64) + (1 - share) * other.astype(np.float64)
            own[...] = np.rint(blend) if own.dtype.kind in "iu" else blend


def _take_from_previous(patches: Array) -> None:
    last = patches[-1].copy()
    for number in reversed(range(1, len(patches))):
        patches[number] = patches[number - 1]
    patches[0] = last
