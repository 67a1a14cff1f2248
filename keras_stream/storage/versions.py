"""What servers say about the size and version of a file."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import xxhash

# Each fsspec file system has its own words. Those for the content come before those for a time.
_VERSION_FIELDS = (
    *("ETag", "etag", "generation", "md5Hash", "blob_id", "xet_hash", "oid", "sha", "hex"),
    *("checksum", "content_hash", "md5Checksum", "CRC"),
    *("mtime", "LastModified", "Last-Modified", "last_modified", "modified", "modify"),
    *("modificationTime", "modifiedTime", "updated", "created"),
)


class Facts(NamedTuple):
    """What is known of a file without reading it."""

    size: int | None
    version: int
    """0 where the server names none."""
    only_whole: bool = False
    is_folder: bool = False
    generation: str | None = None
    """By this, Google's storage sends one version and no other."""

    @classmethod
    def of(cls, info: Mapping[str, Any]) -> "Facts":
        """From what fsspec's `info` or `ls` gives."""
        version = next((str(info[field]) for field in _VERSION_FIELDS if info.get(field)), "")
        # Such an object of Google's storage arrives inflated, but has its stored size listed.
        size = None if info.get("contentEncoding") == "gzip" else info.get("size")
        return cls(
            None if size is None else int(size),
            version_of(version),
            only_whole=size is None,
            is_folder=info["type"] == "directory",
            generation=info.get("generation"),
        )


class Answer(NamedTuple):
    """The bytes of a file or range, with what the server said of the file that they are from."""

    content: bytes
    version: int = 0
    file_size: int | None = None

    def fits(self, facts: Facts) -> bool:
        """True unless it shows that it is from another version."""
        is_same = not (self.version and facts.version) or self.version == facts.version
        return is_same and self.file_size in (None, facts.size)


def version_of(text: str) -> int:
    """A number for the version that a server names, or 0 where it names none."""
    return digest_version(text.strip('"').encode(errors="replace")) if text else 0


def digest_version(content: bytes) -> int:
    return int(xxhash.xxh3_64_intdigest(content)) >> 1
