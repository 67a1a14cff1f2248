"""Decodes every sample on the workers, and keeps only what `check` compares."""

import contextlib
import dataclasses
import io
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import xxhash

from keras_stream._util.progress import progress_bar
from keras_stream._util.trees import Array, Tree, exact_array
from keras_stream.cli.comparison import Likeness
from keras_stream.cli.data import Data
from keras_stream.cli.file_data import FileData
from keras_stream.cli.shard_data import ShardData, stored_parts
from keras_stream.data.audio import clips as audio
from keras_stream.data.images.formats import describe
from keras_stream.data.images.reader import ImageOptions, ImageReader
from keras_stream.data.tfrecord.source import RecordSource
from keras_stream.errors import DataError
from keras_stream.loader.fetcher import Crew
from keras_stream.loader.options import Options
from keras_stream.loader.pipeline import Failure, Pipeline, Result
from keras_stream.order.samplers import Task
from keras_stream.source import Reading, Source
from keras_stream.workers.pool import Job

_MOST_PER_TASK = 256


def _digest(parts: Iterable[bytes | Array]) -> Array:
    """Of files' bytes and of arrays. A lone file is hashed alike in a folder and in a record."""
    state = xxhash.xxh3_128()
    for part in parts:
        if isinstance(part, np.ndarray) and part.dtype.kind in "OSU":
            items = [it.encode() if isinstance(it, str) else it for it in part.ravel().tolist()]
            part = b"\0".join(items)
        elif isinstance(part, np.ndarray):
            state.update(f"{part.dtype.name} {part.shape}".encode())
            part = part.tobytes()
        state.update(part)
        state.update(b"\0")
    return np.frombuffer(state.digest(), np.uint64)


def _finite(arrays: Iterable[Array]) -> bool:
    inexact = (it for it in arrays if it.dtype.kind in "fc" or it.dtype.name == "bfloat16")
    return all(np.isfinite(array).all() for array in inexact)


def _finding(
    own: list[Any], alike: list[Any] | None, values: Iterable[Array], form: str, label: str
) -> Tree:
    digest = _digest(own)
    digests = np.stack([digest, digest if alike is None else _digest(alike)])
    return digests, np.bool_(_finite(values)), form, label


def _resized(content: bytes, options: dict[str, Any]) -> Array | bytes:
    try:
        return ImageReader(ImageOptions(**options), []).decode(content, {}, str)
    except DataError:  # It is a good image, but cannot be like those of the other set.
        return content


def _decoded_audio(content: bytes, options: dict[str, Any]) -> Array:
    clip = audio.open_clip(io.BytesIO(content))
    return audio.decode(clip, audio.AudioOptions(**options), None, lambda peak: None)


class _FileExaminer(Source):
    def __init__(self, data: FileData, likeness: Likeness) -> None:
        self._kind, self._paths, self._labels = data.kind, data.paths, data.labels
        self._arrays = data.source() if data.kind == "arrays" else None
        self._pairs = None if data.masks is None else data.source()
        self._reader, self._likeness = ImageReader(ImageOptions(), []), likeness

    def __len__(self) -> int:
        return len(self._paths)

    def key(self, index: int) -> str:
        return self._paths[index]

    def load(self, index: int, reading: Reading) -> Tree:
        content, form, label = self._paths.read(index), "", ""
        decoding, names = self._likeness.decoding, self._likeness.names
        own: list[Any]
        alike: list[Any] | None = [content] if self._likeness.file_bytes else None
        if self._arrays is not None:
            arrays = self._arrays.load(index, reading)
            own = values = [arrays[name] for name in sorted(arrays)]
            alike = [arrays[name] for name in names] if names else alike
        elif self._kind == "audio":
            clip = audio.open_clip(io.BytesIO(content))
            own = values = [_decoded_audio(content, {})]
            alike = [_decoded_audio(content, decoding)] if decoding else alike
            channels = "mono" if clip.channels == 1 else f"{clip.channels} channels"
            form = f"{clip.rate} Hz, {channels}"
        else:
            pixels, _, is_colour = self._reader.decode_upright(content)
            own, values = [content], [pixels]
            alike = [_resized(content, decoding)] if decoding else alike
            form = pixels.dtype.name + ("" if is_colour else f" in {pixels.shape[2]} bands")
        if self._pairs is not None:
            label = _label(self._pairs.load(index, reading)[1], None)
        elif self._labels is not None:
            label = _label(self._labels.encode(index), self._labels.class_names)
        return _finding(own, alike, values, form, label)

    def close(self) -> None:
        self._paths.storage.close()


class _RecordExaminer(Source):
    def __init__(self, data: ShardData, likeness: Likeness) -> None:
        self._images = data.images(data.chosen)
        bands = {"color_mode": None} if self._images else {}
        self._records = RecordSource(data.opened, data.selection(data.chosen or None), bands)
        self._x, self._y, self._class_names = sorted(data.x), data.y, data.opened.class_names
        self._decoding = likeness.decoding

    def __len__(self) -> int:
        return len(self._records)

    def key(self, index: int) -> str:
        return self._records.key(index)

    def load(self, index: int, reading: Reading) -> Tree:
        values, example = self._records.load(index, reading), self._records.example(index)
        arrays = {name: exact_array(value) for name, value in values.items()}
        files = {name: stored_parts(example, name) for name in self._images}
        own: list[Any] = [
            part for name in self._x for part in (files[name] if name in files else [arrays[name]])
        ]
        alike = [_resized(part, self._decoding) for part in own] if self._decoding else None
        forms = [describe(io.BytesIO(parts[0])).dtype.name for parts in files.values() if parts]
        labels = [_label(values[name], self._class_names.get(name)) for name in self._y]
        return _finding(own, alike, arrays.values(), ", ".join(forms), ", ".join(labels))

    def close(self) -> None:
        self._records.close()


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
    words: list[str]
    indices: Array
    digests: Array
    alike: Array
    """The digests to compare with the other argument's."""
    finite: Array
    forms: Array
    labels: Array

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


def examine(data: Data, likeness: Likeness, workers: Any) -> Examined:
    source = (
        _RecordExaminer(data, likeness)
        if isinstance(data, ShardData)
        else _FileExaminer(data, likeness)
    )
    total = len(source)
    digests = np.zeros((total, 2, 2), np.uint64)
    good, finite = np.zeros((2, total), bool)
    forms, labels = np.zeros((2, total), np.int32)
    words: dict[str, int] = {}
    bad: list[Failure] = []
    crew = Crew(Pipeline(source, skip=True), Options(workers=workers))
    with contextlib.closing(crew), progress_bar("Checking", "samples", total) as bar:
        for asked, result in _results(crew, total):
            bad += result.failures
            if result.batch is not None:
                rows = asked if result.kept is None else result.kept
                digests[rows], finite[rows], *texts = result.batch[0]
                good[rows] = True
                for numbers, column in zip((forms, labels), texts, strict=True):
                    numbers[rows] = [words.setdefault(word, len(words)) for word in column]
            bar.update(len(asked))
    columns = (digests[:, 0], digests[:, 1], finite, forms, labels)
    return Examined(source, bad, list(words), np.flatnonzero(good), *(it[good] for it in columns))
