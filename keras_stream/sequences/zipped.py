"""Unpaired sequences, side by side."""

from typing import Any, Self

from keras_stream.errors import ArgumentError, ArgumentTypeError
from keras_stream.loader.loader import changes_batches, loader_of
from keras_stream.loader.options import Options
from keras_stream.loader.zipped import inherited_options, zip_loaders
from keras_stream.sequences.dataset import LoaderDataset
from keras_stream.sequences.hosts import find_hosts
from keras_stream.sequences.stream import StreamSequence


class ZipSequence(StreamSequence):
    """Draws from unpaired sequences of different lengths at once. A batch is `((a, b),)`.

    Each side shuffles by itself and keeps its own `transform`, `augment`, `balance` and `cache`. A
    pass follows the longest side; a shorter one is shuffled anew each time it ends. A side with
    labels gives `(x, y)` in place of `x`. All sides share one set of workers.

    Every read is shuffled unless `shuffle=False`; for predictions use `ordered()` or `ks.predict`.

    Args:
        *sequences: Two or more of our sequences.
        **options: The options of `StreamSequence`. By default the batch size, seed, workers and
            error handling are the sides'.

    Example:

    ```python
    cats = ks.ImageFolderSequence("photos/cat", labels=None, image_size=32)
    dogs = ks.ImageFolderSequence("photos/dog", labels=None, image_size=32)
    ((cat_batch, dog_batch),) = ks.ZipSequence(cats, dogs, batch_size=4)[0]
    ```
    """

    def __init__(self, *sequences: StreamSequence, **options: Any) -> None:
        if len(sequences) < 2 or not all(isinstance(side, StreamSequence) for side in sequences):
            raise ArgumentTypeError(
                "ZipSequence takes two or more keras_stream sequences. "
                f"Received: {[type(side).__name__ for side in sequences]}."
            )
        for side in filter(changes_batches, sequences):
            raise ArgumentError(
                f"{type(side).__name__} changes batches in `__getitem__`, which a ZipSequence "
                f"would not call. Move that into `transform`."
            )
        self._sides, self._given = sequences, dict(options)
        loaders = list(map(loader_of, sequences))
        options = {**inherited_options([it.options for it in loaders], options), **options}
        checked = Options.from_keywords(type(self).__name__, options)
        LoaderDataset.__init__(self, zip_loaders(loaders, checked, find_hosts))

    def split(
        self,
        validation_fraction: float,
        *,
        stratify: bool = True,
        groups: Any = None,
        seed: int = 0,
    ) -> tuple[Self, Self]:
        """Split each side by itself. `groups` must be a function of a sample's key.

        Example:

        ```python
        train, validation = ks.ZipSequence(seq, seq).split(0.2)
        ```
        """
        halves = [
            side.split(validation_fraction, stratify=stratify, groups=groups, seed=seed)
            for side in self._sides
        ]
        train, validation = (
            type(self)(*sides, **self._given) for sides in zip(*halves, strict=True)
        )
        return train, validation.ordered()
