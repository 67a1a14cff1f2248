"""Images whose targets are other images: masks, or pictures."""

import contextlib
import operator
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from keras_stream._util.signatures import Signature
from keras_stream._util.trees import Array, Tree, TreePath
from keras_stream.errors import ArgumentError, DataError, MissingFileError
from keras_stream.media.image.files import sample_headers
from keras_stream.media.image.masks import MaskReader
from keras_stream.media.image.options import ImageOptions
from keras_stream.media.image.overlay import Overlay, has_same_aspect
from keras_stream.media.image.reader import LIBRARIES, ImageReader
from keras_stream.media.image.together import PendingImages
from keras_stream.parts import NO_CLASS, Part, Role, Y
from keras_stream.source import SIZE_OPTIONS, Allocate, Axes, ReadContext, Sample
from keras_stream.sources.images.source import ImageSource
from keras_stream.storage.paths import PathTable


class PairSource(ImageSource):
    """A source of images, each with a target image."""

    is_turn_chosen = False
    """True if the user has passed `exif_transpose`, and so said how the targets were drawn."""

    def __init__(
        self,
        paths: PathTable,
        targets: PathTable,
        options: ImageOptions,
        target_reader: ImageReader | MaskReader,
        weights: Array | None = None,
        target_options: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(paths, options, weights=weights)
        self.targets = targets
        self._own_to_target = set(target_options or ())
        self._tables.append(targets)
        self._use_for_targets(target_reader)

    def _use_for_targets(self, reader: ImageReader | MaskReader) -> None:
        self._target_reader = reader
        self.has_plain = False
        self.fixed_shapes &= reader.options.fixes_shape
        role = Role.MASK if isinstance(reader, MaskReader) else reader.options.target_role
        channels_first = self.parts[self._main].channels_first
        self.parts[Y] = self.parts.get(Y, Part())._replace(
            role=role, varying=reader.varying_axes, channels_first=channels_first
        )

    def with_decoding(self, changes: Mapping[str, Any]) -> Self:
        if SIZE_OPTIONS & changes.keys() and SIZE_OPTIONS & self._own_to_target:
            raise ArgumentError(
                "The targets have a size of their own in `target_options`, so a view cannot change "
                "that of the inputs. Make a new sequence."
            )
        source = super().with_decoding(changes)
        source.is_turn_chosen |= "exif_transpose" in changes
        shared = {name: value for name, value in changes.items() if name not in self._own_to_target}
        source._use_for_targets(self._target_reader.with_options(shared))
        return source

    def image_options(self) -> Mapping[TreePath, ImageOptions]:
        return {**super().image_options(), Y: self._target_reader.options}

    def _decoding(self) -> tuple[object, object]:
        readers = self.reader.decoding(), self._target_reader.decoding()
        return (*readers, self.is_turn_chosen), LIBRARIES

    def raw(self, index: int) -> Sample:
        file = self.paths.read(index)
        with self._naming_target(index):
            return self.assemble(index, (file, self.targets.read(index)))

    def begin(self, index: int) -> PendingImages:
        file = self.reader.job_for(self.paths.read(index))
        with self._naming_target(index):
            target_file = self._target_reader.job_for(self.targets.read(index))

        def finish(reading: ReadContext) -> Tree:
            decoded = self.reader.decode_upright(file)
            overlay = Overlay(self.reader.options.exif_transpose, self.is_turn_chosen)
            overlay.start_from(file, decoded)
            with self._naming_target(index):
                target = self._decode_target(index, target_file, overlay, reading)
            return self._fitted(index, decoded, reading), target

        return PendingImages([file, target_file], finish).shaped(self.reader.options, file)

    @contextlib.contextmanager
    def _naming_target(self, index: int) -> Iterator[None]:
        try:
            yield
        except (DataError, MissingFileError) as error:
            raise error.within(f"its target {self.targets[index]!r}: ") from None

    def _decode_target(
        self, index: int, file: Any, overlay: Overlay, reading: ReadContext
    ) -> Array:
        reader = self._target_reader
        assert isinstance(reader, ImageReader)
        target = reader.decode_upright(file)
        if "exif_transpose" not in self._own_to_target:
            target = overlay.turned(target, "the target")
        return reader.fit(target, reading.notices, lambda: self.targets[index])

    def assemble(self, index: int | Array, loaded: Tree) -> Sample:
        x, _, weight = super().assemble(index, loaded[0])
        return x, loaded[1], weight


class SegmentationSource(PairSource):
    """A source of images, each with a mask and perhaps a weight for each pixel."""

    def __init__(
        self,
        paths: PathTable,
        masks: PathTable,
        options: ImageOptions,
        colours: Any = None,
        class_weight: Any = None,
        ignore_index: int | None = None,
        threshold: float | None = None,
    ) -> None:
        reader = MaskReader(options, sample_headers(masks), colours, ignore_index, threshold)
        super().__init__(paths, masks, options, reader)
        self.parts[Y] = self.parts[Y]._replace(
            pad_value=ignore_index, usual_pad_value=0, void=reader.void
        )
        self._numbering = [reader.colours and reader.colours.decoding(), threshold, ignore_index]
        self._pixel_weights = weights_by_class(class_weight, ignore_index)

    def _decode_target(
        self, index: int, file: Any, overlay: Overlay, reading: ReadContext
    ) -> Array:
        reader = self._target_reader
        assert isinstance(reader, MaskReader)
        mask = reader.decode_upright(file, reading.notices, lambda: self.targets[index])
        mask = overlay.turned(mask, "the mask")
        (height, width), size = mask.size, overlay.size
        is_resized = self.reader.options.least_size is not None
        if mask.size != size and not (is_resized and has_same_aspect(mask.size, size)):
            raise DataError(
                f"the mask is {height} x {width}, which does not fit the image's {size[0]} x "
                f"{size[1]}. If the photo was turned or cropped after it was labelled, do the same "
                "to the mask."
            )
        return reader.fit(mask.pixels, size)

    def signature(self) -> Signature:
        return {**super().signature(), "mask classes": self._numbering}

    def finishing(self) -> object:
        return self._pixel_weights or None

    def finish(self, batch: Sample, allocate: Allocate) -> Sample:
        """Add the weights of the pixels. They are made last, to follow whatever moved the mask."""
        x, masks, weights = batch
        if self._pixel_weights:
            numbers = masks
            if getattr(masks, "ndim", 0) == 4:
                numbers = np.moveaxis(masks, 1, -1) if self.parts[Y].channels_first else masks
            weights = pixel_weights(numbers, 2, self._pixel_weights, allocate)
        return x, masks, weights

    def finished_axes(self, axes: Axes) -> Axes:
        of_weights = axes.get(Y, ())
        if self.parts[Y].channels_first:  # The weights lack the axis of the channels.
            of_weights = tuple(axis - 1 for axis in of_weights if axis >= 1)
        return {**axes, (2,): of_weights}


def weights_by_class(class_weight: Any, ignore_index: int | None) -> dict[int, float]:
    """The weight of each number in a mask, if batches are to have weights."""
    weights = _as_class_weights(class_weight)
    if weights or ignore_index is not None:
        weights[NO_CLASS if ignore_index is None else ignore_index] = 0.0
    return weights


def pixel_weights(masks: Any, axes: int, by_class: dict[int, float], allocate: Allocate) -> Array:
    """The weights for a batch of masks with so many `axes` before their one channel."""
    if not isinstance(masks, np.ndarray) or masks.shape[axes + 1 :] not in ((), (1,)):
        raise ArgumentError(
            "`class_weight` and `ignore_index` need masks of class numbers, but `transform` or "
            "`augment` changed them. Return the weights from that function instead."
        )
    numbers = masks.reshape(masks.shape[: axes + 1])
    weights = allocate(numbers.shape, np.dtype(np.float32))
    weights.fill(1)
    for number, weight in by_class.items():
        np.putmask(weights, numbers == number, weight)
    return weights


def _as_class_weights(weights: Any) -> dict[int, float]:
    if weights is None:
        return {}
    try:
        pairs = weights.items() if isinstance(weights, Mapping) else enumerate(weights)
        checked = {operator.index(number): float(weight) for number, weight in pairs}
        if all(0 <= weight < np.inf for weight in checked.values()):
            return checked
    except (TypeError, ValueError):
        pass
    raise ArgumentError(
        "`class_weight` must be a list of weights, or a dict from class numbers to weights, none "
        f"negative. Received: {weights!r:.200}."
    )
