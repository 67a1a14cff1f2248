"""Samples whose JPEGs the kernel decodes together with those of other samples."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from keras_stream._util.trees import Tree
from keras_stream.loads import LoadsTogether, PendingSample
from keras_stream.media.image import kernel
from keras_stream.media.image.decoding import DecodedImage
from keras_stream.media.image.kernel import JpegJob
from keras_stream.media.image.options import ImageOptions
from keras_stream.source import ReadContext

Encoded: TypeAlias = JpegJob | bytes | DecodedImage
"""An image that was read: a job for the kernel, its bytes, or pixels that others have decoded."""

# A sample with more, such as a long video, is decoded one image at a time.
_MOST_BYTES = 1 << 30


class PendingImages(PendingSample):
    """A sample whose images are read, with a job for each JPEG that suits the kernel."""

    __slots__ = ("finish", "jobs")

    def __init__(self, files: Sequence[Encoded], finish: Callable[[ReadContext], Tree]) -> None:
        self.finish, self.size = finish, None
        self.jobs = [file for file in files if isinstance(file, JpegJob)]
        self.work = self.result_bytes = 0
        for job in self.jobs:
            self.work += len(job.data)
            self.result_bytes += job.size
        if self.result_bytes > _MOST_BYTES:
            self.jobs, self.work = [], 0

    def shaped(self, options: ImageOptions | None, x: Encoded | None) -> "PendingImages":
        """Say how the images are read, and which file is all of x, if one is."""
        if options and options.least_size:
            self._resized(options.least_size)
        elif self.jobs and x is self.jobs[0] and self.jobs[0].orientation == 1:
            self.size = self.jobs[0].shape[:2]
        return self

    def narrow(self, window: tuple[int, int, int, int], size: tuple[int, int] | None) -> None:
        self.jobs[0].window = window
        if size is not None:
            self._resized(size)

    def _resized(self, size: tuple[int, int]) -> None:
        self.result_bytes = 3 * size[0] * size[1] * len(self.jobs)


class DecodesJpegs(LoadsTogether):
    """A source whose `begin` gives `PendingImages`."""

    def decode_together(self, pending: Sequence[PendingSample]) -> Iterator[int]:
        samples = [sample.jobs for sample in pending if isinstance(sample, PendingImages)]
        owners = {job: number for number, jobs in enumerate(samples) for job in jobs}
        left = list(map(len, samples))
        for job in kernel.decode(owners, kernel.library()):
            number = owners[job]
            left[number] -= 1
            if not left[number]:
                yield number
                for done in samples[number]:  # The next image gets this memory while it is warm.
                    done.pixels, done.data = None, b""
