"""A backup: all that training changes, and the position in the data, in one atomic file."""

import functools
import json
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_stream._util.dtypes import as_dtype
from keras_stream._util.files import atomic_file
from keras_stream._util.trees import Array
from keras_stream.bridge.keras_hook import CHECKPOINT_COUNTERS, global_seed_state
from keras_stream.callbacks.optimizers import OtherOptimizers, has_own_state
from keras_stream.errors import ArgumentError, ArgumentTypeError, DataError, StorageError

OPTIMIZERS = "optimizers"
"""The name under which `stateful_callbacks` has the `OtherOptimizers`."""
BACKUP_VERSION = 1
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


def variables_of(model: Any) -> list[Any]:
    """Weights, seed generators, metrics, and every optimizer that the model holds."""
    variables = [*model.variables, *model.metrics_variables]
    for held in [model.optimizer, *_held_by(model)]:
        if isinstance(held, keras.optimizers.Optimizer):
            variables += held.variables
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
            _plain(state["own"], [])
        except ArgumentTypeError as error:
            raise error.within(f"Resume cannot save {name}. ") from None
    return state


def restore_callback(callback: Any, state: dict[str, Any]) -> None:
    for name, value in state["stock"].items():
        setattr(callback, name, value)
    if "own" in state and has_own_state(callback):
        callback.set_state(state["own"])


def _describe(variables: list[Any]) -> list[list[Any]]:
    return [[str(variable.dtype), list(variable.shape)] for variable in variables]


def _plain(value: Any, arrays: list[Array]) -> Any:
    """A callback's state as JSON, with its arrays set aside. JSON alone would change its types."""
    if isinstance(value, Mapping):
        return {"dict": [_plain(item, arrays) for item in value.items()]}
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return {kind: [_plain(item, arrays) for item in value]}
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


def _rebuilt(value: Any, read: Callable[[int], bytes]) -> Any:
    """The state that `_plain` was given. `read` gives the bytes of an array by its number."""
    if not isinstance(value, dict):
        return value
    ((kind, content),) = value.items()
    if kind == "array":
        number, dtype, shape, is_scalar = content
        array = np.frombuffer(read(number), as_dtype(dtype)).reshape(shape).copy()
        return array[()] if is_scalar else array
    kinds: dict[str, Any] = {"dict": dict, "list": list, "tuple": tuple}
    return kinds[kind](_rebuilt(item, read) for item in content)


class Backups:
    """One host's backups, numbered by the steps done in all."""

    def __init__(self, folder: Path, prefix: str, kept: int) -> None:
        self.folder = folder
        self._prefix = prefix
        self._kept = kept

    def numbers(self) -> list[int]:
        found = (
            re.fullmatch(rf"{re.escape(self._prefix)}(\d+)\.zip", path.name)
            for path in self.folder.glob("*.zip")
        )
        return sorted(int(match[1]) for match in found if match)

    def path(self, number: int) -> Path:
        return self.folder / f"{self._prefix}{number}.zip"

    def save(
        self, number: int, facts: dict[str, Any], variables: list[Any], callbacks: dict[str, Any]
    ) -> None:
        arrays: list[Array] = []
        about = {
            "version": BACKUP_VERSION,
            **facts,
            "variables": _describe(variables),
            "stored_as": [],
            "generators": global_generator_states(),
            "callbacks": {
                name: _plain(callback_state(callback), arrays)
                for name, callback in callbacks.items()
            },
        }
        try:
            with (
                atomic_file(self.path(number), durable=True) as file,
                zipfile.ZipFile(file, "w") as archive,
            ):
                for at, variable in enumerate(variables):  # One at a time, to spare memory.
                    value = np.asarray(keras.ops.convert_to_numpy(variable))
                    about["stored_as"].append(value.dtype.name)
                    archive.writestr(f"{at}.bin", value.tobytes())
                for at, array in enumerate(arrays):
                    archive.writestr(f"callbacks/{at}.bin", array.tobytes())
                archive.writestr("about.json", json.dumps(about))
        except OSError as error:
            raise StorageError(
                f"Could not write a backup to {str(self.folder)!r}: {error}. Earlier ones are "
                f"intact."
            ) from error
        self.delete(keep=[other for other in self.numbers() if other <= number][-self._kept :])

    def delete(self, keep: list[int]) -> None:
        for number in set(self.numbers()) - set(keep):
            self.path(number).unlink(missing_ok=True)
        for unfinished in self.folder.glob(f".{self._prefix}*.partial"):
            unfinished.unlink(missing_ok=True)

    def facts(self, number: int) -> dict[str, Any]:
        content = self._read(number, ["about.json"])[0]
        try:
            about: dict[str, Any] = dict(json.loads(content))
        except (ValueError, TypeError, RecursionError) as error:
            raise self._damaged(number, error) from None
        if about.get("version") != BACKUP_VERSION:
            raise ArgumentError(
                f"{str(self.path(number))!r} has version {about.get('version')!r}; this "
                f"keras_stream reads version {BACKUP_VERSION}. Upgrade keras_stream."
            )
        return about

    def fits(self, number: int, variables: list[Any]) -> bool:
        return bool(self.facts(number)["variables"] == _describe(variables))

    def restore(self, number: int, variables: list[Any]) -> None:
        about = self.facts(number)
        if not self.fits(number, variables):
            first = ""
            for before, now, variable in zip(
                about["variables"], _describe(variables), variables, strict=False
            ):
                if before != now:
                    first = f"; {variable.path} was {before} and is {now}"
                    break
            raise ArgumentError(
                f"Cannot resume from {str(self.path(number))!r}, because the model, optimizer or "
                f"metrics have changed: there were {len(about['variables'])} variables and there "
                f"are {len(variables)}{first}. Undo that, build any optimizer of your own before "
                f"`fit`, or start a new run in another folder."
            )
        contents = self._read(number, [f"{at}.bin" for at in range(len(variables))])
        for variable, dtype, content in zip(variables, about["stored_as"], contents, strict=True):
            value: Array = np.frombuffer(content, as_dtype(dtype)).reshape(variable.shape)
            variable.assign(value.copy())
        self.restore_generators(number)

    def restore_callbacks(self, number: int, callbacks: dict[str, Any]) -> list[str]:
        """Restore the callbacks, and return the names of those that the backup lacks."""
        saved = self.facts(number).get("callbacks", {})  # Version 1 of a backup need not have them.
        for name in callbacks.keys() & saved.keys():
            state = _rebuilt(saved[name], lambda at: self._read(number, [f"callbacks/{at}.bin"])[0])
            restore_callback(callbacks[name], state)
        anew = [name for name in callbacks if name not in saved]
        return [name for name in anew if name != OPTIMIZERS or callbacks[name].found()]

    def restore_generators(self, number: int) -> None:
        restore_global_generators(self.facts(number)["generators"])

    def _read(self, number: int, names: list[str]) -> list[bytes]:
        try:
            with zipfile.ZipFile(self.path(number)) as archive:
                return list(map(archive.read, names))
        except (zipfile.BadZipFile, KeyError, EOFError, NotImplementedError, zlib.error) as error:
            raise self._damaged(number, error) from None

    def _damaged(self, number: int, cause: Exception) -> DataError:
        return DataError(
            f"The backup {str(self.path(number))!r} is damaged ({cause}). Delete it to start again."
        )
