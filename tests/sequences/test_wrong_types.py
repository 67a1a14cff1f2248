"""Any value for any option works or gets our error."""

import dataclasses
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import soundfile

import keras_stream as ks
from keras_stream.loader.parent.options import Options
from keras_stream.media.audio.clips import AudioOptions
from keras_stream.media.image.options import IMAGE_OPTION_NAMES as IMAGE
from tests.reference import declared_parameters
from tests.support.clips import write_video
from tests.support.helpers import Numbered, image_folder
from tests.support.shapes import scenes, yolo
from tests.support.tables import tar

VALUES = ["float32", 2.5, -1, True, None, [None], ["a"], {"a": {}}, object(), len, b"a"]
SHARED = [field.name for field in dataclasses.fields(Options)]
AUDIO = [field.name for field in dataclasses.fields(AudioOptions)]
LISTED = ["label_mode", "class_names", "label_separator", "sample_weight", "directory"]
COLUMNS = [*LISTED, "default", "cast", "lengths", "masks", "categorical", "verbose"]
URL = ["storage_options"]
WRITER = ["prefix", "shard_size", "features", "class_names", "overwrite"]
FILES = ["photos/a/000.png", "photos/b/001.png"]
HERE = {"workers": 0}
TEXT = ["tokenizer", "sequence_length", "padding_mask"]
BYTES = {"tokenizer": lambda text: list(text.encode())}


def sequence():
    return ks.ImageFolderSequence("photos", image_size=4, workers=0)


def model():
    return keras.Sequential([keras.Input((4, 4, 3)), keras.layers.Flatten()])


def layer():
    return ks.TFRecordLayer({"n": ks.Feature("int64")})


def own_arguments(function):
    """Those that its source names, but for the keywords that every constructor has."""
    is_sequence = isinstance(function, type) and issubclass(function, ks.StreamSequence)
    return [
        one.name
        for one in declared_parameters(function)
        if one.kind is one.POSITIONAL_OR_KEYWORD
        or (one.kind is one.KEYWORD_ONLY and not (is_sequence and one.name in SHARED))
    ]


# What to call, a call that works, and the shared options to try on it.
CALLS = {
    "stream": lambda: (ks.StreamSequence, {"source": Numbered(4), **HERE}, SHARED),
    "folder": lambda: (ks.ImageFolderSequence, {"directory": "photos", **HERE}, [*IMAGE, *URL]),
    "bucket": lambda: (ks.ImageFolderSequence, {"directory": "memory://none", **HERE}, URL),
    "list": lambda: (
        ks.ImageListSequence,
        {"paths": FILES, "labels": [0, 1], **HERE},
        [*LISTED, *URL, *SHARED],
    ),
    "targets": lambda: (ks.ImageListSequence, {"paths": FILES, "labels": FILES, **HERE}, LISTED),
    "table": lambda: (
        ks.ImageListSequence.from_table,
        {"table": "t.csv", "path_column": "file", "label_columns": "y", **HERE},
        LISTED,
    ),
    "masks": lambda: (
        ks.SegmentationSequence,
        {"images": "photos", "masks": "masks", **HERE},
        ["on_error"],
    ),
    "audio": lambda: (ks.AudioFolderSequence, {"directory": "photos", **HERE}, AUDIO),
    "arrays": lambda: (ks.ArraySequence, {"x": np.ones(2), **HERE}, []),
    "array files": lambda: (ks.ArrayFilesSequence, {"files": "photos", **HERE}, []),
    "records": lambda: (ks.TFRecordSequence, {"files": "shards", **HERE}, SHARED),
    "rows": lambda: (ks.TableSequence, {"table": "t.csv", "y": "y", **HERE}, [*COLUMNS, *URL]),
    "tars": lambda: (ks.WebDatasetSequence, {"files": "t.tar", "y": "cls", **HERE}, COLUMNS),
    "texts": lambda: (ks.TextFolderSequence, {"directory": "photos", **BYTES, **HERE}, TEXT),
    "captions": lambda: (ks.ImageListSequence, {"paths": FILES, "labels": FILES, **HERE}, TEXT),
    "tokens": lambda: (ks.TokenSequence, {"files": "ids.npy", "sequence_length": 2, **HERE}, []),
    "corpus": lambda: (
        ks.TokenSequence,
        {"files": "photos/a/a.txt", "sequence_length": 2, **BYTES, **HERE},
        [],
    ),
    "windows": lambda: (
        ks.WindowSequence,
        {"data": np.arange(9), "targets": None, "sequence_length": 2, **HERE},
        [],
    ),
    "table windows": lambda: (
        ks.WindowSequence,
        {"data": "t.csv", "targets": None, "sequence_length": 1, "columns": ["y"], **HERE},
        [],
    ),
    "boxes": lambda: (
        ks.DetectionSequence,
        {"annotations": yolo(Path("y"), scenes(2)), **HERE},
        [],
    ),
    "videos": lambda: (ks.VideoFolderSequence, {"directory": "photos", **HERE}, ["shorter_side"]),
    "zip": lambda: (lambda **given: ks.ZipSequence(sequence(), sequence(), **given), {}, SHARED),
    "split": lambda: (sequence().split, {"validation_fraction": 0.5}, []),
    "folds": lambda: (sequence().folds, {"count": 2}, []),
    "view": lambda: (sequence().with_options, {}, [*SHARED, *IMAGE]),
    "subset": lambda: (sequence().subset, {}, []),
    "sample": lambda: (sequence().sample, {"count": 1}, []),
    "ordered": lambda: (sequence().ordered, {}, []),
    "weights": lambda: (sequence().class_weights, {}, []),
    "mix": lambda: (ks.mix, {"sequences": [sequence()], "weights": [1]}, SHARED),
    "one image": lambda: (ks.load_image, {"path_or_bytes": FILES[0]}, [*IMAGE, *URL]),
    "one clip": lambda: (ks.load_audio, {"path_or_bytes": "photos/a/a.wav"}, [*AUDIO, "pad_value"]),
    "resize": lambda: (ks.augment.Resize, {"size": 4}, []),
    "preview": lambda: (sequence().preview, {}, []),
    "state": lambda: (sequence().set_state, {}, []),
    "feature": lambda: (ks.Feature, {"dtype": "int32"}, []),
    "write": lambda: (ks.write_tfrecords, {"samples": [{"a": 1}], "directory": "out"}, WRITER),
    "pack": lambda: (ks.pack, {"source": "masks", "directory": "out", **HERE}, []),
    "predict": lambda: (ks.predict, {"model": model(), "seq": sequence()}, []),
    "normalize": lambda: (ks.layers.Normalize, {}, []),
    "preset": lambda: (ks.layers.Normalize.from_preset, {"name": "unit"}, []),
    "adapt": lambda: (ks.layers.Normalize().adapt, {"data": np.ones((2, 2))}, []),
    "layer": lambda: (ks.TFRecordLayer, {"features": {"n": ks.Feature("int64")}}, IMAGE),
    "layer from files": lambda: (ks.TFRecordLayer.from_files, {"files": "shards"}, []),
    "layer's reader": lambda: (layer().read, {"files": "shards", **HERE}, ["features"]),
    "raw": lambda: (ks.layers.DecodeRaw, {"dtype": "int32"}, []),
    "decode": lambda: (ks.layers.DecodeImage, {"image_size": 4}, []),
    "crop": lambda: (ks.augment.RandomResizedCrop, {"size": 4}, []),
    "flip": lambda: (ks.augment.RandomFlip, {}, []),
    "resume": lambda: (ks.callbacks.Resume, {"seq": sequence(), "backup_dir": "out"}, []),
    "monitor": lambda: (ks.callbacks.InputMonitor, {"seq": sequence()}, []),
    "caches": lambda: (ks.caches.clear_caches, {}, []),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", CALLS)
def test_a_wrong_type_works_or_gets_our_error(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(image_folder(tmp_path / "photos", {"a": 1, "b": 1}, (4, 4)), "masks")
    soundfile.write("photos/a/a.wav", np.zeros(9), 8000)
    np.save("photos/a/a.npy", np.zeros(2))
    np.save("ids.npy", np.arange(9))
    Path("photos/a/a.txt").write_text("A text.")
    write_video(Path("photos/a/a.mp4"), 2)
    (tmp_path / "t.csv").write_text(f"file,y\n{FILES[0]},0\n{FILES[1]},1\n")
    tar("t.tar", {"a.txt": b"a", "a.cls": b"1"})
    ks.write_tfrecords([{"n": 1}, {"n": 2}], "shards")
    function, usual, more = CALLS[name]()
    foreign = []
    for option in dict.fromkeys([*own_arguments(function), *more]):
        for value in VALUES:
            shutil.rmtree("out", ignore_errors=True)
            try:
                made = function(**{**usual, option: value})
                if isinstance(made, ks.StreamSequence):
                    made[0]
            except ks.KerasStreamError:
                pass
            except Exception as error:
                foreign.append(f"{option}={value!r}: {error!r:.80}")
    assert not foreign, "\n".join(foreign)
