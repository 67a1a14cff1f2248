"""A set of shards, with a type for each feature and a guess at which are x and y."""

import contextlib
import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any

from keras_stream._util.checks import some_of, suggestion
from keras_stream._util.dtypes import STRING
from keras_stream.cli.file_data import USUAL_IMAGE_SIZE
from keras_stream.cli.python_line import call
from keras_stream.data.detect import mostly_bands
from keras_stream.data.tfrecord.feature import Feature, Shape
from keras_stream.data.tfrecord.messages import BYTES, INT, Example
from keras_stream.data.tfrecord.shard_set import ShardSet
from keras_stream.data.tfrecord.source import RecordSource, Selection
from keras_stream.errors import ArgumentError, DataError, UntypedBytesError
from keras_stream.packing.records import MASK_FEATURE, RATE_FEATURE
from keras_stream.workers.supervisor import Parallel

_LABEL = re.compile(r"(.*[/_])?(labels?|class|target|y)", re.IGNORECASE)
_LARGE_VALUES, _LARGE_BYTES = 16, 64


@dataclasses.dataclass
class Choices:
    """What the flags for shards say."""

    x: Sequence[str] = ()
    y: Sequence[str] = ()
    masks: Sequence[str] = ()
    features: Sequence[tuple[str, str, Shape]] = ()
    defaults: Sequence[tuple[str, str]] = ()


class ShardData:
    kind = "shards"

    def __init__(self, path: str, choices: Choices, workers: int | str, tolerant: bool) -> None:
        self.path = path
        self.opened = ShardSet(path, Parallel(workers), tolerate_damage=tolerant)
        self.evidence = evidence = self.opened.evidence
        self.declared = {name: Feature(dtype, shape) for name, dtype, shape in choices.features}
        self.features: dict[str, Feature] = {}
        self.untyped: list[str] = []
        """Raw bytes of unknown dtype. They are read as bytes, never as a guess."""
        self.faults: dict[str, str] = {}
        self.defaults = {name: self._as_stored(name, text) for name, text in choices.defaults}
        named = [*self.declared, *self.defaults, *choices.x, *choices.y]
        for name in dict.fromkeys([*evidence.names, *named]):
            self._resolve(name)
        self.masks = self._find_masks(choices)
        self.y = list(choices.y) or [n for n in self._guess_y() if n not in choices.x]
        self.x = list(choices.x) or self._guess_x()
        self.chosen = [*self.x, *self.y] if choices.x else list(self.features)
        """The features to decode: all, unless --x narrows them."""

    def _as_stored(self, name: str, text: str) -> Any:
        stats = self.evidence.stats.get(name)
        if stats is None or BYTES in stats.kinds:
            return text
        kind = int if INT in stats.kinds else float
        try:
            return kind(text)
        except ValueError:
            raise ArgumentError(
                f"Feature {name!r} holds {kind.__name__} values, so `--default` needs one. "
                f"Received: {text!r}."
            ) from None

    def _resolve(self, name: str) -> None:
        try:
            self.features[name] = self.evidence.resolve(
                name, self.declared.get(name), self.defaults.get(name)
            )
        except DataError as error:
            if name in self.declared:
                raise
            if isinstance(error, UntypedBytesError):
                stats = self.evidence.stats[name]
                shape = (None,) * bool(stats.steps) + (None,) * (stats.counts.keys() != {1})
                self.declared[name] = self.features[name] = Feature(STRING, shape)
                self.untyped.append(name)
            else:
                self.faults[name] = str(error)

    def _find_masks(self, choices: Choices) -> list[str]:
        images = self.images(list(self.features))
        for name in choices.masks:
            if name not in images:
                raise ArgumentError(
                    f"`--mask` must name an encoded image, and {name!r} is none."
                    f"{suggestion(name, images)} The images in {self.path!r}: {some_of(images)}."
                )
        packed = self._holds_pairs() and MASK_FEATURE in images
        return list(choices.masks) or [MASK_FEATURE] * packed

    def _holds_pairs(self) -> bool:
        """Whether these are what `pack` makes of a folder of images and masks."""
        return self.evidence.by_our_writer and self.features.keys() == {"image", MASK_FEATURE}

    def _guess_y(self) -> list[str]:
        named = [name for name in self.features if _LABEL.fullmatch(name)]
        labelled = [name for name in self.opened.class_names if name in self.features]
        masks = self.masks or [MASK_FEATURE] * self._holds_pairs()
        return (masks or labelled or named)[:1] if len(self.features) > 1 else []

    def _guess_x(self) -> list[str]:
        """Ids and file names are left out where there is anything larger."""
        rest = [name for name in self.features if name not in self.y]
        rest = [name for name in rest if name != RATE_FEATURE] or rest
        return self.images(rest) or list(filter(self._is_large, rest)) or rest

    def _is_large(self, name: str) -> bool:
        if (stats := self.evidence.stats.get(name)) is None:
            return False
        values = max(stats.counts, default=0) * max(stats.steps, default=1)
        size = 0 if self.features[name].encoding == "text" else max(stats.sizes, default=0)
        return name in self.untyped or values >= _LARGE_VALUES or size >= _LARGE_BYTES

    def images(self, names: list[str]) -> list[str]:
        return [n for n in names if n in self.features and self.features[n].encoding == "image"]

    def batch_options(self, size: tuple[int, int] | None = None) -> dict[str, Any]:
        """What gives all images one size, if they lack one or `size` is asked for."""
        stats = [self.evidence.stats[name] for name in self.images([*self.x, *self.y])]
        if size and stats:
            return {"image_size": size}
        varies = any(len({tuple(info[1:3]) for info in it.images}) > 1 for it in stats)
        return {"image_size": USUAL_IMAGE_SIZE} if varies else {}

    @functools.cached_property
    def needed(self) -> dict[str, Any]:
        """The options without which the images would not load."""
        for name in self.images(self.x):
            if {info[0] for info in self.evidence.stats[name].images} == {"TIFF"}:
                with contextlib.suppress(DataError):
                    source = RecordSource(self.opened, Selection([name]), {})
                    if mostly_bands(stored_parts(source.example(0), name)):
                        return {"color_mode": None}
        return {}

    def selection(self, x: Any, y: Any = None) -> Selection:
        used = [
            name for part in (x, y) for name in ([part] if isinstance(part, str) else part or ())
        ]
        masks = [name for name in self.masks if name in used or x is None]
        return Selection(x, y, self.declared, default=self._defaults_of(used), masks=masks)

    def _defaults_of(self, names: list[str]) -> dict[str, Any]:
        return {name: value for name, value in self.defaults.items() if name in names}

    def source(self, **image_options: Any) -> RecordSource:
        if not self.x:
            raise DataError(next(iter(self.faults.values()), f"{self.path!r} has no features."))
        selection = self.selection(_one_or_list(self.x), _one_or_list(self.y))
        return RecordSource(self.opened, selection, {**self.needed, **image_options})

    def python(self, size: tuple[int, int] | None = None, **more: Any) -> str | None:
        """`None` if no feature can be read."""
        used = [*self.x, *self.y]
        declared = {
            name: call("Feature", feature.dtype, feature.shape)
            for name, feature in self.declared.items()
            if name in used
        }
        keywords = {"x": _one_or_list(self.x), "y": _one_or_list(self.y), "features": declared}
        keywords |= {
            "default": self._defaults_of(used),
            "masks": [n for n in self.masks if n in used],
        }
        keywords = {key: value for key, value in keywords.items() if value}
        lacking = any(
            self.evidence.stats[name].missing_at and self.features[name].shape[:1] != (None,)
            for name in used
            if name in self.features and name in self.evidence.stats and name not in self.defaults
        ) or any(self.evidence.stats[name].missing_at for name in self.images(used))
        if lacking or self.opened.shards.problems:
            more = {"on_error": "skip", **more}
        keywords |= {**self.batch_options(size), **self.needed, **more}
        line = call("TFRecordSequence", self.path, **keywords)
        return line if self.x else None


def stored_parts(example: Example, name: str) -> list[bytes]:
    values = example.steps.get(name) or [example.features.get(name, (0, []))]
    return [bytes(part) for _, parts in values for part in parts]


def _one_or_list(names: list[str]) -> Any:
    return names if names[1:] else names[0] if names else None
