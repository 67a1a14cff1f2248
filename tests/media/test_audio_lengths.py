"""A stated or estimated length is not the truth."""

import io
import shutil
import subprocess

import numpy as np
import pytest
import soundfile

import keras_stream as ks

RATE = 48000
NOISE = np.random.default_rng(0).uniform(-0.3, 0.3, 3 * RATE).astype(np.float32)
# Loud and quiet parts, so that frames differ in size.
SOUND = NOISE * np.repeat([1, 0.001, 0, 0.5, 0.01, 1], RATE // 2).astype(np.float32)


def encoded(format, subtype=None, samples=SOUND, rate=RATE, **options):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format, **options)
    return file.getvalue()


@pytest.fixture
def read(tmp_path):
    def read_clips(content, count=1, **options):
        (tmp_path / "a").write_bytes(content)
        paths = [tmp_path / "a"] * count
        options = {"batch_size": count, "seed": 0, "workers": 0, "shuffle": False, **options}
        return ks.AudioListSequence(paths, **options)[0][0][..., 0].squeeze()

    return read_clips


def patched(data, at, value, order="little"):
    return data[:at] + value.to_bytes(4, order) + data[at + 4 :]


def tag(size):
    return b"ID3\3\0\0" + bytes([0, size >> 14, size >> 7 & 127, size & 127]) + bytes(size)


def without_length_frame(mp3):
    kilobits = [0, 32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320]
    return mp3[144000 * kilobits[mp3[2] >> 4] // RATE :]


MP3 = encoded("MP3", bitrate_mode="VARIABLE", compression_level=0.2)
WAV, WAV24 = encoded("WAV"), encoded("WAV", "PCM_24")


@pytest.mark.parametrize("whole", [WAV, WAV24], ids=["16", "24"])
@pytest.mark.parametrize(
    "change",
    [
        lambda data: patched(data, 40, len(data)),
        lambda data: patched(data, 40, len(data) - 42),
        lambda data: patched(patched(data, 40, len(data)), 4, len(data) + 36),
        lambda data: patched(patched(data, 40, 0), 4, 36),
        lambda data: patched(patched(data, 40, 2**32 - 1), 4, 2**32 - 1),
        lambda data: data[:36] + b"JUNK" + (9000).to_bytes(4, "little") + bytes(9000) + data[36:],
        lambda data: data + b"LIST" + (100).to_bytes(4, "little") + b"x" * 100,
        lambda data: tag(300) + data + tag(300),
    ],
)
def test_a_wav_whose_header_is_off(read, whole, change):
    np.testing.assert_array_equal(read(change(whole)), read(whole))


def test_audio_after_the_stated_end_is_pointed_out(read):
    with pytest.warns(ks.KerasStreamWarning, match="states 2,000 bytes of audio, and 286,000 more"):
        assert len(read(patched(WAV, 40, 2000))) == 1000


@pytest.mark.parametrize("stated", [0, 1000])
def test_a_flac_of_unknown_or_wrong_length(read, stated):
    whole = encoded("FLAC")
    np.testing.assert_array_equal(read(patched(whole, 22, stated, "big")), read(whole))
    with pytest.raises(ks.KerasStreamError, match="truncated"):
        read(patched(whole, 22, stated, "big")[:-5000])


@pytest.mark.parametrize("kind", [("OGG", "VORBIS"), ("OGG", "OPUS"), ("FLAC", None)])
def test_streams_end_to_end(read, kind):
    one, other = encoded(*kind), encoded(*kind, NOISE[:RATE])
    np.testing.assert_array_equal(read(one + other + one), np.r_[read(one), read(other), read(one)])
    with pytest.raises(ks.KerasStreamError, match="rates and channels differ"):
        read(one + encoded(*kind, rate=16000))
    with pytest.raises(ks.KerasStreamError, match="truncated"):
        read(one[:-500] + other)


def test_an_ogg_that_stops_between_pages_is_pointed_out(read):
    whole = encoded("OGG")
    with pytest.warns(ks.KerasStreamWarning, match="not marked as the last"):
        assert len(read(whole[: whole.rindex(b"OggS")])) < len(SOUND)


def test_mp3_without_a_length_frame_or_with_tags(read):
    whole, bare = read(MP3), without_length_frame(MP3)
    np.testing.assert_array_equal(read(tag(200_000) + MP3 + b"TAG" + bytes(125)), whole)
    for content in (
        bare,
        tag(200_000) + bare,
        tag(10) + bytes(99) + bare + b"APETAGEX" + bytes(99),
    ):
        # Only the length frame tells what to drop of the encoder's and the decoder's delay.
        np.testing.assert_allclose(read(content)[1105:][: len(whole)], whole, atol=1e-6)
    assert abs(len(read(MP3 + tag(500) + MP3)) - 2 * len(whole)) < 4 * 1152
    with pytest.raises(ks.KerasStreamError, match="truncated"):
        read(bare[:-50])
    with pytest.warns(ks.KerasStreamWarning, match="in its middle are no audio"):
        read(bare + b"junk" * 9 + bare)


CODECS = {
    "MP3": MP3,
    "bare MP3": without_length_frame(MP3),
    "thin MP3": encoded("MP3", bitrate_mode="CONSTANT", compression_level=0.9),
    "slow MP3": encoded("MP3", rate=22050, bitrate_mode="CONSTANT", compression_level=0.99),
    "Vorbis": encoded("OGG", samples=SOUND[: 5 * RATE // 2]),
    "chained Vorbis": encoded("OGG", samples=NOISE[:9000]) * 3,
    "Opus": encoded("OGG", "OPUS", rate=16000, compression_level=0.99),
    "FLAC": patched(encoded("FLAC"), 22, 0, "big"),
    "ALAC": encoded("CAF", "ALAC_16"),
    **{name: encoded("WAV", name) for name in ("GSM610", "G721_32", "IMA_ADPCM", "MS_ADPCM")},
}


@pytest.mark.parametrize("codec", CODECS)
def test_a_window_is_that_part_of_the_whole(read, codec):
    options = {"output_sequence_length": 300, "random_window": True, "count": 40}
    decoded = encoded("WAV", "FLOAT", read(CODECS[codec]))
    np.testing.assert_allclose(read(CODECS[codec], **options), read(decoded, **options), atol=1e-4)


@pytest.mark.skipif(not shutil.which("ffmpeg"), reason="FFmpeg is not installed")
@pytest.mark.parametrize(
    "output",
    ["wav", "wav -c:a pcm_s24le", "wav -c:a libmp3lame", "flac", "mp3 -q:a 2", "mp2", "au", "ogg"],
)
def test_what_ffmpeg_writes_to_a_pipe(read, output):
    def convert(content, arguments):
        command = ["ffmpeg", "-v", "error", "-i", "-", "-f", *arguments.split(), "-"]
        return subprocess.run(command, input=content, capture_output=True, check=True).stdout

    content = convert(WAV, output)
    expected = np.frombuffer(convert(content, "f32le"), np.float32)
    np.testing.assert_allclose(read(content), expected, atol=1e-4)


def test_rare_formats_are_read_or_mentioned(tmp_path):
    (tmp_path / "jazz").mkdir()
    soundfile.write(tmp_path / "jazz/a.au", SOUND, RATE)
    assert ks.AudioFolderSequence(tmp_path, workers=0)[0][0].shape == (1, len(SOUND), 1)
    for name in ("a.wav", "b.m4a", "c.unknown"):
        (tmp_path / "jazz" / name).write_bytes(WAV if name != "c.unknown" else MP3)
    with pytest.warns(ks.KerasStreamWarning, match="Left out 3 files"):
        assert ks.AudioFolderSequence(tmp_path).num_samples == 1
