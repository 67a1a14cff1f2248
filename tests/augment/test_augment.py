import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_stream as ks
from keras_stream.media.image.options import ImageOptions
from tests.support.helpers import save_image, stacked

A = ks.augment
PLACES = np.arange(20 * 20, dtype="int32").reshape(20, 20)
IMAGE = np.dstack([PLACES // 20, PLACES % 20, PLACES * 0]).astype("uint8")


def draws(operation, x=IMAGE, y=None, count=200):
    return [operation(x, y, np.random.default_rng(seed)) for seed in range(count)]


@pytest.mark.parametrize(
    ("operation", "outcomes"),
    [
        (A.RandomFlip(), [PLACES, PLACES[:, ::-1]]),
        (A.RandomFlip("vertical"), [PLACES, PLACES[::-1]]),
        (A.RandomRotate90(), [np.rot90(PLACES, turns) for turns in range(4)]),
        (
            A.RandomCrop((19, 18)),
            [PLACES[top:, left:][:19, :18] for top in range(2) for left in range(3)],
        ),
        (
            A.Chain(A.RandomFlip(), A.RandomRotate90()),
            [np.rot90(p, t) for p in (PLACES, PLACES.T) for t in range(4)],
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_all_outcomes_occur_and_the_mask_gets_the_same_draw(operation, outcomes):
    results = draws(operation, y={"mask": PLACES, "label": np.float32([1, 0])})
    assert {y["mask"].tobytes() for _, y in results} == {outcome.tobytes() for outcome in outcomes}
    assert all((x[..., 0].astype(int) * 20 + x[..., 1] == y["mask"]).all() for x, y in results)
    assert all(y["label"].tolist() == [1, 0] for _, y in results)


def test_random_resized_crop():
    areas = []
    for x, mask in draws(A.RandomResizedCrop(60, scale=(0.25, 0.5)), y=PLACES[..., None]):
        (top, left), (bottom, right) = divmod(mask.min(), 20), divmod(mask.max(), 20)
        window = np.s_[top : bottom + 1, left : right + 1]
        assert set(mask.flat) == set(PLACES[window].flat)
        assert np.abs(x - tf.image.resize(IMAGE[window], (60, 60)).numpy()).max() <= 1
        areas.append(PLACES[window].size / 400)
    assert 0.2 < min(areas) < 0.28 < 0.47 < max(areas) < 0.56
    assert draws(A.RandomResizedCrop(8), IMAGE[:1], count=1)[0][0].shape == (8, 8, 3)


def test_larger_targets_and_pixel_weights_follow():
    for x, y in draws(A.RandomCrop(5), y=IMAGE.repeat(2, 0).repeat(2, 1), count=5):
        np.testing.assert_array_equal(y[::2, ::2], x)
    augment = A.Chain(A.RandomCrop(5), lambda x, y, rng: (x, y), A.RandomFlip())
    _, y, weights = ks.ArraySequence(
        [IMAGE] * np.ones((9, 1, 1, 1)), *[np.stack([PLACES] * 9)] * 2, augment=augment, workers=0
    )[0]
    np.testing.assert_array_equal(weights, y)


@pytest.mark.parametrize("shape", [(2, 5, 2), (2, 2, 2), (20, 4), (17, 3, 1)])
def test_labels_that_do_not_fit_the_image_are_refused(shape):
    points = np.arange(np.prod(shape)).reshape(shape)
    for operation in (A.RandomFlip(), A.RandomCrop(5), A.RandomRotate90()):
        with pytest.raises(ValueError, match=f"{type(operation).__name__} moves.*roles"):
            draws(operation, y=points, count=1)


def test_a_smaller_map_of_the_image_is_flipped_with_it():
    for x, y in draws(A.RandomFlip(), y=IMAGE[::2, ::2], count=8):
        assert (x[0, 0, 1] > x[0, -1, 1]) == (y[0, 0, 1] > y[0, -1, 1])


def test_a_declared_mask_is_never_blended_also_as_an_input(tmp_path):
    files = [
        save_image(tmp_path / f"{n}.png", pixels)
        for n, pixels in enumerate([IMAGE, IMAGE[..., 0] * 9])
    ]
    record = {"image": files[0].read_bytes(), "mask": files[1].read_bytes()}
    shards = ks.write_tfrecords([record] * 4, tmp_path / "shards")
    options = {"augment": A.RandomResizedCrop(50), "seed": 0, "workers": 0}
    ((x,),) = ks.TFRecordSequence(shards, ["image", "mask"], masks=["mask"], **options)
    pairs = ks.SegmentationSequence(
        files[:1], [save_image(tmp_path / "m/0.png", IMAGE[..., 0] * 9)], None
    )
    ((((_, mask), _),),) = ks.ZipSequence(pairs, pairs, **options)
    assert (x["mask"].shape[1:], mask.shape[1:]) == ((50, 50, 1), (50, 50, 1))
    assert not (x["mask"] % 9).any() and not (mask % 9).any()


@pytest.mark.parametrize(
    "options",
    [
        {"augment": lambda x, y, rng: A.RandomFlip()(x, y, rng)},
        {"augment": A.RandomFlip(), "transform": lambda x, y: (x, y[..., 1:2])},
    ],
)
def test_a_declared_target_of_other_proportions_moves_also_after_your_functions(tmp_path, options):
    paths = [save_image(tmp_path / "a.png", IMAGE)] * 16
    wide = {"image_size": (20, 40)}
    ((x, y),) = ks.ImageListSequence(
        paths, paths, image_size=20, target_options=wide, seed=0, workers=0, **options
    )
    flipped = x[:, 0, 0, 1] > 0
    assert 0 < flipped.sum() < 16
    assert np.array_equal(y[:, 0, 0].max(axis=1) > 0, flipped)


def test_a_subclass_sees_the_whole_image_and_cannot_spoil_the_source(tmp_path):
    class Inverting(A.RandomCrop):
        def __call__(self, x, y, rng):
            np.invert(x, out=x)
            return super().__call__(x[::-1], y, rng)

    path = save_image(tmp_path / "a.jpg", np.full((256, 256, 3), 200, np.uint8))
    options = {"augment": A.Chain(Inverting(16)), "seed": 0, "workers": 0}
    assert stacked(ks.ImageListSequence([path] * 16, image_size=None, **options)).max() < 60
    samples = [(IMAGE.copy(), PLACES, PLACES)]
    _, y, weights = ks.StreamSequence(samples, **options)[0]
    assert np.array_equal(samples[0][0], IMAGE) and np.array_equal(y, weights)


@pytest.mark.parametrize("how", ["crop_to_aspect_ratio", "pad_to_aspect_ratio"])
def test_the_reported_geometry_says_where_the_pixels_went(how):
    geometry = ImageOptions((4, 8), **{how: True}).geometry(20, 20)
    box = (5, 0, 10, 20) if how == "crop_to_aspect_ratio" else (0, 2, 4, 4)
    assert (geometry.window or geometry.placed) == box
    resize = keras.ops.image.resize(np.float32(IMAGE + 1), (4, 8), "nearest", **{how: True})
    assert np.array_equal(geometry.apply(IMAGE + 1), resize)


def test_oblong_images_keep_their_shape_and_small_ones_are_named():
    assert {x.shape for x, _ in draws(A.RandomRotate90(), IMAGE[:5], count=20)} == {(5, 20, 3)}
    with pytest.raises(ValueError, match="smaller than the crop"):
        draws(A.RandomCrop(21))


@pytest.mark.parametrize(("small", "large"), [((20, 30), (41, 60)), ((10, 15), (33, 33))])
def test_a_target_picture_of_nearly_or_other_proportions_is_flipped_too(small, large):
    x, y = (np.tile(np.arange(w, dtype="uint8")[:, None], (h, 1, 3)) for h, w in (small, large))
    x, y = ks.StreamSequence([(x, y)] * 32, augment=A.RandomFlip(), seed=0, workers=0)[0]
    assert x[:, 0, 0, 0].any() and np.array_equal(x[:, 0, 0, 0] > 0, y[:, 0, 0, 0] > 0)
