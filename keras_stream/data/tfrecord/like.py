"""Reads other shards as one set was read: the same features, types and class numbers."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from keras_stream._util.checks import some_of
from keras_stream._util.dtypes import STRING
from keras_stream._util.trees import leaves
from keras_stream.data.text.tokens import TextOptions
from keras_stream.data.tfrecord.feature import Feature, as_features
from keras_stream.data.tfrecord.selection import Selection, choose_names
from keras_stream.data.tfrecord.shard_set import ShardSet
from keras_stream.data.tfrecord.source import RecordSource
from keras_stream.errors import DataError


@dataclasses.dataclass
class RecordRecipe:
    """A selection, with what the first shards that it was read from have settled."""

    selection: Selection
    text: TextOptions
    features: dict[str, Feature]
    class_names: dict[str, list[str]]

    @classmethod
    def of(
        cls, opened: ShardSet, selection: Selection, text: TextOptions, source: RecordSource
    ) -> "RecordRecipe":
        declared = as_features(selection.features or {})
        x, y, _ = choose_names(opened.catalog.names, selection, declared)
        x, y = (list(names) if isinstance(names, dict) else names for names in (x, y))
        features = {name: decoder.feature for name, decoder in source.decoders.items()}
        names = {name: own for name, own in opened.class_names.items() if name in features}
        return cls(
            dataclasses.replace(selection, x=x, y=y, features=declared), text, features, names
        )

    def for_other_shards(
        self, opened: ShardSet, original: RecordSource
    ) -> tuple[Selection, TextOptions]:
        """How to read `opened`, which gets the original's class names. It may lack the labels."""
        selection, present = self.selection, set(opened.catalog.names)
        y = selection.y if present & set(_listed(selection.y)) else None
        weight = selection.sample_weight if selection.sample_weight in present else None
        used = {*_listed(selection.x), *_listed(y), *_listed(weight)}
        features, cast = _only(selection.features, used), _only(selection.cast or {}, used)
        for name in used - features.keys():
            feature, stored = self.features[name], opened.catalog.stored.get(name)
            if feature.encoding == "image":
                continue
            if stored is None:
                features[name] = feature
            elif stored.dtype != feature.dtype and STRING not in (stored.dtype, feature.dtype):
                cast.setdefault(name, feature.dtype)
            elif None in feature.shape and name not in opened.catalog.packings:
                features[name] = feature  # A few records may all have one length by chance.
        renumbering = {
            name: self._numbers(name, own, opened)
            for name, own in opened.class_names.items()
            if name in used and own != self.class_names.get(name, own)
        }
        opened.class_names = self.class_names
        like = dataclasses.replace(
            selection,
            y=y,
            sample_weight=weight,
            features=features,
            cast=cast,
            default=_only(selection.default, used),
            masks=[name for name in selection.masks if name in used],
            readers=original.readers,
            renumbering=renumbering,
        )
        return like, self._text_for(used)

    def _text_for(self, used: set[str]) -> TextOptions:
        tokenizer = _only(self.text.tokenizer, used)
        has_text = any(self.features[name].encoding == "text" for name in used)
        if not has_text or (isinstance(tokenizer, Mapping) and not tokenizer):
            return TextOptions()
        return dataclasses.replace(self.text, tokenizer=tokenizer)

    def _numbers(self, name: str, own: list[str], opened: ShardSet) -> tuple[int, ...]:
        known = self.class_names[name]
        numbers = {label: number for number, label in enumerate(known)}
        where = f"Feature {name!r} of {opened.shards.paths[0]!r}"
        if new := [label for label in own if label not in numbers]:
            raise DataError(
                f"{where} has the classes {some_of(new)}, which the original sequence lacks. It "
                f"has {some_of(known, limit=20)}."
            )
        feature = self.features[name]
        if "int" not in feature.dtype or feature.shape not in ((), (1,), (None,)):
            raise DataError(
                f"{where} has the classes {some_of(own)}, but the original sequence has "
                f"{some_of(known)}, and {feature.dtype} {feature.shape} cannot be renumbered. "
                "Write both with the same `class_names`."
            )
        return tuple(numbers[label] for label in own)


def _listed(names: Any) -> list[str]:
    return leaves(tuple(names) if isinstance(names, list) else names)


def _only(option: Any, names: set[str]) -> Any:
    """A dict by feature without the other features. Anything else is for all, and stays."""
    if not isinstance(option, Mapping):
        return option
    return {name: value for name, value in option.items() if name in names}
