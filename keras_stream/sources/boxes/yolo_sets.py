"""Finds the images and the files of boxes of a YOLO set, also of one that was moved."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from posixpath import normpath
from typing import Any

from keras_stream._util.checks import counted, some_of
from keras_stream.errors import ArgumentError, MissingFileError, warn
from keras_stream.formats.boxes import yolo
from keras_stream.formats.boxes.annotations import Annotations, Objects, bare_name
from keras_stream.sources.boxes.box_files import (
    NAME_THE_IMAGES,
    BoxFiles,
    BoxSetOpener,
    NoBoxesError,
)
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
            return self._listed(found)
        self._is_listed = True
        lines = self._lines(found)
        starts = [os.path.dirname(found), *starts]
        listed = set(map(os.path.dirname, lines))
        folders = {folder: self._find(folder, starts) or folder for folder in listed}
        return [
            self.storage.join(folders[folder], name) for folder, name in map(os.path.split, lines)
        ]

    def _images_of_user(self, places: list[str], starts: Sequence[str]) -> list[str]:
        """The images of the subset, in the user's folder, which may have the other subsets too."""
        subset = self.subset or "train"
        folder = str(self.images)
        resolved = (self._find(place, starts) for place in places)
        lists = [path for path in resolved if path is not None]
        if lists and all(map(self.storage.is_file, lists)):
            self._is_listed = True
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

    def _described(self) -> tuple[yolo.Description, list[str]]:
        """The description, and the folders at which its paths may start."""
        facts = yolo.describe(self.storage.read(self.path), self.path)
        return facts, [self._find(facts.root, [self._folder]) or self._folder, self._folder]

    def has(self, subset: str) -> bool:
        """Whether the description names images for this subset that exist."""
        facts, starts = self._described()
        return any(self._find(place, starts) for place in facts.places(subset))

    def open(self) -> BoxFiles:
        self._is_listed = False
        if self._is_folder:
            return self._of_folder()
        facts, starts = self._described()
        places = facts.places(self.subset or "train")
        if self.images:
            images = self._images_of_user(places, starts)
        else:
            images = [image for place in places for image in self._images_at(place, starts, facts)]
        names = facts.names
        if isinstance(names, str):
            names = self._lines(self._find(names, starts) or names)
        return self._boxes(images, map(yolo.label_files, images), names, facts.has_keypoints)

    def _of_folder(self) -> BoxFiles:
        self._refuse_subset()
        above, name = os.path.split(self.storage.identify(self.path))
        is_labels = "labels" in (name, os.path.basename(above))
        usual = ["../images", f"../../images/{name}"] if is_labels else []
        folder = self.images or next(filter(self._exists, map(self._near, usual)), self.path)
        images = self._listed(folder)
        start = len(self.storage.join(folder, ""))
        stems = (os.path.splitext(image[start:])[0] for image in images)
        files = ([self.storage.join(self.path, f"{stem}.txt")] for stem in stems)
        if is_labels and (facts := self._described_above()):
            return self._boxes(images, files, facts.names, facts.has_keypoints)
        named = next(filter(self.storage.is_file, map(self._near, yolo.NAME_FILES)), None)
        return self._boxes(images, files, self._lines(named) if named else None, False)

    def _described_above(self) -> yolo.Description | None:
        """The set that a folder of labels belongs to."""
        for folder in map(self._near, ("..", "../..")):
            with contextlib.suppress(OSError, ValueError):
                (name,) = (
                    entry for entry in self.storage.names_in(folder) if entry.endswith(".yaml")
                )
                path = self.storage.join(folder, name)
                facts = yolo.describe(self.storage.read(path), path)
                if facts.subsets and isinstance(facts.names, list):
                    return facts
        return None

    def _boxes(
        self, images: list[str], files: Iterable[list[str]], names: Any, has_keypoints: bool
    ) -> BoxFiles:
        listings: dict[str, set[str]] = {}

        def is_there(path: str) -> bool:
            folder, name = os.path.split(path)
            if folder not in listings:
                is_folder = self.storage.is_folder(folder or ".")
                listings[folder] = set(self.storage.names_in(folder or ".") if is_folder else ())
            return name in listings[folder]

        found = [next(filter(is_there, candidates), None) for candidates in files]
        if not any(found):
            error = NoBoxesError(
                f"No image of {self.path!r} has a file of boxes. They were looked for in "
                f"{some_of(listings)}, under the image's name with .txt."
            )
            error.images = images
            raise error
        if None in found and not self._is_listed:
            used = set(found)
            texts = []
            for folder, listing in listings.items():
                used.update(self._near(name, folder) for name in yolo.NAME_FILES)
                texts += [
                    self.storage.join(folder, name) for name in listing if name.endswith(".txt")
                ]
            if unused := sorted(path for path in texts if path not in used):
                warn(
                    f"There is no file of boxes for {counted(found.count(None), 'image')}, "
                    f"while {some_of(unused)} belong to no image. If those are their "
                    "boxes, give each the name of its image, with .txt as its extension."
                )
        names = names or self.class_names
        objects: list[Objects] = [
            yolo.parse(content, path or "", len(names) if names else None, has_keypoints)
            for content, path in zip(self._contents(found), found, strict=True)
        ]
        count = 1 + max((number for image in objects for number in image.classes), default=0)
        names = names or list(map(str, range(count)))
        return self._files(images, ""), Annotations.of(objects, names, is_relative=True)
