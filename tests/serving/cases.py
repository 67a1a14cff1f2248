"""For each kind of data, a sequence and the requests that stand for its samples, in their order."""

import json
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import soundfile
import tokenizers

import keras_stream as ks
from tests.support.clips import write_video
from tests.support.helpers import photo, save_image
from tests.support.scans import affine_of, noise, save_scan
from tests.support.tables import encoded, tar

A = ks.augment
HERE = {"workers": 0, "batch_size": 8}
CASES = {}
TEXTS = ["the cat sat", "a dog, the end", "cat", "the unheard-of dog sat on the cat"]
ROWS = [
    {"id": 11, "town": "Ash", "rooms": 3, "area": 61.5, "sold": True, "price": 2.5},
    {"id": 12, "town": "Elm", "rooms": 4, "area": None, "sold": False, "price": 3.5},
    {"id": 13, "town": "Oak", "rooms": None, "area": 0.1, "sold": True, "price": 1.25},
    {"id": 14, "town": "Elm", "rooms": 1, "area": 1e6, "sold": False, "price": 9.0},
]


def case(function):
    CASES[function.__name__] = function
    return function


def variants(function, **each):
    for name, options in each.items():
        CASES[f"{function.__name__}, {name}"] = lambda options=options: function(**options)


def photos(suffix=".jpg", folder="secret"):
    paths = [Path(f"{folder}/{'ab'[at // 2]}/{at}{suffix}") for at in range(4)]
    for at, path in enumerate(paths):
        save_image(path, photo(70 + 9 * at, 120 - 13 * at, seed=at))
    return paths


def sounds():
    paths = [Path(f"secret/{'ab'[at // 2]}/{at}.wav") for at in range(4)]
    for at, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, np.sin(np.arange(4000 + 700 * at) / (at + 2)) / 2, 8000)
    return paths


def clips():
    paths = [Path(f"secret/{name}/0.mp4") for name in "ab"]
    for at, path in enumerate(paths):
        path.parent.mkdir(parents=True)
        write_video(path, count=12 + 5 * at)
    return paths


def with_paths(rows):
    return [row | {"file": Path(row["file"])} for row in rows]


def table(rows, name="secret.csv"):
    frame = pd.DataFrame(rows).convert_dtypes()
    if name.endswith(".jsonl"):
        Path(name).write_text("\n".join(map(json.dumps, rows)))
    elif name.endswith(".csv"):
        frame.to_csv(name, index=False)
    else:
        frame.to_parquet(name)
    return name


def word_pieces(**padding):
    words = ["[UNK]", "[CLS]", "[SEP]", "[PAD]", "the", "cat", "dog", "s", "##at", "a", ","]
    model = tokenizers.models.WordPiece({word: at for at, word in enumerate(words)})
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.enable_padding(pad_id=3, **padding)
    return tokenizer


def images(suffix=".jpg", **options):
    paths = photos(suffix)
    return ks.ImageFolderSequence("secret", **options, **HERE), paths


variants(
    images,
    plain={"image_size": 24},
    bars={"image_size": (20, 30), "pad_to_aspect_ratio": True, "color_mode": "grayscale"},
    floats={"suffix": ".png", "image_size": 16, "dtype": "float32", "antialias": True},
    resized_crop={"image_size": None, "augment": [A.RandomResizedCrop(32), A.RandomFlip()]},
    crop={"shorter_side": 40, "augment": A.RandomCrop(32), "data_format": "channels_first"},
    crop_of_one_size={"image_size": 40, "augment": A.RandomCrop(32)},
    padded_crop={"image_size": 20, "augment": A.RandomCrop(24, padding=4, fill=(1, 2, 3))},
    steps={"image_size": None, "transform": A.Chain(A.Resize(shorter_side=30), A.CenterCrop(25))},
    largest={"image_size": None, "pad_to_largest": True, "pad_value": 7},
    mixing={"image_size": 16, "batch_augment": A.MixUp(0.2)},
)


@case
def deep_images():
    paths = [Path(f"secret/a/{at}.png") for at in range(2)]
    save_image(paths[0], photo()[..., 0].astype("uint16") * 257)
    save_image(paths[1], photo(seed=1)[..., 0].astype("uint16") * 200)
    return ks.ImageFolderSequence("secret", image_size=16, dtype="float32", **HERE), paths


@case
def view():
    seq, paths = images(image_size=24)
    changed = seq.with_options(image_size=40, augment=A.RandomCrop(30)).subset([3, 1])
    return changed, [paths[3].read_bytes(), str(paths[1])]


@case
def listed_with_columns():
    rows = [row | {"file": str(path)} for row, path in zip(ROWS, photos(), strict=True)]
    inputs = {"where": "town", "both": ["id", "price"], "price": "price", "id": "id"}
    options = {"input_columns": inputs, "categorical": ["where"], "image_size": 16}
    return ks.ImageListSequence.from_table(
        table(rows), "file", "sold", **options, **HERE
    ), with_paths(rows)


@case
def segmentation():
    paths = [Path(f"secret/{at}.jpg") for at in range(2)]
    for at, path in enumerate(paths):
        save_image(path, photo(seed=at))
        save_image(Path(f"masks/{at}.png"), photo()[..., 0] // 128)
    options = {"image_size": 30, "augment": [A.RandomAffine(10), A.RandomCrop(24)]}
    return ks.SegmentationSequence("secret", "masks", ignore_index=1, **options, **HERE), paths


@case
def detection():
    paths = photos()
    files = [{"id": at, "file_name": str(path)} for at, path in enumerate(paths)]
    boxes = [
        {"id": at, "image_id": at, "category_id": 5, "bbox": [2, 3, 50, 42]} for at in range(4)
    ]
    coco = {"images": files, "annotations": boxes, "categories": [{"id": 5, "name": "cat"}]}
    Path("boxes.json").write_text(json.dumps(coco))
    options = {"image_size": 48, "pad_to_aspect_ratio": True, "augment": A.RandomCrop(40)}
    return ks.DetectionSequence("boxes.json", images=".", **options, **HERE), paths


def audio(**options):
    paths = sounds()
    return ks.AudioFolderSequence("secret", **options, **HERE), paths


variants(
    audio,
    padded={"pad_value": -1},
    buckets={"buckets": [5000, 7000]},
    window={"output_sequence_length": 9000, "random_window": True, "sampling_rate": 16000},
    integers={"output_sequence_length": 5000, "dtype": "int16", "pad_value": 3},
)


def audio_segments(**options):
    rows = [
        {"file": str(path), "from": at / 20, "to": 0.4, "y": at} for at, path in enumerate(sounds())
    ]
    options |= {"start": "from", "end": "to", "lengths": True}
    return ks.AudioListSequence.from_table(table(rows), "file", "y", **options, **HERE), with_paths(
        rows
    )


variants(audio_segments, padded={}, fixed={"output_sequence_length": 2500}, buckets={"buckets": 2})


@case
def scans():
    paths = [Path(f"secret/{at}.nii.gz") for at in range(4)]
    for at, path in enumerate(paths):
        save_scan(path, noise((9 + at, 8, 7), at), affine_of((-1, 2, 1.5), (2, 0, 1)))
    return ks.VolumeSequence("secret", spacing=1.2, augment=A.RandomCrop((6, 6, 6)), **HERE), paths


@case
def video():
    paths = clips()
    options = {"frames": 3, "fps": 5, "random_window": True, "image_size": 24}
    return ks.VideoFolderSequence("secret", augment=A.RandomCrop(16), **options, **HERE), paths


@case
def video_segments():
    rows = [{"file": str(path), "from": 0.2, "to": 0.9, "y": 1} for path in clips()]
    options = {"start": "from", "end": "to", "frames": 2, "data_format": "channels_first"}
    return ks.VideoListSequence.from_table(table(rows), "file", "y", **options, **HERE), with_paths(
        rows
    )


def text(make=lambda: None, **options):
    for at, content in enumerate(TEXTS):
        Path(f"secret/{at // 2}").mkdir(parents=True, exist_ok=True)
        Path(f"secret/{at // 2}/{at}.txt").write_text(content)
    requests = [TEXTS[0], TEXTS[1].encode(), Path("secret/1/2.txt"), TEXTS[3]]
    return ks.TextFolderSequence("secret", tokenizer=make(), **options, **HERE), requests


def of_transformers():
    from transformers import PreTrainedTokenizerFast

    options = {"padding_side": "left", "truncation_side": "left", "model_max_length": 6}
    return PreTrainedTokenizerFast(tokenizer_object=word_pieces(), pad_token="[PAD]", **options)


def vectorization():
    return keras.layers.TextVectorization(vocabulary=["the", "cat", "dog", "é"])


variants(
    text,
    raw={"max_length": 9},
    tokenizers={"make": word_pieces, "padding_mask": True},
    cut={"make": word_pieces, "sequence_length": 5, "pad_value": 9},
    multiple={"make": lambda: word_pieces(pad_to_multiple_of=8, direction="left")},
    buckets={"make": word_pieces, "buckets": [4, 16]},
    transformers={"make": of_transformers, "padding_mask": True},
    vectorization={"make": vectorization},
)


def rows(name="secret.csv", as_text=False, **options):
    usual = {"default": -1, "categorical": ["town"], "x": ["town", "rooms", "area", "sold"]}
    seq = ks.TableSequence(table(ROWS, name), y="price", **usual | options, **HERE)
    spelt = [{key: "" if cell is None else str(cell) for key, cell in row.items()} for row in ROWS]
    return seq, spelt if as_text else ROWS


variants(
    rows,
    csv={},
    numbers_as_text={"as_text": True},
    parquet={"name": "secret.parquet", "default": {"rooms": 2, "area": float("nan")}},
    json={"name": "secret.jsonl", "categorical": {"town": ["Oak", "Elm", "Ash"], "rooms": None}},
    stacked={"x": {"row": ["area", "town", "rooms"], "id": "id"}, "cast": {"row": "float32"}},
    na_values={"na_values": ["0.1", "Oak", 4], "default": {"town": "?", "rooms": 0, "area": 0}},
    uncoded={"categorical": (), "cast": {"area": "float32", "rooms": "uint8"}, "default": 0},
)


def imputed(name="secret.csv", **options):
    unknown = {"id": 15, "town": None, "rooms": 9, "area": 7.0, "sold": None, "price": 1.0}
    each = [*ROWS, unknown]
    seq = ks.TableSequence(table(each, name), y="price", exclude=["id"], **options, **HERE)
    return seq.subset([4, 2, 1]), [each[at] for at in (4, 2, 1)]


variants(
    imputed,
    stacked={"stack": True, "impute": "median"},
    parquet={"name": "secret.parquet", "impute": "mean", "categorical": ["town", "rooms"]},
    text={"name": "secret.jsonl", "impute": "most_frequent"},
)


@case
def imputed_records():
    each = [{"town": row["town"], "area": row["area"] or np.nan, "price": 1.5} for row in ROWS]
    files = ks.write_tfrecords(each, "secret")
    return ks.TFRecordSequence(files, y="price", stack=True, impute="mean", **HERE), each


@case
def joined_tables():
    options = {"y": "price", "categorical": {"town": ["Ash", "Elm", "Oak"]}, "impute": "median"}
    sides = [table(ROWS), table(ROWS[1:], "secret.jsonl")]
    sequences = [ks.TableSequence(side, stack=True, **options, **HERE) for side in sides]
    return ks.concat(sequences), [*ROWS, *ROWS[1:]]


@case
def imputed_in_training():
    each = [{"a": None if at % 3 == 0 else at / 7, "y": at} for at in range(12)]
    seq = ks.TableSequence(table(each), y="y", stack=True, impute="mean", **HERE)
    return seq.split(0.25, shuffle=False, stratify=False)[1], each[9:]


def dates(name="secret.csv", days=("31/12/2024 23:10", "02/01/2025 04:00", None), records=False):
    each = [{"when": day} for day in days]
    x = ["when.month", "when.weekday", "when.hour"]
    options = {"x": x, "categorical": x[1:2], "default": -1, **HERE}
    if records:
        return ks.TFRecordSequence(ks.write_tfrecords(each[:2], "secret"), **options), each[:2]
    return ks.TableSequence(table([row | {"n": 1} for row in each], name), **options), each


variants(dates, csv={}, records={"records": True})


@case
def typed_dates():
    moments = pd.date_range("2024-12-31 22:00", periods=3, freq="h", tz="Asia/Tokyo")
    frame = pd.DataFrame({"when": moments})
    requests = [{"when": moments[0]}, *({"when": moment.isoformat()} for moment in moments[1:])]
    return ks.TableSequence(frame, ["when", "when.hour", "when.year"], **HERE), requests


@case
def lone_column():
    seq = ks.TableSequence(
        table([{"text": t} for t in TEXTS]), "text", tokenizer=word_pieces(), **HERE
    )
    return seq, TEXTS


def pairs(make=word_pieces, **options):
    each = [{"a": first, "b": second} for first, second in zip(TEXTS, TEXTS[::-1], strict=True)]
    return ks.TableSequence(table(each), tokenizer={("a", "b"): make()}, **options, **HERE), each


variants(
    pairs, cut={"sequence_length": 8, "padding_mask": True}, transformers={"make": of_transformers}
)


def words(make):
    each = [{"words": text.split(), "tags": ["O"] * len(text.split())} for text in TEXTS]
    name = table(each, "secret.jsonl")
    seq = ks.TableSequence(name, "words", "tags", tokenizer=make(), padding_mask=True, **HERE)
    return seq, [row["words"] for row in each]


variants(words, tokenizers={"make": word_pieces}, vectorization={"make": vectorization})


@case
def without_header():
    Path("secret.csv").write_text("1,2.5,0\n3,4.5,1\n")
    seq = ks.TableSequence("secret.csv", {"row": [0, 1]}, 2, **HERE)
    return seq, [{0: 1, 1: 2.5}, {"0": "3", "1": 4.5}]


@case
def lists_and_records():
    rows = [
        {"tags": ["a", "b"][:at], "steps": [0.5] * (at + 1), "pair": [at, 2], "meta": {"age": at}}
        for at in range(3)
    ]
    options = {"categorical": ["tags"], "lengths": True, "pad_value": {"steps": -2}}
    return ks.TableSequence(table(rows, "secret.jsonl"), **options, **HERE), rows


@case
def table_of_media():
    pairs = zip(photos(), sounds(), strict=True)
    rows = [{"photo": a.read_bytes(), "sound": b.read_bytes(), "n": 1} for a, b in pairs]
    options = {"image_size": 20, "augment": A.RandomCrop(16), "sampling_rate": 4000}
    return ks.TableSequence(table(rows, "secret.parquet"), **options, **HERE), rows


@case
def webdataset():
    files = [encoded(photo(seed=at), "JPEG") for at in range(2)]
    members = {"0.jpg": files[0], "0.cls": b"0", "1.jpg": files[1], "1.cls": b"1"}
    tar("secret.tar", members)
    seq = ks.WebDatasetSequence("secret.tar", "jpg;png", "cls", image_size=16, **HERE)
    return seq, [files[0], {"jpg": files[1]}]


@case
def records():
    rows = [
        {
            "image": encoded(photo(seed=at)),
            "grid": np.full((2, 3), at, "float16"),
            "ids": list(range(at + 1)),
            "town": "AshElm"[3 * at :][:3],
            "label": at,
        }
        for at in range(2)
    ]
    files = ks.write_tfrecords(rows, "secret")
    return ks.TFRecordSequence(files, y="label", categorical=["town"], image_size=16, **HERE), rows


@case
def arrays():
    x = {"image": np.stack([photo(), photo(seed=1)]), "more": (np.float32([0.1, 2]), np.eye(2))}
    seq = ks.ArraySequence(x, np.arange(2), augment=A.RandomCrop(16), **HERE)
    requests = [
        {"image": x["image"][at].tolist(), "more": [[0.1, 2][at], x["more"][1][at]]}
        for at in range(2)
    ]
    return seq, requests


@case
def arrays_of_text():
    return ks.ArraySequence(np.array(TEXTS), np.arange(4), **HERE), TEXTS


@case
def records_of_frames_and_masks():
    files = [[encoded(photo(seed=at + step)) for step in range(2 + at)] for at in range(2)]
    rows = [{"frames": own, "mask": encoded(photo()[..., 0] // 128)} for own in files]
    options = {"masks": ["mask"], "image_size": 20, "augment": A.RandomCrop(24, padding=4)}
    return ks.TFRecordSequence(ks.write_tfrecords(rows, "secret"), **options, **HERE), rows


@case
def array_files():
    Path("secret").mkdir()
    for at in range(2):
        np.savez(f"secret/{at}.npz", rad=np.ones((at + 2, 4), "float32"), label=at)
    seq = ks.ArrayFilesSequence("secret", x="rad", y="label", **HERE)
    return seq, ["secret/0.npz", np.ones((3, 4))]


SALES = [
    {
        "shop": shop,
        "day": f"{day + 1:02}.03.2024",
        "sold": None if day in (9, 10) else (day * 7 % 5 + 0.5) * shop,
        "price": None if day == 14 else 1 + day % 3 / 4,
        "weather": ["sun", "rain", None][day % 3] if day else "sun",
        "units": day * shop + 0.25,
    }
    for shop in (1, 20)
    for day in range(16)
]


def sales(length=3, **options):
    usual = {"series": "shop", "times": "day", "horizon": 2, "columns": ["sold", "units"]}
    return ks.WindowSequence(table(SALES), "units", length, **usual | options, **HERE)


def windows(span=3, reach=2, **options):
    seq, requests = sales(**options), []
    for start in (0, 16):
        for end in range(start + span, start + 17 - reach):
            past, future = SALES[start:end], SALES[end : end + reach]
            requests.append({"past": past, "future": future} if "future" in options else past)
    return seq, requests


variants(
    windows,
    plain={"default": 0},
    sampled={"impute": "median", "sampling_rate": 2, "span": 5, "reach": 4},
    scaled={"impute": "previous", "scale": "series", "columns": ["sold", "day.weekday"]},
    future={
        "impute": "previous",
        "scale": "series",
        "future": ["price"],
        "categorical": ["shop", "weather"],
    },
    from_last_row={"impute": "mean", "future": ["price"], "horizon": [0, 2]},
)


@case
def windows_of_arrays():
    data, known = np.arange(24, dtype="float32").reshape(12, 2) ** 2, np.cos(np.arange(12))
    seq = ks.WindowSequence(data, data[:, 0], 4, horizon=2, future=known, scale="series", **HERE)
    return seq, [{"past": data[:end], "future": known[end : end + 2]} for end in range(4, 11)]


def joined(join):
    seq, paths = images(image_size=24, augment=A.RandomCrop(20))
    options = {"image_size": 24, "augment": [A.RandomFlip(), A.RandomCrop(20)]}
    listed = table([{"file": str(paths[0]), "label": "c"}])
    more = ks.ImageListSequence.from_table(listed, "file", "label", **options, **HERE)
    return join([seq, more], transform=A.Resize(10)), [*paths, paths[0]]


variants(
    joined,
    concat={"join": ks.concat},
    mix={"join": lambda sides, **options: ks.mix(sides, [1, 3], **options)},
)


@case
def zipped():
    first, paths = images(image_size=24, labels=None, augment=A.RandomCrop(20))
    second = ks.TableSequence(table([{"text": t} for t in TEXTS]), "text", tokenizer=word_pieces())
    return ks.ZipSequence(first, second, **HERE), list(zip(paths, TEXTS, strict=True))
