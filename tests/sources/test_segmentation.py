import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
import tifffile
from PIL import Image, ImageOps

import keras_stream as ks
from tests.support.helpers import photo, save_image

MASK = np.random.default_rng(0).choice(np.uint8([0, 1, 2, 255]), (40, 56))
COLOURS = np.random.default_rng(1).permutation(256 * 3).reshape(256, 3).astype(np.uint8)


def paletted(mask=MASK):
    image = Image.fromarray(mask)
    image.putpalette(COLOURS.tobytes())
    return image


def pairs(folder, mask, image_size=None, name="a.png", **options):
    save_image(folder / "images" / "a.jpg", photo())
    save_image(folder / "masks" / name, mask)
    return ks.SegmentationSequence(
        folder / "images", folder / "masks", image_size, workers=0, **options
    )


@pytest.mark.parametrize(
    ("mask", "expected", "name"),
    [
        (MASK, MASK, "a.png"),
        *((paletted(), MASK, name) for name in ("a.png", "a.tif", "a.bmp")),
        (np.dstack([MASK] * 3), MASK, "a.png"),
        (MASK == 1, np.uint8(MASK == 1), "a.png"),
        (MASK.astype("uint16") * 200, MASK.astype("int32") * 200, "a.png"),
    ],
)
def test_masks_keep_their_numbers_and_are_resized_by_nearest_neighbour(
    tmp_path, mask, expected, name
):
    np.testing.assert_array_equal(
        pairs(tmp_path, mask, name=name)[0][1][0], expected[..., None], strict=True
    )
    small = tf.image.resize(expected[..., None], (13, 70), "nearest")
    np.testing.assert_array_equal(pairs(tmp_path, mask, (13, 70), name)[0][1][0], small)


def test_colour_masks(tmp_path):
    table = {tuple(COLOURS[number].tolist()): number for number in (0, 1, 2, 255)}
    for mask in (COLOURS[MASK], paletted()):
        np.testing.assert_array_equal(pairs(tmp_path, mask, colors=table)[0][1][0, ..., 0], MASK)
    with pytest.raises(ValueError, match=r"masks/a.png.*colors="):
        pairs(tmp_path, COLOURS[MASK])[0]
    with pytest.raises(ValueError, match=r"the colour \(\d+, \d+, \d+\)"):
        pairs(tmp_path, COLOURS[MASK], colors=list(table)[:3])[0]


def test_weights_follow_the_mask_through_padding_and_augmentation(tmp_path):
    options = {"class_weight": [0.5, 3], "ignore_index": 255, "pad_to_aspect_ratio": True}
    for _, masks, weights in pairs(
        tmp_path, MASK, 56, augment=ks.augment.RandomRotate90(), **options
    ):
        assert (masks == 255).sum() == (MASK == 255).sum() + 16 * 56
        expected = np.select([masks == 0, masks == 1, masks == 2], [0.5, 3, 1], 0)[..., 0]
        np.testing.assert_array_equal(weights, expected.astype("float32"), strict=True)


def test_pairing_is_by_stem_never_by_position(tmp_path):
    for number, stem in enumerate(["a", "a1", "a_b"]):  # With the suffix these sort differently.
        save_image(tmp_path / f"{stem}.bmp", np.full((4, 4, 3), number, np.uint8))
        save_image(tmp_path / f"{stem}_mask.png", np.full((4, 4), number, np.uint8))
    images, masks = sorted(tmp_path.glob("*.bmp")), sorted(tmp_path.glob("*.png"))
    for sides in ((tmp_path, tmp_path), (images, masks)):
        x, y = ks.SegmentationSequence(*sides, 4, mask_suffix="_mask", workers=0)[0]
        assert (len(x), x[..., :1].tolist()) == (3, y.tolist())
    with pytest.raises(ValueError, match="mask_suffix='_mask'"):
        ks.SegmentationSequence(images, masks)
    with pytest.raises(
        ValueError, match=r"No mask for 1 image: .*a_b.bmp.*No image for 1 mask: .*a_mask"
    ):
        ks.SegmentationSequence(
            images[1:], [m for m in masks if "_b" not in m.name], mask_suffix="_mask"
        )
    with pytest.warns(ks.KerasStreamWarning, match="left out"):
        assert (
            ks.SegmentationSequence(
                images[1:], masks, mask_suffix="_mask", on_error="skip"
            ).num_samples
            == 2
        )


def test_stems_that_repeat_are_paired_by_subfolder(tmp_path):
    for side in ("images", "masks"):
        for number in range(2):
            save_image(
                tmp_path / side / f"video{number}" / "0.png", np.full((4, 4), number, np.uint8)
            )
    x, y = ks.SegmentationSequence(tmp_path / "images", tmp_path / "masks", 4, workers=0)[0]
    assert (len(x), x[..., :1].tolist()) == (2, y.tolist())


def test_a_mask_of_another_shape_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"mask is 56 x 40, which does not fit"):
        pairs(tmp_path, MASK.T, 8)[0]


@pytest.mark.backends
@pytest.mark.parametrize("image_size", [(8, 8), None])
def test_fit(tmp_path, image_size):
    save_image(tmp_path / "images" / "b.png", photo(8, 8))
    save_image(tmp_path / "masks" / "b.png", MASK[:8, :8])
    data = pairs(tmp_path, paletted(), image_size, ignore_index=255, batch_size=1)
    inputs = keras.Input((None, None, 3), dtype="uint8")
    model = keras.Model(inputs, keras.layers.Conv2D(3, 1)(ks.layers.Normalize(1 / 255)(inputs)))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(True, ignore_class=255))
    assert np.isfinite(model.fit(data, epochs=2, verbose=0).history["loss"]).all()


SHAPE = np.uint8(MASK == 1)


def numbers(data):
    return data[0][1][0, ..., 0]


@pytest.mark.parametrize(
    "mask", [SHAPE * 255, SHAPE > 0, np.dstack([SHAPE * 255] * 3), np.uint16(SHAPE) * 65535]
)
def test_a_threshold_gives_0_and_1(tmp_path, mask):
    found = numbers(pairs(tmp_path, mask, mask_threshold=127))
    np.testing.assert_array_equal(found, SHAPE, strict=True)


def test_a_threshold_suits_lossy_masks_but_not_class_numbers(tmp_path):
    for name in ("a.jpg", "a.webp", "a.avif"):
        found = numbers(pairs(tmp_path / name, SHAPE * 255, name=name, mask_threshold=127))
        np.testing.assert_array_equal(found, SHAPE)
        with pytest.raises(ValueError, match=r"invents classes.*mask_threshold=127"):
            pairs(tmp_path / name, SHAPE * 255, name=name)[0]
        with pytest.raises(ValueError, match=r"noise.*mask_threshold=127"):
            pairs(tmp_path / name, SHAPE * 255, name=name, mask_threshold=0)[0]
        with pytest.raises(ValueError, match="no `mask_threshold` tells"):
            pairs(tmp_path / name, SHAPE * 0 + 1, name=name, mask_threshold=127)[0]
    with pytest.raises(ValueError, match=r"leaves it empty.*mask_threshold=0"):
        pairs(tmp_path, SHAPE, mask_threshold=127)[0]


@pytest.mark.parametrize("colours", [1, 3])
def test_a_mask_in_the_alpha_channel(tmp_path, colours):
    mask = np.dstack([np.zeros_like(SHAPE)] * colours + [SHAPE * 255])
    with pytest.raises(ValueError, match=r"shapes are in the alpha channel.*colors=lambda"):
        pairs(tmp_path, mask)[0]
    found = numbers(pairs(tmp_path, mask, colors=lambda rgba: rgba[..., 3] > 0))
    np.testing.assert_array_equal(found, SHAPE)
    mask[0, 0, :-1] = 1
    with pytest.raises(ValueError, match=r"differ only in alpha.*colors="):
        pairs(tmp_path, mask)[0]
    mask[..., :-1] = SHAPE[..., None]  # A clear background loses nothing.
    np.testing.assert_array_equal(numbers(pairs(tmp_path, mask)), SHAPE)


def test_stored_numbers_in_less_usual_files(tmp_path):
    files = [[save_image(tmp_path / "a.jpg", photo())], [tmp_path / "masks" / "a.png"]]
    save_image(files[1][0], paletted(), icc_profile=bytes(2 << 20))
    np.testing.assert_array_equal(numbers(ks.SegmentationSequence(*files, None, workers=0)), MASK)
    files[1][0].write_bytes(b"P5 56 40 3\n" + (MASK % 4).tobytes())
    found = numbers(ks.SegmentationSequence(*files, None, workers=0))
    np.testing.assert_array_equal(found, MASK % 4)


def numbered_files(folder, names):
    for number, name in enumerate(names):
        save_image(folder / name, np.full((4, 4, 3), number, np.uint8), format="PNG")


@pytest.mark.parametrize("ending", ["", ".png"])
def test_cityscapes(tmp_path, ending):
    kinds = ("color", "labelIds", "instanceIds")
    numbered_files(tmp_path / "photos", [f"ulm/ulm_{n}_leftImg8bit.png" for n in (1, 2)])
    numbered_files(tmp_path / "gt", [f"ulm/ulm_{n}_gtFine_{k}.png" for n in (1, 2) for k in kinds])
    suffixes = {"image_suffix": "_leftImg8bit", "mask_suffix": "_gtFine_labelIds" + ending}
    folders = tmp_path / "photos", tmp_path / "gt"
    data = ks.SegmentationSequence(*folders, 4, shuffle=False, workers=0, **suffixes)
    assert data[0][1][:, 0, 0, 0].tolist() == [1, 4]
    (tmp_path / "gt/ulm/ulm_2_gtFine_labelIds.png").unlink()
    with pytest.raises(ValueError, match="No mask for 1 image"):
        ks.SegmentationSequence(*folders, **suffixes)


def test_ade20k(tmp_path):
    endings = (".jpg", "_parts_1.png", "/instance_000_ADE.png", "_seg.png")
    numbered_files(
        tmp_path, [f"a/abbey/ADE_train_{n}{ending}" for n in (1, 2) for ending in endings]
    )
    options = {"mask_suffix": "_seg", "colors": lambda rgba: rgba[..., 0] * 256 + rgba[..., 1]}
    with ks.SegmentationSequence(
        tmp_path, tmp_path, 4, shuffle=False, workers=1, **options
    ) as data:
        assert [part[:, 0, 0, 0].tolist() for part in data[0]] == [[0, 4], [3 * 257, 7 * 257]]
    numbered_files(tmp_path, ["a/abbey/ADE_train_1_2.jpg"])
    with pytest.raises(ValueError, match="No mask for 1 image"):
        ks.SegmentationSequence(tmp_path, tmp_path, **options)


def test_pairs_from_different_subfolders_are_pointed_out(tmp_path):
    numbered_files(tmp_path, ["images/train/a.png", "masks/val/a.png", "flat/a.png"])
    assert ks.SegmentationSequence(tmp_path / "images", tmp_path / "flat").num_samples == 1
    with pytest.warns(ks.KerasStreamWarning, match=r"different subfolders.*train/a.*val/a"):
        ks.SegmentationSequence(tmp_path / "images", tmp_path / "masks")


def test_a_bmp_with_8_bits_and_a_palette_of_black_and_white(tmp_path):
    mask = Image.fromarray(SHAPE)
    mask.putpalette([0, 0, 0, 255, 255, 255])
    np.testing.assert_array_equal(numbers(pairs(tmp_path, mask, name="a.bmp")), SHAPE)
    image = ks.ImageListSequence([tmp_path / "masks/a.bmp"], image_size=None, workers=0)[0][0]
    np.testing.assert_array_equal(image[0, ..., 1], SHAPE * 255)


def test_a_threshold_hides_neither_classes_nor_pixels_to_ignore(tmp_path):
    with pytest.raises(ValueError, match=r"up to 3.*leaves it empty"):
        pairs(tmp_path, SHAPE * 3, mask_threshold=127)[0]
    found = numbers(pairs(tmp_path, MASK, mask_threshold=0, ignore_index=255))
    np.testing.assert_array_equal(found, np.where(MASK == 2, 1, MASK), strict=True)
    trimap = np.uint8([0, 255, 128])[MASK % 3]
    _, y, weights = pairs(tmp_path, trimap, mask_threshold=127, ignore_index=128)[0]
    np.testing.assert_array_equal(y[0, ..., 0], np.where(trimap == 255, 1, trimap))
    np.testing.assert_array_equal(weights[0], trimap != 128)
    white_is_the_class = {"mask_threshold": 127, "ignore_index": 255}
    np.testing.assert_array_equal(
        numbers(pairs(tmp_path, SHAPE * 255, **white_is_the_class)), SHAPE
    )
    with pytest.raises(ValueError, match=r"ignore_index=-1.*mask_threshold=0"):
        pairs(tmp_path, MASK, **white_is_the_class)[0]


def test_classes_that_differ_in_the_level_of_alpha_are_refused(tmp_path):
    soft = np.dstack([(MASK > 0) * np.uint8(255), MASK])
    with pytest.raises(ValueError, match="differ only in alpha"):
        pairs(tmp_path, soft)[0]
    np.testing.assert_array_equal(numbers(pairs(tmp_path, soft, mask_threshold=127)), MASK > 0)


def test_only_lossless_compression_gives_class_numbers(tmp_path):
    files = [save_image(tmp_path / "a.png", photo())], [tmp_path / "masks" / "a.png"]
    save_image(files[1][0], MASK, format="WEBP", lossless=True, icc_profile=bytes(1 << 17))
    np.testing.assert_array_equal(numbers(ks.SegmentationSequence(*files, None, workers=0)), MASK)
    for options in {"format": "TIFF", "compression": "jpeg"}, {"format": "WEBP", "xmp": b"VP8L"}:
        save_image(files[1][0], MASK, **options)
        with pytest.raises(ValueError, match="invents classes"):
            ks.SegmentationSequence(*files, None, workers=0)[0]


def test_a_gif_whose_writer_numbered_it_anew_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"numbered anew.*colors=lambda rgba: rgba\[..., 0\]"):
        pairs(tmp_path, SHAPE * 7, name="a.gif")[0]
    by_grey = pairs(tmp_path, SHAPE * 7, name="a.gif", colors=lambda rgba: rgba[..., 0])
    np.testing.assert_array_equal(numbers(by_grey), SHAPE * 7)
    with pytest.raises(ValueError, match=r"numbered anew.*colors="):
        pairs(tmp_path, paletted(SHAPE * 7), name="a.gif")[0]
    np.testing.assert_array_equal(numbers(pairs(tmp_path, SHAPE * 255, name="a.gif")), SHAPE)
    save_image(tmp_path / "masks/a.gif", paletted(), optimize=False)
    whole = ks.SegmentationSequence(tmp_path / "images", tmp_path / "masks", None, workers=0)
    np.testing.assert_array_equal(numbers(whole), MASK)


@pytest.mark.parametrize("colours", [COLOURS[:3], np.uint8([[0] * 3, [3] * 3, [7] * 3])])
def test_palettes_that_number_a_class_differently_are_refused(tmp_path, colours):
    def open_masks(palettes, **options):
        for number, used in enumerate(palettes):
            mask = Image.fromarray(SHAPE)
            mask.putpalette(colours[used].tobytes())
            save_image(tmp_path / "masks" / f"{number}.png", mask)
            save_image(tmp_path / "images" / f"{number}.png", photo())
        folders = tmp_path / "images", tmp_path / "masks"
        return ks.SegmentationSequence(*folders, None, shuffle=False, workers=0, **options)

    assert open_masks([[0, 1], [0, 1, 2]])[0][1].max() == 1
    with pytest.raises(ValueError, match=r"different palettes.*colors="):
        open_masks([[0, 2], [0, 1, 2]])
    masks = open_masks([[0, 2], [0, 1, 2]], colors=colours)[0][1]
    assert masks.max(axis=(1, 2, 3)).tolist() == [2, 1]


def open_pair(kind, image, mask, **options):
    options |= {"image_size": None, "color_mode": "grayscale", "workers": 0}
    if kind == "masks":
        return ks.SegmentationSequence([image], [mask], **options)
    if kind == "pictures":
        return ks.ImageListSequence([image], [str(mask)], label_mode="image", **options)
    table = pd.DataFrame({"image": [image.read_bytes()], "mask": [mask.read_bytes()]})
    return ks.TableSequence(table, "image", "mask", masks=["mask"], verbose=False, **options)


@pytest.mark.parametrize("kind", ["masks", "pictures", "table"])
@pytest.mark.parametrize("width", [16, 24])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_mask_lies_on_its_turned_photo_or_is_refused(tmp_path, orientation, width, kind):
    stored = np.zeros((16, width), np.uint8)
    stored[:8, :4] = 255
    exif = Image.Exif()
    exif[274] = orientation
    image = tmp_path / "a.jpg"
    save_image(image, stored, exif=exif, quality=95)
    shown = np.uint8(np.array(ImageOps.exif_transpose(Image.open(image))) > 127) * 255
    mask = tmp_path / "masks" / "a.png"

    def check(**options):
        x, y = open_pair(kind, image, mask, **options)[0]
        np.testing.assert_array_equal(x > 127, y > 127)

    for drawn, was_turned in (stored, False), (shown, True):
        save_image(mask, drawn)
        check(exif_transpose=was_turned)
        if orientation > 4 and width != 16:
            check()
            check(exif_transpose=not was_turned)
        else:
            with pytest.raises(ValueError, match=r"exif_transpose=True.*exif_transpose=False"):
                check()
    save_image(mask, stored, exif=exif)
    check()


def test_views_keep_what_was_said_about_the_turn(tmp_path):
    exif = Image.Exif()
    exif[274] = 3
    files = (
        [save_image(tmp_path / "a.jpg", photo(), exif=exif)],
        [save_image(tmp_path / "a.png", MASK)],
    )
    chosen = ks.SegmentationSequence(*files, None, workers=0).with_options(exif_transpose=True)
    for view in chosen, chosen.like(*files):
        np.testing.assert_array_equal(numbers(view), MASK)


def of_file(mask, **options):
    image = save_image(mask.with_suffix(".jpg"), photo())
    return numbers(ks.SegmentationSequence([image], [mask], None, workers=0, **options))


@pytest.mark.parametrize(
    "options", [{}, {"mask_threshold": 127}, {"colors": [(0,) * 3, (255,) * 3]}]
)
def test_booleans_that_tifffile_wrote_are_never_inverted(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", SHAPE > 0)
    np.testing.assert_array_equal(of_file(tmp_path / "a.tif", **options), SHAPE)


def test_a_mask_that_may_be_lossy_is_read_on_the_word_of_the_user(tmp_path):
    mask = save_image(tmp_path / "a.avif", MASK, quality=100)
    with pytest.raises(ValueError, match=r"may have a lossy.*rgba\[..., 0\]"):
        of_file(mask)
    np.testing.assert_array_equal(of_file(mask, colors=lambda rgba: rgba[..., 0]), MASK)


@pytest.mark.parametrize("name", ["a.png", "a.jpg"])
def test_a_threshold_empties_no_dim_mask(tmp_path, name):
    with pytest.raises(ValueError, match=r"leaves it empty.*mask_threshold=[45]\d.*colors="):
        pairs(tmp_path, SHAPE * 100, name=name, mask_threshold=127)[0]
    found = numbers(pairs(tmp_path, SHAPE * 100, name=name, mask_threshold=50))
    np.testing.assert_array_equal(found, SHAPE)


def test_probabilities_may_all_lie_below_a_threshold_on_their_scale(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.float32(SHAPE * 0.3))
    assert not of_file(tmp_path / "a.tif", mask_threshold=0.5).any()
    with pytest.raises(ValueError, match="leaves it empty"):
        of_file(tmp_path / "a.tif", mask_threshold=127)
