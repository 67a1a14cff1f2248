"""Predicted boxes go back to their files: the true ones must score 1.0 with pycocotools."""

import itertools
import json
import pickle

import keras
import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import keras_stream as ks
from keras_stream.errors import ArgumentError
from keras_stream.parts import BoxRole
from tests.support import shapes
from tests.support.helpers import ORDERED

A = ks.augment
SIZINGS = [
    {"image_size": (20, 31)},
    {"image_size": 21, "pad_to_aspect_ratio": True},
    {"image_size": (200, 130), "pad_to_aspect_ratio": True, "transform": lambda x, y: (x / 255, y)},
    {"image_size": 40, "crop_to_aspect_ratio": True, "batch_transform": keras.layers.Rescaling(2)},
    {"image_size": None, "pad_to_largest": True},
    {"image_size": None, "shorter_side": 33, "batch_size": 1},
    {"image_size": None, "transform": [A.Resize(shorter_side=50), A.CenterCrop(48)]},
    {"image_size": None, "augment": [A.RandomResizedCrop(32, scale=(0.9, 1)), A.RandomFlip()]},
    {"image_size": 32, "exif_transpose": False},
]


def detection(*arguments, **options):
    return ks.DetectionSequence(*arguments, **{**ORDERED, "seed": 0, **options})


class Blind(keras.Model):
    def call(self, x):
        return x[:, 0, 0]

    def predict_on_batch(self, x):  # Nothing is compiled for all the sizes.
        return np.zeros((len(x), 1))


def predict(seq, model=None, **options):
    return ks.predict(model or Blind(), seq, verbose=False, **options)


def write(folder, upright=False):
    """A photo for each EXIF orientation, with two boxes near its middle."""
    images, objects = [], []
    for turn, suffix in itertools.product(range(1, 9), ("jpg", "png")):
        height, width, name = 91 + turn, 125 - turn, f"{turn}.{suffix}"
        exif = Image.Exif()
        exif[274] = turn
        Image.new("RGB", (width, height), "grey").save(
            folder / name, exif=exif, progressive=turn == 6
        )
        if upright and turn > 4:
            height, width = width, height
        image = {"id": 900 - 7 * len(images), "file_name": name, "height": height, "width": width}
        images.append(image)
        for category, box in ((18, [30 + turn, 32, 6, 9.5]), (3, [50, 40 + turn, 17, 21])):
            ids = {"id": len(objects) + 1, "image_id": image["id"], "category_id": category}
            objects.append(ids | {"bbox": box, "area": box[2] * box[3], "iscrowd": 0})
    categories = [{"id": 18, "name": "dog"}, {"id": 3, "name": "car"}]
    data = {"info": {}, "images": images, "annotations": objects, "categories": categories}
    (folder / "set.json").write_text(json.dumps(data))
    return folder / "set.json"


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    return [write(tmp_path_factory.mktemp("turned"), upright) for upright in (False, True)]


def true_boxes(seq):
    batches = [y for _, y in seq.ordered()]
    boxes, labels = (np.concatenate([y[name] for y in batches]) for name in ("boxes", "labels"))
    return boxes, labels, np.ones(labels.shape)


def mean_ap(data, detections, **params):
    truth = COCO()
    truth.dataset = json.loads(json.dumps(data))
    truth.createIndex()
    scorer = COCOeval(truth, truth.loadRes(json.loads(json.dumps(detections))), "bbox")
    vars(scorer.params).update(params, areaRng=[[0, 1e10]], areaRngLbl=["all"], maxDets=[100])
    scorer.evaluate()
    scorer.accumulate()
    precision = scorer.eval["precision"]
    return round(precision[precision > -1].mean(), 9)


@pytest.mark.parametrize("upright", [0, 1])
@pytest.mark.parametrize("case", range(len(SIZINGS)))
def test_true_boxes_score_one(paths, case, upright):
    role = list(BoxRole)[(case + 4 * upright) % len(BoxRole)].value
    seq = detection(paths[upright], bounding_box_format=role, **SIZINGS[case])
    result, data = predict(seq), json.loads(paths[upright].read_text())
    boxes, labels, scores = true_boxes(seq)
    detections = result.to_coco(boxes, labels, scores)
    assert mean_ap(data, detections) == mean_ap(result.coco_truth(), detections) == 1
    expected = [it["bbox"] for it in data["annotations"]]
    np.testing.assert_allclose([it["bbox"] for it in detections], expected, atol=0.01)
    in_pixels = role.removeprefix("rel_")
    found = keras.utils.bounding_boxes.convert_format(result.to_original(boxes), in_pixels, "xywh")
    np.testing.assert_allclose(
        keras.ops.convert_to_numpy(found).reshape(-1, 4), expected, atol=0.01
    )


@pytest.mark.parametrize("has_boxes", [True, False])
def test_a_crop_that_hides_objects_is_told(paths, has_boxes):
    options = {"image_size": None, "augment": A.RandomCrop(20)}
    files = sorted(paths[0].parent.glob("*.png"))
    seq = (
        detection(paths[0], **options)
        if has_boxes
        else ks.ImageListSequence(files, **ORDERED, **options)
    )
    boxes, ones = np.tile([1, 1, 9, 9], (seq.num_samples, 1)), np.ones(seq.num_samples)
    with pytest.warns(ks.KerasStreamWarning, match=rf"crop of {len(ones)} of the {len(ones)}"):
        predict(seq).to_coco(boxes, ones, ones, bounding_box_format="xyxy")
    whole = seq.with_options(augment=None, image_size=32, pad_to_aspect_ratio=True)
    assert predict(whole).to_coco(boxes, ones, ones, bounding_box_format="xyxy")


def test_label_studio_scales_its_polygons_to_the_stored_size(tmp_path):
    path = write(tmp_path)
    data = json.loads(path.read_text())
    data["info"]["contributor"] = "Label Studio"
    for it in data["annotations"]:
        x, y, width, height = it["bbox"]
        it["segmentation"] = [[x, y, x + width, y, x + width, y + height, x, y + height]]
    path.write_text(json.dumps(data))
    seq = detection(path, None, 100, masks=True)
    boxes, labels, scores = true_boxes(seq)
    assert mean_ap(data, predict(seq).to_coco(boxes, labels, scores)) == 1
    for box, mask in zip(boxes[:, 1], seq[0][1]["masks"][:, 1], strict=True):
        down, across = np.nonzero(mask)
        around = across.min(), down.min(), across.max() + 1, down.max() + 1
        np.testing.assert_allclose(around, box, atol=0.7)


def test_labels_have_the_numbers_of_training(paths):
    model = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    flat = {"batch_transform": lambda x, y: (x, np.zeros((len(x), 8, 8, 1), "float32"))}
    model.fit(detection(paths[0], None, 8, class_names=["dog", "car"], **flat), verbose=0)
    result = predict(detection(paths[0], None, 8), model)
    detections = result.to_coco(np.tile([1, 1, 4, 4], (16, 1)), np.zeros(16), np.ones(16))
    assert {it["category_id"] for it in detections} == {18}


def test_albumentations_is_undone(paths):
    library = pytest.importorskip("albumentations")
    steps = [library.HorizontalFlip(p=1), library.LongestMaxSize(50), library.PadIfNeeded(64, 64)]
    seq = detection(paths[0], None, None, transform=library.Compose([*steps, library.Normalize()]))
    assert mean_ap(json.loads(paths[0].read_text()), predict(seq).to_coco(*true_boxes(seq))) == 1


@pytest.mark.filterwarnings("ignore::keras_stream.KerasStreamWarning")
def test_views_joins_some_classes_and_skipped_images(tmp_path):
    path = write(tmp_path)
    (tmp_path / "3.png").write_bytes(b"broken")
    seq = detection(path, None, 32, class_names=["dog"], on_error="skip", exif_transpose=False)
    first, second = seq.split(0.5)
    padded = second.with_options(pad_to_aspect_ratio=True)
    for view in (seq, second, ks.concat([padded, first], on_error="skip"), seq.like(path)):
        result = predict(view)
        ids = [image["id"] for image in result.coco_truth()["images"]]
        assert len(ids) == len(result.keys) < 16
        detections = result.to_coco(*true_boxes(view))
        assert mean_ap(json.loads(path.read_text()), detections, imgIds=ids, catIds=[18]) == 1


@pytest.mark.filterwarnings("ignore:No box in .* has the class ids")
@pytest.mark.parametrize("writer", [shapes.voc, shapes.yolo, shapes.records])
def test_sets_without_a_coco_file(tmp_path, writer):
    scenes = list(shapes.scenes(seed=1))
    seq = detection(writer(tmp_path / "set", scenes), None, 25, pad_to_aspect_ratio=True)
    result = predict(seq)
    truth = result.coco_truth()
    expected = [[x, y, right - x, low - y] for _, own in scenes for x, y, right, low, _ in own]
    np.testing.assert_allclose([it["bbox"] for it in truth["annotations"]], expected, atol=0.01)
    assert mean_ap(truth, result.to_coco(*true_boxes(seq))) == 1


def test_the_dict_of_a_detector_and_images_without_annotations(paths):
    class Detector(Blind):
        bounding_box_format = "yxyx"

        def predict_on_batch(self, x):
            one = {
                "boxes": [[0, 0, 16, 8], [1, 1, 2, 2], [-1] * 4],
                "labels": [1, 0, -1],
                "confidence": [0.5, 0.1, -1],
                "num_detections": 1,
            }
            return {name: np.array([value] * len(x)) for name, value in one.items()}

    seq = detection(paths[0], None, 32).like([paths[0].parent / "6.jpg"])
    result = predict(seq, Detector())
    box = [0, 0, 97 / 4, 119 / 2]
    assert result.to_coco() == [{"image_id": 0, "category_id": 18, "bbox": box, "score": 0.5}]
    assert result.to_original()["boxes"][0, ::2].tolist() == [[0, 0, 119 / 2, 97 / 4], [-1] * 4]
    with pytest.raises(ArgumentError, match="without annotations"):
        result.coco_truth()
    with pytest.raises(ArgumentError, match="pickled"):
        pickle.loads(pickle.dumps(result)).to_coco()


@pytest.mark.parametrize(
    "options",
    [
        {"transform": lambda x, y: (x[:, ::-1], y)},
        {"transform": lambda x, y: (np.roll(x, 1, axis=0), y)},
        {"transform": lambda x, y: A.Resize(16)(x, y)},
        {"batch_transform": lambda x, y: (x.swapaxes(1, 2), y)},
        pytest.param({"batch_transform": keras.layers.Resizing(16, 16)}, marks=pytest.mark.long),
    ],
)
def test_unknown_movements_are_refused(paths, options):
    result = predict(detection(paths[0], None, 32, **options))
    with pytest.raises(ArgumentError, match="cannot be mapped back"):
        result.to_original(np.ones((16, 1, 4)))


def test_wrong_arguments(paths):
    result, boxes, ones = predict(detection(paths[0], None, 32)), np.ones((16, 4)), np.ones(16)
    for arguments, message in (
        ((boxes[:3], ones, ones), "a row for each"),
        ((boxes[:, :3], ones, ones), "four numbers"),
        ((boxes, ones * 18, ones), "numbers of the 2 classes"),
        ((boxes, boxes, ones), "one label and one score"),
        ((boxes,), "needs `boxes`, `labels` and `scores`"),
    ):
        with pytest.raises(ArgumentError, match=message):
            result.to_coco(*arguments)
