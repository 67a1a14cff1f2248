"""Tells which kind of annotations a path holds, and finds their images."""

import contextlib
import os
from collections import Counter
from collections.abc import Collection

from keras_stream._util.checks import counted, some_of
from keras_stream.columns.labels.class_names import in_class_order
from keras_stream.errors import ArgumentError, DataError, MissingFileError, warn
from keras_stream.formats.boxes import coco, fiftyone, voc, yolo
from keras_stream.formats.boxes.annotations import Annotations, bare_name
from keras_stream.sources.boxes.box_files import BoxFiles, BoxSetOpener
from keras_stream.sources.boxes.yolo_sets import YoloOpener
from keras_stream.storage.listing import check_folder
from keras_stream.storage.local import Storage
from keras_stream.storage.paths import PathTable
from keras_stream.storage.split_names import refuse_splits
from keras_stream.storage.split_search import holds

COCO, VOC, YOLO, RECORDS = "COCO", "Pascal VOC", "YOLO", "records"
FIFTYONE = "FiftyOne"
"""Only its content tells its file from one of COCO, so `kind_of` never gives this."""
_BY_ENDING = {".json": COCO, **dict.fromkeys(yolo.DESCRIPTIONS, YOLO)}
_VOC_FOLDERS = ("Annotations", "annotations")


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
    subfolders = [storage.join(path, name) for name in _VOC_FOLDERS if name in names]
    labels = [storage.join(path, "labels")] if "labels" in names else []
    for folder in (path, *subfolders, *labels):
        inside = storage.names_in(folder) if storage.is_folder(folder) else []
        # Converters leave the XML files beside the YOLO files that they make.
        is_yolo = folder in labels and any(name.endswith(".txt") for name in inside)
        if any(map(_is_xml, inside)) and not is_yolo:
            return VOC, folder
    if fiftyone.LABELS_FILE in names and "data" in names:
        return COCO, storage.join(path, fiftyone.LABELS_FILE)
    if any(".tfrecord" in name or ".record" in name for name in names):
        return RECORDS, path
    files = [name for name in names if _may_describe_set(name)]
    if len(files) == 1:
        return kind_of(storage, storage.join(path, files[0]))
    if not files and ("labels" in names or any(name.endswith(".txt") for name in names)):
        return YOLO, storage.join(path, "labels") if "labels" in names else path
    for folder in subfolders:  # CVAT keeps the folders that the images were in.
        if not files and storage.is_folder(folder) and holds(storage, folder, _is_xml):
            return VOC, folder
    refuse_splits(path, files or names)
    raise ArgumentError(
        f"{path!r} holds {some_of(files or names)}. Name one COCO file, one YAML file of YOLO, a "
        "folder of Pascal VOC or YOLO files, or TFRecord shards."
    )


def _is_xml(name: str) -> bool:
    return name.lower().endswith(".xml")


def _may_describe_set(name: str) -> bool:
    if name.startswith(".") or name == yolo.NOTES_FILE:
        return False
    return os.path.splitext(name)[1].lower() in _BY_ENDING


class CocoOpener(BoxSetOpener):
    """Opens a set of COCO or FiftyOne, whose JSON file is `path`."""

    def open(self) -> BoxFiles:
        self._refuse_subset()
        names, found = coco.read(self.storage, self.path, self.wanted)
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


class VocOpener(BoxSetOpener):
    """Opens a Pascal VOC set, whose folder of XML files is `path`."""

    def open(self) -> BoxFiles:
        files = self._listed(self.path, voc.VOC_FILES, any_splits=self.subset is not None)
        all_stems = [name[: -len(".xml")] for name in self._within(self.path, files)]
        parsed = dict(zip(all_stems, map(voc.parse, self._contents(files), files), strict=True))
        described = [objects for _, objects in parsed.values()]
        if all(objects.problem for objects in described):
            raise DataError(f"{described[0].problem}.")
        # A subset may lack a class, but must have the numbers of the others.
        classes = in_class_order({name for objects in described for name in objects.classes})
        stems = list(parsed) if self.subset is None else self._stems_of_subset(parsed)
        named = {stem: parsed[stem][0] for stem in stems}
        folder = self._folder_with([*stems, *filter(None, named.values())], voc.IMAGE_FOLDERS)
        names = self._image_names(folder, named)
        found = Annotations.of([parsed[stem][1] for stem in stems], None)
        found.renumber(classes)
        return self._files(names, folder), found

    def _within(self, folder: str, files: list[str]) -> list[str]:
        """The path of each file from `folder`."""
        start = len(self.storage.join(folder, ""))
        return [file[start:].replace(os.sep, "/") for file in files]

    def _stems_of_subset(self, known: Collection[str]) -> list[str]:
        listed = self._near(f"../ImageSets/Main/{self.subset}.txt")
        stems = {line: voc.listed_stem(line, known) for line in self._lines(listed)}
        if lacking := [line for line, stem in stems.items() if stem is None]:
            raise MissingFileError(f"{listed!r} lists {some_of(lacking)}, with no XML file.")
        if not stems:
            raise DataError(f"{listed!r} lists no images.")
        return list(dict.fromkeys(filter(None, stems.values())))

    def _image_names(self, folder: str, named: dict[str, str]) -> list[str]:
        """The image of each XML file, given that file's stem and the name that it has inside."""
        files = self._listed(folder, any_splits=True)
        images = set(self._within(folder or ".", files))
        image_stems = {os.path.splitext(name)[0] for name in images}
        names = []
        for stem, inside in named.items():
            # Renaming files leaves the name inside them behind, so that counts only second.
            adds_extension = inside in images and inside.startswith(f"{stem}.")
            names.append(stem if stem in image_stems and not adds_extension else inside or stem)
        if twice := sorted(name for name, count in Counter(names).items() if count > 1):
            raise DataError(f"Several files in {self.path!r} describe {some_of(twice)}.")
        used = {*named, *(os.path.splitext(name)[0] for name in names)}
        if self.subset is None and (unused := sorted(image_stems - used)):
            warn(f"Left out {counted(len(unused), 'image')} with no XML file: {some_of(unused)}.")
        return names


OPENERS: dict[str, type[BoxSetOpener]] = {COCO: CocoOpener, VOC: VocOpener, YOLO: YoloOpener}
