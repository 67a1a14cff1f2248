"""Seeded mutations of the image formats that `tests/formats/test_mutations.py` leaves out."""

import io

import numpy as np
import pytest
from PIL import Image

from keras_stream.media.image import decoding
from keras_stream.media.image.masks import MaskReader
from keras_stream.media.image.options import ImageOptions
from keras_stream.media.image.reader import ImageReader
from tests.support.helpers import photo
from tests.support.mutations import mutations, ours

pytestmark = pytest.mark.filterwarnings("ignore")  # Other libraries remark on the damage.
OPTIONS = ImageOptions(max_pixels=1 << 14, dtype="float32", first_frame=True)


def saved(format, mode, frames):
    first, *rest = (Image.fromarray(photo(6, 9) + n).convert(mode) for n in range(frames))
    more = {"save_all": True, "append_images": rest} if rest else {}
    first.save(file := io.BytesIO(), format, **more)
    return file.getvalue()


@pytest.mark.parametrize(
    ("format", "modes", "frames"),
    [
        ("TIFF", ["RGB", "RGBA", "L", "P", "CMYK"], 1),
        ("TIFF", ["L", "LA"], 2),
        ("WEBP", ["RGB", "RGBA"], 1),
        ("WEBP", ["RGB"], 2),
        ("GIF", ["L", "P"], 2),
        ("PNG", ["LA"], 2),
        ("BMP", ["RGB", "L", "P", "1"], 1),
        ("AVIF", ["RGB"], 1),
    ],
)
def test_a_damaged_file_gives_pixels_or_our_error(format, modes, frames):
    readers = ImageReader(OPTIONS, []), MaskReader(OPTIONS, [])
    read = 0
    for data in mutations([saved(format, mode, frames) for mode in modes], 200, 300):
        ours(decoding.describe, io.BytesIO(data))
        ours(readers[1].decode_upright, data, {}, str)
        if (pixels := ours(readers[0].decode, data, {}, str)) is not None:
            assert (pixels.shape[2:], pixels.dtype) == ((3,), np.float32)
            read += 1
    assert read >= len(modes)
