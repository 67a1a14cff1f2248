"""Tells which kind of annotations a path holds, and finds their images."""

import contextlib
import itertools
import os

from keras_stream._util.checks import counted, some_of
from keras_stream.data.boxes import coco, voc
from keras_stream.data.boxes.annotations import Annotations, bare_name
from keras_stream.data.boxes.opener import Opened, Opener
from keras_stream.data.boxes.yolo_sets import YoloOpener
from keras_stream.data.lists.label_columns import in_class_order
from keras_stream.errors import ArgumentError, DataError, MissingFileError, warn
from keras_stream.storage.listing import check_folder
from keras_stream.storage.local import Storage
from keras_stream.storage.paths import PathTable
from keras_stream.storage.split_names import refuse_splits

COCO, VOC, YOLO, RECORDS = "COCO", "Pascal VOC", "YOLO", "records"
_BY_ENDING = {".json": COCO, ".yaml": YOLO, ".yml": YOLO, ".data": YOLO}
_VOC_FOLDERS = ("", "Annotations", "annotations")


def kind_of(storage: Storage, path: str) -> tuple[str, str]:
    """The kind of annotations, and the file or folder that has them."""
    if not storage.is_folder(path):
        kind = _BY_ENDING.get(os.path.splitext(path)[1].lower(), RECORDS)
        if kind != RECORDS and not storage.is_file(path):
            check_folder(storage, os.path.dirname(path) or ".")
            raise MissingFileError(f"The file {path!r} does not exist.")
        if path.lower().endswith(".xml"):
            raise ArgumentError(
                f"{path!r} is one XML file. Pass a folder with a Pascal VOC file for each image."
            )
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
    files = [it for it in files if it != "notes.json"]  # Label Studio adds it to a YOLO set.
    if len(files) == 1:
        return kind_of(storage, storage.join(path, files[0]))
    if not files and ("labels" in names or any(it.endswith(".txt") for it in names)):
        return YOLO, storage.join(path, "labels") if "labels" in names else path
    refuse_splits(path, files or names)
    raise ArgumentError(
        f"{path!r} holds {some_of(files or names)}. Name one COCO file, one YAML file of YOLO, a "
        "folder of Pascal VOC or YOLO files, or TFRecord shards."
    )


class CocoOpener(Opener):
    """`path` is the JSON file."""

    def open(self) -> Opened:
        self._refuse_subset()
        names, found = coco.read(self.storage, self.path)
        try:
            return self._paths(names), found
        except MissingFileError:
            # Labelling servers write paths of their own.
            bare = list(map(bare_name, names))
            if bare != names and len(set(bare)) == len(bare):
                with contextlib.suppress(MissingFileError):
                    return self._paths(bare), found
            raise

    def _paths(self, names: list[str]) -> PathTable:
        return self._files(names, self._folder_with(names, coco.image_folders(self.path)))


class VocOpener(Opener):
    """`path` is the folder of XML files."""

    def open(self) -> Opened:
        files = self._listed(self.path, voc.VOC_FILES, any_splits=self.subset is not None)
        start = len(self.storage.join(self.path, ""))
        by_stem = {it[start:-4].replace(os.sep, "/"): it for it in files}
        parsed = dict(zip(by_stem, map(voc.parse, self._contents(files), files), strict=True))
        # A subset may lack a class, but must have the numbers of the others.
        classes = in_class_order({name for _, it in parsed.values() for name in it.classes})
        if all(it.problem for _, it in parsed.values()):
            raise DataError(f"{next(iter(parsed.values()))[1].problem}.")
        if self.subset is not None:
            listed = self._near(f"../ImageSets/Main/{self.subset}.txt")
            stems = [line.removesuffix(".jpg") for line in self._lines(listed)]
            if lacking := [it for it in stems if it not in by_stem]:
                raise MissingFileError(f"{listed!r} lists {some_of(lacking)}, with no XML file.")
            by_stem = {stem: by_stem[stem] for stem in stems}
        stems = list(by_stem)
        named, objects = zip(*map(parsed.__getitem__, stems), strict=True)
        folder = self._folder_with([*stems, *filter(None, named)], voc.IMAGE_FOLDERS)
        start = len(self.storage.join(folder or ".", ""))
        images = [it[start:].replace(os.sep, "/") for it in self._listed(folder, any_splits=True)]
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
        found = Annotations.of(objects, None)
        found.renumber(classes)
        return self._files(names, folder), found


OPENERS: dict[str, type[Opener]] = {COCO: CocoOpener, VOC: VocOpener, YOLO: YoloOpener}
