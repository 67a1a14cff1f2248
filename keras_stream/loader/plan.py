"""What the order of a view must know about its data."""

from collections.abc import Sequence

from keras_stream.errors import ArgumentError
from keras_stream.loader.fetcher import Fetcher
from keras_stream.loader.options import Options
from keras_stream.loader.pipeline import Pipeline
from keras_stream.order.batches import Side
from keras_stream.order.samplers import Buckets, as_array
from keras_stream.order.splits import Hosts


def buckets(fetcher: Fetcher, options: Options, hosts: Hosts) -> Buckets | None:
    if options.buckets is None:
        return None
    if hosts.equal_sizes and hosts.total > 1:
        raise ArgumentError(
            f"`buckets` gives hosts different shapes, which {hosts.engine} cannot take."
        )
    if (lengths := fetcher.survey("lengths")) is None:
        raise ArgumentError(
            "`buckets` needs samples of varying length: text with a `tokenizer`, audio without "
            "`output_sequence_length`, array files, or features or columns that are lists."
        )
    return Buckets.choose(lengths, options.buckets)


def has_twins(pipeline: Pipeline, sides: Sequence[Side], random: bool) -> bool:
    """Whether two sides of a zip give the very same in each row."""
    fixed = [
        (id(own.source), id(own.transform), as_array(side.samples).tobytes())
        for own, side in zip(pipeline.sides, sides, strict=False)
        if not (random and (side.shuffle or side.random))
    ]
    return len(set(fixed)) < len(fixed)
