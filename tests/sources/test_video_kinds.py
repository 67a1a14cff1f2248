"""Palettes, joined recordings, bare streams and pixels that are not square, against FFmpeg."""

import io
import struct
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from PIL import Image

import keras_stream as ks
from keras_stream.media import segments
from keras_stream.media.video import crops, cuts
from keras_stream.media.video.frames import Video
from tests.support.clips import all_frames, write_video
from tests.support.helpers import ORDERED, photo
from tests.support.mutations import mutations, ours

MPEG2 = {"codec": "mpeg2video", "bf": 2}
HEVC = {"codec": "libx265", "size": (64, 64), "x265-params": "log-level=none"}
JOINABLE = {
    "h264.ts": {},
    "h264.m2ts": {},
    "mpeg2.ts": MPEG2,
    "mpeg2.mpg": MPEG2,
    "h264.mkv": {},
    "mpeg4.avi": {"codec": "mpeg4"},
    "bare.h264": {},
    "bare.hevc": HEVC,
    "bare.mpg": {**MPEG2, "format": "mpeg2video"},
    "bare.m4v": {"codec": "mpeg4", "bf": 2, "format": "m4v"},
}


def clip(path, **options):
    return ks.VideoListSequence([path], **{**ORDERED, "image_size": None, **options})[0][0][0]


def joined(path, *parts):
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    return path


def animation(path, **options):
    first, *others = (Image.fromarray(photo(16, 24, seed=seed)) for seed in range(4))
    first.save(path, save_all=True, append_images=others, duration=[100, 200, 100, 100], **options)
    return path


@pytest.mark.parametrize(
    ("name", "codec", "pixels"),
    [
        ("a.mov", "qtrle", "gray"),
        ("a.avi", "rawvideo", "gray"),
        ("a.mkv", "ffv1", "gray16le"),
        ("a.mkv", "ffv1", "yuv444p10le"),
        ("a.mov", "png", "rgb48be"),
        ("a.mkv", "ffv1", "yuva420p"),
        ("a.avi", "mjpeg", "yuvj420p"),
        ("a.y4m", "rawvideo", "yuv420p"),
        ("a.ivf", "libvpx", "yuv420p"),
        ("a.mxf", "mpeg2video", "yuv420p"),
    ],
)
def test_palettes_and_other_kinds_of_pixel(tmp_path, name, codec, pixels):
    path = write_video(tmp_path / name, 5, codec, 25, settings={"pix_fmt": pixels})
    whole = all_frames(path)
    assert whole.std() > 20
    np.testing.assert_array_equal(clip(path, frames=3), whole[::2])


@pytest.mark.parametrize("name", JOINABLE)
def test_time_goes_on_where_the_clock_restarts(tmp_path, monkeypatch, name):
    monkeypatch.setattr(segments, "_LONG_FILE", 0)  # The second read is by the stored timeline.
    parts = [
        write_video(tmp_path / f"{n}{name}", n, rate=25, g=7, **JOINABLE[name]) for n in (17, 23)
    ]
    whole = np.concatenate([all_frames(part) for part in parts])
    path = joined(tmp_path / name, *parts)
    np.testing.assert_array_equal(clip(path, frames=8, fps=5), whole[::5])
    np.testing.assert_array_equal(clip(path, frames=14), whole[::3])


@pytest.mark.parametrize("starts", [(0, 400), (0, 60_000), (60_000, 0)])
def test_time_goes_on_where_a_broadcast_jumps(tmp_path, starts):
    parts = [
        write_video(tmp_path / f"{start}.ts", 10, rate=25, bf=0, stamps=range(start, 10**6, 40))
        for start in starts
    ]
    path = joined(tmp_path / "a.ts", *parts)
    np.testing.assert_array_equal(clip(path, frames=20, fps=25), all_frames(path))


def test_a_long_pause_in_an_mp4_is_kept(tmp_path):
    path = write_video(tmp_path / "a.mp4", 3, stamps=[0, 100, 30_000], g=1)
    np.testing.assert_array_equal(clip(path, frames=4, fps=0.1), all_frames(path)[[0, 1, 1, 2]])


def test_an_edit_list_that_leaves_out_the_middle(tmp_path):
    path = write_video(tmp_path / "a.mp4", 40, g=20, bf=0, sc_threshold=0)
    whole, content = all_frames(path), bytearray(path.read_bytes())
    at = content.index(b"elst")
    edits = struct.pack(">7I", 2, 1000, 0, 1 << 16, 1000, 30 * 1024, 1 << 16)
    content[at + 8 : at + 24] = edits
    for box in (b"moov", b"trak", b"edts", b"elst"):
        place = content.index(box) - 4
        struct.pack_into(">I", content, place, struct.unpack_from(">I", content, place)[0] + 12)
    path.write_bytes(content)
    np.testing.assert_array_equal(clip(path, frames=20, fps=10), whole[np.r_[:10, 30:40]])


def test_packets_that_a_transport_stream_lost_are_damage(tmp_path):
    path = write_video(tmp_path / "a.ts", 30, g=30, sc_threshold=0)
    content = path.read_bytes()
    packets = [content[at : at + 188] for at in range(0, len(content), 188)]
    # The encoder's bytes depend on the processor, so a packet of video is found by its id.
    lost = next(at for at in range(20, len(packets)) if packets[at][1:3] == b"\x41\0")
    path.write_bytes(b"".join(packets[:lost] + packets[lost + 1 :]))
    with pytest.raises(ValueError, match="damaged"):
        clip(path, frames=1)


def test_an_flv_that_is_cut_between_two_frames_is_noticed(tmp_path):
    path = write_video(tmp_path / "a.flv", 30)
    with av.open(str(path)) as container:
        starts = [packet.pos for packet in container.demux(video=0) if packet.size]
    path.write_bytes(path.read_bytes()[: starts[20]])
    with pytest.raises(ValueError, match="cut short"):
        clip(path, frames=1)


def test_parts_of_two_sizes(tmp_path):
    parts = [write_video(tmp_path / f"{n}.ts", 6, size=(n, n)) for n in (32, 64)]
    path = joined(tmp_path / "a.ts", *parts)
    expected = np.concatenate([clip(part, frames=6, image_size=16) for part in parts])
    np.testing.assert_array_equal(clip(path, frames=12, fps=10, image_size=16), expected)
    with pytest.raises(ValueError, match=r"change in size.*image_size"):
        clip(path)
    with pytest.raises(ValueError, match="max_pixels"):
        clip(path, image_size=16, max_pixels=2000)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {}),
        ("a.mp4", {"muxing": {"movflags": "frag_keyframe+empty_moov"}}),
        ("a.flv", {}),
        ("a.wmv", {"codec": "wmv2"}),
    ],
)
def test_no_part_is_lost_in_a_format_that_cannot_be_joined(tmp_path, name, options):
    path = write_video(tmp_path / name, 5, **options)
    with pytest.raises(ValueError, match="several files end to end"):
        clip(joined(path, path, path))


def test_fps_needs_a_stated_rate(tmp_path):
    options = {**HEVC, "x265-params": "log-level=none:vui-timing-info=0"}
    path = write_video(tmp_path / "a.hevc", 4, **options)
    np.testing.assert_array_equal(clip(path, frames=4), all_frames(path))
    with pytest.raises(ValueError, match=r"states no frame rate.*fps=None"):
        clip(path, fps=5)


@pytest.mark.parametrize("name", ["a.gif", "a.apng"])
def test_animations(tmp_path, name):
    path = animation(tmp_path / name)
    with Image.open(path) as image:
        whole = [image.seek(at) or np.array(image.convert("RGB")) for at in (0, 1, 1, 2, 3)]
    np.testing.assert_array_equal(clip(path, frames=5, fps=10), whole)


def test_the_ends_that_a_gif_may_have(tmp_path):
    path = animation(tmp_path / "a.gif")
    content, whole = path.read_bytes(), all_frames(path)
    marked = bytearray(content)
    marked[188] = ord("G")  # It is in the palette, where a transport stream has a mark.
    for end in (b"", b";junk", b"!\xfe\3abc\0;"):
        path.write_bytes(content[:-1] + end)
        np.testing.assert_array_equal(clip(path, frames=4), whole)
    for other, problem in ((content[:-40], "cut short"), (content * 2, "several files")):
        path.write_bytes(other)
        with pytest.raises(ValueError, match=problem):
            clip(path)
    path.write_bytes(marked)
    np.testing.assert_array_equal(clip(path, frames=4), all_frames(path))


@pytest.mark.parametrize(("ink", "ground"), [(0, 255), (255, 0)])
def test_a_drawing_on_a_clear_ground_stays_visible(tmp_path, ink, ground):
    frames = np.full((3, 32, 32, 4), (ink, ink, ink, 0), np.uint8)
    frames[1, 8:16, 8:16, 3] = frames[2, 8:24, 8:24, 3] = 255
    first, *others = map(Image.fromarray, frames)
    first.save(path := tmp_path / "a.apng", save_all=True, append_images=others, duration=100)
    expected = np.where(frames[..., 3:], ink, ground).repeat(3, axis=-1)
    np.testing.assert_array_equal(clip(path, frames=3), expected)


def wide(path, aspect=2, **options):
    return write_video(path, 2, settings={"sample_aspect_ratio": Fraction(aspect)}, **options)


@pytest.mark.parametrize("turns", [0, 1])
def test_pixels_are_made_square(tmp_path, turns):
    path = wide(tmp_path / "a.mp4", rotation=(90 * turns, False))
    stored = all_frames(path)[0]
    shown = cv2.resize(stored, (32, 96) if turns else (96, 32))
    Image.fromarray(shown).save(tmp_path / "shown.png")
    np.testing.assert_array_equal(clip(path, frames=1)[0], shown)
    for fit in ("crop_to_aspect_ratio", "pad_to_aspect_ratio"):
        options = {"image_size": 24, fit: True}
        expected = ks.ImageListSequence([tmp_path / "shown.png"], **options, **ORDERED)[0][0]
        np.testing.assert_array_equal(clip(path, frames=1, **options), expected)
    assert clip(path, shorter_side=8).shape[1:3] == ((24, 8) if turns else (8, 24))
    np.testing.assert_array_equal(clip(path, image_size=20)[0], cv2.resize(stored, (20, 20)))


def test_the_containers_aspect_overrules_the_codecs(tmp_path):
    content = (path := wide(tmp_path / "a.mp4")).read_bytes()
    path.write_bytes(content.replace(b"pasp\0\0\0\2", b"pasp\0\0\0\3"))
    assert clip(path).shape[1:3] == (32, 144)


def test_each_part_has_its_own_aspect(tmp_path):
    parts = [wide(tmp_path / f"{aspect}.ts", aspect, rate=5) for aspect in (1, 2)]
    options = {"image_size": 24, "pad_to_aspect_ratio": True}
    expected = np.concatenate([clip(part, frames=2, **options) for part in parts])
    path = joined(tmp_path / "a.ts", *parts)
    np.testing.assert_array_equal(clip(path, frames=4, **options), expected)


def test_coordinates_are_never_left_behind_by_the_aspect(tmp_path):
    options = {"roles": {"y": "keypoints"}, "label_mode": "float", "frames": 1, **ORDERED}
    seq = ks.VideoListSequence(
        [wide(tmp_path / "a.mp4")], [[[24.0, 16.0]]], image_size=16, **options
    )
    np.testing.assert_allclose(seq[0][1], [[[8, 8]]], atol=0.5)
    with pytest.raises(ValueError, match=r"not square.*image_size"):
        seq.with_options(image_size=None)[0]


def test_sizes_over_the_limits_are_refused(tmp_path):
    with pytest.raises(ValueError, match="max_pixels"):
        clip(wide(tmp_path / "a.mp4", 20), max_pixels=10_000)
    content = (path := animation(tmp_path / "a.gif")).read_bytes()
    path.write_bytes(content[:6] + b"\xff" * 4 + content[10:])
    with pytest.raises(ValueError, match="too large"):
        clip(path)
    path.write_bytes(content[:6] + struct.pack("<HH", 500, 500) + content[10:])
    with pytest.raises(ValueError, match=r"over the limit of .* pixels for a clip"):
        clip(path, frames=10_000)


def test_a_format_that_is_not_read_is_named(tmp_path):
    for path, name in (
        (animation(tmp_path / "a.webp"), "WebP"),
        (write_video(tmp_path / "a.rm", 2, "rv20"), "RealMedia"),
        (write_video(tmp_path / "a.nut", 2, "mpeg4"), "NUT"),
    ):
        with pytest.raises(ValueError, match=f"{name}.*which is not read"):
            clip(path)
    path = write_video(tmp_path / "a.avi", 2, "mpeg4")
    path.write_bytes(path.read_bytes().replace(b"FMP4", b"QQQQ"))
    with pytest.raises(ValueError, match="FFmpeg lacks its codec"):
        clip(path)


@pytest.mark.parametrize("ending", ["mp4", "mkv", "avi", "flv", "wmv", "ts", "gif"])
def test_mutated_files_give_frames_or_our_error(tmp_path, ending):
    path = tmp_path / f"a.{ending}"
    codec = "wmv2" if ending == "wmv" else "libx264"
    made = animation(path) if ending == "gif" else write_video(path, 4, codec, size=(16, 16))
    original = made.read_bytes()
    flaws = {cuts.flaw(io.BytesIO(content)) for content in mutations([original], 1000)}
    assert {"", cuts.CUT} <= flaws

    def count(content):
        with Video(io.BytesIO(content), lambda pixels, shown: pixels, 1 << 20).opened() as video:
            return len(video.frames(video.timeline(), lambda seconds: np.arange(len(seconds))))

    counts = [ours(count, content) for content in mutations([original], 60)]
    assert counts[0] == 4 and None in counts


def with_crop(path):
    """Declare margins of 2, 6, 4 and 8 pixels, at the top, bottom, left and right."""
    write_video(path, size=(32, 48), **({"codec": "mpeg4"} if path.suffix == ".mkv" else {}))
    content = path.read_bytes()
    if path.suffix == ".mkv":
        start = content.index(b"\xe0", content.index(b"V_MPEG4"))
        assert content[start + 2 : start + 8] == b"\xb0\x81\x30\xba\x81\x20"
        fields = content[start + 2 : start + 8] + bytes.fromhex(
            "54bb8102 54aa8106 54cc8104 54dd8108"
        )
        end = start + 2 + content[start + 1] - 0x80
        grown = bytearray(
            content[:start] + bytes([0xE0, 0x80 + len(fields)]) + fields + content[end:]
        )
        tracks = content.rindex(b"\x16\x54\xae\x6b", 0, start)
        places = [content.index(b"\x18\x53\x80\x67") + 4, tracks + 4]
        for at in *places, content.index(b"\xae\x01", tracks + 4) + 1:
            width = 9 - content[at].bit_length()
            size = int.from_bytes(content[at : at + width]) + len(grown) - len(content)
            grown[at : at + width] = size.to_bytes(width)
    else:
        box = struct.pack(">I4s8i", 40, b"clap", 36, 1, 48, 2, -2, 1, -2, 1)
        start = content.rindex(b"avcC") - 4
        grown = bytearray(content[:start] + box + content[start:])
        for name in b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1":
            at = content.rindex(name, 0, start) - 4
            struct.pack_into(">I", grown, at, int.from_bytes(content[at : at + 4]) + len(box))
    (cropped := path.with_stem("cropped")).write_bytes(grown)
    return cropped


@pytest.mark.parametrize("name", ["a.mp4", "a.mov", "a.mkv"])
def test_a_declared_crop_is_applied(tmp_path, name):
    cropped = with_crop(tmp_path / name)
    np.testing.assert_array_equal(clip(cropped), clip(tmp_path / name)[:, 2:-6, 4:-8])
    with pytest.raises(ValueError, match="declares a crop"):
        ks.VideoListSequence([cropped], np.ones((1, 1, 2)), roles={"y": "keypoints"}, **ORDERED)[0]


@pytest.mark.parametrize(("name", "find"), [("a.mp4", crops.of_mp4), ("a.mkv", crops.of_matroska)])
def test_a_mutated_crop_leaves_some_pixels(tmp_path, name, find):
    original = with_crop(tmp_path / name).read_bytes()
    track = int(name == "a.mp4")
    found = {find(io.BytesIO(content), track) for content in mutations([original], 1000)}
    assert {(2, 6, 4, 8), (0, 0, 0, 0)} <= found
    assert all(margins.inside(np.zeros((32, 48))).size for margins in found)
