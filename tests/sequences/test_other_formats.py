"""`reader=` opens any format, and `.npy` files are targets."""

import zipfile

import numpy as np
import pytest
import tifffile
from PIL import Image

import keras_stream as ks
from tests.support.helpers import photo, stacked

PLAIN = {"shuffle": False, "workers": 0, "verbose": False}
STORED = {**PLAIN, "image_size": None}
PIXELS = np.stack([photo(24, 32, seed) for seed in range(4)])
CLASSES = (PIXELS[..., :1] // 100).astype("uint8")


def read_raw(path):
    return np.fromfile(path, "uint8").reshape(24, 32, -1)


def write(folder, ending, arrays=PIXELS):
    """Two files in each of two class folders."""
    paths = [folder / "ab"[number // 2] / f"{number}{ending}" for number in range(4)]
    for path, array in zip(paths, arrays, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        if ending == ".png":
            Image.fromarray(array.squeeze()).save(path)
        elif ending == ".npy":
            np.save(path, array)
        else:
            array.tofile(path)
    return paths


def test_a_folder_takes_all_but_side_files(tmp_path):
    write(tmp_path / "set", ".raw")
    for name in "README.txt", "a/notes.json", "a/.hidden":
        (tmp_path / "set" / name).write_text("no sample")
    options = {**STORED, "workers": 2}
    with ks.ImageFolderSequence(tmp_path / "set", reader=lambda p: read_raw(p), **options) as seq:
        np.testing.assert_array_equal(stacked(seq), PIXELS)
        assert stacked(seq, 1).tolist() == [0, 0, 1, 1]


def test_the_image_options_apply(tmp_path):
    write(tmp_path / "raw", ".raw"), write(tmp_path / "png", ".png")
    options = {**PLAIN, "image_size": 12, "color_mode": "grayscale"}
    ours = ks.ImageFolderSequence(tmp_path / "raw", reader=read_raw, **options)
    np.testing.assert_array_equal(
        ours[0][0], ks.ImageFolderSequence(tmp_path / "png", **options)[0][0]
    )


def test_a_dict_chooses_the_files(tmp_path):
    write(tmp_path, ".raw"), write(tmp_path, ".hdr")
    with pytest.raises(ValueError, match=r"differ only in their endings.*reader=\{"):
        ks.ImageFolderSequence(tmp_path, reader=read_raw, **STORED)
    assert len(ks.ImageFolderSequence(tmp_path, reader={".raw": read_raw}, **STORED)[0][0]) == 4


def test_like_tables_splits_and_archives_keep_the_reader(tmp_path):
    paths = write(tmp_path / "set" / "train", ".raw")
    write(tmp_path / "set" / "test", ".raw", PIXELS[::-1])
    sets = ks.ImageFolderSequence.splits(tmp_path / "set", reader=read_raw, **STORED)
    np.testing.assert_array_equal(sets["test"][0][0], PIXELS[::-1])
    with zipfile.ZipFile(tmp_path / "set.zip", "w") as archive:
        archive.write(paths[2], "b/2.raw")
    np.testing.assert_array_equal(sets["train"].like(tmp_path / "set.zip")[0][0], PIXELS[2:3])
    (table := tmp_path / "list.csv").write_text(f"file,kind\n{paths[0]},x\n{paths[1]},y\n")
    listed = ks.ImageListSequence.from_table(table, "file", "kind", reader=read_raw, **STORED)
    assert listed.class_names == ["x", "y"]
    np.testing.assert_array_equal(listed.like(table)[0][0], PIXELS[:2])


@pytest.mark.parametrize("ending", [".png", ".npy", ".raw"])
def test_masks_and_targets_may_have_another_format(tmp_path, ending):
    images = write(tmp_path / "images", ".raw")
    masks = write(tmp_path / "masks", ending, CLASSES)
    pairs = ks.SegmentationSequence(
        tmp_path / "images", tmp_path / "masks", reader=read_raw, **STORED
    )
    listed = ks.ImageListSequence(images, masks, reader=read_raw, **STORED)
    for x, y in pairs[0], listed[0], pairs.like(tmp_path)[0]:
        np.testing.assert_array_equal(x, PIXELS)
        np.testing.assert_array_equal(y[..., :1], CLASSES)
    x, y = pairs.patches((24, 16)).ordered()[0][:2]
    np.testing.assert_array_equal(x[1], PIXELS[0, :, 16:])
    np.testing.assert_array_equal(y[1], CLASSES[0, :, 16:])


def test_another_function_gets_neither_the_cache_nor_the_copies(tmp_path):
    paths = write(tmp_path, ".raw")
    for shift in 1, 2:
        seq = ks.ImageListSequence(
            paths, reader=lambda p, by=shift: read_raw(p) >> by, cache=True, **STORED
        )
        np.testing.assert_array_equal(seq[0][0], PIXELS >> shift)
        tiles = seq.patches((24, 32)).ordered()[0][0]
        np.testing.assert_array_equal(tiles, PIXELS >> shift)


@pytest.mark.parametrize(
    ("reader", "message"),
    [
        ("fits", "`reader` must be a function"),
        ({"raw": read_raw}, "`reader` must be a function"),
        (lambda path: 1 / 0, r"0\.raw.*`reader` raised ZeroDivisionError"),
        (lambda path: None, r"0\.raw.*`reader` gave object \(\)"),
        (lambda path: np.zeros((3, 64, 64)), "bands first"),
    ],
)
def test_a_reader_that_cannot_work_fails_in_the_constructor(tmp_path, reader, message):
    with pytest.raises(ValueError, match=message):
        ks.ImageListSequence(write(tmp_path, ".raw"), reader=reader, **STORED)


def test_a_bad_file_is_named_or_skipped(tmp_path):
    paths = write(tmp_path, ".raw")
    paths[1].write_bytes(b"short")
    with pytest.raises(ValueError, match=r"1\.raw.*`reader` raised ValueError"):
        ks.ImageListSequence(paths, reader=read_raw, **STORED)[0]
    seq = ks.ImageListSequence(paths, reader=read_raw, on_error="skip", **STORED).ordered()
    with pytest.warns(ks.KerasStreamWarning, match=r"1\.raw"):
        np.testing.assert_array_equal(stacked(seq), PIXELS[[0, 2, 3]])


def test_a_preprocessor_uses_the_reader_but_cannot_be_saved(tmp_path):
    paths = write(tmp_path, ".raw")
    preprocessor = ks.ImageListSequence(paths, reader=read_raw, **STORED).preprocessor()
    np.testing.assert_array_equal(preprocessor.batch([paths[0], paths[1].read_bytes()]), PIXELS[:2])
    with pytest.raises(ValueError, match="`reader` has `read_raw`"):
        preprocessor.save(tmp_path / "saved.json")


def test_an_array_of_its_images_size_follows_the_image(tmp_path):
    depths = PIXELS[..., 0] / np.float32(7)
    paths, targets = write(tmp_path, ".png"), write(tmp_path, ".npy", depths)
    np.testing.assert_array_equal(
        ks.ImageListSequence(paths, targets, **STORED)[0][1][..., 0], depths
    )
    flip = ks.augment.RandomFlip(p=1)
    seq = ks.ImageListSequence(paths, targets, augment=flip, image_size=(12, 16), **PLAIN)
    np.testing.assert_array_equal(seq[0][1][..., 0], depths[:, 1::2, 1::2][:, :, ::-1])
    y = ks.ImageListSequence(paths, targets, **PLAIN).patches((24, 16)).ordered()[0][1]
    np.testing.assert_array_equal(y[1, ..., 0], depths[0, :, 16:])


def test_any_other_array_is_given_as_it_is(tmp_path):
    paths, vectors = write(tmp_path, ".png"), np.arange(20).reshape(4, 5) / np.float32(2)
    seq = ks.ImageListSequence(
        paths, targets := write(tmp_path, ".npy", vectors), cache=True, **PLAIN
    )
    for view in seq, seq, seq.like(paths, targets):
        np.testing.assert_array_equal(view[0][1], vectors)
    np.testing.assert_array_equal(seq.patches((24, 32)).ordered()[0][1], vectors)
    np.save(targets[2], np.zeros((5, 2)))
    with pytest.raises(ValueError, match=r"its target.*2\.npy.*Only the first axis"):
        seq[0]


def test_keypoints_in_arrays_follow_the_image(tmp_path):
    points = np.full((4, 3, 2), (16, 6), "float32")
    paths, targets = write(tmp_path, ".png"), write(tmp_path, ".npy", points)
    seq = ks.ImageListSequence(
        paths, targets, image_size=(12, 8), roles={"y": "keypoints"}, **PLAIN
    )
    np.testing.assert_allclose(seq[0][1], (points + 0.5) * (0.25, 0.5) - 0.5)


def test_array_files_have_array_files_as_targets(tmp_path):
    paths, masks = write(tmp_path / "x", ".npy"), write(tmp_path / "y", ".npy", CLASSES)
    seq = ks.ArrayFilesSequence(paths, labels=masks, **PLAIN)
    for view in (
        seq,
        seq.like(paths, masks),
        ks.ArrayFilesSequence(tmp_path / "x", labels=masks, **PLAIN),
    ):
        np.testing.assert_array_equal(view[0][1], CLASSES)
    x, y, weights = seq.patches((24, 20)).ordered()[0]
    np.testing.assert_array_equal(y[0], CLASSES[0, :, :20])
    assert weights.sum() == CLASSES.size
    assert x.shape == (8, 24, 20, 3)


def test_targets_with_any_bands_are_cut_and_weighed(tmp_path):
    paths = write(tmp_path, ".png")
    tifffile.imwrite(target := tmp_path / "y.tif", PIXELS[0] / np.float32(3), photometric="rgb")
    seq = ks.ImageListSequence(paths[:1], [target], target_options={"color_mode": None}, **PLAIN)
    assert seq.patches((24, 20)).ordered()[0][2].sum() == 24 * 32


def test_workers_decode_each_scene_once_for_their_patches(tmp_path):
    paths, log = write(tmp_path / "set", ".raw"), tmp_path / "calls"

    def reader(path):
        with open(log, "a") as file:
            file.write("+")
        return read_raw(path)

    seq = ks.ImageListSequence(paths, reader=reader, workers=2, verbose=False)
    log.write_text("")
    with seq.patches(8, per_sample=32) as patches:
        assert stacked(patches).shape == (128, 8, 8, 3)
    assert log.read_text() == "++++"
