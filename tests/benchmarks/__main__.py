"""Prints a table of ratios to peers. Run it with nothing else running.

python -m tests.benchmarks [SUITE ...] [--photos FOLDER] [--rounds N] [--only REGEX]
"""

import argparse
import importlib
import os
import re
import tempfile
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

SUITES = ["images", "cache", "views", "footprint", "records", "in_place", "kinds", "recordings"]
SUITES += ["recipe", "resizing", "big_sets", "imputed", "scale", "patches"]
SUITES += ["tiles"]
NEEDS_GPU = "accelerator"


def calm_allocator():
    """Give the peers the allocator settings that our workers have.

    Otherwise glibc may return each decoded image to the system and fault the next one in.
    """
    os.environ.update(MALLOC_MMAP_THRESHOLD_=str(32 << 20), MALLOC_TRIM_THRESHOLD_=str(256 << 20))


def main():
    calm_allocator()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "suites", nargs="*", help=f"any of {', '.join(SUITES)} (the default), or {NEEDS_GPU}"
    )
    default_photos = Path(__file__).resolve().parents[3] / "shared/data/photos"
    parser.add_argument("--photos", type=Path, default=default_photos, help="a folder with JPEGs")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", help="run the cases whose name matches this")
    parser.add_argument("--scratch", type=Path, help="keep generated data here between runs")
    settings = parser.parse_args()
    if unknown := set(settings.suites) - {*SUITES, NEEDS_GPU}:
        parser.error(f"unknown suite: {', '.join(unknown)}")
    print("| Work | Ours | Peer | Peer's figure | Ratio | Target |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(prefix="keras_stream_benchmark_") as temporary:
        settings.scratch = (settings.scratch or Path(temporary)).resolve()
        settings.scratch.mkdir(exist_ok=True)
        os.environ["KERAS_STREAM_CACHE"] = str(Path(temporary) / "cache")
        for suite in settings.suites or SUITES:
            for case in importlib.import_module(f"tests.benchmarks.{suite}").CASES:
                if re.search(settings.only, case.__name__):
                    for row in case(settings):
                        print("| " + " | ".join(row) + " |", flush=True)


if __name__ == "__main__":
    main()
