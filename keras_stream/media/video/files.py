"""Which files are videos."""

from keras_stream.media.video.cuts import sniff
from keras_stream.storage.listing import FileKind

VIDEO_FILES = FileKind(
    "video",
    extensions=(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv", ".flv"),
    unsupported=(".h264", ".h265", ".hevc", ".yuv", ".y4m", ".rm", ".rmvb", ".mxf", ".dv", ".m3u8"),
    rare=(".ts", ".mts", ".m2ts", ".3gp", ".ogv", ".asf", ".vob", ".gif"),
    recognise=sniff,
)
