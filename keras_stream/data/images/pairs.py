"""Images whose targets are other images: masks, or pictures."""

import contextlib
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from keras_stream._util.trees import Array, Tree
from keras_stream.data.images.masks import MaskReader
from keras_stream.data.images.reader import LIBRARIES, ImageOptions, ImageReader
from keras_stream.data.images.source import ImageSource, sample_headers
from keras_stream.data.images.together import BegunImages
from keras_stream.errors import ArgumentError, DataError, Fix, MissingFileError
from keras_stream.source import Allocate, Axes, Finishes, Reading, Role, Sample, X, Y
from keras_stream.storage.paths import PathTable

_ASPECT_TOLERANCE = 0.03


class PairSource(ImageSource):
    """Each image has a target image."""

    def __init__(
        self,
        paths: PathTable,
        targets: PathTable,
        options: ImageOptions,
        target_reader: ImageReader | MaskReader,
        weights: Array | None = None,
    ) -> None:
        super().__init__(paths, options, weights=weights)
        self._targets, self._is_plain = targets, False
        self._tables.append(targets)
        self._target_reader = target_reader
        self.fixed_shapes &= target_reader.options.fixes_shape
        role = (
            Role.MASK
            if isinstance(target_reader, MaskReader)
            else target_reader.options.target_role
        )
        self.parts[Y] = self.parts[X]._replace(role=role, varying=target_reader.varying_axes)

    def _decoding(self) -> tuple[object, object]:
        return (self.reader.decoding(), self._target_reader.decoding()), LIBRARIES

    def begin(self, index: int) -> BegunImages:
        file = self.reader.job_for(self.paths.read(index))
        with self._naming_target(index):
            target_file = self._target_reader.job_for(self._targets.read(index))

        def finish(reading: Reading) -> Tree:
            decoded = self.reader.decode_upright(file)
            with self._naming_target(index):
                target = self._decode_target(index, target_file, decoded.pixels.shape[:2], reading)
            return self.reader.fit(decoded, reading.notices, lambda: self.key(index)), target

        return BegunImages([file, target_file], finish).shaped(self.reader.options.image_size, file)

    @contextlib.contextmanager
    def _naming_target(self, index: int) -> Iterator[None]:
        try:
            yield
        except (DataError, MissingFileError) as error:
            raise error.within(f"its target {self._targets[index]!r}: ") from None

    def _decode_target(
        self, index: int, file: Any, size: tuple[int, ...], reading: Reading
    ) -> Array:
        return self._target_reader.decode(file, reading.notices, lambda: self._targets[index])

    def assemble(self, index: int | Array, loaded: Tree) -> Sample:
        return loaded[0], loaded[1], super().assemble(index, None)[2]


class SegmentationSource(PairSource, Finishes):
    """Each image has a mask, and perhaps a weight for each pixel."""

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
        self._masks = MaskReader(options, sample_headers(masks), colours, ignore_index, threshold)
        super().__init__(paths, masks, options, self._masks)
        self.parts[Y] = self.parts[Y]._replace(pad_value=ignore_index, usual_pad_value=0)
        self._pixel_weights = _as_class_weights(class_weight)
        if ignore_index is not None:
            self._pixel_weights[ignore_index] = 0.0

    def _decode_target(
        self, index: int, file: Any, size: tuple[int, ...], reading: Reading
    ) -> Array:
        mask = self._masks.decode_stored(file, reading.notices, lambda: self._targets[index])
        height, width = mask.shape[:2]
        # The image may have been decoded at a reduced size, which rounds up.
        slack = _ASPECT_TOLERANCE + 1 / min(size)
        resized = self.reader.options.image_size is not None
        if (height, width) != size and not (
            resized and abs(height * size[1] / (width * size[0]) - 1) < slack
        ):
            raise DataError(
                f"the mask is {height} x {width}, which does not fit the image's {size[0]} x "
                f"{size[1]}.",
                Fix("exif_transpose", "False", "if it was drawn without the photo's EXIF rotation"),
            )
        return self._masks.fit(mask)

    def finish(self, batch: Sample, allocate: Allocate) -> Sample:
        """Weights are made last, so that they follow whatever moved the mask."""
        x, masks, weights = batch
        if self._pixel_weights:
            numbers = masks
            if getattr(masks, "ndim", 0) == 4:
                numbers = np.moveaxis(masks, 1, -1) if self.parts[Y].channels_first else masks
            if not isinstance(numbers, np.ndarray) or numbers.shape[3:] not in ((), (1,)):
                raise ArgumentError(
                    "`class_weight` and `ignore_index` need masks of class numbers, but "
                    "`transform` or `augment` changed them. Return the weights from that function "
                    "instead."
                )
            numbers = numbers.reshape(numbers.shape[:3])
            weights = allocate(numbers.shape, np.dtype(np.float32))
            weights.fill(1)
            for number, weight in self._pixel_weights.items():
                np.putmask(weights, numbers == number, weight)
        return x, masks, weights

    def finished_axes(self, axes: Axes) -> Axes:
        moved = bool(self.parts[Y].channels_first)
        return {**axes, (2,): tuple(axis - moved for axis in axes.get(Y, ()) if axis >= moved)}


def _as_class_weights(weights: Any) -> dict[int, float]:
    try:
        pairs = (
            weights.items()
            if isinstance(weights, Mapping)
            else enumerate(() if weights is None else weights)
        )
        checked = {operator.index(number): float(weight) for number, weight in pairs}
        if all(0 <= weight < np.inf for weight in checked.values()):
            return checked
    except (TypeError, ValueError):
        pass
    raise ArgumentError(
        "`class_weight` must be a list of weights, or a dict from class numbers to weights, none "
        f"negative. Received: {weights!r:.200}."
    )
