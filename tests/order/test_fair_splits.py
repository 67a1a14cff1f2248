"""A split favours no class, has its size, and depends on nothing but the samples and the seed."""

import shutil

import numpy as np
import pandas as pd
import pytest

import keras_stream as ks
from tests.release.inputs import pixels, png
from tests.support import tables

HERE = {"workers": 0, "verbose": False}
IMAGES = {"image_size": None, **HERE}


def numbered(labels):
    return ks.ArraySequence(np.arange(len(labels), dtype=np.int32), labels, workers=0)


def ids(seq):
    return sorted(np.concatenate([batch[0] for batch in seq]).ravel().tolist())


def names(seq):
    return sorted(path.replace("\\", "/").split("/")[-1] for path in seq.file_paths)


@pytest.fixture
def photos(tmp_path):
    """Twelve classes of three to five files."""
    paths = []
    for kind in range(12):
        (tmp_path / "photos" / f"c{kind:02}").mkdir(parents=True)
        for n in range(3 + kind % 3):
            paths.append(tmp_path / "photos" / f"c{kind:02}" / f"{kind}-{n}.png")
            paths[-1].write_bytes(png(pixels(n, 1, 1)))
    return paths


def test_ties_between_classes_go_by_the_seed():
    seq = numbered(np.arange(40) // 4)
    validated = np.concatenate([seq.split(0.1, seed=seed)[1].labels for seed in range(100)])
    assert len(validated) == 400
    assert 20 < np.bincount(validated).min() <= np.bincount(validated).max() < 60


def test_the_rare_values_of_an_amount_are_validated_too():
    prices = np.random.default_rng(0).lognormal(5, 1.2, 2000).astype(np.int32)
    validation = numbered(prices).split(0.2)[1].labels
    is_high = validation > np.quantile(prices, 0.9)
    assert is_high.mean() == pytest.approx(0.1, abs=0.04)


@pytest.mark.parametrize("per_class", [1, 2, 4])
def test_a_split_by_groups_has_its_fraction_and_folds_their_size(per_class):
    seq, groups = numbered(np.arange(200) // 4), np.arange(200) // (4 // per_class)
    training, validation = seq.split(0.2, groups=groups)
    assert validation.num_samples == 40
    assert not set(groups[ids(training)]) & set(groups[ids(validation)])
    assert per_class == 1 or len(set(training.labels)) == 50
    assert [fold.num_samples for _, fold in seq.folds(5, groups=groups)] == [40] * 5


def test_a_large_group_does_not_swell_the_validation_set():
    groups = np.r_[np.zeros(35, int), 1 + np.arange(65) // 5]
    seq = ks.ArraySequence(np.arange(100, dtype=np.int32), workers=0)
    assert {seq.split(0.2, groups=groups, seed=n)[1].num_samples for n in range(20)} == {20}


def test_label_mode_does_not_change_a_split_of_files(photos):
    root, kinds = photos[0].parents[1], [int(path.parent.name[1:]) for path in photos]
    folders = [{}, {"label_mode": None}, {"labels": None}, {"label_mode": "categorical"}]
    folders += [{"labels": kinds, "label_mode": mode} for mode in ("int", None)]
    sequences = [ks.ImageFolderSequence(root, **options, **IMAGES) for options in folders]
    for mode in ("int", "float", "categorical", "tags", None):
        sequences.append(ks.ImageListSequence(photos, kinds, label_mode=mode, **IMAGES))
    sequences += [ks.concat(sequences[0]), ks.concat(sequences[1])]
    assert len({tuple(names(seq.split(0.2)[1])) for seq in sequences}) == 1
    assert len({tuple(names(seq.folds(3)[0][1])) for seq in sequences[:4]}) == 1


def test_neither_label_mode_nor_the_name_of_a_lone_table_changes_its_split(tmp_path):
    columns = {"id": range(60), "kind": [f"k{n % 13}" for n in range(60)]}
    validated = set()
    for mode in ("int", "categorical", "text"):
        path = tables.write(tmp_path / f"{mode}.csv", columns)
        seq = ks.TableSequence(path, "id", "kind", label_mode=mode, **HERE)
        validated.add(tuple(ids(seq.split(0.2)[1])))
    assert len(validated) == 1


def test_rows_that_come_through_two_sides_stay_together(tmp_path):
    paths = [tables.write(tmp_path / f"{n}.csv", {"id": range(n, n + 30)}) for n in (0, 100)]
    both = ks.concat([ks.TableSequence(files, "id", **HERE) for files in (paths[0], paths)])
    training, validation = both.split(0.3)
    assert not set(ids(training)) & set(ids(validation))


class Listed:
    def __init__(self, file_paths):
        self.file_paths = file_paths

    def __len__(self):
        return len(self.file_paths)

    def __getitem__(self, index):
        return np.zeros(1)


def test_an_own_source_keeps_its_split_and_its_state_when_it_moves(photos, tmp_path):
    moved = shutil.copytree(tmp_path / "photos", tmp_path / "elsewhere")
    before = ks.StreamSequence(Listed(photos), workers=0)
    after = ks.StreamSequence(Listed(sorted(moved.glob("*/*"))), workers=0)
    assert names(before.split(0.3)[1]) == names(after.split(0.3)[1])
    after.set_state(before.get_state())
    training, validation = ks.concat(before, ks.StreamSequence(Listed(photos[:3]))).split(0.5)
    assert not set(names(training)) & set(names(validation))


def test_a_series_trains_on_all_that_ends_before_the_first_validation_target():
    frame = pd.DataFrame({"day": np.arange(100), "value": np.arange(100.0)})
    seq = ks.WindowSequence(frame, "value", 20, horizon=3, times="day", **HERE)
    folds = seq.folds(4)
    for training, validation in [seq.split(0.2), *folds]:
        assert training.labels.min() == 20
        assert training.labels.max() + 1 == validation.labels.min()
    firsts = np.concatenate([validation.labels[:, 0] for _, validation in folds])
    assert firsts.tolist() == list(range(35, 98))


def test_a_truth_value_of_numpy_is_a_flag_for_stratify():
    data = ks.ArraySequence(np.arange(10), np.arange(10) % 2, workers=0)
    _, validation = data.split(0.2, stratify=np.False_, shuffle=False)
    assert validation[0][0].tolist() == [8, 9]
