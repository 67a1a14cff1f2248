"""The frames of a DICOM file as the numbers that are stored, with colours as RGB."""

import functools
import io
from collections.abc import Iterator

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.errors import DataError
from keras_stream.media.dicom.codecs import codec_of
from keras_stream.media.dicom.header import Header, Layout
from keras_stream.media.dicom.parsing import discreetly, or_else, parse, pydicom

_CUT = "the pixels of the DICOM file are cut short or damaged. Copy it again."
_END_OF_FRAGMENTS = b"\xfe\xff\xdd\xe0"
_YBR_TO_RGB = np.array([[1, 1, 1], [0, -0.344136, 1.772], [1.402, -0.714136, 0]], np.float32)


class DicomFile:
    """A whole file, whose frames are decoded one by one."""

    def __init__(self, content: bytes) -> None:
        parsed = parse(content)
        self.header = Header(parsed)
        self._content = parsed.inflated or content

    def frames(self) -> Iterator[Array]:
        """Each as (rows, columns, samples), which may be read-only."""
        layout, place = self.header.layout, self.header.pixel_data
        assert place is not None
        if place.length is None:
            return self._compressed(layout, place.start)
        pixels = memoryview(self._content)[place.start : place.start + place.length]
        if 8 * len(pixels) < layout.frame_bits * self.header.frame_count:
            raise DataError(_CUT)
        data = np.frombuffer(pixels, np.uint8)
        if place.is_words and self.header.order == ">" and layout.allocated <= 8:
            data = np.resize(data, ((len(data) + 1) // 2, 2))[:, ::-1].ravel()
        return (self._plain(layout, data, index) for index in range(self.header.frame_count))

    def _plain(self, layout: Layout, data: Array, index: int) -> Array:
        start, bits = index * layout.frame_bits, layout.frame_bits
        data = data[start // 8 : (start + bits + 7) // 8]
        if layout.allocated == 1:
            samples = np.unpackbits(data, bitorder="little")[start % 8 :][:bits]
        else:
            samples = data.view(f"{self.header.order}{layout.kind}{layout.allocated // 8}")
        if layout.colours == "YBR_FULL_422":  # Two pixels share their colour.
            if len(samples) % 4:
                raise DataError(_CUT)
            samples = samples.reshape(-1, 4)[:, [0, 2, 3, 1, 2, 3]]
        elif layout.is_planar:
            samples = samples.reshape(3, -1).T
        return _as_rgb(_stored_bits(samples.reshape(layout[:3]), layout), layout)

    def _compressed(self, layout: Layout, start: int) -> Iterator[Array]:
        codec, count = codec_of(self.header.syntax), self.header.frame_count
        if layout.kind == "f" or self._content.rfind(_END_OF_FRAGMENTS) < start:
            raise DataError(_CUT)
        file = io.BytesIO(self._content)
        file.seek(start)
        split = pydicom("encaps").generate_frames
        streams = discreetly(lambda: list(split(file, number_of_frames=count)), _CUT)
        if len(streams) != count:
            raise DataError(_CUT)

        def decode(stream: bytes) -> Array:
            samples, is_rgb, bits = codec.decode(stream, layout)
            samples = samples.reshape(layout[:3])
            if codec.is_lossy is not False and samples.dtype.kind == layout.kind:
                limits, (least, most) = np.iinfo(samples.dtype), layout.range
                samples = samples.clip(max(least, limits.min), min(most, limits.max))
            samples = _stored_bits(samples, layout._replace(stored=min(layout.stored, bits)))
            return samples if is_rgb else _as_rgb(samples, layout)

        return (or_else(functools.partial(decode, stream), _CUT) for stream in streams)


def _stored_bits(samples: Array, layout: Layout) -> Array:
    """The values, in the machine's byte order. The other bits may hold an overlay."""
    width = max(layout.allocated, 8)
    samples = samples.astype(f"{layout.kind}{width // 8}", copy=False)
    if layout.kind == "f" or layout.stored == width:
        return samples
    return np.asarray(samples << width - layout.stored - layout.shift >> width - layout.stored)


def _as_rgb(samples: Array, layout: Layout) -> Array:
    if not layout.colours.startswith("YBR"):
        return samples
    middle = 1 << layout.stored - 1
    rgb = (samples - np.array([0, middle, middle], np.float32)) @ _YBR_TO_RGB
    return np.asarray(np.rint(rgb).clip(*layout.range).astype(samples.dtype))
