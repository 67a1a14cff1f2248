"""What the openers of data with a file for each sample share, and the opening of class folders."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from keras_stream._util.checks import check_choice, counted
from keras_stream.errors import ArgumentError
from keras_stream.loader.parent.options import Options
from keras_stream.parts import Vocabulary
from keras_stream.sources.arguments import Caller, file_options
from keras_stream.sources.files.like import INFERRED, FileRecipe
from keras_stream.sources.files.listed import Listed
from keras_stream.sources.files.source import FileSource, index_folder
from keras_stream.sources.keywords import FolderKeywords, pick
from keras_stream.sources.opened import Half, Opened
from keras_stream.sources.splits import Splits
from keras_stream.storage.listing import FileKind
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

    @classmethod
    def kind_for(cls, options: Mapping[str, Any]) -> FileKind:
        """The files that a sequence with these options takes."""
        return cls.kind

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
    listing: FileRecipe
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


def open_folder(
    medium: Medium, directory: Any, caller: Caller, options: Mapping[str, Any], checked: Options
) -> Opened[FilesRecipe]:
    """Open a folder by the folder options and file options among `options`."""
    folder, files = FolderOptions(**pick(options, FolderKeywords)), file_options(options)
    half = folder.half(caller.name)
    paths, labels = index_folder(
        directory,
        medium.kind_for(options),
        folder.labels,
        folder.label_mode,
        folder.class_names,
        folder.follow_links,
        files.verbose,
        files.storage_options,
        checked.skips,
    )
    listing = FileRecipe.of_folder(
        medium.kind_for(options),
        labels,
        folder.labels,
        folder.class_names,
        folder.follow_links,
        files.verbose,
        files.storage_options,
    )
    source = medium.source(Listed(paths, labels, None, {}, None))
    source.verbose = files.verbose
    report = _report(source) if files.verbose else ""
    return Opened(source, checked, FilesRecipe(medium, listing), half=half, report=report)


def _report(source: FileSource) -> str:
    found = f"Found {counted(len(source), 'file')}"
    if not source.class_names:
        return f"{found}."
    return f"{found} belonging to {counted(len(source.class_names), 'class', 'classes')}."
