"""Decodes each sample on a worker, and gives only what `check` compares."""

import contextlib
import io
import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import xxhash

from keras_stream._util.contents import DAMAGE, may_be_damaged
from keras_stream._util.trees import Array, Tree, TreePath, exact_array, leaves_with_paths
from keras_stream.errors import DataError
from keras_stream.media.audio.clips import AudioOptions, decode, open_clip
from keras_stream.media.image.decoding import SEVERAL
from keras_stream.media.image.options import ImageOptions
from keras_stream.media.image.reader import ImageReader
from keras_stream.parts import BoxRole, Role
from keras_stream.preview.overviews import is_huge
from keras_stream.scene import Raster, Window
from keras_stream.source import ReadContext, Source
from keras_stream.sources.detect.files import FoundFiles
from keras_stream.sources.detect.found import Found, Layout
from keras_stream.sources.detect.stored import encoded_files, media_paths, raw_parts

_LARGEST_EXACT_INTEGER = 2**53
_MOST_VALUES_SPELLED = 8
_WINDOW_SIDE = 2048
"""A multiple of the usual tiles, so that each is decoded once."""


class Comparison(NamedTuple):
    """What of a set's samples is compared with those of the other set."""

    names: Collection[object] | None = None
    """The inputs that count, if not all do."""
    decoding: Mapping[str, Any] | None = None
    """The options under which they decode to what the other set stores, if they need decoding."""


class _Part(NamedTuple):
    """One part of a sample, with nothing converted to make it fit a batch."""

    content: Sequence[bytes | Array]
    """What tells it from others: the bytes of image files, or else values."""
    arrays: Sequence[Array]
    form: str = ""
    """What should be the same for all samples, such as "uint8" or "8000 Hz, mono"."""
    has_frames: bool = False
    """True for an animation or a stack of pages, of which only loading tells whether it is read."""


class Summaries(Source):
    """Gives for each sample its digests, its label, its form, and whether it is finite."""

    def __init__(self, found: Found, comparison: Comparison | None) -> None:
        source = self._source = found.whole.source
        self.needs_threads = source.needs_threads
        self._choice, self._class_names = found.choice, found.class_names
        # Equal windows may well go on differently, so their targets count as no labels.
        self._has_labels = found.layout not in (Layout.WINDOWS, Layout.TOKENS)
        # Only loading tells whether masks and boxes fit their images.
        self._must_load = any(
            part.role is Role.MASK or isinstance(part.role, BoxRole)
            for part in source.parts.values()
        )
        has_headers = isinstance(found, FoundFiles) and found.headers is not None
        self._may_be_huge = bool(getattr(found, "huge", ())) or not has_headers
        self._has_bands = found.whole.call.keywords.get("color_mode", "") is None
        self._media = set(media_paths(source))
        limit = found.run_options.keywords_among(["max_pixels"])  # Other options convert pixels.
        self._image_reader = ImageReader(ImageOptions(**limit), [])
        self._compared = comparison.names if comparison else None
        self._decoder = None
        if comparison and comparison.decoding is not None:
            self._decoder = source.with_decoding(comparison.decoding)

    def __len__(self) -> int:
        return len(self._source)

    def key(self, index: int) -> str:
        return self._source.key(index)

    def close(self) -> None:
        self._source.close()

    def load(self, index: int, reading: ReadContext) -> Tree:
        if self._may_be_huge and is_huge(self._source, index):
            return self._of_scene(index)
        values = raw_parts(self._source, index)
        parts = {path: self._as_stored(path, value) for path, value in values.items()}
        if self._must_load:
            values = _loaded(self._source, index)
        elif any(part.has_frames for part in parts.values()):
            _loaded(self._source, index)
        inputs = self._choice.inputs_among(parts)
        own = shared = _digest(item for path in inputs for item in parts[path].content)
        if self._compared is not None:
            inputs = [path for path in inputs if path[-1] in self._compared]
            shared = _digest(item for path in inputs for item in parts[path].content)
        if self._decoder is not None:
            # An error means that the sample is good, but cannot be like those of the other set.
            with contextlib.suppress(DataError):
                decoded = _loaded(self._decoder, index)
                shared = _digest(decoded[path] for path in inputs)
        arrays = (array for part in parts.values() for array in part.arrays)
        forms = (part.form for path, part in parts.items() if path[0] == 0)
        return {
            "own": own,
            "shared": shared,
            "finite": np.bool_(all(map(_is_finite, arrays))),
            "form": ", ".join(filter(None, forms)),
            "label": self._label(values) if self._has_labels else "",
        }

    def _of_scene(self, index: int) -> Tree:
        """The same for a sample that is read a window at a time."""
        source = self._source
        scene, axes = source.open_scene(index), source.scene_axes
        digest, is_finite = _read_through(scene.x, axes)
        if scene.y is None:
            corner = scene.x.read((slice(0, 1),) * axes)
            label = self._label(dict(leaves_with_paths(source.scene_sample(index, corner, None))))
        else:
            of_target, is_target_finite = _read_through(scene.y, axes)
            label, is_finite = f"label {int(of_target[0]):016x}", is_finite and is_target_finite
        bands = f" in {scene.x.shape[-1]} bands" if self._has_bands else ""
        return {
            "own": digest,
            "shared": digest,
            "finite": np.bool_(is_finite),
            "form": scene.x.dtype.name + bands if self._media else "",
            "label": label,
        }

    def _as_stored(self, path: TreePath, value: Any) -> _Part:
        files = encoded_files(self._source, path, value) if path in self._media else None
        if files is None:
            is_text = isinstance(value, str | bytes)
            array = np.array(value, object) if is_text else exact_array(value)
            return _Part([array], [array])
        if self._source.parts[path].role is Role.AUDIO:
            return _clip(files[0])
        return _images(files, self._image_reader)

    def _label(self, values: Mapping[TreePath, Any]) -> str:
        paths = filter(self._choice.is_label, values)
        return ", ".join(_spell_label(values[path], self._class_names.get(path)) for path in paths)


def _loaded(source: Source, index: int) -> dict[TreePath, Any]:
    return dict(leaves_with_paths(source.assemble(index, source.load(index, ReadContext()))))


def _read_through(raster: Raster, axes: int) -> tuple[Array, bool]:
    """The digest of all values, and whether they are finite."""
    windows: Iterable[Window] = raster.slabs(axes)
    if axes == 2:
        spans = (
            [slice(at, min(at + _WINDOW_SIDE, length)) for at in range(0, length, _WINDOW_SIDE)]
            for length in raster.shape[:2]
        )
        windows = itertools.product(*spans)
    digests, is_finite = [], True
    for window in windows:
        values = raster.read(window)
        digests.append(_digest([values]))
        is_finite = is_finite and _is_finite(values)
    return _digest(digests), is_finite


def _images(files: list[bytes], reader: ImageReader) -> _Part:
    arrays, form, has_frames = [], "", False
    for content in files:
        decoded = reader.decode_upright(content)
        if DAMAGE in decoded.remarks:
            raise DataError(f"it {decoded.remarks[DAMAGE]}")
        pixels = decoded.pixels
        bands = "" if decoded.colour_bands else f" in {pixels.shape[2]} bands"
        arrays.append(pixels)
        form = form or pixels.dtype.name + bands
        has_frames = has_frames or SEVERAL in decoded.remarks
    return _Part(files, arrays, form, has_frames)


def _clip(content: bytes) -> _Part:
    clip = open_clip(io.BytesIO(content))
    if clip.doubt:
        raise DataError(f"it {may_be_damaged(clip.doubt)}")
    samples = decode(clip, AudioOptions(), None, lambda peak: None)
    channels = "mono" if clip.channels == 1 else f"{clip.channels} channels"
    return _Part([samples], [samples], f"{clip.rate} Hz, {channels}")


def _is_finite(array: Array) -> bool:
    kind = array.dtype.kind
    is_inexact = kind in "fc" or (kind == "V" and array.dtype.name == "bfloat16")
    return not is_inexact or bool(np.isfinite(array).all())


def compared_dtype(name: str) -> str:
    """The dtype that values are compared in. In a text file, floats may happen to be whole."""
    return "float64" if name == "int64" else name


def _digest(items: Iterable[bytes | Array]) -> Array:
    """A digest of files and arrays. A file is hashed alike in a folder and in a record."""
    state = xxhash.xxh3_128()
    for item in items:
        if isinstance(item, bytes):
            state.update(item)
        elif item.dtype.kind in "OSU":
            texts = item.ravel().tolist()
            state.update(b"\0".join(own if isinstance(own, bytes) else _utf8(own) for own in texts))
        else:
            if item.dtype == np.int64 and np.abs(item).max(initial=0) <= _LARGEST_EXACT_INTEGER:
                item = item.astype(compared_dtype("int64"))
            state.update(f"{item.dtype.str} {item.shape}".encode())
            state.update(np.ascontiguousarray(item).reshape(-1).view(np.uint8).data)
        state.update(b"\0")
    return np.frombuffer(state.digest(), np.uint64)


def _utf8(value: object) -> bytes:
    return str(value).encode(errors="surrogatepass")


def _spell_label(label: Any, names: list[str] | None) -> str:
    value = np.asarray(label)
    if names and value.shape == () and value.dtype.kind in "iu" and 0 <= value < len(names):
        return names[int(value)]
    if value.size <= _MOST_VALUES_SPELLED and not isinstance(label, bytes):
        return f"{value.tolist()!s:.200}"
    content = repr(value.tolist()).encode() if value.dtype.hasobject else value.tobytes()
    return f"label {xxhash.xxh3_64_hexdigest(content)}"
