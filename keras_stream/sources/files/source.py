"""What all sources with one file per sample share."""

import abc
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

import numpy as np

from keras_stream._util.signatures import Signature
from keras_stream._util.trees import Array, Tree, TreePath, map_leaves
from keras_stream.columns.labels.held import Labels, Outputs
from keras_stream.columns.listed.origin import TableOrigin
from keras_stream.errors import ArgumentError, DataError
from keras_stream.media.image.following import Follower, follower_of
from keras_stream.parts import Part, Role, X, Y
from keras_stream.roles import DeclaredRoles
from keras_stream.source import CacheSpace, ReadContext, Sample, Source
from keras_stream.storage.paths import PathTable


class FileSource(Source):
    """One file per sample, with labels and weights that are listed beside them."""

    _follower: Follower | None = None

    def __init__(
        self, paths: PathTable, labels: Labels | Outputs | None = None, weights: Array | None = None
    ) -> None:
        self.paths = paths
        self._labels = labels
        self._weights = weights
        self.parts: dict[TreePath, Part] = {}
        self._main: TreePath = X
        self.input_values: Mapping[str, Array] = {}
        if labels is not None:
            self.class_names, self.needs_threads = labels.class_names, labels.needs_threads
            self.parts.update(labels.parts_at(Y))
        self._has_fixed_labels = not any(part.varying for part in self.parts.values())
        self.fixed_shapes = self._has_fixed_labels
        self.is_remote = paths.storage.is_remote
        self.order_may_differ = paths.given_as_list
        self._tables = [paths]
        self.origin: TableOrigin | None = None
        """The table that lists the files, if one does."""

    def add_inputs(self, name: str, columns: Mapping[str, Array]) -> None:
        """Make x a dict of these columns and, under `name`, of what the file holds."""
        if taken := [own for own in columns if own == name or (0, own) in self.parts]:
            what = "the file itself" if taken[0] == name else "what `lengths=True` adds"
            raise ArgumentError(
                f"x[{taken[0]!r}] is {what}. Give that column another name, as in "
                f'`input_columns={{"other": {taken[0]!r}}}`.'
            )
        if columns:
            self.parts[0, name] = self.parts.pop(self._main)
            self._main, self.input_values = (0, name), columns
            self.parts.update({(0, column): Part(Role.NUMBERS) for column in columns})

    def __len__(self) -> int:
        return len(self.paths)

    def with_roles(self, declared: DeclaredRoles) -> Self:
        source = super().with_roles(declared)
        if source is not self:
            source._follower = follower = follower_of(source.parts, source.image_options())
            source.labels_follow_loaded = follower is not None and follower.needs_sizes
        return source

    def assemble(self, index: int | Array, loaded: Tree) -> Sample:
        """If `labels_follow_loaded`, decoded pixels come with their `sizes_of`, for the cache."""
        if self._follower is None:
            return self._with_labels(index, loaded)
        pixels, sizes = loaded if isinstance(loaded, tuple) else (loaded, None)
        return self._follower.followed(self._with_labels(index, pixels), sizes)

    def _with_labels(self, index: int | Array, loaded: Tree) -> Sample:
        y = None if self._labels is None else self._labels.encode(index)
        if self._labels and self._labels.unread.size and np.isin(index, self._labels.unread).any():
            raise DataError("it was missing when the sequence was made, so it has no label.")
        if self.input_values:
            inputs = {name: values[index] for name, values in self.input_values.items()}
            loaded = {**self._as_inputs(loaded), **inputs}
        return loaded, y, None if self._weights is None else self._weights[index]

    def _as_inputs(self, loaded: Tree) -> dict[str, Tree]:
        """What was loaded, under its name in x."""
        return {str(self._main[1]): loaded}

    def labels(self) -> Tree:
        if self._labels is None:
            return None
        unread = self._labels.unread

        def masked(labels: Array) -> Array:
            labels = np.ma.array(labels, copy=True)
            labels[unread] = np.ma.masked
            return labels

        return map_leaves(masked, self._labels.listed()) if unread.size else self._labels.listed()

    def column(self, name: str | int) -> Array | None:
        return None if self.origin is None else self.origin.column(name)

    def written_cells(self, names: Sequence[str | int], indices: Array) -> list[Array]:
        if self.origin is None:
            return super().written_cells(names, indices)
        return self.origin.written_cells(names, indices)

    def label_parts(self) -> dict[TreePath, Part]:
        names = self.origin.label_names if self.origin else {}
        return {
            path: part._replace(name=names.get("".join(map(str, path[1:])), part.name))
            for path, part in super().label_parts().items()
        }

    def classes(self) -> Array | None:
        return None if self._labels is None else self._labels.classes

    def expect(self, indices: Array, reading: ReadContext) -> None:
        for table in self._tables:
            table.expect(indices)

    def cache_space(self) -> CacheSpace:
        roots = [table.storage.identify(table.root) for table in self._tables]
        settings, libraries = self._decoding()
        if self.labels_follow_loaded:
            settings = settings, "with stored sizes"
        return CacheSpace(roots[0], (type(self).__name__, roots, settings), libraries)

    @abc.abstractmethod
    def _decoding(self) -> tuple[object, object]:
        """The options, and the library versions, that decide what `load` makes of a file."""

    def cache_keys(self, indices: Array, reading: ReadContext) -> Sequence[bytes | None]:
        keys, *others = [table.versions(indices) for table in self._tables]
        for own in others:
            keys = [_joined_key(*pair) for pair in zip(keys, own, strict=True)]
        return keys

    def strata(self) -> Array | None:
        """What to split by where there are no `classes`, so that `label_mode` does not matter."""
        if self._labels is not None:
            return self._labels.strata()
        if self.paths.given_as_list or self.paths.unused_classes is not None:
            return self.paths.unused_classes
        return None if any(path[0] == 1 for path in self.parts) else self.paths.top_folders()

    def signature(self) -> Signature:
        # Labels that are not listed are files of their own, or named arrays in the samples' files.
        arrays = [part.name for path, part in self.parts.items() if path[0] == 1 and part.name]
        label_files = None
        if len(self._tables) > 1 or (arrays and self._labels is None):
            label_files = [self._tables[-1].content_signature(), arrays]
        return {
            "kind": "files",
            "files": [table.signature() for table in self._tables],
            "labels": None if self._labels is None else self._labels.signature(),
            "label files": label_files,
            "weights": self._weights,
            "inputs": self.input_values,
        }

    def close(self) -> None:
        for table in self._tables:
            table.storage.close()

    def key(self, index: int) -> str:
        return self.paths[index]

    def root(self) -> str:
        return self.paths.storage.identify(self.paths.root).replace(os.sep, "/").rstrip("/") + "/"

    def identities(self, indices: Array) -> Iterator[bytes]:
        return self.paths.identities(indices)

    def files_read(self) -> Iterator[str]:
        return (table[index] for table in self._tables for index in range(len(table)))

    def file_paths(self, indices: Array) -> list[str]:
        return self.paths.spelled(indices)


def _joined_key(first: bytes | None, second: bytes | None) -> bytes | None:
    """One cache key for two files, with both names before the zero byte."""
    if not (first and second):
        return None
    return b"%b//%b %b" % (second.partition(b"\0")[0], first, second)
