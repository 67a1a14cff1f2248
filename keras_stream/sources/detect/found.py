"""What detection is told about a path, and what it finds there."""

import dataclasses
import datetime
import enum
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from keras_stream._util.trees import Shape, TreePath
from keras_stream.class_names import class_names_by_path
from keras_stream.errors import DataError, KerasStreamError, warn
from keras_stream.sources.detect.call import Call, OpenCall, RunOptions
from keras_stream.sources.detect.stored import image_paths, run_with_any_clips

Size: TypeAlias = tuple[int, int] | int

USUAL_IMAGE_SIZE = (224, 224)
RATE_FEATURE, MASK_FEATURE = "sampling_rate", "mask"


@dataclasses.dataclass(frozen=True)
class Hints:
    """What the user says about the data. Each field is the flag of that name."""

    x: Sequence[str] = ()
    y: Sequence[str] = ()
    mask: Sequence[str] = ()
    feature: Sequence[tuple[str, str, Shape]] = ()
    default: Sequence[tuple[str, str]] = ()
    path_column: str | None = None
    label_column: Sequence[str] = ()
    label_mode: str | None = None
    directory: str | None = None
    sequence_length: int | None = None
    series: str | None = None
    times: str | None = None
    max_gap: float | datetime.timedelta | None = None
    dtype: str | None = None

    @property
    def leave_labels_open(self) -> bool:
        """True if the user has said nothing of labels, so that any are our guess."""
        return not self.y and self.label_mode is None


class Layout(enum.Enum):
    """How the samples lie in their files. The value is what messages call it."""

    FOLDER = "a folder of files"
    LIST = "a list of files"
    TABLE_OF_FILES = "a table of files"
    BOXES = "boxes"
    ROWS = "rows"
    STORE = "arrays"
    SHARDS = "shards"
    TOKENS = "tokens"
    WINDOWS = "windows"


@dataclasses.dataclass(frozen=True)
class Choice:
    """Which features are x and y. With no names, the sides of each sample say that."""

    x: Sequence[str] = ()
    y: Sequence[str] = ()
    is_y_guessed: bool = False

    def inputs_among(self, paths: Iterable[TreePath]) -> list[TreePath]:
        """The parts that belong to x, in the order of their names."""
        inputs = (path for path in paths if path[0] == 0 and (not self.x or path[-1] in self.x))
        return sorted(inputs, key=str)

    def is_label(self, path: TreePath) -> bool:
        return path[0] == 1 or path[-1] in self.y


@dataclasses.dataclass(frozen=True)
class Found:
    """The calls for a path. Subclasses add what was learnt on the way, for `inspect` to show."""

    path: str
    kind: str
    """What `inspect` calls the data, such as "images" or "table"."""
    layout: Layout
    run_options: RunOptions
    whole: OpenCall
    """The call that reads every feature, with images at their stored size where that can be."""

    _: dataclasses.KW_ONLY
    chosen: Call | None = None
    """The call for x and y, where those were picked among features. Otherwise `whole` is it."""
    choice: Choice = Choice()
    usual_size: Size | None = None
    """The `image_size` that lets the images form batches, if they need one."""
    untyped: Sequence[str] = ()
    """The features of raw bytes whose dtype is unknown. They are read as bytes."""
    faults: Mapping[str, DataError] = dataclasses.field(default_factory=dict)
    """The features that cannot be read at all."""
    stored_classes: Mapping[str, list[str]] = dataclasses.field(default_factory=dict)
    """The class names of features that `whole` does not read as labels."""

    def open(self, image_size: Size | None = None) -> OpenCall:
        """Run the call that a user would write. Without a size, images are read as in `whole`."""
        size = {} if image_size is None else {"image_size": image_size}
        if self.chosen is None:
            return self.whole.with_decoding(**size)
        call = self.chosen.with_options(**size)
        if self.choice.is_y_guessed:
            return run_with_guessed_labels(call, call.without("y"), self.run_options)
        return call.run(self.run_options)

    @property
    def has_images(self) -> bool:
        """True if the user's call takes an `image_size`."""
        paths = image_paths(self.whole.source)
        return bool(self.choice.inputs_among(paths)) or any(map(self.choice.is_label, paths))

    @property
    def class_names(self) -> dict[TreePath, list[str]]:
        """The class names of each part of the samples of `whole` that has any."""
        stored: dict[TreePath, list[str]] = {
            (0, name): own for name, own in self.stored_classes.items()
        }
        return stored | class_names_by_path(self.whole.source)


def run_with_guessed_labels(call: Call, unlabelled: Call, options: RunOptions) -> OpenCall:
    """Run a call whose `y` is only our guess. If that alone is in the way, run `unlabelled`."""
    try:
        return run_with_any_clips(call, options)
    except KerasStreamError as error:
        if "y" not in call.keywords:
            raise
        reason = error.explain()
    opened = run_with_any_clips(unlabelled, options)
    warn(f"The data is read without labels. {reason}")
    return opened


def one_or_list(names: Sequence[Any]) -> Any:
    """Names as `x` and `y` take them: `None`, one name, or a list of several."""
    if len(names) > 1:
        return list(names)
    return names[0] if names else None


def given(**keywords: Any) -> dict[str, Any]:
    """Those of the keywords that are neither `None` nor an empty list or dict."""
    return {name: value for name, value in keywords.items() if value not in (None, [], {})}
