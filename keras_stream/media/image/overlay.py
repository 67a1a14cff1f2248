"""Lays a mask, or another picture that was made for an image, on that image."""

from collections.abc import Sequence

from keras_stream.media.image import jpeg
from keras_stream.media.image.decoding import DecodedImage
from keras_stream.media.image.kernel import JpegJob
from keras_stream.media.image.orientation import turn_of_labels

_ASPECT_TOLERANCE = 0.03


def has_same_aspect(target: Sequence[int], image: Sequence[int]) -> bool:
    slack = _ASPECT_TOLERANCE + 1 / min(image)
    return abs(target[0] * image[1] / (target[1] * image[0]) - 1) < slack


class Overlay:
    """Turns the targets of one sample that lack the EXIF orientation of its image."""

    def __init__(self, exif_transpose: bool, is_chosen: bool) -> None:
        self._exif_transpose, self._is_chosen = exif_transpose, is_chosen or not exif_transpose
        self._orientation = 1
        self.size: tuple[int, ...] = ()
        """That of the image."""

    def start_from(self, file: JpegJob | bytes, image: DecodedImage) -> None:
        """Take this for the image, unless there is one already."""
        if self.size:
            return
        self.size, self._orientation = image.size, image.orientation
        if isinstance(file, JpegJob) and not self._exif_transpose:  # The job has no turn then.
            self._orientation = jpeg.read_header(file.data).orientation

    def turned(self, target: DecodedImage, noun: str) -> DecodedImage:
        if self._orientation == 1 or target.orientation > 1:
            return target
        if not has_same_aspect(sorted(target.size), sorted(self.size)):
            return target  # It lies on the image in neither way.
        turn = turn_of_labels(
            noun,
            self._orientation,
            self.size,
            target.size,
            exif_transpose=self._exif_transpose,
            is_chosen=self._is_chosen,
        )
        return target._replace(orientation=turn).upright()
