"""The sequence for object detection."""

from collections.abc import Sequence
from typing import Any, Self, Unpack

from keras_stream.bridge.caller import keras_caller
from keras_stream.loader.parent.options import Augment, Cache, OnError, Options, Transform, Workers
from keras_stream.sequences.option_groups import EVERY, FILE, IMAGE
from keras_stream.sequences.signatures import shows_options
from keras_stream.sequences.stream import StreamSequence
from keras_stream.sources.arguments import FileOptions
from keras_stream.sources.boxes.opener import DETECTION_SIZE, find_detection_splits, open_boxes
from keras_stream.sources.boxes.options import BoxOptions
from keras_stream.sources.images.opener import MorePictureKeywords
from keras_stream.sources.keywords import Size


@shows_options(IMAGE, FILE, EVERY)
class DetectionSequence(StreamSequence):
    """Reads images with their boxes, from COCO, Pascal VOC, YOLO, FiftyOne or TFRecord shards.

    `y` is `{"boxes": (batch, max_boxes, 4), "labels": (batch, max_boxes)}`, padded with boxes of 0
    and labels of -1. Boxes follow the image through EXIF rotation, resizing and `ks.augment`.
    Your own `transform` and `augment` get one image's boxes, in the same format and unpadded.

    Args:
        annotations: A JSON file of COCO or FiftyOne; a folder of Pascal VOC files, or the one above
            it; the YAML file or `obj.data` of a YOLO set, or its folder of labels; or the TFRecord
            shards of the Object Detection API.
        images: The folder of the images. By default it is looked for in the usual places.
        bounding_box_format: `"xyxy"`, `"yxyx"`, `"xywh"`, `"center_xywh"`, `"center_yxhw"`,
            `"rel_xyxy"`, `"rel_yxyx"`, `"rel_xywh"` or `"rel_center_xywh"`, as in Keras.
        max_boxes: The number of boxes to pad to. By default it is the most that an image has.
        subset: For YOLO, `"train"`, `"val"` or `"test"`; by default the only one, or `"train"`. For
            Pascal VOC, a list in `ImageSets/Main`; by default all files are read.
        class_names: The classes, in order. If all of them are among those of the annotations, the
            objects of any others are left out.
        masks: Add `"masks"` to `y`: uint8 of `(batch, max_boxes, height, width)`, with 1 for the
            pixels of each object. They come from COCO's polygons and runs, or YOLO's segments.
        keypoints: Add `"keypoints"` to `y`: `(batch, max_boxes, points, 3)`, with x and y in pixels
            and COCO's visibility. An absent point is (0, 0, 0).
        flip_idx: The keypoint that each one becomes in a mirror image. By default it comes from
            YOLO's `flip_idx`, or from "left" and "right" in COCO's names.
        **options: The image options, file options and options of every sequence.

    Example:

    ```python
    seq = ks.DetectionSequence("boxes.json", "photos", (32, 32), augment=ks.augment.RandomFlip())
    images, targets = seq[0]
    ```
    """

    _find_splits = staticmethod(find_detection_splits)

    def __init__(
        self,
        annotations: Any,
        images: Any = None,
        image_size: Size = DETECTION_SIZE,
        bounding_box_format: str = BoxOptions.bounding_box_format,
        max_boxes: int | None = None,
        *,
        subset: str | None = None,
        class_names: Sequence[str] | None = None,
        masks: bool = False,
        keypoints: bool = False,
        flip_idx: Sequence[int] | None = None,
        storage_options: dict[str, Any] | None = None,
        verbose: bool = FileOptions.verbose,
        batch_size: int | None = Options.batch_size,
        shuffle: bool = Options.shuffle,
        seed: int | None = None,
        workers: Workers = Options.workers,
        cache: Cache = None,
        transform: Transform | None = None,
        augment: Augment | None = None,
        on_error: OnError = Options.on_error,
        **options: Unpack[MorePictureKeywords],
    ) -> None:
        opened = open_boxes(
            annotations,
            images,
            image_size,
            bounding_box_format,
            max_boxes,
            subset=subset,
            class_names=class_names,
            masks=masks,
            keypoints=keypoints,
            flip_idx=flip_idx,
            storage_options=storage_options,
            verbose=verbose,
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            workers=workers,
            cache=cache,
            transform=transform,
            augment=augment,
            on_error=on_error,
            caller=keras_caller(self),
            **options,
        )
        self._start(opened)

    def like(self, data: Any, images: Any = None, subset: str | None = None) -> Self:
        """Return an ordered view of other images, with this sequence's options and classes.

        Without `max_boxes`, it pads to as many boxes as this sequence, or to more if it needs to.

        Args:
            data: Annotations as in the constructor; or a folder or list of images without any.
            images: By default they are looked for in the usual places, and then where this
                sequence has its own, unless that folder is named as one split.
            subset: As in the constructor.
        """
        return self._like(data, images, subset)
