"""The sequence for object detection."""

import functools
from collections.abc import Sequence
from typing import Any

from keras_stream._util.checks import counted
from keras_stream.data.boxes.source import USUAL_SIZE, BoxOptions, open_detection
from keras_stream.data.images.options import UsualSize
from keras_stream.sequences.batch_layers import checked_options
from keras_stream.sequences.images import split_image_options
from keras_stream.sequences.stream import StreamSequence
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
        class_names: The classes, in order. Give a test set those of the training set.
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
        how = {"workers": checked.workers, "processes": checked.use_multiprocessing}
        run = functools.partial(index_in_parallel, **how, verbose=verbose)  # type: ignore[arg-type]
        source = open_detection(annotations, chosen, decoding, run)
        if verbose:
            boxes = counted(len(source.annotations.classes), "box", "boxes")
            classes = counted(len(source.class_names), "class", "classes")
            print(f"Found {counted(len(source), 'image')} with {boxes} of {classes}.")
        super().__init__(source, **options)
