"""Writes, reads and caches the file that holds one summary of one cube.

The file has a *piece* for each data file of the cube, and then one for the cube as a whole, which
may be empty. A directory of each piece's size and CRC-32 follows. The last 8 bytes are the number
of pieces and the directory's CRC-32.
"""

from __future__ import annotations

import logging
import zlib
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from skipstone.common.memory_cache import CacheClient, CacheSection
from skipstone.errors import CorruptionError
from skipstone.model.state.summary import Summary
from skipstone.store.backend.base import SUMMARY_FILE, data_folder
from skipstone.store.store import Store

_log = logging.getLogger("skipstone")
_DIRECTORY_ENTRY = np.dtype([("size", "<u4"), ("checksum", "<u4")])
_TRAILER_BYTES = 8


def summary_path(summary_id: str) -> str:
    return f"{data_folder(summary_id)}/{SUMMARY_FILE}"


def summary_file(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the bytes of a summary file. The last of the pieces is the whole cube's."""
    directory = []
    for piece in pieces:
        directory.append((len(piece), zlib.crc32(piece)))
        yield piece
    listed = np.array(directory, _DIRECTORY_ENTRY).tobytes()
    yield listed + np.array([len(directory), zlib.crc32(listed)], "<u4").tobytes()


class SummaryReader:
    """Reads the pieces of summaries on demand, verifies their checksums, and caches them."""

    def __init__(self, store: Store, caches: CacheClient) -> None:
        self._store = store
        self._pieces: CacheSection[memoryview] = caches.section("summaries")
        self._directories: CacheSection[NDArray[np.int64]] = caches.section("summaries")
        self._reported: set[str] = set()

    @property
    def capacity(self) -> int:
        """How many bytes of summaries can be expected to stay in memory."""
        return self._pieces.capacity // 2

    def piece(self, summary: Summary, file_number: int | None) -> memoryview | None:
        """Return the piece for one data file, or with None the whole cube's, if that has one.

        Return None for a piece that is damaged, or that VACUUM has removed. A query does without
        it.
        """
        number = -1 if file_number is None else file_number
        try:
            found = self._pieces.get_or_make(
                (summary.id, number), lambda: self._read(summary, number)
            )
        except CorruptionError as error:
            if summary.id not in self._reported:
                self._reported.add(summary.id)
                _log.warning("A summary was not used. %s", error)
            return None
        return found if len(found) or file_number is not None else None

    def read_all(self, summary: Summary) -> Iterator[memoryview]:
        """Return every piece, bypassing the cache. Damage raises CorruptionError."""
        directory = self._read_directory(summary)
        return (self._read_checked(summary, *entry) for entry in directory.tolist())

    def _read(self, summary: Summary, number: int) -> memoryview:
        directory = self._directories.get_or_make(summary.id, lambda: self._read_directory(summary))
        return self._read_checked(summary, *directory[number].tolist())

    def _read_directory(self, summary: Summary) -> NDArray[np.int64]:
        """Return the start, size and checksum of each piece."""
        end = summary.size - _TRAILER_BYTES
        count, checksum = np.frombuffer(
            self._store.read_range(summary_path(summary.id), summary.size, end, _TRAILER_BYTES),
            "<u4",
        ).tolist()
        size = min(end, count * _DIRECTORY_ENTRY.itemsize)
        listed = np.frombuffer(
            self._read_checked(summary, end - size, size, checksum), _DIRECTORY_ENTRY
        )
        sizes = listed["size"].astype(np.int64)
        if sizes.sum() + size != end:
            raise self._damaged(summary)
        return np.stack([sizes.cumsum() - sizes, sizes, listed["checksum"]], axis=1)

    def _read_checked(self, summary: Summary, start: int, size: int, checksum: int) -> memoryview:
        data = self._store.read_range(summary_path(summary.id), summary.size, start, size)
        if zlib.crc32(data) != checksum:
            raise self._damaged(summary)
        return memoryview(data)

    def _damaged(self, summary: Summary) -> CorruptionError:
        path = self._store.display_path(summary_path(summary.id))
        return CorruptionError(f'The file "{path}" is damaged: its checksum has changed.')
