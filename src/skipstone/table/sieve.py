"""Finds where in a file its dead rows are.

A scan then tests positions against a bitmap of just the blocks that it reads. So it never reads
ids, and pays nothing for the dead rows elsewhere, or for a file that has none.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from skipstone.errors import CorruptionError
from skipstone.model.cube import Cube, DataFile
from skipstone.model.deaths import Deaths, Ids
from skipstone.model.definitions import ROW_ID
from skipstone.store.local import LocalStore

Bits = NDArray[np.uint8]
"""A bit for each row, the first row's being the highest of the first byte."""

_CACHE_BYTES = 192 << 20
_ITEM_BYTES = 256
_NONE: Bits = np.zeros(0, np.uint8)


class Sieve:
    def __init__(self, store: LocalStore) -> None:
        self._store = store
        self._cache: OrderedDict[Hashable, NDArray[Any]] = OrderedDict()
        self._cached_bytes = 0
        self._lock = threading.Lock()

    def dead_rows(self, cube: Cube, file: DataFile, records: Sequence[Deaths]) -> Bits | None:
        """None if the records name no row of the file."""
        found = None
        for record in records:
            key = file.path, cube.first_row, record.id
            bits = self._cached(key, self._find, cube, file, record)
            if len(bits):
                found = bits if found is None else found | bits
        return found

    def _find(self, cube: Cube, file: DataFile, record: Deaths) -> Bits:
        first = cube.first_row + (0 if cube.stores_ids else file.offset)
        end = cube.end_row if cube.stores_ids else first + file.rows
        if not record.ids.range_cardinality(first, end):
            return _NONE
        if cube.stores_ids:
            ids = self._cached(file.path, self._read_ids, file)
        else:
            ids = np.arange(first, end)
        is_dead = record.holds(ids)
        return np.packbits(is_dead) if is_dead.any() else _NONE

    def _read_ids(self, file: DataFile) -> Ids:
        path = self._store.locate(file.path)
        try:
            with pa.OSFile(path) as opened:
                column = pq.ParquetFile(opened).read([ROW_ID], use_threads=False)[ROW_ID]
            ids: Ids = column.to_numpy()
        except (pa.ArrowException, OSError, KeyError) as error:
            self._store.verify(file)
            raise CorruptionError(f'The data file "{path}" is damaged: {error}') from None
        return ids

    def _cached(
        self, key: Hashable, make: Callable[..., NDArray[Any]], *of: object
    ) -> NDArray[Any]:
        with self._lock:
            if key in self._cache:
                self._cache.move_to_end(key)
                return self._cache[key]
        made = make(*of)
        with self._lock:
            if key not in self._cache:
                self._cache[key] = made
                self._cached_bytes += made.nbytes + _ITEM_BYTES
            while self._cached_bytes > _CACHE_BYTES and self._cache:
                self._cached_bytes -= self._cache.popitem(last=False)[1].nbytes + _ITEM_BYTES
        return made
