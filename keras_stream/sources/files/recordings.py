"""What audio and video share: a sample may be a segment of its file."""

import abc
import contextlib
import io
import os
from collections.abc import Iterator, Sequence
from typing import BinaryIO

import numpy as np

from keras_stream._util.digest import digest_of
from keras_stream._util.trees import Array
from keras_stream.columns.labels.held import Labels, Outputs
from keras_stream.errors import BAD_FILE, ArgumentError
from keras_stream.media.random_windows import RANDOM_WINDOWS
from keras_stream.media.segments import Remember, Segment, keep_nothing, memory_of
from keras_stream.source import PART_MARK, CacheSpace, ReadContext
from keras_stream.sources.files.bad_files import read_good
from keras_stream.sources.files.source import FileSource
from keras_stream.sources.files.user_reader import UserReader, check_one_file_each
from keras_stream.storage.paths import PathTable

_ROWS_PROBED, _RECORDINGS_PROBED = 256, 4


class RecordingSource(FileSource):
    """A recording for each sample or, with `times`, a segment of one."""

    random_window: bool
    """True if each pass reads another part of each sample, which the cache then cannot keep."""

    def __init__(
        self,
        paths: PathTable,
        labels: Labels | Outputs | None,
        weights: Array | None,
        times: Array | None,
        user_reader: UserReader | None,
    ) -> None:
        super().__init__(paths, labels, weights)
        self._times, self.in_segments = times, times is not None
        self.user_reader = user_reader
        self._made: list[str] = []
        """Digests of what `reader` made of a few files, for the cache."""
        if user_reader:
            if user_reader.takes_all and not paths.given_as_list:
                check_one_file_each(paths)
            some = paths.spread(_RECORDINGS_PROBED)
            made = read_good(lambda at: digest_of(self._from_reader(at)), some, paths.__getitem__)
            self._made = list(made.values())

    def _from_reader(self, index: int) -> bytes | None:
        """A file of our own formats with what `reader` gives, if it opens this one."""
        reader, paths = self.user_reader, self.paths
        if reader is None or reader.function_for(paths[index]) is None:
            return None
        content: bytes = paths.access(lambda path: reader.read(paths.storage, path), paths[index])
        return content

    def _with_reader(self, settings: object) -> object:
        """What decides the samples, where `settings` do for the formats that we read."""
        if self.user_reader is None:
            return settings
        return settings, digest_of(self.user_reader.given), self._made

    def _segment(self, index: int) -> Segment | None:
        return None if self._times is None else Segment(*self._times[index].tolist())

    def _fragment(self, index: int) -> str:
        segment = self._segment(index)
        return segment.fragment if segment else ""

    @contextlib.contextmanager
    def _recording(self, index: int) -> Iterator[tuple[BinaryIO, Remember | None]]:
        """The open file, and where to keep what a pass over all of it finds."""
        if content := self._from_reader(index):
            yield io.BytesIO(content), keep_nothing if self.in_segments else None
            return
        with self.paths.open(index) as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(0)
            yield file, memory_of(self.paths.storage, self.paths[index], size, self.in_segments)

    @abc.abstractmethod
    def _duration(self, index: int) -> float:
        """The seconds of the sample's whole recording."""

    def _probed(self) -> list[list[int]]:
        """Some segments of each of a few recordings. More would take long to go through."""
        by_file: dict[str, list[int]] = {}
        for index in self.paths.spread(_ROWS_PROBED):
            by_file.setdefault(self.paths[index], []).append(index)
        return list(by_file.values())[:: -(-len(by_file) // _RECORDINGS_PROBED)]

    def _check_unit(self) -> None:
        """Refuse times that are no seconds. Skipping would leave the few that happen to fit."""
        if self._times is None:
            return
        outside, count = [], 0
        for rows in self._probed():
            with contextlib.suppress(*BAD_FILE):  # It is reported when it is read.
                duration = self._duration(rows[0])
                count += len(rows)
                outside += [
                    (row, duration)
                    for row in rows
                    if Segment(*self._times[row]).is_in_smaller_unit(duration)
                ]
        if 2 * len(outside) > count:
            row, duration = outside[0]
            raise ArgumentError(
                f"`start` and `end` must be seconds, but most segments go far past the end of "
                f"their recording, such as {self.key(row)!r} of one that lasts {duration:.3f} s. "
                "Divide milliseconds by 1,000, and numbers of samples or frames by their rate."
            )

    def key(self, index: int) -> str:
        return self.paths[index] + self._fragment(index)

    def seconds(self, indices: Array) -> Array:
        """The start and the end of each of these samples in its file."""
        if self._times is None:
            return np.broadcast_to([0, np.inf], (len(indices), 2))
        return np.asarray(self._times[indices])

    def identities(self, indices: Array) -> Iterator[bytes]:
        names = super().identities(indices)
        if self._times is None:
            return names
        return (
            name + PART_MARK + self._fragment(index).encode()
            for name, index in zip(names, indices.tolist(), strict=True)
        )

    def cache_space(self) -> CacheSpace:
        return super().cache_space()._replace(caveat=RANDOM_WINDOWS if self.random_window else "")

    def cache_keys(self, indices: Array, reading: ReadContext) -> Sequence[bytes | None]:
        if self.random_window and reading.random:
            return [None] * len(indices)
        keys = super().cache_keys(indices, reading)
        if self._times is None:
            return keys
        return [
            key and key.replace(b"\0", b"//%b\0" % self._fragment(index).encode(), 1)
            for key, index in zip(keys, indices.tolist(), strict=True)
        ]
