"""Converts or refuses the values that a model would destroy or misread in silence."""

import contextlib
import functools
import weakref
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_stream._util.trees import Array, TreePath, spell_path
from keras_stream.bridge.backends import NARROWED, narrows_64_bits
from keras_stream.bridge.keras_hook import layers_of
from keras_stream.bridge.targets import CTC, Target
from keras_stream.errors import DataError, Fix, warn
from keras_stream.loader.worker.pipeline import Pipeline
from keras_stream.parts import MASK_ROLES, NO_CLASS, Part, Role

_8_BIT_SCALES = (1 / 255, 1 / 127.5)
_CHANCE_TOLERANCE = 1e-3
_PAD_WITH_0 = Fix("pad_value", "0", "if they are made from the labels")

built_from_a_batch: "weakref.WeakSet[Any]" = weakref.WeakSet()
"""Models that we have built. A `Sequential` one then shows that batch's shape as its input."""


class Input(NamedTuple):
    """What the model says about one of its inputs."""

    name: str = ""
    shape: tuple[int | None, ...] | None = None
    dtype: str | None = None
    rows: int | None = None
    """The size of the Embedding that it goes straight into."""


def inputs_of(model: Any) -> list[Input]:
    """The inputs of a model; empty if it does not declare them."""
    tensors = []
    with contextlib.suppress(AttributeError, ValueError):
        tensors = [] if model in built_from_a_batch else list(model.inputs or ())
    embeddings = [layer for layer in model.layers if isinstance(layer, keras.layers.Embedding)]
    if not tensors and isinstance(model, keras.Sequential) and embeddings[:1] == model.layers[:1]:
        return [Input(rows=layer.input_dim) for layer in embeddings[:1]]
    inputs = []
    for tensor in tensors:
        sizes = [layer.input_dim for layer in embeddings if getattr(layer, "input", 0) is tensor]
        dtype = keras.backend.standardize_dtype(tensor.dtype)
        inputs.append(Input(tensor.name, tuple(tensor.shape), dtype, min(sizes, default=None)))
    return inputs


def match_inputs(inputs: list[Input], paths: list[TreePath]) -> dict[TreePath, Input]:
    """Pairs the parts of x with the inputs as Keras does: by name, or else in order."""
    by_name: dict[TreePath, Input] = {(0, wanted.name): wanted for wanted in inputs}
    if inputs and by_name.keys() <= set(paths):
        return by_name
    if len(paths) != len(inputs):
        return dict.fromkeys(paths, Input())
    return dict(zip(sorted(paths), inputs, strict=True))


class InputChecks:
    """Looks at each part of x on its way into one model."""

    def __init__(self, model: Any) -> None:
        self.inputs = inputs_of(model)
        layers = layers_of(model)
        embeddings = [layer for layer in layers if isinstance(layer, keras.layers.Embedding)]
        self._embeds = bool(embeddings)
        self.masks_zeros = any(layer.mask_zero for layer in embeddings)
        self._for_8_bits = next(filter(_expects_8_bits, layers), None)

    def checked(
        self, path: TreePath, values: Array, wanted: Input, part: Part, pipeline: Pipeline
    ) -> Array:
        if values.dtype.kind not in "iuf" or not values.size:
            return values
        if wanted.rows is not None:
            _check_ids(path, values, wanted.rows)
        elif self._embeds and _ends_in_label_padding(values) and pipeline.pads:
            raise DataError(
                f"The rows of {spell_path(path)} end in {NO_CLASS}, which pads labels, but an "
                "Embedding has no such row.",
                _PAD_WITH_0,
            )
        values = convertible(path, values, wanted.dtype)
        if self._for_8_bits and part.role is Role.IMAGE and values.dtype == np.uint16:
            self._check_depth(path, values)
        return values

    def _check_depth(self, path: TreePath, pixels: Array) -> None:
        top = pixels.max()
        if top > 255 and self._for_8_bits is not None:
            raise DataError(
                f"{spell_path(path)} has 16-bit pixels up to {top}, but the model's layer "
                f"{self._for_8_bits.name!r} is made for values up to 255. Give that layer "
                "`scale=1 / 65535`.",
                Fix("dtype", '"uint8"', "to the sequence, to read 8 bits"),
            )


def _expects_8_bits(layer: Any) -> bool:
    if getattr(layer, "_is_8_bit_preset", False):
        return True
    scale = layer.scale if isinstance(layer, keras.layers.Rescaling) else None
    return isinstance(scale, float) and bool(np.isclose(scale, _8_BIT_SCALES).any())


def doubt_shape(path: TreePath, values: Array, wanted: Input, varying: tuple[int, ...]) -> None:
    """Warn if the values lack the shape that the model's input declares.

    A `Sequential` model takes any size that its layers do, so we cannot know whether that is meant.
    """
    shape = wanted.shape
    if shape is None or len(shape) != values.ndim:
        return
    sizes = enumerate(zip(shape[1:], values.shape[1:], strict=True))
    if any(size not in (None, found) and axis not in varying for axis, (size, found) in sizes):
        warn(
            f"The model's input {wanted.name!r} has samples of shape {shape[1:]}, but those of "
            f"{spell_path(path)} have {values.shape[1:]}. Give the sequence that size, or give "
            "`keras.Input` None for an axis that may vary. For larger scenes, `ks.predict` has "
            "`tile`."
        )


def _check_ids(path: TreePath, ids: Array, rows: int) -> None:
    low, high = ids.min(), ids.max()
    if low < 0 or high >= rows:
        problem = (
            f"{spell_path(path)} holds numbers from {low} to {high}, but goes into an Embedding "
            f"with rows from 0 to {rows - 1}."
        )
        if low < 0:
            raise DataError(problem, _PAD_WITH_0)
        raise DataError(
            f"{problem} Raise its `input_dim`; a category that training lacks needs one more row."
        )


def _ends_in_label_padding(values: Array) -> bool:
    if values.dtype.kind != "i" or values.ndim != 2:
        return False
    return bool((values[:, -1] == NO_CLASS).any() and (values[:, 0] >= 0).all())


def convertible(path: TreePath, values: Array, dtype: str | None) -> Array:
    """The values in a form that survives the way to the device, and a cast to `dtype` there."""
    if dtype in ("bfloat16", "bool", "string"):
        dtype = "float32" if dtype == "bfloat16" else None
    travels_as = _name_of(values.dtype)
    if values.itemsize == 8 and narrows_64_bits():
        travels_as = NARROWED[travels_as]
        if dtype is not None and np.dtype(dtype).kind == "f" and values.dtype.kind != "f":
            values = values.astype(np.float32)  # Or they would wrap first.
            travels_as = "float32"
        elif not _fits(values, np.dtype(travels_as)):
            raise DataError(
                f"{_holds(path, values)}, which do not survive: Keras narrows 64-bit data to 32 "
                f"bits on {keras.backend.backend()}. Rescale or re-index them in `transform`, or "
                "turn on the backend's 64-bit mode."
            )
    if dtype is None or dtype == travels_as or np.can_cast(travels_as, dtype):
        return values
    wanted = np.dtype(dtype)
    if wanted.kind != "f" and values.dtype.kind == "f":
        values = _whole(path, values, wanted)
    if not _fits(values, wanted):
        raise DataError(
            f"{_holds(path, values)}, which do not fit the model's input of dtype {dtype}. Leave "
            "`dtype` out of `keras.Input`, or rescale them in `transform`."
        )
    return values


@functools.cache
def _name_of(dtype: np.dtype[Any]) -> str:
    """NumPy works the name out anew each time, which takes longer than the checks of a batch."""
    return dtype.name


def _whole(path: TreePath, values: Array, dtype: np.dtype[Any]) -> Array:
    """The values as whole numbers. Keras would cut fractions off, which only pixels may lose."""
    rounded: Array = np.rint(values)
    are_pixels = dtype.kind == "u" and values.ndim >= 4 and values.max() > 1
    if not (are_pixels or np.array_equal(rounded, values)):
        raise DataError(
            f"{_holds(path, values)}, whose fractions the model's input of dtype {dtype} would cut "
            "off. Leave `dtype` out of `keras.Input`."
        )
    return rounded


def _fits(values: Array, dtype: np.dtype[Any]) -> bool:
    if dtype.kind != "f":
        return bool(np.iinfo(dtype).min <= values.min() and values.max() <= np.iinfo(dtype).max)
    most = float(np.finfo(dtype).max)
    if values.dtype.kind != "f" and np.iinfo(values.dtype).max < most:
        return True
    sizes = np.abs(values)
    return not ((sizes > most) & (sizes < np.inf)).any()


def _holds(path: TreePath, values: Array) -> str:
    low, high = np.nanmin(values), np.nanmax(values)
    return f"{spell_path(path)} holds {values.dtype} values from {low} to {high}"


def checked_labels(
    path: TreePath, labels: Array, arranged: Array, real: Array | None, target: Target, part: Part
) -> Array:
    """The labels as the model gets them. Raises for those that its loss would misread.

    `arranged` has the labels with any channels last, and `real` is False for their padding.
    """
    if labels.dtype.kind not in "iuf" or not labels.size:
        return labels
    if target.loss == CTC:
        _check_no_blank(path, labels if real is None else np.where(real, labels, 0))
    elif target.is_sparse or target.takes_chances:
        _check_classes(path, labels if real is None else arranged, real, target, part)
    if target.loss and target.output_shape == (None, 1) and not target.is_sparse:
        _check_no_rows_of_classes(path, labels)
    if labels.itemsize < 8:
        return labels
    # Keras's losses cast their labels to floats, which hold what 32-bit integers do not.
    is_wide = target.loss and labels.dtype.kind != "f" and not _fits(labels, np.dtype(np.int32))
    return convertible(path, labels, "float32" if is_wide else None)


def _check_no_rows_of_classes(path: TreePath, labels: Array) -> None:
    """Refuse one-hot rows for a single output, which the loss would compare with each of them."""
    if labels.ndim == 2 and labels.shape[1] > 1 and np.allclose(labels.sum(axis=1), 1):
        raise DataError(
            f"{spell_path(path)} holds rows of {labels.shape[1]} classes, but the model gives one "
            "number for each sample. Steps such as MixUp make those rows of whole numbers. Give "
            'amounts as floats, as `label_mode="float"` does, and two classes with '
            '`label_mode="binary"`.'
        )


def _check_no_blank(path: TreePath, labels: Array) -> None:
    if labels.ndim != 2:
        return
    if labels.min() < 0 or ((labels[:, :-1] == 0) & (labels[:, 1:] > 0)).any():
        raise DataError(
            f"{spell_path(path)} has labels below 1, but `keras.losses.CTC` takes 0 for the blank "
            "and for padding. Number the classes from 1."
        )


def _check_classes(
    path: TreePath, labels: Array, real: Array | None, target: Target, part: Part
) -> None:
    if target.is_sparse:
        top = np.inf if target.width is None else target.width - 1
        expected = "class numbers from 0" + (f" to {top}" if target.width else "")
    else:
        top = 1
        expected = "values from 0 to 1"

    def fits(values: Array) -> bool:
        lowest, highest = values.min(initial=0), values.max(initial=0)
        return not (lowest < -_CHANCE_TOLERANCE or highest > top + _CHANCE_TOLERANCE)

    if fits(labels):  # Most batches need no closer look.
        return
    if real is not None and real.shape == labels.shape and fits(labels * real):
        return
    labels = labels if real is None else labels[real]
    labels = labels[labels != target.ignore_class]
    if fits(labels):
        return
    low, high = labels.min(), labels.max()
    problem = f"{spell_path(path)} holds labels from {low} to {high}, but the model's loss, "
    problem += f"{target.loss}, takes {expected}."
    if part.role in MASK_ROLES:
        odd = high if high > top else low
        by_threshold = Fix("mask_threshold", "127", "for masks in black and white")
        raise DataError(
            problem,
            *([by_threshold] if part.role is Role.MASK else []),
            Fix("ignore_index", str(odd), "if those pixels have no class"),
            Fix("ignore_class", str(odd), "to the loss if the masks are plain arrays"),
        )
    raise DataError(
        f"{problem} Give the model an output for each class and the loss that goes with it, or "
        "change the labels in `transform`."
    )


def fixed_batch_size(inputs: list[Input]) -> int | None:
    """The number of rows that the model insists on, as a stateful one does."""
    return next((wanted.shape[0] for wanted in inputs if wanted.shape), None)
