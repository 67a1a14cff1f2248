"""What a random crop becomes where nothing may be drawn."""

import numpy as np

from keras_stream.augment._operation import Crop, Size
from keras_stream.augment._volumes import Cut, Sides, check_fits, middle
from keras_stream.media.image.geometry import Box, Geometry, crop_box
from keras_stream.media.image.warping import Fill, PaddedWindow


class CentredCrop(Crop):
    """Cuts out the middle, in `size`. An image that is too small for that is enlarged.

    `least_side` is the least share of the largest window that is shown, along each side.
    """

    is_random = False

    def __init__(
        self,
        size: Size,
        least_side: float = 0,
        interpolation: str = "bilinear",
        antialias: bool = False,
    ) -> None:
        self._set_size(size)
        self.least_side = least_side
        self.interpolation = interpolation
        self.antialias = antialias

    @property
    def resizes(self) -> bool:  # type: ignore[override]
        return bool(self.least_side)

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> Geometry:
        largest = crop_box(height, width, self._flat_size())
        rows, columns = self.size
        if rows > height or columns > width:
            rows, columns = largest.rows, largest.columns
        elif rows < self.least_side * largest.rows:
            rows = round(self.least_side * largest.rows)
            columns = round(self.least_side * largest.columns)
        window = Box((height - rows) // 2, (width - columns) // 2, rows, columns)
        return Geometry((height, width), window, None if window[2:] == self.size else self.size)

    def _draw_block(self, grid: Sides, rng: np.random.Generator) -> Cut:
        sides = size = self._block_size()
        if self.least_side:
            share = self.least_side ** (2 / 3)  # Its square is the share of the voxels.
            sides = tuple(max(1, round(side * share)) for side in grid)
        else:  # Enlarging a volume would change its spacing.
            check_fits(grid, size, can_pad=True)
        return Cut(middle(grid, sides), sides, size)


class CentredPaddedCrop(Crop):
    """Cuts out the middle, in `size`. An image that is too small for that is padded."""

    is_random = False
    fills = True

    def __init__(self, size: Size, fill: Fill, padding_mode: str) -> None:
        self._set_size(size)
        self.fill = fill
        self.padding_mode = padding_mode

    def _draw(self, height: int, width: int, rng: np.random.Generator) -> PaddedWindow:
        rows, columns = self._flat_size()
        # Rounding towards 0 puts an odd pixel of padding at the end, as torchvision does.
        window = Box(int((height - rows) / 2), int((width - columns) / 2), rows, columns)
        return PaddedWindow((height, width), window, self.padding_mode)

    def _draw_block(self, grid: Sides, rng: np.random.Generator) -> Cut:
        size = self._block_size()
        return Cut(middle(grid, size), size, padding_mode=self.padding_mode)
