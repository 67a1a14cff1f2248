"""What the sequences that take a list of files share."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any, Self

from keras_stream.data.files import FileSource
from keras_stream.data.lists.table_columns import TableColumns
from keras_stream.data.tables.opening import search_tables
from keras_stream.errors import ArgumentError, MissingFileError
from keras_stream.sequences.files import FileSequence
from keras_stream.source import Source, Vocabulary
from keras_stream.storage.split_names import TEST
from keras_stream.storage.split_search import SplitSearch


@dataclasses.dataclass
class _TableBesideFolder:
    """A table whose files may lie in a folder that is named as its split."""

    table: Any
    folder: str | None


class ListSequence(FileSequence):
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
            categorical: The inputs that become int32 codes, as in `TableSequence`. A test set from
                `like` gets the same codes.
            **options: The constructor's, such as `label_mode` and `label_separator`.

        Example:

        ```python
        seq = ks.ImageListSequence.from_table("labels.csv", "file", "animal", directory="photos")
        ```
        """
        columns = TableColumns(
            *(path_column, label_columns, weight_column, input_columns, categorical),
            *(decimal, delimiter, encoding),
        )
        contents = columns.read(table, options.get("storage_options"))
        if contents.weights is not None:
            options["sample_weight"] = contents.weights
        if contents.class_names and options.get("class_names") is None:
            options["class_names"] = contents.class_names
        build: Any = cls
        sequence: Self = build(contents.files, contents.labels, directory=directory, **options)
        sequence._ks_vocabularies = contents.vocabularies
        sequence._ks_recipe.columns = dataclasses.replace(
            columns, categorical=contents.vocabularies
        )
        sequence._declare_codes(sequence._ks_loader.source)
        return sequence

    def _declare_codes(self, source: Source) -> None:
        for name, values in self._ks_vocabularies.items():
            coded = source.parts[0, name]._replace(codes=(Vocabulary(name, tuple(values)),))
            source.parts = {**source.parts, (0, name): coded}

    def _with_inputs(self, source: FileSource, name: str, inputs: Mapping[str, Any]) -> Source:
        """For `like`. In x, the file itself gets this `name`."""
        source.add_inputs(name, inputs)
        self._declare_codes(source)
        return source

    @classmethod
    def _find_splits(cls, root: Any, options: dict[str, Any]) -> dict[str, Any]:
        if "path_column" not in options:
            raise ArgumentError(
                f"{cls.__name__}.splits reads a table for each split, so it needs the arguments of "
                "`from_table`, such as `path_column`. For class folders, use the folder sequence."
            )
        storage_options = options.get("storage_options")
        tables = search_tables(root, storage_options).places()
        start = root if options.get("directory") is None else options["directory"]
        try:
            folders = SplitSearch.of_samples(start, cls._ks_kind, storage_options).places()
        except (MissingFileError, ArgumentError):  # The tables may well say where the files are.
            folders = {}
        found: dict[str, Any] = {
            name: _TableBesideFolder(table, folders.get(name, folders.get("train")))
            for name, table in tables.items()
        }
        if TEST in folders and not options.get("input_columns"):
            found.setdefault(TEST, folders[TEST])
        return found

    @classmethod
    def _open_training_set(cls, place: tuple[Any, ...], options: dict[str, Any]) -> Self:
        if "path_column" not in options:
            return cls(*place, **options)
        if not isinstance(found := place[0], _TableBesideFolder):
            return cls.from_table(*place, **options)
        try:
            return cls.from_table(found.table, **options)
        except MissingFileError:
            if found.folder is None:
                raise
        return cls.from_table(found.table, **{**options, "directory": found.folder})

    def _open_other_set(self, place: tuple[Any, ...]) -> Self:
        if not isinstance(found := place[0], _TableBesideFolder):
            return self.like(*place)
        try:
            return self.like(found.table)
        except MissingFileError:
            if found.folder is None:
                raise
        return self.like(found.table, directory=found.folder)
