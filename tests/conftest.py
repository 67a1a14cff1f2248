import os
from pathlib import Path

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

PUBLIC_DATA = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(autouse=True)
def private_cache_folder(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("KERAS_STREAM_CACHE", str(tmp_path_factory.mktemp("cache")))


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
