"""One `.npy` or `.npz` file per sample."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import IO, Any

import numpy as np

from keras_stream._util.checks import as_names
from keras_stream._util.trees import Array, Shape, Tree, leaves, leaves_with_paths, map_leaves
from keras_stream.columns.labels.held import Labels
from keras_stream.errors import ArgumentError, DataError, MissingFileError
from keras_stream.formats.arrays.npy import ArrayFile, NpyHeader, read_array, read_header
from keras_stream.formats.arrays.rasters import array_raster
from keras_stream.parts import Part
from keras_stream.scene import Raster, Scene
from keras_stream.source import ReadContext, Sample
from keras_stream.sources.arrays.scenes import ArrayScenes, array_scene, grid_axes
from keras_stream.sources.files.bad_files import in_target, read_good
from keras_stream.sources.files.source import FileSource
from keras_stream.storage.derived import DerivedOfEach
from keras_stream.storage.odd_files import FileKind
from keras_stream.storage.paths import PathTable
from keras_stream.storage.rasters import extent_of


def _is_npy(head: bytes) -> bool:
    return head.startswith(np.lib.format.MAGIC_PREFIX)


ARRAY_FILES = FileKind("array file", (".npy", ".npz"), (".pkl", ".mat", ".pt", ".h5"), _is_npy)
_HEADER_SAMPLE, _REMOTE_HEADER_SAMPLE = 256, 16
_ONLY = ""
"""Stands for the one array of a `.npy` file."""
_TARGET = "the target"
"""Stands for the array of the file that is a sample's label."""


def form_of(header: NpyHeader | Array) -> tuple[str, Shape]:
    """The dtype and shape that all files must share. The length of text may differ."""
    dtype = "text" if header.dtype.kind in "SU" else header.dtype.name
    return dtype, (None, *header.shape[1:]) if header.shape else ()


def _only_key(arrays: ArrayFile) -> str | None:
    if len(arrays.keys) != 1:
        raise DataError(f"it has the keys {arrays.keys}; expected one array.")
    return arrays.keys[0]


def has_any_key(paths: PathTable, keys: str | list[str] | None) -> bool:
    """Whether some of the files have one of these arrays."""
    wanted = {keys} if isinstance(keys, str) else set(keys or ())
    if not wanted:
        return False
    for index in paths.spread(16):
        with contextlib.suppress(DataError, MissingFileError), paths.open(index) as file:
            if wanted & set(ArrayFile(file).keys):
                return True
    return False


class ArrayFilesSource(ArrayScenes, FileSource):
    """Reads the named arrays of each file. Only their first axis may vary."""

    pads = True

    def __init__(self, paths: PathTable, x: Any, y: Any, labels: Labels | PathTable | None) -> None:
        super().__init__(paths, None if isinstance(labels, PathTable) else labels)
        self.fixed_shapes = False
        if y is not None and labels is not None:
            raise ArgumentError("Pass `y` or `labels`, not both.")
        self._names = (as_names("x", x), as_names("y", y))
        self.targets = labels if isinstance(labels, PathTable) else None
        if self.targets is not None:
            self._tables.append(self.targets)
            self._names = (self._names[0], _TARGET)
        self._copies = DerivedOfEach()
        some = paths.spread(_REMOTE_HEADER_SAMPLE if self.is_remote else _HEADER_SAMPLE)
        sampled = read_good(self._headers, some, self.key)
        self._forms: dict[str, tuple[str, Shape]] = {}
        self._usual: dict[str, int] = {}
        """For each array, a file in which it has the usual form."""
        for path, name in leaves_with_paths(self._names):
            headers = {index: arrays[name] for index, arrays in sampled.items()}
            forms = Counter(map(form_of, headers.values()))
            form = max(forms, key=forms.__getitem__)
            self._forms[name] = form
            self._usual[name] = next(index for index in headers if form_of(headers[index]) == form)
            lengths = {header.shape[:1] for header in headers.values()}
            varies = form[1] and len(lengths) > 1
            self.parts[path] = Part(
                varying=(0,) if varies else (), name="" if name == _TARGET else name
            )
        with_axes = (name for name in leaves(self._names) if self._forms[name][1])
        self._bucketed: str | None = next(with_axes, None)
        """The array whose length counts as that of a sample."""
        surveys = set() if self._bucketed is None else {"lengths"}
        label = self._names[1]
        if isinstance(label, str):
            dtype, shape = self._forms[label]
            if dtype != "text" and not shape:
                surveys.add("labels")
        self.surveys = surveys
        self.scene_axes = self._grid_axes()

    @property
    def keys(self) -> list[Any]:
        """The `x` and `y` that read the same arrays from other files."""
        x, y = (list(names) if isinstance(names, dict) else names for names in self._names)
        return [x, y if self.targets is None else None]

    def form_of(self, key: str) -> tuple[str, Shape]:
        return self._forms[key]

    def _headers(self, index: int) -> dict[str, NpyHeader]:
        """The header of each array. Without an `x`, the first good file settles its keys."""
        with self._open(index) as arrays:
            if self._names[0] is None:
                self._names = (self._all_but_y(arrays), self._names[1])
            return {name: self._header(index, arrays, name) for name in leaves(self._names)}

    def _all_but_y(self, arrays: ArrayFile) -> Tree:
        rest = [key or _ONLY for key in arrays.keys if key not in leaves(self._names[1])]
        if not rest:
            raise DataError(f"no key is left for `x`; its keys are {arrays.keys}.")
        return rest[0] if len(rest) == 1 else {key: key for key in rest}

    @contextlib.contextmanager
    def _open(self, index: int) -> Iterator[ArrayFile]:
        with self.paths.open(index) as file:
            yield ArrayFile(file)

    def _naming(self, index: int, name: str) -> AbstractContextManager[None]:
        if self.targets is None or name != _TARGET:
            return contextlib.nullcontext()
        return in_target(self.targets[index])

    @contextlib.contextmanager
    def _target(self, index: int) -> Iterator[IO[bytes]]:
        assert self.targets is not None
        with (
            self._naming(index, _TARGET),
            self.targets.open(index) as file,
            (arrays := ArrayFile(file)).member(_only_key(arrays)) as member,
        ):
            yield member

    def _member(
        self, index: int, arrays: ArrayFile, name: str
    ) -> AbstractContextManager[IO[bytes]]:
        return self._target(index) if name == _TARGET else arrays.member(name or None)

    def _header(self, index: int, arrays: ArrayFile, name: str) -> NpyHeader:
        with self._member(index, arrays, name) as member:
            return read_header(member)

    def _decoding(self) -> tuple[object, object]:
        return self._forms, None

    def load(self, index: int, reading: ReadContext) -> Tree:
        with self._open(index) as arrays:
            return {name: self._read(index, arrays, name) for name in self._forms}

    def _read(self, index: int, arrays: ArrayFile, name: str) -> Array:
        with self._member(index, arrays, name) as member:
            array = read_array(member)
        if form_of(array) != self._forms[name]:
            raise self._unlike(name, array, "first axis")
        return array

    def _unlike(self, name: str, array: Array | NpyHeader | Raster, varying: str) -> DataError:
        dtype, shape = self._forms[name]
        subject = {_ONLY: "it", _TARGET: "its target"}.get(name, f"its key {name!r}")
        return DataError(
            f"{subject} is {array.dtype} {array.shape}, but the "
            f"other files, such as {self.key(self._usual[name])!r}, are {dtype} {shape}. Only "
            f"the {varying} may vary."
        )

    def _grid_axes(self, wanted: int = 0) -> int:
        if not isinstance(name := self._names[0], str):
            return 0
        return grid_axes(len(self._forms[name][1]), self._forms[name][0], wanted)

    def scene_shape(self, index: int) -> tuple[int, ...]:
        with self._open(index) as arrays:
            header = self._header(index, arrays, self._names[0])
        self._check_beside_grid(self._names[0], header)
        return header.shape[: self.scene_axes]

    def open_scene(self, index: int) -> Scene:
        x, y = self._names
        on_grid = [name for name in leaves(y) if len(self._forms[name][1]) >= self.scene_axes]
        if on_grid and not isinstance(y, str):
            raise ArgumentError(
                f"`y` has several keys, and {on_grid[0]!r} would have to be cut into windows. "
                "Only a single key can be, so stack them as channels."
            )
        target = self._raster(index, y) if on_grid else None
        return array_scene(self._raster(index, x), target, self.scene_axes)

    def _raster(self, index: int, name: str) -> Raster:
        paths = self.paths if self.targets is None or name != _TARGET else self.targets
        storage, path = paths.storage, paths[index]
        with self._naming(index, name):
            extent = paths.access(functools.partial(extent_of, storage), path)
            arrays = ArrayFile(extent.open())
            key = _only_key(arrays) if name == _TARGET else name or None
            raster = array_raster(extent, arrays, key, lambda: self._copies.of(storage, path))
        self._check_beside_grid(name, raster)
        return raster

    def _check_beside_grid(self, name: str, array: NpyHeader | Raster) -> None:
        (dtype, shape), axes = self._forms[name], self.scene_axes
        is_alike = len(array.shape) == len(shape) and array.shape[axes:] == shape[axes:]
        if not is_alike or array.dtype.name != dtype:
            raise self._unlike(name, array, "size of the grid")

    def scene_sample(self, index: int, x: Array, y: Array | None) -> Sample:
        x_name, y_names = self._names
        if y is not None or y_names is None:
            return self.assemble(index, {x_name: x, y_names: y})
        with self._open(index) as arrays:
            labels = {name: self._read(index, arrays, name) for name in leaves(y_names)}
        return self.assemble(index, {**labels, x_name: x})

    def assemble(self, index: int | Array, loaded: Tree) -> Sample:
        x, y = map_leaves(loaded.__getitem__, self._names)
        if y is None:
            _, y, _ = super().assemble(index, None)
        return x, y, None

    def survey(self, indices: Array, what: str) -> Array:
        label = self._names[1]
        dtype = self._forms[label][0] if what == "labels" else np.int64
        found: Array = np.ma.masked_all(len(indices), dtype)
        for row, index in enumerate(indices.tolist()):
            with (
                contextlib.suppress(DataError, FileNotFoundError, IndexError),
                self._open(index) as arrays,
            ):
                if what == "labels":
                    found[row] = self._read(index, arrays, label)
                else:
                    found[row] = self._header(index, arrays, self._bucketed or _ONLY).shape[0]
        return found
