"""Lists other files, with their labels, as those of one sequence were listed."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_stream._util.checks import counted, some_of
from keras_stream.columns.labels.held import Labels
from keras_stream.columns.labels.options import CLASS_MODES
from keras_stream.columns.listed.cells import plain_cells
from keras_stream.errors import ArgumentError, DataError
from keras_stream.formats.table_files import format_by_name
from keras_stream.formats.tables import is_frame, is_hub_dataset
from keras_stream.sources.files.listed import Listed, ListOptions
from keras_stream.sources.files.table_columns import ListedColumns, TableContents
from keras_stream.storage.choice import storage_for
from keras_stream.storage.listing import Listing, as_path
from keras_stream.storage.local import WILDCARD
from keras_stream.storage.odd_files import FileKind
from keras_stream.storage.patterns import expand
from keras_stream.storage.split_names import split_of
from keras_stream.storage.split_search import folder_for_split, holds, named_like

INFERRED = "inferred"


def are_inferred(labels: Any) -> bool:
    """True for `labels="inferred"`. An array of labels cannot be compared with that."""
    return isinstance(labels, str) and labels == INFERRED


@dataclasses.dataclass
class ListingRecipe:
    """How a sequence with a file for each sample found its files and labels. It holds none."""

    kind: FileKind
    options: ListOptions
    follow_links: bool = True
    skips_other_folders: bool = False
    """True if the user chose the class folders."""
    columns: ListedColumns | None = None
    input_dtypes: Mapping[str, np.dtype[Any]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of_list(cls, kind: FileKind, options: ListOptions, listed: Listed) -> "ListingRecipe":
        dtypes = {name: values.dtype for name, values in listed.inputs.items()}
        return cls(kind, options.for_other_files(), input_dtypes=dtypes)

    def read(
        self, data: Any, labels: Any, weights: Any, directory: Any, allow_missing: bool
    ) -> Listed:
        """`data` is a folder, a file, a pattern, a list of files or a table."""
        is_inferred = are_inferred(labels)
        given = None if is_inferred else labels
        if given is not None and not self.options.kinds:
            raise ArgumentError("The original sequence has no `labels`, so `like` takes none.")
        if isinstance(data, str | bytes | os.PathLike) and not isinstance(data, str):
            data = as_path("data", data)
        if self._is_table(data):
            if given is not None:
                raise ArgumentError("A table has its own labels, so `labels` may only be None.")
            return self._of_table(data, is_inferred, directory, allow_missing)
        if self.input_dtypes:
            raise ArgumentError(
                f"The original sequence has the inputs {some_of(self.input_dtypes)} from its "
                f"table, so `like` needs a table too. Received: {data!r:.200}."
            )
        options = self.options.for_other_files(given is not None, weights, allow_missing)
        if isinstance(data, str):
            path = as_path("data", data)
            storage = storage_for(path, options.storage_options)
            is_file = storage.is_file(path) and named_like(self.kind)(os.path.basename(path))
            if storage.is_folder(path) or not (is_file or WILDCARD.search(path)):
                return self._of_folder(data, is_inferred, given, options, allow_missing)
            data, options.directory = expand(storage, [path], storage.names_in), None
        elif directory is not None:
            options.directory = directory
        return options.read(data, given, self.kind, targets=True)

    def _is_table(self, data: Any) -> bool:
        first = data[0] if isinstance(data, list | tuple) and data else data
        if is_frame(data) or is_hub_dataset(data):
            if self.columns is None:
                raise ArgumentError(
                    "`like` reads a table only if the original sequence came from `from_table`. "
                    "Pass the column of files, and that of labels as `labels`."
                )
            return True
        if self.columns is None or not isinstance(first, str | os.PathLike):
            return False
        path = as_path("data", first)
        if first is not data:
            return bool(format_by_name(path))
        storage = storage_for(path, self.options.storage_options)
        if storage.is_folder(path):
            return not holds(storage, path, named_like(self.kind))
        if not self.kind.extensions:  # It takes any ending.
            return bool(format_by_name(path))
        return not path.lower().endswith(self.kind.endings)

    def _of_table(self, table: Any, labelled: bool, directory: Any, allow_missing: bool) -> Listed:
        assert self.columns is not None
        storage_options = self.options.storage_options
        contents = self.columns.read_like(table, storage_options, labelled)
        options = self.options.for_other_files(
            contents.labels is not None, contents.weights, allow_missing
        )
        if directory is not None:
            options.directory = directory
        elif options.directory is not None and isinstance(table, str):
            folder = as_path("directory", options.directory)
            split = split_of(os.path.basename(table))
            options.directory = folder_for_split(
                storage_for(folder, storage_options), folder, split
            )
        listed = options.read(contents.files, contents.labels, self.kind, targets=True)
        inputs = {name: self._as_input(name, listed, contents) for name in listed.inputs}
        return listed._replace(inputs=inputs)

    def _as_input(self, name: str, listed: Listed, contents: TableContents) -> Any:
        """A few rows may look like integers where the original has fractions or text."""
        values, dtype = listed.inputs[name], self.input_dtypes[name]
        if dtype.hasobject and not values.dtype.hasobject:
            column = contents.files.inputs[name]
            return np.array(list(map(str, plain_cells(column.table, column.name))), object)
        if values.dtype.hasobject and not dtype.hasobject:
            column = contents.files.inputs[name]
            raise DataError(
                f"{column.table.about(column.name)} holds text such as {values[0]!r}, but that of "
                "the original sequence holds numbers."
            )
        is_lossless = dtype.kind == "f" or np.can_cast(values.dtype, dtype)
        return values.astype(dtype) if is_lossless else values

    def _of_folder(
        self, folder: str, inferred: bool, given: Any, options: ListOptions, skips: bool
    ) -> Listed:
        listing = Listing(
            folder, self.kind, self.follow_links, options.verbose, options.storage_options, skips
        )
        kind, found = self.options.kinds.get(None), None
        if inferred and kind and kind.class_names and kind.mode in CLASS_MODES:
            paths, numbers = listing.by_known_class(kind.class_names, self.skips_other_folders)
            if numbers is not None:
                found = Labels.of_classes(numbers, kind.class_names, kind.mode)
            listed = Listed(paths, found, options.read_weights(len(paths)))
        elif given is None:
            paths = listing.flat()
            listed = Listed(paths, None, options.read_weights(len(paths)))
        else:
            paths, options.directory = listing.flat(), None
            files = paths.all()
            listed = options.read(files, given, self.kind, targets=True)
        if options.verbose:
            without = " without labels" if listed.labels is None else ""
            print(f"Found {counted(len(paths), 'file')}{without}.")
        return listed
