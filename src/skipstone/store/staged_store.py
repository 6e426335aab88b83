"""The store of a lake that is in S3, or encrypted, or both.

DuckDB cannot read or write such files by itself. So a new file is *staged*: it is written to
scratch (temporary) space, and is *pending* there until `make_durable` encrypts or uploads it.
DuckDB reads files through *mounts*, Python objects that each serve the URLs with one prefix.
"""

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
from skipstone.store.backend.file_handles import FileHandle, RangeReader, Readable
from skipstone.store.checksums import ByteRange, Chunks, VerifyingReader
from skipstone.store.crypto.encryption import (
    DecryptingReader,
    EncryptingStream,
    EncryptionKey,
    KeyProvider,
    encrypted_size,
    plaintext_size,
)
from skipstone.store.spill import scratch_files
from skipstone.store.spill.scratch_files import ScratchSpace
from skipstone.store.store import CHUNK_BYTES, Store

PREFIX = "s3://~lake/"
"""Starts DuckDB's URLs of the lake's files. No bucket can have this name.

The scheme is s3:// because DuckDB caches in memory what it has read of such URLs.
"""

_PENDING = f"{scratch_files.PREFIX}drafts/"
_UPLOADS, _DOWNLOADS = 4, 16
_OPEN_FILES = 4096
_PREFETCHED_FILES = 64  # for each call of `prefetch`


class StagedStore(Store):
    """A store that stages pending files in scratch space, and then encrypts or uploads them.

    DuckDB reaches its files only through mounts: durable ones through `LakeMount`, and pending ones
    through the scratch space.

    Args:
        keys: The lake's encryption keys, or None if it is not encrypted.

    Attributes:
        caches_writes: Whether a file that is uploaded also goes into the disk cache.
    """

    def __init__(
        self,
        backend: StorageBackend,
        external_files: ExternalFiles,
        scratch: ScratchSpace,
        keys: KeyProvider | None,
    ) -> None:
        super().__init__(backend, external_files)
        self.caches_writes = True
        self._scratch, self._keys = scratch, keys
        self._folder_keys: dict[str, EncryptionKey | None] = {}
        self._open_cached = lru_cache(_OPEN_FILES)(partial(_open, backend, keys))
        self._verifying = lru_cache(_OPEN_FILES)(partial(_verifying_reader, backend))
        self._prefetch_once = lru_cache(_OPEN_FILES)(partial(_prefetch, backend, keys is not None))

    def locate(self, path: str, size: int | None = None) -> str:
        return _PENDING + path if size is None else f"{PREFIX}{size}/{path}"

    def _own_url(self, file: DataFile) -> str:
        """Return a URL that has all that verifying the file takes. Decrypting verifies it too."""
        if self._keys or file.checksum is None:
            return self.locate(file.path, file.bytes)
        return f"{PREFIX}{file.bytes}-{file.tail_start}-{file.checksum}/{file.path}"

    def verify_ahead(self, file: DataFile, wanted: tuple[Chunks, ...]) -> None:
        """Do nothing: each page is verified as it is read."""

    def read_verified(self, file: DataFile, ranges: Sequence[ByteRange]) -> list[bytes]:
        opened = self.open_url(self._own_url(file))

        def read(part: ByteRange) -> bytes:
            return opened.read(*part) if part[0] < part[1] else b""

        if self.backend.is_remote and len(ranges) > 2 and self.cached_bytes([file]) < file.bytes:
            with ThreadPoolExecutor(_DOWNLOADS) as pool:
                return list(pool.map(read, ranges))
        return list(map(read, ranges))

    def open(self, file: DataFile) -> pa.NativeFile:
        return pa.PythonFile(FileHandle(self.open_url(self._own_url(file))), "r")

    def read(self, path: str, size: int | None = None) -> bytes:
        if size is None and (pending := self._scratch.find(_PENDING + path)):
            size = pending.size
        elif size is None:
            size = self._plaintext_size(self.backend.size(path))
        return self._readable(path, size).read(0, size)

    def read_range(
        self, path: str, size: int, start: int, count: int, bypass_cache: bool = False
    ) -> bytes:
        file = (
            _open(self.backend, self._keys, path, size, True)
            if bypass_cache
            else self._readable(path, size)
        )
        return file.read(start, start + count)

    def prefetch(self, files: Sequence[DataFile]) -> None:
        for file in files[:_PREFETCHED_FILES] if len(files) > 1 else ():
            if file.external:
                self.external_files.prefetch(
                    FileInfo(file.path, file.bytes, file.external.modified)
                )
            elif not self._scratch.find(_PENDING + file.path):
                self._prefetch_once(file.path, file.bytes)

    def cached_bytes(self, files: Iterable[DataFile]) -> int:
        sizes = (
            (f.path, encrypted_size(f.bytes) if self._keys else f.bytes)
            for f in files
            if not f.external
        )
        return sum(self.backend.cached_bytes(path, size) for path, size in sizes)

    def create_folder(self, folder: str) -> None:
        """Do nothing: scratch files need no folder."""

    def write_chunks(self, path: str, chunks: Iterable[bytes]) -> int:
        file = self._scratch.create(_PENDING + path)
        for chunk in chunks:
            file.write(file.size, chunk)
        return file.size

    def write_at(self, path: str, offset: int, data: bytes) -> None:
        file = self._scratch.find(_PENDING + path)
        assert file is not None
        file.write(offset, data)

    def rename(self, folder: str, new_folder: str) -> None:
        self._scratch.rename(_PENDING + folder, _PENDING + new_folder)

    def make_durable(self, folder: str, owner_id: str) -> None:
        if folder not in self._folder_keys:
            self.set_folder_key(folder, self.active_key(owner_id))
        key, files = self._folder_keys[folder], self._scratch.under(_PENDING + folder)
        with ThreadPoolExecutor(_UPLOADS) as pool:
            paths = (url.removeprefix(_PENDING) for url in files)
            list(pool.map(partial(self._put, key=key), paths, files.values()))
        self._scratch.remove(_PENDING + folder)

    def active_key(self, owner_id: str) -> EncryptionKey | None:
        return self._keys.active(owner_id) if self._keys else None

    def set_folder_key(self, folder: str, key: EncryptionKey | None) -> None:
        self._folder_keys[folder] = key

    def folder_key_id(self, folder: str) -> str | None:
        return key.id if (key := self._folder_keys.get(folder)) else None

    def release(self, folder: str) -> None:
        self._folder_keys.pop(folder, None)

    def discard(self, path: str) -> None:
        self._scratch.remove(_PENDING + path)
        if path in self._folder_keys:
            with suppress(Error):  # VACUUM deletes what is left
                self.backend.delete_folders(self.backend.list_folders([path]))
            self.release(path)

    def reencrypt(
        self, path: str, stored_size: int, key: EncryptionKey, before_replace: Callable[[], None]
    ) -> bool:
        """Re-encrypt a file in place. Return False if it has this key already.

        Args:
            stored_size: The size of the encrypted file.
            before_replace: Is called just before the new file replaces the old one, and may raise
                to prevent that.
        """
        assert self._keys is not None
        old = DecryptingReader(
            self.backend, path, self._plaintext_size(stored_size), self._keys, bypass_cache=True
        )
        if has_other_key := old.key_id != key.id:
            encrypted = EncryptingStream(old, path, key, self._keys.lake_id, before_replace)
            self.backend.put(path, encrypted.size, encrypted)
        return has_other_key

    def open_url(self, url: str) -> Readable:
        """Return the file that a URL from `url` or `locate` names."""
        path, (size, *checksums) = _parsed(url)
        if checksums:
            return self._verifying(path, size, *checksums)
        return self._readable(path, size)

    def _put(self, path: str, source: Readable, key: EncryptionKey | None) -> None:
        if key and self._keys:
            encrypted = EncryptingStream(source, path, key, self._keys.lake_id)
            self.backend.put(path, encrypted.size, encrypted, self.caches_writes)
        else:
            self.backend.put(path, source.size, _Chunks(source), self.caches_writes)

    def _readable(self, path: str, size: int) -> Readable:
        return self._scratch.find(_PENDING + path) or self._open_cached(path, size)

    def _plaintext_size(self, stored: int) -> int:
        return plaintext_size(stored) if self._keys else stored


class LakeMount:
    """DuckDB's read-only mount of the lake's files.

    Each URL includes the file's size, so opening a file takes no request.
    """

    def __init__(self, store: StagedStore) -> None:
        self._store = store

    def open(self, url: str, mode: str) -> FileHandle:
        return FileHandle(self._store.open_url(url))

    def stat(self, url: str) -> tuple[int, int] | None:
        return _parsed(url)[1][0], 0

    def glob(self, pattern: str) -> list[str]:
        return [pattern]

    def remove(self, url: str) -> None:
        """Do nothing: only VACUUM deletes a lake's files."""


class _Chunks:
    """A file's bytes in chunks. Unlike a generator, it can be iterated again for a retry."""

    def __init__(self, source: Readable) -> None:
        self._source = source

    def __iter__(self) -> Iterator[bytes]:
        size = self._source.size
        for start in range(0, size, CHUNK_BYTES):
            yield self._source.read(start, min(size, start + CHUNK_BYTES))


def _open(
    backend: StorageBackend,
    keys: KeyProvider | None,
    path: str,
    size: int,
    bypass_cache: bool = False,
) -> Readable:
    if keys is None:
        return RangeReader(size, partial(backend.read, path, size, bypass_cache=bypass_cache))
    return DecryptingReader(backend, path, size, keys, bypass_cache)


def _parsed(url: str) -> tuple[str, list[int]]:
    """Return the path in a URL, and its numbers, of which the first is the file's size."""
    numbers, path = url.removeprefix(PREFIX).split("/", 1)
    return path, list(map(int, numbers.split("-")))


def _verifying_reader(
    backend: StorageBackend, path: str, size: int, tail_start: int, checksum: int
) -> Readable:
    readers = [partial(backend.read, path, size, bypass_cache=each) for each in (False, True)]
    return VerifyingReader(readers, size, tail_start, checksum, backend.display_path(path))


def _prefetch(backend: StorageBackend, is_encrypted: bool, path: str, size: int) -> None:
    backend.prefetch(path, encrypted_size(size) if is_encrypted else size)
