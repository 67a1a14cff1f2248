"""Previews of volumes, patches, huge scenes and instance masks."""

import numpy as np
import pytest

import keras_stream as ks
from keras_stream import scene
from keras_stream.preview.panels import PANEL_COLOUR, class_colour
from keras_stream.preview.slices import telling_places
from tests.sources import test_instances
from tests.support.scans import affine_of, save_scan

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")
SIDE = 40


def panels(sheet, count):
    pixels = np.array(sheet.image, int)[10 : 10 + SIDE, 10:]
    return [pixels[:, at * (SIDE + 2) :][:, :SIDE] for at in range(count)]


def bounds(flags):
    rows, columns = np.nonzero(flags)
    return rows.min(), rows.max() + 1, columns.min(), columns.max() + 1


def is_red(panel):
    return panel[..., 0] > panel[..., 1] + 50


@pytest.fixture
def scans(tmp_path):
    """40 x 20 x 40 mm, with a lesion at the right, front and top. It is stored from the right."""
    mask = np.zeros((40, 20, 10), np.uint8)
    mask[32:, 16:, 8:] = 1
    for name, voxels in (("images", mask * np.int16(900) - 500), ("masks", mask)):
        save_scan(tmp_path / name / "a.nii", voxels[::-1], affine_of((-1, 1, 4)))
    return ks.VolumeSequence(tmp_path / "images", tmp_path / "masks", workers=0)


def test_slices_go_through_the_mask_in_true_proportions(scans):
    sheet = scans.preview(size=SIDE)
    assert sheet.labels == ["40 x 20 x 10 voxels of 1 x 1 x 4 mm"]
    shown = [bounds((panel != PANEL_COLOUR).any(axis=2)) for panel in panels(sheet, 3)]
    assert shown == [(10, 30, 0, 40), (0, 40, 0, 40), (0, 40, 10, 30)]
    marked = [bounds(is_red(panel)) for panel in panels(sheet, 3)]
    assert marked == [(10, 14, 32, 40), (0, 8, 32, 40), (0, 8, 26, 30)]


def test_patches_keep_the_spacing_and_resized_volumes_claim_none(scans):
    sheet = scans.patches(8, foreground=1).preview(count=1, size=SIDE)
    assert sheet.labels == ["8 x 8 x 8 voxels of 1 x 1 x 4 mm"]
    assert all(is_red(panel).any() for panel in panels(sheet, 3))
    resized = scans.with_options(transform=ks.augment.Resize(8))
    assert resized.preview().labels == ["8 x 8 x 8 voxels"]


def test_slices_go_through_a_small_lesion_within_an_organ():
    mask = np.ones((20, 20, 20), np.uint8)
    mask[2:5, 6:9, 14:17], mask[0, 0, 0] = 2, 255
    assert telling_places(mask.shape, mask, 255) == [3, 7, 15]


def test_a_huge_volume_shows_its_middle_slices(scans, monkeypatch):
    monkeypatch.setitem(scene._MOST_LOADED, 3, 1000)
    monkeypatch.setattr("keras_stream.formats.nifti.read_voxels", None)
    sheet = scans.preview(size=SIDE)
    assert sheet.labels == ["all of 40 x 20 x 10, before any step"]
    assert bounds((panels(sheet, 3)[2] != PANEL_COLOUR).any(axis=2)) == (0, 40, 10, 30)


def test_an_overview_has_evenly_spread_pixels(tmp_path, monkeypatch):
    monkeypatch.setitem(scene._MOST_LOADED, 2, 1000)
    pixels = np.random.default_rng(0).integers(256, size=(1200, 1200, 3), dtype=np.uint8)
    np.save(tmp_path / "a.npy", pixels)
    sheet = ks.ArrayFilesSequence(tmp_path, workers=0).preview(size=SIDE)
    np.testing.assert_array_equal(panels(sheet, 1)[0], pixels[15::30, 15::30])


def test_each_instance_is_covered_in_the_colour_of_its_class(tmp_path):
    path = test_instances.write(tmp_path)
    options = {"image_size": None, "shuffle": False, "workers": 0}
    plain, masked = (
        ks.DetectionSequence(path, masks=flag, **options).preview(count=4, columns=1, size=72)
        for flag in (False, True)
    )
    assert masked.labels == plain.labels
    differs = (np.array(masked.image) != np.array(plain.image)).any(axis=2)
    before, after = (np.array(sheet.image)[differs] for sheet in (plain, masked))
    assert set(before.argmax(axis=1).tolist()) == {0, 1, 2}
    assert (before.max(axis=1) == 255).all()  # No mask reaches beyond its triangle.
    colours = np.array([class_colour(number) for number in before.argmax(axis=1)])
    np.testing.assert_allclose(after, (before + colours) / 2, atol=2)
