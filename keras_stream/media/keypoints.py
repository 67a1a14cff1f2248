"""Points in an image: x, y and perhaps a visibility, as in COCO.

(0, 0) is the centre of the first pixel, so a whole point names the pixel `image[y, x]`.
"""

from collections.abc import Sequence

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.errors import ArgumentError, Fix
from keras_stream.media.image.geometry import Geometry, Movement

_FEWEST_TELLING_TRIPLES = 4


def as_points(keypoints: Array) -> Array:
    """A copy in floats, whose last axis is x, y and any visibility. A flat row is x, y, x, y..."""
    array = np.asarray(keypoints)
    points = array.astype(np.float64 if array.dtype == np.float64 else np.float32)
    if points.ndim == 1 and len(points) % 2 == 0 and not is_row_of_triples(points):
        return points.reshape(-1, 2)
    if points.shape[-1:] not in ((2,), (3,)):
        raise ArgumentError(
            "Keypoints must have x and y, or x, y and a visibility, on their last axis, or be a "
            f"flat row x, y, x, y, ... Found the shape {points.shape}. If that is COCO's row x, y, "
            "visibility, x, ..., reshape it to (-1, 3)."
        )
    return np.atleast_2d(points)


def is_row_of_triples(row: Array) -> bool:
    """True if each third number is one of COCO's visibilities, as no row of pairs would have it."""
    if len(row) % 3 or len(row) < 3 * _FEWEST_TELLING_TRIPLES:
        return False
    return bool(row.max() > 2 and row[2::3].any() and np.isin(row[2::3], (0, 1, 2)).all())


def moved(keypoints: Array, movement: Movement) -> Array:
    """Where a geometry or a warp takes keypoints. They keep their shape, and become floats."""
    is_whole = isinstance(movement, Geometry) and movement.window in (
        None,
        (0, 0, *movement.source),
    )
    # Annotations may lie just beyond the edge. No flip or resizing must make those invisible.
    return moved_by(keypoints, movement.matrix, None if is_whole else movement.result)


def moved_by(keypoints: Array, matrix: Array, size: tuple[int, int] | None) -> Array:
    """The keypoints after a `matrix` like that of a `Movement`."""
    points = as_points(keypoints)[..., :2].astype(np.float64)
    return placed(keypoints, (points + 0.5) @ matrix[:, :2].T + matrix[:, 2] - 0.5, size)


def placed(keypoints: Array, places: Array, size: tuple[int, int] | None) -> Array:
    """The keypoints with these new `places` of x and y.

    One that ends outside an image of `size` keeps its true place, and gets the visibility 0. NaN
    stays, and so does (0, 0, 0), which is padding or a point that nobody has marked.
    """
    points = as_points(keypoints)
    if points.shape[-1] == 3:
        places[~points.any(axis=-1)] = 0
    if points.shape[-1] == 3 and size is not None:
        is_outside = ((places < -0.5) | (places > np.subtract(size[::-1], 0.5))).any(axis=-1)
        points[..., 2][is_outside] = 0
    points[..., :2] = places
    return points.reshape(np.shape(keypoints))


def mirrors(matrix: Array) -> bool:
    return bool(matrix[0, 0] * matrix[1, 1] < matrix[0, 1] * matrix[1, 0])


def triangle_in(size: tuple[int, ...]) -> Array:
    """Three points near the middle of an image, whose order shows if a step mirrors it."""
    return np.asarray(np.multiply([[0.45, 0.45], [0.55, 0.45], [0.45, 0.55]], size[1::-1]))


def is_mirrored(triangle: Array, step: str) -> bool:
    """Whether a step that has taken `triangle_in` to these places makes a mirror image."""
    if len(triangle) != 3 or not np.isfinite(triangle).all():
        raise ArgumentError(
            f"It cannot be told whether {step} mirrors the image, and so whether left and right "
            "keypoints trade places. Use the steps of `ks.augment`."
        )
    return mirrors(triangle[1:] - triangle[0])


def mirrored(keypoints: Array, flip_idx: Sequence[int] | None, step: str) -> Array:
    """Keypoints that `step` has mirrored, with left and right under their right numbers again."""
    if flip_idx is None:
        return keypoints
    if keypoints.shape[-2:-1] != (len(flip_idx),):
        raise ArgumentError(
            f"{step} mirrors the image, but nothing says which of the keypoints, of shape "
            f"{keypoints.shape}, are left and right ones that then trade places.",
            Fix("flip_idx", "[0, 2, 1, ...]", "to the sequence, with the partner of each keypoint"),
        )
    return keypoints[..., list(flip_idx), :]


def swapped(keypoints: Array, pairs: Array) -> Array:
    """The keypoints, with those of each pair of indices in each other's rows."""
    points = as_points(keypoints)
    if points.size:
        points[..., pairs.ravel(), :] = points[..., pairs[:, ::-1].ravel(), :]
    return points.reshape(np.shape(keypoints))
