"""Shows a volume as three slices through it, in its true proportions."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from keras_stream._util.trees import Array
from keras_stream.preview.panels import image_panel

AXES_ACROSS = (2, 1, 0)
"""The axis that each slice is across. In a scan, they are axial, coronal and sagittal."""
_CLIPPED_PERCENT = 0.5


def telling_places(shape: Sequence[int], mask: Array | None, void: int | None) -> list[int]:
    """Along each axis, the slice with most of the rarest class above 0, or else the middle one."""
    if mask is None or not (marked := (mask > 0) & (mask != void)).any():
        return [side // 2 for side in shape[:3]]
    classes = mask[marked].astype(np.float32).round()
    present, sizes = np.unique(classes, return_counts=True)
    marked[marked.copy()] = classes == present[sizes.argmin()]
    places = []
    for axis in range(3):
        counts = marked.sum(axis=tuple({0, 1, 2} - {axis}))
        fullest = np.flatnonzero(counts == counts.max())
        places.append(int(fullest[len(fullest) // 2]))
    return places


def slices_of(voxels: Array, places: Sequence[int]) -> list[Array]:
    return [np.moveaxis(voxels, axis, 0)[places[axis]] for axis in AXES_ACROSS]


def slice_panels(
    slices: Sequence[Array], masks: Sequence[Array] | None, extent: Sequence[float], side: int
) -> list[Image.Image]:
    """A panel for each slice of a volume of this `extent`, all on one scale and in one contrast.

    The first axis of a slice runs to the right and the second upwards.
    """
    panels = []
    for at, (axis, pixels) in enumerate(zip(AXES_ACROSS, _as_bytes(slices), strict=True)):
        across, up = (max(1, round(side * own / max(extent))) for own in np.delete(extent, axis))
        mask = None if masks is None else np.rot90(masks[at])
        panels.append(image_panel(np.rot90(pixels), mask, side, (across, up)))
    return panels


def _as_bytes(slices: Sequence[Array]) -> Sequence[Array]:
    """Colours as they are, or else the first channel, without the extremes such as metal."""
    if slices[0].dtype == np.uint8 and slices[0].shape[2] == 3:
        return slices
    planes = [own[..., :1].astype(np.float64) for own in slices]
    values = np.concatenate([plane[np.isfinite(plane)] for plane in planes])
    values = values if values.size else np.zeros(1)
    low, high = np.percentile(values, [_CLIPPED_PERCENT, 100 - _CLIPPED_PERCENT])
    if low == high:
        low, high = values.min(), values.max()
    shares = (np.nan_to_num((plane - low) / (high - low or 1)).clip(0, 1) for plane in planes)
    return [np.rint(255 * share).astype(np.uint8) for share in shares]
