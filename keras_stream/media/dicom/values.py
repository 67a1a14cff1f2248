"""What the stored numbers of a frame mean: its scaling, its palette, and which end is white."""

import struct
from typing import Any

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.errors import DataError
from keras_stream.media.dicom.header import Layout, Tags, damaged
from keras_stream.media.dicom.parsing import PALETTE, Elements

_WHOLE = tuple(map(np.dtype, ("uint8", "uint16", "int16", "int32")))
_FLOAT32 = np.dtype(np.float32)


class Table:
    """A look-up table. Numbers beyond it get its first or last entry."""

    def __init__(self, elements: Elements, name: str, order: str, kind: str) -> None:
        descriptor, data = elements.get(name + "Descriptor", b""), elements.get(name + "Data", b"")
        if len(descriptor) != 6:
            raise damaged(name + "Descriptor")
        form = order + ("HhH" if kind == "i" else "HHH")
        count, self._first, self.bits = struct.unpack(form, descriptor)
        count = count or 1 << 16
        if len(data) not in (count + count % 2, 2 * count) or not 8 <= self.bits <= 16:
            raise DataError(
                f"the DICOM file's {name}Data is segmented, missing or damaged. Export the file "
                "again with that table applied."
            )
        self.entries = np.frombuffer(data, order + "u2" if len(data) == 2 * count else "u1", count)

    def look_up(self, stored: Array) -> Array:
        return np.asarray(self.entries.take(stored.astype(np.int64) - self._first, mode="clip"))

    def look_up_bytes(self, stored: Array) -> Array:
        # Tables of 16 bits may hold only 8, and the reverse.
        return self.look_up(stored) >> (8 if self.entries.max() > 255 else 0)


class Meaning:
    """Turns the stored numbers of one frame into its values."""

    def __init__(self, layout: Layout, tags: Tags) -> None:
        self._layout = layout
        self._slope, self._intercept = 1.0, 0.0
        self._table: Table | None = None
        self._palette: list[Table] = []
        if layout.colours == "PALETTE COLOR":
            self._palette = [Table(tags.elements, own, tags.order, layout.kind) for own in PALETTE]
        elif layout.samples == 1 and (tables := tags.items("ModalityLUTSequence")):
            self._table = Table(tables[0], "LUT", tags.order, layout.kind)
        elif layout.samples == 1:
            self._slope = tags.number("RescaleSlope", 1) * tags.number("DoseGridScaling", 1)
            self._intercept = tags.number("RescaleIntercept", 0)
            if not 0 < abs(self._slope) < 1e25:
                raise damaged("RescaleSlope")
        self.is_scaled = (self._slope, self._intercept) != (1, 0)
        self.channels = 3 if self._palette else layout.samples
        self.dtype = self._dtype()

    def _dtype(self) -> np.dtype[Any]:
        """The smallest that holds every value that the header allows. Scaled values are signed."""
        layout = self._layout
        if self._palette or self._table:
            return _WHOLE[0 if self._palette else 1]
        if layout.kind != "f" and not (self._slope % 1 or self._intercept % 1):
            ends = [end * self._slope + self._intercept for end in layout.range]
            for dtype in _WHOLE[2 if self.is_scaled else 0 :]:
                if np.iinfo(dtype).min <= min(ends) and max(ends) <= np.iinfo(dtype).max:
                    return dtype
        return _FLOAT32

    @property
    def white(self) -> int | None:
        """The highest value that there can be, if the values start at 0 and are not scaled."""
        if self.dtype.kind != "u":
            return None
        bits = 8 if self._palette else self._table.bits if self._table else self._layout.stored
        return (1 << bits) - 1

    def apply(self, stored: Array) -> Array:
        if self._palette:
            colours = [table.look_up_bytes(stored) for table in self._palette]
            return np.concatenate(colours, axis=2).astype(self.dtype)
        values, least, most = stored, *self._layout.range
        if self._table:
            values, least, most = self._table.look_up(stored), 0, self.white or 0
            values = values.astype(self.dtype).clip(least, most)
        if self._layout.colours == "MONOCHROME1":
            values = -values if self._layout.kind == "f" else least + most - values
        with np.errstate(over="ignore", invalid="ignore"):
            if self.is_scaled and self._slope == 1 and self.dtype.kind == "i":
                # Most CT. A sum that wraps on the way ends right, since the result fits.
                intercept = np.int64(self._intercept).astype(self.dtype)
                return np.asarray(values.astype(self.dtype) + intercept)
            if self.is_scaled:
                values = values * np.float64(self._slope) + self._intercept
            return values.astype(self.dtype, copy=False)
