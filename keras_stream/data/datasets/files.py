"""What a folder, table or pattern with a file per sample holds."""

import contextlib
import dataclasses
import functools
import hashlib
import os
from collections.abc import Callable
from typing import Any, BinaryIO, ClassVar

import numpy as np

from keras_stream._util.dtypes import STRING
from keras_stream._util.progress import progress_bar
from keras_stream._util.trees import Shape
from keras_stream.data.arrays.files import ARRAY_FILES, ArrayFilesSource
from keras_stream.data.audio.clips import AudioOptions, open_clip
from keras_stream.data.audio.source import AUDIO_FILES, AudioSource
from keras_stream.data.datasets.base import (
    MASK_FEATURE,
    USUAL_IMAGE_SIZE,
    Dataset,
    Size,
    StoredSample,
    audio_needs,
    mostly_bands,
    sized,
    some_samples,
    stored_clip,
    stored_image,
    tally,
)
from keras_stream.data.images.formats import describe
from keras_stream.data.images.options import ImageOptions, size_facts
from keras_stream.data.images.pairs import SegmentationSource
from keras_stream.data.images.source import IMAGE_FILES, ImageSource
from keras_stream.data.labels import Labels
from keras_stream.data.text.source import TEXT_FILES, TextSource
from keras_stream.data.video.frames import Video, library
from keras_stream.data.video.source import VIDEO_FILES, VideoOptions, VideoSource
from keras_stream.errors import BAD_FILE
from keras_stream.source import Reading, Source
from keras_stream.storage.listing import FileKind
from keras_stream.storage.paths import PathTable

_HEADERS, _REMOTE_HEADERS = 500, 32
_TIFFS_DECODED = 5


@dataclasses.dataclass
class FileDataset(Dataset):
    """A folder, table or pattern with a file per sample. Each kind of file has a subclass."""

    files: ClassVar[FileKind]
    sequences: ClassVar[tuple[str, str | None]]
    """The sequence for a folder of such files, and the one for a list or table."""
    most_headers: ClassVar[int] = _HEADERS

    path: str
    layout: str
    paths: PathTable
    labels: Labels | None
    call: Callable[..., str] | None
    """Spells the call of the sequence, given further options."""
    verbose: bool = False
    masks: PathTable | None = None
    mask_folder: str | None = None

    def __post_init__(self) -> None:
        names = self.labels and self.labels.class_names
        self.class_names = {"label": names} if names else {}

    def __len__(self) -> int:
        return len(self.paths)

    def key(self, index: int) -> str:
        return self.paths[index]

    def close(self) -> None:
        self.paths.storage.close()

    def read(self, index: int) -> bytes:
        return self.paths.read(index)

    def python(self, size: Size = None, **options: Any) -> str | None:
        keywords = {**sized(self.image_size(size)), **self.needed, **options}
        return self.call(**keywords) if self.call else None

    @property
    def input_types(self) -> dict[str, tuple[str, Shape]]:
        return {"": (self.kind, ())}

    def describe(self) -> dict[str, Any]:
        sizes, total = self._sampled[0], len(self)
        return {
            "samples": total,
            "classes": self._class_counts(),
            "extensions": tally(os.path.splitext(self.paths[at])[1].lower() for at in range(total)),
            "looked_at": len(sizes),
            "unreadable": len(sizes) - len(self._headers),
            "misfits": [],
            "masks": self.mask_folder,
            "bytes": sum(sizes) * total // len(sizes),
            "ranges": {},
        }

    def _read_header(self, file: BinaryIO) -> Any:
        return None

    @functools.cached_property
    def _plain(self) -> Source:
        return self.source()

    @functools.cached_property
    def _sampled(self) -> tuple[list[int], dict[int, Any]]:
        """The sizes of some files spread over all, and the headers of the readable ones."""
        storage, sizes, headers = self.paths.storage, [], {}
        indices = self.paths.spread(_REMOTE_HEADERS if storage.is_remote else self.most_headers)
        with progress_bar("Reading headers", "files", len(indices), self.verbose) as bar:
            for index in indices:
                size = 0
                with contextlib.suppress(*BAD_FILE), storage.open(self.paths[index]) as file:
                    size = file.seek(0, os.SEEK_END)
                    file.seek(0)
                    with contextlib.suppress(Exception):  # Parsers raise all kinds on damage.
                        headers[index] = self._read_header(file)
                sizes.append(size)
                bar.update(1)
        return sizes, headers

    @property
    def _headers(self) -> list[Any]:
        return list(self._sampled[1].values())

    def _label(self, index: int) -> dict[str, Any]:
        return {} if self.labels is None else {"label": self.labels.encode(index)}

    def _class_counts(self) -> dict[str, int]:
        if self.labels is None or not (names := self.labels.class_names):
            return {}
        if self.labels.classes is None:  # Several classes per sample.
            counts = np.count_nonzero(self.labels.listed().reshape(len(self), -1), axis=0)
        else:
            counts = np.bincount(self.labels.classes, minlength=len(names))
        return dict(zip(names, counts.tolist(), strict=False))


def ranges(**measures: list[float]) -> dict[str, dict[str, float]]:
    return {
        name: {"min": min(values), "median": float(np.median(values)), "max": max(values)}
        for name, values in measures.items()
        if values
    }


class ImageFiles(FileDataset):
    """Images, each with a label, a mask or neither."""

    kind, files = "images", IMAGE_FILES
    sequences = "ImageFolderSequence", "ImageListSequence"
    _read_header = staticmethod(describe)

    def source(self, size: Size = None, whole: bool = False) -> Source:
        options = ImageOptions(size, **self.needed)
        if self.masks is None:
            return ImageSource(self.paths, options, self.labels)
        return SegmentationSource(self.paths, self.masks, options)

    @functools.cached_property
    def needed(self) -> dict[str, Any]:
        tiffs = [at for at, info in self._sampled[1].items() if info.format == "TIFF"]
        some = map(self.read, tiffs[:: 1 + len(tiffs) // _TIFFS_DECODED])
        bands = 2 * len(tiffs) > len(self._headers) and mostly_bands(some)
        return {"color_mode": None} if bands else {}

    def image_size(self, asked: Size = None) -> Size:
        return asked or size_facts(self._headers, ImageOptions())[0] or USUAL_IMAGE_SIZE

    def image_files(self, index: int) -> dict[str, Any]:
        mask = {} if self.masks is None else {MASK_FEATURE: self.masks.read(index)}
        return {"image": self.read(index), **mask}

    def stored(self, index: int) -> StoredSample:
        pixels, form = stored_image(content := self.read(index))
        y = self._label(index)
        if self.masks is not None:
            y = {MASK_FEATURE: self._plain.load(index, Reading())[1]}
        return StoredSample({"": [content]}, y, [pixels], form)

    def doubtful(self) -> list[int]:
        every = self.masks is not None or self.needed
        headers = self._sampled[1].items()
        return [at for at, it in headers if every or it.format == "TIFF" or it.dtype.kind != "u"]

    def describe(self) -> dict[str, Any]:
        headers = self._headers
        return super().describe() | {
            "formats": tally(it.format for it in headers),
            "sizes": tally(f"{it.height}x{it.width}" for it in headers),
            "dtypes": tally(it.dtype for it in headers),
            "ranges": ranges(
                height=[it.height for it in headers], width=[it.width for it in headers]
            ),
        }


class AudioFiles(FileDataset):
    """Clips, which may differ in rate and channels."""

    kind, files = "audio", AUDIO_FILES
    sequences = "AudioFolderSequence", "AudioListSequence"

    def _read_header(self, file: BinaryIO) -> Any:
        return open_clip(file)._replace(read=None)  # type: ignore[arg-type]  # It will be closed.

    def source(self, size: Size = None, whole: bool = False) -> Source:
        return AudioSource(self.paths, AudioOptions(**self.needed), self.labels)

    @functools.cached_property
    def needed(self) -> dict[str, Any]:
        return audio_needs([(clip.rate, clip.channels) for clip in self._headers])

    def stored(self, index: int) -> StoredSample:
        samples, form = stored_clip(self.read(index))
        return StoredSample({"": [samples]}, self._label(index), [samples], form)

    def describe(self) -> dict[str, Any]:
        clips = self._headers
        return super().describe() | {
            "sampling_rates": tally(clip.rate for clip in clips),
            "channels": tally(clip.channels for clip in clips),
            "ranges": ranges(seconds=[round(clip.frames / clip.rate, 3) for clip in clips]),
        }


class ArrayFiles(FileDataset):
    """`.npy` and `.npz` files."""

    kind, files = "arrays", ARRAY_FILES
    sequences = "ArrayFilesSequence", None

    def source(self, size: Size = None, whole: bool = False) -> Source:
        return ArrayFilesSource(self.paths, None, None, self.labels)

    def stored(self, index: int) -> StoredSample:
        arrays = self._plain.load(index, Reading())
        x = {name: [arrays[name]] for name in sorted(arrays)}
        return StoredSample(x, self._label(index), arrays.values())

    @functools.cached_property
    def input_types(self) -> dict[str, tuple[str, Shape]]:
        arrays = sorted(next(filter(None, some_samples(self._plain)), {}).items())
        return {name: (it.dtype.name, (None, *it.shape[1:])[: it.ndim]) for name, it in arrays}

    def doubtful(self) -> list[int]:
        return list(self._sampled[1])

    def describe(self) -> dict[str, Any]:
        forms = []
        for arrays in some_samples(self._plain):
            found = [f"{name} {it.dtype} {it.shape}".strip() for name, it in arrays.items()]
            forms += found or ["unreadable"]
        return super().describe() | {"arrays": tally(forms)}


class VideoFiles(FileDataset):
    """Clips. They are compared by their files, and stored in shards as frames."""

    kind, files = "video", VIDEO_FILES
    sequences = "VideoFolderSequence", "VideoListSequence"
    most_headers = _REMOTE_HEADERS  # Each is read to its end, since it may declare anything.

    def _read_header(self, file: BinaryIO) -> Any:
        with Video(file, np.asarray, ImageOptions.max_pixels).opened() as video:
            seconds, codec = video.seconds(video.timeline().shown), video.codec
            return codec.name, f"{codec.height}x{codec.width}", len(seconds), round(seconds[-1], 3)

    def source(self, size: Size = None, whole: bool = False) -> Source:
        options = VideoOptions(image=ImageOptions(self.image_size(size)))
        return VideoSource(self.paths, options, self.labels)

    def image_size(self, asked: Size = None) -> Size:
        return asked or USUAL_IMAGE_SIZE

    def stored(self, index: int) -> StoredSample:
        frames = self._plain.load(index, Reading())
        with self.paths.open(index) as file:
            content = hashlib.file_digest(file, "sha1").digest()  # type: ignore[call-overload]
        return StoredSample({"": [content]}, self._label(index), [frames])

    def describe(self) -> dict[str, Any]:
        library()
        codecs, sizes, frames, seconds = ([it[at] for it in self._headers] for at in range(4))
        lengths = ranges(frames=frames, seconds=seconds)
        return super().describe() | {
            "formats": tally(codecs),
            "sizes": tally(sizes),
            "ranges": lengths,
        }


class TextFiles(FileDataset):
    """Texts in UTF-8."""

    kind, files = "text", TEXT_FILES
    sequences = "TextFolderSequence", None

    def _read_header(self, file: BinaryIO) -> Any:
        return len(file.read().decode())

    def source(self, size: Size = None, whole: bool = False) -> Source:
        return TextSource(self.paths, self.labels)

    def stored(self, index: int) -> StoredSample:
        text = np.array(self._plain.load(index, Reading()), object)
        return StoredSample({"": [text]}, self._label(index), [text])

    @property
    def input_types(self) -> dict[str, tuple[str, Shape]]:
        return {"": (STRING, ())}

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"ranges": ranges(characters=self._headers)}
