"""Finds the sources of the samples of `concat` and `mix`."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.loader.combine.joined_source import JoinedSource
from keras_stream.loader.worker.pipeline import Pipeline


class Leaf(NamedTuple):
    """Some samples of a pipeline that is no join. It may be a zip."""

    pipeline: Pipeline
    indices: Array
    """Its own numbers for them."""
    places: Array
    """Where they lie among the samples that were asked for."""
    joins: tuple[tuple[Pipeline, bool], ...] = ()
    """The joins around it, innermost first, each with whether it lets that side draw at random."""


def leaves_of(pipeline: Pipeline, samples: Array) -> Iterator[Leaf]:
    """Sort samples by the pipelines that load them."""
    source = pipeline.source
    if not isinstance(source, JoinedSource):
        yield Leaf(pipeline, samples, np.arange(len(samples)))
        return
    for side, places, indices in source.by_side(samples):
        join = pipeline, source.random[side]
        for leaf in leaves_of(pipeline.sides[side], indices):
            yield leaf._replace(places=places[leaf.places], joins=(*leaf.joins, join))
