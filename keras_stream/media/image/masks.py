"""Segmentation masks: class numbers, which must never be blended or rescaled."""

import copy
import dataclasses
import io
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
    SEVERAL,
    STRETCHED,
    UNNAMED_BANDS,
    DecodedImage,
    ImageInfo,
    decode_file,
    is_lossy,
)
from keras_stream.media.image.options import ImageOptions, fit_to_size, size_facts
from keras_stream.media.image.palettes import RENUMBERED, disagreement
from keras_stream.media.image.signatures import format_of
from keras_stream.media.image.tiff import Tiff
from keras_stream.parts import NO_CLASS

_MOST_CLASSES = 32
"""A mask with no higher value holds class numbers, and one with a higher may be a picture."""
_MOST_NOISE = 3
"""What lossy compression makes of a mask of 0 and 1."""
_RINGING = 1 / 8
"""The share of white that lossy compression puts beside an edge."""
_DIM = 192
"""A lossy mask with no value this high was not drawn in white."""
_USE_ALPHA = Fix("colors", "lambda rgba: rgba[..., 3] > 0", "or the like, to use the alpha")
_AS_STORED = Fix("colors", "lambda rgba: rgba[..., 0]", "if it was saved without loss")
_USE_COLOURS = Fix("colors", "[(red, green, blue), ...]", "with the colour of each class")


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
        self.keeps_numbers = colours is None and threshold is None
        self.headers = headers
        self._use(dataclasses.replace(options, interpolation="nearest"))

    def _use(self, options: ImageOptions) -> None:
        self.options = options
        if self.keeps_numbers and (kind := disagreement(info.palette for info in self.headers)):
            raise _renumbered("The masks have different palettes, as if their colours were", kind)
        numbers = [self.void if options.pad_to_aspect_ratio else self._ignore_index or 0]
        if self.colours is not None:
            numbers += self.colours.numbers.tolist()
        is_small = not self.keeps_numbers or all(info.dtype == np.uint8 for info in self.headers)
        fits_a_byte = is_small and 0 <= min(numbers) <= max(numbers) < 256
        self.dtype = np.dtype(np.uint8 if fits_a_byte else np.int32)
        self.usual_size, self.varying_axes = size_facts(self.headers, options)

    def with_options(self, changes: Mapping[str, Any]) -> Self:
        reader = copy.copy(self)
        reader._use(self.options.changed({**changes, "interpolation": "nearest"}))
        return reader

    def decoding(self) -> object:
        """All that decides the numbers. The second item rises when we decode differently."""
        table = self.colours and self.colours.decoding()
        return "mask", 2, self.options, self.dtype.name, self.void, table, self._threshold

    def job_for(self, data: bytes | DecodedImage) -> Any:
        return data

    def decode_upright(
        self, data: bytes | DecodedImage, notices: dict[str, str], name: Callable[[], str]
    ) -> DecodedImage:
        """The pixels that `fit` takes. It refuses a file whose classes would not come out whole."""
        if isinstance(data, DecodedImage):
            self.check(data, lambda: False, notices, name)
            return data
        decoded = decode_file(data, self.options.max_pixels, keep_indices=self.keeps_numbers)
        if self.options.exif_transpose:
            decoded = decoded.upright()
        is_tiff_by_colour = not self.keeps_numbers and format_of(data) == "TIFF"
        if is_tiff_by_colour and Tiff(io.BytesIO(data)).shows_true_as_black:
            decoded = decoded._replace(pixels=~decoded.pixels)
        self.check(decoded, lambda: is_lossy(data), notices, name)
        return decoded

    def judges_values(self, bands: int) -> bool:
        """True if `check` looks at which pixel values a mask with so many bands has."""
        is_by_rule = isinstance(self.colours, ColourRule)
        return not is_by_rule and (self._threshold is not None or bands in (2, 4))

    def check(
        self,
        decoded: DecodedImage,
        has_loss: Callable[[], bool | None],
        notices: dict[str, str],
        name: Callable[[], str],
    ) -> None:
        pixels = decoded.pixels
        decoded.check_is_single(self.options.first_frame)
        if kind := decoded.remarks.get(RENUMBERED):
            raise _renumbered("the mask is a GIF whose colours may have been", kind)
        decoded.tell(notices, name, SEVERAL, STRETCHED, FOURTH_BAND, UNNAMED_BANDS, "nodata")
        if isinstance(self.colours, ColourRule):
            return
        if not decoded.colour_bands:
            raise DataError(f"the mask has {pixels.shape[2]} bands; expected one, or colours.")
        _check_alpha(pixels, may_be_soft=self._threshold is not None)
        lossy = has_loss()
        if self._threshold is not None:
            self._check_threshold(_apart(pixels)[0], self._threshold, lossy)
        elif lossy is not False:
            raise _lossy(
                lossy,
                "which invents classes along its edges. Save masks as PNG.",
                Fix("mask_threshold", "127", "if they are black and white"),
            )

    def _check_threshold(self, colour: Array, threshold: float, lossy: bool | None) -> None:
        is_exact = lossy is False
        top = colour.max()
        option = f"`mask_threshold={threshold}`"
        ignored = self._ignored_level(colour.dtype)
        if ignored is not None:
            if not is_exact:
                raise _lossy(
                    lossy,
                    f"so its pixels of `ignore_index={ignored}` cannot be told from the rest. Save "
                    "masks as PNG.",
                )
            top = colour.max(initial=0, where=colour != ignored)
        elif top == self._ignore_index and top > 1 and is_exact:
            self._check_white_is_a_class(colour, top)
        if not is_exact and 0 < top <= _MOST_NOISE:
            raise _lossy(
                lossy,
                f"and only values up to {top}, which no `mask_threshold` tells from noise. Save "
                "masks as PNG, or with white for the class.",
            )
        if not is_exact and threshold < _RINGING * top:
            raise _lossy(
                lossy,
                f"whose noise {option} would count as a class.",
                Fix("mask_threshold", str(top // 2)),
            )
        if not is_exact and 0 < top < _DIM and colour.dtype == np.uint8:
            top = np.median(colour[colour > top // 2])  # Noise alone may pass the threshold.
        is_probability = colour.dtype.kind == "f" and threshold < 1
        if 0 < top <= threshold and not is_probability:
            lower = "0" if is_exact and top <= _MOST_CLASSES else str(int(top) // 2)
            by_rule = f"lambda rgba: rgba[..., :3].max(axis=2) > {threshold}"
            raise DataError(
                f"the mask is drawn in values up to {top:g}, so {option} leaves it empty. Leave "
                "that out for masks of class numbers.",
                Fix("mask_threshold", lower, "to make 1 of all above that"),
                Fix("colors", by_rule, "in its place if such a mask is meant to be empty"),
            )

    def _ignored_level(self, dtype: np.dtype[Any]) -> int | None:
        """The stored value that the threshold passes over. White is a class if that is bright."""
        ignored, threshold = self._ignore_index, self._threshold
        if ignored is None or threshold is None or ignored in (0, 1):
            return None
        if dtype.kind != "u":
            return ignored
        white = np.iinfo(dtype).max
        is_the_class = ignored in (255, white) and threshold >= _MOST_CLASSES
        return ignored if 0 < ignored <= white and not is_the_class else None

    def _check_white_is_a_class(self, colour: Array, white: int) -> None:
        if colour[colour != white].any():
            raise DataError(
                f"the mask has {white} among other values than 0, and that may be the class above "
                f"`mask_threshold={self._threshold}` or `ignore_index`.",
                Fix("ignore_index", "-1", "if it is the class"),
                Fix("mask_threshold", "0", "if it is to be ignored"),
            )

    def fit(self, pixels: Array, image_size: tuple[int, ...] | None = None) -> Array:
        """The class numbers of a mask, in the size that its image of `image_size` gets."""
        options = self.options.for_size(*(image_size or pixels.shape[:2]))
        padded = options.pad_to_aspect_ratio
        if not padded:  # Nearest neighbour picks pixels, so the small mask needs less work.
            pixels = fit_to_size(pixels, options)
        if self.colours is not None:
            pixels = self.colours.look_up(pixels)
        elif self._threshold is not None:
            colour = _apart(pixels)[0]
            pixels = colour.max(axis=2, keepdims=True) > self._threshold
            if (ignored := self._ignored_level(colour.dtype)) is not None:
                pixels = np.where((colour == ignored).all(axis=2, keepdims=True), ignored, pixels)
        elif pixels.shape[2] >= 3 and (pixels[..., 1:3] != pixels[..., :1]).any():
            raise DataError("the mask is in colour, so it holds no class numbers.", _USE_COLOURS)
        try:
            numbers = convert(pixels[..., :1], self.dtype)
        except DataError as error:
            raise DataError(
                f"{error}, the type of the other masks. Save all masks alike."
            ) from None
        return fit_to_size(numbers, options, self.void) if padded else numbers


def _lossy(is_known: bool | None, harm: str, *fixes: Fix) -> DataError:
    if is_known:
        return DataError(f"the mask has a lossy compression, {harm}", *fixes)
    return DataError(f"the mask may have a lossy compression, {harm}", *fixes, _AS_STORED)


def _renumbered(finding: str, kind_of_palette: str) -> DataError:
    by_grey = Fix("colors", "lambda rgba: rgba[..., 0]", "if the grey values are the classes")
    return DataError(
        f"{finding} numbered anew in saving, so that a class has another number in each file.",
        *([by_grey] if kind_of_palette == "grey" else []),
        _USE_COLOURS,
    )


def _check_alpha(pixels: Array, may_be_soft: bool) -> None:
    """Refuse a mask in which some colour comes with two alphas, but for the edges of a soft one."""
    colour, alpha = _apart(pixels)
    if alpha is None or (least := alpha.min()) == alpha.max():
        return
    if (colour == colour[0, 0]).all():
        raise DataError(
            "the mask has one colour, and its shapes are in the alpha channel.", _USE_ALPHA
        )
    # Only a pixel that differs from the one before it can bring something new.
    flat = pixels.reshape(-1, pixels.shape[2])
    starts = np.flatnonzero(flat[1:] != flat[:-1]) // flat.shape[1] + 1
    colour, alpha = _apart(flat[None, np.append(starts, 0)])
    assert alpha is not None
    codes = _code(np.broadcast_to(colour, (*alpha.shape, 3))).ravel()
    order = codes.argsort()
    levels = (alpha > least if may_be_soft else alpha).ravel()[order]
    if ((np.diff(codes[order]) == 0) & (levels[1:] != levels[:-1])).any():
        raise DataError("the mask has pixels that differ only in alpha.", _USE_ALPHA)
