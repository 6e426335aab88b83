"""Temporary files for a lake that is encrypted or in S3: DuckDB's spill, and new files.

A new file of the lake waits here until it is encrypted or uploaded.

A file is a list of *extents*, each a range of bytes as one write stored it. Extents are packed into
the large chunks that `allocator.py` hands out, and a chunk is freed once no extent refers to it.
If the lake is encrypted, each extent is encrypted too, under a key that exists only in memory.
"""

from __future__ import annotations

import itertools
import os
import threading
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from typing import NamedTuple

from skipstone.errors import CorruptionError
from skipstone.store.backend.file_handles import FileHandle
from skipstone.store.crypto.encryption import KEY_BYTES, Cipher
from skipstone.store.forks import OwningProcess
from skipstone.store.spill.allocator import ScratchAllocator, ScratchChunk

PREFIX = "skipstone://"

_MAX_EXTENT_BYTES = 260 << 10  # so that one of DuckDB's spilled buffers is one extent


class _Extent(NamedTuple):
    """A range of a file, from `start` up to `end`, and the stored write that has its bytes.

    Attributes:
        skip: Where the range begins in that write. It is 0 unless the front has been overwritten.
        offset: Where the write is stored in `chunk`.
        size: The write's stored size, which includes the tag if it is encrypted.
    """

    start: int
    end: int
    skip: int
    chunk: ScratchChunk
    offset: int
    size: int
    nonce: bytes


class ScratchSpace:
    """A set of scratch files by URL. As a `Mount`, it serves DuckDB the URLs with the PREFIX."""

    def __init__(self, allocator: ScratchAllocator, encrypts: bool) -> None:
        self._store = _ExtentStore(allocator, encrypts)
        self._files: dict[str, ScratchFile] = {}
        weakref.finalize(self._store, OwningProcess().run, allocator.close)

    def find(self, url: str) -> ScratchFile | None:
        return self._files.get(url)

    def create(self, url: str) -> ScratchFile:
        file = self._files[url] = ScratchFile(self._store)
        return file

    def create_unnamed(self) -> ScratchFile:
        """Return a new file that has no URL, and lasts for as long as something refers to it."""
        return ScratchFile(self._store)

    def under(self, url: str) -> dict[str, ScratchFile]:
        """Return, by URL, the file with this URL, or the files in this folder."""
        folder = f"{url}/"
        return {u: f for u, f in self._files.copy().items() if u == url or u.startswith(folder)}

    def rename(self, url: str, new_url: str) -> None:
        for each in self.under(url):
            self._files[new_url + each.removeprefix(url)] = self._files.pop(each)

    def open(self, url: str, mode: str) -> FileHandle:
        file = None if "w" in mode else self.find(url)
        if file is None and mode == "rb":
            raise FileNotFoundError(url)
        return FileHandle(file or self.create(url))

    def stat(self, url: str) -> tuple[int, int] | None:
        return (file.size, 0) if (file := self.find(url)) else None

    def glob(self, pattern: str) -> list[str]:
        return [pattern] if pattern in self._files else []

    def remove(self, url: str) -> None:
        for each in [url] if url in self._files else self.under(url):
            self._files.pop(each, None)


class _ExtentStore:
    """Writes extents to the allocator and reads them back, encrypting them if asked to."""

    def __init__(self, allocator: ScratchAllocator, encrypts: bool) -> None:
        self._allocator, self._nonces = allocator, itertools.count()
        self._cipher = Cipher(os.urandom(KEY_BYTES)) if encrypts else None

    def write(self, start: int, data: memoryview) -> _Extent:
        nonce = next(self._nonces).to_bytes(12, "big")
        stored = self._cipher.encrypt(nonce, data, b"") if self._cipher else data
        chunk, offset = self._allocator.append(stored)
        return _Extent(start, start + len(data), 0, chunk, offset, len(stored), nonce)

    def read(self, extent: _Extent, start: int, end: int) -> bytes:
        """Return the file's bytes from `start` up to `end`, which must lie within the extent."""
        first = extent.skip + start - extent.start
        if not self._cipher:
            return extent.chunk.read(extent.offset + first, end - start)
        data = self._cipher.decrypt(
            extent.nonce, extent.chunk.read(extent.offset, extent.size), b""
        )
        if data is None:
            raise CorruptionError("Spilled data has been changed.")
        return data[first : first + end - start]


class ScratchFile:
    """A temporary file with random access. Any thread may write or overwrite any range."""

    def __init__(self, store: _ExtentStore) -> None:
        self.size = 0
        self._store = store
        self._extents: list[_Extent] = []
        self._lock = threading.Lock()

    def write(self, start: int, data: bytes | memoryview) -> None:
        view = memoryview(data)
        for at in range(0, len(view), _MAX_EXTENT_BYTES):
            extent = self._store.write(start + at, view[at : at + _MAX_EXTENT_BYTES])
            with self._lock:
                self._replace(extent.start, extent.end, [extent])
                self.size = max(self.size, extent.end)

    def truncate(self, size: int) -> None:
        with self._lock:
            self._replace(size, max(size, self.size), [])
            self.size = size

    def read(self, start: int, end: int) -> bytes:
        with self._lock:
            extents = self._extents[self._overlapping(start, end)]
        return b"".join(self._read_extents(extents, start, end))

    def _read_extents(self, extents: list[_Extent], start: int, end: int) -> Iterator[bytes]:
        """Yield the bytes of a range in order. What was never written reads as zeros."""
        for extent in extents:
            if extent.start > start:
                yield bytes(extent.start - start)
            yield self._store.read(extent, max(start, extent.start), min(end, extent.end))
            start = extent.end
        if start < end:
            yield bytes(end - start)

    def _overlapping(self, start: int, end: int) -> slice:
        """Return the slice of `_extents` that overlaps a range."""
        first = bisect_right(self._extents, start, key=lambda extent: extent.end)
        return slice(first, bisect_left(self._extents, end, first, key=lambda extent: extent.start))

    def _replace(self, start: int, end: int, new: list[_Extent]) -> None:
        """Put `new` in the place of a range, and trim the extents that straddle its ends."""
        old = self._extents[overlapping := self._overlapping(start, end)]
        if old and old[0].start < start:
            new = [old[0]._replace(end=start), *new]
        if old and (last := old[-1]).end > end:
            new = [*new, last._replace(start=end, skip=last.skip + end - last.start)]
        self._extents[overlapping] = new
