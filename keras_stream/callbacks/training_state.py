"""Finds all that training changes: variables, optimizers, random generators and callbacks."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import keras

from keras_stream.errors import warn
from keras_stream.sequences.keras_hook import CHECKPOINT_COUNTERS, global_seed_state

_STOCK_STATE = {
    keras.callbacks.ModelCheckpoint: ("best", *CHECKPOINT_COUNTERS),
    keras.callbacks.EarlyStopping: ("best", "wait", "stopped_epoch", "best_epoch", "best_weights"),
    keras.callbacks.ReduceLROnPlateau: ("best", "wait", "cooldown_counter"),
}


def _held_by(model: Any) -> Iterator[Any]:
    """The attributes of the model and its layers, also inside lists and dicts, in a fixed order."""
    waiting, seen = [model], set()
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


def variables_of(model: Any) -> list[Any]:
    """Weights, seed generators, metrics, and every optimizer that the model holds."""
    optimizers = [model.optimizer, *_held_by(model)]
    own = [v for o in optimizers if isinstance(o, keras.optimizers.Optimizer) for v in o.variables]
    return list({id(v): v for v in [*model.variables, *model.metrics_variables, *own]}.values())


def warn_of_foreign_optimizers(model: Any) -> None:
    optim = sys.modules.get("torch.optim")
    for value in _held_by(model) if optim else ():
        if optim and isinstance(value, optim.Optimizer):
            warn(
                f"Resume cannot save the state of {type(value).__name__}, which is not a Keras "
                "optimizer, so a resumed run will differ. Use one from `keras.optimizers`."
            )


def _torch_generators() -> list[Any]:
    """On PyTorch, `Dropout` without a seed draws from these rather than from a variable."""
    if keras.backend.backend() != "torch":
        return []
    import torch

    return [torch.default_generator, *torch.cuda.default_generators]


def global_generator_states() -> dict[str, Any]:
    state = global_seed_state(create=False)
    return {
        "keras": None if state is None else keras.ops.convert_to_numpy(state).tolist(),
        "torch": [it.get_state().numpy().tobytes().hex() for it in _torch_generators()],
    }


def restore_global_generators(states: dict[str, Any]) -> None:
    if states["keras"] is not None:
        variable = global_seed_state(create=True)
        variable.assign(keras.ops.convert_to_tensor(states["keras"], variable.dtype))
    for generator, state in zip(_torch_generators(), states["torch"], strict=False):
        generator.set_state(generator.get_state().new_tensor(list(bytes.fromhex(state))))


def stateful_callbacks(callbacks: Sequence[Any]) -> dict[str, Any]:
    """Those that remember something, each under a name that it will have again in a later run."""
    found: dict[str, Any] = {}
    turns: Counter[str] = Counter()
    for callback in _unnested(callbacks):
        if _stock_names(callback) or _has_own_state(callback):
            name = f"{type(callback).__name__}({getattr(callback, 'monitor', '')})"
            turns[name] += 1
            found[f"{name} #{turns[name]}"] = callback
    return found


def _unnested(callbacks: Sequence[Any]) -> Iterator[Any]:
    for callback in callbacks:
        is_list = isinstance(callback, keras.callbacks.CallbackList)
        yield from _unnested(callback.callbacks) if is_list else [callback]


def _stock_names(callback: Any) -> list[str]:
    return [n for kind, names in _STOCK_STATE.items() if isinstance(callback, kind) for n in names]


def _has_own_state(callback: Any) -> bool:
    return all(callable(getattr(callback, name, None)) for name in ("get_state", "set_state"))


def callback_state(callback: Any) -> dict[str, Any]:
    if lacking := [name for name in _stock_names(callback) if not hasattr(callback, name)]:
        warn(f"Resume cannot save {lacking} of {type(callback).__name__}: this Keras lacks them.")
    stock = {
        name: getattr(callback, name) for name in _stock_names(callback) if name not in lacking
    }
    return {"stock": stock, **({"own": callback.get_state()} if _has_own_state(callback) else {})}


def restore_callback(callback: Any, state: dict[str, Any]) -> None:
    for name, value in state["stock"].items():
        setattr(callback, name, value)
    if "own" in state and _has_own_state(callback):
        callback.set_state(state["own"])
