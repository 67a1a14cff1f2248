"""Every feature kind of TensorFlow Datasets, against its own decoder."""

import io
import json

import keras
import numpy as np
import pytest
import soundfile
import tensorflow as tf
import tensorflow_datasets as tfds
from PIL import Image

import keras_stream as ks
from tests.support.helpers import read

F = tfds.features
RNG = np.random.default_rng(0)


def numbers(dtype, *shape):
    if np.dtype(dtype).kind == "f":
        return RNG.normal(size=shape).astype(dtype)
    return RNG.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def tensor(dtype, shape, **options):
    return F.Tensor(shape=shape, dtype=np.dtype(dtype).type, **options)


def wav(frames, channels):
    soundfile.write(file := io.BytesIO(), numbers("int16", frames, channels), 8000, format="WAV")
    return io.BytesIO(file.getvalue())


def turned_png():
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(numbers("uint8", 2, 3, 3)).save(file := io.BytesIO(), "PNG", exif=exif)
    return file.getvalue()


def frames(count):
    return [numbers("uint8", 2, 3, 3) for _ in range(count)]


BOX = F.BBox(0.1, 0.2, 0.5, 0.75)
DTYPES = [*(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)), "float16", "float64"]
# Each kind, and the value of record n, which runs from 0 to 2.
KINDS = {
    **{name: (tensor(name, (2, 3)), lambda n, d=name: numbers(d, 2, 3)) for name in DTYPES},
    "bool": (np.bool_, lambda n: n > 0),
    "scalar": (F.Scalar(np.uint64), lambda n: 2**64 - 1 - n),
    "varying": (tensor("int16", (2, None)), lambda n: numbers("int16", 2, n)),
    "bytes": (tensor("float64", (None,), encoding="bytes"), lambda n: numbers("float64", n)),
    "zlib": (tensor("uint16", (2, 2), encoding="zlib"), lambda n: numbers("uint16", 2, 2)),
    "free": (
        tensor("int8", (None, None), encoding="zlib"),
        lambda n: numbers("int8", n + 1, 3 - n),
    ),
    "free list": (
        F.Sequence(tensor("int8", (None, None), encoding="bytes")),
        lambda n: [numbers("int8", 2, n + 1) for _ in range(n + 1)],
    ),
    "bytes list": (
        F.Sequence(tensor("int32", (2,), encoding="bytes")),
        lambda n: list(numbers("int32", n, 2)),
    ),
    "string": (np.str_, lambda n: "\u00e9" * n),
    "text": (F.Text(), lambda n: "\u732b" * n),
    "texts": (F.Sequence(F.Text()), lambda n: ["a"] * n),
    "class": (F.ClassLabel(names=["a", "b", "c"]), lambda n: n - 1),
    "box": (F.BBoxFeature(), lambda n: BOX),
    "objects": (
        F.Sequence({"box": F.BBoxFeature(), "a/b": np.int32}),
        lambda n: [{"box": BOX, "a/b": n}] * n,
    ),
    "never": (F.Sequence(F.Image()), lambda n: []),
    "fixed list": (F.Sequence(np.float32, length=2), lambda n: [n, 0.5]),
    "ragged": (F.Sequence(F.Sequence(np.int32)), lambda n: [[1, 2], [], [3]][:n] + [[4]] * n),
    "ragged text": (F.Sequence(F.Sequence(F.Text())), lambda n: [["a"], ["b", "c"]][:n]),
    "deep": (
        F.Sequence(F.Sequence(F.Sequence(tensor("float32", (2,))))),
        lambda n: [[list(numbers("float32", m + 1, 2)) for m in range(n + 1)]] * (n + 1),
    ),
    "steps": (
        F.Dataset({"image": F.Image(shape=(2, 3, 3)), "ids": F.Sequence(np.uint8)}),
        lambda n: [{"image": image, "ids": [7] * (n + 1)} for image in frames(n + 1)],
    ),
    "image": (F.Image(), lambda n: numbers("uint8", n + 1, 2, 3)),
    "turned": (F.Image(), lambda n: turned_png()),
    "grey": (F.Image(shape=(2, 2, 1)), lambda n: numbers("uint8", 2, 2, 1)),
    "rgba": (F.Image(shape=(2, 2, 4)), lambda n: numbers("uint8", 2, 2, 4)),
    "deep image": (F.Image(shape=(2, 2, 1), dtype=np.uint16), lambda n: numbers("uint16", 2, 2, 1)),
    "depth": (F.Image(shape=(2, 3, 1), dtype=np.float32), lambda n: numbers("float32", 2, 3, 1)),
    "mask": (F.LabeledImage(labels=256, shape=(4, 4, 1)), lambda n: numbers("uint8", 4, 4, 1)),
    "images": (F.Sequence(F.Image(shape=(2, 3, 3))), frames),
    "video": (F.Video(shape=(None, 2, 3, 3)), lambda n: frames(n + 1)),
    "videos": (F.Sequence(F.Video(shape=(None, 2, 3, 3))), lambda n: [frames(2), frames(1)][:n]),
    "audio": (F.Audio(file_format="wav"), lambda n: wav(n + 1, 1)),
    "stereo": (
        F.Audio(file_format="wav", shape=(None, 2), dtype=np.int16),
        lambda n: wav(n + 2, 2),
    ),
    "deflated audio": (F.Audio(file_format="wav", encoding="zlib"), lambda n: wav(5, 1)),
    "lazy audio": (F.Audio(file_format="wav", lazy_decode=True), lambda n: wav(9, 1 + n % 2)),
    "translation": (F.Translation(["de", "en"]), lambda n: {"de": "ja", "en": "yes" * n}),
    "translations": (
        F.TranslationVariableLanguages(["de", "en"]),
        lambda n: {"de": "ja", "en": ["yes"] * n},
    ),
}


def write(folder, features, samples):
    features = F.FeaturesDict(features)
    features.save_config(str(folder))
    records = [features.serialize_example(sample) for sample in samples]
    with tf.io.TFRecordWriter(str(folder / "set-train.tfrecord-00000-of-00001")) as writer:
        for record in records:
            writer.write(record)
    return [dict(flattened(features.deserialize_example(record))) for record in records]


def flattened(value, name=""):
    if isinstance(value, tf.data.Dataset):
        value = value.ragged_batch(99).get_single_element()
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from flattened(inner, f"{name}/{key}".lstrip("/"))
    else:
        yield name, np.array(value.to_tensor() if isinstance(value, tf.RaggedTensor) else value)


def assert_same(found, expected):
    if not expected.size:  # TFDS forgets the other axes of an empty list.
        assert not found.size
    elif expected.dtype.kind in "OS":
        encoded = [
            text.encode() if isinstance(text, str) else text for text in np.ravel(found).tolist()
        ]
        assert encoded == expected.ravel().tolist()
    else:
        np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_equals_the_decoder_of_tfds(tmp_path, kind):
    feature, make = KINDS[kind]
    expected = write(tmp_path, {"v": feature}, [{"v": make(n)} for n in range(3)])
    for (x,), own in zip(read(tmp_path, batch_size=1), expected, strict=True):
        for name, values in own.items():
            assert_same(x[name][0, ...], values)
    ((x,),) = read(tmp_path, list(expected[0]), pad_to_largest=True)
    for row, own in enumerate(expected):
        for name, values in own.items():
            assert_same(x[name][(row, *map(slice, values.shape), ...)], values)


def test_optional_values(tmp_path):
    features = {"v": tensor("int16", (2,), optional=True), "w": F.Scalar(np.float32, optional=True)}
    write(tmp_path, features, [{"v": [1, 2], "w": None}, {"v": None, "w": None}])
    for name in features:
        with pytest.raises(ValueError, match=f"optional feature '{name}'.*default="):
            read(tmp_path, name)
    assert read(tmp_path, "w", default={"w": 0.5})[0][0].tolist() == [0.5, 0.5]
    assert read(tmp_path, "v", default={"v": 0})[0][0].tolist() == [[1, 2], [0, 0]]


def test_class_names_under_keys_with_slashes(tmp_path):
    features = {"image/class": F.ClassLabel(names=["a b", "c"]), "x": np.int32}
    write(tmp_path, {"top": features}, [{"top": {"image/class": 1, "x": 0}}])
    assert read(tmp_path, y="top/image/class").class_names == ["a b", "c"]


def test_labelled_and_float_images_are_resized_as_what_they_are(tmp_path):
    features = {
        "depth": F.Image(shape=(8, 8, 1), dtype=np.float32),
        "mask": F.LabeledImage(labels=list("abcdef"), shape=(8, 8, 1)),
    }
    sample = {"depth": numbers("float32", 8, 8, 1), "mask": 5 * np.eye(8, dtype="u1")[..., None]}
    write(tmp_path, features, [sample])
    data = read(tmp_path, "depth", "mask", image_size=5)
    np.testing.assert_allclose(data[0][0][0], tf.image.resize(sample["depth"], (5, 5)), atol=1e-5)
    assert_same(data[0][1][0], np.array(tf.image.resize(sample["mask"], (5, 5), "nearest")))
    assert data.class_names == list("abcdef")
    layer = ks.TFRecordLayer.from_files(tmp_path, "depth")
    layer = keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(layer))
    np.testing.assert_array_equal(layer(layer.read(tmp_path, workers=0)[0][0])[0], sample["depth"])
    with pytest.raises(ks.KerasStreamError, match="cannot be read from serialized"):
        layer(tf.constant([b""]))


def node(kind, content):
    return {"type": f"tensorflow_datasets.core.features.{kind}", "content": content}


OLDER = {
    "grey": node(
        "image_feature.Image", {"shape": [2, 2, 1], "dtype": "uint8", "encoding_format": None}
    ),
    "free": node(
        "tensor_feature.Tensor", {"shape": [None, None], "dtype": "int8", "encoding": "zlib"}
    ),
    "video": node(
        "video_feature.Video",
        {"shape": [None, 2, 3, 3], "encoding_format": "png", "ffmpeg_extra_args": []},
    ),
    "fixed list": node(
        "sequence_feature.Sequence",
        {"feature": node("feature.Tensor", {"shape": [], "dtype": "float32"}), "length": 2},
    ),
    "class": node("class_label_feature.ClassLabel", {"num_classes": 3}),
    "translation": node("translation_feature.Translation", {"languages": ["de", "en"]}),
}


@pytest.mark.parametrize("form", ["classes", "messages", "messages as text"])
def test_older_descriptions(tmp_path, form):
    features = {name: KINDS[name][0] for name in OLDER}
    (expected,) = write(tmp_path, features, [{name: KINDS[name][1](1) for name in OLDER}])
    description = F.FeaturesDict(features).to_json()
    if form == "messages as text":
        description["content"] = json.dumps(description["content"])
    elif form == "classes":
        description = node("features_dict.FeaturesDict", OLDER)
    (tmp_path / "features.json").write_text(json.dumps(description))
    x = read(tmp_path)[0][0]
    assert x.keys() == expected.keys()
    for name, values in expected.items():
        assert_same(x[name][0, ...], values)
    assert read(tmp_path, y="class").class_names == ["a", "b", "c"]


def test_a_batch_without_images_has_their_shape(tmp_path):
    write(tmp_path, {"v": F.Sequence(F.Image())}, [{"v": []}, {"v": frames(2)}])
    shapes = [x.shape for (x,) in read(tmp_path, "v", image_size=4, batch_size=1)]
    assert shapes == [(1, 0, 4, 4, 3), (1, 2, 4, 4, 3)]
