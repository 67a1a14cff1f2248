"""COCO's JSON files, and the reading of any set that is one JSON file."""

import functools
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
from keras_stream.formats.boxes import fiftyone, skeletons
from keras_stream.formats.boxes.annotations import (
    ONLY_BOXES,
    Annotations,
    Wanted,
    as_float32,
    declared_size,
    distinct_names,
)
from keras_stream.media import outlines
from keras_stream.media.boxes import turned_sides
from keras_stream.storage.derived import DerivedFiles, Facts
from keras_stream.storage.local import Storage

# Polygons are most of a file, and parsing their numbers would be most of the time and memory.
_POLYGONS = re.compile(rb'"segmentation"\s*:\s*\[\s*+[\d[][][\s\d.,eE+-]*\]')
_WORTH_KEEPING = 4 << 20
_NO_BOX = (None,) * 4
_NO_POINTS = np.zeros((0, 3), np.float32)


def read(storage: Storage, path: str, wanted: Wanted = ONLY_BOXES) -> tuple[list[str], Annotations]:
    """The file name of each image, in the file's order, and the boxes."""

    def build() -> Facts:
        files, found = parse(storage.read(path), path, wanted)
        return vars(found) | {"files": files, "problems": list(found.problems.items())}

    stamp = storage.stamp(path)
    is_large = stamp[0] > _WORTH_KEEPING
    what = " and ".join(["boxes", "ids", *wanted.words])
    facts = DerivedFiles(storage.identify(path), stamp).facts(what, build) if is_large else build()
    facts["problems"] = dict(facts["problems"])
    return facts.pop("files"), Annotations(**facts)


def parse(content: bytes, path: str, wanted: Wanted = ONLY_BOXES) -> tuple[list[str], Annotations]:
    """As `read`, from the file's bytes."""
    if what := stand_in(content):
        raise DataError(f"{path!r} is {what}.")
    slim = functools.partial(_slim_with_shapes, wanted) if any(wanted) else _slim
    try:
        short = content if wanted.masks else _POLYGONS.sub(b'"segmentation":0', content)
        data = json.loads(short, object_hook=slim)
        if fiftyone.is_one(data):
            return fiftyone.read(data)
        if any(type(it) is not tuple or it[2] is _NO_BOX for it in data.get("annotations") or ()):
            data = json.loads(content, object_hook=slim)  # Their polygons may give the boxes.
        return _of_coco(data)
    except DataError as error:
        raise error.within(f"{path!r} ") from None
    except json.JSONDecodeError as error:
        raise DataError(f"{path!r} is cut short or is no JSON ({error.msg}).") from None
    except UnicodeError as error:
        raise DataError(f"{path!r} is not UTF-8 text, as JSON must be ({error}).") from None
    except RecursionError:
        raise DataError(f"{path!r} is nested too deeply for a file of boxes.") from None
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise DataError(
            f"{path!r} is no COCO file of boxes ({error!r:.200}). It needs `images` with `id` "
            "and `file_name`, `categories` with `id` and `name`, and `annotations` with "
            "`image_id`, `category_id` and a `bbox` of four numbers."
        ) from None


def image_folders(path: str) -> list[str]:
    """Where tools put the images of such a file, as steps from its folder."""
    stem = os.path.splitext(os.path.basename(path))[0]
    splits = dict.fromkeys([stem.rpartition("_")[2], stem])
    named = [
        f"{above}{split}" for above in ("../", "../images/", "", "images/") for split in splits
    ]
    return [*named, "", "images", "data", "../images", ".."]


def _slim(record: dict[str, Any]) -> Any:
    """An annotation as (image id, category id, box, is crowd, has outline). Others stay."""
    if "image_id" not in record or "category_id" not in record:
        return record
    box: Any = record.get("bbox")
    outline = record.get("segmentation")
    has_outline = outline not in (None, [])
    if has_outline and not (box and any(box)):
        box = _around(outline) or (None if box is None else _NO_BOX)
    if box is None and "bbox" not in record:
        return record
    if len(box or ()) != 4:
        box = _NO_BOX
    is_crowd = record.get("iscrowd") not in (0, "0", None)
    attributes = record.get("attributes")
    if isinstance(attributes, dict):
        # CVAT, which gives every shape `occluded`, sets `iscrowd` to say that a shape is a mask.
        if "occluded" in attributes and isinstance(outline, dict):
            is_crowd = False
        if attributes.get("rotation") and box is not _NO_BOX:
            width, height = turned_sides(box[2], box[3], float(attributes["rotation"]))
            box = [box[0] + (box[2] - width) / 2, box[1] + (box[3] - height) / 2, width, height]
    return record["image_id"], record["category_id"], box, is_crowd, has_outline


def _slim_with_shapes(wanted: Wanted, record: dict[str, Any]) -> Any:
    """As `_slim`, followed by the mask, the keypoints, and what is wrong with them."""
    slim = _slim(record)
    if type(slim) is not tuple:
        return slim
    outline, points, problem = b"", _NO_POINTS, ""
    try:
        if wanted.masks and not slim[3] and (given := record.get("segmentation")):
            if isinstance(given, dict):
                outline = outlines.of_runs(given["size"], given["counts"])
            else:
                outline = outlines.of_polygons(given if isinstance(given[0], list) else [given])
        if wanted.keypoints:
            points = skeletons.as_triples(record.get("keypoints") or ())
    except (LookupError, TypeError, ValueError, OverflowError) as error:
        problem = f"its annotation {record.get('id')!r:.50} is unsound ({error!s:.200})"
    return *slim, outline, points, problem


def _around(polygons: Any) -> list[float] | None:
    """The `bbox` of an object that has only its outline."""
    if not isinstance(polygons, list):
        return None
    points = np.hstack(polygons).astype(np.float64).reshape(-1, 2)
    if len(points) < 3 or not np.isfinite(points).all():
        return None
    return [*points.min(axis=0), *np.ptp(points, axis=0)]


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
    names = distinct_names({category["id"]: category["name"] for category in kept})
    return [category["id"] for category in kept], names


def _of_coco(data: Any) -> tuple[list[str], Annotations]:
    images = data["images"]
    listed = data.get("annotations") or []
    if not images:
        raise DataError("lists no images.")
    if odd := [annotation for annotation in listed if type(annotation) is not tuple]:
        raise DataError(f"has annotations without a `bbox` of four numbers: {odd[0]!r:.200}.")
    image_ids, category_ids, boxes, outlined = [], [], [], []
    used, shapes = set(), []
    for image_id, category_id, box, is_crowd, has_outline, *shape in listed:
        used.add(category_id)
        if not is_crowd:
            image_ids.append(image_id)
            category_ids.append(category_id)
            boxes.append(box)
            outlined.append(has_outline)
            if shape:
                shapes.append(shape)
    if listed and not boxes:
        raise DataError(
            "marks all its annotations as crowds, which leaves no objects. Some tools mark every "
            "mask so. If these are single objects, set their `iscrowd` to 0."
        )
    ids, names = _classes(data["categories"], used)
    owners = _numbered(image_ids, _places([image["id"] for image in images], "images"), "images")
    order = owners.argsort(kind="stable")
    corners = np.array(boxes, np.float64).reshape(-1, 4)[order]
    with np.errstate(all="ignore"):
        corners[:, 2:] += corners[:, :2]
    sizes = [declared_size(image.get("height"), image.get("width")) for image in images]
    # Label Studio shows photos upright, but declares the size in which they are stored, and
    # scales its polygons to that.
    info = data.get("info")
    is_label_studio = isinstance(info, dict) and info.get("contributor") == "Label Studio"
    found = Annotations(
        corners=as_float32(corners),
        classes=_numbered(category_ids, _places(ids, "categories"), "categories")[order],
        starts=owners[order].searchsorted(np.arange(len(images) + 1)),
        sizes=np.array(sizes, np.int32),
        class_names=names,
        drawn_upright=is_label_studio or None,
        are_stretched=np.array(outlined, bool)[order] if is_label_studio else None,
        image_ids=[image["id"] for image in images],
        category_ids=dict(zip(names, ids, strict=True)),
    )
    if shapes:
        masks, points, problems = zip(*(shapes[at] for at in order.tolist()), strict=True)
        found.add_shapes(masks, points)
        by_image = zip(owners[order].tolist(), problems, strict=True)
        found.problems = {index: problem for index, problem in by_image if problem}
    skeleton_of = {category["id"]: category.get("keypoints") for category in data["categories"]}
    found.flips = {
        name: skeletons.flip_of_names(skeleton_of[number])
        for name, number in zip(names, ids, strict=True)
        if skeleton_of[number] and isinstance(skeleton_of[number], list)
    }
    return [str(image.get("file_name") or _in_url(image["coco_url"])) for image in images], found


def _in_url(url: str) -> str:
    """The folder and name of an image, from its URL. LVIS gives no `file_name`."""
    return "/".join(url.split("/")[-2:])
