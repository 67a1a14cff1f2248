"""The sequence for time series."""

import functools
from collections.abc import Sequence
from typing import Any, Self

from keras_stream._util.checks import check_choice
from keras_stream.data.arrays.dataset import is_store
from keras_stream.data.arrays.splits import find_array_splits
from keras_stream.data.series.like import WindowRecipe
from keras_stream.data.series.opening import Windows
from keras_stream.data.series.source import WindowOptions
from keras_stream.data.tables.opening import search_tables
from keras_stream.errors import MissingFileError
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
        windows = Windows(chosen, series, times, max_gap, *how)
        source = windows.open(data, targets)
        self._ks_recipe = WindowRecipe.of(windows, source, targets)
        super().__init__(source, **options)
        column = series if isinstance(series, str) else None
        self._ks_loader.columns = functools.partial(source.series_ids, column=column)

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
        skips = self._ks_loader.options.on_error == "skip"
        windows, targets = self._ks_recipe.for_other_rows(data, targets, series, times, skips)
        source = windows.open(data, targets)
        column = windows.series if isinstance(windows.series, str) else None
        return self._view_of_other(source, functools.partial(source.series_ids, column=column))

    @classmethod
    def _find_splits(cls, root: Any, options: dict[str, Any]) -> dict[str, Any]:
        search = search_tables(root, options.get("storage_options"))
        if not is_store(search.root) and (candidates := search.candidates()):
            return search.places(candidates)
        try:
            found = find_array_splits(root, None, options.pop("targets", None), None)
        except MissingFileError:
            raise search.none_found() from None
        return {name: (data, targets) for name, (data, targets, _) in found.items()}

    @classmethod
    def _open_training_set(cls, place: tuple[Any, ...], options: dict[str, Any]) -> Self:
        return cls(*place, **(options if place[1:] else {"targets": None, **options}))
