"""Images whose targets are `.npy` files."""

import contextlib
from collections import Counter
from typing import Any

from keras_stream._util.trees import Array, Tree
from keras_stream.errors import BAD_FILE, DataError
from keras_stream.formats.arrays.npy import NpyHeader, read_array, read_header
from keras_stream.media.image.options import ImageOptions
from keras_stream.media.image.together import PendingImages
from keras_stream.parts import Part, Role, Y
from keras_stream.source import Allocate, ReadContext, Sample
from keras_stream.sources.arrays.file_source import form_of
from keras_stream.sources.files.bad_files import in_target, read_good
from keras_stream.sources.images.contents import Contents, PixelReader
from keras_stream.sources.images.source import ImageSource
from keras_stream.storage.paths import PathTable

AS_STORED: dict[str, Any] = {"color_mode": None, "interpolation": "nearest", "dtype": None}
"""How an array that lies on its image is read. It may mean anything, so nothing is blended."""
_SAMPLE = 64
_PAIRS_COMPARED = 4


def are_arrays(targets: PathTable) -> bool:
    return targets[0].lower().endswith(".npy")


def _headers(targets: PathTable) -> dict[int, NpyHeader]:
    """The headers of some of the targets."""

    def header_of(index: int) -> NpyHeader:
        with targets.open(index) as file:
            return read_header(file)

    return read_good(header_of, targets.spread(_SAMPLE), targets.__getitem__)


def lie_on_images(paths: PathTable, targets: PathTable, reader: PixelReader | None) -> bool:
    """True if the arrays have the height and width of their images."""
    headers = _headers(targets)
    for index in list(headers)[:_PAIRS_COMPARED]:
        with contextlib.suppress(*BAD_FILE):
            one = PathTable.from_list(paths.storage, [paths[index]])
            sizes = [sorted(info[1:3]) for info in Contents(reader).headers(one)]
            if sorted(headers[index].shape[:2]) in sizes:
                return True
    return False


class ArrayTargetSource(ImageSource):
    """Gives each target as it is stored. Only its first axis may vary."""

    def __init__(
        self,
        paths: PathTable,
        targets: PathTable,
        options: ImageOptions,
        weights: Array | None,
        contents: Contents,
    ) -> None:
        super().__init__(paths, options, weights=weights, contents=contents)
        self.targets = targets
        self._tables.append(targets)
        headers = _headers(targets).values()
        self._form = Counter(map(form_of, headers)).most_common(1)[0][0]
        varies = len({header.shape[:1] for header in headers}) > 1
        role = Role.NUMBERS if len(self._form[1]) < 2 else Role.UNKNOWN
        self.parts[Y] = Part(role, (0,) if varies else (), pads=True)
        self.fixed_shapes = self._has_fixed_labels = False

    def _target(self, index: int) -> Array:
        with in_target(self.targets[index]), self.targets.open(index) as file:
            array = read_array(file)
            if form_of(array) != self._form:
                raise DataError(
                    f"it is {array.dtype} {array.shape}, but the others are {self._form[0]} "
                    f"{self._form[1]}. Only the first axis may vary."
                )
        return array

    def load_plain(self, indices: Array, allocate: Allocate) -> None:
        return None

    def begin(self, index: int) -> PendingImages:
        pending = super().begin(index)
        finish_image, target = pending.finish, self._target(index)

        def finish(reading: ReadContext) -> Tree:
            return {"image": finish_image(reading), "target": target}

        pending.finish = finish
        return pending

    def raw(self, index: int) -> Sample:
        file = self.contents.encoded(self.paths, index)
        return self.assemble(index, {"image": file, "target": self._target(index)})

    def assemble(self, index: int | Array, loaded: Tree) -> Sample:
        image = loaded["image"]
        pixels, sizes = image if isinstance(image, tuple) else (image, None)
        x, _, weight = self._with_labels(index, pixels)
        sample = x, loaded["target"], weight
        return sample if self._follower is None else self._follower.followed(sample, sizes)

    def scene_sample(self, index: int, x: Array, y: Array | None) -> Sample:
        if len(self._form[1]) > 1:
            raise DataError(
                f"its target has the shape {self._form[1]}, which is not on the grid of the image, "
                "so it cannot be cut with it."
            )
        return self.assemble(index, {"image": x, "target": self._target(index)})
