"""Fuzzes the kernel against libjpeg-turbo, guided by coverage. It needs Clang and atheris.

python -m tests.kernel.fuzz FOLDER [avx2|portable] [SECONDS]
"""

import os
import sys
from pathlib import Path

import numpy as np

from keras_stream.media.image import kernel
from tests.kernel import SANITIZERS, build, compare, job_for
from tests.kernel.files import assorted


def main(folder, name="avx2", seconds=1200):
    import atheris

    folder, runtime = Path(folder), str(Path(atheris.path(), "asan_with_fuzzer.so"))
    if os.environ.get("LD_PRELOAD") != runtime:
        (folder / "corpus").mkdir(parents=True, exist_ok=True)
        for number, data in enumerate(assorted(np.random.default_rng(0))):
            (folder / "corpus" / str(number)).write_bytes(data + bytes([number] * 5))
        flags = (
            "-fsanitize=fuzzer-no-link -fsanitize-trap=undefined -fno-sanitize-coverage=trace-cmp"
        )
        build(name, folder, f"{SANITIZERS} {flags}", CC="clang")
        settings = {"ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
        os.execve(sys.executable, sys.orig_argv, {**os.environ, **settings, "LD_PRELOAD": runtime})
    library = kernel.load(folder / f"{name}.so")

    def one(content):
        """The last five bytes choose the options. Several lanes get the same file."""
        data, (choice, *window) = content[:-5], content[-5:].ljust(5, b"\0")
        window = [share / 256 for share in window]
        jobs = [job_for(data), job_for(data, 1 << choice % 4, choice & 4, window)]
        if jobs[0] and jobs[0].size < 1 << 20:
            compare([*jobs, *(job_for(data, 2 << n) for n in range(choice // 8 % 4))], library)

    options = [f"-max_total_time={seconds}", "-max_len=6000", f"-artifact_prefix={folder}/"]
    atheris.Setup(["fuzz", str(folder / "corpus"), "-print_final_stats=1", *options], one)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
