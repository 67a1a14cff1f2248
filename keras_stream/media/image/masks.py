"""Segmentation masks: class numbers, which must never be blended or rescaled."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from keras_stream._util.checks import is_integer, is_real
from keras_stream._util.digest import digest_of
from keras_stream._util.dtypes import convert
from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError, DataError, Fix
from keras_stream.media.image.decoding import (
    FOURTH_BAND,
    LOSSY,
    STRETCHED,
    ImageInfo,
    decode_file,
    sniff,
)
from keras_stream.media.image.options import ImageOptions, fit_to_size, size_facts
from keras_stream.parts import NO_CLASS


def _code(colours: Array) -> Array:
    """One number for each RGB colour."""
    wide = colours.astype(np.int64)
    return np.asarray(wide[..., 0] << 32 | wide[..., 1] << 16 | wide[..., 2])


class ColourTable:
    """Maps RGB colours to class numbers."""

    def __init__(self, colours: Any) -> None:
        try:
            rgb = np.array(list(colours))
            numbers = list(colours.values() if isinstance(colours, Mapping) else range(len(rgb)))
            are_colours = rgb.shape[1:] == (3,) and rgb.dtype.kind in "iu"
            valid = are_colours and all(map(is_integer, numbers))
        except (TypeError, ValueError):
            valid = False
        if not valid or len(np.unique(_code(rgb))) != len(rgb):
            raise ArgumentError(
                "`colors` must list a different (red, green, blue) for each class, or be a dict "
                f"from such colours to class numbers, or a function. Received: {colours!r:.200}."
            )
        order = np.argsort(_code(rgb))
        self.codes = _code(rgb)[order]
        self.numbers = np.array(numbers, np.int64)[order]

    def decoding(self) -> object:
        return self.codes.tolist(), self.numbers.tolist()

    def look_up(self, pixels: Array) -> Array:
        codes = _code(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., [0, 0, 0]])
        found = np.minimum(self.codes.searchsorted(codes), len(self.codes) - 1)
        if (unknown := self.codes[found] != codes).any():
            raise DataError(
                f"the mask has the colour {tuple(pixels[unknown][0].tolist())}, which is not in "
                "`colors`. Add it, or save masks as PNG without smoothing."
            )
        return np.asarray(self.numbers[found][..., None])


class ColourRule:
    """A user's function from (red, green, blue, alpha) pixels to class numbers."""

    numbers = np.array([np.iinfo(np.int32).max])
    """The largest class number to expect, since a function may give any."""

    def __init__(self, function: Callable[[Array], Any]) -> None:
        self._function = function

    def decoding(self) -> object:
        return digest_of(self._function)

    def look_up(self, pixels: Array) -> Array:
        rgba = np.full((*pixels.shape[:2], 4), 255, np.int32)
        colour, alpha = _apart(pixels)
        rgba[..., :3] = colour
        if alpha is not None:
            rgba[..., 3] = alpha
        numbers = np.atleast_3d(self._function(rgba))
        if numbers.shape != (*pixels.shape[:2], 1) or numbers.dtype.kind not in "biu":
            raise ArgumentError(
                f"`colors` must return an integer for each pixel. For pixels of shape {rgba.shape} "
                f"it returned {numbers.dtype} {numbers.shape}."
            )
        return numbers


def _apart(pixels: Array) -> tuple[Array, Array | None]:
    """The grey or colour, and the alpha."""
    if pixels.shape[2] in (2, 4):
        return pixels[..., :-1], pixels[..., -1]
    return pixels[..., :3], None


class MaskReader:
    """Decodes masks to (height, width, 1) with the geometry of the images they belong to."""

    channels = 1

    def __init__(
        self,
        options: ImageOptions,
        headers: Sequence[ImageInfo],
        colours: Any = None,
        ignore_index: int | None = None,
        threshold: float | None = None,
    ) -> None:
        if ignore_index is not None and not is_integer(ignore_index):
            raise ArgumentError(f"`ignore_index` must be an integer. Received: {ignore_index!r}.")
        if threshold is not None and (colours is not None or not is_real(threshold)):
            raise ArgumentError(
                "`mask_threshold` must be a number, and does not go with `colors`. "
                f"Received: mask_threshold={threshold!r}."
            )
        self.colours: ColourTable | ColourRule | None = None
        if colours is not None:
            self.colours = ColourRule(colours) if callable(colours) else ColourTable(colours)
        self._ignore_index = ignore_index
        self._threshold = threshold
        self.void = NO_CLASS if ignore_index is None else ignore_index
        """The number of the pixels that belong to no class, such as those of bars."""
        self._keeps_numbers = colours is None and threshold is None
        self.headers = headers
        self._use(dataclasses.replace(options, interpolation="nearest"))

    def _use(self, options: ImageOptions) -> None:
        self.options = options
        numbers = [self.void if options.pad_to_aspect_ratio else self._ignore_index or 0]
        if self.colours is not None:
            numbers += self.colours.numbers.tolist()
        is_small = not self._keeps_numbers or all(info.dtype == np.uint8 for info in self.headers)
        fits_a_byte = is_small and 0 <= min(numbers) <= max(numbers) < 256
        self.dtype = np.dtype(np.uint8 if fits_a_byte else np.int32)
        self.usual_size, self.varying_axes = size_facts(self.headers, options)

    def with_options(self, changes: Mapping[str, Any]) -> Self:
        reader = copy.copy(self)
        reader._use(self.options.changed({**changes, "interpolation": "nearest"}))
        return reader

    def decoding(self) -> object:
        """All that decides the numbers."""
        table = self.colours and self.colours.decoding()
        return "mask", self.options, self.dtype.name, self.void, table, self._threshold

    def job_for(self, data: bytes) -> Any:
        return data

    def decode(self, data: bytes, notices: dict[str, str], name: Callable[[], str]) -> Array:
        return self.fit(self.decode_stored(data, notices, name))

    def decode_stored(self, data: bytes, notices: dict[str, str], name: Callable[[], str]) -> Array:
        decoded = decode_file(data, self.options.max_pixels, keep_indices=self._keeps_numbers)
        pixels = (decoded.upright() if self.options.exif_transpose else decoded).pixels
        decoded.tell(notices, name, LOSSY, STRETCHED, FOURTH_BAND, "nodata")
        if not (decoded.colour_bands or isinstance(self.colours, ColourRule)):
            raise DataError(f"the mask has {pixels.shape[2]} bands; expected one, or colours.")
        problem = None
        if kind := decoded.remarks.get(LOSSY):
            problem = (
                f"is a {kind}, whose compression invents class numbers along edges. Save masks as "
                "PNG, or pass `mask_threshold` if there are two classes."
            )
        elif not isinstance(self.colours, ColourRule) and _needs_alpha(pixels):
            problem = (
                "has pixels that differ only in alpha, which is not read. To use it, pass a "
                "function such as `colors=lambda rgba: rgba[..., 3] > 0`."
            )
        elif self._threshold is not None:
            problem = self._doubt_threshold(_apart(pixels)[0], sniff(data) in ("JPEG", "WebP"))
        if problem:
            notices.setdefault(f"mask {problem[:12]}", f"The mask {name()!r} {problem}")
        return pixels

    def _doubt_threshold(self, colour: Array, may_be_noisy: bool) -> str | None:
        top = colour.max()
        option = f"`mask_threshold={self._threshold}`"
        if 0 < top <= self._threshold and not (may_be_noisy and top > 1):
            return f"has only values up to {top}, so {option} leaves it empty."
        ignored = self._ignore_index
        if ignored and (colour == ignored).any() and colour[colour != ignored].any():
            return f"has pixels of `ignore_index`, which {option} turns into 0 or 1 like the rest."
        return None

    def fit(self, pixels: Array, image_size: tuple[int, ...] | None = None) -> Array:
        """The class numbers of a mask, in the size that its image of `image_size` gets."""
        options = self.options.for_size(*(image_size or pixels.shape[:2]))
        padded = options.pad_to_aspect_ratio
        if not padded:  # Nearest neighbour picks pixels, so the small mask needs less work.
            pixels = fit_to_size(pixels, options)
        if self.colours is not None:
            pixels = self.colours.look_up(pixels)
        elif self._threshold is not None:
            pixels = _apart(pixels)[0].max(axis=2, keepdims=True) > self._threshold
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
        return fit_to_size(numbers, options, self.void) if padded else numbers


def _needs_alpha(pixels: Array) -> bool:
    """Whether some colour comes with two alphas. Raises if it is the only colour."""
    colour, alpha = _apart(pixels)
    if alpha is None:
        return False
    clearest = alpha == alpha.min()
    if clearest.all():
        return False
    if (colour == colour[0, 0]).all():
        raise DataError(
            "the mask has one colour, and its shapes are in the alpha channel.",
            Fix("colors", "lambda rgba: rgba[..., 3] > 0", "to SegmentationSequence"),
        )
    codes = _code(np.broadcast_to(colour, (*alpha.shape, 3)))
    return bool(np.isin(codes[~clearest], np.unique(codes[clearest])).any())
