"""Makes one loader of unpaired sets, side by side.

`order.batches.ZipMap` says which samples make each row.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from keras_stream._util.digest import digest_of
from keras_stream.errors import ArgumentError
from keras_stream.loader.combine.zip_source import ZipSource
from keras_stream.loader.parent.loader import FindHosts, Loader
from keras_stream.loader.parent.options import Options
from keras_stream.order import strata
from keras_stream.order.batches import Side
from keras_stream.order.samplers import ZIP_SIDE, derive_key, shuffled_range
from keras_stream.order.samples import Samples, as_array, take


def _earlier_twins(loaders: Sequence[Loader]) -> Iterator[int]:
    """For each side, how many before it have the same samples."""
    origins = [(id(loader.source), id(loader.options.transform)) for loader in loaders]
    counts, seen = Counter(origins), Counter[object]()
    for origin, loader in zip(origins, loaders, strict=True):
        samples = digest_of(as_array(loader.samples).astype(int)) if counts[origin] > 1 else None
        yield seen[origin, samples]
        seen[origin, samples] += 1


def _apart_from_twins(loader: Loader, twins: int) -> Samples:
    """The samples of a side, in a fixed order that pairs none of them with itself."""
    if not (twins and loader.training_options.shuffle):
        return loader.samples
    ring = shuffled_range(len(loader.samples), derive_key(0, ZIP_SIDE))
    partners = np.empty_like(ring)
    partners[ring] = np.roll(ring, twins)
    return take(loader.samples, partners)


def zip_loaders(
    loaders: Sequence[Loader], options: Options, find_hosts: FindHosts, pairs_in_order: bool
) -> Loader:
    """A loader whose rows have one sample of each of `loaders`."""
    if any(loader.options.batch_steps() or loader.active_mixing for loader in loaders):
        raise ArgumentError(
            "A side of a zip cannot be a mix, or have `batch_transform` or `batch_augment`. Give "
            "those functions to ZipSequence."
        )
    for name in ("buckets", "per_class"):
        if any(getattr(loader.options, name) for loader in loaders):
            raise ArgumentError(
                f"Sequences with `{name}` cannot be zipped, since a zip makes its own batches."
            )
    sides = []
    for loader, twins in zip(loaders, _earlier_twins(loaders), strict=True):
        own = loader.options
        classes = strata.require_classes(loader, "balance", own.balance) if own.balance else None
        shuffle = own.shuffle and options.shuffle
        unshuffled = loader.samples if pairs_in_order else _apart_from_twins(loader, twins)
        sides.append(
            Side(loader.samples, shuffle, loader.random, classes, loader.sides, unshuffled)
        )
    rows = ZipSource([loader.source for loader in loaders], sides)
    return Loader(rows, options, find_hosts, [loader.pipeline for loader in loaders], sides)
