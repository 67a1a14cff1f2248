"""Runs the whole suite on TensorFlow, then the Keras-facing tests on JAX and PyTorch."""

import os
import subprocess
import sys

RUNS = {"tensorflow": [], "jax": ["-m", "backends"], "torch": ["-m", "backends"]}

failed = []
for backend, selection in RUNS.items():
    print(f"\nKERAS_BACKEND={backend}", flush=True)
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-n",
        "2",
        "--dist",
        "loadgroup",
        *selection,
        *sys.argv[1:],
    ]
    if subprocess.run(command, env={**os.environ, "KERAS_BACKEND": backend}).returncode:
        failed.append(backend)
sys.exit(f"Tests failed on: {', '.join(failed)}" if failed else 0)
