"""The opener of each public sequence, for running a call to one without Keras."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from keras_stream.sources import tables
from keras_stream.sources.arrays import opener as arrays
from keras_stream.sources.audio import opener as audio
from keras_stream.sources.boxes import opener as boxes
from keras_stream.sources.files.list_opener import find_list_splits, open_from_table
from keras_stream.sources.files.opener import Medium
from keras_stream.sources.images import opener as images
from keras_stream.sources.opened import Opened
from keras_stream.sources.records import opener as records
from keras_stream.sources.series import opener as series
from keras_stream.sources.splits import FindSplits, open_splits
from keras_stream.sources.text import opener as text
from keras_stream.sources.video import opener as video
from keras_stream.sources.volumes import opener as volumes


@dataclasses.dataclass(frozen=True)
class Kind:
    """Stands in for the class of a sequence. Each method takes what that of the class takes."""

    open: Callable[..., Opened[Any]]
    """The constructor. Options that sequences share, such as `labels`, are passed by name."""
    find_splits: FindSplits

    def from_table(self, *arguments: Any, **options: Any) -> Opened[Any]:
        return open_from_table(self.open, *arguments, **options)

    def splits(self, root: Any, **options: Any) -> dict[str, Opened[Any]]:
        open_training = self.from_table if "path_column" in options else self.open
        return open_splits(root, options, self.find_splits, open_training)


def _tables_of(medium: type[Medium]) -> FindSplits:
    return functools.partial(find_list_splits, medium)


KINDS = {
    "ArrayFilesSequence": Kind(arrays.open_array_files, arrays.ArrayFiles.find_splits),
    "ArraySequence": Kind(arrays.open_arrays, arrays.find_arrays_splits),
    "AudioFolderSequence": Kind(audio.open_audio_folder, audio.Sounds.find_splits),
    "AudioListSequence": Kind(audio.open_audio_list, _tables_of(audio.Sounds)),
    "DetectionSequence": Kind(boxes.open_boxes, boxes.find_detection_splits),
    "ImageFolderSequence": Kind(images.open_image_folder, images.ImageFiles.find_splits),
    "ImageListSequence": Kind(images.open_image_list, _tables_of(images.ImageFiles)),
    "SegmentationSequence": Kind(images.open_segmentation, images.find_segmentation_splits),
    "TFRecordSequence": Kind(records.open_records, records.find_record_splits),
    "TableSequence": Kind(tables.open_table, tables.find_table_splits),
    "TextFolderSequence": Kind(text.open_text_folder, text.TextFiles.find_splits),
    "TokenSequence": Kind(text.open_tokens, text.find_token_splits),
    "VideoFolderSequence": Kind(video.open_video_folder, video.Videos.find_splits),
    "VideoListSequence": Kind(video.open_video_list, _tables_of(video.Videos)),
    "VolumeSequence": Kind(volumes.open_volumes, volumes.find_volume_splits),
    "WebDatasetSequence": Kind(tables.open_webdataset, tables.find_webdataset_splits),
    "WindowSequence": Kind(series.open_windows, series.find_window_splits),
}
