"""Writes DICOM files with pydicom. Each has a patient, who must never be named."""

import io
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
from pydicom import uid
from pydicom.encaps import encapsulate

BUNDLED = Path(pydicom.__file__).parent / "data" / "test_files"
"""Read by path, since `get_testdata_file` downloads what is not installed."""
PRIVATE_UID = "1.2.826.0.1.99887766"
PATIENT = {
    "PatientName": "Zyxwell^Quintana",
    "PatientID": "MRN55443322",
    "PatientBirthDate": "19470613",
    "StudyDate": "20190827",
    "InstitutionName": "Saint Zyxwell",
    "StudyInstanceUID": PRIVATE_UID + ".1",
}
SECRETS = ("Zyxwell", "Quintana", "55443322", "19470613", "20190827", "99887766")
AXIAL = (1, 0, 0, 0, 1, 0)
_CLASSES = {
    "CT": uid.CTImageStorage,
    "MR": uid.MRImageStorage,
    "DX": uid.DigitalXRayImageStorageForPresentation,
}
ENCODERS = {
    uid.JPEGBaseline8Bit: lambda pixels, bits: imagecodecs.jpeg8_encode(pixels, 100),
    uid.JPEGExtended12Bit: lambda pixels, bits: imagecodecs.jpeg8_encode(
        pixels, 100, bitspersample=12
    ),
    uid.JPEGLosslessSV1: lambda pixels, bits: imagecodecs.jpeg8_encode(
        _unsigned(pixels, bits), lossless=True, predictor=1, bitspersample=bits
    ),
    uid.JPEGLSLossless: lambda pixels, bits: imagecodecs.jpegls_encode(_unsigned(pixels, 16)),
    uid.JPEG2000Lossless: lambda pixels, bits: imagecodecs.jpeg2k_encode(
        pixels, codecformat="j2k", reversible=True
    ),
    uid.HTJ2KLossless: lambda pixels, bits: imagecodecs.htj2k_encode(pixels, reversible=True),
}


def _unsigned(pixels, bits):
    return pixels.view(f"u{pixels.itemsize}") & (1 << min(bits, 8 * pixels.itemsize)) - 1


def item(**elements):
    dataset = pydicom.Dataset()
    dataset.update({name: value for name, value in elements.items() if value is not None})
    return dataset


def dicom(pixels, path=None, syntax=uid.ExplicitVRLittleEndian, Modality="DX", **elements):
    """The bytes of a file. `pixels` has frames in front if `NumberOfFrames` is given."""
    frames = pixels if "NumberOfFrames" in elements else pixels[None]
    bits = elements.get("BitsStored", 8 * pixels.itemsize)
    usual = {
        **PATIENT,
        "SOPClassUID": _CLASSES.get(Modality, uid.SecondaryCaptureImageStorage),
        "SOPInstanceUID": f"{PRIVATE_UID}.3.{elements.get('InstanceNumber', 1)}",
        "SeriesInstanceUID": PRIVATE_UID + ".2",
        "Modality": Modality,
        "Rows": frames.shape[1],
        "Columns": frames.shape[2],
        "SamplesPerPixel": 3 if frames.ndim == 4 else 1,
        "PhotometricInterpretation": "RGB" if frames.ndim == 4 else "MONOCHROME2",
        "PlanarConfiguration": 0 if frames.ndim == 4 else None,
        "BitsAllocated": 8 * pixels.itemsize,
        "BitsStored": bits,
        "HighBit": bits - 1,
        "PixelRepresentation": int(pixels.dtype.kind == "i"),
        "PixelData": pixels.tobytes(),
    }
    dataset = item(**usual | elements)
    dataset.file_meta = pydicom.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = syntax
    if syntax == uid.RLELossless:
        dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
        dataset.compress(syntax, encoding_plugin="pydicom", generate_instance_uid=False)
    elif syntax.is_compressed:
        encode = ENCODERS.get(syntax, lambda pixels, bits: pixels.tobytes())
        dataset.PixelData = encapsulate([bytes(encode(frame, bits)) for frame in frames])
    dataset.save_as(file := io.BytesIO(), enforce_file_format=True)
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(file.getvalue())
    return file.getvalue()


def decimals(values):
    return [f"{value:.6f}" for value in values]


def series(folder, slices, step=(0, 0, 2.5), orientation=AXIAL, each=None, name="IM", **elements):
    """A CT whose names and numbers are shuffled. `each` gives further elements for slice k."""
    paths = []
    for k, number in enumerate(np.random.default_rng(0).permutation(len(slices)).tolist()):
        usual = {
            "Modality": "CT",
            "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
            "InstanceNumber": number,
            "ImagePositionPatient": decimals(np.add([-20, 31, 7], np.multiply(k, step))),
            "ImageOrientationPatient": decimals(orientation),
            "PixelSpacing": [0.5, 0.75],
            "SliceThickness": 9,
        }
        paths.append(folder / f"{name}{number}")
        dicom(slices[k], paths[-1], **usual | elements | (each(k) if each else {}))
    return paths


def noise(shape, low=0, high=4096, dtype="uint16", seed=0):
    return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)
