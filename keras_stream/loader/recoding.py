"""Gives classes and categories the numbers that they have in other data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.trees import Array, Path, map_with_paths
from keras_stream.loader.joined_source import Renumbering
from keras_stream.source import Sample, X


class CodeTable(NamedTuple):
    """The new code for each code of one column."""

    table: Array
    places: range | None
    """Where the codes lie in a row that has several columns."""


@dataclass
class Recoding:
    """Runs before the user's functions, which were written for the other data's numbers."""

    labels: Renumbering
    inputs: Mapping[Path, Sequence[CodeTable]]

    def __call__(self, sample: Sample) -> Sample:
        """Works on one sample, and on a batch."""
        x, y, weight = sample
        return map_with_paths(self._recoded, x, X), self.labels(y), weight

    def _recoded(self, path: Path, values: Any) -> Any:
        if path not in self.inputs:
            return values
        values = np.array(values)
        for table, places in self.inputs[path]:
            codes = values if places is None else values[..., places.start : places.stop]
            codes[...] = np.where(codes < 0, codes, table[codes.astype(np.intp).clip(0)])
        return values
