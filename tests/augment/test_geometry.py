"""Affine maps and padded crops, and all that must move with the pixels."""

import math

import keras
import numpy as np
import pytest
from PIL import Image

import keras_stream as ks
from keras_stream.augment._affine import warp_sample
from keras_stream.media import keypoints
from keras_stream.media.image.geometry import Box, Geometry
from tests.support.helpers import save_image

A = ks.augment
HERE = {"seed": 0, "workers": 0}
NOISE = np.random.default_rng(0).integers(1, 256, (37, 48, 3), dtype="uint8")
MOVING = [
    A.RandomFlip("horizontal_and_vertical"),
    A.RandomRotate90(),
    A.RandomCrop(28),
    A.RandomCrop(32, padding=4),
    A.RandomCrop(40, pad_if_needed=True),
    A.RandomResizedCrop(64, scale=(0.8, 1), interpolation="nearest"),
    A.RandomAffine(40, (0.1, 0.1), (0.9, 1.3), (-9, 9, -9, 9)),
    A.Resize((64, 96), "nearest"),
    A.CenterCrop(25),
]


def rng(seed=0):
    return np.random.default_rng(seed)


def spot(size=32):
    image = np.zeros((size, size, 3), "uint8")
    image[11:18, 8:13] = 255
    return image


def first_batch(x, y, augment, count=12, **options):
    return ks.StreamSequence([(x, y)] * count, augment=augment, **HERE, **options)[0]


def by_pillow(image, inverse, resample=Image.Resampling.NEAREST, fill=(0, 0, 0)):
    picture = Image.fromarray(image)
    return np.array(
        picture.transform(picture.size, Image.Transform.AFFINE, inverse, resample, fillcolor=fill)
    )


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
@pytest.mark.parametrize("angle", [-133, 17, 45])
def test_a_rotation_is_pillows(angle, interpolation):
    step = A.RandomAffine((angle, angle), interpolation=interpolation, fill=(9, 8, 7))
    resample = Image.Resampling[interpolation.upper()]
    expected = np.array(Image.fromarray(NOISE).rotate(-angle, resample, fillcolor=(9, 8, 7)))
    differs = np.abs(step(NOISE, None, rng())[0].astype(int) - expected) > 8
    assert differs.mean() < 0.02


def test_shear_and_zoom_have_torchvisions_meaning():
    slope = math.tan(math.radians(20))
    sheared = A.RandomAffine(0, shear=(20, 20), center=(0, 0))(NOISE, None, rng())[0]
    assert (sheared != by_pillow(NOISE, (1, slope, 0, 0, 1, 0))).mean() < 0.01
    sheared = A.RandomAffine(0, shear=(0, 0, 20, 20), center=(0, 0))(NOISE, None, rng())[0]
    assert (sheared != by_pillow(NOISE, (1, 0, 0, slope, 1, 0))).mean() < 0.03
    zoomed = A.RandomAffine(0, scale=(2, 2))(NOISE, None, rng())[0]
    np.testing.assert_array_equal(zoomed, by_pillow(NOISE, (0.5, 0, 12, 0, 0.5, 9.25)))


def test_a_place_between_two_pixels_gets_the_one_that_pillow_takes():
    inverse = (1, 0, 2.5, 0, 1, -1.5)
    moved = warp_sample((NOISE, None, None), {}, "step", lambda *_: inverse)[0]
    np.testing.assert_array_equal(moved, by_pillow(NOISE, inverse))


def test_shifts_are_whole_pixels_within_their_share():
    step = A.RandomAffine(0, translate=(0.1, 0), interpolation="bilinear")
    x, y = first_batch(
        spot(), np.float32([[10, 14]]), step, 200, batch_size=200, roles={"y": "keypoints"}
    )
    assert set(y[:, 0, 0]) == set(range(7, 14)) and set(y[:, 0, 1]) == {14}
    assert set(np.unique(x)) == {0, 255}


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "int64", "float16", "float64"])
@pytest.mark.parametrize("bands", [1, 2, 4, 7])
def test_any_bands_and_dtype_are_warped_alike(bands, dtype, interpolation):
    step = A.RandomAffine(30, shear=10, interpolation=interpolation, fill=5)
    expected = step(np.float32(NOISE), None, rng())[0][..., :1]
    moved = step(NOISE[..., :1].repeat(bands, 2).astype(dtype), None, rng())[0]
    assert (moved.dtype, moved.shape) == (dtype, (37, 48, bands))
    assert np.abs(moved - expected).max() <= 1


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
@pytest.mark.parametrize(
    ("padding", "widths"),
    [(2, [(2, 2), (2, 2)]), ((1, 2), [(2, 2), (1, 1)]), ((7, 0, 1, 2), [(0, 2), (7, 1)])],
)
def test_a_padded_crop_is_any_window_of_the_padded_image(mode, padding, widths):
    image = NOISE[:3, :4]
    padded = np.pad(image, [*widths, (0, 0)], mode)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 4, 3)).reshape(-1, 3, 4, 3)
    step, draws = A.RandomCrop((3, 4), padding, padding_mode=mode), rng()
    found = {step(image, None, draws)[0].tobytes() for _ in range(300)}
    assert found == {window.tobytes() for window in windows}


def test_validation_gets_the_middle_and_is_padded_where_training_is(tmp_path):
    paths = [save_image(tmp_path / f"{n}.png", NOISE) for n in range(4)]
    for step, expected in [
        (A.RandomCrop((37, 48), padding=4), NOISE),
        (
            A.RandomCrop((41, 40), None, True, 3),
            np.pad(NOISE[:, 4:44], [(2, 2), (0, 0), (0, 0)], constant_values=3),
        ),
    ]:
        seq = ks.ImageListSequence(paths, image_size=None, augment=step, **HERE)
        identity = keras.Sequential([keras.Input((None, None, 3)), keras.layers.Identity()])
        np.testing.assert_array_equal(identity.predict(seq, verbose=0)[0], expected)
    with pytest.raises(ValueError, match="pad_if_needed"):
        A.RandomCrop(50, padding=1)(NOISE, None, rng())


@pytest.mark.parametrize("step", MOVING, ids=repr)
def test_everything_moves_with_the_image(step):
    y = {
        "mask": spot()[..., 0] // 255,
        "target": spot().repeat(2, 0).repeat(2, 1),
        "boxes": [[8, 11, 13, 18]],
        "points": [[10, 14, 2], [0, 0, 0]],
        "row": [10, 14],
        "grid": np.arange(10).reshape(5, 2),
    }
    roles = {"boxes": "boxes", "points": "keypoints", "row": "keypoints", "grid": "numbers"}
    x, moved = first_batch(spot(), y, step, roles=roles)
    np.testing.assert_array_equal(moved["mask"] > 0, x[..., 0] > 0)
    assert (moved["target"][:, ::2, ::2] != x).mean() < 0.01
    assert (moved["grid"] == y["grid"]).all() and not moved["points"][:, 1].any()
    np.testing.assert_array_equal(moved["row"], moved["points"][:, 0, :2])
    for image, (box,), point in zip(x, moved["boxes"], moved["row"], strict=True):
        rows, columns = np.nonzero(image[..., 0])
        np.testing.assert_allclose(point, [columns.mean(), rows.mean()], atol=0.5)
        lit = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        np.testing.assert_allclose(box, lit, atol=1.3)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_keypoint_names_its_pixel_after_any_geometry(orientation):
    geometry = Geometry((37, 48), Box(2, 3, 20, 30), (70, 100), Box(4, 1, 60, 90), orientation)
    x, y = keypoints.moved(np.array([17, 9]), geometry)
    assert x % 1 == y % 1 == 0
    np.testing.assert_array_equal(geometry.apply(NOISE)[int(y), int(x)], NOISE[9, 17])


def test_a_keypoint_that_leaves_keeps_its_place_and_becomes_invisible():
    points = np.float32([[8, 23, 2], [7, 9, 2], [np.nan, np.nan, 0], [12, 12, 0]])
    _, y = first_batch(spot(), points, A.CenterCrop(16), roles={"y": "keypoints"})
    np.testing.assert_array_equal(y[0], [[0, 15, 2], [-1, 1, 0], [np.nan, np.nan, 0], [4, 4, 0]])
    _, y = first_batch(spot(), [[32, 9, 2]], A.RandomFlip(), roles={"y": "keypoints"})
    assert {tuple(point) for point in y[:, 0].tolist()} == {(32, 9, 2), (-1, 9, 2)}
    with pytest.raises(ValueError, match="reshape"):
        first_batch(spot(), np.tile([9, 9, 2], 14), A.RandomFlip(), roles={"y": "keypoints"})


@pytest.mark.parametrize("shape", [(3, 2), (6,), (1, 3, 2)])
def test_left_and_right_trade_places_only_in_a_mirror_image(shape):
    face = np.reshape([[5, 6], [20, 6], [11, 18]], shape)
    flip = A.RandomFlip("horizontal_and_vertical", swap=[(0, 1)])
    _, y = first_batch(spot(), face, flip, 32, roles={"y": "keypoints"})
    assert {tuple(row) for row in y.reshape(32, 6).tolist()} == {
        (5, 6, 20, 6, 11, 18),
        (11, 6, 26, 6, 20, 18),
        (20, 25, 5, 25, 11, 13),
        (26, 25, 11, 25, 20, 13),
    }
    with pytest.raises(ValueError, match="has only 3"):
        first_batch(spot(), face, A.RandomFlip(swap=[(0, 3)]), roles={"y": "keypoints"})
    with pytest.raises(ValueError, match="roles"):
        first_batch(spot(), 1, flip)


def test_a_box_that_is_cropped_away_takes_its_rows_along():
    masks = np.ones((2, 32, 32), "uint8")
    y = {
        "boxes": [[0, 0, 4, 4], [6, 10, 12, 30]],
        "labels": [3, 4],
        "area": [1.5, 2.5],
        "masks": masks,
    }
    _, y = first_batch(spot(), y, A.CenterCrop(16), roles={"boxes": "boxes", "masks": "mask"})
    assert y["boxes"][0].tolist() == [[0, 0, 0, 0], [0, 2, 4, 16]]
    assert (y["labels"][0].tolist(), y["area"][0].tolist()) == ([-1, 4], [0, 2.5])
    assert y["masks"][0].sum(axis=(1, 2)).tolist() == [0, 256]


def test_mirrored_padding_is_refused_for_boxes():
    crop = A.RandomCrop(32, 4, padding_mode="reflect")
    with pytest.raises(ValueError, match="padding_mode"):
        first_batch(spot(), [1, 2, 3, 4], crop, roles={"y": "boxes"})


def test_one_draw_serves_a_clip_and_its_masks():
    clip = np.stack([spot()] * 3)
    x, y = first_batch(
        clip, clip[..., 0] // 255, A.RandomAffine(30), roles={"x": "image", "y": "mask"}
    )
    assert (x == x[:, :1]).all() and (x != clip).any()
    np.testing.assert_array_equal(y > 0, x[..., 0] > 0)


@pytest.mark.parametrize(
    "y",
    [
        np.float32([[2, 5], [3, 6], [4, 7]]),
        {"boxes": np.float32([[1, 4, 5, 8]]), "labels": np.int32([0])},
        {"landmarks": np.float32([1, 2])},
        [8, 11, 13, 18],
        np.float32([0.1, 0.2, 0.6, 0.7]),
        np.tile([9, 9, 2], 17),
        np.zeros((16, 16), "uint8"),
        np.zeros((4, 4, 30), "float32"),
        np.zeros((32, 32, 3, 1), "uint8"),
        [21.5, 7],
        [16, 16],
        np.float32([0.3, 0.4]),
    ],
    ids=lambda y: str(np.shape(y)),
)
def test_what_may_be_geometry_is_refused_until_it_is_declared(y):
    with pytest.raises(ValueError, match=r"RandomFlip moves.*`roles="):
        first_batch(spot(), y, A.RandomFlip(), on_error="skip")
    _, kept = first_batch(spot(), y, A.RandomFlip(), roles={"y": "numbers"})
    for before, after in zip(
        *(y.values(), kept.values()) if isinstance(y, dict) else ([y], [kept]), strict=True
    ):
        assert (after == before).all()


def test_points_given_as_the_labels_of_a_list_are_refused_too(tmp_path):
    paths = [save_image(tmp_path / "a.png", spot())] * 2
    labels = np.float32([[8, 11, 13, 18]] * 2)
    with pytest.raises(ValueError, match="roles"):
        ks.ImageListSequence(paths, labels, image_size=32, augment=A.RandomFlip(), **HERE)[0]


@pytest.mark.parametrize(
    "y",
    [
        3,
        2.5,
        [0, 0, 1, 0],
        [0.1, 0.2, 0.3, 0.4],
        [121.5, 7],
        [0, 1],
        [1.0, 1.0],
        [0.25, 0.75],
        [9, 20, 3],
        [-2.5, 1, 9, 4],
        [3, 1, 4, 1],
    ],
    ids=str,
)
def test_ordinary_labels_need_no_role(y):
    _, kept = first_batch(spot(), y, [A.RandomFlip(), A.RandomAffine(9)])
    np.testing.assert_allclose(kept[0], y, rtol=1e-6)


def test_a_grey_copy_of_the_input_is_resized_like_it():
    grey = NOISE[..., :1]
    np.testing.assert_array_equal(*A.RandomResizedCrop(40)(grey, grey.copy(), rng()))


def test_the_mask_of_a_volume_is_not_taken_for_a_clip():
    volume = np.zeros((5, 6, 7), "float32")
    with pytest.raises(ValueError, match="last axis"):
        first_batch(volume, volume[..., None], A.RandomFlip(), roles={"y": "mask"})


def test_new_pixel_weights_are_zero():
    ones = np.ones((4, 16, 16), "float32")
    x, y, weights = ks.ArraySequence(
        ones[..., None], ones, ones, augment=A.RandomAffine(45), **HERE
    )[0]
    assert not x.all() and (weights == x[..., 0]).all() and (y == weights).all()


@pytest.mark.backends
@pytest.mark.parametrize("kind", ["files", "ignore_index", "declared", "undeclared"])
def test_the_corners_of_a_mask_count_in_no_score(tmp_path, kind):
    image, mask = np.full((16, 16, 3), 255, "uint8"), np.ones((16, 16, 1), "uint8")
    options = {"augment": [A.RandomCrop(16, padding=3), A.RandomAffine((30, 60))], **HERE}
    if kind in ("files", "ignore_index"):
        images = [save_image(tmp_path / f"{n}.png", image) for n in range(4)]
        masks = [save_image(tmp_path / f"masks/{n}.png", mask[..., 0]) for n in range(4)]
        ignored = 255 if kind == "ignore_index" else None
        seq = ks.SegmentationSequence(images, masks, 16, ignore_index=ignored, **options)
    else:
        roles = {"y": "mask"} if kind == "declared" else None
        seq = ks.ArraySequence(np.stack([image] * 4), np.stack([mask] * 4), roles=roles, **options)
    x, y = seq[0][:2]
    np.testing.assert_array_equal(y == (255 if kind == "ignore_index" else -1), x[..., :1] == 0)
    assert not x.all()
    if kind != "undeclared":
        assert {seq.ordered()[0][1].dtype, seq.split(0.5)[1][0][1].dtype} == {y.dtype}
    always_one = keras.layers.Dense(2, kernel_initializer="zeros", bias_initializer="zeros")
    model = keras.Sequential([keras.Input((16, 16, 3)), always_one])
    always_one.bias.assign(np.float32([0, 1]))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(0.0), loss, metrics=["accuracy"])
    assert model.fit(seq, verbose=0).history["accuracy"] == [pytest.approx(1)]


def test_a_fill_that_would_become_a_class_is_refused():
    mask, turn = np.ones((32, 32), "uint8"), A.RandomAffine((45, 45))
    with pytest.raises(ValueError, match="into a class"):
        first_batch(spot(), mask, [turn, lambda x, y, rng: (x, np.eye(2)[y])])
    with pytest.raises(ValueError, match="List it in `augment`"):
        first_batch(spot(), mask, lambda x, y, rng: turn(x, y, rng))
    with pytest.raises(ValueError, match="negative values of its own"):
        first_batch(spot(), np.full((32, 32), -40, "int16"), turn)


@pytest.mark.parametrize(
    ("make", "argument"),
    [
        (lambda: A.RandomAffine(-5), "degrees"),
        (lambda: A.RandomAffine(5, translate=(4, 4)), "translate"),
        (lambda: A.RandomAffine(5, translate=0.1), "translate"),
        (lambda: A.RandomAffine(5, scale=(0, 1)), "scale"),
        (lambda: A.RandomAffine(5, shear=(1, 2, 3)), "shear"),
        (lambda: A.RandomAffine(5, interpolation="area"), "interpolation"),
        (lambda: A.RandomAffine(5, fill="black"), "fill"),
        (lambda: A.RandomAffine(5, fill=0.5)(NOISE, None, rng()), "fill"),
        (lambda: A.RandomCrop(5, 1, fill=(1, 2))(NOISE, None, rng()), "fill"),
        (lambda: A.RandomCrop(5, padding=-1), "padding"),
        (lambda: A.RandomCrop(5, padding_mode="wrap"), "padding_mode"),
        (lambda: A.RandomFlip(swap=[(0, 1), (1, 2)]), "swap"),
        (lambda: A.RandomFlip(swap=[0, 1]), "swap"),
    ],
)
def test_a_wrong_argument_is_named(make, argument):
    with pytest.raises(ValueError, match=f"`{argument}`"):
        make()


def test_flips_are_not_averaged_over_anchors_or_coordinates():
    def predict(shape, augment, **options):
        layers = [keras.layers.AveragePooling2D(16), keras.layers.Reshape(shape)]
        model = keras.Sequential([keras.Input((32, 32, 3)), *layers])
        seq = ks.ArraySequence(spot()[None], np.ones((1, 12)), **HERE, **options)
        return ks.predict(model, seq, augment=augment, passes=2, verbose=False).values

    for shape, roles in [((4, 3), None), ((12,), {"y": "keypoints"})]:
        with pytest.raises(ValueError, match="RandomFlip in `augment` moves the pixels"):
            predict(shape, [A.RandomFlip()], roles=roles)
    assert predict((4, 3), A.RandomFlip(), roles={"y": "numbers"}).shape == (1, 4, 3)
    with pytest.raises(ValueError, match="RandAugment in `augment`"):
        predict((4, 3), A.RandAugment())
    assert predict((4, 3), A.ColorJitter(0.1)).shape == (1, 4, 3)
