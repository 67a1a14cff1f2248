"""Pairs the images of a YOLO set with their files of boxes."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator

from keras_stream.columns.labels.class_names import name_key
from keras_stream.formats.boxes import yolo_rows
from keras_stream.formats.table_files import files_below
from keras_stream.storage.local import Storage

_STRAYS_SHOWN = 5


def _folded(name: str) -> str:
    return name_key(name).casefold()


def _stem(name: str) -> str:
    return os.path.splitext(name)[0]


def _is_text(name: str) -> bool:
    return name.lower().endswith(".txt") and not os.path.basename(name).startswith(".")


class LabelFiles:
    """Finds each image's file in the folders that `folders_of` gives for the image's own."""

    def __init__(
        self, storage: Storage, images: list[str], folders_of: Callable[[str], list[str]]
    ) -> None:
        self._storage = storage
        self._texts: dict[str, set[str]] = {}
        places = list(map(os.path.split, images))
        self._folders = {folder: folders_of(folder) for folder in dict(places)}
        for folder in itertools.chain.from_iterable(self._folders.values()):
            if folder not in self._texts:
                self._texts[folder] = set(filter(_is_text, self._names_in(folder)))
        self.found = [self._exactly(*place) for place in places]
        """The file of each image, if it has one."""
        if None in self.found:
            self._match_loosely(places)

    @property
    def searched(self) -> list[str]:
        return list(self._texts)

    def _names_in(self, folder: str) -> list[str]:
        is_there = self._storage.is_folder(folder or ".")
        return self._storage.names_in(folder or ".") if is_there else []

    def _exactly(self, folder: str, image: str) -> str | None:
        name = f"{_stem(image)}.txt"
        for labels in self._folders[folder]:
            if name in self._texts[labels]:
                return self._storage.join(labels, name)
        return None

    def _match_loosely(self, places: list[tuple[str, str]]) -> None:
        """Take a file that has the image's extension in its name, or another letter case."""
        free = {
            (os.path.dirname(path), _folded(_stem(os.path.basename(path)))): path
            for path in self._unowned()
        }
        for index, (folder, image) in enumerate(places):
            if self.found[index] is None:
                keys = itertools.product(self._folders[folder], map(_folded, (image, _stem(image))))
                self.found[index] = next((free.pop(key) for key in keys if key in free), None)

    def _unowned(self) -> Iterator[str]:
        """The text files that are named as no file beside the images, of whatever subset."""
        owned = {
            (labels, f"{_stem(name)}.txt")
            for folder, own in self._folders.items()
            for name in self._names_in(folder)
            if not _is_text(name)
            for labels in own
        }
        for folder, names in self._texts.items():
            unowned = (name for name in sorted(names) if (folder, name) not in owned)
            yield from (self._storage.join(folder, name) for name in unowned)

    def strays(self, roots: Iterable[str]) -> list[str]:
        """Some files that hold boxes of no image, in the searched folders or below `roots`."""
        storage = self._storage
        there = (root for root in roots if storage.is_folder(root or "."))
        below = (path for root in there for path in files_below(storage, root) if _is_text(path))
        deeper = (path for path in below if os.path.dirname(path) not in self._texts)
        used = set(self.found)
        unused = (path for path in itertools.chain(self._unowned(), deeper) if path not in used)
        strays = (path for path in unused if yolo_rows.has_boxes(storage.read(path)))
        return list(itertools.islice(strays, _STRAYS_SHOWN))
