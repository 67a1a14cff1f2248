"""All that training changes: variables, random generators, and what callbacks remember."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from keras_stream._util.dtypes import as_dtype
from keras_stream._util.trees import Array
from keras_stream.bridge.keras_hook import CHECKPOINT_COUNTERS, global_seed_state
from keras_stream.callbacks.optimizers import OtherOptimizers, has_own_state
from keras_stream.errors import ArgumentError, ArgumentTypeError

OPTIMIZERS = "optimizers"
"""The name under which `stateful_callbacks` has the `OtherOptimizers`."""
_STOCK_STATE = {
    keras.callbacks.ModelCheckpoint: ("best", *CHECKPOINT_COUNTERS),
    keras.callbacks.EarlyStopping: ("best", "wait", "stopped_epoch", "best_epoch", "best_weights"),
    keras.callbacks.ReduceLROnPlateau: ("best", "wait", "cooldown_counter"),
}


def _held_by(model: Any) -> Iterator[Any]:
    """The attributes of the model and its layers, also inside lists and dicts, in a fixed order."""
    waiting = [model]
    seen = set()
    while waiting:
        value = waiting.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield value
        if isinstance(value, keras.Layer):
            waiting += [vars(value)[name] for name in sorted(vars(value), reverse=True)]
        elif isinstance(value, Mapping):
            waiting += reversed(list(value.values()))
        elif isinstance(value, Sequence) and not isinstance(value, str | bytes | range):
            waiting += reversed(value)


def optimizers_of(model: Any) -> list[Any]:
    held = [model.optimizer, *_held_by(model)]
    return [value for value in held if isinstance(value, keras.optimizers.Optimizer)]


def variables_of(model: Any) -> list[Any]:
    """Weights, seed generators, metrics, and every optimizer that the model holds."""
    variables = [*model.variables, *model.metrics_variables]
    for optimizer in optimizers_of(model):
        variables += optimizer.variables
    return list({id(variable): variable for variable in variables}.values())


def _torch_generators() -> list[Any]:
    """PyTorch's global generators, from which `Dropout` without a seed draws."""
    if keras.backend.backend() != "torch":
        return []
    import torch

    return [torch.default_generator, *torch.cuda.default_generators]


def global_generator_states() -> dict[str, Any]:
    state = global_seed_state(create=False)
    return {
        "keras": None if state is None else keras.ops.convert_to_numpy(state).tolist(),
        "torch": [
            generator.get_state().numpy().tobytes().hex() for generator in _torch_generators()
        ],
    }


def restore_global_generators(states: dict[str, Any]) -> None:
    if states["keras"] is not None:
        variable = global_seed_state(create=True)
        variable.assign(keras.ops.convert_to_tensor(states["keras"], variable.dtype))
    for generator, state in zip(_torch_generators(), states["torch"], strict=False):
        generator.set_state(generator.get_state().new_tensor(list(bytes.fromhex(state))))


def stateful_callbacks(callbacks: Sequence[Any]) -> dict[str, Any]:
    """The callbacks that remember something, each under a name that a later run gives it too.

    One more entry stands for the optimizers that `variables_of` does not reach.
    """
    callbacks = list(unnested(callbacks))
    models = (getattr(callback, "model", None) for callback in callbacks)
    model = next(model for model in models if model is not None)
    optimizers = OtherOptimizers(model, callbacks, functools.partial(variables_of, model))
    found: dict[str, Any] = {OPTIMIZERS: optimizers}
    turns: Counter[str] = Counter()
    for callback in callbacks:
        if _stock_names(callback) or has_own_state(callback):
            name = f"{type(callback).__name__}({getattr(callback, 'monitor', '')})"
            turns[name] += 1
            found[f"{name} #{turns[name]}"] = callback
    return found


def unnested(callbacks: Sequence[Any]) -> Iterator[Any]:
    for callback in callbacks:
        if isinstance(callback, keras.callbacks.CallbackList):
            yield from unnested(callback.callbacks)
        else:
            yield callback


def _stock_names(callback: Any) -> list[str]:
    """The attributes in which a callback remembers, as far as it is one of Keras's own."""
    return [
        name for kind, names in _STOCK_STATE.items() if isinstance(callback, kind) for name in names
    ]


def callback_state(callback: Any) -> dict[str, Any]:
    """All that a callback remembers. Raises if a backup could not hold that."""
    name = type(callback).__name__
    if lacking := [
        attribute for attribute in _stock_names(callback) if not hasattr(callback, attribute)
    ]:
        raise ArgumentError(
            f"Resume cannot save {name}: it expected the attributes {lacking}, which Keras "
            f"{keras.__version__} does not give it. Upgrade keras_stream, or leave that callback "
            "out of `callbacks`."
        )
    state = {
        "stock": {attribute: getattr(callback, attribute) for attribute in _stock_names(callback)}
    }
    if isinstance(callback, OtherOptimizers):
        callback.check()
        name = "an optimizer or its scheduler"
    if has_own_state(callback):
        state["own"] = callback.get_state()
        try:
            as_plain(state["own"], [])
        except ArgumentTypeError as error:
            raise error.within(f"Resume cannot save {name}. ") from None
    return state


def restore_callback(callback: Any, state: dict[str, Any]) -> None:
    for name, value in state["stock"].items():
        setattr(callback, name, value)
    if "own" in state and has_own_state(callback):
        callback.set_state(state["own"])


def describe_variables(variables: list[Any]) -> list[list[Any]]:
    return [[str(variable.dtype), list(variable.shape)] for variable in variables]


def as_plain(value: Any, arrays: list[Array]) -> Any:
    """A callback's state as JSON, with its arrays set aside. JSON alone would change its types."""
    if isinstance(value, Mapping):
        return {"dict": [as_plain(item, arrays) for item in value.items()]}
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return {kind: [as_plain(item, arrays) for item in value]}
    if value is None or type(value) in (bool, int, float) or isinstance(value, str):
        return value
    is_tensor = keras.ops.is_tensor(value) or isinstance(value, keras.Variable)
    array = np.asarray(keras.ops.convert_to_numpy(value) if is_tensor else value)
    if array.dtype.kind not in "biufc" and array.dtype.name != "bfloat16":
        raise ArgumentTypeError(
            "Its state, as `get_state` or `state_dict` gives it, must be numbers, text, arrays, "
            "and lists or dicts of them, because nothing is pickled. "
            f"Found a {type(value).__name__}."
        )
    arrays.append(array)
    return {
        "array": [len(arrays) - 1, array.dtype.name, array.shape, isinstance(value, np.generic)]
    }


def from_plain(value: Any, read: Callable[[int], bytes]) -> Any:
    """The state that `as_plain` was given. `read` gives the bytes of an array by its number."""
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "array":
        number, dtype, shape, is_scalar = content
        array = np.frombuffer(read(number), as_dtype(dtype)).reshape(shape).copy()
        return array[()] if is_scalar else array
    kinds: dict[str, Any] = {"dict": dict, "list": list, "tuple": tuple}
    return kinds[kind](from_plain(item, read) for item in content)
