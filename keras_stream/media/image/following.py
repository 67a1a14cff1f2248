"""Makes the keypoints and boxes that `roles` declares follow an image that decoding resizes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_stream._util.trees import Array, TreePath, leaves_with_paths, map_with_paths, spell_path
from keras_stream.errors import ArgumentError, Fix
from keras_stream.media import boxes, keypoints
from keras_stream.media.image.decoding import DecodedImage
from keras_stream.media.image.geometry import Box, Geometry
from keras_stream.media.image.options import ImageOptions
from keras_stream.media.image.orientation import FLIPS_COLUMNS, FLIPS_ROWS
from keras_stream.parts import BoxRole, Part, Role
from keras_stream.roles import (
    OPEN_ROLES,
    ROLES,
    DeclaredParts,
    are_coordinates,
    as_coordinates,
    check_corners,
    check_in_pixels,
    fits,
    misfit,
)
from keras_stream.source import Sample

RESIZE_LATER = Fix("image_size", "None", "and resize with `ks.augment.Resize` in `transform`")


def sizes_of(decoded: DecodedImage, options: ImageOptions) -> Array:
    """The height and width of an upright image as stored and as decoded, and how it was turned."""
    size = decoded.pixels.shape[:2]
    turn = decoded.orientation if options.exif_transpose else 1
    return np.array([*(decoded.full_size or size), *size, turn], np.int32)


class Follower:
    """Moves the coordinates of samples, which are those of the upright image at its stored size."""

    def __init__(
        self, roles: dict[TreePath, Role | BoxRole], parts: DeclaredParts, options: ImageOptions
    ) -> None:
        self.roles, self._parts, self._options = roles, parts, options
        self.needs_sizes = options.least_size is not None

    def followed(self, sample: Sample, sizes: Array | None) -> Sample:
        """A sample or batch with float coordinates. `sizes` has the `sizes_of` each image."""
        found = dict(leaves_with_paths(sample))
        for path, role in self.roles.items():
            if np.asarray(found[path]).dtype.kind not in "biuf":
                raise ArgumentError(
                    f"`roles` says that {spell_path(path)} holds coordinates, but it is text, "
                    "which cannot follow the image. Store it as numbers."
                )
            found[path] = values = as_coordinates(found[path], role)
            check_corners(path, values, role)
            if sizes is None:
                continue
            if sizes.ndim == 1:
                found[path] = self._moved(path, values, role, sizes)
            else:
                rows = zip(values, sizes, strict=True)
                found[path] = np.stack([self._moved(path, row, role, own) for row, own in rows])
            if isinstance(role, BoxRole) and values.ndim > sizes.ndim and len(path) > 1:
                self._pad_beside(found, path, values.any(axis=-1) & ~found[path].any(axis=-1))
        changed: Sample = map_with_paths(lambda path, _: found[path], sample)
        return changed

    def _pad_beside(self, found: dict[TreePath, Any], own: TreePath, is_gone: Array) -> None:
        """Make padding of the rows, such as classes, that lie beside boxes which are cut away."""
        if not is_gone.any():
            return
        for path, part in self._parts.items():
            is_beside = path[:-1] == own[:-1] and part.role in (*OPEN_ROLES, Role.KEYPOINTS)
            if is_beside and np.shape(found[path])[: is_gone.ndim] == is_gone.shape:
                found[path] = rows = np.array(found[path])
                rows[is_gone] = part.fill((), path, rows.dtype)

    def _moved(self, path: TreePath, values: Array, role: Role | BoxRole, sizes: Array) -> Array:
        if not fits(role, values.shape):
            error = misfit(path, role, values.shape)
            raise ArgumentError(
                f"{error.problem} A function may reshape it before it is resized.", RESIZE_LATER
            )
        check_in_pixels(path, values, role)
        geometries = geometries_of(self._options, *sizes.tolist())
        if not isinstance(role, BoxRole):
            for geometry in geometries:
                values = keypoints.moved(values, geometry)
            return values
        corners = boxes.to_corners(values.reshape(-1, 4), role, geometries[0].source)
        for geometry in geometries:
            corners, kept = boxes.moved(corners, geometry)
        corners[~kept] = 0
        return boxes.from_corners(corners, role, geometries[-1].result).reshape(values.shape)


def geometries_of(
    options: ImageOptions, height: int, width: int, rows: int, columns: int, turn: int
) -> list[Geometry]:
    """What decoding does in turn to an image with these `sizes_of`."""
    fitting = options.for_size(height, width).geometry(rows, columns)
    if (rows, columns) == (height, width):
        return [fitting]
    # The last row and column of a reduced JPEG reach past its edge, wherever a turn puts them.
    reduction = 2 ** round(math.log2(max(height, width) / max(rows, columns)))
    top = height - rows * reduction if turn in FLIPS_ROWS else 0
    left = width - columns * reduction if turn in FLIPS_COLUMNS else 0
    covered = Box(top, left, rows * reduction, columns * reduction)
    return [Geometry((height, width), covered, (rows, columns)), fitting]


def follower_of(
    parts: Mapping[TreePath, Part], images: Mapping[TreePath, ImageOptions]
) -> Follower | None:
    """What moves the coordinates among these parts, if they have any, with the input image.

    It refuses declared parts that decoding would leave behind, or would spoil.
    """
    if not (isinstance(parts, DeclaredParts) and images):
        return None
    options = images[min(images, key=lambda path: path[0])]
    arrays = {path: part for path, part in parts.own.items() if path not in images}
    roles = {
        path: parts[path].role
        for path, part in arrays.items()
        if parts[path].is_declared
        and are_coordinates(parts[path].role)
        and part.role is not Role.CLASS  # A function makes the coordinates.
    }
    _check_masks_are_not_blended(parts, images)
    if options.least_size is not None:
        _check_origin_is_known(parts, arrays)
    if options.image_size and (options.crop_to_aspect_ratio or options.pad_to_aspect_ratio):
        _check_no_pictures(parts, arrays)
    return Follower(roles, parts, options) if roles else None


def _check_masks_are_not_blended(
    parts: DeclaredParts, images: Mapping[TreePath, ImageOptions]
) -> None:
    for path, options in images.items():
        is_blended = options.least_size is not None and options.interpolation != "nearest"
        if is_blended and parts[path].is_declared and parts[path].role is Role.MASK:
            raise ArgumentError(
                f"`roles` says that {spell_path(path)} is a mask, but it is read as an image and "
                f"resized with {options.interpolation!r}, which blends its numbers. Read it as a "
                "mask: name its column in `masks`, use `SegmentationSequence`, or in an image "
                'list pass `target_options={"interpolation": "nearest"}`.'
            )


def _check_origin_is_known(parts: DeclaredParts, arrays: Mapping[TreePath, Part]) -> None:
    """Refuse coordinates that a function may make of labels which have not followed the image."""
    used = {parts.key_of(path, part) for path, part in parts.own.items()}
    declared = parts.declared.items()
    made = [key for key, name in declared if key not in used and are_coordinates(ROLES[name])]
    if not made:
        return
    for path, part in arrays.items():
        if path[0] == 1 and part.role in OPEN_ROLES and not parts[path].is_declared:
            key = path[-1] if isinstance(path[-1], str) else "y"
            raise ArgumentError(
                f"`roles` names {made[0]!r}, which the data lacks. If a function makes it of "
                f"{spell_path(path)}, that must follow the resizing of the image first. Say what "
                f'it is as well, as in `roles={{"{key}": "{parts.declared[made[0]]}", ...}}`, or '
                'that it is "numbers".'
            )


def _check_no_pictures(parts: DeclaredParts, arrays: Mapping[TreePath, Part]) -> None:
    for path, part in arrays.items():
        is_picture = parts[path].is_declared and parts[path].role in (Role.IMAGE, Role.MASK)
        if is_picture and part.role is not Role.CLASS:
            raise ArgumentError(
                f"{spell_path(path)} is stored as an array, so it cannot follow an image that is "
                "cropped or padded to an aspect ratio while it is decoded.",
                RESIZE_LATER,
            )
