"""The boxes of all images in a few arrays, which the workers share."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import counted, some_of, suggestion
from keras_stream._util.trees import Array
from keras_stream.columns.labels.class_names import in_class_order
from keras_stream.errors import DataError, Fix, warn

MOST_CLASSES = 1 << 20
MOST_KEYPOINTS = 10_000
# Tools count pixels from 0 or from 1, and round what they write.
_SLACK_PIXELS = 1.01
_SLACK_SHARE = 0.005
_SKIP = Fix("on_error", '"skip"', "to leave those images out")


class Objects(NamedTuple):
    """What one file or record says of one image."""

    size: tuple[int, int] = (0, 0)
    corners: Any = ()
    classes: Sequence[Any] = ()
    """The name or number of each box's class."""
    problem: str = ""
    outlines: Sequence[bytes] = ()
    """The mask of each box, as `media.outlines` writes it, if masks are wanted."""
    keypoints: Sequence[Array] = ()
    """The rows of x, y and visibility of each box, if keypoints are wanted."""


class Wanted(NamedTuple):
    """What is read beside the boxes."""

    masks: bool = False
    keypoints: bool = False

    @property
    def words(self) -> list[str]:
        return [name for name, is_wanted in self._asdict().items() if is_wanted]


ONLY_BOXES = Wanted()


@dataclasses.dataclass
class Annotations:
    """The boxes of all images. `corners` and `classes` hold them end to end, cut at `starts`."""

    corners: Array
    classes: Array
    starts: Array
    sizes: Array
    """The height and width that are declared for each image, or zeros."""
    class_names: list[str]
    is_relative: bool = False
    """Whether corners are shares of the image, and not pixels."""
    problems: dict[int, str] = dataclasses.field(default_factory=dict)
    """Why some images cannot be used."""
    drawn_upright: bool | None = None
    """Whether the boxes are known to be drawn with the photos' EXIF turns, or without them."""
    usually_upright: bool = False
    """Whether the tools of this format apply those turns."""
    are_stretched: Array | None = None
    """True for each box of an upright photo that is scaled to the declared size, turned or not."""
    outlines: Array | None = None
    """The bytes of all masks, of which `outline_spans` has the start and end for each box."""
    outline_spans: Array | None = None
    keypoints: Array | None = None
    flips: dict[str, list[int]] = dataclasses.field(default_factory=dict)
    """For each class that has keypoints, the partner of each in a mirror image, or nothing."""
    image_ids: list[Any] | None = None
    category_ids: dict[str, Any] | None = None
    """The ids that a COCO file has for its images, and for its classes by name."""
    left_out: list[str] = dataclasses.field(default_factory=list)
    """The classes that `class_names` has not kept."""

    @classmethod
    def of(
        cls, images: Iterable[Objects], names: list[str] | None, is_relative: bool = False
    ) -> "Annotations":
        """Join the objects of these images. Without `names`, their classes are names themselves."""
        sizes, corners = [], []
        problems: dict[int, str] = {}
        classes: list[Any] = []
        outlines: list[bytes] = []
        keypoints: list[Array] = []
        for index, objects in enumerate(images):
            sizes.append(objects.size)
            corners.append(np.array(objects.corners, np.float64).reshape(-1, 4))
            classes += objects.classes
            outlines += objects.outlines
            keypoints += objects.keypoints
            if objects.problem:
                problems[index] = objects.problem
        if names is None:
            names = in_class_order(set(classes))
            numbers = {name: number for number, name in enumerate(names)}
            classes = [numbers.get(name) for name in classes]
        found = cls(
            corners=as_float32(np.concatenate(corners)),
            classes=np.array(classes, np.int32),
            starts=np.cumsum([0, *map(len, corners)]),
            sizes=np.array(sizes, np.int32),
            class_names=names,
            is_relative=is_relative,
            problems=problems,
        )
        found.add_shapes(outlines, keypoints)
        return found

    def add_shapes(self, outlines: Sequence[bytes], keypoints: Sequence[Array]) -> None:
        """Each list is empty, or has an item for each box, which is empty if that box has none."""
        if any(outlines):
            ends = np.cumsum([0, *map(len, outlines)])
            self.outlines = np.frombuffer(b"".join(outlines), np.uint8)
            self.outline_spans = np.column_stack([ends[:-1], ends[1:]])
        if count := max(map(len, keypoints), default=0):
            if count > MOST_KEYPOINTS:
                raise DataError(f"has {count:,} keypoints for one object, over {MOST_KEYPOINTS:,}.")
            self.keypoints = np.zeros((len(keypoints), count, 3), np.float32)
            for row, own in zip(self.keypoints, keypoints, strict=True):
                row[: len(own)] = own

    def require(self, wanted: Wanted, kind: str, count: int = 0) -> None:
        """Refuse boxes that lack what is `wanted`. A set without boxes gets `count` keypoints."""
        if not len(self.classes):
            self.outlines, self.outline_spans = np.zeros(0, np.uint8), np.zeros((0, 2), np.int64)
            if self.keypoints is None:
                self.keypoints = np.zeros((0, count, 3), np.float32)
        for name, found in zip(wanted._fields, (self.outlines, self.keypoints), strict=True):
            if name in wanted.words and found is None:
                raise DataError(
                    f"`{name}=True` needs {name}, but these annotations ({kind}) have none. They "
                    "are read from COCO, YOLO and records."
                )
        if wanted.masks and self.outline_spans is not None:
            for index in self.owners[self.outline_spans[:, 0] == self.outline_spans[:, 1]].tolist():
                self.problems.setdefault(index, "one of its objects has a box, but no mask")

    def span(self, index: int) -> slice:
        return slice(self.starts.item(index), self.starts.item(index + 1))

    @property
    def counts(self) -> Array:
        return np.diff(self.starts)

    @property
    def owners(self) -> Array:
        """The image of each box."""
        return np.repeat(np.arange(len(self.sizes)), self.counts)

    def _keep(self, kept: Array) -> None:
        self.starts = self.owners[kept].searchsorted(np.arange(len(self.starts)))
        for name in ("corners", "classes", "are_stretched", "outline_spans", "keypoints"):
            if (rows := getattr(self, name)) is not None:
                setattr(self, name, rows[kept])

    def choose_classes(self, names: list[str], left_out: Sequence[str] | None) -> None:
        """Keep the boxes of these classes. `left_out` is that of the set which this one is like.

        Others go only if all `names` are found, so that a misspelt name loses no class.
        """
        chosen, known = set(names), set(self.class_names)
        others = [name for name in self.class_names if name not in chosen]
        strange = [name for name in names if name not in known]
        is_other = np.array([name not in chosen for name in self.class_names], bool)[self.classes]
        if left_out is None and strange and is_other.any():
            used = [self.class_names[number] for number in np.unique(self.classes[is_other])]
            raise DataError(
                f"The boxes have the classes {some_of(used)}, which `class_names` lacks, and it "
                f"has {some_of(strange)}, which they lack.{suggestion(strange[0], others)} To keep "
                "only some classes, list none but those of the annotations."
            )
        if left_out is not None and (strange or not left_out):
            others = sorted({*others} & {*left_out})
        if others:
            gone = set(others)
            self._keep(np.array([name not in gone for name in self.class_names])[self.classes])
        self.left_out = others if is_other.any() else []
        self.renumber(names)

    def renumber(self, names: list[str]) -> None:
        """Give each class the number of its place in `names`."""
        numbers = {name: at for at, name in enumerate(names)}
        table = np.array([numbers.get(name, -1) for name in self.class_names], np.int32)
        if unknown := [
            self.class_names[number] for number in np.unique(self.classes) if table[number] < 0
        ]:
            raise DataError(
                f"The boxes have the classes {some_of(unknown)}, which `class_names` lacks. It has "
                f"{some_of(names, limit=20)}."
            )
        self.classes = table[self.classes]
        self.class_names = names

    def check(self, key: Callable[[int], str], most: int | None, tolerant: bool) -> None:
        """Drop the boxes that have no area in their image, and tell of all that is wrong."""

        def files(images: Array) -> str:
            return f"{counted(len(images), 'image')}: {some_of(map(key, images), len(images))}"

        owners = self.owners
        broken = np.unique(owners[~np.isfinite(self.corners).all(axis=1)]).tolist()
        self.problems |= dict.fromkeys(broken, "one of its boxes is not four finite numbers")
        if self.problems and not tolerant:
            first = min(self.problems)
            raise DataError(
                f"The boxes of {counted(len(self.problems), 'image')} cannot be read. For "
                f"{key(first)!r}, {self.problems[first]}.",
                _SKIP,
            )
        if not self.is_relative and self.corners.size and (self.corners <= 1 + _SLACK_SHARE).all():
            raise DataError(
                f"All boxes, such as those of {key(owners[0])!r}, lie within the first pixel. This "
                "format counts in pixels, so multiply shares by the width and height."
            )
        if self.is_relative:
            edges = np.ones(4)
        elif self.drawn_upright:  # The declared sides may be swapped, so reading clips the boxes.
            edges = np.full(4, np.inf)
        else:
            edges = np.where(self.sizes > 0, self.sizes, np.inf)[:, [1, 0, 1, 0]][owners]
        starts, ends = self.corners[:, :2], self.corners[:, 2:]
        if (is_swapped := (ends < starts).any(axis=1)).any():
            warn(
                f"Put the swapped corners of {counted(is_swapped.sum(), 'box', 'boxes')} in order, "
                f"in {files(np.unique(owners[is_swapped]))}."
            )
            self.corners = np.hstack([np.minimum(starts, ends), np.maximum(starts, ends)])
        is_empty = (ends == starts).any(axis=1)
        if is_empty.any():
            warn(
                f"Left out {counted(is_empty.sum(), 'box', 'boxes')} with no width or height, in "
                f"{files(np.unique(owners[is_empty]))}."
            )
        is_out = overhanging(self.corners, edges, self.is_relative) & ~is_empty
        if is_out.any():
            warn(f"{reach_outside(is_out.sum())} That is so in {files(np.unique(owners[is_out]))}.")
        corners = np.clip(self.corners, 0, edges)
        kept = np.asarray((corners[:, 2:] > corners[:, :2]).all(axis=1))
        if kept.size and not kept.any() and not self.problems:
            raise DataError(
                f"No box has any area within its image, in {files(np.unique(owners))}. Check the "
                "order and the unit of their numbers."
            )
        self.corners = corners.astype(np.float32)
        self._keep(kept)
        crowded = np.flatnonzero(self.counts > (most or np.inf))
        if crowded.size and not tolerant:
            raise DataError(
                f"There are more boxes than `max_boxes={most}` in {files(crowded)}.",
                Fix("max_boxes", str(self.counts.max())),
                _SKIP,
            )
        for index, count in zip(crowded.tolist(), self.counts[crowded], strict=True):
            self.problems[index] = f"it has {count} boxes, more than `max_boxes={most}`"


def as_float32(corners: Array) -> Array:
    """What is too large becomes infinite, which `Annotations.check` tells of."""
    with np.errstate(over="ignore"):
        return corners.astype(np.float32)


def declared_size(height: Any, width: Any) -> tuple[int, int]:
    """The size that a file gives as numbers or as text, with 0 for a side that it leaves out."""
    sides = float(height or 0), float(width or 0)
    if not (abs(sides[0]) < 1 << 31 and abs(sides[1]) < 1 << 31):
        raise ValueError(f"no image has the size {sides[0]:g} x {sides[1]:g}")
    return int(sides[0]), int(sides[1])


def distinct_names(names: Mapping[Any, Any]) -> list[str]:
    """The names of classes by their ids. One that several classes have gets its id added."""
    counts = Counter(map(str, names.values()))
    return [
        f"{name} ({number})" if counts[str(name)] > 1 else str(name)
        for number, name in names.items()
    ]


def bare_name(path: str) -> str:
    """A file's name without the folders, which a labelling tool may have written on any system."""
    return path.replace("\\", "/").rpartition("/")[2]


def overhanging(corners: Array, edges: Array, is_relative: bool = False) -> Array:
    """True for each box that reaches further past the edges than rounding explains."""
    slack = _SLACK_SHARE if is_relative else _SLACK_PIXELS
    return np.asarray(((corners < -slack) | (corners > edges + slack)).any(axis=1))


def reach_outside(count: int) -> str:
    return (
        f"Found {counted(count, 'box', 'boxes')} partly or wholly outside the image, and kept only "
        "what is inside."
    )
