"""Texts as the labels of listed files, such as captions and transcripts."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from keras_stream._util.signatures import VERSION_1, Signature
from keras_stream._util.trees import Array, TreePath, spread
from keras_stream.columns.labels.held import Labels
from keras_stream.columns.listed.cells import GROUPS, plain_cells, require_filled
from keras_stream.columns.listed.table import Column
from keras_stream.errors import DataError
from keras_stream.media.tokens.tokens import Tokens
from keras_stream.parts import Part

_TOKENIZED_TEXTS = 16


@dataclass
class Transcripts(Labels):
    """Labels that are tokenised texts. `values` has their bytes end to end, cut at `starts`."""

    starts: Array = field(default_factory=lambda: np.zeros(1, np.int64))
    tokens: Any = None

    @classmethod
    def of(cls, column: Column, tokens: Tokens) -> "Transcripts":
        cells = [] if isinstance(column.name, list) else plain_cells(column.table, column.name)
        if not cells or any(isinstance(cell, GROUPS) for cell in cells):
            raise DataError("`tokenizer` needs one text for each file, but the labels are lists.")
        require_filled(column.table, column.name, cells)
        texts = [str(cell).encode(errors="replace") for cell in cells]
        values, starts = np.frombuffer(b"".join(texts), np.uint8), np.cumsum([0, *map(len, texts)])
        return cls(values, starts=starts, tokens=tokens)

    @property
    def needs_threads(self) -> bool:
        return bool(self.tokens.needs_threads)

    @property
    def classes(self) -> None:
        return None

    def signature(self) -> Signature:
        some = spread(len(self.starts) - 1, _TOKENIZED_TEXTS).tolist()
        return {
            **super().signature(),
            "kind": "transcripts",
            "starts": self.starts,
            "tokens": [self.encode(index) for index in some],
            VERSION_1: self.tokens.settings(),
        }

    def parts_at(self, path: TreePath) -> dict[TreePath, Part]:
        return dict(self.tokens.parts)

    def _text(self, index: int) -> str:
        return self.values[self.starts[index] : self.starts[index + 1]].tobytes().decode()

    def listed(self) -> Array:
        return np.fromiter(map(self._text, range(len(self.starts) - 1)), object)

    def encode(self, index: Any) -> Any:
        if np.ndim(index):
            return self.tokens.stacked(map(self._text, index))
        return self.tokens(self._text(index))
