"""Verifies the parts of a local file that are about to be read, each once in a process.

DuckDB reads local files by itself, so they are verified beforehand. What has been verified is
remembered under the file's inode and change time. A file that anyone rewrites or restores is
therefore verified anew.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

import numpy as np

from skipstone.common.memory_cache import CacheClient, CacheSection
from skipstone.model.state.cube import DataFile
from skipstone.store.backend.disk import DiskBackend
from skipstone.store.backend.disk_cache import PAGE_BYTES
from skipstone.store.checksums import (
    RUN_BYTES,
    ByteRange,
    ChecksumTable,
    Chunks,
    damaged_file,
    read_table,
)

_MAX_REQUESTS = 64
_REQUESTS_BYTES = 2048  # about what a file's usual few requests take


class _VerifiedFile:
    """A file's checksum table, the pages that are verified, and recent requests that they cover."""

    def __init__(self, table: ChecksumTable) -> None:
        self.table = table
        self.pages = np.zeros(len(table.hashes), bool)
        self.requests: set[tuple[Chunks, ...]] = set()
        self.nbytes = table.hashes.nbytes + table.offsets.nbytes + len(self.pages) + _REQUESTS_BYTES


# It holds no values of rows, and so may outlive the connection that filled it.
_client = CacheClient(None)
_files: CacheSection[_VerifiedFile] = _client.section("checksums")


def were_verified(disk: DiskBackend, file: DataFile, wanted: tuple[Chunks, ...]) -> bool:
    """Whether just these chunks have lately passed `verify_chunks`."""
    known = _files.get(_key(disk.display_path(file.path)))
    return known is not None and wanted in known.requests


def verify_chunks(disk: DiskBackend, file: DataFile, wanted: tuple[Chunks, ...]) -> None:
    """Raise CorruptionError unless the file's tail and these chunks are as they were written."""
    known = _files.get(key := _key(path := disk.display_path(file.path)))
    if known is not None and wanted in known.requests:
        return
    with disk.opened(file.path, file.bytes) as descriptor:
        known = known or _verify_tail(descriptor, file, key)
        pages = known.table.pages_of(wanted) & ~known.pages
        if not _pages_match(descriptor, known.table, pages, file.tail_start):
            raise damaged_file(path)
    known.pages[pages] = True
    if len(known.requests) >= _MAX_REQUESTS:
        known.requests.clear()
    known.requests.add(wanted)


def read_verified(disk: DiskBackend, file: DataFile, ranges: Sequence[ByteRange]) -> list[bytes]:
    """Return parts of the file, after verifying its tail and the pages that they lie in."""
    known = _files.get(key := _key(path := disk.display_path(file.path)))
    with disk.opened(file.path, file.bytes) as descriptor:
        known = known or _verify_tail(descriptor, file, key)
        # Page by page, since the masks of `_pages_match` would take longer than a lookup's reads.
        is_verified, tail_start = known.pages.data, file.tail_start
        for start, end in ranges:
            for page in range(start // PAGE_BYTES, -(-min(end, tail_start) // PAGE_BYTES)):
                if start < end and not is_verified[page]:
                    at = page * PAGE_BYTES
                    data = os.pread(descriptor, min(PAGE_BYTES, tail_start - at), at)
                    if not (data and known.table.matches(data, at)):
                        raise damaged_file(path)
                    is_verified[page] = True
        return [os.pread(descriptor, end - start, start) for start, end in ranges]


def _key(path: str) -> tuple[str, int, int]:
    try:
        stat = os.stat(path)
    except OSError:
        return path, 0, 0  # opening it says what is wrong
    return path, stat.st_ino, stat.st_ctime_ns


def _verify_tail(descriptor: int, file: DataFile, key: tuple[str, int, int]) -> _VerifiedFile:
    """Verify the tail of a file that is not known yet, and remember the file."""

    def read(start: int, end: int) -> bytes:
        return os.pread(descriptor, end - start, start)

    assert file.checksum is not None
    if (table := read_table(read, file.bytes, file.tail_start, file.checksum)) is None:
        raise damaged_file(key[0])
    _files.put(key, known := _VerifiedFile(table))
    return known


def _pages_match(descriptor: int, table: ChecksumTable, pages: np.ndarray, tail_start: int) -> bool:
    """Whether the pages in the mask have their hashes. Neighbours are read together."""
    edges = (np.diff(pages, prepend=False, append=False).nonzero()[0] * PAGE_BYTES).tolist()
    buffer = np.empty(RUN_BYTES, np.uint8).data
    for first, last in zip(edges[::2], edges[1::2], strict=True):
        for start in range(first, end := min(last, tail_start), RUN_BYTES):
            run = buffer[: end - start]
            if os.preadv(descriptor, [run], start) != len(run) or not table.matches(run, start):
                return False
    return True
