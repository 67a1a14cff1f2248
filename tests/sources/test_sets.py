"""`splits` and `like` for every kind of sequence, and the refusal to read several splits as one."""

import gc
import json
import pickle
import weakref

import keras
import numpy as np
import pandas as pd
import pytest
import soundfile

import keras_stream as ks
from keras_stream.storage.split_names import several_splits, split_of
from tests.support.clips import write_video
from tests.support.helpers import image_folder, photo, save_image, stacked
from tests.support.tables import archived, encoded, tar

HERE = {"workers": 0, "verbose": False}
SMALL = {"image_size": 4, **HERE}
SEVERAL = r"different splits.*`splits`"


def flat(value=0, dtype=np.uint8):
    return np.full((8, 8), value, dtype)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def labels(sequence):
    return stacked(sequence, 1).tolist()


def has_labels(sequence):
    return len(sequence[0]) > 1


@pytest.fixture
def animals(tmp_path):
    image_folder(tmp_path / "data/train", {"ant": 2, "cat": 2, "dog": 2})
    image_folder(tmp_path / "data/val", {"cat": 1, "dog": 2})
    image_folder(tmp_path / "data", {"test": 2})
    return tmp_path / "data"


# The rule.


@pytest.mark.parametrize(
    ("split", "names"),
    [
        (
            "train",
            "Training train2017 x_train.npy XTrain.npy trainset train-0-of-2.parquet",
        ),
        ("train", "my_test-train.tfrecord-00000-of-00001 wiki.train.raw split=train"),
        ("val", "val valid validation instances_val2017.json ValData"),
        ("test", "testing seg_test test-dev2017"),
        ("trainval", "trainval.txt train_val.csv"),
        (None, "trains contest latest.csv valve devices values.csv restraint"),
    ],
)
def test_names_of_splits(split, names):
    assert {split_of(name) for name in names.split()} == {split}


def test_classes_that_only_sound_like_splits_open(tmp_path):
    names = ["bullet_train", "bus", "car", "cat", "dog", "test_tube", "train"]
    image_folder(tmp_path, dict.fromkeys(names, 1))
    assert ks.ImageFolderSequence(tmp_path, **SMALL).class_names == names
    assert several_splits(["a", "b", "c", "d", "seg_test", "seg_train"]) == [
        "seg_test",
        "seg_train",
    ]


def test_folders_of_several_splits_are_refused(animals):
    with pytest.raises(ValueError, match=SEVERAL + ".*class_names"):
        ks.ImageFolderSequence(animals, **SMALL)
    with pytest.raises(ValueError, match=SEVERAL):
        ks.ImageFolderSequence(animals, labels=None, **SMALL)
    chosen = ks.ImageFolderSequence(animals, class_names=["train", "val"], **SMALL)
    assert np.bincount(chosen.labels).tolist() == [6, 3]
    assert ks.ImageListSequence(sorted(animals.rglob("*.png")), **SMALL).num_samples == 11


# Folders.


def test_a_perfect_model_scores_1_on_a_set_that_lacks_a_class(tmp_path):
    for split, names in (("train", "abc"), ("valid", "bc")):
        for name in names:
            save_image(tmp_path / split / name / "0.png", flat("abc".index(name)))
    darken = lambda x, y, rng: (x * 0, y)  # noqa: E731
    sets = ks.ImageFolderSequence.splits(tmp_path, augment=darken, **SMALL)
    pixel = keras.layers.Lambda(lambda x: keras.ops.equal(x[:, 0, 0, :1], keras.ops.arange(3)))
    model = keras.Sequential(
        [keras.Input((4, 4, 3), dtype="int32"), pixel, keras.layers.Rescaling(1.0)]
    )
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
    assert model.evaluate(sets["validation"], verbose=0)[1] == 1


@pytest.mark.parametrize("packed", [False, True])
def test_splits_of_class_folders(animals, packed):
    root = archived(animals, "zip") if packed else animals
    sets = ks.ImageFolderSequence.splits(root, label_mode="categorical", **SMALL)
    assert [(name, own.training) for name, own in sets.items()] == [
        ("train", True),
        ("validation", False),
        ("test", False),
    ]
    assert labels(sets["validation"]) == [[0, 1, 0], [0, 0, 1], [0, 0, 1]]
    assert (has_labels(sets["test"]), sets["test"].class_names) == (False, ["ant", "cat", "dog"])


def test_splits_within_classes_and_doubled_folders(tmp_path):
    for name in ("cat", "dog"):
        image_folder(tmp_path / "inside" / name, {"train": 2, "test": 1})
    with pytest.raises(ValueError, match=SEVERAL):
        ks.ImageFolderSequence(tmp_path / "inside", **SMALL)
    image_folder(tmp_path / "twice/seg_train/seg_train", {"cat": 2, "dog": 2})
    image_folder(tmp_path / "twice/seg_test/seg_test", {"cat": 1, "dog": 1})
    for root in ("inside", "twice"):
        sets = ks.ImageFolderSequence.splits(tmp_path / root, **SMALL)
        assert [own.labels.tolist() for own in sets.values()] == [[0, 0, 1, 1], [0, 1]]


def test_like_has_the_options_of_a_view_and_the_users_class(animals, tmp_path):
    class Mine(ks.ImageFolderSequence):
        def __init__(self, shift):
            super().__init__(animals / "train", validation_split=0.5, subset="training", **SMALL)
            self.shift = shift

        def __getitem__(self, index):
            x, *rest = super().__getitem__(index)
            return (x + self.shift, *rest)

    view = Mine(10).with_options(image_size=6, batch_size=2, balance=True, cache=True)
    other = view.like(animals / "val")
    assert (type(other), other.num_samples, other[0][0].shape) == (Mine, 3, (2, 6, 6, 3))
    assert stacked(other)[:, 0, 0, 0].tolist() == [10, 11, 12]
    unlabelled = view.like(animals / "test")
    assert not has_labels(unlabelled)
    assert labels(unlabelled.like(animals / "val")) == [1, 2, 2]
    assert labels(view.like([animals / "test/000.png"], ["dog"])) == [2]
    assert view.like(animals / "test/*.png").num_samples == 2
    image_folder(tmp_path / "wild", {"cat": 1, "fox": 1})
    with pytest.raises(ValueError, match="classes 'fox', which the original"):
        view.like(tmp_path / "wild")
    assert view.like(tmp_path / "wild", labels=None).num_samples == 2


def test_like_keeps_the_depth_of_images(tmp_path):
    save_image(tmp_path / "train/a/0.png", flat(257, np.uint16))
    save_image(tmp_path / "test/a/0.png", flat(1))
    with pytest.raises(ValueError, match='dtype="uint16"'):
        ks.ImageFolderSequence.splits(tmp_path, **SMALL)["test"][0]
    for dtype in ("uint16", "float32"):
        sets = ks.ImageFolderSequence.splits(tmp_path, dtype=dtype, **SMALL)
        with pytest.warns(ks.KerasStreamWarning, match="rescaled"):
            np.testing.assert_array_equal(sets["test"][0][0], sets["train"][0][0], strict=True)
    save_image(tmp_path / "floats/0.tif", flat(0.5, np.float32))
    with pytest.raises(ValueError, match="no range"):
        ks.ImageFolderSequence(tmp_path / "train", **SMALL).like(tmp_path / "floats")


def test_audio_gets_the_rate_and_channels_of_training(tmp_path):
    for split, rate, channels in (("train", 8000, 1), ("test", 16000, 2)):
        (tmp_path / split / "a").mkdir(parents=True)
        soundfile.write(tmp_path / split / "a/0.wav", np.zeros((rate // 10, channels)), rate)
    sets = ks.AudioFolderSequence.splits(tmp_path, **HERE)
    assert sets["test"][0][0].shape == (1, 800, 1)
    with pytest.raises(ValueError, match="mono"):
        ks.AudioFolderSequence(tmp_path / "test", **HERE).like(tmp_path / "train")


def test_text_video_and_array_files(tmp_path):
    for folder in ("train/a", "train/b", "dev/b"):
        write(tmp_path / folder / "0.txt", "hello")
        write_video(tmp_path / folder / "0.mp4")
        np.save(tmp_path / folder / "0.npy", np.zeros(3))
    for kind, options, shape in (
        (ks.TextFolderSequence, {"tokenizer": lambda s: list(s.encode()), "max_length": 2}, (2,)),
        (ks.VideoFolderSequence, {"frames": 2, "image_size": 8}, (2, 8, 8, 3)),
        (ks.ArrayFilesSequence, {"labels": "inferred"}, (3,)),
    ):
        x, y = kind.splits(tmp_path, **options, **HERE)["validation"][0]
        assert (x.shape[1:], y.tolist()) == (shape, [1])
    with pytest.raises(ValueError, match=SEVERAL):
        ks.ArrayFilesSequence(tmp_path / "*/*/*.npy", **HERE)


def test_npz_files_may_lack_their_labels(tmp_path):
    np.savez(tmp_path / "train_0.npz", scan=np.zeros(2), ill=1)
    np.savez(tmp_path / "test_0.npz", scan=np.ones(2), id=7)
    (x,) = ks.ArrayFilesSequence.splits(tmp_path, y="ill", **HERE)["test"][0]
    assert x.tolist() == [[1, 1]]


# Lists.


@pytest.mark.parametrize(
    ("first", "options", "other", "expected"),
    [
        (["a", "b", "c"], {}, ["c"], [2]),
        (["1", "2", "x"], {"label_mode": "int"}, [2], [1]),
        ([0, 1, 2], {"class_names": ["1", "2", "3"]}, [2], [2]),
        ([0, 1, 2], {"label_mode": "categorical"}, [1], [[0, 1, 0]]),
        ([0.5, 1.5, 2.0], {}, ["2"], [2.0]),
        ([10, 20, 30], {}, [0], [0]),
        (["a;b", "c", "a"], {"label_separator": ";"}, ["c"], [[0, 0, 1]]),
        ([["a", "b"], ["c"], ["a"]], {}, [["b"]], [[0, 1, 0]]),
        ([np.arange(n) for n in (1, 2, 3)], {}, [np.arange(2)], [[0, 1]]),
        ([[0.5, 1]] * 3, {}, [[2, 3]], [[2, 3]]),
        (["ab", "c", "d"], {"tokenizer": lambda text: list(text.encode())}, ["a"], [[97]]),
    ],
)
def test_labels_are_of_the_kind_that_the_first_were(tmp_path, first, options, other, expected):
    path = save_image(tmp_path / "0.png", flat())
    original = ks.ImageListSequence([path] * 3, first, **options, **SMALL)
    like = original.like([path], other)
    assert (labels(like), like[0][1].dtype) == (expected, original[0][1].dtype)
    assert like.class_names == original.class_names
    assert not has_labels(original.like([path]))


def test_counts_may_go_beyond_those_of_the_first(tmp_path):
    path = save_image(tmp_path / "0.png", flat())
    like = ks.ImageListSequence([path] * 2, [0, 1], **SMALL).like([path], [5])
    assert (labels(like), like.class_names) == ([5], ["0", "1"])


def test_labels_that_do_not_fit_are_named(tmp_path):
    path = save_image(tmp_path / "0.png", flat())
    for first, other, found in (
        (["a", "b"], ["fox"], "'fox'"),
        (["a", "b"], [5], "to 5"),
        ([10, 30], ["fox"], "'fox'"),
        ({"a": [0, 1], "b": [0, 1]}, {"a": [0]}, "'a', 'b'"),
    ):
        with pytest.raises(ValueError, match=found):
            ks.ImageListSequence([path] * 2, first, **SMALL).like([path], other)


def test_tables_of_files_beside_their_folders(tmp_path):
    for split, value in (("train", 1), ("test", 9)):
        for number in range(2):
            save_image(tmp_path / f"{split}_images/{number}.png", flat(value))
    write(tmp_path / "train.csv", "id,kind,town,age,w\n0,cat,Ash,1.5,2\n1,dog,Elm,2,1\n")
    write(tmp_path / "val.csv", "id,kind,town,age\n1,dog,Elm,2\n")
    write(tmp_path / "test.csv", "id,town,age\n0,Elm,3\n")
    columns = {"path_column": "id", "label_columns": {"kind": "kind"}, "weight_column": "w"}
    inputs = {"input_columns": ["town", "age"], "categorical": "town"}
    sets = ks.ImageListSequence.splits(tmp_path, **columns, **inputs, **SMALL)
    assert sets["validation"][0][1]["kind"].tolist() == [1]
    (x,) = sets["test"][0]
    assert (x["image"].max(), x["town"].tolist(), x["age"].dtype) == (9, [1], np.float32)
    frame = pd.DataFrame({"id": ["1"], "kind": [None], "town": ["Ash"], "age": [1]})
    assert not has_labels(sets["train"].like(frame))
    (tmp_path / "test.csv").unlink()
    assert ks.ImageListSequence.splits(tmp_path, **columns, **SMALL)["test"].num_samples == 2


def test_no_data_is_kept_for_like(tmp_path):
    path, weights = save_image(tmp_path / "0.png", flat()), pd.Series([1.0])
    sequence = ks.ImageListSequence([path], ["a"], sample_weight=weights, **SMALL)
    rows = np.zeros((4, 2))
    other = ks.ArraySequence(rows, workers=0).like(np.ones((1, 2)))
    references = weakref.ref(weights), weakref.ref(rows)
    del weights, rows
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert labels(pickle.loads(pickle.dumps(sequence)).like([path], ["a"])) == [0]
    assert other[0][0].tolist() == [[1, 1]]


# Masks and boxes.


@pytest.mark.parametrize(
    ("images", "masks", "options"),
    [
        ("images/{}/0.png", "masks/{}/0.png", {}),
        ("{}/images/0.png", "{}/masks/0.png", {}),
        ("{}_images/0.png", "{}_labels/0.png", {}),
        ("{}/0.png", "{}/0_mask.png", {"mask_suffix": "_mask"}),
    ],
)
def test_layouts_of_masks(tmp_path, images, masks, options):
    for value, split in enumerate(("train", "val", "test")):
        save_image(tmp_path / images.format(split), flat(value))
        if split != "test":
            save_image(tmp_path / masks.format(split), flat(value + 4))
    sets = ks.SegmentationSequence.splits(tmp_path, ignore_index=5, **options, **SMALL)
    x, y, weights = sets["validation"][0]
    assert (x.max(), y.max(), y.shape, weights.max()) == (1, 5, (1, 4, 4, 1), 0)
    assert [part.max() for part in sets["test"][0]] == [2]


def coco(path, classes):
    boxes = [
        {"id": n, "image_id": 1, "category_id": n, "bbox": [1, 1, 4, 4]}
        for n in range(len(classes))
    ]
    categories = [{"id": n, "name": name} for n, name in enumerate(classes)]
    images = [{"id": 1, "file_name": "0.png"}]
    write(path, json.dumps({"images": images, "annotations": boxes, "categories": categories}))


def voc(path, classes):
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>5</xmax><ymax>5</ymax></bndbox>"
    objects = "".join(f"<object><name>{name}</name>{box}</object>" for name in classes)
    write(path, f"<annotation>{objects}</annotation>")


def yolo(path, classes):
    write(path, "".join(f"{['cat', 'dog'].index(name)} .5 .5 .5 .5\n" for name in classes))


@pytest.mark.parametrize(
    ("images", "boxes", "annotate", "extra"),
    [
        ("{}2017/0.png", "annotations/instances_{}2017.json", coco, "captions"),
        ("{}/0.png", "{}/_annotations.coco.json", coco, None),
        ("elsewhere/{}/0.png", "{}.json", coco, "images"),
        ("{}/0.png", "{}/0.xml", voc, None),
        ("JPEGImages/{}.png", "Annotations/{}.xml", voc, "lists"),
        ("images/{}/0.png", "labels/{}/0.txt", yolo, None),
        ("{}/images/0.png", "{}/labels/0.txt", yolo, None),
        ("images/{}/0.png", "labels/{}/0.txt", yolo, "yaml"),
    ],
)
def test_layouts_of_boxes(tmp_path, images, boxes, annotate, extra):
    for value, (split, classes) in enumerate((("train", ["cat", "dog"]), ("val", ["dog"]))):
        save_image(tmp_path / images.format(split), flat(value))
        annotate(tmp_path / boxes.format(split), classes)
        if extra == "lists":
            write(tmp_path / f"ImageSets/Main/{split}.txt", split)
        if extra == "captions":
            write(tmp_path / f"annotations/captions_{split}2017.json", "{}")
    save_image(tmp_path / images.format("test"), flat(2))
    if extra == "yaml":
        subsets = "".join(f"{split}: images/{split}\n" for split in ("train", "val", "test"))
        write(tmp_path / "data.yaml", subsets + "names: [cat, dog]")
    options = {"images": tmp_path / "elsewhere"} if extra == "images" else {}
    sets = ks.DetectionSequence.splits(tmp_path, **options, **SMALL)
    x, y = sets["validation"][0]
    assert (x.shape, x.max(), y["labels"].tolist()) == ((1, 4, 4, 3), 1, [[1, -1]])
    if extra != "lists":
        assert [part.max() for part in sets["test"][0]] == [2]
    if extra not in ("lists", "yaml"):
        with pytest.raises(ValueError, match=SEVERAL):
            ks.DetectionSequence(tmp_path, **SMALL)


def test_boxes_of_a_new_class_are_refused_and_more_boxes_fit(tmp_path):
    save_image(tmp_path / "photos/0.png", flat())
    for name, classes in (("a", ["cat"]), ("b", ["fox"])):
        coco(tmp_path / f"{name}.json", classes)
    first = ks.DetectionSequence(tmp_path / "a.json", tmp_path / "photos", **SMALL)
    with pytest.raises(ValueError, match="'fox'"):
        first.like(tmp_path / "b.json")
    voc(tmp_path / "more/0.xml", ["cat"] * 3)
    assert first.like(tmp_path / "more")[0][1]["labels"].tolist() == [[0, 0, 0]]
    ks.pack(first, tmp_path / "packed", **HERE)
    x, y = first.like(tmp_path / "packed")[0]
    assert (x.shape, y["labels"].tolist()) == ((1, 4, 4, 3), [[0]])


# Tables and shards.


def test_tables_share_columns_types_codes_and_classes(tmp_path):
    write(tmp_path / "train.csv", "code,town,size,kind\nx1,Ash,1.5,1\n007,Elm,2,b\n")
    write(tmp_path / "val.csv", "more,kind,size,town,code\n0,b,2,Elm,12\n")
    write(tmp_path / "test.csv", "code,town,size\n12,Elm,2\n")
    write(tmp_path / "train_notes.csv", "note\nhello\n")
    for root in (tmp_path, tmp_path / "*.csv"):
        sets = ks.TableSequence.splits(root, y="kind", categorical=["town"], **HERE)
        (first, _), (x, y), (unlabelled,) = (own[0] for own in sets.values())
        for other in (x, unlabelled):
            assert {name: own.tolist() for name, own in other.items()} == {
                "code": ["12"],
                "town": [1],
                "size": [2],
            }
            assert other["size"].dtype == first["size"].dtype
        assert y.tolist() == [1]
    assert sets["test"].vocabularies == {"town": ["Ash", "Elm"]}
    frame = pd.DataFrame({"code": ["a"], "town": ["Ash"], "size": [1], "kind": ["fox"]})
    with pytest.raises(ValueError, match="'fox'"):
        sets["train"].like(frame)
    with pytest.raises(ValueError, match="no column 'size'"):
        sets["train"].like(frame.drop(columns="size"))
    assert not has_labels(sets["train"].like(frame.assign(kind=None)))


def test_a_row_of_floats_takes_fractions_and_empty_columns(tmp_path):
    write(tmp_path / "train.csv", "a,b,c,y\n1,0.5,1,0.5\n")
    write(tmp_path / "test.csv", "a,b,c,y\n1.5,2,,1\n")
    options = {"x": {"row": ["a", "b", "c"]}, "y": "y", "default": {"c": 7}}
    (first, y), (x, other_y) = (
        s[0] for s in ks.TableSequence.splits(tmp_path, **options, **HERE).values()
    )
    assert (x["row"].tolist(), x["row"].dtype) == ([[1.5, 2, 7]], first["row"].dtype)
    assert other_y.dtype == y.dtype


@pytest.mark.parametrize(
    ("first", "names", "expected"),
    [
        (["1", "2", "x", "y"], None, 1),
        ([0, 1, 2], ["1", "2", "3"], 2),
        ([1, 2, 3], ["1", "2", "3"], 1),
    ],
)
def test_an_integer_means_what_it_did_in_the_first_table(first, names, expected):
    frame = pd.DataFrame({"ids": [[1]] + [[1, 2]] * (len(first) - 1), "y": first})
    original = ks.TableSequence(frame, y="y", class_names=names, lengths=True, **HERE)
    x, y = original.like(pd.DataFrame({"ids": [[4]], "y": [2]}))[0]
    assert (x["ids_length"].tolist(), y.tolist()) == ([1], [expected])
    with pytest.raises(ValueError, match="7"):
        original.like(pd.DataFrame({"ids": [[4]], "y": [7]}))


def test_floats_get_the_width_of_the_first_table():
    first = ks.TableSequence(pd.DataFrame({"a": np.float32([1])}), "a", **HERE)
    (x,) = first.like(pd.DataFrame({"a": [0.1]}))[0]
    np.testing.assert_array_equal(x, np.float32([0.1]), strict=True)


def test_a_table_without_a_header_may_lack_its_last_column(tmp_path):
    write(tmp_path / "train.csv", "1,2,cat\n3,4,dog\n")
    write(tmp_path / "val.csv", "1,2,dog\n")
    write(tmp_path / "test.csv", "5,6\n")
    sets = ks.TableSequence.splits(tmp_path, x={"row": [0, 1]}, y=2, **HERE)
    assert (labels(sets["validation"]), has_labels(sets["test"])) == ([1], False)


def test_what_could_be_either_split_is_refused(tmp_path):
    for name in ("train_fold1", "train_fold2", "val_fold1", "val_fold2"):
        write(tmp_path / f"{name}.csv", "a\n1\n")
    with pytest.raises(ValueError, match="Several things"):
        ks.TableSequence.splits(tmp_path, **HERE)
    assert list(ks.TableSequence.splits(tmp_path / "*fold1*", **HERE)) == ["train", "validation"]
    with pytest.raises(FileNotFoundError, match="named as a training set"):
        ks.ImageFolderSequence.splits(tmp_path)


def test_a_dataset_dict_and_its_folders(tmp_path):
    import datasets

    def rows(numbers, names):
        features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=names)}
        image = {"bytes": encoded(photo(), "PNG"), "path": None}
        columns = {"image": [image] * len(numbers), "label": numbers}
        return datasets.Dataset.from_dict(columns, datasets.Features(features))

    hub = datasets.DatasetDict(
        train=rows([0, 1], ["a", "b"]), validation=rows([0], ["b"]), test=rows([-1], ["a", "b"])
    )
    hub.save_to_disk(tmp_path / "saved")
    for split, own in hub.items():
        for number in range(2):
            own.to_parquet(tmp_path / f"repo/data/{split}-0000{number}-of-00002.parquet")
    for root, copies in ((hub, 1), (tmp_path / "saved", 1), (tmp_path / "repo", 2)):
        sets = ks.TableSequence.splits(root, x="image", y="label", **SMALL)
        assert labels(sets["validation"]) == [1] * copies
        assert [part.shape for part in sets["test"][0]] == [(copies, 4, 4, 3)]
        with pytest.raises(ValueError, match=SEVERAL):
            ks.TableSequence(root, **HERE)


def test_webdataset_shards(tmp_path):
    image = {"a.jpg": encoded(photo(), "JPEG")}
    tar(tmp_path / "train-0.tar", {**image, "a.cls": b"0"})
    tar(tmp_path / "train-1.tar", {**image, "a.cls": b"2"})
    tar(tmp_path / "val-0.tar", {**image, "a.cls": b"1"})
    tar(tmp_path / "test-0.tar", image)
    options = {"x": "jpg", "y": "cls", "label_mode": "categorical"}
    sets = ks.WebDatasetSequence.splits(tmp_path, **options, **SMALL)
    assert (sets["train"].num_samples, labels(sets["validation"])) == (2, [[0, 1, 0]])
    assert [part.shape for part in sets["test"][0]] == [(1, 4, 4, 3)]
    with pytest.raises(ValueError, match=SEVERAL):
        ks.WebDatasetSequence(tmp_path / "*.tar", **HERE)


def test_shards_that_were_packed_apart_are_renumbered(animals, tmp_path):
    for split in ("train", "val", "test"):
        ks.pack(animals / split, tmp_path / "shards", prefix=split, shuffle=False, **HERE)
    sets = ks.TFRecordSequence.splits(tmp_path / "shards", x="image", y="label", **SMALL)
    assert labels(sets["validation"]) == sets["validation"].labels.tolist() == [1, 2, 2]
    assert [part.shape for part in sets["test"][0]] == [(2, 4, 4, 3)]
    with pytest.raises(ValueError, match="has 'ant'"):
        ks.TFRecordSequence(tmp_path / "shards/val*", y="label", **HERE).like(
            tmp_path / "shards/train*"
        )


def test_records_keep_their_features_and_lengths(tmp_path):
    train = [{"ids": np.arange(n), "size": np.float32(n), "label": 0} for n in (1, 2)]
    test = [{"ids": np.arange(3), "size": 1, "more": 0}]
    for split, samples in (("train", train), ("test", test)):
        ks.write_tfrecords(samples, tmp_path / "set/1.0.0", prefix=f"set-{split}", verbose=False)
    options = {"y": "label", "lengths": True, "pad_value": {"label": 0}}
    (x,) = ks.TFRecordSequence.splits(tmp_path, **options, **HERE)["test"][0]
    assert (sorted(x), x["size"].dtype) == (["ids", "ids_length", "size"], np.float32)


# Arrays, tokens and windows.


@pytest.mark.parametrize("layout", ["{part}_{split}", "{split}/{part}", "npz", "h5"])
def test_arrays_by_their_names(tmp_path, layout):
    arrays = {("x", "train"): [[1]], ("y", "train"): [2], ("x", "val"): [[3]], ("y", "val"): [4]}
    arrays["x", "test"] = [[5]]
    root = tmp_path / f"all.{layout}" if layout in ("npz", "h5") else tmp_path
    if layout == "npz":
        np.savez(root, **{"_".join(key): rows for key, rows in arrays.items()})
    for (part, split), rows in arrays.items():
        if layout == "h5":
            with pytest.importorskip("h5py").File(root, "a") as file:
                file[f"{split}/{'images' if part == 'x' else 'labels'}"] = rows
        elif layout != "npz":
            (tmp_path / split).mkdir(exist_ok=True)
            np.save(tmp_path / layout.format(part=part, split=split), rows)
    sets = ks.ArraySequence.splits(root, workers=0)
    assert [[part.item() for part in own[0]] for own in sets.values()] == [[1, 2], [3, 4], [5]]


def test_arrays_with_other_names_or_in_a_dict(tmp_path):
    for name in ("train_scan", "train_age", "test_scan"):
        np.save(tmp_path / name, [len(name)])
    with pytest.raises(ValueError, match=r"'age', 'scan'.*`x="):
        ks.ArraySequence.splits(tmp_path)
    assert labels(ks.ArraySequence.splits(tmp_path, y="age", workers=0)["train"]) == [9]
    rows = np.arange(40)
    sets = ks.ArraySequence.splits({"train": (rows, rows), "val": (rows, -rows)}, workers=0)
    assert labels(sets["validation"]) == (-rows).tolist()


def test_tokens(tmp_path):
    for start, split in enumerate(("train", "val")):
        np.arange(start, 9, dtype="uint16").tofile(tmp_path / f"{split}.bin")
        write(tmp_path / f"wiki.{split}.txt", "abcdefg"[start:])
    sets = ks.TokenSequence.splits(tmp_path, sequence_length=4, dtype="uint16", **HERE)
    assert stacked(sets["validation"]).tolist() == [[1, 2, 3, 4]]
    options = {"tokenizer": lambda text: list(text.encode()), "end_token": False}
    sets = ks.TokenSequence.splits(tmp_path, sequence_length=4, **options, **HERE)
    assert stacked(sets["validation"]).tolist() == [list(b"bcde")]
    with pytest.raises(ValueError, match=SEVERAL):
        ks.TokenSequence(tmp_path / "*.bin", 4, "uint16")


def test_windows(tmp_path):
    write(tmp_path / "train.csv", "a,b\n" + "0.5,1.5\n" * 6)
    write(tmp_path / "val.csv", "more,b,a\n0,1,2\n0,3,4\n0,5,6\n")
    write(tmp_path / "test.csv", "a\n1\n2\n")
    options = {"targets": "b", "sequence_length": 2, **HERE}
    sets = ks.WindowSequence.splits(tmp_path, columns=["a"], horizon=[0], start_index=3, **options)
    assert (labels(sets["validation"]), has_labels(sets["test"])) == ([[3], [5]], False)
    first = ks.WindowSequence(tmp_path / "train.csv", horizon=1, **options)
    x, y = first.like(tmp_path / "val.csv")[0]
    assert (x.tolist(), x.dtype, y.tolist()) == ([[[2, 1], [4, 3]]], first[0][0].dtype, [[5]])
    rows = np.arange(6.0)
    arrays = ks.WindowSequence(rows, None, 2, horizon=1, series=[0] * 6, **HERE)
    assert labels(arrays.like(rows + 1, series=[1, 1, 1, 2, 2, 2])) == [[3], [6]]
    with pytest.raises(ValueError, match="needs `series=`"):
        arrays.like(rows)


def test_own_sources_and_joined_sequences(animals):
    first = ks.StreamSequence([(0.5, 1)] * 3, transform=lambda x, y: (x * 2, y), workers=0)
    assert stacked(first.like([(1.0, 0), (2.0, 1)])).tolist() == [2, 4]
    with pytest.raises(ValueError, match="joins others"):
        ks.concat(first, first).like([(1.0, 0)])
    with pytest.raises(ValueError, match="takes no `subset`"):
        ks.ImageFolderSequence.splits(animals, subset="training", validation_split=0.2)


def test_like_reads_on_workers_and_with_mixed_labels(animals):
    mixing = keras.layers.MixUp()
    options = {"image_size": 4, "workers": 1, "batch_augment": mixing, "verbose": False}
    sets = ks.ImageFolderSequence.splits(animals, **options)
    with sets["validation"] as validation, sets["test"] as test:
        assert labels(validation) == [[0, 1, 0], [0, 0, 1], [0, 0, 1]]
        assert stacked(test)[:, 0, 0, 0].tolist() == [0, 1]
