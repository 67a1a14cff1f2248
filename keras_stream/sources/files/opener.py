"""What the openers of data with a file for each sample share, and the opening of class folders."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from keras_stream._util.checks import check_choice, counted
from keras_stream.columns.labels.held import LABEL_MODES, Labels
from keras_stream.columns.labels.kind import LabelKind
from keras_stream.errors import ArgumentError
from keras_stream.loader.parent.options import Options
from keras_stream.parts import Vocabulary
from keras_stream.sources.arguments import Caller, file_options
from keras_stream.sources.files.like import INFERRED, ListingRecipe, are_inferred
from keras_stream.sources.files.listed import Listed, ListOptions
from keras_stream.sources.files.source import FileSource
from keras_stream.sources.files.user_reader import UserReader
from keras_stream.sources.keywords import FolderKeywords, pick
from keras_stream.sources.opened import Half, Opened
from keras_stream.sources.splits import Splits
from keras_stream.storage.listing import Listing
from keras_stream.storage.odd_files import FileKind
from keras_stream.storage.split_search import SplitSearch


class Medium(abc.ABC):
    """One kind of file, such as images, with the options to decode it by."""

    kind: ClassVar[FileKind]
    input_name: ClassVar[str]
    """The key of the file itself, where a table's other columns make `x` a dict."""
    takes_targets: ClassVar[bool] = False
    """Whether labels may be files of this kind too."""
    has_time: ClassVar[bool] = False
    """Whether a table may name segments of the files."""
    reader_class: ClassVar[type[UserReader]] = UserReader
    """What wraps the option `reader`, for the sequences that have it."""

    @classmethod
    def kind_for(cls, options: Mapping[str, Any]) -> FileKind:
        """The files that a sequence with these options takes."""
        reader = cls.reader_class.of(options.get("reader"))
        return reader.kind if reader else cls.kind

    @abc.abstractmethod
    def source(self, listed: Listed) -> FileSource: ...

    def source_like(self, original: Any, listed: Listed) -> FileSource:
        """A source of these files that decodes as the source `original` does."""
        return self.source(listed)

    @classmethod
    def find_splits(cls, root: Any, options: Mapping[str, Any]) -> Splits:
        search = SplitSearch.of_samples(root, cls.kind_for(options), options.get("storage_options"))
        return Splits(search.places())


@dataclasses.dataclass(frozen=True)
class FilesRecipe:
    """How the files of a folder, a list or a table were found and decoded."""

    medium: Medium
    listing: ListingRecipe
    vocabularies: Mapping[str, list[str]] = dataclasses.field(default_factory=dict)

    def like(
        self,
        original: FileSource,
        options: Options,
        data: Any,
        labels: Any = INFERRED,
        *,
        sample_weight: Any = None,
        directory: Any = None,
    ) -> "Opened[FilesRecipe]":
        listed = self.listing.read(data, labels, sample_weight, directory, options.skips)
        return self.opened(self.medium.source_like(original, listed), listed, options)

    def opened(self, source: FileSource, listed: Listed, options: Options) -> "Opened[FilesRecipe]":
        """The result for a source of the `listed` files, which gets their table's other inputs."""
        if listed.inputs:
            source.add_inputs(self.medium.input_name, listed.inputs)
        for name, values in self.vocabularies.items():
            coded = source.parts[0, name]._replace(codes=(Vocabulary(name, tuple(values)),))
            source.parts = {**source.parts, (0, name): coded}
        source.origin, source.verbose = listed.columns, self.listing.options.verbose
        return Opened(source, options, self)


@dataclasses.dataclass(frozen=True)
class FolderOptions:
    """The folder options, which mean what they do in Keras's `*_dataset_from_directory`."""

    labels: Any = INFERRED
    label_mode: str | None = "int"
    class_names: Sequence[str] | None = None
    validation_split: float | None = None
    subset: str | None = None
    follow_links: bool = True

    def half(self, owner: str) -> Half | None:
        if self.subset == "both":
            raise ArgumentError(
                'A constructor gives one sequence, so `subset="both"` cannot work. Use `split`: '
                f"`train, val = {owner}(...).split({self.validation_split or 0.2})`."
            )
        check_choice("subset", self.subset, ("training", "validation", None))
        if bool(self.validation_split) != bool(self.subset):
            raise ArgumentError(
                "`validation_split` and `subset` must be given together. Received: "
                f"validation_split={self.validation_split!r}, subset={self.subset!r}. "
                "Or use `split`."
            )
        if not self.validation_split:
            return None
        return Half(self.validation_split, self.subset == "validation")

    def check_labels(self) -> None:
        check_choice("label_mode", self.label_mode, LABEL_MODES)
        is_inferred = are_inferred(self.labels)
        if not (is_inferred or isinstance(self.labels, list | tuple | np.ndarray | None)):
            raise ArgumentError(
                '`labels` must be "inferred", None, or a list with one integer per file. '
                f"Received: labels={self.labels!r:.200}."
            )
        if self.class_names is not None and (not is_inferred or self.label_mode is None):
            raise ArgumentError('`class_names` needs `labels="inferred"` and a `label_mode`.')

    def read(self, listing: Listing) -> Listed:
        """The files of a folder, with their labels."""
        labels, mode = self.labels, self.label_mode
        if are_inferred(labels) and mode is not None:
            paths, numbers, names = listing.by_class(self.class_names)
            return Listed(paths, Labels.of_classes(numbers, names, mode))
        paths = listing.flat()
        if labels is None or are_inferred(labels):
            return Listed(paths)
        if mode is not None:
            return Listed(paths, Labels.from_integers(labels, len(paths), mode))
        if np.shape(labels) == (len(paths),):
            paths.unused_classes = Labels(np.asarray(labels)).strata()
        return Listed(paths)


def open_folder(
    medium: Medium, directory: Any, caller: Caller, options: Mapping[str, Any], checked: Options
) -> Opened[FilesRecipe]:
    """Open a folder by the folder options and file options among `options`."""
    folder, files = FolderOptions(**pick(options, FolderKeywords)), file_options(options)
    half = folder.half(caller.name)
    kind = medium.kind_for(options)
    folder.check_labels()
    walk = Listing(
        directory, kind, folder.follow_links, files.verbose, files.storage_options, checked.skips
    )
    listed = folder.read(walk)
    chosen = ListOptions(storage_options=files.storage_options, verbose=files.verbose)
    if listed.labels is not None:
        chosen.kinds[None] = LabelKind.of_folder(listed.labels, by_name=are_inferred(folder.labels))
    listing = ListingRecipe(kind, chosen, folder.follow_links, folder.class_names is not None)
    source = medium.source(listed)
    source.verbose = files.verbose
    report = _report(source) if files.verbose else ""
    return Opened(source, checked, FilesRecipe(medium, listing), half=half, report=report)


def _report(source: FileSource) -> str:
    found = f"Found {counted(len(source), 'file')}"
    if not source.class_names:
        return f"{found}."
    return f"{found} belonging to {counted(len(source.class_names), 'class', 'classes')}."
