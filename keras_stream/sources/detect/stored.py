"""Looks at samples as they are stored, before anything is converted to make them fit a batch."""

import contextlib
import io
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from keras_stream._util.trees import TreePath, leaves_with_paths, spread
from keras_stream.errors import BAD_FILE, ArgumentError
from keras_stream.media.audio.clips import open_clip
from keras_stream.media.image.decoding import UNNAMED_BANDS, DecodedImage
from keras_stream.media.image.files import HEADER_SAMPLE
from keras_stream.media.image.options import ImageOptions
from keras_stream.media.image.reader import ImageReader
from keras_stream.media.image.signatures import sniff
from keras_stream.media.image.windows import StoredImage
from keras_stream.parts import Role
from keras_stream.source import Source
from keras_stream.sources.detect.call import Call, OpenCall, RunOptions
from keras_stream.storage.extent import Extent

TIFFS_DECODED = 5
_IMAGE_ROLES = (Role.IMAGE, Role.MASK)
_MEDIA_ROLES = (*_IMAGE_ROLES, Role.AUDIO)
_SAMPLES_TRIED = 1000
_PLAIN_READER = ImageReader(ImageOptions(), [])
_ANY_CLIPS = {"sampling_rate": 16000, "mono": True}
"""Options under which clips open however they differ, so that they can be looked at."""


def image_paths(source: Source) -> list[TreePath]:
    """The parts that are decoded from images or video."""
    return [path for path, part in source.parts.items() if part.role in _IMAGE_ROLES]


def media_paths(source: Source) -> list[TreePath]:
    """The parts that are decoded from images, video or audio."""
    return [path for path, part in source.parts.items() if part.role in _MEDIA_ROLES]


def raw_parts(source: Source, index: int) -> dict[TreePath, Any]:
    """Each part of a sample as it is stored."""
    return dict(leaves_with_paths(source.raw(index)))


def some_raw_samples(source: Source, count: int) -> Iterator[dict[TreePath, Any]]:
    """The parts of samples from all over the source. A bad sample has none."""
    for index in spread(len(source), count).tolist():
        try:
            yield raw_parts(source, index)
        except BAD_FILE:
            yield {}


def first_raw_sample(source: Source) -> dict[TreePath, Any]:
    """The parts of the first good sample among many, or none if those are all bad."""
    return next(filter(None, some_raw_samples(source, _SAMPLES_TRIED)), {})


def encoded_files(source: Source, path: TreePath, value: Any) -> list[bytes] | None:
    """The image or audio files of one part of a raw sample, or `None` if it is anything else."""
    part = source.parts.get(path)
    if part is None or part.role not in _MEDIA_ROLES:
        return None
    if isinstance(value, np.ndarray):
        return list(value.flat) if value.dtype.hasobject else None
    return [value] if isinstance(value, bytes) else list(value)


def decode_as_stored(image_file: bytes) -> DecodedImage:
    return _PLAIN_READER.decode_upright(image_file)


def options_for_bands(tiff_files: Iterable[bytes | Extent]) -> dict[str, Any]:
    """The option that images need if most have bands that are not colours. No header says that.

    A huge file comes as its extent, and none of its pixels are read.
    """
    votes = Counter[bool]()
    for content in tiff_files:
        with contextlib.suppress(*BAD_FILE):
            if isinstance(content, bytes):
                decoded = decode_as_stored(content)
            elif stored := StoredImage.of_tiff(content, _PLAIN_READER):
                decoded = stored.probe
            else:
                continue
            votes[decoded.colour_bands and UNNAMED_BANDS not in decoded.remarks] += 1
    return {"color_mode": None} if votes[False] > votes[True] else {}


def options_for_clips(forms: Sequence[tuple[int, int]]) -> dict[str, Any]:
    """The options that bring clips of these rates and channel counts together."""
    options: dict[str, Any] = {}
    rates = Counter(rate for rate, _ in forms)
    if len(rates) > 1:
        options["sampling_rate"] = rates.most_common(1)[0][0]
    if len({channels for _, channels in forms}) > 1:
        options["mono"] = True
    return options


def run_with_any_clips(call: Call, options: RunOptions) -> OpenCall:
    """Run the call, with the options that it needs if it has clips that differ."""
    try:
        return call.run(options)
    except ArgumentError as error:
        if all(fix.argument not in _ANY_CLIPS for fix in error.fixes):
            raise
    with contextlib.closing(call.with_options(**_ANY_CLIPS).run(options).source) as source:
        forms = list(_clip_forms(source))
    return call.with_options(**options_for_clips(forms)).run(options)


def _clip_forms(source: Source) -> Iterator[tuple[int, int]]:
    paths = [path for path, part in source.parts.items() if part.role is Role.AUDIO]
    for sample in filter(None, some_raw_samples(source, HEADER_SAMPLE)):
        for path in paths:
            with contextlib.suppress(*BAD_FILE):
                clip = open_clip(io.BytesIO(sample[path]))
                yield clip.rate, clip.channels


def decoding_for(whole: OpenCall, names: Container[object]) -> dict[str, Any]:
    """The options that the images and clips among these features need."""
    source = whole.source
    paths = [path for path in media_paths(source) if path[-1] in names]
    images = [path for path in paths if source.parts[path].role is not Role.AUDIO]
    options = options_for_bands(_some_tiffs(source, images)) if images else {}
    if len(images) < len(paths):  # `run_with_any_clips` has found what the clips need.
        options |= {name: own for name, own in whole.call.keywords.items() if name in _ANY_CLIPS}
    return options


def _some_tiffs(source: Source, paths: Sequence[TreePath]) -> Iterator[bytes]:
    for sample in filter(None, some_raw_samples(source, TIFFS_DECODED)):
        for path in paths:
            files = encoded_files(source, path, sample[path]) or []
            yield from (content for content in files if sniff(content) == "TIFF")
