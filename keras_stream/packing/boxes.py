"""Images with boxes, as the records of TensorFlow's Object Detection API."""

import dataclasses

import numpy as np

from keras_stream._util.trees import Tree
from keras_stream.media.boxes import extent, to_corners
from keras_stream.source import ReadContext, Source
from keras_stream.sources.boxes import records
from keras_stream.sources.boxes.source import Detection


@dataclasses.dataclass
class BoxRecords(Source):
    """Gives the features of each image and its boxes, which `DetectionSequence` reads back."""

    boxes: Detection

    @property
    def names(self) -> dict[str, list[str]]:
        """The class names to store. The API keeps the number 0 for the background."""
        return {records.ID: ["background", *self.boxes.class_names]}

    def __len__(self) -> int:
        return len(self.boxes)

    def key(self, index: int) -> str:
        return self.boxes.key(index)

    def signature(self) -> object:
        return self.boxes.signature()

    def close(self) -> None:
        self.boxes.close()

    def load(self, index: int, reading: ReadContext) -> Tree:
        pixels, boxes, classes = self.boxes.load(index, reading)
        size = pixels.shape[:2]
        shares = (to_corners(boxes, self.boxes.role, size) / extent(size)).astype(np.float32)
        is_upright = self.boxes.reader.options.exif_transpose
        return {
            records.IMAGE: self.boxes.content(index),
            **dict(zip(records.SIZE, map(np.int64, size), strict=True)),
            **dict(zip(records.CORNERS, shares.T.copy(), strict=True)),
            records.ID: classes.astype(np.int64) + 1,
            **({} if is_upright else {records.NOT_TURNED: np.int64(1)}),
        }
