"""YOLO's sets: a description, and a text file of boxes for each image."""

import os
import re
from typing import Any, NamedTuple

from keras_stream._util.checks import some_of
from keras_stream.errors import ArgumentError, DataError
from keras_stream.formats.boxes.annotations import Objects
from keras_stream.storage.split_names import split_of
from keras_stream.storage.text import decode_text

NAME_FILES = ("classes.txt", "obj.names", "_darknet.labels", "../classes.txt", "../obj.names")
# The keys that the format has for them. `split_of` would also take a key such as `train_size`.
_SUBSETS = ("train", "val", "valid", "validation", "test")
_IMAGES = re.compile(r"(.*(?:^|[/\\]))(?:images|JPEGImages)([/\\].*)", re.DOTALL)
_MOST_CLASSES = 1 << 20


class Description(NamedTuple):
    """What Ultralytics's YAML file or Darknet's `obj.data` says."""

    path: str
    subsets: dict[str, list[str]]
    """The folders of images of each subset, or the files that list them."""
    root: str
    names: list[str] | str | None
    """The class names, or the file that lists them."""
    has_keypoints: bool

    def places(self, subset: str) -> list[str]:
        if subset.lower() in _SUBSETS:
            for name, places in self.subsets.items():
                if is_same_subset(name, subset):
                    return places
        raise ArgumentError(
            f"{self.path!r} has no subset {subset!r}. It has {some_of(self.subsets)}."
        )


def is_same_subset(one: str, other: str) -> bool:
    return split_of(one) is not None and split_of(one) == split_of(other)


def _text(content: bytes) -> str:
    """The text of one of a set's files, which YOLO's tools read as UTF-8."""
    try:
        return decode_text(content, None, "utf-8")
    except DataError as error:  # Its fix is `encoding`, which a set of boxes does not take.
        raise ValueError(error.problem.rstrip(".")) from None


def describe(content: bytes, path: str) -> Description:
    import yaml

    try:
        text = _text(content)
        if path.lower().endswith(".data"):
            facts: Any = dict(re.findall(r"^\s*(\w+)\s*=\s*(.*?)\s*$", text, re.MULTILINE))
        else:  # This loader makes only text, so that a class may be called "no" or "007".
            facts = yaml.load(text, yaml.BaseLoader)
        names = facts.get("names")
        if isinstance(names, dict):
            numbered = {int(number): name for number, name in names.items()}
            count = min(max(numbered) + 1, _MOST_CLASSES)
            names = [numbered.get(number, str(number)) for number in range(count)]
        known = {}
        for name, places in facts.items():
            if places and name.lower() in _SUBSETS:
                known[name.lower()] = [places] if isinstance(places, str) else places
        entries = [*(names or ()), *(place for places in known.values() for place in places)]
        if not all(isinstance(entry, str) for entry in entries):
            raise ValueError("the names and paths must be plain lists")
    except (yaml.YAMLError, ValueError, AttributeError, RecursionError) as error:
        raise DataError(
            f"{path!r} describes no YOLO set ({' '.join(str(error).split())})."
        ) from None
    return Description(path, known, str(facts.get("path") or ""), names, "kpt_shape" in facts)


def label_files(image: str) -> list[str]:
    """Where the boxes of an image may be: in "labels" in place of "images", or beside it."""
    stem = os.path.splitext(image)[0]
    found = _IMAGES.fullmatch(stem)
    return [f"{found[1]}labels{found[2]}.txt", f"{stem}.txt"] if found else [f"{stem}.txt"]


def parse(content: bytes, path: str, class_count: int | None, has_keypoints: bool) -> Objects:
    """The boxes in one image's text file."""
    corners, classes = [], []
    number = 1
    try:
        for number, line in enumerate(_text(content).splitlines(), 1):  # noqa: B007
            if not line.strip():
                continue
            kind, *values = map(float, line.split()[: 5 if has_keypoints else None])
            if not (kind.is_integer() and 0 <= kind < (class_count or _MOST_CLASSES)):
                raise ValueError(f"{kind:g} is not the number of one of the classes")
            corners.append(_corners(values))
            classes.append(int(kind))
    except ValueError as error:
        return Objects(problem=f"line {number} of {path!r} is no YOLO box ({error})")
    return Objects((0, 0), corners, classes)


def _corners(values: list[float]) -> tuple[float, ...]:
    if len(values) < 4 or len(values) % 2:
        raise ValueError("expected a class and 4 numbers, or a class and the points of a polygon")
    if max(values) >= 2:
        raise ValueError(f"expected shares of the image from 0 to 1, found {max(values):g}")
    if len(values) > 4:
        across, down = values[::2], values[1::2]
        return min(across), min(down), max(across), max(down)
    x, y, width, height = values
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2
