"""What each model was trained on, and the record of that which is saved with its weights.

The record is JSON in an attribute of the weights file, which Keras alone passes over. People
publish that file, so it has no name or value of their data, but only digests of whole lists.
"""

import contextlib
import functools
import hashlib
import json
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import keras

from keras_stream._util.trees import TreePath
from keras_stream.bridge import keras_hook
from keras_stream.fitted import Fitted
from keras_stream.parts import Part, Vocabulary

_ATTRIBUTE = "keras_stream"
_VERSION = 1
_LABEL_FACTS = ("is_multi_label", "is_truth")


class Digests(NamedTuple):
    """What a file keeps of the lists in `Meanings`."""

    classes: Mapping[TreePath, tuple[str, int, bool]]
    """The digest of the names, their count, and whether all are numbers."""
    vocabularies: Mapping[tuple[TreePath, int], tuple[str, int]]
    """The digest of the categories and their count, by the input and the place in its row."""
    rows: Mapping[TreePath, tuple[str, int]]
    """The digest of the columns and their kinds, and their count."""
    fitted: list[str]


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
    """What was learned from the training rows, by `Source.fitting`."""
    labels: Mapping[TreePath, Part] = {}
    rows: Mapping[TreePath, tuple[str, ...]] = {}
    """The columns of each input that is stacked."""
    digests: Digests | None = None
    """Stands for the names and values, if a file is all that is known of them."""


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


def forget(model: Any) -> None:
    """Treat a model like one whose file has no record."""
    del by_model[model]
    _loaded_without_memory.add(model)


def only_count(names: list[str]) -> bool:
    """True for the class names 0, 1, 2 and so on, which say no more than the numbers."""
    return all(name == str(number) for number, name in enumerate(names))


def digest(whole: Any) -> str:
    """Never take that of a single name, which anyone could test names against."""
    text = json.dumps(whole, default=str)
    return hashlib.sha256(text.encode()).hexdigest()


def digest_of_fitted(what: str, fitted: Fitted) -> str:
    """Floats count to nine digits, since the last ones of a sum depend on the machine."""
    text = json.dumps(fitted.values, default=str)
    return digest([what, json.loads(text, parse_float=lambda number: f"{float(number):.9g}")])


def place_of(path: TreePath, vocabulary: Vocabulary) -> tuple[TreePath, int]:
    """Where its codes lie. The name of a stacked column may be data, as after a pivot."""
    return path, vocabulary.places.start if vocabulary.places else 0


def digest_of_row(meanings: Meanings, path: TreePath) -> str:
    return digest([(it, (path, it) in meanings.vocabularies) for it in meanings.rows[path]])


def _digests_of(meanings: Meanings) -> Digests:
    return Digests(
        classes={
            path: (digest(names), len(names), all(map(str.isdecimal, names)))
            for path, names in meanings.classes.items()
            if not only_count(names)
        },
        vocabularies={
            place_of(path, vocabulary): (digest(vocabulary.values), len(vocabulary.values))
            for (path, _), vocabulary in meanings.vocabularies.items()
        },
        rows={
            path: (digest_of_row(meanings, path), len(columns))
            for path, columns in meanings.rows.items()
            if columns
        },
        fitted=sorted(digest_of_fitted(*own) for own in meanings.fitted.items()),
    )


def _to_json(meanings: Meanings) -> str:
    digests = meanings.digests or _digests_of(meanings)
    stored = {
        "version": _VERSION,
        "classes": [[path, *facts] for path, facts in digests.classes.items()],
        "numbered": [
            [path, len(names)] for path, names in meanings.classes.items() if only_count(names)
        ],
        "vocabularies": [[*place, *facts] for place, facts in digests.vocabularies.items()],
        "rows": [[path, *facts] for path, facts in digests.rows.items()],
        "fitted": digests.fitted,
        "scales": {name: sorted(values, key=str) for name, values in meanings.scales.items()},
        "scaled": sorted(meanings.scaled, key=str),
        "labels": [
            [path, {name: getattr(part, name) for name in _LABEL_FACTS}]
            for path, part in meanings.labels.items()
        ],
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
    digests = Digests(
        classes={tuple(path): (own, count, kind) for path, own, count, kind in stored["classes"]},
        vocabularies={
            (tuple(path), place): (own, count) for path, place, own, count in stored["vocabularies"]
        },
        rows={tuple(path): (own, count) for path, own, count in stored["rows"]},
        fitted=list(stored["fitted"]),
    )
    return Meanings(
        classes={tuple(path): list(map(str, range(count))) for path, count in stored["numbered"]},
        vocabularies={},
        scales={name: set(values) for name, values in stored["scales"].items()},
        scaled=frozenset(map(tuple, stored["scaled"])),
        labels={tuple(path): Part(**facts) for path, facts in stored["labels"]},
        digests=digests,
    )


def _save(model: Any, store: Any) -> None:
    """Digests can only refuse data, so a memory that is in doubt is not saved."""
    attributes = keras_hook.attributes_of(store)
    if model in by_model and by_model[model].is_certain and attributes is not None:
        attributes[_ATTRIBUTE] = _to_json(by_model[model])


def _load(model: Any, store: Any) -> None:
    if model in _in_fit:
        return
    text = (keras_hook.attributes_of(store) or {}).get(_ATTRIBUTE)
    if text is None or (meanings := _from_json(text)) is None:
        _loaded_without_memory.add(model)
    elif model not in by_model or _to_json(by_model[model]) != text:
        by_model[model] = meanings  # Of its own checkpoint, it knows more than the file.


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
