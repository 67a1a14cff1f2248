"""Unpaired sequences, side by side."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, Unpack

from keras_stream._util.checks import check_integer
from keras_stream.bridge.caller import with_layer_steps
from keras_stream.bridge.dataset import LoaderDataset
from keras_stream.bridge.hosts import find_hosts
from keras_stream.errors import ArgumentError
from keras_stream.loader.combine.inherited import inherited_options
from keras_stream.loader.combine.zipped import zip_loaders
from keras_stream.loader.parent.options import Options
from keras_stream.loader.parent.views import with_one_draw
from keras_stream.order.samplers import derive_key
from keras_stream.sequences.joined import side_loaders
from keras_stream.sequences.option_groups import EVERY
from keras_stream.sequences.signatures import given_options, inherits_options
from keras_stream.sequences.stream import StreamSequence
from keras_stream.sequences.views import ViewKeywords
from keras_stream.sources.arguments import check_names
from keras_stream.sources.keywords import SequenceKeywords, pick


@inherits_options(EVERY)
class ZipSequence(StreamSequence):
    """Draws from unpaired sequences of different lengths at once. A batch is `((a, b),)`.

    Each side shuffles by itself and keeps its own `transform`, `augment`, `balance` and `cache`. A
    pass follows the longest side; a shorter one is shuffled anew each time it ends. A side with
    labels gives `(x, y)` in place of `x`. All sides share one set of workers.

    Args:
        *sequences: Two or more of our sequences.
        **options: The options of every sequence. By default the batch size, seed, workers and
            error handling are the sides'.

    Example:

    ```python
    cats = ks.ImageFolderSequence("photos/cat", labels=None, image_size=32)
    dogs = ks.ImageFolderSequence("photos/dog", labels=None, image_size=32)
    ((cat_batch, dog_batch),) = ks.ZipSequence(cats, dogs, batch_size=4)[0]
    ```
    """

    _decoding: Mapping[str, Any] = {}

    def __init__(self, *sequences: StreamSequence, **options: Unpack[SequenceKeywords]) -> None:
        owner, given = type(self).__name__, given_options(**options)
        check_names(owner, given, SequenceKeywords.__annotations__)
        loaders = side_loaders(owner, sequences, 2)
        self._sides, self._given = sequences, given
        inherited = inherited_options([side.options for side in loaders], given, owner)
        checked = Options(**with_layer_steps(inherited | given))
        pairs_in_order = not given.get("shuffle", True)
        loader = zip_loaders(loaders, checked, find_hosts, pairs_in_order)
        if all(side.keeps_one_draw for side in loaders):
            loader = with_one_draw(loader)
        LoaderDataset.__init__(self, loader)

    @inherits_options()
    def with_options(self, **options: Unpack[ViewKeywords]) -> Self:
        view, given = super().with_options(**options), given_options(**options)
        shared = pick(given, SequenceKeywords)
        decoding = {name: value for name, value in given.items() if name not in shared}
        view._given = self._given | shared
        view._decoding = {**self._decoding, **decoding}
        return view

    def ordered(self, seed: int | None = None, *, augment: bool = False) -> Self:
        if seed is None and not augment:
            return super().ordered()
        sides = []
        for number, side in enumerate(self._sides):
            own = None if seed is None else derive_key(check_integer("seed", seed, 0), number)
            sides.append(side.ordered(own, augment=augment))
        return self._of(sides) if augment else self._of(sides).ordered()

    def subset(self, selection: Any) -> Self:
        raise ArgumentError(
            "A zip has no samples of its own. Take subsets of its sides, and zip those."
        )

    def sample(self, count: int, seed: int = 0) -> Self:
        return self._of([side.sample(count, seed) for side in self._sides])

    def split(
        self,
        validation_fraction: float,
        *,
        stratify: Any = True,
        groups: Any = None,
        seed: int = 0,
        shuffle: bool = True,
        gap: int = 0,
    ) -> tuple[Self, Self]:
        """Split each side by itself. `groups` must be a name, or a function of a sample's key.

        Example:

        ```python
        train, validation = ks.ZipSequence(seq, seq).split(0.2)
        ```
        """
        halves = [
            side.split(
                validation_fraction,
                stratify=stratify,
                groups=groups,
                seed=seed,
                shuffle=shuffle,
                gap=gap,
            )
            for side in self._sides
        ]
        return self._zip_pair(halves)

    def folds(
        self, count: int, *, stratify: Any = True, groups: Any = None, seed: int = 0
    ) -> list[tuple[Self, Self]]:
        each = [
            side.folds(count, stratify=stratify, groups=groups, seed=seed) for side in self._sides
        ]
        return list(map(self._zip_pair, zip(*each, strict=True)))

    def _zip_pair(self, halves: Sequence[Any]) -> tuple[Self, Self]:
        train, validation = map(self._of, zip(*halves, strict=True))
        return train, validation.ordered()

    def _of(self, sides: Sequence[StreamSequence]) -> Self:
        """A zip of other sides, with the options of this one."""
        zipped = type(self)(*sides, **self._given)
        if self._decoding:
            zipped = zipped.with_options(**self._decoding)
        if self._ks_loader.random or zipped._ks_loader.keeps_one_draw:
            return zipped
        return zipped.ordered()
