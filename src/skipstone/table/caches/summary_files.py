"""A summary's file: a piece for each file of its cube, perhaps one for all, and their places."""

from __future__ import annotations

import logging
import zlib
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from skipstone.common.lru import ByteLruCache
from skipstone.errors import CorruptionError
from skipstone.model.state.summary import Summary
from skipstone.store.backend.base import SUMMARY_FILE, data_folder
from skipstone.store.store import Store

_log = logging.getLogger("skipstone")
_PLACE = np.dtype([("size", "<u4"), ("checksum", "<u4")])
_TRAILER = 8
_CAPACITY = 1 << 30


def summary_path(summary_id: str) -> str:
    return f"{data_folder(summary_id)}/{SUMMARY_FILE}"


def summary_file(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """The last piece is the cube's, and may be empty."""
    places = []
    for piece in pieces:
        places.append((len(piece), zlib.crc32(piece)))
        yield piece
    listed = np.array(places, _PLACE).tobytes()
    yield listed + np.array([len(places), zlib.crc32(listed)], "<u4").tobytes()


class Summaries:
    def __init__(self, store: Store) -> None:
        self.capacity = _CAPACITY
        self._store = store
        self._pieces = ByteLruCache[memoryview](_CAPACITY)
        self._places = ByteLruCache[NDArray[np.int64]](_CAPACITY // 16)
        self._reported: set[str] = set()

    def piece(self, summary: Summary, file_number: int | None) -> memoryview | None:
        """A query does without one that is damaged, or that VACUUM has taken."""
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
        """Afresh, and raising CorruptionError."""
        places = self._read_places(summary)
        return (self._checked(summary, *place) for place in places.tolist())

    def _read(self, summary: Summary, number: int) -> memoryview:
        places = self._places.get_or_make(summary.id, lambda: self._read_places(summary))
        return self._checked(summary, *places[number].tolist())

    def _read_places(self, summary: Summary) -> NDArray[np.int64]:
        """The start, size and checksum of each piece."""
        end = summary.size - _TRAILER
        count, checksum = np.frombuffer(
            self._store.read_range(summary_path(summary.id), summary.size, end, _TRAILER), "<u4"
        ).tolist()
        size = min(end, count * _PLACE.itemsize)
        listed = np.frombuffer(self._checked(summary, end - size, size, checksum), _PLACE)
        sizes = listed["size"].astype(np.int64)
        if sizes.sum() + size != end:
            raise self._damaged(summary)
        return np.stack([sizes.cumsum() - sizes, sizes, listed["checksum"]], axis=1)

    def _checked(self, summary: Summary, start: int, size: int, checksum: int) -> memoryview:
        data = self._store.read_range(summary_path(summary.id), summary.size, start, size)
        if zlib.crc32(data) != checksum:
            raise self._damaged(summary)
        return memoryview(data)

    def _damaged(self, summary: Summary) -> CorruptionError:
        path = self._store.show(summary_path(summary.id))
        return CorruptionError(f'The file "{path}" is damaged: its checksum has changed.')
