"""A pointer or an error page in place of a file is named, for all kinds of data."""

import pytest

import keras_stream as ks

READERS = {
    "a.png": lambda path: ks.ImageListSequence([path], workers=0)[0],
    "a.wav": lambda path: ks.AudioListSequence([path], workers=0)[0],
    "a.npy": lambda path: ks.ArraySequence(path),
    "a.h5": lambda path: ks.ArraySequence(path),
    "a.npz": lambda path: ks.ArrayFilesSequence([path]),
    "a.csv": lambda path: ks.ImageListSequence.from_table(path, "file"),
    "a.tfrecord": lambda path: ks.TFRecordSequence(path, workers=0),
}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize(
    ("content", "fix"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (b"/annex/objects/SHA256E-s9--0.wav\n", "git annex get"),
        (b"<!DOCTYPE html><title>Sign in</title>", "Fetch it again"),
    ],
)
def test_it_is_named_with_the_fix(tmp_path, name, content, fix):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ks.KerasStreamError, match=f"{name}.*{fix}"):
        READERS[name](tmp_path / name)
