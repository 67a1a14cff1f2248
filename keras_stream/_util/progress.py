"""One progress bar for all long work."""

import sys
import threading
from typing import Any

from tqdm import tqdm

# Work that ends sooner than this shows no bar.
_DELAY_SECONDS = 0.3


class _Bar(tqdm):  # type: ignore[type-arg]
    """tqdm, without what it would leave behind."""

    monitor_interval = 0  # tqdm's monitor thread would outlive the bar.


def progress_bar(description: str, unit: str, total: int | None = None, show: bool = True) -> Any:
    """Return a bar to use in a `with` block; call its `update(count)`."""
    return _Bar(
        desc=description,
        unit=unit if unit == "B" else f" {unit}",
        total=total,
        unit_scale=total is None or total > 9999,
        delay=_DELAY_SECONDS,
        disable=not show,
        leave=False,
        file=sys.stderr,
    )


# tqdm's default lock is a named semaphore, which a killed process leaves behind on macOS.
_Bar.set_lock(threading.RLock())
