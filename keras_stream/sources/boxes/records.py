"""The records of TensorFlow's Object Detection API."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.progress import progress_bar
from keras_stream._util.trees import Array
from keras_stream.columns.tables.cells import ColumnRequest
from keras_stream.errors import DataError, warn
from keras_stream.formats.boxes.annotations import (
    MOST_CLASSES,
    ONLY_BOXES,
    Annotations,
    Objects,
    Wanted,
)
from keras_stream.formats.boxes.skeletons import as_triples
from keras_stream.formats.tfrecord.columns import RecordColumns
from keras_stream.formats.tfrecord.feature import Feature
from keras_stream.formats.tfrecord.shard_set import ShardSet
from keras_stream.formats.tfrecord.store import RecordStore
from keras_stream.media.image.decoding import decode_file
from keras_stream.media.image.options import ImageOptions
from keras_stream.media.outlines import of_pixels
from keras_stream.storage.derived import Facts

IMAGE = "image/encoded"
CORNERS = tuple(f"image/object/bbox/{side}" for side in ("xmin", "ymin", "xmax", "ymax"))
ID, NAME, _CROWD = "image/object/class/label", "image/object/class/text", "image/object/is_crowd"
SIZE = ("image/height", "image/width")
NOT_TURNED = "image/object/bbox/without_exif"
"""`pack` writes it where the boxes are those of the stored pixels, and not of the upright image."""
MASKS = "image/object/mask"
"""A PNG file for each object."""
KEYPOINTS = tuple(f"image/object/keypoint/{name}" for name in ("x", "y", "visibility"))
FLIP = "image/object/keypoint/flip_idx"
"""`pack` writes it where the partners of the keypoints in a mirror image are known."""
_KEYPOINT_TYPES = {
    **dict.fromkeys(KEYPOINTS[:2], Feature("float32", (None,))),
    **dict.fromkeys((KEYPOINTS[2], FLIP), Feature("int64", (None,))),
}
_TYPES = {
    **dict.fromkeys(CORNERS, Feature("float32", (None,))),
    **dict.fromkeys((ID, _CROWD, *SIZE), Feature("int64", (None,))),
    NAME: Feature("string", (None,), "text"),
}


def has_boxes(opened: ShardSet) -> bool:
    return {IMAGE, *CORNERS} <= {*opened.catalog.names}


def read(
    opened: ShardSet, class_names: list[str] | None, verbose: bool, wanted: Wanted = ONLY_BOXES
) -> Annotations:
    """The boxes of all records. It takes one pass over them, whose result is kept."""
    names, shards = opened.catalog.names, opened.shards
    lacking = [name for name in (IMAGE, *CORNERS) if name not in names]
    if ID not in names and NAME not in names:
        lacking.append(ID)
    if lacking:
        raise DataError(
            f"{shards.paths[0]!r} has no features {some_of(lacking)}, which records of the Object "
            f"Detection API have. It has {some_of(names, limit=20)}."
        )
    what = " and ".join(["boxes", "ids", *wanted.words])
    facts = opened.copies.facts(what, lambda: _scan(opened, verbose, wanted))
    flip: Any = facts.pop("flip", [])
    facts["problems"] = dict(facts["problems"])
    is_named, lacking_ids = facts.pop("is_named"), facts.pop("lacking_ids")
    found = Annotations(**facts)
    found.usually_upright = ID in opened.class_names  # `pack` has written them.
    found.drawn_upright = False if NOT_TURNED in names else None
    if stored := opened.class_names.get(ID):
        if not is_named:
            found.class_names = stored[1 : len(found.class_names) + 1]
        found.renumber(stored[1:])
    elif lacking_ids and not class_names:
        warn(
            f"No box in {shards.paths[0]!r} or the other shards has the class ids "
            f"{some_of(lacking_ids)}. Classes are numbered without gaps, so a set that has those "
            "gets other numbers. Pass the same `class_names` to both."
        )
    elif class_names and not is_named:
        if len(found.class_names) > len(class_names):
            raise DataError(
                f"The class ids run from 1 to {len(found.class_names)}, but `class_names` has "
                f"{len(class_names)} names."
            )
        found.class_names = class_names
    found.flips = dict.fromkeys(found.class_names, flip)
    return found


def _objects(
    store: RecordStore, verbose: bool, masks: bool, flips: set[tuple[int, ...]]
) -> Iterator[Objects]:
    """What each record says. It adds the `FLIP` of each to `flips`."""
    reader = store.reader
    with progress_bar("Reading boxes", "records", len(store), verbose) as bar:
        for index in range(len(store)):
            try:
                example = reader.example(index)
                values = {name: reader.decode(index, example, name) for name in store.columns}
                flips.add(tuple(map(int, values.pop(FLIP, ()))))
                files = example.features.get(MASKS, (0, ()))[1] if masks else None
                yield _of_record(values, files)
            except DataError as error:
                yield Objects(problem=error.problem.rstrip("."))
            bar.update(1)


def _keypoints(values: dict[str, Array], count: int) -> Array:
    """The points of each object. Without visibilities, the API writes NaN for an absent one."""
    across, down = values[KEYPOINTS[0]], values.get(KEYPOINTS[1], np.zeros(0))
    seen = values.get(KEYPOINTS[2], np.full(len(across), 2))
    if not len(across) == len(down) == len(seen) or len(across) % max(count, 1):
        raise DataError(f"its keypoints do not come out even for its {count} objects")
    points = np.column_stack([across, down, seen])
    points[~np.isfinite(points).all(axis=1)] = 0
    return as_triples(points).reshape(count, -1, 3) if count else np.zeros((0, 0, 3))


def _outline(file: Any) -> bytes:
    return of_pixels(decode_file(bytes(file), ImageOptions.max_pixels).pixels[..., 0])


def _of_record(values: dict[str, Array], masks: Sequence[Any] | None) -> Objects:
    count = len(values[CORNERS[0]])
    lists = {
        name: items
        for name, items in values.items()
        if name not in (*SIZE, *KEYPOINTS) and (len(items) or name in CORNERS)
    }
    has_classes = ID in lists or NAME in lists
    if any(len(items) != count for items in lists.values()) or (count and not has_classes):
        lengths = {name: len(items) for name, items in values.items()}
        raise DataError(f"its lists differ in length: {lengths}")
    kept = lists.get(_CROWD, np.zeros(count)) == 0
    corners = np.stack([values[name] for name in CORNERS], axis=1)[kept]
    if (corners >= 2).any():
        raise DataError(f"its boxes must be shares of the image, but have {corners.max():g}")
    ids, names = (lists.get(name, np.full(count, None))[kept].tolist() for name in (ID, NAME))
    height, width = (int(next(iter(values.get(name, ())), 0)) for name in SIZE)
    outlines = []
    if masks is not None:
        outlines = list(map(_outline, masks)) if len(masks) == count else [b""] * count
    return Objects(
        (height, width),
        corners,
        list(zip(ids, names, strict=True)),
        outlines=list(itertools.compress(outlines, kept)),
        keypoints=list(_keypoints(values, count)[kept]) if KEYPOINTS[0] in values else (),
    )


def _scan(opened: ShardSet, verbose: bool, wanted: Wanted) -> Facts:
    present = opened.catalog.names
    types = _TYPES | _KEYPOINT_TYPES if wanted.keypoints else _TYPES
    features = {name: feature for name, feature in types.items() if name in present}
    columns = RecordColumns(opened, features)
    forms = columns.forms(dict.fromkeys(features, ColumnRequest()), {})
    store = columns.store({name: ColumnRequest(form) for name, form in forms.items()})
    flips: set[tuple[int, ...]] = set()
    images = list(_objects(store, verbose, wanted.masks, flips))
    pairs = {pair for image in images for pair in image.classes}
    if by_name := any(number is None for number, _ in pairs):
        names, numbers = None, {pair: str(pair[1]) for pair in pairs}
    else:
        names, numbers = _numbering(pairs)
    renamed = (
        image._replace(classes=[numbers[pair] for pair in image.classes]) for image in images
    )
    facts = vars(Annotations.of(renamed, names, is_relative=True))
    is_named = by_name or any(name for _, name in pairs)
    ids = {number for number, _ in pairs} if is_named and not by_name else set()
    possible = range(1, min(max(ids, default=0), MOST_CLASSES))
    lacking = [number for number in possible if number not in ids]
    problems = list(facts["problems"].items())
    facts["flip"] = list(flips.pop()) if len(flips) == 1 else []
    return facts | {"problems": problems, "is_named": is_named, "lacking_ids": lacking[:100]}


def _numbering(pairs: set[tuple[int, str | None]]) -> tuple[list[str], dict[Any, Any]]:
    """Names go in the order of their ids. Without names, a class is its id less one."""
    named: dict[int, set[str]] = defaultdict(set)
    for number, name in pairs:
        named[number] |= {name} if name else set()
    if doubled := [(number, sorted(own)) for number, own in named.items() if len(own) > 1]:
        raise DataError(f"Some class ids have several names: {some_of(doubled)}.")
    if any(named.values()):
        by_id = {number: min(named[number], default=str(number)) for number in sorted(named)}
        names = list(dict.fromkeys(by_id.values()))
        return names, {pair: names.index(by_id[pair[0]]) for pair in pairs}
    if not 1 <= min(named, default=1) <= max(named, default=1) <= MOST_CLASSES:
        raise DataError(
            f"The records have class ids from {min(named)} to {max(named)} and no names, but the "
            "Object Detection API counts from 1. Read them with TFRecordSequence.",
        )
    names = list(map(str, range(1, max(named, default=0) + 1)))
    return names, {pair: pair[0] - 1 for pair in pairs}
