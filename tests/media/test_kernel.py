"""The kernel by itself: its pixels, its safety and its build."""

import functools
import io
import itertools
import os
import shutil
import subprocess
import sys
import zipfile
import zlib
from pathlib import Path
from unittest import mock

import cv2
import imagecodecs
import numpy as np
import pytest
from PIL import Image

from keras_stream.errors import DataError
from keras_stream.media.image import antialiasing, decoding, jpeg, kernel
from tests.kernel import (
    SANITIZERS,
    build,
    compare,
    compare_antialiasing,
    compare_levels,
    compare_resizing,
    job_for,
    png_files,
)
from tests.kernel.files import SAMPLINGS, any_job, encoded, saved
from tests.support.helpers import ROOT

pytestmark = [
    pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler"),
    pytest.mark.xdist_group("kernel"),
]
BUILDS = ["portable", "avx2"] if "avx2" in kernel.describe() else ["portable"]
REDUCTIONS = (1, 2, 4, 8)


def install(folder, compiler):
    """Build a wheel and unpack it. Returns its name, and the folder that it is installed in."""
    ignored = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "keras_stream", folder / "keras_stream", ignore=ignored)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel"]
    settings = {"CC": compiler, "CFLAGS": "-Werror"}
    subprocess.run(command, cwd=folder, env={**os.environ, **settings}, check=True)
    (wheel,) = (folder / "dist").iterdir()
    zipfile.ZipFile(wheel).extractall(folder / "site")
    return wheel.name, folder / "site"


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    return install(tmp_path_factory.mktemp("kernel"), "cc")


@pytest.fixture(scope="module", params=BUILDS)
def library(request, compiled):
    (path,) = compiled[1].rglob(f"kernel.{request.param}.so")
    return kernel.load(path)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def all_equal(jobs, library):
    jobs = list(jobs)
    return compare(jobs, library) == len(jobs) > 0


@functools.cache  # Every build gets the same files.
def files_of_small_sizes(sampling):
    rng = np.random.default_rng(0)
    sizes = [*itertools.product(range(1, 35), repeat=2), *((3, n) for n in range(120, 270))]
    return [saved(rng, *size, sampling, quality=90) for size in sizes]


@functools.cache
def files_with_any_tables():
    rng = np.random.default_rng(0)
    return [
        encoded(rng, 20, 40, sampling, restart=n % 3) for n in range(40) for sampling in SAMPLINGS
    ]


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_every_small_size(library, sampling):
    files = files_of_small_sizes(sampling)
    assert all_equal((job_for(file, by) for file in files for by in REDUCTIONS), library)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_every_quality_and_restart_interval(library, rng, sampling):
    files = [
        saved(rng, 41, 300, sampling, quality=n, optimize=n % 2, restart_marker_blocks=n % 23)
        for n in range(1, 101)
    ]
    assert all_equal((any_job(rng, file) for file in files * 5), library)


def test_any_huffman_table(library):
    files = files_with_any_tables()
    assert all_equal((job_for(file, by) for file in files for by in REDUCTIONS), library)


def test_coefficients_that_no_image_has_are_equal_or_declined(library, rng):
    extremes = itertools.product(SAMPLINGS, (30, 1023), (3, 5, 9, 255, 32767))
    jobs = [
        job_for(encoded(rng, 8, 9, sampling, 0, *rest), by)
        for sampling, *rest in extremes
        for by in REDUCTIONS
    ]
    assert 0 < compare(jobs, library) < len(jobs)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_any_window(library, rng, sampling):
    file = saved(rng, 70, 600, sampling)
    jobs = (job_for(file, by, window=rng.random(4)) for by in REDUCTIONS * 150)
    assert all_equal(jobs, library)


def test_public_files(library):
    paths = [
        path
        for path in (ROOT.parent / "shared/data").rglob("*")
        if path.suffix.lower()[:3] == ".jp"
    ]
    if not paths:
        pytest.skip("needs the public files")
    photos = [path.read_bytes() for path in paths if "photos" in path.parts]
    assert all_equal((job_for(file, by) for file in photos for by in REDUCTIONS), library)
    assert compare(
        (job_for(path.read_bytes()) for path in paths if "photos" not in path.parts), library
    )


def test_other_kinds_and_damage_are_declined_beside_good_files(library, rng):
    good = saved(rng, 40, 40)
    others = [
        saved(rng, 40, 40, progressive=True),
        saved(rng, 40, 40, "4:4:4", keep_rgb=True),
        *(good[:-2], good[:-9] + good[-2:], good[:-2] + b"\0" + good[-2:]),
        saved(rng, 40, 40, restart_marker_blocks=1).replace(b"\xff\xd1", b"\xff\xd2"),
    ]
    jobs = [job_for(file) for other in others for file in (other, good)]
    assert compare(jobs, library) == len(others)
    assert all(job.pixels is not None for job in jobs[1::2])


def test_a_batch_gets_the_files_that_have_its_size(library, rng, monkeypatch):
    monkeypatch.setattr(kernel, "library", lambda: library)
    files = [saved(rng, 20, 33, sampling) for sampling in list(SAMPLINGS)[1:] * 4]
    files[0], files[3], files[4], files[9] = b"", files[3][:-9], saved(rng, 33, 20), b"GIF89a"
    batch = np.empty((12, 20, 33, 3), np.uint8)
    rows = kernel.decode_into(files, batch)
    assert rows == [1, 2, 5, 6, 7, 8, 10, 11]
    for row in rows:
        expected = jpeg.decode(files[row], jpeg.read_header(files[row]), grey=False)
        assert np.array_equal(batch[row], expected)


@pytest.mark.parametrize("kind", png_files.KINDS, ids=str)
def test_pngs_of_every_filter_and_small_size(library, rng, kind):
    sizes = [*((3, n) for n in range(1, 70)), *((n, 1 + n % 9) for n in range(1, 70)), (99, 300)]
    files = [png_files.encoded(rng, *size, kind) for size in sizes]
    files += [png_files.encoded(rng, 67, 41, kind, filters=[only]) for only in range(5)]
    assert png_files.compare(files, library) == len(files)
    assert png_files.compare(files[::4], library, keep_indices=True) == len(files[::4])


def test_pngs_of_several_writers(library, rng):
    photo, files = np.array(Image.open(io.BytesIO(saved(rng, 150, 210)))), []
    turned = Image.Exif()
    turned[274] = 6
    for mode, options in itertools.product(
        ("1", "L", "LA", "P", "RGB", "RGBA"), ({}, {"compress_level": 0, "exif": turned})
    ):
        Image.fromarray(photo).convert(mode).save(file := io.BytesIO(), "PNG", **options)
        files.append(file.getvalue())
    for pixels in (photo, photo[..., 0].copy(), photo * np.uint16(251), photo[:3, :3].copy()):
        files += [cv2.imencode(".png", pixels)[1].tobytes(), imagecodecs.png_encode(pixels)]
    for keep_indices in (False, True):
        assert png_files.compare(files, library, keep_indices) == len(files)


def test_public_pngs(library):
    paths = sorted((ROOT.parent / "shared/data").rglob("*.png"))
    if not paths:
        pytest.skip("needs the public files")
    for keep_indices in (False, True):
        assert png_files.compare(map(Path.read_bytes, paths), library, keep_indices) > 100


def test_no_flipped_bit_and_no_cut_of_a_png_passes(library, rng):
    good = png_files.encoded(rng, 5, 5, (3, 2))
    flipped = [
        (int.from_bytes(good) ^ 1 << bit).to_bytes(len(good)) for bit in range(8 * len(good))
    ]
    cut = [good[:end] for end in range(len(good))]
    assert png_files.compare([good, *flipped, *cut], library) == 1


def test_pngs_that_are_odd_within_right_checksums_are_declined(library):
    def file(stream, *others, methods=b"\0\0\0"):
        header = b"\0\0\0\2\0\0\0\1\x08\3" + methods
        chunks = [(b"IHDR", header), (b"PLTE", bytes(6)), *others, (b"IDAT", stream)]
        return png_files.joined([*chunks, (b"IEND", b"")])

    stream = zlib.compress(b"\0\0\1")
    rows = (b"\5\0\1", b"\0\0\2", b"\0\0", b"\0\0\1\0", bytes(1 << 22))
    chunks = ((b"ABCD", b""), (b"a1Cd", b""), (b"tRNS", bytes(3)), (b"acTL", bytes(8)))
    odd = [
        *(file(zlib.compress(content)) for content in rows),
        *(file(stream, chunk) for chunk in chunks),
        *map(file, (b"", stream[:-1], stream[:-1] + b"\xff", stream + b"\0")),
        file(stream, methods=b"\0\0\1"),
        file(stream[4:], (b"IDAT", stream[:4]), (b"tEXt", b"a\0b")),
    ]
    assert png_files.compare([file(stream), file(stream, (b"tRNS", b"\xff"))], library) == 2
    assert png_files.compare(odd, library) == 0


@pytest.mark.parametrize("setting", ["0", "1"])
def test_the_library_reads_a_png_only_if_the_kernel_does_not(library, rng, monkeypatch, setting):
    monkeypatch.setattr(kernel, "_fastest", lambda: ("any", library))
    monkeypatch.setenv("KERAS_STREAM_KERNEL", setting)
    good = png_files.encoded(rng, 9, 9, (2, 8))
    with mock.patch.object(imagecodecs, "png_decode", wraps=imagecodecs.png_decode) as libpng:
        pixels = decoding.decode_file(good, 81).pixels
    assert libpng.called == (setting == "0")
    assert np.array_equal(pixels, imagecodecs.png_decode(good))
    with pytest.raises(DataError, match="over the limit"):
        decoding.decode_file(good, 80)
    with pytest.raises(DataError, match="damaged"):
        decoding.decode_file(good[:-30] + bytes(18) + good[-12:], 81)


def test_resizing_is_that_of_opencv(library, rng):
    if not hasattr(library, "resize_bilinear"):
        pytest.skip("only the AVX2 build resizes")
    assert kernel.resizes_as_opencv(library)
    assert compare_resizing(rng, 3000, library) > 1500
    assert compare_resizing(rng, 60, library, largest=900) > 20


def test_antialiasing_is_that_of_its_library(library, rng):
    if not hasattr(library, "resize_antialiased"):
        pytest.skip("only the AVX2 build resizes")
    assert antialiasing._filters_as_the_library(library)
    assert compare_antialiasing(rng, 2000, library) > 1400
    assert compare_antialiasing(rng, 40, library, largest=900) > 30
    for shape, size in [((65535, 32, 1), (1, 3)), ((2, 65535, 3), (2, 1)), ((1, 8, 4), (3, 65535))]:
        image = rng.integers(0, 256, shape, np.uint8)
        expected = antialiasing.by_library(image, size, "bicubic")
        assert np.array_equal(kernel.antialiased(image, size, "bicubic", library), expected)


def test_histograms_and_tables_with_and_without_it(library, rng):
    compare_levels(rng, 200, library)
    compare_levels(rng, 100, None)


@pytest.mark.parametrize(
    "name", [*(pytest.param(name, marks=pytest.mark.long) for name in BUILDS[:-1]), BUILDS[-1]]
)
def test_damaged_files_under_the_sanitizers(name, tmp_path):
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        pytest.skip("needs GCC's AddressSanitizer")
    settings = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    path = build(name, tmp_path, f"{SANITIZERS} -O1")
    command = [sys.executable, "-m", "tests.kernel.mutate", path, "20000"]
    decoded = subprocess.check_output(command, cwd=ROOT, env={**os.environ, **settings})
    jpegs, pngs = map(int, decoded.split())
    assert jpegs > 1000 and pngs > 300


@pytest.mark.parametrize("compiler", ["cc", "no-such-compiler", "false"])
def test_the_wheel_builds_with_and_without_a_compiler(compiler, compiled, tmp_path):
    wheel, site = compiled if compiler == "cc" else install(tmp_path, compiler)
    code = "from keras_stream.media.image import kernel; print(kernel.describe())"
    found = subprocess.check_output([sys.executable, "-c", code], cwd=site, text=True)
    assert ("is not built" in found) == wheel.endswith("-any.whl") == (compiler != "cc")
