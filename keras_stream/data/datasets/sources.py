"""What a path holds, where one source says all that there is to know of it."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from keras_stream._util.trees import Array, Shape, leaves_with_paths, spell_path
from keras_stream.data.datasets.base import Dataset, Size, StoredSample, spell_call
from keras_stream.data.series.opening import Windows
from keras_stream.data.series.source import WindowOptions
from keras_stream.data.text.token_files import TokenSource, open_token_files
from keras_stream.errors import BAD_FILE
from keras_stream.source import Reading, Source

_SAMPLES_TRIED = 1000


@dataclasses.dataclass
class SourceDataset(Dataset):
    """Has samples of arrays, all of one shape."""

    path: str
    layout: str
    samples: Source
    call: Callable[..., str]
    """Spells the call of the sequence, given further options."""

    def __post_init__(self) -> None:
        self.kind, self.class_names, self.stays_here = self.layout, {}, self.samples.stays_here

    def __len__(self) -> int:
        return len(self.samples)

    def source(self, size: Size = None, whole: bool = False) -> Source:
        return self.samples

    def python(self, size: Size = None, **options: Any) -> str:
        return self.call(**options)

    def key(self, index: int) -> str:
        return self.samples.key(index)

    def close(self) -> None:
        self.samples.close()

    def _parts(self, index: int) -> dict[str, Array]:
        sample = self.samples.assemble(index, self.samples.load(index, Reading()))
        return {spell_path(path): np.asarray(it) for path, it in leaves_with_paths(sample)}

    def read(self, index: int) -> bytes:
        return b"".join(it.tobytes() for it in self._parts(index).values())

    def stored(self, index: int) -> StoredSample:
        parts = self._parts(index)  # Equal windows may well go on differently, so y is left out.
        return StoredSample({n: [it] for n, it in parts.items() if n[0] == "x"}, {}, parts.values())

    @functools.cached_property
    def _types(self) -> dict[str, tuple[str, Shape]]:
        for index in range(0, len(self), 1 + len(self) // _SAMPLES_TRIED):
            with contextlib.suppress(*BAD_FILE):
                return {name: (it.dtype.name, it.shape) for name, it in self._parts(index).items()}
        return {}

    @property
    def input_types(self) -> dict[str, tuple[str, Shape]]:
        return {name: it for name, it in self._types.items() if name[0] == "x"}

    def describe(self) -> dict[str, Any]:
        columns = {name: {"dtype": it[0], "shape": it[1]} for name, it in self._types.items()}
        nothing: dict[str, Any] = {"files": None, "bytes": None, "unread": [], "notes": []}
        return {"samples": len(self), "columns": columns, **nothing}


def open_tokens(path: str, length: int, dtype: str | None) -> SourceDataset:
    source = TokenSource(open_token_files(path, dtype, None), length)
    keywords = {"dtype": dtype} if dtype else {}
    call = functools.partial(spell_call, "TokenSequence", path, length, **keywords)
    return SourceDataset(path, "tokens", source, call)


def open_windows(path: str, length: int, x: Any, y: Any, **beside: str | None) -> SourceDataset:
    """Any targets are those of the next row."""
    horizon = 1 if y else None
    windows = Windows(WindowOptions(length, horizon=horizon), table={"columns": x or None})
    windows = dataclasses.replace(windows, tolerant=True, **beside)  # type: ignore[arg-type]
    given = {"horizon": horizon, "columns": x, **beside}
    keywords = {name: value for name, value in given.items() if value}
    call = functools.partial(spell_call, "WindowSequence", path, y or None, length, **keywords)
    return SourceDataset(path, "windows", windows.open(path, y or None), call)
