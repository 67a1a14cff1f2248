"""Records some of whose features go through a tokenizer."""

import functools
from typing import Any

import numpy as np

from keras_stream._util.trees import Shape, Tree, leaves, leaves_with_paths
from keras_stream.data.text.tokens import TextOptions, Tokens
from keras_stream.data.tfrecord.messages import Example
from keras_stream.data.tfrecord.selection import Selection
from keras_stream.data.tfrecord.shard_set import ShardSet
from keras_stream.data.tfrecord.source import RecordSource
from keras_stream.source import CacheSpace


class TokenizedRecords(RecordSource):
    """A feature with one text in each record may be given as its ids."""

    def __init__(
        self, opened: ShardSet, selection: Selection, decoding: dict[str, Any], text: TextOptions
    ) -> None:
        self._text = text
        super().__init__(opened, selection, decoding)
        self.stays_here = any(it.stays_here for it in self._tokens.values())
        self._small = False

    @functools.cached_property
    def _tokens(self) -> dict[str, Tokens]:
        def is_text(name: str) -> bool:
            feature = self.decoders[name].feature
            return feature.encoding == "text" and feature.shape in ((), (1,))

        chosen = self._text.by_name(*(list(filter(is_text, leaves(it))) for it in self._names[:2]))
        paths = {name: path for path, name in reversed(list(leaves_with_paths(self._names)))}
        return {name: it.placed(paths[name], name, self._pad_option) for name, it in chosen.items()}

    def shape_of(self, name: str) -> Shape:
        return (self._tokens[name].length,) if name in self._tokens else super().shape_of(name)

    def dtype_of(self, name: str) -> np.dtype[Any]:
        return np.dtype(np.int32) if name in self._tokens else super().dtype_of(name)

    def _declare_parts(self) -> None:
        super()._declare_parts()
        parts, self.parts = self.parts, {}
        for path, part in parts.items():
            tokens = self._tokens.get(part.name)
            own = tokens.placed(path, part.name, self._pad_option).parts if tokens else {path: part}
            self.parts.update(own)

    def _value(self, name: str, example: Example, usual: Shape | None, image: Any) -> Tree:
        value = super()._value(name, example, usual, image)
        return self._tokens[name](np.ravel(value).item()) if name in self._tokens else value

    def cache_space(self) -> CacheSpace:
        space = super().cache_space()
        chosen, code = zip(*(it.decoding() for it in self._tokens.values()), strict=True)
        settings = space.settings, list(self._tokens), chosen
        return space._replace(settings=settings, maker=(space.maker, code))
