"""What the loader knows of a source whose samples share rows."""

import abc

from keras_stream._util.trees import Array
from keras_stream.source import Source


class Overlapping(Source):
    """A source whose samples share rows, so that a random split would leak."""

    @abc.abstractmethod
    def rows_spanned(self, indices: Array) -> tuple[Array, Array]:
        """The first and last row of each sample. All span equally many."""

    @abc.abstractmethod
    def inputs_digest(self) -> str:
        """A digest of the rows that it makes samples of."""

    @abc.abstractmethod
    def are_among(self, indices: Array, other: Source, others: Array) -> Array:
        """True for each of these samples that is also one of the other source's `others`."""

    @abc.abstractmethod
    def first_target_rows(self, indices: Array) -> Array:
        """The first row that each sample's target may be about."""

    @abc.abstractmethod
    def time_of(self, rows: Array) -> Array:
        """The time of each row. It rises within each series, and is on one scale for all."""
