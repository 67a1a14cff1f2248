"""Sequences of the rows of a table, and of WebDataset shards."""

from collections.abc import Mapping, Sequence
from typing import Any, Self, Unpack

from keras_stream.bridge.caller import keras_caller
from keras_stream.columns.dates.patterns import DateFormat
from keras_stream.columns.fields import Stack
from keras_stream.columns.selection import Selection, columns_in
from keras_stream.loader.parent.options import Augment, Cache, OnError, Options, Transform, Workers
from keras_stream.sequences.option_groups import AUDIO, COLUMN, EVERY, FILE, IMAGE, TEXT
from keras_stream.sequences.signatures import shows_options
from keras_stream.sequences.stream import Fact, StreamSequence
from keras_stream.sources.keywords import (
    ClassNames,
    Folder,
    Impute,
    LabelMode,
    LabelSeparator,
    Size,
)
from keras_stream.sources.tables import (
    MoreRowKeywords,
    find_table_splits,
    find_webdataset_splits,
    open_table,
    open_webdataset,
)


class RowSequence(StreamSequence):
    """A sequence of rows with named columns."""

    def like(self, data: Any) -> Self:
        """Return an ordered view of other rows, with this sequence's columns, types and codes.

        Args:
            data: What the constructor takes first. It may lack the columns of `y` and of
                `sample_weight`, or have no value in them.
        """
        return self._like(data)

    @Fact
    def columns(self) -> list[Any]:
        """The columns of `x` in order. With `stack=True`, the name of each place in a row."""
        source: Any = self._ks_loader.source
        x = source.fields[0]
        return x.names if isinstance(x, Stack) else columns_in(source.tree[0])

    @Fact
    def imputed(self) -> dict[str, Any]:
        """The value that `impute` gives the nulls of each column in this view, fit for JSON."""
        fitted = self._ks_loader.source.fitted
        return dict(fitted.values) if fitted else {}

    @property
    def vocabularies(self) -> dict[Any, list[str]]:
        """The value of each code, as text, for each column of `categorical`."""
        source: Any = self._ks_loader.source
        return {column: list(values) for column, values in source.vocabularies.items()}


@shows_options(COLUMN, IMAGE, AUDIO, TEXT, FILE, EVERY)
class TableSequence(RowSequence):
    """Reads the rows of Parquet, Arrow, CSV or JSON Lines files, with an exact shuffle.

    The first use reads the named columns once. What cannot be read in place is copied into the
    user's cache folder.

    Args:
        table: A file, folder, glob or list of them; a `save_to_disk` folder; a DataFrame; or a
            Hugging Face `Dataset`.
        x: A column; a list of columns, which gives a dict; or a dict from names to columns, in
            which a list of columns is stacked into one row. A dot names a field of a record. By
            default a dict of all other columns.
        y: Likewise. Text gives class numbers. By default there are no labels.
        delimiter: The character between the cells of a CSV file. By default it is found.
        encoding: Such as `"cp1251"`, for a CSV or JSON file that is not Unicode.
        decimal: `"."` or `","`, for a CSV column that reads either way, such as `1,234`.
        na_values: The texts that stand for a null in a CSV file, beside an empty cell. By default
            `NA`, `null`, `?` and the like do, but only among numbers.
        **options: The column options, file options and options of every sequence, and by what the
            columns hold, the image options, audio options or text options.

    Example:

    ```python
    seq = ks.TableSequence("labels.csv", x={"numbers": ["weight", "age"]}, y="animal")
    ```
    """

    _find_splits = staticmethod(find_table_splits)

    def __init__(
        self,
        table: Any,
        x: Any = None,
        y: Any = None,
        *,
        delimiter: str | None = None,
        encoding: str | None = None,
        decimal: str | None = None,
        na_values: Sequence[str] | None = None,
        stack: bool = False,
        exclude: Sequence[str | int] | str = (),
        impute: Impute = None,
        sample_weight: Any = None,
        default: Any = None,
        cast: Mapping[Any, Any] | None = None,
        lengths: bool = False,
        masks: Sequence[str] = (),
        categorical: Sequence[str | int] | Mapping[Any, Any] = (),
        class_names: ClassNames = None,
        label_mode: LabelMode = Selection.label_mode,
        label_separator: LabelSeparator = None,
        date_format: DateFormat = None,
        directory: Folder | None = None,
        image_size: Size = None,
        batch_size: int | None = Options.batch_size,
        shuffle: bool = Options.shuffle,
        seed: int | None = None,
        workers: Workers = Options.workers,
        cache: Cache = None,
        transform: Transform | None = None,
        augment: Augment | None = None,
        on_error: OnError = Options.on_error,
        **options: Unpack[MoreRowKeywords],
    ) -> None:
        opened = open_table(
            table,
            x,
            y,
            delimiter=delimiter,
            encoding=encoding,
            decimal=decimal,
            na_values=na_values,
            stack=stack,
            exclude=exclude,
            impute=impute,
            sample_weight=sample_weight,
            default=default,
            cast=cast,
            lengths=lengths,
            masks=masks,
            categorical=categorical,
            class_names=class_names,
            label_mode=label_mode,
            label_separator=label_separator,
            date_format=date_format,
            directory=directory,
            image_size=image_size,
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            workers=workers,
            cache=cache,
            transform=transform,
            augment=augment,
            on_error=on_error,
            caller=keras_caller(self),
            **options,
        )
        self._start(opened)


@shows_options(COLUMN, IMAGE, AUDIO, TEXT, FILE, EVERY)
class WebDatasetSequence(RowSequence):
    """Reads WebDataset shards, with a length and an exact shuffle.

    Neighbouring members of a tar archive whose paths agree up to the first dot of the name are one
    sample. The first use reads each shard once, and keeps an index in the user's cache folder.
    Images, audio, `cls`, `txt`, `json`, `npy` and `npz` are decoded, also with `.gz`. Other members
    stay bytes, and pickles are refused.

    Args:
        files: A shard, folder, glob, brace pattern such as `"train-{000..127}.tar"`, or a list.
        x: An extension such as `"jpg"`, alternatives such as `"jpg;png"`, a field such as
            `"json.caption"`, or `"__key__"`. Or a list or dict of those, as for `TableSequence`.
        y: Likewise. By default there are no labels.
        **options: The column options, with extensions in place of columns, the file options and
            options of every sequence, and by what the members hold, the image options, audio
            options or text options.

    Example:

    ```python
    seq = ks.WebDatasetSequence("tars/train-{0..1}.tar", x="jpg", y="cls", image_size=32)
    model.fit(seq)
    ```
    """

    _find_splits = staticmethod(find_webdataset_splits)

    def __init__(
        self,
        files: Any,
        x: Any = None,
        y: Any = None,
        *,
        stack: bool = False,
        exclude: Sequence[str | int] | str = (),
        impute: Impute = None,
        sample_weight: Any = None,
        default: Any = None,
        cast: Mapping[Any, Any] | None = None,
        lengths: bool = False,
        masks: Sequence[str] = (),
        categorical: Sequence[str | int] | Mapping[Any, Any] = (),
        class_names: ClassNames = None,
        label_mode: LabelMode = Selection.label_mode,
        label_separator: LabelSeparator = None,
        date_format: DateFormat = None,
        directory: Folder | None = None,
        image_size: Size = None,
        batch_size: int | None = Options.batch_size,
        shuffle: bool = Options.shuffle,
        seed: int | None = None,
        workers: Workers = Options.workers,
        cache: Cache = None,
        transform: Transform | None = None,
        augment: Augment | None = None,
        on_error: OnError = Options.on_error,
        **options: Unpack[MoreRowKeywords],
    ) -> None:
        opened = open_webdataset(
            files,
            x,
            y,
            stack=stack,
            exclude=exclude,
            impute=impute,
            sample_weight=sample_weight,
            default=default,
            cast=cast,
            lengths=lengths,
            masks=masks,
            categorical=categorical,
            class_names=class_names,
            label_mode=label_mode,
            label_separator=label_separator,
            date_format=date_format,
            directory=directory,
            image_size=image_size,
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            workers=workers,
            cache=cache,
            transform=transform,
            augment=augment,
            on_error=on_error,
            caller=keras_caller(self),
            **options,
        )
        self._start(opened)
