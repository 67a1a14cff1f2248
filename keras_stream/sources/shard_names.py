"""How a set of shards is named, and how it appears all at once."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from keras_stream.checks import some_of
from keras_stream.errors import ArgumentError, DataError, ExistingFileError, StorageError
from keras_stream.sources.storage import Storage

NUMBERED = re.compile(r"(?P<prefix>.*)-\d{5,}-of-(?P<total>\d{5,})(\..*)?")
_SUFFIXES = {None: ".tfrecord", "GZIP": ".tfrecord.gz", "ZLIB": ".tfrecord.zz"}


def _marker_name(prefix: str) -> str:
    return f".{prefix}.unfinished"


class Destination:
    """Shards are written into a hidden folder, and get their real names when all are complete."""

    def __init__(
        self, directory: str, prefix: str, compression: str | None, overwrite: bool
    ) -> None:
        if not isinstance(prefix, str) or not re.fullmatch(r"[^./\\\0][^/\\\0]*", prefix):
            raise ArgumentError(f"`prefix` must be the start of a file name. Received: {prefix!r}.")
        if "://" in directory:
            raise ArgumentError("Shards are written to a local folder. Upload them afterwards.")
        self.directory = Path(directory)
        self._prefix = prefix
        self._suffix = _SUFFIXES[compression]
        self._overwrite = overwrite
        self._absolute = self.directory.absolute()
        self._marker = self._absolute / _marker_name(prefix)
        try:
            self._absolute.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StorageError(
                f"{directory!r} cannot be made a folder: {error.strerror}."
            ) from None
        self._check_free()

    def staging(self, name: str) -> Path:
        folder = self._absolute / f".{self._prefix}.{name}.partial"
        folder.mkdir(exist_ok=True)
        return folder

    def publish(self, parts: Sequence[Path]) -> list[str]:
        self._check_free()
        # Renaming many files is not atomic; readers refuse the set while the marker is there.
        self._marker.touch()
        for old in self._existing():
            old.unlink()
        names = [
            f"{self._prefix}-{n:05}-of-{len(parts):05}{self._suffix}" for n in range(len(parts))
        ]
        for part, name in zip(parts, names, strict=True):
            part.replace(self._absolute / name)
        self._marker.unlink()
        return [str(self.directory / name) for name in names]

    def _existing(self) -> list[Path]:
        found = ((path, NUMBERED.fullmatch(path.name)) for path in self._absolute.iterdir())
        return sorted(path for path, match in found if match and match["prefix"] == self._prefix)

    def _check_free(self) -> None:
        if not (self._overwrite or self._marker.exists()) and (existing := self._existing()):
            raise ExistingFileError(
                f"{str(self.directory)!r} already holds "
                f"{some_of([path.name for path in existing])}. Pass `overwrite=True` to replace "
                f"them, or choose another folder or `prefix`."
            )


def check_not_half_published(storage: Storage, paths: Sequence[str]) -> None:
    found = ((os.path.dirname(path), NUMBERED.fullmatch(os.path.basename(path))) for path in paths)
    for folder, prefix in {(folder, match["prefix"]) for folder, match in found if match}:
        if storage.is_file(storage.join(folder, _marker_name(prefix))):
            raise DataError(
                f"The shards named {prefix!r} in {folder!r} are incomplete: their writer was "
                "stopped before it finished. Write them again."
            )
