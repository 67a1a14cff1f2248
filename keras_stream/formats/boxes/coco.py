"""COCO's JSON files."""

import json
import os
import re
from collections import Counter
from typing import Any

import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.contents import stand_in
from keras_stream._util.trees import Array
from keras_stream.errors import DataError
from keras_stream.formats.boxes.annotations import Annotations
from keras_stream.media.boxes import turned_sides
from keras_stream.storage.derived import DerivedFiles, Facts
from keras_stream.storage.local import Storage

# Polygons are most of a file, and parsing their numbers would be most of the time and memory.
_POLYGONS = re.compile(rb'"segmentation"\s*:\s*\[[][\s\d.,eE+-]*\]')
_WORTH_KEEPING = 4 << 20


def read(storage: Storage, path: str) -> tuple[list[str], Annotations]:
    """The file name of each image, in the file's order, and the boxes."""

    def parse() -> Facts:
        content = storage.read(path)
        if what := stand_in(content):
            raise DataError(f"{path!r} is {what}.")
        try:
            content = _POLYGONS.sub(b'"":0', content)
            return _facts(json.loads(content, object_hook=_slim))
        except DataError as error:
            raise error.within(f"{path!r} ") from None
        except json.JSONDecodeError as error:
            raise DataError(f"{path!r} is cut short or is no JSON ({error.msg}).") from None
        except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise DataError(
                f"{path!r} is no COCO file of boxes ({error!r:.200}). It needs `images` with `id` "
                "and `file_name`, `categories` with `id` and `name`, and `annotations` with "
                "`image_id`, `category_id` and a `bbox` of four numbers."
            ) from None

    stamp = storage.stamp(path)
    is_large = stamp[0] > _WORTH_KEEPING
    facts = (
        DerivedFiles(storage.identify(path), stamp).facts("coco", parse) if is_large else parse()
    )
    found = Annotations(
        facts["corners"], facts["classes"], facts["starts"], facts["sizes"], facts["names"]
    )
    return facts["files"], found


def image_folders(path: str) -> list[str]:
    """Where tools put the images of such a file, as steps from its folder."""
    stem = os.path.splitext(os.path.basename(path))[0]
    splits = dict.fromkeys([stem.rpartition("_")[2], stem])
    named = [
        f"{above}{split}" for above in ("../", "../images/", "", "images/") for split in splits
    ]
    return [*named, "", "images", "data", "../images", ".."]


def _slim(record: dict[str, Any]) -> Any:
    """An annotation as (image id, category id, box, is crowd). Other objects stay as they are."""
    if "image_id" in record and "bbox" in record:
        is_crowd = record.get("iscrowd") not in (0, "0", None)
        box: Any = record["bbox"] if len(record["bbox"] or ()) == 4 else [None] * 4
        attributes = record.get("attributes")
        if isinstance(attributes, dict) and attributes.get("rotation"):
            width, height = turned_sides(box[2], box[3], float(attributes["rotation"]))
            box = [box[0] + (box[2] - width) / 2, box[1] + (box[3] - height) / 2, width, height]
        return record["image_id"], record["category_id"], box, is_crowd
    return record


def _places(ids: list[Any], what: str) -> dict[Any, int]:
    """The place of each id in the list."""
    if twice := [identifier for identifier, count in Counter(ids).items() if count > 1]:
        raise DataError(f"has several {what} with the ids {some_of(twice)}. Give each its own.")
    return {identifier: place for place, identifier in enumerate(ids)}


def _numbered(ids: list[Any], places: dict[Any, int], what: str) -> Array:
    if unknown := set(ids) - places.keys():
        raise DataError(f"has annotations for {what} that it does not list: {some_of(unknown)}.")
    return np.fromiter(map(places.__getitem__, ids), np.int32, len(ids))


def _classes(categories: list[Any], used: set[Any]) -> tuple[list[Any], list[str]]:
    """The ids and names, without the heading that Roboflow adds as category 0."""
    above = {category.get("supercategory") for category in categories if category["id"] != 0}

    def is_heading(category: Any) -> bool:
        is_top = category.get("supercategory") == "none" and above == {category["name"]}
        return is_top and category["id"] == 0 and 0 not in used

    kept = [category for category in categories if not is_heading(category)]
    kept.sort(key=lambda category: category["id"])
    counts = Counter(category["name"] for category in kept)
    names = []
    for category in kept:
        name = category["name"]
        names.append(f"{name} ({category['id']})" if counts[name] > 1 else str(name))
    return [category["id"] for category in kept], names


def _facts(data: Any) -> Facts:
    images = data["images"]
    listed = data.get("annotations") or []
    if not images:
        raise DataError("lists no images.")
    if odd := [annotation for annotation in listed if type(annotation) is not tuple]:
        raise DataError(f"has annotations without a `bbox` of four numbers: {odd[0]!r:.200}.")
    image_ids, category_ids, boxes = [], [], []
    used = set()
    for image_id, category_id, box, is_crowd in listed:
        used.add(category_id)
        if not is_crowd:
            image_ids.append(image_id)
            category_ids.append(category_id)
            boxes.append(box)
    ids, names = _classes(data["categories"], used)
    owners = _numbered(image_ids, _places([image["id"] for image in images], "images"), "images")
    order = owners.argsort(kind="stable")
    corners = np.array(boxes, np.float64).reshape(-1, 4)[order]
    corners[:, 2:] += corners[:, :2]
    sizes = [(image.get("height") or 0, image.get("width") or 0) for image in images]
    return {
        "files": [str(image.get("file_name") or _in_url(image["coco_url"])) for image in images],
        "names": names,
        "corners": corners.astype(np.float32),
        "classes": _numbered(category_ids, _places(ids, "categories"), "categories")[order],
        "starts": owners[order].searchsorted(np.arange(len(images) + 1)),
        "sizes": np.array(sizes, np.float64).astype(np.int32),
    }


def _in_url(url: str) -> str:
    """The folder and name of an image, from its URL. LVIS gives no `file_name`."""
    return "/".join(url.split("/")[-2:])
