"""Tells the steps of a sample what the user has declared in `roles`."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from keras_stream._util.trees import TreePath, leaves_with_paths, map_with_paths
from keras_stream.loader.worker.steps import LOST_BOXES, Roles, Step, UserStep
from keras_stream.parts import BoxRole
from keras_stream.roles import (
    DeclaredParts,
    are_coordinates,
    as_coordinates,
    check_corners,
    check_in_pixels,
    check_keys,
    fits,
    names_of,
)
from keras_stream.source import Sample, Source


class Declaring(Step):
    """Gives each part its declared role, where it has a shape for that.

    A function may have made heatmaps of keypoints, and those are keypoints no more.
    """

    is_random = False

    def __init__(self, parts: DeclaredParts, seen_names: set[str]) -> None:
        self._parts, self._seen_names = parts, seen_names
        self.keys_to_check: Collection[str] = ()
        self.needs_pixels = False
        """True before the first step that moves pixels, when no draw has led to the corner yet."""

    def apply(self, sample: Sample, roles: Roles, rng: Any) -> Sample:
        def declared(path: TreePath, leaf: Any) -> Any:
            self._seen_names |= names_of([path])
            part = self._parts.get(path)
            if part is None or not part.is_declared:
                return leaf
            if not fits(part.role, np.shape(leaf)):
                if roles.get(path) is part.role:
                    del roles[path]
                return leaf
            roles[path] = part.role
            if isinstance(part.role, BoxRole):
                roles.pop(LOST_BOXES, None)
            if are_coordinates(part.role):
                leaf = as_coordinates(leaf, part.role)
                check_corners(path, leaf, part.role)
                if self.needs_pixels:
                    check_in_pixels(path, leaf, part.role)
            return leaf

        changed: Sample = map_with_paths(declared, sample)
        if self.keys_to_check and sample[1] is not None:  # A test set may lack the labels.
            check_keys(self.keys_to_check, self._seen_names)
            self.keys_to_check = ()
        return changed


def with_declaring(
    steps: Sequence[Step], source: Source, keys_to_check: Collection[str]
) -> list[Step]:
    """The steps, with the roles declared anew after each function of the user's."""
    parts = source.parts
    if not (steps and isinstance(parts, DeclaredParts)):
        return list(steps)
    seen_names = part_names(source)
    last = Declaring(parts, seen_names)
    # A crop that comes first can be drawn before decoding, so nothing needless precedes it.
    all_steps: list[Step] = [] if source.image_options() else [last]
    first_moving = next((step for step in steps if step.moves_pixels), None)
    for step in steps:
        if step is first_moving:
            last.needs_pixels, first_moving = True, None
        all_steps.append(step)
        if isinstance(step, UserStep):
            all_steps.append(last := Declaring(parts, seen_names))
    last.keys_to_check = keys_to_check
    return all_steps


def with_declared(roles: Roles, sample: Sample, parts: DeclaredParts) -> Roles:
    """These roles and the declared ones, for a sample that goes through no step."""
    found = ((path, parts.get(path)) for path, _ in leaves_with_paths(sample))
    return roles | {path: part.role for path, part in found if part and part.is_declared}


def part_names(source: Source) -> set[str]:
    """The keys and column names of the parts that a source knows."""
    return names_of(source.parts) | {part.name for part in source.parts.values()}
