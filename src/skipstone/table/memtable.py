"""A table's log, replayed into Arrow.

An entry's columns are named by their ids and hold the stored form, as those of a file do. So an
entry needs no rewriting when a column is added, dropped or renamed.
"""

from __future__ import annotations

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from skipstone.errors import CorruptionError
from skipstone.model.deaths import DeadSet
from skipstone.model.definitions import ROW_ID, Column, Table
from skipstone.model.log import Entry, Log
from skipstone.model.zones import Bounds, Zones
from skipstone.table.extents import extent_of
from skipstone.table.ipc import ipc_bytes


def entry_names(columns: Iterable[Column]) -> list[str]:
    return [str(column.id) for column in columns]


def entry_body(columns: Sequence[Column], rows: pa.Table) -> bytes:
    """`rows` has the stored form of these columns, in order."""
    names = entry_names(columns)
    return ipc_bytes(rows if rows.schema.names == names else rows.rename_columns(names))


@dataclass(frozen=True, eq=False)
class Segment:
    """Rows of the log that follow one another, and have the same columns."""

    first_row: int
    rows: pa.Table

    @property
    def end_row(self) -> int:
        return self.first_row + int(self.rows.num_rows)

    @cached_property
    def column_ids(self) -> Mapping[int, int]:
        """With the position of each."""
        return {int(name): at for at, name in enumerate(self.rows.column_names)}

    @cached_property
    def _bounds(self) -> dict[int, Bounds]:
        return {}

    def zones(self, table: Table) -> Zones:
        def load(column_id: int) -> Bounds | None:
            if column_id in self.column_ids and column_id not in self._bounds:
                extent = extent_of(self.rows[str(column_id)], table.columns_by_id[column_id].type)
                self._bounds[column_id] = Bounds.of([extent])
            return self._bounds.get(column_id)

        return Zones(1, load)

    def live(self, dead: DeadSet, columns: Iterable[Column]) -> pa.Table:
        """The rows that are not dead, with their ids and those of the columns that they have."""
        ids = np.arange(self.first_row, self.end_row)
        held = [self.column_ids[each.id] for each in columns if each.id in self.column_ids]
        rows = self.rows.select(held).append_column(ROW_ID, pa.array(ids))
        if dead.live_between(self.first_row, self.end_row) == len(ids):
            return rows
        return rows.filter(~np.logical_or.reduce([each.holds(ids) for each in dead.records]))


class Memtables:
    """Keeps each table's latest replay, so that the next one reads only the new entries."""

    def __init__(self) -> None:
        self._latest: dict[str, tuple[Log, list[Segment]]] = {}

    def segments(self, log: Log) -> list[Segment]:
        if not log:
            return []
        table_id = log[0].table_id
        known, segments = self._latest.get(table_id, (Log(), []))
        if known is not log:
            entries = log.entries()
            goes_on = entries[: len(known)] == known.entries()
            segments = replay(entries[len(known) :], segments) if goes_on else replay(entries)
            self._latest[table_id] = log, segments
        return segments


def replay(entries: Iterable[Entry], earlier: Sequence[Segment] = ()) -> list[Segment]:
    runs = [(segment.first_row, [segment.rows]) for segment in earlier[-1:]]
    end_row = earlier[-1].end_row if earlier else None
    for entry in entries:
        rows = _read(entry)
        if entry.first_row == end_row and (alike := _like(runs[-1][1][0], rows)) is not None:
            runs[-1][1].append(alike)
        else:
            runs.append((entry.first_row, [rows]))
        end_row = entry.end_row
    later = (Segment(first, pa.concat_tables(parts).combine_chunks()) for first, parts in runs)
    return [*earlier[:-1], *later]


def _read(entry: Entry) -> pa.Table:
    if zlib.crc32(entry.body) != entry.checksum:
        raise CorruptionError(f"The catalog's log entry for row {entry.first_row} is damaged.")
    return pa.ipc.open_stream(entry.body).read_all()


def _like(model: pa.Table, rows: pa.Table) -> pa.Table | None:
    """A writer's settings, such as its time zone, show in the Arrow types but not in the values."""
    if rows.schema == model.schema:
        return rows
    return rows.cast(model.schema) if rows.column_names == model.column_names else None
