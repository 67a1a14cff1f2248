"""What `transform` and `augment` are made of: steps that each change one sample."""

import abc
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from keras_stream._util.trees import Path, Tree, leaves_with_paths, map_leaves
from keras_stream.errors import ArgumentError
from keras_stream.source import Begun, Role, Sample

Roles = dict[Path, Role]

# While a user's function runs: the role of each target by its size, for any step that it calls.
_targets: ContextVar[dict[object, Role] | None] = ContextVar("targets", default=None)


class Step(abc.ABC):
    """A step of ours: it never changes its input, and it is told what each part is."""

    is_random = True

    @abc.abstractmethod
    def apply(self, sample: Sample, roles: Roles, rng: Any) -> Sample:
        """Return the changed sample, and remove from `roles` what no longer holds."""

    def steps(self) -> Sequence["Step"]:
        return [self]

    def drawn_for(self, begun: Begun, rng: Any) -> "Step":
        """A crop draws its window before the image is decoded, which spares the rest."""
        return self

    def __call__(
        self, x: Tree, y: Tree = None, rng: np.random.Generator | None = None
    ) -> tuple[Tree, Tree]:
        if rng is None and self.is_random:
            raise ArgumentError(f"{self!r} draws at random, so it needs `rng`.")
        targets, sizes = _targets.get() or {}, _sizes((None, y, None))
        roles = {path: targets[size] for path, size in sizes.items() if size in targets}
        return self.apply((x, y, None), roles, rng)[:2]


class UserStep(Step):
    """A user's function, about which nothing is known."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._name, self._function, self.is_random = name, function, name == "augment"

    def apply(self, sample: Sample, roles: Roles, rng: Any) -> Sample:
        # Functions often work in place; that must reach neither the source nor an aliased target.
        (x, y), weight = map_leaves(_own_copy, sample[:2]), sample[2]
        extra = () if self._name == "transform" else (rng,)
        before = _sizes(sample) if roles else {}
        pictures = (path for path, role in roles.items() if role in (Role.IMAGE, Role.MASK))
        token = _targets.set({before.get(path): roles[path] for path in pictures if path[0] == 1})
        try:
            if isinstance(self._function, Step) and getattr(weight, "ndim", 0) > 1:
                x, (y, weight) = self._function(x, (y, weight), rng)  # Pixel weights move along.
                returned: Any = x, y
            else:
                returned = self._function(x, y, *extra)
        finally:
            _targets.reset(token)
        if not isinstance(returned, tuple | list) or len(returned) not in (2, 3):
            raise ArgumentError(
                f"`{self._name}` must return (x, y), with y=None where there are no labels. "
                f"It returned {type(returned).__name__}."
            )
        changed = returned[0], returned[1], returned[2] if len(returned) == 3 else weight
        if roles:  # A part that keeps its size is taken to be what it was.
            after = _sizes(changed)
            for path, role in list(roles.items()):
                if before.get(path) != after.get(path):
                    del roles[path]
                elif role is Role.IMAGE and path[0] and _form(sample, path) != _form(changed, path):
                    roles[path] = Role.MASK  # It may now be class numbers.
        return changed

    def __repr__(self) -> str:
        return repr(self._function)


def steps_of(name: str, function: Callable[..., Any] | None) -> Sequence[Step]:
    if function is None:
        return []
    # A subclass with a `__call__` of its own may do anything first.
    if isinstance(function, Step) and type(function).__call__ is Step.__call__:
        return function.steps()
    return [UserStep(name, function)]


def _own_copy(value: Any) -> Any:
    return value.copy() if isinstance(value, np.ndarray | list) else value


def _sizes(sample: Sample) -> dict[Path, object]:
    """Each part's shape, without the channels of an image."""
    return {path: getattr(leaf, "shape", ())[:2] for path, leaf in leaves_with_paths(sample)}


def _form(sample: Sample, path: Path) -> object:
    leaf = np.asarray(dict(leaves_with_paths(sample))[path])
    return leaf.shape, leaf.dtype.kind in "biu"
