"""Keeps the folder of the disk cache within `cache_size`, for all processes together.

The folder has the cached pages of remote files, and below SCANS the files of the scan cache.
"""

from __future__ import annotations

import fcntl
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

SCANS = "scans"
PARTIAL = ".partial"
"""The ending of a folder's name while a file of the scan cache is being written in it."""
LEFT_AFTER_EVICTION = 0.8  # as a share of the capacity

_USAGE_FILE = "used"
_PAGES_FILE_NAME = re.compile("[0-9a-f]{40}")


class CacheQuota:
    """The space of one cache folder. When it is full, the least recently read files are evicted.

    All processes share one count of the bytes in use. It errs upwards, until an eviction measures
    the folder again.
    """

    def __init__(self, folder: Path, capacity: int) -> None:
        self.folder, self.capacity = str(folder), capacity

    def make_room(self, size: int, is_written: bool = False) -> None:
        """Account for `size` more bytes, and evict files if they do not fit.

        Args:
            is_written: Whether those bytes are in the folder already.
        """
        os.makedirs(self.folder, mode=0o700, exist_ok=True)
        with opened(f"{self.folder}/{_USAGE_FILE}", os.O_RDWR | os.O_CREAT) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            stored = os.pread(file, 12, 0)
            used = int.from_bytes(stored[:8], "little")
            if stored != _with_checksum(used) or used + size > self.capacity:
                size = 0 if is_written else size
                used = self._evict(min(self.capacity * LEFT_AFTER_EVICTION, self.capacity - size))
            os.pwrite(file, _with_checksum(used + size), 0)

    def _evict(self, most: float) -> int:
        """Delete the least recently read files, down to `most` bytes. Return the bytes left."""
        pages = filter(_PAGES_FILE_NAME.fullmatch, os.listdir(self.folder))
        paths = [Path(self.folder, name) for name in pages]
        files = []
        for path in [*paths, *Path(self.folder, SCANS).glob("*/*/*")]:
            with suppress(OSError):
                stat = path.stat()
                files.append((max(stat.st_atime_ns, stat.st_mtime_ns), stat.st_blocks * 512, path))
        used = sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if used > most and path.parent.suffix != PARTIAL:
                used -= size
                with suppress(OSError):
                    path.unlink()
        return used


def _with_checksum(count: int) -> bytes:
    return (data := count.to_bytes(8, "little")) + zlib.crc32(data).to_bytes(4, "little")


@contextmanager
def opened(path: str, flags: int) -> Iterator[int]:
    """Yield a file's descriptor. A file that this creates is its owner's alone."""
    file = os.open(path, flags, 0o600)
    try:
        yield file
    finally:
        os.close(file)
