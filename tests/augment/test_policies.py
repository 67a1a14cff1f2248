"""RandAugment and TrivialAugment, against the same operations in Pillow."""

import collections
import itertools

import numpy as np
import pytest
from PIL import Image

import keras_stream as ks
from keras_stream.errors import ArgumentError
from keras_stream.parts import BoxRole, Role
from tests.augment.test_colour import GREY, IMAGE, furthest, picture, run
from tests.support.helpers import mean_difference, photo, save_image, stacked
from tests.support.pillow_policy import NAMES, operate

A = ks.augment
TOLERANCES = {"color": 2, "sharpness": 2}
WARPS_WITH_TIES = ("shear_x", "shear_y", "rotate")
# A pixel whose source lies just between two may be taken from either.
MOST_TIES = 0.02


def outcomes(pixels, levels, **options):
    return {
        (name, level, sign): np.atleast_3d(operate(picture(pixels), name, level, sign, **options))
        for name, level, sign in itertools.product(NAMES, levels, (1, -1))
    }


def is_same(name, ours, theirs):
    if name in WARPS_WITH_TIES:
        return (ours != theirs).any(axis=2).mean() <= MOST_TIES
    return furthest(ours, theirs) <= TOLERANCES.get(name, 0)


def matches(ours, expected):
    found = {key for key, theirs in expected.items() if is_same(key[0], ours, theirs)}
    assert found, min((mean_difference(ours, theirs), key) for key, theirs in expected.items())
    return found


@pytest.mark.parametrize(
    ("pixels", "magnitude", "fill"),
    [(IMAGE, 9, None), (IMAGE, 29, (1, 2, 3)), (IMAGE, 2, None), (GREY, 14, 7)],
    ids=["default", "strong", "weak", "grey"],
)
def test_rand_augment_draws_each_of_pillows_operations_both_ways(pixels, magnitude, fill):
    expected = outcomes(pixels, [magnitude / 30], fill=fill)
    step, seen = A.RandAugment(1, magnitude, fill=fill), set()
    for seed in range(160):
        seen |= matches(run(step, pixels, seed), expected)
    assert seen == set(expected)


def test_trivial_augment_draws_the_strength_too():
    expected = outcomes(IMAGE, [0, 0.5, 1], wide=True)
    results = {run(A.TrivialAugment(3), seed=seed).tobytes() for seed in range(700)}
    images = [np.frombuffer(result, "uint8").reshape(IMAGE.shape) for result in results]
    assert set().union(*(matches(image, expected) for image in images)) == set(expected)


def test_operations_are_equally_likely():
    expected, step = outcomes(IMAGE, [0.3]), A.RandAugment(1)
    results = collections.Counter(run(step, seed=seed).tobytes() for seed in range(1400))
    counts = collections.Counter()
    for result, count in results.items():
        counts[min(matches(np.frombuffer(result, "uint8").reshape(IMAGE.shape), expected))[0]] += (
            count
        )
    assert len(counts) == 14 and 70 < min(counts.values()) < max(counts.values()) < 130


def test_the_default_is_two_operations_in_turn():
    once, rng = A.RandAugment(1, 9), np.random.default_rng(0)
    twice = [once(once(IMAGE, None, rng)[0], None, rng)[0] for _ in range(60)]
    rng = np.random.default_rng(0)
    assert all((A.RandAugment()(IMAGE, None, rng)[0] == image).all() for image in twice)


def test_bilinear_warps_are_pillows_within_the_image():
    expected = outcomes(IMAGE, [0.3], resample=Image.Resampling.BILINEAR)
    step, inner = A.RandAugment(1, interpolation="bilinear"), np.s_[8:-8, 8:-8]
    for seed in range(60):
        ours = run(step, seed=seed)
        assert min(furthest(ours[inner], theirs[inner]) for theirs in expected.values()) <= 3


@pytest.mark.parametrize(
    ("dtype", "white", "declared"),
    [("uint16", 65535, False), ("float32", 1, False), ("float32", 255, True)],
)
def test_other_dtypes_show_the_same_picture(dtype, white, declared):
    pixels = photo(160, 200) // 2 + 40  # Pillow equalizes small images only roughly.
    wide = (pixels * (white / 255)).astype(dtype)
    step = A.RandAugment(1, 15, value_range=(0, white) if declared else None)
    for seed in range(60):
        ours = run(step, wide, seed)
        assert ours.dtype == dtype and 0 <= ours.min() <= ours.max() <= white
        assert mean_difference(ours * (255 / white), run(A.RandAugment(1, 15), pixels, seed)) < 1.5


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
@pytest.mark.parametrize("bands", [2, 7, 600])
def test_bands_are_each_treated_as_a_grey_image(bands, dtype):
    pixels = np.random.default_rng(0).integers(30, 200, (18, 20, bands)).astype(dtype)
    for seed in range(30 if bands < 100 else 8):
        ours = run(A.RandAugment(), pixels, seed)
        assert (ours.shape, ours.dtype) == (pixels.shape, pixels.dtype)
        assert furthest(ours[..., -1:], run(A.RandAugment(), pixels[..., -1:], seed)) <= 1


@pytest.mark.parametrize("shape", [(1, 1, 3), (1, 5, 1), (4, 1, 3), (2, 2, 4), (30, 30, 3)])
@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float32"])
def test_tiny_and_plain_images_pass_every_operation(shape, dtype):
    for seed in range(50):
        ours = run(A.TrivialAugment(), np.ones(shape, dtype), seed)
        assert (ours.shape, ours.dtype) == (shape, dtype) and np.isfinite(ours).all()


def test_gaps_spread_no_further_than_a_pixel():
    gappy = (IMAGE / 255).astype("float32")
    gappy[20, 28] = np.nan
    for seed in range(60):
        assert 1 <= np.isnan(run(A.RandAugment(1), gappy, seed)).any(axis=2).sum() <= 9


def test_one_draw_serves_a_clip_and_alpha_only_moves():
    step, opaque = A.RandAugment(), np.full_like(GREY, 200)
    clip = np.stack([np.dstack([IMAGE, opaque])] * 2)
    for seed in range(40):
        ours = step.apply((clip, 1, None), {(0,): Role.IMAGE}, np.random.default_rng(seed))[0]
        assert (ours[0] == ours[1]).all() and set(np.unique(ours[..., 3])) <= {0, 200}
        assert mean_difference(ours[0, ..., :3], run(step, seed=seed)) < 0.5


@pytest.mark.parametrize(
    ("step", "box_slack"),  # A second warp takes the box around a box that is already too large.
    [(A.RandAugment(1, 14), 2), (A.RandAugment(2, 14), 6), (A.TrivialAugment(), 2)],
)
def test_masks_boxes_and_keypoints_stay_on_the_object(step, box_slack):
    mask = np.zeros((120, 140), "uint8")
    mask[52:68, 60:80] = 3
    image = np.dstack([mask * 60] * 3)
    y = {"mask": mask, "clean": image, "boxes": np.float32([[60, 52, 80, 68]])}
    y["points"] = np.float32([[70, 60]])
    roles = {(0,): Role.IMAGE, (1, "mask"): Role.MASK, (1, "clean"): Role.IMAGE}
    roles |= {(1, "boxes"): BoxRole.XYXY, (1, "points"): Role.KEYPOINTS}
    dtypes, places = set(), set()
    for seed in range(80):
        x, moved, _ = step.apply((image, y, None), dict(roles), np.random.default_rng(seed))
        dtypes.add(tuple(part.dtype for part in moved.values()))
        inside = moved["mask"] == 3
        assert (moved["clean"] == 180 * inside[..., None]).all()
        rows, columns = inside.nonzero()
        if not (inside[[0, -1]].any() or inside[:, [0, -1]].any()) and len(rows):
            box = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
            assert moved["boxes"][0] == pytest.approx(box, abs=box_slack)
            assert moved["points"][0] == pytest.approx((columns.mean(), rows.mean()), abs=1.5)
            assert np.median(x[inside]) == np.median(x[rows[len(rows) // 2], int(columns.mean())])
            places.add(box)
    assert len(dtypes) == 1 and len(places) > 6


@pytest.mark.parametrize("step", [A.RandAugment(), A.TrivialAugment()])
def test_what_one_draw_could_not_do_is_refused_for_all(step):
    points = np.float32([[3, 4], [5, 6], [7, 8]])
    for seed in range(30):
        with pytest.raises(ArgumentError, match="roles"):
            step.apply((IMAGE, points, None), {(0,): Role.IMAGE}, np.random.default_rng(seed))
        with pytest.raises(ArgumentError, match="value_range"):
            run(step, IMAGE.astype("float32"), seed)
        with pytest.raises(ArgumentError, match="fill"):
            run(type(step)(fill=(1, 2)), seed=seed)


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        *(("num_ops", -1), ("magnitude", 31), ("magnitude", 0.5), ("num_magnitude_bins", 1)),
        *(("interpolation", "area"), ("fill", "black"), ("value_range", 255)),
    ],
)
def test_bad_arguments_fail_in_the_constructor(argument, value):
    with pytest.raises(ks.KerasStreamError, match=f"`{argument}`"):
        A.RandAugment(**{argument: value})


def test_the_new_corners_of_a_real_mask_belong_to_no_class(tmp_path):
    for number in range(32):
        save_image(tmp_path / "images" / f"{number}.png", IMAGE)
        save_image(tmp_path / "masks" / f"{number}.png", np.ones((40, 56), "uint8"))
    options = {"augment": A.RandAugment(), "workers": 0, "seed": 0, "ignore_index": 255}
    with ks.SegmentationSequence(
        tmp_path / "images", tmp_path / "masks", (40, 56), **options
    ) as seq:
        masks = seq[0][1]
    assert set(np.unique(masks)) == {1, 255}
    assert 0 < (masks == 1).all(axis=(1, 2, 3)).sum() < 32


def test_the_whole_recipe_is_the_same_on_workers(tmp_path):
    for number in range(16):
        save_image(tmp_path / "ab"[number % 2] / f"{number}.jpg", photo(seed=number))

    def batches(workers):
        with ks.ImageFolderSequence(
            tmp_path,
            image_size=None,
            label_mode="categorical",
            augment=[A.RandomResizedCrop(24), A.RandomFlip(), A.RandAugment(), A.RandomErasing()],
            batch_augment=A.MixUp(0.2),
            batch_size=4,
            seed=3,
            workers=workers,
        ) as seq:
            return list(seq)

    here, there = batches(0), batches(1)
    assert stacked(here).shape == (16, 24, 24, 3) and stacked(here).dtype == "uint8"
    assert (stacked(here) == stacked(there)).all() and (stacked(here, 1) == stacked(there, 1)).all()
