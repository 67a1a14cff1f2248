"""Runs code of ours once another library is loaded, without this package importing it."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType


class _AfterImport:
    """An import hook that calls a function once one module has finished loading."""

    def __init__(self, name: str, action: Callable[[ModuleType], object]) -> None:
        self._name = name
        self._action = action
        self._searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        load = spec.loader.exec_module

        def load_then_act(module: ModuleType) -> None:
            load(module)
            if module.__name__ == self._name:
                self._action(module)

        spec.loader.exec_module = load_then_act  # type: ignore[method-assign]
        return spec


def after_import(name: str, action: Callable[[ModuleType], object]) -> None:
    """Call `action` with the module of this name: now if it is loaded, or else once it is."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _AfterImport(name, action))


def register_with_keras() -> None:
    """Lets `keras.saving.load_model` find our layers, and what a model was trained on."""

    def register(_: ModuleType) -> None:
        importlib.import_module("keras_stream.layers")
        importlib.import_module("keras_stream.bridge.memory")

    after_import("keras", register)
