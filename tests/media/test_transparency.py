"""A drawing stays visible without its alpha, and other images keep their colours."""

import io

import imagecodecs
import keras
import numpy as np
import pytest
import tensorflow as tf
import tifffile
from PIL import Image, ImageDraw

import keras_stream as ks
from tests.support.helpers import photo


def strokes(smooth=True):
    image = Image.new("L", (224, 160))
    ImageDraw.Draw(image).ellipse((40, 30, 180, 130), outline=255, width=12)
    return np.array(image.resize((56, 40), Image.BOX if smooth else Image.NEAREST))


def drawing(ink, smooth=True):
    return np.dstack([np.full((40, 56, 3), ink, np.uint8), strokes(smooth)])


def with_logo():
    pixels = drawing(0)
    pixels[16:24, 24:32] = 255, 0, 0, 255
    return pixels


def saved(pixels, format="PNG", mode=None, **options):
    file, image = io.BytesIO(), Image.fromarray(pixels)
    (image.convert(mode) if mode else image).save(file, format, **options)
    return file.getvalue()


def paletted(format):
    image, file = Image.fromarray(strokes(smooth=False) // 255), io.BytesIO()
    image.putpalette([0, 0, 0, 0, 0, 0])
    image.save(file, format, transparency=0, optimize=False)
    return file.getvalue()


def by_pillow(content, ground):
    image = Image.open(io.BytesIO(content)).convert("RGBA")
    return np.array(Image.alpha_composite(Image.new("RGBA", image.size, ground), image))[..., :3]


DRAWINGS = {
    "RGBA": (saved(drawing(0)), "white"),
    "LA": (saved(drawing(0), mode="LA"), "white"),
    "white ink": (saved(drawing(255)), "black"),
    "faint": (saved(drawing(0) // 4), "white"),
    "two colours": (saved(with_logo()), "white"),
    "tRNS": (paletted("PNG"), "white"),
    "WebP": (saved(with_logo(), "WEBP", lossless=True), "white"),
    "lossy WebP": (saved(drawing(0), "WEBP"), "white"),
    "GIF": (paletted("GIF"), "white"),
    "TIFF": (saved(with_logo(), "TIFF"), "white"),
    "AVIF": (saved(drawing(0), "AVIF"), "white"),
}
CUT_OUT = np.dstack([(photo() | 8) * (strokes() > 0)[..., None], strokes()])
NOISE = np.random.default_rng(0).integers(0, 256, (40, 56, 4), np.uint8)
OTHERS = {
    "cut-out": CUT_OUT,
    "photo under a matte": np.dstack([NOISE[..., :3], strokes()]),
    "data in alpha": NOISE,
    "opaque": np.full((40, 56, 4), 255, np.uint8),
    "all clear": np.dstack([photo(), np.zeros((40, 56), np.uint8)]),
}


@pytest.mark.parametrize("name", DRAWINGS)
def test_a_drawing_is_laid_on_a_ground(name):
    content, ground = DRAWINGS[name]
    expected = by_pillow(content, ground)
    assert np.ptp(expected) > 50
    np.testing.assert_allclose(ks.load_image(content), expected, atol=1)
    grey = np.array(Image.fromarray(expected).convert("L"))
    np.testing.assert_allclose(ks.load_image(content, color_mode="grayscale")[..., 0], grey, atol=1)


@pytest.mark.parametrize("name", OTHERS)
def test_other_images_keep_their_colours(name):
    np.testing.assert_array_equal(ks.load_image(saved(OTHERS[name])), OTHERS[name][..., :3])


def test_a_deep_drawing_is_blended_and_one_of_floats_is_refused():
    deep = drawing(0).astype(np.uint16) * 257
    found = ks.load_image(bytes(imagecodecs.png_encode(deep)))
    np.testing.assert_array_equal(found[..., 0], 65535 - deep[..., 3], strict=True)
    tifffile.imwrite(file := io.BytesIO(), np.float32(deep), photometric="rgb")
    with pytest.raises(ValueError, match="color_mode=None"):
        ks.load_image(file.getvalue())


def test_premultiplied_colours_are_divided_as_by_pillow():
    stored = np.array(Image.fromarray(CUT_OUT).convert("RGBa"))
    tifffile.imwrite(file := io.BytesIO(), stored, photometric="rgb", extrasamples=["assocalpha"])
    found = ks.load_image(file.getvalue(), color_mode="rgba")
    np.testing.assert_allclose(found, np.array(Image.open(file)), atol=1)
    np.testing.assert_array_equal(ks.load_image(file.getvalue(), color_mode=None), stored)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="It takes strings.")
@pytest.mark.parametrize("color_mode", ["rgb", "grayscale", "rgba"])
def test_a_served_model_gets_the_same_pixels(color_mode):
    files = [file for name, (file, _) in DRAWINGS.items() if name not in ("GIF", "TIFF", "AVIF")]
    files += [*map(saved, OTHERS.values()), saved(photo()), saved(photo(), "BMP")]
    served = ks.layers.DecodeImage((40, 56), color_mode=color_mode)(
        keras.ops.array(files, "string")
    )
    for file, pixels in zip(files, np.array(served), strict=True):
        np.testing.assert_allclose(pixels, ks.load_image(file, color_mode=color_mode), atol=1)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="It takes strings.")
def test_a_served_model_refuses_a_drawing_that_tensorflow_makes_black():
    with pytest.raises(tf.errors.InvalidArgumentError, match="clear ground of a GIF"):
        ks.layers.DecodeImage((40, 56))(tf.constant([paletted("GIF")]))
