"""Labels and images whose role is not declared, or does not suit them."""

import keras
import numpy as np
import pandas as pd
import pytest

import keras_stream as ks
from tests.support.helpers import save_image

A = ks.augment
HERE = {"seed": 0, "workers": 0, "verbose": False}
FLIPS = {"augment": A.RandomFlip(p=1)}


def labels_of(seq):
    return keras.tree.flatten(seq[0][1])[0]


@pytest.fixture(params=["list", "table"])
def opened(request, tmp_path):
    """Opens two images of 100 x 100 with a row of these columns each."""
    path = save_image(tmp_path / "a.png", np.zeros((100, 100, 3), "uint8"))

    def with_columns(names, values, size=50, **options):
        columns = names.split()
        frame = pd.DataFrame([values] * 2, columns=columns)
        options |= {"image_size": size, **HERE}
        if request.param == "list":
            frame["file"] = str(path)
            return ks.ImageListSequence.from_table(frame, "file", columns, **options)
        frame["image"] = (tmp_path / "a.png").read_bytes()
        return ks.TableSequence(frame, x="image", y={"row": columns}, **options)

    return with_columns


@pytest.mark.parametrize(
    ("names", "values", "size"),
    [
        ("x1 y1 x2 y2", [30, 40, 65, 45], 50),
        ("noseX noseY", [-3.5, 2], 50),
        ("x y radius", [30, 40, 5], 50),
        ("left top width height", [30, 40, 20, 25], 50),
        ("p0 p1 p2 p3", [30, 40, 65, 45], 50),  # They lie beyond the resized image.
        ("p0 p1", [30, 40], 200),
    ],
)
def test_columns_of_places_are_not_left_behind(opened, names, values, size):
    with pytest.raises(ValueError, match=r"RandomFlip moves.*`roles="):
        opened(names, values, size, on_error="skip", **FLIPS)[0]


@pytest.mark.parametrize(
    "options",
    [FLIPS, {"batch_augment": A.MixUp()}, {"batch_augment": keras.layers.RandomFlip()}],
    ids=["flip", "MixUp", "layer"],
)
@pytest.mark.parametrize(
    ("names", "values"),
    [("age bmi height weight", [30, 22.5, 48, 41]), ("valence arousal", [0.3, 0.4])],
)
def test_columns_of_amounts_need_no_role(opened, names, values, options):
    np.testing.assert_allclose(labels_of(opened(names, values, **options)), [values] * 2, rtol=1e-5)


@pytest.mark.parametrize(
    ("names", "role", "message"),
    [
        ("x1 x2 y1 y2", "keypoints", "'y1' must come right after 'x1'"),
        ("XMin XMax YMin YMax", "boxes", "'YMin' must come right after 'XMin'"),
        ("ymin xmin ymax xmax", "boxes", "'ymin' must come right after 'xmin'"),
        ("xmin ymin xmax ymax", "yxyx", "'xmin' must come right after 'ymin'"),
    ],
)
def test_an_x_is_never_taken_for_a_y(opened, names, role, message):
    with pytest.raises(ValueError, match=message):
        opened(names, [10, 20, 30, 40], roles={"y": role})


def test_columns_in_the_order_of_their_format_move(opened):
    seq = opened("ymin xmin ymax xmax", [10, 20, 30, 40], roles={"y": "yxyx"}, **FLIPS)
    assert labels_of(seq).tolist() == [[5, 30, 15, 40]] * 2


@pytest.mark.parametrize("role", ["keypoints", "boxes"])
def test_shares_of_the_size_are_not_moved_as_pixels(opened, role):
    def as_shares(x, y):
        return x, keras.tree.map_structure(lambda values: values / 50, y)

    names, shares, declared = "x1 y1 x2 y2", np.float32([0.1, 0.2, 0.3, 0.4]), {"y": role}
    images = np.zeros((1, 50, 50, 3), "uint8")
    for seq in (
        opened(names, shares, roles=declared),
        opened(names, shares * 100, roles=declared, transform=as_shares, **FLIPS),
        ks.ArraySequence(images, shares[None], roles=declared, workers=0, **FLIPS),
    ):
        with pytest.raises(ValueError, match=r"within the first pixel.*`batch_transform`"):
            seq[0]
    for last in ({"batch_transform": as_shares, **FLIPS}, {"transform": as_shares}):
        seq = opened(names, shares * 100, roles=declared, **last)
        np.testing.assert_allclose(labels_of(seq)[0, 1::2], [0.2, 0.4], atol=0.01)


def test_a_point_in_separate_outputs_is_not_left_behind(tmp_path):
    save_image(tmp_path / "a.png", np.zeros((40, 40, 3), "uint8"))
    frame = pd.DataFrame({"image": [(tmp_path / "a.png").read_bytes()], "cx": 9.5, "cy": 20.5})
    seq = ks.TableSequence(frame, x="image", y=["cx", "cy"], **FLIPS, **HERE)
    with pytest.raises(ValueError, match="'cx' and 'cy', which are separate labels"):
        seq[0]
    assert seq.with_options(roles={"cx": "numbers"})[0][1]["cx"] == 9.5


def test_a_role_for_one_column_names_the_row(opened):
    with pytest.raises(ValueError, match=r'one column of y.*{"(y|row)": "keypoints"}'):
        opened("x1 y1", [10, 20], roles={"x1": "keypoints", "y1": "keypoints"})


@pytest.mark.parametrize("step", [A.RandomFlip(), A.RandomErasing(), A.ColorJitter(0.4)], ids=repr)
def test_channels_in_front_are_not_taken_for_rows(step):
    planes = np.zeros((2, 3, 32, 32), "uint8")
    with pytest.raises(ValueError, match="channels first"):
        ks.ArraySequence(planes, augment=step, workers=0)[0]
    seq = ks.ArraySequence(planes, augment=step, roles={"x": "image"}, workers=0)
    assert seq[0][0].shape == planes.shape


def test_whole_amounts_are_not_mixed_as_classes_for_a_regression(tmp_path):
    paths = [save_image(tmp_path / "a.png", np.zeros((4, 4, 3), "uint8"))] * 2
    options = {"image_size": 4, "batch_augment": A.MixUp(), **HERE}
    layers = [keras.layers.Flatten(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input((4, 4, 3)), *layers])
    model.compile("sgd", "mae")
    with pytest.raises(ValueError, match="rows of 51 classes, but the model gives one number"):
        model.fit(ks.ImageListSequence(paths, [30, 50], **options), verbose=0)
    ages = ks.ImageListSequence(paths, [30, 50], label_mode="float", **options)
    assert model.fit(ages, verbose=0).history["loss"] == pytest.approx([40])


def test_a_flip_has_a_probability():
    image, rng = np.uint8([[[0], [1]]]), np.random.default_rng(0)
    flipped = [A.RandomFlip(p=0.1)(image, None, rng)[0][0, 0, 0] for _ in range(400)]
    assert 20 < np.count_nonzero(flipped) < 60
    with pytest.raises(ValueError, match="`p`"):
        A.RandomFlip(p=2)


def test_a_step_of_another_library_names_ours():
    with pytest.raises(AttributeError, match=r"Use `RandomAffine\(degrees\)`"):
        _ = A.RandomRotation
    with pytest.raises(AttributeError, match="RandAugment"):
        _ = A.RandomAugment


def test_an_error_names_the_option_of_a_listed_function():
    with pytest.raises(ValueError, match="`augment` must return"):
        ks.ArraySequence(np.zeros((2, 8, 8, 3)), augment=[lambda x, y: x], workers=0)[0]
