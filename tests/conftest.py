import gc
import json
import os
import random
import tempfile
from pathlib import Path

import numpy as np
import pytest

import keras_stream as ks
from keras_stream.cli.main import main
from tests.support import s3_server

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["HF_HUB_OFFLINE"] = os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
# Idle threads of PyTorch would spin on the core that the other process of tests needs.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

PUBLIC_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


def names_backends(path):
    return "backends" in path.read_text(encoding="utf-8")


def pytest_ignore_collect(collection_path, config):
    """The runs on JAX and PyTorch import no file that has no test for them."""
    if config.option.markexpr == "backends" and collection_path.match("test_*.py"):
        return not names_backends(collection_path) or None
    return None


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for path in {item.path for item in items if item.get_closest_marker("backends")}:
        if not names_backends(path):
            raise pytest.UsageError(f"{path} must name the mark `backends` that its tests have.")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The frameworks import a million objects, which every full collection would walk again."""
    gc.disable()
    try:
        return (yield)
    finally:
        freeze_what_lives()
        gc.enable()


@pytest.fixture(autouse=True, scope="module")
def short_garbage_collections():
    """The same for what a file of tests has imported or left in the frameworks' caches."""
    yield
    freeze_what_lives()


def freeze_what_lives():
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def cache_folders(tmp_path_factory):
    return tmp_path_factory.mktemp("caches")


@pytest.fixture(autouse=True)
def private_cache_folder(cache_folders, monkeypatch):
    # `mktemp` would list the folders of all earlier tests to find its number.
    monkeypatch.setenv("KERAS_STREAM_CACHE", tempfile.mkdtemp(dir=cache_folders))


@pytest.fixture(autouse=True)
def same_seeds():
    """A sequence without `seed` takes one from here, so no test passes or fails by chance."""
    random.seed(0)


@pytest.fixture(scope="session")
def public_data():
    if not PUBLIC_DATA.is_dir():
        pytest.skip("the public data files are not beside the checkout")
    return PUBLIC_DATA


@pytest.fixture(params=["processes", "portable", "threads", "inline"])
def any_workers(request, monkeypatch):
    """The options for each way to read."""
    if request.param == "portable":
        monkeypatch.setenv("KERAS_STREAM_PORTABLE", "1")
    if request.param == "inline":
        return {"workers": 0}
    return {"workers": 2, "use_multiprocessing": request.param != "threads"}


@pytest.fixture
def mixed_shards(tmp_path):
    """Twelve records with features of several dtypes, one of which varies in length."""
    rng = np.random.default_rng(0)
    samples = [
        {
            "flag": bool(n % 2),
            "image": rng.integers(-500, 500, (4, 5, 3)).astype("int16"),
            "depth/m": rng.normal(size=(2, 3)),
            "count": -n,
            "wave": rng.random(3 + (n > 8) * n, np.float32),
            "label": n % 2,
        }
        for n in range(12)
    ]
    ks.write_tfrecords(samples, tmp_path / "shards")
    return tmp_path / "shards"


@pytest.fixture(scope="session")
def upload(tmp_path_factory):
    """Puts files into "s3://bucket" on a server of our own, and gives the `storage_options`."""
    import s3fs

    with s3_server.running(tmp_path_factory.mktemp("s3")) as options:
        files = s3fs.S3FileSystem(**options, skip_instance_cache=True)
        files.call_s3("create_bucket", Bucket="bucket")

        def put(*paths):
            files.pipe({f"bucket/{Path(it).name}": Path(it).read_bytes() for it in paths})
            return options

        yield put


@pytest.fixture
def cli(capsys):
    """Runs a command in this process; gives what it printed, or parses that after --json."""

    def run(*arguments, status=0):
        capsys.readouterr()
        inline = [] if arguments[0] == "cache" or "--workers" in arguments else ["--workers", 0]
        found = main(list(map(str, [*arguments, *inline])))
        out, err = capsys.readouterr()
        assert found == status, out + err
        return json.loads(out) if "--json" in arguments else out or err

    return run
