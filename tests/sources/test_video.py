"""Video, against a full decode by PyAV, and against OpenCV."""

import shutil

import av
import cv2
import numpy as np
import pytest

import keras_stream as ks
from keras_stream.media import segments
from keras_stream.media.video import frames as decoding
from tests.support.clips import all_frames, write_video
from tests.support.helpers import ORDERED, as_bytes
from tests.support.models import pooling_model
from tests.support.tables import archived

KINDS = {
    "h264.mp4": {"g": 7},
    "open_groups.mp4": {"x264-params": "open-gop=1:keyint=8:b-adapt=0:scenecut=0"},
    "fragments.mp4": {"g": 7, "muxing": {"movflags": "frag_keyframe+empty_moov"}},
    "index_first.mp4": {"g": 7, "muxing": {"movflags": "faststart"}},
    "h264.mkv": {"g": 7},
    "h264.ts": {"g": 7},
    "h264.flv": {"g": 7},
    "h264.avi": {"g": 7},
    "hevc.mov": {"codec": "libx265", "size": (128, 128), "x265-params": "keyint=7:log-level=none"},
    "vp8.webm": {"codec": "libvpx", "g": 7},
    "live.webm": {"codec": "libvpx", "g": 7, "muxing": {"live": "1"}},
    "mpeg4.avi": {"codec": "mpeg4", "g": 7},
    "reordered.avi": {"codec": "mpeg4", "g": 7, "bf": 2},
    "mpeg2.mpg": {"codec": "mpeg2video", "rate": 25, "g": 7, "bf": 2},
    "wmv2.wmv": {"codec": "wmv2", "g": 7},
}


def clip(path, **options):
    return ks.VideoListSequence([path], **{**ORDERED, "image_size": None, **options})[0][0][0]


def spread(count):
    return lambda total: np.linspace(0, total - 1, count).round().astype(int)


@pytest.fixture
def clips(tmp_path):
    for number in range(4):
        write_video(tmp_path / f"clips/{'ab'[number % 2]}/{number}.mp4", 20 + number, g=5)
    return tmp_path / "clips"


@pytest.mark.parametrize("name", KINDS)
def test_the_frames_are_those_of_a_full_decode(tmp_path, name):
    path = write_video(tmp_path / name, 45, **KINDS[name])
    whole = all_frames(path)
    assert len(whole) == 45
    for count in (1, 2, 4, 6, 13, 45):
        np.testing.assert_array_equal(clip(path, frames=count), whole[spread(count)(45)])


@pytest.mark.parametrize("name", [name for name in KINDS if name[-3:] != "mpg"])
def test_a_cut_file_is_a_bad_sample(tmp_path, name):
    content = write_video(tmp_path / name, 45, **KINDS[name]).read_bytes()
    for share in (0.31, 0.6, 0.83):
        (tmp_path / name).write_bytes(content[: int(len(content) * share)])
        with pytest.raises(ValueError, match=f"{name}.*cut short.*on_error"):
            clip(tmp_path / name, frames=2, fps=10)


def test_public_files(public_data):
    for path in sorted((public_data / "video").iterdir()):
        found = clip(path, frames=5)
        np.testing.assert_array_equal(found, all_frames(path, spread(5)), path.name)
        first = cv2.VideoCapture(str(path)).read()[1][..., ::-1]
        assert np.abs(first.astype(int) - found[0]).mean() < 2, path.name


@pytest.mark.parametrize("name", ["h264.mp4", "h264.mkv", "h264.ts", "vp8.webm", "mpeg4.avi"])
def test_a_long_file_is_read_by_seeking(tmp_path, monkeypatch, name):
    path = write_video(tmp_path / name, 300, **KINDS[name])
    monkeypatch.setattr(segments, "_LONG_FILE", 0)
    first, packets, read = clip(path, frames=3), decoding.Video._packets, []
    monkeypatch.setattr(
        decoding.Video, "_packets", lambda video: (read.append(0) or p for p in packets(video))
    )
    np.testing.assert_array_equal(clip(path, frames=3), first)
    np.testing.assert_array_equal(first, all_frames(path, spread(3)))
    assert 0 < len(read) < 50


def test_fps_goes_by_time_stamps_and_a_short_clip_repeats_its_end(tmp_path):
    stamps = [500, 600, 700, 1500, 1550, 1600]
    path = write_video(tmp_path / "uneven.mkv", 6, stamps=stamps)
    whole = all_frames(path)
    np.testing.assert_array_equal(clip(path, frames=8, fps=5), whole[[0, 2, 2, 2, 2, 3, 5, 5]])
    np.testing.assert_array_equal(clip(path, frames=8), whole[[0, 1, 2, 3, 4, 5, 5, 5]])
    rounded = write_video(tmp_path / "rounded.mkv", 12, rate=30)
    np.testing.assert_array_equal(clip(rounded, frames=12, fps=30), all_frames(rounded))


def test_a_random_window_moves_over_the_whole_clip(tmp_path):
    whole = all_frames(path := write_video(tmp_path / "a.mp4", 10, g=3))
    options = {"frames": 3, "fps": 5, "image_size": None, "random_window": True, "workers": 0}
    seq, starts = ks.VideoListSequence([path], seed=0, **options), set()
    for _ in range(40):
        ((frames,),) = seq
        (start,) = [at for at in range(10) if (whole[at] == frames[0, 0]).all()]
        np.testing.assert_array_equal(frames[0], whole[start : start + 5 : 2])
        starts.add(start)
    assert starts == set(range(6))
    np.testing.assert_array_equal(seq.ordered()[0][0][0], whole[:5:2])
    with pytest.raises(ValueError, match="fps"):
        seq.with_options(fps=None)


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_the_display_matrix_is_applied(tmp_path, degrees, mirror):
    plain = clip(write_video(tmp_path / "plain.mp4", 2), frames=2)
    turned = np.rot90(plain, degrees // 90, (1, 2))
    path = write_video(tmp_path / "turned.mp4", 2, rotation=(degrees, mirror))
    np.testing.assert_array_equal(clip(path, frames=2), turned[:, :, :: -1 if mirror else 1])


@pytest.mark.parametrize("ending", ["mp4", "mkv"])
def test_a_clip_that_was_cut_out_of_open_groups(tmp_path, ending):
    options = {"x264-params": "open-gop=1:keyint=15:b-adapt=0:scenecut=0"}
    with (
        av.open(write_video(tmp_path / "whole.mp4", 60, **options)) as whole,
        av.open(path := tmp_path / f"part.{ending}", "w") as part,
    ):
        stream = part.add_stream_from_template(whole.streams.video[0])
        packets = [packet for packet in whole.demux() if packet.size]
        for packet in packets[[at for at, packet in enumerate(packets) if packet.is_keyframe][1] :]:
            packet.stream = stream
            part.mux(packet)
    np.testing.assert_array_equal(clip(path, frames=5), all_frames(path, spread(5)))


def test_a_title_that_is_not_utf_8(tmp_path):
    path = write_video(tmp_path / "a.mp4")
    expected = all_frames(path, spread(3))
    path.write_bytes(path.read_bytes().replace(b"VideoHandler", b"Vid\xe9oHandler"))
    assert b"\xe9oHandler" in path.read_bytes()
    np.testing.assert_array_equal(clip(path, frames=3), expected)


def test_one_draw_serves_all_frames(clips):
    crop = ks.augment.Chain(ks.augment.RandomCrop(20), ks.augment.RandomFlip())

    def fewer(x, y, rng):
        return crop(x[::2], y, rng)

    plain = ks.VideoFolderSequence(clips, 4, image_size=None, seed=0, **ORDERED)
    for augment, step in ((crop, 1), (fewer, 2)):
        for before, after in zip(
            plain[0][0], plain.with_options(augment=augment)[0][0], strict=True
        ):
            windows = (before[::step, a : a + 20, b : b + 20] for a in range(13) for b in range(29))
            assert any(
                np.array_equal(after, window[:, :, ::n]) for window in windows for n in (1, -1)
            )


def test_shared_options(clips, tmp_path, any_workers):
    options = {"frames": 3, "image_size": 16, "batch_size": 3, "seed": 1}
    expected = as_bytes(ks.VideoFolderSequence(clips, workers=0, **options).ordered())
    inside = archived(clips, "zip") + "/clips"
    with ks.VideoFolderSequence(inside, cache=tmp_path / "cache", **options, **any_workers) as seq:
        assert as_bytes(seq.ordered()) == as_bytes(seq.ordered()) == expected
        assert (seq.class_names, seq[0][0].dtype) == (["a", "b"], np.uint8)
        assert seq.with_options(frames=5, shorter_side=8)[0][0].shape == (3, 5, 8, 12, 3)
        assert seq.with_options(color_mode="grayscale")[0][0].shape == (3, 3, 16, 16, 1)


def test_other_files_are_skipped_and_never_followed(clips):
    (clips / "a/empty.mp4").touch()
    (clips / "a/list.mp4").write_text("ffconcat version 1.0\nfile 0.mp4\n")
    content = bytearray((clips / "a/0.mp4").read_bytes())
    content[1000:1400] = bytes(range(200)) * 2
    (clips / "a/damaged.mp4").write_bytes(content)
    seq = ks.VideoFolderSequence(clips, 20, on_error="skip", **ORDERED)
    with pytest.warns(ks.KerasStreamWarning, match="Skipped 3"):
        assert len(next(iter(seq))[0]) == 4


@pytest.mark.backends
def test_fit(clips):
    model = pooling_model((2, 8, 8, 3), "uint8")
    with ks.VideoFolderSequence(clips, 2, image_size=8, batch_size=3, workers=1) as seq:
        assert np.isfinite(model.fit(seq, epochs=2, verbose=0).history["loss"]).all()


def test_the_command_line(clips, tmp_path, cli):
    report = cli("inspect", clips, "--json")
    assert report["ranges"]["frames"]["max"] == 23
    assert eval(report["python"]).num_samples == 4
    assert cli("preview", clips, "-o", tmp_path / "a.png", "--json")["labels"] == list("aabb")
    assert cli("bench", clips, "--seconds", 0.01, "--size", 8, "--json")["samples"] == 4
    packed = eval(cli("pack", clips, tmp_path / "shards", "--size", 8, "--json")["python"])
    assert packed[0][0].shape == (4, 16, 8, 8, 3)
    shutil.copy(clips / "a/0.mp4", clips / "b/copy.mp4")
    assert len(cli("check", clips, "--json", status=1)["conflicts"]) == 1
