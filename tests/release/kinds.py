"""The sequences of tables, series, text, boxes and video, and the views, whose states are saved."""

import json
import tarfile
from functools import partial
from io import BytesIO

import numpy as np
import pandas as pd

import keras_stream as ks
from tests.release import inputs, stored
from tests.release.inputs import FIXTURES, NAMES, NUMBERS, PHOTOS, SOUNDS, X, Y, tokenize
from tests.release.stored import (
    SHARDS,
    arrays,
    folder,
    labelled,
    listed,
    plain,
    records,
    seeded,
    stream,
    table,
)
from tests.support import tables

rows, shards = seeded(ks.TableSequence), seeded(ks.WebDatasetSequence)
windows = partial(seeded(ks.WindowSequence), shuffle=True)
tokens, texts = seeded(ks.TokenSequence), seeded(ks.TextFolderSequence)
boxes = partial(seeded(ks.DetectionSequence), image_size=None)
videos = partial(seeded(ks.VideoFolderSequence), frames=2, image_size=None)
video_list = partial(seeded(ks.VideoListSequence), frames=2, image_size=None)

TABLES, TARS, VIDEOS = FIXTURES / "tables", FIXTURES / "tars", FIXTURES / "videos"
SERIES = np.arange(80, dtype=np.float32).reshape(40, 2)
PARTS = ["parts/a.csv", "parts/b.csv"]
HOST = {"num_shards": 2, "shard_index": 1}
OUTPUTS = {"animal": "name", "size": "real", "both": ["number", "real"]}
# For `json.loads`. A state digests the tokenizer of labels, and ours would differ by byte code.
TRANSCRIPTS = [str([n] * (1 + n % 4)) for n in NUMBERS]


def write_tables(path):
    for ending in ("parquet", "arrow", "feather"):
        tables.write(path / f"rows.{ending}", inputs.rows())
    nested = {
        "image": [inputs.png(inputs.pixels(n)) for n in NUMBERS],
        "mask": [inputs.png(inputs.mask(n)) for n in NUMBERS],
        "ragged": [list(range(1 + n % 4)) for n in NUMBERS],
        "pair": [[n, n / 2] for n in NUMBERS],
        "tags": stored.TAGS,
        "record": [{"a": n, "b": NAMES[n]} for n in NUMBERS],
    }
    tables.write(path / "nested.parquet", nested)


def write_tars(path):
    path.mkdir()
    for number in range(2):
        with tarfile.open(path / f"{number}.tar", "w") as archive:
            for n in NUMBERS[number::2]:
                members = {"png": inputs.png(inputs.pixels(n)), "cls": b"%d" % Y[n]}
                for ending, content in {**members, "txt": NAMES[n].encode()}.items():
                    info = tarfile.TarInfo(f"{n:02}.{ending}")
                    info.size = len(content)
                    archive.addfile(info, BytesIO(content))


def write_videos(path):
    """Frames as PNG, so that no decoder has a say."""
    import av

    for n in range(6):
        (path / NAMES[n]).mkdir(parents=True, exist_ok=True)
        with av.open(str(path / NAMES[n] / f"{n}.mov"), "w") as container:
            video = container.add_stream("png", 10)
            video.height, video.width, video.pix_fmt = 8, 8, "rgb24"
            for at in range(4):
                frame = av.VideoFrame.from_ndarray(inputs.pixels(10 * n + at), "rgb24")
                container.mux(video.encode(frame))
            container.mux(video.encode())


def write_box_records(path):
    ks.pack(boxes("coco.json", "images"), path, workers=0, num_shards=1)


WRITERS = {
    TABLES: write_tables,
    TARS: write_tars,
    VIDEOS: write_videos,
    FIXTURES / "boxes": write_box_records,
}

CONTAINERS = {
    "csv": lambda: "rows.csv",
    "csv files": lambda: "parts",
    "jsonl": lambda: "lines/rows.jsonl",
    "parquet": lambda: TABLES / "rows.parquet",
    "arrow": lambda: TABLES / "rows.arrow",
    "feather": lambda: TABLES / "rows.feather",
    "frame": lambda: pd.DataFrame(inputs.rows()),
}
SELECTIONS = {
    "classes": {"x": "id", "y": "name"},
    "options": {
        "x": {"row": ["real", "holes", "town"], "text": "text", "id": "id"},
        "y": "name",
        "class_names": ["dog", "cat"],
        "label_mode": "categorical",
        "categorical": ["town"],
        "cast": {"id": "int16"},
        "default": {"holes": -1},
        "tokenizer": tokenize,
        "sample_weight": "real",
    },
}


def in_container(container, selection):
    return rows(CONTAINERS[container](), **SELECTIONS[selection])


def nested(*arguments, **options):
    return rows(TABLES / "nested.parquet", *arguments, **options)


def sides():
    return [plain(12), plain(6, 100)]


RESUMABLE = {
    **{
        f"rows of {container}, {selection}": partial(in_container, container, selection)
        for container in CONTAINERS
        for selection in SELECTIONS
    },
    "rows, all columns": lambda: rows("rows.csv", y="number", default=0),
    "rows, outputs": lambda: rows("rows.csv", ["id", "real"], OUTPUTS),
    "rows, text labels": lambda: rows("rows.csv", "id", "name", label_mode="text"),
    "rows, vocabulary": lambda: rows("rows.csv", "town", categorical={"town": ["Pune", "Oslo"]}),
    "rows, skipped": lambda: rows("rows.csv", "id", "holes", on_error="skip", verbose=False),
    "rows, listed backwards": lambda: rows(PARTS[::-1], "id", "name"),
    "rows, images": lambda: nested("image", "mask", masks=["mask"], image_size=None),
    "rows, lists": lambda: nested(["ragged", "pair"], "tags", label_mode="tags", lengths=True),
    "rows, list default": lambda: nested("pair", default={"pair": [0, 1]}),
    "rows, records": lambda: nested("record", "record.b"),
    "webdataset": lambda: shards(TARS, "png", "cls", image_size=None),
    "webdataset, one shard": lambda: shards(TARS / "0.tar", "__key__", "txt", batch_size=2),
    "webdataset, tokens": lambda: shards(TARS, "txt", "cls", tokenizer=tokenize),
    "windows": lambda: windows(SERIES, SERIES[5:, 0], 5),
    "windows, no targets": lambda: windows("tall.npy", None, 4, 50, 2, start_index=3),
    "windows, horizon": lambda: windows(SERIES, None, 5, horizon=2),
    "windows, series": lambda: windows(SERIES, None, 3, horizon=[2], series=np.arange(40) % 2),
    "windows of a table": lambda: windows(
        "rows.csv", "real", 3, horizon=1, columns=["real", "number"], times="id", series="shop"
    ),
    "windows of files": lambda: windows(PARTS, None, 3, columns=["id"], series="__file__"),
    "windows, listed backwards": lambda: windows(
        PARTS[::-1], None, 3, columns=["id"], series="__file__"
    ),
    "tokens": lambda: tokens("tokens", 6, "uint16"),
    "tokens, listed backwards": lambda: tokens(["tokens/b.bin", "tokens/a.bin"], 6, "uint16"),
    "tokens npy": lambda: tokens("tokens.npy", 4, batch_size=40),
    "tokens of texts": lambda: tokens("texts", 8, tokenizer=tokenize, end_token=0),
    "tokens of a column": lambda: tokens(
        "rows.csv", 16, tokenizer=tokenize, column="text", end_token=False
    ),
    "texts": lambda: texts("texts"),
    "texts, tokenizer": lambda: texts("texts", tokenizer=tokenize, padding_mask=True, buckets=2),
    "coco": lambda: boxes("coco.json", "images"),
    "coco class_names": lambda: boxes("coco.json", "images", class_names=["dog", "cat"]),
    "voc": lambda: boxes("voc", "images"),
    "yolo": lambda: boxes("yolo/labels", class_names=["cat", "dog"]),
    "box records": lambda: boxes(FIXTURES / "boxes"),
    "videos": lambda: videos(VIDEOS, batch_size=2),
    "video list": lambda: video_list(sorted(VIDEOS.glob("*/*")), list(range(6)), batch_size=2),
    "table inputs": lambda: table("name", input_columns=["number", "real"]),
    "table coded inputs": lambda: table(
        "real", input_columns={"row": ["number", "weight"], "name": "name"}, categorical=["name"]
    ),
    "table outputs": lambda: table(OUTPUTS, weight_column="weight"),
    "table outputs, one list of names": lambda: table(
        {"a": "name", "b": "name"}, class_names=dict.fromkeys("ab", ("dog", "cat"))
    ),
    "table with a missing file": lambda: table.func(
        "gone.csv", "file", "name", **table.keywords, on_error="skip"
    ),
    "list sequences": lambda: listed(
        PHOTOS, [list(range(1 + n % 3)) for n in NUMBERS], label_mode="sequence"
    ),
    "list transcripts": lambda: stored.sound_list(SOUNDS, TRANSCRIPTS, tokenizer=json.loads),
    "list transcripts, mask": lambda: stored.sound_list(
        SOUNDS, TRANSCRIPTS, tokenizer=json.loads, sequence_length=3, padding_mask=True
    ),
    "concat": lambda: ks.concat(*sides()),
    "concat of files": lambda: ks.concat(
        folder("photos"), listed(["images/00.png", "images/01.png", "images/02.png"], ["fox"] * 3)
    ),
    "concat of tables": lambda: ks.concat([rows(path, "id", "name") for path in PARTS]),
    "concat of own files": lambda: ks.concat(stream(inputs.Filed()), stream(inputs.Keyed())),
    "concat of a balanced side": lambda: ks.concat(labelled(balance=True), labelled(6, 100)),
    "mix": lambda: ks.mix(sides(), [1, 2]),
    "mix, rounded": lambda: ks.mix(sides(), [6, 1], num_samples=10),
    "mix of a mix": lambda: ks.mix([ks.mix(sides(), [1, 1]), plain(4, 200)], [3, 1]),
    "mix, ordered": lambda: ks.mix(sides(), [1, 2]).ordered(),
    "mix, tiny side": lambda: ks.mix(sides(), [99, 1]),
    "balance by name": lambda: table(OUTPUTS, balance="animal"),
    "subset": lambda: labelled(20).subset([9, 3, 4, 17, 0, 11]),
    "sample": lambda: labelled(30).sample(10, seed=1),
    "sample of a table": lambda: rows("rows.csv", "id", "name").sample(10),
    "ordered by a seed": lambda: arrays(X, Y).ordered(seed=3),
    "with_options": lambda: folder("photos").with_options(batch_size=5),
    "folds": lambda: folder("photos").folds(3)[1][0],
    "folds by groups": lambda: labelled(24).folds(3, groups=np.arange(24) // 3)[0][0],
    "folds of windows": lambda: windows(SERIES, None, 3, horizon=1).folds(3)[1][0],
    "split by groups": lambda: labelled(24).split(0.25, groups=np.arange(24) // 6)[0],
    "split at the end": lambda: plain(20).split(0.2, shuffle=False, gap=2)[0],
    "split with ties": lambda: arrays(SERIES, np.arange(40) // 4).split(0.1)[0],
    "split without labels": lambda: folder("photos", labels=None).split(0.5)[0],
    "split of a table": lambda: rows("rows.csv", "id", "name").split(0.25)[0],
    "split of table files": lambda: rows("parts", "id", "name").split(0.25)[0],
    "split of own files": lambda: stream(inputs.Filed()).split(0.25)[0],
    "split of windows": lambda: windows(SERIES, None, 3, horizon=1).split(0.25)[0],
    "split of a concat": lambda: ks.concat([rows(it, "id", "name") for it in PARTS]).split(0.25)[0],
    "zip with itself": lambda: ks.ZipSequence(*[plain()] * 2),
    "zip with itself, ordered": lambda: ks.ZipSequence(*[plain()] * 2).ordered(),
    "zip of a table": lambda: ks.ZipSequence(rows("rows.csv", "id"), stream(inputs.Filed())),
    "host of a table": lambda: rows("parts", "id", **HOST),
    "host of a table, listed backwards": lambda: rows(PARTS[::-1], "id", **HOST),
    "host of records": lambda: records(SHARDS, "id", **HOST),
    "host of own files": lambda: stream(inputs.Filed(), **HOST),
    "host of tokens": lambda: tokens("tokens", 6, "uint16", **HOST),
    "host of windows": lambda: windows(PARTS, None, 3, columns=["id"], series="__file__", **HOST),
    "host of windows, listed backwards": lambda: windows(
        PARTS[::-1], None, 3, columns=["id"], series="__file__", **HOST
    ),
    "host of three, windows listed backwards": lambda: windows(
        PARTS[::-1], None, 3, columns=["id"], series="__file__", num_shards=3, shard_index=1
    ),
    "host of a concat": lambda: ks.concat(listed(PHOTOS[6:]), listed(PHOTOS[:6]), **HOST),
    "host of a mix": lambda: ks.mix(sides(), [1, 2], **HOST),
    "host of a mix, rounded": lambda: ks.mix(sides(), [5, 1], **HOST),
    "host of a mix, lone sample": lambda: ks.mix([plain(1, 100), plain(19)], [1, 1], **HOST),
}

# The release split these, or drew from them, in a way that has been corrected since.
CORRECTED = {
    "mix, tiny side",
    "sample of a table",
    "folds of windows",
    "split with ties",
    "split without labels",
    "split of a table",
    "split of own files",
    "split of windows",
    "zip with itself, ordered",
    "host of three, windows listed backwards",
    "host of a mix, rounded",
    "host of a mix, lone sample",
}
