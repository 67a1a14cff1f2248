"""What the sequences with a file for each sample share."""

from typing import Any, Self

from keras_stream.sequences.stream import StreamSequence
from keras_stream.sources.files.like import INFERRED


class FileSequence(StreamSequence):
    """A sequence of the files of a folder, a list or a table."""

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
        return self._like(data, labels, sample_weight=sample_weight, directory=directory)
