"""A stated or estimated length is not the truth."""

import io
import shutil
import subprocess

import av
import numpy as np
import pytest
import soundfile

import keras_stream as ks
from keras_stream.media.audio import clips, framed
from tests.support.mutations import mutations, ours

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


@pytest.mark.parametrize("start", [b"", bytes(5000), b"abcd\0\1\0\0", b"abcd\xff\xff\xff\0"])
@pytest.mark.parametrize("kind", ["WAV", "AIFF", "CAF", "W64", "RF64", "AU"])
def test_sound_after_the_stated_end_is_not_lost(read, kind, start):
    with pytest.raises(ValueError, match=r"header states 2,00\d bytes.*more follow.*on_error"):
        read(encoded(kind, samples=SOUND[:1000]) + start + WAV[44:4044])


@pytest.mark.parametrize(
    "trailer", [bytes(5000), bytes(99) + b"APETAGEX" + b"\xd0" * 99, b"LIST\xff\0\0\0" + b"x" * 99]
)
def test_what_follows_the_sound_and_is_known_is_left_out(read, trailer):
    np.testing.assert_array_equal(read(WAV + trailer), read(WAV))


def test_a_wav_over_4_gb_whose_size_wrapped_around(tmp_path):
    with open(tmp_path / "a.wav", "wb") as file:
        file.write(patched(WAV, 40, 2000))
        file.truncate(44 + 2000 + (1 << 32))
    with open(tmp_path / "a.wav", "rb") as file:
        assert clips.open_clip(file).frames == 1000 + (1 << 31)


def test_wavs_of_several_depths_end_to_end(read):
    odd = encoded("WAV", "PCM_U8", SOUND[:999])
    np.testing.assert_array_equal(read(WAV + odd + WAV24), np.r_[read(WAV), read(odd), read(WAV24)])
    with pytest.raises(ValueError, match="more than 10,000 streams"):
        read(encoded("WAV", samples=SOUND[:20]) * 10_001)


def test_long_flacs_end_to_end(read, monkeypatch):
    monkeypatch.setattr(framed, "_MOST_SEARCHED", 0)
    one, other = encoded("FLAC", samples=NOISE[:RATE]), encoded("FLAC")
    np.testing.assert_array_equal(read(one + other), np.r_[read(one), read(other)])


@pytest.mark.parametrize("dtype", ["float32", "int16"])
def test_all_depths_and_signs_have_one_scale(read, dtype):
    kinds = [("WAV", name) for name in ("PCM_U8", "PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")]
    for kind in [
        *kinds,
        ("AIFF", "PCM_S8"),
        ("AIFF", "PCM_U8"),
        ("FLAC", "PCM_24"),
        ("AU", "ULAW"),
    ]:
        found = read(encoded(*kind, NOISE[:500]), dtype=dtype) / (32768 if dtype == "int16" else 1)
        np.testing.assert_allclose(found, NOISE[:500], atol=0.01, err_msg=str(kind))


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("options", [{}, {"dtype": "int16"}, {"sampling_rate": 8000}])
def test_a_sample_that_is_no_number_is_a_bad_one(read, value, options):
    with pytest.raises(ValueError, match=r"NaN or infinite.*on_error"):
        read(encoded("WAV", "FLOAT", np.r_[NOISE[:500], value, NOISE[:500]]), **options)


@pytest.mark.parametrize(
    ("container", "codec", "name"),
    [
        ("oga", "flac", "FLAC inside Ogg"),
        ("wv", "wavpack", "WavPack"),
        ("ac3", "ac3", "AC-3"),
        ("wav", "adpcm_yamaha", "WAV with a rare compression"),
    ],
)
def test_a_format_that_is_not_read_is_named(read, container, codec, name):
    with av.open(file := io.BytesIO(), "w", format=container) as output:
        stream = output.add_stream(codec, RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(NOISE[None, :9600], "flt", "mono")
        frame.sample_rate, frame.pts = RATE, 0
        output.mux([*stream.encode(frame), *stream.encode()])
    for content in (file.getvalue(), tag(50) + file.getvalue()):
        with pytest.raises(ValueError, match=f"{name}, which is not read"):
            read(content)


SHORT = NOISE[:3000]
TO_MUTATE = {
    "chunks": [encoded(kind, samples=SHORT[:60]) for kind in ("AIFF", "CAF", "W64", "RF64")],
    "joined": [
        encoded("WAV", samples=SHORT[:30]) + b"LIST\2\0\0\0ab" + patched(WAV[:144], 40, 100)
    ],
    "headers": [encoded(kind, samples=SHORT[:60]) for kind in ("AU", "NIST", "VOC")],
    "FLAC": [encoded("FLAC", samples=SHORT[:200]), encoded("FLAC", samples=SHORT[:60]) * 2],
    "Ogg": [encoded("OGG", samples=SHORT), encoded("OGG", "OPUS", SHORT) * 2],
    "MP3": [mp3 := encoded("MP3", samples=SHORT), tag(20) + without_length_frame(mp3) + tag(9)],
}


@pytest.mark.parametrize("kind", TO_MUTATE)
def test_mutated_files_give_their_length_or_our_error(kind):
    def length(content):
        clip = clips.open_clip(io.BytesIO(content))
        samples = clips.decode(clip, clips.AudioOptions(), None, lambda peak: None)
        assert samples.shape == (clip.frames, clip.channels) and np.isfinite(samples).all(), content
        return clip.frames

    lengths = [ours(length, content) for content in mutations(TO_MUTATE[kind], 300)]
    assert all(lengths[: len(TO_MUTATE[kind])]) and None in lengths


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
    for name in ("a.wav", "b.wma", "c.unknown"):
        (tmp_path / "jazz" / name).write_bytes(WAV if name != "c.unknown" else MP3)
    with pytest.raises(ValueError, match=r"b\.wma.*on_error"):
        ks.AudioFolderSequence(tmp_path)
    (tmp_path / "jazz/b.wma").unlink()
    with pytest.warns(ks.KerasStreamWarning, match=r"for copies.*a\.au"):
        assert ks.AudioFolderSequence(tmp_path).num_samples == 2


@pytest.mark.parametrize("kind", ["flac", "ogg"])
def test_long_joined_files_whose_ends_fit_each_other(monkeypatch, kind):
    def part(repeats, loudness=1):
        samples = np.tile(NOISE[:RATE] * loudness, repeats)[None]
        with av.open(file := io.BytesIO(), "w", kind, {"fflags": "bitexact"}) as container:
            stream = container.add_stream("flac" if kind == "flac" else "libopus", RATE)
            stream.layout = "mono"
            frame = av.AudioFrame.from_ndarray(samples, "flt", "mono")
            frame.rate = RATE
            container.mux([*stream.encode(frame), *stream.encode()])
        return file.getvalue()

    def frames(content):
        return clips.open_clip(io.BytesIO(content)).frames

    for name, size in {"_MOST_SEARCHED": 0, "_END_BYTES": 1 << 15}.items():
        monkeypatch.setattr(framed, name, size)
    long, quiet, short = part(12), part(12, 0.001), part(1)
    for parts in [long] * 2, [long] * 7, [long, quiet], [quiet, long], [short, long, short]:
        assert frames(b"".join(parts)) == sum(map(frames, parts))
    verdicts, probe = [], framed._is_one_stream
    monkeypatch.setattr(framed, "_is_one_stream", lambda *given: verdicts.append(probe(*given)))
    assert (frames(long), verdicts) == (12 * RATE, [True])
