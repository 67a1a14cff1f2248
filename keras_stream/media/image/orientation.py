"""EXIF orientations, and whether a photo's masks or boxes were drawn with its own or without."""

from collections.abc import Sequence

from keras_stream.errors import DataError, Fix

FLIPS_ROWS, FLIPS_COLUMNS = (3, 4, 7, 8), (2, 3, 6, 7)
"""The orientations whose undoing reverses that axis. Those above 4 first swap the axes."""
_UNDONE = {6: 8, 8: 6}


def undoing(orientation: int) -> int:
    """The orientation that undoes this one. All but the quarter turns undo themselves."""
    return _UNDONE.get(orientation, orientation)


def turn_of_labels(
    labels: str,
    orientation: int,
    size: Sequence[int],
    drawn_size: Sequence[int] | None,
    *,
    exif_transpose: bool,
    is_chosen: bool,
) -> int:
    """The orientation that makes labels without one of their own fit the decoded image.

    `labels` names them, as "its mask". `size` is that of the image as `exif_transpose` gives it,
    and `drawn_size` that of the picture that was labelled, if it is known. Where the two cannot
    tell, the user must have chosen `exif_transpose`, and the labels are taken to suit that choice.
    """
    if orientation == 1:
        return 1
    if orientation > 4 and drawn_size and size[0] != size[1] and drawn_size[0] != drawn_size[1]:
        if (drawn_size[0] > drawn_size[1]) == (size[0] > size[1]):
            return 1
        return orientation if exif_transpose else undoing(orientation)
    if is_chosen:
        return 1
    raise DataError(
        f"the image has the EXIF orientation {orientation}, and nothing tells whether that was "
        f"applied for drawing {labels}.",
        Fix("exif_transpose", "True", "if the labelling tool showed photos upright"),
        Fix("exif_transpose", "False", "if it showed them as they are stored"),
    )
