"""The checksums of a data file, which are fine enough to verify only what a query reads.

    | column chunks, cut into pages | page index | checksum table | Parquet's footer |
    0                               tail_start

The manifest has the CRC-32 of the *tail*. The *checksum table* in the tail has a hash of each page
of 32 KiB, and says where each column chunk lies. Readers of Parquet pass over the table, since
nothing in the footer points to it.

A file of format version 1 has no table. It is all tail, and so is verified whole.
"""

from __future__ import annotations

import threading
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from skipstone.errors import CorruptionError
from skipstone.store.backend.disk_cache import PAGE_BYTES

OTHER_BYTES = 0
"""Stands for a column's id, for what follows a block's last chunk, such as Bloom filters."""

RUN_BYTES = 32 * PAGE_BYTES
"""How much is read at once. It is still in the processor's cache when it is hashed."""

_LONG_RUN_BYTES = 4 << 20
_INT = np.dtype("<i8")
_HASH = np.dtype("<u8")
_PARQUET_END_BYTES = 8  # the footer's length, and "PAR1"

ByteRange = tuple[int, int]
"""A file's bytes from one offset up to another."""

ReadRange = Callable[[int, int], bytes]
"""Returns a file's bytes from one offset up to another."""


class ChunkLayout(NamedTuple):
    """Where the column chunks of a file lie.

    With the columns 7 and 9 and two blocks, `column_ids` is 7, 9 and OTHER_BYTES. `offsets` then
    has the start of each of those in the first block, the same for the second, and `tail_start`.
    """

    column_ids: Sequence[int]
    offsets: Sequence[int]


class Chunks(NamedTuple):
    """Some columns of some blocks of a file, which are numbered from 0. None means all."""

    column_ids: Collection[int] | None = None
    blocks: Sequence[int] | None = None


EVERYTHING = (Chunks(),)


class ChecksumTable(NamedTuple):
    """A file's checksum table, as read from its verified tail."""

    column_ids: list[int]
    offsets: NDArray[np.int64]
    hashes: NDArray[np.uint64]

    def pages_of(self, wanted: Iterable[Chunks]) -> NDArray[np.bool_]:
        """Return a mask of the pages that hold any byte of these chunks."""
        pages, width = np.zeros(len(self.hashes), bool), len(self.column_ids)
        offsets = self.offsets.tolist()
        for column_ids, blocks in wanted if width else ():
            columns = [
                at
                for at, id_ in enumerate(self.column_ids)
                if column_ids is None or id_ in column_ids or id_ == OTHER_BYTES
            ]
            for block in range(len(offsets) // width) if blocks is None else blocks:
                for at in columns:
                    start, end = offsets[block * width + at : block * width + at + 2]
                    if start < end:
                        pages[start // PAGE_BYTES : (end - 1) // PAGE_BYTES + 1] = True
        return pages

    def matches(self, data: bytes | memoryview, start: int) -> bool:
        """Whether whole pages, which begin at the offset `start`, have their recorded hashes."""
        found = _page_hashes(data)
        return bool(found == self.hashes[start // PAGE_BYTES :][: len(found)].tolist())


_NO_TABLE = ChecksumTable([], np.zeros(0, np.int64), np.zeros(0, np.uint64))


def damaged_file(path: str) -> CorruptionError:
    return CorruptionError(f'The data file "{path}" is damaged: its checksum has changed.')


def new_tail(read: ReadRange, size: int, layout: ChunkLayout) -> bytes:
    """Return the tail of a file as DuckDB has written it, with a checksum table put in."""
    tail_start = layout.offsets[-1]
    hashes = [each for _, run in _runs(read, 0, tail_start) for each in _page_hashes(run)]
    counts = [len(layout.column_ids), len(layout.offsets)]
    numbers = np.array([*layout.column_ids, *layout.offsets, *counts], _INT)
    tail = read(tail_start, size)
    at = _footer_start(tail)
    return tail[:at] + np.array(hashes, _HASH).tobytes() + numbers.tobytes() + tail[at:]


def read_table(read: ReadRange, size: int, tail_start: int, checksum: int) -> ChecksumTable | None:
    """Verify a file's tail, and return its checksum table. Return None if the tail is damaged."""
    if not tail_start:
        found = 0
        for _, run in _runs(read, 0, size):
            found = zlib.crc32(run, found)
        return _NO_TABLE if found == checksum else None
    if zlib.crc32(tail := read(tail_start, size)) != checksum:
        return None
    end = _footer_start(tail) - 2 * _INT.itemsize
    width, count = np.frombuffer(tail, _INT, 2, end).tolist()
    start, pages = end - (width + count) * _INT.itemsize, -(-tail_start // PAGE_BYTES)
    numbers = np.frombuffer(tail, _INT, width + count, start).copy()
    hashes = np.frombuffer(tail, _HASH, pages, start - pages * _HASH.itemsize).copy()
    return ChecksumTable(numbers[:width].tolist(), numbers[width:], hashes)


def is_intact(read: ReadRange, size: int, tail_start: int, checksum: int) -> bool:
    """Whether every byte of a file is as it was written."""
    table = read_table(read, size, tail_start, checksum)
    runs = _runs(read, 0, tail_start)
    return table is not None and all(table.matches(run, start) for start, run in runs)


class VerifyingReader:
    """A `Readable` that gives no byte of a data file without verifying it.

    Args:
        readers: Ways to read the file, which are tried in turn. A cache may have kept a damaged
            page of a file that has since been restored.
        path: The file's name for errors.
    """

    def __init__(
        self, readers: Sequence[ReadRange], size: int, tail_start: int, checksum: int, path: str
    ) -> None:
        self.size = size
        self._readers, self._tail_start, self._checksum = readers, tail_start, checksum
        self._path = path
        self._tail: tuple[ChecksumTable, ReadRange] | None = None
        self._lock = threading.Lock()

    def read(self, start: int, end: int) -> bytes:
        table, read_tail = self._tail or self._verify_tail()
        if start >= (tail_start := self._tail_start):
            return read_tail(start, end)
        first, last = start - start % PAGE_BYTES, min(end + -end % PAGE_BYTES, tail_start)
        for read in self._readers:
            if table.matches(data := read(first, last), first):
                pages = data[start - first : end - first]
                return pages + read_tail(tail_start, end) if end > tail_start else pages
        raise damaged_file(self._path)

    def _verify_tail(self) -> tuple[ChecksumTable, ReadRange]:
        with self._lock:
            for read in () if self._tail else self._readers:
                if table := read_table(read, self.size, self._tail_start, self._checksum):
                    self._tail = table, read
                    break
            if self._tail is None:
                raise damaged_file(self._path)
            return self._tail


def _page_hashes(data: bytes | memoryview) -> list[int]:
    view = memoryview(data)
    return [xxh3_64_intdigest(view[at : at + PAGE_BYTES]) for at in range(0, len(view), PAGE_BYTES)]


def _runs(read: ReadRange, start: int, end: int) -> Iterator[tuple[int, bytes]]:
    for at in range(start, end, _LONG_RUN_BYTES):
        yield at, read(at, min(at + _LONG_RUN_BYTES, end))


def _footer_start(tail: bytes) -> int:
    length = int.from_bytes(tail[-_PARQUET_END_BYTES:-4], "little")
    return len(tail) - _PARQUET_END_BYTES - length
