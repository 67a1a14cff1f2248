"""Which files are videos."""

from keras_stream.media.video.cuts import sniff
from keras_stream.storage.odd_files import FileKind

VIDEO_FILES = FileKind(
    "video",
    extensions=(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".wmv", ".flv"),
    unsupported=(".yuv", ".rm", ".rmvb", ".m3u8", ".mjpeg", ".mjpg", ".nut", ".swf", ".wtv"),
    rare=(
        *(".ts", ".mts", ".m2ts", ".3gp", ".3g2", ".ogv", ".asf", ".vob", ".f4v", ".mxf", ".dv"),
        *(".h264", ".264", ".h265", ".265", ".hevc", ".m1v", ".m2v", ".ivf", ".y4m"),
        *(".gif", ".apng"),
    ),
    recognise=sniff,
)
