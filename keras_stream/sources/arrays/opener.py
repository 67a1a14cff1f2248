"""Opens arrays: the rows of large ones, or a file for each sample."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from keras_stream.columns.listed.reading import as_column
from keras_stream.errors import ArgumentError
from keras_stream.loader.parent.options import Options
from keras_stream.source import Source
from keras_stream.sources.arguments import WITHOUT_KERAS, Caller, FileOptions, file_options
from keras_stream.sources.arrays.file_source import ARRAY_FILES, ArrayFilesSource, has_any_key
from keras_stream.sources.arrays.source import ArraySource
from keras_stream.sources.arrays.splits import find_array_splits
from keras_stream.sources.files.finding import as_files
from keras_stream.sources.files.like import ListingRecipe
from keras_stream.sources.files.list_opener import list_options
from keras_stream.sources.files.listed import Listed
from keras_stream.sources.files.opener import FilesRecipe, Medium, open_folder
from keras_stream.sources.keywords import FileKeywords, SequenceKeywords
from keras_stream.sources.opened import Opened
from keras_stream.sources.splits import Splits
from keras_stream.storage.choice import storage_for
from keras_stream.storage.listing import Listing
from keras_stream.storage.numbered import check_shards
from keras_stream.storage.paths import PathTable
from keras_stream.storage.patterns import as_patterns, expand
from keras_stream.storage.split_names import refuse_splits
from keras_stream.storage.split_search import SplitSearch

Keys = str | Sequence[str] | None


class ArrayRecipe:
    """Arrays settle nothing, so others are simply opened."""

    def like(
        self,
        original: Source,
        options: Options,
        data: Any,
        y: Any = None,
        sample_weight: Any = None,
    ) -> "Opened[ArrayRecipe]":
        return Opened(ArraySource(data, y, sample_weight), options, self)


def open_arrays(
    x: Any,
    y: Any = None,
    sample_weight: Any = None,
    *,
    caller: Caller = WITHOUT_KERAS,
    **options: Unpack[SequenceKeywords],
) -> Opened[ArrayRecipe]:
    """Open what `ArraySequence` reads."""
    checked = caller.check(open_arrays, options)
    source = ArraySource(x, y, sample_weight)
    if checked.shuffle and not checked.cache:
        source.warn_of_inflation()
    return Opened(source, checked, ArrayRecipe())


def find_arrays_splits(root: Any, options: Mapping[str, Any]) -> Splits:
    places = find_array_splits(
        root, options.get("x"), options.get("y"), options.get("sample_weight")
    )
    return Splits(places, used=("x", "y", "sample_weight"))


class ArrayFilesKeywords(FileKeywords, SequenceKeywords):
    """The `**options` of `open_array_files`."""


@dataclasses.dataclass
class ArrayFiles(Medium):
    """Files of arrays, and which of their keys to read."""

    kind = ARRAY_FILES

    x: Any
    y: Any

    def source(self, listed: Listed) -> ArrayFilesSource:
        source = ArrayFilesSource(listed.paths, self.x, self.y, listed.labels)
        self.x, self.y = source.keys  # Other files must give the keys that these were found with.
        return source

    def source_like(self, original: Source, listed: Listed) -> ArrayFilesSource:
        if listed.weights is not None:
            raise ArgumentError("An `ArrayFilesSequence` takes no `sample_weight`.")
        y = self.y if has_any_key(listed.paths, self.y) else None
        return ArrayFilesSource(listed.paths, self.x, y, listed.labels)

    @classmethod
    def find_splits(cls, root: Any, options: Mapping[str, Any]) -> Splits:
        search = SplitSearch.of_samples(root, cls.kind, options.get("storage_options"))
        takes_files = options.get("labels") is None
        return Splits(dataclasses.replace(search, takes_files=takes_files).places())


def open_array_files(
    files: Any,
    x: Keys = None,
    y: Keys = None,
    *,
    labels: Any = None,
    caller: Caller = WITHOUT_KERAS,
    **options: Unpack[ArrayFilesKeywords],
) -> Opened[FilesRecipe]:
    """Open what `ArrayFilesSequence` reads."""
    checked = caller.check(open_array_files, options)
    arrays = ArrayFiles(x, y)
    if isinstance(labels, str):
        return open_folder(
            arrays, files, caller, {"labels": labels, "follow_links": True, **options}, checked
        )
    chosen = list_options(options, checked)
    if isinstance(files, str | os.PathLike):
        paths = _find(files, file_options(options), checked.skips)
        column = as_column("labels", labels, len(paths))
        found = chosen.read_targets(column, ARRAY_FILES) or chosen.read_labels(column)
        listed = Listed(paths, found)
    else:
        listed = chosen.read(as_files(files, "files"), labels, ARRAY_FILES, targets=True)
    recipe = FilesRecipe(arrays, ListingRecipe(ARRAY_FILES, chosen))
    source = arrays.source(listed)
    source.verbose = chosen.verbose
    return Opened(source, checked, recipe)


def _find(files: str | os.PathLike[str], options: FileOptions, skips: bool) -> PathTable:
    """The files of a folder, or those that match a pattern."""
    (pattern,) = as_patterns(files)
    storage = storage_for(pattern, options.storage_options)
    if storage.is_folder(pattern):
        folder = files if isinstance(files, str) else pattern
        listing = Listing(
            folder, ARRAY_FILES, True, options.verbose, options.storage_options, skips
        )
        paths = listing.flat()
        found = paths.all()
        refuse_splits(pattern, found)
    else:
        found = expand(storage, [pattern], storage.names_in)
        paths = PathTable.from_list(storage, found)
    check_shards(storage, [pattern], found, skips)
    return paths
