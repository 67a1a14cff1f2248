"""The option `reader`: a user's function that opens files of a format that we do not read."""

import os
import tempfile
from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

from keras_stream._util.checks import some_of
from keras_stream.errors import ArgumentTypeError, DataError, Fix, blames_sample
from keras_stream.media.image.files import IMAGE_FILES
from keras_stream.storage.archived import ArchiveStorage
from keras_stream.storage.local import Storage
from keras_stream.storage.odd_files import FileKind
from keras_stream.storage.paths import PathTable

TARGET_ENDINGS = IMAGE_FILES.endings + IMAGE_FILES.targets
_BY_ENDING = '{".ending": fn}'
_Read = TypeVar("_Read")


class UserReader:
    """A user's function from a path to a sample, or one such function for each ending."""

    noun = "file"

    def __init__(self, reader: Any) -> None:
        self.given = reader
        self._by_ending = dict(reader) if isinstance(reader, Mapping) else {"": reader}
        are_endings = not isinstance(reader, Mapping) or all(
            isinstance(ending, str) and ending.startswith(".") for ending in reader
        )
        if not (self._by_ending and are_endings and all(map(callable, self._by_ending.values()))):
            raise ArgumentTypeError(
                "`reader` must be a function from a path to an array, or a dict from endings such "
                f'as ".fits" to such functions. Received: {reader!r:.200}.'
            )
        longest_first = sorted(self._by_ending, key=len, reverse=True)
        self._by_ending = {ending.lower(): self._by_ending[ending] for ending in longest_first}

    @classmethod
    def of(cls, reader: Any) -> Self | None:
        return None if reader is None else cls(reader)

    @property
    def takes_all(self) -> bool:
        return "" in self._by_ending

    @property
    def kind(self) -> FileKind:
        """The files that a folder has for it."""
        if not self.takes_all:
            return FileKind(self.noun, tuple(self._by_ending), targets=TARGET_ENDINGS)
        advice = f"Text files count as side files. To read them, pass `reader={_BY_ENDING}`."
        return FileKind(self.noun, (), (), bool, ("",), targets=TARGET_ENDINGS, advice=advice)

    def function_for(self, path: str) -> Callable[[str], Any] | None:
        name = path.lower()
        return next((own for ending, own in self._by_ending.items() if name.endswith(ending)), None)

    @staticmethod
    def convert(result: Any) -> Any:
        """What our decoders take for a result of the function. Scans pass theirs to `read_as`."""
        raise NotImplementedError

    def read(self, storage: Storage, path: str) -> Any:
        return self.read_as(storage, path, self.convert)

    def read_content(self, content: bytes, name: str) -> Any:
        return self._call_on_copy(content, name, self.convert)

    def read_as(self, storage: Storage, path: str, convert: Callable[[Any], _Read]) -> _Read:
        """The function always gets a local file, which may be a copy that lasts for the call."""
        if storage.is_remote or (isinstance(storage, ArchiveStorage) and storage.holds(path)):
            return self._call_on_copy(storage.read(path), path, convert)
        storage.stamp(path)  # A missing file is told as for any other sequence.
        return convert(self._call(storage.locate(path)))

    def _call_on_copy(self, content: bytes, name: str, convert: Callable[[Any], _Read]) -> _Read:
        with tempfile.TemporaryDirectory() as folder:
            with open(path := os.path.join(folder, os.path.basename(name)), "wb") as file:
                file.write(content)
            return convert(self._call(path))

    def _call(self, path: str) -> Any:
        function = self.function_for(path)
        assert function is not None
        try:
            return function(path)
        except Exception as error:
            if not blames_sample(error):
                raise
            choose = Fix("reader", _BY_ENDING, "if only some files of the folder are samples")
            raise DataError(
                f"`reader` raised {type(error).__name__}: {str(error).rstrip('.')}.",
                *([choose] if self.takes_all else []),
            ) from error


def check_one_file_each(paths: PathTable) -> None:
    """A header beside its data would make two samples of one image."""
    by_stem: dict[str, str] = {}
    for path in paths.all():
        stem, ending = os.path.splitext(path)
        if ending[1:2].isalpha() and (first := by_stem.setdefault(stem, path)) != path:
            raise DataError(
                f"{some_of([first, path])} differ only in their endings, so they may be one image.",
                Fix("reader", _BY_ENDING, "to say which files are samples"),
            )
