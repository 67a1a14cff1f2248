"""Opens the training, validation and test sets of one data set, for any kind of data."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from keras_stream.errors import ArgumentError, KerasStreamError, MissingFileError, located
from keras_stream.storage.split_names import TRAIN
from keras_stream.storage.split_search import named_sets


class _HasLike(Protocol):
    """A sequence, or what an opener returns."""

    def like(self, data: Any, /) -> Self: ...


_Set = TypeVar("_Set", bound=_HasLike)


@dataclasses.dataclass(frozen=True)
class Place:
    """The arguments that choose one set. They suit both the constructor and `like`."""

    data: tuple[Any, ...]
    keywords: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    otherwise: "Place | None" = None
    """What to try if files are missing here."""

    def opened_by(self, opener: Callable[..., _Set], options: Mapping[str, Any]) -> _Set:
        try:
            return opener(*self.data, **{**options, **self.keywords})
        except MissingFileError:
            if self.otherwise is None:
                raise
        return self.otherwise.opened_by(opener, options)


def as_place(found: Any) -> Place:
    """A tuple stands for several arguments, and anything else for the first."""
    if isinstance(found, Place):
        return found
    return Place(found if isinstance(found, tuple) else (found,))


class Splits(NamedTuple):
    """The sets that a search has found."""

    places: Mapping[str, Any]
    """For each set, a `Place` or the first arguments."""
    used: tuple[str, ...] = ()
    """The options that only served the search, since the places now stand for them."""


FindSplits = Callable[[Any, Mapping[str, Any]], Splits]
"""It takes the `root` and the options of `splits`."""


def open_splits(
    root: Any, options: Mapping[str, Any], find: FindSplits, open_training: Callable[..., _Set]
) -> dict[str, _Set]:
    """Open the training set by `open_training`, and the others by its `like`."""
    for name in ("subset", "validation_split"):
        if options.get(name):
            raise ArgumentError(
                f"`splits` opens whole sets, so it takes no `{name}`. To divide the training "
                'set, call `sets["train"].split`.'
            )
    named = named_sets(root) if isinstance(root, Mapping) else None
    found = Splits(named) if named else find(root, options)
    places = {name: as_place(place) for name, place in found.places.items()}
    others = {name: value for name, value in options.items() if name not in found.used}
    sets = {TRAIN: places.pop(TRAIN).opened_by(open_training, others)}
    for name, place in places.items():
        with located(f"The {name} set: ", KerasStreamError):
            sets[name] = place.opened_by(sets[TRAIN].like, {})
    return sets
