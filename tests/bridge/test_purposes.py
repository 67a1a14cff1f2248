"""`evaluate`, `predict` and `validation_data=` get every sample once, in order and as it is."""

import keras
import numpy as np
import pytest

import keras_stream as ks
from tests.support.helpers import (
    Numbered,
    ids,
    image_folder,
    photo,
    run_script,
    save_image,
    stacked,
)
from tests.support.models import echo, recording_model

on_each_backend = pytest.mark.backends
COUNT = 10
ALL = list(range(COUNT))
HERE = {"workers": 0, "verbose": False}


def add_noise(x, y, rng):
    return x + np.float32(rng.uniform(100, 200)), y


def for_training(**options):
    """All that training may do to the samples."""
    usual = {"batch_size": 4, "balance": True, "drop_remainder": True, "workers": 0, "seed": 0}
    noise = {"augment": add_noise, "batch_augment": add_noise}
    return ks.StreamSequence(Numbered(COUNT), **{**usual, **noise, **options})


class Subclass(ks.StreamSequence):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 1000 * self.training, y


class Wrapper(keras.utils.PyDataset):
    def __init__(self, inner, **options):
        super().__init__(**options)
        self.parts = {"inner": inner}

    def __len__(self):
        return len(self.parts["inner"])

    def __getitem__(self, index):
        return self.parts["inner"][index]


def generated(data):
    yield from data


def mixed():
    data = for_training(drop_remainder=False)
    return ks.mix([data.subset(ALL[:3]), data.subset(ALL[3:])], [9, 1], 40)


WAYS = {
    "as it is": for_training,
    "on workers": lambda: for_training(workers=2),
    "a mix": mixed,
    "a subclass": lambda: Subclass(Numbered(COUNT), batch_size=4, drop_remainder=True, workers=0),
    "a wrapper": lambda: Wrapper(for_training()),
    "a wrapper with threads": lambda: Wrapper(for_training(), workers=2),
    "a generator": lambda: generated(for_training()),
    "a generator expression": lambda: (batch for batch in for_training()),
    "tf.data": lambda: for_training().to_tf_dataset().prefetch(1),
    "steps of tf.data": lambda: (
        for_training(drop_remainder=False).to_tf_dataset().map(lambda x, y: (x, y))
    ),
}


@on_each_backend
@pytest.mark.filterwarnings("ignore:Your input ran out of data")
@pytest.mark.parametrize("way", WAYS)
def test_predictions_and_scores_have_each_sample_once(way):
    model = echo()
    assert model.predict(WAYS[way](), verbose=0)[:, 0].tolist() == ALL
    error = np.mean([number - number % 3 for number in ALL])
    assert model.evaluate(WAYS[way](), verbose=0) == pytest.approx(error)


@on_each_backend
@pytest.mark.filterwarnings("ignore:`shuffle=True` was passed")
@pytest.mark.parametrize("way", ["a subclass", "a wrapper", "steps of tf.data"])
def test_one_data_set_trains_and_validates(way):
    model, recorder = recording_model()
    data = WAYS[way]()
    model.fit(data, validation_data=data, epochs=2, verbose=0)
    assert recorder.seen(training=False) == ALL * 2
    assert min(recorder.seen()) >= 200


def test_steps_of_tf_data_that_were_made_for_a_shorter_pass_are_refused():
    with pytest.raises(ValueError, match=r"drop_remainder=False\)\.ordered\(\)\.to_tf_dataset"):
        echo().predict(for_training().to_tf_dataset().map(lambda x, y: (x, y)), verbose=0)


def test_a_wrapper_that_keeps_the_length_of_training_is_refused():
    class Keeping(Wrapper):
        def __len__(self):
            return 2

    with pytest.raises(ValueError, match="every sample once takes 3"):
        echo().predict(Keeping(for_training()), verbose=0)


def test_a_wrapper_may_name_its_sequence_in_a_closure():
    data = for_training()

    class Closing(keras.utils.PyDataset):
        num_batches = 3

        def __getitem__(self, index):
            return data[index]

    assert echo().predict(Closing(), verbose=0)[:, 0].tolist() == ALL


@on_each_backend
def test_a_few_validation_steps_read_one_fixed_random_order():
    model, recorder = recording_model()
    data = ks.StreamSequence(Numbered(40), batch_size=4, workers=0)
    model.fit(data, validation_data=data.ordered(), validation_steps=2, epochs=2, verbose=0)
    model.evaluate(data, steps=2, verbose=0)
    first = recorder.seen(training=False)[:8]
    assert recorder.seen(training=False) == first * 3
    assert len(set(first)) == 8
    assert max(first) > 20
    model.evaluate(data, steps=99, verbose=0)
    assert recorder.seen(training=False)[24:] == list(range(40))


def test_a_few_steps_keep_a_wrappers_own_arrays_in_line():
    x = np.arange(40, dtype="float32")[:, None]

    class Labelling(Wrapper):
        def __getitem__(self, index):
            return super().__getitem__(index)[0], x[4 * index : 4 * index + 4]

    data = Labelling(ks.ArraySequence(x, batch_size=4, shuffle=False, workers=0))
    model = keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
    model.compile("sgd", "mae")
    assert model.evaluate(data, steps=3, verbose=0) == 0


@on_each_backend
def test_each_epoch_of_steps_sees_a_change_to_the_source():
    def change(epoch, logs):
        samples[:] = [(np.float32([epoch + 2]), np.float32(0))] * 8

    change(-1, samples := [])
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile(keras.optimizers.SGD(0.0), "mae")
    data = ks.StreamSequence(samples, batch_size=2, workers=0)
    callback = keras.callbacks.LambdaCallback(on_epoch_end=change)
    history = model.fit(data, epochs=3, steps_per_epoch=4, callbacks=[callback], verbose=0).history
    assert history["loss"] == [1, 2, 3]


@on_each_backend
@pytest.mark.parametrize("steps", [None, 2, 5])
def test_initial_epoch_goes_on_where_that_epoch_would_have_begun(steps):
    def data():
        return ks.StreamSequence(Numbered(12), batch_size=4, seed=3, workers=0)

    model, recorder = recording_model()
    model.fit(data(), epochs=3, steps_per_epoch=steps, verbose=0)
    unbroken = recorder.seen()
    assert len(unbroken) == 3 * 4 * (steps or 3)
    for epoch in range(3):
        model.fit(data(), initial_epoch=epoch, epochs=epoch + 1, steps_per_epoch=steps, verbose=0)
    assert recorder.seen() == unbroken * 2


@on_each_backend
def test_fit_goes_on_from_set_state():
    data = ks.StreamSequence(Numbered(12), batch_size=4, seed=0, workers=0)
    planned = ids(data.with_options()) + ids(data.with_options())
    next(iter(data))
    data.set_state(data.get_state())
    model, recorder = recording_model()
    model.fit(data, verbose=0)
    assert recorder.seen() == planned[4:12]


def two_views(x, y, rng):
    return (x + np.float32(rng.random()), x + np.float32(rng.random())), y


def test_one_fixed_draw_serves_a_model_that_needs_its_augmentation():
    views = [keras.Input((1,)) for _ in range(2)]
    model = keras.Model(views, views[0] - views[1])
    model.compile("sgd", "mae")
    data = ks.StreamSequence(Numbered(COUNT, classes=1), augment=two_views, workers=0)
    train, validation = data.split(0.5)
    with pytest.raises(ValueError, match=r"ordered\(augment=True\)"):
        model.evaluate(validation, verbose=0)
    with pytest.raises(ValueError, match=r"ordered\(augment=True\)"):
        model.fit(train, validation_data=validation, verbose=0)
    fixed = validation.ordered(augment=True)
    (((left, right), _),), (((again, _), _),) = fixed, fixed
    assert left.tolist() == again.tolist() != right.tolist()
    assert left[:, 0].astype(int).tolist() == ids(validation)
    assert model.evaluate(fixed, verbose=0) == pytest.approx(np.abs(left - right).mean())
    assert not fixed.training


def pixels_of(data):
    model = keras.Sequential([keras.Input((None, None, 3)), keras.layers.Identity()])
    return model.predict(data, verbose=0)


@pytest.mark.parametrize(
    "options",
    [
        {"augment": ks.augment.RandomCrop(12)},
        {"augment": ks.augment.Chain(ks.augment.RandomResizedCrop(12), ks.augment.RandomFlip())},
        {"batch_augment": keras.layers.RandomCrop(12, 12)},
    ],
    ids=["crop", "resized crop", "layer"],
)
def test_a_random_crop_becomes_a_centre_crop(tmp_path, options):
    picture = photo(16, 16)
    data = ks.ImageListSequence(
        [save_image(tmp_path / "a.png", picture)], image_size=16, **options, **HERE
    )
    assert pixels_of(data)[0].tolist() == picture[2:14, 2:14].tolist()
    assert data.ordered()[0][0].shape == (1, 16, 16, 3)


def test_a_validation_view_crops_photos_that_could_not_be_batched(tmp_path):
    photos = [photo(16, width) for width in (20, 24)]
    paths = [save_image(tmp_path / f"{n}.png", picture) for n, picture in enumerate(photos)]
    data = ks.ImageListSequence(
        paths, image_size=None, augment=ks.augment.RandomCrop(12), verbose=False
    )
    expected = [photos[0][2:14, 4:16].tolist(), photos[1][2:14, 6:18].tolist()]
    assert stacked(data.ordered()).tolist() == expected
    assert stacked(ks.concat(data, data).ordered()).tolist() == expected * 2
    assert [x.shape[2] for (x,) in data.ordered().with_options(batch_size=1)] == [20, 24]
    normalize = ks.layers.Normalize()
    normalize.adapt(data, verbose=False)
    assert normalize.mean == pytest.approx(np.mean(expected, axis=(0, 1, 2)))


def test_a_resized_crop_shows_most_of_a_large_photo(tmp_path):
    picture = np.zeros((200, 300, 3), np.uint8)
    picture[50:150, 100:200] = 255
    path, crop = save_image(tmp_path / "a.png", picture), ks.augment.RandomResizedCrop(30)
    data = ks.ImageListSequence([path], image_size=None, augment=crop, **HERE)
    assert pixels_of(data).mean() / 255 == pytest.approx(0.25 / 0.54, abs=0.04)


def with_bad_files(folder, **options):
    image_folder(folder, {"a": 4, "b": 2})
    for number in (1, 2, 3):
        (folder / "a" / f"{number:03}.png").write_bytes(b"broken")
    options = {"image_size": 4, "batch_size": 2, "on_error": "skip", "shuffle": False, **options}
    return ks.ImageFolderSequence(folder, **options, **HERE)


def mean_pixel():
    layers = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((4, 4, 3)), *layers])
    model.set_weights([np.full((3, 1), 1 / 3), np.zeros(1)])
    model.compile(keras.optimizers.SGD(0.0), "mae", metrics=["mse"])
    return model


@on_each_backend
@pytest.mark.filterwarnings("ignore:Skipped")
def test_no_stand_in_for_a_bad_batch_counts(tmp_path):
    data, model = with_bad_files(tmp_path), mean_pixel()
    scores = pytest.approx([7 / 3, 25 / 3], rel=1e-5)
    assert model.evaluate(data, verbose=0) == scores
    steps = []
    counter = keras.callbacks.LambdaCallback(on_train_batch_end=lambda n, logs: steps.append(n))
    history = model.fit(data, epochs=2, verbose=0, callbacks=[counter]).history
    assert [history["loss"][1], history["mse"][1]] == scores
    assert steps == [0, 1, 0, 1]
    assert [len(x) for x, _ in data] == [1, 2]
    assert data[1][0].shape == (0, 4, 4, 3)
    with pytest.raises(ValueError, match=r"001\.png.*ks\.predict"):
        model.predict(data, verbose=0)


@on_each_backend
@pytest.mark.filterwarnings("ignore:Skipped")
def test_a_host_that_must_keep_step_scores_only_its_samples(tmp_path):
    model = mean_pixel()
    bad = with_bad_files(tmp_path / "bad", batch_size=1, num_shards=2, shard_index=0)
    assert model.evaluate(bad, verbose=0) == pytest.approx([3 / 2, 9 / 2], rel=1e-5)
    options = {"image_size": 4, "batch_size": 1, "num_shards": 2, "shard_index": 1, **HERE}
    short = ks.ImageFolderSequence(image_folder(tmp_path / "short", {"a": 5}), **options)
    assert model.evaluate(short, verbose=0) == pytest.approx([2, 5], rel=1e-5)
    assert model.predict(short, verbose=0)[:, 0] == pytest.approx([1, 3])
    assert ks.predict(model, short, verbose=False).values[:, 0] == pytest.approx([1, 3])


@on_each_backend
def test_a_model_with_a_fixed_batch_size_gets_the_last_samples_too():
    model = keras.Sequential([keras.Input((1,), batch_size=4), keras.layers.Identity()])
    model.compile("sgd", "mae", metrics=["mae"])
    assert model.predict(for_training(), verbose=0)[:, 0].tolist() == ALL
    assert model.predict(generated(for_training()), verbose=0)[:, 0].tolist() == ALL
    assert model.evaluate(for_training(), verbose=0) == pytest.approx([3.6, 3.6])


TWO_DEVICES = """
    import keras, numpy as np, keras_stream as ks
    keras.distribution.set_distribution(keras.distribution.DataParallel())
    x = np.arange(9, dtype="float32")[:, None]
    inputs = keras.Input((1,))
    model = keras.Model(inputs, {"a": inputs * 1, "b": inputs * 2})
    model.compile("sgd", {"a": "mae", "b": "mae"}, metrics={"a": "mse", "b": "mae"})
    data = ks.ArraySequence(x, {"b": 0 * x, "a": 0 * x}, batch_size=4, workers=0)
    assert model.predict(data, verbose=0)["a"].tolist() == x.tolist()
    assert ks.predict(model, data, verbose=False).values["b"].tolist() == (2 * x).tolist()
    scores = model.evaluate(data, verbose=0, return_dict=True)
    print({name: round(score, 3) for name, score in sorted(scores.items())})
"""


def test_two_devices_predict_and_score_every_sample(tmp_path):
    env = {"KERAS_BACKEND": "jax", "XLA_FLAGS": "--xla_force_host_platform_device_count=2"}
    scores = {"a_loss": 4.0, "a_mse": 22.667, "b_loss": 8.0, "b_mae": 8.0, "loss": 12.0}
    assert run_script(tmp_path, TWO_DEVICES, env=env).strip() == str(scores)


@pytest.mark.parametrize("name", ["shuffle", "augment", "batch_size", "image_size", "workers"])
def test_assigning_an_option_names_with_options(tmp_path, name):
    data = ks.ImageFolderSequence(image_folder(tmp_path, {"a": 1}), **HERE)
    with pytest.raises(AttributeError, match=rf"with_options\({name}="):
        setattr(data, name, 2)


def test_a_subclass_keeps_its_own_attributes():
    class Own(ks.StreamSequence):
        def __init__(self):
            super().__init__(Numbered(4), workers=0)
            self.shuffle, self.batch_size, self.classes = "mine", 7, ["a"]

    own = Own().ordered()
    own.shuffle, own.note = "still mine", 1
    assert (own.shuffle, own.batch_size, own.classes, own.note) == ("still mine", 7, ["a"], 1)


@pytest.mark.parametrize(
    ("old", "ours"),
    [("classes", "labels"), ("class_indices", "class_names"), ("filenames", "file_paths")],
)
def test_the_names_of_older_iterators_lead_to_ours(old, ours):
    with pytest.raises(AttributeError, match=f"Use `{ours}`"):
        getattr(for_training(), old)
