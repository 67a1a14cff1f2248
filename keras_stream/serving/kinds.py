"""Which `Inputs` serves each kind of source. A new kind adds one line here."""

from keras_stream.columns.tables.source import TableSource
from keras_stream.errors import ArgumentError
from keras_stream.patched import Patched
from keras_stream.serving.arrays import ArrayFileInputs, ArrayInputs
from keras_stream.serving.file_format import Description
from keras_stream.serving.files import AudioInputs, ImageInputs, VideoInputs
from keras_stream.serving.inputs import Inputs
from keras_stream.serving.rows import RowInputs
from keras_stream.serving.text import TextInputs
from keras_stream.serving.volumes import VolumeInputs
from keras_stream.serving.windows import WindowInputs
from keras_stream.source import Source
from keras_stream.sources.arrays.file_source import ArrayFilesSource
from keras_stream.sources.arrays.source import ArraySource
from keras_stream.sources.audio.source import AudioSource
from keras_stream.sources.boxes.source import DetectionFiles, DetectionRecords
from keras_stream.sources.images.array_targets import ArrayTargetSource
from keras_stream.sources.images.pairs import PairSource, SegmentationSource
from keras_stream.sources.images.source import ImageSource
from keras_stream.sources.records.byte_inputs import RecordBytesSource
from keras_stream.sources.records.source import RecordSource
from keras_stream.sources.series.forecasts import ForecastSource
from keras_stream.sources.series.source import WindowSource
from keras_stream.sources.text.source import TextSource
from keras_stream.sources.text.token_files import TokenSource
from keras_stream.sources.user.source import UserSource
from keras_stream.sources.video.source import VideoSource
from keras_stream.sources.volumes.source import VolumeSource

BY_SOURCE: dict[type[Source], type[Inputs]] = {
    ImageSource: ImageInputs,
    PairSource: ImageInputs,
    ArrayTargetSource: ImageInputs,
    SegmentationSource: ImageInputs,
    DetectionFiles: ImageInputs,
    DetectionRecords: ImageInputs,
    AudioSource: AudioInputs,
    VideoSource: VideoInputs,
    VolumeSource: VolumeInputs,
    TextSource: TextInputs,
    TableSource: RowInputs,
    RecordSource: RowInputs,
    ArraySource: ArrayInputs,
    ArrayFilesSource: ArrayFileInputs,
    WindowSource: WindowInputs,
    ForecastSource: WindowInputs,
}
"""By the exact class, since a subclass may make another `x`."""
BY_NAME = {inputs.kind: inputs for inputs in BY_SOURCE.values()}

_INSTEAD: dict[type, str] = {
    UserSource: "Only your own source knows how a sample is made, so call its code.",
    Patched: "A request is a whole scene, and the model takes patches. Open it with `like` of the "
    "scenes, and call `ks.predict(model, scenes, tile=...)`.",
    TokenSource: "Its samples are runs of many texts, so give a prompt to the tokenizer itself.",
    RecordBytesSource: "The model of a TFRecordLayer takes the bytes of records. For rows of "
    "values, use a TFRecordSequence.",
}


def describe_source(source: Source) -> Description:
    if (inputs := BY_SOURCE.get(type(source))) is None:
        known = (advice for kind, advice in _INSTEAD.items() if isinstance(source, kind))
        advice = next(known, "Use `like` to read more data as this is read.")
        raise ArgumentError(f"This kind of sequence has no preprocessor. {advice}")
    return {"kind": inputs.kind, **inputs.describe(source)}
