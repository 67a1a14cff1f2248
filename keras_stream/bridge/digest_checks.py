"""Holds data to what a loaded model was trained on, of which its file has only digests."""

from collections.abc import Mapping
from typing import Any

from keras_stream._util.checks import some_of
from keras_stream._util.trees import TreePath, spell_path
from keras_stream.bridge import memory
from keras_stream.bridge.memory import Digests, Meanings
from keras_stream.bridge.targets import targets_of, tells_classes
from keras_stream.errors import ArgumentError
from keras_stream.parts import Part, Role

OPEN_LIKE_TRAINING = (
    "Its file has only a digest of those. Open the training data as you did for `fit`, with the "
    "same split, and this data with `train.like(...)`"
)
FOR_ANOTHER_TASK = "For another task, build a new `keras.Model` around its layers"


def check_inputs(digests: Digests, found: Meanings) -> None:
    """Refuse other columns and categories than a loaded model's, which it cannot match by name."""
    for path, (expected, count) in digests.rows.items():
        columns = found.rows.get(path, ())
        if len(columns) == count and memory.digest_of_row(found, path) != expected:
            raise ArgumentError(
                f"In {spell_path(path)}, the columns {some_of(columns)} have other names, places "
                f"or kinds than the model was trained with. {OPEN_LIKE_TRAINING}."
            )
    for (path, column), vocabulary in found.vocabularies.items():
        known = digests.vocabularies.get(memory.place_of(path, vocabulary))
        if known is not None and memory.digest(vocabulary.values) != known[0]:
            raise ArgumentError(
                f"The column {column!r} has other categories, or another order of them, than the "
                f"model was trained with. {OPEN_LIKE_TRAINING}. Without the training data, pass "
                "its `vocabularies` as `categorical=`, or use its saved `preprocessor()`."
            )


def check_classes(
    model: Any,
    digests: Digests,
    parts: Mapping[TreePath, Part],
    classes: Mapping[TreePath, list[str]],
) -> None:
    """Refuse other classes than a loaded model's, unless its outputs do not stand for classes."""
    for path, (expected, count, are_numbers) in digests.classes.items():
        names = classes.get(path)
        if not names or memory.digest(names) == expected:
            continue
        if memory.only_count(names) and not are_numbers:
            continue
        part, target = parts.get(path, Part()), targets_of(model, [path])[path]
        if part.role is not Role.CLASS or tells_classes(target, part, count):
            raise ArgumentError(
                f"{spell_path(path)} has other classes, or another order of them, than the model "
                f"was trained with: {len(names)} here ({some_of(names)}), and {count} in training. "
                f"{OPEN_LIKE_TRAINING}, or pass the `class_names=` of training."
            )


def check_further_training(model: Any, digests: Digests, found: Meanings) -> None:
    """Refuse training data that would give known classes or categories other numbers.

    As many classes as before may be those of a new task, which gives each output a new meaning.
    """
    for path, (_, count, _) in digests.classes.items():
        names, target = found.classes.get(path, []), targets_of(model, [path])[path]
        is_fewer = len(names) < count and not memory.only_count(names)
        has_old_head = target.width in (None, count) or (target.width, count) == (1, 2)
        part = found.labels.get(path, Part())
        if is_fewer and has_old_head and tells_classes(target, part, count):
            raise ArgumentError(
                f"The model was trained with {count} classes, but {spell_path(path)} has only "
                f"{len(names)} ({some_of(names)}), which may have had other numbers. Pass the "
                f"`class_names=` of training. {FOR_ANOTHER_TASK}."
            )
    for (path, column), vocabulary in found.vocabularies.items():
        expected, count = digests.vocabularies.get(memory.place_of(path, vocabulary), ("", 0))
        if expected and memory.digest(vocabulary.values[:count]) != expected:
            raise ArgumentError(
                f"The column {column!r} has other categories, or another order of them, than the "
                "model was trained with. Pass the `vocabularies` of training as `categorical=`, "
                f"with any new ones at the end. {FOR_ANOTHER_TASK}."
            )
