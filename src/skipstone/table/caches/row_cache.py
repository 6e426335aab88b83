"""Caches columns of files in memory, to fetch scattered rows by their ids.

A materialized view must subtract the rows that upserts replace. Those lie all over the table, so
each refresh would otherwise scan it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from skipstone.common.memory_cache import CacheClient, CacheSection
from skipstone.engine.cursor import EngineCursor
from skipstone.model.schema.definitions import ROW_ID, Column
from skipstone.model.state.cube import Cube, DataFile
from skipstone.model.state.deletion_vectors import Ids
from skipstone.sql.quoting import identifier
from skipstone.store.store import Store
from skipstone.table.format.read_sql import id_offset, read_files, with_row_ids

_SAMPLED_ROWS = 2048
_SHARE = 0.6  # of the cache, which leaves the rest for the primary keys of the same table
_WIDTHS = {"decimal": 16, "integer": 4, "date": 4}  # a value's bytes in memory, by its type
_USUAL_WIDTH = 8


class FileColumns(NamedTuple):
    """Some columns of one file: the unit that is cached."""

    cube: Cube
    file: DataFile
    columns: Sequence[Column]

    @property
    def key(self) -> Hashable:
        return self.cube.id, self.file.path, *(column.id for column in self.columns)


class _CachedRows(NamedTuple):
    """A file's rows in the order of their ids, with each id minus the first id of the cube."""

    rows: pa.Table
    offsets: NDArray[np.unsignedinteger]

    @property
    def nbytes(self) -> int:
        return int(self.rows.nbytes) + self.offsets.nbytes

    def find(self, offsets: Ids, first_row: int) -> pa.Table:
        within = offsets[(offsets >= self.offsets[0]) & (offsets <= self.offsets[-1])]
        positions = self.offsets.searchsorted(within.astype(self.offsets.dtype))
        is_here = self.offsets[positions] == within
        found = {name: self.rows[name].take(positions[is_here]) for name in self.rows.column_names}
        return pa.table(found | {ROW_ID: within[is_here] + first_row})


class RowCache:
    """A cache of files' columns, in which rows are found by id."""

    def __init__(self, store: Store, caches: CacheClient) -> None:
        self._store = store
        self._files: CacheSection[_CachedRows] = caches.section("rows")

    def may_have_room(self, columns: Iterable[Column], rows: int) -> bool:
        """Whether this many rows are likely to fit, judged by the columns' types alone."""
        width = sum(_WIDTHS.get(column.type.id, _USUAL_WIDTH) for column in columns)
        return rows * (width + 4) <= _SHARE * self._files.capacity

    def has_room(self, cursor: EngineCursor, file_columns: FileColumns, rows: int) -> bool:
        """Whether this many rows would fit, judged by the file's own rows or a sample of them."""
        like = self._files.peek(file_columns.key) or self._read(
            cursor, file_columns, f"LIMIT {_SAMPLED_ROWS}"
        )
        return rows * like.nbytes / len(like.offsets) <= _SHARE * self._files.capacity

    def find(self, cursor: EngineCursor, file_columns: FileColumns, ids: Ids) -> pa.Table:
        """Return the file's rows with these ids: ROW_ID, and columns named by column id."""
        cached = self._files.get_or_make(
            file_columns.key, partial(self._read, cursor, file_columns)
        )
        return cached.find(ids - file_columns.cube.first_row, file_columns.cube.first_row)

    def _read(
        self, cursor: EngineCursor, file_columns: FileColumns, limit: str = ""
    ) -> _CachedRows:
        cube, file, columns = file_columns
        items = [f"{identifier(c.stored_name)} AS {identifier(str(c.id))}" for c in columns]
        items.append(f"{id_offset(cube, file)} AS {ROW_ID}")
        source = read_files(self._store, [file], with_row_ids(columns))
        rows = cursor.arrow(f"SELECT {', '.join(items)} FROM {source} {limit}")
        offsets, rows = rows[ROW_ID].to_numpy(), rows.drop_columns(ROW_ID).combine_chunks()
        if (offsets[1:] < offsets[:-1]).any():
            order = offsets.argsort()
            rows, offsets = rows.take(order), offsets[order]
        return _CachedRows(rows, offsets.astype(np.min_scalar_type(offsets[-1])))
