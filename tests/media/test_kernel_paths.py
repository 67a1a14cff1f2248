"""Every way to read JPEGs goes through the kernel, and gives what it would without."""

import random
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import keras_stream as ks
from keras_stream.cli.main import main
from keras_stream.loader.worker import source_reader
from keras_stream.media.image import jpeg, kernel
from keras_stream.sources.images.source import ImageSource
from keras_stream.storage.local import Storage
from tests.kernel.files import SAMPLINGS, saved
from tests.support.helpers import as_bytes, photo, save_image

pytestmark = pytest.mark.skipif(not kernel.library(), reason="the kernel is not built")
FILES = [f"photos/{'ab'[n % 2]}/{n}.jpg" for n in range(12)]
CROP = ks.augment.Chain(ks.augment.RandomResizedCrop(16), ks.augment.RandomFlip())


@pytest.fixture(autouse=True)
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for n, name in enumerate(FILES):
        size, exif = rng.integers(24, 300, 2), Image.Exif()
        exif[274] = turn = (1, 1, 6)[n % 3]
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(saved(rng, *size, list(SAMPLINGS)[n % 4], exif=exif))
        mask = rng.integers(0, 4, size[:: 1 if turn == 1 else -1], np.uint8)
        save_image(tmp_path / f"masks/{n}.png", mask)
    ks.write_tfrecords([{"x": Path(name).read_bytes(), "y": 1} for name in FILES], "shards")


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(a) or original(*a, **k))
    return calls


def folder(**options):
    return ks.ImageFolderSequence("photos", **options)


KINDS = {
    "folder": folder,
    "list": lambda **options: ks.ImageListSequence(FILES, list(range(12)), **options),
    "targets": lambda **options: ks.ImageListSequence(FILES, FILES, **options),
    "masks": lambda **options: ks.SegmentationSequence("photos", "masks", **options),
    "records": lambda **options: ks.TFRecordSequence("shards", "x", "y", **options),
    "zip": lambda **options: ks.ZipSequence(folder(**options), folder(**options)),
}
OPTIONS = {
    "plain": {},
    "grey floats": {"color_mode": "grayscale", "dtype": "float32", "pad_to_aspect_ratio": True},
    "transform": {"transform": lambda x, y: (x + np.uint8(random.randrange(9)), y)},
    "augment": {"augment": ks.augment.Chain(CROP, lambda x, y, rng: (x * rng.random(), y))},
    "window": {"augment": CROP, "image_size": None},
    "plain window": {"augment": ks.augment.RandomCrop(20), "image_size": None},
    "cached window": {"augment": CROP, "image_size": None, "cache": "cache"},
    "cache": {"cache": "cache", "on_error": "skip"},
}


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_path_uses_the_kernel_and_gives_the_same_bytes(kind, options, monkeypatch):
    def batches():
        random.seed(0)
        ks.caches.clear_caches("cache")
        usual = {"image_size": 20, "batch_size": 5, "seed": 0, "workers": 0}
        data = KINDS[kind](**usual | OPTIONS[options])
        return as_bytes(data), as_bytes(data)

    by_library = count_calls(monkeypatch, jpeg, "decode")
    ours = batches()
    assert not by_library or (kind == "zip" and "cache" in options)  # The cache's audit.
    monkeypatch.setenv("KERAS_STREAM_KERNEL", "0")
    assert batches() == ours
    assert by_library


@pytest.mark.parametrize("processes", [True, False])
def test_on_workers(processes):
    options = {"image_size": None, "augment": CROP, "batch_size": 3, "seed": 0}
    with folder(workers=2, use_multiprocessing=processes, **options) as data:
        assert as_bytes(data) == as_bytes(folder(workers=0, **options))


@pytest.mark.parametrize("options", ["plain", "window", "cache"])
def test_a_bad_or_unusual_file_costs_only_itself(options, monkeypatch):
    Path(FILES[3]).write_bytes(Path(FILES[3]).read_bytes()[:-40] + b"\xff\xd9")
    save_image(Path(FILES[5]), photo(), progressive=True)
    data = folder(**{"image_size": 20, "workers": 0, "on_error": "skip", **OPTIONS[options]})
    by_library, reads = (
        count_calls(monkeypatch, jpeg, "decode"),
        count_calls(monkeypatch, Storage, "read"),
    )
    with pytest.warns(ks.KerasStreamWarning, match="3.jpg.*truncated"):
        assert [len(x) for x, _ in data] == [11]
    assert (len(by_library), len(reads)) == (2, 12)


def test_only_a_bounded_part_of_a_batch_is_held(monkeypatch):
    expected = as_bytes(folder(image_size=20, workers=0, seed=0))
    monkeypatch.setattr(source_reader, "_MOST_HELD_BYTES", 30_000)
    monkeypatch.setattr(kernel, "_MOST_BYTES_IN_LANES", 1)
    groups, finish, busy = (
        count_calls(monkeypatch, kernel, "decode"),
        kernel.library().finish_file,
        [],
    )
    starts = count_calls(monkeypatch, kernel.library(), "start_file")
    monkeypatch.setattr(
        kernel.library(),
        "finish_file",
        lambda decoder: busy.append(len(starts) - len(busy)) or finish(decoder),
    )
    assert as_bytes(folder(image_size=20, workers=0, seed=0)) == expected
    assert len(groups) > 2
    assert busy == [1] * 12


def test_files_of_the_wanted_size_go_straight_into_the_batch(tmp_path, monkeypatch):
    rng, exif = np.random.default_rng(0), Image.Exif()
    exif[274] = 3
    odd = [{"exif": exif}, {"progressive": True}, {"sampling": "grey"}]
    for name, options in zip(FILES, odd + [{}] * 9, strict=True):
        Path(name).write_bytes(saved(rng, 20, 20, **options))
    data = folder(image_size=20, workers=0, shuffle=False, batch_size=4, on_error="skip")
    Path(FILES[7]).write_bytes(saved(rng, 30, 20))
    Path(FILES[9]).unlink()
    singly = count_calls(monkeypatch, ImageSource, "begin")
    with pytest.warns(ks.KerasStreamWarning, match="Skipped 1"):
        ours = as_bytes(data)
    assert len(singly) == 5
    monkeypatch.setenv("KERAS_STREAM_KERNEL", "0")
    assert as_bytes(data) == ours


@pytest.mark.parametrize("setting", ["1", "0"])
def test_bench_names_the_decoder(setting, monkeypatch, capsys):
    monkeypatch.setenv("KERAS_STREAM_KERNEL", setting)
    main(["bench", "photos", "--seconds", "0.01", "--workers", "0"])
    expected = "our kernel (" if setting == "1" else "libjpeg-turbo, because KERAS_STREAM_KERNEL=0"
    assert f"decoded by {expected}" in capsys.readouterr().out


def test_a_small_crop_does_not_hold_its_photo():
    whole = photo(300, 400)
    crop, _ = ks.augment.RandomCrop(20)(whole, None, np.random.default_rng(0))
    assert not np.shares_memory(crop, whole)


def test_joined_batches_are_not_padded_to_the_bands_of_their_neighbours():
    options = {"color_mode": None, "pad_to_largest": True, "batch_size": 1, "shuffle": False}
    data = ks.ImageListSequence(FILES[:2] * 100, image_size=8, workers=0, **options)
    assert [x.shape[-1] for (x,) in data] == [1, 3] * 100
