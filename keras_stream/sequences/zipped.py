"""Unpaired sequences, side by side."""

import dataclasses
from typing import Any, Self

from keras_stream.cache.lookup import open_cache
from keras_stream.errors import ArgumentError, ArgumentTypeError
from keras_stream.loader.options import Options
from keras_stream.loader.zipped import Side, ZipSource
from keras_stream.order.permutation import derive_key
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
        self._sides, self._given = sequences, dict(options)
        options = {**_inherited([side._options for side in sequences], options), **options}
        checked = Options.from_keywords(type(self).__name__, options)
        sides = [_side(sequence, checked) for sequence in sequences]
        super().__init__(ZipSource(sides), **{**options, "cache": None, "cache_limit": None})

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


def _inherited(sides: list[Options], given: dict[str, Any]) -> dict[str, Any]:
    sizes = {side.batch_size for side in sides}
    if len(sizes) > 1 and "batch_size" not in given:
        raise ArgumentError(
            f"The sides have the batch sizes {[side.batch_size for side in sides]}. "
            "Pass `batch_size=` to ZipSequence."
        )
    if any(side.num_shards or side.buckets for side in sides):
        raise ArgumentError(
            "Pass `num_shards` to ZipSequence, not to its sides; `buckets` cannot be zipped."
        )
    seeds = [side.seed for side in sides if side.seed is not None]
    names = ("batch_size", "workers", "use_multiprocessing", "max_queue_size", "timeout")
    return {
        **{name: getattr(sides[0], name) for name in names},
        "drop_remainder": any(side.drop_remainder for side in sides),
        "shuffle": any(side.shuffle for side in sides),
        "seed": derive_key(*seeds) >> 16 if seeds else None,
        "on_error": "skip" if any(side.on_error == "skip" for side in sides) else "raise",
    }


def _side(sequence: StreamSequence, zipped: Options) -> Side:
    if type(sequence).__getitem__ is not StreamSequence.__getitem__:
        raise ArgumentError(
            f"{type(sequence).__name__} changes batches in `__getitem__`, which a ZipSequence "
            f"would not call. Move that into `transform`."
        )
    pipeline, own = sequence._crew.pipeline, sequence._options
    if zipped.cache and pipeline.cache is None:
        cache = open_cache(pipeline.source, zipped.cache, zipped.cache_limit)
        pipeline = dataclasses.replace(pipeline, cache=cache)
    classes = sequence._require_classes("balance=True") if own.balance else None
    return Side(
        pipeline, sequence._samples, own.shuffle and zipped.shuffle, sequence._draws, classes
    )
