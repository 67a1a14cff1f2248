"""`ImageFolderSequence` against `image_dataset_from_directory`, and on untidy folders."""

import inspect
import os
import shutil

import keras
import numpy as np
import pytest

import keras_stream as ks
from tests.support.helpers import image_folder, mean_difference, photo, save_image, stacked
from tests.support.models import pooling_model


def read(folder, **options):
    defaults = {"shuffle": False, "workers": 0, "verbose": False, "image_size": (8, 8)}
    return ks.ImageFolderSequence(folder, **{**defaults, **options})


def by_keras(folder, **options):
    defaults = {"shuffle": False, "verbose": False, "image_size": (8, 8)}
    return keras.utils.image_dataset_from_directory(folder, **{**defaults, **options})


def names(data, folder):
    return [os.path.relpath(path, folder) for path in data.file_paths]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    paths = [
        *("cat/b.png", "cat/a 10.JPG", "cat/Z.jpeg", "cat/x/y/1.png", "cat/x-y/2.png"),
        *("cat/x/3.bmp", "Dog/\u732b\u00e9.png", "Dog/0.gif"),
    ]
    sizes = [(40, 56), (61, 33), (20, 14)]
    for seed, path in enumerate(paths):
        save_image(folder / path, photo(*sizes[seed % 3], seed))
    return folder


def test_takes_keras_arguments_in_keras_order():
    theirs = inspect.signature(keras.utils.image_dataset_from_directory).parameters
    ours = inspect.signature(ks.ImageFolderSequence).parameters
    defaults = {p.name: p.default for p in theirs.values()} | {"follow_links": True}
    assert list(defaults.items()) == [
        (p.name, p.default) for p in ours.values() if p.kind is p.POSITIONAL_OR_KEYWORD
    ]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"label_mode": "categorical"},
        {"label_mode": "binary"},
        {"class_names": ["cat", "Dog"]},
        {"class_names": ["Dog"]},
        {"labels": [3, 1, 4, 1, 5, 0, 2, 2]},
    ],
    ids=str,
)
def test_files_and_labels_match_keras(photos, options):
    ours, theirs = read(str(photos), **options), by_keras(str(photos), **options)
    assert (ours.file_paths, ours.class_names) == (theirs.file_paths, theirs.class_names)
    labels = next(iter(theirs))[1].numpy()
    np.testing.assert_array_equal(ours[0][1], labels, strict=True)


@pytest.mark.parametrize("options", [{"labels": None}, {"label_mode": None}])
def test_no_labels(photos, options):
    data = read(photos, **options)
    assert (len(data[0]), data.labels, data.class_names) == (1, None, None)
    assert data.file_paths == list(map(os.path.normpath, by_keras(photos, **options).file_paths))


@pytest.mark.parametrize(
    "options",
    [
        *({"interpolation": name} for name in ("bilinear", "nearest", "bicubic", "area")),
        *(
            {"interpolation": name}
            for name in ("lanczos3", "lanczos5", "gaussian", "mitchellcubic")
        ),
        {"crop_to_aspect_ratio": True},
        {"pad_to_aspect_ratio": True},
        {"data_format": "channels_first"},
        {"color_mode": "grayscale"},
        {"color_mode": "rgba"},
    ],
    ids=str,
)
def test_pixels_match_keras(photos, tmp_path, options):
    for path in photos.rglob("*.png"):
        shutil.copy(path, tmp_path)
    options = {"image_size": (24, 18), "labels": None, **options}
    (ours,), theirs = read(tmp_path, **options)[0], next(iter(by_keras(tmp_path, **options)))
    assert (ours.dtype, ours.shape) == (np.uint8, theirs.shape)
    assert np.abs(ours - np.clip(theirs, 0, 255)).max() < 2


def test_public_photos_match_keras(public_data):
    options = {"labels": None, "image_size": (224, 224)}
    ours = stacked(read(public_data / "photos", reduced_decode=False, workers=2, **options))
    theirs = np.concatenate(list(by_keras(public_data / "photos", **options)))
    assert len(ours) == 200
    assert max(map(mean_difference, ours, theirs)) < 2.5


def test_litter_is_passed_over_in_silence(tmp_path):
    good = save_image(tmp_path / "a" / "1.png", photo())
    litter = ("a/._1.png", "a/.hidden.png", "a/.ipynb_checkpoints/1.png", ".git/1.png")
    for name in (*litter, "__MACOSX/a/1.png", "a/Thumbs.db"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(good, tmp_path / name)
    (tmp_path / "a" / "notes.txt").write_text("text")
    (tmp_path / "a" / "README").write_text("text")
    data = read(tmp_path)
    assert (names(data, tmp_path), data.class_names) == (["a/1.png"], ["a"])


def test_odd_names_are_read(tmp_path):
    odd = ["a/folder.png/1.png", "a/no_extension", "a/new\nline.png", os.fsdecode(b"a/\xff.png")]
    for name in odd:
        save_image(tmp_path / name, photo(), format="PNG")
    data = read(tmp_path, workers=1)
    assert sorted(names(data, tmp_path)) == sorted(odd)
    assert len(data[0][0]) == 4


def test_images_that_are_left_out_are_counted_in_one_warning(tmp_path):
    image_folder(tmp_path, {"a": 2})
    for name in ("1.heic", "2.HEIC", "3.jxl"):
        (tmp_path / "a" / name).write_bytes(b"?")
    save_image(tmp_path / "a" / "4.jpg_large", photo(), format="JPEG")
    with pytest.warns(ks.KerasStreamWarning, match=r"3 files.*1\.heic.*left out") as caught:
        assert read(tmp_path, on_error="skip").num_samples == 3
    assert len(caught) == 1


def test_loose_files_and_empty_classes_are_pointed_out(tmp_path):
    image_folder(tmp_path, {"a": 1, ".": 1})
    (tmp_path / "b").mkdir()
    with pytest.warns(ks.KerasStreamWarning) as caught:
        assert read(tmp_path).class_names == ["a", "b"]
    assert ["no class folder" in str(caught[0].message), "'b'" in str(caught[1].message)] == [
        True
    ] * 2


def test_links(tmp_path):
    image_folder(tmp_path, {"data/a": 1, "elsewhere": 2})
    (tmp_path / "data/a/more").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "elsewhere/loop").symlink_to(tmp_path / "data/a")
    assert read(tmp_path / "data", follow_links=False).num_samples == 1
    assert read(tmp_path / "data").num_samples == 3


def test_a_relative_folder_survives_a_change_of_directory(photos, monkeypatch):
    monkeypatch.chdir(photos.parent)
    data = read(photos.name, workers=1)
    monkeypatch.chdir("/")
    assert data.file_paths[0] == os.path.join(photos.name, "Dog", "0.gif")
    assert len(data[0][0]) == 8


def test_bad_folders_say_what_is_there(tmp_path):
    (tmp_path / "photos" / "a").mkdir(parents=True)
    (tmp_path / "photos" / "a" / "x.txt").write_text("")
    with pytest.raises(FileNotFoundError, match=r"does not exist.*Did you mean 'photos'"):
        read(tmp_path / "fotos")
    with pytest.raises(FileNotFoundError, match=r"Found no images.*holds 'a'.*1 '.txt'"):
        read(tmp_path / "photos")
    with pytest.raises(FileNotFoundError, match="is a file"):
        read(tmp_path / "photos" / "a" / "x.txt")
    flat = image_folder(tmp_path / "flat", {".": 3})
    with pytest.raises(ValueError, match=r"3 images but no class folders.*labels=None"):
        read(flat)
    assert read(flat, labels=None).num_samples == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subset": "both", "validation_split": 0.3}, r"\.split\(0.3\)"),
        ({"subset": "training"}, "given together"),
        ({"class_names": ["cat", "dogs"]}, "Not found: 'dogs'"),
        ({"class_names": ["cat"], "label_mode": "binary"}, "exactly 2 classes"),
        ({"labels": [0, 1]}, "each of the 8 files"),
        ({"labels": [1, 2] * 4, "label_mode": "categorical"}, "labels from 0 to 1"),
        ({"image_size": (8, 8, 3)}, "no channel count"),
        ({"dtype": "int8"}, "`dtype` must be one of"),
        ({"antialiased": True}, "Did you mean 'antialias'"),
        ({"crop_to_aspect_ratio": True, "pad_to_aspect_ratio": True}, "Only one"),
    ],
)
def test_bad_arguments(photos, options, message):
    with pytest.raises(ValueError, match=message):
        read(photos, **options)


def test_subsets_are_the_halves_of_split_wherever_the_folder_is(tmp_path):
    folder = image_folder(tmp_path / "here", {"a": 20, "b": 10})
    train, validation = (names(half, folder) for half in read(folder, shuffle=True).split(0.2))
    assert sorted(name[0] for name in validation) == ["a"] * 4 + ["b"] * 2
    assert not set(train) & set(validation)
    moved = folder.rename(tmp_path / "there")
    for subset, expected, seed in (("training", train, 1), ("validation", validation, 2)):
        data = read(moved, validation_split=0.2, subset=subset, seed=seed, shuffle=seed == 1)
        assert names(data, moved) == expected


def test_stored_sizes(photos):
    shapes = {x.shape[1:3] for x, _ in read(photos, image_size=None, batch_size=1)}
    assert shapes == {(40, 56), (61, 33), (20, 14)}
    with pytest.raises(ValueError, match=r"0.gif.*\.png.*image_size="):
        read(photos, image_size=None)[0]


def test_long_listings_show_progress(photos, monkeypatch, capsys):
    monkeypatch.setattr("keras_stream._util.progress._DELAY_SECONDS", 0)
    read(photos, verbose=True)
    output = capsys.readouterr()
    assert "Listing" in output.err
    assert output.out == "Found 8 files belonging to 2 classes.\n"


@pytest.mark.backends
def test_bad_files_are_skipped_in_fit_and_labels_stay_aligned(tmp_path):
    image_folder(tmp_path, {"a": 4, "b": 4})
    bad = [tmp_path / "a/002.png", tmp_path / "a/003.png", tmp_path / "b/005.png"]
    for path, size in zip(bad, (0, 40, 3), strict=True):
        path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(ValueError, match=r"002.png.*empty"):
        list(read(tmp_path))
    data = read(tmp_path, batch_size=2, on_error="skip", workers=2)
    with pytest.warns(ks.KerasStreamWarning) as caught:
        history = pooling_model((8, 8, 3), "uint8").fit(data, epochs=2, verbose=0)
    assert sum("Skipped 3 bad samples" in str(warning.message) for warning in caught) == 1
    assert np.isfinite(history.history["loss"]).all()
    assert [skipped.key for skipped in data.skipped] == list(map(str, bad))
    assert (stacked(data)[:, 0, 0, 0] // 4).tolist() == stacked(data, 1).tolist()


@pytest.mark.backends
def test_stored_sizes_through_fit_whatever_the_first_batches(tmp_path):
    image_folder(tmp_path, {"a": 4})
    save_image(tmp_path / "a" / "last.png", photo())
    model = keras.Sequential([ks.layers.Normalize(), keras.layers.GlobalMaxPooling2D()])
    assert model.predict(read(tmp_path, image_size=None, batch_size=1), verbose=0).shape == (5, 3)
