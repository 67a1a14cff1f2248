"""One image with its boxes per sample."""

import abc
import functools
import io
import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import xxhash

from keras_stream._util.checks import in_bytes
from keras_stream._util.machine import usable_memory
from keras_stream._util.signatures import Signature
from keras_stream._util.trees import Array, Tree
from keras_stream.columns.selection import Selection
from keras_stream.errors import ArgumentError, DataError
from keras_stream.formats.boxes.annotations import Annotations, overhanging, reach_outside
from keras_stream.formats.tfrecord.columns import RecordColumns
from keras_stream.formats.tfrecord.shard_set import ShardSet
from keras_stream.media.boxes import Size, extent, from_corners, moved
from keras_stream.media.image.decoding import describe
from keras_stream.media.image.files import HEADER_SAMPLE
from keras_stream.media.image.geometry import Geometry
from keras_stream.media.image.kernel import JpegJob
from keras_stream.media.image.options import ImageOptions
from keras_stream.media.image.orientation import turn_of_labels, undoing
from keras_stream.media.image.together import Encoded, PendingImages
from keras_stream.parts import NO_CLASS, BoxRole, Part, Role
from keras_stream.source import Allocate, Axes, CacheSpace, ParallelMap, ReadContext, Sample, Source
from keras_stream.sources.boxes import finding, records
from keras_stream.sources.boxes.instances import Placement, keypoints_of, masks_of
from keras_stream.sources.boxes.options import BoxOptions
from keras_stream.sources.images.source import ImageSource
from keras_stream.sources.records.source import RecordSource
from keras_stream.storage.choice import storage_for
from keras_stream.storage.patterns import as_patterns

BOXES = (1, "boxes")
CLASSES = (1, "labels")
MASKS = (1, "masks")
KEYPOINTS = (1, "keypoints")
USUAL_SIZE = (640, 640)


class Detection(Source):
    """Adds boxes to the source of images that follows it among the bases."""

    reader: Any
    kind: str
    is_turn_chosen: bool
    """True if the user has passed `exif_transpose`, and so said how the boxes were drawn."""

    def annotate(
        self, kind: str, found: Annotations, options: BoxOptions, decoding: Mapping[str, Any]
    ) -> Self:
        self.all_class_names = found.class_names
        if options.class_names:
            found.choose_classes(options.class_names, options.left_out)
        self.wanted = options.wanted
        if any(self.wanted):
            found.require(self.wanted, kind, options.keypoint_count)
        self.flip_idx = options.flip_for(found)
        found.check(self.key, options.max_boxes, options.tolerant)
        self.kind = kind
        self.annotations = found
        self.is_turn_chosen = "exif_transpose" in decoding
        self._others_upright = self._sampled_upright()
        self.class_names = found.class_names
        self.role = BoxRole(options.bounding_box_format)
        self._most = options.max_boxes
        self.padded_size = self._most or max(1, int(found.counts.max()))
        return self._declared()

    def _sampled_upright(self) -> bool | None:
        """Whether some photos were labelled upright, if their sizes tell that and agree."""
        return None

    def _declared(self) -> Self:
        self.fixed_shapes = self.pads = self.has_plain = False
        parts = self.parts = {
            **self.parts,
            BOXES: Part(self.role, (0,), True, pad_value=0),
            CLASSES: Part(Role.BOX_CLASSES, (0,), True, pad_value=NO_CLASS),
        }
        if self.wanted.masks:
            sides = (1, 2) if self.reader.varying_axes else ()
            parts[MASKS] = Part(Role.INSTANCES, (0, *sides), True, pad_value=0)
        if self.wanted.keypoints:
            points = Part(Role.KEYPOINTS, (0,), True, pad_value=0, flip_idx=self.flip_idx)
            parts[KEYPOINTS] = points
        return self

    def with_decoding(self, changes: Mapping[str, Any]) -> Self:
        source = super().with_decoding(changes)
        source.is_turn_chosen |= "exif_transpose" in changes
        return source._declared()

    @abc.abstractmethod
    def content(self, index: int) -> bytes:
        """The image's file."""

    def has_boxes(self, index: int) -> bool:
        span = self.annotations.span(index)
        return bool(span.stop > span.start)

    def raw(self, index: int) -> Sample:
        found = self.annotations
        span = found.span(index)
        y = {BOXES[1]: found.corners[span], CLASSES[1]: found.classes[span]}
        return self.content(index), y, None

    def begin(self, index: int) -> PendingImages:
        if problem := self.annotations.problems.get(index):
            raise DataError(f"{problem}.")
        file = self.reader.job_for(self.content(index))
        finish = functools.partial(self._finish, index, file)
        return PendingImages([file], finish).shaped(self.reader.options, file)

    def _finish(self, index: int, file: Encoded, reading: ReadContext) -> Tree:
        decoded = self.reader.decode_upright(file)
        small = decoded.pixels.shape[:2]
        found = self.annotations
        span = found.span(index)
        size = decoded.full_size or small
        placement = self.placement(index, size, small, decoded.orientation, file)
        corners = self.as_drawn(index, placement)
        is_unchecked = found.drawn_upright or min(found.sizes[index].tolist()) <= 0
        may_overhang = is_unchecked and not found.is_relative
        if may_overhang and (count := overhanging(corners, extent(placement.drawn)).sum()):
            key = self.key(index)
            reading.notices[f"boxes: {key}"] = f"{reach_outside(count)} That is so in {key!r}."
        if placement.turn != 1:
            corners = moved(corners, Geometry(placement.drawn, orientation=placement.turn))[0]
        geometry = placement.fitting(self.reader.options)
        if small != size:
            corners = corners * extent(small) / extent(size)
        corners, kept = moved(corners, geometry)
        pixels = self.reader.fit(decoded, reading.notices, lambda: self.key(index))
        boxes = from_corners(corners[kept], self.role, geometry.result)
        loaded = pixels, boxes, found.classes[span][kept]
        return (*loaded, kept, np.array(placement, np.int64)) if any(self.wanted) else loaded

    def placement(
        self, index: int, size: Size, small: Size, orientation: int, file: Encoded
    ) -> Placement:
        """How the labels come to fit an image of this `size`, which was decoded as `small`."""
        found = self.annotations
        height, width = found.sizes[index].tolist()
        declared = (height, width) if height > 0 and width > 0 else None
        if not self.reader.options.exif_transpose and isinstance(file, JpegJob):
            may_be_upright = found.drawn_upright or self._others_upright
            if may_be_upright or declared not in (None, size):  # The job has no orientation then.
                orientation = describe(io.BytesIO(file.data)).orientation
        turn = 1
        if orientation != 1:
            turn = self._turn(orientation, size, declared, self.has_boxes(index))
        drawn = size[::-1] if turn > 4 else size
        may_be_swapped = found.drawn_upright and orientation > 4
        if declared not in (None, drawn) and not (may_be_swapped and declared == drawn[::-1]):
            raise DataError(
                f"its boxes are for an image of {height} x {width}, but it is {size[0]} x "
                f"{size[1]}. If it was resized after it was labelled, scale the boxes too; if only "
                "the declared size is wrong, correct that."
            )
        is_stretched = bool(declared) and orientation > 4 and found.are_stretched is not None
        return Placement(*size, *small, turn, is_stretched)

    def as_drawn(self, index: int, placement: Placement) -> Array:
        """The corners of the boxes, in the pixels of the image that was labelled."""
        found, edges = self.annotations, extent(placement.drawn)
        corners = found.corners[found.span(index)]
        if placement.is_stretched and found.are_stretched is not None:
            scale = edges / extent(found.sizes[index])
            corners = np.where(
                found.are_stretched[found.span(index), None], corners * scale, corners
            )
        return corners * edges if found.is_relative else corners

    def _turn(self, orientation: int, size: Size, declared: Size | None, has_boxes: bool) -> int:
        """The orientation that makes the boxes fit the image as it was decoded."""
        found, is_turned = self.annotations, self.reader.options.exif_transpose
        upright = found.drawn_upright
        if upright is None and not (orientation > 4 and declared and size[0] != size[1]):
            upright = self._others_upright
        if upright is None:
            is_settled = self.is_turn_chosen or found.usually_upright or not has_boxes
            return turn_of_labels(
                "its boxes",
                orientation,
                size,
                declared,
                exif_transpose=is_turned,
                is_chosen=is_settled,
            )
        if upright == is_turned:
            return 1
        return orientation if is_turned else undoing(orientation)

    def assemble(self, index: int | Array, loaded: Tree) -> Sample:
        y = {BOXES[1]: loaded[1], CLASSES[1]: loaded[2]}
        if any(self.wanted) and isinstance(index, np.ndarray):
            rows = list(map(self._shapes, index.tolist(), *loaded[3:]))
            y |= {name: np.stack([row[name] for row in rows]) for name in rows[0]}
        elif any(self.wanted):
            y |= self._shapes(int(index), *loaded[3:])
        return loaded[0], y, None

    def _shapes(self, index: int, kept: Array, placement: Array) -> dict[str, Array]:
        """They are made after the cache, which masks would fill many times faster than images."""
        where = self.annotations, index, kept, Placement(*placement.tolist()), self.reader.options
        shapes = {}
        if self.wanted.masks:
            shapes[MASKS[1]] = masks_of(*where)
        if self.wanted.keypoints:
            shapes[KEYPOINTS[1]] = keypoints_of(*where, self.flip_idx)
        return shapes

    def finishing(self) -> object:
        return self.role, self._most, self.wanted, self.flip_idx

    def finish(self, batch: Sample, allocate: Allocate) -> Sample:
        """Pad the boxes, so that all batches have one shape.

        Other targets that a function has made of the boxes pass as they are.
        """
        x, y, weight = batch
        targets = y if isinstance(y, dict) else {}
        boxes = np.asarray(targets.get(BOXES[1], ()))
        classes = np.asarray(targets.get(CLASSES[1], ()))
        if classes.ndim != 2 or list(boxes.shape) != [*classes.shape, 4]:
            return batch
        if classes.shape[1] > (self._most or np.inf):
            raise ArgumentError(
                f"A function has made {classes.shape[1]} boxes for one image, more than "
                f"`max_boxes={self._most}`. Raise that."
            )
        padded, count = {}, classes.shape[1]
        for name in (BOXES[1], CLASSES[1], *self.wanted.words):
            values = np.asarray(targets.get(name, ()))
            if values.shape[:2] != classes.shape:
                continue
            shape = (len(values), max(self.padded_size, count), *values.shape[2:])
            size = math.prod(shape) * values.itemsize
            if name == MASKS[1] and size > usable_memory() / 2:
                raise ArgumentError(
                    f"The masks of one batch, of shape {shape}, would take {in_bytes(size)}. Lower "
                    "`batch_size` or `image_size`, or shrink them in `transform`."
                )
            padded[name] = allocate(shape, values.dtype)
            padded[name][:, :count] = values
            padded[name][:, count:] = NO_CLASS if name == CLASSES[1] else 0
        return x, y | padded, weight

    def finished_axes(self, axes: Axes) -> Axes:
        fixed = (BOXES, CLASSES, *((1, name) for name in self.wanted.words))
        left = {path: varying for path, varying in axes.items() if path not in fixed}
        if self.wanted.masks and (sides := tuple(axis for axis in axes.get(MASKS, ()) if axis)):
            left[MASKS] = sides
        return left

    def cache_space(self) -> CacheSpace:
        space: CacheSpace = super().cache_space()  # type: ignore[assignment]
        found = self.annotations
        turning = (
            found.drawn_upright,
            found.usually_upright,
            self._others_upright,
            self.is_turn_chosen,
        )
        settings = space.settings, self.role.value, self.kind, turning
        return space._replace(settings=(*settings, "placed") if any(self.wanted) else settings)

    def cache_keys(self, indices: Array, reading: ReadContext) -> Sequence[bytes | None]:
        found = self.annotations

        def with_boxes(index: int, key: bytes | None) -> bytes | None:
            if key is None or index in found.problems:
                return None
            span = found.span(index)
            parts = found.corners[span], found.classes[span], found.sizes[index]
            content = b"".join(part.tobytes() for part in parts)
            if found.are_stretched is not None:
                content += found.are_stretched[span].tobytes()
            return b"%b %d" % (key, xxhash.xxh3_64_intdigest(content))

        keys = super().cache_keys(indices, reading)
        return list(map(with_boxes, indices.tolist(), keys))

    def signature(self) -> Signature:
        found = self.annotations
        images: Any = super().signature()
        boxes = {"corners": found.corners, "classes": found.classes, "starts": found.starts}
        return {**images, "boxes": boxes, "class_names": self.class_names}


class DetectionFiles(Detection, ImageSource):
    """Boxes for images that are files."""

    scene_axes = 0  # A window would have to cut the boxes.

    def content(self, index: int) -> bytes:
        return self.paths.read(index)

    def _sampled_upright(self) -> bool | None:
        sampled, headers = self.paths.spread(HEADER_SAMPLE), self.reader.headers
        if len(sampled) != len(headers):  # It is not known which file was unreadable.
            return None
        told = {
            size == [header.width, header.height]
            for size, header in zip(self.annotations.sizes[sampled].tolist(), headers, strict=True)
            if header.orientation > 4
            and size[0] != size[1]
            and {*size} == {header.height, header.width}
        }
        return told.pop() if len(told) == 1 else None


class DetectionRecords(Detection, RecordSource):
    """Boxes for images that lie in TFRecord shards."""

    @property
    def reader(self) -> Any:
        return self.readers[records.IMAGE]

    def content(self, index: int) -> bytes:
        _, parts = self.example(index).features.get(records.IMAGE, (0, ()))
        if not parts:
            raise DataError(f"it has no {records.IMAGE!r}.")
        return bytes(parts[0])

    def load_batch(self, indices: Array, allocate: Allocate, reading: ReadContext) -> None:
        return None


def open_detection(
    annotations: Any, options: BoxOptions, decoding: dict[str, Any], run: ParallelMap
) -> Detection:
    """Open annotations of any kind, with their images. `decoding` has the image options."""
    paths = as_patterns(annotations, "annotations")
    first, *others = paths
    storage = storage_for(first, options.storage_options, [str(options.images)])
    kind, path = finding.kind_of(storage, first)
    if kind != finding.RECORDS:
        if others:
            raise ArgumentError("Make a sequence of each set, and join them with `ks.concat`.")
        opener = finding.OPENERS[kind](
            storage,
            path,
            images=options.images,
            subset=options.subset,
            class_names=options.numbered_names or options.class_names,
            tolerant=options.tolerant,
            verbose=options.verbose,
            storage_options=options.storage_options,
            wanted=options.wanted,
        )
        files, found = opener.open()
        if kind == finding.COCO and found.is_relative:
            kind = finding.FIFTYONE
        source = DetectionFiles(files, ImageOptions(**decoding))
        return source.annotate(kind, found, options, decoding)
    if options.images is not None or options.subset is not None:
        raise ArgumentError("Records hold their images, so they take no `images` and no `subset`.")
    opened = ShardSet(
        paths, run, tolerate_damage=options.tolerant, storage_options=options.storage_options
    )
    return of_records(opened, options, decoding)


def of_records(opened: ShardSet, options: BoxOptions, decoding: dict[str, Any]) -> Detection:
    names = options.numbered_names or options.class_names
    found = records.read(opened, names, options.verbose, options.wanted)
    source = DetectionRecords(RecordColumns(opened), Selection(records.IMAGE), decoding)
    return source.annotate(finding.RECORDS, found, options, decoding)
