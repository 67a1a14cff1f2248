"""Antialiased resizing, with its library and without. Pillow is the oracle."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from keras_stream.media.image import antialiasing
from keras_stream.media.image.geometry import Box, Geometry
from keras_stream.media.image.resizing import resize, resized_along
from tests.support.helpers import photo

FILTERS = {
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "lanczos3": Image.Resampling.LANCZOS,
}


@pytest.fixture(autouse=True, params=["as installed", "without the library"])
def library(request, monkeypatch):
    if request.param == "without the library":
        monkeypatch.setattr(antialiasing, "library_version", lambda: None)


def band_by_band(image, size, interpolation):
    bands = [Image.fromarray(np.float32(band)) for band in np.moveaxis(image, 2, 0)]
    return np.dstack([band.resize(size[::-1], FILTERS[interpolation]) for band in bands])


@pytest.mark.parametrize("interpolation", FILTERS)
@pytest.mark.parametrize(("dtype", "top"), [("uint8", 255), ("uint16", 65535), ("float32", 1000)])
def test_each_depth_and_number_of_bands(interpolation, dtype, top):
    rng = np.random.default_rng(0)
    for channels in (1, 2, 3, 4, 5) * 4:
        shape = (*rng.integers(1, 90, 2), channels)
        image = rng.uniform(0.25 * top, 0.75 * top, shape).astype(dtype)
        size = tuple(rng.integers(1, 90, 2).tolist())
        ours = resize(image, size, interpolation, antialias=True)
        assert ours.dtype == dtype and ours.flags.writeable
        tolerance = 0.01 if dtype == "float32" else 1.5
        np.testing.assert_allclose(ours, band_by_band(image, size, interpolation), atol=tolerance)


@pytest.mark.parametrize("interpolation", FILTERS)
def test_hard_edges_do_not_wrap(interpolation):
    stripes = np.zeros((40, 60, 3), np.uint8)
    stripes[:, 20:33] = 255
    expected = band_by_band(stripes, (17, 25), interpolation).clip(0, 255)
    np.testing.assert_allclose(resize(stripes, (17, 25), interpolation, True), expected, atol=1)


@pytest.mark.parametrize("channels", [2, 4])
def test_colours_under_a_clear_alpha_stay(channels):
    image = np.full((30, 30, channels), 200, np.uint8)
    image[:, :15, -1] = 0
    assert (resize(image, (7, 7), "bicubic", True)[..., :-1] == 200).all()


def test_a_window_gets_nothing_from_around_it():
    image, window = np.full((60, 80, 3), 255, np.uint8), Box(7, 9, 40, 50)
    window.of(image)[...] = part = photo(40, 50)
    cropped = Geometry((60, 80), window, (16, 16)).apply(image, "bicubic", antialias=True)
    np.testing.assert_array_equal(cropped, resize(part, (16, 16), "bicubic", True))


def test_threads_get_the_same_pixels():
    def shrunk(image):
        return resize(image, (20, 30), "bicubic", True)

    images = [photo(100 + more, 150) for more in range(16)]
    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(shrunk, images)), list(map(shrunk, images)))


@pytest.mark.parametrize("length", [9, 13, 40])
def test_enlarging_along_one_axis_of_any_rank(length):
    values = np.random.default_rng(0).random((2, 7, 5, 3), np.float32)
    blended, picked = (resized_along(values, 1, length, blends) for blends in (True, False))
    for image, ours in zip(values, blended, strict=True):
        np.testing.assert_allclose(ours, band_by_band(image, (length, 5), "bilinear"), atol=1e-5)
    nearest = np.floor((np.arange(length) + 0.5) * 7 / length).astype(int)
    np.testing.assert_array_equal(picked, values[:, nearest])
