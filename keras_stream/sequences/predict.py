"""Predictions that line up with their samples."""

import contextlib
import dataclasses
import os
import re
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_stream._util.checks import check_kind
from keras_stream._util.files import atomic_file
from keras_stream._util.progress import progress_bar
from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError, ArgumentTypeError, DataError
from keras_stream.loader.loader import loader_of
from keras_stream.sequences.dataset import iterate, with_loader
from keras_stream.sequences.stream import StreamSequence


@dataclasses.dataclass(frozen=True)
class Predictions:
    """`values[i]` is the prediction for the sample `keys[i]`."""

    keys: list[str]
    values: Any


class _InMemory:
    """Collects one output of the model."""

    def __init__(self) -> None:
        self._batches: list[Array] = []

    def add(self, batch: Array) -> None:
        self._batches.append(batch)

    def result(self) -> Any:
        if len({batch.shape[1:] for batch in self._batches}) > 1:
            return [row for batch in self._batches for row in batch]
        return np.concatenate(self._batches)


class _OnDisk:
    """A `.npy` file that grows. NumPy leaves room in the header for the final row count."""

    def __init__(self, path: Path, files: contextlib.ExitStack) -> None:
        self._path = path
        self._file = files.enter_context(atomic_file(path))
        self._first: Array | None = None
        self._rows = 0
        files.callback(self._write_header)

    def add(self, batch: Array) -> None:
        if batch.dtype.name == "bfloat16":  # The format has no name for it.
            batch = batch.astype(np.float32)
        if self._first is None:
            self._first = batch[:0].copy()
            self._write_header()
        if batch.shape[1:] != self._first.shape[1:] or batch.dtype.hasobject:
            raise DataError(
                f"A .npy file needs numbers of one shape, but the predictions are {batch.dtype} of "
                f"{self._first.shape[1:]} and {batch.shape[1:]}. Leave `out` away, or fix the size."
            )
        self._file.write(batch.tobytes())
        self._rows += len(batch)

    def _write_header(self) -> None:
        if self._first is not None:
            shape = (self._rows, *self._first.shape[1:])
            self._file.seek(0)
            write: Any = np.lib.format.write_array_header_1_0
            write(
                self._file, {"descr": self._first.dtype.str, "fortran_order": False, "shape": shape}
            )

    def result(self) -> Any:
        return np.load(self._path, mmap_mode="r")


def predict(
    model: Any,
    seq: StreamSequence,
    out: str | os.PathLike[str] | None = None,
    *,
    verbose: bool = True,
) -> Predictions:
    """Predict every sample once, in sample order, whatever `shuffle`, `augment` and skipping.

    Args:
        model: A Keras model.
        seq: One of our sequences.
        out: A `.npy` file to stream the values to, so that they need not fit in memory. A model
            with several outputs gets a file for each, such as `out.0.npy`.
        verbose: Show progress.

    Returns:
        An object with `keys`, a list of file paths or sample keys, and `values`, an array (mapped
        from disk with `out`) or the model's structure of arrays. Outputs whose shape varies come as
        a list with one array per sample.

    Example:

    ```python
    predictions = ks.predict(model, seq)
    by_file = dict(zip(predictions.keys, predictions.values.argmax(axis=1)))
    ```
    """
    if not isinstance(seq, StreamSequence):
        raise ArgumentTypeError(
            f"`seq` must be a keras_stream sequence. Received a {type(seq).__name__}."
        )
    if not hasattr(model, "predict_on_batch"):
        raise ArgumentTypeError(f"`model` must be a Keras model. Received: {model!r:.200}.")
    check_kind("out", out, str | os.PathLike | None, "the path of a .npy file")
    if out is not None and (Path(out).suffix != ".npy" or not Path(out).parent.is_dir()):
        raise ArgumentError(f"`out` must be a .npy file in an existing folder. Received: {out!r}.")
    loader = loader_of(seq).each_once(shuffle=False)
    latest: list[Array] = []
    loader.observers.append(lambda delivery: latest.append(delivery.rows))
    keys: list[str] = []
    sinks: list[_InMemory | _OnDisk] = []
    with (
        contextlib.ExitStack() as files,
        progress_bar("Predicting", "batches", len(loader), verbose) as bar,
    ):
        for batch in iterate(with_loader(seq, loader), for_model=True):
            rows = latest[-1]
            latest.clear()
            outputs = model.predict_on_batch(batch[0] if isinstance(batch, tuple) else batch)
            if not sinks:
                sinks = [
                    _sink(out, place, files) for place, _ in keras.tree.flatten_with_path(outputs)
                ]
            for sink, values in zip(sinks, keras.tree.flatten(outputs), strict=True):
                if len(rows) and np.shape(values)[:1] != (len(rows),):
                    raise DataError(
                        f"The model gave an output of shape {np.shape(values)} for {len(rows)} "
                        f"samples; expected one row for each."
                    )
                if len(rows):  # Otherwise the batch only stood in for bad samples.
                    sink.add(np.asarray(values))
            keys += map(loader.source.key, rows.tolist())
            bar.update(1)
    results = iter([sink.result() for sink in sinks])
    return Predictions(keys, keras.tree.map_structure(lambda _: next(results), outputs))


def _sink(out: Any, place: tuple[Any, ...], files: contextlib.ExitStack) -> _InMemory | _OnDisk:
    if out is None:
        return _InMemory()
    names = [re.sub(r"[^\w-]", "_", str(part)) for part in place]
    return _OnDisk(Path(out).with_suffix(".".join(["", *names, "npy"])), files)
