"""Steps that change values, against Pillow."""

import colorsys
import itertools

import numpy as np
import pytest
from PIL import Image, ImageEnhance, ImageFilter

import keras_stream as ks
from keras_stream.errors import ArgumentError
from keras_stream.parts import Role
from tests.support.helpers import mean_difference, photo, save_image, stacked

A = ks.augment
NOISE = np.random.default_rng(0).integers(-20, 21, (40, 56, 3))
IMAGE = (photo() * 0.7 + 30 + NOISE).astype("uint8")
IMAGE.flags.writeable = False
GREY = IMAGE[..., :1]
ENHANCERS = {
    "brightness": ImageEnhance.Brightness,
    "contrast": ImageEnhance.Contrast,
    "saturation": ImageEnhance.Color,
}
STEPS = [
    A.ColorJitter(0.4, 0.4, 0.4, 0.1),
    A.RandomGrayscale(1),
    A.RandomBlur(sigma=(1, 2)),
    A.RandomErasing(1),
    A.RandomErasing(1, value="random"),
]
each_step = pytest.mark.parametrize("step", STEPS, ids=lambda step: type(step).__name__)


def run(step, x=IMAGE, seed=0):
    return step(x, None, np.random.default_rng(seed))[0]


def picture(pixels):
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)


def furthest(ours, theirs):
    return np.abs(np.atleast_3d(ours).astype(float) - np.atleast_3d(theirs)).max()


@pytest.mark.parametrize("pixels", [IMAGE, GREY], ids=["rgb", "grey"])
@pytest.mark.parametrize("factor", [0, 0.37, 1.27, 1.99])
@pytest.mark.parametrize(
    ("name", "tolerance"), [("brightness", 0), ("contrast", 0), ("saturation", 2)]
)
def test_each_jitter_is_pillows(name, tolerance, factor, pixels):
    ours = run(A.ColorJitter(**{name: (factor, factor)}), pixels)
    assert ours.shape == pixels.shape
    assert furthest(ours, ENHANCERS[name](picture(pixels)).enhance(factor)) <= tolerance


@pytest.mark.parametrize("turn", [-0.5, -0.2, -1 / 255, 0.2, 0.4])
def test_hue_is_exact_and_near_pillows_eight_bits(turn):
    ours = run(A.ColorJitter(hue=(turn, turn)))
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in IMAGE.reshape(-1, 3).astype(float)]
    exact = [colorsys.hsv_to_rgb((h + turn) % 1, s, v) for h, s, v in hsv]
    assert furthest(ours, np.reshape(exact, IMAGE.shape)) < 0.51
    hue, *others = picture(IMAGE).convert("HSV").split()
    turned = Image.merge("HSV", [hue.point(lambda h: (h + int(turn * 255)) % 256), *others])
    assert mean_difference(ours, turned.convert("RGB")) < 1.5


def test_jitter_comes_in_every_order():
    factors = {"brightness": 1.8, "contrast": 0.4, "saturation": 3}
    expected = []
    for order in itertools.permutations(factors):
        image = picture(IMAGE)
        for name in order:
            image = ENHANCERS[name](image).enhance(factors[name])
        expected.append(image)
    step = A.ColorJitter(**{name: (factor, factor) for name, factor in factors.items()})
    results = [run(step, seed=seed) for seed in range(40)]
    distances = np.array([[mean_difference(ours, it) for it in expected] for ours in results])
    assert distances.min(axis=0).max() < 1.5 and distances.min(axis=1).max() < 1.5


@pytest.mark.parametrize(("amount", "low", "high"), [(0.4, 60, 140), (1.5, 0, 250), (0, 100, 100)])
def test_one_number_is_a_range_around_no_change(amount, low, high):
    flat, step = np.full((1, 1, 3), 100, "uint8"), A.ColorJitter(amount)
    values = [int(run(step, flat, seed)[0, 0, 0]) for seed in range(300)]
    assert low <= min(values) <= low + 4 and high - 4 <= max(values) <= high


def test_grayscale_is_pillows():
    assert furthest(run(A.RandomGrayscale(1)), picture(IMAGE).convert("L").convert("RGB")) <= 1
    assert (run(A.RandomGrayscale(1), GREY) == GREY).all()


@pytest.mark.parametrize("sigma", [0.8, 2])
def test_blur_is_near_pillows_which_is_made_of_boxes(sigma):
    theirs = np.array(picture(IMAGE).filter(ImageFilter.GaussianBlur(sigma)))
    assert mean_difference(run(A.RandomBlur(sigma=sigma))[6:-6, 6:-6], theirs[6:-6, 6:-6]) < 0.6


def test_the_kernel_is_across_then_down_and_edges_are_mirrored():
    weights = np.exp(-(np.arange(-2, 3) ** 2) / (2 * 1.5**2))
    padded = np.pad(IMAGE, ((0, 0), (2, 2), (0, 0)), "reflect")
    expected = sum(padded[:, at : at + 56] * it for at, it in enumerate(weights / weights.sum()))
    assert furthest(run(A.RandomBlur((5, 1), 1.5)), expected) <= 1


@pytest.mark.parametrize(
    ("step", "share"),
    [(A.RandomGrayscale(), 0.1), (A.RandomErasing(), 0.5), (A.RandomBlur(sigma=1, p=0.3), 0.3)],
)
def test_p_is_the_share_of_changed_samples(step, share):
    changed = [(run(step, seed=seed) != IMAGE).any() for seed in range(400)]
    assert np.mean(changed) == pytest.approx(share, abs=0.06)


def test_erasing_fills_one_rectangle_of_the_asked_area_and_shape():
    step, covered = A.RandomErasing(1, (0.1, 0.2), (2, 3), (1, 2, 3)), np.zeros((40, 56), bool)
    for seed in range(300):
        erased = run(step, seed=seed)
        hole = (erased != IMAGE).any(axis=2)
        rows, columns = hole.any(axis=1).sum(), hole.any(axis=0).sum()
        assert hole.sum() == rows * columns and (erased[hole] == (1, 2, 3)).all()
        assert 0.09 < hole.mean() < 0.21 and 1.8 < rows / columns < 3.3
        covered |= hole
    assert covered[0].any() and covered[-1].any() and covered.any(axis=0).all()
    assert (run(A.RandomErasing(1, (1, 1))) == IMAGE).all()  # No such rectangle fits.


@pytest.mark.parametrize(("dtype", "white"), [("uint8", 255), ("uint16", 65535), ("float32", 1)])
def test_noise_spans_the_range(dtype, white):
    erased = run(A.RandomErasing(1, (0.3, 0.3), value="random"), np.zeros((40, 56, 3), dtype))
    noise = erased[erased.any(axis=2)] / white
    assert erased.dtype == dtype and noise.min() < 0.01 and 0.99 < noise.max() <= 1


@pytest.mark.parametrize(
    ("dtype", "ends", "declared"),
    [
        ("uint16", (0, 65535), False),
        ("float16", (0, 1), False),
        ("float32", (0, 1), False),
        ("float64", (0, 1), False),
        ("float32", (0, 255), True),
        ("float32", (-1, 1), True),
        ("uint16", (0, 4095), True),
        ("int16", (-1000, 3000), True),
        ("int32", (0, 255), True),
    ],
)
@pytest.mark.parametrize("pixels", [IMAGE, GREY], ids=["rgb", "grey"])
def test_other_dtypes_show_the_same_picture(pixels, dtype, ends, declared):
    low, high = ends
    wide = (pixels * ((high - low) / 255) + low).astype(dtype)
    jitter = A.ColorJitter(0.4, 0.4, 0.4, 0.1, value_range=ends if declared else None)
    for step, on_bytes, seed in zip(
        [jitter, *STEPS[1:3]] * 3, STEPS[:3] * 3, range(9), strict=True
    ):
        ours = run(step, wide, seed)
        assert (ours.dtype, ours.shape) == (wide.dtype, wide.shape)
        as_bytes = (ours.astype(float) - low) * 255 / (high - low)
        assert mean_difference(as_bytes, run(on_bytes, pixels, seed)) < 1.5


def test_sixteen_bits_keep_their_depth():
    ramp = np.arange(30000, dtype="uint16").reshape(100, 300, 1)
    assert (run(A.ColorJitter((2, 2)), ramp) == 2 * ramp).all()


def test_the_range_of_floats_is_never_guessed():
    step = A.ColorJitter((2, 2), value_range=(0, 255))
    assert run(step, np.full((2, 2, 3), 0.9, "float32")) == pytest.approx(1.8)
    for pixels in (IMAGE.astype("float32"), IMAGE / 127.5 - 1, IMAGE.astype("int16")):
        for step in (A.ColorJitter(0.1), A.RandomErasing(0, value="random")):
            with pytest.raises(ArgumentError, match="value_range"):
                run(step, pixels)
    with pytest.raises(ArgumentError, match="cannot hold"):
        run(A.ColorJitter(0.1, value_range=(0, 4095)))
    overshot = np.float32([[[-0.1, 0.25, 1.1]]])
    assert run(A.ColorJitter((2, 2)), overshot).tolist() == [[[0, 0.5, 1]]]


def test_a_missing_value_stays_one_and_spoils_no_other_pixel():
    whole = (IMAGE / 255).astype("float32")
    gappy = whole.copy()
    gappy[3, 4] = np.nan
    ours = run(STEPS[0], gappy)
    assert (np.isnan(ours) == np.isnan(gappy)).all()
    assert np.nanmax(np.abs(ours - run(STEPS[0], whole))) < 0.001


@each_step
def test_alpha_stays(step):
    ours = run(step, np.dstack([IMAGE, GREY]))
    assert (ours[..., :3] == run(step)).all() and (ours[..., 3:] == GREY).all()


@pytest.mark.parametrize("bands", [2, 4, 13, 600])
@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_bands_are_each_treated_as_a_grey_image(bands, dtype):
    pixels = np.random.default_rng(0).integers(0, 256, (9, 11, bands)).astype(dtype)
    for kind, arguments in (A.ColorJitter, (0.4, 0.4)), (A.RandomBlur, ()), (A.RandomErasing, (1,)):
        step = kind(*arguments, alpha=False)
        ours = run(step, pixels)
        assert ours.shape == pixels.shape
        assert furthest(ours[..., -1], run(step, pixels[..., -1])) <= 1
    for step in A.ColorJitter(hue=0.1, alpha=False), A.RandomGrayscale(0, alpha=False):
        with pytest.raises(ArgumentError, match=f"{bands} bands"):
            run(step, pixels)


@each_step
def test_one_draw_serves_a_clip_and_a_pair(step):
    expected = run(step)
    assert (expected != IMAGE).any()
    assert (run(step, np.stack([IMAGE] * 3)) == expected).all()
    pair = run(step, {"left": IMAGE, "right": IMAGE, "speed": np.float32([3])})
    assert (pair["left"] == expected).all() and (pair["right"] == expected).all()
    assert pair["speed"] == 3


def test_the_same_part_of_a_larger_input_is_erased():
    small, large = run(A.RandomErasing(1), (IMAGE, IMAGE.repeat(2, 0).repeat(2, 1)))
    assert (small.repeat(2, 0).repeat(2, 1) == large).all()


@each_step
def test_only_input_images_change(step):
    sample = {"rgb": IMAGE, "depth": GREY}, IMAGE, GREY[..., 0]
    roles = {(0, "rgb"): Role.IMAGE, (0, "depth"): Role.MASK, (1,): Role.IMAGE}
    x, y, weight = step.apply(sample, roles, np.random.default_rng(0))
    assert (x["rgb"] == run(step)).all()
    assert x["depth"] is GREY and y is IMAGE and weight is sample[2]
    with pytest.raises(ArgumentError, match=r"x\['depth'\].*`roles="):
        run(step, sample[0])
    for no_image in np.zeros(5), IMAGE > 0:
        with pytest.raises(ArgumentError, match="needs an input image"):
            run(step, no_image)


@pytest.mark.parametrize(
    ("kind", "argument", "values"),
    [
        (A.ColorJitter, "brightness", [-0.1, (1.2, 0.8), (-1, 1), "a", np.nan, np.inf, (1, 2, 3)]),
        (A.ColorJitter, "hue", [0.6, (-0.6, 0)]),
        (A.ColorJitter, "value_range", [255, (1, 1), (1, 0), (0, np.inf)]),
        (A.ColorJitter, "alpha", [0.5]),
        (A.RandomGrayscale, "p", [-0.1, 10, None]),
        (A.RandomBlur, "kernel_size", [4, 0, 1.5, (3, 3, 3)]),
        (A.RandomBlur, "sigma", [0, (2, 1), -1]),
        (A.RandomErasing, "scale", [0.2, (0, 2)]),
        (A.RandomErasing, "ratio", [(0, 1)]),
        (A.RandomErasing, "value", ["noise", (), None]),
    ],
)
def test_bad_arguments_fail_in_the_constructor(kind, argument, values):
    for value in values:
        with pytest.raises(ks.KerasStreamError, match=f"`{argument}`"):
            kind(**{argument: value})


@pytest.mark.parametrize("value", [0.5, 256, -1, np.nan, (1, 2)])
def test_a_value_that_does_not_suit_the_image_is_refused_whatever_is_drawn(value):
    with pytest.raises(ArgumentError, match="value="):
        run(A.RandomErasing(0, value=value))


def test_workers_repeat_the_draws_and_validation_gets_none(tmp_path):
    for number in range(8):
        save_image(tmp_path / "a" / f"{number}.png", IMAGE)

    def images(workers):
        options = {"image_size": (40, 56), "batch_size": 2, "seed": 1, "workers": workers}
        with ks.ImageFolderSequence(tmp_path, augment=STEPS, **options) as seq:
            return [stacked(part) for part in seq.split(0.25)]

    (train, validation), (on_workers, _) = images(0), images(1)
    assert (train == on_workers).all() and (validation == IMAGE).all()
    assert len({image.tobytes() for image in train}) == 6
