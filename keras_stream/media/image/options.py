"""The options that say what size, dtype and channels an image gets."""

import contextlib
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_stream._util.checks import check_choice, check_flag, check_integer, check_size
from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError
from keras_stream.media.image.decoding import ImageInfo
from keras_stream.media.image.geometry import Geometry, crop_box, pad_box, with_shorter_side
from keras_stream.media.image.limits import check_pixel_limit
from keras_stream.media.image.resizing import BLURRING, INTERPOLATIONS
from keras_stream.parts import Role

CHANNELS = {"grayscale": 1, "rgb": 3, "rgba": 4, None: None}
DTYPES = tuple(map(np.dtype, ("uint8", "uint16", "float32")))


class UsualSize(tuple[int, int]):
    """A size that the user did not choose. It gives way to `shorter_side`."""


@dataclasses.dataclass(frozen=True)
class ImageOptions:
    """How images are decoded. `ImageFolderSequence` describes each option."""

    image_size: tuple[int, int] | None = None
    color_mode: str | None = "rgb"
    interpolation: str = "bilinear"
    crop_to_aspect_ratio: bool = False
    pad_to_aspect_ratio: bool = False
    data_format: str = "channels_last"
    dtype: str | None = None
    antialias: bool = False
    reduced_decode: bool = True
    exif_transpose: bool = True
    max_pixels: int = 1 << 28
    shorter_side: int | None = None
    first_frame: bool = False

    def __post_init__(self) -> None:
        if self.image_size is not None and not isinstance(self.image_size, UsualSize):
            object.__setattr__(self, "image_size", check_size("image_size", self.image_size))
        if self.shorter_side is not None:
            side = check_integer("shorter_side", self.shorter_side, 1, "None")
            object.__setattr__(self, "shorter_side", side)
            if self.image_size or self.crop_to_aspect_ratio or self.pad_to_aspect_ratio:
                raise ArgumentError(
                    "`shorter_side` keeps the aspect ratio, so it goes with none of `image_size`, "
                    "`crop_to_aspect_ratio` and `pad_to_aspect_ratio`."
                )
        object.__setattr__(self, "interpolation", str(self.interpolation).lower())
        if self.dtype is not None:
            with contextlib.suppress(TypeError, ValueError):
                name = np.dtype(getattr(self.dtype, "name", self.dtype)).name
                object.__setattr__(self, "dtype", name)
        check_choice("dtype", self.dtype, [*(dtype.name for dtype in DTYPES), None])
        check_choice("color_mode", self.color_mode, CHANNELS)
        check_choice("interpolation", self.interpolation, INTERPOLATIONS)
        check_choice("data_format", self.data_format, ("channels_last", "channels_first"))
        check_integer("max_pixels", self.max_pixels, 1)
        for field in dataclasses.fields(self):
            if field.type is bool:
                check_flag(field.name, getattr(self, field.name))
        if self.crop_to_aspect_ratio and self.pad_to_aspect_ratio:
            raise ArgumentError(
                "Only one of `crop_to_aspect_ratio` and `pad_to_aspect_ratio` can be True."
            )

    def geometry(self, height: int, width: int) -> Geometry:
        """What these options do to an upright image of this size."""
        if self.image_size is None:
            return Geometry((height, width))
        return _fitting(
            height, width, self.image_size, self.crop_to_aspect_ratio, self.pad_to_aspect_ratio
        )

    def changed(self, changes: Mapping[str, Any]) -> "ImageOptions":
        """A copy with these changes. Each way to give a size takes the place of the other."""
        usual: dict[str, Any] = {"shorter_side": None} if "image_size" in changes else {}
        if changes.get("shorter_side") is not None:
            usual = {
                "image_size": None,
                "crop_to_aspect_ratio": False,
                "pad_to_aspect_ratio": False,
            }
        return dataclasses.replace(self, **{**usual, **changes})

    def shrinks_by_default(self, headers: Sequence[ImageInfo]) -> tuple[int, int] | None:
        """The `image_size`, if the user did not choose it and some of these images are larger."""
        size = self.image_size
        if not isinstance(size, UsualSize):
            return None
        is_larger = any(info.height > size[0] or info.width > size[1] for info in headers)
        return size if is_larger else None

    def for_size(self, height: int, width: int) -> "ImageOptions":
        """The same with an `image_size`, for an upright image of this size."""
        if self.shorter_side is None:
            return self
        return _with_size(self, with_shorter_side(height, width, self.shorter_side))

    @property
    def least_size(self) -> tuple[int, int] | None:
        """The height and width that every image has at least, if these options resize."""
        if self.shorter_side:
            return self.shorter_side, self.shorter_side
        return self.image_size

    @property
    def fixes_shape(self) -> bool:
        return self.image_size is not None and self.color_mode is not None

    @property
    def target_role(self) -> Role:
        """The role of a label that is read so. One band may be class numbers, never to blend."""
        if self.interpolation == "nearest" or self.color_mode == "grayscale":
            return Role.MASK
        return Role.IMAGE if self.color_mode else Role.UNKNOWN


@functools.lru_cache(maxsize=1024)
def _with_size(options: ImageOptions, size: tuple[int, int]) -> ImageOptions:
    check_pixel_limit(*size, 1, options.max_pixels)
    return dataclasses.replace(options, image_size=size, shorter_side=None)


IMAGE_OPTION_NAMES = tuple(field.name for field in dataclasses.fields(ImageOptions))


def mode_for(channels: tuple[int | None, ...]) -> str | None:
    """The colour mode for a declared channel count, which may be absent or unknown."""
    count = channels[0] if channels else None
    return {None: "rgb", 1: "grayscale", 3: "rgb", 4: "rgba"}.get(count)


def size_facts(
    headers: Sequence[ImageInfo], options: ImageOptions
) -> tuple[tuple[int, int] | None, tuple[int, ...]]:
    """The size that all sampled files share, if any, and the axes that vary once decoded."""
    sizes = {
        (info.width, info.height)
        if options.exif_transpose and info.orientation > 4
        else (info.height, info.width)
        for info in headers
    }
    varying = (0, 1) if len(sizes) > 1 and options.image_size is None else ()
    return sizes.pop() if len(sizes) == 1 else None, varying


@functools.lru_cache(maxsize=64)
def _fitting(height: int, width: int, size: tuple[int, int], crop: bool, pad: bool) -> Geometry:
    window = crop_box(height, width, size) if crop else None
    return Geometry((height, width), window, size, pad_box(height, width, size) if pad else None)


def fit_to_size(pixels: Array, options: ImageOptions, fill: Any = 0) -> Array:
    if pixels.shape[:2] == options.image_size and options.interpolation not in BLURRING:
        return pixels
    geometry = options.geometry(*pixels.shape[:2])
    return geometry.apply(pixels, options.interpolation, options.antialias, fill)
