"""Speaks the `PyDataset` protocol to Keras on behalf of a `Loader`."""

import copy
import operator
import sys
import weakref
from collections.abc import Iterator
from types import TracebackType
from typing import Any, Self, TypeVar

import keras

from keras_stream._util.digest import is_library
from keras_stream._util.trees import Tree, map_leaves
from keras_stream.bridge import calls, keras_hook
from keras_stream.bridge.hosts import Agreement, check_same_rest
from keras_stream.bridge.reading import (
    Delivered,
    KerasIteration,
    current_read,
    is_left_out,
    pass_on,
)
from keras_stream.errors import ArgumentError, ArgumentTypeError, BatchIndexError, ReadOnlyError
from keras_stream.loader.parent.loader import HasLoader, Loader
from keras_stream.loader.parent.options import Options
from keras_stream.loader.parent.ordering import report_remainder
from keras_stream.loader.parent.passes import Cursor
from keras_stream.loader.worker.pipeline import Batch

calls.install()

# What Keras's older iterators call things.
_OUR_NAMES = {
    "classes": "`labels`, which has the class of each sample",
    "class_indices": "`class_names`, in which each name stands at its number",
    "filenames": "`file_paths`",
    "filepaths": "`file_paths`",
    "samples": "`num_samples`",
}
_FROM_THE_DATA = frozenset({"class_names", "file_paths", "label_mode", "labels", "num_samples"})


class LoaderDataset(keras.utils.PyDataset, HasLoader):  # type: ignore[misc]
    """Hands a loader's batches to models, to `for` loops and to plain indexing."""

    def __init__(self, loader: Loader) -> None:
        super().__init__()
        self._agreement = Agreement()
        self._adopt(loader)

    def _adopt(self, loader: Loader) -> None:
        self._ks_own_loader, self._agreement = loader, copy.copy(self._agreement)

    @property
    def _ks_loader(self) -> Loader:
        """The loader, or while a model reads, its view for that purpose."""
        read = current_read.get()
        return self._ks_own_loader if read is None else read.view_of(self._ks_own_loader)

    def __len__(self) -> int:
        return len(self._ks_loader)

    @property
    def num_batches(self) -> int:
        """The number of batches in a pass, as `len` gives it."""
        return len(self)

    def __getitem__(self, index: int) -> Any:
        loader, read = self._ks_loader, current_read.get()
        index = _checked_index(index, len(loader))
        if read is None:
            _refuse_hidden_wrapper()
        if read is None or read.is_between_passes or read.only not in (None, self):
            cursor = loader.passes.direct(len(loader))
        else:
            cursor = self._cursor_for(read, loader)
        token = current_read.set(None)  # The source may be a sequence too, which has its own way.
        try:
            batch = loader.fetch(cursor, index)
        finally:
            current_read.reset(token)
        values = for_keras(batch)
        if read is not None and read.delivered is not None:
            read.delivered.append(Delivered(loader, batch))
        elif not len(batch.rows):
            return map_leaves(lambda leaf: leaf[:0], values)
        if loader.options.batch_size is not None:
            return values
        if read is not None and read.dataset is self:
            raise ArgumentError("A model needs batches, but this sequence has batch_size=None.")
        return map_leaves(lambda leaf: leaf[0], values)

    def _cursor_for(self, read: KerasIteration, loader: Loader) -> Cursor:
        if loader not in read.cursors:
            with read.lock:
                if loader not in read.cursors:
                    self._before_pass(loader, read)
                    read.cursors[loader] = read.begin_pass(loader)
        return read.cursors[loader]

    def _before_pass(self, loader: Loader, read: KerasIteration) -> None:
        self._agreement.check(loader, read.for_model)
        self._agreement.share_seeds(loader, read.for_model)
        if not read.is_probe:
            start = read.start or loader.passes.upcoming
            batches = loader.batches.of(start)
            check_same_rest(loader, start, self._agreement.site)
            report_remainder(loader, batches.share.dropped, batches is not loader.batches)

    def __iter__(self) -> Iterator[Any]:
        keras_hook.refuse_keras_hub()
        return _Loop(self)

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Any:
        """All batches as a tensor. KerasHub without Grain asks for this, and is refused here."""
        import tensorflow as tf

        keras_hook.refuse_keras_hub()
        return tf.convert_to_tensor([self[index] for index in range(len(self))], dtype, name=name)

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuse to assign an option, which would have no effect. A subclass may use the name."""
        is_own = name.startswith("_") or self._has_own(name)
        if not is_own and sys._getframe(1).f_locals.get("self") is not self:
            if self._is_option(name):
                raise ReadOnlyError(
                    f"`{name}` cannot be assigned. Write `seq = seq.with_options({name}=...)`, "
                    "which gives a view with that option."
                )
            if name in _FROM_THE_DATA:
                raise ReadOnlyError(
                    f"`{name}` cannot be assigned, and `with_options` cannot change it either: it "
                    "follows from the data and from the arguments of the constructor."
                )
        super().__setattr__(name, value)

    def _has_own(self, name: str) -> bool:
        classes = (kind for kind in type(self).__mro__ if not is_library(kind.__module__))
        return any(name in vars(owner) for owner in (self, *classes))

    def _is_option(self, name: str) -> bool:
        loader = vars(self).get("_ks_own_loader")
        return hasattr(Options, name) or (loader is not None and name in loader.decode_option_names)

    def __getattr__(self, name: str) -> Any:
        if name in _OUR_NAMES:
            raise AttributeError(f"{type(self).__name__} has no `{name}`. Use {_OUR_NAMES[name]}.")
        return object.__getattribute__(self, name)  # A property that failed says why.

    def on_epoch_end(self) -> None:
        """Move plain `seq[i]` on to the next pass. Iteration and Keras need no such call.

        Example:

        ```python
        for epoch in range(2):
            for i in range(len(seq)):
                x, y = seq[i]
            seq.on_epoch_end()
        ```
        """
        # Keras also calls this before the first epoch and in the middle of a pass.
        read = current_read.get()
        self._ks_loader.passes.end_direct(
            only_if_finished=read is not None and read.dataset is not None
        )
        self._ks_loader.fetcher.reports.sum_up()

    def close(self) -> None:
        """Stop the workers and free their memory. A later read starts new ones.

        Batches already handed out stay valid. Leaving a `with seq:` block calls this, and so does
        dropping the last view of the data.

        Example:

        ```python
        seq.close()
        ```
        """
        self._ks_loader.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        self.close()

    # Keras starts a queue of its own from these three, which would repeat and drop batches.

    @property
    def workers(self) -> int:
        """Always 0, which keeps Keras's queue off. The real count is `num_workers`."""
        return 0

    @workers.setter
    def workers(self, value: int) -> None:
        raise _read_only("workers")

    @property
    def use_multiprocessing(self) -> bool:
        """Always False, which keeps Keras's queue off."""
        return False

    @use_multiprocessing.setter
    def use_multiprocessing(self, value: bool) -> None:
        raise _read_only("use_multiprocessing")

    @property
    def max_queue_size(self) -> int:
        """The most batches that are read ahead."""
        return self._ks_loader.max_queue_size

    @max_queue_size.setter
    def max_queue_size(self, value: int) -> None:
        raise _read_only("max_queue_size")


def _checked_index(index: int, count: int) -> int:
    try:
        index = operator.index(index)
    except TypeError:
        raise ArgumentTypeError(
            f"A sequence is indexed by batch number. Received: {index!r:.100}."
        ) from None
    if not -count <= index < count:
        raise BatchIndexError(f"There is no batch {index}: the sequence has {count}.")
    return index % count


def _read_only(name: str) -> ReadOnlyError:
    return ReadOnlyError(
        f"`{name}` cannot be set: it would start Keras's own queue, which repeats and drops "
        f"batches. Write `seq = seq.with_options({name}=...)` instead."
    )


def for_keras(batch: Batch) -> Tree:
    assert batch.values is not None
    x, y, weight = batch.values
    if weight is not None:
        return x, y, weight
    return (x,) if y is None else (x, y)


_Sequence = TypeVar("_Sequence", bound=LoaderDataset)


def with_loader(sequence: _Sequence, loader: Loader) -> _Sequence:
    """A copy of the sequence, of the user's class too, around a view of its loader."""
    view = copy.copy(sequence)
    view._adopt(loader)
    return view


def _refuse_hidden_wrapper() -> None:
    if keras_hook.is_asked_by_keras():
        raise ArgumentError(
            "A model is reading this sequence through a PyDataset in which it could not be found, "
            "so it cannot tell `fit` from `predict`. Keep it as an attribute of that PyDataset."
        )


class _Loop:
    """One pass of a `for` loop. It uses `sequence[index]`, so that a subclass takes part."""

    def __init__(self, sequence: LoaderDataset) -> None:
        self._sequence = sequence
        self._begin(current_read.get())

    def _begin(self, outer: KerasIteration | None) -> None:
        """Begin the pass. `outer` is the read of a model behind a user's generator, if any."""
        sequence = self._sequence
        loader = self._loader = sequence._ks_loader
        self._read = KerasIteration.within(outer, only=sequence)
        sequence._before_pass(loader, self._read)
        cursor = loader.passes.begin(len(loader), start=loader.passes.upcoming)
        self._read.cursors[loader], cursor.loop = cursor, weakref.ref(self._read)
        self._indices, self._has_read = iter(range(cursor.start.step, cursor.steps)), False

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        outer = current_read.get()
        if outer and not self._has_read and self._sequence._ks_loader is not self._loader:
            self._begin(outer)  # A generator expression opens its loop before the model reads it.
        self._has_read = True
        for index in self._indices:
            batch, origins = self._read.collect(self._sequence.__getitem__, index)
            pass_on(origins)
            own = [origin for origin in origins if origin.loader is self._loader]
            if is_left_out(own):
                continue
            if any(origin.is_stand_in for origin in own) and not self._read.for_model:
                self._loader.fetcher.reports.warn_once(
                    "empty batch",
                    "Every sample of a batch was bad. All hosts need the same number of steps, so "
                    "a good sample is repeated in its place.",
                )
            return batch
        raise StopIteration
