"""What describes a YOLO set: its YAML file or `obj.data`, and the lists of its classes."""

import itertools
import json
import re
from typing import Any, NamedTuple

from keras_stream._util.checks import some_of
from keras_stream.errors import ArgumentError, DataError
from keras_stream.formats.boxes.annotations import MOST_CLASSES
from keras_stream.storage.split_names import split_of
from keras_stream.storage.text import decode_text

DESCRIPTIONS = (".yaml", ".yml", ".data")
NAME_FILES = ("classes.txt", "obj.names", "classes.names", "_darknet.labels")
NOTES_FILE = "notes.json"
"""Label Studio has the numbers of its classes in it."""
# The keys that the format has for them. `split_of` would also take a key such as `train_size`.
_SUBSETS = ("train", "val", "valid", "validation", "test")
_IMAGES = re.compile(r"(.*(?:^|[/\\]))(?:images|JPEGImages)([/\\].*)", re.DOTALL)
_MOST_BYTES = 4 << 20
_MOST_LEVELS = 32
_NOTHING = ("", "~", "null", "Null", "NULL")


class Description(NamedTuple):
    """What Ultralytics's YAML file or Darknet's `obj.data` says."""

    path: str
    subsets: dict[str, list[str]]
    """The folders of images of each subset, or the files that list them."""
    root: str
    names: list[str] | str | None
    """The class names, or the file that lists them."""
    class_count: int | None
    after_box: int
    """How many numbers of keypoints follow each box."""
    point_width: int = 0
    """How many of those numbers each keypoint has."""
    flip_idx: tuple[str, ...] = ()

    @property
    def usual_subset(self) -> str:
        return next(iter(self.subsets)) if len(self.subsets) == 1 else "train"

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


def text_of(content: bytes) -> str:
    """The text of one of a set's files, which YOLO's tools read as UTF-8."""
    try:
        return decode_text(content, None, "utf-8")
    except DataError as error:  # Its fix is `encoding`, which a set of boxes does not take.
        raise ValueError(error.problem.rstrip(".")) from None


def describe(content: bytes, path: str) -> Description:
    import yaml

    try:
        if len(content) > _MOST_BYTES:
            raise ValueError(f"it is larger than the limit of {_MOST_BYTES >> 20} MiB")
        text = text_of(content)
        if path.lower().endswith(".data"):
            pairs = (line.partition(" #")[0].partition("=") for line in text.splitlines())
            facts: Any = {key.strip(): value.strip() for key, _, value in pairs}
            facts["nc"] = facts.get("classes", "")
        elif _bracket_depth(text) > _MOST_LEVELS:  # PyYAML is slow to find that out.
            raise ValueError(f"it is nested deeper than the limit of {_MOST_LEVELS} levels")
        else:  # This loader makes only text, so that a class may be called "no" or "007".
            facts = yaml.load(text, yaml.BaseLoader)
        if not isinstance(facts, dict):
            raise ValueError("it has no keys")
        return _description(path, {key: it for key, it in facts.items() if it not in _NOTHING})
    except RecursionError:
        raise DataError(f"{path!r} is nested too deeply to describe a YOLO set.") from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise DataError(
            f"{path!r} describes no YOLO set ({' '.join(str(error).split()):.300})."
        ) from None


def _bracket_depth(text: str) -> int:
    steps = (1 if bracket in "[{" else -1 for bracket in re.findall(r"[][{}]", text))
    return max(itertools.accumulate(steps), default=0)


def _description(path: str, facts: dict[str, Any]) -> Description:
    def texts(key: str, value: Any) -> list[str]:
        """Aliases can make a nested list of any size, so none is ever walked or printed."""
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in items):
            raise ValueError(
                f"`{key}` must be text or a plain list, with no nested lists or aliases"
            )
        if sum(map(len, items)) > _MOST_BYTES:
            raise ValueError(
                f"aliases make `{key}` larger than the limit of {_MOST_BYTES >> 20} MiB"
            )
        return items

    def one(key: str) -> str:
        return " ".join(texts(key, facts.get(key, "")))

    names = facts.get("names")
    if isinstance(names, dict):
        numbered = dict(
            zip(map(_class_number, names), texts("names", [*names.values()]), strict=True)
        )
        names = [numbered.get(at, str(at)) for at in range(max(numbered, default=-1) + 1)]
    elif isinstance(names, list):
        names = texts("names", names)
    subsets = {
        key.lower(): texts(key, places)
        for key, places in facts.items()
        if places and key.lower() in _SUBSETS
    }
    count = _class_number(one("nc")) if "nc" in facts and not isinstance(names, list) else None
    shape = re.fullmatch(r"\W*(\d+)\W+([23])\W*", one("kpt_shape"))
    if "kpt_shape" in facts and not shape:
        raise ValueError("`kpt_shape` must be the number of points, and 2 or 3")
    after_box = int(shape[1]) * int(shape[2]) if shape else 0
    points = int(shape[2]) if shape else 0, tuple(one("flip_idx").split())
    return Description(path, subsets, one("path"), names or None, count, after_box, *points)


def _class_number(text: str) -> int:
    if not 0 <= (number := int(text)) <= MOST_CLASSES:
        raise ValueError(
            f"`nc` and the numbers of classes must be from 0 to the limit of {MOST_CLASSES:,}, but "
            f"one is {number}"
        )
    return number


def listed_names(content: bytes, path: str) -> list[str]:
    """The classes in a file with a line for each. An empty line keeps its number."""
    try:
        lines = [line.strip() for line in re.split(r"\r\n?|\n", text_of(content).rstrip())]
    except ValueError as error:
        raise DataError(f"{path!r} lists no classes: {error}. Save it as UTF-8.") from None
    if not any(lines[1::2]):  # Its line ends were converted twice, or it is empty.
        return list(filter(None, lines))
    return [line or str(number) for number, line in enumerate(lines)]


def noted_names(content: bytes, path: str) -> dict[int, str]:
    """The classes in Label Studio's notes by their numbers, or none for notes of another kind."""
    try:
        notes = json.loads(content)
        listed = notes.get("categories", []) if isinstance(notes, dict) else []
        names = {int(category["id"]): str(category["name"]) for category in listed}
        if len(names) < len(listed):
            raise ValueError("several classes have one id")
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError) as error:
        raise DataError(
            f"{path!r} should have the `id` and `name` of each class, as Label Studio writes them "
            f"({error!r:.200})."
        ) from None
    return dict(sorted(names.items()))


def label_folders(folder: str) -> list[str]:
    """Where the boxes of a folder's images may be: in "labels" for "images", or beside them."""
    found = _IMAGES.fullmatch(f"{folder}/")
    return [f"{found[1]}labels{found[2]}"[:-1], folder] if found else [folder]
