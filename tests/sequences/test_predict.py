import keras
import numpy as np
import pytest

import keras_stream as ks
from tests.support.helpers import Numbered, ids, image_folder

pytestmark = pytest.mark.backends


@pytest.mark.parametrize("on_disk", [False, True])
def test_predictions_line_up_whatever_the_shuffle_and_skipped_files(tmp_path, on_disk):
    folder = image_folder(tmp_path / "images", {"a": 6, "b": 5})
    for name in ("002.png", "003.png", "005.png"):
        (folder / "a" / name).write_bytes(b"")
    options = {"batch_size": 2, "drop_remainder": True, "on_error": "skip", "balance": True}
    data = ks.ImageFolderSequence(
        folder, image_size=4, augment=lambda x, y, rng: (x * 0, y), **options
    )
    model = keras.Sequential([ks.layers.Normalize(), keras.layers.GlobalMaxPooling2D()])
    with pytest.warns(ks.KerasStreamWarning):
        predictions = ks.predict(model, data, tmp_path / "out.npy" if on_disk else None)
    kept = [0, 1, 4, 6, 7, 8, 9, 10]
    assert predictions.keys == [data.file_paths[number] for number in kept]
    assert predictions.values.tolist() == [[number] * 3 for number in kept]
    assert len(data.skipped) == 3
    if on_disk:
        assert isinstance(predictions.values, np.memmap)
        np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), predictions.values)


def test_several_outputs_and_an_undisturbed_order(tmp_path):
    inputs = keras.Input((1,))
    model = keras.Model(inputs, {"twice": inputs * 2, "less": inputs - 1})
    data = ks.StreamSequence(Numbered(5), batch_size=2, seed=0, workers=0)
    for out in (None, tmp_path / "out.npy"):
        values = ks.predict(model, data, out).values
        assert (values["twice"][:, 0].tolist(), values["less"][4]) == ([0, 2, 4, 6, 8], 3)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.less.npy", "out.twice.npy"]
    assert ids(data) == ids(ks.StreamSequence(Numbered(5), seed=0, workers=0))


def test_outputs_of_varying_shape(tmp_path):
    data = ks.StreamSequence([(np.ones(n, "float32"),) for n in (2, 3)], batch_size=1, workers=0)
    model = keras.Sequential([keras.Input((None,)), keras.layers.Identity()])
    assert [len(row) for row in ks.predict(model, data).values] == [2, 3]
    with pytest.raises(ValueError, match="one shape"):
        ks.predict(model, data, tmp_path / "out.npy")
    assert not list(tmp_path.iterdir())


def test_two_outputs_never_share_a_file(tmp_path):
    inputs = keras.Input((1,))
    model = keras.Model(inputs, {"a b": inputs * 1, "a_b": inputs * 2})
    data = ks.ArraySequence(np.ones((2, 1), "float32"), workers=0)
    with pytest.raises(ValueError, match=r"would be written to one file.*Rename"):
        ks.predict(model, data, tmp_path / "out.npy", verbose=False)
    assert not list(tmp_path.glob("*.npy"))
