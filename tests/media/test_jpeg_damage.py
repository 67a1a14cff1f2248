"""What libjpeg calls corrupt is never delivered in silence, and what is only odd is read."""

import io
import re
import warnings

import imagecodecs
import numpy as np
import pytest
import simplejpeg
from PIL import Image

import keras_stream as ks
from tests.support.helpers import photo

PIXELS = photo(120, 160) // 2 + np.random.default_rng(0).integers(0, 99, (120, 160, 3), np.uint8)


def saved(mode="RGB", **options):
    Image.fromarray(PIXELS).convert(mode).save(file := io.BytesIO(), "JPEG", **options)
    return file.getvalue()


KINDS = {
    "baseline": saved(),
    "progressive": saved(progressive=True),
    "restarts": saved(restart_marker_rows=1),
    "CMYK": saved("CMYK"),
    "12 bits": bytes(imagecodecs.jpeg8_encode(PIXELS.astype("u2") * 16, bitspersample=12)),
    "lossless": bytes(imagecodecs.jpeg8_encode(PIXELS, lossless=True)),
}


def before_tables(data, extra):
    return re.sub(rb"(?=\xff[\xdb\xc4])", lambda _: extra, data, count=1)


ODDITIES = {
    "none": lambda data: data,
    "JFIF version": lambda data: data.replace(b"JFIF\0\1\1", b"JFIF\0\0\0"),
    "zeros in the header": lambda data: before_tables(data, bytes(3)),
    "bad profile": lambda data: before_tables(data, b"\xff\xe2\0\x12ICC_PROFILE\0\7\2ab"),
    "no end": lambda data: data[:-2],
    "half an end": lambda data: data[:-1],
    "padding": lambda data: data[:-2] + bytes(500) + data[-2:],
    "padding and no end": lambda data: data[:-2] + bytes(500),
}


@pytest.fixture
def read(tmp_path):
    def read_all(*contents, **options):
        paths = [tmp_path / f"{number}.jpg" for number in range(len(contents))]
        for path, content in zip(paths, contents, strict=True):
            path.write_bytes(content)
        options = {"image_size": None, "workers": 0, "dtype": "float32", **options}
        return ks.ImageListSequence(paths, shuffle=False, **options)[0][0]

    return read_all


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("oddity", ODDITIES)
def test_an_oddity_changes_no_pixel_and_hides_no_cut(read, kind, oddity):
    data, odd = KINDS[kind], ODDITIES[oddity]
    np.testing.assert_array_equal(read(odd(data)), read(data))
    if "padding" not in oddity:
        with pytest.raises(ks.KerasStreamError, match="truncated"):
            read(odd(data[: len(data) * 3 // 4] + data[-2:]))


def test_wrong_scan_parameters_are_harmless(read):
    data = KINDS["baseline"]
    np.testing.assert_array_equal(read(data.replace(b"\x11\0\x3f\0", b"\x11\0\0\0")), read(data))


def test_a_download_that_stopped_is_an_error(read):
    data = KINDS["baseline"]
    for rest in (b"", data[-2:]):
        with pytest.raises(ks.KerasStreamError, match="truncated"):
            read(data[: len(data) // 2].ljust(2 * len(data), b"\0") + rest)
    data = KINDS["progressive"]
    for scan in list(re.finditer(b"\xff\xda", data))[1:]:
        with pytest.raises(ks.KerasStreamError, match="truncated"):
            read(data[: scan.start()])


@pytest.mark.parametrize("kind", ["baseline", "progressive", "restarts"])
@pytest.mark.parametrize("augment", [None, ks.augment.RandomCrop(8)])
def test_no_corrupt_file_is_silent(read, kind, augment):
    rng, good, corrupt = np.random.default_rng(0), KINDS[kind], 0
    for _ in range(60):
        at, size = rng.integers(700, len(good) - 300), rng.choice([1, 8, 256])
        data = good[:at] + rng.bytes(size) + good[at + size :]
        try:
            simplejpeg.decode_jpeg(data)
        except ValueError:
            corrupt += 1
            with pytest.raises((ks.KerasStreamError, ks.KerasStreamWarning)):
                read(ODDITIES["JFIF version"](data), augment=augment)
    assert corrupt > 20


def test_each_file_with_a_few_stray_bytes_is_read_and_named(read):
    data = KINDS["baseline"]
    strays = [data[:-2] + bytes(range(1, 15)) + data[-2:], before_tables(data, b"junk")]
    with warnings.catch_warnings(record=True, action="always") as caught:
        pixels = read(data, *strays)
    assert (pixels == pixels[0]).all()
    named = [
        re.search(r"(\d)\.jpg' is read, but may be", str(warning.message))[1] for warning in caught
    ]
    assert sorted(named) == ["1", "2"]


@pytest.mark.parametrize("color_mode", ["rgb", "grayscale"])
def test_a_lossless_jpeg_is_not_decoded_at_a_reduced_size(read, color_mode):
    options = {"image_size": 14, "color_mode": color_mode, "workers": 1}
    np.testing.assert_array_equal(
        read(KINDS["lossless"], **options), read(bytes(imagecodecs.png_encode(PIXELS)), **options)
    )
