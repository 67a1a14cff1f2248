"""Lists and clears what keras_stream has cached. Only files that it wrote are ever deleted.

Example:

```python
for cache in ks.caches.list_caches():
    print(cache.data, cache.size)
ks.caches.clear_caches()
```
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from keras_stream._util.checks import check_kind
from keras_stream._util.files import SAMPLES_PREFIX, user_cache_folder
from keras_stream.cache.folder import delete, files_of, read_about
from keras_stream.storage import derived_folders

__all__ = ["CacheInfo", "clear_caches", "list_caches"]


@dataclass(frozen=True)
class CacheInfo:
    """One cache: the decoded samples of a data set, or its indexes and copies.

    Attributes:
        path: Its folder.
        data: The data that it is for.
        size: Its size in bytes.

    Example:

    ```python
    total = sum(cache.size for cache in ks.caches.list_caches())
    ```
    """

    path: str
    data: str
    size: int


def list_caches(folder: str | os.PathLike[str] | None = None) -> list[CacheInfo]:
    """Return a `CacheInfo` for each cache.

    Args:
        folder: Where to look. By default it is the user's cache folder.

    Example:

    ```python
    ks.caches.list_caches("my_cache")
    ```
    """
    return [info for info, _ in _find(folder)]


def clear_caches(
    folder: str | os.PathLike[str] | None = None, matching: str = ""
) -> list[CacheInfo]:
    """Delete caches, and return a `CacheInfo` for each.

    Args:
        folder: As for `list_caches`.
        matching: Delete only those whose `data` contains this text.

    Example:

    ```python
    ks.caches.clear_caches(matching="photos")
    ```
    """
    check_kind("matching", matching, str, "text")
    found = [(info, files) for info, files in _find(folder) if matching in info.data]
    for info, files in found:
        delete(Path(info.path), files)
    return [info for info, _ in found]


def _find(folder: str | os.PathLike[str] | None) -> Iterator[tuple[CacheInfo, list[Path]]]:
    check_kind("folder", folder, str | os.PathLike | None, "a path")
    root = user_cache_folder() if folder is None else Path(folder).expanduser()
    for path, data, files in (*_sample_caches(root), *_copies(root)):
        if files:
            yield CacheInfo(str(path), data, sum(file.stat().st_size for file in files)), files


def _sample_caches(root: Path) -> Iterator[tuple[Path, str, list[Path]]]:
    for path in sorted(root.glob(f"{SAMPLES_PREFIX}*")):
        if data := read_about(path).get("data"):
            yield path, str(data), files_of(path)


def _copies(root: Path) -> Iterator[tuple[Path, str, list[Path]]]:
    for path in derived_folders.folders_in(root):
        about = derived_folders.read_about(path)
        data = f"of {about.data}" if about else "in another format"
        yield path, f"Indexes and copies {data}", derived_folders.files_in(path)
