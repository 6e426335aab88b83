"""A table's log, replayed into Arrow.

An entry's columns are named by their ids and hold the stored form, as those of a file do. So an
entry needs no rewriting when a column is added, dropped or renamed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from skipstone.model.schema.definitions import ROW_ID, Column, Table
from skipstone.model.state.deletion_vectors import DeletedRows, Ids
from skipstone.model.state.wal import Log, WalEntry
from skipstone.model.values.types import SqlType
from skipstone.model.values.zone_maps import ColumnStatsArray, ZoneMap
from skipstone.plan.pruning.pruning_predicates import PruningCondition
from skipstone.table.format.column_stats import row_bounds, stats_of

ReadEntry = Callable[[WalEntry], pa.Table]

# A segment takes in entries, and is copied for each, until it has this many rows.
_SEGMENT_ROWS = 2048


def entry_names(columns: Iterable[Column]) -> list[str]:
    return [str(column.id) for column in columns]


@dataclass(frozen=True, eq=False)
class MemtableBatch:
    """Rows of the log that follow one another, and have the same columns."""

    first_row: int
    rows: pa.Table

    @property
    def end_row(self) -> int:
        return self.first_row + int(self.rows.num_rows)

    @cached_property
    def column_ids(self) -> frozenset[int]:
        return frozenset(map(int, self.rows.column_names))

    def matching(self, table: Table, condition: PruningCondition | None) -> Slice:
        """DuckDB is slow to filter Arrow, so the rows of a large segment are zones too."""
        count = self.rows.num_rows
        if condition is not None and count >= _SEGMENT_ROWS:
            rows = self._zones(table, count, row_bounds)
            if all(map(rows.bounds, condition.column_ids)):
                return Slice(self, condition.may_match(rows).nonzero()[0] + self.first_row)
        if condition is None or condition.may_match(self._zones(table, 1, _bounds))[0]:
            return self.whole
        return Slice(self, np.arange(0))

    @property
    def whole(self) -> Slice:
        return Slice(self, np.arange(self.first_row, self.end_row))

    @cached_property
    def _known_bounds(self) -> dict[tuple[int, int], ColumnStatsArray | None]:
        return {}

    def _zones(
        self,
        table: Table,
        count: int,
        find: Callable[[pa.ChunkedArray, SqlType], ColumnStatsArray | None],
    ) -> ZoneMap:
        def load(column_id: int) -> ColumnStatsArray | None:
            known, key = self._known_bounds, (count, column_id)
            if column_id in self.column_ids and key not in known:
                known[key] = find(self.rows[str(column_id)], table.columns_by_id[column_id].type)
            return known.get(key)

        return ZoneMap(count, load)


def _bounds(values: pa.ChunkedArray, type_: SqlType) -> ColumnStatsArray:
    return ColumnStatsArray.of([stats_of(values, type_)])


@dataclass(frozen=True)
class Slice:
    """The rows of a segment that have these ids."""

    segment: MemtableBatch
    ids: Ids


def live_rows(slices: Sequence[Slice], deleted: DeletedRows, columns: Iterable[Column]) -> pa.Table:
    """The rows that are not dead, with their ids and these columns, which all the slices have."""
    first_row, end_row = slices[0].segment.first_row, slices[-1].segment.end_row
    ids = np.concatenate([each.ids for each in slices])
    if deleted.live_between(first_row, end_row) < end_row - first_row:
        ids = ids[~deleted.among(ids, first_row, end_row)]
    if not (names := entry_names(columns)):
        return pa.table({ROW_ID: ids})
    tables, start = [], np.intp(0)
    for segment in (each.segment for each in slices):
        own, rows = ids[start : (start := ids.searchsorted(segment.end_row))], segment.rows
        rows = rows.select(names)
        tables.append(_taken(rows, own - segment.first_row))
    return concatenated(tables).append_column(ROW_ID, pa.array(ids))


def _taken(rows: pa.Table, positions: Ids) -> pa.Table:
    """Of many, a filter copies whole stretches at once."""
    if 2 * len(positions) < rows.num_rows:
        return rows.take(positions)
    is_taken = np.zeros(rows.num_rows, bool)
    is_taken[positions] = True
    return rows if len(positions) == rows.num_rows else rows.filter(is_taken)


class Memtables:
    """Keeps each table's latest replay, so that the next one reads only the new entries."""

    def __init__(self, read: ReadEntry) -> None:
        self._read = read
        self._latest: dict[str, tuple[Log, list[MemtableBatch]]] = {}

    def segments(self, log: Log) -> list[MemtableBatch]:
        if not log:
            return []
        table_id = log[0].table_id
        known, segments = self._latest.get(table_id, (Log(), []))
        if known is not log:
            entries = log.entries()
            if entries[: len(known)] != known.entries():
                known, segments = Log(), []
            segments = [*segments[:-1], *self._replay(entries[len(known) :], segments[-1:])]
            self._latest[table_id] = log, segments
        return segments

    def slices(
        self, table: Table, log: Log, condition: PruningCondition | None = None
    ) -> list[Slice]:
        found = (segment.matching(table, condition) for segment in self.segments(log))
        return [each for each in found if len(each.ids)]

    def _replay(
        self, entries: Sequence[WalEntry], last: Sequence[MemtableBatch]
    ) -> Iterator[MemtableBatch]:
        run = list(last)
        for entry in entries:
            segment = MemtableBatch(entry.first_row, self._read(entry))
            if run and not _goes_on(run, segment):
                yield _joined(run)
                run = []
            run.append(segment)
        if run:
            yield _joined(run)


def concatenated(tables: Sequence[pa.Table]) -> pa.Table:
    """As one chunk, since DuckDB takes its time over each."""
    schema = tables[0].schema
    alike = (each if each.schema == schema else _with_schema(each, schema) for each in tables)
    return pa.concat_tables(alike).combine_chunks()


def _with_schema(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return the same values in the Arrow types that another entry has for the same columns.

    A writer's settings, such as its time zone, show in the types. Entries of format 1 may also
    spell a struct's field in another case, which Arrow's cast alone would fill with NULL.
    """
    columns = []
    for column, field in zip(rows.columns, schema, strict=True):
        renamed = _named_like(column.type, field.type)
        columns.append(pa.chunked_array([each.view(renamed) for each in column.chunks], renamed))
    return pa.Table.from_arrays(columns, schema.names).cast(schema)


def _named_like(type_: pa.DataType, model: pa.DataType) -> pa.DataType:
    """Return the type with the field names that `model` has at the same positions."""
    if pa.types.is_struct(type_):
        pairs = zip(type_, model, strict=True)
        return pa.struct([(its.name, _named_like(own.type, its.type)) for own, its in pairs])
    if pa.types.is_map(type_):
        keys = _named_like(type_.key_type, model.key_type)
        return pa.map_(keys, _named_like(type_.item_type, model.item_type))
    if pa.types.is_list(type_) or pa.types.is_large_list(type_):
        list_of = pa.list_ if pa.types.is_list(type_) else pa.large_list
        return list_of(_named_like(type_.value_type, model.value_type))
    return type_


def _goes_on(run: Sequence[MemtableBatch], next_: MemtableBatch) -> bool:
    is_small = max(run[-1].end_row - run[0].first_row, next_.rows.num_rows) < _SEGMENT_ROWS
    is_alike = run[0].rows.schema.names == next_.rows.schema.names
    return is_small and is_alike and run[-1].end_row == next_.first_row


def _joined(run: Sequence[MemtableBatch]) -> MemtableBatch:
    if len(run) == 1:
        return run[0]
    return MemtableBatch(run[0].first_row, concatenated([each.rows for each in run]))
