"""Runs the examples of the README, manual and docstrings, and holds the manual to the code."""

import ast
import dataclasses
import functools
import inspect
import re
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest

import keras_stream as ks
from tests import reference
from tests.support.helpers import ROOT
from tests.support.manual import PAGES, blocks, make_workspace, sections


def public_objects():
    for name in ks.__all__:
        value = getattr(ks, name)
        yield value
        if inspect.ismodule(value):
            yield from (getattr(value, inner) for inner in value.__all__)


def docstrings():
    found = {}
    for value in public_objects():
        found[value.__name__] = value.__doc__
        owners = [
            base
            for base in getattr(value, "__mro__", ())
            if base.__module__.startswith("keras_stream")
        ]
        for owner in owners:
            for name in vars(owner):
                text = getattr(owner, name).__doc__ if name[0] != "_" else None
                if text and "```python" in text:
                    found[f"{owner.__name__}.{name}"] = text
    return found


TEXTS = {
    name: text
    for name, text in sorted({**PAGES, **docstrings()}.items())
    if blocks(text or "") and not name.startswith("recipes")  # Those have a test each.
}


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return make_workspace(tmp_path)


@pytest.mark.filterwarnings("ignore:Training waited for data")
@pytest.mark.parametrize("name", TEXTS)
def test_examples_run(name, workspace):
    for code in blocks(TEXTS[name]):
        exec(code, workspace)
    for value in workspace.values():
        if isinstance(value, ks.StreamSequence):
            with value:
                assert len(value[0]) in (1, 2, 3)


def test_each_line_in_the_table_of_data_loads_it(workspace):
    np.save("x.npy", np.zeros((4, 3)))
    np.save("y.npy", np.arange(4))
    workspace |= {"tokenizer": lambda text: list(text.encode()), "source": [(0.5, 1)] * 3}
    lines = re.findall(r"\| `(ks\..*?)`", sections(PAGES["README.md"])["My data is..."])
    assert len(lines) == 17
    for line in lines:
        with eval(line, workspace).with_options(workers=0) as seq:
            assert len(seq[0]) == 1 + ("ArrayFiles" not in line), line


def test_each_public_name_has_an_example():
    for value in public_objects():
        assert blocks(value.__doc__), value.__name__


def test_links_lead_somewhere():
    for name, text in PAGES.items():
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
            path = ROOT / ("" if name == "README.md" else "docs") / (target or name)
            assert path.exists(), target
            if anchor:
                titles = (
                    re.sub(r"[^\w -]", "", title) for title in sections(path.read_text("utf-8"))
                )
                assert anchor in {title.lower().replace(" ", "-") for title in titles}, anchor


def test_the_reference_follows_the_docstrings():
    assert PAGES["api.md"] == reference.page(), "Run `python -m tests.reference`."


def test_the_reference_has_every_public_name():
    written = {reference.named(n) for part in reference.PARTS for n in reference.names_in(part)}
    assert written == {value for value in public_objects() if not inspect.ismodule(value)}


@pytest.mark.parametrize(
    ("title", "described_elsewhere"),
    [
        ("Options of every sequence", ""),
        ("Image options", ""),
        ("Audio options", ""),
        ("Video options", "image"),
        ("Text options", "has_buckets"),
        ("List options", "allow_missing pad_value storage_options verbose text"),
        ("Column options", "x y text pad_value is_probing"),
    ],
)
def test_the_reference_has_every_option(title, described_elsewhere):
    real = {field.name for field in dataclasses.fields(reference.GROUPS[title]) if field.init}
    assert reference.option_groups()[title].keys() == real - set(described_elsewhere.split())


def quoted_messages(title):
    """A pattern for each message under a heading of the troubleshooting page."""
    text = sections(PAGES["troubleshooting.md"], "##")[title]
    cells = re.findall(r"^\| (`.*?`) \|", text, re.MULTILINE)
    messages = [message for cell in cells for message in re.findall("`(.*?)`", cell)]
    assert messages
    return [".*".join(re.escape(part.strip()) for part in one.split("…")) for one in messages]


def never_found(patterns, texts):
    return [one for one in patterns if not any(map(re.compile(one, re.DOTALL).search, texts))]


def texts_in(path):
    """Every string in a module but its docstrings, with a NUL for each value put into it."""
    nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
    described = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.JoinedStr):
            yield "".join(p.value if isinstance(p, ast.Constant) else "\0" for p in node.values)
        elif isinstance(node, ast.Constant) and node not in described:
            yield str(node.value)


@functools.cache
def source_texts():
    return {text for path in (ROOT / "keras_stream").rglob("*.py") for text in texts_in(path)}


@pytest.mark.parametrize("title", ["Errors of keras_stream", "Warnings of keras_stream"])
def test_our_quoted_messages_are_in_the_source(title):
    assert not never_found(quoted_messages(title), source_texts())


def message_of(action):
    with warnings.catch_warnings(), pytest.raises(Exception) as caught:
        warnings.filterwarnings("error", "Your input ran out")
        action()
    return str(caught.value)


def test_the_quoted_messages_of_other_libraries_are_produced(workspace):
    import tensorflow as tf
    from tensorflow.keras.preprocessing.image import ImageDataGenerator

    seq, model, records = workspace["seq"], workspace["model"], tf.data.TFRecordDataset
    (plain,) = ks.write_tfrecords([{"n": [1, 2]}] * 2, "plain")
    (packed,) = ks.write_tfrecords([{"n": [1, 2]}] * 2, "packed", "GZIP")
    Path("cut").write_bytes(Path(plain).read_bytes()[:-9])
    jpeg = Path("photos/cat/0.jpg").read_bytes()
    for name, content in {"short": jpeg[:-200], "page": b"<html>Gone</html>", "none": b""}.items():
        Path(name, "a").mkdir(parents=True)
        Path(name, "a/0.jpg").write_bytes(content)

    def parse(name, shape, dtype):
        spec = {name: tf.io.FixedLenFeature(shape, dtype)}
        return tf.io.parse_single_example(next(iter(records(plain))), spec)

    def fit(loss, *layers, **options):
        head = [*layers, keras.layers.Flatten(), keras.layers.Dense(2)]
        other = keras.Sequential([keras.Input((8, 8, 3), dtype="uint8"), *head])
        other.compile("sgd", loss)
        other.fit(ks.ImageFolderSequence("photos", image_size=8, workers=0, **options))

    beyond_any_address_space = (10**12, 224, 224, 3)
    actions = [
        lambda: np.empty(beyond_any_address_space, "float32"),
        lambda: tf.zeros(beyond_any_address_space),
        lambda: tf.reshape(tf.io.decode_raw(np.ones((4, 4)).tobytes(), tf.float32), (4, 4)),
        lambda: tf.io.decode_raw(b"12345", tf.float32),
        lambda: list(records(packed)),
        lambda: list(records(plain, "GZIP")),
        lambda: list(records("cut")),
        lambda: parse("absent", (), tf.int64),
        lambda: parse("n", (3,), tf.int64),
        lambda: parse("n", (2,), tf.float32),
        lambda: tf.data.Dataset.list_files("plain/*.absent"),
        lambda: list(records("plain/*.tfrecord")),
        lambda: len(records(plain)),
        lambda: list(keras.utils.image_dataset_from_directory("short")),
        lambda: list(keras.utils.image_dataset_from_directory("page")),
        lambda: list(keras.utils.image_dataset_from_directory("none")),
        lambda: ImageDataGenerator().flow_from_directory("short")[0],
        lambda: ImageDataGenerator().flow_from_directory("none")[0],
        lambda: keras.utils.image_dataset_from_directory("photos/cat"),
        lambda: list(tf.data.Dataset.range(1, 3).map(tf.range).batch(2)),
        lambda: exec("from keras.preprocessing.image import ImageDataGenerator"),
        lambda: model.fit(seq.to_tf_dataset().take(9), steps_per_epoch=len(seq) + 1),
        lambda: fit("sparse_categorical_crossentropy", keras.layers.Conv2D(1, 1)),
        lambda: fit("categorical_crossentropy"),
        lambda: fit("sparse_categorical_crossentropy", label_mode="categorical"),
        lambda: model.fit(seq, validation_split=0.2),
        lambda: model.fit(seq, workers=2),
    ]
    quoted = quoted_messages("Errors of TensorFlow, Keras and NumPy")
    too_large_to_provoke = inspect.getsource(tf.make_tensor_proto)  # It copies the 2 GB first.
    assert not never_found(quoted, [*map(message_of, actions), too_large_to_provoke])
