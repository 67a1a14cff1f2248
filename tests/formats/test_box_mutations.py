"""The parsers of boxes meet seeded mutations, and agree with plain readers where both read."""

import json
from xml.dom import minidom

import numpy as np
import pytest
import yaml
from pycocotools.coco import COCO

from keras_stream.formats.boxes import coco, voc, yolo, yolo_rows
from keras_stream.formats.boxes.annotations import Annotations
from tests.support.mutations import compare, mutations, ours

pytestmark = pytest.mark.filterwarnings("ignore::keras_stream.KerasStreamWarning")


def checked(found):
    """Whatever passes the check is a box with an area, of a known class."""
    found.check(str, None, tolerant=False)
    assert (found.corners[:, 2:] > found.corners[:, :2]).all()
    assert np.isfinite(found.corners).all()
    assert set(found.classes.tolist()) <= set(range(len(found.class_names)))
    return found


def test_coco_agrees_with_pycocotools():
    boxes = [
        {"id": n, "image_id": 1 + n % 2, "category_id": 3, "bbox": [n, 2.5, 10, 20]}
        | {"segmentation": [[1, 2, 3, 4, 5, 6e0]], "iscrowd": int(n == 2)}
        for n in range(3)
    ]
    images = [{"id": n, "file_name": f"{n}.jpg", "height": 50, "width": 60} for n in (1, 2)]
    content = {"images": images, "annotations": boxes, "categories": [{"id": 3, "name": "a"}]}

    def by_us(data):
        files, found = coco.parse(data, "a.json")
        corners = [found.corners[found.span(at)].tolist() for at in range(len(files))]
        checked(found)
        return files, corners

    def by_pycocotools(data):
        oracle = COCO()
        oracle.dataset = json.loads(data)
        oracle.createIndex()
        listed = (oracle.imgToAnns[image] for image in oracle.imgs)
        kept = ([it["bbox"] for it in own if not it.get("iscrowd")] for own in listed)
        corners = [
            np.float32([[x, y, x + w, y + h] for x, y, w, h in own]).tolist() for own in kept
        ]
        return [image["file_name"] for image in oracle.imgs.values()], corners

    compare(mutations([json.dumps(content).encode()], 2000), by_us, by_pycocotools)


def test_other_json_gives_boxes_or_our_errors():
    found = {"label": 0, "bounding_box": [0.1, 0.2, 0.3, 0.4], "attributes": {"iscrowd": 0}}
    fiftyone = {"classes": ["a"], "labels": {"x": [found, found | {"label": "b"}], "y": None}}
    shape = {"image_id": 1, "category_id": 1, "attributes": {"occluded": False, "rotation": 30}}
    outlined = {
        "images": [{"id": 1, "file_name": "a"}],
        "categories": [{"id": 1, "name": "a"}],
        "annotations": [shape | {"segmentation": [[10, 20, 30, 20, 30, 40]]}],
    }
    inputs = mutations([json.dumps(it).encode() for it in (fiftyone, outlined)], 2000)
    taken = [ours(lambda data: checked(coco.parse(data, "a.json")[1]), data) for data in inputs]
    assert None not in taken[:2]
    notes = b'{"categories": [{"id": 0, "name": "a"}, {"id": 2, "name": "b"}]}'
    noted = [ours(yolo.noted_names, data, "notes.json") for data in mutations([notes], 500)]
    assert noted[0] == {0: "a", 2: "b"}


def test_voc_agrees_with_minidom():
    tags = ("xmin", "ymin", "xmax", "ymax")
    corners = "".join(f"<{tag}>{10 + 10 * at}.5</{tag}>" for at, tag in enumerate(tags))
    things = "".join(f"<object><name>{it}</name><bndbox>{corners}</bndbox></object>" for it in "aé")
    text = f"<annotation><size><width>640</width><height>480</height></size>{things}</annotation>"
    originals = [text.encode(), f'<?xml version="1.0" encoding="latin1"?>{text}'.encode("latin1")]

    def by_us(data):
        objects = voc.parse(data, "a.xml")[1]
        checked(Annotations.of([objects], None))
        return objects.classes, objects.corners

    def by_minidom(data):
        def inside(element, tag):
            return element.getElementsByTagName(tag)[0].firstChild.data.strip()

        found = minidom.parseString(data).getElementsByTagName("object")
        boxes = [[float(inside(element, tag)) for tag in tags] for element in found]
        return [inside(element, "name") for element in found], boxes

    compare(mutations(originals, 2000), by_us, by_minidom)


def test_yolo_rows_agree_with_numpy():
    def by_us(data):
        form, _ = yolo_rows.find_form([data], "set")
        objects = yolo_rows.parse(data, "a.txt", range(3), form)
        checked(Annotations.of([objects], list("abc"), is_relative=True))
        return objects.classes, [list(box) for box in objects.corners]

    def by_numpy(data):
        rows = np.array([line.split() for line in data.decode().splitlines()], float)
        kinds, x, y, width, height = rows.T
        corners = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
        return kinds.tolist(), np.transpose(corners).tolist()

    originals = [
        b"0 0.5 0.5 0.25 0.125\n2 0.3 0.4 0.1 0.2\r\n",
        b"1 .4 .3 .6 .3 .6 .7 .4 .7\n",
        b"1 .5 .5 .2 .4 .45 .4 -1 -1\n0 .5 .5 .2 .4 .45 .4 .5 .6",
    ]
    compare(mutations(originals, 2000), by_us, by_numpy)


def test_yolo_descriptions_agree_with_pyyaml():
    def by_pyyaml(data):
        names = yaml.safe_load(data)["names"]
        return names if isinstance(names, list) and {*map(type, names)} == {str} else None

    originals = [
        b"path: ../set\ntrain: [a, b]\nval: c\nnames: [cat, dog]\nkpt_shape: [5, 3]",
        b"train: &a x\nval: *a\nnc: 2\nnames:\n  0: cat\n  1: dog\n",
    ]
    compare(mutations(originals, 600), lambda it: yolo.describe(it, "a.yaml").names, by_pyyaml)
    darknet = b"classes = 3 # optional\ntrain = train.txt\nnames = obj.names\n"
    described = [ours(yolo.describe, data, "obj.data") for data in mutations([darknet], 500)]
    assert described[0][1:5] == ({"train": ["train.txt"]}, "", "obj.names", 3)
