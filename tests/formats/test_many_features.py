"""The work for a record grows in step with its features. It is counted, never timed."""

import io
import itertools
import tracemalloc

import numpy as np
import pytest

from keras_stream.formats.tfrecord import framing, scan, stats
from keras_stream.formats.tfrecord.example_table import PADDING, ExampleTable
from keras_stream.formats.tfrecord.messages import FLOAT, encode_example


def record(names):
    return encode_example(
        {name: (FLOAT, [np.float32(n).tobytes()]) for n, name in enumerate(names)}
    )


def table_of(records):
    ends = np.cumsum(list(map(len, records)))
    return ExampleTable(b"".join([*records, PADDING]), np.append(0, ends[:-1]), ends)


def counting(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(1) or real(*given))
    return calls


def test_small_is_per_feature():
    assert all(scan.is_small(40 * count, count) for count in (1, 1000, 2000, 20_000))
    assert not any(scan.is_small(200_000, count) for count in (1, 10))


@pytest.mark.parametrize("count", [1000, 2000])
def test_the_scan_takes_wide_records_many_at_a_time(monkeypatch, count):
    monkeypatch.setattr(framing, "CHUNK", 1 << 20)
    parsed = counting(monkeypatch, scan, "parse_example")
    tables = counting(monkeypatch, stats.Survey, "add_table")
    content = b"".join(framing.frame(record(f"feature{n}" for n in range(count)))) * 100
    index = scan.scan_shard(io.BytesIO(content), True, None)
    assert (index.examples, len(index.features)) == (100, count)
    assert len(parsed) <= 17 and len(tables) <= 3


def test_names_that_share_a_hash_are_told_apart():
    names = [
        f"layer_{a:02}_head_{b:02}_unit_{c:02}" for a, b, c in itertools.product(range(9), repeat=3)
    ]
    names += ["tab\there", "nul\0", "nul"]
    table = table_of([record(names)] * 3)
    columns = table.columns()
    assert [table.gather(columns[name]).view("<f4").tolist() for name in names] == [
        [n] * 3 for n in range(len(names))
    ]


def test_one_wide_record_does_not_multiply_the_work_for_the_others():
    records = [record(map(str, range(2000))), *[record(["0"])] * 10_000]
    tracemalloc.start()
    try:
        assert len(table_of(records).columns()["0"].rows) == 10_001
        assert tracemalloc.get_traced_memory()[1] < 10e6
    finally:
        tracemalloc.stop()
