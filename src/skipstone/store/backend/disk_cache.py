"""A cache of byte ranges of remote files, on a local disk. Processes may share its folder.

Each remote file has one sparse file here: a checksum for each page, and then the pages. A remote
file's bytes are taken not to change under one name, so reading and filling pages takes no lock; a
caller that finds otherwise must `evict` the file. A page with a wrong checksum counts as absent,
whether it is yet to come, half written or damaged. Nothing that goes wrong in the cache fails a
read.
"""

from __future__ import annotations

import hashlib
import os
import struct
import time
import zlib
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial

from skipstone.store.backend.cache_quota import LEFT_AFTER_EVICTION, CacheQuota, opened

PAGE_BYTES = 32 << 10

_DISK_PAGE_BYTES = 4096
_MEMOIZED_PATHS = 4096
_MAX_BRIDGED_PAGES = 8  # cached pages that are fetched again, to save a request


class RangeCache:
    """The cached pages in one folder, within its quota.

    Each method takes the `name` that identifies a remote file's contents, and that file's `size`.

    Args:
        page_bytes: The unit of caching. It must be at least PAGE_BYTES.
        traffic: Counts the pages that are "hits" and "misses".
    """

    def __init__(self, quota: CacheQuota, page_bytes: int, traffic: Counter[str]) -> None:
        self.page_bytes = page_bytes
        self._quota, self._traffic = quota, traffic
        self._last_read = "", 0.0  # a path, and until when its time need not be touched again
        self._path = lru_cache(_MEMOIZED_PATHS)(partial(_path, quota.folder))

    def read(
        self,
        name: str,
        size: int,
        start: int,
        end: int,
        fetch: Callable[[int, int], bytes],
        fill_cache: bool = True,
    ) -> bytes:
        """Return the bytes from `start` up to `end`, fetching the pages that are not cached.

        Args:
            fetch: Returns a range of the remote file, given its start and end.
            fill_cache: Whether to store the pages that were fetched.
        """
        first = start // self.page_bytes
        pages = self._pages(name, size, first, (end - 1) // self.page_bytes + 1)
        missing = [at for at, page in enumerate(pages) if page is None]
        self._traffic["hits"] += len(pages) - len(missing)
        self._traffic["misses"] += len(missing)
        for low, high in _request_ranges(missing):
            offset = (first + low) * self.page_bytes
            data = fetch(offset, min(size, (first + high) * self.page_bytes))
            if fill_cache:
                self.fill(name, size, offset, data)
            pages[low:high] = (
                memoryview(data)[at : at + self.page_bytes]
                for at in range(0, len(data), self.page_bytes)
            )
        pages[-1] = pages[-1] and pages[-1][: (end - 1) % self.page_bytes + 1]
        pages[0] = pages[0] and pages[0][start % self.page_bytes :]
        return b"".join(filter(None, pages))

    def has(self, name: str, size: int, position: int) -> bool:
        """Whether the page with the byte at this position is cached."""
        return (
            self._pages(name, size, position // self.page_bytes, position // self.page_bytes + 1)[0]
            is not None
        )

    def fill(self, name: str, size: int, offset: int, data: bytes) -> None:
        """Store bytes that begin at a page boundary, and end at one or with the file.

        Data is not stored if it is larger than the room that an eviction makes.
        """
        if len(data) > self._quota.capacity * (1 - LEFT_AFTER_EVICTION):
            return
        path, first, view = self._path(name), offset // self.page_bytes, memoryview(data)
        checksums = [
            _checksum(path, first + at // self.page_bytes, view[at : at + self.page_bytes])
            for at in range(0, len(data), self.page_bytes)
        ]
        with suppress(OSError):
            self._quota.make_room(len(data) + 2 * _DISK_PAGE_BYTES)
            with opened(path, os.O_WRONLY | os.O_CREAT) as file:
                os.pwrite(file, data, _data_offset(size) + offset)
                os.pwrite(file, struct.pack(f"<{len(checksums)}I", *checksums), 4 * first)

    def cached_bytes(self, name: str) -> int:
        """Return the space that a file's cached pages take on the disk."""
        with suppress(OSError):
            return os.stat(self._path(name)).st_blocks * 512
        return 0

    def evict(self, name: str) -> None:
        with suppress(OSError):
            os.unlink(self._path(name))

    def _pages(self, name: str, size: int, first: int, last: int) -> list[memoryview | None]:
        """Return the pages from `first` up to `last`, with None for each that is absent."""
        path, count = self._path(name), last - first
        try:
            file = os.open(path, os.O_RDONLY)
            try:
                checksums = struct.unpack(f"<{count}I", os.pread(file, 4 * count, 4 * first))
                length = (
                    min(size, last * self.page_bytes) - first * self.page_bytes
                    if any(checksums)
                    else 0
                )
                data = memoryview(
                    os.pread(file, length, _data_offset(size) + first * self.page_bytes)
                )
            finally:
                os.close(file)
        except (OSError, struct.error):
            return [None] * count
        if path != self._last_read[0] or time.monotonic() > self._last_read[1]:
            self._last_read = path, time.monotonic() + 1
            with suppress(OSError):  # eviction takes the modification time for the last read
                os.utime(path, ns=(now := time.time_ns(), now))
        pages = (data[at * self.page_bytes : (at + 1) * self.page_bytes] for at in range(count))
        return [
            page if page and checksum == _checksum(path, number, page) else None
            for number, (page, checksum) in enumerate(zip(pages, checksums, strict=True), first)
        ]


def _path(folder: str, name: str) -> str:
    return f"{folder}/{hashlib.sha256(name.encode()).hexdigest()[:40]}"


def _data_offset(size: int) -> int:
    """Return the offset of the first page in a cache file, after the aligned table of checksums."""
    return (4 * (size // PAGE_BYTES + 1) // _DISK_PAGE_BYTES + 1) * _DISK_PAGE_BYTES


def _checksum(path: str, number: int, page: memoryview) -> int:
    """Return a checksum of a page and its position. It is never 0, which a hole reads as."""
    return zlib.crc32(page, (int(path[-8:], 16) + number) % 2**32) or 1


def _request_ranges(numbers: list[int]) -> list[list[int]]:
    """Group ascending page numbers into ranges [start, end), bridging small gaps.

    For example, [0, 1, 5, 30] gives [[0, 6], [30, 31]].
    """
    ranges: list[list[int]] = []
    for number in numbers:
        if ranges and number - ranges[-1][1] <= _MAX_BRIDGED_PAGES:
            ranges[-1][1] = number + 1
        else:
            ranges.append([number, number + 1])
    return ranges
