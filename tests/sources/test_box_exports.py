"""What labelling tools and converters write: no object vanishes or changes its class."""

import json

import numpy as np
import pytest
from PIL import Image, ImageOps

import keras_stream as ks
from tests.support.caps import capped
from tests.support.helpers import ORDERED
from tests.support.tables import archived

BOX, ROW = [40, 15, 60, 35], ".5 .5 .2 .4"
CORNERS = "<bndbox><xmin>40</xmin><ymin>15</ymin><xmax>60</xmax><ymax>35</ymax></bndbox>"


def write(root, files):
    """`None` stands for a picture that is 100 wide and 50 high."""
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if content is None:
            Image.new("RGB", (100, 50)).save(path)
        else:
            text = content if isinstance(content, str | bytes) else json.dumps(content)
            path.write_bytes(text.encode() if isinstance(text, str) else text)
    return root


def detection(path, **options):
    return ks.DetectionSequence(path, **ORDERED | {"image_size": None, "batch_size": 1} | options)


def objects(seq):
    return [
        [
            (seq.class_names[label], box)
            for label, box in zip(y["labels"][0], y["boxes"][0].round().tolist(), strict=True)
            if label >= 0
        ]
        for _, y in seq
    ]


def read(path, **options):
    return objects(detection(path, **options))


def xml(inside=f"<object><name>car</name>{CORNERS}</object>"):
    return f"<annotation>{inside}</annotation>"


def coco(*annotations, **others):
    usual = {"image_id": 1, "category_id": 1, "bbox": [40, 15, 20, 20]}
    return {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 100, "height": 50}],
        "categories": [{"id": 1, "name": "car"}],
        "annotations": [usual | annotation for annotation in annotations],
    } | others


def yolo(root, rows, description="names: [car]"):
    files = {"images/train/a.jpg": None, "labels/train/a.txt": "\n".join(rows)}
    return write(root, files | {"set.yml": f"train: images/train\n{description}"})


FOUND = {"label": 1, "bounding_box": [0.4, 0.3, 0.2, 0.4], "confidence": 0.9}
FIFTYONE = {
    "COCO": {"data/a.jpg": None, "labels.json": coco({"iscrowd": 0})},
    "Pascal VOC": {"data/a.jpg": None, "labels/a.xml": xml()},
    "YOLO 4": {
        "data/a.jpg": None,
        "data/a.txt": f"1 {ROW} 0.9",
        "obj.names": "bus\ncar",
        "images.txt": "data/a.jpg",
    },
    "YOLO 5": {
        "images/val/a.jpg": None,
        "labels/val/a.txt": f"1 {ROW}",
        "dataset.yaml": "names:\n  0: bus\n  1: car\npath: /gone/set\nval: ./images/val/\n",
    },
    "FiftyOne": {
        "data/a.jpg": None,
        "labels.json": {"classes": ["bus", "car"], "labels": {"a": [FOUND]}},
    },
}


@pytest.mark.parametrize("kind", FIFTYONE)
def test_the_layouts_of_fiftyone(tmp_path, cli, kind):
    root = write(tmp_path / "set", FIFTYONE[kind])
    assert read(root) == read(f"{archived(root, 'zip')}/set") == [[("car", BOX)]]
    assert cli("inspect", root, "--json")["annotations"] == kind.rstrip(" 45")


def test_fiftyone_with_named_labels_and_splits(tmp_path):
    crowd = FOUND | {"label": "bus", "attributes": {"iscrowd": 1}}
    labels = {"a.1": [FOUND | {"label": "car"}, crowd], "in/b": None}
    for split in ("train", "validation"):
        files = {"data/a.1.jpg": None, "data/in/b.png": None}
        write(tmp_path / split, files | {"labels.json": {"classes": None, "labels": labels}})
    sets = ks.DetectionSequence.splits(tmp_path, image_size=None, batch_size=1, workers=0)
    assert objects(sets["validation"]) == [[("car", BOX)], []]
    write(tmp_path, {"train/labels.json": {"classes": ["bus"], "labels": {"a.1": [FOUND]}}})
    with pytest.raises(ValueError, match="label 1 is none of the `classes`"):
        read(tmp_path / "train")


@pytest.mark.parametrize("ids", [{"vest": 2, "car": 0, "head": 1}, {"vest": 7, "car": 3}])
def test_label_studio_has_its_numbers_in_its_notes(tmp_path, ids):
    notes = {"categories": [{"id": number, "name": name} for name, number in ids.items()]}
    files = {"images/a.jpg": None, "labels/a.txt": f"{ids['car']} {ROW}", "notes.json": notes}
    seq = detection(write(tmp_path, files | {"classes.txt": "\n".join(ids)}))
    assert (seq.class_names, objects(seq)) == (sorted(ids, key=ids.get), [[("car", BOX)]])


@pytest.mark.parametrize(
    ("description", "files", "names"),
    [
        ("nc: 4\ntest: null", {}, ["0", "1", "2", "3"]),
        ("nc: 3", {"classes.txt": "a\nb\nc"}, ["a", "b", "c"]),
        ("names: list.txt", {"list.txt": "a\n\nc\nd\n\n"}, ["a", "1", "c", "d"]),
        ("names: list.txt", {"list.txt": "a\r\r\nb\r\r\nc\r\r\n"}, ["a", "b", "c"]),
        ("names: {2: c, 0: a}", {"hyp.yaml": "lr: 1"}, ["a", "1", "c"]),
        ("names: [a, b, a]", {}, ["a (0)", "b", "a (2)"]),
    ],
)
def test_the_classes_of_a_yolo_set(tmp_path, description, files, names):
    write(yolo(tmp_path, [f"2 {ROW}"], description), files)
    for path in ("set.yml", "labels/train"):
        seq = detection(tmp_path / path)
        assert (seq.class_names, objects(seq)) == (names, [[(names[2], BOX)]])


def test_descriptions_that_disagree_are_not_chosen_among(tmp_path):
    write(yolo(tmp_path, [f"0 {ROW}"]), {"other.yaml": "train: more\nnames: [bus]"})
    assert read(tmp_path / "labels/train") == [[("car", BOX)]]
    write(tmp_path, {"other.yaml": "train: images/train\nnames: [bus]"})
    with pytest.raises(ValueError, match=r"different classes.*`annotations`"):
        read(tmp_path / "labels/train")


FACE = ".45 .4 .55 .4 .5 .5 .46 .6 .54 .6"
RECTANGLE = ".4 .3 .6 .3 .6 .7 .4 .7"


@pytest.mark.parametrize(
    "rows",
    [
        [f"{ROW} .9", f"{ROW} 17", ROW],
        [f"{ROW} .9 1", f"{ROW} .8 2"],
        [f"{ROW} {FACE}", ROW + " -1.0" * 10],
        [f"{ROW} .9 1"] * 10,
        [f"{ROW} {FACE}"] * 10,
        [f"{ROW} .45 .4 1 0 0 0"],
        [f"{ROW} .45 .4 2.0"],
        [RECTANGLE] * 10,
        [RECTANGLE, f"{RECTANGLE} .5 .5", f"{RECTANGLE} 3", ROW],
        [f"{RECTANGLE} .9", ".4 .3 .6 .3 .5 .7 .8"],
    ],
)
def test_what_follows_a_box_or_a_polygon_is_passed_over(tmp_path, rows):
    assert read(yolo(tmp_path, [f"0 {row}" for row in rows])) == [[("car", BOX)] * len(rows)]


def test_random_polygons_are_never_taken_for_boxes_with_points(tmp_path):
    rng = np.random.default_rng(0)
    for corners in (3, 4, 5, 7, 20):
        angles = np.sort(rng.uniform(0, 2 * np.pi, (12, corners)))
        points = rng.normal(0.5, 0.03, (12, 1, 2)) + 0.2 * np.dstack(
            [np.cos(angles), np.sin(angles)]
        )
        seq = detection(yolo(tmp_path, [f"0 {' '.join(map(str, it.flat))}" for it in points]))
        around = np.hstack([points.min(axis=1), points.max(axis=1)]) * [100, 50, 100, 50]
        np.testing.assert_allclose(seq[0][1]["boxes"][0], around, atol=1e-3)


@pytest.mark.parametrize(
    ("row", "description", "message"),
    [
        (f"{ROW} {FACE}", "", r"kpt_shape: \[5, 2\]"),
        (f"{ROW} .9 1", "", "may be polygons"),
        (RECTANGLE, "kpt_shape: [5, 2]", "expected 10 numbers after the box"),
        (f"1 {ROW}", "", "a whole number between them"),
        (f"{ROW} 1.57", "", "no confidence"),
        (".4 .3 nan .3 .6 .7", "", "found nan"),
    ],
)
def test_rows_that_may_mean_something_else_are_refused(tmp_path, row, description, message):
    with pytest.raises(ValueError, match=message):
        read(yolo(tmp_path, [f"0 {row}"], description))


@pytest.mark.parametrize("listed", [False, True])
def test_misnamed_label_files(tmp_path, listed):
    images = {f"images/train/{name}.jpg": None for name in "abcde"}
    labels = {f"labels/train/{name}": f"0 {ROW}" for name in ("b.jpg.txt", "C.txt", "d.TXT")}
    write(yolo(tmp_path, [f"0 {ROW}"]), images | labels | {"labels/train/README.txt": "Cars"})
    if listed:  # The last image is of another subset.
        write(tmp_path, {"set.yml": "train: list.txt\nnames: [car]", "list.txt": "\n".join(images)})
        write(tmp_path, {"images/train/z.jpg": None, "labels/train/z.txt": f"0 {ROW}"})
    assert read(tmp_path) == [[("car", BOX)]] * 4 + [[]]
    write(tmp_path, {"labels/train/e (1).txt": f"0 {ROW}"})
    with pytest.raises(ValueError, match=r"e\.jpg.*e \(1\)\.txt.*on_error"):
        read(tmp_path)
    write(tmp_path, {"labels/train/e.txt": ""})
    with pytest.warns(ks.KerasStreamWarning, match="have no image"):
        assert len(read(tmp_path)) == 5


def test_labels_in_a_misnamed_folder_make_no_backgrounds(tmp_path):
    files = {"images/train/day/b.jpg": None, "labels/train/days/b.txt": f"0 {ROW}"}
    with pytest.raises(ValueError, match=r"days.b\.txt"):
        read(write(yolo(tmp_path, [f"0 {ROW}"]), files))


def test_masks_of_cvat_are_objects_and_crowds_are_not(tmp_path):
    crowd = {"iscrowd": 1, "segmentation": {"counts": [5000], "size": [50, 100]}}
    brushed = crowd | {"attributes": {"occluded": False}}
    outlined = {"bbox": [0, 0, 0, 0], "segmentation": [[40, 15, 60, 15, 50, 35]]}
    write(tmp_path, {"a.jpg": None, "set.json": coco(crowd, brushed, outlined)})
    assert read(tmp_path) == [[("car", BOX)] * 2]
    with pytest.raises(ValueError, match="all its annotations as crowds"):
        read(write(tmp_path, {"set.json": coco(crowd)}))


def test_swapped_corners_are_put_in_order(tmp_path):
    swapped = xml().replace(">40<", ">x<").replace(">60<", ">40<").replace(">x<", ">60<")
    for name, content in (("a.xml", swapped), ("a.json", coco({"bbox": [60, 35, -20, -20]}))):
        with pytest.warns(ks.KerasStreamWarning, match="swapped corners of 1 box"):
            assert read(write(tmp_path / name[2:], {"a.jpg": None, name: content})) == [
                [("car", BOX)]
            ]


def test_voc_objects_at_any_depth(tmp_path):
    def thing(name, inside="", tag="object"):
        return f"<{tag}><name>{name}</name>{inside}{CORNERS}</{tag}>"

    nested = thing("a", thing("hand", tag="part") + thing("b"))
    others = thing("c", CORNERS) + thing("gone", "<deleted>1</deleted>")
    content = xml(f"{nested}<objects>{others}</objects><object>{thing('d', tag='item')}</object>")
    write(tmp_path, {"JPEGImages/in/a.jpg": None, "Annotations/in/a.xml": content})
    assert read(tmp_path) == [[(name, BOX) for name in "abccd"]]


@pytest.mark.parametrize(
    ("declared", "actual"),
    [
        *(("gb2312", "gbk"), ("Shift_JIS", "sjis"), ("utf8", "utf-8"), ("UTF-16", "utf-16")),
        *(("utf-16", "utf-8"), ("UTF-8", "utf-8-sig")),
    ],
)
def test_voc_encodings(tmp_path, declared, actual):
    text = f'<?xml version="1.0" encoding="{declared}"?>{xml().replace("car", "車")}'
    assert read(write(tmp_path, {"a.jpg": None, "a.xml": text.encode(actual)})) == [[("車", BOX)]]


def test_only_the_classes_of_a_voc_file_must_be_in_its_encoding(tmp_path):
    text = xml().replace("<object>", "<path>桌面</path><object>")
    assert read(write(tmp_path, {"a.jpg": None, "a.xml": text.encode("gbk")})) == [[("car", BOX)]]
    with pytest.raises(ValueError, match="not in the encoding"):
        read(write(tmp_path, {"a.xml": text.replace("car", "桌").encode("gbk")}))


def test_voc_lists_with_flags_and_paths(tmp_path):
    for stem in ("a", "b", "b 1", "c", "d"):
        write(tmp_path, {f"JPEGImages/{stem}.png": None, f"Annotations/{stem}.xml": xml()})
    write(tmp_path, {"ImageSets/Main/car_val.txt": "d  1\nb 1\nc.png -1\nJPEGImages\\a.png 0"})
    paths = detection(tmp_path, subset="car_val").file_paths
    assert [path.rpartition("/")[2] for path in paths] == ["d.png", "b 1.png", "c.png", "a.png"]


# EXIF turns.


def photos(root, orientations, upright, shape=(16, 32), declares_stored=False, **others):
    """A COCO set with a box around the one bright spot of each photo."""
    pixels = np.zeros(shape, "uint8")
    pixels[:8, 8:16] = 255
    pixels[:, 12:] = 0
    data = coco(images=[], **others)
    for at, orientation in enumerate(orientations):
        (exif := Image.Exif())[274] = orientation
        Image.fromarray(pixels).save(root / f"{at}.jpg", exif=exif, quality=100)
        with Image.open(root / f"{at}.jpg") as stored:
            shown = ImageOps.exif_transpose(stored) if upright else stored
            left, top, right, bottom = shown.point(lambda value: 255 * (value > 127)).getbbox()
            width, height = (stored if declares_stored else shown).size
        data["images"].append(
            {"id": at, "file_name": f"{at}.jpg", "width": width, "height": height}
        )
        box = [left, top, right - left, bottom - top]
        data["annotations"].append({"image_id": at, "category_id": 1, "bbox": box})
    return write(root, {"set.json": data}) / "set.json"


def check_spots(seq):
    for x, y in seq:
        spot = Image.fromarray(x[0, ..., 0] > 127).getbbox()
        np.testing.assert_allclose(y["boxes"][0], [spot], atol=0.01)


@pytest.mark.parametrize("upright", [True, False])
@pytest.mark.parametrize("turns", [{}, {"exif_transpose": True}, {"exif_transpose": False}])
def test_quarter_turns_tell_how_all_photos_were_labelled(tmp_path, upright, turns):
    check_spots(detection(photos(tmp_path, range(1, 9), upright), **turns))


@pytest.mark.parametrize("upright", [True, False])
@pytest.mark.parametrize("orientation", range(2, 9))
def test_a_turn_that_keeps_the_size_must_be_declared(tmp_path, upright, orientation):
    path = photos(tmp_path, [orientation], upright, (16, 16))
    undecided = detection(path, cache=tmp_path / "cache")
    seq = detection(path, exif_transpose=upright, cache=tmp_path / "cache")
    for view in (seq, seq.like(path), undecided.with_options(exif_transpose=upright)):
        check_spots(view)
    with pytest.raises(ValueError, match=r"exif_transpose=True.*exif_transpose=False"):
        undecided[0]


@pytest.mark.parametrize("upright", [True, False])
def test_shards_know_how_their_photos_were_labelled(tmp_path, upright):
    seq = detection(photos(tmp_path, [2, 3, 4], upright), exif_transpose=upright)
    check_spots(detection(ks.pack(seq, tmp_path / "shards", workers=0)))


@pytest.mark.parametrize("turns", [{}, {"exif_transpose": False}])
def test_label_studio_draws_upright_and_declares_the_stored_size(tmp_path, turns):
    info = {"contributor": "Label Studio"}
    check_spots(detection(photos(tmp_path, range(1, 9), True, (16, 32), True, info=info), **turns))
    data = json.loads((path := tmp_path / "set.json").read_text())
    for annotation in data["annotations"][4:]:  # Polygons are shares of the stored 32 x 16.
        annotation["bbox"] = (annotation["bbox"] * np.array([2, 0.5, 2, 0.5])).tolist()
        annotation["segmentation"] = [[0, 0, 1, 1, 0, 1]]
    path.write_text(json.dumps(data))
    check_spots(detection(path, **turns))


def test_a_large_file_gives_the_same_from_its_index(tmp_path):
    path = photos(tmp_path, [3, 6], True, (16, 32), True, info={"contributor": "Label Studio"})
    path.write_text(path.read_text() + " " * (4 << 20))
    for _ in range(2):
        check_spots(detection(path))


# Limits.

ALIASES = "n0: &n0 [x]\n" + "".join(f"n{n + 1}: &n{n + 1} [{f'*n{n}, ' * 9}]\n" for n in range(12))
ENTITIES = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 9}">' for n in range(12))
PAST_LIMITS = [
    *(("a.yaml", f"{ALIASES}{key}: *n12", "aliases") for key in ("path", "train", "names", "nc")),
    ("a.yaml", f"a: &a {'x' * 10_000}\npath: [{'*a, ' * 1000}]", "limit of 4 MiB"),
    ("a.yaml", "#" * 5_000_000, "limit of 4 MiB"),
    ("a.yaml", "names: " + "[" * 100_000, "limit of 32 levels"),
    ("a.yaml", "- " * 2000, "nested too deeply"),
    ("a.yaml", "train: .\nnc: 9999999999", "limit of 1,048,576"),
    ("a.yaml", "train: .\nnames: {9999999999: a}", "limit of 1,048,576"),
    ("a.data", "train = .\nclasses = 9999999999", "limit of 1,048,576"),
    ("a.json", '{"images":' + "[" * 1_000_000, "nested too deeply"),
    ("a.xml", f'<!DOCTYPE a [<!ENTITY e0 "x">{ENTITIES}]>{xml("&e12;")}', "entities"),
    ("a.xml", xml("<object>" * 20_000 + "</object>" * 20_000), "limit of 32 levels"),
    ("a.xml", xml("<size><width>1e12</width></size>"), "no image has the size"),
]


@pytest.mark.parametrize("case", range(len(PAST_LIMITS)))
def test_input_past_a_limit_is_refused_by_name(tmp_path, case):
    name, content, message = PAST_LIMITS[case]
    write(tmp_path, {"a.jpg": None, name: content})
    opening = ks.DetectionSequence
    with capped(), pytest.raises(ks.KerasStreamError, match=f"{name}.*{message}"):
        opening(tmp_path, **ORDERED)


def test_the_turned_boxes_of_rolabelimg(tmp_path):
    turned = "<robndbox><cx>50</cx><cy>25</cy><w>10</w><h>30</h><angle>1.570796</angle></robndbox>"
    inside = "".join(f"<object><name>car</name>{it}</object>" for it in (turned, turned + CORNERS))
    write(tmp_path, {"a.jpg": None, "a.xml": xml(inside)})
    assert read(tmp_path) == [[("car", [35, 20, 65, 30]), ("car", BOX)]]
