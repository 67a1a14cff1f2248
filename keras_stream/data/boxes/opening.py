"""Tells which kind of annotations a path holds, and finds their images."""

import dataclasses
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from keras_stream._util.checks import counted, some_of
from keras_stream._util.progress import progress_bar
from keras_stream.data.boxes import coco, voc, yolo
from keras_stream.data.boxes.annotations import Annotations, Objects
from keras_stream.data.images.source import IMAGE_FILES
from keras_stream.data.lists.file_lists import find_files
from keras_stream.data.lists.table import Column, Table
from keras_stream.errors import ArgumentError, DataError, Fix, MissingFileError, warn
from keras_stream.storage.choice import storage_for
from keras_stream.storage.listing import Listing, as_path, check_folder
from keras_stream.storage.local import Storage
from keras_stream.storage.paths import PathTable

COCO, VOC, YOLO, RECORDS = "COCO", "Pascal VOC", "YOLO", "records"
_BY_ENDING = {".json": COCO, ".yaml": YOLO, ".yml": YOLO, ".data": YOLO}
_VOC_FOLDERS = ("", "Annotations", "annotations")
_SPLIT = re.compile(r"train|val|test", re.IGNORECASE)
_ENDINGS = ("", ".jpg", ".png", ".jpeg", ".JPG", ".JPEG", ".PNG", ".tif", ".bmp", ".webp")
_AT_ONCE = 256
_IMAGES = Fix("images", purpose="with the folder of the images")

Opened = tuple[PathTable, Annotations]


def kind_of(storage: Storage, path: str) -> tuple[str, str]:
    """The kind of annotations, and the file or folder that has them."""
    if not storage.is_folder(path):
        kind = _BY_ENDING.get(os.path.splitext(path)[1].lower(), RECORDS)
        if kind != RECORDS and not storage.is_file(path):
            check_folder(storage, os.path.dirname(path) or ".")
            raise MissingFileError(f"The file {path!r} does not exist.")
        return kind, path
    names = storage.names_in(path)
    for folder in (
        storage.join(path, it) if it else path for it in _VOC_FOLDERS if it in ("", *names)
    ):
        if any(it.lower().endswith(".xml") for it in storage.names_in(folder)):
            return VOC, folder
    if any(".tfrecord" in it or ".record" in it for it in names):
        return RECORDS, path
    files = [it for it in names if os.path.splitext(it)[1].lower() in _BY_ENDING and it[0] != "."]
    if len(files) == 1:
        return kind_of(storage, storage.join(path, files[0]))
    if not files and ("labels" in names or any(it.endswith(".txt") for it in names)):
        return YOLO, storage.join(path, "labels") if "labels" in names else path
    raise ArgumentError(
        f"{path!r} holds {some_of(files or names)}. Name one COCO file, one YAML file of YOLO, a "
        "folder of Pascal VOC or YOLO files, or TFRecord shards."
    )


@dataclasses.dataclass
class Opener:
    """Opens the annotations at `path`, whose kind is known."""

    storage: Storage
    path: str
    images: Any = None
    subset: str | None = None
    class_names: list[str] | None = None
    tolerant: bool = False
    verbose: bool = True
    storage_options: Any = None

    def __post_init__(self) -> None:
        self._is_folder = self.storage.is_folder(self.path)
        self._folder = self.path if self._is_folder else os.path.dirname(self.path)
        if self.images is not None:
            self.images = as_path("images", self.images)
            check_folder(storage_for(self.images, self.storage_options), self.images)

    def open(self, kind: str) -> Opened:
        if self.subset is not None and (kind == COCO or (kind == YOLO and self._is_folder)):
            raise ArgumentError(f"{self.path!r} has no subsets. Leave `subset` out.")
        return {COCO: self._coco, VOC: self._voc, YOLO: self._yolo}[kind]()

    def _near(self, steps: str, start: str | None = None) -> str:
        """Archives and buckets know no "..", so it is worked out here."""
        place = self._folder if start is None else start
        for step in filter(None, steps.replace("\\", "/").split("/")):
            if step == "..":
                place = os.path.dirname(self.storage.identify(place or ".").rstrip("/"))
            elif step != ".":
                place = self.storage.join(place, step)
        return place

    def _folder_with(self, names: Sequence[str], usual: Iterable[str]) -> str:
        """The one that has most of some of the files, which may be given without an extension."""
        if self.images is not None:
            return str(self.images)
        some = [it.replace("\\", "/") for it in names[:: 1 + len(names) // 8]]

        def count(folder: str) -> int:
            paths = (self.storage.join(folder, name) for name in some)
            has = self.storage.has_optional
            return sum(any(has(it + end) for end in _ENDINGS) for it in paths)

        tried = list(dict.fromkeys(map(self._near, usual)))
        counts = {it: count(it) for it in tried if self.storage.is_folder(it or ".")}
        if not any(counts.values()):
            raise MissingFileError(
                f"The images of {self.path!r}, such as {names[0]!r}, are in none of "
                f"{some_of(tried, limit=20)}.",
                _IMAGES,
            )
        return max(counts, key=counts.__getitem__)

    def _files(self, names: list[str], folder: str) -> PathTable:
        table = Table(repr(self.path), {"": names}, range(1, len(names) + 1), "image")
        try:
            how = folder, self.tolerant, self.storage_options
            return find_files(Column(table, ""), IMAGE_FILES, *how).table()
        except MissingFileError as error:
            raise MissingFileError(error.problem, _IMAGES, *error.fixes[1:]) from None

    def _listed(self, folder: str, kind: Any = IMAGE_FILES) -> list[str]:
        table = Listing(folder or ".", kind, True, self.verbose, self.storage_options).flat()
        return [table[index] for index in range(len(table))]

    def _contents(self, paths: Sequence[str | None]) -> Iterator[bytes]:
        with progress_bar("Reading boxes", "files", len(paths), self.verbose) as bar:
            for start in range(0, len(paths), _AT_ONCE):
                some = paths[start : start + _AT_ONCE]
                self.storage.expect(lambda some=some: list(filter(None, some)))  # type: ignore[misc]
                yield from (self.storage.read(it) if it else b"" for it in some)
                bar.update(len(some))

    def _lines(self, path: str) -> list[str]:
        try:
            lines = self.storage.read(path).decode("utf-8-sig").splitlines()
        except (UnicodeError, MissingFileError) as error:
            raise DataError(f"{path!r} cannot be read as UTF-8 text: {error}") from None
        return [line.strip() for line in lines if line.strip()]

    def _coco(self) -> Opened:
        names, found = coco.read(self.storage, self.path)
        return self._files(names, self._folder_with(names, coco.image_folders(self.path))), found

    def _voc(self) -> Opened:
        files, start = self._listed(self.path, voc.VOC_FILES), len(self.storage.join(self.path, ""))
        by_stem = {it[start:-4].replace(os.sep, "/"): it for it in files}
        if self.subset is not None:
            listed = self._near(f"../ImageSets/Main/{self.subset}.txt")
            stems = [line.removesuffix(".jpg") for line in self._lines(listed)]
            if lacking := [it for it in stems if it not in by_stem]:
                raise MissingFileError(f"{listed!r} lists {some_of(lacking)}, with no XML file.")
            by_stem = {stem: by_stem[stem] for stem in stems}
        stems, files = list(by_stem), list(by_stem.values())
        named, objects = zip(*map(voc.parse, self._contents(files), files), strict=True)
        folder = self._folder_with([*stems, *filter(None, named)], voc.IMAGE_FOLDERS)
        start = len(self.storage.join(folder or ".", ""))
        images = [it[start:].replace(os.sep, "/") for it in self._listed(folder)]
        present, full = {os.path.splitext(it)[0] for it in images}, set(images)
        # Renaming files leaves the name inside them behind, so that counts only second.
        names = [
            stem
            if stem in present and not (it in full and it.startswith(f"{stem}."))
            else it or stem
            for stem, it in zip(stems, named, strict=True)
        ]
        if twice := [it for it, same in itertools.groupby(sorted(names)) if list(same)[1:]]:
            raise DataError(f"Several files in {self.path!r} describe {some_of(twice)}.")
        unused = sorted(present - set(stems) - {os.path.splitext(it)[0] for it in names})
        if unused and self.subset is None:
            warn(f"Left out {counted(len(unused), 'image')} with no XML file: {some_of(unused)}.")
        return self._files(names, folder), Annotations.of(objects, None)

    def _find(self, place: str, starts: Sequence[str]) -> str | None:
        """A path from another machine may have more in front. A split's name is never dropped."""
        if "://" in place or (os.path.isabs(place) and self._exists(place)):
            return place
        steps = place.replace("\\", "/").split("/")
        last = max((at for at, it in enumerate(steps) if _SPLIT.match(it)), default=len(steps) - 1)
        last -= last > 0 and steps[last - 1] == "images"
        tried = (self._near("/".join(steps[at:]), it) for at in range(last + 1) for it in starts)
        return next(filter(self._exists, tried), None)

    def _exists(self, path: str) -> bool:
        return self.storage.is_folder(path or ".") or self.storage.is_file(path)

    def _yolo_images(self, place: str, starts: Sequence[str]) -> list[str]:
        if (found := self._find(place, starts)) is None:
            raise MissingFileError(f"{self.path!r} names {place!r}, which does not exist.", _IMAGES)
        if self.storage.is_folder(found or "."):
            return self._listed(found)
        lines, starts = self._lines(found), [os.path.dirname(found), *starts]
        folders = {it: self._find(it, starts) or it for it in set(map(os.path.dirname, lines))}
        return [self.storage.join(folders[a], b) for a, b in map(os.path.split, lines)]

    def _yolo(self) -> Opened:
        if self._is_folder:
            return self._yolo_folder()
        facts = yolo.describe(self.storage.read(self.path), self.path, self.subset or "train")
        starts = [self._find(facts.root, [self._folder]) or self._folder, self._folder]
        images = [
            image
            for place in ([self.images] if self.images else facts.places)
            for image in (self._listed(place) if self.images else self._yolo_images(place, starts))
        ]
        names = facts.names
        if isinstance(names, str):
            names = self._lines(self._find(names, starts) or names)
        return self._yolo_boxes(images, map(yolo.label_files, images), names, facts.has_keypoints)

    def _yolo_folder(self) -> Opened:
        above, name = os.path.split(self.storage.identify(self.path))
        usual = ["../images", f"../../images/{name}"] * (
            "labels" in (name, os.path.basename(above))
        )
        folder = self.images or next(filter(self._exists, map(self._near, usual)), self.path)
        images, start = self._listed(folder), len(self.storage.join(folder, ""))
        stems = (os.path.splitext(it[start:])[0] for it in images)
        files = ([self.storage.join(self.path, f"{stem}.txt")] for stem in stems)
        named = next(filter(self.storage.is_file, map(self._near, yolo.NAME_FILES)), None)
        return self._yolo_boxes(images, files, self._lines(named) if named else None, False)

    def _yolo_boxes(
        self, images: list[str], files: Iterable[list[str]], names: Any, has_keypoints: bool
    ) -> Opened:
        listings: dict[str, set[str]] = {}

        def is_there(path: str) -> bool:
            folder, name = os.path.split(path)
            if folder not in listings:
                is_folder = self.storage.is_folder(folder or ".")
                listings[folder] = set(self.storage.names_in(folder or ".") if is_folder else ())
            return name in listings[folder]

        if not any(found := [next(filter(is_there, own), None) for own in files]):
            raise MissingFileError(
                f"No image of {self.path!r} has a file of boxes. They were looked for in "
                f"{some_of(listings)}, under the image's name with .txt."
            )
        names = names or self.class_names
        objects: list[Objects] = [
            yolo.parse(content, path or "", len(names) if names else None, has_keypoints)
            for content, path in zip(self._contents(found), found, strict=True)
        ]
        count = 1 + max((number for it in objects for number in it.classes), default=0)
        names = names or list(map(str, range(count)))
        return self._files(images, ""), Annotations.of(objects, names, is_relative=True)
