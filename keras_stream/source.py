"""The contract between the loader, which knows no format, and the sources, which do.

A kind of data subclasses `Source`, writes `__len__` and `load`, and overrides the defaults that it
can improve on. Four subclasses mark the sources that the loader must treat in another way.
"""

import abc
import enum
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from keras_stream._util.dtypes import convert
from keras_stream._util.trees import Array, Path, Tree, spell_path
from keras_stream.errors import ArgumentError, DataError, Fix

Sample: TypeAlias = tuple[Tree, Tree, Tree]
"""`(x, y, sample_weight)`; the last two may be `None`."""

Allocate: TypeAlias = Callable[[tuple[int, ...], np.dtype[Any]], Array]
"""Gives an uninitialised array that can reach the training process without a copy."""

Axes: TypeAlias = Mapping[Path, tuple[int, ...]]

ParallelMap: TypeAlias = Callable[[Callable[[Any], Any], Sequence[Any], Sequence[int]], list[Any]]
"""Runs a function on workers for each of some files, whose sizes are given."""

X: Path = (0,)
Y: Path = (1,)

NO_CLASS = -1
"""What pads labels, in which 0 is a class."""

SIZE_OPTIONS = frozenset({"image_size", "shorter_side"})
"""Two ways to say one thing: a view that gives either replaces both."""


class Role(enum.Enum):
    """What a part of a sample is."""

    IMAGE = "image"
    """With four axes, the frames of a clip."""
    MASK = "mask"
    """Laid out like an image, but its numbers must never be blended."""
    AUDIO = "audio"
    CLASS = "class"
    NUMBERS = "numbers"
    TOKENS = "tokens"
    """Numbers of varying length."""
    PRESENCE = "presence"
    """True for each token that is no padding."""
    SERIES = "series"
    """Numbers whose first axis is time."""
    BOX_CLASSES = "box classes"
    """The class of each of the boxes that lie beside it in a dict; -1 for padding."""
    UNKNOWN = "unknown"
    """Whatever a user's own source or function made."""


class BoxRole(enum.Enum):
    """The role of boxes in an image, which also says what their four numbers are."""

    XYXY = "xyxy"
    YXYX = "yxyx"
    XYWH = "xywh"
    CENTER_XYWH = "center_xywh"
    CENTER_YXHW = "center_yxhw"
    REL_XYXY = "rel_xyxy"
    REL_YXYX = "rel_yxyx"
    REL_XYWH = "rel_xywh"
    REL_CENTER_XYWH = "rel_center_xywh"


class Vocabulary(NamedTuple):
    """The values that the codes of a column of categories stand for."""

    column: str
    values: tuple[str, ...]
    places: range | None = None
    """Where the codes lie in a row that has several columns."""


class Part(NamedTuple):
    """What a source declares about one array of its samples."""

    role: Role | BoxRole = Role.UNKNOWN
    varying: tuple[int, ...] = ()
    """The axes that are known to differ between samples."""
    pads: bool | None = None
    """Overrides the source's `pads`."""
    pad_value: Any = None
    """Chosen for this very part, so that it counts more than one for all parts."""
    usual_pad_value: Any = None
    channels_first: int = 0
    """The part's rank, if batches are to have its last axis moved before height and width."""
    name: str = ""
    """What the files call it."""
    codes: tuple[Vocabulary, ...] = ()
    """What its numbers mean, if they are codes of categories."""
    void: int | None = None
    """In a mask of classes, the number of the pixels that belong to none."""
    shrunk_to: tuple[int, int] | None = None
    """The size that images are shrunk to, if that is only a default."""
    pads_left: bool | None = None
    """The side on which a tokenizer pads its ids and mask. Other parts leave it to `pads_left`."""

    def fill(self, options: Sequence[Any], path: Path, dtype: np.dtype[Any]) -> Any:
        """What pads it: the user's choice by name, the source's, the user's for all, or ours."""
        if self.role is Role.PRESENCE:
            return False
        names = [*path[:0:-1], self.name, spell_path(path[:1])]
        by_name = [it.get(name) for it in options if isinstance(it, Mapping) for name in names]
        for_all = [it for it in options if not isinstance(it, Mapping) and path[0] != 2]
        for value in (*by_name, self.pad_value, *for_all, self.usual_pad_value):
            if value is not None and isinstance(value, str | bytes) == dtype.hasobject:
                try:
                    return value if dtype.hasobject else convert(np.asarray(value), dtype, True)[()]
                except DataError as error:
                    raise ArgumentError(
                        f"{spell_path(path)} cannot be padded: {error}.",
                        Fix("pad_value", '{"x": ..., "y": ...}', "to choose a value for each part"),
                    ) from None
        if dtype.hasobject:
            return ""
        return NO_CLASS if path[0] == 1 and dtype.kind == "i" else 0


def pads_left(parts: Mapping[Path, Part], path: Path) -> bool:
    """True if a part is padded in front.

    Lists follow a tokenizer in x, so that labels for each token stay with their tokens.
    """
    part = parts.get(path, Part())
    if part.pads_left is not None:
        return part.pads_left
    if part.role in (Role.IMAGE, Role.MASK, Role.AUDIO):
        return False
    return any(other.pads_left for other_path, other in parts.items() if other_path[0] == 0)


@dataclass(slots=True)
class Reading:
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
        key = (stream, self.pass_number, index, self.repeat)
        return np.random.Generator(
            np.random.PCG64(np.random.SeedSequence(self.seed, spawn_key=key))
        )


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


class Source(abc.ABC):
    """Maps a sample number to a sample. A copy goes to each worker, so it holds no open file."""

    parts: Mapping[Path, Part] = {}
    fixed_shapes = False
    """Whether all samples are sure to have the same shapes."""
    pads = False
    """Whether samples of different shapes are padded to the largest in their batch."""
    stays_here = False
    """True if threads must read it, because another process would need a copy of all the data."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def load(self, index: int, reading: Reading) -> Tree:
        """Read and decode one sample. This is the costly part, and what the cache keeps."""

    def assemble(self, index: int | Array, loaded: Tree) -> Sample:
        """Add the labels to what `load` or `load_batch` gave."""
        return loaded, None, None

    def raw(self, index: int) -> Sample:
        """The sample as it is stored: an encoded image or audio clip is the bytes of its file.

        A part that is a list of images is a list of such bytes. All other parts are as in a
        batch's row.
        """
        return self.assemble(index, self.load(index, Reading()))

    def for_functions(self) -> Self:
        """The source to use once there is a `transform` or the like."""
        return self

    def close(self) -> None:  # noqa: B027
        """Let go of whatever reading has opened."""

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

    def root(self) -> str:
        """The folder that `identities` are relative to, if any. It ends in a slash."""
        return ""

    def expect(self, indices: Array, reading: Reading) -> None:  # noqa: B027
        """Start fetching these samples, which will be loaded soon."""

    def canonical_order(self, indices: Array) -> Array:
        """Positions that sort these samples alike on all hosts."""
        keys = [self.key(index) for index in indices.tolist()]
        return np.array(sorted(range(len(keys)), key=keys.__getitem__))

    # The cache.

    def cache_space(self) -> CacheSpace | None:
        """Which cache it uses, or `None` if it cannot tell when a sample has changed."""
        return None

    def cache_keys(self, indices: Array, reading: Reading) -> Sequence[bytes | None]:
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

    # The last step.

    room = 0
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


class LoadsBatches(Source):
    """Can load many samples faster at once."""

    @abc.abstractmethod
    def load_batch(self, indices: Array, allocate: Allocate, reading: Reading) -> Tree | None:
        """Load and stack them, or return `None` to decline. Raise only for a bad sample."""


class Begun(abc.ABC):
    """A sample whose bytes have been read, but not yet decoded."""

    __slots__ = ("result_bytes", "size", "work")
    finish: Callable[[Reading], Tree]
    """Gives what `load` does, whether or not `decode_together` has run."""
    work: int
    """How many of its bytes `decode_together` would work on."""
    result_bytes: int
    size: tuple[int, int] | None
    """The height and width of x, where that is one image of which a part could be decoded."""

    @abc.abstractmethod
    def narrow(self, window: tuple[int, int, int, int], size: tuple[int, int] | None) -> None:
        """Only this top, left, rows and columns of x will be used, and perhaps resized."""


class LoadsTogether(Source):
    """Decodes several samples faster together, although each is finished by itself."""

    has_work = True
    """Whether `decode_together` may have anything to do."""
    has_plain = False
    """Whether `load_plain` may."""

    @abc.abstractmethod
    def begin(self, index: int) -> Begun: ...

    @abc.abstractmethod
    def decode_together(self, begun: Sequence[Begun]) -> Iterator[int]:
        """Give the place of each sample as it becomes ready to be finished."""

    def load_plain(self, indices: Array, allocate: Allocate) -> tuple[Array, list[int]] | None:
        """Decode the samples that need nothing else straight into a batch, and list their rows."""
        return None

    def load(self, index: int, reading: Reading) -> Tree:
        return self.begin(index).finish(reading)


class Finishes(Source):
    """Says nothing any more. Inherit from `Source`."""


class Decodes(Source):
    """Says nothing any more. Inherit from `Source`."""


class Labelled(Source):
    """Says nothing any more. Inherit from `Source`."""


class Surveyed(Source):
    """Says nothing any more. Inherit from `Source`."""


class Cached(Source):
    """Says nothing any more. Inherit from `Source`."""


class Stored(Source):
    """Says nothing any more. Inherit from `Source`."""


class Changing(Source):
    """Rests on things that the user may change while it is in use."""

    @abc.abstractmethod
    def watched(self) -> list[object]:
        """Those things, or values that change when they do."""

    @abc.abstractmethod
    def refresh(self) -> None:
        """Take up a change, or raise if that cannot be done."""


class Overlapping(Source):
    """Has samples that share rows, so that a random split would leak."""

    @abc.abstractmethod
    def rows_spanned(self, indices: Array) -> tuple[Array, Array]:
        """The first and last row of each sample. All span equally many."""

    @abc.abstractmethod
    def are_among(self, indices: Array, other: Source, others: Array) -> Array:
        """True for each of these samples that is also one of the other source's `others`."""

    @abc.abstractmethod
    def first_target_rows(self, indices: Array) -> Array:
        """The first row that each sample's target may be about."""

    @abc.abstractmethod
    def time_of(self, rows: Array) -> Array:
        """Rises with the rows of each series, and is on one scale for all."""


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


def class_names_by_path(source: Source) -> dict[Path, list[str]]:
    names = source.class_names
    if isinstance(names, dict):
        return {(1, output): list(own) for output, own in names.items()}
    return {class_path(source): list(names)} if names else {}


def class_path(source: Source) -> Path:
    """The part that a plain list of class names is about."""
    return next((path for path, it in source.parts.items() if it.role is Role.BOX_CLASSES), Y)


def finishing_of(source: Source) -> object:
    return source.finishing()
