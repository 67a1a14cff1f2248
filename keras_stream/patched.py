"""What the loader knows of a source whose samples are patches of another's scenes."""

import abc
from typing import NamedTuple, Self

from keras_stream._util.trees import Array
from keras_stream.source import Source


class Weighing(NamedTuple):
    """Which patches come with weights, since some of them have pixels that do not count."""

    drawn: bool
    tiles: bool


class Patched(Source):
    """Its first samples are drawn anew in each pass, and the others are the tiles of a grid."""

    in_patches = in_segments = True
    scenes: Source
    """The source that the patches are cut from."""
    origin: Source
    """The source that `scenes` began as, which all views of the same data have in common."""
    weighing: Weighing

    @abc.abstractmethod
    def scenes_of(self, indices: Array) -> Array:
        """The number in `scenes` of each patch's scene."""

    @abc.abstractmethod
    def with_weighing(self, weighing: Weighing) -> Self:
        """The same patches, in the form that others have with which they share batches."""

    @abc.abstractmethod
    def prepare(self, index: int) -> None:
        """Do the work for a patch's scene that is done once, and kept for all processes."""
