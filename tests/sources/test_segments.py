"""Segments of recordings, against whole decodes by soundfile and FFmpeg."""

import io
import json
import sys
import tarfile
import zipfile

import av
import keras
import numpy as np
import pytest
import soundfile
import soxr

import keras_stream as ks
from keras_stream.media import segments
from keras_stream.media.audio.containers import Span
from keras_stream.media.video.frames import Video
from tests.support import web_server
from tests.support.clips import all_frames, all_samples, write_sound, write_video

RATE = 16000
TIMES = [(0, 1), (0.01, 0.5), (3.3, 5.1), (4.777, 5.5), (5.2, 6)]
BY_FFMPEG = {
    "a.opus": (48000, "libopus", {}),
    "cbr.mp3": (44100, "libmp3lame", {}),
    "bare.mp3": (16000, "libmp3lame", {"muxing": {"write_xing": "0"}, "b": "64k"}),
    "a.m4a": (44100, "aac", {"aac_pns": "0"}),
    "alac.m4a": (16000, "alac", {}),
    "a.aac": (16000, "aac", {"aac_pns": "0"}),
    "a.webm": (48000, "libopus", {}),
    "flac.mka": (16000, "flac", {}),
}


@pytest.fixture(autouse=True)
def every_file_is_long(monkeypatch):
    monkeypatch.setattr(segments, "_LONG_FOR_SEGMENTS", 0)


def sound(seconds=6, rate=RATE):
    times = np.arange(seconds * rate)[:, None] / rate
    noise = np.random.default_rng(0).normal(0, 0.05, times.shape) * (np.sin(3 * times) > 0)
    return (0.3 * np.sin(1500 * times**1.1) + noise).astype(np.float32)


def recording(path, seconds=6, repeats=1):
    if path.name not in BY_FFMPEG:
        soundfile.write(path, np.tile(sound(seconds), (repeats, 1)), RATE)
        return RATE
    rate, codec, options = BY_FFMPEG[path.name]
    write_sound(path, sound(seconds, rate), rate, codec, repeats, **options)
    return rate


def from_rows(folder, rows, kind=None, **options):
    lines = [f"{name},{start},{end},{'ab'[at % 2]}\n" for at, (name, start, end) in enumerate(rows)]
    table = folder / f"{len(list(folder.glob('*.csv')))}.csv"
    table.write_text("".join(["file,from,to,label\n", *lines]))
    options = {"workers": 0, "shuffle": False, "batch_size": None, **options}
    kind = kind or ks.AudioListSequence
    return kind.from_table(table, "file", "label", start="from", end="to", **options)


@pytest.fixture
def talks(tmp_path):
    for number in range(5):
        soundfile.write(tmp_path / f"{number}.wav", np.roll(sound(), 999 * number), RATE)
    return [(f"{number}.wav", at, at + 0.25 + at / 8) for number in range(5) for at in range(4)]


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.ogg", "vbr.mp3", *BY_FFMPEG])
def test_a_segment_is_that_slice_of_the_whole(tmp_path, capfd, name):
    rate = recording(path := tmp_path / name)
    is_ffmpegs = path.suffix in (".m4a", ".aac", ".webm", ".mka")
    whole = all_samples(path) if is_ffmpegs else soundfile.read(path, always_2d=True)[0]
    np.testing.assert_allclose(ks.load_audio(path), whole, atol=1e-6)
    capfd.readouterr()
    seq = from_rows(tmp_path, [(name, *times) for times in TIMES])
    slower = seq.with_options(sampling_rate=11025)
    resampled = soxr.resample(whole.astype(np.float32), rate, 11025)
    for at, (start, end) in enumerate(TIMES):
        expected = whole[round(start * rate) : round(end * rate)]
        np.testing.assert_allclose(seq[at][0], expected, atol=1e-6)
        np.testing.assert_array_equal(ks.load_audio(path, start=start, end=end), seq[at][0])
        expected = resampled[round(start * 11025) : round(end * 11025)]
        np.testing.assert_allclose(slower[at][0], expected, atol=1e-4)
    assert not capfd.readouterr().err
    rest = ks.load_audio(path.read_bytes(), start=5)
    np.testing.assert_allclose(rest, whole[5 * rate :], atol=1e-6)


@pytest.mark.parametrize("name", ["a.flac", "a.ogg", "cbr.mp3"])
def test_a_segment_may_span_joined_files(tmp_path, name):
    rate = recording(path := tmp_path / name, seconds=2)
    path.write_bytes(path.read_bytes() * 2)
    expected = ks.load_audio(path)[rate : 3 * rate]
    np.testing.assert_allclose(ks.load_audio(path, start=1, end=3), expected, atol=1e-6)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.opus", "cbr.mp3", "a.m4a", "a.webm"])
def test_only_the_segment_is_read(tmp_path, monkeypatch, name):
    rate = recording(path := tmp_path / name, seconds=2, repeats=150)
    seq, sizes, at = from_rows(tmp_path, [(name, 250, 252)]), [], Span.at

    def counted(span, offset, size):
        content = at(span, offset, size)
        sizes.append(0 if isinstance(span._file, io.BytesIO) else len(content))
        return content

    monkeypatch.setattr(Span, "at", counted)
    assert len(seq[0][0]) == 2 * rate
    assert 0 < sum(sizes) < path.stat().st_size / 10


def test_windows_stay_in_the_segment_and_lengths_leave_out_padding(tmp_path):
    ramp = np.arange(30000, dtype=np.int16)
    soundfile.write(tmp_path / "a.wav", ramp, 10000)
    rows = [("a.wav", 1, 1.2), ("a.wav", 2, 2.05)]
    options = {"output_sequence_length": 1000, "dtype": "int16", "pad_value": -1, "seed": 0}
    seq = from_rows(tmp_path, rows, random_window=True, lengths=True, batch_size=2, **options)
    starts = set()
    for _ in range(5):
        ((x, _),) = seq
        starts.add(int(x["audio"][0, 0, 0]))
        assert x["audio_length"].tolist() == [1000, 500]
        assert x["audio"][1, :, 0].tolist() == [*range(20000, 20500), *[-1] * 500]
    assert len(starts) > 1
    assert all(10000 <= start <= 11000 for start in starts)


def test_lengths_in_folders_and_beside_other_inputs(tmp_path, talks):
    folder = ks.AudioFolderSequence(tmp_path, labels=None, lengths=True, workers=0, verbose=False)
    assert folder[0][0]["audio_length"].tolist() == [6 * RATE] * 5
    seq = from_rows(tmp_path, talks, lengths=True, input_columns=["to"], batch_size=4, buckets=2)
    assert {name for x, _ in seq for name in x} == {"audio", "audio_length", "to"}
    lengths = sorted(length for x, _ in seq for length in x["audio_length"])
    assert lengths == sorted(round((end - start) * RATE) for _, start, end in talks)
    with pytest.raises(ValueError, match="what `lengths=True` adds"):
        from_rows(tmp_path, talks, lengths=True, input_columns={"audio_length": "to"})


def test_a_preprocessor_serves_a_segment_with_its_length(tmp_path, talks):
    seq = from_rows(tmp_path, [("0.wav", 1, 1.5)], lengths=True, output_sequence_length=RATE)
    served = seq.preprocessor()({"file": tmp_path / "0.wav", "from": 1, "to": 1.5})
    for name, value in seq[0][0].items():
        np.testing.assert_array_equal(np.squeeze(served[name]), np.squeeze(value))


def test_times_keep_their_precision_after_an_hour(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(3600 * 100, np.int16), 100)
    seq = from_rows(tmp_path, [("a.wav", 3598.123456, 3599.5)])
    assert seq._ks_loader.source.key(0).endswith("a.wav#t=3598.123456,3599.5")


@pytest.mark.parametrize(
    ("start", "end", "message"),
    [
        (2, 1, "empty or swapped.*line 2"),
        (2, 2, "empty or swapped"),
        (-1, 2, "must hold seconds.*line 2"),
        ("0:01", 2, "must hold seconds"),
        ("", 2, "is empty"),
        (1000, 2500, "milliseconds"),
    ],
)
def test_wrong_times_are_refused_at_once(tmp_path, talks, start, end, message):
    with pytest.raises(ValueError, match=message):
        from_rows(tmp_path, [("0.wav", start, end)], on_error="skip")


def test_a_segment_past_the_end_is_a_bad_sample_unless_by_rounding(tmp_path, talks):
    seq = from_rows(tmp_path, [("0.wav", 5, 6.05), ("0.wav", 5, 6.5), ("0.wav", 6, 6.05)])
    assert len(seq[0][0]) == RATE
    for index in (1, 2):
        with pytest.raises(ValueError, match=r"0\.wav#t=.*past the end.*lasts 6\.000 s"):
            seq[index]
    for times, message in [((2, 1), "after `start`"), (("1", 2), "seconds"), ((0, 900), "millis")]:
        with pytest.raises(ValueError, match=message):
            ks.load_audio(tmp_path / "0.wav", start=times[0], end=times[1])
    with pytest.raises(ValueError, match="for audio and video"):
        from_rows(tmp_path, talks, ks.ImageListSequence)


def test_a_split_keeps_a_recording_on_one_side(tmp_path, talks):
    seq = from_rows(tmp_path, talks, batch_size=4)
    joined = ks.concat([from_rows(tmp_path, talks[at::2], batch_size=4) for at in (0, 1)])
    for train, validation in (seq.split(0.2), joined.split(0.2), *seq.folds(5)):
        assert validation.num_samples == 4
        assert not set(train.file_paths) & set(validation.file_paths)
    with pytest.raises(ValueError, match="To divide a recording"):
        from_rows(tmp_path, talks[:4]).split(0.5)
    assert from_rows(tmp_path, talks[:4]).split(0.5, groups="from")[1].num_samples == 2


def test_fit_predict_like_and_the_check_for_overlap(tmp_path, talks):
    options = {"output_sequence_length": 100, "batch_size": 4}
    seq = from_rows(tmp_path, talks, **options | {"workers": 1})
    model = keras.Sequential([keras.Input((100, 1)), keras.layers.Flatten(), keras.layers.Dense(1)])
    model.compile(loss="mse")
    later = from_rows(tmp_path, [("0.wav", 3.62, 5), ("1.wav", 5, 6)], **options)
    model.fit(seq, validation_data=later, verbose=0)
    leaking = from_rows(tmp_path, [("0.wav", 3.1, 5), ("1.wav", 5, 6)], **options)
    with pytest.raises(ValueError, match=r"1 of the 2 validation samples.*#t=3\.1,5"):
        model.fit(seq, validation_data=leaking, verbose=0)
    (tmp_path / "test.txt").write_text("file,from,to\n0.wav,1,2\n0.wav,2,3.5\n")
    keys = ks.predict(model, seq.like(tmp_path / "test.txt"), verbose=0).keys
    assert [key.rpartition("0.wav")[2] for key in keys] == ["#t=1,2", "#t=2,3.5"]


def test_the_cache_hosts_and_resume_tell_segments_apart(tmp_path, talks):
    options = {"cache": tmp_path / "cache", "lengths": True}
    for rows in (talks, talks, [(name, start + 1, end + 1) for name, start, end in talks]):
        seq = from_rows(tmp_path, rows, **options)
        for (x, _), (name, start, end) in zip(seq, rows, strict=True):
            expected = ks.load_audio(tmp_path / name, start=start, end=end)
            np.testing.assert_array_equal(x["audio"], expected)
    with pytest.raises(ValueError, match="data has changed"):
        from_rows(tmp_path, talks, **options).set_state(seq.get_state())
    shares = [from_rows(tmp_path, talks, num_shards=2, shard_index=at, seed=0) for at in (0, 1)]
    assert len({x.tobytes() for share in shares for x, _ in share}) == len(talks)


def test_archives_pack_and_preview(tmp_path, talks):
    recording(tmp_path / "a.m4a")
    with zipfile.ZipFile(tmp_path / "all.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(tmp_path / "a.m4a", "a.m4a")
    rows = [("a.m4a", 1, 2), ("a.m4a", 4, 5)]
    seq = from_rows(tmp_path, rows, directory=tmp_path / "all.zip", batch_size=2)
    expected = [ks.load_audio(tmp_path / name, start=start, end=end) for name, start, end in rows]
    np.testing.assert_array_equal(seq[0][0], expected)
    ks.pack(seq, tmp_path / "shards", verbose=False)
    packed = ks.TFRecordSequence(tmp_path / "shards", x="x", workers=0, verbose=False)
    assert {x.tobytes() for x in packed[0][0]} == {x.tobytes() for x in expected}
    seq.preview(tmp_path / "preview.png")
    assert (tmp_path / "preview.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("name", ["a.wav", "cbr.mp3", "a.m4a"])
def test_a_server_sends_little_more_than_the_segment(tmp_path, name):
    recording(path := tmp_path / name, seconds=2, repeats=150)
    with web_server.running() as server:
        server.files[name] = path.read_bytes()
        seq = from_rows(tmp_path, [(name, 250, 252)], directory=server.url)
        server.sent = 0
        np.testing.assert_array_equal(seq[0][0], ks.load_audio(path, start=250, end=252))
        assert 0 < server.sent < path.stat().st_size / 5


def film_with_sound(path):
    with av.open(str(path), "w") as container:
        pictures = container.add_stream("libx264", 10, width=32, height=32)
        stream = container.add_stream("aac", RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(sound(1).T.copy(), "fltp", "mono")
        frame.sample_rate, frame.pts = RATE, 0
        for _ in range(10):
            container.mux(pictures.encode(av.VideoFrame(32, 32, "yuv420p")))
        container.mux([*pictures.encode(), *stream.encode(frame), *stream.encode()])


@pytest.mark.parametrize("name", ["a.m4a", "a.webm", "a.mp4"])
def test_ffmpegs_formats_in_folders_tables_and_shards(tmp_path, name):
    (folder := tmp_path / "sounds/talk").mkdir(parents=True)
    is_film = name == "a.mp4"
    film_with_sound(folder / name) if is_film else recording(folder / name, seconds=1)
    (tmp_path / "ids.csv").write_text("id,label\na,talk\n")
    with tarfile.open(tmp_path / "shard.tar", "w") as shard:
        shard.add(folder / name, name)
        shard.add(tmp_path / "ids.csv", "a.txt")
    options = {"workers": 0, "verbose": False, **({"sampling_rate": RATE} if is_film else {})}
    for x in (
        ks.AudioFolderSequence(folder.parent, **options)[0][0],
        ks.AudioListSequence.from_table(tmp_path / "ids.csv", "id", None, folder, **options)[0][0],
        ks.WebDatasetSequence(tmp_path / "shard.tar", x=name[2:], **options)[0][0],
    ):
        np.testing.assert_allclose(x[0], all_samples(folder / name), atol=1e-6)


def test_what_ffmpeg_cannot_give_is_named(tmp_path, monkeypatch):
    recording(path := tmp_path / "a.m4a", seconds=1)
    with pytest.raises(ValueError, match="cut short"):
        ks.load_audio(path.read_bytes()[:3000])
    with pytest.raises(ValueError, match="has no sound"):
        ks.load_audio(write_video(tmp_path / "silent.mp4", 2))
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(ImportError, match=r"M4A.*\[video\]"):
        ks.AudioListSequence([path], on_error="skip")


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_a_segment_of_a_video_has_its_frames(tmp_path, name):
    whole = all_frames(path := write_video(tmp_path / name, 60, g=10))
    rows = [(name, 0, 0.8), (name, 2.3, 3.1), (name, 5.15, 6.05), (name, 1.02, 1.07)]
    seq = from_rows(tmp_path, rows, ks.VideoListSequence, frames=8, image_size=None)
    for at, numbers in enumerate([range(8), range(23, 31), range(52, 60), [10] * 8]):
        np.testing.assert_array_equal(seq[at][0], whole[numbers])
    window = ks.load_video(path, start=2.3, end=3.1, frames=5, fps=5, image_size=None)
    np.testing.assert_array_equal(window, whole[[23, 25, 27, 29, 30]])
    with pytest.raises(ValueError, match="past the end"):
        ks.load_video(path, start=5, end=7)
    with pytest.raises(ValueError, match="milliseconds"):
        from_rows(tmp_path, [(name, 1000, 2000)], ks.VideoListSequence)


def test_only_the_segment_of_a_video_is_read(tmp_path, monkeypatch):
    write_video(tmp_path / "a.mp4", 300, g=10)
    seq = from_rows(tmp_path, [("a.mp4", 20.5, 22.5)], ks.VideoListSequence)
    read, packets = [], Video._packets
    monkeypatch.setattr(Video, "_packets", lambda own: (read.append(0) or p for p in packets(own)))
    seq[0]
    assert 0 < len(read) <= 40


@pytest.mark.parametrize(
    "options",
    [{}, {"shorter_side": 20, "data_format": "channels_first", "fps": 5, "random_window": True}],
)
def test_load_video_gives_what_validation_gets(tmp_path, options):
    path = write_video(tmp_path / "a.mp4")
    seq = ks.VideoListSequence([path], frames=4, workers=0, **options)
    stored = json.loads(json.dumps(seq.decode_options))
    for file in (path, path.read_bytes()):
        np.testing.assert_array_equal(ks.load_video(file, **stored), seq.ordered()[0][0][0])


def test_groups_and_order_keep_a_recording_on_one_side_too(tmp_path, talks):
    seq = from_rows(tmp_path, talks, batch_size=4)
    speakers = np.array(list("aabbbbccddddeeffgggg"))
    by_speaker = [seq.split(0.3, groups=speakers), *seq.folds(4, groups=speakers)]
    for train, validation in (*by_speaker, seq.split(0.25, shuffle=False)):
        assert train.num_samples + validation.num_samples == 20
        assert not set(train.file_paths) & set(validation.file_paths)
    assert validation.num_samples == 4
    for _, validation in by_speaker:  # Speaker b is in both.
        assert len({path[-5:] in ("0.wav", "1.wav") for path in validation.file_paths}) == 1
    with pytest.raises(ValueError, match="4 groups share recordings"):
        seq.split(0.3, groups="from")
    with pytest.raises(ValueError, match="Sort it by recording"):
        from_rows(tmp_path, talks[::2] + talks[1::2]).split(0.3, shuffle=False)
    assert from_rows(tmp_path, talks[:4]).split(0.25, shuffle=False)[1].num_samples == 1


@pytest.mark.parametrize("name", ["a.m4a", "a.webm", "cbr.mp3"])
def test_opening_a_folder_does_not_go_through_long_files(tmp_path, monkeypatch, name):
    monkeypatch.setattr(segments, "_LONG_FILE", 0)
    (folder := tmp_path / "talks").mkdir()
    rate = recording(folder / name)
    with monkeypatch.context() as patch:
        patch.delattr("keras_stream.media.audio.packets.Packets._scanned")
        patch.delattr("keras_stream.media.audio.mpeg.IndexedMpeg._index")
        seq = ks.AudioFolderSequence(folder, labels=None, output_sequence_length=99, workers=0)
    assert seq.decode_options["sampling_rate"] == rate
    assert seq[0][0].shape == (1, 99, 1)


def test_segments_of_a_small_mp3_print_nothing(tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(segments, "_LONG_FOR_SEGMENTS", 1 << 20)
    write_sound(path := tmp_path / "a.mp3", sound(9), RATE, "libmp3lame")
    whole = ks.load_audio(path)
    for start in np.arange(4, 8, 0.25):
        for file in (path, path.read_bytes()):
            part = ks.load_audio(file, start=start, end=start + 0.5)
            np.testing.assert_allclose(part, whole[int(start * RATE) :][: RATE // 2], atol=1e-5)
    assert not capfd.readouterr().err


def test_times_may_have_hours_minutes_and_seconds(tmp_path, talks):
    seq = from_rows(tmp_path, [("0.wav", "0:00:01.5", '"00:00:02,250"')], batch_size=1)
    expected = soundfile.read(tmp_path / "0.wav", dtype="float32")[0][24000:36000]
    request = {"file": tmp_path / "0.wav", "from": "00:00:01.500", "to": 2.25}
    for x in (seq[0][0], seq.preprocessor()(request)):
        np.testing.assert_array_equal(x[0, :, 0], expected)
    assert segments.seconds_in("1:02:03.5") == 3723.5
