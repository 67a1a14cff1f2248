"""How a file is opened with PyAV, for its frames or for its sound."""

from collections.abc import Iterable
from typing import Any


def open_container(av: Any, file: Any, formats: str) -> Any:
    """Open a file of one of these formats. FFmpeg may open no file or address that it names."""
    allowed = {"format_whitelist": formats, "protocol_whitelist": "none"}
    # Version 18 stops at a title that is not UTF-8. Later ones do not, and lack the option.
    lenient = {"metadata_errors": "replace"} if av.__version__.startswith("18.") else {}
    return av.open(file, "r", container_options=allowed, **lenient)


def main_stream(av: Any, streams: Iterable[Any]) -> Any:
    """The stream that is marked as the default, or else the first; `None` if there is none."""
    default = av.stream.Disposition.default
    return max(streams, key=lambda stream: bool(stream.disposition & default), default=None)
