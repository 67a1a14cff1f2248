"""Opens the windows of a time series."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from keras_stream.columns.dates.patterns import DateFormat, check_date_format
from keras_stream.errors import MissingFileError
from keras_stream.formats.arrays.named import is_store
from keras_stream.formats.tables import search_tables
from keras_stream.sources.arguments import FORMAT, WITHOUT_KERAS, Caller, FileOptions, check_format
from keras_stream.sources.arrays.splits import find_array_splits
from keras_stream.sources.keywords import SequenceKeywords
from keras_stream.sources.opened import Opened
from keras_stream.sources.series.columns import ColumnOptions
from keras_stream.sources.series.like import WindowRecipe
from keras_stream.sources.series.options import WindowOptions
from keras_stream.sources.series.preparing import PreparingOptions
from keras_stream.sources.series.windows import WindowOpener
from keras_stream.sources.splits import Splits

# Keras's defaults for windows, which differ from those of other data.
WINDOW_BATCH_SIZE, WINDOW_SHUFFLE = 128, False


def open_windows(
    data: Any,
    targets: Any,
    sequence_length: int,
    sequence_stride: int = 1,
    sampling_rate: int = 1,
    *,
    start_index: int | None = None,
    end_index: int | None = None,
    format: str = FORMAT,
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
    caller: Caller = WITHOUT_KERAS,
    **options: Unpack[SequenceKeywords],
) -> Opened[WindowRecipe]:
    """Open what `WindowSequence` reads."""
    usual = {"batch_size": WINDOW_BATCH_SIZE, "shuffle": WINDOW_SHUFFLE}
    checked = caller.check(open_windows, {**usual, **options})
    check_format(format)
    windows = WindowOpener(
        WindowOptions(
            sequence_length, sequence_stride, sampling_rate, start_index, end_index, horizon
        ),
        series=series,
        times=times,
        max_gap=max_gap,
        future=future,
        preparing=PreparingOptions(scale, impute),
        date_format=check_date_format(date_format),
        columns=ColumnOptions(
            columns, cast, default, label_mode, class_names, categorical, exclude
        ),
        csv={
            "delimiter": delimiter,
            "encoding": encoding,
            "decimal": decimal,
            "na_values": na_values,
        },
        storage_options=storage_options,
        tolerant=checked.skips,
        verbose=bool(verbose),
    )
    opened = windows.open(data, targets)
    return Opened(opened.source, checked, WindowRecipe.of(windows, opened, targets))


def find_window_splits(root: Any, options: Mapping[str, Any]) -> Splits:
    search = search_tables(root, options.get("storage_options"))
    if not is_store(search.root) and (candidates := search.candidates()):
        return Splits(search.places(candidates))
    try:
        found = find_array_splits(root, None, options.get("targets"), None)
    except MissingFileError:
        raise search.none_found() from None
    places = {name: (data, targets) for name, (data, targets, _) in found.items()}
    return Splits(places, used=("targets",))
