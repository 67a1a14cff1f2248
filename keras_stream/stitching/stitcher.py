"""Turns the outputs for tiles into a result for each scene, while the model works on."""

import contextlib
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from types import TracebackType
from typing import Self

from keras_stream._util.checks import in_bytes
from keras_stream._util.machine import usable_memory
from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError, DataError, Fix
from keras_stream.stitching.blending import Blender
from keras_stream.stitching.folder import Folder
from keras_stream.stitching.grid import TileGrid
from keras_stream.stitching.outputs import Result
from keras_stream.stitching.sinks import ArraySink, Stored
from keras_stream.stitching.tiles import Tiles

_MOST_WAITING_BYTES = 64 << 20


class _Incomplete(Exception):
    """Ends the writing of a scene that lacks a tile, so that no file of it appears."""


class Stitcher:
    """Takes the batches of some `Tiles` in order. A scene that lacks a tile gets no result."""

    def __init__(self, tiles: Tiles, results: Sequence[Result], folder: Folder | None) -> None:
        if folder is None:
            _check_fits(tiles.grids, results)
        else:
            folder.prepare(list(tiles.grids), results)
        self._tiles, self._results, self._folder = tiles, results, folder
        self.finished: dict[int, list[Array | Stored]] = {}
        """The result for each output, by scene. It is complete after the `with` block."""
        self._thread = ThreadPoolExecutor(1, "keras_stream stitching")
        self._waiting: deque[Future[None]] = deque()
        self._has_failed = False
        # The rest is about the scene in hand, and belongs to the thread.
        self._files = contextlib.ExitStack()
        self._blenders: list[Blender] = []
        self._values: list[Array | Stored] = []
        self._next: tuple[int, int] | None = None

    def add(self, rows: Array, outputs: Sequence[Array]) -> None:
        """Hand over the outputs for the tiles of these numbers. It waits if many are in line."""
        most = max(1, _MOST_WAITING_BYTES // max(1, sum(output.nbytes for output in outputs)))
        while self._waiting and (len(self._waiting) >= most or self._waiting[0].done()):
            self._waiting.popleft().result()
        self._waiting.append(self._thread.submit(self._add_batch, rows, outputs))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        try:
            while self._waiting and kind is None:
                self._waiting.popleft().result()
        finally:
            self._thread.shutdown(cancel_futures=True)
            self._drop_scene()

    def _add_batch(self, rows: Array, outputs: Sequence[Array]) -> None:
        for place, row in enumerate(rows.tolist()):
            if self._has_failed:
                return
            scene, number = self._tiles.locate(row)
            try:
                self._add_tile(scene, number, [output[place] for output in outputs])
            except BaseException as error:
                self._has_failed = True
                if isinstance(error, DataError):
                    raise error.within(f"For {self._tiles.scenes.key(scene)!r}: ") from None
                raise

    def _add_tile(self, scene: int, number: int, outputs: Sequence[Array]) -> None:
        grid = self._tiles.grids[scene]
        if (scene, number) != self._next:
            self._drop_scene()
            if number:
                return
            self._begin(scene, grid)
        for blender, result, output in zip(self._blenders, self._results, outputs, strict=True):
            blender.add(result.layout.arranged(output, len(grid.shape)))
        self._next = scene, number + 1
        if number + 1 == grid.total:
            self._blenders = []
            self._files.close()
            self.finished[scene] = self._values

    def _begin(self, scene: int, grid: TileGrid) -> None:
        folder, self._values = self._folder, []
        for result in self._results:
            form = result.layout.form_of(grid)
            if folder is None:
                sink = ArraySink(result.form_of(form))
                write = result.finishing(sink.write)
            else:
                write = self._files.enter_context(folder.writing(scene, result, form))
            self._values.append(sink.array if folder is None else folder.stored(scene, result))
            own_grid, spare = result.layout.grid_of(grid), folder.path if folder else None
            self._blenders.append(Blender(own_grid, form.channels, form.dtype, write, spare))

    def _drop_scene(self) -> None:
        self._blenders, self._next = [], None
        with contextlib.suppress(_Incomplete), self._files:
            raise _Incomplete


def _check_fits(grids: Mapping[int, TileGrid], results: Sequence[Result]) -> None:
    """Refuse results beyond the memory. Linux would promise it, and later end the process."""
    forms = (own.form_of(own.layout.form_of(grid)) for grid in grids.values() for own in results)
    size = sum(form.nbytes for form in forms)
    if size > usable_memory():
        raise ArgumentError(
            f"The predictions would take {in_bytes(size)}, but there are only "
            f"{in_bytes(usable_memory())} of memory.",
            Fix("out", '"predicted"', "to write them to that folder"),
            Fix("class_map", "True", "to keep only the class of each pixel"),
        )
