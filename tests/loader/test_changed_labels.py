"""A saved state is refused once one label, or the order of the classes, has changed."""

import json

import numpy as np
import pandas as pd
import pytest

import keras_stream as ks
from keras_stream._util import signatures
from keras_stream.loader.parent.state import ChangedDataError
from tests.release.inputs import COLORS, pixels, png
from tests.support import tables

HERE = {"workers": 0, "seed": 0}
KINDS = {}


def kind(make):
    """`make(folder, change)` writes files of the same sizes, whether `change` is 0 or 1."""
    KINDS[make.__name__] = make


def labels(count, change):
    """The one that changes is far from both ends, and from evenly spread rows."""
    values = np.arange(count, dtype=np.int32) % 2
    values[count // 2 + 1] ^= change
    return values


def images(folder, count=3):
    (folder / "images").mkdir(exist_ok=True)
    for n in range(count):
        (folder / "images" / f"{n:03}.png").write_bytes(png(pixels(n, 1, 1)))
    return folder / "images"


def masks(folder, values):
    (folder / "masks").mkdir(exist_ok=True)
    for n, value in enumerate(values):
        (folder / "masks" / f"{n:03}.png").write_bytes(png(np.uint8([[value]])))
    return folder / "masks"


def table(folder, change):
    names = np.array(["cat", "dog"])[numbers := labels(20_000, change)]
    return tables.write(folder / "t.csv", {"id": range(20_000), "name": names, "y": numbers})


@kind
def table_labels(folder, change):
    return ks.TableSequence(table(folder, change), "id", "name", **HERE)


@kind
def table_texts(folder, change):
    return ks.TableSequence(table(folder, change), "id", "name", label_mode="text", **HERE)


@kind
def table_class_order(folder, change):
    frame = pd.DataFrame({"id": [1, 2], "name": ["cat", "dog"]})
    return ks.TableSequence(
        frame, "id", "name", class_names=np.roll(["cat", "dog"], change).tolist(), **HERE
    )


@kind
def windows_of_a_table(folder, change):
    return ks.WindowSequence(table(folder, change), "y", 2, horizon=1, columns=["id"], **HERE)


@kind
def windows_of_arrays(folder, change):
    np.save(folder / "y.npy", labels(5000, change))
    return ks.WindowSequence(folder / "y.npy", None, 2, horizon=1, **HERE)


@kind
def arrays(folder, change):
    np.save(folder / "y.npy", labels(5000, change))
    return ks.ArraySequence(np.zeros(5000, np.float32), folder / "y.npy", **HERE)


@kind
def array_files(folder, change):
    for n, label in enumerate(labels(300, change)):
        np.savez(folder / f"{n:03}.npz", x=np.zeros(1, np.float32), y=label)
    return ks.ArrayFilesSequence(folder, "x", "y", **HERE)


@kind
def shards(folder, change):
    members = [(f"{n}.cls", b"%d" % label) for n, label in enumerate(labels(300, change))]
    return ks.WebDatasetSequence(tables.tar(folder / "0.tar", members), "__key__", "cls", **HERE)


@kind
def records(folder, change):
    samples = ({"x": np.zeros(500, np.uint8), "y": int(y)} for y in labels(400, change))
    paths = ks.write_tfrecords(samples, folder, overwrite=True)
    return ks.TFRecordSequence(paths, "x", "y", **HERE)


@kind
def tokens(folder, change):
    np.save(folder / "t.npy", labels(50_000, change))
    return ks.TokenSequence(folder / "t.npy", 4, **HERE)


@kind
def mask_pixels(folder, change):
    return ks.SegmentationSequence(images(folder, 300), masks(folder, labels(300, change)), **HERE)


@kind
def mask_colors(folder, change):
    colors = np.roll(COLORS, change, axis=0).tolist()
    return ks.SegmentationSequence(images(folder), masks(folder, COLORS), colors=colors, **HERE)


@kind
def box_class_names(folder, change):
    coco = {
        "images": [{"id": 0, "file_name": "000.png", "height": 4, "width": 4}],
        "annotations": [{"id": 0, "image_id": 0, "category_id": 1, "bbox": [0, 0, 3, 3]}],
        "categories": [{"id": 1, "name": ["cat", "dog"][change]}],
    }
    (folder / "coco.json").write_text(json.dumps(coco))
    return ks.DetectionSequence(folder / "coco.json", images(folder, 1), **HERE)


@kind
def transcript_tokenizer(folder, change):
    paths = sorted(images(folder).iterdir())
    return ks.ImageListSequence(paths, list("abc"), tokenizer=lambda t: [ord(t) + change], **HERE)


@kind
def own_class_order(folder, change):
    class Samples(list):
        class_names = np.roll(["cat", "dog"], change).tolist()

    return ks.concat(ks.StreamSequence(Samples([(np.zeros(1), 0)]), **HERE))


@pytest.mark.parametrize("name", KINDS)
def test_a_state_opens_only_with_the_same_labels(tmp_path, name):
    with KINDS[name](tmp_path, 0) as seq:
        state = json.loads(json.dumps(seq.get_state()))
    with KINDS[name](tmp_path, 0) as seq:
        seq.set_state(state)
    with KINDS[name](tmp_path, 1) as seq, pytest.raises(ChangedDataError, match="next_epoch"):
        seq.set_state(state)


def test_a_changed_option_is_told_before_changed_data():
    state = ks.ArraySequence(np.zeros(8, np.float32), shuffle=False, workers=0).get_state()
    with pytest.raises(ks.KerasStreamError, match="`shuffle` was False") as caught:
        ks.ArraySequence(np.ones(9, np.float32), workers=0).set_state(state)
    assert not isinstance(caught.value, ChangedDataError)


@pytest.mark.parametrize("sizes", [[10**12], [10**9] * 1000, [5000] * 10**5])
def test_the_cost_of_comparing_labels_has_a_limit(sizes):
    blocks = list(signatures.blocks_to_compare(sizes))
    assert 1000 < len(blocks) <= 20_000
    assert sum(size for _, _, size in blocks) <= 1.01 * signatures.LABEL_BYTES
    assert blocks[-1][0] == len(sizes) - 1
