"""Decoding, against Pillow, TensorFlow and the arrays that the files were made from."""

import io
import shutil
import struct
import zlib

import imagecodecs
import numpy as np
import pytest
import tensorflow as tf
import tifffile
from PIL import Image, ImageOps

import keras_stream as ks
from keras_stream.media.image.resizing import INTERPOLATIONS, resize
from tests.support.helpers import mean_difference, photo, save_image, stacked


def folder_of(folder, **options):
    defaults = {"labels": None, "image_size": None, "shuffle": False, "workers": 0}
    return ks.ImageFolderSequence(folder, verbose=False, **{**defaults, **options})


@pytest.fixture
def decode(tmp_path):
    def decode_alone(content, **options):
        folder = tmp_path / "alone"
        folder.mkdir(exist_ok=True)
        # The extension is wrong for most: only the content may count.
        (folder / "x.jpg").write_bytes(
            content if isinstance(content, bytes) else content.read_bytes()
        )
        return folder_of(folder, **options)[0][0][0]

    return decode_alone


def encoded(pixels, format, mode=None, **options):
    file, image = io.BytesIO(), Image.fromarray(pixels)
    (image.convert(mode) if mode else image).save(file, format, **options)
    return file.getvalue()


def as_tiff(pixels, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, pixels, **options)
    return file.getvalue()


def by_pillow(content, mode="RGB"):
    file = io.BytesIO(content) if isinstance(content, bytes) else content
    return np.array(ImageOps.exif_transpose(Image.open(file)).convert("RGBA").convert(mode))


FORMATS = [
    *(("JPEG", mode, {}) for mode in ("RGB", "L", "CMYK")),
    ("JPEG", "RGB", {"progressive": True}),
    ("MPO", "RGB", {"save_all": True, "append_images": [Image.new("RGB", (56, 40))]}),
    *(("PNG", mode, {}) for mode in ("RGB", "RGBA", "L", "LA", "P", "1")),
    *(("TIFF", mode, {}) for mode in ("RGB", "RGBA", "L", "LA", "P", "1", "CMYK")),
    *(("TIFF", "RGB", {"compression": name}) for name in ("tiff_lzw", "jpeg")),
    ("GIF", "P", {}),
    *((name, "RGB", {}) for name in ("WEBP", "AVIF", "BMP", "PPM")),
    *((name, mode, {}) for name in ("BMP", "PPM") for mode in ("L", "1")),
]


@pytest.mark.parametrize(("format", "mode", "options"), FORMATS)
def test_formats_match_pillow(decode, format, mode, options):
    content = encoded(photo(), format, mode, **options)
    for color_mode, name in (("rgb", "RGB"), ("rgba", "RGBA"), ("grayscale", "L")):
        ours, expected = (
            decode(content, color_mode=color_mode),
            np.atleast_3d(by_pillow(content, name)),
        )
        assert (ours.shape, ours.dtype) == (expected.shape, np.uint8)
        assert mean_difference(ours, expected) < 0.5


@pytest.mark.parametrize(("format", "mode", "options"), FORMATS)
def test_truncated_files_are_named(decode, format, mode, options):
    content = encoded(photo(), format, mode, **({} if "save_all" in options else options))
    for size in (12, len(content) // 2, len(content) * 9 // 10):
        with pytest.raises(ValueError, match=r"x\.jpg"):
            decode(content[:size])


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation(decode, format, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    content = encoded(photo(), format, exif=exif)
    for mode, name in (("rgb", "RGB"), ("grayscale", "L")):
        assert (
            mean_difference(
                decode(content, color_mode=mode), np.atleast_3d(by_pillow(content, name))
            )
            < 0.5
        )
    assert mean_difference(decode(content, exif_transpose=False), photo()) < 8


def test_harmless_jpeg_oddities_are_read_but_cannot_hide_truncation(decode):
    clean = encoded(photo(200, 200), "JPEG")
    odd = clean.replace(b"\xff\xdb", b"\0\0\0\xff\xdb", 1) + b"trailing bytes"
    np.testing.assert_array_equal(decode(odd), decode(clean))
    with pytest.raises(ValueError, match="truncated"):
        decode(odd[: len(odd) // 2])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"<!DOCTYPE html><html>404", "failed download"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC"),
        (b"II*\0" + bytes(124) + b"DICM", "DICOM file ends before"),
        (b"II*\0\x10\0\0\0CR\2\0", "RAW"),
        (as_tiff(photo(), extratags=[(50706, "B", 4, (1, 4, 0, 0), True)]), "RAW"),
        (b'<?xml version="1.0"?>\n<!-- a -->\n<svg>', "an SVG drawing"),
        (b"8BPS\0\1", "PSD"),
        (b"v/1\1", "OpenEXR"),
        (bytes(imagecodecs.jpegxl_encode(photo())), "JPEG XL"),
        *((encoded(photo(), name), name) for name in ("PDF", "QOI", "DDS", "PCX", "SGI")),
        (encoded(photo(), "JPEG2000", no_jp2=True), "JPEG 2000"),
        (encoded(photo(), "ICO"), "icon"),
        (encoded(photo(), "EPS"), "PostScript"),
        (encoded(np.ones((2, 2), "f4"), "PPM"), "PFM"),
        (b'{"error": "not found"}', "JSON"),
        (b"\x1b[31mhello", r"starts with b'\\x1b"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_content_is_named(decode, content, cause):
    with pytest.raises(ValueError, match=cause):
        decode(content)


def test_the_pixel_limit_is_applied_to_the_header(decode):
    png = bytearray(encoded(photo(), "PNG"))
    png[16:24] = struct.pack(">II", 60_000, 60_000)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    with pytest.raises(ValueError, match=r"60,000 x 60,000.*max_pixels="):
        decode(bytes(png))
    for format in ("JPEG", "PNG", "TIFF", "WEBP", "BMP", "GIF"):
        assert decode(encoded(photo(), format), max_pixels=40 * 56).shape == (40, 56, 3)
        with pytest.raises(ValueError, match="over the limit of 2,239"):
            decode(encoded(photo(), format), max_pixels=40 * 56 - 1)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
@pytest.mark.parametrize("bands", [1, 2, 3, 7, 13])
def test_tiff_bands_are_exact(decode, dtype, bands):
    pixels = (np.random.default_rng(0).random((20, 30, bands)) * 250).astype(dtype)
    planes = np.moveaxis(pixels, -1, 0)
    grey = {"photometric": "minisblack"}
    files = [as_tiff(pixels[..., 0], byteorder=">")]
    if bands > 1:
        files = [
            as_tiff(pixels, planarconfig="contig", byteorder=">", **grey),
            as_tiff(planes, planarconfig="separate", compression="lzw", **grey),
            as_tiff(pixels, **grey),
            as_tiff(planes, **grey),
        ]
    for content in files:
        np.testing.assert_array_equal(decode(content, color_mode=None), pixels, strict=True)
    assert decode(files[0], color_mode=None, image_size=(9, 11)).shape == (9, 11, bands)
    if bands in (2, 7):
        with pytest.raises(ValueError, match="color_mode=None"):
            decode(files[0])


def test_sixteen_bit_png_and_ppm_are_exact(decode):
    pixels = np.random.default_rng(0).integers(0, 65536, (5, 6, 3), np.uint16)
    ppm = b"P6\n# comment\n6 5\n65535\n" + pixels.astype(">u2").tobytes()
    for content in (bytes(imagecodecs.png_encode(pixels)), ppm):
        np.testing.assert_array_equal(decode(content), pixels, strict=True)


def with_odd_files(folder, usual, odd, **options):
    for number in range(5):
        pixels = odd[None] if number > 2 else np.ones((1, 3), usual)
        tifffile.imwrite(folder / f"{number}.tif", pixels)
    return folder_of(folder, color_mode="grayscale", batch_size=1, **options)


@pytest.mark.parametrize(
    ("usual", "odd", "options", "expected"),
    [
        ("uint8", np.uint16([0, 257, 65535]), {"workers": 2}, np.uint8([0, 1, 255])),
        ("uint16", np.uint8([0, 1, 255]), {"dtype": "uint16"}, np.uint16([0, 257, 65535])),
        ("uint8", np.uint16([0, 257, 65535]), {"dtype": "float32"}, np.float32([0, 1, 255])),
    ],
)
def test_other_depths_are_rescaled_with_one_warning(tmp_path, usual, odd, options, expected):
    with pytest.warns(ks.KerasStreamWarning, match=r"3.tif.*rescaled by range") as caught:
        images = stacked(with_odd_files(tmp_path, usual, odd, **options))
    assert len(caught) == 1
    np.testing.assert_array_equal(images[4].ravel(), expected, strict=True)


@pytest.mark.parametrize(
    ("usual", "odd"),
    [
        ("uint8", np.uint16([0, 1000, 4095])),
        ("uint16", np.uint8([0, 1, 255])),
        ("float32", np.uint8([0, 1, 255])),
        ("int16", np.uint8([0, 1, 255])),
        ("uint16", np.int16([-1000, 0, 1000])),
        ("uint8", np.int32([0, 1, 256])),
    ],
)
def test_a_depth_of_unknown_scale_names_dtype(tmp_path, usual, odd):
    with pytest.raises(ValueError, match=r"3.tif.*dtype="):
        stacked(with_odd_files(tmp_path, usual, odd))


@pytest.mark.parametrize(
    ("usual", "odd", "dtype"),
    [
        ("uint16", np.int16([0, 1, 1000]), None),
        ("int16", np.uint16([0, 1, 60000]), None),
        ("uint8", np.int32([0, 1, 255]), None),
        ("uint16", np.uint32([0, 1, 1000]), None),
        ("uint16", np.int16([-1000, 0, 1000]), "float32"),
    ],
)
def test_signed_and_wide_integers_keep_their_values(tmp_path, usual, odd, dtype):
    images = stacked(with_odd_files(tmp_path, usual, odd, dtype=dtype))
    assert images[4].ravel().tolist() == odd.tolist()


def test_an_unexpected_float_file_names_dtype(tmp_path):
    for name in "ab":
        save_image(tmp_path / f"{name}.png", np.full((4, 4), 9, np.uint8))
    tifffile.imwrite(tmp_path / "c.tif", np.full((4, 4), 0.5, np.float32))
    with pytest.raises(ValueError, match=r"c.tif.*dtype="):
        folder_of(tmp_path)[0]
    assert folder_of(tmp_path, dtype="float32")[0][0][:, 0, 0, 0].tolist() == [9, 9, 0.5]


def test_large_jpegs_are_decoded_at_reduced_size(decode):
    noisy = photo(800, 1200) // 2 + np.random.default_rng(0).integers(
        0, 128, (800, 1200, 1), np.uint8
    )
    content = encoded(noisy, "JPEG")
    smooth = tf.image.resize(by_pillow(content), (90, 90), antialias=True)
    reduced, full = (decode(content, image_size=90, reduced_decode=on) for on in (True, False))
    assert mean_difference(reduced, smooth) < 3 < mean_difference(full, smooth)
    assert mean_difference(full, tf.image.resize(by_pillow(content), (90, 90))) < 0.5


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
@pytest.mark.parametrize("antialias", [False, True])
def test_resize_matches_tensorflow(interpolation, antialias):
    rng = np.random.default_rng(0)
    for dtype, channels in (("uint8", 3), ("uint8", 1), ("uint16", 4), ("float32", 6)) * 3:
        image = rng.integers(0, 256, (*rng.integers(1, 50, 2), channels)).astype(dtype)
        if antialias and dtype != "float32":  # What overshoots is clipped after each axis.
            image = image // 2 + 64
        size = tuple(rng.integers(1, 50, 2).tolist())
        expected = np.array(tf.image.resize(image, size, interpolation, antialias=antialias))
        if dtype != "float32":
            expected = expected.clip(0, np.iinfo(dtype).max)
        ours = resize(image, size, interpolation, antialias)
        assert (ours.dtype, ours.shape) == (dtype, expected.shape)
        # The Gaussian is cut off sharply, so rounding decides whether its outermost tap counts.
        assert np.abs(ours - expected.astype(float)).max() < (
            2 if interpolation == "gaussian" else 1.3
        )


def test_pngsuite(public_data, decode):
    paths = sorted((public_data / "images/pngsuite").glob("*.png"))
    assert len(paths) > 160
    for path in paths:
        if path.name.startswith("x"):
            with pytest.raises(ValueError, match="Could not read"):
                decode(path)
            continue
        ours = decode(path)
        assert ours.dtype == (np.uint16 if path.stem.endswith("16") else np.uint8)
        expected = tf.io.decode_png(path.read_bytes(), channels=3, dtype=ours.dtype.name)
        if path.name == "tm3n3p02.png":  # It is blue with four levels of alpha.
            assert np.unique(ours[..., 0]).tolist() == [0, 85, 170, 255]
        else:
            np.testing.assert_array_equal(ours, expected, err_msg=path.name)


def test_public_exif_photos(public_data):
    folder = public_data / "images/exif"
    images = stacked(
        folder_of(folder, image_size=(60, 60), crop_to_aspect_ratio=True, antialias=True)
    )
    for upright in (images[:8], images[8:]):
        assert max(mean_difference(image, upright[0]) for image in upright) < 5


@pytest.mark.filterwarnings("ignore:.*of which 3 are read|.*without data")
def test_public_unusual_files(public_data, decode, tmp_path):
    paths = sorted((public_data / "images/unusual").iterdir())
    for path in paths:
        ours = decode(path, color_mode=None, first_frame=True)
        if ours.dtype == np.uint8:
            assert (
                mean_difference(
                    decode(path, color_mode="rgba", first_frame=True), by_pillow(path, "RGBA")
                )
                < 1
            ), path.name
        else:
            expected = np.atleast_3d(tifffile.imread(path))
            expected = np.moveaxis(expected, 0, -1) if "planar" in path.name else expected
            np.testing.assert_array_equal(ours, expected, strict=True, err_msg=path.name)
    shutil.copytree(public_data / "images/unusual", tmp_path / "all")
    with pytest.warns(ks.KerasStreamWarning, match="rescaled"):
        assert len(
            stacked(folder_of(tmp_path / "all", image_size=16, dtype="float32", first_frame=True))
        ) == len(paths)


@pytest.mark.parametrize(
    ("stored", "read_as"), [("uint16", "uint16"), ("float32", "float32"), ("int16", "float32")]
)
def test_tiff_headers_decide_the_dtype(tmp_path, stored, read_as):
    tifffile.imwrite(tmp_path / "a.tif", np.full((4, 4), 1000, stored))
    np.testing.assert_array_equal(
        folder_of(tmp_path)[0][0], np.full((1, 4, 4, 3), 1000, read_as), strict=True
    )


def test_a_cut_cmyk_jpeg_that_was_given_an_end_is_refused(decode):
    content = encoded(photo(200, 200), "JPEG", "CMYK")
    with pytest.raises(ValueError, match="truncated"):
        decode(content[: len(content) // 2] + b"\xff\xd9")


@pytest.mark.parametrize("format", ["TIFF", "GIF", "PNG", "WEBP", "AVIF"])
def test_several_pages_or_frames_need_an_argument(decode, format):
    more = {"save_all": True, "append_images": [Image.new("L", (56, 40), n) for n in (1, 2)]}
    content = encoded(photo(), format, "L", lossless=True, **more)
    with pytest.raises(ValueError, match=r"has 3 (pages|frames).*first_frame=True"):
        decode(content)
    assert mean_difference(decode(content, first_frame=True), by_pillow(content)) < 0.5


@pytest.mark.parametrize("how", [{"imagej": True}, {"ome": True}, {"metadata": None}])
def test_a_stack_is_read_as_bands_or_refused(decode, how):
    stack = np.uint8([np.full((40, 56), number) for number in range(6)])
    assert decode(as_tiff(stack, **how), color_mode=None)[0, 0].tolist() == list(range(6))
    with pytest.raises(ValueError, match=r"has 6 pages.*color_mode=None"):
        decode(as_tiff(stack, **how))
    with pytest.raises(ValueError, match="has 6 pages"):
        decode(as_tiff(stack.reshape(2, 3, 40, 56), imagej=True), color_mode=None)


@pytest.mark.parametrize(
    "pages",
    [
        [(40, {}), (10, {"subfiletype": 1})],
        [(40, {}), (20, {}), (10, {})],
        [(40, {}), (7, {})],
        [(7, {"subfiletype": 1}), (40, {})],
        [(40, {"subifds": 1}), (20, {"subfiletype": 1})],
    ],
)
def test_pyramids_and_thumbnails_are_no_stack(decode, pages):
    with tifffile.TiffWriter(file := io.BytesIO()) as writer:
        for side, options in pages:
            writer.write(photo(side, side), metadata=None, **options)
    np.testing.assert_array_equal(decode(file.getvalue()), photo(40, 40))


@pytest.mark.parametrize("orientation", [3, 6, 7])
def test_a_cmyk_tiff_is_turned_only_on_request(decode, orientation):
    content = encoded(photo(), "TIFF", "CMYK", tiffinfo={274: orientation})
    np.testing.assert_array_equal(decode(content), by_pillow(content))
    np.testing.assert_array_equal(decode(content, exif_transpose=False), photo())


def test_a_fourth_band_that_is_no_alpha_is_mentioned(decode):
    content = as_tiff(np.ones((8, 8, 4), np.uint8), photometric="rgb", extrasamples=[0])
    assert decode(content, color_mode=None).shape == (8, 8, 4)
    with pytest.warns(ks.KerasStreamWarning, match="4 bands, of which 3"):
        decode(content)
    unnamed = as_tiff(np.ones((8, 8, 4), np.uint8), photometric="minisblack", planarconfig="contig")
    with pytest.raises(ValueError, match=r"which are RGB.*color_mode=None"):
        decode(unnamed)


@pytest.mark.parametrize(
    "encode",
    [
        lambda values: imagecodecs.avif_encode(values, level=100, bitspersample=10),
        lambda values: imagecodecs.jpeg8_encode(values, lossless=True, bitspersample=10),
        lambda values: b"P5 32 32 1023 " + values.astype(">u2").tobytes(),
        lambda values: b"P2 32 32 1023 " + " ".join(map(str, values.flat)).encode(),
    ],
    ids=["AVIF", "JPEG", "PGM", "plain PGM"],
)
def test_ten_bits_are_kept(decode, tmp_path, encode):
    values = np.arange(1024, dtype=np.uint16).reshape(32, 32)
    content = bytes(encode(values))
    with pytest.warns(ks.KerasStreamWarning, match="stores white as 1,023"):
        pixels = decode(content, color_mode="grayscale")[..., 0]
    np.testing.assert_array_equal(pixels, np.rint(values / 1023 * 65535).astype("u2"), strict=True)
    assert decode(content, dtype="uint16").max() == 65535
    files = [tmp_path / "alone" / "x.jpg"], [shutil.copy(tmp_path / "alone/x.jpg", tmp_path)]
    if b"ftypavif" not in content:  # It does not say that it is exact, as a mask must be.
        masks = ks.SegmentationSequence(*files, None, dtype="uint16", workers=0)[0][1]
        np.testing.assert_array_equal(masks[0, ..., 0], values)


def test_a_png_with_a_large_profile_keeps_its_depth(decode):
    values = np.uint16([[0, 1000], [4000, 65535]])
    content = encoded(values, "PNG", icc_profile=bytes(2 << 20))
    np.testing.assert_array_equal(decode(content)[..., 0], values, strict=True)


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
@pytest.mark.parametrize(
    ("dtype", "text"), [("int16", "-9999"), ("float32", "-3.402823e+38"), ("float32", "nan")]
)
def test_nodata_is_never_blended(decode, interpolation, dtype, text):
    heights = np.tile(np.arange(100, 140), (40, 1)).astype(dtype)
    heights[:, :13] = gap = np.finfo(dtype).min if "e" in text else float(text)
    content = as_tiff(heights, extratags=[(42113, "s", 0, text, True)])
    with pytest.warns(ks.KerasStreamWarning, match="pixels without data"):
        row = decode(content, image_size=16, interpolation=interpolation, antialias=True)[8, :, 0]
    np.testing.assert_array_equal(row[:5], np.float32(gap))
    np.testing.assert_allclose(row[5:], 99.5 + 2.5 * np.arange(5.5, 16), atol=1)
