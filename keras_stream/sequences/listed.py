"""What the sequences that take a list of files share."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, Self, Unpack

from keras_stream.columns.dates.patterns import DateFormat
from keras_stream.sequences.files import FileSequence
from keras_stream.sequences.signatures import given_list_options
from keras_stream.sources.arguments import argument_types
from keras_stream.sources.files.list_opener import find_list_splits, open_from_table
from keras_stream.sources.files.opener import FilesRecipe, Medium
from keras_stream.sources.keywords import (
    AudioKeywords,
    FileKeywords,
    Folder,
    ImageKeywords,
    LabelKeywords,
    ReaderKeywords,
    SequenceKeywords,
    TextKeywords,
    VideoKeywords,
)
from keras_stream.sources.splits import Splits


class FromTableKeywords(
    LabelKeywords,
    ImageKeywords,
    AudioKeywords,
    VideoKeywords,
    ReaderKeywords,
    TextKeywords,
    FileKeywords,
    SequenceKeywords,
    total=False,
):
    """The `**options` of `from_table`. Each class takes those that its constructor has."""

    target_options: dict[str, Any] | None
    lengths: bool


class ListSequence(FileSequence):
    """A sequence of listed files, which a table may name."""

    _ks_medium: ClassVar[type[Medium]]
    _ks_recipe: FilesRecipe

    @property
    def vocabularies(self) -> dict[str, list[str]]:
        """The value of each code, as text, for each input of `categorical`."""
        return {name: list(values) for name, values in self._ks_recipe.vocabularies.items()}

    @classmethod
    def from_table(
        cls,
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
        **options: Unpack[FromTableKeywords],
    ) -> Self:
        """Read the files and labels from a table.

        The encoding, the delimiter and the header row are found from the content, and column names
        match in any letter case. Labels follow the rule of every table, so `007` is a name. Empty
        labels and missing files are reported here, with their lines.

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
            na_values: As for `TableSequence`.
            date_format: Likewise, for parts of dates such as `"date.month"`.
            input_columns: Make `x` a dict of "image", "audio" or "video", and these columns. In a
                dict from names to columns, a list of columns gives a float32 row.
            categorical: The inputs that become int32 codes, as in `TableSequence`. A test set from
                `like` gets the same codes.
            start, end: For audio and video, columns of seconds. Only that segment of the file is
                read, and a split keeps each recording on one side. Either may be left out.
            **options: The constructor's, such as `label_mode` and `label_separator`.

        Example:

        ```python
        seq = ks.ImageListSequence.from_table("labels.csv", "file", "animal", directory="photos")
        ```
        """
        cls._check_names("from_table", options, argument_types(cls.from_table))
        return open_from_table(
            cls,
            table,
            path_column,
            label_columns,
            directory,
            weight_column=weight_column,
            decimal=decimal,
            delimiter=delimiter,
            encoding=encoding,
            na_values=na_values,
            date_format=date_format,
            input_columns=input_columns,
            categorical=categorical,
            start=start,
            end=end,
            **given_list_options(**options),
        )

    @classmethod
    def _options_of_splits(cls) -> Collection[str]:
        return argument_types(cls.__init__) | argument_types(cls.from_table)

    @classmethod
    def _find_splits(cls, root: Any, options: Mapping[str, Any]) -> Splits:
        return find_list_splits(cls._ks_medium, root, options)

    @classmethod
    def _open_training_set(cls, *data: Any, **options: Any) -> Self:
        if "path_column" in options:
            return cls.from_table(*data, **options)
        return cls(*data, **options)
