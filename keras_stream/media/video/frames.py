"""Decodes some frames of a file, and gives the same ones as a decode of all would."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from keras_stream._util.checks import extra
from keras_stream._util.contents import stand_in
from keras_stream._util.trees import Array
from keras_stream.errors import DataError
from keras_stream.media.image.decoding import check_pixel_limit
from keras_stream.media.image.geometry import turn_upright
from keras_stream.media.video.cuts import is_cut

# Others, such as playlists, would open whatever files or addresses they name.
_CONTAINERS = "mov,matroska,avi,mpeg,mpegts,flv,asf,ogg,gif"
# These store when a frame is decoded, but not when it is shown.
_WITHOUT_STAMPS = ("avi", "asf", "mpeg")
# EXIF orientations, by which two entries of a display matrix are negative.
_UNTURNED = {(False, False): 1, (True, False): 2, (True, True): 3, (False, True): 4}
_TURNED = {(False, False): 5, (True, False): 6, (True, True): 7, (False, True): 8}


class Timeline(NamedTuple):
    """What a pass over the packets finds. What a header declares is often wrong."""

    shown: Array
    """The time stamp of each frame, in the order in which they are shown."""
    stamps: Array
    """The stamp of each packet, in the stored order; empty if seeking cannot trust them."""
    keys: Array
    """The places of the key frames among the packets."""


Choose = Callable[[Array], Array]
"""Gives the numbers of the wanted frames, from the seconds at which each is shown."""


def library() -> Any:
    return extra("av", "video", "Reading video")


class _Astray(Exception):
    """Seeking did not lead to the frames that the packets promised."""


class Video:
    """The first video stream of an open file. `fit` is applied to each upright RGB frame."""

    def __init__(self, file: BinaryIO, fit: Callable[[Array], Array], max_pixels: int) -> None:
        self._av = library()
        self._file = file
        self._fit = fit
        self._max_pixels = max_pixels
        self._converter = self._av.video.reformatter.VideoReformatter()
        self._turn = 0
        self._container: Any = None
        if what := stand_in(file.read(256)):
            raise DataError(f"the file is {what}.")

    @contextlib.contextmanager
    def opened(self) -> Iterator["Video"]:
        try:
            self._open()
            yield self
        except self._av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            cause = "cut short" if is_cut(self._file) else "damaged, or no video that can be read"
            problem = f"the file is {cause} ({error.strerror})."
        else:
            return
        finally:
            if self._container is not None:
                self._container.close()
        raise DataError(problem)  # Out here it has no cause, which would count as a disk's fault.

    def _open(self) -> None:
        if self._container is not None:
            self._container.close()
        self._file.seek(0)
        allowed = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "none"}
        # Version 18 stops at a title that is not UTF-8. Later ones do not, and lack the option.
        lenient = {"metadata_errors": "replace"} if self._av.__version__.startswith("18.") else {}
        self._container = self._av.open(self._file, "r", container_options=allowed, **lenient)
        cover = self._av.stream.Disposition.attached_pic
        streams = [
            stream for stream in self._container.streams.video if not stream.disposition & cover
        ]
        usual = self._av.stream.Disposition.default
        self._stream: Any = max(
            streams, key=lambda stream: bool(stream.disposition & usual), default=None
        )
        if self._stream is None or self._stream.codec_context is None:
            cause = "is cut short, and " if is_cut(self._file) else ""
            raise DataError(f"the file {cause}has no video stream that can be decoded.")
        self.codec = self._stream.codec_context
        check_pixel_limit(self.codec.height, self.codec.width, 1, self._max_pixels)
        self.codec.thread_count = 1  # Each worker has a core.
        # H.264 marks its damaged frames, and would also stop at a harmless start on an open GOP.
        if self.codec.name != "h264":
            self.codec.options = {"err_detect": "explode"}

    def _packets(self) -> Iterator[Any]:
        return (packet for packet in self._container.demux(self._stream) if packet.size)

    def timeline(self) -> Timeline:
        """Go through all packets, without decoding any."""
        shown_at, decoded_at, keys, is_discarded = [], [], [], []
        is_corrupt = False
        for number, packet in enumerate(self._packets()):
            shown_at.append(packet.pts)
            decoded_at.append(packet.dts)
            is_discarded.append(packet.is_discard)
            is_corrupt |= packet.is_corrupt
            if packet.is_keyframe:
                keys.append(number)
        place = self._file.tell()
        if is_cut(self._file) or is_corrupt:
            raise DataError("the file is cut short or damaged. Copy it again.")
        self._file.seek(place)
        if not keys:
            raise DataError("the file has no frames, or no key frame to start from.")
        lacks_stamps = self.codec.has_b_frames and self._container.format.name in _WITHOUT_STAMPS
        is_guessed = lacks_stamps or None in shown_at
        stamps = self._filled(decoded_at if is_guessed else shown_at)
        is_shown = (stamps >= stamps[keys[0]]) & ~np.array(is_discarded)
        is_trusted = not is_guessed and len(np.unique(stamps)) == len(stamps)
        for_seeking = stamps if is_trusted else stamps[:0]
        return Timeline(np.sort(stamps[is_shown]), for_seeking, np.array(keys))

    def _filled(self, stamps: list[int | None]) -> Array:
        """The stamps as an array. If any is missing, all are made from the frame rate."""
        if None not in stamps:
            return np.array(stamps, np.int64)
        step = 1 / ((self._stream.guessed_rate or 25) * self._stream.time_base)
        return (np.arange(len(stamps)) * float(step)).round().astype(np.int64)

    def seconds(self, shown: Array) -> Array:
        if not len(shown):
            raise DataError("the file has no frames.")
        return np.asarray((shown - shown[0]) * float(self._stream.time_base))

    def frames(self, timeline: Timeline, choose: Choose) -> list[Array]:
        wanted = choose(self.seconds(timeline.shown))
        if len(timeline.stamps):
            with contextlib.suppress(_Astray, DataError, self._av.FFmpegError):
                stamps = timeline.shown[wanted].tolist()
                found = self._by_seeking(timeline, set(stamps))
                return [found[stamp] for stamp in stamps]
        found, shown = self._in_order(set(wanted.tolist()))
        if len(shown) != len(timeline.shown):
            wanted = choose(self.seconds(shown))
            found = self._in_order(set(wanted.tolist()))[0]
        return [found[number] for number in wanted.tolist()]

    def _in_order(self, wanted: set[int]) -> tuple[dict[int, Array], Array]:
        """Decode all frames. Returns the wanted ones by number, and the stamps of all."""
        self._open()
        found, stamps = {}, []
        packets = itertools.dropwhile(lambda packet: not packet.is_keyframe, self._packets())
        for number, frame in enumerate(self._decoded(packets)):
            stamps.append(frame.pts)
            if number in wanted:
                found[number] = self._pixels(frame)
        return found, np.sort(self._filled(stamps))

    def _decoded(self, packets: Iterator[Any]) -> Iterator[Any]:
        for packet in itertools.chain(packets, [None]):
            for frame in self.codec.decode(packet):
                if frame.is_corrupt:
                    raise DataError("a frame of the file is damaged.")
                yield frame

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
            for frame in self._decoded(self._run(timeline, first, last, wanted)):
                if frame.pts in wanted and frame.pts not in found:
                    found[frame.pts] = self._pixels(frame)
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

    def _pixels(self, frame: Any) -> Array:
        self._turn = self._turn or _orientation(frame)
        pixels = self._converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
        return self._fit(turn_upright(pixels, self._turn))


def _orientation(frame: Any) -> int:
    """The display matrix, as the EXIF orientation that means the same."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return 1
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    is_turned = abs(b) > abs(a)
    return _TURNED[c < 0, b < 0] if is_turned else _UNTURNED[a < 0, d < 0]
