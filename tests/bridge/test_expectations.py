"""What a model would destroy or misread is converted or refused."""

import keras
import numpy as np
import pandas as pd
import pytest
import soundfile

import keras_stream as ks
from tests.callbacks.test_resume import StopAt, Stopped
from tests.support.helpers import image_folder, photo, save_image
from tests.support.models import echo

on_each_backend = pytest.mark.backends
HERE = {"workers": 0, "verbose": False}
SPARSE = "sparse_categorical_crossentropy"


def coloured(folder, names, dtype="uint8", **options):
    """Class "a" is red, "b" green and "c" blue."""
    for name in names:
        pixels = np.tile(np.array([name == own for own in "abc"], dtype), (4, 4, 1))
        save_image(folder / name / "0.png", pixels if dtype == "uint8" else pixels[..., 0])
    return ks.ImageFolderSequence(folder, image_size=4, **options, **HERE)


def perfect(loss=SPARSE):
    layers = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((4, 4, 3)), *layers])
    model.set_weights([9 * np.eye(3), np.zeros(3)])
    model.compile(keras.optimizers.SGD(0.0), loss, metrics=["accuracy"])
    return model


def one_hot(x, y):
    return x, np.eye(3, dtype="float32")[y]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"label_mode": "categorical"},
        {"transform": one_hot},
        {"batch_augment": keras.layers.MixUp()},
    ],
    ids=["numbers", "rows", "a function", "MixUp"],
)
def test_classes_are_matched_by_name(tmp_path, options):
    train, other = (coloured(tmp_path / names, names, **options) for names in ("abc", "bc"))
    model = perfect("categorical_crossentropy" if options else SPARSE)
    assert model.fit(train, validation_data=other, verbose=0).history["val_accuracy"] == [1]
    result = ks.predict(model, other, verbose=False)
    assert result.values.argmax(axis=1).tolist() == result.labels.tolist() == [1, 2]
    assert other.labels.tolist() == [0, 1]


def test_a_new_class_is_refused_for_scores_alone(tmp_path):
    model, other = perfect(), coloured(tmp_path / "other", "bz")
    model.fit(coloured(tmp_path / "train", "abc"), verbose=0)
    with pytest.raises(ValueError, match="1 class that the model was not trained with: 'z'"):
        model.evaluate(other, verbose=0)
    assert ks.predict(model, other, verbose=False).labels.tolist() == [1, 3]
    model.fit(np.zeros((1, 4, 4, 3)), np.zeros(1), verbose=0)  # It may have other classes now.
    assert model.evaluate(other, verbose=0)[1] == 0


def test_a_model_around_a_trained_one_has_its_classes(tmp_path):
    model = perfect()
    model.fit(coloured(tmp_path / "train", "abc"), verbose=0)
    outer = keras.Sequential([model, keras.layers.Identity()])
    outer.compile("sgd", SPARSE, metrics=["accuracy"])
    assert outer.evaluate(coloured(tmp_path / "other", "bc"), verbose=0)[1] == 1


def test_further_training_may_not_renumber_the_classes(tmp_path):
    def fit(model, data):
        resume = ks.callbacks.Resume(data, tmp_path / "backup", 1, on_changed_data="next_epoch")
        model.fit(data, epochs=3, verbose=0, callbacks=[resume, StopAt(2)])

    model, fewer = perfect(), coloured(tmp_path / "fewer", "bc")
    with pytest.raises(Stopped):
        fit(model, coloured(tmp_path / "all", "abc"))
    with pytest.raises(ValueError, match="trained with other numbers for 'b', 'c'"):
        model.fit(fewer, verbose=0)
    with pytest.raises(ValueError, match="trained with other numbers for 'b', 'c'"):
        fit(perfect(), fewer)
    named = coloured(tmp_path / "fewer", "bc", class_names=list("abc"))
    assert model.fit(named, verbose=0).history["accuracy"] == [1]


def test_integer_labels_keep_their_numbers(tmp_path):
    train = coloured(tmp_path / "train", "abc", labels=[0, 1, 2])
    other = coloured(tmp_path / "other", "bc", labels=[1, 2])
    assert perfect().fit(train, validation_data=other, verbose=0).history["val_accuracy"] == [1]


@pytest.mark.parametrize("x", ["city", {"row": ["size", "city"]}], ids=["alone", "in a row"])
def test_category_codes_are_matched_by_name(x):
    def table(cities):
        frame = pd.DataFrame({"city": list(cities), "size": np.int32(7), "y": 0.0})
        return ks.TableSequence(frame, x, "y", categorical=["city"], **HERE)

    inputs = keras.Input(() if x == "city" else (2,), name="row")
    given = inputs if x == "city" else {"row": inputs}
    last = keras.ops.reshape(inputs, (-1, 1 if x == "city" else 2))[:, -1:]
    model = keras.Model(given, keras.layers.Dense(1, kernel_initializer="ones")(last))
    model.compile(keras.optimizers.SGD(0.0), "mae")
    model.fit(table("abc"), verbose=0)
    assert model.predict(table("czb"), verbose=0)[:, 0].tolist() == [2, 3, 1]


def test_another_bit_depth_or_sample_rate_is_refused(tmp_path):
    train, other = coloured(tmp_path / "8", "abc"), coloured(tmp_path / "16", "abc", "uint16")
    with pytest.raises(ValueError, match=r"another bit depth.*dtype='uint8'"):
        perfect().fit(train, validation_data=other, verbose=0)
    for rate in (8000, 16000):
        soundfile.write(tmp_path / f"{rate}.wav", np.zeros(rate // 1000), rate)
    low, high = (
        ks.AudioListSequence([tmp_path / f"{rate}.wav"], [0.5], **HERE) for rate in (8000, 16000)
    )
    model = keras.Sequential([keras.layers.GlobalAveragePooling1D(), keras.layers.Dense(1)])
    model.compile("sgd", "mae")
    model.fit(low, verbose=0)
    with pytest.raises(ValueError, match=r"another sample rate.*sampling_rate=8000"):
        model.predict(high, verbose=0)
    assert model.predict(high.with_options(sampling_rate=8000), verbose=0).shape == (1, 1)


def test_scaling_that_only_training_has_is_refused(tmp_path):
    folder = image_folder(tmp_path, {"a": 100, "b": 100}, (4, 4))
    data = ks.ImageFolderSequence(
        folder, image_size=4, augment=lambda x, y, rng: (x / np.float32(255), y), **HERE
    )
    train, validation = data.split(0.2)
    with pytest.raises(ValueError, match="trained on scaled pixels"):
        perfect().fit(train, validation_data=validation, verbose=0)


def test_a_validation_set_may_not_partly_overlap_training(tmp_path):
    folder = image_folder(tmp_path, {"a": 10, "b": 10}, (4, 4))
    data, again = (ks.ImageFolderSequence(folder, image_size=4, **HERE) for _ in range(2))
    train, held_out = data.subset(range(12)), range(10, 20)
    for validation in (data.subset(held_out), ks.concat(again.subset(held_out))):
        with pytest.raises(ValueError, match=r"2 of the 10 validation samples .*010\.png"):
            perfect().fit(train, validation_data=validation, verbose=0)
    assert perfect().fit(train, validation_data=train.sample(4), verbose=0).history["val_loss"]


def test_training_samples_are_scored_only_on_purpose(tmp_path):
    folder = image_folder(tmp_path, {"a": 10, "b": 10}, (4, 4))
    data, again = (ks.ImageFolderSequence(folder, image_size=4, **HERE) for _ in range(2))
    train, held_out = data.split(0.2)
    apart = {"validation_split": 0.2, "subset": "validation", "seed": 0}
    model = perfect()
    for training, validation in [
        (data, held_out),
        (data, held_out.sample(2)),
        (data, ks.concat(held_out)),
        (data, data.folds(5)[0][1]),
        (data, ks.ImageFolderSequence(folder, image_size=4, **apart, **HERE)),
        (data, ks.ImageListSequence(data.file_paths[:3], [0, 0, 0], image_size=4, **HERE)),
        (data.subset(range(12)), data.subset(range(8, 12))),
        (ks.concat(train, held_out), held_out),
    ]:
        with pytest.raises(ValueError, match=r"(\d) of the \1 validation samples.*on purpose"):
            model.fit(training, validation_data=validation, verbose=0)
    for training, validation in [
        (data, again.ordered()),
        (held_out, held_out),
        (train, train.subset(range(8)).sample(4).with_options(batch_size=2)),
        (ks.concat(train, train), train),
    ]:
        assert model.fit(training, validation_data=validation, verbose=0).history["val_loss"]


@on_each_backend
def test_windows_for_validation_may_not_be_training_windows():
    series = np.arange(100, dtype="float32")[:, None]
    train = ks.WindowSequence(series, series, 5, end_index=70, **HERE)
    model = keras.Sequential([keras.Input((5, 1)), keras.layers.Flatten(), keras.layers.Dense(1)])
    model.compile(keras.optimizers.SGD(0.0), "mae")
    late, later = (ks.WindowSequence(series, series, 5, start_index=at, **HERE) for at in (50, 70))
    with pytest.raises(ValueError, match="validation samples are training samples too"):
        model.fit(train, validation_data=late, verbose=0)
    assert model.fit(train, validation_data=later, verbose=0).history["val_loss"][0] > 0


def test_64_bit_numbers_survive_or_are_refused():
    times = ks.ArraySequence(np.int64([[1_700_000_000_000], [7]]), workers=0)
    assert echo().predict(times, verbose=0)[:, 0] == pytest.approx([1.7e12, 7])
    with pytest.raises(ValueError, match="in `transform`"):
        echo("int32").predict(times, verbose=0)
    labels = ks.ArraySequence(np.zeros((2, 1), "float32"), np.int64([2**40, 0]), workers=0)
    assert echo().evaluate(labels, verbose=0) == pytest.approx(2**39)
    with pytest.raises(ValueError, match="in `transform`"):
        echo().predict(ks.ArraySequence(np.float64([[1e300]]), workers=0), verbose=0)


@on_each_backend
@pytest.mark.parametrize("late", [np.uint16(256), np.int32(-1), np.float32(0.5)], ids=repr)
def test_values_that_an_integer_input_would_destroy_are_refused_in_any_batch(late):
    data = ks.ArraySequence(np.array([[1], [2], [3], [late]], late.dtype), batch_size=1, workers=0)
    with pytest.raises(ValueError, match="Leave `dtype` out"):
        echo("uint8").predict(data, verbose=0)


def test_blended_pixels_are_rounded_for_a_uint8_input():
    model = keras.Sequential([keras.Input((1, 1, 1), dtype="uint8"), keras.layers.Identity()])
    data = ks.ArraySequence(np.full((1, 1, 1, 1), 9.9, "float32"), workers=0)
    assert model.predict(data, verbose=0).item() == 10


@on_each_backend
def test_pixels_reach_the_device_as_bytes_whatever_the_input_says(tmp_path):
    arrived = []

    class Watching(keras.Model):
        def train_step(self, *arguments):
            arrived.append(keras.backend.standardize_dtype(arguments[-1][0].dtype))
            return super().train_step(*arguments)

    inputs = keras.Input((4, 4, 3))
    model = Watching(inputs, perfect()(ks.layers.Normalize.from_preset("unit")(inputs)))
    model.compile("sgd", SPARSE)
    model.fit(coloured(tmp_path, "abc"), verbose=0)
    assert set(arrived) == {"uint8"}


class Embeds(keras.Model):
    def __init__(self):
        super().__init__()
        self.table = keras.layers.Embedding(4, 1)

    def call(self, ids):
        return self.table(ids)


@pytest.mark.parametrize("make", [Embeds, lambda: keras.Sequential([keras.layers.Embedding(4, 1)])])
def test_label_padding_does_not_reach_an_embedding(make):
    samples = [(np.int32([1]), np.int32(ids)) for ids in ([1, 2], [1, 2, 3, 2])]
    options = {"pad_to_largest": True, "batch_transform": lambda x, y: (y, y), "workers": 0}
    with pytest.raises(ValueError, match="pad_value=0"):
        make().predict(ks.StreamSequence(samples, **options), verbose=0)
    padded = ks.StreamSequence(samples, pad_value=0, **options)
    assert make().predict(padded, verbose=0).shape == (2, 4, 1)


def test_an_id_past_an_embedding_is_refused():
    model = keras.Sequential([keras.Input((1,), dtype="int32"), keras.layers.Embedding(4, 1)])
    with pytest.raises(ValueError, match="rows from 0 to 3"):
        model.predict(ks.ArraySequence(np.int32([[4]]), workers=0), verbose=0)


@pytest.mark.parametrize(("width", "loss"), [(1, "binary_crossentropy"), (1, "dice"), (2, SPARSE)])
def test_masks_outside_the_classes_of_the_loss_are_refused(tmp_path, width, loss):
    save_image(tmp_path / "images/a.png", photo(4, 4))
    save_image(tmp_path / "masks/a.png", np.eye(4, dtype=np.uint8) * 255)
    scores = keras.layers.Dense(width, "sigmoid", kernel_initializer="zeros")  # Never saturated.
    model = keras.Sequential([keras.Input((4, 4, 3)), scores])
    model.compile("sgd", loss)
    folders = tmp_path / "images", tmp_path / "masks"
    with pytest.raises(ValueError, match=r"0 to 255.*mask_threshold=127.*ignore_index=255"):
        model.evaluate(ks.SegmentationSequence(*folders, 4, **HERE), verbose=0)
    mended = ks.SegmentationSequence(*folders, 4, mask_threshold=127, **HERE)
    assert model.evaluate(mended, verbose=0) >= 0


def test_a_class_without_an_output_is_refused_for_a_subclass_too():
    class Narrow(keras.Model):
        def call(self, x):
            return keras.ops.softmax(keras.ops.tile(x, (1, 2)))

    model = Narrow()
    model(np.zeros((1, 1), "float32"))
    model.compile("sgd", SPARSE)
    with pytest.raises(ValueError, match="class numbers from 0 to 1"):
        model.evaluate(
            ks.ArraySequence(np.zeros((3, 1), "float32"), np.arange(3), workers=0), verbose=0
        )


@pytest.mark.parametrize(
    "make",
    [lambda: ks.layers.Normalize.from_preset("caffe"), lambda: keras.layers.Rescaling(1 / 255)],
)
@pytest.mark.filterwarnings("ignore:.*rescaled by range")
def test_16_bit_pixels_under_an_8_bit_scale_are_refused(tmp_path, make):
    path = save_image(tmp_path / "a.png", np.full((4, 4), 60000, "uint16"))
    data = ks.ImageListSequence([path], image_size=4, **HERE)
    model = keras.Sequential([keras.Input((4, 4, 3)), make()])
    with pytest.raises(ValueError, match=r"16-bit pixels up to 60000.*dtype=\"uint8\""):
        model.predict(data, verbose=0)
    assert model.predict(data.with_options(dtype="uint8"), verbose=0).max() < 255


def test_a_crop_of_what_the_default_size_has_shrunk_is_refused(tmp_path):
    paths = [save_image(tmp_path / "a.png", photo(300, 300))]
    data = ks.ImageListSequence(paths, augment=ks.augment.RandomCrop(224), **HERE)
    for options in (
        {"augment": ks.augment.RandomCrop(256)},
        {"augment": ks.augment.RandomResizedCrop(288)},
        {"augment": None, "batch_augment": keras.layers.RandomCrop(256, 256)},
    ):
        with pytest.raises(ValueError, match=r"already shrunk.*image_size=None"):
            data.with_options(**options)
    chosen = data.with_options(image_size=256, augment=ks.augment.RandomResizedCrop(256))
    assert chosen[0][0].shape == (1, 256, 256, 3)


def test_another_size_than_the_input_is_told(tmp_path):
    with pytest.warns(UserWarning, match=r"\(4, 4, 3\), but those of x have \(6, 6, 3\)"):
        scores = perfect().evaluate(coloured(tmp_path, "abc").with_options(image_size=6), verbose=0)
    assert scores[1] == 1
