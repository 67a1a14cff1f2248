"""Decodes some frames of a file, and gives the same ones as a decode of all would."""

import contextlib
import errno
import functools
import itertools
import re
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

import cv2
import numpy as np

from keras_stream._util.checks import extra
from keras_stream._util.contents import stand_in
from keras_stream._util.trees import Array
from keras_stream.errors import DataError, Fix
from keras_stream.media.ffmpeg import main_stream, open_container
from keras_stream.media.image.alpha import on_a_ground
from keras_stream.media.image.geometry import turn_upright
from keras_stream.media.image.limits import check_pixel_limit
from keras_stream.media.video import clock, crops, cuts

# Others, such as playlists, would open whatever files or addresses they name.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,flv,asf,ogg,mxf,dv,ivf,yuv4mpegpipe,gif,apng"
_BARE_STREAMS = ("h264", "hevc", "mpegvideo", "m4v")
_OTHER_FORMATS = {
    rb"RIFF....WEBP": "a WebP image",
    rb"\x89PNG": "a PNG image",
    rb"\xff\xd8\xff": "a JPEG image, or a bare stream of them",
    rb"\.RMF": "RealMedia",
    rb"nut/multimedia": "NUT",
    rb"[FCZ]WS": "a Flash program",
    rb"\xb7\xd8\x00\x20\x37\x49": "a Windows TV recording",
    rb"(\xef\xbb\xbf)?#EXTM3U|ffconcat": "a playlist",
    rb"RIFF....WAVE|fLaC|ID3": "sound alone",
}
# These store when a frame is decoded, but not when it is shown.
_WITHOUT_STAMPS = ("avi", "asf", "mpeg")
# A packet with one of these changes how all later ones are decoded, which seeking would miss.
_SETTINGS = ("palette", "new_extradata")
# Where two transport streams meet, the count of packets skips, and one of these last is marked.
_PACKETS_AT_A_JOIN = 3
# Encoders that round a size to even numbers declare such pixels, to make up for it.
_NEARLY_SQUARE = 0.01
# EXIF orientations, by which two entries of a display matrix are negative.
_UNTURNED = {(False, False): 1, (True, False): 2, (True, True): 3, (False, True): 4}
_TURNED = {(False, False): 5, (True, False): 6, (True, True): 7, (False, True): 8}


class Timeline(NamedTuple):
    """What a pass over the packets finds. What a header declares is often wrong."""

    shown: Array
    """The time stamp of each frame, in the order in which they are shown."""
    stamps: Array
    """The stamp of each packet, in the stored order, on a clock that never starts anew."""
    keys: Array
    """The places of the key frames among the packets; empty if seeking cannot be trusted."""


Fit = Callable[[Array, tuple[int, int]], Array]
"""Is given an upright RGB frame, and the height and width that it has in square pixels."""
Choose = Callable[[Array], Array]
"""Gives the numbers of the wanted frames, from the seconds at which each is shown."""


def library() -> Any:
    return extra("av", "video", "Reading video")


class _Astray(Exception):
    """Seeking did not lead to the frames that the packets promised."""


class Video:
    """The first video stream of an open file. `fit` is applied to each frame."""

    def __init__(self, file: BinaryIO, fit: Fit, max_pixels: int) -> None:
        self._av = library()
        self._file = file
        self._fit = fit
        self._max_pixels = max_pixels
        self._converter = self._av.video.reformatter.VideoReformatter()
        self._turn = 0
        self._ground: Array | None = None
        self._blank: list[tuple[Array, tuple[int, ...], tuple[int, int]]] = []
        self._container: Any = None
        self._head = file.read(256)
        if what := stand_in(self._head):
            raise DataError(f"the file is {what}.")

    @contextlib.contextmanager
    def opened(self) -> Iterator["Video"]:
        try:
            self._open()
            self.margins = self._find_margins()
            yield self
        except self._av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            problem = f"the file is {self._trouble(error)}."
        else:
            return
        finally:
            if self._container is not None:
                self._container.close()
        raise DataError(problem)  # Out here it has no cause, which would count as a disk's fault.

    def _trouble(self, error: Any) -> str:
        """What the file is, given that FFmpeg has failed on it."""
        if self._container is None:
            for start, name in _OTHER_FORMATS.items():
                if re.match(start, self._head, re.DOTALL):
                    return f"{name}, which is not read as video. Convert it to MP4"
        if flaw := cuts.flaw(self._file):
            return flaw
        if error.errno == errno.ENOTSUP or isinstance(error, self._av.error.PatchWelcomeError):
            return "in a kind of its format that FFmpeg does not decode. Convert it to H.264"
        return f"damaged, too large, or no video that can be read ({error.strerror})"

    def _open(self) -> None:
        if self._container is not None:
            self._container.close()
        self._file.seek(0)
        formats = ",".join([_CONTAINERS, *_BARE_STREAMS])
        self._container = open_container(self._av, self._file, formats)
        cover = self._av.stream.Disposition.attached_pic
        streams = [
            stream for stream in self._container.streams.video if not stream.disposition & cover
        ]
        self._stream = main_stream(self._av, streams)
        if self._stream is None or self._stream.codec_context is None:
            if flaw := cuts.flaw(self._file):
                raise DataError(f"the file is {flaw}, and has no video stream that can be decoded.")
            why = ": FFmpeg lacks its codec. Convert it to H.264" if streams else ""
            raise DataError(f"the file has no video stream that can be decoded{why}.")
        self.codec = self._stream.codec_context
        if self.codec.width:  # A stream that begins between key frames may not have told yet.
            check_pixel_limit(self.codec.height, self.codec.width, 1, self._max_pixels)
        self._tick = float(self._stream.time_base)
        self._step = 1 / ((self._stream.guessed_rate or 25) * self._tick)
        self._is_bare = self._container.format.name in _BARE_STREAMS
        # The container's word on the shape of a pixel overrules the codec's.
        self._aspect = self._stream.sample_aspect_ratio
        self._aspect_may_change = self._aspect == self.codec.sample_aspect_ratio
        self.codec.thread_count = 1  # Each worker has a core.
        # H.264 marks its damaged frames, and would also stop at a harmless start on an open GOP.
        if self.codec.name != "h264":
            self.codec.options = {"err_detect": "explode"}

    def _find_margins(self) -> crops.Margins:
        place, margins = self._file.tell(), crops.Margins()
        if self._container.format.name.startswith("mov"):
            margins = crops.of_mp4(self._file, self._stream.id)
        elif self._container.format.name.startswith("matroska"):
            before = sum(
                other.index < self._stream.index for other in self._container.streams.video
            )
            margins = crops.of_matroska(self._file, before)
        self._file.seek(place)
        return margins

    def _packets(self) -> Iterator[Any]:
        return (packet for packet in self._container.demux(self._stream) if packet.size)

    def check_has_clock(self, for_segment: bool) -> None:
        if self._is_bare and not self.codec.framerate:
            problem = "it is a bare stream that states no frame rate."
            if for_segment:
                raise DataError(f"{problem} Put it into an MP4 file to read segments of it.")
            raise DataError(problem, Fix("fps", "None", "to take frames by their number"))

    def timeline(self) -> Timeline:
        """Go through all packets, without decoding any."""
        shown_at, decoded_at, places, is_discarded, marked = [], [], [], [], []
        has_settings = False
        for number, packet in enumerate(self._packets()):
            shown_at.append(packet.pts)
            decoded_at.append(packet.dts)
            is_discarded.append(packet.is_discard)
            if packet.is_corrupt:
                marked.append(number)
            if packet.is_keyframe:
                places.append(number)
                has_settings = has_settings or any(map(packet.has_sidedata, _SETTINGS))
        keys = np.array(places)
        self._check_is_whole(keys, marked, any(is_discarded))
        lacks_stamps = self.codec.has_b_frames and self._container.format.name in _WITHOUT_STAMPS
        is_guessed = lacks_stamps or self._is_bare or None in shown_at
        stamps = self._filled(decoded_at if is_guessed else shown_at)
        # An edit list has a steady clock. Only the frames that it leaves out go back in time.
        breaks = keys[:0] if any(is_discarded) else self._breaks(stamps, keys, decoded_at)
        if len(breaks):
            stamps = clock.end_to_end(stamps, breaks, self._step)
        is_shown = (stamps >= stamps[keys[0]]) & ~np.array(is_discarded)
        is_unique = len(np.unique(stamps)) == len(stamps)
        can_seek = is_unique and not (is_guessed or has_settings or len(breaks))
        return Timeline(np.sort(stamps[is_shown]), stamps, keys if can_seek else keys[:0])

    def _check_is_whole(self, keys: Array, marked: list[int], drops_frames: bool) -> None:
        """`marked` are the places of the packets that FFmpeg takes for incomplete."""
        place = self._file.tell()
        flaw = cuts.flaw(self._file, drops_frames)
        self._file.seek(place)
        if flaw == cuts.JOINED:
            raise DataError(f"the file is {flaw}. Join them with FFmpeg's `concat`.")
        if marked and self._container.format.name == "mpegts":
            following = np.append(keys, np.inf)[keys.searchsorted(marked, "right")]
            marked = np.flatnonzero(following - marked > _PACKETS_AT_A_JOIN).tolist()
        if flaw or marked:
            raise DataError("the file is cut short or damaged. Copy it again.")
        if not len(keys):
            raise DataError("the file has no frames, or no key frame to start from.")

    def _breaks(self, stamps: Array, keys: Array, decoded_at: list[int | None]) -> Array:
        """The places of the packets with which the clock starts anew."""
        is_broadcast = self._container.format.flags & self._av.format.Flags.ts_discont.value
        if is_broadcast and None not in decoded_at:
            return clock.jumps(np.array(decoded_at), self._tick)
        return clock.restarts(stamps, keys, self._tick)

    def _filled(self, stamps: list[int | None]) -> Array:
        """The stamps as an array. If any is missing, all are made from the frame rate."""
        if None not in stamps:
            return np.array(stamps, np.int64)
        return (np.arange(len(stamps)) * self._step).round().astype(np.int64)

    def seconds(self, shown: Array) -> Array:
        if not len(shown):
            raise DataError("the file has no frames.")
        return np.asarray((shown - shown[0]) * self._tick)

    def duration(self, shown: Array) -> float:
        """The seconds until the last frame ends."""
        return float(self.seconds(shown[:: max(1, len(shown) - 1)])[-1] + self._step * self._tick)

    def frames(self, timeline: Timeline, choose: Choose) -> list[Array]:
        frames = self._chosen(timeline, choose)
        if self._ground is not None:  # A wholly clear frame gets the ground of the others.
            for fitted, shape, shown in self._blank:
                fitted[...] = self._fit(np.full(shape, self._ground), shown)
        return frames

    def _chosen(self, timeline: Timeline, choose: Choose) -> list[Array]:
        wanted = choose(self.seconds(timeline.shown))
        if len(timeline.keys):
            with contextlib.suppress(_Astray, DataError, self._av.FFmpegError):
                stamps = timeline.shown[wanted].tolist()
                found = self._by_seeking(timeline, set(stamps))
                return [found[stamp] for stamp in stamps]
        found, shown = self._in_order(timeline, set(wanted.tolist()))
        if len(shown) != len(timeline.shown):
            wanted = choose(self.seconds(shown))
            found = self._in_order(timeline, set(wanted.tolist()))[0]
        return [found[number] for number in wanted.tolist()]

    def _in_order(self, timeline: Timeline, wanted: set[int]) -> tuple[dict[int, Array], Array]:
        """Decode all frames. Returns the wanted ones by number, and the stamps of all."""

        def restamped() -> Iterator[Any]:
            for packet, stamp in zip(self._packets(), timeline.stamps.tolist(), strict=False):
                packet.pts = stamp
                yield packet

        self._open()
        found, stamps = {}, []
        packets = itertools.dropwhile(lambda packet: not packet.is_keyframe, restamped())
        for number, (frame, aspect) in enumerate(self._decoded(packets)):
            stamps.append(frame.pts)
            if number in wanted:
                found[number] = self._pixels(frame, aspect)
        return found, np.sort(self._filled(stamps))

    def _decoded(self, packets: Iterator[Any]) -> Iterator[tuple[Any, Any]]:
        """Each frame with the shape of its pixels. The codec tells that of the latest packet."""
        aspects = {}
        for packet in itertools.chain(packets, [None]):
            frames = self.codec.decode(packet)
            if packet is not None:
                if self._aspect_may_change and packet.is_keyframe:
                    self._aspect = self.codec.sample_aspect_ratio or self._aspect
                aspects[packet.pts] = self._aspect
            for frame in frames:
                if frame.is_corrupt:
                    raise DataError("a frame of the file is damaged.")
                yield frame, aspects.pop(frame.pts, self._aspect)

    def _by_seeking(self, timeline: Timeline, wanted: set[int]) -> dict[int, Array]:
        """The wanted frames by stamp, each decoded from the nearest key frame that serves."""
        _, stamps, keys = timeline
        runs: list[list[int]] = []
        for place in np.flatnonzero(np.isin(stamps, list(wanted))).tolist():
            # A frame may be stored after a key frame, but be shown before it.
            usable = keys[(keys <= place) & (stamps[keys] <= stamps[place])]
            if not len(usable):
                raise _Astray
            if runs and usable[-1] <= runs[-1][1] + 1:
                runs[-1] = [min(runs[-1][0], usable[-1]), place]
            else:
                runs.append([usable[-1], place])
        found = {}
        for first, last in runs:
            for frame, aspect in self._decoded(self._run(timeline, first, last, wanted)):
                if frame.pts in wanted and frame.pts not in found:
                    found[frame.pts] = self._pixels(frame, aspect)
        if len(found) < len(wanted):
            raise _Astray
        return found

    def _run(self, timeline: Timeline, first: int, last: int, wanted: set[int]) -> Iterator[Any]:
        """The packets from one place to another. Seeking is inexact, so each is checked."""
        stamps, keys = timeline.stamps, timeline.keys
        before = stamps[keys[keys < first][-1:]].tolist() or [stamps[0] - (1 << 20)]
        for target in (stamps[first], *before):
            self._container.seek(int(target), stream=self._stream)
            packets = self._packets()
            landed = next(packets, None)
            places = np.flatnonzero(stamps[: first + 1] == (landed and landed.pts)).tolist()
            if places:
                break
        else:
            raise _Astray
        self.codec.flush_buffers()
        packets = itertools.islice(itertools.chain([landed], packets), first - places[0], None)
        may_skip = self.codec.name == "h264"
        for stamp, packet in zip(stamps[first : last + 1].tolist(), packets, strict=False):
            if packet.pts != stamp:
                raise _Astray
            if may_skip:  # No frame depends on such a one.
                self.codec.skip_frame = "DEFAULT" if stamp in wanted else "NONREF"
            yield packet

    def _pixels(self, frame: Any, aspect: Any) -> Array:
        self._turn = self._turn or _orientation(frame)
        check_pixel_limit(frame.height, frame.width, 1, self._max_pixels)
        has_alpha = _has_alpha(frame.format.name)
        converted = self._converter.reformat(
            frame, format="rgba" if has_alpha else "rgb24", threads=1
        )
        pixels = self.margins.inside(converted.to_ndarray())
        height, width = pixels.shape[:2]
        if aspect and abs(aspect - 1) > _NEARLY_SQUARE:
            width = max(1, round(width * aspect))
            check_pixel_limit(height, width, 1, self._max_pixels)
        shown = (width, height) if self._turn > 4 else (height, width)
        pixels = turn_upright(pixels, self._turn)
        return self._without_alpha(pixels, shown) if has_alpha else self._fit(pixels, shown)

    def _without_alpha(self, pixels: Array, shown: tuple[int, int]) -> Array:
        """A fitted frame in which a drawing stays visible, by the rule for images."""
        alpha, laid = pixels[..., 3], on_a_ground(pixels)
        if laid is not pixels:
            self._ground = laid[np.unravel_index(alpha.argmin(), alpha.shape)].copy()
            return self._fit(laid, shown)
        colours = cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB)
        fitted = self._fit(colours, shown)
        if not alpha.any():
            self._blank.append((fitted, colours.shape, shown))
        return fitted


@functools.cache
def _has_alpha(pixel_format: str) -> bool:
    described = library().VideoFormat(pixel_format)
    return bool(described.has_palette or any(band.is_alpha for band in described.components))


def _orientation(frame: Any) -> int:
    """The display matrix, as the EXIF orientation that means the same."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    is_turned = abs(b) > abs(a)
    return _TURNED[c < 0, b < 0] if is_turned else _UNTURNED[a < 0, d < 0]
