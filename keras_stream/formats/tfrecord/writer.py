"""Writes typed TFRecord shards, which appear all at once."""

import contextlib
import os
import re
import secrets
import shutil
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from keras_stream._util.checks import check_choice, check_integer, some_of
from keras_stream._util.progress import progress_bar
from keras_stream.errors import (
    ArgumentError,
    DataError,
    ExistingFileError,
    Fix,
    KerasStreamError,
    StorageError,
    warn,
)
from keras_stream.formats.tfrecord.encoder import RecordEncoder
from keras_stream.formats.tfrecord.feature import as_features
from keras_stream.formats.tfrecord.framing import COMPRESSIONS, BlockDeflater, frame
from keras_stream.storage.listing import as_path
from keras_stream.storage.local import Storage

NUMBERED = re.compile(r"(?P<prefix>.*)-\d{5,}-of-(?P<total>\d{5,})(\..*)?")
_SUFFIXES = {None: ".tfrecord", "GZIP": ".tfrecord.gz", "ZLIB": ".tfrecord.zz"}


def _marker_name(prefix: str) -> str:
    return f".{prefix}.unfinished"


class Destination:
    """The folder for a set of shards, which stay hidden until all are complete."""

    def __init__(
        self, directory: str, prefix: str, compression: str | None, overwrite: bool
    ) -> None:
        if not isinstance(prefix, str) or not re.fullmatch(r"[^./\\\0][^/\\\0]*", prefix):
            raise ArgumentError(
                f"The prefix {prefix!r} cannot start the name of a shard.",
                Fix("prefix", purpose="with text that has no slash and no leading dot"),
            )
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
                f"{some_of([path.name for path in existing])}.",
                Fix("overwrite", "True", "to replace them, or choose another folder"),
                Fix("prefix", purpose="to keep both"),
            )


def check_not_half_published(storage: Storage, paths: Sequence[str]) -> None:
    """Refuse shards whose writer was stopped while it gave them their names."""
    found = ((os.path.dirname(path), NUMBERED.fullmatch(os.path.basename(path))) for path in paths)
    for folder, prefix in {(folder, match["prefix"]) for folder, match in found if match}:
        if storage.has_optional(storage.join(folder, _marker_name(prefix))):
            raise DataError(
                f"The shards named {prefix!r} in {folder!r} are incomplete: their writer was "
                "stopped before it finished. Write them again."
            )


DEFAULT_SHARD_BYTES = 256 << 20
# The schema is repeated so that damage at the start of a shard does not lose it.
RECORDS_WITH_SCHEMA = frozenset({0, 1, 16, 256, 4096})


def check_compression(compression: Any) -> str | None:
    name = compression.upper() if isinstance(compression, str) else compression
    check_choice("compression", name or None, COMPRESSIONS)
    return name or None


def make_encoder(features: Any, class_names: Mapping[str, Sequence[str]] | None) -> RecordEncoder:
    if not isinstance(class_names, Mapping | None):
        raise ArgumentError(
            '`class_names` must map a feature to its names, as in {"label": ["cat", "dog"]}.'
        )
    names = {name: list(map(str, values)) for name, values in (class_names or {}).items()}
    return RecordEncoder(as_features(features or {}), names)


class ShardFile:
    """One shard being written."""

    def __init__(self, path: Path, compression: str | None) -> None:
        self.records = 0
        self.file = path.open("wb")
        self._deflater = BlockDeflater(compression) if compression else None
        self.size = self.file.write(self._deflater.header) if self._deflater else 0

    def write(self, record: bytes) -> None:
        parts = frame(record)
        if self._deflater:
            parts = [self._deflater.add(b"".join(parts))]
        for part in parts:
            self.size += self.file.write(part)
        self.records += 1

    def finish(self) -> None:
        with self.file:
            if self._deflater:
                self.file.write(self._deflater.finish())
            self.file.flush()
            os.fsync(self.file.fileno())


class TFRecordWriter:
    """Writes dicts of arrays, numbers, text and encoded images as standard TFRecord shards.

    Each feature's dtype, shape and encoding is stored inside every shard. The first sample fixes
    the keys, dtypes and ranks; sizes may vary. The shards appear only when `close` succeeds.

    Args:
        directory: The folder to write into. It is created if need be.
        compression: `None`, `"GZIP"` or `"ZLIB"`. Compressed shards still allow random access.
        prefix: Shards are named `<prefix>-00000-of-00003.tfrecord`.
        shard_size: Start a new shard after this many bytes. 256 MiB by default.
        features: `ks.Feature`s that samples must match, for some or all names.
        class_names: Names to store with a label, as in `{"label": ["cat", "dog"]}`.
        overwrite: Replace existing shards with this prefix, once the new ones are complete.

    Example:

    ```python
    with ks.TFRecordWriter("written", prefix="train") as writer:
        writer.write({"depth": np.zeros((4, 4)), "label": 3})
    print(writer.paths)
    ```
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        compression: str | None = None,
        *,
        prefix: str = "data",
        shard_size: int = DEFAULT_SHARD_BYTES,
        features: Mapping[str, Any] | None = None,
        class_names: Mapping[str, Sequence[str]] | None = None,
        overwrite: bool = False,
    ) -> None:
        self.paths: list[str] = []
        """The shards, once the writer is closed."""
        self._compression = check_compression(compression)
        self._shard_size = check_integer("shard_size", shard_size, 1)
        self._encoder = make_encoder(features, class_names)
        folder = as_path("directory", directory)
        self._destination = Destination(folder, prefix, self._compression, overwrite)
        self._staging = self._destination.staging(secrets.token_hex(4))
        self._parts: list[Path] = []
        self._shard: ShardFile | None = None
        self._offered = 0
        self._clean_up = weakref.finalize(self, _discard, self._staging, os.getpid(), self._parts)

    def write(self, sample: Mapping[str, Any]) -> None:
        """Add one sample. One that is refused leaves the writer as it was.

        Args:
            sample: A dict of arrays, numbers, text and the bytes of image files.

        Example:

        ```python
        with ks.TFRecordWriter("texts") as writer:
            writer.write({"text": "hello", "tokens": np.int32([7, 12])})
        ```
        """
        self._check_open()
        self._offered += 1
        full = self._shard is None or self._shard.size >= self._shard_size
        number = 0 if full or self._shard is None else self._shard.records
        try:
            record = self._encoder.encode(sample, number in RECORDS_WITH_SCHEMA)
        except DataError as error:
            raise error.within(f"Sample {self._offered - 1} is refused: ") from None
        with self._abandon_on_failure():
            if full:
                self._finish_shard()
                self._parts.append(self._staging / f".{len(self._parts)}")
                self._shard = ShardFile(self._parts[-1], self._compression)
            assert self._shard is not None
            self._shard.write(record)

    def close(self) -> list[str]:
        """Give the shards their names and return their paths, also as `paths`. `with` calls this.

        Example:

        ```python
        writer = ks.TFRecordWriter("numbers")
        writer.write({"n": 1})
        paths = writer.close()
        ```
        """
        if not self.paths:
            self._check_open()
            with self._abandon_on_failure():
                if not self._parts:
                    raise ArgumentError("There are no samples to write, so no shard was made.")
                self._finish_shard()
                self.paths = self._destination.publish(self._parts)
            self._abandon()
        return self.paths

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        if kind is None:
            self.close()
        else:
            self._abandon()

    def _check_open(self) -> None:
        if not self._clean_up.alive:
            raise ArgumentError("This writer is closed, or has failed. Make a new one.")

    def _finish_shard(self) -> None:
        if self._shard is not None:
            self._shard.finish()

    @contextlib.contextmanager
    def _abandon_on_failure(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._abandon()
            if isinstance(error, OSError) and not isinstance(error, KerasStreamError):
                raise StorageError(
                    f"Writing to {str(self._destination.directory)!r} failed: {error}. "
                    "The unfinished shards were removed. Free some space and write them again."
                ) from error
            raise

    def _abandon(self) -> None:
        if self._shard is not None:
            with contextlib.suppress(OSError):
                self._shard.file.close()
        self._parts.clear()
        self._clean_up()


def _discard(staging: Path, owner: int, parts: list[Path]) -> None:
    if owner == os.getpid():
        shutil.rmtree(staging, ignore_errors=True)
        if parts:
            warn("A TFRecordWriter was never closed, so its shards were discarded. Use `with`.")


def write_tfrecords(
    samples: Iterable[Mapping[str, Any]],
    directory: str | os.PathLike[str],
    compression: str | None = None,
    *,
    verbose: bool = True,
    **options: Any,
) -> list[str]:
    """Write an iterable of dicts as typed shards, and return their paths.

    Args:
        samples: Dicts of arrays, numbers, text and the bytes of image files.
        directory: The folder to write into.
        compression: `None`, `"GZIP"` or `"ZLIB"`.
        verbose: Show a progress bar.
        **options: `prefix`, `shard_size`, `features`, `class_names` and `overwrite`, as for
            `TFRecordWriter`.

    Example:

    ```python
    samples = ({"wave": np.sin(np.arange(n)), "label": n % 2} for n in range(1, 100))
    paths = ks.write_tfrecords(samples, "waves", compression="ZLIB")
    ```
    """
    is_iterable = hasattr(samples, "__iter__") or hasattr(samples, "__getitem__")
    if isinstance(samples, Mapping) or not is_iterable:
        raise ArgumentError(
            "`samples` must be an iterable of dicts, one for each sample, not one dict of columns. "
            f"Received a {type(samples).__name__}."
        )
    total = None
    if isinstance(samples, Sized) and not hasattr(samples, "cardinality"):  # tf.data may not know.
        total = len(samples)
    with (
        TFRecordWriter(directory, compression, **options) as writer,
        progress_bar("Writing", "samples", total, verbose) as bar,
    ):
        for sample in samples:
            writer.write(sample)
            bar.update(1)
    return writer.paths
