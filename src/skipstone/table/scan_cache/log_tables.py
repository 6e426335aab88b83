"""Copies rows of the log into DuckDB tables, for scans that also read much of the scan cache.

DuckDB has no statistics for Arrow data, and so has none for its union with a cache file. It then
cannot pack short texts and small numbers, and a grouping takes half as long again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

from skipstone.common.lru import LruCache
from skipstone.engine.attached import AttachedDatabase
from skipstone.engine.cursor import EngineCursor
from skipstone.model.state.deletion_vectors import DeletedRows
from skipstone.sql.codegen.projection import Projection
from skipstone.table.caches.memtable import BatchSlice, MemtableBatch
from skipstone.table.scan_cache.cache_file import TABLE

_LEAST_CACHED_ROWS = 1_000_000  # a copy takes 2 ms, which a shorter scan would not win back
_TABLES_A_BATCH = 4


class LogTables:
    """One connection's copies. Each lives as long as the last of its batches."""

    def __init__(self) -> None:
        self._copies: WeakKeyDictionary[
            MemtableBatch, LruCache[object, tuple[DeletedRows, AttachedDatabase]]
        ] = WeakKeyDictionary()

    def get(
        self,
        cursor: EngineCursor,
        projection: Projection,
        deleted: DeletedRows,
        slices: Sequence[BatchSlice],
        cached_rows: int,
        query: Callable[[Projection], str],
    ) -> AttachedDatabase | None:
        """Return a database whose TABLE has the slices' live rows in stored form, if that pays.

        Args:
            cached_rows: How many rows the same scan reads from the scan cache.
            query: Returns a query of those live rows, for a projection.
        """
        is_whole = all(len(each.ids) == each.batch.rows.num_rows for each in slices)
        if cached_rows < _LEAST_CACHED_ROWS or not is_whole:
            return None
        copies = self._copies.setdefault(slices[-1].batch, LruCache(_TABLES_A_BATCH))
        key = tuple(each.batch.first_row for each in slices), projection.columns
        if (found := copies.get(key)) is None or found[0] is not deleted:
            rows = query(Projection.stored(projection.columns))
            copies.put(key, found := (deleted, cursor.attachments.from_query(TABLE, rows)))
        return found[1]
