"""The store of a lake that is in S3, or encrypted. Its drafts are scratch files."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache, partial

import pyarrow as pa

from skipstone.errors import Error
from skipstone.model.state.cube import DataFile
from skipstone.store.backend.base import StorageBackend
from skipstone.store.backend.external_files import ExternalFiles, FileInfo
from skipstone.store.backend.file_handles import Handle, Ranges, Readable
from skipstone.store.crypto.encryption import (
    DecryptingReader,
    EncryptingStream,
    EncryptionKey,
    KeyProvider,
    plain_size,
    sealed_size,
)
from skipstone.store.spill import scratch_files
from skipstone.store.spill.scratch_files import Scratch
from skipstone.store.store import CHUNK_BYTES, Store

PREFIX = "s3://~lake/"
"""No bucket can have this name. DuckDB keeps what it has read of such URLs in its memory."""

_DRAFTS = f"{scratch_files.PREFIX}drafts/"
_UPLOADS = 4
_OPEN_FILES = 4096
_PREFETCHED_FILES = 64


class StagedStore(Store):
    """It is also DuckDB's mount for URLs with the PREFIX."""

    def __init__(
        self,
        place: StorageBackend,
        external_files: ExternalFiles,
        drafts: Scratch,
        keys: KeyProvider | None,
    ) -> None:
        super().__init__(place, external_files)
        self.caches_writes = True
        self._drafts, self._keys = drafts, keys
        self._durable: dict[str, EncryptionKey | None] = {}
        self._opened = lru_cache(_OPEN_FILES)(partial(_open, place, keys))
        self._announced = lru_cache(_OPEN_FILES)(partial(_prefetch, place, keys is not None))

    def locate(self, path: str, size: int | None = None) -> str:
        return _DRAFTS + path if size is None else f"{PREFIX}{size}/{path}"

    def open(self, file: DataFile) -> pa.NativeFile:
        return pa.PythonFile(Handle(self._readable(file.path, file.bytes)), "r")

    def read(self, path: str, size: int | None = None) -> bytes:
        if size is None and (draft := self._drafts.find(_DRAFTS + path)):
            size = draft.size
        elif size is None:
            size = self._plain_size(self.place.size(path))
        return self._readable(path, size).read(0, size)

    def read_range(
        self, path: str, size: int, start: int, count: int, afresh: bool = False
    ) -> bytes:
        file = (
            _open(self.place, self._keys, path, size, True)
            if afresh
            else self._readable(path, size)
        )
        return file.read(start, start + count)

    def prefetch(self, files: Sequence[DataFile]) -> None:
        for file in files[:_PREFETCHED_FILES] if len(files) > 1 else ():
            if file.foreign:
                self.external_files.prefetch(FileInfo(file.path, file.bytes, file.foreign.modified))
            elif not self._drafts.find(_DRAFTS + file.path):
                self._announced(file.path, file.bytes)

    def create_folder(self, folder: str) -> None:
        """Scratch files need none."""

    def write_pieces(self, path: str, pieces: Iterable[bytes]) -> int:
        file = self._drafts.create(_DRAFTS + path)
        for piece in pieces:
            file.write(file.size, piece)
        return file.size

    def rename(self, folder: str, new_folder: str) -> None:
        self._drafts.rename(_DRAFTS + folder, _DRAFTS + new_folder)

    def make_durable(self, folder: str, owner_id: str) -> None:
        if folder not in self._durable:
            self.reserve(folder, self.active_key(owner_id))
        key, drafts = self._durable[folder], self._drafts.under(_DRAFTS + folder)
        with ThreadPoolExecutor(_UPLOADS) as pool:
            paths = (url.removeprefix(_DRAFTS) for url in drafts)
            list(pool.map(partial(self._put, key=key), paths, drafts.values()))
        self._drafts.remove(_DRAFTS + folder)

    def active_key(self, owner_id: str) -> EncryptionKey | None:
        return self._keys.active(owner_id) if self._keys else None

    def reserve(self, folder: str, key: EncryptionKey | None) -> None:
        self._durable[folder] = key

    def key_of(self, folder: str) -> str | None:
        return key.id if (key := self._durable.get(folder)) else None

    def release(self, folder: str) -> None:
        self._durable.pop(folder, None)

    def discard(self, path: str) -> None:
        self._drafts.remove(_DRAFTS + path)
        if path in self._durable:
            with suppress(Error):  # VACUUM takes what is left
                self.place.delete(self.place.folders([path]))
            self.release(path)

    def reseal(
        self, path: str, stored_size: int, key: EncryptionKey, at_last: Callable[[], None]
    ) -> bool:
        """Encrypt a file anew in its place, unless it has that key already.

        `at_last` is called just before it takes that place, and may raise to prevent it.
        """
        assert self._keys is not None
        old = DecryptingReader(
            self.place, path, self._plain_size(stored_size), self._keys, afresh=True
        )
        if is_due := old.key_id != key.id:
            sealed = EncryptingStream(old, path, key, self._keys.lake_id, at_last)
            self.place.put(path, sealed.size, sealed)
        return is_due

    def mounted(self, url: str) -> Readable:
        size, path = url.removeprefix(PREFIX).split("/", 1)
        return self._readable(path, int(size))

    def _put(self, path: str, source: Readable, key: EncryptionKey | None) -> None:
        if key and self._keys:
            sealed = EncryptingStream(source, path, key, self._keys.lake_id)
            self.place.put(path, sealed.size, sealed, self.caches_writes)
        else:
            self.place.put(path, source.size, _Chunks(source), self.caches_writes)

    def _readable(self, path: str, size: int) -> Readable:
        return self._drafts.find(_DRAFTS + path) or self._opened(path, size)

    def _plain_size(self, stored: int) -> int:
        return plain_size(stored) if self._keys else stored


class LakeMount:
    """The lake's files, for DuckDB to read. A URL has the size, so that nothing need be asked."""

    def __init__(self, store: StagedStore) -> None:
        self._store = store

    def open(self, url: str, mode: str) -> Handle:
        return Handle(self._store.mounted(url))

    def stat(self, url: str) -> tuple[int, int] | None:
        return int(url.removeprefix(PREFIX).partition("/")[0]), 0

    def glob(self, pattern: str) -> list[str]:
        return [pattern]

    def remove(self, url: str) -> None:
        """Only VACUUM does."""


class _Chunks:
    def __init__(self, source: Readable) -> None:
        self._source = source

    def __iter__(self) -> Iterator[bytes]:
        size = self._source.size
        for start in range(0, size, CHUNK_BYTES):
            yield self._source.read(start, min(size, start + CHUNK_BYTES))


def _open(
    place: StorageBackend, keys: KeyProvider | None, path: str, size: int, afresh: bool = False
) -> Readable:
    if keys is None:
        return Ranges(size, partial(place.read, path, size, afresh=afresh))
    return DecryptingReader(place, path, size, keys, afresh)


def _prefetch(place: StorageBackend, is_sealed: bool, path: str, size: int) -> None:
    place.prefetch(path, sealed_size(size) if is_sealed else size)
