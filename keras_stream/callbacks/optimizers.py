"""Finds the optimizers that a model or its callbacks hold, and saves or refuses each."""

import functools
import inspect
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import keras
import numpy as np

from keras_stream._util.digest import attributes_of, is_library, named_by
from keras_stream.errors import ArgumentError

_LONGEST_SEARCHED = 1000
"""A longer list or dict is data."""
_TENSOR = "torch.Tensor"
_COUNTER = "collections.Counter"
_TORCH_KINDS = {"Optimizer", "LRScheduler", "_LRScheduler", "ReduceLROnPlateau", "GradScaler"}
_HOLDERS = (keras.Layer, keras.callbacks.Callback, keras.optimizers.Optimizer, SimpleNamespace)


def _torch_kinds(value: Any) -> set[str]:
    """The names of its classes that are PyTorch's, so that PyTorch need not be imported."""
    kinds = type(value).__mro__
    return {kind.__name__ for kind in kinds if str(kind.__module__).split(".")[0] == "torch"}


def _has_methods(value: Any, *names: str) -> bool:
    return all(callable(getattr(type(value), name, None)) for name in names)


def _is_optimizer(value: Any) -> bool:
    """True for anything that acts as one, and for PyTorch's schedulers and scalers."""
    if isinstance(value, keras.optimizers.Optimizer) or _torch_kinds(value) & _TORCH_KINDS:
        return True
    if isinstance(value, _HOLDERS) or "Module" in _torch_kinds(value):
        return False
    return (
        _has_methods(value, "apply_gradients")
        or _has_methods(value, "step", "zero_grad")
        or type(value).__name__.startswith("GradientTransformation")  # Those of Optax.
    )


def _inside(value: Any) -> list[Any]:
    """What a value holds directly, as far as that may lead to an optimizer."""
    if isinstance(value, FunctionType):
        return list(filter(_is_optimizer, named_by(value)))
    if isinstance(value, MethodType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, Mapping | Sequence) and not isinstance(value, str | bytes):
        if len(value) > _LONGEST_SEARCHED:
            return []
        return list(value.values() if isinstance(value, Mapping) else value)
    if isinstance(value, type | ModuleType) or type(value).__module__.startswith("keras_stream."):
        return []
    own_classes = [kind for kind in type(value).__mro__ if not is_library(kind.__module__)]
    is_holder = isinstance(value, _HOLDERS) or "Module" in _torch_kinds(value)
    if not (own_classes or is_holder or _is_optimizer(value)):
        return []
    attributes = attributes_of(value)
    members = [member for kind in own_classes for member in vars(kind).values()]
    return [attributes[name] for name in sorted(attributes)] + members


def optimizers_in(holders: Sequence[Any]) -> Iterator[Any]:
    """All optimizers that these objects hold, however deeply, in a fixed order."""
    waiting = list(reversed(holders))
    seen = {}  # It keeps the objects alive, so that no other gets one of their ids.
    while waiting:
        value = waiting.pop()
        if id(value) not in seen:
            seen[id(value)] = value
            if _is_optimizer(value):
                yield value
            waiting += reversed(_inside(value))


def has_own_state(callback: Any) -> bool:
    """True if it has `get_state()` and `set_state(state)`, and not other methods of those names."""
    try:
        inspect.signature(callback.get_state).bind()
        inspect.signature(callback.set_state).bind("state")
    except (AttributeError, TypeError, ValueError):
        return False
    return True


def _can_be_saved(optimizer: Any) -> bool:
    is_keras = isinstance(optimizer, keras.optimizers.Optimizer)
    return is_keras or _has_methods(optimizer, "state_dict", "load_state_dict")


def _check_optimizer(optimizer: Any, model: Any) -> None:
    name = type(optimizer).__name__
    # A wrapper is saved through the optimizers inside it.
    if not any(map(_can_be_saved, optimizers_in([optimizer]))):
        raise ArgumentError(
            f"Resume cannot save the optimizer {name}, so a resumed run would differ. Use one "
            "from `keras.optimizers` or `torch.optim`, or keep it in a callback that has "
            "`get_state` and `set_state`."
        )
    if "Optimizer" in _torch_kinds(optimizer):
        weights = {id(variable.value) for variable in model.variables}
        trained = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        if count := sum(id(tensor) not in weights for tensor in trained):
            raise ArgumentError(
                f"Resume cannot save what the optimizer {name} trains: {count} of its "
                f"{len(trained)} parameters are no weights of the model. Make them weights of "
                "the model, or keep the optimizer and its parameters in a callback that has "
                "`get_state` and `set_state`."
            )


class OtherOptimizers:
    """The state of the optimizers that the model's variables lack, as a callback would give it.

    It looks for them each time, because a callback may make one when training begins.
    """

    def __init__(
        self, model: Any, callbacks: Sequence[Any], saved: Callable[[], list[Any]]
    ) -> None:
        self._model = model
        self._callbacks = callbacks
        self._saved = saved
        """Lists the variables that a backup has anyway."""

    def check(self) -> None:
        """Raise if a resumed run would differ because of an optimizer.

        A callback that saves its own state answers for those that it holds.
        """
        others = [callback for callback in self._callbacks if not has_own_state(callback)]
        for optimizer in optimizers_in([self._model, *others]):
            _check_optimizer(optimizer, self._model)

    def found(self) -> list[Any]:
        saved = set(map(id, self._saved()))

        def is_saved(optimizer: Any) -> bool:
            is_keras = isinstance(optimizer, keras.optimizers.Optimizer)
            return is_keras and saved.issuperset(map(id, optimizer.variables))

        optimizers = filter(_can_be_saved, optimizers_in([self._model, *self._callbacks]))
        return [optimizer for optimizer in optimizers if not is_saved(optimizer)]

    def get_state(self) -> list[Any]:
        return [[_layout(optimizer), _state_of(optimizer)] for optimizer in self.found()]

    def set_state(self, state: list[Any]) -> None:
        optimizers = self.found()
        before = [layout for layout, _ in state]
        now = list(map(_layout, optimizers))
        if before != now:
            raise ArgumentError(
                f"Cannot resume, because the optimizers were {before!r:.300} and are now "
                f"{now!r:.300}. Undo that, make and build each optimizer before `fit`, or start a "
                "new run in another folder."
            )
        for optimizer, (_, saved) in zip(optimizers, state, strict=True):
            if isinstance(optimizer, keras.optimizers.Optimizer):
                for variable, value in zip(optimizer.variables, saved, strict=True):
                    variable.assign(value)
            else:
                optimizer.load_state_dict(_with_tensors(saved))


def _layout(optimizer: Any) -> list[Any]:
    """The kind of an optimizer, and the shapes of its variables or parameters."""
    if isinstance(optimizer, keras.optimizers.Optimizer):
        tensors = optimizer.variables
    else:
        groups = getattr(optimizer, "param_groups", ())
        tensors = [tensor for group in groups for tensor in group["params"]]
    return [type(optimizer).__name__, *(list(tensor.shape) for tensor in tensors)]


def _state_of(optimizer: Any) -> Any:
    if isinstance(optimizer, keras.optimizers.Optimizer):
        return list(optimizer.variables)
    return _without_tensors(optimizer.state_dict())


def _without_tensors(state: Any) -> Any:
    """PyTorch's state with each tensor as bytes, since NumPy lacks some of its dtypes."""
    if "Tensor" in _torch_kinds(state):
        flat = state.detach().cpu().contiguous().reshape(-1)
        content = flat.view(sys.modules["torch"].uint8).numpy()
        return {_TENSOR: [content, str(state.dtype).removeprefix("torch."), list(state.shape)]}
    if isinstance(state, Counter):
        return {_COUNTER: dict(state)}
    if isinstance(state, Mapping):
        return {name: _without_tensors(value) for name, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(map(_without_tensors, state))
    return state


def _with_tensors(state: Any) -> Any:
    if type(state) in (list, tuple):
        return type(state)(map(_with_tensors, state))
    if not isinstance(state, dict):
        return state
    if _TENSOR in state:
        torch = sys.modules["torch"]
        content, dtype, shape = state[_TENSOR]
        return torch.from_numpy(np.array(content)).view(getattr(torch, dtype)).reshape(shape)
    if _COUNTER in state:
        return Counter(state[_COUNTER])
    return {name: _with_tensors(value) for name, value in state.items()}
