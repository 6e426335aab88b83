"""A lake's files, as tables use them. A folder is a draft until it has been made durable."""

from __future__ import annotations

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa

from skipstone.errors import ConflictError, CorruptionError
from skipstone.model.state.cube import DataFile
from skipstone.store.backend.base import StorageBackend
from skipstone.store.backend.external_files import ExternalFiles, FileInfo
from skipstone.store.crypto.encryption import EncryptionKey

CHUNK_BYTES = 4 << 20


def _entry_of(file: DataFile) -> FileInfo:
    assert file.foreign is not None
    return FileInfo(file.path, file.bytes, file.foreign.modified, file.foreign.changed)


class Store(ABC):
    """`outside` has the files that are not the lake's, such as those of an external table."""

    def __init__(self, place: StorageBackend, external_files: ExternalFiles) -> None:
        self.place, self.external_files = place, external_files

    def show(self, path: str) -> str:
        return self.place.show(path)

    def url(self, file: DataFile) -> str:
        """By which DuckDB reads it."""
        if file.foreign:
            return self.external_files.url(_entry_of(file))
        return self.locate(file.path, file.bytes)

    def write(self, path: str, data: bytes) -> None:
        self.write_pieces(path, [data])

    def checksum(self, file: DataFile, afresh: bool = False) -> int:
        """CRC-32."""
        checksum = 0
        for chunk in self._chunks(file, afresh):
            checksum = zlib.crc32(chunk, checksum)
        return checksum

    def is_unchanged(self, file: DataFile) -> bool:
        """Whether another writer's file is still the one that was listed."""
        return self.external_files.is_there(_entry_of(file))

    def verify(self, file: DataFile, content: bool = True, afresh: bool = False) -> None:
        """Raise CorruptionError unless the file has the size, and `content`, that it was given.

        Unless `afresh`, a cache may speak for it.
        """
        path = self.show(file.path)
        if file.foreign:
            if not self.is_unchanged(file):
                raise ConflictError(f'"{path}" was changed or removed while it was being read.')
        elif not content:
            self.read_range(file.path, file.bytes, file.bytes - 1, 1)
        elif self.checksum(file, afresh) != file.checksum:
            raise CorruptionError(f'The data file "{path}" is damaged: its checksum has changed.')

    def prefetch(self, files: Sequence[DataFile]) -> None:  # noqa: B027
        """Their footers will soon be read."""

    def active_key(self, owner_id: str) -> EncryptionKey | None:
        return None

    def reserve(self, folder: str, key: EncryptionKey | None) -> None:  # noqa: B027
        """Several processes are to make files durable in it, all under that key."""

    def key_of(self, folder: str) -> str | None:
        """The id of the key under which a folder was made durable."""
        return None

    def release(self, folder: str) -> None:  # noqa: B027
        """Its writer is done with it."""

    def _chunks(self, file: DataFile, afresh: bool) -> Iterator[bytes]:
        for start in range(0, file.bytes, CHUNK_BYTES):
            count = min(CHUNK_BYTES, file.bytes - start)
            yield self.read_range(file.path, file.bytes, start, count, afresh)

    @abstractmethod
    def locate(self, path: str, size: int | None = None) -> str:
        """For DuckDB. Only a draft can do without its size."""

    @abstractmethod
    def open(self, file: DataFile) -> pa.NativeFile: ...

    @abstractmethod
    def read(self, path: str, size: int | None = None) -> bytes: ...

    @abstractmethod
    def read_range(
        self, path: str, size: int, start: int, count: int, afresh: bool = False
    ) -> bytes: ...

    @abstractmethod
    def create_folder(self, folder: str) -> None: ...

    @abstractmethod
    def write_pieces(self, path: str, pieces: Iterable[bytes]) -> int:
        """Gives the file's size."""

    @abstractmethod
    def rename(self, folder: str, new_folder: str) -> None:
        """Of a draft, or of one of its files."""

    @abstractmethod
    def make_durable(self, folder: str, owner_id: str) -> None:
        """Afterwards, its files so far survive a loss of power. The owner's key seals them."""

    @abstractmethod
    def discard(self, path: str) -> None:
        """Remove a file or folder that no commit names, as far as that is possible."""
