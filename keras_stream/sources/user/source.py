"""Any object with `__len__` and `__getitem__`, as a source."""

import contextlib
import inspect
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from keras_stream._util.digest import attributes_of, digest_of
from keras_stream._util.signatures import VERSION_1, Signature
from keras_stream._util.trees import Array, Tree
from keras_stream._util.user_code import does_nothing, with_dicts
from keras_stream.errors import ArgumentError, ArgumentTypeError, DataError
from keras_stream.source import CacheSpace, Changing, ReadContext, Sample
from keras_stream.storage.local import Storage
from keras_stream.storage.paths import common_folder, files_signature


class UserSource(Changing):
    """The samples of a user's object.

    It picks up the object's `labels`, `class_names`, `file_paths`, `key` and `version`.
    """

    def __init__(self, samples: Any, has_epochs: bool = True) -> None:
        _check_kind(samples)
        if has_epochs:
            _check_hooks(samples)
        self.samples = samples
        self._length = len(samples)
        if not self._length:
            raise ArgumentError(f"The source has no samples: len({type(samples).__name__}) is 0.")
        self._storage = Storage()
        self._keys_are_names = False
        self.refresh()

    def watched(self) -> list[object]:
        return [self.samples, len(self.samples)]

    def refresh(self) -> None:
        if len(self.samples) != self._length:
            raise DataError(
                f"The source had {self._length:,} samples when the sequence was made, and now has "
                f"{len(self.samples):,}. The order, splits and steps of a sequence rest on that "
                "number, so make a new sequence."
            )
        names = getattr(self.samples, "class_names", None)
        self.class_names = None if names is None else list(names)
        self._paths = self._per_sample("file_paths")
        self.order_may_differ = self._paths is not None or self._has("key")

    def _has(self, method: str) -> bool:
        return callable(getattr(self.samples, method, None))

    def __len__(self) -> int:
        return self._length

    def load(self, index: int, reading: ReadContext) -> Tree:
        sample = self.samples[index]
        if isinstance(sample, tuple) and 0 < len(sample) <= 3:
            return with_dicts(sample)
        if isinstance(sample, tuple | list):
            raise ArgumentTypeError(
                "The source must return a tuple (x,), (x, y) or (x, y, sample_weight), or x alone "
                f"as an array or dict. It returned a {type(sample).__name__} of {len(sample)}."
            )
        return with_dicts((sample,))

    def assemble(self, index: int | Array, loaded: Tree) -> Sample:
        parts = (*loaded, None, None)
        return parts[0], parts[1], parts[2]

    def key(self, index: int) -> str:
        if self._has("key"):
            return str(self.samples.key(index))
        return str(index if self._paths is None else self._paths[index])

    def identities(self, indices: Array) -> Iterator[bytes] | Array:
        if not self.order_may_differ:
            return indices
        cut = len(self._folder())
        names = (self.key(index)[cut:] for index in indices.tolist())
        return (os.fsencode(name.replace(os.sep, "/") if cut else name) for name in names)

    def _folder(self) -> str:
        """The folder that all `file_paths` start with, where those are the keys."""
        if self._paths is None or self._has("key"):
            return ""
        return common_folder(list(map(str, self._paths)))

    def root(self) -> str:
        if self._paths is None or self._has("key"):
            return ""
        return self._storage.identify(self._folder()).replace(os.sep, "/").rstrip("/") + "/"

    def file_paths(self, indices: Array) -> list[str] | None:
        return None if self._paths is None else [str(self._paths[i]) for i in indices.tolist()]

    def labels(self) -> Array | None:
        labels = self._per_sample("labels")
        with contextlib.suppress(ValueError):  # Ragged labels are the source's own business.
            if labels is not None and np.ndim(labels[0]) <= 1:
                return np.asarray(labels)
        return None

    def signature(self) -> Signature:
        if self._has("version"):
            own = digest_of([self.samples.version(index) for index in range(len(self))])
        elif self._paths is not None:
            own = files_signature(self._storage, list(map(os.fspath, self._paths)))
        else:
            own = digest_of(self.samples if isinstance(self.samples, list | np.ndarray) else None)
        labels = self.labels()
        return {
            "kind": "own",
            "name": type(self.samples).__name__,
            "samples": own,
            "labels": digest_of(labels),
            "ragged labels": digest_of(self._per_sample("labels")) if labels is None else None,
            "class_names": list(map(str, self.class_names or ())),
            VERSION_1: {"has keys": self.order_may_differ},
        }

    def cache_space(self) -> CacheSpace:
        kind = type(self.samples)
        settings: Any = attributes_of(self.samples)
        if not settings or isinstance(self.samples, list | dict | np.ndarray):
            settings = self.samples
        elif self._has("version"):
            # `version` answers for what grows with the samples, so the source may grow.
            settings = {name: value for name, value in settings.items() if not self._grows(value)}
        self._keys_are_names = (
            self._has("version")
            and self.order_may_differ
            and len(set(map(self.key, range(self._length)))) == self._length
        )
        return CacheSpace(
            kind.__qualname__,
            digest_of(settings),
            digest_of(kind),
            is_private=not self._has("version") and self._paths is None,
            may_be_random=True,
        )

    def _grows(self, value: Any) -> bool:
        with contextlib.suppress(TypeError):
            size = value if type(value) is int else len(value)
            return size == self._length and not isinstance(value, str | bytes)
        return False

    def cache_keys(self, indices: Array, reading: ReadContext) -> list[bytes | None]:
        return list(map(self._cache_key, indices.tolist()))

    def _cache_key(self, index: int) -> bytes | None:
        try:
            stamp = (
                None if self._paths is None else self._storage.stamp(os.fspath(self._paths[index]))
            )
        except OSError:
            return None
        version = digest_of(self.samples.version(index)) if self._has("version") else None
        # Two sources may share a cache, and a bare number does not say whose sample it is.
        name = self.key(index) if self._keys_are_names else (self.key(index), index, version)
        return b"%a\0%a %a" % (name, version, stamp)

    def _per_sample(self, name: str) -> Any:
        values = getattr(self.samples, name, None)
        if hasattr(values, "to_numpy"):  # A pandas column is indexed by label, not position.
            values = values.to_numpy()  # type: ignore[union-attr]
        usable = isinstance(values, list | tuple | np.ndarray) and len(values) == self._length
        return values if usable else None


def _check_hooks(samples: Any) -> None:
    for name in ("on_epoch_begin", "on_epoch_end"):
        hook = getattr(samples, name, None)
        if callable(hook) and not does_nothing(hook):
            raise ArgumentError(
                f"{type(samples).__name__} has an `{name}`, which a sequence does not call. If it "
                "only shuffles, remove it: the sequence shuffles by itself. Otherwise rename it, "
                "say to `advance`, and give `fit` the callback `keras.callbacks.LambdaCallback("
                f"{name}=lambda *_: source.advance())`. The workers take up what it changes."
            )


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
    if hasattr(samples, "__len__") and hasattr(samples, "__getitem__"):
        return
    expected = "StreamSequence needs a source with `__len__` and `__getitem__(i) -> (x, y)`"
    if not (isinstance(samples, Iterable) or inspect.isgeneratorfunction(samples)):
        raise ArgumentTypeError(f"{expected}. Received a {kind}.")
    raise ArgumentTypeError(
        f"{expected}, but this {kind} gives samples only one after another. Shuffling, resuming "
        "and workers all need to ask for sample i. If the samples fit in memory, pass "
        "`list(samples)`. Otherwise store them once with `ks.write_tfrecords(({'x': x, 'y': y} "
        "for x, y in samples), folder)`, and read `ks.TFRecordSequence(folder, x='x', y='y')`. "
        "If they are made without end, make one in the `__getitem__` of a class, whose `__len__` "
        "is the size of an epoch."
    )
