import io

import numpy as np
import pytest
from PIL import Image

import keras_stream as ks
from keras_stream.preview.panels import PANEL_COLOUR
from tests.support.helpers import Numbered, as_bytes, children, image_folder, save_image


def brighten(x, y, rng):
    return x + np.uint8(rng.integers(50, 200)), y


@pytest.fixture
def photos(tmp_path):
    return image_folder(tmp_path / "photos", {"cat": 5, "dog": 3})


def sequence(photos, **options):
    defaults = {"image_size": 8, "batch_size": 3, "seed": 1, "workers": 0}
    return ks.ImageFolderSequence(photos, **{**defaults, **options})


def pixel(sheet, x=80, y=80):
    """A pixel of the first sample's picture."""
    return sheet.image.getpixel((10 + x, 10 + y))


def test_a_preview_in_mid_pass_shows_what_that_pass_gives_next(photos):
    seq = sequence(photos)
    batches = iter(seq)
    for _ in range(len(seq)):
        keys = seq.preview(count=3).keys
        assert [int(key[-7:-4]) for key in keys] == next(batches)[0][:, 0, 0, 0].tolist()
    next(iter(seq))  # A loop that is left gives up the rest of its pass.
    keys = seq.preview(count=3).keys
    assert [int(key[-7:-4]) for key in keys] == next(iter(seq))[0][:, 0, 0, 0].tolist()


@pytest.mark.parametrize("options", [{}, {"balance": True}, {"data_format": "channels_first"}])
def test_a_preview_shows_the_next_augmented_samples_and_leaves_the_order(photos, options):
    seq, twin = (sequence(photos, augment=brighten, **options) for _ in range(2))
    for _ in range(2):
        sheet, batches = seq.preview(count=3), list(seq)
        x, y = batches[0]
        assert [pixel(sheet, 80 + 170 * n)[0] for n in range(3)] == x[:, 0, 0, 0].tolist()
        assert sheet.labels == [seq.class_names[label] for label in y]
        assert as_bytes(batches) == as_bytes(list(twin))


def test_inline_and_saved_pictures_agree(photos, tmp_path):
    sheet = sequence(photos, label_mode="categorical").ordered().preview(tmp_path / "sheet.png")
    assert sheet.labels == ["cat"] * 5 + ["dog"] * 3
    with Image.open(tmp_path / "sheet.png") as saved:
        assert np.array_equal(saved, Image.open(io.BytesIO(sheet._repr_png_())))


def test_masks_lie_over_their_images(tmp_path):
    mask = np.zeros((8, 8), np.uint8)
    mask[:, 4:] = 1
    save_image(tmp_path / "images/a.png", np.full((8, 8, 3), 100, np.uint8))
    save_image(tmp_path / "masks/a.png", mask)
    seq = ks.SegmentationSequence(tmp_path / "images", tmp_path / "masks", image_size=8, workers=0)
    sheet = seq.preview()
    assert (pixel(sheet, 40), pixel(sheet, 120)) == ((100, 100, 100), (177, 62, 62))


def test_a_waveform_keeps_a_single_peak():
    wave = np.zeros((1, 16000, 1), np.float32)
    wave[0, 8050] = 0.5
    sheet = ks.ArraySequence(wave, workers=0).preview()
    assert pixel(sheet, 80, 20) != PANEL_COLOUR == pixel(sheet, 40, 20)


@pytest.mark.parametrize(
    ("value", "shown"), [(np.float32(0.2), 51), (np.float32(200), 200), (np.float32("nan"), 0)]
)
def test_float_images_keep_their_brightness(value, shown):
    sheet = ks.ArraySequence(np.full((1, 8, 8, 16), value), workers=0).preview()
    assert pixel(sheet) == (shown,) * 3


def test_zipped_sides_lie_side_by_side():
    sides = [ks.ArraySequence(np.full((2, 8, 8, 3), n, np.uint8), workers=0) for n in (30, 90)]
    zipped = ks.ZipSequence(*sides)
    sheet = zipped.preview()
    assert (pixel(sheet)[0], pixel(sheet, 240)[0]) == (30, 90)
    assert "x[1]: uint8 (32, 8, 8, 3)" in repr(zipped)


def test_a_bad_sample_follows_on_error(photos):
    (photos / "cat/000.png").write_bytes(b"<html>")
    with pytest.raises(ks.KerasStreamError, match=r"000\.png"):
        sequence(photos).preview()
    seq = sequence(photos, on_error="skip").ordered()
    assert "HTML" in seq.preview().labels[0]
    assert "uint8 (3, 8, 8, 3)" in repr(seq)
    assert seq.skipped == []


@pytest.mark.parametrize("name", ["count", "columns", "size"])
def test_bad_arguments_are_named(photos, name):
    with pytest.raises(ValueError, match=f"`{name}`"):
        sequence(photos).preview(**{name: 0})


def test_the_summary_starts_no_worker(photos, tmp_path):
    before = children()
    seq = sequence(photos, workers=2, cache=tmp_path / "cache")
    assert repr(seq) == (
        "<ImageFolderSequence samples: 8 in 3 batches; classes: 2 ('cat', 'dog'); "
        "x: uint8 (3, 8, 8, 3); y: int32 (3,); order: shuffled; workers: 2 processes; "
        f"cache: {str(tmp_path / 'cache')!r}>"
    )
    assert "cat&#x27;: 5" in seq._repr_html_()
    seq.preview()
    assert set(children()) <= set(before)


def test_names_stay_text(tmp_path):
    seq = sequence(image_folder(tmp_path, {"<img src=x>\x1b\n猫": 1}))
    assert "<img" not in seq._repr_html_()
    assert "&lt;img src=x&gt;" in seq._repr_html_()
    assert repr(seq).isprintable()
    assert seq.preview().labels == seq.class_names


def test_the_summary_never_raises():
    seq = ks.StreamSequence(Numbered(4), transform=lambda x, y: 1 / 0, workers=0)
    assert "shapes: unknown" in repr(seq)
    unmade = ks.StreamSequence.__new__(ks.StreamSequence)
    assert repr(unmade) == "<StreamSequence>"
    assert "StreamSequence" in unmade._repr_html_()


def test_looking_leaves_a_source_fit_for_the_workers():
    class Lazy:
        handle = None

        def __len__(self):
            return 2

        def __getitem__(self, i):
            self.handle = self.handle or (n for n in ())  # Like an open file, it cannot be pickled.
            return np.float32([i]), i

    with ks.StreamSequence(Lazy(), workers=1, shuffle=False) as seq:
        assert "x: float32 (32, 1)" in repr(seq)
        assert seq.preview().labels == ["0 | 0", "1 | 1"]
        assert seq[0][1].tolist() == [0, 1]


def test_the_legend_names_ignored_pixels(tmp_path, monkeypatch):
    for name in ("images", "masks"):
        save_image(tmp_path / name / "0.png", np.uint8([[1, 255], [1, 0]]))
    texts = []
    monkeypatch.setattr("PIL.ImageDraw.ImageDraw.text", lambda *given: texts.append(given[2]))
    options = {"ignore_index": 255, "workers": 0, "verbose": False}
    ks.SegmentationSequence(tmp_path / "images", tmp_path / "masks", 4, **options).preview()
    assert texts[-2:] == ["class 1", "ignored"]
