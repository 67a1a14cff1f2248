"""The sequence for time series."""

import functools
from collections.abc import Sequence
from typing import Any

from keras_stream._util.checks import check_choice
from keras_stream.data.series.opening import Windows
from keras_stream.data.series.source import WindowOptions
from keras_stream.sequences.batch_layers import checked_options
from keras_stream.sequences.stream import StreamSequence
from keras_stream.sequences.tables import csv_options


class WindowSequence(StreamSequence):
    """Gives sliding windows over the rows of a time series, without copying it.

    It takes the arguments of `keras.utils.timeseries_dataset_from_array`, and gives the same
    windows. As there, it does not shuffle unless you ask. `split` and `folds` go by time.

    Args:
        data: Anything that `ArraySequence` reads, or anything that `TableSequence` reads.
        targets: Arrays, the names of a table's columns, or `None`. Without `horizon`, `targets[i]`
            belongs to the window that starts at row `i`, as in Keras.
        sequence_length: The number of steps in a window.
        sequence_stride: The number of rows from the start of one window to that of the next.
        sampling_rate: The number of rows from one step to the next.
        start_index, end_index: Use only the rows from the first to just before the second.
        format: It has no effect, and is accepted so that Keras's calls work unchanged.
        horizon: Take the targets from after the window: a number for so many next steps, or a list
            such as `[24]` for just those steps, where 0 is the window's last. `targets` then has a
            value for each row, and is by default `data`. `y` gets an axis for the steps.
        series: An id for each row, the name of a column, or `"__file__"` if each file of a table is
            a series. No window crosses between series.
        times: A number or date for each row, or the name of a column. No window crosses a gap.
        max_gap: The longest step in time that is no gap, as a number or a `datetime.timedelta`. By
            default it is 1.5 times the median step.
        columns: The columns of a table that make up a row, or a dict of such lists for several
            inputs. By default all columns do, except `series` and `times`. If `horizon` has 0, the
            targets are left out too.
        cast: A dtype for the rows of a table, or a dict by column.
        default, delimiter, encoding, decimal, na_values: As for `TableSequence`.
        **options: The file options and options of every sequence.

    Example:

    ```python
    readings = np.random.default_rng(0).random((1000, 3), "float32")
    seq = ks.WindowSequence(readings, readings[:, 0], 48, horizon=6, shuffle=True)
    train, validation = seq.split(0.2)
    ```
    """

    def __init__(
        self,
        data: Any,
        targets: Any,
        sequence_length: int,
        sequence_stride: int = 1,
        sampling_rate: int = 1,
        batch_size: int | None = 128,
        shuffle: bool = False,
        seed: int | None = None,
        start_index: int | None = None,
        end_index: int | None = None,
        format: str = "tf",
        *,
        horizon: int | Sequence[int] | None = None,
        series: Any = None,
        times: Any = None,
        max_gap: Any = None,
        columns: Any = None,
        cast: Any = None,
        default: Any = None,
        delimiter: str | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
        na_values: Sequence[str] | None = None,
        storage_options: dict[str, Any] | None = None,
        verbose: bool = True,
        **options: Any,
    ) -> None:
        check_choice("format", format, ("tf", "grain"))
        options.update(batch_size=batch_size, shuffle=shuffle, seed=seed)
        skips = checked_options(self, options).on_error == "skip"
        steps = sequence_length, sequence_stride, sampling_rate
        chosen = WindowOptions(*steps, start_index, end_index, horizon)
        table = {"columns": columns, "cast": cast, "default": default}
        csv = csv_options(delimiter, encoding, decimal, na_values)
        how = table, csv, storage_options, skips, bool(verbose)
        source = Windows(chosen, series, times, max_gap, *how).open(data, targets)
        super().__init__(source, **options)
        column = series if isinstance(series, str) else None
        self._ks_loader.columns = functools.partial(source.series_ids, column=column)
