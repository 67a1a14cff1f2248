"""The sequence for object detection."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Self

from keras_stream._util.checks import counted
from keras_stream.data.boxes.like import open_like
from keras_stream.data.boxes.source import USUAL_SIZE, BoxOptions, Detection, open_detection
from keras_stream.data.boxes.splits import BoxSplit, find_box_splits
from keras_stream.data.images.options import UsualSize
from keras_stream.loader.options import Options
from keras_stream.sequences.batch_layers import checked_options
from keras_stream.sequences.images import split_image_options
from keras_stream.sequences.stream import StreamSequence
from keras_stream.source import ParallelMap
from keras_stream.workers.supervisor import index_in_parallel

_USUAL_SIZE = UsualSize(USUAL_SIZE)


class DetectionSequence(StreamSequence):
    """Reads images with their boxes, from COCO, Pascal VOC, YOLO or Object Detection records.

    `y` is `{"boxes": (batch, max_boxes, 4), "labels": (batch, max_boxes)}`, padded with boxes of 0
    and labels of -1. Boxes follow the image through EXIF rotation, resizing and `ks.augment`.
    Your own `transform` and `augment` get one image's boxes, in the same format and unpadded.

    Args:
        annotations: A COCO JSON file; a folder of Pascal VOC files, or the one above it; the YAML
            file or `obj.data` of a YOLO set, or its folder of labels; or TFRecord shards.
        images: The folder of the images. By default it is looked for in the usual places.
        bounding_box_format: `"xyxy"`, `"yxyx"`, `"xywh"`, `"center_xywh"`, `"center_yxhw"`,
            `"rel_xyxy"`, `"rel_yxyx"`, `"rel_xywh"` or `"rel_center_xywh"`, as in Keras.
        max_boxes: The number of boxes to pad to. By default it is the most that an image has.
        subset: For YOLO, `"train"` (the default), `"val"` or `"test"`. For Pascal VOC, a list in
            `ImageSets/Main`; by default all files are read.
        class_names: The classes, in order.
        **options: The image options, file options and options of every sequence.

    Example:

    ```python
    seq = ks.DetectionSequence("boxes.json", "photos", (32, 32), augment=ks.augment.RandomFlip())
    images, targets = seq[0]
    ```
    """

    def __init__(
        self,
        annotations: Any,
        images: Any = None,
        image_size: tuple[int, int] | int | None = _USUAL_SIZE,
        bounding_box_format: str = "xyxy",
        max_boxes: int | None = None,
        *,
        subset: str | None = None,
        class_names: Sequence[str] | None = None,
        storage_options: dict[str, Any] | None = None,
        verbose: bool = True,
        **options: Any,
    ) -> None:
        options["image_size"] = image_size
        decoding, checked = split_image_options(self, options), checked_options(self, options)
        chosen = BoxOptions(
            *(images, bounding_box_format, max_boxes, subset, class_names, storage_options),
            *(verbose, checked.on_error == "skip"),
        )
        source = open_detection(annotations, chosen, decoding, _on_workers(checked, verbose))
        if verbose:
            _tell(source)
        super().__init__(source, **options)
        self._ks_box_options = dataclasses.replace(chosen, class_names=source.class_names)
        self._ks_room = source.room

    def like(self, data: Any, images: Any = None, subset: str | None = None) -> Self:
        """Return an ordered view of other images, with this sequence's options and classes.

        Without `max_boxes`, it pads to as many boxes as this sequence, or to more if it needs to.

        Args:
            data: Annotations as in the constructor; or a folder or list of images without any.
            images: By default they are looked for in the usual places, and then where this
                sequence has its own, unless that folder is named as one split.
            subset: As in the constructor.
        """
        options, first = self._ks_loader.options, self._ks_box_options
        tolerant = options.on_error == "skip"
        chosen = dataclasses.replace(first, images=images, subset=subset, tolerant=tolerant)
        run = _on_workers(options, chosen.verbose)
        source = open_like(self._ks_loader.source, data, chosen, self._ks_room, first.images, run)
        if chosen.verbose and isinstance(source, Detection):
            _tell(source)
        return self._view_of_other(source)

    @classmethod
    def _find_splits(cls, root: Any, options: dict[str, Any]) -> dict[str, Any]:
        return find_box_splits(root, options.pop("images", None), options.get("storage_options"))

    @classmethod
    def _open_training_set(cls, place: tuple[Any, ...], options: dict[str, Any]) -> Self:
        if isinstance(place, BoxSplit):
            return place.opened_by(functools.partial(cls, **options))
        return cls(*place, **options)

    def _open_other_set(self, place: tuple[Any, ...]) -> Self:
        return place.opened_by(self.like) if isinstance(place, BoxSplit) else self.like(*place)


def _on_workers(options: Options, verbose: bool) -> ParallelMap:
    return functools.partial(
        index_in_parallel,
        workers=options.workers,
        processes=options.use_multiprocessing,
        verbose=verbose,
    )


def _tell(source: Detection) -> None:
    boxes = counted(len(source.annotations.classes), "box", "boxes")
    classes = counted(len(source.class_names), "class", "classes")
    print(f"Found {counted(len(source), 'image')} with {boxes} of {classes}.")
