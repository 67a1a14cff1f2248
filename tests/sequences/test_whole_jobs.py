"""Scenes in arrays, targets that are no classes, and `reader=` for recordings."""

import h5py
import keras
import numpy as np
import pytest
from PIL import Image

import keras_stream as ks
from tests.support.helpers import stacked

PLAIN = {"shuffle": False, "workers": 0, "verbose": False}
SCENES = np.random.default_rng(0).integers(0, 250, (2, 40, 36, 3), "uint8")


def save_each(folder, arrays):
    folder.mkdir(parents=True)
    paths = [folder / f"{number}.npy" for number in range(len(arrays))]
    for path, array in zip(paths, arrays, strict=True):
        np.save(path, array)
    return paths


@pytest.mark.parametrize("mode", ["r", "r+"])
@pytest.mark.parametrize("locking", [None, False])
@pytest.mark.parametrize("name", ["x", "virtual"])
def test_patches_of_an_open_hdf5_file_on_processes(tmp_path, mode, locking, name):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = SCENES
        layout = h5py.VirtualLayout(SCENES.shape, SCENES.dtype)
        layout[...] = h5py.VirtualSource(file["x"])
        file.create_virtual_dataset("virtual", layout)
    with (
        h5py.File(tmp_path / "a.h5", mode, locking=locking) as file,
        ks.ArraySequence(file[name], augment=ks.augment.RandomFlip(), workers=1) as scenes,
    ):
        assert scenes.patches(8, per_sample=3).num_samples == 6


def test_negative_amounts_count_in_patches(tmp_path):
    images = [tmp_path / f"{number}.png" for number in range(2)]
    for path, pixels in zip(images, SCENES, strict=True):
        Image.fromarray(pixels).save(path)
    heights = save_each(tmp_path / "heights", SCENES[..., 0] - np.float32(100))
    scenes = ks.ImageListSequence(images, heights, augment=ks.augment.RandomFlip(), **PLAIN)
    x, y, weights = scenes.patches(38, per_sample=4)[0]
    assert weights.sum() == 8 * 38 * 36
    np.testing.assert_array_equal(y[weights > 0, 0], x[weights > 0, 0] - 100.0)


def test_a_prediction_never_replaces_an_array(tmp_path):
    np.save(tmp_path / "0.npy", SCENES)
    model = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Identity()])
    with pytest.raises(ValueError, match="which this sequence reads"):
        ks.predict(model, ks.ArraySequence(tmp_path / "0.npy", workers=0), tile=8, out=tmp_path)


@pytest.mark.parametrize("array", [SCENES[0], SCENES.transpose(0, 3, 1, 2)])
def test_bands_are_no_axis_of_a_scene(array):
    with pytest.raises(ValueError, match="holds bands"):
        ks.ArraySequence(array, workers=0).patches(16)


def test_the_images_of_a_segmentation_may_be_arrays(tmp_path):
    bands = np.tile(SCENES, 2).astype("uint16") * 10
    masks = np.where(SCENES[..., 0] > 200, 255, SCENES[..., 0] % 2).astype("uint8")
    paths = save_each(tmp_path / "x", bands)
    save_each(tmp_path / "y", masks)
    options = {**PLAIN, "color_mode": None, "ignore_index": 255, "image_size": None}
    scenes = ks.SegmentationSequence(tmp_path / "x", tmp_path / "y", **options)
    np.testing.assert_array_equal(stacked(scenes), bands)
    np.testing.assert_array_equal(scenes.preprocessor().batch(paths), bands)
    np.testing.assert_array_equal(stacked(scenes.patches((40, 36), per_sample=1), 1)[..., 0], masks)


def test_boxes_map_back_to_what_a_reader_gives(tmp_path):
    paths = save_each(tmp_path / "x", SCENES)
    seq = ks.ImageListSequence(
        paths,
        reader=lambda path: np.load(path)[:18],
        image_size=8,
        pad_to_aspect_ratio=True,
        **PLAIN,
    )
    result = ks.predict(keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Flatten()]), seq)
    boxes = result.to_original(np.tile([0, 2, 4, 4], (2, 1)), bounding_box_format="xyxy")
    np.testing.assert_allclose(boxes, [[0, 0, 18, 9]] * 2)


def test_a_reader_of_sounds(tmp_path):
    sounds = np.random.default_rng(0).uniform(-1, 1, (2, 800, 2)).astype("float32")
    paths = save_each(tmp_path / "a", sounds)
    for factor in 1, 0.5:  # Each function has its own cache.

        def read(path, factor=factor):
            return np.load(path) * factor, 8000

        seq = ks.AudioFolderSequence(tmp_path, reader=read, cache=True, **PLAIN)
        np.testing.assert_array_equal(stacked(seq), sounds * factor)
    np.testing.assert_array_equal(seq.preprocessor().batch(paths), sounds / 2)
    np.testing.assert_array_equal(stacked(seq.like(tmp_path)), sounds / 2)
    (table := tmp_path / "parts.csv").write_text(f"file,y,from\n{paths[0]},0.5,0.05\n")
    part = ks.AudioListSequence.from_table(table, "file", "y", start="from", reader=read, **PLAIN)
    np.testing.assert_array_equal(stacked(part), sounds[:1, 400:] / 2)
    with pytest.raises(ValueError, match="samples, sampling_rate"):
        ks.AudioListSequence(paths, reader=np.load, **PLAIN)
    with pytest.raises(ValueError, match=r"\(samples, channels\)"):
        ks.AudioListSequence(paths, reader=lambda path: (np.load(path).T, 8000), **PLAIN)


def test_a_reader_of_videos(tmp_path):
    clips = np.random.default_rng(0).integers(0, 256, (2, 6, 9, 11, 3), "uint8")
    paths = save_each(tmp_path / "a", clips)
    options = {**PLAIN, "reader": lambda path: (np.load(path), 10), "image_size": None}
    with ks.VideoFolderSequence(tmp_path, frames=6, **{**options, "workers": 1}) as seq:
        np.testing.assert_array_equal(stacked(seq), clips)
        np.testing.assert_array_equal(seq.preprocessor().batch(paths), clips)
    slower = ks.VideoListSequence(paths, [0, 1], frames=3, fps=5, **options)
    np.testing.assert_array_equal(stacked(slower), clips[:, ::2])
