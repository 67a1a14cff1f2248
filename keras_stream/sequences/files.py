"""What the sequences with a file for each sample share."""

from typing import Any, ClassVar, Self

from keras_stream.data.lists.like import INFERRED, FileRecipe
from keras_stream.data.lists.listed import Listed
from keras_stream.sequences.stream import StreamSequence
from keras_stream.source import Source
from keras_stream.storage.listing import FileKind
from keras_stream.storage.split_search import SplitSearch


class FileSequence(StreamSequence):
    """A sequence of the files of a folder, a list or a table."""

    _ks_kind: ClassVar[FileKind]
    _ks_recipe: FileRecipe

    def like(
        self,
        data: Any,
        labels: Any = INFERRED,
        *,
        sample_weight: Any = None,
        directory: Any = None,
    ) -> Self:
        """Return an ordered view of other files, with this sequence's options and classes.

        Args:
            data: A folder, with class folders or without; a file, a glob or a list of files; or,
                if this sequence came from `from_table`, a table with the same columns.
            labels: One for each file, or `None` for none. By default they are those that the class
                folders or the table give, if any.
            sample_weight: One weight for each file.
            directory: Where the relative paths of a list or table start. By default it is this
                sequence's, or its neighbour that is named as the table's split.
        """
        skips = self._ks_loader.options.on_error == "skip"
        listed = self._ks_recipe.read(data, labels, sample_weight, directory, skips)
        return self._view_of_other(self._source_like(listed), listed.columns)

    def _source_like(self, listed: Listed) -> Source:
        """A source of these files that decodes as this sequence's does."""
        raise NotImplementedError

    @classmethod
    def _find_splits(cls, root: Any, options: dict[str, Any]) -> dict[str, Any]:
        return SplitSearch.of_samples(root, cls._ks_kind, options.get("storage_options")).places()
