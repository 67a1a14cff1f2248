"""Decodes every sample on the workers, and keeps only what `check` compares."""

import contextlib
import dataclasses
import io
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from keras_stream.cli.data import Data
from keras_stream.cli.file_data import FileData
from keras_stream.cli.shard_data import ShardData
from keras_stream.engine.crew import Crew
from keras_stream.engine.options import Options
from keras_stream.engine.pipeline import Failure, Pipeline, Result
from keras_stream.engine.plan import Task
from keras_stream.engine.pool import Job
from keras_stream.formats import audio
from keras_stream.formats.example import Example
from keras_stream.formats.image import ImageOptions, ImageReader
from keras_stream.formats.image_files import describe
from keras_stream.progress import progress_bar
from keras_stream.source import Reading, Source
from keras_stream.sources.records import RecordSource
from keras_stream.tree import Array, Tree

_MOST_PER_TASK = 256


def _finding(content: bytes, form: str, label: str) -> Tree:
    return np.frombuffer(xxhash.xxh3_128_digest(content), np.uint64), form, label


class _FileExaminer(Source):
    def __init__(self, data: FileData) -> None:
        self._kind, self._paths, self._labels = data.kind, data.paths, data.labels
        self._arrays = data.source() if data.kind == "arrays" else None
        self._reader = ImageReader(ImageOptions(), [])

    def __len__(self) -> int:
        return len(self._paths)

    def key(self, index: int) -> str:
        return self._paths[index]

    def load(self, index: int, reading: Reading) -> Tree:
        content, form = self._paths.read(index), ""
        if self._arrays is not None:
            self._arrays.load(index, reading)
        elif self._kind == "audio":
            clip = audio.open_clip(io.BytesIO(content))
            audio.decode(clip, audio.AudioOptions(), None, lambda peak: None)
            form = (
                f"{clip.rate} Hz, {'mono' if clip.channels == 1 else f'{clip.channels} channels'}"
            )
        else:
            pixels, _, is_colour = self._reader.decode_upright(content)
            form = pixels.dtype.name + ("" if is_colour else f" in {pixels.shape[2]} bands")
        if self._labels is None:
            return _finding(content, form, "")
        return _finding(content, form, _label(self._labels.encode(index), self._labels.class_names))

    def close(self) -> None:
        self._paths.storage.close()


class _RecordExaminer(Source):
    def __init__(self, data: ShardData) -> None:
        self._images = data.images(data.chosen)
        bands = {"color_mode": None} if self._images else {}
        self._records = RecordSource(data.opened, data.selection(data.chosen or None), bands)
        self._x, self._y, self._class_names = data.x, data.y, data.opened.class_names

    def __len__(self) -> int:
        return len(self._records)

    def key(self, index: int) -> str:
        return self._records.key(index)

    def load(self, index: int, reading: Reading) -> Tree:
        values, example = self._records.load(index, reading), self._records.example(index)
        # A lone image is hashed as its file would be, so a folder can be compared with shards.
        content = b"\0".join(part for name in self._x for part in stored_parts(example, name))
        forms = [
            describe(io.BytesIO(part)).dtype.name
            for name in self._images
            for part in stored_parts(example, name)[:1]
        ]
        labels = [_label(values[name], self._class_names.get(name)) for name in self._y]
        return _finding(content, ", ".join(forms), ", ".join(labels))

    def close(self) -> None:
        self._records.close()


def stored_parts(example: Example, name: str) -> list[bytes]:
    values = example.steps.get(name) or [example.features.get(name, (0, []))]
    return [bytes(part) for _, parts in values for part in parts]


def _label(value: Any, names: list[str] | None) -> str:
    value = np.asarray(value)
    if names and value.shape == () and value.dtype.kind in "iu" and 0 <= value < len(names):
        return names[int(value)]
    if value.size <= 8:
        return f"{value.tolist()!s:.200}"
    content = repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
    return f"label {xxhash.xxh3_64_hexdigest(content)}"


@dataclasses.dataclass
class Examined:
    """The arrays have a row for each good sample. Forms and labels are numbers into `words`."""

    source: Source
    bad: list[Failure]
    indices: Array
    digests: Array
    forms: Array
    labels: Array
    words: list[str]

    def key(self, row: int) -> str:
        return self.source.key(int(self.indices[row]))


def _results(crew: Crew, total: int) -> Iterator[tuple[Array, Result]]:
    """A crew, unlike a plain pool, traces a decoder's crash to the file that caused it."""
    pool, step = crew.pool(), max(1, min(_MOST_PER_TASK, total // (8 * max(1, crew.size))))
    jobs: deque[Job] = deque()
    for start in range(0, total, step):
        jobs.append(crew.submit(pool, Task(np.arange(start, min(total, start + step)))))
        while len(jobs) > (2 * crew.size if start + step < total else 0):
            job = jobs.popleft()
            yield job.task.indices, crew.result(pool, job)


def examine(data: Data, workers: Any) -> Examined:
    source = _RecordExaminer(data) if isinstance(data, ShardData) else _FileExaminer(data)
    total = len(source)
    digests, good = np.zeros((total, 2), np.uint64), np.zeros(total, bool)
    forms, labels = np.zeros((2, total), np.int32)
    words: dict[str, int] = {}
    bad: list[Failure] = []
    crew = Crew(Pipeline(source, skip=True), Options(workers=workers))
    with contextlib.closing(crew), progress_bar("Checking", "samples", total) as bar:
        for asked, result in _results(crew, total):
            bad += result.failures
            if result.batch is not None:
                rows = asked if result.kept is None else result.kept
                digests[rows], *texts = result.batch[0]
                good[rows] = True
                for numbers, column in zip((forms, labels), texts, strict=True):
                    numbers[rows] = [words.setdefault(word, len(words)) for word in column]
            bar.update(len(asked))
    return Examined(
        source, bad, np.flatnonzero(good), digests[good], forms[good], labels[good], list(words)
    )
