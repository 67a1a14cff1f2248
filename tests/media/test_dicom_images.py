"""Single DICOM images, against SimpleITK and pydicom."""

import json
import logging
import os
import struct
import sys
import tarfile
import traceback
import warnings
from pathlib import Path

import keras
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from pydicom import uid

import keras_stream as ks
from tests.support.dicom import BUNDLED, PATIENT, SECRETS, dicom, item, noise
from tests.support.helpers import photo, save_image, stacked
from tests.support.mutations import mutations

READ = {"workers": 0, "shuffle": False, "verbose": False}


def values(file, **options):
    return ks.load_image(file, color_mode=None, dtype="float32", first_frame=True, **options)


def by_itk(path):
    return np.atleast_3d(sitk.GetArrayFromImage(sitk.ReadImage(str(path)))[0])


@pytest.mark.parametrize(
    "name",
    [
        *("CT_small", "693_J2KI", "J2K_pixelrep_mismatch", "JPEG2000", "GDCMJ2K_TextGBR"),
        *("JPEG-lossy", "JPGExtended", "JPEGLSNearLossless_16", "image_dfl", "ExplVR_BigEnd"),
        *("MR_small_RLE", "MR_small_bigendian", "MR_small_implicit", "MR_small_padded"),
        *("MR_small_jp2klossless", "MR_small_jpeg_ls_lossless", "SC_jpeg_no_color_transform"),
        *("SC_rgb_jpeg_app14_dcmd", "SC_rgb_jpeg_gdcm", "SC_rgb_dcmtk_+eb+cr"),
        *("SC_rgb_dcmtk_+eb+cy+n1", "SC_rgb_dcmtk_+eb+cy+s2", "SC_rgb_jls_lossy_line"),
        *("SC_rgb_rle_2frame", "SC_rgb_small_odd_big_endian", "SC_ybr_full_422_uncompressed"),
        *("examples_jpeg2k", "examples_overlay", "examples_palette", "examples_ybr_color"),
    ],
)
def test_real_files_have_the_values_of_simpleitk(name):
    path = BUNDLED / f"{name}.dcm"
    np.testing.assert_array_equal(values(path), by_itk(path))


def test_a_real_x_ray_is_inverted_and_scaled():
    path = BUNDLED / "dicomdirtests" / "77654033" / "CR1" / "6154"
    assert pydicom.dcmread(path).PhotometricInterpretation == "MONOCHROME1"
    np.testing.assert_allclose(ks.load_image(path, color_mode=None), by_itk(path), rtol=1e-6)


def test_a_jpeg_with_a_broken_marker_has_the_colours_of_its_header():
    pale_slide = ks.load_image(BUNDLED / "SC_rgb_jpeg.dcm")  # SimpleITK takes seconds for it.
    np.testing.assert_allclose(pale_slide.mean(axis=(0, 1)), 244, atol=0.1)


def test_colours_of_16_bits_are_those_of_pydicom():
    path = BUNDLED / "SC_rgb_rle_16bit.dcm"
    np.testing.assert_array_equal(ks.load_image(path), pydicom.dcmread(path).pixel_array)


LOSSLESS = [
    *(uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian, uid.RLELossless),
    *(uid.JPEGLosslessSV1, uid.JPEGLSLossless, uid.JPEG2000Lossless, uid.HTJ2KLossless),
]


@pytest.mark.parametrize("syntax", LOSSLESS, ids=lambda syntax: syntax.keyword)
def test_each_lossless_syntax_keeps_the_values(syntax, capfd):
    for pixels, bits in [
        (noise((33, 35, 1)), 12),
        (noise((33, 35, 1), -2048, 2048, "int16"), 12),
        (noise((33, 35, 1), -30000, 30000, "int16"), 16),
        (photo(33, 35), 8),
    ]:
        content = dicom(pixels.squeeze(), syntax=syntax, Modality="MR", BitsStored=bits)
        np.testing.assert_array_equal(values(content), pixels)
        with pytest.raises(ValueError, match=r"cut short|truncated|ends before"):
            values(content[:-200])
    assert not capfd.readouterr().err


def test_lossless_colours_are_converted_as_the_header_says():
    rgb = photo(8, 8)
    ybr = pydicom.pixels.convert_color_space(rgb, "RGB", "YBR_FULL")
    for syntax in (uid.RLELossless, uid.JPEGLosslessSV1, uid.JPEGLSLossless):
        content = dicom(ybr, syntax=syntax, PhotometricInterpretation="YBR_FULL")
        np.testing.assert_allclose(values(content), rgb, atol=1)


def test_bits_beside_the_value_are_dropped():
    pixels = noise((4, 6, 1), -2048, 2048, "int16")
    with_overlay = pixels & 0xFFF | 0x4000
    np.testing.assert_array_equal(values(dicom(with_overlay[..., 0], BitsStored=12)), pixels)
    shifted = dicom(pixels[..., 0] << 4 | 5, BitsStored=12, HighBit=15)
    np.testing.assert_array_equal(values(shifted), pixels)


def test_single_bits_floats_and_tables():
    flags = noise((3, 5), 0, 2, "uint8")
    packed = {"BitsAllocated": 1, "BitsStored": 1, "PixelData": pydicom.pixels.pack_bits(flags)}
    np.testing.assert_array_equal(values(dicom(flags, **packed))[..., 0], flags * 255)
    floats = np.float32([[-1.5, 2.25]])
    content = dicom(floats, PixelData=None, FloatPixelData=floats.tobytes())
    np.testing.assert_array_equal(values(content)[..., 0], floats)
    table = item(LUTDescriptor=[3, 10, 16], LUTData=np.uint16([7, 900, 40000]).tobytes())
    content = dicom(np.uint16([[0, 11, 99]]), ModalityLUTSequence=[table])
    assert values(content).ravel().tolist() == [7, 900, 40000]


def test_a_file_without_a_preamble_and_one_that_starts_as_a_tiff():
    pixels = noise((4, 6), 0, 256, "uint8")
    content = dicom(pixels, syntax=uid.ImplicitVRLittleEndian)
    bare = content[144 + struct.unpack_from("<I", content, 140)[0] :]
    for variant in (content[132:], bare, b"II*\0" + content[4:]):
        np.testing.assert_array_equal(values(variant)[..., 0], pixels)


def test_only_pictures_are_stretched():
    pixels = np.uint16([[0, 1365, 4095]])
    with pytest.warns(ks.KerasStreamWarning, match="stores white as 4,095"):
        x_ray = ks.load_image(dicom(pixels, BitsStored=12), color_mode="grayscale")
    assert (x_ray.dtype, x_ray.ravel().tolist()) == (np.uint16, [0, 21845, 65535])
    scan = ks.load_image(dicom(pixels, Modality="MR", BitsStored=12), color_mode="grayscale")
    assert (scan.dtype, scan.ravel().tolist()) == (np.uint16, [0, 1365, 4095])
    ct = dicom(pixels, Modality="CT", BitsStored=12, RescaleSlope=1, RescaleIntercept=-1024)
    scan = ks.load_image(ct, color_mode="grayscale")
    assert (scan.dtype, scan.ravel().tolist()) == (np.float32, [-1024, 341, 3071])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (dicom(noise((2, 4, 4)), Modality="MR", NumberOfFrames=2), "2 frames.*first_frame"),
        (dicom(noise((4, 4)), syntax=uid.MPEG2MPML), "MPEG2 Main Profile"),
        (dicom(noise((4, 4)), Rows=9), "32 bytes of pixels, but its header needs 72"),
        (dicom(noise((4, 4)), Rows=2), "32 bytes of pixels, but its header needs 16"),
        (dicom(noise((4, 4)), syntax=uid.JPEG2000Lossless, Rows=3), "another size"),
        (dicom(noise((4, 4)), syntax=uid.RLELossless)[:-8], "cut short"),
        (dicom(noise((4, 4)), syntax=uid.JPEGLSLossless, Rows=65535, Columns=65535), "max_pixels"),
        (dicom(noise((1, 4, 4)), NumberOfFrames=10**9), "limit of 200,000 frames"),
        (dicom(noise((4, 4)), RescaleSlope=0), "no valid RescaleSlope"),
        (dicom(noise((4, 4)), PhotometricInterpretation="CMYK"), "PhotometricInterpretation"),
        (dicom(noise((4, 4)), PhotometricInterpretation="PALETTE COLOR"), "RedPalette"),
        ((BUNDLED / "reportsi.dcm").read_bytes(), r"without an image \(Basic Text SR"),
        (bytes(128) + b"DICM" + bytes(1 << 19), "more than 50,000 elements"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named(content, cause):
    with pytest.raises(ks.KerasStreamError, match=cause):
        ks.load_image(content)


@pytest.fixture
def x_rays(tmp_path):
    """One picture in the depths and polarities of several makers, and as it should come out."""
    levels = noise((24, 24), 0, 4)
    for number, bits in enumerate([12, 14, 16, 10, 8, 12]):
        stored = (levels * (((1 << bits) - 1) // 3)).astype("uint8" if bits == 8 else "uint16")
        dicom(
            (1 << bits) - 1 - stored if number % 2 else stored,
            tmp_path / "rays" / "ab"[number // 3] / (f"{number}.dcm" if number else "IM0"),
            uid.JPEG2000Lossless if number == 1 else uid.ExplicitVRLittleEndian,
            BitsStored=bits,
            PhotometricInterpretation="MONOCHROME1" if number % 2 else "MONOCHROME2",
        )
    (tmp_path / "rays/a/DICOMDIR").write_bytes((BUNDLED / "dicomdirtests/DICOMDIR").read_bytes())
    return tmp_path / "rays", levels[..., None] * 21845


def test_a_folder_of_x_rays_trains_with_default_settings(x_rays):
    folder, expected = x_rays
    cache = Path(os.environ["KERAS_STREAM_CACHE"])
    seq = ks.ImageFolderSequence(folder, image_size=24, cache=True, workers=1, verbose=False)
    layers = [keras.layers.Rescaling(1 / 65535), keras.layers.Flatten(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((24, 24, 3)), *layers])
    model.compile("sgd", "mse")
    with pytest.warns(ks.KerasStreamWarning, match="stretched|rescaled"):
        assert np.isfinite(model.fit(seq, verbose=0).history["loss"]).all()
        images = stacked(seq)
    assert images.shape == (6, 24, 24, 3) and (images == expected).all()
    cached = [file.read_bytes() for file in cache.rglob("*") if file.is_file()]
    assert cached and not [secret for secret in SECRETS if secret.encode() in b"".join(cached)]


@pytest.mark.filterwarnings("ignore:.*(stretched|rescaled)")
def test_every_way_to_images_reads_them(x_rays, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    folder, expected = x_rays
    options = {"image_size": 24, "color_mode": "grayscale", **READ}
    (tmp_path / "ids.csv").write_text("id,target\n3,0\n4,1\n5,0\n")
    table = ks.ImageListSequence.from_table(
        tmp_path / "ids.csv", "id", "target", directory=folder / "b", **options
    )
    files = [folder / "a/1.dcm", folder / "a/2.dcm"]
    cells = {"image": [file.read_bytes() for file in files], "label": [0, 1]}
    pq.write_table(pa.table(cells), tmp_path / "rays.parquet")
    ks.pack(folder, tmp_path / "shards", workers=0, verbose=False)
    with tarfile.open(tmp_path / "rays.tar", "w") as shard:
        (tmp_path / "label").write_text("1")
        shard.add(files[0], "0.dcm")
        shard.add(tmp_path / "label", "0.cls")
    coco = {
        "images": [{"id": 1, "file_name": "a/1.dcm", "height": 24, "width": 24}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [2, 2, 9, 9]}],
        "categories": [{"id": 1, "name": "opacity"}],
    }
    (tmp_path / "boxes.json").write_text(json.dumps(coco))
    for seq in (
        table,
        ks.TableSequence(tmp_path / "rays.parquet", x="image", y="label", **READ),
        ks.TFRecordSequence(tmp_path / "shards", x="image", y="label", dtype="uint16", **options),
        ks.WebDatasetSequence(tmp_path / "rays.tar", x="dcm", y="cls", **READ),
        ks.DetectionSequence(tmp_path / "boxes.json", folder, **options),
    ):
        assert (stacked(seq) == expected).all(), seq
    assert (table.preprocessor()((folder / "b/4.dcm").read_bytes()) == expected).all()


def test_a_scaled_x_ray_does_not_pass_among_others(x_rays):
    dicom(noise((24, 24)), x_rays[0] / "a/0.dcm", RescaleSlope=2, RescaleIntercept=0)
    with pytest.raises(ValueError, match=r"0\.dcm.*float32"):
        ks.ImageFolderSequence(x_rays[0], dtype="uint16", **READ)[0]


def test_a_converted_copy_is_read_in_place_of_its_original(tmp_path):
    dicom(photo(8, 8), tmp_path / "a.dcm")
    save_image(tmp_path / "a.png", photo(8, 8))
    with pytest.warns(ks.KerasStreamWarning, match="copies"):
        assert len(stacked(ks.ImageFolderSequence(tmp_path, labels=None, **READ))) == 1


def test_masks_keep_their_numbers(tmp_path):
    mask = noise((8, 8), 0, 3)
    dicom(photo(8, 8), tmp_path / "images/a.dcm")
    dicom(mask, tmp_path / "masks/a.dcm", BitsStored=12, PhotometricInterpretation="MONOCHROME1")
    pairs = tmp_path / "images", tmp_path / "masks", 8
    np.testing.assert_array_equal(ks.SegmentationSequence(*pairs, **READ)[0][1][0, ..., 0], mask)
    dicom(mask.astype("uint8"), tmp_path / "masks/a.dcm", uid.JPEGBaseline8Bit)
    with pytest.raises(ValueError, match="lossy compression"):
        ks.SegmentationSequence(*pairs, **READ)[0]


def test_without_pydicom_the_extra_is_named(x_rays, monkeypatch):
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(ImportError, match=r"\[medical\]"):
        ks.ImageFolderSequence(x_rays[0], on_error="skip", **READ)


def test_a_damaged_file_gives_pixels_or_our_error_and_names_no_patient(caplog, capfd):
    originals = [
        dicom(noise((6, 6)), syntax=syntax, BitsStored=12, SpecificCharacterSet="ISO_IR 100")
        for syntax in (*LOSSLESS, uid.JPEGExtended12Bit)
    ]
    # Values of the patient in the places that are read, as a wrong length would put them there.
    fields = {"RescaleSlope": "1.0000000000001", "SpecificCharacterSet": "ISO 2022 IR 100"}
    plain = dicom(noise((6, 6)), **fields)
    name = PATIENT["PatientName"][:15].encode()
    planted = [plain.replace(value.encode(), name) for value in fields.values()]
    planted += [plain.replace(b"MONOCHROME2", name[:11])]
    planted += [originals[2].replace(b"1.2.840.10008.1.2.5", b"1.2.826.0.99887766\0")]
    said, read = [], 0
    caplog.set_level(logging.INFO, "pydicom")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for content in (*planted, *mutations(originals, 600)):
            try:
                assert values(content, max_pixels=1 << 12).ndim == 3
                read += 1
            except ks.KerasStreamError as error:
                while error:
                    said += traceback.format_exception_only(error)
                    error = error.__cause__ or error.__context__
    assert read > 100 and len(said) > 100
    text = "".join([*said, caplog.text, *capfd.readouterr()])
    assert not caught and not [secret for secret in SECRETS if secret in text]
