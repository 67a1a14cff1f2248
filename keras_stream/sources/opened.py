"""What an opener returns."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from keras_stream.fitted import own_or_whole
from keras_stream.loader.parent.loader import FindHosts, Loader, named_hosts
from keras_stream.loader.parent.options import Options
from keras_stream.loader.parent.views import halves
from keras_stream.loader.worker.declaring import part_names
from keras_stream.order import subsets
from keras_stream.roles import ROOTS
from keras_stream.source import Source


class Recipe(Protocol):
    """How one data set was read, and what was settled from it. It holds none of the data."""

    def like(self, original: Any, options: Options, /, *data: Any, **more: Any) -> "Opened[Any]":
        """Open other data as the source `original` was opened.

        Both are those of the view that is asked. The arguments of the sequence's `like` follow.
        """


_Recipe = TypeVar("_Recipe", bound=Recipe, covariant=True)


class Half(NamedTuple):
    """The side of `split(fraction)` that Keras's `validation_split` and `subset` choose."""

    fraction: float
    is_validation: bool


@dataclasses.dataclass(frozen=True)
class Opened(Generic[_Recipe]):
    """A data set that is ready to be read."""

    source: Source
    options: Options
    recipe: _Recipe
    half: Half | None = None
    report: str = ""
    """What was found, for the sequence to print. It is empty unless `verbose` is set."""

    def loader(self, find_hosts: FindHosts = named_hosts) -> Loader:
        loader = Loader(self.source, self.options, find_hosts)
        if self.half is None:
            return loader
        training, validation = halves(loader, *subsets.split(loader, self.half.fraction))
        return validation if self.half.is_validation else training

    def loader_like(self, original: Loader, find_hosts: FindHosts = named_hosts) -> Loader:
        """An ordered loader, for data that `like` has opened beside that of `original`."""
        options = self.options.ordered()
        absent = part_names(original.source) - part_names(self.source) - set(ROOTS)
        for option in ("pad_value", "roles"):
            if isinstance(by_name := getattr(options, option), Mapping):
                kept: Any = {name: value for name, value in by_name.items() if name not in absent}
                options = dataclasses.replace(options, **{option: kept})
        loader = Loader(self._fitted_like(original.source), options, find_hosts)
        loader.training_options = original.training_options
        return loader.view(ordered=True)

    def like(self, *data: Any, **more: Any) -> "Opened[Any]":
        """Open other data in the same way. It takes the arguments of the sequence's `like`."""
        other = self.recipe.like(self.source, self.options, *data, **more)
        return dataclasses.replace(other, source=other._fitted_like(self.source))

    def _fitted_like(self, original: Source) -> Source:
        """Its source, with what the `original` has learned from its training rows."""
        if not original.fitting():
            return self.source
        return self.source.with_fitted(own_or_whole(original).passed_on())
