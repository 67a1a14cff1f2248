"""Tables, their descriptions, text and resume state meet seeded mutations."""

import gzip
import io
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import keras_stream as ks
from keras_stream.formats.arrow.lakes import current_files
from keras_stream.formats.tfrecord.tfds import decode_tfds
from keras_stream.sources.files.finding import read_table
from keras_stream.storage.local import Storage
from tests.support.mutations import compare, json_mutations, mutations, survives
from tests.support.tables import rows

pytestmark = pytest.mark.filterwarnings("ignore")

RECORDS = [{"a": n, "b": f"t{n}", "c": [n, 1.5], "d": {"e": n}} for n in range(3)]
TABLE = pa.Table.from_pylist(RECORDS)


def reader(path, *arguments, **options):
    def read(data):
        path.write_bytes(data)
        return list(rows(path, *arguments, **options))

    return read


def written(write, *arguments, **options):
    write(*arguments, file := io.BytesIO(), **options)
    return file.getvalue()


def test_json_lines_agree_with_the_json_module(tmp_path):
    text = "".join(json.dumps({"a": f"é{n}", "b": "x y"}) + "\n" for n in range(4))

    def by_us(data):
        (x,), *_ = reader(tmp_path / "t.jsonl", ["a", "b"], encoding="utf-8")(data)
        return list(zip(x["a"], x["b"], strict=True))

    def by_json(data):
        records = map(json.loads, filter(bytes.strip, data.splitlines()))
        return [(record["a"], record["b"]) for record in records]

    compare(mutations([text.encode()], 150), by_us, by_json)


@pytest.mark.parametrize("orient", ["records", "columns", "split", "table", "index"])
def test_json_tables(tmp_path, orient):
    original = json.loads(pd.DataFrame(RECORDS).to_json(orient=orient))
    read = reader(tmp_path / "t.json", ["b", "c", "d.e"], "a", encoding="utf-8")
    survives(json_mutations(original, 40), read)


def test_csv_layouts(tmp_path):
    texts = [
        "Title\n\nsep;price;file\n;EUR;\n" + "1;2,5;a.png\n" * 6 + "Total;15;\n",
        '# made here\n"price" "file"\n' + "".join(f'"{n}" 1.5 a.png\n' for n in range(5)),
        "sep=|\nprice|file\n" + '1|"a\nb"\n' * 4,
        "price\tfile\n" + '1\t5" disk\n' * 4,
    ]

    def read(data):
        (tmp_path / "t.csv").write_bytes(data)
        read_table(tmp_path / "t.csv", ["file", "price"], encoding="utf-8")
        read_table(tmp_path / "t.csv", [0, 1], encoding="utf-8")

    files = [text.encode() for text in texts]
    survives(
        mutations(
            [b"file,price\na.png,1\nb.png,2\n", *files, gzip.compress(files[0], mtime=0)], 150
        ),
        read,
    )


def as_stream(table, file):
    with pa.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table)


@pytest.mark.parametrize("kind", ["parquet", "arrow", "feather"])
def test_arrow_and_parquet_files(tmp_path, kind):
    write = {
        "parquet": pq.write_table,
        "arrow": as_stream,
        "feather": pyarrow.feather.write_feather,
    }
    read = reader(tmp_path / f"t.{kind}", ["a", "b", "c", "d.e"])
    survives(mutations([written(write[kind], TABLE)], 150), read)


def test_hugging_face_features(tmp_path):
    features = {
        "a": {"_type": "ClassLabel", "names": ["x", "y", "z"]},
        "c": {"_type": "Sequence", "feature": {"_type": "Value", "dtype": "float64"}},
        "d": {"e": {"_type": "Value", "dtype": "int64"}},
    }

    def read(data):
        table = TABLE.replace_schema_metadata({"huggingface": data})
        reader(tmp_path / "t.arrow", ["c", "d.e"], "a")(written(as_stream, table))

    survives(json_mutations({"info": {"features": features}}, 80), read)


def test_the_state_of_a_saved_hugging_face_set(tmp_path):
    (tmp_path / "data.arrow").write_bytes(written(as_stream, TABLE))

    def read(data):
        (tmp_path / "state.json").write_bytes(data)
        rows(tmp_path, "a")

    survives(json_mutations({"_data_files": [{"filename": "data.arrow"}], "splits": []}, 80), read)


@pytest.mark.parametrize("name", ["json", "checkpoint.parquet"])
def test_delta_logs(tmp_path, name):
    (log := tmp_path / "_delta_log").mkdir()
    action = {
        "add": {"path": "a.parquet", "deletionVector": None},
        "remove": {"path": "b.parquet"},
        "metaData": {"configuration": {"delta.columnMapping.mode": "none"}},
    }

    def read(data):
        (log / f"{0:020}.{name}").write_bytes(data)
        paths = [str(tmp_path / "a.parquet")]
        assert current_files(Storage(), paths, str(tmp_path)) == paths

    if name == "json":
        survives(
            [*json_mutations(action, 200), *mutations([json.dumps(action).encode()], 200)], read
        )
    else:
        survives(mutations([written(pq.write_table, pa.Table.from_pylist([action]))], 300), read)


def test_tfds_descriptions():
    tensor = {"tensor": {"dtype": "int32", "shape": {"dimensions": ["2"]}, "optional": True}}
    features = {
        "a": {"sequence": {"length": "-1", "feature": tensor}},
        "b": {"classLabel": {}},
        "c": {"image": {"dtype": "uint8", "shape": {"dimensions": [-1, -1, 3]}}},
        "d": {"translation": {"languages": ["de", "en"]}},
        "e": tensor,
    }
    inputs = json_mutations({"featuresDict": {"features": features}}, 1000)
    survives(inputs, lambda data: decode_tfds(data, "features.json"))


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz"])
def test_text_gives_its_own_tokens(tmp_path, name):
    content = "Some wörds\r\nand more\n".encode() * 3
    pack, unpack = (gzip.compress, gzip.decompress) if "gz" in name else (bytes, bytes)

    def by_us(data):
        (tmp_path / name).write_bytes(data)
        seq = ks.TokenSequence(
            tmp_path / name,
            1,
            tokenizer=lambda text: np.int32(list(map(ord, text))),
            workers=0,
            shuffle=False,
            batch_size=1000,
            verbose=False,
        )
        return seq[0][0].ravel().tolist()

    def by_python(data):
        return list(map(ord, unpack(data).decode("utf-8-sig")))[:-1]

    compare(mutations([pack(content)], 150, 40 if "gz" in name else None), by_us, by_python)


def test_a_parquet_schema_that_its_statistics_contradict_does_not_end_the_process(tmp_path):
    content = written(pq.write_table, TABLE.select(["a"]), store_schema=False)
    optional, required = b"\x25\x02\x18\x01a", b"\x25\x00\x18\x01a"
    assert optional in content
    with pytest.raises(ks.KerasStreamError, match="damaged"):
        reader(tmp_path / "t.parquet", "a")(content.replace(optional, required))


def test_resume_state():
    sides = [ks.ArraySequence(np.arange(8), workers=0, batch_size=2) for _ in "ab"]
    mixed = ks.mix(sides, [1, 2])

    def resume(data):
        if len(data) < 10**4:
            mixed.set_state(json.loads(data))
            list(mixed)

    survives(json_mutations(mixed.get_state(), 300), resume)
