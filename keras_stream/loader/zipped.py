"""Unpaired sets side by side. `order.batches.ZipMap` says which samples make each row."""

from collections.abc import Sequence
from typing import Any

from keras_stream._util.trees import Tree
from keras_stream.errors import ArgumentError
from keras_stream.loader import strata
from keras_stream.loader.loader import FindHosts, Loader
from keras_stream.loader.options import Options
from keras_stream.order.batches import Side
from keras_stream.order.samplers import derive_key
from keras_stream.order.splits import names_digest
from keras_stream.source import Reading, Source


class _Rows(Source):
    """Counts and names the rows of a zip. All that is in them comes from the sides."""

    def __init__(self, sources: Sequence[Source], sides: Sequence[Side]) -> None:
        self._sides = list(zip(sources, sides, strict=True))
        self.stays_here = any(source.stays_here for source in sources)

    def __len__(self) -> int:
        return max(len(side.samples) for _, side in self._sides)

    def load(self, index: int, reading: Reading) -> Tree:
        return ()

    def key(self, index: int) -> str:
        return " + ".join(
            source.key(int(side.samples[index % len(side.samples)])) for source, side in self._sides
        )

    def signature(self) -> object:
        return [
            (names_digest(source, side.samples, ordered=True), source.signature(), side.shuffle)
            for source, side in self._sides
        ]


def zip_loaders(loaders: Sequence[Loader], options: Options, find_hosts: FindHosts) -> Loader:
    if any(it.options.batch_steps() or it.active_mixing for it in loaders):
        raise ArgumentError(
            "A side of a zip cannot be a mix, or have `batch_transform` or `batch_augment`. Give "
            "those functions to ZipSequence."
        )
    if any(it.options.buckets for it in loaders):
        raise ArgumentError("Sequences with `buckets` cannot be zipped.")
    sides = []
    for loader in loaders:
        own = loader.options
        classes = strata.require_classes(loader, "balance", own.balance) if own.balance else None
        shuffle = own.shuffle and options.shuffle
        sides.append(Side(loader.samples, shuffle, loader.random, classes, loader.sides))
    rows = _Rows([loader.source for loader in loaders], sides)
    return Loader(rows, options, find_hosts, [loader.pipeline for loader in loaders], sides)


def inherited_options(sides: list[Options], given: dict[str, Any], owner: str) -> dict[str, Any]:
    sizes = {side.batch_size for side in sides}
    if len(sizes) > 1 and "batch_size" not in given:
        raise ArgumentError(
            f"The sides have the batch sizes {[side.batch_size for side in sides]}. "
            f"Pass `batch_size=` to {owner}."
        )
    if any(side.num_shards for side in sides):
        raise ArgumentError(f"Pass `num_shards` to {owner}, not to its sides.")
    seeds = [side.seed for side in sides if side.seed is not None]
    names = ("batch_size", "workers", "use_multiprocessing", "max_queue_size", "timeout")
    return {
        **{name: getattr(sides[0], name) for name in names},
        "drop_remainder": any(side.drop_remainder for side in sides),
        "shuffle": any(side.shuffle for side in sides),
        "seed": derive_key(*seeds) >> 16 if seeds else None,
        "on_error": "skip" if any(side.on_error == "skip" for side in sides) else "raise",
    }
