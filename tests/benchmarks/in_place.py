"""Archives, WebDataset shards and tables."""

import functools
import io
import itertools
import os
import statistics
import tarfile
import time
import zipfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import keras_stream as ks
from keras_stream._util.machine import usable_cores
from tests.benchmarks import photos
from tests.benchmarks.footprint import settled_megabytes
from tests.benchmarks.measure import (
    alone,
    in_turns,
    iteration_rate,
    limit_row,
    medians,
    ratio_rows,
    tf_data_settings,
)
from tests.benchmarks.peers import quick_decode

NAMES = [f"c{at}" for at in range(20)]
BATCH = 1024


def made(path, write):
    if not path.exists():
        write(partial := path.with_name(f"partial-{path.name}"))
        partial.rename(path)
    return path


def photo_bytes(settings, count):
    """Each differs in a comment, or Parquet would store it only once."""
    files = itertools.cycle(photos.originals(settings))
    for number, content in zip(range(count), map(Path.read_bytes, files), strict=False):
        yield content[:2] + b"\xff\xfe\0\x09%07d" % number + content[2:]


def write_tar(members, path):
    with tarfile.open(path, "w") as archive:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))


def write_zip(members, method, path):
    with zipfile.ZipFile(path, "w", method, compresslevel=1) as archive:
        for name, content in members:
            archive.writestr(name, content)


def by_class(contents):
    return ((f"class{n % 10}/photo_{n:07}.jpg", it) for n, it in enumerate(contents))


def photo_table(settings, count):
    def write(path):
        import datasets

        features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(10))
        images = [{"bytes": it, "path": None} for it in photo_bytes(settings, count)]
        rows = {"image": images, "label": np.arange(count) % 10}
        datasets.Dataset.from_dict(rows, features).to_parquet(path)

    return made(settings.scratch / f"photos{count}.parquet", write)


def table_of_photos(path):
    return ks.TableSequence(path, "image", "label", image_size=photos.SIZE, verbose=False)


def archives(settings, count=1280):
    def archive(name, write, *how):
        members = by_class(photo_bytes(settings, count))
        return photos.ours(made(settings.scratch / name, functools.partial(write, members, *how)))

    def unpack(folder):
        for name, content in by_class(photo_bytes(settings, count)):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(content)

    contenders = {
        "our rate on the folder": photos.ours(made(settings.scratch / "unpacked", unpack)),
        "a stored zip": archive("stored.zip", write_zip, zipfile.ZIP_STORED),
        "a deflated zip": archive("deflated.zip", write_zip, zipfile.ZIP_DEFLATED),
        "a tar": archive("photos.tar", write_tar),
        "Parquet": table_of_photos(photo_table(settings, count)),
    }
    rates = in_turns(contenders, 4 * settings.rounds)
    for name in list(contenders)[1:]:
        target = {"our rate on the folder": 0.8 if "deflated" in name else 0.95}
        yield from ratio_rows(f"JPEGs in {name}", rates, target, name)


def under_torch(data, batch_size=32, **options):
    from torch.utils.data import DataLoader

    return DataLoader(data, batch_size, num_workers=usable_cores(), prefetch_factor=4, **options)


def webdataset_shards(settings, count=4000):
    def write(folder):
        folder.mkdir()
        numbered = enumerate(photo_bytes(settings, count))
        for shard in range(8):
            own = itertools.islice(numbered, count // 8)
            pairs = ([(f"{n}.jpg", it), (f"{n}.cls", b"%d" % (n % 10))] for n, it in own)
            write_tar(itertools.chain.from_iterable(pairs), folder / f"{shard}.tar")

    pattern = str(made(settings.scratch / "shards", write) / "{0..7}.tar")

    def ours():
        return iteration_rate(ks.WebDatasetSequence(pattern, "jpg", "cls", image_size=photos.SIZE))

    def theirs():
        import webdataset

        data = webdataset.WebDataset(pattern, shardshuffle=8).shuffle(200, initial=200)
        data = data.map(lambda it: (quick_decode(it["jpg"]), int(it["cls"]))).batched(32)
        return iteration_rate(under_torch(data, None))

    rates = medians({"ours": ours, "webdataset under torch": theirs}, settings.rounds)
    yield from ratio_rows("WebDataset shards of JPEGs", rates, {"webdataset under torch": 1.5})


def as_hub_dataset(settings, path):
    """Converted to Arrow once, and then mapped, as `load_dataset` leaves it."""
    import datasets

    return datasets.Dataset.from_parquet(str(path), cache_dir=str(settings.scratch / "hub"))


def parquet_photos(settings):
    path = photo_table(settings, 4000)

    def theirs():
        import datasets

        def decode(rows):
            return {**rows, "image": [quick_decode(it["bytes"]) for it in rows["image"]]}

        data = as_hub_dataset(settings, path).cast_column("image", datasets.Image(decode=False))
        return iteration_rate(under_torch(data.with_transform(decode), shuffle=True))

    peer = "Hugging Face datasets under torch"
    contenders = {"ours": lambda: iteration_rate(table_of_photos(path)), peer: theirs}
    yield from ratio_rows("Parquet with JPEGs", medians(contenders, settings.rounds), {peer: 1.5})


def number_table(settings, count):
    def write(path):
        rng, schema = np.random.default_rng(0), pa.schema((name, "float32") for name in NAMES)
        with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
            for _ in range(count // 1_000_000):
                writer.write_table(pa.table(list(rng.random((20, 1_000_000), "float32")), NAMES))

    return made(settings.scratch / f"numbers{count}.parquet", write)


def table_of_numbers(path):
    return ks.TableSequence(path, {"row": NAMES[1:]}, NAMES[0], batch_size=BATCH, verbose=False)


def for_a_while(batches, seconds=4):
    batches = iter(batches)
    yield next(batches)
    deadline = time.perf_counter() + seconds
    yield from itertools.takewhile(lambda _: time.perf_counter() < deadline, batches)


def numbers(settings):
    path = number_table(settings, 10_000_000)

    def rate(data):
        return iteration_rate(for_a_while(data), BATCH)

    def hub(shuffled_on_disk):
        data = as_hub_dataset(settings, path)
        if shuffled_on_disk:  # Its quick way: a shuffle of shards and of a buffer, not of all rows.
            data = (
                data.to_iterable_dataset(1024).with_format("arrow").shuffle(0, buffer_size=100_000)
            )
        else:
            data = data.shuffle(0).with_format("arrow")
        return rate(np.stack(it.columns, axis=1) for it in data.iter(BATCH))

    def mapped_copy():
        def write(file):
            rows = np.lib.format.open_memmap(file, "w+", "float32", (10_000_000, 20))
            for at, name in enumerate(NAMES):
                rows[:, at] = pq.read_table(path, columns=[name])[name]

        return made(settings.scratch / "numbers.npy", write)

    def tf_data(parallel):
        """It reads no Parquet, so it gets the rows as a file of its own, and a shuffle buffer."""
        import tensorflow as tf

        data = tf.data.FixedLengthRecordDataset(str(copy), 80, 128, buffer_size=1 << 22)
        data = data.shuffle(100_000).batch(BATCH)
        decode = functools.partial(tf.io.decode_raw, out_type=tf.float32)
        data = data.map(decode, parallel, deterministic=False)
        return rate(data.prefetch(parallel))

    copy, start = mapped_copy(), time.perf_counter()
    table_of_numbers(path)
    yield (
        "First use of 10,000,000 rows of 20 numbers",
        f"{time.perf_counter() - start:.1f} s",
        *[""] * 4,
    )
    contenders = {
        "ours": lambda: rate(table_of_numbers(path)),
        **tf_data_settings("tf.data", tf_data),
    }
    contenders |= {f"Hugging Face datasets/{it}": functools.partial(hub, it) for it in (0, 1)}
    targets = {"tf.data": 3, "Hugging Face datasets": 3}
    work = "10,000,000 rows of 20 numbers, batch 1,024"
    yield from ratio_rows(work, medians(contenders, settings.rounds), targets)


def unchanged(x, y):
    return x, y


def transformed_rows(settings):
    """Read in this process, so that its CPU time is all that the rows cost."""
    path, steps = number_table(settings, 1_000_000), 50

    def rate(x):
        options = {"batch_size": BATCH, "transform": unchanged, "workers": 0, "verbose": False}
        batches = iter(ks.TableSequence(path, x, NAMES[0], **options))
        next(batches)
        start = time.process_time()
        rows = sum(len(y) for _, y in itertools.islice(batches, steps))
        return rows / (time.process_time() - start)

    forms = {"one stacked row": {"row": NAMES[1:]}, "a dict of columns": NAMES[1:]}
    contenders = {name: functools.partial(rate, x) for name, x in forms.items()}
    for name, rows in medians(contenders, settings.rounds).items():
        work = f"An identity `transform` on 20 numbers as {name}: CPU time a row"
        yield limit_row(work, 1e6 / rows, 20, "µs")


def held_by(make, batches):
    """Megabytes over the parent and its workers, and the seconds to the first batch."""
    make().close()

    def run():
        before, start = settled_megabytes(), time.perf_counter()
        with make() as data:
            each = iter(data)
            next(each)
            seconds = time.perf_counter() - start
            for _ in itertools.islice(each, batches):
                pass
            time.sleep(1)
            return settled_megabytes() - before, seconds

    return [statistics.median(it) for it in zip(*(alone(run) for _ in range(3)), strict=True)]


def table_memory(settings):
    for count in (1_000_000, 10_000_000):
        held, _ = held_by(functools.partial(table_of_numbers, number_table(settings, count)), 900)
        yield limit_row(f"A table of {count:,} rows: memory added", held, 600, "MB")


def million_members(settings):
    from tests.support.tables import encoded

    content, figures = encoded(np.zeros((8, 8), "uint8")), []
    for count in (100_000, 1_000_000):
        members = by_class(itertools.repeat(content, count))
        write = functools.partial(write_zip, members, zipfile.ZIP_STORED)
        path = made(settings.scratch / f"members{count}.zip", write)
        figures.append(held_by(functools.partial(photos.ours, os.fspath(path), image_size=8), 60))
    work, ((few, _), (many, seconds)) = "A zip of 1,000,000 members", figures
    yield limit_row(f"{work}: reopened, to the first batch", seconds, 2, "s")
    yield limit_row(f"{work}: memory a member", (many - few) / 0.9, 150, "bytes")


def wide_csv(settings):
    path = settings.scratch / "wide.csv"
    header = ",".join(["label", *(f"pixel{number}" for number in range(784))])
    pixels = np.random.default_rng(0).integers(0, 256, (1000, 785))
    np.savetxt(path, pixels, "%d", ",", header=header, comments="")

    def seconds_to_open():
        os.utime(path)  # Its copy is then made anew.
        sequence, start = ks.TableSequence, time.perf_counter()
        sequence(path, y="label", verbose=False)
        return time.perf_counter() - start

    seconds = medians({"ours": seconds_to_open}, settings.rounds)["ours"]
    yield limit_row("A CSV file of 1,000 rows and 785 columns: first use", seconds, 1, "s")


CASES = [
    *(archives, webdataset_shards, parquet_photos, numbers, table_memory, million_members),
    *(wide_csv, transformed_rows),
]
