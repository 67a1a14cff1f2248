"""A part of a recording, and what is kept of a recording so that each part is quick to read."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from keras_stream._util.checks import is_real
from keras_stream.errors import ArgumentError, DataError
from keras_stream.storage.derived import DerivedFiles, Facts
from keras_stream.storage.local import Storage

TOLERANCE_SECONDS = 0.1
"""How far a segment may end after its recording, since tools round and count codec delay."""
# Smaller files are gone through anew for each sample, which costs less than a file of facts.
_LONG_FILE, _LONG_FOR_SEGMENTS = 32 << 20, 1 << 16
_CLOCK = re.compile(r"(\d{1,6}):([0-5]\d):([0-5]\d(?:[.,]\d+)?)")

Remember = Callable[[object, Callable[[], Facts]], Facts]
"""Gives the facts of this name about a file. The function makes them if they are not kept."""


class Segment(NamedTuple):
    """Seconds from the first sample or frame. An infinite `end` is that of the recording."""

    start: float
    end: float

    @classmethod
    def of(cls, start: Any, end: Any) -> "Segment | None":
        """The segment between two arguments, or `None` if neither is given."""
        if start is None and end is None:
            return None
        for name, value in (("start", start), ("end", end)):
            if value is not None and not (is_real(value) and 0 <= value < math.inf):
                raise ArgumentError(
                    f"`{name}` must be a number of seconds, from 0. Received: {value!r:.200}."
                )
        segment = cls(float(start or 0), math.inf if end is None else float(end))
        if segment.end <= segment.start:
            raise ArgumentError(
                f"`end` must be after `start`. Received: start={start!r}, end={end!r}. It is a "
                "time in the recording, not a duration."
            )
        return segment

    @property
    def fragment(self) -> str:
        """What follows the path in a key, as in a URL of a media fragment."""
        return "#t=" + ",".join(f"{time:.12g}" for time in self if time < math.inf)

    def fits(self, duration: float) -> bool:
        ends_in_time = self.end <= duration + TOLERANCE_SECONDS or self.end == math.inf
        return self.start < duration and ends_in_time

    def is_in_smaller_unit(self, duration: float) -> bool:
        """True if it lies far outside a recording, as one in milliseconds or samples does."""
        return (self.start if self.end == math.inf else self.end) > 2 * duration + 1

    def check_fits(self, duration: float) -> None:
        if self.fits(duration):
            return
        until = "" if self.end == math.inf else f" to {self.end:.12g}"
        fix = "Correct `start` and `end`."
        if self.is_in_smaller_unit(duration):
            fix = "`start` and `end` are seconds, so divide milliseconds by 1,000."
        raise DataError(
            f"the segment from {self.start:.12g}{until} s goes past the end of the recording, "
            f"which lasts {duration:.3f} s. {fix}"
        )


def seconds_in(text: str) -> float:
    """A number, or a time such as `1:02:03.5`. One such as `1:02` could mean minutes or hours."""
    if not (found := _CLOCK.fullmatch(text.strip())):
        return float(text)
    return 3600 * int(found[1]) + 60 * int(found[2]) + float(found[3].replace(",", "."))


def keep_nothing(what: object, build: Callable[[], Facts]) -> Facts:
    return build()


def memory_of(storage: Storage, path: str, size: int, in_segments: bool) -> Remember | None:
    """Keeps facts about a file in the cache folder, if it is long enough for that to pay."""
    if size <= (_LONG_FOR_SEGMENTS if in_segments else _LONG_FILE):
        # A segment is still read by an index, since seeking makes the MP3 decoder print errors.
        return keep_nothing if in_segments else None
    kept: list[DerivedFiles] = []  # Made at the first use, since a WAV needs none.

    def remember(what: object, build: Callable[[], Facts]) -> Facts:
        if not kept:
            kept.append(DerivedFiles(storage.identify(path), storage.stamp(path), by_folder=True))
        return kept[0].facts(what, build)

    return remember
