"""Compressed files, and bytes as text."""

import bz2
import gzip
import io
import lzma

import pyarrow as pa
import pytest

import keras_stream as ks
from keras_stream.storage import compression
from keras_stream.storage.compression import decompress, decompressed, zstd
from keras_stream.storage.text import decode_text, open_text

CONTENT = b"".join(b"%d,%d\n" % (n, n * n) for n in range(3000))


def named_gzip(content):
    with gzip.GzipFile("a long name.csv", "wb", fileobj=(file := io.BytesIO())) as stream:
        stream.write(content)
    return file.getvalue()


COMPRESSORS = {
    "gzip": named_gzip,
    "bzip2": lambda content: bz2.compress(content, 1),
    "xz": lambda content: lzma.compress(content, preset=0),
    "zstd": lambda content: pa.compress(content, "zstd", asbytes=True),
}
each_format = pytest.mark.parametrize("compress", COMPRESSORS.values(), ids=COMPRESSORS)


def unpacked(content):
    return decompress(content, "a", 1 << 20)


@each_format
@pytest.mark.parametrize("piece", [1, 7, 1 << 17])
def test_all_streams_of_a_file_are_read(compress, piece, monkeypatch):
    monkeypatch.setattr(compression, "_BUFFER_BYTES", piece)
    one, empty = compress(CONTENT[:2000]), compress(b"")
    assert unpacked(empty + one + one + bytes(8) + one + bytes(512)) == CONTENT[:2000] * 3


@each_format
def test_a_stream_can_start_again(compress):
    stream = decompressed(io.BytesIO(compress(CONTENT * 9)), "a")
    for offset in (0, 200_000, 5):
        stream.seek(offset)
        assert stream.read() == (CONTENT * 9)[offset:]


@each_format
def test_no_damage_is_passed_over(compress):
    one = compress(CONTENT)
    for damaged in (one[:12], one[:-1], one + one[:3], one + b"?" + one[1:]):
        with pytest.raises(ks.KerasStreamError, match="'a' is cut short or damaged"):
            unpacked(damaged)


@each_format
def test_the_limit_on_what_is_inflated(compress):
    for size in (1 << 17, (1 << 17) + 1, 1 << 20):
        assert unpacked(compress(bytes(size))) == bytes(size)
    with pytest.raises(ks.KerasStreamError, match="inflates past the limit"):
        unpacked(compress(bytes(2 << 20)))


def test_skippable_frames_and_long_windows():
    skipped = b"\x5e\x2a\x4d\x18\4\0\0\0note"
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 28})
    frame = compressor.compress(CONTENT) + compressor.flush()
    assert unpacked(skipped + frame + skipped + frame + skipped) == CONTENT * 2


def test_plain_content_stays():
    for content in (b"", b"BZh9,a\n1,2\n", CONTENT):
        assert unpacked(content) == content


def streamed(content, *arguments):
    with open_text(io.BytesIO(content), *arguments) as text:
        return text.read()


@pytest.mark.parametrize("read", [decode_text, streamed])
def test_text_in_any_encoding(read):
    text = "text,n\nкошка сидит дома,1\nсобака бежит,2\n"  # noqa: RUF001
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"):
        assert read(text.encode(encoding), "a") == text
    assert read(text.encode("cp1251"), "a", "Windows-1251") == text
    with pytest.warns(ks.KerasStreamWarning, match="read as cp1251.* such as .*сидит"):
        assert read(text.encode("cp1251"), "a") == text
    with pytest.raises(ValueError, match=r"'a' is not utf-8 text .* `encoding=`"):
        read(text.encode("cp1251"), "a", "utf8")
    for wrong in ("klingon", "hex", 8):
        with pytest.raises(ValueError, match="`encoding` must be a name"):
            read(b"", "a", wrong)


def test_the_head_of_a_file_does_not_decide_against_utf8():
    for start in ("a\n" * (1 << 20), "a" * ((1 << 20) - 1), "\x1b[0m\1"):
        assert streamed(f"{start}é\n".encode(), "a") == f"{start}é\n"
