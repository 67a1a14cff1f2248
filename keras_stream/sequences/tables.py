"""Sequences of the rows of a table, and of WebDataset shards."""

import functools
from collections.abc import Sequence
from typing import Any, Self, cast

from keras_stream._util.checks import check_choice, check_kind
from keras_stream.data.audio.reader import AUDIO_OPTION_NAMES
from keras_stream.data.tables.like import note_contents, open_by_inputs, selection_like
from keras_stream.data.tables.opening import open_shards, open_table, search_shards, search_tables
from keras_stream.data.tables.selection import Selection, columns_in
from keras_stream.data.tables.source import RowSource, column_of
from keras_stream.data.tables.table import Table
from keras_stream.data.text.tokens import TextOptions
from keras_stream.sequences.images import split_image_options
from keras_stream.sequences.stream import StreamSequence

_SELECTING = (
    *("sample_weight", "default", "cast", "lengths", "masks"),
    *("categorical", "class_names", "label_mode", "directory"),
)


class _RowSequence(StreamSequence):
    """What both kinds share."""

    def __init__(self, data: Any, x: Any, y: Any, options: dict[str, Any]) -> None:
        chosen = {name: options.pop(name) for name in _SELECTING if name in options}
        text, storage_options = TextOptions.take(options), options.pop("storage_options", None)
        verbose = options.pop("verbose", True)
        audio = {name: options.pop(name) for name in AUDIO_OPTION_NAMES if name in options}
        decoding = {**split_image_options(self, options), **audio}
        selection = Selection(x, y, **chosen, text=text, pad_value=options.get("pad_value"))
        self._ks_selection, self._ks_storage_options = selection, storage_options
        table, skips = (
            self._open_rows(data, columns_in(selection.tree)),
            options.get("on_error") == "skip",
        )
        source = RowSource(table, selection, decoding, skips, bool(verbose), storage_options)
        note_contents(selection, source)
        super().__init__(source, **options)
        self._ks_loader.columns = functools.partial(column_of, table, selection.default, verbose)

    def _open_rows(self, data: Any, named: list[Any]) -> Table:
        """`named` are columns that it is known to have."""
        raise NotImplementedError

    def like(self, data: Any) -> Self:
        """Return an ordered view of other rows, with this sequence's columns, types and codes.

        Args:
            data: What the constructor takes first. It may lack the columns of `y` and of
                `sample_weight`, or have no value in them.
        """
        original, settled = cast(RowSource, self._ks_loader.source), self._ks_selection.settled
        assert settled is not None
        inputs, others = columns_in(settled.tree[0]), columns_in(settled.tree[1:])
        table = open_by_inputs(functools.partial(self._open_rows, data), inputs, others)
        selection = selection_like(self._ks_selection, original, table)
        skips, verbose = self._ks_loader.options.on_error == "skip", original.verbose
        source = RowSource(table, selection, {}, skips, verbose, self._ks_storage_options)
        columns = functools.partial(column_of, table, selection.default, verbose)
        return self._view_of_other(source, columns)

    @property
    def vocabularies(self) -> dict[Any, list[str]]:
        """The value of each code, as text, for each column of `categorical`."""
        source: Any = self._ks_loader.source
        return {column: list(values) for column, values in source.vocabularies.items()}


class TableSequence(_RowSequence):
    """Reads the rows of Parquet, Arrow, CSV or JSON Lines files, with an exact shuffle.

    The first use reads the named columns once. What cannot be read in place is copied into the
    user's cache folder. Files need the `tables` extra.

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

    Column options:
        sample_weight: A column of weights.
        default: The value for nulls: a dict by column, or one for all. Without it, a null is an
            error.
        cast: A dict from columns, or from the names of stacked rows, to the dtype to convert to. A
            value that does not fit is an error. `"string"` reads numbers as text.
        lengths: Make `x` a dict that also has `"<column>_length"` for each padded column.
        masks: The image columns that hold class numbers, as in `SegmentationSequence`.
        categorical: The columns of `x` that become int32 codes. A test set from `like` gets the
            same codes. A value that a vocabulary lacks gets the code after its last.
        class_names: The classes of `y`, in order. For several outputs, a dict of such lists.
        label_mode: `"auto"` or `"int"` for class numbers, `"categorical"`, `"binary"`, `"tags"`
            for multi-hot rows from lists, or `"text"` to keep text. Or a dict by output.
        directory: Where paths start, for cells that have a path and no bytes. By default, the
            table's folder.

    Example:

    ```python
    seq = ks.TableSequence("labels.csv", x={"numbers": ["weight", "age"]}, y="animal")
    ```
    """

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
        **options: Any,
    ) -> None:
        self._ks_csv = csv_options(delimiter, encoding, decimal, na_values)
        super().__init__(table, x, y, options)

    def _open_rows(self, data: Any, named: list[Any]) -> Table:
        return open_table(data, self._ks_storage_options, named=named, **self._ks_csv)

    @classmethod
    def _find_splits(cls, root: Any, options: dict[str, Any]) -> dict[str, Any]:
        return search_tables(root, options.get("storage_options")).places()


def csv_options(delimiter: Any, encoding: Any, decimal: Any, na_values: Any) -> dict[str, Any]:
    check_choice("decimal", decimal, (None, ".", ","))
    check_kind("encoding", encoding, str | None, 'a name such as "cp1251"')
    check_kind("na_values", na_values, str | list | tuple | set | None, "a list of texts")
    texts = [na_values] if isinstance(na_values, str) else na_values
    texts = None if texts is None else sorted(map(str, texts))
    return {"delimiter": delimiter, "encoding": encoding, "decimal": decimal, "na_values": texts}


class WebDatasetSequence(_RowSequence):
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
        **options: Those of `TableSequence`, with extensions in place of columns.

    Example:

    ```python
    seq = ks.WebDatasetSequence("tars/train-{0..1}.tar", x="jpg", y="cls", image_size=32)
    model.fit(seq)
    ```
    """

    def __init__(self, files: Any, x: Any = None, y: Any = None, **options: Any) -> None:
        super().__init__(files, x, y, options)

    def _open_rows(self, data: Any, named: list[Any]) -> Table:
        return open_shards(data, self._ks_storage_options)

    @classmethod
    def _find_splits(cls, root: Any, options: dict[str, Any]) -> dict[str, Any]:
        return search_shards(root, options.get("storage_options")).places()
