"""Our parsers meet seeded mutations of good input.

Only our own errors may come out, and where an outside reader takes the bytes too, the values agree.
"""

import csv
import io
import zlib

import numpy as np
import pytest
import soundfile
import tensorflow as tf
from google.protobuf.unknown_fields import UnknownFieldSet
from PIL import Image
from tensorflow.core.framework.tensor_pb2 import TensorProto

import keras_stream as ks
from keras_stream._util.files import user_cache_folder
from keras_stream.formats.arrays import npy
from keras_stream.formats.arrays.libraries import open_store
from keras_stream.formats.tfrecord import feature, framing, messages, scan
from keras_stream.formats.tfrecord.decoder import FeatureDecoder
from keras_stream.formats.tfrecord.example_table import PADDING, ExampleTable
from keras_stream.formats.tfrecord.layouts import Layouts
from keras_stream.formats.tfrecord.shard_set import ShardSet
from keras_stream.formats.tfrecord.tfds import decode_tfds
from keras_stream.media.audio import clips
from keras_stream.media.image import decoding, jpeg
from keras_stream.sources.files.finding import read_table
from tests.support.helpers import photo
from tests.support.mutations import compare, exactly, mutations, ours
from tests.support.records import tf_example, tf_sequence_example, tf_write

pytestmark = pytest.mark.filterwarnings("ignore")  # Other libraries remark on the damage.


def in_turn(function, jobs, *_):
    return list(map(function, jobs))


SAMPLES = [{"id": n, "f": [0.5, -n / 3], "s": b"ab", "big": [-1, 300]} for n in range(20)]
RECORDS = [tf_example(sample) for sample in SAMPLES]
EXAMPLES = [
    RECORDS[3],
    RECORDS[4] + b"".join(messages.sized(messages.SCHEMA_FIELD, [b"{}"])),
    RECORDS[4] + b"".join(messages.sized(messages.SCHEMA_FIELD, [b"{}"])) + tf_example({"id": 9}),
    tf_example({"list": [b"a", b"", b"c"], "none": [], "unset": tf.train.Feature(), "é": 1.0}),
    tf_sequence_example({"id": 1}, {"steps": [[1, 2], [3, 400]], "words": [b"a", b"b"]}),
]
ENDLESS = messages.encode_example({"shape": (messages.INT, [b"\xff" * 11 + b"\1"])})


@pytest.mark.parametrize("how", ["plain", "GZIP", "ZLIB", "our GZIP", "our ZLIB"])
def test_a_shard_gives_only_records_that_were_written(tmp_path, monkeypatch, how):
    monkeypatch.setattr(framing, "BLOCK_BYTES", 400)
    if how.startswith("our"):
        (path,) = ks.write_tfrecords(
            SAMPLES, tmp_path, how[4:], verbose=False, features={"s": ks.Feature("string")}
        )
    else:
        path = tf_write(tmp_path / "a", RECORDS, "" if how == "plain" else how)

    def records(data, check_crc=True):
        with open(path, "wb") as file:
            file.write(data)
        ks.caches.clear_caches()
        shards = ShardSet(path, in_turn, tolerate_damage=True, check_crc=check_crc).shards
        found = []
        for index in range(len(shards)):
            found.append(
                ours(lambda n: bytes(framing.unframe(shards.read(n)[0], True)), np.array([index]))
            )
        return found

    with open(path, "rb") as file:
        original = file.read()
    written, partial = records(original), 0
    assert len(written) == 20 and None not in written
    for data in mutations([original], 100):
        ours(records, data, False)
        found = ours(records, data) or [None]
        assert set(found) <= {*written, None}, data
        # Without a word of damage, only whole records may be missing or repeated.
        assert None in found or found == written or how == "plain", data
        partial += None in found and len(set(found)) > 1
    assert partial > 10


def values_of(value):
    kind, parts = value
    if kind == messages.INT:
        return kind, messages.decode_varints(messages.packed(parts)).tolist()
    if kind == messages.FLOAT:
        return kind, repr(np.frombuffer(messages.packed(parts), "<f4").tolist())
    return kind, list(map(bytes, parts))


def parsed_by_us(data):
    example = messages.parse_example(data)
    steps = {name: list(map(values_of, run)) for name, run in example.steps.items()}
    return {name: values_of(value) for name, value in example.features.items()}, steps


def parsed_by_protobuf(data):
    def values(message):
        name = message.WhichOneof("kind")
        found = list(getattr(message, name).value) if name else []
        kind = [None, "bytes_list", "float_list", "int64_list"].index(name)
        return kind, repr(found) if name == "float_list" else found

    example = tf.train.SequenceExample.FromString(data)
    if len(UnknownFieldSet(example.context)) or len(UnknownFieldSet(example.feature_lists)):
        return None  # Protobuf libraries differ on whether a map entry with a stray field counts.
    lists = example.feature_lists.feature_list.items()
    return (
        {name: values(value) for name, value in example.context.feature.items()},
        {name: list(map(values, run.feature)) for name, run in lists},
    )


def test_examples_agree_with_protobuf():
    compare(mutations(EXAMPLES, 4000), parsed_by_us, parsed_by_protobuf)


def test_the_scan_of_records_with_right_checksums_does_not_depend_on_the_parser(monkeypatch):
    records = list(mutations([*EXAMPLES, tf_example({"a/shape": [2, 300]}), ENDLESS], 1500))

    def summary(group):
        content = b"".join(part for record in group for part in framing.frame(record))
        index = scan.scan_shard(io.BytesIO(content), True, None)
        facts = {
            name: [found["present"], *(sorted(found[key]) for key in ("kinds", "counts", "sizes"))]
            for name, found in index.features.items()
        }
        return index.examples, [number for number, _ in index.problems], facts

    groups = [RECORDS[:12] + records[at : at + 10] for at in range(0, len(records), 10)]
    by_table = list(map(summary, groups))
    monkeypatch.setattr(scan, "is_small", lambda *_: False)
    for group, found in zip(groups, by_table, strict=True):
        assert found == summary(group), group


DECODERS = {
    name: FeatureDecoder(name, ks.Feature(*described))
    for name, described in {
        "id": ("int64",),
        "f": ("float32", (2,)),
        "s": ("uint8", (2,), "raw"),
        "big": ("int16", (2,)),
    }.items()
}


def by_table(records):
    ends = np.cumsum(list(map(len, records)))
    table = ExampleTable(b"".join([*records, PADDING]), np.append(0, ends[:-1]), ends)
    if table.regular.all() and (columns := table.columns(DECODERS)) is not None:
        return {
            name: decoder.decode_column(table, columns.get(name))
            for name, decoder in DECODERS.items()
        }
    return None


def by_layouts(records):
    return Layouts(DECODERS, True).decode([b"".join(framing.frame(r)) for r in records], np.empty)


@pytest.mark.parametrize("fast", [by_table, by_layouts])
def test_the_fast_paths_take_only_what_the_plain_parser_reads_alike(fast):
    taken = 0
    for number, data in enumerate(
        mutations([*EXAMPLES[:3], tf_sequence_example(SAMPLES[3], {"id": [1]})], 2000)
    ):
        records = [data, RECORDS[3], RECORDS[5]][:: 1 if number % 2 else -1]
        if (batch := ours(fast, records)) is not None:
            taken += 1
            examples = [ours(messages.parse_example, record) for record in records]
            assert None not in examples, data
            for name, decoder in DECODERS.items():
                expected = np.stack([decoder.decode(example, None) for example in examples])
                assert exactly(batch[name]) == exactly(expected), data
    assert taken > 50


def test_tensors_agree_with_tensorflow():
    arrays = [np.arange(6).reshape(2, 3).astype(t) for t in ("f4", "i8", "f2", "c8", "u1", "?")]
    protos = [tf.io.serialize_tensor(a).numpy() for a in [*arrays, [b"a", b"bc"], np.zeros((0, 2))]]
    for value in (np.float32(2), np.int32(-3), np.float16(1), np.True_, np.uint64(7), np.int8(-1)):
        protos.append(tf.make_tensor_proto(value).SerializeToString())

    def by_tensorflow(data):
        return exactly(
            tf.io.parse_tensor(data, tf.as_dtype(TensorProto.FromString(data).dtype)).numpy()
        )

    compare(
        mutations(protos, 4000), lambda d: exactly(messages.parse_tensor(d).values), by_tensorflow
    )


def test_schemas():
    features = {"a": ks.Feature("int16", (None, 2), "raw"), "b": ks.Feature("uint8", (), "image")}
    description = (
        b'{"featuresDict":{"features":{"a":{"sequence":{"length":"-1","feature":{"tensor":'
        b'{"dtype":"int32","shape":{"dimensions":["2"]}}}}},"b":{"classLabel":{}}}}}'
    )
    for original, decode in (
        (
            feature.encode_schema(features, {"a": ["x"]}),
            lambda d: feature.decode_schema(d.decode(errors="replace"), "a"),
        ),
        (description, lambda data: decode_tfds(data, "a")[0]),
    ):
        found = [ours(decode, data) for data in mutations([original], 1500)]
        assert found[0].features.keys() == {"a", "b"} and None in found


def test_a_damaged_index_is_made_again(tmp_path):
    path = tf_write(tmp_path / "a", RECORDS)
    expected = ShardSet(path, in_turn).shards.read(np.arange(20))
    (index,) = user_cache_folder().glob("*/*.facts")
    for data in mutations([index.read_bytes()], 150):
        index.write_bytes(data)
        assert ShardSet(path, in_turn).shards.read(np.arange(20)) == expected


def written(write, *arguments, **options):
    file = io.BytesIO()
    write(file, *arguments, **options)
    return file.getvalue()


GRID = np.arange(12).reshape(3, 4)


def test_npy_files_agree_with_numpy(tmp_path):
    arrays = [GRID, np.asfortranarray(GRID.astype(">f4")), GRID.astype("U2"), GRID.astype("?")]
    files = [written(np.save, array) for array in arrays]
    files.append(written(np.lib.format.write_array, GRID, (3, 0)))

    def by_numpy(data):
        return exactly(np.load(io.BytesIO(data)))

    def by_rows(data):
        (tmp_path / "x.npy").write_bytes(data)
        store = open_store(tmp_path / "x.npy")
        out = np.empty(store.shape, store.stored_dtype)
        store.read(np.arange(len(out)), out)
        return exactly(out)

    compare(mutations(files, 3000, 75), lambda d: exactly(npy.read_array(io.BytesIO(d))), by_numpy)
    compare(mutations(files, 600, 75), by_rows, by_numpy)


def test_npz_files_agree_with_numpy():
    def by_us(data):
        with npy.ArrayFile(io.BytesIO(data)).member("a") as member:
            return exactly(npy.read_array(member))

    files = [written(save, a=GRID) for save in (np.savez, np.savez_compressed)]
    compare(mutations(files, 1500), by_us, lambda data: exactly(np.load(io.BytesIO(data))["a"]))


def exif(orientation, order):
    tags = Image.Exif()
    tags.endian = order
    tags.update({271: "maker", 274: orientation})
    return tags.tobytes()


def test_jpeg_headers_agree_with_pillow():
    image = Image.fromarray(photo(9, 14))
    files = [
        written(image.save, "JPEG", exif=exif(6, "<")),
        written(image.convert("L").save, "JPEG", exif=exif(3, ">"), progressive=True),
    ]

    def by_us(data):
        header = decoding.describe(io.BytesIO(data))
        pixels, orientation, *_ = decoding.decode_file(data, 1 << 16)
        assert (*pixels.shape[:2], orientation) == (
            header.height,
            header.width,
            header.orientation,
        ), data
        return pixels.shape[:2]

    def by_pillow(data):
        return Image.open(io.BytesIO(data)).size[::-1]

    compare(mutations(files, 2000, 260), by_us, by_pillow)


def test_exif_agrees_with_pillow():
    def by_pillow(data):
        tags = Image.Exif()
        tags.load(data)
        once = data.count(b"\x01\x12") + data.count(b"\x12\x01") == 1
        return tags[274] if once and type(tags[274]) is int and 1 <= tags[274] <= 8 else None

    blocks = [exif(6, "<")[6:], exif(3, ">")[6:]]
    compare(mutations(blocks, 2000), jpeg.exif_orientation, by_pillow)


def with_right_checksums(png):
    data, at = bytearray(png), 8
    while at + 12 <= len(data) and (end := at + 8 + int.from_bytes(data[at : at + 4])) + 4 <= len(
        data
    ):
        data[end : end + 4] = zlib.crc32(data[at + 4 : end]).to_bytes(4)
        at = end + 4
    return bytes(data)


@pytest.mark.parametrize("kind", ["PNG", "PPM"])
def test_png_and_ppm_agree_with_pillow(kind):
    image = Image.fromarray(photo(5, 7))
    deep = Image.fromarray(photo(5, 7)[..., 0].astype("u2") * 257)
    files = [
        written(one.save, kind, exif=exif(6, "<")) for one in (image, image.convert("L"), deep)
    ]

    def by_us(data):
        header = ours(decoding.describe, io.BytesIO(data))
        pixels = decoding.decode_file(data, 1 << 16).pixels
        assert header is None or (*header[1:3], header.dtype) == (
            *pixels.shape[:2],
            pixels.dtype,
        ), data
        return pixels.shape[:2], pixels.ravel().tolist()

    def by_pillow(data):
        found = Image.open(io.BytesIO(data))
        # Pillow cuts deep colour to 8 bits, and does not apply palettes.
        if found.mode in ("L", "I", "I;16") or (
            found.mode == "RGB" and decoding.describe(io.BytesIO(data)).dtype == "u1"
        ):
            return found.size[::-1], np.array(found).ravel().tolist()
        return None

    inputs = mutations(files, 1500, 100 if kind == "PNG" else 16)
    compare(map(with_right_checksums, inputs) if kind == "PNG" else inputs, by_us, by_pillow)


def test_wav_agrees_with_libsndfile():
    sound = np.random.default_rng(0).integers(-9000, 9000, (40, 2)).astype("i2")
    files = [
        written(soundfile.write, sound, 8000, kind, format="WAV") for kind in ("PCM_16", "PCM_24")
    ]

    def by_us(data):
        clip = clips.open_clip(io.BytesIO(data))
        return clip.rate, exactly(clips.decode(clip, clips.AudioOptions(), None, lambda peak: None))

    def by_libsndfile(data):
        with soundfile.SoundFile(io.BytesIO(data)) as file:
            samples = file.read(999, "float32", always_2d=True)
        return (file.samplerate, exactly(samples)) if len(samples) else None  # We read past a 0.

    compare(mutations(files, 1500, 48), by_us, by_libsndfile)


def test_csv_agrees_with_the_csv_module(tmp_path):
    text = 'file,label\r\na.png,cat\r\n"b,c.png","d ""e"""\r\nf.png,"g\nh"\r\n#4.png,é\r\n'
    path = tmp_path / "t.csv"

    def by_us(data):
        path.write_bytes(data)
        ours(read_table, path, [0, 1])
        table = read_table(path, ["file", "label"], as_text=["label"])
        return list(zip(*table.columns.values(), strict=True))

    def by_csv(data):
        lines = io.StringIO(data.decode(), newline="")
        header, *rows = filter(None, csv.reader(lines, strict=True, skipinitialspace=True))
        cells = [cell for row in rows for cell in row]
        # We also trim cells, and pass over comments and repeated headers.
        plain = all(cell and cell == cell.strip().strip("\0\x1a") for cell in cells)
        if plain and header == ["file", "label"] and header not in rows and b"\n# " not in data:
            return [(file, label) for file, label in rows]
        return None

    compare(mutations([text.encode(), text.encode("utf-16")], 400), by_us, by_csv)
