"""Speaks the `PyDataset` protocol to Keras on behalf of a `Loader`."""

import copy
import functools
import operator
import weakref
from collections.abc import Iterator
from types import TracebackType
from typing import Any, Self, TypeVar

import keras

from keras_stream._util.trees import Tree, map_leaves
from keras_stream.errors import (
    ArgumentError,
    ArgumentTypeError,
    BatchIndexError,
    ReadOnlyError,
    warn,
)
from keras_stream.loader.loader import HasLoader, Loader, changes_batches
from keras_stream.loader.passes import Cursor, Position
from keras_stream.loader.pipeline import Batch
from keras_stream.sequences import backends, keras_hook
from keras_stream.sequences.hosts import Agreement
from keras_stream.sequences.keras_hook import Read, current_read

keras_hook.install()


class LoaderDataset(keras.utils.PyDataset, HasLoader):  # type: ignore[misc]
    """Hands a loader's batches to Keras, to `for` loops and to plain indexing."""

    def __init__(self, loader: Loader) -> None:
        super().__init__()
        self._agreement = Agreement()
        self._on_tensorflow = keras.backend.backend() == "tensorflow"
        self._adopt(loader)

    def _adopt(self, loader: Loader) -> None:
        self._ks_loader = loader
        self._agreement, self._shapes = copy.copy(self._agreement), backends.TensorFlowShapes()

    def __len__(self) -> int:
        return len(self._ks_loader)

    @property
    def num_batches(self) -> int:
        """The batches in a pass; those of all hosts, where Keras shares them out itself."""
        hosts = self._ks_loader.hosts
        return len(self) * (hosts.total if hosts.keras_deals else 1)

    def __getitem__(self, index: int) -> Any:
        loader, read = self._ks_loader, current_read.get()
        if read is None or read.is_between_passes or (read.only_own and read.dataset is not self):
            index = _checked_index(index, len(self))
            return self._serve(loader.fetch(loader.passes.direct(len(self)), index), False)
        index = _checked_index(index, len(self) if read.only_own else self.num_batches)
        # A subclass or a wrapper gets plain arrays, whatever the model will need.
        for_model = read.for_model and read.dataset is self
        for_model = for_model and (read.only_own or not changes_batches(self))
        if read.probes_shapes:
            return self._probe(read, index, for_model)
        if loader not in read.cursors:
            read.cursors[loader] = self._begin_for_keras(read)
        return self._serve(loader.fetch(read.cursors[loader], index), for_model)

    def __iter__(self) -> Iterator[Any]:
        keras_hook.refuse_keras_hub()
        return iterate(self, for_model=False)

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Any:
        """Without Grain, KerasHub has TensorFlow convert what it is given."""
        import tensorflow as tf

        keras_hook.refuse_keras_hub()
        return tf.convert_to_tensor([self[index] for index in range(len(self))], dtype, name=name)

    def _begin_pass(self, for_model: bool, **how: Any) -> Cursor:
        loader = self._ks_loader
        self._agreement.check(loader, for_model)
        if dropped := loader.batches.share.dropped:
            loader.fetcher.reports.warn_once(
                f"dropped from {len(loader.samples)}",
                f"{dropped:,} of {len(loader.samples):,} samples are left out of each pass, "
                f"so that all hosts and devices get batches that fit together.",
            )
        return loader.passes.begin(len(self), **how)

    def _begin_for_keras(self, read: Read) -> Cursor:
        loader, steps = self._ks_loader, len(self)
        shuffle = loader.options.shuffle or loader.hosts.keras_deals
        if keras_hook.builds_model():
            return loader.passes.peek(steps, rebind=shuffle, probing=True)
        if loader.passes.upcoming.step:
            warn(
                "Keras reads whole passes, so the one that `set_state` was in starts "
                "again. To resume `fit` in mid-epoch, use `ks.callbacks.Resume`."
            )
        return self._begin_pass(True, rebind=shuffle, order=None if shuffle else read.order(steps))

    def _probe(self, read: Read, index: int, for_model: bool) -> Any:
        loader = self._ks_loader
        batch = loader.fetch(loader.passes.peek(len(self), probing=True), index)
        values = for_keras(batch)
        if not loader.pipeline.has_fixed_shapes(loader.random):
            values = self._shapes.probe(index, values, batch.varying_axes, read.model())
        return self._hand_over(values, for_model)

    def _serve(self, batch: Batch, for_model: bool) -> Any:
        values = for_keras(batch)
        if not self._on_tensorflow:
            backends.warn_of_narrowing(values, self._ks_loader.fetcher.reports)
        if for_model:
            self._shapes.check(values)
        return self._hand_over(values, for_model)

    def _hand_over(self, values: Tree, for_model: bool) -> Any:
        if self._ks_loader.options.batch_size is None:
            if for_model:
                raise ArgumentError("A model needs batches, but this sequence has batch_size=None.")
            return map_leaves(lambda leaf: leaf[0], values)
        return (
            backends.text_to_tensors(values) if for_model and self._ks_loader.has_text else values
        )

    def on_epoch_begin(self) -> None:
        """Keras calls this. There is no need to do so yourself."""
        if current_read.get() is None and keras_hook.calls_epoch_hook():
            self._ks_loader.passes.forget_direct_reads()  # Probes must not count towards a pass.
            self._ks_loader.fetcher.reports.warn_once(
                "unknown Keras",
                f"{keras_hook.unknown_keras()}. Each pass still has every sample once, but reading "
                "is slower, and samples are shuffled and augmented anew only after an epoch that "
                "has read a whole pass. Upgrade keras_stream.",
            )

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
        self._ks_loader.passes.end_direct(only_if_finished=keras_hook.calls_epoch_hook())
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
        f"batches. Pass `{name}=` to the constructor instead."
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


def iterate(
    sequence: LoaderDataset, for_model: bool, start: Position | None = None
) -> Iterator[Any]:
    """One pass. It goes through `sequence[index]`, so that a subclass takes part."""
    loader = sequence._ks_loader
    cursor = sequence._begin_pass(for_model, start=start or loader.passes.upcoming)
    read = Read(sequence, for_model, cursors={loader: cursor}, only_own=True)
    cursor.loop = weakref.ref(read)
    return map(
        functools.partial(read.call, sequence.__getitem__), range(cursor.start, len(sequence))
    )
