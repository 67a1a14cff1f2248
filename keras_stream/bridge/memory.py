"""What each model was trained on. It is saved with the model's weights, and loaded with them.

The stored form is JSON in an attribute of the weights file, which Keras alone passes over.
"""

import contextlib
import functools
import json
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import keras

from keras_stream._util.trees import TreePath
from keras_stream.bridge import keras_hook
from keras_stream.fitted import Fitted, Learned
from keras_stream.parts import Part, Vocabulary

_ATTRIBUTE = "keras_stream"
_VERSION = 1
_LABEL_FACTS = ("name", "is_multi_label", "is_truth")


class Meanings(NamedTuple):
    """What the numbers of some data stand for."""

    classes: Mapping[TreePath, list[str]]
    vocabularies: Mapping[tuple[TreePath, str], Vocabulary]
    scales: Mapping[str, set[Any]]
    """The bit depths and sample rates that the data has, by the name of their option."""
    scaled: frozenset[TreePath] = frozenset()
    """The images that a function has scaled."""
    is_certain: bool = True
    """False once the model has also been trained on data that is not ours."""
    fitted: Mapping[str, Fitted] = {}
    """What was learned from the training rows, by `Source.fitting`, whose words are stored too."""
    labels: Mapping[TreePath, Part] = {}
    rows: Mapping[TreePath, tuple[str, ...]] = {}
    """The columns of each input that is stacked."""
    is_loaded: bool = False
    """True if it came with saved weights, and the model has not been trained since."""


by_model: weakref.WeakKeyDictionary[Any, Meanings] = weakref.WeakKeyDictionary()
_loaded_without_memory: weakref.WeakSet[Any] = weakref.WeakSet()
_in_fit: weakref.WeakSet[Any] = weakref.WeakSet()


def memory_of(model: Any) -> Meanings | None:
    """What a model was trained on. One that wraps a trained one and adds no weights is like it."""
    if model in by_model:
        return by_model[model]
    for inner in _wrapped_by(model):
        if inner in by_model:
            return by_model[inner]._replace(scaled=frozenset())
    return None


def was_trained_on_unknown_data(model: Any) -> bool:
    """True if its weights come from a file that does not say what they were trained on."""
    is_loaded = any(own in _loaded_without_memory for own in (model, *_wrapped_by(model)))
    return is_loaded and memory_of(model) is None


def _wrapped_by(model: Any) -> Iterator[Any]:
    """The models within this one that hold all its trainable weights."""
    for inner in keras_hook.layers_of(model):
        if not isinstance(inner, keras.Model):
            continue
        if set(map(id, model.trainable_weights)) <= set(map(id, inner.weights)):
            yield inner


@contextlib.contextmanager
def in_fit(model: Any) -> Iterator[None]:
    """Keep the memory of a model that restores a backup, since it trains on with today's data."""
    _in_fit.add(model)
    try:
        yield
    finally:
        _in_fit.discard(model)


def _to_json(meanings: Meanings) -> str:
    stored = {
        "version": _VERSION,
        "classes": list(meanings.classes.items()),
        "vocabularies": [
            [path, column, vocabulary.values]
            for (path, column), vocabulary in meanings.vocabularies.items()
        ],
        "scales": {name: list(values) for name, values in meanings.scales.items()},
        "scaled": list(meanings.scaled),
        "is_certain": meanings.is_certain,
        "fitted": {what: own.values for what, own in meanings.fitted.items()},
        "labels": [
            [path, part.columns, {name: getattr(part, name) for name in _LABEL_FACTS}]
            for path, part in meanings.labels.items()
        ],
        "rows": list(meanings.rows.items()),
    }
    return json.dumps(stored, default=str)  # A user's dict may have keys of any type.


def _from_json(text: str) -> Meanings | None:
    """`None` for what this version cannot read, since the model must load all the same."""
    with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
        stored = json.loads(text)
        if stored["version"] == _VERSION:
            return _meanings_in(stored)
    return None


def _meanings_in(stored: Mapping[str, Any]) -> Meanings:
    return Meanings(
        classes={tuple(path): names for path, names in stored["classes"]},
        vocabularies={
            (tuple(path), column): Vocabulary(column, tuple(values))
            for path, column, values in stored["vocabularies"]
        },
        scales={name: set(values) for name, values in stored["scales"].items()},
        scaled=frozenset(map(tuple, stored["scaled"])),
        is_certain=stored["is_certain"],
        fitted={
            what: Fitted(Learned(values=values), is_own=False)
            for what, values in stored["fitted"].items()
        },
        labels={
            tuple(path): Part(columns=tuple(columns), **facts)
            for path, columns, facts in stored["labels"]
        },
        rows={tuple(path): tuple(columns) for path, columns in stored["rows"]},
        is_loaded=True,
    )


def _save(model: Any, store: Any) -> None:
    if model in by_model and (attributes := keras_hook.attributes_of(store)) is not None:
        attributes[_ATTRIBUTE] = _to_json(by_model[model])


def _load(model: Any, store: Any) -> None:
    if model in _in_fit:
        return
    text = (keras_hook.attributes_of(store) or {}).get(_ATTRIBUTE)
    if text is not None and (meanings := _from_json(text)) is not None:
        by_model[model] = meanings
    else:
        _loaded_without_memory.add(model)


def _after(name: str, action: Any) -> None:
    """Have each model call `action` after its method of this name, which every layer has."""
    method = getattr(keras.layers.Layer, name)

    @functools.wraps(method)
    def call(self: Any, store: Any) -> None:
        method(self, store)
        if isinstance(self, keras.Model):
            action(self, store)

    setattr(keras.layers.Layer, name, call)


_after("save_own_variables", _save)
_after("load_own_variables", _load)
