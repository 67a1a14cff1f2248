"""What all sources with one file per sample share."""

import os
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from keras_stream.checks import check_choice, counted
from keras_stream.errors import ArgumentError, DataError, MissingFileError
from keras_stream.source import Sample, Source
from keras_stream.sources.labels import LABEL_MODES, Labels
from keras_stream.sources.listing import FileKind, Listing
from keras_stream.sources.paths import PathTable
from keras_stream.tree import Array, Tree

# Larger files are refused rather than read whole into every worker.
MAX_FILE_BYTES = 2**31 - 2**16
_OPEN_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)


def read_file(path: str) -> bytes:
    try:
        descriptor = os.open(path, _OPEN_FLAGS)
    except FileNotFoundError:
        raise MissingFileError("the file does not exist, or is a link to nothing.") from None
    try:
        size = os.fstat(descriptor).st_size
        if size > MAX_FILE_BYTES:
            raise DataError(f"the file has {size:,} bytes; the limit is {MAX_FILE_BYTES:,}.")
        data = os.read(descriptor, size)
        while len(data) < size and (more := os.read(descriptor, size - len(data))):
            data += more
        return data
    finally:
        os.close(descriptor)


class FileSource(Source):
    def __init__(
        self, paths: PathTable, labels: Labels | None = None, weights: Array | None = None
    ) -> None:
        self.paths = paths
        self._labels = labels
        self._weights = weights
        if labels is not None:
            self.labels, self.classes = labels.values, labels.classes
            self.class_names = labels.class_names

    def __len__(self) -> int:
        return len(self.paths)

    def assemble(self, index: int | Array, loaded: Tree) -> Sample:
        y = None if self._labels is None else self._labels.encode(index)
        return loaded, y, None if self._weights is None else self._weights[index]

    def key(self, index: int) -> str:
        return self.paths[index]

    def identities(self, indices: Array) -> Iterator[bytes]:
        return self.paths.identities(indices)

    def file_paths(self, indices: Array) -> list[str]:
        return [self.paths[index] for index in indices.tolist()]


def index_folder(
    directory: Any,
    kind: FileKind,
    labels: Any,
    label_mode: str | None,
    class_names: Sequence[str] | None,
    follow_links: bool,
    verbose: bool,
) -> tuple[PathTable, Labels | None]:
    """List a folder, with the meaning that Keras's `*_from_directory` give these arguments."""
    check_choice("label_mode", label_mode, LABEL_MODES)
    inferred = isinstance(labels, str) and labels == "inferred"
    if not (inferred or labels is None or isinstance(labels, list | tuple | np.ndarray)):
        raise ArgumentError(
            '`labels` must be "inferred", None, or a list with one integer per file. '
            f"Received: labels={labels!r:.200}."
        )
    if class_names is not None and (not inferred or label_mode is None):
        raise ArgumentError('`class_names` needs `labels="inferred"` and a `label_mode`.')
    listing = Listing(directory, kind, follow_links, verbose)
    found = None
    if labels is None or label_mode is None:
        paths = listing.flat()
    elif inferred:
        paths, numbers, names = listing.by_class(class_names)
        found = Labels.of_classes(numbers, names, label_mode)
    else:
        paths = listing.flat()
        found = Labels.from_integers(labels, len(paths), label_mode)
    if verbose:
        classes = found.class_names if found else None
        belonging = f" belonging to {counted(len(classes), 'class', 'classes')}" if classes else ""
        print(f"Found {counted(len(paths), 'file')}{belonging}.")
    return paths, found
