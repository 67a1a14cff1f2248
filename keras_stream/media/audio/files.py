"""Which files are audio."""

from keras_stream.media.audio.clips import sniff
from keras_stream.storage.odd_files import FileKind

OF_VIDEOS = (".mp4", ".webm")
"""Their sound is read where audio is asked for. By their name alone, they are videos."""
AUDIO_FILES = FileKind(
    "audio file",
    extensions=(".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff"),
    unsupported=(
        *(".wma", ".amr", ".awb", ".ape", ".wv", ".ac3", ".eac3", ".dts", ".3gp", ".3ga", ".ra"),
        *(".spx", ".tta", ".shn", ".mpc"),
        *(".dsf", ".dff", ".gsm", ".vox", ".pcm", ".raw", ".mid", ".midi", ".wv1", ".wv2"),
        *(".voc", ".sf", ".8svx"),
    ),
    rare=(
        *(".au", ".snd", ".aifc", ".caf", ".w64", ".rf64", ".bwf", ".sph", ".nist", ".mp2"),
        *(".mpga", ".m4a", ".m4b", ".aac", ".weba", ".mka", *OF_VIDEOS),
    ),
    recognise=sniff,
)
