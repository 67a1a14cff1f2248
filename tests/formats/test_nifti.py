"""NIfTI files against SimpleITK and nibabel."""

import gzip
import itertools
import sys
import tracemalloc
import warnings

import nibabel
import numpy as np
import pytest

import keras_stream as ks
from keras_stream.errors import DataError
from keras_stream.formats import nifti
from keras_stream.media.volume.grids import sample_grid
from tests.support.scans import affine_of, by_simpleitk, noise, save_scan

TILT = np.eye(4)
TILT[:3, :3] = nibabel.eulerangles.euler2mat(0.3, -0.2, 0.1)


def edited(path, **fields):
    content = path.read_bytes()
    header = nibabel.Nifti1Header(content[:348])
    for name, value in fields.items():
        header[name] = value
    path.write_bytes(header.binaryblock + content[348:])
    return path


def test_every_orientation_comes_as_simpleitk_turns_it(tmp_path):
    signs = itertools.product((1, -1), repeat=3)
    for axes, sign in itertools.product(itertools.permutations(range(3)), signs):
        affine = TILT @ affine_of(np.multiply(sign, (0.8, 1.1, 2.5)), axes, (30, -20, 7))
        path = save_scan(tmp_path / "a.nii", noise((19, 18, 17)), affine)
        voxels, found = ks.load_volume(path, return_affine=True)
        assert voxels.dtype == np.float32
        assert voxels.flags.c_contiguous
        assert np.array_equal(voxels[..., 0], by_simpleitk(path))
        assert np.allclose(found, nibabel.as_closest_canonical(nibabel.load(path)).affine)


@pytest.mark.parametrize("spacing", [2, (0.5, 1.7, 0.9), (None, 3, None), 100])
@pytest.mark.parametrize("dtype", [np.uint8, np.float64])
def test_resampling_agrees_with_simpleitk(tmp_path, spacing, dtype):
    affine = TILT @ affine_of((-0.8, 1.1, -2.5), (2, 0, 1), (30, -20, 7))
    path = save_scan(tmp_path / "a.nii.gz", noise((23, 18, 9), dtype=dtype, top=256), affine)
    voxels, grid = ks.load_volume(path, spacing, return_affine=True)
    steps = spacing if isinstance(spacing, tuple) else (spacing,) * 3
    steps = [step or own for step, own in zip(steps, (1.1, 2.5, 0.8), strict=True)]
    assert np.allclose(np.linalg.norm(grid[:3, :3], axis=0), steps)
    centre = grid @ [*(np.array(voxels.shape[:3]) - 1) / 2, 1]
    assert np.allclose(centre, affine @ [11, 8.5, 4, 1], atol=1e-4)
    assert np.allclose(voxels[..., 0], by_simpleitk(path, voxels.shape, grid), atol=0.05)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("a.nii.bz2", nibabel.Nifti1Image),
        ("a.nii.gz", nibabel.Nifti2Image),
        ("a.hdr", nibabel.Nifti1Pair),
        ("a.img.gz", nibabel.Nifti2Pair),
    ],
)
def test_versions_and_pairs(tmp_path, name, kind):
    voxels = noise((7, 6, 5, 3))
    voxels[0, 0, 0, 0] = np.frombuffer(b"\x1f\x8b", np.int16)[0]  # As if it were compressed.
    assert np.array_equal(ks.load_volume(save_scan(tmp_path / name, voxels, kind=kind)), voxels)


def test_byte_order_scaling_and_contents(tmp_path):
    header = nibabel.Nifti1Header(endianness=">")
    header.set_data_dtype(np.int16)
    path = tmp_path / "a.nii"
    nibabel.save(nibabel.Nifti1Image(noise() * 0.37 - 1024, np.eye(4), header), path)
    assert nibabel.load(path).dataobj.slope != 1
    for given in (path, path.read_bytes(), gzip.compress(path.read_bytes())):
        assert np.allclose(ks.load_volume(given)[..., 0], by_simpleitk(path))
    for slope in (0, np.nan):
        edited(save_scan(path, noise()), scl_slope=slope, scl_inter=5)
        assert np.array_equal(ks.load_volume(path)[..., 0], noise())


def test_colours_vectors_and_single_slices(tmp_path):
    colours = noise((7, 6, 5, 3), dtype=np.uint8)
    rgb = colours.view([(name, "u1") for name in "RGB"])[..., 0]
    assert np.array_equal(ks.load_volume(save_scan(tmp_path / "a.nii", rgb)), colours)
    vectors = save_scan(tmp_path / "b.nii", colours[:, :, :, None])
    assert np.array_equal(ks.load_volume(tmp_path / "a.nii", 1.3), ks.load_volume(vectors, 1.3))
    assert ks.load_volume(save_scan(tmp_path / "c.nii", noise((7, 6)))).shape == (7, 6, 1, 1)


def test_the_sform_counts_before_the_qform(tmp_path):
    path = save_scan(tmp_path / "a.nii", noise(), affine_of((-2, 2, 2)))
    edited(path, srow_x=[2, 0, 0, 0])
    assert np.array_equal(ks.load_volume(path)[..., 0], noise())
    assert np.array_equal(ks.load_volume(edited(path, sform_code=0))[..., 0], noise()[::-1])
    voxels, affine = ks.load_volume(edited(path, qform_code=0), return_affine=True)
    assert np.array_equal(voxels[..., 0], noise())
    assert np.array_equal(affine, affine_of((2, 2, 2)))


@pytest.mark.parametrize(("code", "step"), [(1, 0.002), (3, 2000), (2 + 8, 2)])
def test_units_become_millimetres(tmp_path, code, step):
    path = save_scan(tmp_path / "a.nii", noise(), affine_of((step,) * 3), xyzt_units=code)
    assert ks.load_volume(path, 1).shape == (14, 12, 10, 1)


def test_nan_is_kept_with_a_warning(tmp_path):
    voxels = noise(dtype=np.float32)
    voxels[3, 3, 3] = np.nan
    with pytest.warns(ks.KerasStreamWarning, match="a.nii' has voxels that are NaN"):
        assert np.isnan(ks.load_volume(save_scan(tmp_path / "a.nii", voxels))).sum() == 1


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dim": [3, 30000, 30000, 30000, 1, 1, 1, 1]}, "the limit is"),
        ({"dim": [3, 1200, 1200, 1200, 1, 1, 1, 1]}, "cut short"),
        ({"dim": [3, 7, 0, 5, 1, 1, 1, 1]}, "damaged"),
        ({"datatype": 32}, "complex64"),
        ({"datatype": 77}, "no data type 77"),
        ({"vox_offset": 1e12}, "start at byte"),
        ({"srow_x": [0, 0, 0, 0]}, "affine"),
        ({"srow_x": [np.nan, 0, 0, 0]}, "affine"),
        ({"magic": b""}, "Analyze"),
    ],
)
def test_bad_headers_are_refused_in_little_memory(tmp_path, fields, message):
    path = edited(save_scan(tmp_path / "a.nii", noise(), descrip=b"Jane Doe"), **fields)
    tracemalloc.start()
    try:
        for given in (path, gzip.compress(path.read_bytes())):
            with pytest.raises(DataError, match=message) as caught:
                ks.load_volume(given)
            assert "Jane" not in str(caught.value)
        assert tracemalloc.get_traced_memory()[1] < 1e7
    finally:
        tracemalloc.stop()


def test_bombs_checksums_and_absurd_spacings(tmp_path):
    path = save_scan(tmp_path / "a.nii", noise())
    packed = gzip.compress(path.read_bytes())
    with pytest.raises(DataError, match="inflates to more than"):
        ks.load_volume(packed + gzip.compress(bytes(1 << 20)) * 5000)
    with pytest.raises(DataError, match="damaged"):
        ks.load_volume(packed[:-8] + bytes(4) + packed[-4:])
    with pytest.raises(DataError, match="at this `spacing` it would have"):
        ks.load_volume(path, 1e-4)
    for spacing in (0, (1, 2), "1.5", np.nan, True):
        with pytest.raises(ValueError, match="`spacing` must be"):
            ks.load_volume(path, spacing)


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_mutations_give_voxels_or_a_clear_error(tmp_path, kind):
    content = save_scan(tmp_path / "a.nii", noise(), TILT, kind).read_bytes()
    rng, refused = np.random.default_rng(0), 0
    for _ in range(500):
        changed = np.frombuffer(content, np.uint8).copy()
        changed[rng.integers(0, len(content) - 420, 12)] = rng.choice([0, 1, 127, 128, 255], 12)
        try:
            with warnings.catch_warnings(action="ignore", category=ks.KerasStreamWarning):
                assert ks.load_volume(changed.tobytes()).ndim == 4
        except DataError:
            refused += 1
    assert 50 < refused < 490


def test_writing_undoes_the_orientation_and_the_spacing(tmp_path):
    affine = TILT @ affine_of((-1, 2, -3), (1, 2, 0), (30, -20, 7))
    path = save_scan(tmp_path / "a.nii", noise((7, 6, 5, 2)), affine)
    with path.open("rb") as file:
        own = nifti.read_layout(file).grid
    out = str(tmp_path / "out.nii.gz")
    grid = sample_grid(own, (1.0, 1.0, 1.0))  # Three, one and two times as fine.
    nifti.write_on_own_grid(out, ks.load_volume(path, (3, 1, 2)), sample_grid(own, None), own, True)
    written = nibabel.load(out)
    assert np.array_equal(written.get_fdata(), noise((7, 6, 5, 2)))
    assert np.allclose(written.get_qform(), affine, atol=1e-4)
    assert np.allclose(written.get_sform(), affine, atol=1e-4)
    ramp = np.indices(grid.shape, np.float32)[0][..., None]
    nifti.write_on_own_grid(out, ramp, grid, own, False)
    assert np.allclose(by_simpleitk(out)[:, 0, 0], [1, 4, 7, 10, 13], atol=1e-3)
    assert nifti.was_written_here(out)
    assert not nifti.was_written_here(str(path))


def test_other_formats_are_named_as_such(tmp_path):
    (tmp_path / "a.nrrd").write_bytes(b"NRRD0004")
    with pytest.raises(DataError, match="neither NIfTI nor DICOM"):
        ks.load_volume(tmp_path / "a.nrrd")


def test_the_missing_extra_is_named(tmp_path, monkeypatch):
    path = save_scan(tmp_path / "a.nii", noise())
    monkeypatch.setitem(sys.modules, "nibabel", None)
    with pytest.raises(ImportError, match=r"\[medical\]"):
        ks.load_volume(path)
