"""What `transform` and `augment` are made of: steps that each change one sample."""

import abc
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.dtypes import convert
from keras_stream._util.trees import (
    Tree,
    TreePath,
    leaves_with_paths,
    map_leaves,
    map_with_paths,
    spell_path,
)
from keras_stream._util.user_code import with_dicts
from keras_stream.errors import ArgumentError, ArgumentTypeError
from keras_stream.loads import PendingSample
from keras_stream.parts import MASK_ROLES, NO_CLASS, VOLUME_ROLES, BoxRole, Part, Role, Y
from keras_stream.roles import are_coordinates, as_coordinates, fits
from keras_stream.source import Sample

Roles = dict[TreePath, Role | BoxRole]
LOST_BOXES: TreePath = (1, "")
"""The path that keeps the role of boxes which a function has turned into something else."""

# While a user's function runs, what it was given. Any step that it calls takes the roles from that.
_told: ContextVar[tuple[Sample, Roles]] = ContextVar("told")
_SCALARS = frozenset([*np.ScalarType, type(None)]) - {memoryview, np.void, np.object_}
_LEAVES = _SCALARS | {np.ndarray}
_UNLIKE_ANY = object()


class Surroundings(NamedTuple):
    """What the sequence that runs a step knows about the parts of its samples."""

    parts: Mapping[TreePath, Part]
    pad_value: Callable[[TreePath, np.dtype[Any]], Any]
    expects_voids: bool
    """True if scores will leave out the -1 of a mask whose source has no number for that."""
    keep_voids: Callable[[str, Tree, Tree], Tree] | None = None
    """For patches, it takes a function's name, its mask and its labels, and mends the labels."""


surroundings: ContextVar[Surroundings | None] = ContextVar("surroundings", default=None)
"""Set while a sequence runs steps, and so also for a step that a user's function calls."""


class Step(abc.ABC):
    """A step of ours: it never changes its input, and it is told what each part is."""

    is_random = True
    crop_size: tuple[int, ...] | None = None
    """The height and width of its result, or the three sides of a volume, if it crops."""
    resizes = False
    """True if it is known to change how large a pixel is."""
    fills = False
    """True if it may make pixels that the image did not have, such as the corners of a rotation."""

    @property
    def moves_pixels(self) -> bool:
        """True if it is known to change where things lie in the image."""
        return self.fills

    @abc.abstractmethod
    def apply(self, sample: Sample, roles: Roles, rng: Any) -> Sample:
        """Return the changed sample, and remove from `roles` what no longer holds."""

    def steps(self) -> Sequence["Step"]:
        return [self]

    def centred(self) -> "Step | None":
        """The step that gives images the same size without a draw; `None` if it sets no size."""
        return None

    def scaling(self) -> "Step | None":
        """The part of it that sets the range of the pixels, which validation needs as well."""
        return None

    def close(self) -> None:  # noqa: B027
        """Let go of whatever running has made."""

    def drawn_for(self, pending: PendingSample, rng: Any) -> "Step":
        """The step for one image that is yet to be decoded. A crop draws its window now."""
        return self

    def __call__(
        self, x: Tree, y: Tree = None, rng: np.random.Generator | None = None
    ) -> tuple[Tree, Tree]:
        if rng is None and self.is_random:
            raise ArgumentError(f"{self!r} draws at random, so it needs `rng`.")
        return self.apply((x, y, None), _told_roles(x, y), rng)[:2]


class UserStep(Step):
    """A user's function, about which nothing is known."""

    def __init__(self, name: str, function: Callable[..., Any], gets_rng: bool = True) -> None:
        self._name, self.function = name, function
        self.is_random = name == "augment" and gets_rng

    def apply(self, sample: Sample, roles: Roles, rng: Any) -> Sample:
        # Functions often work in place; that must reach neither the source nor an aliased target.
        (x, x_layout), (y, y_layout), weight = _copied(sample[0]), _copied(sample[1]), sample[2]
        token = _told.set((sample, roles))
        try:
            if getattr(weight, "ndim", 0) > 1 and isinstance(self.function, Step):
                x, (y, weight) = self.function(x, (y, weight), rng)  # Pixel weights move along.
                returned: Any = x, y
            elif self.is_random:
                returned = self.function(x, y, rng)
            else:
                returned = self.function(x, y)
        finally:
            _told.reset(token)
        if not isinstance(returned, (tuple, list)) or len(returned) not in (2, 3):
            raise ArgumentError(
                f"`{self._name}` must return (x, y), with y=None where there are no labels. "
                f"It returned {type(returned).__name__}."
            )
        x, y = returned[0], returned[1]
        if len(returned) == 3:
            weight = returned[2]
        if sample[2] is not None and (around := surroundings.get()) and around.keep_voids:
            y = around.keep_voids(self._name, sample[1], y)
        if weight is sample[2] and _layout(x) == x_layout and _layout(y) == y_layout:
            return x, y, weight  # The usual case: each part is what it was.
        changed: Sample = with_dicts((x, y, weight))
        return self._with_roles_settled(sample, changed, roles) if roles else changed

    def _with_roles_settled(self, sample: Sample, changed: Sample, roles: Roles) -> Sample:
        """Remove from `roles` what no longer holds. A part that keeps its size keeps its role."""
        if roles.get(Y) in MASK_ROLES:
            check_bars_kept(self._name, sample[1], changed[1], 2 if roles[Y] is Role.MASK else 3)
        if lasting := _lasting(sample, roles):
            changed = map_with_paths(functools.partial(_as_declared, lasting), changed)
            lasting = _lasting(changed, lasting)
            _check_rows_stay_together(self._name, sample, changed, lasting)
        before, after = _sizes(sample), _sizes(changed)
        for path, role in list(roles.items()):
            if role in VOLUME_ROLES:
                if not _is_still_volume(path, sample, changed):
                    del roles[path]
                elif path[0] and _form(sample, path)[1] != _form(changed, path)[1]:
                    roles[path] = Role.VOLUME_MASK
            elif isinstance(role, BoxRole) and path not in lasting:
                roles[LOST_BOXES] = roles.pop(path)
            elif before.get(path) != after.get(path) and path not in lasting:
                del roles[path]
            elif role is Role.IMAGE and path[0] and _form(sample, path) != _form(changed, path):
                roles[path] = Role.MASK  # It may now be class numbers.
        return changed

    def __repr__(self) -> str:
        return repr(self.function)


class Steps(Step):
    """Several steps in turn."""

    def __init__(self, steps: Iterable[Step]) -> None:
        self._steps = [inner for step in steps for inner in step.steps()]
        self.is_random = any(step.is_random for step in self._steps)

    def steps(self) -> Sequence[Step]:
        return self._steps

    def apply(self, sample: Sample, roles: Roles, rng: Any) -> Sample:
        for step in self._steps:
            sample = step.apply(sample, roles, rng)
        return sample

    def __repr__(self) -> str:
        return repr(self._steps)


def has_volumes(roles: Roles) -> bool:
    declared = roles.values()
    return VOLUME_ROLES[0] in declared or VOLUME_ROLES[1] in declared


def takes_rng(function: Callable[..., Any]) -> bool:
    """True if it can be called as `fn(x, y, rng)`."""
    try:
        inspect.signature(function).bind("x", "y", "rng")
    except TypeError:
        return False
    except ValueError:  # Compiled functions may have no signature.
        pass
    return True


def check_bars_kept(function: str, mask: Any, changed: Any, axes: int) -> None:
    """Refuse a function that has made a class of the bars or the filled corners of a mask.

    One-hot rows or a threshold would do so. `axes` is the number of those before the channels.
    """
    if not (isinstance(mask, np.ndarray) and isinstance(changed, np.ndarray)):
        return
    is_recoded = changed.dtype != mask.dtype or changed.size != mask.size
    if not (is_recoded and mask.dtype.kind == "i" and changed.shape[:axes] == mask.shape[:axes]):
        return
    if mask.min(initial=0) == NO_CLASS and changed.min(initial=0) >= 0:
        raise ArgumentError(
            f"`{function}` has turned the bars or corners of a mask, which are {NO_CLASS}, into a "
            "class. Keep them negative, as `np.where(y < 0, -1, changed)` does."
        )


def centred_steps(augment: Callable[..., Any] | None) -> list[Step]:
    """What is left of `augment` where nothing is drawn: the steps that size the images."""
    centred = (step.centred() for step in steps_of("augment", augment))
    return [step for step in centred if step is not None]


def unaugmented_steps(augment: Callable[..., Any] | None, centres_crops: bool) -> list[Step]:
    """What a read that draws nothing runs of `augment`."""
    steps = steps_of("augment", augment)
    kept = ((step.centred() if centres_crops else None) or step.scaling() for step in steps)
    return [step for step in kept if step is not None]


def check_not_made_of_boxes(
    parts: Mapping[TreePath, Any], size: tuple[int, ...], step: str, fix: str
) -> None:
    """Refuse to move pixels under targets that were made of boxes. Classes and maps may stay."""
    for path, leaf in parts.items():
        array = np.asarray(leaf)
        if path[0] == 1 and array.dtype.kind == "f" and array.shape[:2] not in ((), size):
            raise ArgumentError(
                f"{step} moves the pixels, but cannot move {spell_path(path)}, which a function "
                f'has made of `{{"boxes", "labels"}}`. Call that function {fix}.'
            )


def steps_of(
    name: str, function: Callable[..., Any] | None, gets_rng: bool = True
) -> Sequence[Step]:
    """The steps of the option `name`, which is "transform" or "augment"."""
    if function is None:
        return []
    if getattr(function, "needs_batches", False):
        raise ArgumentTypeError(f"{function!r} works on batches. Pass it as `batch_augment`.")
    # A subclass with a `__call__` of its own may do anything first.
    if isinstance(function, Step) and type(function).__call__ is Step.__call__:
        return function.steps()
    return [UserStep(name, function, gets_rng)]


def _told_roles(x: Tree, y: Tree) -> Roles:
    """The roles for a step that a user's function calls with these inputs and labels."""
    given, known = _told.get(((None, None, None), {}))
    before, sizes = _sizes(given), _sizes((None, y, None))
    pictures = (path for path, role in known.items() if role in (Role.IMAGE, Role.MASK))
    by_size = {before.get(path): known[path] for path in pictures if path[0] == 1}
    same = {path: known[path] for path in sizes.keys() & known if sizes[path] == before.get(path)}
    targets = {path: by_size[size] for path, size in sizes.items() if size in by_size}
    roles = targets | same | _lasting(given, known)
    for path, role in known.items():
        if role in VOLUME_ROLES and _is_still_volume(path, given, (x, y, None)):
            roles[path] = role
        elif role in VOLUME_ROLES:
            roles.pop(path, None)
    return roles


def _is_still_volume(path: TreePath, sample: Sample, changed: Sample) -> bool:
    """True if a function has left a part its grid, or four axes. A slice is an image."""
    before, after = (
        np.shape(dict(leaves_with_paths(own)).get(path, 0)) for own in (sample, changed)
    )
    return bool(before) and (len(after) == 4 or (len(after) == 3 and after == before[:3]))


def _lasting(sample: Sample, roles: Roles) -> Roles:
    """The roles of boxes, keypoints and clips, which hold however many a function leaves."""

    def lasts(role: Role | BoxRole | None, leaf: Any) -> bool:
        if role is Role.IMAGE or role is Role.BOX_CLASSES:
            return getattr(leaf, "ndim", 0) == (4 if role is Role.IMAGE else 1)
        is_of_objects = are_coordinates(role) or role is Role.INSTANCES
        return role is not None and is_of_objects and fits(role, np.shape(leaf))

    parts = leaves_with_paths(sample) if roles else ()
    return {path: roles[path] for path, leaf in parts if lasts(roles.get(path), leaf)}


def _check_rows_stay_together(function: str, sample: Sample, changed: Sample, roles: Roles) -> None:
    """Refuse a function that has dropped or added boxes, but not their masks or keypoints."""
    classes = next((path for path, role in roles.items() if role is Role.BOX_CLASSES), None)
    if classes is None:
        return
    before, after = dict(leaves_with_paths(sample)), dict(leaves_with_paths(changed))
    for path, role in roles.items():
        has_rows = role in (Role.INSTANCES, Role.KEYPOINTS) and np.asarray(after[path]).ndim == 3
        were_together = has_rows and len(before[path]) == len(before[classes])
        if were_together and len(after[path]) != len(after[classes]):
            raise ArgumentError(
                f"`{function}` has left {len(after[classes])} rows in {spell_path(classes)}, but "
                f"{len(after[path])} in {spell_path(path)}. Keep the same objects in all parts."
            )


def _as_declared(roles: Roles, path: TreePath, leaf: Any) -> Any:
    """Boxes and their classes as our arrays. Other libraries return lists and float classes."""
    if (role := roles.get(path)) and are_coordinates(role) and fits(role, np.shape(leaf)):
        return as_coordinates(leaf, role)
    if role is Role.BOX_CLASSES and np.ndim(leaf) == 1:
        return convert(np.asarray(leaf), np.dtype(np.int32))
    return leaf


def _copied(part: Tree) -> tuple[Tree, object]:
    """A copy of x or y, and its `_layout`. That of a nested part equals no other."""
    if type(part) is np.ndarray:
        return part.copy(), (part.shape, part.dtype)
    kinds = set(map(type, part.values())) if type(part) is dict else {type(part)}
    if kinds <= _SCALARS:
        return dict(part) if type(part) is dict else part, _layout(part)
    return map_leaves(_own_copy, part), _layout(part) if kinds <= _LEAVES else _UNLIKE_ANY


def _layout(part: Tree) -> object:
    """The keys, shapes and types of x or y, found without a walk, which would cost much more."""
    kind = type(part)
    if kind is not dict:
        return (part.shape, part.dtype) if kind is np.ndarray else kind
    kinds = list(map(type, part.values()))
    return list(part), list(map(_layout, part.values())) if np.ndarray in kinds else kinds


def _own_copy(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray | list) else value


def _sizes(sample: Sample) -> dict[TreePath, object]:
    """Each part's shape, without the channels of an image."""
    return {path: getattr(leaf, "shape", ())[:2] for path, leaf in leaves_with_paths(sample)}


def _form(sample: Sample, path: TreePath) -> tuple[object, bool]:
    leaf = np.asarray(dict(leaves_with_paths(sample))[path])
    return leaf.shape, leaf.dtype.kind in "biu"
