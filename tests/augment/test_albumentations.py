"""albumentations pipelines as `augment` and `transform`."""

import json

import albumentations as A
import cv2
import keras
import numpy as np
import pytest

import keras_stream as ks
from tests.support.helpers import as_bytes, photo, run_script, save_image

pytestmark = pytest.mark.filterwarnings("ignore:The source or one of your functions uses torch")
MOVES = [A.HorizontalFlip(), A.Affine(rotate=(-20, 20), translate_px=(-3, 3)), A.RandomCrop(36, 44)]


def square():
    pixels = np.zeros((40, 50, 3), np.uint8)
    pixels[12:19, 14:21] = 255
    return pixels


def bounds(plane):
    rows, columns = np.nonzero(plane)
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1])


def stream(x, y, count=8, **options):
    return ks.StreamSequence([(x, y)] * count, **{"workers": 0, "seed": 0} | options)


@pytest.mark.parametrize(
    "declared",
    [
        {},
        {
            "bbox_params": A.BboxParams("yolo", label_fields=["classes"]),
            "keypoint_params": A.KeypointParams("yx", label_fields=["names"]),
            "strict": True,
        },
    ],
)
def test_each_part_moves_as_what_it_is(declared):
    image = square()
    y = {
        "mask": image[..., :1].astype(np.int64) // 255 * 7,
        "other mask": image[..., 0] > 0,
        "sharp": image,
        "boxes": np.array([[14, 12, 7, 7]]),
        "points": np.array([[17, 15, 2], [0, 0, 0], [49, 39, 2]]),
        "age": np.float32(3),
    }
    roles = {"x": "image", "boxes": "xywh", "points": "keypoints"}
    clips, y = stream(np.stack([image] * 3), y, roles=roles, augment=A.Compose(MOVES, **declared))[
        0
    ]
    assert clips.shape == (8, 3, 36, 44, 3)
    assert len({clip.tobytes() for clip in clips}) == 8
    assert (y["mask"].dtype, y["other mask"].dtype) == (np.int64, bool)
    assert set(np.unique(y["mask"])) == {0, 7}
    np.testing.assert_equal(clips[:, 0], clips[:, 2])
    np.testing.assert_equal(clips[:, 0], y["sharp"])
    np.testing.assert_equal(y["mask"][..., 0] > 0, y["other mask"])
    for row, clip in enumerate(clips):
        found, box = bounds(clip[0, ..., 0] > 127), y["boxes"][row, 0]
        np.testing.assert_allclose(bounds(y["other mask"][row]), found, atol=1)
        np.testing.assert_allclose([*box[:2], *(box[:2] + box[2:])], found, atol=1.6)
        np.testing.assert_allclose(
            y["points"][row, 0], [*(found[:2] + found[2:] - 1) / 2, 2], atol=1
        )
    assert not y["points"][:, 1].any()
    assert 0 in y["points"][:, 2, 2]


def test_a_detection_box_that_is_cut_away_takes_its_class_along(tmp_path):
    save_image(tmp_path / "a.png", square())
    coco = {
        "images": [{"id": 1, "file_name": "a.png", "height": 40, "width": 50}],
        "categories": [{"id": 1, "name": "a"}, {"id": 2, "name": "b"}],
        "annotations": [
            {"id": at, "image_id": 1, "category_id": at, "bbox": box}
            for at, box in ((1, [28, 28, 20, 10]), (2, [14, 12, 7, 7]))
        ],
    }
    (tmp_path / "boxes.json").write_text(json.dumps(coco))
    seq = ks.DetectionSequence(tmp_path / "boxes.json", tmp_path, None, workers=0, verbose=False)
    crop = [A.Crop(10, 10, 30, 30)]
    assert seq.with_options(augment=A.Compose(crop))[0][1]["labels"].tolist() == [[0, 1]]
    y = seq.with_options(augment=A.Compose(crop, A.BboxParams("coco", min_visibility=0.5)))[0][1]
    assert y["labels"].tolist() == [[1, -1]]
    np.testing.assert_allclose(y["boxes"][0, 0], [4, 2, 11, 9], atol=1e-3)


def test_draws_depend_on_the_seed_and_the_sample_alone():
    pipeline = A.Compose([*MOVES, A.RandomBrightnessContrast(), A.GaussNoise()])
    seq = stream(photo(), 0, count=24, batch_size=2, augment=[pipeline, ks.augment.RandomFlip()])
    first = as_bytes(seq)
    state, second = seq.get_state(), as_bytes(seq)
    assert first != second
    for options in {"workers": 3, "use_multiprocessing": False}, {"workers": 1}:
        with seq.with_options(**options) as resumed:
            resumed.set_state(state)
            assert as_bytes(resumed) == second


def test_transforms_do_not_share_their_draws():
    x, _ = stream(square(), 0, 32, augment=A.Compose([A.HorizontalFlip(), A.VerticalFlip()]))[0]
    assert len({image.tobytes() for image in x}) == 4


def test_a_change_between_epochs_holds():
    pipeline = A.Compose([A.HorizontalFlip(p=0)])
    seq = stream(square(), 0, augment=[pipeline])
    assert [(x == square()).all() for x, _ in seq] == [True]
    pipeline.transforms[0].p = 1
    assert [(x == square()[:, ::-1]).all() for x, _ in seq] == [True]


def test_validation_gets_the_size_and_the_scaling(tmp_path):
    paths = [tmp_path / f"{at}.png" for at in range(2)]
    images = [photo(40, 56), photo(60, 48)]
    for path, image in zip(paths, images, strict=True):
        save_image(path, image)
    resize, normalize = A.SmallestMaxSize(36), A.Normalize()
    pipeline = A.Compose([resize, A.RandomCrop(32, 32), A.HorizontalFlip(p=1), normalize])
    oracle = A.Compose([resize, A.CenterCrop(32, 32), normalize])
    expected = np.stack([oracle(image=image)["image"] for image in images])
    seq = ks.ImageListSequence(paths, [0, 1], image_size=None, augment=pipeline, workers=0)
    np.testing.assert_allclose(seq.ordered()[0][0], expected, atol=1e-5)
    model = keras.Sequential([keras.Input((32, 32, 3)), keras.layers.GlobalAveragePooling2D()])
    means = expected.mean(axis=(1, 2))
    np.testing.assert_allclose(model.predict(seq, verbose=0), means, atol=1e-4)
    flipped = ks.predict(model, seq, augment=A.Compose([A.HorizontalFlip()]), passes=2)
    np.testing.assert_allclose(flipped.values, means, atol=1e-4)
    scaled = seq.with_options(image_size=32, augment=A.Compose([A.HorizontalFlip(), normalize]))
    for view in scaled.ordered(), scaled.like(paths):
        assert abs(view[0][0]).max() < 3
    assert abs(ks.predict(model, scaled, augment=ks.augment.RandomFlip()).values).max() < 3


def test_a_transform_must_draw_nothing():
    fixed = A.Compose([A.Resize(20, 25), A.ToFloat()])
    x, y = stream(square(), square()[..., :1], transform=fixed).ordered()[0]
    assert (x.shape, x.max(), y.shape, y.max()) == ((8, 20, 25, 3), 1, (8, 20, 25, 1), 255)
    with pytest.raises(TypeError, match="pass it as `augment`"):
        stream(square(), 0, transform=A.Compose([A.HorizontalFlip()]))
    with pytest.raises(ks.KerasStreamError, match="pass it as `augment`"):
        stream(photo(), 0, transform=[A.Compose([A.RandomCrop(8, 8)])])[0]


@pytest.mark.filterwarnings("ignore:Using lambda")
def test_what_would_be_wrong_is_refused():
    points = np.float32([[17, 15], [3, 4]])
    reflect = A.Pad(30, border_mode=cv2.BORDER_REFLECT_101)
    for transforms, y, roles, message in [
        (MOVES, points, None, "roles"),
        ([A.Normalize(p=0.5)], 0, None, "only some images"),
        ([A.Lambda(image=lambda image, **_: image / np.float32(255))], 0, None, "validation"),
        ([reflect], points, {"y": "keypoints"}, "BORDER_CONSTANT"),
    ]:
        with pytest.raises(ValueError, match=message):
            stream(square(), y, augment=A.Compose(transforms), roles=roles)[0]
    assert (stream(square(), points, augment=A.Compose([A.Blur()]))[0][1] == points).all()


def test_the_library_is_not_imported_for_others(tmp_path):
    code = """
import sys
from keras_stream import augment
augment.Chain(augment.RandomFlip())
assert "albumentations" not in sys.modules
"""
    run_script(tmp_path, code)
