"""Predictions that line up with their samples."""

import contextlib
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_stream._util.checks import check_flag, check_integer, check_kind, some_of
from keras_stream._util.files import atomic_file
from keras_stream._util.progress import progress_bar
from keras_stream._util.trees import (
    Array,
    Tree,
    TreePath,
    leaves_with_paths,
    map_with_paths,
)
from keras_stream.bridge.caller import with_layer_steps
from keras_stream.bridge.dataset import with_loader
from keras_stream.bridge.outputs import Output
from keras_stream.bridge.unscaling import Unscaling
from keras_stream.errors import ArgumentError, ArgumentTypeError, DataError
from keras_stream.loader.parent.loader import loader_of
from keras_stream.loader.worker.listed_steps import as_function
from keras_stream.loader.worker.padding import Padding
from keras_stream.parts import Part, Y
from keras_stream.roles import are_coordinates
from keras_stream.sequences.box_results import BoxResults
from keras_stream.sequences.predicting import (
    averaged,
    check_rows,
    described,
    feed_for,
    laid_out_like,
    listed_labels,
    pass_loaders,
    places_in,
    predicted,
)
from keras_stream.sequences.predictions import Origin, Predictions
from keras_stream.sequences.stream import StreamSequence
from keras_stream.sequences.tiled import Tiling, predict_tiled
from keras_stream.sequences.unpadded import Unpadding, may_have_steps, unpadded_labels, with_lengths
from keras_stream.stitching.sinks import open_npy, write_npy_header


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


class _Labels:
    """Collects the labels that go with the outputs.

    Those that the source lists are known unread, but padded to the longest of all, and with
    coordinates as the files have them. Such parts are taken from the batches.
    """

    def __init__(self, listed: Tree, parts: Mapping[TreePath, Part]) -> None:
        self._listed, self._parts = listed, parts
        self._template, self._listed_paths = listed, dict(leaves_with_paths(listed, Y)).keys()
        self._read: dict[TreePath, _InMemory] = {}

    def _has_coordinates(self, path: TreePath) -> bool:
        part = self._parts.get(path, Part())
        return part.is_declared and are_coordinates(part.role)

    def add(self, y: Tree, padding: Mapping[TreePath, Padding]) -> None:
        found = dict(leaves_with_paths(y, Y))
        if self._listed is None:
            if any(np.ndim(found[path]) > 2 and not self._has_coordinates(path) for path in found):
                return
            self._template = y
        for path, labels in found.items():
            differs = self._parts.get(path, Part()).varying or self._has_coordinates(path)
            if self._listed is None or (differs and path in self._listed_paths):
                for own in unpadded_labels(np.array(labels), padding.get(path)):
                    self._read.setdefault(path, _InMemory()).add(own)

    def result(self, rows: Array) -> Tree:
        def column(path: TreePath, listed: Array) -> Any:
            return self._read[path].result() if path in self._read else np.asarray(listed[rows])

        return map_with_paths(column, self._template, Y)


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
                f"{self._first.shape[1:]} and {batch.shape[1:]}. Leave `out` away, or fix the "
                "size. With `tile`, each scene gets a file of its own."
            )
        self._file.write(batch.tobytes())
        self._rows += len(batch)

    def _write_header(self) -> None:
        if self._first is not None:
            self._file.seek(0)
            write_npy_header(self._file, self._first.dtype, (self._rows, *self._first.shape[1:]))

    def result(self) -> Any:
        return open_npy(self._path)


def predict(
    model: Any,
    seq: StreamSequence,
    out: str | os.PathLike[str] | None = None,
    *,
    verbose: bool = True,
    augment: Any = None,
    passes: int = 1,
    tile: int | Sequence[int] | None = None,
    overlap: float | Sequence[float] | None = None,
    class_map: bool = False,
    file_format: str | None = None,
) -> Predictions:
    """Predict every sample once, in sample order, whatever `shuffle`, `augment` and skipping.

    Args:
        model: A Keras model.
        seq: One of our sequences.
        out: A `.npy` file to stream the values to, so that they need not fit in memory. A model
            with several outputs gets a file for each, such as `out.0.npy`. With `tile`, a folder
            that gets a file for each scene.
        verbose: Show progress.
        augment: A step, a function or a list of them, to run on each sample. It follows the seed of
            the sequence. Steps that move pixels at random are refused for outputs that may be
            about places, such as masks, anchors and keypoints.
        passes: Average the predictions for this many draws of `augment`.
        tile: Predict images, arrays or scans in tiles of this size, `batch_size` at a time, and
            blend those with Gaussian weights. One number stands for all axes.
        overlap: The share of a tile that the next one covers too, for all axes or for each. It is
            0.5 by default.
        class_map: With `tile`, keep only the number of each pixel's highest channel. A single
            channel gives 1 where its probability is above a half.
        file_format: With `tile` and `out`, `"npy"`, `"nii"` or `"nii.gz"`. By default, scans get
            `"nii.gz"` on the grid that they are stored on, and all else `"npy"`.

    Returns:
        An object with `keys`, a list of file paths or sample keys, and `values`, an array (mapped
        from disk with `out`) or the model's structure of arrays. Outputs whose shape varies come as
        a list with one array per sample. `indices` has each sample's place in `seq.ordered()`, and
        `labels` its label as in `seq.labels`, or else as in the batches; masks are left out.
        Classes have the numbers that the model was trained with. Its `to_csv(path, keep=[...])`
        writes the predictions beside the keys, or beside columns of the sequence's table. Boxes and
        keypoints are in the model's pixels, in `labels` too; `to_original` and `to_coco` take them
        back to those of each file. Maps, and outputs and labels for each token, point or other
        step, come without the padding of their batch. With `tile`, `values` has an array for each
        scene, and `paths` has the files that `out` got.

    Example:

    ```python
    predictions = ks.predict(model, seq)
    by_file = dict(zip(predictions.keys, predictions.values.argmax(axis=1)))

    segmenter = keras.Sequential([keras.Input((16, 16, 3)), keras.layers.Conv2D(2, 1)])
    maps = ks.predict(segmenter, seq, tile=16, class_map=True).values
    ```
    """
    if not isinstance(seq, StreamSequence):
        raise ArgumentTypeError(
            f"`seq` must be a keras_stream sequence. Received a {type(seq).__name__}."
        )
    if not isinstance(model, keras.Model):
        raise ArgumentTypeError(f"`model` must be a Keras model. Received: {model!r:.200}.")
    if augment is not None:
        augment = as_function("augment", with_layer_steps({"augment": augment})["augment"])
    passes = check_integer("passes", passes, 1)
    check_flag("class_map", class_map)
    if tile is not None:
        tiling = Tiling(tile, 0.5 if overlap is None else overlap, out, class_map, file_format)
        return predict_tiled(model, seq, tiling, augment, passes, verbose)
    of_tiles = {"overlap": overlap, "class_map": class_map or None, "file_format": file_format}
    if given := [name for name, value in of_tiles.items() if value is not None]:
        raise ArgumentError(f"`{given[0]}` needs `tile`, the size of the model's input.")
    check_kind("out", out, str | os.PathLike | None, "the path of a .npy file")
    if out is not None and (Path(out).suffix != ".npy" or not Path(out).parent.is_dir()):
        raise ArgumentError(
            f"`out` must be a .npy file in an existing folder, or with `tile` a folder. "
            f"Received: {out!r}."
        )
    return _predict_whole(model, seq, out, augment, passes, verbose)


def _predict_whole(
    model: Any, seq: StreamSequence, out: Any, augment: Any, passes: int, verbose: bool
) -> Predictions:
    loaders = pass_loaders(loader_of(seq), augment, passes)
    if may_have_steps(model):
        loaders = list(map(with_lengths, loaders))
    feeds = [feed_for(model, with_loader(seq, loader)) for loader in loaders]
    view = feeds[0].handover.view_of(loaders[0])
    source, labels = view.source, _Labels(listed_labels(view), view.source.parts)
    unscaling, unpadding = Unscaling(model, view.pipeline), Unpadding(model)
    rows_read: list[Array] = []
    sinks: list[_InMemory | _OnDisk] = []
    with (
        contextlib.ExitStack() as files,
        progress_bar("Predicting", "batches", len(view), verbose) as bar,
    ):
        for draws in zip(*(predicted(model, feed) for feed in feeds), strict=True):
            rows, y = draws[0].rows, draws[0].labels
            outputs = unscaling.outputs(averaged(draws, source, augment), rows)
            if not sinks:
                sinks = _sinks(out, outputs, files)
            if len(rows):  # Otherwise the batch only stood in for bad samples.
                check_rows(flat := keras.tree.flatten(outputs), rows)
                unpadded = unpadding.outputs(list(map(np.asarray, flat)), draws[0])
                for sink, batches in zip(sinks, unpadded, strict=True):
                    for own in batches:
                        sink.add(own)
                labels.add(unscaling.labels(y, rows), draws[0].ready.origins[-1].batch.padding)
            rows_read.append(rows)
            bar.update(1)
    arrays, rows = [sink.result() for sink in sinks], np.concatenate(rows_read)
    meanings = described(model, seq, source, outputs)
    layout = laid_out_like(outputs, [0] * len(arrays))
    stand_in = _made_up_coordinates(meanings, arrays)
    boxes = BoxResults(model, view, getattr(seq, "_ks_recipe", None), rows, stand_in)
    return Predictions(
        keys=[source.key(row) for row in rows.tolist()],
        values=laid_out_like(outputs, arrays),
        labels=labels.result(rows),
        indices=places_in(view, rows),
        _origin=Origin(source, rows, meanings, arrays, boxes, layout),
    )


def _made_up_coordinates(outputs: list[Output], values: list[Any]) -> Tree:
    """One sample's y, with distinct numbers in the shape of each output that has coordinates."""
    made_up = {
        output.path: np.arange(2, 2 + own[0].size, dtype=np.float32).reshape(own[0].shape)
        for output, own in zip(outputs, values, strict=True)
        if output.coordinates
    }
    return made_up[Y] if Y in made_up else {path[-1]: own for path, own in made_up.items()}


def _sinks(out: Any, outputs: Tree, files: contextlib.ExitStack) -> list[_InMemory | _OnDisk]:
    places = [place for place, _ in keras.tree.flatten_with_path(outputs)]
    if out is None:
        return [_InMemory() for _ in places]
    names = ([re.sub(r"[^\w-]", "_", str(part)) for part in place] for place in places)
    endings = [".".join(["", *name, "npy"]) for name in names]
    if len(set(endings)) < len(endings):
        raise ArgumentError(
            f"Several of the outputs {some_of(places)} would be written to one file, since the "
            "names of files keep only letters, digits and dashes. Rename them, or leave `out` away."
        )
    return [_OnDisk(Path(out).with_suffix(ending), files) for ending in endings]
