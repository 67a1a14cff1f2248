"""DICOM series, against SimpleITK."""

import io
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import SimpleITK as sitk
from pydicom import uid

import keras_stream as ks
from keras_stream.formats.dicom import find_series, finding, open_series, series_at
from keras_stream.storage.local import Storage
from tests.support.dicom import (
    AXIAL,
    BUNDLED,
    PRIVATE_UID,
    SECRETS,
    decimals,
    dicom,
    item,
    noise,
    series,
)
from tests.support.mutations import mutations

SLICES = noise((5, 6, 8))
TO_RAS = np.array([-1, -1, 1])


def opened(path):
    return open_series(Storage(), series_at(Storage(), str(path)))


def slices_of(volume):
    voxels = volume.read()
    assert (voxels.shape, voxels.dtype) == (volume.shape, volume.dtype)
    return voxels.transpose(2, 1, 0, 3)


def assert_is_as_in_itk(volume, image):
    np.testing.assert_allclose(slices_of(volume)[..., 0], sitk.GetArrayFromImage(image), rtol=1e-6)
    for index in [(0, 0, 0), (3, 0, 0), (0, 3, 0), (1, 2, 4)]:
        expected = TO_RAS * image.TransformIndexToPhysicalPoint(index)
        np.testing.assert_allclose((volume.affine @ (*index, 1))[:3], expected, atol=1e-3)


def by_itk(folder):
    files = sitk.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder))
    return sitk.ReadImage(files, sitk.sitkFloat64)


def test_a_real_series():
    folder = BUNDLED / "dicomdirtests/98892001/CT5N"
    assert_is_as_in_itk(opened(folder), by_itk(folder))


@pytest.mark.parametrize(
    ("orientation", "step"),
    [
        (AXIAL, (0, 0, -2.5)),
        ((0, 1, 0, 0, 0, -1), (1.25, 0, 0)),
        ((1, 0, 0, 0, 0, -1), (0, 3, 0)),
        ((0.8, 0.6, 0, -0.36, 0.48, 0.8), (0.96, -1.28, 1.2)),
    ],
)
def test_order_place_and_scaling_by_slice(tmp_path, orientation, step):
    def each(k):
        return {"RescaleSlope": 1 + k / 4, "RescaleIntercept": -1000 - k}

    series(tmp_path, SLICES, step, orientation, each, BitsStored=12)
    assert_is_as_in_itk(opened(tmp_path), by_itk(tmp_path))


@pytest.mark.parametrize("colours", ["MONOCHROME1", "MONOCHROME2"])
def test_whole_numbers_stay_whole(tmp_path, colours):
    scaling = {"RescaleSlope": 1, "RescaleIntercept": -1024, "PhotometricInterpretation": colours}
    series(tmp_path, SLICES, BitsStored=12, syntax=uid.JPEGLosslessSV1, **scaling)
    assert opened(tmp_path).dtype == np.int16
    assert_is_as_in_itk(opened(tmp_path), by_itk(tmp_path))


def test_signed_values_and_their_padding(tmp_path):
    slices = noise((5, 6, 8), -100, 32767, "int16")
    slices[:, 0] = -32768
    series(tmp_path, slices, RescaleSlope=1, RescaleIntercept=-1024)
    assert slices_of(opened(tmp_path)).min() == -33792
    assert_is_as_in_itk(opened(tmp_path), by_itk(tmp_path))


def test_a_tilted_gantry_puts_each_voxel_where_its_own_file_does(tmp_path):
    paths = series(tmp_path, SLICES, orientation=(1, 0, 0, 0, 0.96, -0.28))
    volume = opened(tmp_path)
    for k, path in enumerate(paths):
        expected = TO_RAS * sitk.ReadImage(str(path)).TransformIndexToPhysicalPoint((7, 5, 0))
        np.testing.assert_allclose((volume.affine @ (7, 5, k, 1))[:3], expected, atol=1e-4)


def test_rounded_positions_are_even(tmp_path):
    series(tmp_path, SLICES, each=lambda k: {"ImagePositionPatient": [0, 0, round(k * 0.625, 1)]})
    assert opened(tmp_path).affine[2, 2] == 0.625


@pytest.mark.parametrize("digits", [2, 3, 4])
def test_rounded_oblique_positions_give_the_very_grid_of_itk(tmp_path, digits):
    orientation = (0.8, 0.6, 0, -0.168, 0.224, 0.96)
    step = 3 * np.cross(orientation[:3], orientation[3:])
    step += 0.7 * 10.0**-digits / 4  # Rounding moves the last slice by one in its last digit.

    def each(k):
        return {"ImagePositionPatient": [f"{it:.{digits}f}" for it in k * step]}

    series(tmp_path, SLICES, orientation=orientation, each=each)
    image = by_itk(tmp_path)
    axes = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    assert abs(image.GetSpacing()[2] - 3) > 1e-6
    # ITK compares only images whose grids are this close.
    np.testing.assert_allclose(opened(tmp_path).affine[:3, :3], TO_RAS[:, None] * axes, atol=5e-7)


@pytest.mark.parametrize("verbose", [False, True])
def test_the_bar_for_headers_follows_verbose(tmp_path, monkeypatch, capsys, verbose):
    monkeypatch.setattr("keras_stream._util.progress._DELAY_SECONDS", 0)
    find_series(Storage(), list(map(str, series(tmp_path, SLICES))), verbose)
    assert ("Reading headers" in capsys.readouterr().err) == verbose


def enhanced(path=None, heights=(0, 2, 4, 6, 8), **elements):
    frames = [
        item(
            PlanePositionSequence=[item(ImagePositionPatient=[1, 2, height])],
            PixelValueTransformationSequence=[item(RescaleSlope=2, RescaleIntercept=-height)],
        )
        for height in heights
    ]
    shared = item(
        PlaneOrientationSequence=[item(ImageOrientationPatient=decimals(AXIAL))],
        PixelMeasuresSequence=[item(PixelSpacing=[0.5, 0.75])],
    )
    groups = {
        "PerFrameFunctionalGroupsSequence": frames,
        "SharedFunctionalGroupsSequence": [shared],
    }
    own = {"SOPClassUID": uid.EnhancedCTImageStorage, "NumberOfFrames": 5, "Modality": "CT"}
    return dicom(SLICES, path, **own, **groups, **elements)


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.JPEG2000Lossless])
def test_an_enhanced_file(tmp_path, syntax):
    heights = np.array([4, 0, 8, 2, 6])
    enhanced(tmp_path / "ct.dcm", heights.tolist(), syntax=syntax)
    volume = opened(tmp_path / "ct.dcm")
    expected = (2 * SLICES - heights[:, None, None])[heights.argsort()]
    np.testing.assert_array_equal(slices_of(volume)[..., 0], expected)
    enhanced(tmp_path / "ct.dcm", syntax=syntax)
    image = sitk.ReadImage(str(tmp_path / "ct.dcm"))
    expected = TO_RAS * image.TransformIndexToPhysicalPoint((1, 2, 3))
    np.testing.assert_allclose((volume.affine @ (1, 2, 3, 1))[:3], expected)


@pytest.mark.parametrize("key", ["TemporalPositionIdentifier", "EchoTime", "DiffusionBValue"])
def test_volumes_at_the_same_positions_are_channels(tmp_path, key):
    for name, number in zip("abc", (10, 2, 7), strict=True):
        series(
            tmp_path, SLICES + number, each=lambda k: {"TriggerTime": k}, name=name, **{key: number}
        )
    np.testing.assert_array_equal(slices_of(opened(tmp_path)), SLICES[..., None] + [2, 7, 10])
    (tmp_path / "b3").unlink()
    with pytest.raises(ValueError, match=r"has 3 slices, while that of .* has 2"):
        opened(tmp_path)


@pytest.mark.parametrize(
    ("third", "cause"),
    [
        ({"ImagePositionPatient": [-20, 31, 19.5]}, "slices seem to be missing.* 5 mm apart"),
        ({"ImagePositionPatient": [-20, 31, 12.8]}, "unevenly spaced"),
        ({"ImagePositionPatient": [-17, 31, 12]}, "4 pixels beside"),
        ({"ImagePositionPatient": [-20, 31, 7]}, "same position"),
        ({"ImagePositionPatient": None}, "lacks ImagePositionPatient"),
        ({"ImageOrientationPatient": [0, 1, 0, 0, 0, -1]}, "different orientations"),
        ({"PixelSpacing": [0.5, 0.8]}, "different pixel spacings"),
        ({"PixelSpacing": None}, "no valid PixelSpacing"),
        ({"Rows": 8, "Columns": 6}, "different sizes"),
        ({"ImageType": ["ORIGINAL", "PRIMARY", "MOSAIC"]}, "mosaics"),
        ({"PixelData": None}, "ends before its pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_even_stack_is_refused(tmp_path, third, cause):
    series(tmp_path, SLICES, each=lambda k: third if k == 2 else {})
    with pytest.raises(ks.KerasStreamError, match=cause):
        opened(tmp_path)


def test_copies_two_series_and_single_images_are_refused(tmp_path):
    paths = series(tmp_path, SLICES)
    with pytest.raises(ValueError, match="but 1 single image"):
        opened(paths[0])
    series(tmp_path, SLICES, name="copy")
    with pytest.raises(ValueError, match="which volume each belongs to"):
        opened(tmp_path)
    series(tmp_path, SLICES, name="copy", SeriesInstanceUID=PRIVATE_UID + ".9")
    with pytest.raises(ValueError, match="holds 2 series"):
        opened(tmp_path)


def test_the_limit_is_held_against_the_headers(tmp_path):
    series(tmp_path, SLICES, syntax=uid.JPEGLSLossless, Rows=30000, Columns=30000)
    with pytest.raises(ValueError, match="over the limit"):
        opened(tmp_path)


def test_series_are_found_among_scouts_and_reports(tmp_path):
    study = tmp_path / "patient [1]" / "study"
    first = series(study, SLICES)
    second = series(study, SLICES, name="other", SeriesInstanceUID=PRIVATE_UID + ".7")
    (study / "more").mkdir()
    second[0] = second[0].rename(study / "more" / "rest")
    series(study, SLICES[:1], name="scout", ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    planes = [AXIAL, (0, 1, 0, 0, 0, -1), (1, 0, 0, 0, 0, -1)]
    series(
        study / "survey",
        SLICES[:3],
        each=lambda k: {"ImageOrientationPatient": list(planes[k])},
        SeriesInstanceUID=PRIVATE_UID + ".8",
    )
    dicom(SLICES[0], study / "screen.dcm", Modality="OT")
    shutil.copy(BUNDLED / "reportsi.dcm", study)
    shutil.copy(BUNDLED / "dicomdirtests/DICOMDIR", study.parent)
    (study / "notes.txt").write_text("no DICOM")
    files = series_at(Storage(), str(study.parent / "DICOMDIR"))
    with pytest.warns(ks.KerasStreamWarning, match="without an image, 4 scouts, 1 unplaced image"):
        found = find_series(Storage(), files)
    assert found == [sorted(map(str, first)), sorted(map(str, second))]


def test_a_damaged_last_slice_fails_its_series(tmp_path):
    last = series(tmp_path, SLICES)[-1]
    last.write_bytes(last.read_bytes()[:400])
    (found,) = find_series(Storage(), series_at(Storage(), str(tmp_path)))
    with pytest.raises(ValueError, match=last.name):
        open_series(Storage(), found)


class Counting(Storage):
    def __init__(self):
        super().__init__()
        self.files = []

    def open(self, path):
        self.files.append(file := io.BytesIO(super().read(path)))
        file.close = lambda: None
        return file


def test_among_many_files_few_headers_and_no_pixels_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(finding, "_MOST_READ_IN_FULL", 10)
    paths = series(tmp_path, noise((20, 256, 256)))
    storage = Counting()
    (found,) = find_series(storage, list(map(str, paths)))
    assert (len(found), len(storage.files)) == (20, 8)
    assert open_series(storage, found).shape == (256, 256, 20, 1)
    assert max(file.tell() for file in storage.files) == 1 << 14


def test_a_header_may_be_long(tmp_path):
    long = [item(TextValue="text" * 5000) for _ in range(4)]
    for own in long:
        own.is_undefined_length_sequence_item = True
    series(tmp_path, noise((2, 256, 256)), ContentSequence=long)
    assert opened(tmp_path).shape == (256, 256, 2, 1)


@pytest.mark.filterwarnings("error")
def test_a_damaged_series_gives_voxels_or_our_error_and_names_no_patient(tmp_path, caplog):
    path = series(tmp_path / "classic", SLICES[:3], RescaleSlope=1, RescaleIntercept=-5)[1]
    said, read = [], 0
    enhanced(whole := tmp_path / "enhanced" / "ct.dcm")
    for target in (path, whole):
        for content in mutations([target.read_bytes()], 150):
            target.write_bytes(content)
            try:
                volume = opened(target.parent)
                assert np.isfinite(volume.affine).all() and slices_of(volume).size
                read += 1
            except ks.KerasStreamError as error:
                while error:
                    said.append(repr(error))
                    error = error.__cause__ or error.__context__
    assert read > 20 and len(said) > 20
    assert not [secret for secret in SECRETS if secret in "".join(said) + caplog.text]


def test_a_loaded_series_is_turned_to_ras(tmp_path):
    series(
        tmp_path, SLICES, (1.25, 0, 0), (0, 1, 0, 0, 0, -1), RescaleSlope=0.5, RescaleIntercept=3
    )
    expected = sitk.GetArrayFromImage(sitk.DICOMOrient(by_itk(tmp_path), "RAS")).T
    np.testing.assert_array_equal(ks.load_volume(tmp_path)[..., 0], expected)


def test_a_sequence_of_studies_keeps_the_patient_out_of_the_cache(tmp_path):
    for number, patient in enumerate(["a/1", "a/2", "b/3"]):
        study = tmp_path / patient / "study"
        series(study / "ct", SLICES + number, SeriesInstanceUID=f"{PRIVATE_UID}.2.{number}")
    shutil.copy(BUNDLED / "dicomdirtests/DICOMDIR", study.parent)
    seq = ks.VolumeSequence(
        tmp_path, labels="inferred", batch_size=3, shuffle=False, cache=True, workers=0
    )
    volumes, labels = seq[0]
    expected = [(SLICES + number).T[::-1, ::-1] for number in range(3)]
    np.testing.assert_array_equal(volumes[..., 0], expected)
    assert labels.tolist() == [0, 0, 1] and len(seq.patches(4, per_sample=1)[0][0])
    files = Path(os.environ["KERAS_STREAM_CACHE"]).rglob("*")
    cached = b"".join(file.read_bytes() for file in files if file.is_file())
    assert cached and not [secret for secret in SECRETS if secret.encode() in cached]


def test_a_mask_that_simpleitk_drew_on_a_series_fits_it(tmp_path):
    folder = tmp_path / "images" / "case"
    series(folder, SLICES, (0.96, -1.28, 1.2), (0.8, 0.6, 0, -0.36, 0.48, 0.8))
    (tmp_path / "masks").mkdir()
    sitk.WriteImage(by_itk(folder) > 2000, str(tmp_path / "masks" / "case.nii.gz"))
    volumes, masks = ks.VolumeSequence(tmp_path / "images", tmp_path / "masks", workers=0)[0]
    np.testing.assert_array_equal(masks, volumes > 2000)


def test_listed_folders_are_scans_of_their_own_whatever_their_uid(tmp_path):
    for number in range(2):
        series(tmp_path / str(number), SLICES + number, AcquisitionNumber=number)
    with pytest.raises(ValueError, match="Pass a list of the folders"):
        opened(tmp_path)
    seq = ks.VolumeSequence([tmp_path / "0", tmp_path / "1"], labels=[0, 1], workers=0)
    volumes, labels = seq[0]
    assert volumes.min(axis=(1, 2, 3, 4)).tolist() == (SLICES.min() + labels).tolist()
