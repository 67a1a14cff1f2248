"""What the sequences that take a list of files share."""

import os
from collections.abc import Hashable, Sequence
from typing import Any, Self

import numpy as np

from keras_stream._util.checks import check_choice
from keras_stream.data.tables.file_lists import read_table
from keras_stream.data.tables.table import Column
from keras_stream.errors import ArgumentError
from keras_stream.sequences.stream import StreamSequence


class ListSequence(StreamSequence):
    """A sequence of listed files, which a table may name."""

    @classmethod
    def from_table(
        cls,
        table: Any,
        path_column: str | int,
        label_columns: str | int | Sequence[str | int] | None = None,
        directory: str | os.PathLike[str] | None = None,
        *,
        weight_column: str | int | None = None,
        decimal: str | None = None,
        delimiter: str | None = None,
        encoding: str | None = None,
        **options: Any,
    ) -> Self:
        """Read the files and labels from a CSV, TSV or space-separated file, or a DataFrame.

        The encoding, the delimiter and the header row are found from the content, and column names
        match in any letter case. Cells stay text until their column's kind is known, so `007` is an
        id and `NA` a class. Empty labels and missing files are reported here, with their lines.

        Args:
            table: A DataFrame, or a path. The file may be compressed with gzip.
            path_column: The column of file names. They may lack the extension or use backslashes.
                Columns may be given by number, from 0; for a file without a header, all must be.
            label_columns: One column, or a list of numeric or one-hot columns.
            directory: Where relative paths start. By default the current folder, or the table's.
            weight_column: A column of sample weights.
            decimal: `"."` or `","`, for the rare column that reads either way, such as `1,234`.
            delimiter: The character between cells. `" "` stands for any run of spaces.
            encoding: Such as `"cp1251"`, for a file that is not Unicode.
            **options: The constructor's, such as `label_mode` and `label_separator`.

        Example:

        ```python
        seq = ks.ImageListSequence.from_table("labels.csv", "file", "animal", directory="photos")
        ```
        """
        several = np.iterable(label_columns) and not isinstance(label_columns, str)
        names: Any = list(label_columns) if several else label_columns  # type: ignore[arg-type]
        wanted = [path_column, *(names if several else [names]), weight_column]
        is_gap = path_column is None or (several and (not names or None in names))
        if is_gap or not all(isinstance(c, Hashable) for c in wanted):
            raise ArgumentError(
                "`path_column` and `weight_column` each name one column, and `label_columns` one "
                f"or a list. Received: {[path_column, label_columns, weight_column]!r:.300}."
            )
        check_choice("decimal", decimal, (None, ".", ","))
        wanted = [column for column in wanted if column is not None]
        read = read_table(table, wanted, options.get("storage_options"), delimiter, encoding)
        read.decimal = decimal
        if weight_column is not None:
            options["sample_weight"] = Column(read, weight_column)
        labels = None if names is None else Column(read, names)
        build: Any = cls
        sequence: Self = build(Column(read, path_column), labels, directory=directory, **options)
        return sequence
