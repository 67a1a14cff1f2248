"""The JPEG kernel by itself: its pixels, its safety and its build."""

import itertools
import os
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from keras_stream.media.image import kernel
from tests.kernel import SANITIZERS, build, compare, job_for
from tests.kernel.files import SAMPLINGS, any_job, encoded, saved
from tests.support.helpers import ROOT

pytestmark = [
    pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler"),
    pytest.mark.xdist_group("kernel"),
]
BUILDS = ["portable", "avx2"] if "avx2" in kernel.describe() else ["portable"]
REDUCTIONS = (1, 2, 4, 8)


@pytest.fixture(scope="module", params=BUILDS)
def library(request, tmp_path_factory):
    return kernel.load(build(request.param, tmp_path_factory.mktemp("kernel")))


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def all_equal(jobs, library):
    jobs = list(jobs)
    return compare(jobs, library) == len(jobs) > 0


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_every_small_size(library, rng, sampling):
    sizes = [*itertools.product(range(1, 35), repeat=2), *((3, n) for n in range(120, 270))]
    files = [saved(rng, *size, sampling, quality=90) for size in sizes]
    assert all_equal((job_for(file, by) for file in files for by in REDUCTIONS), library)


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_every_quality_and_restart_interval(library, rng, sampling):
    files = [
        saved(rng, 41, 300, sampling, quality=n, optimize=n % 2, restart_marker_blocks=n % 23)
        for n in range(1, 101)
    ]
    assert all_equal((any_job(rng, file) for file in files * 5), library)


def test_any_huffman_table(library, rng):
    files = [
        encoded(rng, 20, 40, sampling, restart=n % 3) for n in range(40) for sampling in SAMPLINGS
    ]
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


@pytest.mark.parametrize("name", BUILDS)
def test_damaged_files_under_the_sanitizers(name, tmp_path):
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.isabs(runtime):
        pytest.skip("needs GCC's AddressSanitizer")
    settings = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    path = build(name, tmp_path, f"{SANITIZERS} -O1")
    command = [sys.executable, "-m", "tests.kernel.mutate", path, "20000"]
    decoded = subprocess.check_output(command, cwd=ROOT, env={**os.environ, **settings})
    assert int(decoded) > 1000


@pytest.mark.parametrize("compiler", ["cc", "no-such-compiler", "false"])
def test_the_wheel_builds_with_and_without_a_compiler(compiler, tmp_path):
    ignored = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(ROOT / "keras_stream", tmp_path / "keras_stream", ignore=ignored)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, tmp_path)
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel"]
    subprocess.run(command, cwd=tmp_path, env={**os.environ, "CC": compiler}, check=True)
    (wheel,) = (tmp_path / "dist").iterdir()
    zipfile.ZipFile(wheel).extractall(tmp_path / "site")
    code = "from keras_stream.media.image import kernel; print(kernel.describe())"
    found = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path / "site", text=True)
    assert ("is not built" in found) == wheel.name.endswith("-any.whl") == (compiler != "cc")
