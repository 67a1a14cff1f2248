"""`inspect`, `check` and `preview` on scans, huge scenes, instance masks and keypoints."""

import json
import shutil

import numpy as np
import pytest
import tifffile

import keras_stream as ks
from keras_stream import scene
from keras_stream.cli.main import main
from keras_stream.media.image import decoding
from tests.sources import test_instances
from tests.support import dicom
from tests.support.helpers import photo, save_image
from tests.support.scans import affine_of, noise, save_scan

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")
MASK = (noise() > 800).astype(np.uint8)


def nnunet(root):
    for number in range(3):
        affine = affine_of((-1, 1, 2 + number))
        for channel in range(2):
            voxels = noise(seed=2 * number + channel)
            save_scan(root / f"imagesTr/a{number}_000{channel}.nii.gz", voxels, affine)
        save_scan(root / f"labelsTr/a{number}.nii.gz", MASK, affine)
    for channel in range(2):
        save_scan(root / f"imagesTs/b_000{channel}.nii.gz", noise(seed=10 + channel))
    (root / "dataset.json").write_text(json.dumps({"labels": {"background": 0, "liver": 1}}))
    return root


def decathlon(root):
    for number in range(3):
        save_scan(root / f"imagesTr/a_{number}.nii.gz", noise((7, 6, 5, 2), number))
        save_scan(root / f"labelsTr/a_{number}.nii.gz", MASK)
    (root / "imagesTr/._a_0.nii.gz").write_bytes(b"\0\5\26\7")
    (root / "imagesTs").mkdir()
    (root / "dataset.json").write_text(json.dumps({"labels": {"0": "background", "1": "liver"}}))
    return root


def named(*patterns):
    def make(root):
        for number in range(3):
            for at, pattern in enumerate(patterns):
                voxels = MASK if "seg" in pattern else noise(seed=10 * number + at)
                save_scan(root / pattern.format(number), voxels)
        return root

    return make


def ct_series(root):
    for number in range(3):
        uid = f"{dicom.PRIVATE_UID}.2.{number}"
        dicom.series(
            root / f"p{number}/ct", dicom.noise((5, 6, 7), seed=number), SeriesInstanceUID=uid
        )
    return root


@pytest.mark.parametrize(
    ("make", "count", "channels", "y_shape"),
    [
        (nnunet, 3, 2, (7, 6, 5, 1)),
        (lambda root: nnunet(root) / "imagesTr", 3, 2, (7, 6, 5, 1)),
        (decathlon, 3, 2, (7, 6, 5, 1)),
        (named("images/a{}.nii", "masks/a{}_seg.nii"), 3, 1, (7, 6, 5, 1)),
        (
            named("images/train/a{}.nii", "labels/train/a{}_seg.nii", "images/test/b{}.nii"),
            3,
            1,
            (7, 6, 5, 1),
        ),
        (named("a{}.nii", "a{}_seg.nii"), 3, 1, (7, 6, 5, 1)),
        (named("a{0}/a{0}_t1.nii", "a{0}/a{0}_t2.nii", "a{0}/a{0}_seg.nii"), 3, 2, (7, 6, 5, 1)),
        (named("ill/a{}.nii", "well/b{}.nii"), 6, 1, ()),
        (named("sub-0{}/t1.nii", "sub-0{}/t2.nii"), 6, 1, None),
        (named("a{}.img"), 3, 1, None),
        (lambda root: named("a{}.nii.gz")(root) / "a[01].nii.gz", 2, 1, None),
        (lambda root: named("a{}.nii.gz")(root) / "a1.nii.gz", 1, 1, None),
        (ct_series, 3, 1, None),
        (lambda root: ct_series(root) / "p0/ct", 1, 1, None),
    ],
)
def test_each_layout_of_scans_gets_its_call(cli, tmp_path, make, count, channels, y_shape):
    path = make(tmp_path)
    report = cli("inspect", path, "--json")
    seq = eval(report["python"], {"ks": ks}).with_options(batch_size=1, workers=0)
    x, *y = seq[0]
    assert (report["kind"], report["samples"], seq.num_samples) == ("scans", count, count)
    assert report["channels"] == {str(channels): count}
    assert x.shape == (1, 7, 6, 5, channels)
    assert (y[0].shape[1:] if y else None) == y_shape
    assert cli("check", path, "--json")["ok"]


def test_inspect_shows_grids_and_classes(cli, tmp_path):
    report = cli("inspect", nnunet(tmp_path), "--json")
    assert (report["sizes"], report["orientations"]) == ({"7x6x5": 3}, {"LAS": 3})
    assert list(report["spacings"]) == ["1x1x2 mm", "1x1x3 mm", "1x1x4 mm"]
    assert list(eval(report["splits"], {"ks": ks})) == ["train", "test"]
    text = cli("inspect", tmp_path)
    assert "spacing=(1.0, 1.0, 3.0)" in text
    assert "'liver'" in text


def test_flat_images_in_the_layout_of_nnunet_are_pairs(cli, tmp_path):
    for number in range(2):
        save_image(tmp_path / f"imagesTr/a{number}_0000.png", photo(8, 8, number))
        save_image(tmp_path / f"labelsTr/a{number}.png", np.full((8, 8), number, np.uint8))
    seq = eval(cli("inspect", tmp_path, "--json")["python"], {"ks": ks})
    assert seq.with_options(workers=0).ordered()[0][1][:, 0, 0, 0].tolist() == [0, 1]


def test_check_finds_what_spoils_scans(cli, tmp_path):
    root = nnunet(tmp_path)
    save_scan(root / "labelsTr/a0.nii.gz", MASK, affine_of((-1, 1, 2), origin=(0, 0, 5)))
    damaged = root / "imagesTr/a1_0001.nii.gz"
    damaged.write_bytes(damaged.read_bytes()[:-40])
    for channel in range(2):  # The third case again, stored in another way.
        voxels = noise(seed=4 + channel)[::-1].astype(np.float32)
        save_scan(root / f"imagesTs/c_000{channel}.nii", voxels, affine_of((1, 1, 4)))
    save_scan(root / "labelsTr/stray.nii.gz", MASK)
    report = cli("check", root, "--json", status=1)
    assert ["another grid" in bad["reason"] for bad in report["bad"]] == [True, False]
    assert "a1_0001" in report["bad"][1]["reason"]
    [leak] = report["leaks"]
    assert ("a2_0000" in leak["first"][0], "c_0000" in leak["second"][0]) == (True, True)
    assert report["unchecked"] == [str(root / "labelsTr/stray.nii.gz")]


def test_sets_of_scans_in_different_sizes_are_compared(cli, tmp_path):
    save_scan(tmp_path / "a/0.nii", noise((4, 4, 4)))
    save_scan(tmp_path / "a/1.nii", noise())
    save_scan(tmp_path / "b/0.nii", noise())
    assert len(cli("check", tmp_path / "a", tmp_path / "b", "--json", status=1)["leaks"]) == 1


@pytest.mark.parametrize("ending", [".dcm", ""])
def test_single_dicom_files_are_images(cli, tmp_path, ending):
    for number in range(4):
        path = tmp_path / "set" / "ab"[number % 2] / f"{number}{ending}"
        dicom.dicom(dicom.noise((8, 8), seed=number), path, BitsStored=12)
    report = cli("inspect", tmp_path / "set", "--json")
    assert (report["formats"], report["classes"]) == ({"DICOM": 4}, {"a": 2, "b": 2})
    assert cli("check", tmp_path / "set", "--json")["ok"]


def test_nothing_about_a_patient_is_printed(cli, tmp_path, capsys):
    root = ct_series(tmp_path / "set")
    (root / "p1/ct/IM3").unlink()
    damaged = root / "p2/ct/IM0"
    damaged.write_bytes(damaged.read_bytes()[:-20])
    report = cli("check", root, "--json", status=1)
    assert len(report["bad"]) == 2
    sheet = cli("preview", root, "-o", tmp_path / "sheet.png", "--json")
    statuses = [main([command, str(root), "--workers", "0"]) for command in ("inspect", "check")]
    assert statuses == [0, 1]
    said = [report, sheet, capsys.readouterr()]
    assert [secret for secret in dicom.SECRETS if secret in str(said)] == []


def test_scans_can_be_timed_and_packed(cli, tmp_path):
    root = ct_series(tmp_path / "set")
    assert cli("bench", root, "--seconds", 0.01, "--json")["samples"] == 3
    assert cli("pack", root, tmp_path / "packed", "--json")["samples"] == 3


@pytest.fixture
def huge_scenes(tmp_path, monkeypatch):
    """Small files stand in, and nothing may decode one whole."""
    monkeypatch.setitem(scene._MOST_LOADED, 2, 1000)
    monkeypatch.setattr(decoding, "_decode_tiff", lambda *_: pytest.fail("Decoded whole."))
    for name, bands in (("images", 6), ("masks", 1)):
        (tmp_path / "set" / name).mkdir(parents=True)
        for number in range(3):
            pixels = dicom.noise((64, 96, bands), 0, 3, "uint8", number).squeeze()
            options = {"photometric": "minisblack", "planarconfig": "contig", "compression": "zlib"}
            tifffile.imwrite(
                tmp_path / f"set/{name}/{number}.tif", pixels, tile=(16, 16), **options
            )
    return tmp_path / "set"


def test_huge_scenes_are_read_by_windows(cli, huge_scenes, tmp_path):
    assert "seq.patches" in cli("inspect", huge_scenes)
    seq = eval(cli("inspect", huge_scenes, "--json")["python"], {"ks": ks})
    assert seq.with_options(workers=0).patches(16)[0][0].shape[1:] == (16, 16, 6)
    sheet = cli("preview", huge_scenes, "-o", tmp_path / "sheet.png", "--json")
    assert sheet["labels"] == ["all of 64 x 96, before any step"] * 3
    assert cli("check", huge_scenes, "--json")["ok"]

    other = shutil.copytree(huge_scenes, tmp_path / "other")
    with tifffile.TiffFile(other / "images/1.tif") as tiff:
        last_tile = tiff.pages[0].dataoffsets[-1]
    with open(other / "images/1.tif", "r+b") as file:
        file.seek(last_tile)
        file.write(bytes(30))
    report = cli("check", huge_scenes, other, "--json", status=1)
    assert (len(report["bad"]), len(report["leaks"])) == (1, 2)


def test_instance_masks_and_keypoints_are_found_and_checked(cli, tmp_path, capsys):
    path = test_instances.write(tmp_path)
    report = cli("inspect", path, "--json")
    _, y = eval(report["python"], {"ks": ks}).with_options(workers=0)[0]
    assert y.keys() == {"boxes", "labels", "masks", "keypoints"}
    assert cli("inspect", tmp_path / "labels", "--json")["with_boxes"] == ["masks"]

    test_instances.edit(path, lambda data: data["annotations"][0].update(segmentation=[]))
    [bad] = cli("check", path, "--json", status=1)["bad"]
    assert "no mask" in bad["reason"]

    test_instances.edit(
        path, lambda data: [it.pop("segmentation") for it in data["annotations"][2:]]
    )
    assert main(["inspect", str(path)]) == 0
    out, err = capsys.readouterr()
    assert "boxes with keypoints," in out
    assert "masks are not read" in err
