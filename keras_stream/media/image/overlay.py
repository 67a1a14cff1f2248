"""Lays a mask, or another picture that was made for an image, on that image."""

from collections.abc import Sequence

from keras_stream.media.image import jpeg
from keras_stream.media.image.decoding import DecodedImage
from keras_stream.media.image.kernel import JpegJob
from keras_stream.media.image.orientation import turn_of_labels
from keras_stream.media.image.together import Encoded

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

    def start_from(self, file: Encoded, image: DecodedImage) -> None:
        """Take this for the image, unless there is one already."""
        if self.size:
            return
        self.size, self._orientation = image.size, image.orientation
        if isinstance(file, JpegJob) and not self._exif_transpose:  # The job has no turn then.
            self._orientation = jpeg.read_header(file.data).orientation

    def start_from_facts(self, size: tuple[int, ...], orientation: int) -> None:
        self.size, self._orientation = size, orientation

    def turned(self, target: DecodedImage, noun: str) -> DecodedImage:
        turn = self.turn_for(target.size, target.orientation, noun)
        return target if turn == 1 else target._replace(orientation=turn).upright()

    def turn_for(self, size: Sequence[int], orientation: int, noun: str) -> int:
        """The orientation to undo in a target of this size, which has one of its own."""
        if self._orientation == 1 or orientation > 1:
            return 1
        if not has_same_aspect(sorted(size), sorted(self.size)):
            return 1  # It lies on the image in neither way.
        return turn_of_labels(
            noun,
            self._orientation,
            self.size,
            size,
            exif_transpose=self._exif_transpose,
            is_chosen=self._is_chosen,
        )
