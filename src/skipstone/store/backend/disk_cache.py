"""Ranges of remote files on a local disk, for all processes that name the same folder.

A remote file has one sparse file here: a checksum for each block, and then the blocks. Its bytes
never change, so reading and filling take no lock. A block whose checksum is wrong is absent,
whether it is yet to come, half written or damaged. Nothing that goes wrong here fails a read.
"""

from __future__ import annotations

import fcntl
import hashlib
import os
import re
import struct
import time
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path

BLOCK = 32 << 10

_USED = "used"
_NAME = re.compile("[0-9a-f]{40}")
_PAGE = 4096
_KNOWN_NAMES = 4096
_LEFT_AFTER_EVICTION = 0.8
_JOINED_GAP = 8  # blocks that are fetched again, rather than make one more request


class RangeCache:
    """Beyond its `capacity`, the files read longest ago go. A `block` is BLOCK bytes, or more."""

    def __init__(self, folder: Path, capacity: int, block: int, traffic: Counter[str]) -> None:
        self.block = block
        self._folder, self._capacity, self._traffic = str(folder), capacity, traffic
        self._last_read = "", 0.0  # and until when it need not be marked as read again
        self._path = lru_cache(_KNOWN_NAMES)(partial(_path, self._folder))

    def read(
        self,
        name: str,
        size: int,
        start: int,
        end: int,
        fetch: Callable[[int, int], bytes],
        fills: bool = True,
    ) -> bytes:
        first = start // self.block
        blocks = self._blocks(name, size, first, (end - 1) // self.block + 1)
        missing = [at for at, block in enumerate(blocks) if block is None]
        self._traffic["hits"] += len(blocks) - len(missing)
        self._traffic["misses"] += len(missing)
        for low, high in _runs(missing):
            offset = (first + low) * self.block
            data = fetch(offset, min(size, (first + high) * self.block))
            if fills:
                self.fill(name, size, offset, data)
            blocks[low:high] = (
                memoryview(data)[at : at + self.block] for at in range(0, len(data), self.block)
            )
        blocks[-1] = blocks[-1] and blocks[-1][: (end - 1) % self.block + 1]
        blocks[0] = blocks[0] and blocks[0][start % self.block :]
        return b"".join(filter(None, blocks))

    def has(self, name: str, size: int, position: int) -> bool:
        return (
            self._blocks(name, size, position // self.block, position // self.block + 1)[0]
            is not None
        )

    def fill(self, name: str, size: int, offset: int, data: bytes) -> None:
        """`data` is whole blocks, or ends with the file."""
        if len(data) > self._capacity * (1 - _LEFT_AFTER_EVICTION):
            return
        path, first, view = self._path(name), offset // self.block, memoryview(data)
        sums = [
            _checksum(path, first + at // self.block, view[at : at + self.block])
            for at in range(0, len(data), self.block)
        ]
        with suppress(OSError):
            self._make_room(len(data) + 2 * _PAGE)
            with _opened(path, os.O_WRONLY | os.O_CREAT) as file:
                os.pwrite(file, data, _first_byte(size) + offset)
                os.pwrite(file, struct.pack(f"<{len(sums)}I", *sums), 4 * first)

    def forget(self, name: str) -> None:
        with suppress(OSError):
            os.unlink(self._path(name))

    def _blocks(self, name: str, size: int, first: int, last: int) -> list[memoryview | None]:
        path, count = self._path(name), last - first
        try:
            file = os.open(path, os.O_RDONLY)
            try:
                sums = struct.unpack(f"<{count}I", os.pread(file, 4 * count, 4 * first))
                length = min(size, last * self.block) - first * self.block if any(sums) else 0
                data = memoryview(os.pread(file, length, _first_byte(size) + first * self.block))
            finally:
                os.close(file)
        except (OSError, struct.error):
            return [None] * count
        if path != self._last_read[0] or time.monotonic() > self._last_read[1]:
            self._last_read = path, time.monotonic() + 1
            with suppress(OSError):
                os.utime(path, ns=(now := time.time_ns(), now))
        blocks = (data[at * self.block : (at + 1) * self.block] for at in range(count))
        return [
            block if block and sum_ == _checksum(path, number, block) else None
            for number, (block, sum_) in enumerate(zip(blocks, sums, strict=True), first)
        ]

    def _make_room(self, size: int) -> None:
        """All processes keep one count, which errs upwards until an eviction measures afresh."""
        os.makedirs(self._folder, mode=0o700, exist_ok=True)
        with _opened(f"{self._folder}/{_USED}", os.O_RDWR | os.O_CREAT) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            stored = os.pread(file, 12, 0)
            used = int.from_bytes(stored[:8], "little")
            if stored != _with_checksum(used) or used + size > self._capacity:
                used = self._evict()
            os.pwrite(file, _with_checksum(used + size), 0)

    def _evict(self) -> int:
        files = []
        for name in filter(_NAME.fullmatch, os.listdir(self._folder)):
            with suppress(OSError):
                stat = os.stat(path := f"{self._folder}/{name}")
                files.append((stat.st_mtime_ns, stat.st_blocks * 512, path))
        used = sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if used > self._capacity * _LEFT_AFTER_EVICTION:
                used -= size
                with suppress(OSError):
                    os.unlink(path)
        return used


def _path(folder: str, name: str) -> str:
    return f"{folder}/{hashlib.sha256(name.encode()).hexdigest()[:40]}"


def _first_byte(size: int) -> int:
    return (4 * (size // BLOCK + 1) // _PAGE + 1) * _PAGE


def _checksum(path: str, number: int, block: memoryview) -> int:
    """Also of its place, and never 0, which a hole has."""
    return zlib.crc32(block, (int(path[-8:], 16) + number) % 2**32) or 1


def _with_checksum(count: int) -> bytes:
    return (data := count.to_bytes(8, "little")) + zlib.crc32(data).to_bytes(4, "little")


def _runs(numbers: list[int]) -> list[list[int]]:
    runs: list[list[int]] = []
    for number in numbers:
        if runs and number - runs[-1][1] <= _JOINED_GAP:
            runs[-1][1] = number + 1
        else:
            runs.append([number, number + 1])
    return runs


@contextmanager
def _opened(path: str, flags: int) -> Iterator[int]:
    file = os.open(path, flags, 0o600)
    try:
        yield file
    finally:
        os.close(file)
