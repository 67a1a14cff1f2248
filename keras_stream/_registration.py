"""Lets `keras.saving.load_model` find our layers without this package importing Keras."""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_LAYERS = "keras_stream.layers"


class _AfterKerasImport:
    """An import hook that loads our layers once Keras has finished loading."""

    def __init__(self) -> None:
        self._searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != "keras" or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        load_keras = spec.loader.exec_module

        def load_keras_then_layers(module: ModuleType) -> None:
            load_keras(module)
            if module.__name__ == "keras":
                importlib.import_module(_LAYERS)

        spec.loader.exec_module = load_keras_then_layers  # type: ignore[method-assign]
        return spec


def register_layers_with_keras() -> None:
    if "keras" in sys.modules:
        importlib.import_module(_LAYERS)
    else:
        sys.meta_path.insert(0, _AfterKerasImport())
