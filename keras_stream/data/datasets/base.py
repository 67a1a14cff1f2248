"""One interface to what a path holds, for the command line and `pack`."""

import abc
import contextlib
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from keras_stream._util.contents import DAMAGE, may_be_damaged
from keras_stream._util.trees import Array, Shape, spread
from keras_stream.data.audio.clips import AudioOptions, decode, open_clip
from keras_stream.data.images.options import ImageOptions
from keras_stream.data.images.reader import ImageReader
from keras_stream.errors import BAD_FILE, DataError
from keras_stream.source import Reading, Source

USUAL_IMAGE_SIZE = (224, 224)
RATE_FEATURE, MASK_FEATURE = "sampling_rate", "mask"
LABEL_NAME = re.compile(r"(.*[/_])?(labels?|class|cls|target|y)", re.IGNORECASE)
_SAMPLES_TRIED = 16
_LATER_ARGUMENTS = {
    "DetectionSequence": ("images",),
    "TokenSequence": ("sequence_length",),
    "WindowSequence": ("targets", "sequence_length"),
}

Size = tuple[int, int] | None


class StoredSample(NamedTuple):
    """One sample as it is stored, before anything is converted to make it fit a batch."""

    x: Mapping[str, Sequence[bytes | Array]]
    """Each input, as the bytes of its image files or else as its array."""
    y: Mapping[str, Any]
    arrays: Iterable[Array]
    """All that was decoded."""
    form: str = ""
    """What should be the same for all samples, such as "uint8" or "8000 Hz, mono"."""


class Dataset(abc.ABC):
    """The samples that a path holds. Their parts have the names that they would have in shards."""

    path: str
    kind: str
    """Such as "images" or "shards"."""
    layout: str
    """Such as "a table", "a folder of images" or "shards"."""
    class_names: Mapping[str, list[str]]
    untyped: Sequence[str] = ()
    """Features of raw bytes whose dtype is unknown. They are read as bytes, never as a guess."""
    faults: Mapping[str, DataError] = {}
    """Features that cannot be read at all."""
    stays_here = False

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def source(self, size: Size = None, whole: bool = False) -> Source:
        """The source of x and y, or with `whole` of every feature. Its images get this `size`."""

    @abc.abstractmethod
    def python(self, size: Size = None, **options: Any) -> str | None:
        """The call of the sequence that loads this, if one does."""

    @abc.abstractmethod
    def describe(self) -> dict[str, Any]:
        """Counts, formats and shapes, as `keras-stream inspect` reports them."""

    @abc.abstractmethod
    def key(self, index: int) -> str: ...

    @abc.abstractmethod
    def close(self) -> None: ...

    @abc.abstractmethod
    def read(self, index: int) -> bytes:
        """The sample's file or record."""

    @abc.abstractmethod
    def stored(self, index: int) -> StoredSample: ...

    @property
    @abc.abstractmethod
    def input_types(self) -> dict[str, tuple[str, Shape]]:
        """The dtype and shape of each input. Whole files are "images", "audio" or "bytes"."""

    @property
    def needed(self) -> dict[str, Any]:
        """The options without which the samples would not load."""
        return {}

    def image_files(self, index: int) -> dict[str, Any]:
        """The bytes, or the array of them, of each part of the sample that is an encoded image."""
        return {}

    def image_size(self, asked: Size = None) -> Size:
        """The size asked for, else any that the images need to form batches; `None` if none."""
        return None

    @property
    def sampling_rate(self) -> int | None:
        """The rate that is stored with decoded audio."""
        return None

    def doubtful(self) -> list[int]:
        """Samples of which only decoding can tell whether they load with the rest."""
        return []


class Code(str):
    """Text that is Python already."""

    def __repr__(self) -> str:
        return str(self)


class Call(Code):
    """The call of a sequence."""

    name: str
    arguments: tuple[object, ...]
    keywords: dict[str, object]

    def for_splits(self, root: str) -> Code:
        """The call that opens all the splits in `root` as this one opens its own."""
        names = _LATER_ARGUMENTS.get(self.name, ())
        named = dict(zip(names, self.arguments[1:], strict=False))
        return spell_call(f"{self.name}.splits", root, **named, **self.keywords)


def spell_call(name: str, /, *arguments: object, **keywords: object) -> Call:
    spelled = [*map(repr, arguments), *(f"{key}={value!r}" for key, value in keywords.items())]
    call = Call(f"ks.{name}({', '.join(spelled)})")
    call.name, call.arguments, call.keywords = name, arguments, keywords
    return call


def sized(size: Size) -> dict[str, Any]:
    return {} if size is None else {"image_size": size}


def tally(values: Iterable[object]) -> dict[str, int]:
    return dict(Counter(map(str, values)).most_common())


def mostly_bands(files: Iterable[bytes]) -> bool:
    """Whether most of these images have bands that are not colours, which no header says."""
    reader, votes = ImageReader(ImageOptions(), []), Counter[bool]()
    for content in files:
        with contextlib.suppress(*BAD_FILE):
            votes[reader.decode_upright(content).colour_bands] += 1
    return votes[False] > votes[True]


def stored_image(content: bytes) -> tuple[Array, str]:
    """The pixels, and what should be the same for all images."""
    pixels, _, is_colour, remarks, *_ = ImageReader(ImageOptions(), []).decode_upright(content)
    if DAMAGE in remarks:
        raise DataError(f"it {remarks[DAMAGE]}")
    return pixels, pixels.dtype.name + ("" if is_colour else f" in {pixels.shape[2]} bands")


def stored_clip(content: bytes) -> tuple[Array, str]:
    clip = open_clip(io.BytesIO(content))
    if clip.doubt:
        raise DataError(f"it {may_be_damaged(clip.doubt)}")
    channels = "mono" if clip.channels == 1 else f"{clip.channels} channels"
    return decode(clip, AudioOptions(), None, lambda peak: None), f"{clip.rate} Hz, {channels}"


def audio_needs(forms: Sequence[tuple[int, int]]) -> dict[str, Any]:
    """The options that bring clips of these rates and channel counts together."""
    needed: dict[str, Any] = {}
    if len(rates := Counter(rate for rate, _ in forms)) > 1:
        needed["sampling_rate"] = rates.most_common(1)[0][0]
    if len({channels for _, channels in forms}) > 1:
        needed["mono"] = True
    return needed


def one_or_list(names: Sequence[Any]) -> Any:
    return list(names) if names[1:] else next(iter(names), None)


def some_samples(source: Source) -> Iterator[dict[str, Array]]:
    """The named arrays of a few samples spread over all; none for a sample that is bad."""
    for index in spread(len(source), _SAMPLES_TRIED).tolist():
        try:
            yield source.load(index, Reading())
        except BAD_FILE:
            yield {}
