"""A DICOM file as one image."""

from typing import Any, BinaryIO, NamedTuple

import numpy as np

from keras_stream._util.trees import Array
from keras_stream.media.dicom.codecs import codec_of
from keras_stream.media.dicom.frames import DicomFile
from keras_stream.media.dicom.header import Header, read_header
from keras_stream.media.dicom.values import Meaning

_MEASURED = ("CT", "MR", "PT", "NM", "SEG", "RTDOSE")
"""The modalities whose numbers are amounts, so that the highest that fits is not white."""


class Picture(NamedTuple):
    """What the header says of the first frame."""

    header: Header
    meaning: Meaning

    @classmethod
    def of(cls, header: Header) -> "Picture":
        return cls(header, Meaning(header.layout, header.frame(0)))

    @classmethod
    def in_file(cls, file: BinaryIO) -> "Picture":
        return cls.of(read_header(file))

    @property
    def white(self) -> int | None:
        """The value of white, for an X-ray or photo whose header says so."""
        return None if self._is_measured else self.meaning.white

    @property
    def dtype(self) -> np.dtype[Any]:
        # A signed or scaled X-ray has no white, and must not pass among those that have.
        if not self._is_measured and self.meaning.white is None:
            return np.dtype(np.float32)
        # The CTs of all makers are then alike, however many bits they store.
        return np.dtype(np.int32) if self.meaning.dtype.kind == "i" else self.meaning.dtype

    @property
    def _is_measured(self) -> bool:
        return self.meaning.channels == 1 and self.header.text("Modality") in _MEASURED

    @property
    def is_lossy(self) -> bool | None:
        place = self.header.pixel_data
        return codec_of(self.header.syntax).is_lossy if place and place.length is None else False

    def pixels(self, file: DicomFile, keep_indices: bool) -> Array:
        """With `keep_indices`, the numbers are the stored ones."""
        stored = next(file.frames())
        values = (
            stored if keep_indices else self.meaning.apply(stored).astype(self.dtype, copy=False)
        )
        return np.require(values, requirements=["C", "W", "A"])
