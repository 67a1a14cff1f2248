"""Runs a model on the batches of a sequence, once or for several draws of `augment`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_stream._util.trees import Array, Tree, TreePath, leaves_with_paths
from keras_stream.augment import Chain
from keras_stream.bridge.feed import Feed
from keras_stream.bridge.handover import Handover, Ready
from keras_stream.bridge.keras_hook import is_hub_task
from keras_stream.bridge.model_checks import Input
from keras_stream.bridge.outputs import Output, outputs_of
from keras_stream.bridge.reading import Purpose
from keras_stream.class_names import class_path
from keras_stream.errors import ArgumentError, DataError, Fix
from keras_stream.loader.parent.loader import Loader
from keras_stream.loader.parent.views import augmented_in_order
from keras_stream.loader.worker.steps import centred_steps, steps_of
from keras_stream.order.samples import as_array
from keras_stream.parts import Part, Role, X, Y
from keras_stream.roles import ROLES, are_coordinates
from keras_stream.sequences.stream import StreamSequence
from keras_stream.source import Source


class Predicted(NamedTuple):
    """One batch, with what the model gave for it."""

    rows: Array
    labels: Tree
    outputs: Tree
    ready: Ready


def laid_out_like(outputs: Tree, values: Sequence[Any]) -> Tree:
    """The structure of a model's outputs, with one of `values` in the place of each array."""
    remaining = iter(values)
    return keras.tree.map_structure(lambda _: next(remaining), outputs)


def described(model: Any, seq: StreamSequence, source: Source, outputs: Tree) -> list[Output]:
    """What each of the model's outputs predicts."""
    label_parts = source.label_parts() or seq._ks_label_parts
    return outputs_of(model, outputs, label_parts, _classes(seq, source))


def listed_labels(view: Loader) -> Tree:
    """The label of each sample of the source, in the model's numbers, if they are known unread."""
    listed = view.source.labels()
    return listed if view.mode.recoding is None else view.mode.recoding.labels(listed)


def places_in(view: Loader, rows: Array) -> Array:
    """The place of each of these samples in `seq.ordered()`."""
    samples = as_array(view.batches.share.samples)
    order = np.argsort(samples)
    return order[samples.searchsorted(rows, sorter=order)]


def _classes(seq: StreamSequence, source: Source) -> dict[TreePath, list[str]]:
    """The class names of each label. Data from `like` may have only those of its original."""
    names = seq.class_names
    if isinstance(names, dict):
        return {(*Y, output): list(own) for output, own in names.items()}
    return {class_path(source): list(names)} if names else {}


def pass_loaders(loader: Loader, augment: Any, passes: int) -> list[Loader]:
    """A view for each draw of `augment`, or without it a single one."""
    loader = loader.view(batch_size=loader.options.batch_size or 1)
    if augment is not None:
        # The images get the size that they have without `augment`, unless it crops them itself.
        sizing = [] if centred_steps(augment) else centred_steps(loader.options.augment)
        return augmented_in_order(loader, Chain(*sizing, augment) if sizing else augment, passes)
    if passes > 1:
        raise ArgumentError(f"`passes={passes}` needs `augment`, or each pass would be the same.")
    return [loader]


def feed_for(model: Any, seq: StreamSequence, one_shape: bool = False) -> Feed:
    handover = Handover(model, Purpose.PREDICTION)
    handover.may_skip = True
    handover.needs_full_batches |= one_shape
    feed = Feed(seq, handover)
    feed.keeps_stand_ins = True  # The passes of `augment` must stay in step.
    return feed


def predicted(model: Any, feed: Feed) -> Iterator[Predicted]:
    # The feed has already run a task's preprocessor.
    predict_on_batch = (keras.Model if is_hub_task(model) else type(model)).predict_on_batch
    for ready in feed.ready_batches():
        x, y, _ = keras.utils.unpack_x_y_sample_weight(ready.batch)
        try:
            outputs = predict_on_batch(model, x)
        except Exception:
            _refuse_whole_scenes(feed, ready)
            raise
        if ready.rows < ready.size:
            y, outputs = keras.tree.map_structure(
                lambda part, rows=ready.rows: None if part is None else part[:rows], (y, outputs)
            )
        yield Predicted(ready.origins[-1].batch.rows, y, outputs, ready)


def check_rows(outputs: Sequence[Any], rows: Array) -> None:
    for values in outputs:
        if np.shape(values)[:1] != (len(rows),):
            raise DataError(
                f"The model gave an output of shape {np.shape(values)} for {len(rows)} samples; "
                f"expected one row for each."
            )


def scene_part(source: Source) -> tuple[TreePath, Part]:
    """The part of x that scenes are in."""
    inputs = ((path, part) for path, part in source.parts.items() if path[0] == 0)
    return next((own for own in inputs if own[1].role in (Role.IMAGE, Role.VOLUME)), (X, Part()))


def grid_size(shape: Sequence[Any], axes: int, part: Part) -> tuple[Any, ...]:
    """The size of each scene or tile in a batch of this shape."""
    return tuple(shape[1 + bool(part.channels_first) :][:axes])


def _refuse_whole_scenes(feed: Feed, ready: Ready) -> None:
    """Name `tile` if a model that has failed was given scenes larger than its input."""
    source = ready.origins[-1].loader.source
    path, part = scene_part(source)
    shape = feed.handover.inputs.get(path, Input()).shape
    found = np.shape(dict(leaves_with_paths(ready.batch)).get(path, ()))
    if not (source.scene_axes and shape and len(shape) == len(found)):
        return
    wanted, size = (grid_size(own, source.scene_axes, part) for own in (shape, found))
    if None not in wanted and wanted != size:
        raise ArgumentError(
            f"The model takes inputs of the size {wanted}, but the samples have {size}.",
            Fix("tile", str(wanted), "to predict them tile by tile"),
            Fix("image_size", purpose="to the sequence, to resize images"),
        )


def averaged(draws: Sequence[Predicted], source: Source, augment: Any) -> Tree:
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
