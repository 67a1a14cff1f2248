"""Opens images with their boxes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from keras_stream._util.checks import counted
from keras_stream.loader.parent.options import Options
from keras_stream.media.image.options import UsualSize
from keras_stream.source import Source
from keras_stream.sources.arguments import WITHOUT_KERAS, Caller, FileOptions, on_workers
from keras_stream.sources.boxes.like import open_like
from keras_stream.sources.boxes.options import BoxOptions
from keras_stream.sources.boxes.source import USUAL_SIZE, Detection, open_detection
from keras_stream.sources.boxes.splits import BoxSplit, find_box_splits
from keras_stream.sources.images.opener import PictureKeywords, sized_options
from keras_stream.sources.keywords import Size
from keras_stream.sources.opened import Opened
from keras_stream.sources.splits import Place, Splits

DETECTION_SIZE = UsualSize(USUAL_SIZE)


@dataclasses.dataclass(frozen=True)
class BoxRecipe:
    """How a detection set was opened, with the classes that it turned out to have."""

    chosen: BoxOptions
    padded_size: int
    """The number of boxes that it pads to."""
    category_ids: dict[str, Any] | None = None

    def like(
        self,
        original: Source,
        options: Options,
        data: Any,
        images: Any = None,
        subset: str | None = None,
    ) -> "Opened[BoxRecipe]":
        chosen = dataclasses.replace(
            self.chosen, images=images, subset=subset, tolerant=options.skips
        )
        run = on_workers(options, chosen.verbose)
        source = open_like(original, data, chosen, self.padded_size, self.chosen.images, run)
        report = _report(source) if chosen.verbose and isinstance(source, Detection) else ""
        return Opened(source, options, self, report=report)


def open_boxes(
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
    caller: Caller = WITHOUT_KERAS,
    **options: Unpack[PictureKeywords],
) -> Opened[BoxRecipe]:
    """Open what `DetectionSequence` reads."""
    checked = caller.check(open_boxes, options)
    chosen = BoxOptions(
        images=images,
        bounding_box_format=bounding_box_format,
        max_boxes=max_boxes,
        subset=subset,
        class_names=class_names,
        masks=masks,
        keypoints=keypoints,
        flip_idx=flip_idx,
        storage_options=storage_options,
        verbose=verbose,
        tolerant=checked.skips,
    )
    decoding = sized_options(caller, image_size, options)
    source = open_detection(annotations, chosen, decoding, on_workers(checked, verbose))
    found = source.annotations
    settled = dataclasses.replace(
        chosen,
        class_names=source.class_names,
        flip_idx=source.flip_idx or None,
        left_out=found.left_out,
        numbered_names=source.all_class_names if found.left_out else None,
        keypoint_count=0 if found.keypoints is None else found.keypoints.shape[1],
    )
    report = _report(source) if verbose else ""
    recipe = BoxRecipe(settled, source.padded_size, found.category_ids)
    return Opened(source, checked, recipe, report=report)


def find_detection_splits(root: Any, options: Mapping[str, Any]) -> Splits:
    found = find_box_splits(
        root, options.get("images"), options.get("storage_options"), bool(options.get("keypoints"))
    )
    return Splits({name: _place_of(split) for name, split in found.items()}, used=("images",))


def _place_of(split: BoxSplit) -> Place:
    usual = Place((split.annotations, split.images), {"subset": split.subset})
    if split.own_images is None:
        return usual
    return Place((split.annotations, split.own_images), usual.keywords, otherwise=usual)


def _report(source: Detection) -> str:
    boxes = counted(len(source.annotations.classes), "box", "boxes")
    classes = counted(len(source.class_names), "class", "classes")
    others = len(source.annotations.left_out)
    rest = f", and left out {counted(others, 'other class', 'other classes')}" if others else ""
    return f"Found {counted(len(source), 'image')} with {boxes} of {classes}{rest}."
