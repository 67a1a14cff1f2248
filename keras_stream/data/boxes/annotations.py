"""The boxes of all images in a few arrays, which the workers share."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import counted, some_of
from keras_stream._util.trees import Array
from keras_stream.data.lists.label_columns import in_class_order
from keras_stream.errors import DataError, Fix, warn

# Tools count pixels from 0 or from 1, and round what they write.
_SLACK_PIXELS, _SLACK_SHARE = 1.01, 0.005
_SKIP = Fix("on_error", '"skip"', "to leave those images out")


class Objects(NamedTuple):
    """What one file or record says of one image."""

    size: tuple[int, int] = (0, 0)
    corners: Any = ()
    classes: Sequence[Any] = ()
    """Names or numbers."""
    problem: str = ""


@dataclasses.dataclass
class Annotations:
    """`corners` and `classes` hold all boxes end to end, cut at `starts`."""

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

    @classmethod
    def of(
        cls, images: Iterable[Objects], names: list[str] | None, is_relative: bool = False
    ) -> "Annotations":
        """Without `names`, the classes are names themselves."""
        sizes, corners, problems = [], [], dict[int, str]()
        classes: list[Any] = []
        for index, objects in enumerate(images):
            sizes.append(objects.size)
            corners.append(np.array(objects.corners, np.float32).reshape(-1, 4))
            classes += objects.classes
            problems |= {index: objects.problem} if objects.problem else {}
        if names is None:
            names = in_class_order(set(classes))
            classes = list(map({name: at for at, name in enumerate(names)}.get, classes))
        arrays = np.concatenate(corners), np.array(classes, np.int32)
        starts = np.cumsum([0, *map(len, corners)])
        return cls(*arrays, starts, np.array(sizes, np.int32), names, is_relative, problems)

    def span(self, index: int) -> slice:
        return slice(self.starts.item(index), self.starts.item(index + 1))

    @property
    def counts(self) -> Array:
        return np.diff(self.starts)

    def renumber(self, names: list[str]) -> None:
        numbers = {name: at for at, name in enumerate(names)}
        table = np.array([numbers.get(it, -1) for it in self.class_names], np.int32)
        if unknown := [self.class_names[it] for it in np.unique(self.classes) if table[it] < 0]:
            raise DataError(
                f"The boxes have the classes {some_of(unknown)}, which `class_names` lacks. It has "
                f"{some_of(names, limit=20)}."
            )
        self.classes, self.class_names = table[self.classes], names

    def check(self, key: Callable[[int], str], most: int | None, tolerant: bool) -> None:
        """Drop the boxes that have no area in their image, and tell of all that is wrong."""

        def files(images: Array) -> str:
            return f"{counted(len(images), 'image')}: {some_of(map(key, images), len(images))}"

        owners = np.repeat(np.arange(len(self.sizes)), self.counts)
        broken = np.unique(owners[~np.isfinite(self.corners).all(axis=1)]).tolist()
        self.problems |= dict.fromkeys(broken, "one of its boxes is not four finite numbers")
        if self.problems and not tolerant:
            raise DataError(
                f"The boxes of {counted(len(self.problems), 'image')} cannot be read. For "
                f"{key(first := min(self.problems))!r}, {self.problems[first]}.",
                _SKIP,
            )
        if not self.is_relative and self.corners.size and (self.corners <= 1 + _SLACK_SHARE).all():
            raise DataError(
                f"All boxes, such as those of {key(owners[0])!r}, lie within the first pixel. This "
                "format counts in pixels, so multiply shares by the width and height."
            )
        edges = np.where(self.sizes > 0, self.sizes, np.inf)[:, [1, 0, 1, 0]][owners]
        edges = np.ones(4) if self.is_relative else edges
        is_empty = (self.corners[:, 2:] <= self.corners[:, :2]).any(axis=1)
        if is_empty.any():
            warn(
                f"Left out {counted(is_empty.sum(), 'box', 'boxes')} with no width or height, or "
                f"with swapped corners, in {files(np.unique(owners[is_empty]))}."
            )
        if (is_out := overhanging(self.corners, edges, self.is_relative) & ~is_empty).any():
            warn(f"{reach_outside(is_out.sum())} That is so in {files(np.unique(owners[is_out]))}.")
        corners = np.clip(self.corners, 0, edges)
        kept = (corners[:, 2:] > corners[:, :2]).all(axis=1)
        self.corners, self.classes = corners[kept].astype(np.float32), self.classes[kept]
        self.starts = owners[kept].searchsorted(np.arange(len(self.starts)))
        crowded = np.flatnonzero(self.counts > (most or np.inf))
        if crowded.size and not tolerant:
            raise DataError(
                f"There are more boxes than `max_boxes={most}` in {files(crowded)}.",
                Fix("max_boxes", str(self.counts.max())),
                _SKIP,
            )
        for index, count in zip(crowded.tolist(), self.counts[crowded], strict=True):
            self.problems[index] = f"it has {count} boxes, more than `max_boxes={most}`"


def bare_name(path: str) -> str:
    """Without the folders, which a labelling tool may have written on any system."""
    return path.replace("\\", "/").rpartition("/")[2]


def overhanging(corners: Array, edges: Array, is_relative: bool = False) -> Array:
    slack = _SLACK_SHARE if is_relative else _SLACK_PIXELS
    return np.asarray(((corners < -slack) | (corners > edges + slack)).any(axis=1))


def reach_outside(count: int) -> str:
    return (
        f"Found {counted(count, 'box', 'boxes')} partly or wholly outside the image, and kept only "
        "what is inside."
    )
