"""Where a lake's files lie: a folder, or a prefix in a bucket. Paths are relative to it."""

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
"""That of a cube or of spilled data. Nothing else in a lake is ever deleted as a leftover."""

_HARMLESS = (CATALOG_FILE, MARKER, ".DS_Store", "lost+found", ".gitkeep")


class LakeMarker(NamedTuple):
    """Written both in the place and in the catalog, which ties them together."""

    uuid: str
    format_version: int
    is_encrypted: bool = False

    def as_json(self) -> bytes:
        return json.dumps(_MARKER_FORMAT.write(self)).encode() + b"\n"


_MARKER_FORMAT = RecordFormat(LakeMarker, "uuid", "format_version", "is_encrypted")


class Folder(NamedTuple):
    """The sizes of its files by path, and when the last was written, in seconds."""

    sizes: dict[str, int]
    modified: float


def data_folder(folder_id: str) -> str:
    """The id of a folder outside the lake is its absolute path."""
    return folder_id if os.path.isabs(folder_id) else f"{DATA}/{folder_id}"


class StorageBackend(ABC):
    """Reading a file that is missing, or has another size, raises CorruptionError."""

    name: str
    is_remote = False

    def show(self, path: str) -> str:
        """As other programs know the file."""
        return path if os.path.isabs(path) or "://" in path else f"{self.name}/{path}"

    def identity(self) -> LakeMarker | None:
        """None if it is absent or empty, and so may become a lake."""
        names = self.names("")
        if MARKER in names:
            try:
                marker = json.loads(self.get(MARKER))
                version, is_encrypted = marker["format_version"], marker.get("is_encrypted")
                return LakeMarker(marker.get("uuid"), int(version), bool(is_encrypted))
            except (ValueError, KeyError, TypeError, AttributeError):
                raise CorruptionError(f'"{self.show(MARKER)}" is damaged.') from None
        if strangers := sorted(name for name in names if not name.startswith(_HARMLESS)):
            raise OperationalError(
                f'"{self.name}" is not a Skipstone lake: it has no {MARKER}, and holds other '
                f'files, such as "{strangers[0]}". Name a new or empty folder.'
            )
        return None

    def write_identity(self, identity: LakeMarker) -> None:
        self.put_new(MARKER, identity.as_json())

    def replace_identity(self, identity: LakeMarker) -> None:
        self.put(MARKER, len(data := identity.as_json()), [data])

    def missing(self, path: str) -> CorruptionError:
        return CorruptionError(f'The file "{self.show(path)}" is missing.')

    def check_size(self, path: str, found: int, written: int) -> None:
        if found != written:
            raise CorruptionError(
                f'The file "{self.show(path)}" is damaged: it has {found:,} bytes, '
                f"and was written with {written:,}."
            )

    def create(self) -> None:  # noqa: B027
        """Make it ready for its first file."""

    def forget(self, path: str, size: int) -> None:  # noqa: B027
        """What a cache has of the file may be out of date."""

    def prefetch(self, path: str, size: int) -> None:  # noqa: B027
        """The file's end will soon be read."""

    @abstractmethod
    def names(self, folder: str) -> list[str]:
        """Of the files and folders in it, if it is there."""

    @abstractmethod
    def size(self, path: str) -> int: ...

    @abstractmethod
    def get(self, path: str) -> bytes:
        """The whole file, from no cache."""

    @abstractmethod
    def read(self, path: str, size: int, start: int, end: int, afresh: bool = False) -> bytes:
        """A part of a file of that `size`."""

    @abstractmethod
    def put(self, path: str, size: int, chunks: Iterable[bytes], is_hot: bool = False) -> None:
        """Durably and at one stroke. `chunks` may be gone through again. If hot, it is cached."""

    @abstractmethod
    def put_new(self, path: str, data: bytes) -> None:
        """The same, but a file that is there stays as it is."""

    @abstractmethod
    def folders(self, names: Collection[str] | None) -> dict[str, Folder]:
        """These, or all of the form OWN_FOLDER."""

    @abstractmethod
    def delete(self, folders: Mapping[str, Folder]) -> None: ...

    @abstractmethod
    def delete_files(self, paths: Collection[str]) -> None: ...

    @abstractmethod
    def destroy(self) -> None:
        """Remove all that it holds."""
