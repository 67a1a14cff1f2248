"""Opens a list of files with its labels, from Python lists or from a table."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from keras_stream.columns.dates.patterns import DateFormat
from keras_stream.errors import ArgumentError, MissingFileError
from keras_stream.formats.tables import search_tables
from keras_stream.loader.parent.options import Options
from keras_stream.sources.arguments import text_options
from keras_stream.sources.files.like import ListingRecipe
from keras_stream.sources.files.listed import ListOptions
from keras_stream.sources.files.opener import FilesRecipe, Medium
from keras_stream.sources.files.table_columns import ListedColumns, TableContents
from keras_stream.sources.keywords import FileKeywords, Folder, ListKeywords, pick
from keras_stream.sources.opened import Opened
from keras_stream.sources.splits import Place, Splits
from keras_stream.storage.split_names import TEST, TRAIN
from keras_stream.storage.split_search import SplitSearch

_Made = TypeVar("_Made")


class _TableOfFiles(NamedTuple):
    """What `from_table` gives a constructor as its `paths`."""

    contents: TableContents
    columns: ListedColumns


def list_options(options: Mapping[str, Any], checked: Options) -> ListOptions:
    return ListOptions(
        **pick(options, ListKeywords),
        **pick(options, FileKeywords),
        allow_missing=checked.skips,
        pad_value=checked.pad_value,
        text=text_options(options, checked),
    )


def open_list(
    medium: Medium, paths: Any, labels: Any, options: Mapping[str, Any], checked: Options
) -> Opened[FilesRecipe]:
    """Open listed files by the list options, text options and file options among `options`."""
    table = paths if isinstance(paths, _TableOfFiles) else None
    if table and table.contents.files.times is not None and not medium.has_time:
        raise ArgumentError("`start` and `end` are for audio and video. Leave them out.")
    chosen = list_options(options, checked)
    files = table.contents.files if table else paths
    kind = medium.kind_for(options)
    listed = chosen.read(files, labels, kind, medium.takes_targets)
    listing = ListingRecipe.of_list(kind, chosen, listed)
    vocabularies = {}
    if table:
        vocabularies = table.contents.vocabularies
        columns = table.columns.input_columns
        texts = [columns[name] for name, dtype in listing.input_dtypes.items() if dtype.hasobject]
        listing.columns = dataclasses.replace(
            table.columns, categorical=vocabularies, as_text=[*table.columns.as_text, *texts]
        )
    return FilesRecipe(medium, listing, vocabularies).opened(medium.source(listed), listed, checked)


def open_from_table(
    open_list: Callable[..., _Made],
    table: Any,
    path_column: str | int,
    label_columns: Any = None,
    directory: Folder | None = None,
    *,
    weight_column: str | int | None = None,
    decimal: str | None = None,
    delimiter: str | None = None,
    encoding: str | None = None,
    na_values: Sequence[str] | None = None,
    date_format: DateFormat = None,
    input_columns: Any = None,
    categorical: Any = (),
    start: str | int | None = None,
    end: str | int | None = None,
    **options: Any,
) -> _Made:
    """Open what `from_table` reads. `open_list` is the class of the sequence, or its opener."""
    columns = ListedColumns(
        path_column=path_column,
        label_columns=label_columns,
        weight_column=weight_column,
        input_columns=input_columns,
        categorical=categorical,
        decimal=decimal,
        delimiter=delimiter,
        encoding=encoding,
        na_values=na_values,
        date_format=date_format,
        start=start,
        end=end,
    )
    columns.keep_text_of_labels(options)
    contents = columns.read(table, options.get("storage_options"))
    if contents.weights is not None:
        options["sample_weight"] = contents.weights
    paths = _TableOfFiles(contents, columns)
    return open_list(paths, contents.labels, directory=directory, **options)


def find_list_splits(medium: type[Medium], root: Any, options: Mapping[str, Any]) -> Splits:
    """A table for each split, whose files may lie in a folder that is named as that split."""
    if "path_column" not in options:
        raise ArgumentError(
            "`splits` of a list sequence reads a table for each split, so it needs the arguments "
            "of `from_table`, such as `path_column`. For class folders, use the folder sequence."
        )
    storage_options = options.get("storage_options")
    tables = search_tables(root, storage_options).places()
    start = root if options.get("directory") is None else options["directory"]
    try:
        folders = SplitSearch.of_samples(start, medium.kind_for(options), storage_options).places()
    except (MissingFileError, ArgumentError):  # The tables may well say where the files are.
        folders = {}
    places = {}
    for name, table in tables.items():
        folder = folders.get(name, folders.get(TRAIN))
        in_folder = None if folder is None else Place((table,), {"directory": folder})
        places[name] = Place((table,), otherwise=in_folder)
    if TEST in folders and not options.get("input_columns"):
        places.setdefault(TEST, Place((folders[TEST],)))
    return Splits(places)
