"""Images with boxes, as the records of TensorFlow's Object Detection API."""

import dataclasses

import imagecodecs
import numpy as np

from keras_stream._util.trees import Array, Tree
from keras_stream.media.boxes import Size, extent, to_corners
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
        pixels, y, _ = self.boxes.assemble(index, self.boxes.load(index, reading))
        boxes, classes = y["boxes"], y["labels"]
        size = pixels.shape[:2]
        shares = (to_corners(boxes, self.boxes.role, size) / extent(size)).astype(np.float32)
        is_upright = self.boxes.reader.options.exif_transpose
        return {
            records.IMAGE: self.boxes.content(index),
            **dict(zip(records.SIZE, map(np.int64, size), strict=True)),
            **dict(zip(records.CORNERS, shares.T.copy(), strict=True)),
            records.ID: classes.astype(np.int64) + 1,
            **({} if is_upright else {records.NOT_TURNED: np.int64(1)}),
            **self._shapes(y, size),
        }

    def _shapes(self, y: dict[str, Array], size: Size) -> dict[str, Array]:
        features = {}
        if self.boxes.wanted.masks:
            files = [bytes(imagecodecs.png_encode(mask)) for mask in y["masks"]]
            features[records.MASKS] = np.array(files, object)
        if self.boxes.wanted.keypoints:
            across, down, seen = y["keypoints"].reshape(-1, 3).T
            columns = across / size[1], down / size[0], np.ceil(seen).astype(np.int64)
            features |= zip(records.KEYPOINTS, columns, strict=True)
            if self.boxes.flip_idx:
                features[records.FLIP] = np.array(self.boxes.flip_idx, np.int64)
        return features
