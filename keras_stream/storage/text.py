"""Turns the bytes of a file into text.

A `name` is the file's path, for messages. Without one they say "it", for a caller that names the
sample itself.
"""

import codecs
import contextlib
import io
import re
from collections.abc import Callable, Iterator
from typing import BinaryIO, TextIO

from keras_stream import errors
from keras_stream._util.checks import name_or_it
from keras_stream.errors import ArgumentError, DataError, Fix

UTF8 = "utf-8-sig"
"""The codec for UTF-8. It drops a byte order mark, which is no part of the text."""
_HEAD_BYTES = 1 << 20


def check_encoding(encoding: str | None) -> str | None:
    """The codec for a user's `encoding`. `None` stays, and means that it is to be detected."""
    if encoding is None:
        return None
    try:
        "".encode(encoding)  # A lookup alone would also accept such codecs as "hex".
    except (LookupError, TypeError, ValueError):
        raise ArgumentError(
            f'`encoding` must be a name such as "cp1251". Received: {encoding!r}.'
        ) from None
    codec = codecs.lookup(encoding).name
    return UTF8 if codec == "utf-8" else codec


def find_encoding(
    content: bytes,
    name: str | None,
    encoding: str | None = None,
    warn: Callable[[str], object] = errors.warn,
) -> str:
    """The codec of a file, from all of its bytes or from its `read_head`."""
    if codec := check_encoding(encoding):
        return codec
    import chardet  # It takes a tenth of a second, which a job without text need not spend.

    found = chardet.detect(
        content, encoding_era=chardet.EncodingEra.MODERN_WEB, max_bytes=len(content) or 1
    )["encoding"]
    # A start in ASCII may go on in UTF-8. chardet names nothing for text with control characters.
    codec = check_encoding(None if found == "ascii" else found) or UTF8
    if not codec.startswith("utf"):
        warn(
            f"{name_or_it(name)} is not Unicode, so it is read as {codec}, which is a guess. "
            f"That gives text such as {_example(content, codec)!r}. "
            "Pass `encoding=` to confirm that or to name another."
        )
    return codec


def _example(content: bytes, codec: str) -> str:
    """Some text around the first letter that is not ASCII, by which a user can judge a guess."""
    text = content.decode(codec, "replace")
    letter = re.search(r"[^\0-\x7f]", text)
    at = letter.start() if letter else 0
    return text[max(0, at - 15) : at + 15]


def read_head(file: BinaryIO) -> bytes:
    """The first megabyte or so of a file, which is then rewound."""
    # It goes on to the end of a line, since half a character would look like another encoding.
    head = file.read(_HEAD_BYTES) + file.readline(_HEAD_BYTES)
    file.seek(0)
    return head


def decode_text(content: bytes, name: str | None, encoding: str | None = None) -> str:
    """The text of a whole file, with its line ends as they are."""
    codec = find_encoding(content, name, encoding)
    with decoding(name, codec):
        return content.decode(codec)


@contextlib.contextmanager
def open_text(
    file: BinaryIO, name: str | None, encoding: str | None = None, newline: str | None = None
) -> Iterator[TextIO]:
    """A file of any size as a stream of text. Leaving the block closes the file."""
    codec = find_encoding(read_head(file), name, encoding)
    with decoding(name, codec), io.TextIOWrapper(file, codec, newline=newline) as text:
        yield text


@contextlib.contextmanager
def decoding(name: str | None, codec: str) -> Iterator[None]:
    """Report bytes that cannot be decoded within the block as `not_text`."""
    try:
        yield
    except UnicodeError as error:
        raise not_text(name, codec, error) from None


def not_text(name: str | None, codec: str, cause: object) -> DataError:
    """The error for a file that is not in this encoding."""
    return DataError(
        f"{name_or_it(name)} is not {codec.removesuffix('-sig')} text ({cause}).",
        Fix("encoding", purpose="with the one that it has"),
    )
