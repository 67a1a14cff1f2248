"""Predictions that line up with their samples."""

import contextlib
import math
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_stream._util.checks import check_integer, check_kind
from keras_stream._util.files import atomic_file
from keras_stream._util.progress import progress_bar
from keras_stream._util.trees import (
    Array,
    Tree,
    TreePath,
    leaves,
    leaves_with_paths,
    map_leaves,
    map_with_paths,
)
from keras_stream.augment import Chain
from keras_stream.bridge.caller import with_layer_steps
from keras_stream.bridge.dataset import with_loader
from keras_stream.bridge.feed import Feed
from keras_stream.bridge.handover import Handover
from keras_stream.bridge.keras_hook import is_hub_task
from keras_stream.bridge.outputs import outputs_of
from keras_stream.bridge.reading import Purpose
from keras_stream.bridge.unscaling import Unscaling
from keras_stream.errors import ArgumentError, ArgumentTypeError, DataError, Fix
from keras_stream.loader.parent.loader import Loader, loader_of
from keras_stream.loader.worker.listed_steps import as_function
from keras_stream.loader.worker.steps import centred_steps, steps_of
from keras_stream.order.samples import as_array
from keras_stream.parts import Part, Role, Y
from keras_stream.roles import ROLES, are_coordinates
from keras_stream.sequences.box_results import BoxResults
from keras_stream.sequences.predictions import Origin, Predictions
from keras_stream.sequences.stream import StreamSequence
from keras_stream.source import Source, class_path


class _Predicted(NamedTuple):
    """One batch, with what the model gave for it."""

    rows: Array
    labels: Tree
    outputs: Tree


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
    augment: Any = None,
    passes: int = 1,
) -> Predictions:
    """Predict every sample once, in sample order, whatever `shuffle`, `augment` and skipping.

    Args:
        model: A Keras model.
        seq: One of our sequences.
        out: A `.npy` file to stream the values to, so that they need not fit in memory. A model
            with several outputs gets a file for each, such as `out.0.npy`.
        verbose: Show progress.
        augment: A step, a function or a list of them, to run on each sample. It follows the seed of
            the sequence. Steps that move pixels at random are refused for outputs that may be
            about places, such as masks, anchors and keypoints.
        passes: Average the predictions for this many draws of `augment`.

    Returns:
        An object with `keys`, a list of file paths or sample keys, and `values`, an array (mapped
        from disk with `out`) or the model's structure of arrays. Outputs whose shape varies come as
        a list with one array per sample. `indices` has each sample's place in `seq.ordered()`, and
        `labels` its label as in `seq.labels`, or else as in the batches; masks are left out.
        Classes have the numbers that the model was trained with. Its `to_csv(path, keep=[...])`
        writes the predictions beside the keys, or beside columns of the sequence's table. For a
        detector, `to_original` and `to_coco` map boxes back to the pixels of each file.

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
    if not isinstance(model, keras.Model):
        raise ArgumentTypeError(f"`model` must be a Keras model. Received: {model!r:.200}.")
    check_kind("out", out, str | os.PathLike | None, "the path of a .npy file")
    if out is not None and (Path(out).suffix != ".npy" or not Path(out).parent.is_dir()):
        raise ArgumentError(f"`out` must be a .npy file in an existing folder. Received: {out!r}.")
    if augment is not None:
        augment = as_function("augment", with_layer_steps({"augment": augment})["augment"])
    loaders = _loaders(loader_of(seq), augment, check_integer("passes", passes, 1))
    feeds = [_feed(model, with_loader(seq, loader)) for loader in loaders]
    view = feeds[0].handover.view_of(loaders[0])
    source, samples = view.source, as_array(view.batches.share.samples)
    listed = source.labels()
    if view.mode.recoding is not None:
        listed = view.mode.recoding.labels(listed)
    unscaling = Unscaling(model, view.pipeline)
    rows_read: list[Array] = []
    labels_read: list[Tree] = []
    sinks: list[_InMemory | _OnDisk] = []
    with (
        contextlib.ExitStack() as files,
        progress_bar("Predicting", "batches", len(view), verbose) as bar,
    ):
        for draws in zip(*(_predicted(model, feed) for feed in feeds), strict=True):
            rows, y = draws[0].rows, draws[0].labels
            outputs = unscaling.outputs(_averaged(draws, source, augment), rows)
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
            rows_read.append(rows)
            if listed is None and len(rows) and all(np.ndim(leaf) <= 2 for leaf in leaves(y)):
                labels_read.append(map_leaves(np.array, unscaling.labels(y, rows)))
            bar.update(1)
    arrays, rows = [sink.result() for sink in sinks], np.concatenate(rows_read)
    results = iter(arrays)
    if listed is None:
        labels = _joined(labels_read)
    else:
        labels = map_leaves(lambda leaf: np.asarray(leaf[rows]), listed)
    order = np.argsort(samples)
    label_parts = source.label_parts() or seq._ks_label_parts
    described = outputs_of(model, outputs, label_parts, _classes(seq, source))
    return Predictions(
        keys=[source.key(row) for row in rows.tolist()],
        values=keras.tree.map_structure(lambda _: next(results), outputs),
        labels=labels,
        indices=order[samples.searchsorted(rows, sorter=order)],
        _origin=Origin(
            source,
            rows,
            described,
            arrays,
            BoxResults(model, view, getattr(seq, "_ks_recipe", None), rows),
        ),
    )


def _classes(seq: StreamSequence, source: Source) -> dict[TreePath, list[str]]:
    """The class names of each label. Data from `like` may have only those of its original."""
    names = seq.class_names
    if isinstance(names, dict):
        return {(*Y, output): list(own) for output, own in names.items()}
    return {class_path(source): list(names)} if names else {}


def _loaders(loader: Loader, augment: Any, passes: int) -> list[Loader]:
    loader = loader.view(batch_size=loader.options.batch_size or 1)
    if augment is not None:
        # The images get the size that they have without `augment`, unless it crops them itself.
        sizing = [] if centred_steps(augment) else centred_steps(loader.options.augment)
        return loader.augmented_in_order(Chain(*sizing, augment) if sizing else augment, passes)
    if passes > 1:
        raise ArgumentError(f"`passes={passes}` needs `augment`, or each pass would be the same.")
    return [loader]


def _feed(model: Any, seq: StreamSequence) -> Feed:
    handover = Handover(model, Purpose.PREDICTION)
    handover.may_skip = True
    feed = Feed(seq, handover)
    feed.keeps_stand_ins = True  # The passes of `augment` must stay in step.
    return feed


def _predicted(model: Any, feed: Feed) -> Iterator[_Predicted]:
    # The feed has already run a task's preprocessor.
    predict_on_batch = (keras.Model if is_hub_task(model) else type(model)).predict_on_batch
    for ready in feed.ready_batches():
        x, y, _ = keras.utils.unpack_x_y_sample_weight(ready.batch)
        outputs = predict_on_batch(model, x)
        if ready.rows < ready.size:
            y, outputs = keras.tree.map_structure(
                lambda part, rows=ready.rows: None if part is None else part[:rows], (y, outputs)
            )
        yield _Predicted(ready.origins[-1].batch.rows, y, outputs)


def _averaged(draws: Sequence[_Predicted], source: Source, augment: Any) -> Tree:
    """The mean of the outputs for several draws of `augment` on one batch."""
    first = draws[0]
    _check_has_no_places(first.outputs, source, augment)
    for other in draws[1:]:
        if failed := np.setxor1d(first.rows, other.rows).tolist():
            raise DataError(
                f"`augment` failed for {source.key(failed[0])!r} in only some of the passes."
            )
    if len(draws) == 1:
        return first.outputs

    def mean(*outputs: Array) -> Array:
        kind = outputs[0].dtype if outputs[0].dtype.kind not in "biu" else np.float32
        return np.asarray(np.mean(outputs, axis=0, dtype=np.float64).astype(kind))

    return keras.tree.map_structure(mean, *(draw.outputs for draw in draws))


def _check_has_no_places(outputs: Tree, source: Source, augment: Any) -> None:
    """Refuse outputs that may be about places in an image which `augment` has moved at random."""
    steps = steps_of("augment", augment)
    moving = [step for step in steps if step.is_random and step.moves_pixels]
    labels = source.parts.get(Y, Part())
    if not moving or (labels.is_declared and labels.role is Role.NUMBERS):
        return
    has_coordinates = any(
        are_coordinates(role)
        for role in (
            *(part.role for path, part in source.parts.items() if path[0] == 1),
            *(ROLES[name] for name in source.declared_roles.values()),
        )
    )
    for output in keras.tree.flatten(outputs):
        shape = np.shape(output)[1:]
        if math.prod(shape[:-1]) > 1 or (has_coordinates and math.prod(shape) > 1):
            raise ArgumentError(
                f"{type(moving[0]).__name__} in `augment` moves the pixels, and the model's output "
                f"of shape {shape} may have pixels, anchors or coordinates of its own, which would "
                "no longer lie where the file's do. Predict each flip by itself, and undo it.",
                Fix("roles", '{"y": "numbers"}', "to the sequence if no output is about a place"),
            )


def _joined(batches: list[Tree]) -> Tree:
    def column(path: Any, _: Array) -> Any:
        sink = _InMemory()
        for batch in batches:
            sink.add(dict(leaves_with_paths(batch))[path])
        return sink.result()

    return map_with_paths(column, batches[0]) if batches else None


def _sink(out: Any, place: tuple[Any, ...], files: contextlib.ExitStack) -> _InMemory | _OnDisk:
    if out is None:
        return _InMemory()
    names = [re.sub(r"[^\w-]", "_", str(part)) for part in place]
    return _OnDisk(Path(out).with_suffix(".".join(["", *names, "npy"])), files)
