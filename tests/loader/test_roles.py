"""`roles`, and lists of steps. The oracle is where a bright dot lies in the delivered pixels."""

import io

import keras
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import keras_stream as ks
from tests.support.helpers import save_image
from tests.support.tables import tar

A = ks.augment
SIZES = [(203, 305), (260, 170), (121, 121), (64, 64), (333, 271), (97, 150)]
POINTS = [
    (int(width * 0.42) + at, int(height * 0.57) - at) for at, (height, width) in enumerate(SIZES)
]
BOXES = [(x - 8, y - 8, x + 9, y + 9) for x, y in POINTS]
QUIET = {"workers": 0, "shuffle": False, "verbose": False}
RESIZINGS = [
    {"image_size": (64, 64), "antialias": True},
    {"image_size": (32, 48), "crop_to_aspect_ratio": True, "antialias": True},
    {"image_size": (48, 32), "pad_to_aspect_ratio": True, "antialias": True},
    {"shorter_side": 30, "batch_size": 1, "antialias": True},
]


def dotted(size, point):
    pixels = np.zeros((*size, 3), np.uint8)
    pixels[point[1] - 8 : point[1] + 9, point[0] - 8 : point[0] + 9] = 255
    return pixels


def dot_in(image):
    weights = np.where(image[..., 0] > 12, image[..., 0], 0).astype(float)
    rows, columns = np.indices(weights.shape)
    return np.array([(weights * columns).sum(), (weights * rows).sum()]) / weights.sum()


def assert_on_dots(seq, centre=lambda y: y, count=None, atol=0.3):
    seen = 0
    for x, y in seq:
        for image, place in zip(x, centre(y).reshape(-1, 2), strict=True):
            np.testing.assert_allclose(place, dot_in(image), atol=atol)
            seen += 1
    assert seen == (count or len(SIZES))


def middle(boxes):
    return (boxes[..., :2] + boxes[..., 2:]) / 2 - 0.5


@pytest.fixture
def files(tmp_path):
    paths = [tmp_path / f"{at}.jpg" for at in range(len(SIZES))]
    for path, size, point in zip(paths, SIZES, POINTS, strict=True):
        save_image(path, dotted(size, point), quality=98)
    return paths


@pytest.fixture
def table(files, tmp_path):
    frame = pd.DataFrame(np.hstack([POINTS, BOXES]), columns=["x", "y", "x1", "y1", "x2", "y2"])
    frame.assign(file=[path.name for path in files]).to_csv(tmp_path / "a.csv", index=False)
    return tmp_path / "a.csv"


def listed(files, **options):
    options = QUIET | {"roles": {"y": "keypoints"}} | options
    return ks.ImageListSequence(files, np.array(POINTS), **options)


def samples(y):
    return [(dotted((40, 50), (20, 14)), y)] * 4


def test_lists_run_in_order_and_refuse_what_belongs_elsewhere():
    steps = [A.Resize(8), lambda x, y: (x, y + 1)]
    seq = ks.StreamSequence(samples(1), transform=steps, workers=0)
    x, y = seq.with_options(augment=[lambda x, y, rng: (x, y * 3), [lambda x, y: (x, y + 1)]])[0]
    assert (x.shape, y.tolist()) == ((4, 8, 8, 3), [7] * 4)
    assert seq.with_options(transform=[])[0][0].shape == (4, 40, 50, 3)
    for options, message in [
        ({"transform": [A.Resize(8), A.RandomFlip()]}, "pass it as `augment`"),
        ({"transform": [lambda x, y, rng: (x, y)]}, r"fn\(x, y\)"),
        ({"augment": [A.RandomFlip(), A.MixUp(0.2)]}, "batch_augment"),
        ({"augment": A.MixUp(0.2)}, "batch_augment"),
        ({"augment": [keras.layers.RandomFlip()]}, "batch_augment"),
        ({"augment": [A.RandomFlip]}, "not its class"),
    ]:
        with pytest.raises(TypeError, match=message):
            seq.with_options(**options)


SHIFT = 0


def shifted(x, y):
    return x, y + SHIFT


def test_workers_take_up_a_global_that_a_listed_function_reads(monkeypatch):
    with ks.StreamSequence(samples(1), transform=[A.Resize(8), shifted], workers=1) as seq:
        assert [y[0] for _, y in seq] == [1]
        monkeypatch.setitem(globals(), "SHIFT", 5)
        assert [y[0] for _, y in seq] == [6]


@pytest.mark.parametrize("resizing", RESIZINGS)
@pytest.mark.parametrize("reduced", [True, False])
def test_columns_follow_resizing_also_from_the_cache(table, resizing, reduced):
    seq = ks.ImageListSequence.from_table(
        table,
        "file",
        {"nose": ["x", "y"], "box": ["x1", "y1", "x2", "y2"]},
        roles={"nose": "keypoints", "box": "boxes"},
        cache=True,
        reduced_decode=reduced,
        **QUIET | resizing,
    )
    assert_on_dots(seq, lambda y: y["nose"])
    assert_on_dots(seq, lambda y: middle(y["box"]))
    assert_on_dots(seq.with_options(augment=A.RandomFlip(), shuffle=True), lambda y: y["nose"])
    assert seq[0][1]["nose"].dtype == np.float32


@pytest.mark.parametrize("orientation", range(2, 9))
def test_points_of_the_upright_photo_follow_reduced_decoding(tmp_path, orientation):
    undo = {2: 0, 3: 3, 4: 1, 5: 5, 6: 2, 7: 6, 8: 4}[orientation]
    exif = Image.Exif()
    exif[274] = orientation
    upright = Image.fromarray(dotted((161, 201), (150, 40)))
    upright.transpose(Image.Transpose(undo)).save(tmp_path / "a.jpg", exif=exif, quality=98)
    options = QUIET | {"image_size": (40, 50), "roles": {"y": "keypoints"}}
    seq = ks.ImageListSequence([tmp_path / "a.jpg"], np.array([[150, 40]]), **options)
    assert_on_dots(seq, count=1, atol=0.15)


def test_views_joins_zips_and_other_data_follow(files):
    plain = listed(files, image_size=64, roles=None, cache=True, antialias=True)
    assert plain[0][1].tolist() == np.array(POINTS).tolist()
    with plain.with_options(roles={"y": "keypoints"}, workers=1) as seq:
        assert_on_dots(seq)
        assert_on_dots(seq.with_options(image_size=40))
        assert seq.with_options(roles=None, workers=0)[0][1].tolist() == np.array(POINTS).tolist()
        assert_on_dots(
            seq.like(files[:2], labels=np.array(POINTS[:2])).with_options(workers=0), count=2
        )
        assert len(seq.like(files).with_options(workers=0)[0]) == 1
        with pytest.raises(ValueError, match="differ in `roles`"):
            ks.concat(plain, seq)
    halves = plain.subset([0, 1]), plain.subset([2, 3, 4, 5])
    joined = ks.concat(*halves, roles={"y": "keypoints"}, shuffle=True, augment=A.RandomFlip())
    for view in joined.ordered(), joined.ordered(), joined, joined.with_options(image_size=40):
        assert_on_dots(view)
    zipped = ks.ZipSequence(plain, plain, roles={"y": "keypoints"}, transform=lambda x, _: x[1])
    assert_on_dots(zipped)


@pytest.mark.parametrize("container", ["parquet", "tar", "tfrecord"])
def test_rows_follow_resizing(files, tmp_path, container):
    rows = [
        {"jpg": path.read_bytes(), "npy": np.int64(point)}
        for path, point in zip(files, POINTS, strict=True)
    ]
    path, kind = tmp_path / f"a.{container}", ks.TableSequence
    if container == "parquet":
        pd.DataFrame(rows).to_parquet(path)
    elif container == "tfrecord":
        kind = ks.TFRecordSequence
        with ks.TFRecordWriter(path) as writer:
            for row in rows:
                writer.write(row)
    else:
        kind = ks.WebDatasetSequence
        members = {}
        for at, row in enumerate(rows):
            np.save(array := io.BytesIO(), row["npy"])
            members |= {f"{at}.jpg": row["jpg"], f"{at}.npy": array.getvalue()}
        tar(path, members)
    options = QUIET | RESIZINGS[1] | {"cache": True}
    assert kind(path, "jpg", "npy", **options)[0][1].tolist() == np.array(POINTS).tolist()
    seq = kind(path, "jpg", "npy", roles={"npy": "keypoints"}, **options)
    for view in seq, seq, seq.with_options(image_size=40), seq.like(path):
        assert_on_dots(view)


def test_keypoints_follow_the_frames_of_a_video(tmp_path):
    av = pytest.importorskip("av")
    with av.open(str(tmp_path / "a.mp4"), "w") as video:
        stream = video.add_stream("mpeg4", rate=5, width=96, height=64, bit_rate=10**6)
        for _ in range(3):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(dotted((64, 96), (70, 20)))))
        video.mux(stream.encode())
    options = QUIET | {"frames": 2, "image_size": 32, "roles": {"y": "keypoints"}}
    x, y = ks.VideoListSequence([tmp_path / "a.mp4"], np.array([[70, 20]]), **options)[0]
    np.testing.assert_allclose(y[0], dot_in(x[0, 1]), atol=0.4)


def test_lists_of_varying_length_are_padded_and_not_moved_there(files):
    labels = [[list(point)] * (1 + at % 3) for at, point in enumerate(POINTS)]
    options = QUIET | RESIZINGS[2] | {"roles": {"y": "keypoints"}, "cache": True}
    seq = ks.ImageListSequence(files, labels, **options)
    for _ in range(2):
        assert_on_dots(seq, lambda y: y[:, 0])
        assert not seq[0][1][0, 1:].any()


@pytest.mark.parametrize("is_listed", [True, False])
def test_padded_boxes_count_in_no_score(files, is_listed):
    labels = [np.float32([[4, 4, 6, 6]] * (1 + at % 3)) for at in range(len(files))]
    options = {"workers": 0, "roles": {"y": "boxes"}}
    if is_listed:
        seq = ks.ImageListSequence(files[3:4] * 6, labels, image_size=64, verbose=False, **options)
    else:
        seq = ks.StreamSequence([(np.zeros((64, 64, 3)), boxes) for boxes in labels], **options)
    fives = keras.layers.Lambda(lambda x: keras.ops.ones_like(x[:, :3, :4, 0]) * 5)
    model = keras.Sequential([keras.Input((64, 64, 3)), fives])
    model.compile(loss="mae")
    assert model.evaluate(seq, verbose=0) == pytest.approx(1)


def test_a_box_that_decoding_cuts_away_takes_its_class_along(files):
    labels = {"boxes": [[[0, 0, 9, 9], [140, 90, 160, 110]]], "kinds": [np.int32([3, 4])]}
    options = QUIET | {"image_size": 32, "crop_to_aspect_ratio": True, "cache": True}
    modes = {"boxes": "float", "kinds": "sequence"}
    seq = ks.ImageListSequence(
        files[:1], labels, label_mode=modes, roles={"boxes": "boxes"}, **options
    )
    for _ in range(2):
        y = seq[0][1]
        assert y["kinds"].tolist() == [[-1, 4]]
        assert y["boxes"].any(axis=2).tolist() == [[False, True]]


def test_roles_hold_for_what_functions_make():
    def as_dict(x, y):
        return x, {"points": y[:2].reshape(1, 2), "size": y[2:]}

    def as_heatmap(x, y, rng):
        heatmap = np.zeros((*x.shape[:2], 1), np.float32)
        heatmap[tuple(y["points"][0, ::-1].astype(int))] = 1
        return x, {**y, "points": heatmap}

    seq = ks.StreamSequence(
        samples(np.array([20, 14, 17, 17, 30, 20])) * 4,
        transform=as_dict,
        augment=A.RandomFlip(),
        roles={"points": "keypoints", "size": "numbers"},
        workers=0,
        seed=0,
    )
    assert_on_dots(seq, lambda y: y["points"], count=16)
    assert {x[0] for x in seq[0][1]["points"][:, 0].tolist()} == {20, 29}
    x, y = seq.with_options(augment=[A.RandomFlip(), as_heatmap, A.RandomFlip()])[0]
    assert x[y["points"][..., 0] == 1].min() == 255
    assert (y["size"] == [17, 17, 30, 20]).all()
    with pytest.raises(ValueError, match="Did you mean 'points'"):
        seq.with_options(roles={"pionts": "keypoints"}, augment=None)[0]


def test_a_class_may_lie_in_a_tuple_beside_keypoints():
    options = {"roles": {"y": "keypoints"}, "augment": A.RandomFlip(), "workers": 0}
    seq = ks.StreamSequence(samples((np.array([[20, 14]]), 3)), **options)
    assert_on_dots(seq, lambda y: y[0], count=4)
    assert seq[0][1][1].tolist() == [3] * 4


def test_wrong_roles_are_refused(files):
    for roles, message in [
        ({"y": "keypoint"}, "Did you mean 'keypoints'"),
        ({"label": "keypoints"}, "'label'"),
        ({"x": "mask"}, "blends"),
        ("keypoints", "must be a dict"),
    ]:
        with pytest.raises(ks.KerasStreamError, match=message):
            listed(files, roles=roles)
    with pytest.raises(ValueError, match="must follow the resizing"):
        listed(files, roles={"points": "keypoints"}, transform=lambda x, y: (x, {"points": y}))
    with pytest.raises(ValueError, match=r"holds boxes.*Found \(2,\)"):
        listed(files, roles={"y": "boxes"})[0]
    with pytest.raises(ValueError, match="xywh"):
        ks.ImageListSequence(files, [[30, 30, 5, 5]] * 6, roles={"y": "boxes"}, **QUIET)[0]
    with pytest.raises(ValueError, match="Did you mean 'points'"):
        ks.StreamSequence(samples({"points": [1, 2]}), roles={"point": "keypoints"}, workers=0)[0]
    with pytest.raises(ValueError, match="holds keypoints"):
        ks.StreamSequence(samples(3), roles={"y": "keypoints"}, workers=0)[0]


@pytest.mark.parametrize(("role", "y"), [("keypoints", [[40, 30]]), ("xywh", [36, 26, 9, 9])])
def test_preview_draws_what_is_declared(role, y):
    def coloured(roles):
        sheet = ks.StreamSequence(samples(np.array(y)), roles=roles, workers=0).preview(count=1)
        pixels = np.asarray(sheet.image.convert("RGB")).astype(int)
        return (pixels[..., 1] - pixels[..., 0] > 150).sum(), sheet.labels[0]

    count, label = coloured({"y": role})
    assert count > 10 > coloured(None)[0]
    assert label == ("1 keypoint" if role == "keypoints" else "1 box")
