"""What the compiled loss and the outputs of a model say about each label."""

import contextlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras

from keras_stream._util.trees import TreePath
from keras_stream.bridge import keras_hook
from keras_stream.parts import Part, Role

CTC = "ctc"
POOLED = frozenset({"dice", "tversky"})
"""Losses that sum over all positions before they divide."""
_SPARSE = frozenset({"sparse_categorical_crossentropy", "sparse_categorical_focal_crossentropy"})
_OF_CHANCES = POOLED | {
    "binary_crossentropy",
    "binary_focal_crossentropy",
    "categorical_crossentropy",
    "categorical_focal_crossentropy",
}
_LOSS_STEPS = ("train_step", "test_step", "compute_loss")


def is_of_keras(value: object) -> bool:
    return str(getattr(value, "__module__", "")).startswith("keras.")


def has_stock_steps(model: Any) -> bool:
    """False if a step of the user's may change the labels before the loss gets them."""
    return all(is_of_keras(getattr(type(model), name)) for name in _LOSS_STEPS)


def stock_name(loss: Any) -> str | None:
    """The name of the function behind one of Keras's own losses; `None` for a user's."""
    if isinstance(loss, str):
        with contextlib.suppress(ValueError):
            loss = keras.losses.get(loss)
    function = getattr(loss, "fn", loss)
    if is_of_keras(loss) and is_of_keras(function):
        return getattr(function, "__name__", None)
    return None


class Target(NamedTuple):
    """What the model does with one label."""

    loss: str | None = None
    """The name of one of Keras's losses; `None` for any other, or where that is not known."""
    ignore_class: int | None = None
    class_axis: int = -1
    output_shape: tuple[int | None, ...] | None = None
    own_functions: tuple[Any, ...] = ()
    """The user's own loss and metric functions that are known to get this label."""
    from_logits: bool | None = None
    """What a cross-entropy takes the output for; `None` for any other loss."""

    @property
    def is_sparse(self) -> bool:
        return self.loss in _SPARSE

    @property
    def takes_chances(self) -> bool:
        return self.loss in _OF_CHANCES

    @property
    def width(self) -> int | None:
        """The number of values that the model gives for each position."""
        shape = self.output_shape
        return shape[self.class_axis] if shape and len(shape) > 1 else None


def targets_of(
    model: Any, labels: Sequence[TreePath], outputs: Any = None
) -> dict[TreePath, Target]:
    """What the model does with each of these labels.

    `outputs` stand in for those of a model that declares none, such as a subclass.
    """
    with contextlib.suppress(AttributeError, ValueError):
        outputs = model.outputs[0] if len(model.outputs) == 1 else model.output
    names = list(getattr(model, "output_names", None) or ())
    is_stock = has_stock_steps(model)
    losses = getattr(model, "loss", None) if is_stock else None
    metrics = keras_hook.given_metrics(model) if is_stock and len(labels) == 1 else []
    targets = {}
    for path in labels:
        loss = _part_for(losses, path, len(labels), names)
        output = _part_for(outputs, path, len(labels), names)
        name = stock_name(loss)
        config = loss.get_config() if name and isinstance(loss, keras.losses.Loss) else {}
        axis = config.get("axis")
        targets[path] = Target(
            loss=name,
            ignore_class=config.get("ignore_class"),
            class_axis=axis if isinstance(axis, int) and name not in POOLED else -1,
            output_shape=None if output is None else tuple(output.shape),
            own_functions=tuple(filter(_is_own_function, [loss, *metrics])),
            from_logits=bool(config.get("from_logits")) if "crossentropy" in (name or "") else None,
        )
    return targets


def tells_classes(target: Target, part: Part, count: int) -> bool:
    """False for a model that learns distances, say, which is meant to be tried on new classes."""
    if part.role is Role.CLASS and len(target.output_shape or ()) > 2:
        return False  # A function has put something else in the place of the class, like a picture.
    return target.is_sparse or target.takes_chances or target.width in (1, count)


def _is_own_function(value: Any) -> bool:
    return callable(value) and not is_of_keras(value) and not isinstance(value, keras.Metric)


def _part_for(given: Any, path: TreePath, count: int, names: list[str]) -> Any:
    """The one of the losses or outputs that belongs to this label, or `None` if that is unclear."""
    if not keras.tree.is_nested(given):
        return given
    flat = keras.tree.flatten(given)
    if count == 1 and len(flat) == 1:
        return flat[0]
    if len(path) != 2:
        return None
    key = path[1]
    if isinstance(given, dict):
        is_numbered = isinstance(key, int) and key < len(names)
        found = given.get(names[int(key)] if is_numbered else key)
    else:
        place = names.index(key) if key in names else key
        found = given[place] if isinstance(place, int) and place < len(given) else None
    return None if keras.tree.is_nested(found) else found
