"""What the sequences that take a list of files share."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any, Self

from keras_stream.data.labels import Labels
from keras_stream.data.tables.file_lists import Column, read_table, resolve_files
from keras_stream.data.tables.label_columns import LabelReader, labels_from_list
from keras_stream.sequences.stream import StreamSequence
from keras_stream.storage.listing import FileKind
from keras_stream.storage.paths import PathTable


@dataclasses.dataclass
class ListOptions:
    """See `ImageListSequence` for what each one means."""

    label_mode: str | None = "auto"
    class_names: Sequence[str] | None = None
    label_separator: str | None = None
    sample_weight: Any = None
    directory: str | os.PathLike[str] | None = None
    storage_options: dict[str, Any] | None = None
    allow_missing: bool = False

    @classmethod
    def take(cls, keywords: dict[str, Any]) -> "ListOptions":
        names = [field.name for field in dataclasses.fields(cls) if field.name != "allow_missing"]
        taken = {name: keywords.pop(name) for name in names if name in keywords}
        return cls(**taken, allow_missing=keywords.get("on_error") == "skip")

    def locate(self, paths: Any, kind: FileKind, argument: str = "paths") -> PathTable:
        return resolve_files(
            paths, kind, self.directory, self.allow_missing, self.storage_options, argument
        )

    def read_labels(self, labels: Any, count: int) -> Labels | None:
        if labels is None or self.label_mode is None:
            return None
        if isinstance(labels, Labels):
            return labels
        return labels_from_list(
            labels,
            count,
            mode=self.label_mode,
            class_names=self.class_names,
            separator=self.label_separator,
        )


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
        **options: Any,
    ) -> Self:
        """Read the files and labels from a CSV or TSV file, or a DataFrame.

        The encoding, the delimiter and the header row are found from the content, and column names
        match in any letter case. Cells stay text until their column's kind is known, so `007` is an
        id and `NA` a class. Empty labels and missing files are reported here, with their lines.

        Args:
            table: A path or a DataFrame.
            path_column: The column of file names. They may lack the extension or use backslashes.
                For a file without a header, give all columns by number.
            label_columns: One column, or a list of numeric or one-hot columns.
            directory: Where relative paths start. By default the current folder, or the table's.
            weight_column: A column of sample weights.
            decimal: `"."` or `","`, for the rare column that reads either way, such as `1,234`.
            **options: The constructor's, such as `label_mode` and `label_separator`.

        Example:

        ```python
        seq = ks.ImageListSequence.from_table("labels.csv", "file", "animal", directory="photos")
        ```
        """
        several = label_columns is not None and not isinstance(label_columns, str | int)
        names: list[Any] = list(label_columns) if several else [label_columns]  # type: ignore[arg-type]
        wanted = [path_column, *names, weight_column]
        read, beside = read_table(table, wanted, options.get("storage_options"))
        mode = options.get("label_mode", "auto")
        labels: Any = None
        if label_columns is not None and mode is not None:
            if not several and cls._names_files(read.columns[names[0]], mode):
                labels = Column(read, names[0], beside)
            else:
                reader = LabelReader(
                    read, mode, options.get("class_names"), options.get("label_separator"), decimal
                )
                labels = reader.several_columns(names) if several else reader.one_column(names[0])
        if weight_column is not None:
            options["sample_weight"] = LabelReader(read, decimal=decimal).numbers(weight_column)
        build: Any = cls
        sequence: Self = build(
            Column(read, path_column, beside), labels, directory=directory, **options
        )
        return sequence

    @staticmethod
    def _names_files(labels: Any, label_mode: str | None) -> bool:
        return False
