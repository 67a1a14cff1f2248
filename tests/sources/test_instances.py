"""Instance masks and keypoints, against pycocotools and the pixels themselves."""

import json

import keras
import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_masks

import keras_stream as ks
from keras_stream.errors import ArgumentError, DataError
from keras_stream.media import outlines
from tests.support.helpers import ORDERED

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")
A = ks.augment
NAMES = ["red", "green", "blue"]
POINTS = ["nose", "left_eye", "right_eye"]
HEIGHT, WIDTH = 48, 72
BOTH = {"masks": True, "keypoints": True}


def detection(*arguments, **options):
    return ks.DetectionSequence(*arguments, **{**ORDERED, "seed": 0, **options})


def runs_of(mask):
    changes = np.flatnonzero(np.diff(mask.ravel("F"), prepend=0))
    return np.diff(changes, prepend=0, append=mask.size).tolist()


def write(folder, orientation=1, points=POINTS):
    """Image n has n % 4 triangles, each in the colour of its class and with a face in it."""
    (folder / "images").mkdir(parents=True)
    (folder / "labels").mkdir()
    images, objects = [], []
    for number in range(6):
        pixels, rows = np.zeros((HEIGHT, WIDTH, 3), np.uint8), []
        for kind in range(number % 4):
            x, y = 2 + 23 * kind, 3 + 2 * number + 4 * kind
            polygon = [x, y, x + 21, y, x, y + 24]
            runs = coco_masks.frPyObjects([polygon], HEIGHT, WIDTH)[0]
            mask = coco_masks.decode(runs)
            pixels[..., kind] = 255 * mask
            forms = [
                [polygon],
                runs | {"counts": runs["counts"].decode()},
                runs | {"counts": runs_of(mask)},
            ]
            face = [x + 6, y + 9, 2, x + 10, y + 4, 2, x + 4, y + 4, 1]
            ids = {"id": len(objects) + 1, "image_id": number + 50, "category_id": 10 * kind + 5}
            shapes = {"segmentation": forms[(number + kind) % 3], "keypoints": face}
            objects.append(ids | shapes | {"bbox": [x, y, 21, 24]})
            rows.append([kind, *np.divide(polygon, [WIDTH, HEIGHT] * 3)])
        exif = Image.Exif()
        exif[274] = orientation
        Image.fromarray(pixels).save(folder / f"images/{number}.png", exif=exif)
        (folder / f"labels/{number}.txt").write_text(
            "\n".join(" ".join(map(str, row)) for row in rows)
        )
        images.append(
            {"id": number + 50, "file_name": f"{number}.png", "height": HEIGHT, "width": WIDTH}
        )
    kinds = [
        {"id": 10 * at + 5, "name": name, "keypoints": points} for at, name in enumerate(NAMES)
    ]
    data = {"images": images, "annotations": objects[::-1], "categories": kinds}
    (folder / "set.json").write_text(json.dumps(data))
    return folder / "set.json"


def edit(path, change):
    data = json.loads(path.read_text())
    change(data)
    path.write_text(json.dumps(data))


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("instances"))


def check(seq, exact=False):
    """Each mask covers its colour, and each face lies on it the right way round."""
    count = 0
    for x, y in seq:
        for name in y.keys() - {"labels"}:
            assert y[name].shape[:2] == y["labels"].shape
            assert not y[name][y["labels"] < 0].any()
        for row, place in np.argwhere(y["labels"] >= 0):
            colour = x[row, ..., NAMES.index(seq.class_names[y["labels"][row, place]])]
            if "masks" in y:
                mask = y["masks"][row, place]
                assert mask.dtype == np.uint8
                wrong = (mask != (colour > 127)).sum()
                assert wrong <= (0 if exact else 12 + 0.12 * mask.sum())
            if "keypoints" in y:
                face = y["keypoints"][row, place]
                across, down = face[face[:, 2] > 0, :2].round().astype(int).T
                assert (colour[down, across] > 127).all()
                (ax, ay), (bx, by) = face[1:, :2] - face[0, :2]
                assert ax * by < ay * bx
            count += 1
    assert count


def test_polygons_and_runs_have_the_pixels_of_pycocotools():
    rng = np.random.default_rng(0)
    for _ in range(150):
        polygons = [rng.uniform(-5, 60, 2 * rng.integers(3, 9)).round(2).tolist() for _ in range(2)]
        runs = coco_masks.merge(coco_masks.frPyObjects(polygons, 40, 55))
        expected = coco_masks.decode(runs)
        for outline, slack in (
            (outlines.of_polygons(polygons), 0),
            (outlines.of_runs((40, 55), runs["counts"].decode()), 0),
            (outlines.of_pixels(expected), 0),
        ):
            drawn = np.zeros((40, 55), np.uint8)
            outlines.draw(
                np.frombuffer(outline, np.uint8), (40, 55), np.ones(2), np.eye(2, 3), drawn
            )
            assert (drawn != expected).sum() <= slack


def test_coco_on_workers(path):
    with detection(path, None, None, workers=1, **BOTH) as seq:
        check(seq, exact=True)
        assert seq[0][1]["keypoints"][1, 0].tolist() == [[8, 14, 2], [12, 9, 2], [6, 9, 1]]


@pytest.mark.parametrize(
    "options",
    [
        {"image_size": (96, 100)},
        {"image_size": 100, "pad_to_aspect_ratio": True},
        {"image_size": (90, 30), "crop_to_aspect_ratio": True},
        {"augment": [A.RandomCrop((40, 24)), A.RandomFlip("horizontal_and_vertical")]},
        {
            "augment": [
                A.RandomFlip(p=1, swap=[(1, 2)]),
                A.RandomCrop(48, padding=8),
                A.RandomRotate90(),
            ]
        },
        {"augment": [lambda x, y: (x, y), A.RandomAffine(degrees=30), A.RandomFlip()]},
        pytest.param(
            {"batch_augment": keras.layers.RandomFlip("horizontal", seed=1)}, marks=pytest.mark.long
        ),
        pytest.param(
            {"batch_transform": keras.layers.CenterCrop(48, 20), "batch_size": 1},
            marks=pytest.mark.long,
        ),
    ],
)
def test_they_follow_the_image(path, options):
    check(detection(path, **{"image_size": (HEIGHT, WIDTH), "shuffle": True, **options}, **BOTH))


def test_they_follow_albumentations(path):
    library = pytest.importorskip("albumentations")
    steps = library.Compose([library.RandomCrop(48, 24), library.HorizontalFlip()])
    check(detection(path, None, None, augment=steps, shuffle=True, **BOTH), exact=True)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
def test_they_follow_exif(tmp_path, orientation):
    check(detection(write(tmp_path, orientation), None, None, **BOTH))


def test_yolo(tmp_path):
    write(tmp_path)
    yaml = tmp_path / "data.yaml"
    yaml.write_text(f"train: images\nnames: {NAMES}\n")
    check(detection(yaml, None, None, masks=True), exact=True)
    with pytest.raises(DataError, match="kpt_shape"):
        detection(yaml, keypoints=True)
    for file in (tmp_path / "labels").iterdir():
        file.write_text("0 0.5 0.5 0.5 0.5 0.25 0.5 0.5 0.25 0 0")
    yaml.write_text(yaml.read_text() + "kpt_shape: [3, 2]\nflip_idx: [0, 2, 1]")
    seq = detection(yaml, None, None, keypoints=True, augment=A.RandomFlip(p=1), shuffle=True)
    assert seq[0][1]["keypoints"][0, 0].tolist() == [[53, 24, 2], [0, 0, 0], [35, 12, 2]]
    with pytest.raises(DataError, match="needs masks"):
        detection(yaml, masks=True)


def test_cache_like_concat_pack_and_preprocessor(path, tmp_path):
    seq = detection(path, None, (96, 144), cache=str(tmp_path / "cache"), batch_size=1, **BOTH)
    for view in (seq, seq, seq.like(path), ks.concat([seq, seq.like(path)])):
        check(view)
    np.testing.assert_array_equal(
        seq.preprocessor().batch([path.parent / "images/0.png"]), seq[0][0]
    )
    ks.pack(seq, tmp_path / "shards", workers=0, verbose=False)
    flip = {"augment": A.RandomFlip(p=1), "shuffle": True}
    check(detection(tmp_path / "shards", None, None, **flip, **BOTH), exact=True)
    with pytest.raises(ArgumentError, match="differ"):
        ks.concat([seq, detection(path, None, (96, 144), batch_size=1)])


def test_splits_take_the_files_of_keypoints(tmp_path):
    data = write(tmp_path).read_text()
    (tmp_path / "set.json").unlink()
    (tmp_path / "annotations").mkdir()
    for split in ("train", "val"):
        (tmp_path / f"annotations/person_keypoints_{split}.json").write_text(data)
        (tmp_path / f"annotations/instances_{split}.json").write_text(
            data.replace("keypoints", "_")
        )
    found = ks.DetectionSequence.splits(tmp_path, image_size=None, workers=0, **BOTH)
    check(found["validation"], exact=True)


def test_fit(path):
    def targets(x, y):
        return x, y["masks"].max(axis=1, initial=0)[..., None].astype("float32")

    model = keras.Sequential([keras.Input((24, 24, 3)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    seq = detection(path, None, 24, masks=True, batch_transform=targets)
    x, y = seq[0]
    assert model.evaluate(seq, verbose=0) == pytest.approx(
        np.mean((np.array(model.predict_on_batch(x)) - y) ** 2), rel=1e-3
    )


def test_some_classes(path, tmp_path):
    seq = detection(path, None, None, class_names=["blue", "green"], **BOTH)
    for view in (seq, seq.like(path)):
        assert view[0][1]["labels"].tolist() == [[-1, -1]] * 2 + [[1, -1], [0, 1]] + [[-1, -1]] * 2
        check(view, exact=True)
    with pytest.raises(DataError, match="Did you mean 'green'"):
        detection(path, class_names=["blue", "gren"])
    other = write(tmp_path)
    edit(other, lambda data: data["categories"][1].update(name="Green"))
    for original in (seq, detection(path)):
        with pytest.raises(DataError, match="'Green'"):
            original.like(other)


def test_some_classes_of_labels_that_are_bare_numbers(tmp_path):
    write(tmp_path / "train"), write(tmp_path / "other")
    (tmp_path / "train/classes.txt").write_text("\n".join(NAMES))
    seq = detection(tmp_path / "train/labels", None, None, class_names=["green"], masks=True)
    check(seq.like(tmp_path / "other/labels"), exact=True)


def test_a_layer_that_keeps_only_the_first_boxes(path):
    most = keras.layers.MaxNumBoundingBoxes(2)
    y = detection(path, None, None, batch_transform=most, **BOTH)[0][1]
    assert y["labels"][3].tolist() == [2, 1, -1]
    assert y["masks"][3].any(axis=(1, 2)).tolist() == [True, True, False]
    assert y["keypoints"][3].any(axis=(1, 2)).tolist() == [True, True, False]


def test_a_set_without_objects_has_the_same_shapes(path, tmp_path):
    empty = write(tmp_path)
    edit(empty, lambda data: data.pop("annotations"))
    y = detection(path, None, 16, **BOTH).like(empty)[0][1]
    assert (y["masks"].shape, y["keypoints"].shape) == ((6, 3, 16, 16), (6, 3, 3, 3))


@pytest.mark.parametrize(
    "mixing", [A.MixUp, pytest.param(keras.layers.CutMix, marks=pytest.mark.long)]
)
def test_mixing_is_refused(path, mixing):
    with pytest.raises(ks.KerasStreamError, match="cannot mix"):
        detection(path, None, 32, batch_augment=mixing(), shuffle=True, masks=True)[0]


def test_refusals(path, tmp_path):
    def drops_boxes(x, y):
        return x, y | {"boxes": y["boxes"][:1], "labels": y["labels"][:1]}

    with pytest.raises(ks.KerasStreamError, match="same objects in all parts"):
        detection(path, None, 32, transform=drops_boxes, **BOTH)[0]
    unnamed = write(tmp_path, points=["1", "2", "3"])
    flip = {"augment": A.RandomFlip(p=1), "shuffle": True, "keypoints": True}
    with pytest.raises(ks.KerasStreamError, match="flip_idx"):
        detection(unnamed, None, None, **flip)[0]
    check(detection(unnamed, None, None, flip_idx=[0, 2, 1], **flip))
    for wrong in ([1, 2, 0], [1, 0]):
        with pytest.raises(ArgumentError, match="flip_idx"):
            detection(unnamed, flip_idx=wrong, **flip)
    for outline in ([], [[1, 2, 3]], {"size": [48, 72], "counts": [1, 2]}):
        edit(unnamed, lambda data, it=outline: data["annotations"][0].update(segmentation=it))
        with pytest.raises(DataError, match=r"5\.png.*(no mask|unsound)"):
            detection(unnamed, masks=True)
