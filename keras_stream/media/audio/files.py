"""Which files are audio."""

from keras_stream.media.audio.clips import sniff
from keras_stream.storage.listing import FileKind

AUDIO_FILES = FileKind(
    "audio file",
    extensions=(".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff"),
    unsupported=(
        *(".m4a", ".m4b", ".aac", ".wma", ".amr", ".awb", ".ape", ".wv", ".webm", ".weba", ".mp4"),
        *(".mka", ".ac3", ".eac3", ".dts", ".3gp", ".3ga", ".ra", ".spx", ".tta", ".shn", ".mpc"),
        *(".dsf", ".dff", ".gsm", ".vox", ".pcm", ".raw", ".mid", ".midi", ".wv1", ".wv2"),
        *(".voc", ".sf", ".8svx"),
    ),
    rare=(
        *(".au", ".snd", ".aifc", ".caf", ".w64", ".rf64", ".bwf", ".sph", ".nist", ".mp2"),
        ".mpga",
    ),
    recognise=sniff,
)
