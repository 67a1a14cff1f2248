"""FiftyOne's `labels.json` of detections."""

from typing import Any

from keras_stream.columns.labels.class_names import in_class_order
from keras_stream.errors import DataError
from keras_stream.formats.boxes.annotations import Annotations, Objects, distinct_names

LABELS_FILE = "labels.json"


def is_one(data: Any) -> bool:
    return isinstance(data, dict) and "images" not in data and isinstance(data.get("labels"), dict)


def read(data: dict[str, Any]) -> tuple[list[str], Annotations]:
    """The name of each image, without its extension, and the boxes."""
    if not data["labels"]:
        raise DataError("lists no images.")
    classes = distinct_names(dict(enumerate(data.get("classes") or ())))
    try:
        images = [_objects(detections or [], classes) for detections in data["labels"].values()]
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise DataError(
            f"is no FiftyOne file of detections ({error!r:.200}). Its `labels` need a list for "
            "each image, of objects with a `label` and a `bounding_box` of four numbers."
        ) from None
    # A label that `classes` lacks is written as text, among the numbers of the others.
    names = classes + in_class_order(
        {name for image in images for name in image.classes} - {*classes}
    )
    numbers = {name: number for number, name in enumerate(names)}
    numbered = (
        image._replace(classes=[numbers[name] for name in image.classes]) for image in images
    )
    found = Annotations.of(numbered, names, is_relative=True)
    found.usually_upright = True
    return list(data["labels"]), found


def _objects(detections: list[Any], classes: list[str]) -> Objects:
    corners, names = [], []
    for detection in detections:
        left, top, width, height = box = list(map(float, detection["bounding_box"]))
        if max(box) >= 2:
            return Objects(problem=f"its boxes must be shares of the image, but have {max(box):g}")
        label = detection["label"]
        if not isinstance(label, str):
            if not isinstance(label, int) or (classes and not 0 <= label < len(classes)):
                return Objects(problem=f"the label {label!r:.50} is none of the `classes`")
            label = classes[label] if classes else str(label)
        if not (detection.get("attributes") or {}).get("iscrowd"):
            corners.append((left, top, left + width, top + height))
            names.append(label)
    return Objects((0, 0), corners, names)
