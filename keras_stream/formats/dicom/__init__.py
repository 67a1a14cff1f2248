"""DICOM series: which files belong together, and the volume that they make."""

from keras_stream.formats.dicom.finding import DICOM_FILES, find_series, series_at
from keras_stream.formats.dicom.series import DECODING, open_series

__all__ = ["DECODING", "DICOM_FILES", "find_series", "open_series", "series_at"]
