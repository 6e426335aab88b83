"""Finds rows by their ids, in columns of files that are held in memory.

A view must subtract the rows that upserts replace. Those lie all over the table, so each refresh
would otherwise scan it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from skipstone.common.lru import ByteLruCache
from skipstone.engine.cursor import EngineCursor
from skipstone.model.schema.definitions import ROW_ID, Column
from skipstone.model.state.cube import Cube, DataFile
from skipstone.model.state.deletion_vectors import Ids
from skipstone.sql.quoting import identifier
from skipstone.store.store import Store
from skipstone.table.format.read_sql import id_offset, read_files

_SAMPLED_ROWS = 2048
_WIDTHS = {"decimal": 16, "integer": 4, "date": 4}
_USUAL_WIDTH = 8


class FileColumns(NamedTuple):
    """Some columns of a file."""

    cube: Cube
    file: DataFile
    columns: Sequence[Column]

    @property
    def key(self) -> Hashable:
        return self.cube.id, self.file.path, *(column.id for column in self.columns)


class _Held(NamedTuple):
    """A file's rows in the order of their ids, and each id less the first of its cube."""

    rows: pa.Table
    offsets: NDArray[np.unsignedinteger]

    @property
    def nbytes(self) -> int:
        return int(self.rows.nbytes) + self.offsets.nbytes

    def find(self, offsets: Ids, first_row: int) -> pa.Table:
        within = offsets[(offsets >= self.offsets[0]) & (offsets <= self.offsets[-1])]
        places = self.offsets.searchsorted(within.astype(self.offsets.dtype))
        is_here = self.offsets[places] == within
        found = {name: self.rows[name].take(places[is_here]) for name in self.rows.column_names}
        return pa.table(found | {ROW_ID: within[is_here] + first_row})


class RowIndex:
    def __init__(self, store: Store, capacity: int) -> None:
        self._store = store
        self._files = ByteLruCache[_Held](capacity)

    def may_have_room(self, columns: Iterable[Column], rows: int) -> bool:
        """A guess from the types alone."""
        width = sum(_WIDTHS.get(column.type.id, _USUAL_WIDTH) for column in columns)
        return rows * (width + 4) <= 0.9 * self._files.capacity

    def has_room(self, cursor: EngineCursor, piece: FileColumns, rows: int) -> bool:
        """For so many rows like those of this piece."""
        like = self._files.peek(piece.key) or self._read(cursor, piece, f"LIMIT {_SAMPLED_ROWS}")
        return rows * like.nbytes / len(like.offsets) <= 0.9 * self._files.capacity

    def find(self, cursor: EngineCursor, piece: FileColumns, ids: Ids) -> pa.Table:
        """Those that it has, with ROW_ID and with the columns named as in the log."""
        held = self._files.get_or_make(piece.key, partial(self._read, cursor, piece))
        return held.find(ids - piece.cube.first_row, piece.cube.first_row)

    def _read(self, cursor: EngineCursor, piece: FileColumns, limit: str = "") -> _Held:
        cube, file, columns = piece
        items = [f"{identifier(c.stored_name)} AS {identifier(str(c.id))}" for c in columns]
        items.append(f"{id_offset(cube, file)} AS {ROW_ID}")
        source = read_files(self._store, [file])
        rows = cursor.arrow(f"SELECT {', '.join(items)} FROM {source} {limit}")
        offsets, rows = rows[ROW_ID].to_numpy(), rows.drop_columns(ROW_ID).combine_chunks()
        if (offsets[1:] < offsets[:-1]).any():
            order = offsets.argsort()
            rows, offsets = rows.take(order), offsets[order]
        return _Held(rows, offsets.astype(np.min_scalar_type(offsets[-1])))
