"""What each output of a model predicts, as far as the data and the model say it."""

import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import keras

from keras_stream._util.trees import TreePath
from keras_stream.bridge import trained
from keras_stream.bridge.targets import Target, stock_name, targets_of
from keras_stream.parts import BoxRole, Part, Role, Y
from keras_stream.roles import are_coordinates

SIGMOID, SOFTMAX = "sigmoid", "softmax"


class Output(NamedTuple):
    """One array that a model gives."""

    name: str = ""
    """That of its target, or else its own."""
    columns: tuple[str, ...] = ()
    """The name of each number, if its target is a row of stacked columns."""
    class_names: list[str] | None = None
    is_multi_label: bool = False
    activation: str | None = None
    """What its last layer or its loss makes probabilities with."""
    from_logits: bool | None = None
    """`None` unless its last layer or its loss says so."""
    is_activated: bool = False
    """True if its last layer makes probabilities, which no argument can overrule."""
    is_amount: bool = False
    """True if its loss is one of Keras's that takes no probabilities."""
    separator: str | None = None
    """What the data has between its tags."""
    path: TreePath = Y
    """That of its target."""
    coordinates: Role | BoxRole | None = None
    """The role of its target, if `roles` declares that as boxes or keypoints."""
    is_mask: bool = False


def outputs_of(
    model: Any, values: Any, labels: Mapping[TreePath, Part], classes: Mapping[TreePath, list[str]]
) -> list[Output]:
    """Describe each array of `values`, in the order of `keras.tree.flatten`."""
    labels, classes = trained.labels_as_in_training(model, labels, classes)
    known = list(dict.fromkeys([*labels, *classes]))
    places = [tuple(place) for place, _ in keras.tree.flatten_with_path(values)]
    layers = _last_layers(model, len(places))
    paths = [_label_of(*own, known, len(places)) for own in zip(places, layers, strict=True)]
    targets = targets_of(model, paths)
    outputs = []
    for path, layer in zip(paths, layers, strict=True):
        part, target = labels.get(path, Part()), targets[path]
        activation = _activation(layer)
        name = part.name or "_".join(map(str, path[1:]))
        outputs.append(
            Output(
                f"output_{name}" if name.isdecimal() and not part.name else name,
                part.columns,
                _class_names(part, classes.get(path)),
                part.is_multi_label,
                activation or _activation_of_loss(target),
                False if activation else target.from_logits,
                is_activated=bool(activation),
                is_amount=bool(target.loss) and target.from_logits is None and not activation,
                separator=part.separator,
                path=path,
                coordinates=part.role if part.is_declared and are_coordinates(part.role) else None,
                is_mask=part.role is Role.MASK,
            )
        )
    return outputs


def _class_names(part: Part, names: list[str] | None) -> list[str] | None:
    return ["False", "True"] if part.is_truth and names == ["0", "1"] else names


def _label_of(place: TreePath, layer: Any, known: list[TreePath], count: int) -> TreePath:
    """The label that Keras would compare an output with."""
    if count == len(known) == 1:
        return known[0]
    own = (*Y, *place)
    if own in known or layer is None or (place and isinstance(place[-1], str)):
        return own
    by_layer = (*Y, layer.name)
    return by_layer if by_layer in known or place else own


def _last_layers(model: Any, count: int) -> list[Any]:
    """The layer that makes each output. A subclass of `Model` does not show them."""
    if isinstance(model, keras.Sequential):
        return [model.layers[-1] if count == 1 else None] * count
    with contextlib.suppress(AttributeError, ValueError):
        if len(model.output_names) == count:
            return list(map(model.get_layer, model.output_names))
    return [None] * count


def _activation(layer: Any) -> str | None:
    if isinstance(layer, keras.Model):
        return _activation(*_last_layers(layer, 1))
    if isinstance(layer, keras.layers.Softmax):
        return SOFTMAX
    function = getattr(layer, "activation", None)
    name = stock_name(function) if type(layer).__module__.startswith("keras.") else None
    return name if name in (SIGMOID, SOFTMAX) else None


def _activation_of_loss(target: Target) -> str | None:
    if target.from_logits is None:
        return None
    return SIGMOID if str(target.loss).startswith("binary") else SOFTMAX
