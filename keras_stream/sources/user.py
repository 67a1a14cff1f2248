"""Any object with `__len__` and `__getitem__`, as a source."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from keras_stream.errors import ArgumentError, ArgumentTypeError
from keras_stream.source import Reading, Sample, Source
from keras_stream.sources.labels import classes_of
from keras_stream.tree import Array, Tree


class UserSource(Source):
    """Also picks up the object's `labels`, `class_names`, `file_paths` and `key(i)`, if any."""

    def __init__(self, samples: Any) -> None:
        _check_kind(samples)
        self.samples = samples
        self._length = len(samples)
        if not self._length:
            raise ArgumentError(f"The source has no samples: len({type(samples).__name__}) is 0.")
        names = getattr(samples, "class_names", None)
        self.class_names = None if names is None else list(names)
        labels = self._per_sample("labels")
        if labels is not None and np.ndim(labels[0]) <= 1:
            with contextlib.suppress(ValueError):  # Ragged labels are the source's own business.
                self.labels = np.asarray(labels)
                self.classes = classes_of(self.labels)

    def __len__(self) -> int:
        return self._length

    def load(self, index: int, reading: Reading) -> Tree:
        sample = self.samples[index]
        if isinstance(sample, list) or (isinstance(sample, tuple) and not 0 < len(sample) <= 3):
            raise ArgumentTypeError(
                "The source must return a tuple (x,), (x, y) or (x, y, sample_weight), or x alone "
                f"as an array or dict. It returned a {type(sample).__name__} of {len(sample)}."
            )
        return sample if isinstance(sample, tuple) else (sample,)

    def assemble(self, index: int | Array, loaded: Tree) -> Sample:
        parts = [*loaded, None, None]
        return parts[0], parts[1], parts[2]

    def key(self, index: int) -> str:
        key = getattr(self.samples, "key", None)
        if callable(key):
            return str(key(index))
        paths = self._per_sample("file_paths")
        return str(index) if paths is None else str(paths[index])

    def identities(self, indices: Array) -> Iterator[bytes] | Array:
        if not callable(getattr(self.samples, "key", None)) and not self._has_paths():
            return indices
        return (os.fsencode(self.key(index)) for index in indices.tolist())

    def file_paths(self, indices: Array) -> list[str] | None:
        paths = self._per_sample("file_paths")
        return None if paths is None else [str(paths[index]) for index in indices.tolist()]

    def _has_paths(self) -> bool:
        return self._per_sample("file_paths") is not None

    def _per_sample(self, name: str) -> Any:
        values = getattr(self.samples, name, None)
        if hasattr(values, "to_numpy"):  # A pandas column is indexed by label, not position.
            values = values.to_numpy()  # type: ignore[union-attr]
        usable = isinstance(values, list | tuple | np.ndarray) and len(values) == self._length
        return values if usable else None


def _check_kind(samples: Any) -> None:
    kind = type(samples).__name__
    if isinstance(samples, str | bytes | os.PathLike):
        raise ArgumentTypeError(
            f"StreamSequence takes a source of samples, not the path {samples!r}. "
            "For files, use a sequence such as ImageFolderSequence or TFRecordSequence."
        )
    parts = list(samples.values()) if isinstance(samples, Mapping) else samples
    if isinstance(samples, tuple | Mapping) and all(isinstance(part, np.ndarray) for part in parts):
        raise ArgumentTypeError(
            f"StreamSequence takes a source of samples, not a {kind} of arrays. "
            "Use ArraySequence(x, y) for arrays."
        )
    if not (hasattr(samples, "__len__") and hasattr(samples, "__getitem__")):
        raise ArgumentTypeError(
            f"The source needs `__len__` and `__getitem__(i) -> (x, y)`. Received a {kind}. "
            "Samples that can only be iterated can be stored once with `write_tfrecords`."
        )
