"""Predicts scenes tile by tile."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_stream._util.checks import check_kind
from keras_stream._util.progress import progress_bar
from keras_stream._util.trees import Array, Tree, map_leaves
from keras_stream.bridge.dataset import with_loader
from keras_stream.bridge.feed import Feed
from keras_stream.bridge.handover import Handover
from keras_stream.bridge.model_checks import Input, fixed_batch_size, match_inputs
from keras_stream.bridge.outputs import SIGMOID, Output
from keras_stream.bridge.reading import Purpose
from keras_stream.errors import ArgumentError, DataError, Fix
from keras_stream.loader.parent.loader import loader_of
from keras_stream.sequences import predicting
from keras_stream.sequences.predictions import Origin, Predictions
from keras_stream.sequences.stream import StreamSequence
from keras_stream.source import Source
from keras_stream.stitching.folder import Folder
from keras_stream.stitching.grid import Shape
from keras_stream.stitching.names import output_names
from keras_stream.stitching.outputs import Classes, Layout, Result, layout_of
from keras_stream.stitching.sinks import StoredValues
from keras_stream.stitching.stitcher import Stitcher
from keras_stream.stitching.tiles import Needs, Tiles, checked_tile, scenes_behind


class Tiling(NamedTuple):
    """The arguments of `predict` that are about tiles, as the user gave them."""

    tile: Any
    overlap: Any
    out: str | os.PathLike[str] | None
    class_map: bool
    file_format: str | None

    def folder_for(self, source: Source) -> Folder | None:
        check_kind("out", self.out, str | os.PathLike | None, "the path of a folder")
        if self.out is None and self.file_format is not None:
            raise ArgumentError("`file_format` needs `out`, the folder to write to.")
        return None if self.out is None else Folder(self.out, source, self.file_format)


def predict_tiled(
    model: Any, seq: StreamSequence, tiling: Tiling, augment: Any, passes: int, verbose: bool
) -> Predictions:
    handover, scenes = Handover(model, Purpose.PREDICTION), scenes_behind(loader_of(seq))
    size, inputs = checked_tile(scenes.source, tiling.tile), handover.checks.inputs
    view = handover.view_of(scenes)
    source = view.source
    _check_suits_model(size, source, inputs)
    folder = tiling.folder_for(source)
    needs = Needs(fixed_batch_size(inputs), _declared_channels(model, source, len(size)))
    tiles = Tiles(scenes, size, tiling.overlap, needs, verbose)
    stitcher: Stitcher | None = None
    with contextlib.ExitStack() as stack:
        stack.callback(tiles.loader.close)
        bar = stack.enter_context(progress_bar("Predicting", "tiles", tiles.total, verbose))
        for rows, outputs in _batches(model, seq, tiles, augment, passes):
            arrays = _arrays_of(outputs, rows)
            if stitcher is None:
                structure = keras.tree.map_structure(lambda _: 0, outputs)
                described = predicting.described(model, seq, source, outputs)
                results = _results(outputs, described, tiles, tiling.class_map)
                stitcher = stack.enter_context(Stitcher(tiles, results, folder))
            stitcher.add(rows, arrays)
            bar.update(len(rows))
    if stitcher is None or not stitcher.finished:
        raise DataError("No scene could be read whole. `seq.skipped` says why.")
    rows = np.array(list(stitcher.finished))
    columns: list[Any] = [list(own) for own in zip(*stitcher.finished.values(), strict=True)]
    values, paths = columns, None
    if folder is not None:
        values = [StoredValues(own) for own in columns]
        paths = predicting.laid_out_like(
            structure, [[str(stored.path) for stored in own] for own in columns]
        )
    return Predictions(
        keys=[source.key(row) for row in rows.tolist()],
        values=predicting.laid_out_like(structure, values),
        labels=map_leaves(lambda leaf: np.asarray(leaf[rows]), predicting.listed_labels(view)),
        indices=predicting.places_in(view, rows),
        _origin=Origin(source, rows, described, [[] for _ in columns]),  # They fit no CSV file.
        paths=paths,
    )


def _declared_channels(model: Any, source: Source, axes: int) -> int:
    axis = 1 if predicting.scene_part(source)[1].channels_first else -1
    shapes = (output.shape for output in getattr(model, "outputs", None) or ())
    return sum(shape[axis] or 1 for shape in shapes if len(shape) == axes + 2) or 1


def _check_suits_model(size: Shape, source: Source, inputs: list[Input]) -> None:
    path, part = predicting.scene_part(source)
    paths = [own for own in source.parts if own[0] == 0] or [path]
    shape = match_inputs(inputs, paths).get(path, Input()).shape
    if shape is None or len(shape) != len(size) + 2:
        return
    wanted = predicting.grid_size(shape, len(size), part)
    fitting = tuple(own or side for own, side in zip(wanted, size, strict=True))
    if fitting != size:
        raise ArgumentError(
            f"The model takes inputs of the size {wanted}, but the tiles have {size}.",
            Fix("tile", str(fitting)),
        )


def _batches(
    model: Any, seq: StreamSequence, tiles: Tiles, augment: Any, passes: int
) -> Iterator[tuple[Array, Tree]]:
    """The numbers of the good tiles in each batch, and the model's outputs for them."""
    loaders = predicting.pass_loaders(tiles.loader, augment, passes)
    feeds = [predicting.feed_for(model, with_loader(seq, own), one_shape=True) for own in loaders]
    _check_keeps_size(feeds[0], tiles)
    for draws in zip(*(predicting.predicted(model, feed) for feed in feeds), strict=True):
        if len(draws[0].rows):  # Otherwise the batch only stood in for bad tiles.
            yield draws[0].rows, predicting.averaged(draws, tiles.scenes, augment)


def _check_keeps_size(feed: Feed, tiles: Tiles) -> None:
    """Refuse tiles that a function has made another size: a crop would look like a resizing."""
    ready, (_, part) = feed.probes[0], predicting.scene_part(tiles.scenes)
    shapes = [tuple(np.shape(leaf)) for leaf in keras.tree.flatten(ready.batch[0])]
    if not any(predicting.grid_size(own, len(tiles.size), part) == tiles.size for own in shapes):
        raise ArgumentError(
            f"A function of the sequence has turned tiles of the size {tiles.size} into inputs of "
            f"the shape {shapes[0][1:]}, so it is not known where the outputs lie. Resize or "
            "transpose in the model, or predict with `seq.with_options(transform=...)`."
        )


def _arrays_of(outputs: Tree, rows: Array) -> list[Array]:
    arrays = [np.asarray(output) for output in keras.tree.flatten(outputs)]
    predicting.check_rows(arrays, rows)
    return arrays


def _results(outputs: Tree, described: list[Output], tiles: Tiles, class_map: bool) -> list[Result]:
    places, arrays = zip(*keras.tree.flatten_with_path(outputs), strict=True)
    channels_first = bool(predicting.scene_part(tiles.scenes)[1].channels_first)
    results = []
    for array, output, suffix in zip(arrays, described, output_names(places), strict=True):
        name = f"The model's output {suffix[1:]!r}" if suffix else "The model's output"
        layout = layout_of(name, np.asarray(array), tiles.size, channels_first)
        results.append(
            Result(layout, _classes(name, layout, output) if class_map else None, suffix)
        )
    return results


def _classes(name: str, layout: Layout, output: Output) -> Classes:
    if layout.channels > 1:
        return Classes(layout.channels)
    if output.activation != SIGMOID or output.from_logits is None:
        raise ArgumentError(
            f"{name} has one channel, and neither its last layer nor its loss says that it is a "
            "probability or a logit. End the model in a sigmoid, or leave `class_map` out."
        )
    return Classes(1, 0.0 if output.from_logits else 0.5)
