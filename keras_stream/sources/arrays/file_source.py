"""One `.npy` or `.npz` file per sample."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_stream._util.checks import as_names
from keras_stream._util.trees import Array, Shape, Tree, leaves, leaves_with_paths, map_leaves
from keras_stream.columns.labels.held import Labels
from keras_stream.errors import ArgumentError, DataError, MissingFileError
from keras_stream.formats.arrays.npy import ArrayFile, NpyHeader, read_array, read_header
from keras_stream.parts import Part
from keras_stream.source import ReadContext, Sample
from keras_stream.sources.files.source import FileSource
from keras_stream.storage.listing import FileKind
from keras_stream.storage.paths import PathTable


def _is_npy(head: bytes) -> bool:
    return head.startswith(b"\x93NUMPY")


ARRAY_FILES = FileKind("array file", (".npy", ".npz"), (".pkl", ".mat", ".pt", ".h5"), _is_npy)
_HEADER_SAMPLE = 256
_ONLY = ""
"""Stands for the one array of a `.npy` file."""


def _form(header: NpyHeader | Array) -> tuple[str, Shape]:
    """The dtype and shape that all files must share. The length of text may differ."""
    dtype = "text" if header.dtype.kind in "SU" else header.dtype.name
    return dtype, (None, *header.shape[1:]) if header.shape else ()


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


class ArrayFilesSource(FileSource):
    """Reads the named arrays of each file. Only their first axis may vary."""

    pads = True

    def __init__(self, paths: PathTable, x: Any, y: Any, labels: Labels | None) -> None:
        super().__init__(paths, labels)
        self.fixed_shapes = False
        if y is not None and labels is not None:
            raise ArgumentError("Pass `y` or `labels`, not both.")
        self._names = (as_names("x", x), as_names("y", y))
        sampled = self._sample_headers()
        self._forms: dict[str, tuple[str, Shape]] = {}
        self._usual: dict[str, int] = {}
        """For each array, a file in which it has the usual form."""
        for path, name in leaves_with_paths(self._names):
            headers = {index: arrays[name] for index, arrays in sampled.items()}
            forms = Counter(map(_form, headers.values()))
            form = max(forms, key=forms.__getitem__)
            self._forms[name] = form
            self._usual[name] = next(index for index in headers if _form(headers[index]) == form)
            lengths = {header.shape[:1] for header in headers.values()}
            varies = form[1] and len(lengths) > 1
            self.parts[path] = Part(varying=(0,) if varies else (), name=name)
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

    @property
    def keys(self) -> list[Any]:
        """The `x` and `y` that read the same arrays from other files."""
        return [list(names) if isinstance(names, dict) else names for names in self._names]

    def form_of(self, key: str) -> tuple[str, Shape]:
        return self._forms[key]

    def _sample_headers(self) -> dict[int, dict[str, NpyHeader]]:
        sampled, errors = {}, []
        for index in self.paths.spread(16 if self.is_remote else _HEADER_SAMPLE):
            try:
                with self._open(index) as arrays:
                    if self._names[0] is None:
                        self._names = (self._all_but_y(arrays), self._names[1])
                    sampled[index] = {
                        name: self._header(arrays, name) for name in leaves(self._names)
                    }
            except (DataError, MissingFileError) as error:
                errors.append(f"{self.key(index)!r}: {error}")
        if not sampled:  # Otherwise a bad file is reported when it is read.
            raise DataError(errors[0])
        return sampled

    def _all_but_y(self, arrays: ArrayFile) -> Tree:
        rest = [key or _ONLY for key in arrays.keys if key not in leaves(self._names[1])]
        if not rest:
            raise DataError(f"no key is left for `x`; its keys are {arrays.keys}.")
        return rest[0] if len(rest) == 1 else {key: key for key in rest}

    @contextlib.contextmanager
    def _open(self, index: int) -> Iterator[ArrayFile]:
        with self.paths.open(index) as file:
            yield ArrayFile(file)

    @staticmethod
    def _header(arrays: ArrayFile, name: str) -> NpyHeader:
        with arrays.member(name or None) as member:
            return read_header(member)

    def _decoding(self) -> tuple[object, object]:
        return self._forms, None

    def load(self, index: int, reading: ReadContext) -> Tree:
        with self._open(index) as arrays:
            return {name: self._read(arrays, name) for name in self._forms}

    def _read(self, arrays: ArrayFile, name: str) -> Array:
        with arrays.member(name or None) as member:
            array = read_array(member)
        if _form(array) != self._forms[name]:
            dtype, shape = self._forms[name]
            subject = f"its key {name!r}" if name else "it"
            raise DataError(
                f"{subject} is {array.dtype} {array.shape}, but the "
                f"other files, such as {self.key(self._usual[name])!r}, are {dtype} {shape}. Only "
                "the first axis may vary."
            )
        return array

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
                    found[row] = self._read(arrays, label)
                else:
                    found[row] = self._header(arrays, self._bucketed or _ONLY).shape[0]
        return found
