"""The interface through which tables read and write a lake's files."""

from __future__ import annotations

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import replace

import pyarrow as pa

from skipstone.errors import ConflictError
from skipstone.model.state.cube import DataFile
from skipstone.store.backend.base import StorageBackend
from skipstone.store.backend.external_files import ExternalFiles, FileInfo
from skipstone.store.checksums import (
    ByteRange,
    ChunkLayout,
    Chunks,
    ReadRange,
    damaged_file,
    is_intact,
    new_tail,
)
from skipstone.store.crypto.encryption import EncryptionKey

CHUNK_BYTES = 4 << 20


def _file_info(file: DataFile) -> FileInfo:
    assert file.external is not None
    return FileInfo(file.path, file.bytes, file.external.modified, file.external.changed)


class Store(ABC):
    """A lake's files, as tables use them, wherever they lie and whether or not they are encrypted.

    New files are written into a new folder. They are *pending* until `make_durable` is called for
    that folder, which must happen before a commit names it. Paths are relative to the lake's root.
    Sizes and checksums are those of the unencrypted bytes.

    Attributes:
        backend: Stores the lake's own bytes.
        external_files: Reads the files that the lake does not own, as of an external table.
    """

    def __init__(self, backend: StorageBackend, external_files: ExternalFiles) -> None:
        self.backend, self.external_files = backend, external_files

    def display_path(self, path: str) -> str:
        """Return the absolute path or URL by which users and other programs know the file."""
        return self.backend.display_path(path)

    def url(self, file: DataFile) -> str:
        """Return the path or URL by which DuckDB reads a data file, external or not."""
        if file.external:
            return self.external_files.url(_file_info(file))
        return self._own_url(file)

    def write(self, path: str, data: bytes) -> None:
        self.write_chunks(path, [data])

    def add_checksums(self, file: DataFile, layout: ChunkLayout) -> DataFile:
        """Put a checksum table into a pending file, and return the file as it then is."""
        tail, start = new_tail(self._reader(file), file.bytes, layout), layout.offsets[-1]
        self.write_at(file.path, start, tail)
        return replace(file, bytes=start + len(tail), checksum=zlib.crc32(tail), tail_start=start)

    def is_unchanged(self, file: DataFile) -> bool:
        """Whether an external file still has the size and times with which it was listed."""
        return self.external_files.is_unchanged(_file_info(file))

    def verify(self, file: DataFile, content: bool = True, bypass_cache: bool = False) -> None:
        """Raise CorruptionError unless the file has the size and checksums that were recorded.

        An external file has no checksum. If its size or times have changed, raise ConflictError.

        Args:
            content: If False, check only the size.
            bypass_cache: Read the stored file, even if the cache has a copy.
        """
        path = self.display_path(file.path)
        if file.external:
            if not self.is_unchanged(file):
                raise ConflictError(f'"{path}" was changed or removed while it was being read.')
        elif not content:
            self.read_range(file.path, file.bytes, file.bytes - 1, 1)
        elif file.checksum is not None:
            read = self._reader(file, bypass_cache)
            if not is_intact(read, file.bytes, file.tail_start, file.checksum):
                raise damaged_file(path)

    @abstractmethod
    def verify_ahead(self, file: DataFile, wanted: tuple[Chunks, ...]) -> None:
        """Make sure that no damaged byte of these chunks can be read through `url` or `open`.

        It raises CorruptionError, either now or when the byte is read.
        """

    @abstractmethod
    def read_verified(self, file: DataFile, ranges: Sequence[ByteRange]) -> list[bytes]:
        """Return parts of one of the lake's own data files, or raise CorruptionError."""

    def needs_verifying(self, file: DataFile, wanted: tuple[Chunks, ...]) -> bool:
        """Whether `verify_ahead` may have anything to read."""
        return False

    def cached_bytes(self, files: Iterable[DataFile]) -> int:
        """Return how much of these files the disk cache has."""
        return 0

    def prefetch(self, files: Sequence[DataFile]) -> None:  # noqa: B027
        """Hint that the footers of these files will soon be read."""

    def active_key(self, owner_id: str) -> EncryptionKey | None:
        """Return the encryption key for a table's new files, or None if the lake has no keys."""
        return None

    def set_folder_key(self, folder: str, key: EncryptionKey | None) -> None:  # noqa: B027
        """Fix a folder's encryption key, so that all processes that write there use one key."""

    def folder_key_id(self, folder: str) -> str | None:
        """Return the id of the encryption key under which this store wrote a folder, if any."""
        return None

    def release(self, folder: str) -> None:  # noqa: B027
        """Forget a folder's encryption key, once its writer is done with the folder."""

    def _reader(self, file: DataFile, bypass_cache: bool = False) -> ReadRange:
        def read(start: int, end: int) -> bytes:
            return self.read_range(file.path, file.bytes, start, end - start, bypass_cache)

        return read

    def _own_url(self, file: DataFile) -> str:
        return self.locate(file.path, file.bytes)

    @abstractmethod
    def locate(self, path: str, size: int | None = None) -> str:
        """Return DuckDB's path or URL for a file. Give the `size` unless the file is pending."""

    @abstractmethod
    def open(self, file: DataFile) -> pa.NativeFile: ...

    @abstractmethod
    def read(self, path: str, size: int | None = None) -> bytes: ...

    @abstractmethod
    def read_range(
        self, path: str, size: int, start: int, count: int, bypass_cache: bool = False
    ) -> bytes: ...

    @abstractmethod
    def create_folder(self, folder: str) -> None: ...

    @abstractmethod
    def write_chunks(self, path: str, chunks: Iterable[bytes]) -> int:
        """Write a pending file, and return its size."""

    @abstractmethod
    def write_at(self, path: str, offset: int, data: bytes) -> None:
        """Overwrite a pending file from an offset on, which may lengthen it."""

    @abstractmethod
    def rename(self, folder: str, new_folder: str) -> None:
        """Rename a pending folder, or a pending file."""

    @abstractmethod
    def make_durable(self, folder: str, owner_id: str) -> None:
        """Make the folder's files so far survive a loss of power.

        In an encrypted lake, they are encrypted under the key of the table `owner_id`.
        """

    @abstractmethod
    def discard(self, path: str) -> None:
        """Remove a file or folder that no commit names, as far as that is possible."""
