"""VolumeSequence: layouts, masks, grids, and the shared options."""

import json
import shutil

import keras
import nibabel
import numpy as np
import pytest

import keras_stream as ks
from keras_stream.errors import DataError
from keras_stream.loader.parent.loader import loader_of
from tests.support.scans import affine_of, by_simpleitk, noise, save_scan
from tests.support.web_server import running

ONE = {"batch_size": 1, "shuffle": False, "workers": 0, "verbose": False}
TURNED = affine_of((-1, 2, -1.5), (2, 0, 1), (10, 20, 30))


def classes(seed=0, shape=(7, 6, 5), dtype=np.uint8):
    return noise(shape, seed, dtype, top=3)


def task(root, count=4, channels=2, ending=".nii.gz", affine=None):
    """nnU-Net's layout. Channel c of case n is `noise(seed=10 * n + c)`."""
    for number in range(count):
        for split, channel in np.ndindex(2, channels):
            name = f"images{('Tr', 'Ts')[split]}/case_{number}_{channel:04}{ending}"
            save_scan(root / name, noise(seed=10 * number + channel), affine)
        save_scan(root / f"labelsTr/case_{number}{ending}", classes(number), affine)
    return root / "imagesTr", root / "labelsTr"


def assert_is_case(batch, number):
    expected = np.stack([noise(seed=10 * number + channel) for channel in range(2)], -1)
    assert np.array_equal(batch[0][0], expected)
    assert np.array_equal(batch[1][0, ..., 0], classes(number))


def test_the_layout_of_nnunet(tmp_path):
    images, _ = task(tmp_path / "task")
    (images / "._case_0_0000.nii.gz").write_bytes(b"\0\5\x16\7")
    labels = {"background": 0, "tumour": 2, "organ": 1, "ignore": 3}
    (tmp_path / "task/dataset.json").write_text(json.dumps({"labels": labels}))
    archive = shutil.make_archive(tmp_path / "packed", "tar", tmp_path, "task")
    for root in (tmp_path / "task", archive):
        sets = ks.VolumeSequence.splits(root, **ONE)
        assert sets["train"].class_names == ["background", "organ", "tumour"]
        assert_is_case(sets["train"][3], 3)
        assert sets["train"][3][2].shape == (1, 7, 6, 5)
        assert np.array_equal(sets["test"][3][0], sets["train"][3][0])
    with pytest.raises(ValueError, match="would be read as one set"):
        ks.VolumeSequence(tmp_path / "task")
    with pytest.raises(ValueError, match="masks are always class numbers"):
        ks.VolumeSequence(images, tmp_path / "task/labelsTr", label_mode="categorical")
    (images / "case_2_0001.nii.gz").unlink()
    with pytest.raises(DataError, match=r"'_0001' beside .*case_2_0000"):
        ks.VolumeSequence(images, tmp_path / "task/labelsTr")


def test_numbered_patients_are_no_channels(tmp_path):
    for number in range(3):
        save_scan(tmp_path / f"imagesTr/amos_{number:04}.nii.gz", noise((7, 6, 5, 2)))
        save_scan(tmp_path / f"labelsTr/amos_{number:04}.nii", classes())
        save_scan(tmp_path / f"flat/site1_{number:04}.nii", noise())
    (tmp_path / "dataset.json").write_text('{"labels": {"0": "air", "1": "a", "2": "b"}}')
    seq = ks.VolumeSequence(tmp_path / "imagesTr", tmp_path / "labelsTr", **ONE)
    assert (len(seq), seq.class_names) == (3, ["air", "a", "b"])
    assert len(seq.like(tmp_path / "imagesTr")) == 3
    with pytest.raises(ValueError, match="may be two channels of one sample, or two samples"):
        ks.VolumeSequence(tmp_path / "flat")
    assert len(ks.VolumeSequence(tmp_path / "flat", channel_suffixes=[], **ONE)) == 3


def test_a_folder_for_each_patient(tmp_path):
    rows, masks = [], []
    for number in range(3):
        start = f"{tmp_path}/P{number}/P{number}"
        rows.append([tmp_path / f"{start}_{name}.nii.gz" for name in ("t1ce", "t1")])
        for channel, path in enumerate([*rows[-1], tmp_path / f"{start}_t2.nii.gz"]):
            save_scan(path, noise(seed=10 * number + channel))
        masks.append(save_scan(tmp_path / f"{start}_seg.nii.gz", classes(number)))
    by_suffix = {"channel_suffixes": ["_t1ce", "_t1"], "mask_suffix": "_seg"}
    for seq in (
        ks.VolumeSequence(rows, masks, **ONE),
        ks.VolumeSequence(rows, tmp_path / "*/*_seg.nii.gz", mask_suffix="_seg", **ONE),
        ks.VolumeSequence(tmp_path, tmp_path, **by_suffix, **ONE),
        ks.VolumeSequence(tmp_path, tmp_path, **by_suffix, **ONE).like(tmp_path),
    ):
        assert len(seq) == 3
        assert_is_case(seq[2], 2)
    with pytest.raises(DataError, match="List both in one order"):
        ks.VolumeSequence(rows, masks[::-1])
    assert np.array_equal(ks.load_volume(rows[2]), seq[2][0][0])


def test_files_that_only_their_folders_tell_apart(tmp_path):
    for number, split in enumerate(["train", "train", "val"]):
        save_scan(tmp_path / f"{split}/case_{number}/imaging.nii.gz", noise(seed=number))
        save_scan(tmp_path / f"{split}/case_{number}/segmentation.nii.gz", classes(number))
    suffixes = {"image_suffix": "imaging.nii.gz", "mask_suffix": "segmentation"}
    sets = ks.VolumeSequence.splits(tmp_path, **suffixes, **ONE)
    for number, (x, y) in enumerate([*sets["train"], *sets["validation"]]):
        assert np.array_equal(x[0, ..., 0], noise(seed=number))
        assert np.array_equal(y[0, ..., 0], classes(number))
    assert loader_of(sets["train"]).source.case_name(1) == "case_1"


def test_labels_from_folders_and_lists(tmp_path):
    for number, name in enumerate(["ill/a.nii", "well/b.hdr", "well/c.nii.gz"]):
        kind = nibabel.Nifti1Pair if "hdr" in name else nibabel.Nifti1Image
        save_scan(tmp_path / "train" / name, noise(seed=number), kind=kind)
    save_scan(tmp_path / "val/well/d.nii", noise())
    sets = ks.VolumeSequence.splits(tmp_path, labels="inferred", **ONE | {"batch_size": 3})
    x, y = sets["train"][0]
    assert (y.tolist(), sets["train"].class_names) == ([0, 1, 1], ["ill", "well"])
    assert np.array_equal(x[1, ..., 0], noise(seed=1))
    assert sets["validation"][0][1].tolist() == [1]
    paths = [tmp_path / "train/well/b.img", tmp_path / "train/ill/a.nii"]
    seq = ks.VolumeSequence(paths, labels=["late", "early"], sample_weight=[2, 3], **ONE)
    assert [seq[0][1].item(), seq[0][2].item()] == [1, 2]
    assert seq.like(paths[:1], labels=["late"])[0][1].item() == 1
    with pytest.raises(ValueError, match="one value for each"):
        ks.VolumeSequence(paths, labels=[1])
    save_scan(tmp_path / "train/ill/a.nii.gz", noise())
    with pytest.raises(DataError, match="read twice"):
        ks.VolumeSequence(tmp_path / "train")


@pytest.mark.parametrize(
    ("shape", "affine", "message"),
    [
        ((7, 6, 4), affine_of(), "7 x 6 x 4 voxels, not 7 x 6 x 5"),
        ((7, 6, 5), affine_of((1, 1, 1.01)), "measure 1 x 1 x 1.01 mm"),
        ((7, 6, 5), affine_of(origin=(0, 0.01, 0)), "shifted by 0.01 mm"),
        ((7, 6, 5), affine_of((-1, 1, 1)), "shifted by 6 mm"),
        ((7, 6, 5, 2), affine_of(), "one class number for each voxel"),
    ],
)
def test_a_mask_on_another_grid_is_an_error(tmp_path, shape, affine, message):
    images, masks = task(tmp_path, ending=".nii")
    seq = ks.VolumeSequence(images, masks, spacing=2, **ONE)
    save_scan(masks / "case_1.nii", classes(shape=shape), affine)
    with pytest.raises(DataError, match=f"its mask .*case_1.nii.*{message}"):
        ks.VolumeSequence(images, masks)
    with pytest.raises(ValueError, match=message):
        seq[1]
    with pytest.raises(ValueError, match=message):
        loader_of(seq.with_options(spacing=None)).source.open_scene(1)


def test_channels_must_agree(tmp_path):
    images, masks = task(tmp_path)
    save_scan(images / "case_1_0001.nii.gz", noise(), affine_of(origin=(1, 0, 0)))
    with pytest.raises(DataError, match=r"its channel .*case_1_0001.*another grid"):
        ks.VolumeSequence(images, masks)
    save_scan(images / "case_1_0001.nii.gz", noise((7, 6, 5, 2)))
    with pytest.raises(ValueError, match="3 channels, but the other samples have 2"):
        ks.VolumeSequence(images, masks, **ONE)[1]


def test_masks_may_be_floats_rounded_or_stored_in_another_orientation(tmp_path):
    images, masks = task(tmp_path)
    turned = classes(1, dtype=np.float32).transpose(2, 0, 1)[::-1]
    save_scan(masks / "case_1.nii.gz", turned, affine_of((-1, 1, 1), (2, 0, 1), (5e-4, 0, 4)))
    seq = ks.VolumeSequence(images, masks, **ONE)
    assert_is_case(seq[1], 1)
    assert seq[0][1].dtype == seq[1][1].dtype == np.int32
    for odd in (0.5, np.nan, 1e12):
        save_scan(masks / "case_1.nii.gz", np.full((7, 6, 5), odd, np.float32))
        with pytest.raises(ValueError, match=r"its mask .* has the value"):
            ks.VolumeSequence(images, masks, **ONE)[1]


def test_resampled_masks_agree_with_simpleitk(tmp_path):
    images, masks = task(tmp_path, 1, 1, affine=TURNED)
    spacing = (0.73, 1.9, 0.61)
    x, y = ks.VolumeSequence(images, masks, spacing=spacing, **ONE)[0]
    voxels, affine = ks.load_volume(images / "case_0_0000.nii.gz", spacing, return_affine=True)
    assert np.array_equal(x[0], voxels)
    expected = by_simpleitk(masks / "case_0.nii.gz", voxels.shape, affine, nearest=True)
    assert np.array_equal(y[0, ..., 0], expected)


@pytest.mark.parametrize(("ending", "spacing"), [(".nii", None), (".nii.gz", None), (".nii", 1.2)])
def test_scenes_have_the_values_of_samples(tmp_path, monkeypatch, ending, spacing):
    monkeypatch.setenv("KERAS_STREAM_CACHE", str(tmp_path / "cache"))
    images, masks = task(tmp_path, 1, ending=ending, affine=TURNED)
    scaled = nibabel.Nifti1Image(noise((7, 6, 5, 2)) * 0.3, TURNED, dtype=np.int16)
    scaled.header["descrip"] = b"Jane Doe"
    nibabel.save(scaled, images / f"case_0_0001{ending}")
    flipped = nibabel.load(masks / f"case_0{ending}").as_reoriented([[1, -1], [0, 1], [2, -1]])
    save_scan(masks / f"case_0{ending}", flipped.get_fdata(), flipped.affine)
    seq = ks.VolumeSequence(images, masks, spacing=spacing, **ONE)
    source, window = loader_of(seq).source, np.s_[1:5, 2:4, 0:3]
    scene = source.open_scene(0)
    for raster, whole in zip(scene[:2], seq[0], strict=True):
        assert (raster.shape, raster.dtype) == (whole.shape[1:], whole.dtype)
        assert np.array_equal(raster.read(window), whole[0][window])
    assert source.scene_shape(0) == scene.x.shape[:3]
    copies = list(tmp_path.glob("cache/**/*.copy"))
    assert len(copies) == (0 if (ending, spacing) == (".nii", None) else 2)
    assert not any(b"Jane" in path.read_bytes() for path in copies)
    save_scan(images / f"case_0_0001{ending}", np.zeros((7, 6, 5, 2), np.int16), TURNED)
    again = loader_of(ks.VolumeSequence(images, masks, spacing=spacing, **ONE)).source
    assert not again.open_scene(0).x.read(window)[..., 1:].any()


def test_the_cache_follows_each_file(tmp_path):
    images, masks = task(tmp_path)
    options = ONE | {"cache": tmp_path / "cache"}
    assert_is_case(ks.VolumeSequence(images, masks, **options)[1], 1)
    assert_is_case(ks.VolumeSequence(images, masks, **options)[1], 1)
    save_scan(images / "case_1_0001.nii.gz", np.zeros((7, 6, 5), np.int16))
    assert not ks.VolumeSequence(images, masks, **options)[1][0][..., 1].any()
    assert ks.VolumeSequence(images, masks, spacing=2, **options)[1][0].shape == (1, 4, 3, 3, 2)


def test_whole_volumes_are_padded_with_weight_zero(tmp_path):
    for name, shape in (("a", (7, 6, 5)), ("b", (4, 8, 5))):
        save_scan(tmp_path / f"images/{name}.nii", noise(shape))
        save_scan(tmp_path / f"masks/{name}.nii", classes(shape=shape))
    folders, options = (tmp_path / "images", tmp_path / "masks"), ONE | {"batch_size": 2}
    with pytest.raises(ValueError, match=r"batch_size=1`\. Pass `pad_to_largest"):
        ks.VolumeSequence(*folders, **options)[0]
    options |= {"pad_to_largest": True, "ignore_index": 255, "class_weight": {2: 5}}
    x, y, weights = ks.VolumeSequence(*folders, **options)[0]
    assert x.shape == y.shape == (2, 7, 8, 5, 1)
    assert (y[1, 4:] == 255).all()
    assert np.array_equal(weights, np.select([y == 255, y == 2], [0, 5], 1)[..., 0])


def test_serving_and_packing(tmp_path):
    images, masks = task(tmp_path, affine=TURNED)
    seq = ks.VolumeSequence(images, masks, spacing=2, **ONE)
    seq.preprocessor().save(tmp_path / "scans.json")
    served = ks.load_preprocessor(tmp_path / "scans.json")
    files = sorted(images.glob("case_1_*"))
    for request in (files, [path.read_bytes() for path in files]):
        assert np.array_equal(served.batch([request]), seq[1][0])
    with pytest.raises(ValueError, match="the other samples have 2"):
        served(files[0])
    with pytest.raises(ValueError, match="not opened as a file"):
        served.batch([list(map(str, files))])
    ks.pack(seq, tmp_path / "shards")
    packed = ks.TFRecordSequence(tmp_path / "shards", "x", "y", **ONE | {"batch_size": 4})
    assert sorted(packed[0][0].sum((1, 2, 3, 4))) == sorted(x.sum() for x, _ in seq)


@pytest.mark.backends
def test_fit_with_workers(tmp_path):
    images, masks = task(tmp_path, channels=1)
    (tmp_path / "dataset.json").write_text('{"labels": {"air": 0, "a": 1, "b": 2}}')
    seq = ks.VolumeSequence(images, masks, ignore_index=2, batch_size=2, workers=1, seed=0)
    train, validation = seq.split(0.5)
    model = keras.Sequential([keras.Input((None, None, None, 1)), keras.layers.Conv3D(3, 1)])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    history = model.fit(train, validation_data=validation, verbose=0).history
    assert np.isfinite(history["val_loss"]).all()


@pytest.mark.backends
def test_padding_counts_in_no_score(tmp_path):
    for name, shape in (("a", (7, 6, 5)), ("b", (4, 8, 3))):
        save_scan(tmp_path / f"images/{name}.nii", noise(shape, top=4))
        save_scan(tmp_path / f"masks/{name}.nii", classes(1, shape))
    seq = ks.VolumeSequence(tmp_path / "images", tmp_path / "masks", **ONE)
    model = keras.Sequential([keras.Input((None, None, None, 1)), keras.layers.Conv3D(3, 1)])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(True), metrics=["accuracy"])
    hits = [keras.ops.convert_to_numpy(model(x)).argmax(-1) == y[..., 0] for x, y in seq]
    _, accuracy = model.evaluate(seq.with_options(batch_size=2, pad_to_largest=True), verbose=0)
    assert accuracy == pytest.approx(np.concatenate([own.ravel() for own in hits]).mean())


def test_skipping_resuming_and_a_server(tmp_path):
    images, masks = task(tmp_path, 6)
    with running() as server:
        url, files = f"{server.url}/data", tmp_path.glob("*/case_1*")
        server.files |= {f"data/{own.parent.name}/{own.name}": own.read_bytes() for own in files}
        rows = [[f"{url}/imagesTr/case_1_000{channel}.nii.gz" for channel in range(2)]]
        seq = ks.VolumeSequence(rows, [f"{url}/labelsTr/case_1.nii.gz"], **ONE)
        assert_is_case(seq[0], 1)
        scene = loader_of(seq).source.open_scene(0)
        assert np.array_equal(scene.y.read(np.s_[0:7, 0:6, 0:5]), seq[0][1][0])
    seq = ks.VolumeSequence(images, masks, **ONE | {"shuffle": True, "seed": 1})
    other = ks.VolumeSequence(images, masks, **ONE | {"shuffle": True, "seed": 1})
    seq.on_epoch_end()
    other.set_state(seq.get_state())
    assert [x.sum() for x, _ in other] == [x.sum() for x, _ in seq]
    (masks / "case_2.nii.gz").write_bytes((masks / "case_2.nii.gz").read_bytes()[:-20])
    skipping = ks.VolumeSequence(images, masks, on_error="skip", **ONE | {"batch_size": 6})
    with pytest.warns(ks.KerasStreamWarning, match=r"case_2\.nii\.gz.*cut short"):
        assert len({x.sum() for x in skipping[0][0]}) == 5


def test_a_function_reads_other_formats(tmp_path):
    images, masks = task(tmp_path, 2, 1, affine=TURNED)
    expected = ks.VolumeSequence(images, masks, spacing=1.2, **ONE)[1]
    for number in range(2):
        np.save(images / f"case_{number}_0000.npy", noise(seed=10 * number))
        (images / f"case_{number}_0000.nii.gz").unlink()
    archive = shutil.make_archive(tmp_path / "packed", "zip", images)

    def read(path):
        return np.load(path, mmap_mode="r"), TURNED

    for folder, reader in ((images, read), (archive, {".npy": read})):
        seq = ks.VolumeSequence(folder, masks, spacing=1.2, reader=reader, **ONE)
        scene = loader_of(seq).source.open_scene(1)
        for own, raster, whole in zip(seq[1], scene[:2], expected, strict=True):
            assert np.allclose(own, whole)
            assert np.array_equal(raster.read(np.s_[1:4, 0:3, 2:5]), own[0, 1:4, :3, 2:5])
    request = (images / "case_1_0000.npy").read_bytes()
    assert np.allclose(seq.preprocessor().batch([request]), expected[0])
    assert np.array_equal(
        ks.VolumeSequence(images, reader=np.load, **ONE)[0][0][0, ..., 0], noise()
    )
    with pytest.raises(DataError, match=r"Let `reader` give \(voxels, affine\)"):
        ks.VolumeSequence(images, reader=np.load, spacing=1)
