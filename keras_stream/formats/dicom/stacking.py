"""Puts slices in order, and finds the grid that they lie on."""

import os
from collections.abc import Sequence

import numpy as np

from keras_stream._util.checks import some_of
from keras_stream._util.trees import Array
from keras_stream.errors import DataError
from keras_stream.formats.dicom.slices import Slice

_SAME_PLACE = 0.002
"""In millimetres."""
_ROUNDING = 0.02
"""The millimetres by which positions with two decimals may put the last slice beside the first."""
_SAME_DIRECTION = 0.002
_OFF_GRID = 0.1
"""The share of a step by which rounding may move a slice. One missing slice moves some by 0.25."""
_OFF_LINE = 0.5
"""In pixels."""
_LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
_CONVERT = "convert the series to NIfTI, as dcm2niix does"


def stack(slices: Sequence[Slice]) -> tuple[list[list[Slice]], Array]:
    """For each position along the normal the slice of each volume, and the affine to RAS."""
    _check_alike(slices)
    across, down = _directions(slices[0])
    normal = np.cross(across, down)
    positions = np.array([one.position for one in slices])
    heights = positions @ normal
    order = heights.argsort(kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(heights[order]) > _SAME_PLACE) + 1)
    places = _by_volume([[slices[index] for index in group] for group in groups])
    if len(places) == 1:
        raise DataError("all slices have one position, so they make no volume.")
    row_spacing, column_spacing = _spacing(slices[0])
    corners = np.array([[one.position for one in place] for place in places])
    step = (corners[-1, 0] - corners[0, 0]) / (len(places) - 1)
    errors = corners - corners[0, 0] - np.arange(len(places))[:, None, None] * step
    if np.abs(errors @ normal).max() > _OFF_GRID * (step @ normal):
        raise _uneven(places, np.diff(corners[:, 0] @ normal))
    sideways = np.abs(errors @ np.stack([across / column_spacing, down / row_spacing], axis=1))
    if sideways.max() > _OFF_LINE:
        worst = places[int(sideways.max(axis=(1, 2)).argmax())][0]
        raise DataError(
            f"the slices do not lie on one line: {worst.path!r} is {sideways.max():.3g} pixels "
            f"beside it. Put each stack in a folder of its own, or {_CONVERT}."
        )
    if np.linalg.norm(np.cross(step, normal)) * (len(places) - 1) <= _ROUNDING:
        step = normal * np.linalg.norm(step)  # Other tools would take the rounding for a shear.
    affine = np.eye(4)
    affine[:3] = np.stack([across * column_spacing, down * row_spacing, step, corners[0, 0]], 1)
    return places, _LPS_TO_RAS @ affine


def _spacing(one: Slice) -> tuple[float, ...]:
    if one.spacing is None or min(one.spacing) < 1e-9:
        raise DataError(f"{one.path!r} has no valid PixelSpacing. Export the series again.")
    return one.spacing


def _directions(one: Slice) -> Array:
    directions = np.reshape(one.orientation, (2, 3))
    if np.abs(directions @ directions.T - np.eye(2)).max() > 0.02:
        raise DataError(
            f"the ImageOrientationPatient of {one.path!r} is not two directions at a right angle. "
            "Export the series again."
        )
    return np.asarray(directions / np.linalg.norm(directions, axis=1, keepdims=True))


def _check_alike(slices: Sequence[Slice]) -> None:
    for what, values, tolerance in (
        ("orientations", np.array([one.orientation for one in slices]), _SAME_DIRECTION),
        ("sizes", np.array([one.shape for one in slices]), 0),
        ("pixel spacings", np.log([_spacing(one) for one in slices]), _SAME_DIRECTION),
    ):
        if (differs := (np.abs(values - values[0]) > tolerance).any(axis=1)).any():
            raise DataError(
                f"the slices in {slices[0].path!r} and {slices[differs.argmax()].path!r} have "
                f"different {what}. Move those that are not of the volume to another folder."
            )


def _by_volume(places: list[list[Slice]]) -> list[list[Slice]]:
    """Sort the slices of each position by the numbers that every position has alike."""
    fullest = max(places, key=len)
    if len(fullest) == 1:
        return places
    for place in places:  # Anonymisers may give the series of all patients one UID.
        if len(folders := {os.path.dirname(one.path) for one in place}) > 1:
            raise DataError(
                f"the folders {some_of(sorted(folders))} have slices of one series at the same "
                "positions. Pass a list of the folders if each is a scan, or join them if not."
            )
    repeated = f"{fullest[0].path!r} and {fullest[1].path!r} have a slice at the same position"
    if len(fewest := min(places, key=len)) < len(fullest):
        raise DataError(
            f"{repeated}, which has {len(fullest)} slices, while that of {fewest[0].path!r} has "
            f"{len(fewest)}. Remove any copies, or add the missing slices."
        )
    keys = np.array([[one.keys for one in place] for place in places], float)
    ranked = np.sort(keys, axis=1)
    usable = keys[..., (ranked == ranked[0]).all(axis=(0, 1))].tolist()
    found = [
        dict(zip(map(tuple, own), place, strict=True))
        for own, place in zip(usable, places, strict=True)
    ]
    if len(found[0]) < len(fullest) or any(own.keys() != found[0].keys() for own in found):
        raise DataError(
            f"{repeated}, and no time, echo, acquisition or b-value says which volume each belongs "
            f"to. Remove any copies, pass each volume as a folder of its own, or {_CONVERT}."
        )
    return [[own[key] for key in sorted(own)] for own in found]


def _uneven(places: list[list[Slice]], gaps: Array) -> DataError:
    usual = np.sort(gaps)[(len(gaps) - 1) // 2]
    worst = int(np.abs(gaps - usual).argmax())
    steps = gaps / usual
    is_missing = steps[worst] > 1.5 and np.abs(steps - steps.round()).max() < _OFF_GRID
    problem, fix = "the slices are unevenly spaced", f"Keep an even part, or {_CONVERT}."
    if is_missing:
        problem, fix = "slices seem to be missing", "Copy the whole series again."
    return DataError(
        f"{problem}: {places[worst][0].path!r} and {places[worst + 1][0].path!r} are "
        f"{gaps[worst]:.4g} mm apart, and others {usual:.4g} mm. {fix}"
    )
