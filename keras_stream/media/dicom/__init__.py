"""One DICOM file: its header, its frames and what their values mean."""
