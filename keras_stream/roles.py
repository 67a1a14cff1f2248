"""The option `roles`, with which the user says what the parts of a sample are."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from keras_stream._util.checks import some_of, suggestion
from keras_stream._util.column_names import axis_pairs
from keras_stream._util.trees import Array, TreePath, spell_path
from keras_stream.errors import ArgumentError, ArgumentTypeError, DataError
from keras_stream.parts import VOLUME_ROLES, BoxRole, Part, Role

DeclaredRoles = Mapping[str, str]
"""The name of a role, by "x", "y", "sample_weight" or the name of a part."""

ROOTS = ("x", "y", "sample_weight")
ROLES: dict[str, Role | BoxRole] = {
    "image": Role.IMAGE,
    "mask": Role.MASK,
    "volume": Role.VOLUME,
    "volume_mask": Role.VOLUME_MASK,
    "boxes": BoxRole.XYXY,
    "keypoints": Role.KEYPOINTS,
    "numbers": Role.NUMBERS,
    **{role.value: role for role in BoxRole},
}
OPEN_ROLES = (Role.UNKNOWN, Role.NUMBERS, Role.TOKENS)
"""The roles that a source gives to arrays of which it knows nothing more."""
_UNDECLARED = Part()


def checked_roles(given: Any) -> dict[str, str] | None:
    """The option as a dict of its own, or `None` if it says nothing."""
    if given is None:
        return None
    if not (isinstance(given, Mapping) and all(isinstance(key, str) for key in given)):
        raise ArgumentTypeError(
            '`roles` must be a dict from "x", "y" or names of parts to what each is, such as '
            f'{{"y": "keypoints"}}. Received: roles={given!r:.200}.'
        )
    for key, name in given.items():
        if not (isinstance(name, str) and name in ROLES):
            raise ArgumentError(
                f'`roles` says that {key!r} is {name!r:.80}, but a part is "image", "mask", '
                '"volume", "volume_mask", "boxes", "keypoints" or "numbers", or has a box format '
                'such as "rel_xywh".' + suggestion(name, ROLES)
            )
    return dict(given) or None


def are_coordinates(role: Role | BoxRole | None) -> bool:
    return role is Role.KEYPOINTS or isinstance(role, BoxRole)


def fits(role: Role | BoxRole, shape: tuple[int, ...]) -> bool:
    """True if one sample's part can have this role with this shape."""
    if isinstance(role, BoxRole):
        return 1 <= len(shape) <= 2 and (shape[-1] == 4 or shape == (0,))
    if role is Role.INSTANCES:
        return len(shape) == 3
    if role is Role.KEYPOINTS:
        is_row = len(shape) == 1 and shape[0] % 2 == 0
        return is_row or (1 <= len(shape) <= 3 and shape[-1] in (2, 3))
    if role in VOLUME_ROLES:
        return 3 <= len(shape) <= 4
    return 2 <= len(shape) <= 4 if role in (Role.IMAGE, Role.MASK) else True


def as_coordinates(leaf: Any, role: Role | BoxRole) -> Array:
    """Boxes or keypoints as floats, so that moving them rounds nothing."""
    array = np.asarray(leaf, np.float32)
    return array.reshape(0, 4) if isinstance(role, BoxRole) and not array.size else array


def check_corners(path: TreePath, values: Array, role: Role | BoxRole) -> None:
    """Refuse boxes whose numbers cannot be left, top, right and bottom."""
    if role is BoxRole.XYXY and values.shape[-1:] == (4,):
        is_inverted = (values[..., 2:] < values[..., :2]).any(axis=-1)
        if is_inverted.any():
            raise DataError(
                f"`roles` says that {spell_path(path)} holds the left, top, right and bottom of "
                f"boxes, but {values[is_inverted][0].tolist()} ends before it begins. Name "
                'another format there if they have one, such as "xywh".'
            )


def check_in_pixels(path: TreePath, values: Array, role: Role | BoxRole) -> None:
    """Refuse coordinates that are about to move as pixels, but are shares of the image's size."""
    if role.value.startswith("rel_") or not values.size:
        return
    places = values[..., :2] if role is Role.KEYPOINTS and values.ndim > 1 else values
    places = places[places == places]
    if np.abs(places).max(initial=0) > 1 or not ((places > 0) & (places < 1)).any():
        return
    as_shares = f', or declare them as "rel_{role.value}"' if f"rel_{role.value}" in ROLES else ""
    raise ArgumentError(
        f"`roles` says that {spell_path(path)} holds coordinates in pixels, but all lie within the "
        f"first pixel: {[round(value, 3) for value in places[:4].tolist()]}. Give them in pixels "
        f"of the stored image, and scale them last, in `batch_transform`{as_shares}."
    )


def misfit(path: TreePath, role: Role | BoxRole, shape: tuple[int, ...]) -> ArgumentError:
    """The error for a part that cannot be what `roles` says."""
    if isinstance(role, BoxRole):
        kind, expected = "boxes", "(4,) or (count, 4)"
    elif role is Role.KEYPOINTS:
        kind, expected = "keypoints", "(count, 2), (count, 3) or a flat row x, y, x, y, ..."
    elif role in VOLUME_ROLES:
        kind, expected = "volumes", "(x, y, z) or (x, y, z, channels)"
    else:
        kind, expected = f"{role.value}s", "(height, width) or (height, width, channels)"
    return ArgumentError(
        f"`roles` says that {spell_path(path)} holds {kind}, which have the shape {expected}. "
        f"Found {shape}. Name only that part in `roles`, and stack the columns of a table into "
        'one, as `y={"box": ["x1", "y1", "x2", "y2"]}` does.'
    )


def names_of(paths: Iterable[TreePath]) -> set[str]:
    """The keys of dicts along these paths."""
    return {key for path in paths for key in path if isinstance(key, str)}


def check_keys(declared: Iterable[str], names: Collection[str]) -> None:
    """Refuse a key that is none of these `names` of parts."""
    known = [*ROOTS, *sorted(set(names) - {"", *ROOTS})]
    for key in declared:
        if key not in known:
            raise ArgumentError(
                f"`roles` names {key!r}, but the parts of a sample are "
                f"{some_of(known, limit=50)}.{suggestion(key, known)}"
            )


def _check_order(columns: tuple[str, ...], role: Role | BoxRole) -> None:
    """Refuse columns in which a role would take an x for a y."""
    is_y_first = role in (BoxRole.YXYX, BoxRole.CENTER_YXHW, BoxRole.REL_YXYX)
    for x, y in axis_pairs(columns):
        first, second = (y, x) if is_y_first else (x, y)
        if second != first + 1:
            kind = "keypoints" if role is Role.KEYPOINTS else f"boxes as {role.value!r}"
            raise ArgumentError(
                f"`roles` says that the columns {list(columns)!r:.200} hold {kind}, so "
                f"{columns[second]!r} must come right after {columns[first]!r}. List them in that "
                "order."
            )


def _check_names_no_column(parts: Mapping[TreePath, Part], declared: DeclaredRoles) -> None:
    """Refuse coordinates that are declared for one number of a row."""
    names = {*ROOTS, *names_of(parts), *(part.name for part in parts.values())}
    for path, part in parts.items():
        for key in part.columns:
            if key in declared and key not in names and are_coordinates(ROLES[declared[key]]):
                whole = path[-1] if isinstance(path[-1], str) else spell_path(path[:1])
                raise ArgumentError(
                    f"`roles` names {key!r}, which is one column of {spell_path(path)}. Name the "
                    f'whole row, as in `roles={{"{whole}": "{declared[key]}"}}`.'
                )


class DeclaredParts(dict[TreePath, Part]):
    """A source's parts with the user's roles. `get` also knows the parts that the source lacks."""

    def __init__(self, own: Mapping[TreePath, Part], declared: DeclaredRoles) -> None:
        self.own, self.declared = own, declared
        _check_names_no_column(own, declared)
        super().__init__({path: self._declare(path, part) for path, part in own.items()})

    def get(self, path: TreePath, default: Any = None) -> Any:
        if path in self:
            return self[path]
        part = self._declare(path, _UNDECLARED)
        return part if part.is_declared else default

    def key_of(self, path: TreePath, part: Part) -> str | None:
        """The key that is about a part. As for `pad_value`, the innermost name counts most."""
        for name in (*path[:0:-1], part.name):
            if isinstance(name, str) and name in self.declared:
                return name
        # What is said of all of y leaves out the classes or images that lie in it.
        root = spell_path(path[:1])
        is_meant = len(path) == 1 or part.role in OPEN_ROLES
        return root if is_meant and root in self.declared else None

    def _declare(self, path: TreePath, part: Part) -> Part:
        if (key := self.key_of(path, part)) is None:
            return part
        role = ROLES[self.declared[key]]
        is_of_objects = part.role in (Role.BOX_CLASSES, Role.INSTANCES) or part.flip_idx is not None
        if isinstance(part.role, BoxRole) or is_of_objects:
            agrees = self.declared[key] in ("boxes", part.role.value)
            if isinstance(part.role, BoxRole) and not agrees:
                raise ArgumentError(
                    f"`roles` says that {spell_path(path)} is {self.declared[key]!r}, but it holds "
                    f"boxes in the format {part.role.value!r}, which `bounding_box_format` sets."
                )
            return part
        if are_coordinates(role):
            _check_order(part.columns, role)
            return part._replace(role=role, pads=True, usual_pad_value=0, is_declared=True)
        if part.role in VOLUME_ROLES and role in (Role.IMAGE, Role.MASK):
            role = Role.VOLUME_MASK if role is Role.MASK else Role.VOLUME
        is_spatial = part.role in (Role.IMAGE, Role.MASK, *VOLUME_ROLES)
        if role is Role.NUMBERS and not is_spatial and part.role is not Role.UNKNOWN:
            role = part.role  # Classes, tokens and sounds are numbers too.
        return part._replace(role=role, is_declared=True)
