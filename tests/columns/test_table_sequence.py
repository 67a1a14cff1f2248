"""Rows of Parquet, Arrow, CSV, JSON Lines, DataFrames and Hugging Face data sets."""

import io
import json

import datasets
import keras
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from PIL import Image

import keras_stream as ks
from tests.support.helpers import as_bytes, photo, save_image
from tests.support.tables import WRITERS, encoded, rows, whole, write

HUGE = 2**62 + 1
COLUMNS = {
    "id": [HUGE + n for n in range(30)],
    "price": [n / 8 + 0.1 for n in range(30)],
    "sold": [n % 3 == 0 for n in range(30)],
    "town": [["Köln", 'a, "b"\nc', "007"][n % 3] for n in range(30)],
    "kind": [["dog", "cat"][n % 2] for n in range(30)],
}
NESTED = [kind for kind in WRITERS if kind != "csv"]


def copied_bytes():
    return sum(cache.size for cache in ks.caches.list_caches())


def any_table(tmp_path, kind, columns=COLUMNS):
    if kind == "frame":
        return pd.DataFrame(columns, index=range(100, 100 - len(next(iter(columns.values()))), -1))
    if kind in ("dataset", "saved"):
        datasets.Dataset.from_dict(columns).save_to_disk(tmp_path / "saved", num_shards=2)
        return (
            tmp_path / "saved" if kind == "saved" else datasets.load_from_disk(tmp_path / "saved")
        )
    return write(tmp_path / f"t.{kind}", columns)


ALL = [*WRITERS, "frame", "dataset", "saved"]


@pytest.mark.parametrize("kind", ALL)
def test_every_format_gives_the_same_values_and_types(tmp_path, kind):
    table = any_table(tmp_path, kind)
    for _ in range(2):  # The second time from what the first has stored.
        x, y = whole(seq := rows(table, y="kind", batch_size=8))
        assert {name: values.tolist() for name, values in x.items()} == {
            name: values for name, values in COLUMNS.items() if name != "kind"
        }
        assert [values.dtype.name for values in x.values()] == [
            "int64",
            "float64",
            "bool",
            "object",
        ]
        assert (seq.class_names, y.tolist(), y.dtype) == (["cat", "dog"], [1, 0] * 15, np.int32)
        assert seq.labels.tolist() == y.tolist()


@pytest.mark.parametrize("kind", ["parquet", "arrow"])
def test_the_shuffle_is_that_of_arrays_across_files(tmp_path, kind, any_workers):
    for at in range(3):
        write(tmp_path / f"t/{at}.{kind}", {"n": np.arange(50 * at, 50 * at + 50)})
    options = {"shuffle": True, "seed": 3, "batch_size": 16}
    with rows(tmp_path / "t", "n", **options, **any_workers) as seq:
        assert as_bytes(seq) == as_bytes(ks.ArraySequence(np.arange(150), workers=0, **options))


@pytest.mark.parametrize("kind", ALL)
def test_a_null_names_row_and_column_unless_filled_or_skipped(tmp_path, kind):
    ids = [None if n == 9 else HUGE + n for n in range(12)]
    table = any_table(
        tmp_path,
        kind,
        {"n": list(range(12)), "id": pd.array(ids, "Int64") if kind == "frame" else ids},
    )
    with pytest.raises(ValueError, match=r"row [39] .*column 'id' is null.*default"):
        rows(table, "id")
    assert whole(rows(table, "n"))[0].tolist() == list(range(12))
    for default in (-1, {"id": -1}):
        assert whole(rows(table, "id", default=default))[0].tolist() == [
            number or -1 for number in ids
        ]
    with pytest.warns(ks.KerasStreamWarning, match="Skipped 1"):
        assert whole(rows(table, "id", on_error="skip"))[0].tolist() == list(filter(None, ids))


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_a_late_row_cannot_change_the_type(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("keras_stream.formats.csv.rows.BLOCK_CHARACTERS", 4096)
    values = [*range(10_500), 2.5]
    lines = ["n", *map(str, values)] if kind == "csv" else [json.dumps({"n": n}) for n in values]
    (path := tmp_path / f"t.{kind}").write_text("\n".join(lines))
    with pytest.raises(ValueError, match=r"row 10,500 .*column 'n' holds 2.5.*int64.*cast"):
        rows(path, "n")
    (x,) = whole(rows(path, "n", cast={"n": "float32"}, batch_size=4096))
    assert (x.dtype, x.tolist()) == (np.float32, values)


def test_no_integer_passes_through_a_float(tmp_path):
    (tmp_path / "t.csv").write_text(f"n\n0.5\n{HUGE}\n")
    (tmp_path / "t.jsonl").write_text(f'{{"n": 0.5}}\n{{"n": {HUGE}}}\n')
    for name in ("t.csv", "t.jsonl"):
        with pytest.raises(ValueError, match=f"holds {HUGE}"):
            rows(tmp_path / name)
    table = write(tmp_path / "t.parquet", COLUMNS)
    with pytest.raises(ValueError, match=r"column 'id'.* does not fit in float64"):
        rows(table, {"row": ["price", "id"]})[0]
    assert rows(table, {"row": ["price", "id"]}, cast={"row": "float32"})[0][0]["row"].dtype == "f4"


@pytest.mark.parametrize("kind", [*NESTED, "frame", "dataset"])
def test_lists_records_and_lengths(tmp_path, kind):
    columns = {
        "even": [[[n, 1.5], [0.5, 2.0]] for n in range(9)],
        "ids": [list(range(1, n % 4 + 1)) for n in range(9)],
        "tags": [["b", "a"][: n % 3] for n in range(9)],
        "meta": [{"size": {"width": n}, "by": "me"} for n in range(9)],
        "objects": [[{"area": n}] * (1 + n % 2) for n in range(9)],
    }
    table = any_table(tmp_path, kind, columns)
    for how in ({}, {"transform": lambda x, y: (x, y)}):
        seq = rows(
            table,
            ["even", "ids", "meta", "objects.area"],
            "tags",
            lengths=True,
            label_mode="tags",
            **how,
        )
        x, y = seq[0]
        assert x["even"].tolist() == columns["even"]
        assert x["ids"].tolist() == [[*ids, 0, 0, 0][:3] for ids in columns["ids"]]
        assert x["ids_length"].tolist() == list(map(len, columns["ids"]))
        assert x["meta"]["size"]["width"].tolist() == list(range(9))
        assert x["objects.area"][:2].tolist() == [[0, 0], [1, 1]]
        assert (seq.class_names, y[:3].tolist()) == (["a", "b"], [[0, 0], [0, 1], [1, 1]])
    assert rows(table, "tags", "ids")[0][1][:2].tolist() == [[-1] * 3, [1, -1, -1]]
    assert rows(table, "tags")[0][0][1].tolist() == ["b", ""]
    widths = {x.shape[1] for (x,) in rows(table, "ids", buckets=[1, 3], batch_size=2, shuffle=True)}
    assert widths == {1, 3}


@pytest.mark.parametrize("kind", ["parquet", "arrow", "jsonl"])
def test_nulls_in_and_of_lists(tmp_path, kind):
    table = write(tmp_path / f"t.{kind}", {"v": [[1, HUGE], [None, 3], None, [5, 6]]})
    with pytest.raises(ValueError, match=r"2 rows.*row 1 .*null within"):
        rows(table, "v")
    assert rows(table, "v", default=-1)[0][0].tolist() == [[1, HUGE], [-1, 3], [-1, -1], [5, 6]]


def test_a_vocabulary_carries_over_to_the_test_set(tmp_path):
    x = {"row": ["price", "sold"], "town": "town"}
    train = rows(write(tmp_path / "train.parquet", COLUMNS), x, "kind", categorical=["town"])
    saved = json.loads(json.dumps(train.vocabularies))
    assert saved == {"town": sorted(set(COLUMNS["town"]))}
    assert train[0][0]["town"][:3].tolist() == [1, 2, 0]
    (tmp_path / "test.csv").write_text("price,sold,town,kind\n1,true,007,dog\n2,false,12,dog\n")
    with pytest.warns(ks.KerasStreamWarning, match="'12'.*code 3"):
        test = rows(
            tmp_path / "test.csv", x, "kind", categorical=saved, class_names=train.class_names
        )
    assert (test[0][0]["town"].tolist(), test[0][1].tolist()) == ([0, 3], [1, 1])
    assert test[0][0]["town"].dtype == np.int32


@pytest.mark.backends
def test_fit_on_a_row_and_codes(tmp_path):
    rng = np.random.default_rng(0)
    a, b, town = rng.normal(500, 20, 400), rng.integers(9, size=400), rng.choice(["n", "s"], 400)
    label = np.where((a > 500), "high", "low")
    table = write(tmp_path / "t.parquet", {"a": a, "b": b, "town": town, "y": label, "w": b + 1.0})
    x = {"row": ["a", "b"], "town": "town"}
    with ks.TableSequence(table, x, "y", categorical="town", sample_weight="w", workers=2) as seq:
        (normalize := ks.layers.Normalize()).adapt(seq)
        np.testing.assert_allclose(normalize.mean, [a.mean(), b.mean()])
        inputs = {
            "row": keras.Input((2,), name="row"),
            "town": keras.Input((), dtype="int32", name="town"),
        }
        joined = [normalize(inputs["row"]), keras.layers.Embedding(3, 2)(inputs["town"])]
        model = keras.Model(inputs, keras.layers.Dense(2, "softmax")(keras.ops.hstack(joined)))
        model.compile(
            keras.optimizers.Adam(0.1), "sparse_categorical_crossentropy", metrics=["acc"]
        )
        train, validation = seq.split(0.25, groups="b")
        assert not {*whole(train)[0]["row"][:, 1]} & {*whole(validation)[0]["row"][:, 1]}
        assert (
            model.fit(train, validation_data=validation, epochs=4, verbose=0).history["val_acc"][-1]
            > 0.85
        )


def noise(seed):
    return np.random.default_rng(seed).integers(0, 256, (40, 48, 3), np.uint8)


def hub_images(count=40):
    features = datasets.Features(
        image=datasets.Image(), label=datasets.ClassLabel(names=["z", "a"])
    )
    images = [
        {"bytes": encoded(noise(n % 37), "JPEG", quality=100), "path": None} for n in range(count)
    ]
    return datasets.Dataset.from_dict(
        {"image": images, "label": [n % 2 for n in range(count)]}, features
    )


@pytest.mark.parametrize("how", ["parquet", "snappy", "saved", "selected", "memory"])
def test_hub_images_are_those_of_datasets_and_stay_in_place(tmp_path, how):
    table = dataset = hub_images()
    if how in ("parquet", "snappy"):
        compression = "snappy" if how == "snappy" else "none"
        pq.write_table(
            dataset.data.table, table := tmp_path / "t.parquet", 15, compression=compression
        )
    elif how != "memory":
        dataset.save_to_disk(table := tmp_path / "saved", num_shards=2)
    if how == "selected":
        table = dataset = datasets.load_from_disk(table).shuffle(0).select(range(30))
    with rows(table, "image", "label", workers=2) as seq:
        x, y = whole(seq)
        assert seq.with_options(image_size=8, color_mode="grayscale")[0][0].shape[1:] == (8, 8, 1)
    np.testing.assert_array_equal(x, [np.array(row["image"]) for row in dataset])
    assert (seq.class_names, y.tolist()) == (["z", "a"], list(dataset["label"]))
    assert (copied_bytes() > 50_000) == (how == "snappy")


def test_uncompressed_arrow_needs_no_copy(tmp_path):
    columns = {"a": np.arange(50_000), "b": ["some text " * 20] * 50_000}
    with pa.ipc.new_file(tmp_path / "t.arrow", pa.table(columns).schema) as writer:
        writer.write_table(pa.table(columns), 9000)
    assert whole(rows(tmp_path / "t.arrow", "a", batch_size=5000))[0].tolist() == list(
        range(50_000)
    )
    assert copied_bytes() < 10_000
    assert rows(tmp_path / "t.arrow", "b")[-1][0][-1] == columns["b"][0]
    assert copied_bytes() < 20 * 50_000


def test_a_copy_has_a_limit_and_follows_its_file(tmp_path, monkeypatch):
    path = write(tmp_path / "t.csv", {"n": range(1000)})
    monkeypatch.setenv("KERAS_STREAM_COPY_LIMIT", "4000")
    with pytest.raises(OSError, match=r"limit of 4\.0 kB"):
        rows(path)
    for values in ([1, 2], [3, 4]):
        assert rows(write(path, {"n": values}), "n", cache=True)[0][0].tolist() == values


def test_unlabelled_rows_and_other_class_orders(tmp_path):
    label = datasets.ClassLabel(names=["z", "a"])
    dataset = datasets.Dataset.from_dict({"n": [1, 2], "label": [1, -1]}).cast_column(
        "label", label
    )
    with pytest.raises(ValueError, match=r"row 1 .*-1, which stands for no label"):
        rows(dataset, "n", "label")
    filled = rows(dataset, "n", "label", default={"label": -1}, class_names=["a", "z"])
    assert filled[0][1].tolist() == [0, -1]
    assert rows(dataset.select([0]), "n", "label", label_mode="categorical")[0][1].tolist() == [
        [0, 1]
    ]
    with pytest.raises(ValueError, match="has a transform"):
        rows(dataset.with_transform(dict))
    with pytest.raises(ValueError, match=r"such as 'train'.*`splits`"):
        rows(datasets.DatasetDict(train=dataset))


def test_audio_masks_and_paths_without_bytes(tmp_path):
    waves, clips = [np.linspace(-0.5, 0.5, 100 + n) for n in range(3)], []
    for wave in waves:
        soundfile.write(file := io.BytesIO(), wave, 8000, "FLOAT", format="WAV")
        clips.append({"bytes": file.getvalue(), "path": "gone.wav"})
    mask = Image.fromarray(photo()[..., 0] // 64).convert("P")
    mask.putpalette([9, 200, 7] * 4)
    files = {
        "image": save_image(tmp_path / "in/a.png", photo()),
        "mask": save_image(tmp_path / "in/m.png", mask),
    }
    columns = {
        name: [{"bytes": None, "path": f"in/{file.name}"}] * 3 for name, file in files.items()
    }
    table = write(tmp_path / "t.parquet", {"sound": clips, **columns})
    x = rows(table, "sound", lengths=True, channel_axis=False)[0][0]
    assert x["sound_length"].tolist() == [100, 101, 102]
    np.testing.assert_allclose(x["sound"][0], [*waves[0], 0, 0], atol=1e-6)
    for pixels in (photo(), photo(seed=1)):
        save_image(files["image"], pixels)
        images, masks = rows(table, "image", "mask", masks="mask", cache=True)[0]
        np.testing.assert_array_equal(images[2], pixels)
        np.testing.assert_array_equal(masks[2, ..., 0], mask)
    with pytest.raises(FileNotFoundError, match=r"no bytes, but the path.*directory"):
        rows(table, "image", directory=tmp_path / "in")


def test_splits_in_one_folder_are_not_mixed_unasked(tmp_path):
    paths = [write(tmp_path / f"data/{name}-00000.parquet", COLUMNS) for name in ("train", "test")]
    with pytest.raises(ValueError, match="different splits"):
        rows(tmp_path)
    with pytest.raises(ValueError, match="different splits"):
        rows(tmp_path / "data/*.parquet")
    assert (rows(paths).num_samples, rows(tmp_path / "data/train*").num_samples) == (60, 30)


def test_partition_folders_are_columns(tmp_path):
    pq.write_to_dataset(pa.table(COLUMNS), tmp_path / "t", ["kind"])
    (tmp_path / "t/_SUCCESS").touch()
    x, y = whole(rows(tmp_path / "t", "id", "kind"))
    assert (len(x), ((x - HUGE) % 2 != y).all()) == (30, True)


def test_files_that_disagree_are_refused(tmp_path):
    paths = [
        write(tmp_path / f"{at}.parquet", {"n": cells})
        for at, cells in enumerate(([1], ["a"], [0.5]))
    ]
    with pytest.raises(ValueError, match=r"1.parquet' holds text, but earlier rows hold int64"):
        rows(paths[:2])
    with pytest.raises(ValueError, match=r"2.parquet.*holds 0.5"):
        rows(paths[::2])
    with pytest.raises(ValueError, match=r"no column 'm'.*It has 'n'"):
        rows(paths, "m")


def test_a_broken_json_line_is_a_bad_row(tmp_path):
    (path := tmp_path / "t.jsonl").write_text('{"n": 1}\n\n{"n": 2\n{"n": "x"}\n{"n": 4}')
    with pytest.raises(ValueError, match="line 3 is no whole JSON record"):
        rows(path)
    with pytest.warns(ks.KerasStreamWarning, match="Skipped 2"):
        assert whole(rows(path, "n", on_error="skip"))[0].tolist() == [1, 4]
    path.write_text(json.dumps([{"n": 1}, {"n": 2}], indent=2))
    assert rows(path, "n")[0][0].tolist() == [1, 2]


@pytest.mark.parametrize("kind", ["parquet", "arrow", "feather"])
def test_a_cut_file_is_named(tmp_path, kind):
    path = write(tmp_path / f"t.{kind}", COLUMNS)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(ValueError, match=f"t.{kind}' is cut short or damaged"):
        rows(path)


@pytest.mark.parametrize("kind", [*NESTED, "dataset"])
def test_from_table_takes_these_formats(tmp_path, kind):
    for n in range(2):
        save_image(tmp_path / f"{n}.png", photo(seed=n))
    table = any_table(tmp_path, kind, {"file_name": ["1.png", "0.png"], "label": ["b", "a"]})
    directory = tmp_path if kind == "dataset" else None
    seq = ks.ImageListSequence.from_table(
        table, "file_name", "label", directory, image_size=None, workers=0
    )
    x, y = seq.ordered()[0]
    assert (y.tolist(), (x[0] == photo(seed=1)).all()) == ([1, 0], True)


def test_object_storage(tmp_path, upload):
    dataset = hub_images()
    pq.write_table(dataset.data.table, tmp_path / "t.parquet", compression="none")
    write(tmp_path / "t.arrow", dataset.data.table)
    options = upload(*tmp_path.glob("t.*"))
    for url in ("s3://bucket/t.parquet", "s3://bucket/t.arrow"):
        with rows(url, "image", "label", storage_options=options, workers=2) as seq:
            assert as_bytes(seq) == as_bytes(rows(dataset, "image", "label"))
    assert copied_bytes() < 30_000


def test_public_files_match_pyarrow(public_data):
    for path in sorted((public_data / "parquet").glob("*.parquet")):
        table = pq.read_table(path)
        plain = [
            field.name
            for field in table.schema
            if pa.types.is_integer(field.type) or field.type == "string"
        ]
        if "corrupt" in path.name:
            with pytest.raises(ValueError, match="checksum"):
                rows(path)
        elif plain:
            (x,) = whole(rows(path, plain, default=0, batch_size=4096))
            for name in plain:
                empty = "" if table[name].type == "string" else 0
                assert x[name].tolist() == table[name].fill_null(empty).to_pylist(), path
    penguins = public_data / "csv/penguins_raw.csv"
    mass, species = whole(rows(penguins, "Body Mass (g)", "Species", default=-1))
    assert mass.tolist() == pd.read_csv(penguins)["Body Mass (g)"].fillna(-1).tolist()
    assert np.bincount(species).tolist() == [152, 68, 124]
