"""Adds the tiles of one scene up, and passes each row on as soon as no further tile reaches it."""

import contextlib
import functools
import math
import mmap
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.stitching.grid import Shape, TileGrid
from keras_stream.stitching.sinks import Write

MOST_SLAB_BYTES = 256 << 20
"""Of a larger slab, only this much is in memory at a time, if there is a folder for the rest."""
_CACHED_BYTES = 512 << 10
_PASSED_BYTES = 4 << 20


class _Slab:
    """The sums for as many rows as a tile has. Row r of the scene is in row r modulo that."""

    def __init__(self, shape: Shape, dtype: np.dtype[Any], folder: Path | None) -> None:
        size = math.prod(shape) * dtype.itemsize
        self._mapping: mmap.mmap | None = None
        self._touched = 0
        if folder is None or size <= MOST_SLAB_BYTES:
            self.sums: Array = np.zeros(shape, dtype)
            return
        with tempfile.TemporaryFile(dir=folder) as file:
            # With holes in the file, a full disk would end the process in place of raising.
            zeros = bytes(_PASSED_BYTES)
            for _ in range(0, size, len(zeros)):
                file.write(zeros)
            file.flush()
            self._mapping = mmap.mmap(file.fileno(), size)
        self.sums = np.frombuffer(self._mapping, dtype).reshape(shape)

    def runs(self, start: int, stop: int, most: int) -> Iterator[tuple[int, Array]]:
        """The first number and the sums of each run of at `most` rows, from `start` to `stop`."""
        while start < stop:
            first = start % len(self.sums)
            rows = self.sums[first : first + min(most, stop - start)]
            yield start, rows
            start += len(rows)

    def note_use(self, sums: Array) -> None:
        """Now and then, leave the pages of a file to the system, which keeps what is in them."""
        self._touched += sums.nbytes
        if self._mapping is not None and self._touched > MOST_SLAB_BYTES // 2:
            self._touched = 0
            with contextlib.suppress(AttributeError):  # Windows takes them back by itself.
                self._mapping.madvise(mmap.MADV_DONTNEED)


class Blender:
    """Takes the tiles of a grid in their order, with channels last, and writes all pixels."""

    def __init__(
        self,
        grid: TileGrid,
        channels: int,
        dtype: np.dtype[Any],
        write: Write,
        folder: Path | None = None,
    ) -> None:
        axes = range(len(grid.shape))
        self._grid, self._channels, self._write = grid, channels, write
        self._starts = [grid.starts(axis) for axis in axes]
        self._weights = [grid.weights(axis, dtype) for axis in axes]
        self._places = np.ndindex(*grid.counts)
        self._last_in_row = [count - 1 for count in grid.counts[1:]]
        self._inside = tuple(map(slice, grid.shape))
        height = min(grid.shape[0], grid.tile[0])
        self._slab = _Slab((height, *grid.shape[1:], channels), dtype, folder)

    def add(self, tile: Array) -> None:
        row, *places = next(self._places)
        tile = tile[self._inside]  # A scene that is smaller than a tile was padded.
        top = self._starts[0][row]
        corner = [starts[place] for starts, place in zip(self._starts[1:], places, strict=True)]
        window = map(slice, corner, np.add(corner, tile.shape[1:-1]).tolist())
        columns = (slice(None), *window)
        weights = (own[place] for own, place in zip(self._weights[1:], places, strict=True))
        # NumPy is several times slower where it must spread a weight over a few channels itself.
        across = functools.reduce(np.multiply.outer, weights)[..., None].repeat(self._channels, -1)
        down = self._weights[0][row].reshape(-1, *[1] * across.ndim)
        at_once = max(1, _CACHED_BYTES // across.nbytes)
        for start, rows in self._slab.runs(top, top + len(tile), at_once):
            own = slice(start - top, start - top + len(rows))
            weighted = tile[own] * across
            weighted *= down[own]
            sums = rows[columns]
            sums += weighted
            self._slab.note_use(sums)
        if places == self._last_in_row:
            self._pass_on(top, [*self._starts[0], self._grid.shape[0]][row + 1])

    def _pass_on(self, start: int, stop: int) -> None:
        for _, rows in self._slab.runs(start, stop, stop - start):
            pixels = rows.reshape(-1, self._channels)
            at_once = max(1, _PASSED_BYTES // pixels[0].nbytes)
            for first in range(0, len(pixels), at_once):
                run = pixels[first : first + at_once]
                self._write(run)
                run.fill(0)
                self._slab.note_use(run)
