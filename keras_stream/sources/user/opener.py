"""Opens a source of the user's own."""

from typing import Any, Unpack

from keras_stream.errors import ArgumentError
from keras_stream.loader.parent.options import Options
from keras_stream.source import Source
from keras_stream.sources.arguments import WITHOUT_KERAS, Caller
from keras_stream.sources.keywords import SequenceKeywords
from keras_stream.sources.opened import Opened
from keras_stream.sources.user.source import UserSource


class UserRecipe:
    """A user's source settles nothing, so another one is simply opened."""

    def like(
        self, original: Source, options: Options, data: Any, class_names: Any = None
    ) -> "Opened[UserRecipe]":
        """`class_names` are those of the original sequence."""
        source = _as_source(data)
        if source.class_names and class_names and source.class_names != class_names:
            raise ArgumentError(
                f"The source has the classes {source.class_names!r:.300}, but the original "
                f"sequence has {class_names!r:.300}. Number its labels by the original's "
                "`class_names`."
            )
        return Opened(source, options, self)


def open_source(
    source: Any, *, caller: Caller = WITHOUT_KERAS, **options: Unpack[SequenceKeywords]
) -> Opened[UserRecipe]:
    """Open what `StreamSequence` reads."""
    checked = caller.check(open_source, options)
    return Opened(_as_source(source), checked, UserRecipe())


def _as_source(source: Any) -> Source:
    return source if isinstance(source, Source) else UserSource(source)
