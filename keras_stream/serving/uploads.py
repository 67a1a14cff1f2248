"""Takes what a model has found in images back to the pixels of the requests."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import check_choice
from keras_stream._util.trees import Array
from keras_stream.augment._tracing import is_opaque, movement_of, unknown_movement
from keras_stream.errors import ArgumentError
from keras_stream.media.boxes import Size, chained, clipped, extent, from_corners
from keras_stream.media.segments import Segment
from keras_stream.parts import BoxRole
from keras_stream.roles import ROLES, are_coordinates
from keras_stream.serving.file_format import Description
from keras_stream.serving.files import ImageInputs
from keras_stream.serving.steps import step_of
from keras_stream.source import ReadContext
from keras_stream.sources.boxes.instances import Placement
from keras_stream.sources.images.originals import (
    corners_in_file,
    keypoints_in_file,
    map_in_file,
    matrix_of_declared,
    sizes_in,
)


class Upload(NamedTuple):
    """The image of one request."""

    size: Size
    matrix: Array
    """Takes a place in it to one in the model's input."""
    seen: Size
    """The height and width of that input."""
    channels_first: bool

    def boxes(self, boxes: Any, box_format: Any) -> Array:
        check_choice("bounding_box_format", box_format, [role.value for role in BoxRole])
        given = np.asarray(boxes, np.float64)
        corners, is_padding = corners_in_file(given, BoxRole(box_format), self.matrix, self.seen)
        in_pixels = BoxRole(box_format.removeprefix("rel_"))
        rows = from_corners(clipped(corners, extent(self.size))[0], in_pixels, self.size)
        rows[is_padding] = given.reshape(-1, 4)[is_padding]
        return rows.reshape(given.shape)

    def keypoints(self, points: Any) -> Array:
        return keypoints_in_file(np.asarray(points, np.float32), self.matrix)

    def map(self, values: Any) -> Array:
        values = np.asarray(values)
        return map_in_file(values, self.matrix, self.seen, self.size, self.channels_first)


class Uploads(ImageInputs):
    """Finds the image of each request as for a batch, but measures it and decodes no pixel."""

    def __init__(self, description: Description) -> None:
        if description["input"]["kind"] != self.kind:
            raise ArgumentError("`to_original` needs a preprocessor for files of images.")
        super().__init__(description["input"])
        self._steps = [step_of(step, self.parts) for step in description["steps"]]
        functions = [step.value.function for step in description["batch_steps"]]
        for step in (*filter(is_opaque, self._steps), *functions):
            raise unknown_movement(f"{step!r:.200}")
        self._pads = description["pad_to_largest"]
        roles = description["roles"].values()
        self._has_declared = any(are_coordinates(ROLES[name]) for name in roles)

    def decode(
        self, content: bytes, segment: Segment | None, reading: ReadContext, name: str
    ) -> Upload:
        options = self._reader.options
        size, small, turn = sizes_in(self._reader, self._reader.job_for(content))
        placement = Placement(*size, *small)
        if self._has_declared:
            matrix = matrix_of_declared(options, size, small, turn)
        else:
            matrix = placement.matrix(options)
        seen = placement.fitting(options).result
        for step in self._steps:
            movement, seen = movement_of(step, seen)
            matrix = chained(matrix, movement)
        return Upload(size, matrix, seen, options.data_format == "channels_first")

    def in_files(
        self, requests: Sequence[Any], given: dict[str, Any], box_format: str | None
    ) -> list[Array]:
        """`given` has the "boxes", "keypoints" and "maps", of which two are `None`."""
        names = [name for name, values in given.items() if values is not None]
        rows = list(given[names[0]]) if len(names) == 1 and np.iterable(given[names[0]]) else []
        if len(rows) != len(requests):
            raise ArgumentError(
                "Pass one of `boxes`, `keypoints` and `maps`, with a row for each of the "
                f"{len(requests):,} inputs."
            )
        boxes = functools.partial(Upload.boxes, box_format=box_format)
        ways: dict[str, Any] = {"boxes": boxes, "keypoints": Upload.keypoints, "maps": Upload.map}
        source = self.source_for(requests, {})
        found = (source.load(number, ReadContext()) for number in range(len(requests)))
        uploads = [x[self.kind] if isinstance(x, dict) else x for x in found]
        if names == ["maps"] and self._pads and len(set(map(np.shape, rows))) == 1:
            # They are those of one batch, and so lie over its padding too.
            height, width = np.max([upload.seen for upload in uploads], axis=0).tolist()
            uploads = [upload._replace(seen=(height, width)) for upload in uploads]
        return list(map(ways[names[0]], uploads, rows))
