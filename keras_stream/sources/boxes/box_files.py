"""What all kinds of annotations need to find their files and images."""

import abc
import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from keras_stream._util.checks import some_of
from keras_stream._util.progress import progress_bar
from keras_stream.columns.listed.table import Column, ListedTable
from keras_stream.errors import ArgumentError, DataError, Fix, MissingFileError
from keras_stream.formats.boxes.annotations import ONLY_BOXES, Annotations, Wanted
from keras_stream.media.image.files import IMAGE_FILES
from keras_stream.sources.files.finding import find_files
from keras_stream.storage.choice import storage_for
from keras_stream.storage.listing import Listing, as_path, check_folder
from keras_stream.storage.local import Storage
from keras_stream.storage.odd_files import FileKind
from keras_stream.storage.paths import PathTable
from keras_stream.storage.text import decode_text

_ENDINGS = ("", ".jpg", ".png", ".jpeg", ".JPG", ".JPEG", ".PNG", ".tif", ".bmp", ".webp")
_AT_ONCE = 256
NAME_THE_IMAGES = Fix("images", purpose="with the folder of the images")

BoxFiles = tuple[PathTable, Annotations]


class NoBoxesError(MissingFileError):
    """The images were found, but none has a file of boxes."""

    images: list[str]


@dataclasses.dataclass
class BoxSetOpener(abc.ABC):
    """Opens one kind of annotations at `path`."""

    storage: Storage
    path: str
    images: Any = None
    subset: str | None = None
    class_names: list[str] | None = None
    tolerant: bool = False
    verbose: bool = True
    storage_options: Any = None
    wanted: Wanted = ONLY_BOXES

    def __post_init__(self) -> None:
        self._is_folder = self.storage.is_folder(self.path)
        self._folder = self.path if self._is_folder else os.path.dirname(self.path)
        if self.images is not None:
            self.images = as_path("images", self.images)
            check_folder(storage_for(self.images, self.storage_options), self.images)

    @abc.abstractmethod
    def open(self) -> BoxFiles: ...

    def _refuse_subset(self) -> None:
        if self.subset is not None:
            raise ArgumentError(f"{self.path!r} has no subsets. Leave `subset` out.")

    def _near(self, steps: str, start: str | None = None) -> str:
        """The place that a relative path leads to. Archives and buckets know no ".." themselves."""
        place = self._folder if start is None else start
        for step in filter(None, steps.replace("\\", "/").split("/")):
            if step == "..":
                place = os.path.dirname(self.storage.identify(place or ".").rstrip("/"))
            elif step != ".":
                place = self.storage.join(place, step)
        return place

    def _folder_with(self, names: Sequence[str], usual: Iterable[str]) -> str:
        """The `usual` folder that has most of a few of the files, which may lack an extension."""
        if self.images is not None:
            return str(self.images)
        some = [name.replace("\\", "/") for name in names[:: 1 + len(names) // 8]]

        def count(folder: str) -> int:
            paths = (self.storage.join(folder, name) for name in some)
            has = self.storage.has_optional
            return sum(any(has(path + ending) for ending in _ENDINGS) for path in paths)

        tried = list(dict.fromkeys(map(self._near, usual)))
        counts = {
            folder: count(folder) for folder in tried if self.storage.is_folder(folder or ".")
        }
        if not any(counts.values()):
            raise MissingFileError(
                f"The images of {self.path!r}, such as {names[0]!r}, are in none of "
                f"{some_of(tried, limit=20)}.",
                NAME_THE_IMAGES,
            )
        return max(counts, key=counts.__getitem__)

    def _files(self, names: list[str], folder: str) -> PathTable:
        table = ListedTable(repr(self.path), {"": names}, range(1, len(names) + 1), "image")
        try:
            found = find_files(
                Column(table, ""), IMAGE_FILES, folder, self.tolerant, self.storage_options
            )
            return found.table()
        except MissingFileError as error:
            raise MissingFileError(error.problem, NAME_THE_IMAGES, *error.fixes[1:]) from None

    def _listed(
        self, folder: str, kind: FileKind = IMAGE_FILES, any_splits: bool = False
    ) -> list[str]:
        """The files in a folder. With `any_splits`, they may be those of several splits."""
        listing = Listing(
            folder or ".", kind, True, self.verbose, self.storage_options, self.tolerant
        )
        return listing.flat(any_splits).all()

    def _contents(self, paths: Sequence[str | None]) -> Iterator[bytes]:
        with progress_bar("Reading boxes", "files", len(paths), self.verbose) as bar:
            for start in range(0, len(paths), _AT_ONCE):
                some = paths[start : start + _AT_ONCE]
                self.storage.expect(lambda some=some: list(filter(None, some)))  # type: ignore[misc]
                yield from (self.storage.read(path) if path else b"" for path in some)
                bar.update(len(some))

    def _needed(self, path: str) -> bytes:
        try:
            return self.storage.read(path)
        except MissingFileError:
            raise MissingFileError(f"{self.path!r} needs {path!r}, which does not exist.") from None

    def _lines(self, path: str) -> list[str]:
        content = self._needed(path)
        try:
            lines = decode_text(content, path, "utf-8").splitlines()
        except DataError as error:  # Its fix is `encoding`, which a set of boxes does not take.
            raise DataError(error.problem) from None
        return [line.strip() for line in lines if line.strip()]
