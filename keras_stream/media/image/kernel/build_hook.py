"""Compiles the kernel while the package is built. Without a compiler, the package goes without."""

import os
import platform
import shlex
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

FOLDER = "keras_stream/media/image/kernel"
BUILDS = {"portable": [], "avx2": ["-mavx2", "-mbmi", "-mbmi2"]}


def compile_command(folder: Path, build: str, output: Path) -> list[str]:
    compiler, extra = (shlex.split(os.environ.get(name, "")) for name in ("CC", "CFLAGS"))
    flags = ["-std=gnu11", "-O3", "-Wall", "-Wextra", "-fPIC", "-fvisibility=hidden", "-shared"]
    sources = sorted(map(str, folder.glob("*.c")))
    return [*(compiler or ["cc"]), *flags, *extra, *BUILDS[build], *sources, "-o", str(output)]


def target(system: str, machine: str) -> tuple[str, dict[str, str]]:
    """The wheel's platform tag, and the variables with which the compiler keeps its promise."""
    if not system.startswith("macosx-"):
        return system.replace("-", "_").replace(".", "_"), {}
    _, release, processor = system.split("-", 2)
    if processor not in ("arm64", "x86_64"):  # Python may be universal, but the kernel is not.
        processor = machine
    release = os.environ.get("MACOSX_DEPLOYMENT_TARGET") or release
    major, minor = map(int, f"{release}.0".split(".")[:2])
    if major >= 11 or processor == "arm64":  # From macOS 11 on, pip knows only whole versions.
        major, minor = max(major, 11), 0
    return f"macosx_{major}_{minor}_{processor}", {"MACOSX_DEPLOYMENT_TARGET": f"{major}.{minor}"}


class KernelHook(BuildHookInterface):  # type: ignore[misc]
    """The step of the build that compiles the kernel.

    The libraries need no Python headers, so one wheel serves every version of Python.
    """

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        folder = Path(self.root, FOLDER)
        is_x86 = platform.machine().lower() in ("x86_64", "amd64")
        builds = list(BUILDS) if is_x86 else ["portable"]
        outputs = {name: folder / f"kernel.{name}.so" for name in builds}
        system, variables = target(sysconfig.get_platform(), platform.machine())
        try:
            for name, output in outputs.items():
                output.unlink(missing_ok=True)  # A running process keeps the file that it maps.
                command = compile_command(folder, name, output)
                subprocess.run(command, check=True, env=os.environ | variables)
        except (OSError, subprocess.CalledProcessError) as error:
            self.app.display_warning(f"Images will be decoded without the kernel: {error}")
            return
        build_data.update(pure_python=False, tag=f"py3-none-{system}")
        build_data["artifacts"] += [f"/{FOLDER}/{output.name}" for output in outputs.values()]
