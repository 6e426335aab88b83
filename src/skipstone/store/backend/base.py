"""The interface to a lake's storage, and the names of the files and folders in it.

It also reads and writes the *marker*, the small file that makes a folder or an S3 prefix a lake.
"""

from __future__ import annotations

import json
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from skipstone.common.record_format import RecordFormat
from skipstone.errors import CorruptionError, OperationalError

MARKER = "skipstone.json"
CATALOG_FILE = "skipstone.db"
ACCOUNTS = "accounts"
DATA = "data"
ICEBERG = "iceberg"
SUMMARY_FILE = "summary.bin"
SPILL = "spill-"
OWN_FOLDER = re.compile(f"({DATA}/|{SPILL})[0-9a-f]{{32}}")
"""Matches a folder of data or of spill. Nothing else in a lake is ever deleted as a leftover."""

# Prefixes, so that they also cover SQLite's companion files, and a marker that is being written.
_ALLOWED_WITHOUT_MARKER = (CATALOG_FILE, MARKER, ".DS_Store", "lost+found", ".gitkeep")


class LakeMarker(NamedTuple):
    """The contents of the file skipstone.json, which marks a location as a lake.

    The catalog stores the same values, which ties a catalog and a location to each other.
    """

    uuid: str
    format_version: int
    is_encrypted: bool = False

    def as_json(self) -> bytes:
        return json.dumps(_MARKER_FORMAT.write(self)).encode() + b"\n"


_MARKER_FORMAT = RecordFormat(LakeMarker, "uuid", "format_version", "is_encrypted")


class FolderListing(NamedTuple):
    """A folder's listing: its files' sizes by path, and its last write, in seconds since 1970."""

    sizes: dict[str, int]
    modified: float


def data_folder(folder_id: str) -> str:
    """Return a data folder's path. The id of a folder outside the lake is its absolute path."""
    return folder_id if os.path.isabs(folder_id) else f"{DATA}/{folder_id}"


class StorageBackend(ABC):
    """The store of bytes under one lake: a local folder, or a prefix in an S3 bucket.

    Paths are relative to the lake's root. Reading a file that is missing, or that does not have the
    expected size, raises CorruptionError.

    Attributes:
        name: The absolute path or the URL of the lake's root.
    """

    name: str
    is_remote = False

    def display_path(self, path: str) -> str:
        """Return the absolute path or URL by which users and other programs know the file."""
        return path if os.path.isabs(path) or "://" in path else f"{self.name}/{path}"

    def read_marker(self) -> LakeMarker | None:
        """Return the lake's marker, or None if the location is free to become a lake.

        Raise if the location has no marker, but has files other than a catalog or the system's own.
        """
        names = self.list_names("")
        if MARKER in names:
            try:
                marker = json.loads(self.get(MARKER))
                version, is_encrypted = marker["format_version"], marker.get("is_encrypted")
                return LakeMarker(marker.get("uuid"), int(version), bool(is_encrypted))
            except (ValueError, KeyError, TypeError, AttributeError):
                raise CorruptionError(f'"{self.display_path(MARKER)}" is damaged.') from None
        if unrelated := sorted(
            name for name in names if not name.startswith(_ALLOWED_WITHOUT_MARKER)
        ):
            raise OperationalError(
                f'"{self.name}" is not a Skipstone lake: it has no {MARKER}, and holds other '
                f'files, such as "{unrelated[0]}". Name a new or empty folder.'
            )
        return None

    def write_marker(self, marker: LakeMarker) -> None:
        """Write the marker, unless there is one already."""
        self.put_if_absent(MARKER, marker.as_json())

    def replace_marker(self, marker: LakeMarker) -> None:
        self.put(MARKER, len(data := marker.as_json()), [data])

    def missing_file_error(self, path: str) -> CorruptionError:
        return CorruptionError(f'The file "{self.display_path(path)}" is missing.')

    def check_size(self, path: str, found: int, written: int) -> None:
        if found != written:
            raise CorruptionError(
                f'The file "{self.display_path(path)}" is damaged: it has {found:,} bytes, '
                f"and was written with {written:,}."
            )

    def create(self) -> None:  # noqa: B027
        """Make the location ready for its first file."""

    def cached_bytes(self, path: str, size: int) -> int:
        """Return the space that the file takes in the disk cache."""
        return 0

    def evict(self, path: str, size: int) -> None:  # noqa: B027
        """Drop any cached bytes of the file, which may be out of date."""

    def prefetch(self, path: str, size: int) -> None:  # noqa: B027
        """Hint that the file's end will soon be read."""

    @abstractmethod
    def list_names(self, folder: str) -> list[str]:
        """Return the names of the files and folders in a folder; none if it does not exist."""

    @abstractmethod
    def size(self, path: str) -> int: ...

    @abstractmethod
    def get(self, path: str) -> bytes:
        """Return a whole file, bypassing any cache."""

    @abstractmethod
    def read(self, path: str, size: int, start: int, end: int, bypass_cache: bool = False) -> bytes:
        """Return the bytes from `start` up to `end` of a file that should have this `size`."""

    @abstractmethod
    def put(self, path: str, size: int, chunks: Iterable[bytes], fill_cache: bool = False) -> None:
        """Write or replace a file, durably and atomically.

        Args:
            chunks: The file's bytes. They may be iterated more than once.
            fill_cache: Also put the bytes in the cache, if there is one, as they will soon be read.
        """

    @abstractmethod
    def put_if_absent(self, path: str, data: bytes) -> None:
        """Like `put`, but leave the file as it is if it exists."""

    @abstractmethod
    def list_folders(self, names: Collection[str] | None) -> dict[str, FolderListing]:
        """List these folders or, given None, all whose paths match OWN_FOLDER."""

    @abstractmethod
    def delete_folders(self, folders: Mapping[str, FolderListing]) -> None:
        """Delete folders, given their listings from `list_folders`."""

    @abstractmethod
    def delete_files(self, paths: Collection[str]) -> None: ...

    @abstractmethod
    def destroy(self) -> None:
        """Delete everything under the lake's root."""
