"""The memtable: a table's log, replayed into Arrow so that queries can read it.

Each log *entry* has the rows of one write, and small entries are joined into *batches*. An entry's
columns are encoded as a file's are, and are named by their column ids. So an entry needs no
rewriting when a column is added, dropped or renamed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from skipstone.common.memory_cache import CacheClient, CacheSection
from skipstone.model.schema.definitions import ROW_ID, Column, Table
from skipstone.model.state.deletion_vectors import DeletedRows, Ids
from skipstone.model.state.wal import Log, WalEntry
from skipstone.model.values.types import SqlType
from skipstone.model.values.zone_maps import ColumnStatsArray, ZoneMap
from skipstone.plan.pruning.pruning_predicates import PruningCondition
from skipstone.table.format.column_stats import stats_of, stats_per_row

ReadEntry = Callable[[WalEntry], pa.Table]

# A batch absorbs new entries, and is copied each time, until it has this many rows.
_BATCH_ROWS = 2048


def entry_names(columns: Iterable[Column]) -> list[str]:
    """Return the names that these columns have in a log entry."""
    return [str(column.id) for column in columns]


@dataclass(frozen=True, eq=False)
class MemtableBatch:
    """Rows of the log that have the same columns, and consecutive ids from `first_row`."""

    first_row: int
    rows: pa.Table

    @property
    def end_row(self) -> int:
        return self.first_row + int(self.rows.num_rows)

    @cached_property
    def column_ids(self) -> frozenset[int]:
        return frozenset(map(int, self.rows.column_names))

    def matching(self, table: Table, condition: PruningCondition | None) -> BatchSlice:
        """Return the rows that may match the condition.

        DuckDB is slow to filter Arrow. So a large batch is pruned row by row where it can be, and
        any other as a whole.
        """
        count = self.rows.num_rows
        if condition is not None and count >= _BATCH_ROWS:
            rows = self._zones(table, count, stats_per_row)
            if all(map(rows.stats, condition.column_ids)):
                return BatchSlice(self, condition.may_match(rows).nonzero()[0] + self.first_row)
        if condition is None or condition.may_match(self._zones(table, 1, _stats_of_all))[0]:
            return self.whole
        return BatchSlice(self, np.arange(0))

    @property
    def whole(self) -> BatchSlice:
        return BatchSlice(self, np.arange(self.first_row, self.end_row))

    @cached_property
    def _cached_stats(self) -> dict[tuple[int, int], ColumnStatsArray | None]:
        return {}

    def _zones(
        self,
        table: Table,
        count: int,
        find: Callable[[pa.ChunkedArray, SqlType], ColumnStatsArray | None],
    ) -> ZoneMap:
        def load(column_id: int) -> ColumnStatsArray | None:
            known, key = self._cached_stats, (count, column_id)
            if column_id in self.column_ids and key not in known:
                known[key] = find(self.rows[str(column_id)], table.columns_by_id[column_id].type)
            return known.get(key)

        return ZoneMap(count, load)


def _stats_of_all(values: pa.ChunkedArray, type_: SqlType) -> ColumnStatsArray:
    return ColumnStatsArray.from_stats([stats_of(values, type_)])


@dataclass(frozen=True)
class BatchSlice:
    """Some rows of one batch, given by their ids in ascending order."""

    batch: MemtableBatch
    ids: Ids


def live_rows(
    slices: Sequence[BatchSlice], deleted: DeletedRows, columns: Iterable[Column]
) -> pa.Table:
    """Return the slices' live rows, with ROW_ID and these columns, which all slices must have."""
    first_row, end_row = slices[0].batch.first_row, slices[-1].batch.end_row
    ids = np.concatenate([each.ids for each in slices])
    if deleted.live_between(first_row, end_row) < end_row - first_row:
        ids = ids[~deleted.deleted_mask(ids, first_row, end_row)]
    if not (names := entry_names(columns)):
        return pa.table({ROW_ID: ids})
    tables, start = [], np.intp(0)
    for batch in (each.batch for each in slices):
        own, rows = ids[start : (start := ids.searchsorted(batch.end_row))], batch.rows
        rows = rows.select(names)
        tables.append(_taken(rows, own - batch.first_row))
    return concatenated(tables).append_column(ROW_ID, pa.array(ids))


def _taken(rows: pa.Table, positions: Ids) -> pa.Table:
    """Return the rows at these ascending positions. For many, a filter is faster than a take."""
    if 2 * len(positions) < rows.num_rows:
        return rows.take(positions)
    is_taken = np.zeros(rows.num_rows, bool)
    is_taken[positions] = True
    return rows if len(positions) == rows.num_rows else rows.filter(is_taken)


class _Replay(NamedTuple):
    log: Log
    batches: list[MemtableBatch]

    @property
    def nbytes(self) -> int:
        return 3 * self.log.bytes  # the rows, and their statistics and keys


class Memtables:
    """Caches each table's latest replay of its log, so that the next reads only the new entries.

    With no `caches`, it replays the whole log each time.
    """

    def __init__(self, read: ReadEntry, caches: CacheClient | None = None) -> None:
        self._read = read
        self._latest: CacheSection[_Replay] | None = caches.section("logs") if caches else None

    def batches(self, log: Log) -> list[MemtableBatch]:
        """Return all the log's rows, deleted ones included, in the order of their ids."""
        if not log:
            return []
        table_id = log[0].table_id
        known, batches = (self._latest and self._latest.get(table_id)) or (Log(), [])
        if known is not log:
            entries = log.entries()
            if entries[: len(known)] != known.entries():
                known, batches = Log(), []
            batches = [*batches[:-1], *self._replay(entries[len(known) :], batches[-1:])]
            if self._latest:
                self._latest.put(table_id, _Replay(log, batches))
        return batches

    def slices(
        self, table: Table, log: Log, condition: PruningCondition | None = None
    ) -> list[BatchSlice]:
        """Return the log's rows that may match the condition, deleted ones included."""
        found = (batch.matching(table, condition) for batch in self.batches(log))
        return [each for each in found if len(each.ids)]

    def _replay(
        self, entries: Sequence[WalEntry], last: Sequence[MemtableBatch]
    ) -> Iterator[MemtableBatch]:
        run = list(last)
        for entry in entries:
            batch = MemtableBatch(entry.first_row, self._read(entry))
            if run and not _can_extend(run, batch):
                yield _joined(run)
                run = []
            run.append(batch)
        if run:
            yield _joined(run)


def concatenated(tables: Sequence[pa.Table]) -> pa.Table:
    """Return the tables as one table of one chunk, since DuckDB has a cost for each chunk."""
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


def _can_extend(run: Sequence[MemtableBatch], next_: MemtableBatch) -> bool:
    """Whether the next batch may be joined to the run."""
    is_small = max(run[-1].end_row - run[0].first_row, next_.rows.num_rows) < _BATCH_ROWS
    is_alike = run[0].rows.schema.names == next_.rows.schema.names
    return is_small and is_alike and run[-1].end_row == next_.first_row


def _joined(run: Sequence[MemtableBatch]) -> MemtableBatch:
    if len(run) == 1:
        return run[0]
    return MemtableBatch(run[0].first_row, concatenated([each.rows for each in run]))
