"""Any object with `__len__` and `__getitem__`, as a source."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from keras_stream._util.digest import digest_of
from keras_stream._util.trees import Array, Tree
from keras_stream.data.labels import classes_of
from keras_stream.errors import ArgumentError, ArgumentTypeError, warn
from keras_stream.source import Reading, Sample, Source
from keras_stream.storage.local import Storage
from keras_stream.storage.paths import files_signature


class UserSource(Source):
    """Also picks up the object's `labels`, `class_names`, `file_paths`, `key` and `version`."""

    def __init__(self, samples: Any) -> None:
        _check_kind(samples)
        self.samples = samples
        self._length = len(samples)
        if not self._length:
            raise ArgumentError(f"The source has no samples: len({type(samples).__name__}) is 0.")
        if hasattr(samples, "on_epoch_end"):
            warn(
                f"{type(samples).__name__}.on_epoch_end is never called: the sequence shuffles by "
                "itself. Remove it, and move anything else that it does into a Keras callback."
            )
        names = getattr(samples, "class_names", None)
        self.class_names = None if names is None else list(names)
        labels = self.list_labels()
        self.classes = None if labels is None else classes_of(labels)
        self._paths = self._per_sample("file_paths")
        self._storage = Storage()
        self.order_may_differ = self._paths is not None or callable(getattr(samples, "key", None))
        if not callable(getattr(samples, "version", None)) and self._paths is None:
            self.cache_caveat = (
                "The cache notices changes to your source's code and attributes, but not to files "
                "or databases that it reads. Give it a `file_paths` list, or a `version(i)` method "
                "whose result changes whenever sample i does."
            )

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
        return str(index if self._paths is None else self._paths[index])

    def identities(self, indices: Array) -> Iterator[bytes] | Array:
        if not self.order_may_differ:
            return indices
        return (os.fsencode(self.key(index)) for index in indices.tolist())

    def file_paths(self, indices: Array) -> list[str] | None:
        return None if self._paths is None else [str(self._paths[at]) for at in indices.tolist()]

    def list_labels(self) -> Array | None:
        labels = self._per_sample("labels")
        with contextlib.suppress(ValueError):  # Ragged labels are the source's own business.
            if labels is not None and np.ndim(labels[0]) <= 1:
                return np.asarray(labels)
        return None

    def signature(self) -> object:
        version = getattr(self.samples, "version", None)
        if callable(version):
            own = digest_of([version(index) for index in range(len(self))])
        elif self._paths is not None:
            own = files_signature(self._storage, list(map(os.fspath, self._paths)))
        else:
            own = digest_of(self.samples if isinstance(self.samples, list | np.ndarray) else None)
        return type(self.samples).__name__, own, digest_of(self.list_labels())

    def cache_space(self) -> tuple[str, object]:
        kind, attributes = type(self.samples), getattr(self.samples, "__dict__", None)
        if attributes is None or not callable(getattr(self.samples, "version", None)):
            return kind.__qualname__, digest_of(self.samples)
        # `version` answers for what grows with the samples, so the source may grow and stay cached.
        settings = {name: value for name, value in attributes.items() if not self._grows(value)}
        return kind.__qualname__, digest_of((kind, settings))

    def _grows(self, value: Any) -> bool:
        with contextlib.suppress(TypeError):
            size = value if type(value) is int else len(value)
            return size == self._length and not isinstance(value, str | bytes)
        return False

    def cache_keys(self, indices: Array, reading: Reading) -> list[bytes | None]:
        return list(map(self._cache_key, indices.tolist()))

    def _cache_key(self, index: int) -> bytes | None:
        version = getattr(self.samples, "version", None)
        try:
            stamp = (
                None if self._paths is None else self._storage.stamp(os.fspath(self._paths[index]))
            )
        except OSError:
            return None
        own = version(index) if callable(version) else index
        return ascii((self.key(index), digest_of(own), stamp)).encode()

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
