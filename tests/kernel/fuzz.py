"""Fuzzes the kernel against the libraries, guided by coverage. It needs Clang and atheris.

python -m tests.kernel.fuzz FOLDER [avx2|portable] [SECONDS] [jpeg|png]
"""

import functools
import logging
import os
import sys
import zlib
from pathlib import Path

import numpy as np

from keras_stream.media.image import kernel, png
from tests.kernel import SANITIZERS, build, compare, job_for, png_files
from tests.kernel.files import assorted


def try_jpeg(library, content):
    """The last five bytes choose the options. Several lanes get the same file."""
    data, (choice, *window) = content[:-5], content[-5:].ljust(5, b"\0")
    window = [share / 256 for share in window]
    jobs = [job_for(data), job_for(data, 1 << choice % 4, choice & 4, window)]
    if jobs[0] and jobs[0].size < 1 << 20:
        compare([*jobs, *(job_for(data, 2 << n) for n in range(choice // 8 % 4))], library)


def try_png(library, content):
    """Checksums would stop nearly every input, so each is also tried with right ones, and with
    its pixel chunks as the rows of whatever height they fill."""
    chunks = png_files.split(content)
    files = [content, png_files.joined(chunks)]
    if chunks and len(header := chunks[0][1]) == 13:
        bits = int.from_bytes(header[:4]) * png_files.CHANNELS.get(header[9], 1) * header[8]
        stream = b"".join(part for name, part in chunks if name == b"IDAT")
        row_bytes = 1 + (bits + 7) // 8
        height = len(stream) // row_bytes
        rows = bytearray(stream[: height * row_bytes])
        rows[::row_bytes] = bytes(kind % 5 for kind in rows[::row_bytes])
        others = [chunk for chunk in chunks[1:] if chunk[0] not in (b"IDAT", b"IEND")]
        first = (b"IHDR", header[:4] + height.to_bytes(4) + header[8:])
        ending = [(b"IDAT", zlib.compress(rows, 0)), (b"IEND", b"")]
        files.append(png_files.joined([first, *others, *ending]))
    png_files.compare(files, library, keep_indices=len(content) % 2 == 1)


def main(folder, name="avx2", seconds=1200, kind="jpeg"):
    import atheris

    folder, runtime = Path(folder), str(Path(atheris.path(), "asan_with_fuzzer.so"))
    if os.environ.get("LD_PRELOAD") != runtime:
        (folder / "corpus").mkdir(parents=True, exist_ok=True)
        files = png_files.assorted if kind == "png" else assorted
        for number, data in enumerate(files(np.random.default_rng(0))):
            (folder / "corpus" / str(number)).write_bytes(data + bytes([number] * 5))
        flags = (
            "-fsanitize=fuzzer-no-link -fsanitize-trap=undefined -fno-sanitize-coverage=trace-cmp"
        )
        build(name, folder, f"{SANITIZERS} {flags}", CC="clang")
        settings = {"ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
        os.execve(sys.executable, sys.orig_argv, {**os.environ, **settings, "LD_PRELOAD": runtime})
    library = kernel.load(folder / f"{name}.so")

    if kind == "png":  # Its chunks are read in Python, whose coverage then guides too.
        for function in (png.decode, png._read_chunks, png._inflate, png._suits):
            atheris.instrument_func(function)
        logging.disable()
    one = functools.partial(try_png if kind == "png" else try_jpeg, library)
    options = [f"-max_total_time={seconds}", "-max_len=6000", f"-artifact_prefix={folder}/"]
    atheris.Setup(["fuzz", str(folder / "corpus"), "-print_final_stats=1", *options], one)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
