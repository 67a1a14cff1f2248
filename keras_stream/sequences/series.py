"""The sequence for time series."""

from collections.abc import Sequence
from typing import Any, Self, Unpack

from keras_stream._util.checks import check_integer
from keras_stream.bridge.caller import keras_caller
from keras_stream.columns.dates.patterns import DateFormat
from keras_stream.errors import ArgumentError
from keras_stream.loader.parent.options import Augment, Cache, OnError, Options, Transform, Workers
from keras_stream.order import by_time
from keras_stream.order.samples import as_array
from keras_stream.sequences.option_groups import EVERY, FILE
from keras_stream.sequences.signatures import shows_options
from keras_stream.sequences.stream import Fact, StreamSequence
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
        series: An id for each row, a column's name or number, a list of columns, or `"__file__"` if
            each file of a table is a series. No window crosses between series.
        times: A number or date for each row, or a column's name or number. Dates may be written as
            20240131. No window crosses a gap.
        max_gap: The longest step in time that is no gap, as a number or a `datetime.timedelta`. By
            default it is 1.5 times the median step, and weekends in daily rows are no gaps.
            Holidays and pauses that recur are then an error.
        future: What is known ahead, such as promotions or `"date.weekday"`: columns in the forms
            that `columns` takes, or arrays with a value for each row. `x` is then a dict, with the
            window as `"past"`, and these values for each step of the horizon as `"future"`.
        scale: `"series"` gives each column of each series a mean of 0 and a deviation of 1, in `x`
            and in the targets of a `horizon`; a dict says so by column. `split` and `folds` fit
            that before their moment, and `ks.predict` undoes it. Codes and classes stay.
        columns: The columns of a table that make up a row, or a dict of such lists for several
            inputs. By default all columns do, except `series`, `times` and targets of text. If
            `horizon` has 0, all targets are left out.
        exclude: Columns to leave out of that default.
        categorical: Columns to turn into int32 codes, or a dict with their vocabularies. Those that
            `columns` does not place are inputs of their own: with one code for each window if they
            are among the `series`, and otherwise with one for each step.
        impute: How to fill the nulls of inputs: `"previous"` for the last value before them in
            their series, `"mean"`, `"median"` or `"most_frequent"` of the training rows, or a dict
            of these by column. Targets are never filled.
        cast: A dtype for each of the columns of a table, or a dict by column.
        label_mode, class_names: As for `TableSequence`, for `targets` that name columns or are
            text. Without them, a target that is also an input keeps its stored type.
        default, date_format, delimiter, encoding, decimal, na_values: As for `TableSequence`.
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
        future: Any = None,
        scale: Any = None,
        columns: Any = None,
        exclude: Any = None,
        categorical: Any = None,
        impute: Any = None,
        cast: Any = None,
        default: Any = None,
        label_mode: Any = "auto",
        class_names: Any = None,
        date_format: DateFormat = None,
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
            future=future,
            scale=scale,
            columns=columns,
            exclude=exclude,
            categorical=categorical,
            impute=impute,
            cast=cast,
            default=default,
            label_mode=label_mode,
            class_names=class_names,
            date_format=date_format,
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

    @Fact
    def columns(self) -> Any:
        """A table's columns in `x`, in order: a list, or a dict of lists where `x` is a dict."""
        source: Any = self._ks_loader.source
        return source.readers.columns()

    @Fact
    def vocabularies(self) -> dict[Any, list[str]]:
        """The value of each code, as text, for each column of `categorical`."""
        source: Any = self._ks_loader.source
        return {column: list(values) for column, values in source.vocabularies.items()}

    @Fact
    def imputed(self) -> dict[str, Any]:
        """The value that fills the nulls of each column in this view, where `impute` fits one."""
        source: Any = self._ks_loader.source
        return dict(source.imputed())

    def split(
        self,
        validation_fraction: float | None = None,
        *,
        at: Any = None,
        stratify: Any = True,
        groups: Any = None,
        seed: int = 0,
        shuffle: bool = True,
        gap: int = 0,
    ) -> tuple[Self, Self]:
        """Return views for training and validation. Training ends before validation's targets.

        Args:
            validation_fraction: The share of the windows for validation, which are the latest.
            at: In place of that, the time of the first target of validation: a date, its text, or a
                number, as `times` has them. All rows and targets of training lie before it.
            groups: Split by these and not by time: `"series"`, one of its columns, or a value for
                each window.
            stratify, seed, shuffle: As for other sequences, together with `groups`.
            gap: Leave out this many of the latest training windows.

        Example:

        ```python
        days = np.arange("2024-01-01", "2024-04-01", dtype="datetime64[D]")
        seq = ks.WindowSequence(np.arange(91.0), None, 14, horizon=7, times=days)
        train, validation = seq.split(at="2024-03-01")
        ```
        """
        if (at is None) == (validation_fraction is None):
            raise ArgumentError("`split` needs either `validation_fraction` or `at`.")
        if validation_fraction is not None:
            return super().split(
                validation_fraction,
                stratify=stratify,
                groups=groups,
                seed=seed,
                shuffle=shuffle,
                gap=gap,
            )
        if groups is not None or not isinstance(stratify, bool | None):
            raise ArgumentError(
                "`at` splits by time, so `groups` and `stratify` do not go with it."
            )
        loader = self._ks_loader
        source: Any = loader.source
        moment, gap = source.runs.moment(at), check_integer("gap", gap, 0)
        return self._pair(*by_time.split_at(source, as_array(loader.samples), moment, gap))

    def forecast(self, data: Any = None) -> Self:
        """Return an ordered view of the last window of each series, to predict past the end.

        The windows come from the end of all rows, also for a view of `split`, whose scale they get.

        Args:
            data: A table of the rows to predict, with the columns of `series`, `times` and
                `future`. Each of its series needs the rows from its end to the end of the horizon.
                Or, for one series whose `future` was an array, those rows of it. It may be left out
                if there is no `future`.

        Example:

        ```python
        seq = ks.WindowSequence("sales.csv", "sold", 12, horizon=3, series="shop", times="month")
        latest = seq.forecast()  # One window for each shop.
        ```
        """
        return self._like(data, continues=True)

    def like(
        self,
        data: Any,
        targets: Any = None,
        *,
        series: Any = None,
        times: Any = None,
        future: Any = None,
    ) -> Self:
        """Return an ordered view of the windows of other rows, with this sequence's options.

        All rows are used, whatever `start_index` and `end_index` were. A table that lacks the
        targets which are inputs too has no windows of its own, so it is read as by `forecast`.

        Args:
            data: As in the constructor.
            targets: As in the constructor. By default they are the same columns, if a table has
                them, or `data` itself where that was so. Without any, there is no `y`.
            series, times, future: By default the same columns. Arrays must be given anew.
        """
        return self._like(data, targets, series=series, times=times, future=future)

    @classmethod
    def _open_training_set(cls, *data: Any, **options: Any) -> Self:
        if len(data) == 1:
            options.setdefault("targets", None)
        return cls(*data, **options)
