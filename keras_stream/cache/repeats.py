"""Keeps a source that gives other values on each read from being frozen by the cache."""

import itertools
from collections.abc import Callable

from keras_stream._util.generators import find_generators, state_of, state_of_globals
from keras_stream.source import Source

_ALL_OF_THE_FIRST, _THEN_ONE_IN = 8, 16
_MOST_GENERATORS = 256


class RepeatCheck:
    """Chooses the samples that are read twice and compared before they are stored.

    Those are all whose read drew from a generator that we can see, and some of the others.
    """

    def __init__(self, source: Source) -> None:
        self._generators = find_generators([source])[:_MOST_GENERATORS]
        self._reads = itertools.count()

    def begin(self) -> Callable[[], bool]:
        """Start to watch a read. The result says, once it is over, whether to repeat it."""
        number = next(self._reads)
        if number < _ALL_OF_THE_FIRST or number % _THEN_ONE_IN == 0:
            return lambda: True
        before = self._states()
        return lambda: self._states() != before

    def _states(self) -> object:
        return state_of_globals(), [state_of(generator) for generator in self._generators]
