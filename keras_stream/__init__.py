"""Run Keras `model.fit` directly on data far larger than memory.

The help of each sequence lists all of its options, and `StreamSequence` has the members that all
sequences share.

Example:

```python
import keras_stream as ks

train, validation = ks.ImageFolderSequence("photos", image_size=(224, 224)).split(0.2)
```
"""

import importlib
from typing import TYPE_CHECKING, Any

from keras_stream._registration import register_with_keras
from keras_stream.errors import KerasStreamError, KerasStreamWarning

if TYPE_CHECKING:
    from keras_stream import augment, caches, callbacks, layers
    from keras_stream.formats.tfrecord.feature import Feature
    from keras_stream.formats.tfrecord.writer import TFRecordWriter, write_tfrecords
    from keras_stream.layers import TFRecordLayer
    from keras_stream.media.loading import load_audio, load_image, load_video
    from keras_stream.packing import pack
    from keras_stream.sequences.arrays import ArrayFilesSequence, ArraySequence
    from keras_stream.sequences.audio import AudioFolderSequence, AudioListSequence
    from keras_stream.sequences.boxes import DetectionSequence
    from keras_stream.sequences.images import (
        ImageFolderSequence,
        ImageListSequence,
        SegmentationSequence,
    )
    from keras_stream.sequences.joined import concat, mix
    from keras_stream.sequences.predict import predict
    from keras_stream.sequences.predictions import Predictions
    from keras_stream.sequences.records import TFRecordSequence
    from keras_stream.sequences.series import WindowSequence
    from keras_stream.sequences.stream import StreamSequence
    from keras_stream.sequences.tables import TableSequence, WebDatasetSequence
    from keras_stream.sequences.text import TextFolderSequence, TokenSequence
    from keras_stream.sequences.video import VideoFolderSequence, VideoListSequence
    from keras_stream.sequences.volumes import VolumeSequence
    from keras_stream.sequences.words import by_word
    from keras_stream.sequences.zipped import ZipSequence
    from keras_stream.serving.preprocessor import Preprocessor, load_preprocessor
    from keras_stream.sources.volumes.loading import load_volume

__version__ = "0.1.0"

__all__ = [
    "ArrayFilesSequence",
    "ArraySequence",
    "AudioFolderSequence",
    "AudioListSequence",
    "DetectionSequence",
    "Feature",
    "ImageFolderSequence",
    "ImageListSequence",
    "KerasStreamError",
    "KerasStreamWarning",
    "Predictions",
    "Preprocessor",
    "SegmentationSequence",
    "StreamSequence",
    "TFRecordLayer",
    "TFRecordSequence",
    "TFRecordWriter",
    "TableSequence",
    "TextFolderSequence",
    "TokenSequence",
    "VideoFolderSequence",
    "VideoListSequence",
    "VolumeSequence",
    "WebDatasetSequence",
    "WindowSequence",
    "ZipSequence",
    "augment",
    "by_word",
    "caches",
    "callbacks",
    "concat",
    "layers",
    "load_audio",
    "load_image",
    "load_preprocessor",
    "load_video",
    "load_volume",
    "mix",
    "pack",
    "predict",
    "write_tfrecords",
]

# Workers import this package too, so whatever needs Keras is loaded on first use.
_SUBMODULES = {"caches", "callbacks", "augment", "layers"}
_HOMES = {
    "ArrayFilesSequence": "sequences.arrays",
    "ArraySequence": "sequences.arrays",
    "AudioFolderSequence": "sequences.audio",
    "AudioListSequence": "sequences.audio",
    "Feature": "formats.tfrecord.feature",
    "ImageFolderSequence": "sequences.images",
    "ImageListSequence": "sequences.images",
    "Predictions": "sequences.predictions",
    "Preprocessor": "serving.preprocessor",
    "SegmentationSequence": "sequences.images",
    "StreamSequence": "sequences.stream",
    "TFRecordLayer": "layers",
    "TFRecordSequence": "sequences.records",
    "TFRecordWriter": "formats.tfrecord.writer",
    "TableSequence": "sequences.tables",
    "WebDatasetSequence": "sequences.tables",
    "DetectionSequence": "sequences.boxes",
    "TextFolderSequence": "sequences.text",
    "TokenSequence": "sequences.text",
    "VideoFolderSequence": "sequences.video",
    "VideoListSequence": "sequences.video",
    "VolumeSequence": "sequences.volumes",
    "WindowSequence": "sequences.series",
    "ZipSequence": "sequences.zipped",
    "by_word": "sequences.words",
    "concat": "sequences.joined",
    "load_audio": "media.loading",
    "load_image": "media.loading",
    "load_preprocessor": "serving.preprocessor",
    "load_video": "media.loading",
    "load_volume": "sources.volumes.loading",
    "mix": "sequences.joined",
    "pack": "packing",
    "predict": "sequences.predict",
    "write_tfrecords": "formats.tfrecord.writer",
}


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


register_with_keras()
