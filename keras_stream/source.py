"""The contract between the loader, which knows no format, and the sources, which do.

A kind of data subclasses `Source`, writes `__len__` and `load`, and overrides the defaults that it
can improve on. `Changing`, `Overlapping`, `Patched` and the classes of `loads.py` mark the sources
that the loader must treat in another way.
"""

import abc
import copy
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from keras_stream._util.trees import Array, Tree, TreePath
from keras_stream.errors import ArgumentError
from keras_stream.fitted import Fitted, TrainingRows
from keras_stream.parts import Part
from keras_stream.roles import DeclaredParts, DeclaredRoles
from keras_stream.scene import Scene

Sample: TypeAlias = tuple[Tree, Tree, Tree]
"""`(x, y, sample_weight)`; the last two may be `None`."""

Allocate: TypeAlias = Callable[[tuple[int, ...], np.dtype[Any]], Array]
"""Gives an uninitialised array that can reach the training process without a copy."""

Axes: TypeAlias = Mapping[TreePath, tuple[int, ...]]
"""Some axes of each part of a sample."""

ParallelMap: TypeAlias = Callable[[Callable[[Any], Any], Sequence[Any], Sequence[int]], list[Any]]
"""Runs a function on workers for each of some files, whose sizes are given."""

SIZE_OPTIONS = frozenset({"image_size", "shorter_side"})
"""The options for decoding that give a size. A view that gives either replaces both."""

PART_MARK = b"\0#"
"""In an identity, it stands between a recording, which no split divides, and the part of it."""


@dataclass(slots=True)
class ReadContext:
    """The circumstances in which a sample is read."""

    seed: int = 0
    pass_number: int = 0
    random: bool = False
    """False in `ordered()` views, where nothing may be drawn at random."""
    isolated: bool = False
    """True on a worker process, where a crash costs only that worker."""
    repeat: int = 0
    """How often the sample has already been drawn in this pass."""
    notices: dict[str, str] = field(default_factory=dict)
    """Warnings by topic. The user gets the first of each topic, once."""

    def rng(self, index: int, stream: int = 0) -> np.random.Generator:
        """The generator of one sample. Each `stream` gives independent draws."""
        key = (stream, self.pass_number, index, self.repeat)
        high, low = divmod(self.seed, 2**32)
        if max(high, *key) < 2**32:
            # The words that NumPy would make of the seed and the key, which takes it much longer.
            seeds = np.random.SeedSequence(np.array((low, high, 0, 0, *key), np.uint32))
        else:
            seeds = np.random.SeedSequence(self.seed, spawn_key=key)
        return np.random.Generator(np.random.PCG64(seeds))


class CacheSpace(NamedTuple):
    """Says which cache a source uses."""

    data: str
    """What users call this data."""
    settings: object
    """What the user chose. Each choice has a cache of its own."""
    maker: object = None
    """The code that makes the samples. When it changes, new entries replace the old ones."""
    caveat: str = ""
    block_rows: int = 0
    """How many neighbouring samples are stored together, where reading one costs reading all."""
    is_private: bool = False
    """True where edits between runs cannot be noticed, so that the cache ends with its sequence."""
    may_be_random: bool = False
    """True where the code is the user's, which may give other values on each read."""
    files: tuple[str, ...] = ()
    """Where each set of files needs a cache of its own. It supersedes that of the set as it was."""


class Source(abc.ABC):
    """Maps a sample number to a sample. A copy goes to each worker, so it holds no open file."""

    parts: Mapping[TreePath, Part] = {}
    fixed_shapes = False
    """Whether all samples are sure to have the same shapes."""
    in_segments = False
    """True if samples are parts of recordings, whose identities have `PART_MARK`."""
    in_patches = False
    """True if samples are patches, whose scenes no split divides. See `Patched`."""
    pads = False
    """Whether samples of different shapes are padded to the largest in their batch."""
    labels_follow_loaded = False
    """True if `assemble` moves each label by what was loaded for it, and so needs only its rows."""
    needs_threads = False
    """True if threads must read it, because another process would need a copy of all the data."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def load(self, index: int, reading: ReadContext) -> Tree:
        """Read and decode one sample. This is the costly part, and what the cache keeps."""

    def assemble(self, index: int | Array, loaded: Tree) -> Sample:
        """Add the labels to what `load` or `load_batch` gave."""
        return loaded, None, None

    def raw(self, index: int) -> Sample:
        """The sample as it is stored: an encoded image or audio clip is the bytes of its file.

        A part that is a list of images is a list of such bytes. All other parts are as in a
        batch's row.
        """
        return self.assemble(index, self.load(index, ReadContext()))

    def first_samples(self) -> range | Array:
        """The samples of a new loader."""
        return range(len(self))

    def in_order(self, samples: range | Array) -> range | Array:
        """The samples that an ordered view has in place of these: mostly the very same object."""
        return samples

    def for_functions(self) -> Self:
        """The source to use once there is a `transform` or the like."""
        return self

    def close(self) -> None:  # noqa: B027
        """Let go of whatever reading has opened."""

    # What the user says that the parts are.

    @property
    def declared_roles(self) -> DeclaredRoles:
        return self.parts.declared if isinstance(self.parts, DeclaredParts) else {}

    def with_roles(self, declared: DeclaredRoles) -> Self:
        """The same samples, whose `parts` have these roles in place of any earlier ones."""
        if declared == self.declared_roles:
            return self
        source = copy.copy(self)
        own = self.parts.own if isinstance(self.parts, DeclaredParts) else self.parts
        source.parts = DeclaredParts(own, declared) if declared else own
        return source

    def image_options(self) -> Mapping[TreePath, Any]:
        """The `ImageOptions` of each part that it decodes as an image."""
        return {}

    # Names.

    def key(self, index: int) -> str:
        """What messages and results call the sample."""
        return str(index)

    def identities(self, indices: Array) -> Iterator[bytes] | Array:
        """Names or numbers that stay the same when the data set moves."""
        return indices

    def signature(self) -> object:
        """What tells this data from other data, wherever it is stored. Resume state holds it."""
        return None

    # Labels and other columns.

    class_names: Any = None
    """The names of the classes: a list or, where y is a dict, a dict of lists."""
    surveys: Set[str] = frozenset()
    """Which of "labels" and "lengths" the workers can find with `survey`."""
    verbose = True
    """Whether a survey shows its progress."""

    def labels(self) -> Tree:
        """The label of every sample, as an array or a dict of them, if no survey is needed."""
        return None

    def outputs(self) -> Mapping[str, Array]:
        """The labels of each output, where y is a dict."""
        labels = self.labels()
        return labels if isinstance(labels, dict) else {}

    def classes(self) -> Array | None:
        """One class number per sample, where each sample has exactly one class."""
        labels = self.labels()
        return classes_of(labels) if isinstance(labels, np.ndarray) else None

    def strata(self) -> Array | None:
        """The number or name of each sample's class, for splits, where y does not give it."""
        return None

    def column(self, name: str | int) -> Array | None:
        """A column of the data's table, with a value per sample, or `None` if there is no table.

        It serves `split(groups="name")` and the like, and is called only in the training process.
        A name that the table lacks is an `ArgumentError`.
        """
        return None

    def written_cells(self, names: Sequence[str | int], indices: Array) -> list[Array]:
        """For each of these columns, the text that the data's table has for these samples."""
        raise ArgumentError(
            f"`keep` names {names[0]!r}, but this sequence has no table. Leave it out for the "
            f"keys, or give the values: `keep={{{names[0]!r}: [...]}}`."
        )

    step_count = 0
    """The number of steps in time that each sample predicts, if each is written on its own line."""

    def written_steps(self, names: Sequence[str | int], indices: Array) -> list[Array]:
        """Like `written_cells`, for each step of each of these samples."""
        raise NotImplementedError

    def step_keys(self, indices: Array) -> dict[str, Array]:
        """The columns that tell each step of each of these samples from all others."""
        raise NotImplementedError

    coded_by_itself: Sequence[str | int] = ()
    """The columns of categories whose codes come from these very rows."""

    def label_parts(self) -> dict[TreePath, Part]:
        """The parts of y, each with the name that predictions for it are written under."""
        return {path: part for path, part in self.parts.items() if path[0] == 1}

    def survey(self, indices: Array, what: str) -> Array:
        """Read one of `surveys` for these samples, as an array that masks the bad ones."""
        raise NotImplementedError

    # Files.

    is_remote = False
    """Whether the files lie on a server, so that `expect` is worth calling."""
    order_may_differ = False
    """Whether two hosts could number the same samples differently."""

    def file_paths(self, indices: Array) -> list[str] | None:
        """The file of each of these samples, or `None` if they are not in files."""
        return None

    def files_read(self) -> Iterator[str]:
        """The files of all samples, with those of their targets."""
        return iter(self.file_paths(np.arange(len(self))) or ())

    def root(self) -> str:
        """The folder that `identities` are relative to, if any. It ends in a slash."""
        return ""

    def expect(self, indices: Array, reading: ReadContext) -> None:  # noqa: B027
        """Start fetching these samples, which will be loaded soon."""

    def canonical_order(self, indices: Array) -> Array:
        """Positions that sort these samples alike on all hosts."""
        keys = [self.key(index) for index in indices.tolist()]
        return np.array(sorted(range(len(keys)), key=keys.__getitem__))

    # The cache.

    def cache_space(self) -> CacheSpace | None:
        """Which cache it uses, or `None` if it cannot tell when a sample has changed."""
        return None

    def cache_keys(self, indices: Array, reading: ReadContext) -> Sequence[bytes | None]:
        """Each sample's name, a zero byte, and its version; `None` where it must not be cached."""
        return [None] * len(indices)

    # Decoding.

    decode_option_names: Sequence[str] = ()
    """The options for decoding that a view may change through `with_decoding`."""

    def decode_options(self) -> dict[str, Any] | None:
        """The arguments that make `load_image` or `load_audio` give what `load` does, if any."""
        return None

    def with_decoding(self, changes: Mapping[str, Any]) -> Self:
        """A copy with other options. It reads no file, so that workers can make it too."""
        return self

    # Scenes, which are read a window at a time.

    scene_axes = 0
    """The number of axes in the grid of each sample, 2 or 3, if it has `open_scene`."""

    def open_scene(self, index: int) -> Scene:
        """A sample with the values that `load` gives, but resized only if the user asked for it."""
        raise NotImplementedError

    def scene_shape(self, index: int) -> tuple[int, ...]:
        """The size of a scene's grid, for which as little as possible is read."""
        return self.open_scene(index).x.shape[: self.scene_axes]

    def scene_sample(self, index: int, x: Array, y: Array | None) -> Sample:
        """The sample for one window of a scene's rasters, with any labels of the whole scene."""
        return self.assemble(index, x if y is None else (x, y))

    def with_scene_axes(self, axes: int) -> Self:
        """The same with a grid of so many axes, if it may have one: an array may lack channels."""
        return self

    def voxel_spacing(self, index: int) -> tuple[float, ...] | None:
        """The millimetres between the voxels that `load` gives, if the sample is a scan."""
        return None

    # What is learned from training rows. `assemble` applies it, so no cache depends on it.

    fitted: Fitted | None = None
    """The loader sets it for each view of a source that is `fitting` something."""

    def fitting(self) -> str:
        """What it fits, if anything, as the user asked for it. Equal ones share their values."""
        return ""

    def fit(self, rows: TrainingRows) -> Mapping[str, Any]:
        """Learn values that are fit for JSON. It is called only in the training process."""
        raise NotImplementedError

    def with_fitted(self, fitted: Fitted) -> Self:
        """A copy that uses these values. It must not ask for them before it reads a sample."""
        source = copy.copy(self)
        source.fitted = fitted
        return source

    def scaled_targets(self) -> list[TreePath]:
        """The path within y of each of its parts, if what is fitted scales any of them."""
        return []

    def unscaled(self, indices: Array, path: TreePath, values: Array) -> Array:
        """Predictions for one of these parts and some samples, in the units of the data."""
        return values

    # The last step.

    padded_size = 0
    """The number of boxes that `finish` pads to. `concat` uses the largest."""

    def finishing(self) -> object:
        """All that decides what `finish` does, or `None` if it does nothing."""
        return None

    def finish(self, batch: Sample, allocate: Allocate) -> Sample:
        """Give a whole batch its final form, after the user's functions have run."""
        return batch

    def finished_axes(self, axes: Axes) -> Axes:
        """Where `finish` puts these axes of a sample."""
        return axes


class Changing(Source):
    """A source that rests on objects which the user may change while it is in use."""

    @abc.abstractmethod
    def watched(self) -> list[object]:
        """The objects to watch, or values that change when they do."""

    @abc.abstractmethod
    def refresh(self) -> None:
        """Take up a change, or raise if that cannot be done."""


def classes_of(labels: Array) -> Array | None:
    """One class number per sample, or `None` where the labels are not single classes."""
    if np.ma.isMA(labels) and labels.dtype.kind in "biuf":
        # A bad sample has no label, and must not count as a class of its own.
        labels = np.ma.filled(labels, labels.min() if np.ma.count(labels) else 0)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.dtype.kind not in "biuf" or labels.ndim > 2:
        return None
    if labels.ndim == 2:
        one_hot = ((labels == 0) | (labels == 1)).all() and (labels.sum(axis=1) == 1).all()
        return labels.argmax(axis=1).astype(np.int32) if one_hot else None
    if labels.dtype.kind == "f":
        return labels.astype(np.int32) if ((labels == 0) | (labels == 1)).all() else None
    return labels.view(np.uint8) if labels.dtype.kind == "b" else labels
