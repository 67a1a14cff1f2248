"""Flips and quarter turns."""

import numpy as np

from keras_stream._util.checks import check_choice
from keras_stream.augment._operation import Operation
from keras_stream.media.image.geometry import Geometry

# EXIF orientations: by whether columns and rows are flipped, and by the number of quarter turns.
_FLIPS = {(False, False): 1, (True, False): 2, (False, True): 4, (True, True): 3}
_QUARTER_TURNS = (1, 8, 3, 6)


class RandomFlip(Operation):
    """Mirrors half of the samples.

    Args:
        mode: `"horizontal"`, `"vertical"` or `"horizontal_and_vertical"`.

    Example:

    ```python
    seq = ks.ImageFolderSequence("photos", augment=ks.augment.RandomFlip("horizontal"))
    ```
    """

    def __init__(self, mode: str = "horizontal") -> None:
        check_choice("mode", mode, ("horizontal", "vertical", "horizontal_and_vertical"))
        self.mode = mode

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Geometry:
        flips_columns = "horizontal" in self.mode and rng.random() < 0.5
        flips_rows = "vertical" in self.mode and rng.random() < 0.5
        return Geometry((height, width), orientation=_FLIPS[flips_columns, flips_rows])


class RandomRotate90(Operation):
    """Turns by a random number of quarter turns. Oblong images get half turns, to keep their shape.

    Example:

    ```python
    seq = ks.ImageFolderSequence("photos", augment=ks.augment.RandomRotate90())
    ```
    """

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Geometry:
        turns = int(rng.integers(4))
        if height != width:
            turns = 2 * turns % 4
        return Geometry((height, width), orientation=_QUARTER_TURNS[turns])
