"""Finds the images and the files of boxes of a YOLO set, also of one that was moved."""

import contextlib
import os
from collections.abc import Callable, Sequence
from posixpath import normpath

from keras_stream._util.checks import some_of
from keras_stream.errors import ArgumentError, DataError, MissingFileError, warn
from keras_stream.formats.boxes import yolo, yolo_rows
from keras_stream.formats.boxes.annotations import Annotations, Objects, bare_name, distinct_names
from keras_stream.formats.boxes.skeletons import is_flip
from keras_stream.sources.boxes.box_files import (
    NAME_THE_IMAGES,
    BoxFiles,
    BoxSetOpener,
    NoBoxesError,
)
from keras_stream.sources.boxes.yolo_labels import LabelFiles
from keras_stream.storage.split_names import split_of


class YoloOpener(BoxSetOpener):
    """Opens a YOLO set, whose `path` is a description or a folder of labels."""

    def _find(self, place: str, starts: Sequence[str]) -> str | None:
        """Where a path of the description leads here, if anywhere.

        A path from another machine may have more in front, so folders are dropped from it one by
        one. A split's name is never dropped.
        """
        if "://" in place or (os.path.isabs(place) and self._exists(place)):
            return place
        steps = place.replace("\\", "/").split("/")
        last = max((at for at, step in enumerate(steps) if split_of(step)), default=len(steps) - 1)
        if last > 0 and steps[last - 1] == "images":
            last -= 1
        tried = (
            self._near("/".join(steps[at:]), start) for at in range(last + 1) for start in starts
        )
        return next(filter(self._exists, tried), None)

    def _exists(self, path: str) -> bool:
        return self.storage.is_folder(path or ".") or self.storage.is_file(path)

    def _images_at(self, place: str, starts: Sequence[str], facts: yolo.Description) -> list[str]:
        found = self._find(place, starts)
        named = (other for places in facts.subsets.values() for other in places)
        others = (other for other in named if len(other) < len(place))
        # With its front dropped, a path that is gone may name the folder of another subset.
        is_taken = found != place and any(
            self._find(other, starts) == found and normpath(other) != normpath(place)
            for other in others
        )
        if found is None or is_taken:
            raise MissingFileError(
                f"{self.path!r} names {place!r}, which does not exist.", NAME_THE_IMAGES
            )
        if self.storage.is_folder(found or "."):
            self._label_roots += yolo.label_folders(found)
            return self._listed(found)
        lines = [line.replace("\\", "/") for line in self._lines(found)]
        starts = [os.path.dirname(found), *starts]
        listed = set(map(os.path.dirname, lines))
        folders = {folder: self._find(folder, starts) or folder for folder in listed}
        return [
            self.storage.join(folders[folder], name) for folder, name in map(os.path.split, lines)
        ]

    def _images_of_user(self, subset: str, places: list[str], starts: Sequence[str]) -> list[str]:
        """The images of the subset, in the user's folder, which may have the other subsets too."""
        folder = str(self.images)
        resolved = (self._find(place, starts) for place in places)
        lists = [path for path in resolved if path is not None]
        if lists and all(map(self.storage.is_file, lists)):
            wanted = {bare_name(line) for path in lists for line in self._lines(path)}
            images = self._listed(folder, any_splits=True)
            found = [image for image in images if bare_name(image) in wanted]
            if len(found) == len(wanted):
                return found
        inside = {name: self.storage.join(folder, name) for name in self.storage.names_in(folder)}
        parts = [name for name in inside if split_of(name) and self.storage.is_folder(inside[name])]
        if matching := [name for name in parts if yolo.is_same_subset(name, subset)]:
            return [image for name in matching for image in self._listed(inside[name])]
        steps = self.storage.identify(folder).replace("\\", "/").split("/")[-2:]
        if parts or (self.subset and not any(yolo.is_same_subset(step, subset) for step in steps)):
            raise ArgumentError(
                f"It cannot be told which images in {folder!r} are those of {subset!r}. As "
                "`images`, pass the folder of that subset alone, and leave `subset` out."
            )
        return self._listed(folder)

    def _described(self, path: str) -> tuple[yolo.Description, list[str]]:
        """A description, and the folders at which its paths may start."""
        facts, folder = yolo.describe(self.storage.read(path), path), os.path.dirname(path)
        return facts, [self._find(facts.root, [folder]) or folder, folder]

    def has(self, subset: str) -> bool:
        """Whether the description names images for this subset that exist."""
        facts, starts = self._described(self.path)
        return any(self._find(place, starts) for place in facts.places(subset))

    def open(self) -> BoxFiles:
        self._label_roots: list[str] = []
        if self._is_folder:
            return self._of_folder()
        facts, starts = self._described(self.path)
        subset = self.subset or facts.usual_subset
        places = facts.places(subset)
        if self.images:
            images = self._images_of_user(subset, places, starts)
        else:
            images = [image for place in places for image in self._images_at(place, starts, facts)]
        names = self._classes(facts, starts, [self._folder])
        return self._boxes(images, yolo.label_folders, names, facts)

    def _of_folder(self) -> BoxFiles:
        self._refuse_subset()
        above, name = os.path.split(self.storage.identify(self.path))
        is_labels = "labels" in (name, os.path.basename(above))
        usual = ["../images", f"../../images/{name}", "../data"] if is_labels else []
        folder = self.images or next(filter(self._exists, map(self._near, usual)), self.path)
        images = self._listed(folder)
        start = len(self.storage.join(folder, ""))
        self._label_roots.append(self.path)

        def labels_of(images: str) -> list[str]:
            return [os.path.dirname(self.storage.join(self.path, f"{images}/_"[start:]))]

        is_of_split = is_labels and (name != "labels" or split_of(os.path.basename(above)))
        near = list(map(self._near, ("", "..", "../..") if is_of_split else ("", "..")))
        facts, starts = self._described_near(folder, near if is_labels else [])
        names = self._classes(facts, starts, near)
        return self._boxes(images, labels_of, names, facts)

    def _described_near(
        self, images: str, own_folders: list[str]
    ) -> tuple[yolo.Description | None, list[str]]:
        """The description that names these images, or else any in the set's `own_folders`."""

        def names_images(facts: yolo.Description, starts: list[str]) -> bool:
            places = (self._find(place, starts) for own in facts.subsets.values() for place in own)
            found = {self.storage.identify(place) for place in places if place}
            return self.storage.identify(images) in found

        for folder in map(self._near, ("", "..", "../..")):
            described = []
            with contextlib.suppress(OSError):  # A folder above the set may be closed to us.
                for name in sorted(self.storage.names_in(folder or ".")):
                    if name.lower().endswith(yolo.DESCRIPTIONS) and not name.startswith("."):
                        with contextlib.suppress(DataError):  # Other programs have such files too.
                            described.append(self._described(self.storage.join(folder, name)))
            sets = [pair for pair in described if pair[0].subsets]
            naming = [pair for pair in sets if names_images(*pair)]
            sets = naming or (sets if folder in own_folders else [])
            if any(facts.names != sets[0][0].names for facts, _ in sets):
                raise ArgumentError(
                    f"{some_of(facts.path for facts, _ in sets)} have different classes for "
                    f"{self.path!r}. As `annotations`, pass the one that is meant."
                )
            if sets:
                return sets[0]
        return None, []

    def _classes(
        self, facts: yolo.Description | None, starts: list[str], near: list[str]
    ) -> dict[int, str]:
        """The name for each number that the rows may have. It is empty if nothing tells."""
        names = facts.names if facts else None
        if isinstance(names, str):
            path = self._find(names, starts) or names
            names = yolo.listed_names(self._needed(path), path)
        if names:
            return dict(enumerate(names))
        numbers = map(str, range(facts.class_count or 0 if facts else 0))
        beside = next(filter(None, map(self._classes_in, near)), None)
        return beside or dict(enumerate(self.class_names or numbers))

    def _classes_in(self, folder: str) -> dict[int, str]:
        paths = (self.storage.join(folder, name) for name in yolo.NAME_FILES)
        path = next(filter(self.storage.has_optional, paths), None)
        listed = dict(enumerate(yolo.listed_names(self.storage.read(path), path) if path else ()))
        path = self.storage.join(folder, yolo.NOTES_FILE)
        if not self.storage.has_optional(path):
            return listed
        noted = yolo.noted_names(self.storage.read(path), path)
        # Users rename and add classes in the list, and leave the notes as they are.
        is_edited = listed and not {*listed.values()} <= {*noted.values()}
        return listed if is_edited and list(noted) == list(range(len(noted))) else noted

    def _boxes(
        self,
        images: list[str],
        labels_of: Callable[[str], list[str]],
        names: dict[int, str],
        facts: yolo.Description | None,
    ) -> BoxFiles:
        files = LabelFiles(self.storage, images, labels_of)
        if not any(files.found):
            error = NoBoxesError(
                f"No image of {self.path!r} has a file of boxes. They were looked for in "
                f"{some_of(files.searched)}, under the image's name with .txt."
            )
            error.images = images
            raise error
        without_file = self._without_file(files)
        after_box, width = (facts.after_box, facts.point_width) if facts else (0, 0)
        if self.wanted.keypoints and not after_box:
            raise DataError(
                f"`keypoints=True` needs the `kpt_shape` of {self.path!r}. Add one, such as "
                "`kpt_shape: [17, 3]`, to the set's YAML file."
            )
        form = yolo_rows.RowForm(after_box, point_width=width)
        contents = self._contents(files.found)
        if not after_box:
            form, contents = yolo_rows.find_form(contents, self.path)
        known = names or yolo_rows.ANY_CLASS
        objects = [
            yolo_rows.parse(content, path, known, form, self.wanted) if path else without_file
            for content, path in zip(contents, files.found, strict=True)
        ]
        if not names:
            count = 1 + max((number for image in objects for number in image.classes), default=0)
            names = {number: str(number) for number in range(count)}
        if max(names) != len(names) - 1 or min(names):  # Label Studio's numbers may have gaps.
            places = {number: place for place, number in enumerate(names)}
            objects = [it._replace(classes=[places[kind] for kind in it.classes]) for it in objects]
        found = Annotations.of(objects, distinct_names(names), is_relative=True)
        found.usually_upright = True
        if facts and self.wanted.keypoints:
            partners = [int(word) if word.isdecimal() else -1 for word in facts.flip_idx]
            if partners and not is_flip(partners, after_box // width):
                raise DataError(
                    f"The `flip_idx` of {facts.path!r} must name the partner of each of its "
                    f"{after_box // width} keypoints, from 0. Found {some_of(facts.flip_idx)}."
                )
            found.flips = dict.fromkeys(found.class_names, partners)
        return self._files(images, ""), found

    def _without_file(self, files: LabelFiles) -> Objects:
        """An image with no file shows no objects, unless a misnamed file may be its own."""
        if not (strays := files.strays(self._label_roots)):
            return Objects()
        if None not in files.found:
            warn(f"Left out files of boxes that have no image, such as {some_of(strays)}.")
        return Objects(
            problem=f"there is no file of boxes, while {some_of(strays)} belong to no image. Name "
            "each as its image or remove it, or give each image without objects an empty file"
        )
