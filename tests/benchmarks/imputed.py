"""Tables with `stack` and `impute`, against our own rate on a table without nulls."""

import functools
import time
import tracemalloc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import keras_stream as ks
from tests.benchmarks.in_place import (
    BATCH,
    NAMES,
    for_a_while,
    held_by,
    made,
    number_table,
    table_of_numbers,
)
from tests.benchmarks.measure import alone, iteration_rate, limit_row, medians, ratio_rows

MISSING_SHARE = 0.1
MOST_GROWTH = 20
"""The megabytes that ten times the rows may add."""


def table_with_nulls(settings, count):
    """Like `number_table`, with nulls in all columns but the first."""

    def write(path):
        rng, schema = np.random.default_rng(0), pa.schema((name, "float32") for name in NAMES)
        step = min(count, 1_000_000)
        with pq.ParquetWriter(path, schema, use_dictionary=False) as writer:
            for _ in range(count // step):
                label, *inputs = rng.random((len(NAMES), step), "float32")
                inputs = [pa.array(own, mask=rng.random(step) < MISSING_SHARE) for own in inputs]
                writer.write_table(pa.table([label, *inputs], NAMES))

    return made(settings.scratch / f"nulls{count}.parquet", write)


def imputed(path):
    options = {"stack": True, "impute": "median", "batch_size": BATCH, "verbose": False}
    return ks.TableSequence(path, y=NAMES[0], **options)


def seconds_to_fit(path):
    seq, start = imputed(path), time.perf_counter()
    assert len(seq.imputed) == len(NAMES) - 1
    return time.perf_counter() - start


def megabytes_to_fit(path):
    seq = imputed(path)
    tracemalloc.start()
    assert seq.imputed
    return tracemalloc.get_traced_memory()[1] / 1e6


def imputed_rate(settings, count=10_000_000):
    plain, with_nulls = number_table(settings, count), table_with_nulls(settings, count)
    table_of_numbers(plain).close()
    seconds = seconds_to_fit(with_nulls)
    yield f"The exact medians of {count:,} rows of 19 numbers", f"{seconds:.1f} s", *[""] * 4
    peer = "our rate without nulls"
    contenders = {
        "ours": lambda: iteration_rate(for_a_while(imputed(with_nulls)), BATCH),
        peer: lambda: iteration_rate(for_a_while(table_of_numbers(plain)), BATCH),
    }
    work = f"{count:,} rows with `stack` and `impute`, batch 1,024"
    yield from ratio_rows(work, medians(contenders, settings.rounds), {peer: 0.8})


def imputed_memory(settings, count=1_000_000):
    paths = [table_with_nulls(settings, rows) for rows in (count, 10 * count)]
    figures = {
        "held while reading": [held_by(functools.partial(imputed, it), 900)[0] for it in paths],
        "peak of the medians": [alone(functools.partial(megabytes_to_fit, it)) for it in paths],
    }
    for what, (few, many) in figures.items():
        yield f"`stack` and `impute` on {count:,} rows: {what}", f"{few:.0f} MB", *[""] * 4
        yield limit_row(f"Added by ten times the rows: {what}", many - few, MOST_GROWTH, "MB")


CASES = [imputed_rate, imputed_memory]
