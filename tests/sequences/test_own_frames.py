"""Each prediction has its sample's own length, and finds its way back to the pixels of its file."""

from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from keras import layers
from PIL import Image

import keras_stream as ks
from keras_stream.errors import ArgumentError

LENGTHS = [2, 10, 7, 7, 3]
QUIET = {"workers": 0, "verbose": False}


def predict(model, seq):
    return ks.predict(model, seq, verbose=False)


class Echo(keras.Model):
    """Gives these values for the one batch of a sequence."""

    def __init__(self, values):
        super().__init__()
        self._give = lambda: values

    def predict_on_batch(self, x):
        return self._give()


class PerPoint(keras.Model):
    def call(self, x):
        return {"each": x[..., 0] * 2, "ten": keras.ops.tile(x[:, 0, :1], (1, 10))}


@pytest.fixture
def clouds(tmp_path):
    for number, length in enumerate(LENGTHS):
        points = np.full((length, 3), number, "float32")
        np.savez(tmp_path / f"{number}.npz", points=points, labels=np.ones(length, "uint8"))
    return ks.ArrayFilesSequence(tmp_path, x="points", y="labels", batch_size=2, **QUIET)


@pytest.mark.backends
def test_points_and_their_labels_come_without_padding(clouds):
    points = keras.Input((None, 3))
    ten = layers.Dense(10)(layers.GlobalMaxPooling1D()(points))  # As many as the padded points.
    outputs = [layers.Dense(2)(points), layers.Conv1D(1, 2)(points), ten]
    result = predict(keras.Model(points, outputs), clouds)
    each, pairs, classes = result.values
    assert [own.shape for own in each] == [(length, 2) for length in LENGTHS]
    assert [len(own) + 1 for own in pairs] == LENGTHS
    assert classes.shape == (5, 10)
    assert [own.tolist() for own in result.labels] == [[1] * length for length in LENGTHS]
    values = predict(PerPoint(), clouds).values
    assert [own.tolist() for own in values["each"]] == [[2 * n] * k for n, k in enumerate(LENGTHS)]
    assert values["ten"].shape == (5, 10)


@pytest.mark.backends
def test_steps_after_a_stride_are_those_of_each_sample_alone(tmp_path):
    waves = [np.ones(length, "float32") for length in (300, 310, 1999, 655, 1281, 959)]
    for number, wave in enumerate(waves):
        np.save(tmp_path / f"{number}.npy", wave)
    wave = keras.Input((None,))
    frames = layers.Permute((2, 1))(layers.MelSpectrogram(128, 80, num_mel_bins=5)(wave))
    pooled = layers.Conv1D(2, 3, strides=2)(frames)
    outputs = [frames, pooled, layers.UpSampling1D(3)(pooled), layers.GlobalMaxPooling1D()(frames)]
    model = keras.Model(wave, outputs)
    result = predict(model, ks.ArrayFilesSequence(tmp_path, batch_size=2, **QUIET))
    for number, wave in enumerate(waves):
        alone = [tuple(output.shape[1:]) for output in model.predict_on_batch(wave[None])]
        assert [values[number].shape for values in result.values] == alone


@pytest.mark.parametrize(("skips", "expected"), [(False, [8, 12, 16, 28]), (True, [9, 12, 17, 28])])
def test_steps_after_pooling_and_upsampling(tmp_path, skips, expected):
    for number, length in enumerate((9, 12, 17, 28)):
        np.save(tmp_path / f"{number}.npy", np.ones((length, 1), "float32"))
    steps = keras.Input((None, 1))
    decoded = layers.UpSampling1D(4)(layers.MaxPooling1D(4)(steps))
    model = keras.Model(steps, layers.Concatenate()([decoded, steps]) if skips else decoded)
    result = predict(model, ks.ArrayFilesSequence(tmp_path, batch_size=2, **QUIET))
    assert list(map(len, result.values)) == expected


@pytest.mark.parametrize("workers", [0, 1])
def test_each_output_follows_its_own_input_in_a_table(workers):
    table = {"a": [[1, 0], [2, 3, 4]], "b": [[5, 6, 7], [0]], "y": [[0.5, 0.0], [1.5, 2, 3]]}
    seq = ks.TableSequence(pd.DataFrame(table), ["a", "b"], "y", workers=workers, verbose=False)
    inputs = {name: keras.Input((None,), name=name) for name in "ab"}
    result = predict(keras.Model(inputs, {name: inputs[name] * 1 for name in "ab"}), seq)
    found = {**result.values, "y": result.labels}
    assert {name: [own.tolist() for own in found[name]] for name in table} == table
    seq.close()


@pytest.fixture
def table(tmp_path):
    """JPEGs that are decoded at a reduced size, with sides that do not divide by it."""
    files = [str(tmp_path / f"{turn}.jpg") for turn in (1, 3, 6)]
    for file, turn in zip(files, (1, 3, 6), strict=True):
        exif = Image.Exif()
        exif[274] = turn
        Image.new("RGB", (201, 105)).save(file, exif=exif)
    places = {"x1": [10.0, 20, 30], "y1": [5.0, 6, 7], "x2": [90.0, 99, 80], "y2": [70.0, 80, 99]}
    return pd.DataFrame({"file": files, **places})


def marked(table, role, **options):
    options = {"image_size": 16, "roles": {"y": role}, **QUIET, **options}
    return ks.ImageListSequence.from_table(table, "file", list(table)[1:], **options)


@pytest.mark.parametrize("role", ["keypoints", "boxes", "rel_xyxy"])
@pytest.mark.parametrize(
    "options", [{"pad_to_aspect_ratio": True}, {"transform": lambda x, y: (x / 255, y)}]
)
def test_a_perfect_model_gives_the_table_back(tmp_path, table, role, options):
    places = list(table)[1:]
    if role == "rel_xyxy":
        table[places] /= 100
    seq = marked(table, role, **options)
    model = Echo(seq.ordered()[0][1].copy())
    result = predict(model, seq)
    np.testing.assert_array_equal(result.labels, result.values)
    if role != "rel_xyxy":
        np.testing.assert_allclose(result.to_original(), table[places], atol=1e-3)
    for own in (result, predict(model, seq.like(table[["file"]]))):
        own.to_csv(tmp_path / "out.csv")
        np.testing.assert_allclose(
            pd.read_csv(tmp_path / "out.csv")[places], table[places], atol=1e-3
        )


def test_coordinates_that_a_function_scales_are_not_taken_for_pixels(tmp_path, table):
    seq = marked(table, "keypoints", batch_transform=lambda x, y: (x, y if y is None else y / 16))
    model = Echo(seq.ordered()[0][1].copy())
    for data in (seq, seq.like(table[["file"]])):
        result = predict(model, data)
        for method in (result.to_original, lambda own=result: own.to_csv(tmp_path / "out.csv")):
            with pytest.raises(ArgumentError, match="changes the keypoints"):
                method()
        found = result.to_original(keypoints=result.values * 16)
        np.testing.assert_allclose(found, table.iloc[:, 1:], atol=1e-3)


def test_the_keypoints_of_a_detector_go_back_with_its_boxes(tmp_path, table):
    points = [[20, 30, 2], [0, 0, 0], [40, 35, 1]]
    box = {"bbox": [10, 20, 50, 40], "category_id": 1, "keypoints": np.ravel(points).tolist()}
    data = {
        "images": [{"id": 1, "file_name": "1.jpg", "height": 105, "width": 201}],
        "annotations": [{"id": 1, "image_id": 1, **box}],
        "categories": [{"id": 1, "name": "face", "keypoints": ["nose", "chin", "brow"]}],
    }
    pd.Series(data).to_json(tmp_path / "set.json")
    options = {"pad_to_aspect_ratio": True, "keypoints": True, **QUIET}
    seq = ks.DetectionSequence(tmp_path / "set.json", tmp_path, 32, **options)
    found = predict(Echo(seq.ordered()[0][1]), seq).to_original()
    np.testing.assert_allclose(found["keypoints"][0, 0], points, atol=1e-3)
    np.testing.assert_allclose(found["boxes"][0, 0], [10, 20, 60, 60], atol=1e-3)


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_maps_come_at_the_size_of_their_files(tmp_path, data_format):
    rng, masks = np.random.default_rng(0), []
    for name in ("images", "masks"):
        (tmp_path / name).mkdir()
    for number, cells in enumerate([(4, 8), (8, 2), (8, 8)]):
        masks.append(np.kron(rng.integers(0, 3, cells), np.ones((4, 4))).astype(np.uint8))
        for name in ("images", "masks"):
            Image.fromarray(masks[-1]).save(tmp_path / name / f"{number}.png")
    options = {"pad_to_aspect_ratio": True, "data_format": data_format, **QUIET}
    seq = ks.SegmentationSequence(tmp_path / "images", tmp_path / "masks", 16, **options)
    numbers = seq.ordered()[0][1].reshape(3, 16, 16)
    axis = 0 if data_format == "channels_first" else 2
    scores = np.moveaxis(np.float32(numbers[..., None] == np.arange(3)), 3, axis + 1)
    result = predict(Echo(scores), seq)
    for maps in (
        [own.argmax(axis) for own in result.to_original()],
        result.to_original(maps=numbers),
        result.to_original(maps=numbers[:, ::2, ::2]),
    ):
        assert [own.tolist() for own in maps] == [mask.tolist() for mask in masks]
    with pytest.raises(ArgumentError, match="each pixel"):
        result.to_original(maps=numbers[:, :3])
    cropped = seq.with_options(pad_to_aspect_ratio=False, crop_to_aspect_ratio=True)
    with pytest.raises(ArgumentError, match="only a crop"):
        predict(Echo(scores), cropped).to_original()


def test_tags_are_joined_as_they_were_split(tmp_path, table):
    table["tags"] = ["dark blue;red", "red", "dark blue"]
    options = {"label_separator": ";", **QUIET}
    rows = ks.TableSequence(table, ["x1"], "tags", stack=True, **options)
    files = ks.ImageListSequence.from_table(table, "file", "tags", image_size=8, **options)
    model = Echo(rows.labels)
    for seq in (rows, files, rows.like(table[["x1"]])):
        result = predict(model, seq)
        for given in (None, "|"):
            result.to_csv(tmp_path / "out.csv", from_logits=False, label_separator=given)
            written = pd.read_csv(tmp_path / "out.csv")["tags"]
            assert written.tolist() == table["tags"].str.replace(";", given or ";").tolist()


@pytest.mark.parametrize("role", ["keypoints", "boxes"])
def test_a_server_answers_in_the_pixels_of_the_upload(tmp_path, table, role):
    seq = marked(table, role, pad_to_aspect_ratio=True, transform=ks.augment.Resize(24))
    seq.preprocessor().save(tmp_path / "model.json")
    preprocessor = ks.load_preprocessor(tmp_path / "model.json")
    uploads, (x, y) = [Path(file).read_bytes() for file in table["file"]], seq.ordered()[0]
    found = preprocessor.to_original(uploads, **{role: y}, bounding_box_format="xyxy")
    np.testing.assert_allclose(found, table.iloc[:, 1:], atol=1e-3)
    maps = preprocessor.to_original(uploads, maps=x)
    assert [own.shape for own in maps] == [(105, 201, 3), (105, 201, 3), (201, 105, 3)]
    with pytest.raises(ArgumentError, match="a row for each of the 3"):
        preprocessor.to_original(uploads, keypoints=y[:2])
    flipped = seq.with_options(transform=lambda x, y: (x[::-1], y)).preprocessor()
    with pytest.raises(ArgumentError, match="cannot be mapped back"):
        flipped.to_original(uploads, keypoints=y)


def test_a_server_takes_the_padding_off_maps_of_images_with_equal_proportions(tmp_path):
    files = [str(tmp_path / f"{side}.png") for side in (4, 8)]
    images = [np.random.default_rng(0).integers(0, 255, (side, side, 3), "u1") for side in (4, 8)]
    for file, image in zip(files, images, strict=True):
        Image.fromarray(image).save(file)
    seq = ks.ImageListSequence(files, image_size=None, pad_to_largest=True, **QUIET)
    preprocessor = seq.preprocessor()
    for maps in preprocessor.batch(files), images:
        for found, image in zip(preprocessor.to_original(files, maps=maps), images, strict=True):
            np.testing.assert_array_equal(found, image)


def test_labels_for_each_frame_that_buckets_pad_apart_are_explained(tmp_path):
    for length in 12, 20:
        steps, tags = np.ones((length, 1), "float32"), np.zeros(length // 2, "int32")
        np.savez(tmp_path / f"{length}.npz", steps=steps, tags=tags)
    seq = ks.ArrayFilesSequence(tmp_path, x="steps", y="tags", buckets=1, **QUIET)
    model = keras.Sequential([keras.Input((None, 1)), layers.Conv1D(2, 2, strides=2)])
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    with pytest.raises(ValueError, match=r"20 steps .* 16 labels.*leave `buckets` out"):
        model.fit(seq, verbose=0)
    assert model.evaluate(seq.with_options(buckets=None), verbose=0) > 0
