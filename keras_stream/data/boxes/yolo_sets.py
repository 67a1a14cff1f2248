"""Finds the images and the files of boxes of a YOLO set, also of one that was moved."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from posixpath import normpath
from typing import Any

from keras_stream._util.checks import counted, some_of
from keras_stream.data.boxes import yolo
from keras_stream.data.boxes.annotations import Annotations, Objects, bare_name
from keras_stream.data.boxes.opener import NAME_THE_IMAGES, NoBoxesError, Opened, Opener
from keras_stream.errors import ArgumentError, MissingFileError, warn
from keras_stream.storage.split_names import split_of


class YoloOpener(Opener):
    """`path` is a description of the set, or a folder of labels."""

    def _find(self, place: str, starts: Sequence[str]) -> str | None:
        """A path from another machine may have more in front. A split's name is never dropped."""
        if "://" in place or (os.path.isabs(place) and self._exists(place)):
            return place
        steps = place.replace("\\", "/").split("/")
        last = max((at for at, it in enumerate(steps) if split_of(it)), default=len(steps) - 1)
        last -= last > 0 and steps[last - 1] == "images"
        tried = (self._near("/".join(steps[at:]), it) for at in range(last + 1) for it in starts)
        return next(filter(self._exists, tried), None)

    def _exists(self, path: str) -> bool:
        return self.storage.is_folder(path or ".") or self.storage.is_file(path)

    def _images_at(self, place: str, starts: Sequence[str], facts: yolo.Description) -> list[str]:
        found = self._find(place, starts)
        others = (it for own in facts.subsets.values() for it in own if len(it) < len(place))
        # With its front dropped, a path that is gone may name the folder of another subset.
        is_taken = found != place and any(
            self._find(it, starts) == found and normpath(it) != normpath(place) for it in others
        )
        if found is None or is_taken:
            raise MissingFileError(
                f"{self.path!r} names {place!r}, which does not exist.", NAME_THE_IMAGES
            )
        if self.storage.is_folder(found or "."):
            return self._listed(found)
        self._is_listed = True
        lines, starts = self._lines(found), [os.path.dirname(found), *starts]
        folders = {it: self._find(it, starts) or it for it in set(map(os.path.dirname, lines))}
        return [self.storage.join(folders[a], b) for a, b in map(os.path.split, lines)]

    def _images_of_user(self, places: list[str], starts: Sequence[str]) -> list[str]:
        """Those of the subset, in a folder that may have the other subsets too."""
        subset, folder = self.subset or "train", str(self.images)
        lists = [it for it in (self._find(place, starts) for place in places) if it is not None]
        if lists and all(map(self.storage.is_file, lists)):
            self._is_listed = True
            wanted = {bare_name(line) for it in lists for line in self._lines(it)}
            found = [it for it in self._listed(folder, any_splits=True) if bare_name(it) in wanted]
            if len(found) == len(wanted):
                return found
        inside = {it: self.storage.join(folder, it) for it in self.storage.names_in(folder)}
        parts = [it for it in inside if split_of(it) and self.storage.is_folder(inside[it])]
        if own := [it for it in parts if yolo.is_same_subset(it, subset)]:
            return [image for it in own for image in self._listed(inside[it])]
        steps = self.storage.identify(folder).replace("\\", "/").split("/")[-2:]
        if parts or (self.subset and not any(yolo.is_same_subset(it, subset) for it in steps)):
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

    def open(self) -> Opened:
        self._is_listed = False
        if self._is_folder:
            return self._of_folder()
        facts, starts = self._described()
        places = facts.places(self.subset or "train")
        if self.images:
            images = self._images_of_user(places, starts)
        else:
            images = [it for place in places for it in self._images_at(place, starts, facts)]
        names = facts.names
        if isinstance(names, str):
            names = self._lines(self._find(names, starts) or names)
        return self._boxes(images, map(yolo.label_files, images), names, facts.has_keypoints)

    def _of_folder(self) -> Opened:
        self._refuse_subset()
        above, name = os.path.split(self.storage.identify(self.path))
        is_labels = "labels" in (name, os.path.basename(above))
        usual = ["../images", f"../../images/{name}"] * is_labels
        folder = self.images or next(filter(self._exists, map(self._near, usual)), self.path)
        images, start = self._listed(folder), len(self.storage.join(folder, ""))
        stems = (os.path.splitext(it[start:])[0] for it in images)
        files = ([self.storage.join(self.path, f"{stem}.txt")] for stem in stems)
        if is_labels and (facts := self._described_above()):
            return self._boxes(images, files, facts.names, facts.has_keypoints)
        named = next(filter(self.storage.is_file, map(self._near, yolo.NAME_FILES)), None)
        return self._boxes(images, files, self._lines(named) if named else None, False)

    def _described_above(self) -> yolo.Description | None:
        """The set that a folder of labels belongs to."""
        for folder in map(self._near, ("..", "../..")):
            with contextlib.suppress(OSError, ValueError):
                (name,) = (it for it in self.storage.names_in(folder) if it.endswith(".yaml"))
                path = self.storage.join(folder, name)
                facts = yolo.describe(self.storage.read(path), path)
                if facts.subsets and isinstance(facts.names, list):
                    return facts
        return None

    def _boxes(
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
            error = NoBoxesError(
                f"No image of {self.path!r} has a file of boxes. They were looked for in "
                f"{some_of(listings)}, under the image's name with .txt."
            )
            error.images = images
            raise error
        if None in found and not self._is_listed:
            used = {*found, *(self._near(it, own) for it in yolo.NAME_FILES for own in listings)}
            texts = (self.storage.join(own, it) for own in listings for it in listings[own])
            if unused := sorted(it for it in texts if it.endswith(".txt") and it not in used):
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
        count = 1 + max((number for it in objects for number in it.classes), default=0)
        names = names or list(map(str, range(count)))
        return self._files(images, ""), Annotations.of(objects, names, is_relative=True)
