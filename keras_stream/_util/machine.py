"""How many cores and how much memory this process may really use."""

import contextlib
import functools
import math
import os
from pathlib import Path

# Past this, more workers cost memory and file descriptors and rarely add speed.
_MAX_AUTOMATIC_WORKERS = 32
# With every core decoding, the thread that drives an accelerator has to queue for one.
_CORES_PER_SPARE_ONE = 8


def automatic_workers() -> int:
    """The usable cores, shared fairly where a launcher starts one process per accelerator."""
    neighbours = os.environ.get("LOCAL_WORLD_SIZE", "")
    share = usable_cores() // max(1, int(neighbours) if neighbours.isdecimal() else 1)
    return max(1, min(share - share // _CORES_PER_SPARE_ONE, _MAX_AUTOMATIC_WORKERS))


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return max(1, min([cores or 1, *_cgroup_quotas(root)]))


@functools.cache
def usable_memory() -> float:
    limits = [math.inf]
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for folder in _cgroups(Path("/"), "memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):  # "max" means no limit.
                limits.append(int((folder / name).read_text()))
    return min(limits)


def _cgroups(root: Path, controller: str) -> set[Path]:
    """The folders of this process's control group and of each one above it."""
    top = root / "sys/fs/cgroup"
    folders = {top, top / controller}
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(name.lstrip("/"))
                folders.update(top / controllers / part for part in (group, *group.parents))
    return folders


def _cgroup_quotas(root: Path) -> list[int]:
    quotas = []
    for folder in _cgroups(root, "cpu"):
        for names in (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")):
            with contextlib.suppress(OSError, ValueError):  # "max" means no quota.
                text = " ".join((folder / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0:
                    quotas.append(math.ceil(quota / period))
    return quotas
