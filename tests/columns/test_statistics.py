"""Means, medians and most frequent values, against scikit-learn."""

import tracemalloc

import numpy as np
import pytest
from sklearn.impute import SimpleImputer

from keras_stream.columns import statistics
from keras_stream.errors import DataError


def hard_columns(rng, rows):
    normal = rng.normal(size=rows)
    return np.stack(
        [
            normal,
            normal.astype(np.float32),
            normal * 10.0 ** rng.integers(-200, 200, rows),
            1 + normal * 1e-15,
            rng.integers(0, 2, rows),
            np.arange(rows) % 2 * 1e9 - 7,
            rng.choice([-0.0, 0.0, -1.0, 5e-324], rows),
            np.full(rows, -3.5),
            np.where(rng.random(rows) < 0.5, np.nan, rng.integers(-40, 40, rows)),
        ],
        axis=1,
    )


@pytest.mark.parametrize("strategy", statistics.STRATEGIES)
@pytest.mark.parametrize("rows", [1, 2, 255, 256, 257, 3000, 3001])
def test_equal_to_scikit_learn(strategy, rows, monkeypatch):
    monkeypatch.setattr(statistics, "_ROOM", 1)  # The median then needs several passes.
    table = hard_columns(np.random.default_rng(rows), rows)
    table[0, -1] = 3
    found = statistics.fit_columns(
        [strategy] * table.shape[1], lambda: (table[at : at + 100].T for at in range(0, rows, 100))
    )
    expected = SimpleImputer(strategy=strategy).fit(table).statistics_
    np.testing.assert_allclose(found, expected, rtol=1e-9 * (strategy == "mean"), atol=1e-323)


@pytest.mark.parametrize("strategy", statistics.STRATEGIES)
def test_only_finite_values_count(strategy):
    block = [np.array([np.inf, 2, np.nan, np.inf]), np.full(4, np.nan)]
    assert statistics.fit_columns([strategy] * 2, lambda: [block]) == [2, None]


def test_the_median_needs_no_more_memory_for_more_rows():
    def peak(count):
        tracemalloc.start()
        statistics.fit_columns(
            ["median"], lambda: ([np.random.default_rng(n).random(50_000)] for n in range(count))
        )
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(40) < 1.2 * peak(4)


def test_too_many_different_values_are_refused(monkeypatch):
    monkeypatch.setattr(statistics, "MOST_COUNTED", 10)
    with pytest.raises(DataError, match=r"'price' has more than the limit.*median"):
        statistics.fit_columns(["most_frequent"], lambda: [[np.arange(11.0)]], ["price"])
