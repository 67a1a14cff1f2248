"""Images whose targets are other images: masks, or pictures."""

import copy
import functools
import operator
from collections.abc import Mapping
from typing import Any, Self, cast

import numpy as np

from keras_stream._util.signatures import Signature
from keras_stream._util.trees import Array, Tree, TreePath
from keras_stream.errors import ArgumentError, DataError, Fix
from keras_stream.media.image.masks import MaskReader
from keras_stream.media.image.options import ImageOptions
from keras_stream.media.image.overlay import Overlay, has_same_aspect
from keras_stream.media.image.reader import LIBRARIES, ImageReader
from keras_stream.media.image.together import PendingImages
from keras_stream.media.image.windows import turned_upright
from keras_stream.parts import NO_CLASS, WEIGHTS, Part, Role, Y
from keras_stream.scene import Scene
from keras_stream.source import SIZE_OPTIONS, Allocate, Axes, ReadContext, Sample
from keras_stream.sources.files.bad_files import in_target
from keras_stream.sources.images.contents import Contents, PixelReader
from keras_stream.sources.images.scenes import ExplainedRaster, Pictures
from keras_stream.sources.images.source import ImageSource
from keras_stream.storage.paths import PathTable
from keras_stream.storage.rasters import decoded_once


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
        target_contents: Contents | None = None,
    ) -> None:
        self._target_contents = target_contents or Contents(are_targets=True)
        contents = Contents(self._target_contents.user_reader)
        super().__init__(paths, options, weights=weights, contents=contents)
        self.targets = targets
        self._own_to_target = set(target_options or ())
        self._tables.append(targets)
        self._use_for_targets(target_reader)

    def _use_for_targets(self, reader: ImageReader | MaskReader) -> None:
        self._target_reader = reader
        self._target_pictures = Pictures(self.targets, reader, self._target_contents, self._copies)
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
        return self.contents.beside((*readers, self.is_turn_chosen)), LIBRARIES

    def raw(self, index: int) -> Sample:
        file = self.contents.encoded(self.paths, index)
        with in_target(self.targets[index]):
            return self.assemble(index, (file, self._target_contents.encoded(self.targets, index)))

    def begin(self, index: int) -> PendingImages:
        file = self.reader.job_for(self.contents.read(self.paths, index))
        with in_target(self.targets[index]):
            target_file = self._target_reader.job_for(
                self._target_contents.read(self.targets, index)
            )

        def finish(reading: ReadContext) -> Tree:
            decoded = self.reader.decode_upright(file)
            overlay = Overlay(self.reader.options.exif_transpose, self.is_turn_chosen)
            overlay.start_from(file, decoded)
            with in_target(self.targets[index]):
                target = self._decode_target(index, target_file, overlay, reading)
            return self._fitted(index, decoded, reading), target

        return PendingImages([file, target_file], finish).shaped(self.reader.options, file)

    def open_scene(self, index: int) -> Scene:
        if self._pictures.is_resized or self._target_pictures.is_resized:
            scene = self._resized_scene(index)
        else:
            scene = self._stored_scene(index)
        assert scene.y is not None
        place = f"its target {self.targets[index]!r}: "
        if scene.y.shape[:2] != scene.x.shape[:2]:
            raise DataError(
                f"{place}it is {scene.y.shape[0]} x {scene.y.shape[1]}, but the image is "
                f"{scene.x.shape[0]} x {scene.x.shape[1]}. Windows are cut from both at one place.",
                Fix("image_size", purpose="to bring both to one size"),
            )
        return scene._replace(y=ExplainedRaster(scene.y, place))

    def _stored_scene(self, index: int) -> Scene:
        image = self._pictures.open(index)
        overlay = Overlay(self.reader.options.exif_transpose, self.is_turn_chosen)
        overlay.start_from_facts(image.raster.shape[:2], image.orientation)
        with in_target(self.targets[index]):
            target = self._target_pictures.open(index)
            y = target.raster
            if "exif_transpose" not in self._own_to_target:
                noun = "the mask" if isinstance(self._target_reader, MaskReader) else "the target"
                y = turned_upright(y, overlay.turn_for(y.shape[:2], target.orientation, noun))
        return Scene(image.raster, y, target.notices | image.notices, image.nodata)

    def _resized_scene(self, index: int) -> Scene:
        """How the target is resized depends on the image, so the two are decoded together."""
        images, targets = self._pictures, self._target_pictures
        sized = copy.copy(self)
        sized.reader, sized._target_reader = cast(ImageReader, images.reader), targets.reader
        sized.labels_follow_loaded = False
        reading = ReadContext()
        loaded = functools.cache(lambda: sized.load(index, reading))
        store = images.store(index)
        with in_target(self.targets[index]):
            version = targets.store(index).edition
        what = images.decoding, targets.decoding, self.is_turn_chosen, version
        with store.turn(what):
            x = decoded_once(store, ("x", what), lambda: loaded()[0], reading.notices)
            y = decoded_once(store, ("y", what), lambda: loaded()[1], reading.notices)
        return Scene(x, y, reading.notices)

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
        user_reader: PixelReader | None = None,
    ) -> None:
        contents = Contents(user_reader, are_targets=True)
        reader = MaskReader(options, contents.headers(masks), colours, ignore_index, threshold)
        super().__init__(paths, masks, options, reader, target_contents=contents)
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
        return {**axes, WEIGHTS: of_weights}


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
