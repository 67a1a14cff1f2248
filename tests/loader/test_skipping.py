"""Only a sample's own fault makes it a bad sample, and only that sample is left out."""

import errno
import http.client
import os
import signal
import time
import urllib.error

import numpy as np
import pytest
from botocore.exceptions import ClientError

import keras_stream as ks
from keras_stream.sources.arrays.source import ArraySource
from tests.support.helpers import ORDERED, Numbered, ids


class Failing(Numbered):
    def __init__(self, count, fail):
        super().__init__(count)
        self.fail = fail

    def __getitem__(self, i):
        if i == 3:
            self.fail()
        return (np.int32([i]),)


def raising(error, cause=None):
    def fail():
        raise error from cause

    return fail


def http_error(status):
    return urllib.error.HTTPError("http://localhost/", status, "", {}, None)


def s3_error(status):
    return ClientError({"ResponseMetadata": {"HTTPStatusCode": status}}, "GetObject")


@pytest.mark.parametrize(
    "fail",
    [
        *(raising(OSError(code, "")) for code in (errno.EIO, errno.ESTALE, errno.ENOTCONN)),
        raising(TimeoutError()),
        raising(http_error(503)),
        raising(s3_error(500)),
        raising(http.client.IncompleteRead(b"")),
        raising(RuntimeError("a library wraps it"), ConnectionResetError()),
    ],
)
def test_an_outage_is_never_skipped(fail):
    with pytest.raises(ks.KerasStreamError, match="sample '3'") as caught:
        list(ks.StreamSequence(Failing(6, fail), on_error="skip", **ORDERED))
    assert "on_error" not in str(caught.value)


@pytest.mark.parametrize(
    "error",
    [FileNotFoundError(errno.ENOENT, ""), OSError("truncated"), http_error(404), s3_error(404)],
)
def test_what_is_wrong_with_one_file_is_skipped(error):
    with pytest.warns(ks.KerasStreamWarning, match="Skipped 1"):
        data = ks.StreamSequence(Failing(6, raising(error)), on_error="skip", **ORDERED)
        assert ids(data) == [0, 1, 2, 4, 5]


def test_an_error_that_the_caller_is_handling_changes_nothing():
    data = ks.StreamSequence(Failing(6, lambda: int("x")), on_error="skip", **ORDERED)
    try:
        raise ConnectionError
    except ConnectionError:
        with pytest.warns(ks.KerasStreamWarning, match="Skipped 1"):
            assert ids(data) == [0, 1, 2, 4, 5]


FAULTS = {
    "error": raising(ValueError()),
    "crash": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "time-out": lambda: time.sleep(600),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("count", [12, 5], ids=["on the longer side", "on the shorter side"])
def test_a_zip_blames_and_skips_only_the_sample_at_fault(fault, count):
    options = {"batch_size": 4, "seed": 1, "workers": 1, "on_error": "skip", "timeout": 2}
    good = ks.StreamSequence(Failing(17 - count, int), **options)
    data = ks.ZipSequence(good, ks.StreamSequence(Failing(count, FAULTS[fault]), **options))
    with pytest.warns(ks.KerasStreamWarning, match="Skipped 1"):
        passes = [
            [np.concatenate(side).ravel() for side in zip(*(x for (x,) in data), strict=True)]
            for _ in range(3)
        ]
    for first, second in passes:
        assert set(second) == set(range(count)) - {3}
        longer = sorted(second if count == 12 else first)
        assert longer == [n for n in range(12) if n != 3 or count != 12]
    assert [skipped.key for skipped in data.skipped] == ["3"]


def test_a_zip_names_the_samples_that_do_not_fit_together():
    ragged = ks.StreamSequence([(np.zeros(1 + (n == 6)),) for n in range(8)], seed=0, workers=0)
    with pytest.raises(ValueError, match=r"\(2,\) for '6 \+ "):
        list(ks.ZipSequence(ragged, ks.ArraySequence(np.arange(3))))


def test_an_error_on_a_fast_path_does_not_hide_as_slowness(monkeypatch):
    load = ArraySource.load_batch

    def fragile(self, indices, *rest):
        assert len(indices) == 1, "a fault of ours"
        return load(self, indices, *rest)

    monkeypatch.setattr(ArraySource, "load_batch", fragile)
    with pytest.warns(ks.KerasStreamWarning, match="at once failed.*a fault of ours"):
        assert ids(ks.ArraySequence(np.arange(5)[:, None], **ORDERED)) == list(range(5))
