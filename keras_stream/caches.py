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
from keras_stream._util.files import (
    COPIES_PREFIX,
    COPY_FILE,
    INDEX_FOLDER,
    SAMPLES_PREFIX,
    SHARD_FILE,
    user_cache_folder,
)
from keras_stream.cache.folder import delete, files_of, read_about

__all__ = ["CacheInfo", "clear_caches", "list_caches"]


@dataclass(frozen=True)
class CacheInfo:
    """One cache.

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
    for path in sorted(root.iterdir()) if root.is_dir() else ():
        data, files = None, []
        if path.is_symlink() or not path.is_dir():
            continue
        if path.name == INDEX_FOLDER:
            data = "TFRecord indexes and inflated shards"
            files = [file for file in path.iterdir() if SHARD_FILE.fullmatch(file.name)]
        elif path.name.startswith(SAMPLES_PREFIX):
            data, files = str(read_about(path).get("data", "")), files_of(path)
        elif path.name.startswith(COPIES_PREFIX):
            data = f"Index and copies of {read_about(path).get('data', 'a file')}"
            files = [file for file in path.iterdir() if COPY_FILE.fullmatch(file.name)]
        if data and files:
            yield CacheInfo(str(path), data, sum(file.stat().st_size for file in files)), files
