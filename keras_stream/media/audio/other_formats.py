"""Names the formats of sound that we do not read, so that none is called damaged."""

import re

from keras_stream.errors import DataError

HEAD_BYTES = 1024
_WAV_CODING = rb"RIFF....WAVE.*?fmt ...\0"
_NAMES = {
    rb"ADIF": "AAC in ADIF",
    rb"\x30\x26\xb2\x75": "WMA",
    rb"#!AMR": "AMR",
    rb"\x02?#!SILK": "SILK",
    rb"MAC ": "Monkey's Audio",
    rb"wvpk": "WavPack",
    rb"TTA1": "True Audio",
    rb"MPCK|MP\+": "Musepack",
    rb"\x0b\x77": "AC-3",
    rb"\x7f\xfe\x80\x01": "DTS",
    rb"DSD |FRM8": "DSD",
    rb"\.RMF|\.ra\xfd": "RealAudio",
    rb"MThd": "MIDI",
    rb"ajkg|NIST_1A.*?shorten": "compressed with Shorten",
    rb"RIFF....AVI |FLV\x01|\0\0\x01\xba|OggS.{24,300}?\x80theora": "a video",
    rb"OggS.{24}\x7fFLAC": "FLAC inside Ogg",
    rb"OggS.{24}Speex": "Speex",
    rb"caff.{4}desc.{16}(aac|opus|flac|\.mp3|ilbc)": "a CAF with a compression other than ALAC",
    # All but PCM, floats, A-law, mu-law, GSM, MPEG, three kinds of ADPCM, and the open-ended code.
    _WAV_CODING + rb"(?![\x01-\x03\x06\x07\x11\x31\x38\x40\x50\x55]\0|\xfe\xff)..": (
        "a WAV with a rare compression"
    ),
}


def check_is_no_other_format(head: bytes) -> None:
    for start, name in _NAMES.items():
        if re.match(start, head, re.DOTALL):
            raise DataError(
                f"the file is {name}, which is not read as audio. Convert it to FLAC or plain WAV, "
                "as `ffmpeg -i FILE out.flac` does."
            ) from None
