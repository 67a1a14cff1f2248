"""Long YOLO rows without `kpt_shape` give the right boxes, or an error that says what decides."""

import numpy as np
import pytest

from keras_stream.errors import DataError
from keras_stream.formats.boxes.yolo_rows import ANY_CLASS, find_form, parse


def boxes_of(rows):
    content = "\n".join("0 " + " ".join(f"{it:.6f}" for it in row) for row in rows).encode()
    form, _ = find_form([content], "set")
    return np.array(parse(content, "a.txt", ANY_CLASS, form).corners)


def is_read(rows, expected):
    try:
        found = boxes_of(rows)
    except DataError as error:
        if "kpt_shape" not in str(error):
            raise
        return False
    np.testing.assert_allclose(found, expected, atol=1e-5)
    return True


@pytest.mark.parametrize("width", [2, 3])
@pytest.mark.parametrize("points", [1, 2, 4, 5, 17])
def test_keypoints_never_become_polygons(points, width):
    rng = np.random.default_rng(points)
    for count in [1, 2, 3, 5, 9, 40] * 10:
        centres, sides = rng.uniform(0.4, 0.6, (count, 2)), rng.uniform(0.2, 0.7, (count, 2))
        marks = rng.uniform(0.1, 0.9, (count, points, width))  # A third number is a confidence.
        marks[..., :2] = centres[:, None] + (marks[..., :2] - 0.5) * sides[:, None]
        rows = np.hstack([centres, sides, marks.reshape(count, -1)])
        was_read = is_read(rows, np.hstack([centres - sides / 2, centres + sides / 2]))
        assert was_read or count < 10 or points < 4


@pytest.mark.parametrize("corners", [3, 4, 5, 8, 20])
def test_polygons_never_become_boxes(corners):
    rng = np.random.default_rng(corners)
    for count in [1, 2, 3, 5, 9, 40] * 10:
        turns = (np.arange(corners) + rng.uniform(0, 0.8, (count, corners))) / corners
        angles = 2 * np.pi * (turns + rng.random((count, 1)))
        around = rng.uniform(0.02, 0.3, (count, 1, 2)) * np.dstack([np.cos(angles), np.sin(angles)])
        points = (rng.uniform(0.1, 0.9, (count, 1, 2)) + around).clip(0, 1)
        expected = np.hstack([points.min(axis=1), points.max(axis=1)])
        assert is_read(points.reshape(count, -1), expected) or count < 10


@pytest.mark.parametrize(
    "row",
    [
        [0.5, 0.5, 0.4, 0.5, 0.45, 0.4, 0.6, 0.35],  # A sound polygon, and two points in a box.
        [0.5, 0.5, 0.2, 0.4, 0.45, 0.4, 0.55, 0.4, 0.65, 0.5],  # One point is beside its box.
        [0.5, 0.5, 0.2, 0.4, 0, 0, 0, 0],  # No point is marked.
        [0.5, 0.5, 0.6, 0.3, 0.9, 0.4, 1, 0.7, 0.6, 1],  # Corners at the edge, or visibilities.
    ],
)
def test_a_row_that_reads_both_ways_is_refused_until_it_is_closed(row):
    with pytest.raises(DataError, match=r"kpt_shape.*repeat the first point"):
        boxes_of([row])
    around = [min(row[::2]), min(row[1::2]), max(row[::2]), max(row[1::2])]
    np.testing.assert_allclose(boxes_of([row + row[:2]]), [around])


def test_one_turned_box_is_enough():
    row = [0.5, 0.5, 0.55, 0.52, 0.53, 0.6, 0.48, 0.58]
    np.testing.assert_allclose(boxes_of([row]), [[0.48, 0.5, 0.55, 0.6]])
