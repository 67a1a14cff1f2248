"""Detection, against pycocotools, Keras's converter, and the pixels themselves."""

import json

import keras
import numpy as np
import pytest
from PIL import Image, ImageOps
from pycocotools.coco import COCO

import keras_stream as ks
from keras_stream.parts import BoxRole
from tests.support import shapes
from tests.support.helpers import ORDERED, as_bytes
from tests.support.shapes import NAMES, coco, scenes
from tests.support.tables import archived, whole

pytestmark = pytest.mark.filterwarnings("ignore:No box in .* has the class ids")
A = ks.augment
SCENES = list(scenes(seed=1))
WRITERS = [shapes.coco, shapes.voc, shapes.yolo, shapes.records]


def detection(*arguments, **options):
    return ks.DetectionSequence(*arguments, **{**ORDERED, "seed": 0, **options})


def listed(seq):
    """The boxes of each image, with their classes."""
    return [
        np.column_stack([boxes, labels])[labels >= 0].round(3).tolist()
        for _, y in seq.with_options(batch_size=1)
        for boxes, labels in zip(y["boxes"], y["labels"], strict=True)
    ]


def expected(images=SCENES):
    return [list(map(list, boxes)) for _, boxes in images]


def check_against_pixels(seq, slack=1.0):
    """Each box is around the pixels of its colour, and each colour has a box."""
    count = 0
    for x, y in seq:
        role = seq._ks_loader.source.parts[1, "boxes"].role.value
        given, (height, width) = y["boxes"], x.shape[1:3]
        if role == "rel_center_xywh":  # Keras 3.12 swaps the height and width of this one.
            given, role = given * np.float32([width, height] * 2), "center_xywh"
        corners = keras.utils.bounding_boxes.convert_format(given, role, "xyxy", height, width)
        assert (y["boxes"][y["labels"] < 0] == 0).all()
        for image, boxes, labels in zip(
            x, keras.ops.convert_to_numpy(corners), y["labels"], strict=True
        ):
            for kind in range(3):
                rows, columns = np.nonzero(image[..., kind] > 127)
                if not (own := boxes[labels == kind]).size:
                    assert not rows.size or min(np.ptp(rows), np.ptp(columns)) < slack
                elif rows.size or (own[0, 2:] - own[0, :2]).min() > slack:
                    seen = columns.min(), rows.min(), columns.max() + 1, rows.max() + 1
                    np.testing.assert_allclose(own[0], seen, atol=slack)
                    count += 1
    assert count


@pytest.mark.parametrize("writer", WRITERS)
def test_each_format_gives_the_boxes(tmp_path, writer):
    path = writer(tmp_path / "set", SCENES)
    assert listed(detection(path, None, None, class_names=NAMES)) == expected()
    inside = archived(tmp_path / "set", "zip") + str(path)[len(str(tmp_path)) :]
    with detection(inside, image_size=(40, 60), workers=1) as seq:
        assert seq.class_names == (sorted(NAMES) if writer is shapes.voc else NAMES)
        y = seq[0][1]
    assert (y["boxes"].shape, y["boxes"].dtype, y["labels"].dtype) == ((6, 3, 4), "f4", "i4")
    assert y["labels"][0].tolist() == [-1] * 3


@pytest.mark.parametrize("role", BoxRole)
def test_each_of_the_formats_of_keras(tmp_path, role):
    augment = A.Chain(A.RandomCrop((30, 50)), A.RandomFlip())
    check_against_pixels(
        detection(coco(tmp_path, SCENES), None, (60, 90), role.value, augment=augment)
    )


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
@pytest.mark.parametrize(
    "options",
    [
        {"image_size": (12, 20)},
        {"image_size": (90, 40), "crop_to_aspect_ratio": True},
        {"image_size": 64, "pad_to_aspect_ratio": True},
        {"shorter_side": 32, "transform": A.CenterCrop(24)},
        {"image_size": None, "augment": A.RandomResizedCrop(32, (0.3, 1))},
        {"image_size": None, "augment": A.Chain(A.Resize(40), A.RandomRotate90())},
        {"image_size": 48, "augment": A.RandomFlip("horizontal_and_vertical")},
        {"image_size": 48, "augment": lambda x, y, rng: A.RandomCrop(20)(x, y, rng)},
    ],
)
def test_boxes_follow_the_pixels(tmp_path, suffix, options):
    check_against_pixels(detection(coco(tmp_path, scenes(12), suffix), **options))


@pytest.mark.backends
@pytest.mark.parametrize("name", ["rel_center_xywh", "yxyx"])
def test_the_layers_of_keras_move_boxes(tmp_path, name):
    seq = detection(coco(tmp_path, SCENES), None, (48, 64), name)
    layers = keras.layers
    for layer in (
        layers.RandomFlip(),
        layers.RandomTranslation(0.4, 0.4, "constant"),
        layers.RandomZoom(0.3, fill_mode="constant"),
        layers.RandomCrop(30, 30),
        layers.Resizing(24, 40),
        layers.RandomContrast(0.1),
    ):
        check_against_pixels(seq.with_options(batch_augment=layer), 1.6)
    with pytest.raises(ValueError, match="MixUp cannot move boxes"):
        seq.with_options(batch_augment=layers.MixUp())[0]
    with pytest.raises(ValueError, match="CutMix mixes samples, but cannot mix the boxes"):
        seq.with_options(batch_augment=A.CutMix())[0]


@pytest.mark.skipif(not hasattr(keras.layers, "Mosaic"), reason="this Keras has no Mosaic")
def test_a_mosaic_has_the_boxes_of_all_its_pieces(tmp_path):
    options = {"image_size": (48, 64), "max_boxes": 12, "batch_augment": keras.layers.Mosaic()}
    x, y = detection(coco(tmp_path, SCENES), **options)[0]
    assert (y["labels"] >= 0).any()
    for image, boxes, classes in zip(x, y["boxes"], y["labels"], strict=True):
        is_covered = np.zeros(image.shape[:2], bool)
        for left, top, right, bottom in boxes[classes >= 0].astype(int):
            assert image[top:bottom, left:right].max() > 50
            is_covered[top:bottom, left:right] = True
        assert is_covered[image.max(axis=-1) > 160].all()


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("drawn_upright", [True, False])
def test_the_declared_size_tells_how_the_boxes_were_drawn(tmp_path, orientation, drawn_upright):
    path = coco(tmp_path, SCENES, ".jpg")
    for file, (pixels, _) in zip(sorted(tmp_path.glob("val/*")), SCENES, strict=True):
        image = Image.fromarray(pixels)
        if drawn_upright:
            image.getexif()[274] = {6: 8, 8: 6}.get(orientation, orientation)
            image = ImageOps.exif_transpose(image)
        (exif := Image.Exif())[274] = orientation
        image.save(file, exif=exif, quality=98, subsampling=0)
    for turns in (True, False):
        check_against_pixels(detection(path, image_size=(40, 56), exif_transpose=turns))


def test_a_function_may_return_lists_or_other_targets(tmp_path):
    def without_the_first(x, y, rng):
        return x, {
            "boxes": y["boxes"][1:].tolist(),
            "labels": [float(label) for label in y["labels"][1:]],
        }

    seq = detection(coco(tmp_path, SCENES), image_size=None, batch_size=1)
    assert listed(seq.with_options(augment=without_the_first)) == [
        boxes[1:] for boxes in expected()
    ]
    check_against_pixels(seq.with_options(transform=lambda x, y: (x, y), augment=A.RandomCrop(30)))
    counting = seq.with_options(transform=lambda x, y: (x, len(y["boxes"])))
    assert [y.item() for _, y in counting] == list(map(len, expected()))


def test_no_step_moves_pixels_after_the_boxes_are_gone(tmp_path):
    seq = detection(coco(tmp_path, SCENES), image_size=32)
    for target in (lambda y: (y["boxes"], y["labels"]), lambda y: y["boxes"].sum(axis=-2)):

        def change(x, y, target=target):
            return x, target(y)

        with pytest.raises(ValueError, match="RandomFlip moves the pixels, but cannot move y"):
            seq.with_options(transform=change, augment=A.RandomFlip())[0]
        whole_batches = seq.with_options(batch_transform=change)
        with pytest.raises(ValueError, match="RandomRotation moves the pixels, but cannot move y"):
            whole_batches.with_options(batch_augment=keras.layers.RandomRotation(0.2))[0]
        brighter = whole_batches.with_options(batch_augment=keras.layers.RandomBrightness(0.2))
        assert as_bytes([brighter[0][1]]) == as_bytes([whole_batches[0][1]])
    counts = seq.with_options(transform=lambda x, y: (x, len(y["boxes"])), augment=A.RandomFlip())
    assert counts[0][1].tolist() == list(map(len, expected()))
    check_against_pixels(seq.with_options(batch_augment=keras.layers.RandomCrop(40, 20)), 1.6)


def test_what_is_wrong_is_told_by_file(tmp_path):
    def spoil(data):
        data["annotations"][0]["bbox"] = [70, -5, 30, 10]
        data["annotations"][-1]["bbox"][2] = 0
        data["images"][2]["width"] = 160

    path = coco(tmp_path, SCENES, edit=spoil)
    with pytest.warns(ks.KerasStreamWarning) as told:
        seq = detection(path, image_size=None, batch_size=1)
    assert "no width" in str(told[0].message) and "a.0005.png" in str(told[0].message)
    assert "outside the image" in str(told[1].message) and "a.0001.png" in str(told[1].message)
    assert seq[1][1]["boxes"][0, 0].tolist() == [70, 0, 80, 5]
    with pytest.raises(ValueError, match=r"a\.0002\.png.*64 x 160, but it is 64 x 80"):
        seq[2]
    path, crowded = coco(tmp_path, SCENES), sum(len(boxes) > 2 for boxes in expected())
    with pytest.raises(ValueError, match=r"more boxes than `max_boxes=2`.*\.png.*max_boxes=3"):
        detection(path, max_boxes=2)
    with pytest.warns(ks.KerasStreamWarning, match=f"Skipped {crowded}"):
        y = whole(detection(path, None, 8, max_boxes=2, on_error="skip"))[1]
    assert y["labels"].shape == (6 - crowded, 2)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda data: data["annotations"][0].update(image_id=99), "images that it does not list"),
        (lambda data: data["annotations"][0].update(category_id=2), "categories that it does not"),
        (lambda data: data["annotations"][0].pop("bbox"), "without a `bbox`"),
        (lambda data: data["annotations"][0].update(bbox=[0, None, 1, 1]), "four finite numbers"),
        (lambda data: data["annotations"][0].update(bbox=[]), r"a\.0001\.png.*four finite numbers"),
        (lambda data: [a.update(bbox=[0.1] * 4) for a in data["annotations"]], "the first pixel"),
        (lambda data: data["images"][0].update(id=-1), "several images with the ids -1"),
        (lambda data: data["images"][0].update(file_name="gone.png"), r"missing.*gone\.png"),
        (lambda data: data.pop("images"), "no COCO file"),
    ],
)
def test_broken_coco_files(tmp_path, edit, message):
    with pytest.raises(ValueError, match=message):
        detection(coco(tmp_path, SCENES, edit=edit))


@pytest.mark.parametrize(
    "row", ["3 .5 .5 .1 .1", "0 50 50 9 9", "0 .5 .5 .1 .1 -.9", "red .5 .5 .1 .1"]
)
def test_broken_yolo_rows(tmp_path, row):
    path = shapes.yolo(tmp_path, SCENES)
    (tmp_path / "labels/train/a.0001.txt").write_text(f"\n{row}\n")
    with pytest.raises(ValueError, match=r"line 2 of .*a\.0001\.txt"):
        detection(path)
    with pytest.raises(FileNotFoundError, match="images/val"):
        detection(path, subset="val")


def test_subsets_and_folders_of_labels(tmp_path):
    shapes.yolo(tmp_path / "yolo", SCENES)
    assert listed(detection(tmp_path / "yolo/labels/train", None, None)) == expected()
    (shapes.voc(tmp_path, SCENES) / "ImageSets/Main").mkdir(parents=True)
    (tmp_path / "ImageSets/Main/val.txt").write_text("a.0004\na.0001\n")
    seq = detection(tmp_path, None, None, subset="val", class_names=NAMES)
    assert listed(seq) == expected([SCENES[4], SCENES[1]])


@pytest.fixture
def yolo_set(tmp_path):
    """The last two of its images are for validation."""
    shapes.yolo(tmp_path / "set", SCENES)
    for kind in ("images", "labels"):
        (val := tmp_path / f"set/{kind}/val").mkdir()
        for path in list(tmp_path.glob(f"set/{kind}/train/a.000[45].*")):
            path.rename(val / path.name)
    return tmp_path / "set"


def test_a_subset_never_gets_the_images_of_another(yolo_set):
    path, images = yolo_set / "data.yaml", yolo_set / "images"
    assert listed(detection(path, images, None)) == expected(SCENES[:4])
    for given in (images, images / "val"):
        assert listed(detection(path, given, None, subset="val")) == expected(SCENES[4:])
    with pytest.raises(ValueError, match="cannot be told which images"):
        detection(path, images / "train", subset="val")
    (yolo_set / "v.txt").write_text("/gone/a.0005.png\n")
    path.write_text(f"Train: images\nValidation: v.txt\ntest: ../gone/images\nnames: {NAMES}")
    assert listed(detection(path, images, None, subset="val")) == expected(SCENES[5:])
    with pytest.raises(FileNotFoundError, match="gone/images"):
        detection(path, subset="test")


def test_a_folder_of_labels_knows_its_set(yolo_set, cli):
    with (yolo_set / "data.yaml").open("a") as file:
        file.write("kpt_shape: [2, 2]\n")
    (yolo_set / "labels/val/a.0004.txt").write_text("1 .5 .5 .5 .5 .1 .1 .2 .2")
    (yolo_set / "labels/val/a.0005.txt").rename(yolo_set / "labels/val/a.0005.png.txt")
    seq = detection(yolo_set / "labels/val", None, 40)
    assert (seq.class_names, listed(seq)[0]) == (NAMES, [[10, 10, 30, 30, 1]])
    assert len(listed(seq)[1]) == len(SCENES[5][1]) > 0
    assert cli("inspect", yolo_set, "--json")["annotations"] == "YOLO"
    with pytest.warns(ks.KerasStreamWarning, match="about the subset 'train'.*For 'val'"):
        ks.pack(yolo_set, yolo_set.parent / "shards", workers=0)


def test_classes_keep_their_numbers_in_a_part_that_lacks_one(tmp_path):
    images = [(SCENES[0][0], [(1, 1, 9, 9, kind)]) for kind in range(3)]
    (shapes.voc(tmp_path, images) / "ImageSets/Main").mkdir(parents=True)
    (tmp_path / "ImageSets/Main/val.txt").write_text("a.0000\n")
    seq = detection(tmp_path, None, None, subset="val")
    assert (seq.class_names, listed(seq)) == (sorted(NAMES), [[[1, 1, 9, 9, 2]]])
    with pytest.warns(ks.KerasStreamWarning, match="class ids 2.*same `class_names`"):
        detection(shapes.records(tmp_path / "records", images[::2]))


def test_the_exports_of_labelling_tools(tmp_path):
    def edit(data):
        data["annotations"][0] |= {"bbox": [20, 25, 40, 10], "attributes": {"rotation": 90}}
        for image in data["images"]:
            image["file_name"] = f"/data/upload/1/{image['file_name']}"

    found = listed(detection(coco(tmp_path / "coco", SCENES, edit=edit), None, None))
    assert found[1][0][:4] == [35, 10, 45, 50] and found[2:] == expected()[2:]
    file = shapes.voc(tmp_path, [(SCENES[1][0], [(20, 25, 60, 35, 0)])]) / "Annotations/a.0000.xml"
    turn = "<attributes><attribute><name>rotation</name><value>90</value></attribute></attributes>"
    file.write_text(file.read_text().replace("</bndbox>", f"</bndbox>{turn}"))
    assert listed(detection(tmp_path, None, None)) == [[[35, 10, 45, 50, 0]]]
    shapes.yolo(tmp_path / "studio", SCENES).unlink()
    notes = {"categories": [{"id": at, "name": name} for at, name in enumerate(NAMES)]}
    (tmp_path / "studio/notes.json").write_text(json.dumps(notes))
    assert listed(detection(tmp_path / "studio", None, None)) == expected()


def test_a_packed_view_is_read_back(tmp_path):
    seq = detection(coco(tmp_path, SCENES), None, 32, "rel_center_xywh", pad_to_aspect_ratio=True)
    shards = ks.pack(seq.subset([4, 2]), tmp_path / "shards", shuffle=False, workers=0)
    packed = detection(shards, None, None)
    assert (packed.class_names, listed(packed)) == (NAMES, expected([SCENES[4], SCENES[2]]))


def test_crowds_and_the_heading_of_roboflow_are_no_objects(tmp_path):
    def edit(data):
        data["annotations"].append({**data["annotations"][0], "iscrowd": 1})
        data["categories"] = [
            category | {"supercategory": "all"} for category in data["categories"]
        ]
        data["categories"].append({"id": 0, "name": "all", "supercategory": "none"})

    seq = detection(coco(tmp_path, SCENES, edit=edit), image_size=None)
    assert (seq.class_names, listed(seq)) == (NAMES, expected())


@pytest.mark.filterwarnings("ignore:.*(no width or height|outside the image)")
def test_public_sets(public_data):
    place = public_data / "detection"
    for path in (place / "roboflow_potholes/_annotations.coco.json", *place.glob("coco*/*/*.json")):
        oracle, seq = COCO(path), detection(path, None, None, "xywh")
        ids = sorted(oracle.cats)
        assert seq.class_names == [oracle.cats[category]["name"] for category in ids]
        for image, found in zip(oracle.imgs, listed(seq), strict=True):
            objects = [found for found in oracle.imgToAnns[image] if not found["iscrowd"]]
            boxes = [[*found["bbox"], ids.index(found["category_id"])] for found in objects]
            np.testing.assert_allclose(found, boxes, atol=0.01)
    potholes = place / "roboflow_potholes"
    polygons = detection(potholes / "data.yaml", potholes / "images")
    boxes = detection(potholes / "_annotations.coco.json")
    for ours, theirs in zip(
        listed(polygons), listed(boxes.subset(np.argsort(boxes.file_paths))), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, atol=1.5)
    assert listed(detection(place / "voc_datumaro", None, None)) == [
        [[1, 2, 3, 4, 0], [4, 5, 6, 7, 1]]
    ]
    assert detection(place / "voc_bccd").class_names == ["Platelets", "RBC", "WBC"]
    darknet = detection(place / "yolo_darknet/obj.data", None, None)
    assert listed(darknet) == [[[0, 2, 4, 4, 2], [3, 3, 5, 6, 4]]]


def test_the_cache_follows_the_annotations(tmp_path, any_workers):
    options = {"image_size": 32, "cache": tmp_path / "cache", **any_workers}
    for shift in (0, 1):
        path = tmp_path / "annotations/instances_val.json"
        if shift:
            path.write_text(path.read_text().replace('"category_id": 1}', '"category_id": 4}'))
        with detection(path if shift else coco(tmp_path, SCENES), **options) as seq:
            assert as_bytes(seq) == as_bytes(seq) == as_bytes(detection(path, image_size=32))


def test_joined_sets_match_their_classes_by_name(tmp_path):
    few = list(scenes(3, most=1))
    first, second = coco(tmp_path / "a", few), shapes.voc(tmp_path / "b", SCENES)
    joined = ks.concat(detection(first, None, 32), detection(second, None, 32), workers=0)
    assert joined.class_names == NAMES
    assert {y["labels"].shape[1] for _, y in joined.with_options(batch_size=1)} == {3}
    check_against_pixels(joined.with_options(augment=A.RandomFlip()))
    with pytest.raises(ValueError, match="form of their boxes"):
        ks.concat(detection(first), detection(second, bounding_box_format="xywh"))


def test_the_preview_draws_boxes(tmp_path):
    seq = detection(
        coco(tmp_path, [(np.zeros((80, 160, 3), "uint8"), [(20, 10, 60, 50, 1)])]), None, None
    )
    sheet = seq.preview(count=1)
    rows, columns = np.nonzero((np.array(sheet.image)[10:170, 10:170] == (255, 25, 25)).all(axis=2))
    assert (columns.min(), rows.min() - 40, columns.max() + 1, rows.max() - 39) == (20, 10, 60, 50)
    assert sheet.labels == ["1 box"]


@pytest.mark.parametrize("writer", WRITERS)
def test_the_command_line(tmp_path, cli, writer):
    path = writer(tmp_path / "set", SCENES)
    seq = eval(cli("inspect", path, "--json")["python"])
    assert (type(seq), seq.num_samples) == (ks.DetectionSequence, 6)
    assert cli("preview", path, "-o", tmp_path / "a.png", "--json")["labels"][0] == "0 boxes"
    assert cli("check", path, "--json")["ok"]
    assert cli("bench", path, "--seconds", 0.01, "--size", 8, "--json")["samples"] == 6
    packed = eval(cli("pack", path, tmp_path / "shards", "--no-shuffle", "--json")["python"])
    assert packed.class_names == seq.class_names
    views = (whole.ordered().with_options(workers=0, image_size=None) for whole in (packed, seq))
    assert listed(next(views)) == listed(next(views))


@pytest.mark.backends
def test_a_small_detector_finds_the_shapes(tmp_path):
    keras.utils.set_random_seed(0)
    path = coco(tmp_path, list(scenes(801, (32, 32), most=1))[1:])
    options = {"augment": A.RandomFlip("horizontal_and_vertical"), "workers": 0}
    train, validation = ks.DetectionSequence(path, None, 16, "rel_xyxy", **options).split(0.1)
    layers, images = keras.layers, keras.Input((16, 16, 3), dtype="uint8")
    x = layers.Dense(128, "relu")(layers.Flatten()(ks.layers.Normalize(scale=1 / 255)(images)))
    boxes, labels = (layers.Reshape((1, n))(layers.Dense(n)(x)) for n in (4, 3))
    model = keras.Model(images, {"boxes": boxes, "labels": labels})
    losses = {"boxes": "mae", "labels": keras.losses.SparseCategoricalCrossentropy(True)}
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.003, 690)), losses)
    model.fit(train, epochs=30, verbose=0)
    found, truth = model.predict(validation, verbose=0), whole(validation)[1]
    assert (found["labels"].argmax(-1) == truth["labels"]).mean() > 0.95
    overlaps = keras.utils.bounding_boxes.compute_iou(
        found["boxes"] * 16, truth["boxes"] * 16, "xyxy"
    )
    assert (keras.ops.convert_to_numpy(overlaps) > 0.5).mean() > 0.9
