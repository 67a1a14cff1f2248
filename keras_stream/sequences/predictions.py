"""What `predict` returns, and its CSV file."""

import dataclasses
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_stream._util.checks import check_flag, check_kind, is_integer, is_real, some_of
from keras_stream._util.trees import Array, Tree
from keras_stream.bridge.outputs import Output
from keras_stream.errors import ArgumentError
from keras_stream.formats.csv.writing import write_csv
from keras_stream.parts import Role
from keras_stream.sequences.box_results import BoxResults
from keras_stream.sequences.predicting import laid_out_like
from keras_stream.sequences.prediction_columns import NamedColumns, Wording
from keras_stream.source import Source

_CELLS_AT_ONCE = 1 << 17


class Origin(NamedTuple):
    """What some predictions are about."""

    source: Source | None
    """A pickle leaves it out."""
    rows: Array
    """The number of each sample in the source."""
    outputs: list[Output]
    values: list[Any]
    """The array of each output."""
    boxes: BoxResults | None = None
    """A pickle leaves it out too."""
    layout: Tree = None
    """The structure of the model's outputs, with a 0 for each."""


@dataclasses.dataclass(frozen=True)
class Predictions:
    """What `predict` returns. `values[i]` is the prediction for the sample `keys[i]`.

    Attributes:
        keys: The file path or key of each sample.
        values: The model's outputs.
        labels: The label of each sample, if there are labels.
        indices: Each sample's place in `seq.ordered()`.
        paths: The file of each scene, if `tile` and `out` were given; laid out like `values`.

    Example:

    ```python
    result = ks.predict(model, seq)
    accuracy = (result.values.argmax(axis=1) == result.labels).mean()
    ```
    """

    keys: list[str]
    values: Any
    labels: Any = None
    indices: Any = None
    _origin: Origin | None = dataclasses.field(default=None, repr=False, compare=False)
    paths: Any = dataclasses.field(default=None, kw_only=True)

    def __getstate__(self) -> dict[str, Any]:
        return {
            **vars(self),
            "_origin": self._origin and self._origin._replace(source=None, boxes=None),
        }

    def to_csv(
        self,
        path: str | os.PathLike[str],
        keep: Any = None,
        *,
        probabilities: bool = False,
        from_logits: bool | None = None,
        threshold: float = 0.5,
        label_separator: str | None = None,
    ) -> None:
        """Write a line for each sample, with the predictions under the names of their targets.

        Classes are written by name. Text that a spreadsheet would run as a formula gets a leading
        apostrophe. The file appears whole or not at all. Windows with a `horizon` get a line for
        each step, with its series and time, or with the `keep` of the row that it predicts.
        Boxes and keypoints that `roles` declares are written in the pixels of their files.

        Args:
            path: The file to write.
            keep: The columns of the sequence's table to write first, as the table spells them. They
                need not be among the inputs. A dict gives each its heading, and may hold a value
                for each sample in place of a column. By default, `keys` are written.
            probabilities: Write the probability of each class in place of a name. An output of
                one number gives that of the second class.
            from_logits: Whether the outputs for classes are logits. It is needed only where neither
                the model's last layer nor its loss shows that.
            threshold: The probability above which a tag, or the second of two classes from an
                output of one number, is chosen.
            label_separator: Joins the tags of a sample. By default it is the sequence's, or else
                a space.

        Example:

        ```python
        ks.predict(model, seq).to_csv("predictions.csv", probabilities=True, from_logits=True)
        ```
        """
        check_kind("path", path, str | os.PathLike, "the path of a CSV file")
        if Path(path).is_dir() or not Path(path).parent.is_dir():
            raise ArgumentError(f"`path` must be a file in an existing folder. Received: {path!r}.")
        check_flag("probabilities", probabilities)
        check_kind("from_logits", from_logits, bool | None, "True, False or None")
        if not (is_real(threshold) and 0 <= threshold <= 1):
            raise ArgumentError(f"`threshold` must be from 0 to 1. Received: {threshold!r:.100}.")
        if label_separator == "" or not isinstance(label_separator, str | None):
            raise ArgumentError(f"`label_separator` must be text. Received: {label_separator!r}.")
        if self._origin is None:
            raise ArgumentError("Only what `ks.predict` has returned can be written.")
        wording = Wording(probabilities, from_logits, threshold, label_separator)
        steps = _step_count(self._origin)
        kept = self._kept(keep, self._origin, steps)
        origin = self._origin
        if any(output.coordinates for output in origin.outputs):
            values = self._boxes().as_in_table(origin.outputs, origin.values)
            origin = origin._replace(values=values)
        _write_table(path, kept, _by_step(origin, steps), wording)

    def to_original(
        self,
        boxes: Any = None,
        *,
        keypoints: Any = None,
        maps: Any = None,
        bounding_box_format: str | None = None,
    ) -> Any:
        """Take boxes, keypoints or maps from the model's input back to the pixels of each file.

        It undoes resizing, padding, crops and any EXIF turn that the annotations lack,
        and clips boxes to the image. Rows of padding, which are all 0 or all -1, stay as they are.
        A function of yours that moves pixels is an error.

        Give one of the three, or none for `values`. Of those, it takes back each output whose
        target is a mask or has coordinates in `roles`. If there is no such output, they are boxes.

        Args:
            boxes: `(len(keys), count, 4)`, a list with an array for each image, or a dict that has
                them as `"boxes"`, and perhaps `"keypoints"`. The result has the same form.
            keypoints: For each image, points whose last axis is x, y and any visibility or score,
                or a flat row x, y, x, y, ... The result has the same form.
            maps: For each image, the values of its pixels or of a coarser grid, with or without
                channels. The result is a list, with an array of each file's size. Floats are
                interpolated, and class numbers are not. A crop is an error.
            bounding_box_format: That of `boxes`. By default it is the model's, as a detector of
                KerasHub has one, or else the sequence's. The result has it too, but never `rel_`.

        Example:

        ```python
        result = ks.predict(model, seq)
        boxes = np.tile([8, 8, 24, 24], (len(result.keys), 1, 1))
        in_files = result.to_original(boxes, bounding_box_format="xyxy")
        centres = result.to_original(keypoints=np.full((len(result.keys), 2), 15.5))
        ```
        """
        results, origin = self._boxes(), self._origin
        assert origin is not None
        if sum(given is not None for given in (boxes, keypoints, maps)) > 1:
            raise ArgumentError("Pass only one of `boxes`, `keypoints` and `maps` at a time.")
        if keypoints is not None:
            return results.keypoints(keypoints)
        if maps is not None:
            return results.maps(maps)
        if boxes is not None:
            declared = {it.coordinates.value for it in origin.outputs if it.coordinates}
            declared -= {Role.KEYPOINTS.value}
            own = declared.pop() if len(declared) == 1 else None
            return results.boxes(boxes, bounding_box_format or own)
        if not any(output.coordinates or output.is_mask for output in origin.outputs):
            return results.boxes(self.values, bounding_box_format)
        pairs = zip(origin.outputs, origin.values, strict=True)
        mapped = [results.output(*pair, bounding_box_format) for pair in pairs]
        return laid_out_like(origin.layout, mapped)

    def to_coco(
        self,
        boxes: Any = None,
        labels: Any = None,
        scores: Any = None,
        *,
        bounding_box_format: str | None = None,
    ) -> list[dict[str, Any]]:
        """Return the detections in the pixels of their files, as `COCO.loadRes` takes them.

        Images and categories have the ids of the COCO file. Other data has the numbers of its
        samples and classes, as in `coco_truth`. Padding is left out: boxes of 0 or -1, labels of
        -1, and rows past a dict's `"num_detections"`.

        Args:
            boxes: As in `to_original`. A dict may also have the `"labels"` or `"classes"`, and the
                `"confidence"` or `"scores"`, as the result of a KerasHub detector does.
            labels: The class number of each box.
            scores: The confidence of each box.
            bounding_box_format: As in `to_original`.

        Example:

        ```python
        result = ks.predict(model, seq)
        boxes, ones = np.tile([8, 8, 24, 24], (len(result.keys), 1)), np.ones(len(result.keys))
        detections = result.to_coco(boxes, ones, ones, bounding_box_format="xyxy")
        ```
        """
        given = self.values if boxes is None else boxes
        return self._boxes().to_coco(given, labels, scores, bounding_box_format)

    def coco_truth(self) -> dict[str, Any]:
        """Return the true boxes of the predicted images as a COCO data set, with `to_coco`'s ids.

        It serves to score sets that have no COCO file, such as those of YOLO and Pascal VOC. It has
        no crowd regions, and the area of each object is that of its box.

        Example:

        ```python
        photos = ks.DetectionSequence("boxes.json", "photos", (32, 32))
        truth = ks.predict(model, photos).coco_truth()
        ```
        """
        return self._boxes().coco_truth()

    def _boxes(self) -> BoxResults:
        if self._origin is None or self._origin.boxes is None:
            raise ArgumentError(
                "Only what `ks.predict` has returned for whole images can map them back, and not "
                "once it has been pickled."
            )
        return self._origin.boxes

    def _kept(self, keep: Any, origin: Origin, steps: int) -> dict[str, Array]:
        source = origin.source
        if keep is None:
            if steps and source is not None:
                return source.step_keys(origin.rows)
            return {"key": np.array(self.keys, object)}
        given = _as_headings(keep)
        names = {heading: own for heading, own in given.items() if _is_column(own)}
        kept = {heading: _as_cells(own) for heading, own in given.items() if heading not in names}
        if odd := [heading for heading, own in kept.items() if own.shape != (len(self.keys),)]:
            raise ArgumentError(
                f"`keep` needs a column, or a value for each of the {len(self.keys):,} `keys`, but "
                f"{odd[0]!r} has the shape {kept[odd[0]].shape}."
            )
        kept = {heading: own.repeat(steps or 1) for heading, own in kept.items()}
        if names:
            if source is None:
                raise ArgumentError("Pickled predictions have no table for `keep` to name.")
            read = source.written_steps if steps else source.written_cells
            kept |= zip(names, read(list(names.values()), origin.rows), strict=True)
        return {heading: kept[heading] for heading in given}


def _step_count(origin: Origin) -> int:
    """The number of steps in time that all outputs have, flattened or not, or else 0."""
    steps = 0 if origin.source is None else origin.source.step_count
    if steps <= 1 or any(isinstance(values, list) for values in origin.values):
        return min(steps, 1)
    shapes = (values.shape[1:] for values in origin.values)
    fit = (shape[:1] == (steps,) or (len(shape) == 1 and not shape[0] % steps) for shape in shapes)
    return steps if all(fit) else 0


def _by_step(origin: Origin, steps: int) -> Origin:
    """The predictions with a row for each step."""
    if steps <= 1:
        return origin
    rows = [own.reshape(len(own) * steps, *(own.shape[2:] or [-1])) for own in origin.values]
    return origin._replace(values=rows)


def _is_column(given: Any) -> bool:
    return isinstance(given, str) or bool(is_integer(given))


def _as_headings(keep: Any) -> dict[str, Any]:
    """The user's `keep`, by the heading of each column."""
    if isinstance(keep, Mapping):
        return {str(heading): own for heading, own in keep.items()}
    names = [keep] if _is_column(keep) else keep
    if not (np.iterable(names) and all(map(_is_column, names := list(names)))):
        raise ArgumentError(
            f"`keep` must be a list of columns, or a dict. Received: {keep!r:.200}."
        )
    return {str(name): name for name in names}


def _as_cells(values: Any) -> Array:
    return values if isinstance(values, np.ndarray) else np.array(values, object)


def _write_table(
    path: str | os.PathLike[str], kept: Mapping[str, Array], origin: Origin, wording: Wording
) -> None:
    """Write the `kept` columns, and then those of each output."""
    if any(isinstance(values, list) for values in origin.values):
        raise ArgumentError(
            "The predictions differ in shape, so they fit no columns. Give the samples one size, "
            "as with `sequence_length` or `image_size`."
        )
    predicted = [
        wording.columns(output, values.shape[1:], is_alone=len(origin.outputs) == 1)
        for output, values in zip(origin.outputs, origin.values, strict=True)
    ]
    names = [name for columns in predicted for name in columns.names]
    header = [*kept, *(f"predicted_{name}" if name in kept else name for name in names)]
    if repeated := [name for name, count in Counter(header).items() if count > 1]:
        raise ArgumentError(f"Several columns would be named {some_of(repeated)}.")
    write_csv(path, header, _blocks(list(kept.values()), predicted, origin.values))


def _blocks(
    kept: Sequence[Array], predicted: Sequence[NamedColumns], values: Sequence[Array]
) -> Iterator[list[Array]]:
    width = len(kept) + sum(own[:1].size for own in values)
    step = max(1, _CELLS_AT_ONCE // width)
    for start in range(0, len(values[0]), step):
        block = [column[start : start + step] for column in kept]
        for columns, own in zip(predicted, values, strict=True):
            rows = own[start : start + step]
            block += list(columns.of_rows(rows).reshape(len(rows), -1).T)
        yield block
