"""The sequence for time series."""

from collections.abc import Sequence
from typing import Any, Self, Unpack

from keras_stream.bridge.caller import keras_caller
from keras_stream.loader.parent.options import Augment, Cache, OnError, Options, Transform, Workers
from keras_stream.sequences.option_groups import (
    EVERY,
    FILE,
)
from keras_stream.sequences.signatures import shows_options
from keras_stream.sequences.stream import StreamSequence
from keras_stream.sources.arguments import FORMAT, FileOptions
from keras_stream.sources.keywords import MoreKeywords
from keras_stream.sources.series.opener import (
    WINDOW_BATCH_SIZE,
    WINDOW_SHUFFLE,
    find_window_splits,
    open_windows,
)


@shows_options(FILE, EVERY)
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
        series: An id for each row, a column's name or number, or `"__file__"` if each file of a
            table is a series. No window crosses between series.
        times: A number or date for each row, or a column's name or number. Dates may be written as
            20240131. No window crosses a gap.
        max_gap: The longest step in time that is no gap, as a number or a `datetime.timedelta`. By
            default it is 1.5 times the median step, and weekends in daily rows are no gaps.
            Holidays and pauses that recur are then an error.
        columns: The columns of a table that make up a row, or a dict of such lists for several
            inputs. By default all columns do, except `series`, `times` and targets of text. If
            `horizon` has 0, all targets are left out.
        cast: A dtype for each of the columns of a table, or a dict by column.
        label_mode, class_names: As for `TableSequence`, for `targets` that name columns. Without
            them, a target that is also an input keeps its stored type.
        default, delimiter, encoding, decimal, na_values: As for `TableSequence`.
        **options: The file options and options of every sequence.

    Example:

    ```python
    readings = np.random.default_rng(0).random((1000, 3), "float32")
    seq = ks.WindowSequence(readings, readings[:, 0], 48, horizon=6, shuffle=True)
    train, validation = seq.split(0.2)
    ```
    """

    _find_splits = staticmethod(find_window_splits)

    def __init__(
        self,
        data: Any,
        targets: Any,
        sequence_length: int,
        sequence_stride: int = 1,
        sampling_rate: int = 1,
        batch_size: int | None = WINDOW_BATCH_SIZE,
        shuffle: bool = WINDOW_SHUFFLE,
        seed: int | None = None,
        start_index: int | None = None,
        end_index: int | None = None,
        format: str = FORMAT,
        *,
        horizon: int | Sequence[int] | None = None,
        series: Any = None,
        times: Any = None,
        max_gap: Any = None,
        columns: Any = None,
        cast: Any = None,
        default: Any = None,
        label_mode: Any = "auto",
        class_names: Any = None,
        delimiter: str | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
        na_values: Sequence[str] | None = None,
        storage_options: dict[str, Any] | None = None,
        verbose: bool = FileOptions.verbose,
        workers: Workers = Options.workers,
        cache: Cache = None,
        transform: Transform | None = None,
        augment: Augment | None = None,
        on_error: OnError = Options.on_error,
        **options: Unpack[MoreKeywords],
    ) -> None:
        opened = open_windows(
            data,
            targets,
            sequence_length,
            sequence_stride,
            sampling_rate,
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            start_index=start_index,
            end_index=end_index,
            format=format,
            horizon=horizon,
            series=series,
            times=times,
            max_gap=max_gap,
            columns=columns,
            cast=cast,
            default=default,
            label_mode=label_mode,
            class_names=class_names,
            delimiter=delimiter,
            encoding=encoding,
            decimal=decimal,
            na_values=na_values,
            storage_options=storage_options,
            verbose=verbose,
            workers=workers,
            cache=cache,
            transform=transform,
            augment=augment,
            on_error=on_error,
            caller=keras_caller(self),
            **options,
        )
        self._start(opened)

    def like(
        self, data: Any, targets: Any = None, *, series: Any = None, times: Any = None
    ) -> Self:
        """Return an ordered view of the windows of other rows, with this sequence's options.

        All rows are used, whatever `start_index` and `end_index` were.

        Args:
            data: As in the constructor.
            targets: As in the constructor. By default they are the same columns, if a table has
                them, or `data` itself where that was so. Without any, there is no `y`.
            series, times: By default the same columns. Arrays must be given anew.
        """
        return self._like(data, targets, series=series, times=times)

    @classmethod
    def _open_training_set(cls, *data: Any, **options: Any) -> Self:
        if len(data) == 1:
            options.setdefault("targets", None)
        return cls(*data, **options)
