"""The records of TensorFlow's Object Detection API."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.progress import progress_bar
from keras_stream._util.trees import Array
from keras_stream.data.boxes.annotations import Annotations, Objects
from keras_stream.data.tfrecord.feature import Feature
from keras_stream.data.tfrecord.selection import Selection
from keras_stream.data.tfrecord.shard_set import ShardSet
from keras_stream.data.tfrecord.source import RecordSource
from keras_stream.errors import DataError, warn
from keras_stream.source import Reading
from keras_stream.storage.copies import Copies, Facts

IMAGE = "image/encoded"
CORNERS = tuple(f"image/object/bbox/{it}" for it in ("xmin", "ymin", "xmax", "ymax"))
ID, NAME, _CROWD = "image/object/class/label", "image/object/class/text", "image/object/is_crowd"
SIZE = ("image/height", "image/width")
_TYPES = {
    **dict.fromkeys(CORNERS, Feature("float32", (None,))),
    **dict.fromkeys((ID, _CROWD, *SIZE), Feature("int64", (None,))),
    NAME: Feature("string", (None,), "text"),
}
_MOST_CLASSES = 1 << 20


def has_boxes(opened: ShardSet) -> bool:
    return {IMAGE, *CORNERS} <= {*opened.catalog.names}


def read(opened: ShardSet, class_names: list[str] | None, verbose: bool) -> Annotations:
    """It takes one pass over the records, whose result is kept."""
    names, shards = opened.catalog.names, opened.shards
    if lacking := [it for it in (IMAGE, *CORNERS) if it not in names] + [ID] * (
        ID not in names and NAME not in names
    ):
        raise DataError(
            f"{shards.paths[0]!r} has no features {some_of(lacking)}, which records of the Object "
            f"Detection API have. It has {some_of(names, limit=20)}."
        )
    places = list(map(shards.storage.identify, shards.paths))
    copies = Copies(places[0], (places, shards.stamps), among=places)
    facts = copies.facts("boxes and ids", lambda: _scan(opened, verbose))
    facts["problems"] = dict(facts["problems"])
    is_named, lacking_ids = facts.pop("is_named"), facts.pop("lacking_ids")
    found = Annotations(**facts)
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
    return found


def _objects(source: RecordSource, verbose: bool) -> Iterator[Objects]:
    with progress_bar("Reading boxes", "records", len(source), verbose) as bar:
        for index in range(len(source)):
            try:
                yield _of_record(source.load(index, Reading()))
            except DataError as error:
                yield Objects(problem=error.problem.rstrip("."))
            bar.update(1)


def _of_record(values: dict[str, Array]) -> Objects:
    count = len(values[CORNERS[0]])
    lists = {n: it for n, it in values.items() if n not in SIZE and (len(it) or n in CORNERS)}
    if {len(it) for it in lists.values()} != {count} or (count and not lists.keys() & {ID, NAME}):
        raise DataError(f"its lists differ in length: { {n: len(it) for n, it in values.items()} }")
    kept = lists.get(_CROWD, np.zeros(count)) == 0
    corners = np.stack([values[it] for it in CORNERS], axis=1)[kept]
    if (corners >= 2).any():
        raise DataError(f"its boxes must be shares of the image, but have {corners.max():g}")
    ids, names = (lists.get(it, np.full(count, None))[kept].tolist() for it in (ID, NAME))
    size: Any = tuple(int(next(iter(values.get(it, ())), 0)) for it in SIZE)
    return Objects(size, corners, list(zip(ids, names, strict=True)))


def _scan(opened: ShardSet, verbose: bool) -> Facts:
    features = {name: it for name, it in _TYPES.items() if name in opened.catalog.names}
    source = RecordSource(opened, Selection(list(features), features=features), {})
    images = list(_objects(source, verbose))
    pairs = {pair for it in images for pair in it.classes}
    if by_name := any(number is None for number, _ in pairs):
        names, numbers = None, {pair: str(pair[1]) for pair in pairs}
    else:
        names, numbers = _numbering(pairs)
    renamed = (it._replace(classes=[numbers[pair] for pair in it.classes]) for it in images)
    facts = vars(Annotations.of(renamed, names, is_relative=True))
    is_named = by_name or any(name for _, name in pairs)
    ids = {number for number, _ in pairs} if is_named and not by_name else set()
    lacking = [it for it in range(1, min(max(ids, default=0), _MOST_CLASSES)) if it not in ids]
    problems = list(facts["problems"].items())
    return facts | {"problems": problems, "is_named": is_named, "lacking_ids": lacking[:100]}


def _numbering(pairs: set[tuple[int, str | None]]) -> tuple[list[str], dict[Any, Any]]:
    """Names go in the order of their ids. Without names, a class is its id less one."""
    named: dict[int, set[str]] = defaultdict(set)
    for number, name in pairs:
        named[number] |= {name} if name else set()
    if doubled := [(number, sorted(it)) for number, it in named.items() if len(it) > 1]:
        raise DataError(f"Some class ids have several names: {some_of(doubled)}.")
    if any(named.values()):
        by_id = {number: min(named[number], default=str(number)) for number in sorted(named)}
        names = list(dict.fromkeys(by_id.values()))
        return names, {pair: names.index(by_id[pair[0]]) for pair in pairs}
    if not 1 <= min(named, default=1) <= max(named, default=1) <= _MOST_CLASSES:
        raise DataError(
            f"The records have class ids from {min(named)} to {max(named)} and no names, but the "
            "Object Detection API counts from 1. Read them with TFRecordSequence.",
        )
    return list(map(str, range(1, max(named, default=0) + 1))), {it: it[0] - 1 for it in pairs}
