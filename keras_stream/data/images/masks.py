"""Segmentation masks: class numbers, which must never be blended or rescaled."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from keras_stream._util.checks import is_integer
from keras_stream._util.dtypes import convert
from keras_stream._util.trees import Array
from keras_stream.data.images.formats import ImageInfo, decode_file
from keras_stream.data.images.geometry import turn_upright
from keras_stream.data.images.reader import ImageOptions, fit_to_size, size_facts
from keras_stream.errors import ArgumentError, DataError, Fix


def _code(colours: Array) -> Array:
    wide = colours.astype(np.int64)
    return np.asarray(wide[..., 0] << 32 | wide[..., 1] << 16 | wide[..., 2])


class ColourTable:
    """Maps RGB colours to class numbers."""

    def __init__(self, colours: Any) -> None:
        try:
            pairs = (
                colours.items()
                if isinstance(colours, Mapping)
                else ((c, n) for n, c in enumerate(colours))
            )
            keys, numbers = zip(*pairs, strict=True)
            rgb = np.array(keys)
            valid = (
                rgb.shape[1:] == (3,) and rgb.dtype.kind in "iu" and all(map(is_integer, numbers))
            )
        except (TypeError, ValueError):
            valid = False
        if not valid or len(np.unique(_code(rgb))) != len(rgb):
            raise ArgumentError(
                "`colors` must list a different (red, green, blue) for each class, or be a dict "
                f"from such colours to class numbers. Received: {colours!r:.200}."
            )
        order = np.argsort(_code(rgb))
        self.codes, self.numbers = _code(rgb)[order], np.array(numbers, np.int64)[order]

    def look_up(self, pixels: Array) -> Array:
        codes = _code(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., [0, 0, 0]])
        found = np.minimum(self.codes.searchsorted(codes), len(self.codes) - 1)
        if (unknown := self.codes[found] != codes).any():
            raise DataError(
                f"the mask has the colour {tuple(pixels[unknown][0].tolist())}, which is not in "
                "`colors`. Add it, or save masks as PNG without smoothing."
            )
        return np.asarray(self.numbers[found][..., None])


class MaskReader:
    """Decodes masks to (height, width, 1) with the geometry of the images they belong to."""

    channels = 1

    def __init__(
        self,
        options: ImageOptions,
        headers: Sequence[ImageInfo],
        colours: ColourTable | None = None,
        ignore_index: int | None = None,
    ) -> None:
        self.options = dataclasses.replace(options, interpolation="nearest")
        self.colours = colours
        self.fill = ignore_index or 0
        numbers = [self.fill, *(() if colours is None else colours.numbers.tolist())]
        small = colours is not None or all(info.dtype == np.uint8 for info in headers)
        self.dtype = np.dtype(
            np.uint8 if small and 0 <= min(numbers) <= max(numbers) < 256 else np.int32
        )
        self.usual_size, self.varying_axes = size_facts(headers, options)

    def decoding(self) -> object:
        """All that decides the numbers."""
        table = self.colours and (self.colours.codes.tolist(), self.colours.numbers.tolist())
        return "mask", self.options, self.dtype.name, self.fill, table

    def decode(self, data: bytes, notices: dict[str, str], name: Callable[[], str]) -> Array:
        return self.fit(self.decode_stored(data, notices, name))

    def decode_stored(self, data: bytes, notices: dict[str, str], name: Callable[[], str]) -> Array:
        if data.startswith(b"\xff\xd8"):
            notices.setdefault(
                "lossy mask",
                f"The mask {name()!r} is a JPEG, whose compression invents class numbers along "
                "edges. Save masks as PNG, or threshold them in `transform`.",
            )
        decoded = decode_file(data, self.options.max_pixels, keep_indices=self.colours is None)
        orientation = decoded.orientation if self.options.exif_transpose else 1
        return turn_upright(decoded.pixels, orientation)

    def fit(self, pixels: Array) -> Array:
        padded = self.options.pad_to_aspect_ratio
        if not padded:  # Nearest neighbour picks pixels, so the small mask needs less work.
            pixels = fit_to_size(pixels, self.options)
        if self.colours is not None:
            pixels = self.colours.look_up(pixels)
        elif pixels.shape[2] >= 3 and (pixels[..., 1:3] != pixels[..., :1]).any():
            raise DataError(
                "the mask is in colour, so it holds no class numbers.",
                Fix("colors", "[(red, green, blue), ...]", "with the colour of each class"),
            )
        try:
            numbers = convert(pixels[..., :1], self.dtype)
        except DataError as error:
            raise DataError(
                f"{error}, the type of the other masks. Save all masks alike."
            ) from None
        return fit_to_size(numbers, self.options, self.fill) if padded else numbers
