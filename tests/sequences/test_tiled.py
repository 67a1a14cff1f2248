import os
import pickle
from pathlib import Path

import keras
import nibabel
import numpy as np
import pytest
import SimpleITK
from keras import layers

import keras_stream as ks
from keras_stream.stitching import scans, stitcher, tiles
from tests.support.helpers import photo, save_image
from tests.support.tiles import blended

SIZES = [(37, 50), (9, 21), (16, 16)]
PHOTOS = [photo(*size, seed=seed) for seed, size in enumerate(SIZES)]


def model_of(function, shape=(None, None, 3), **options):
    inputs = keras.Input(shape, **options)
    return keras.Model(inputs, function(inputs))


def identity(shape=(None, None, 3), **options):
    return model_of(layers.Identity(), shape, **options)


@pytest.fixture
def pairs(tmp_path):
    for number, pixels in enumerate(PHOTOS):
        save_image(tmp_path / f"images/{number}.png", pixels)
        save_image(tmp_path / f"masks/{number}.png", pixels[..., 0] // 128)

    def opened(**options):
        options = {"workers": 0, "batch_size": 5, "verbose": False, **options}
        return ks.SegmentationSequence(tmp_path / "images", tmp_path / "masks", **options)

    return opened


def assert_equal_scenes(found, expected):
    for own, wanted in zip(found, expected, strict=True):
        assert own.shape == wanted.shape
        np.testing.assert_allclose(own, wanted, rtol=1e-5, atol=1e-3)


@pytest.mark.backends
def test_workers_read_tiles_of_one_shape_which_are_blended_with_gaussian_weights(pairs):
    shapes = set()

    class Noting(keras.Model):
        def call(self, x):
            return x - keras.ops.mean(x, axis=(1, 2), keepdims=True)

        def predict_on_batch(self, x):
            shapes.add((x.shape, x.dtype.name))
            return super().predict_on_batch(x)

    def scale(x, y):
        return x / np.float32(255), y.astype("int32")

    augment = [ks.augment.RandomCrop(8), ks.augment.RandomFlip()]
    with pairs(
        workers=2, transform=scale, augment=augment, drop_remainder=True, batch_size=2
    ) as seq:
        result = ks.predict(Noting(), seq, tile=(16, 12), overlap=(0.5, 0.25))
    expected = [
        blended(lambda x: x - x.mean(axis=(0, 1)), own / 255, (16, 12), (0.5, 0.25))
        for own in PHOTOS
    ]
    assert_equal_scenes(result.values, expected)
    assert shapes == {((2, 16, 12, 3), "float32")}
    assert (result.keys, result.labels, result.paths) == (seq.file_paths, None, None)


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_an_identity_returns_each_scene_in_memory_and_on_disk(pairs, tmp_path, data_format):
    first = data_format == "channels_first"
    model = identity((3, 16, 16) if first else (16, 16, 3), batch_size=4)
    expected = [own.transpose(2, 0, 1) if first else own for own in PHOTOS]
    seq, out = pairs(data_format=data_format), tmp_path / "new/predicted"
    assert_equal_scenes(ks.predict(model, seq, tile=16).values, expected)
    for _ in range(2):
        result = ks.predict(model, seq, out, tile=16, overlap=0.7)
    assert_equal_scenes(pickle.loads(pickle.dumps(result)).values, expected)
    assert result.paths == sorted(map(str, out.iterdir())) == [f"{out / n}.npy" for n in "012"]


def test_sizes_patches_and_host_shares_choose_the_scenes(pairs):
    model, resized = identity(), pairs(image_size=(20, 24))
    assert_equal_scenes(ks.predict(model, resized, tile=16).values, resized.ordered()[0][0])
    doubled = pairs().patches(8).with_options(transform=lambda x, y: (x * np.float32(2), y))
    assert_equal_scenes(ks.predict(model, doubled, tile=16).values, [2.0 * own for own in PHOTOS])
    for index in range(2):
        result = ks.predict(model, pairs(num_shards=2, shard_index=index), tile=16)
        assert_equal_scenes(result.values, PHOTOS[index::2])


def test_arrays_keep_their_labels_and_passes_are_averaged():
    x, y = np.random.default_rng(0).random((3, 9, 7, 6, 2), "float32"), np.array([2, 0, 1])
    seq, model = ks.ArraySequence(x, y, workers=0), identity((4, 4, 4, 2))
    result = ks.predict(model, seq, tile=4, augment=lambda x, y, rng: (x + 1, y), passes=2)
    assert_equal_scenes(result.values, x + 1)
    assert (result.labels.tolist(), result.indices.tolist()) == ([2, 0, 1], [0, 1, 2])
    flat = ks.ArraySequence(x[..., 0, 0], workers=0)
    assert_equal_scenes(ks.predict(identity((4, 4)), flat, tile=(4, 4)).values, x[..., 0, 0])


def test_outputs_of_other_resolutions_and_kinds(tmp_path):
    ramp = np.broadcast_to(np.arange(21, dtype="float32")[:, None, None], (21, 8, 3))
    model = model_of(
        lambda x: {
            "finer": layers.UpSampling2D(2)(x),
            "coarser": layers.AveragePooling2D(2)(x),
            "each": layers.GlobalMaxPooling2D()(x),
            "whole": keras.ops.cast(x[..., 0], "int32"),
        }
    )
    result = ks.predict(model, ks.ArraySequence(ramp[None], workers=0), tmp_path, tile=8)
    values = {name: own[0] for name, own in result.values.items()}
    assert_equal_scenes([values["finer"]], [ramp.repeat(2, 0).repeat(2, 1)])
    np.testing.assert_allclose(values["coarser"][1:-1], ramp[1:-1], atol=0.05)
    assert values["each"][..., 0].tolist() == [[7], [11], [15], [19], [20]]
    assert values["whole"].dtype == np.int32 and np.array_equal(values["whole"], ramp[..., 0])
    assert result.paths["each"] == [str(tmp_path / "0.each.npy")]


def test_a_default_batch_is_smaller_for_many_classes(monkeypatch):
    monkeypatch.setattr(tiles, "_VALUES_IN_BATCH", 2 * 8 * 8 * 100)
    sizes = set()

    def note(x, y):
        sizes.add(len(x))
        return x, y

    seq = ks.ArraySequence(np.ones((1, 16, 20, 3), "float32"), workers=0, batch_transform=note)
    model = keras.Sequential([keras.Input((8, 8, 3)), layers.Dense(100)])
    assert ks.predict(model, seq, tile=8).values[0].shape == (16, 20, 100)
    assert sizes == {2}
    assert ks.predict(keras.Sequential([layers.Dense(3)]), seq, tile=8).values[0].shape[2] == 3
    assert sizes == {2, 12}


def test_class_maps():
    x = np.random.default_rng(0).normal(size=(1, 11, 13, 3)).astype("float32")
    seq = ks.ArraySequence(x, workers=0)

    def classes(model):
        return ks.predict(model, seq, tile=8, class_map=True).values[0]

    found = classes(identity())
    assert found.dtype == np.uint8 and np.array_equal(found, x[0].argmax(-1))
    single = model_of(lambda x: x[..., :1])
    with pytest.raises(ValueError, match="probability or a logit"):
        classes(single)
    single.compile(loss=keras.losses.BinaryCrossentropy(from_logits=True))
    for model in (single, model_of(lambda x: layers.Activation("sigmoid")(x[..., :1]))):
        np.testing.assert_array_equal(classes(model), x[0, ..., 0] > 0)
    with pytest.raises(ValueError, match=r"For '0'.*NaN"):
        classes(model_of(keras.ops.sqrt))


def test_a_scene_with_a_bad_tile_gets_no_result_and_no_file(pairs, tmp_path):
    def picky(x, y):
        if np.array_equal(x, PHOTOS[0][16:32, 8:24]):
            raise ValueError("This tile is bad")
        return x, y

    (tmp_path / "images/2.png").write_bytes(b"")
    seq, out = pairs(transform=picky, on_error="skip"), tmp_path / "out"
    with pytest.warns(ks.KerasStreamWarning, match="Skipped 2 bad samples"):
        result = ks.predict(identity(), seq, out, tile=16)
    assert_equal_scenes(result.values, PHOTOS[1:2])
    assert result.indices.tolist() == [1]
    assert [own.key for own in seq.skipped] == seq.file_paths[::2]
    with pytest.raises(ValueError, match=r"0\.png\[16:32, 8:24\]"):
        ks.predict(identity(), seq.with_options(on_error="raise").subset([0]), out, tile=16)
    assert os.listdir(out) == ["1.npy"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tile": 0}, "`tile` must be"),
        ({"tile": (16, 16, 16)}, "each of the 2 axes"),
        ({"tile": 8}, r"tile=\(16, 16\)"),
        ({}, r"tile=\(16, 16\)"),
        ({"overlap": 0.5}, "needs `tile`"),
        ({"tile": 16, "overlap": 8}, "`overlap` must be"),
        ({"tile": 16, "out": "one.npy"}, "must be a local folder"),
        ({"tile": 16, "out": "out", "file_format": "nii"}, "grid of a scan"),
        ({"tile": 16, "augment": ks.augment.RandomFlip()}, "moves the pixels"),
        ({"tile": 16, "passes": 2}, "needs `augment`"),
    ],
)
@pytest.mark.filterwarnings("ignore:The model's input")
def test_wrong_arguments(pairs, arguments, message):
    model = model_of(layers.Reshape((16, 16, 3)), (16, 16, 3))
    with pytest.raises(ks.KerasStreamError, match=message):
        ks.predict(model, pairs(batch_size=1), **arguments)


def test_what_cannot_be_placed_or_held_is_refused(pairs, monkeypatch):
    with pytest.raises(ValueError, match="not known where in the scene"):
        ks.predict(model_of(layers.Cropping2D(1)), pairs(), tile=16)
    with pytest.raises(ValueError, match="not known where the outputs lie"):
        ks.predict(identity(), pairs(transform=ks.augment.CenterCrop(8)), tile=16)
    with pytest.raises(ValueError, match="needs a sequence of images"):
        ks.predict(identity(), ks.ArraySequence(np.zeros((3, 4))), tile=16)
    monkeypatch.setattr(stitcher, "usable_memory", lambda: 1000)
    with pytest.raises(ValueError, match="`out="):
        ks.predict(identity(), pairs(), tile=16)


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_whole_scenes_come_without_the_padding_of_their_batch(pairs, data_format):
    first = data_format == "channels_first"
    halving = layers.MaxPooling2D(1, 2, data_format=data_format)
    model = model_of(lambda x: [x * 1, halving(x)], (3, None, None) if first else (None, None, 3))
    seq = pairs(pad_to_largest=True, image_size=None, data_format=data_format)
    for step, values in enumerate(ks.predict(model, seq).values, 1):
        expected = [np.moveaxis(own[::step, ::step], -1, 0 if first else -1) for own in PHOTOS]
        assert_equal_scenes(values, expected)


AFFINE = np.array([[0, 0, -2.0, 30], [1, 0, 0, -7], [0, -1.5, 0, 4], [0, 0, 0, 1]])


@pytest.fixture
def scan(tmp_path):
    """Stored in another orientation. Its values are linear, and so survive any resampling."""
    i, j, k = np.indices((20, 14, 11))
    voxels = (i + 2 * j + 3 * k - 36.3).astype("float32")
    for folder, values in (("imagesTr", voxels), ("labelsTr", (voxels > 0).astype("uint8"))):
        image = nibabel.Nifti1Image(values, AFFINE)
        image.header["descrip"] = b"Jane Doe"
        (tmp_path / folder).mkdir()
        image.to_filename(tmp_path / folder / "case.nii.gz")
    return voxels


def scans_in(folder, **options):
    options = {"workers": 0, "verbose": False, **options}
    return ks.VolumeSequence(folder / "imagesTr", folder / "labelsTr", **options)


@pytest.mark.parametrize("spacing", [None, (1.3, 1.7, 2.1)])
def test_scans_are_written_on_their_own_grid(scan, tmp_path, spacing, monkeypatch):
    monkeypatch.setattr(scans, "_HELD_BYTES", 5000)
    seq = scans_in(tmp_path, spacing=spacing)
    model = model_of(lambda x: keras.ops.concatenate([-x, x], -1), (8, 8, 8, 1))
    inner = (slice(1, -1) if spacing else slice(None),) * 3
    result = ks.predict(model, seq, tmp_path / "scores", tile=8, file_format="nii")
    with pytest.raises(ValueError, match="reads the voxels"):
        ks.predict(model, seq, tmp_path / "scores", tile=8)
    scores = nibabel.load(result.paths[0])
    np.testing.assert_allclose(scores.get_fdata()[..., 1][inner], scan[inner], atol=1e-3)
    for affine, code in (scores.get_qform(coded=True), scores.get_sform(coded=True)):
        assert code and np.allclose(affine, AFFINE, atol=1e-4)
    assert b"Jane" not in Path(result.paths[0]).read_bytes()
    upright = ks.load_volume(tmp_path / "imagesTr/case.nii.gz")
    np.testing.assert_allclose(result.values[0][..., 1:][inner], upright[inner], atol=1e-3)

    for _ in range(2):
        result = ks.predict(model, seq, tmp_path / "out", tile=8, class_map=True)
    found, true = (
        SimpleITK.ReadImage(tmp_path / f"{own}/case.nii.gz") for own in ("out", "labelsTr")
    )
    for fact in ("GetSize", "GetOrigin", "GetSpacing", "GetDirection", "GetPixelID"):
        np.testing.assert_allclose(getattr(found, fact)(), getattr(true, fact)(), atol=1e-4)
    np.testing.assert_array_equal(
        *(SimpleITK.GetArrayFromImage(own)[inner] for own in (found, true))
    )
    np.testing.assert_array_equal(result.values[0][inner], upright[..., 0][inner] > 0)
    assert os.listdir(tmp_path / "out") == ["case.nii.gz"]

    result = ks.predict(model, seq, tmp_path / "out", tile=8, file_format="npy")
    assert_equal_scenes([result.values[0][..., 1:]], seq.ordered()[0][0])


def test_no_data_is_replaced(scan, tmp_path):
    model, unlabelled = identity((8, 8, 8, 1)), ks.VolumeSequence(tmp_path / "imagesTr", workers=0)
    for folder in ("imagesTr", "labelsTr"):
        with pytest.raises(ValueError, match="no earlier prediction"):
            ks.predict(model, unlabelled, tmp_path / folder, tile=8)
    ks.predict(model, unlabelled, tmp_path / "first", tile=8)
    (tmp_path / "link").symlink_to(tmp_path / "first")
    with pytest.raises(ValueError, match="this sequence reads"):
        ks.predict(
            model, ks.VolumeSequence(tmp_path / "first", workers=0), tmp_path / "link", tile=8
        )
