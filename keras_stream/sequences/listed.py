"""What the sequences that take a list of files share."""

import os
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, Self

import numpy as np

from keras_stream._util.checks import check_choice, check_kind, some_of
from keras_stream.data.lists.file_lists import read_table
from keras_stream.data.lists.other_columns import TableFiles, TableOrigin
from keras_stream.data.lists.table import Column
from keras_stream.data.lists.vocabulary import as_codes
from keras_stream.errors import ArgumentError
from keras_stream.sequences.stream import StreamSequence
from keras_stream.source import Vocabulary
from keras_stream.storage.choice import storage_for
from keras_stream.storage.listing import as_path


class ListSequence(StreamSequence):
    """A sequence of listed files, which a table may name."""

    _ks_vocabularies: Mapping[str, list[str]] = {}

    @property
    def vocabularies(self) -> dict[str, list[str]]:
        """The value of each code, as text, for each input of `categorical`."""
        return {name: list(values) for name, values in self._ks_vocabularies.items()}

    @classmethod
    def from_table(
        cls,
        table: Any,
        path_column: str | int,
        label_columns: Any = None,
        directory: str | os.PathLike[str] | None = None,
        *,
        weight_column: str | int | None = None,
        decimal: str | None = None,
        delimiter: str | None = None,
        encoding: str | None = None,
        input_columns: Any = None,
        categorical: Any = (),
        **options: Any,
    ) -> Self:
        """Read the files and labels from a table.

        The encoding, the delimiter and the header row are found from the content, and column names
        match in any letter case. Cells stay text until their column's kind is known, so `007` is an
        id and `NA` a class. Empty labels and missing files are reported here, with their lines.

        Args:
            table: A CSV, TSV or space-separated file, or anything that `TableSequence` reads.
            path_column: The column of file names. They may lack the extension or use backslashes.
                Columns may be given by number, from 0; for a file without a header, all must be.
            label_columns: One column, or a list of numeric or one-hot columns. A dict from
                the names of outputs to such makes `y` a dict; `label_mode`, `class_names` and
                `label_separator` may then be dicts too.
            directory: Where relative paths start. By default the current folder, or the table's.
            weight_column: A column of sample weights.
            decimal: `"."` or `","`, for the rare column that reads either way, such as `1,234`.
            delimiter: The character between cells. `" "` stands for any run of spaces.
            encoding: Such as `"cp1251"`, for a file that is not Unicode.
            input_columns: Make `x` a dict of "image", "audio" or "video", and these columns. In a
                dict from names to columns, a list of columns gives a float32 row.
            categorical: The inputs that become int32 codes, as in `TableSequence`. For a test set,
                pass the `vocabularies` of the training set.
            **options: The constructor's, such as `label_mode` and `label_separator`.

        Example:

        ```python
        seq = ks.ImageListSequence.from_table("labels.csv", "file", "animal", directory="photos")
        ```
        """
        if isinstance(input_columns, list | tuple | str):
            listed = [input_columns] if isinstance(input_columns, str) else input_columns
            input_columns = {str(column): column for column in listed}
        check_kind("input_columns", input_columns, Mapping | None, "a list of columns, or a dict")
        inputs = {str(name): _columns(it) for name, it in (input_columns or {}).items()}
        is_dict = isinstance(label_columns, Mapping)
        outputs = label_columns if is_dict else {} if label_columns is None else {"": label_columns}
        outputs = {name: _columns(it) for name, it in outputs.items()}
        wanted: list[Any] = [path_column, *([] if weight_column is None else [weight_column])]
        for names in (*outputs.values(), *inputs.values()):
            wanted += (names or [None]) if isinstance(names, list) else [names]
        if not all(isinstance(it, Hashable) and it is not None for it in wanted):
            raise ArgumentError(
                "`path_column` and `weight_column` each name one column, and `label_columns` one "
                f"or a list. Received: {[path_column, label_columns, weight_column]!r:.300}."
            )
        check_choice("decimal", decimal, (None, ".", ","))
        how = options.get("storage_options"), delimiter, encoding
        read = read_table(table, wanted, *how)
        read.decimal = decimal
        if weight_column is not None:
            options["sample_weight"] = Column(read, weight_column)
        own = {n: read.class_names.get(it) for n, it in outputs.items() if not isinstance(it, list)}
        if (named := {n: it for n, it in own.items() if it}) and options.get("class_names") is None:
            options["class_names"] = named if is_dict else named[""]
        labels = {name: Column(read, names) for name, names in outputs.items()}
        place = table
        if isinstance(table, str | bytes | os.PathLike):
            place = storage_for(path := as_path("table", table), how[0]).locate(path)
        origin = TableOrigin(place, wanted, how, read.lines, read.columns[path_column])
        columns = {name: Column(read, names) for name, names in inputs.items()}
        vocabularies = {}
        for name, given in _categories(categorical, inputs).items():
            columns[name], vocabularies[name] = as_codes(columns[name], given)
        files = TableFiles(read, path_column, origin, columns)
        build: Any = cls
        sequence: Self = build(
            files, labels if is_dict else labels.get(""), directory=directory, **options
        )
        sequence._ks_vocabularies, source = vocabularies, sequence._ks_loader.source
        for name, values in vocabularies.items():
            coded = source.parts[0, name]._replace(codes=(Vocabulary(name, tuple(values)),))
            source.parts = {**source.parts, (0, name): coded}
        return sequence


def _categories(given: Any, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """The vocabulary for each name, or `None` where it is to be found."""
    given = [given] if isinstance(given, str) else given or ()
    check_kind("categorical", given, Iterable, "a list of inputs")
    chosen = {str(it): given[it] if isinstance(given, Mapping) else None for it in given}
    if unknown := [it for it in chosen if isinstance(inputs.get(it, []), list)]:
        raise ArgumentError(
            f"`categorical` names {some_of(unknown)}, but applies only to single columns among "
            f"`input_columns`, which are {some_of(inputs)}."
        )
    return chosen


def _columns(given: Any) -> Any:
    return list(given) if np.iterable(given) and not isinstance(given, str) else given
