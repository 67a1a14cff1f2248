"""Scans that a table names, and series whose patients' folders lead to their masks."""

import numpy as np
import pandas as pd
import pytest

import keras_stream as ks
from keras_stream.errors import DataError, MissingFileError
from keras_stream.stitching.names import scene_names
from tests.support.dicom import series
from tests.support.scans import noise, save_scan

ONE = {"batch_size": 1, "shuffle": False, "workers": 0, "verbose": False}


def flat(value, dtype=np.int16):
    return np.full((4, 4, 4), value, dtype)


def corners(seq, part=0):
    return [batch[part][0, 0, 0, 0].tolist() for batch in seq]


def test_a_table_names_files_ids_and_folders(tmp_path):
    save_scan(tmp_path / "train/007.nii.gz", flat(1))
    save_scan(tmp_path / "train/b.1.nii", flat(2))
    series(tmp_path / "train/c/study/CT", flat(3))
    save_scan(tmp_path / "test/d/scan.nii", flat(4))
    table = tmp_path / "train.csv"
    table.write_text("id,grade,patient\nc,low,x\n007,high,y\nb.1.nii,low,x\n")
    seq = ks.VolumeSequence.from_table(table, "id", "grade", tmp_path / "train", **ONE)
    assert corners(seq) == [[3], [1], [2]]
    assert (seq.labels.tolist(), seq.class_names) == ([1, 0, 1], ["high", "low"])
    sides = seq.split(0.4, groups="patient")
    assert sorted(side.labels.tolist() for side in sides) == [[0], [1, 1]]
    (tmp_path / "test.csv").write_text("id\nd\n")
    assert corners(seq.like(tmp_path / "test.csv")) == corners(seq.like(tmp_path / "test")) == [[4]]
    frame = pd.DataFrame({"id": ["d"], "grade": ["low"]})
    assert seq.like(frame, directory=tmp_path / "test").labels.tolist() == [1]


def test_a_table_names_the_channels_of_a_sample(tmp_path):
    for number, name in enumerate(["t1", "t2", "seg"]):
        save_scan(tmp_path / f"a_{name}.nii", flat(number))
        save_scan(tmp_path / f"b/b_{name}.nii.gz", flat(10 + number))
    save_scan(tmp_path / "c_t1.nii", flat(0))
    (table := tmp_path / "ages.csv").write_text("id,age\nb,1.5\nc,2.5\na,3.5\n")
    with pytest.raises(DataError, match=r"several scans.*channel_suffixes"):
        ks.VolumeSequence.from_table(table, "id", "age")
    options = {"channel_suffixes": ["_t2", "_t1"], **ONE}
    with pytest.raises(MissingFileError, match=r"1 of the 3 scans .*line 3"):
        ks.VolumeSequence.from_table(table, "id", "age", **options)
    seq = ks.VolumeSequence.from_table(table, "id", "age", on_error="skip", **options)
    with pytest.warns(UserWarning, match="c_t2_t1"):
        read = [(x[0, 0, 0, 0].tolist(), y.item()) for x, y, *_ in seq]
    assert read == [([11, 10], 1.5), ([1, 0], 3.5)]


@pytest.mark.parametrize(
    ("mask", "images", "masks", "suffix"),
    [
        ("masks/p{}.nii.gz", "images", "masks", ""),
        ("masks/p{}/liver.nii.gz", "images/*/study", "masks", ""),
        ("images/p{}/mask.nii", "images", "images", "mask"),
    ],
)
def test_series_are_paired_by_the_folders_above_them(tmp_path, mask, images, masks, suffix):
    for number in (1, 10, 2):
        folder = tmp_path / f"images/p{number}/study/CT"
        series(folder, flat(number), SeriesInstanceUID=f"1.2.{number}")
        _, affine = ks.load_volume(folder, return_affine=True)
        save_scan(tmp_path / mask.format(number), flat(number, np.uint8), affine)

    def opened(**options):
        return ks.VolumeSequence(
            tmp_path / images, tmp_path / masks, mask_suffix=suffix, **ONE, **options
        )

    assert corners(opened()) == corners(opened(), 1) == [[1], [10], [2]]
    series(tmp_path / "images/p2/study/PET", flat(0), SeriesInstanceUID="1.3")
    with pytest.raises(DataError, match=r"do not tell which series.*image_suffix"):
        opened()
    assert corners(opened(image_suffix="CT")) == [[1], [10], [2]]
    series(tmp_path / "images/p3/study/CT", flat(0), SeriesInstanceUID="1.4")
    with pytest.raises(DataError, match=r"No partner for 1 scan.*p3"):
        opened(image_suffix="CT")


def test_nan_that_is_read_in_place_gives_a_warning(tmp_path):
    voxels = flat(1, np.float32)
    voxels[2, 2, 2] = np.nan
    patches = ks.VolumeSequence(save_scan(tmp_path / "a.nii", voxels), **ONE).patches(4)
    with pytest.warns(UserWarning, match=r"a\.nii.* NaN"):
        patches[0]


def test_adapt_reads_scans_of_different_sizes(tmp_path):
    scans = [noise((4, 5, depth)) for depth in (3, 6)]
    paths = [save_scan(tmp_path / f"{len(scan.T)}.nii", scan) for scan in scans]
    layer = ks.layers.Normalize()
    layer.adapt(ks.VolumeSequence(paths, workers=0), verbose=False)
    assert layer.mean == pytest.approx(np.concatenate(scans, axis=2).mean())
    with pytest.raises(TypeError, match="Resize"):
        ks.VolumeSequence(paths, image_size=4)


def test_a_prediction_does_not_repeat_the_name_of_its_folder():
    keys = ["set/P1/P1_t1.nii", "set/P/P2_t1.nii"]
    assert scene_names(keys, ["P1", "P2"]) == ["P1", "P_P2"]


@pytest.mark.parametrize("names", [("P1_t1", "P1_seg"), ("imaging", "segmentation")])
def test_masks_beside_their_scans_are_no_samples(tmp_path, names):
    for value, name in enumerate(names):
        save_scan(tmp_path / f"P1/{name}.nii.gz", flat(value))
    with pytest.raises(ValueError, match=f"{names[1]}.nii.gz', which are named as masks"):
        ks.VolumeSequence(tmp_path, **ONE)
    assert corners(ks.VolumeSequence(tmp_path, image_suffix=names[0], **ONE)) == [[0]]
    assert ks.VolumeSequence(tmp_path, channel_suffixes=[], **ONE).num_samples == 2


@pytest.mark.parametrize("verbose", [False, True])
def test_verbose_reaches_the_bar_for_dicom_headers(tmp_path, monkeypatch, capsys, verbose):
    monkeypatch.setattr("keras_stream._util.progress._DELAY_SECONDS", 0)
    series(tmp_path / "a", flat(1))
    ks.VolumeSequence(tmp_path, workers=0, verbose=verbose)
    assert ("Reading headers" in capsys.readouterr().err) == verbose
