"""Images of rectangles, with their boxes in each format. A class is a colour channel."""

import json

import numpy as np

from tests.support.helpers import save_image

NAMES = ["red", "green", "blue"]


def scenes(count=6, size=None, most=3, seed=0):
    """Each image with its boxes as (left, top, right, bottom, class). The first has none."""
    rng = np.random.default_rng(seed)
    for number in range(count):
        height, width = size or (48 + 8 * (number % 3), 80)
        pixels, boxes = np.zeros((height, width, 3), np.uint8), []
        for kind in sorted(rng.permutation(3)[: number and rng.integers(1, most + 1)].tolist()):
            across, down = rng.integers(10, 20, 2).tolist()
            left, top = int(rng.integers(width - across)), int(rng.integers(height - down))
            pixels[top : top + down, left : left + across, kind] = 255
            boxes.append((left, top, left + across, top + down, kind))
        yield pixels, boxes


def _saved(folder, images, suffix=".png"):
    for number, (pixels, boxes) in enumerate(images):
        options = {"quality": 98, "subsampling": 0} if suffix == ".jpg" else {}
        yield save_image(folder / f"a.{number:04}{suffix}", pixels, **options), pixels.shape, boxes


def coco(folder, images, suffix=".png", edit=None):
    data = {"images": [], "annotations": []}
    data["categories"] = [{"id": 3 * at + 1, "name": name} for at, name in enumerate(NAMES)][::-1]
    for at, (path, (height, width, _), boxes) in enumerate(_saved(folder / "val", images, suffix)):
        data["images"].append({"id": -at, "file_name": path.name, "height": height, "width": width})
        for left, top, right, bottom, kind in boxes:
            box = {"bbox": [left, top, right - left, bottom - top], "segmentation": [[1.5, 2e0]]}
            own = {"id": len(data["annotations"]), "image_id": -at, "category_id": 3 * kind + 1}
            data["annotations"].append(box | own)
    if edit:
        edit(data)
    (folder / "annotations").mkdir(exist_ok=True)
    (folder / "annotations/instances_val.json").write_text(json.dumps(data))
    return folder / "annotations/instances_val.json"


def voc(folder, images):
    (folder / "Annotations").mkdir(parents=True)
    for path, (height, width, _), boxes in _saved(folder / "JPEGImages", images):
        objects = "".join(
            f"<object><name>{NAMES[kind]}</name><bndbox><xmin>{a}</xmin><ymin>{b}</ymin>"
            f"<xmax>{c}</xmax><ymax>{d}</ymax></bndbox></object>"
            for a, b, c, d, kind in boxes
        )
        size = f"<size><width>{width}</width><height>{height}</height></size>"
        text = f"<annotation><filename>old.jpg</filename>{size}{objects}</annotation>"
        (folder / f"Annotations/{path.stem}.xml").write_text(text)
    return folder


def yolo(folder, images):
    (folder / "labels/train").mkdir(parents=True)
    for path, (height, width, _), boxes in _saved(folder / "images/train", images):
        rows = [
            f"{kind} {(a + c) / 2 / width} {(b + d) / 2 / height} {(c - a) / width} "
            f"{(d - b) / height}\r\n"
            for a, b, c, d, kind in boxes
        ]
        if rows:
            (folder / f"labels/train/{path.stem}.txt").write_text("".join(rows))
    text = f"path: /elsewhere/set\ntrain: images/train\nval: images/val\nnames: {NAMES}\n"
    (folder / "data.yaml").write_text(text)
    return folder / "data.yaml"


def records(folder, images):
    import tensorflow as tf

    saved = list(_saved(folder, images))
    with tf.io.TFRecordWriter(str(folder / "a.record")) as writer:
        for path, (height, width, _), boxes in saved:
            features, table = (
                (example := tf.train.Example()).features.feature,
                np.reshape(boxes, (-1, 5)),
            )
            features["image/encoded"].bytes_list.value.append(path.read_bytes())
            for at, name in enumerate(("xmin", "ymin", "xmax", "ymax")):
                shares = table[:, at] / (width, height)[at % 2]
                features[f"image/object/bbox/{name}"].float_list.value.extend(shares)
            kinds = [box[4] for box in boxes]
            features["image/object/class/label"].int64_list.value.extend(
                2 * kind + 1 for kind in kinds
            )
            features["image/object/class/text"].bytes_list.value.extend(
                NAMES[kind].encode() for kind in kinds
            )
            writer.write(example.SerializeToString())
    return folder / "a.record"
