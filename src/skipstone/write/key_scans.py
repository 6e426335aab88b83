"""Reads the rows that a check of a constraint needs: those that are new, or have certain keys."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial

import pyarrow as pa
from pyroaring import BitMap64

from skipstone.engine.cursor import EngineCursor
from skipstone.model.schema.definitions import ROW_ID, Column, Table
from skipstone.model.state.cube import CubeSet
from skipstone.model.state.snapshot import Snapshot, TableData
from skipstone.model.state.wal import WalEntry
from skipstone.model.values.sort_keys import sort_key_codec
from skipstone.plan.analysis.analyzed_query import ScanRequest
from skipstone.plan.pruning.prunable_fields import Evaluator
from skipstone.plan.pruning.pruning_predicates import InRanges, all_of
from skipstone.plan.pruning.zone_pruning import select_blocks
from skipstone.read.scan_plan import QueryContext, ScanPlan
from skipstone.sql.codegen.projection import Projection
from skipstone.table.caches.memtable import MemtableBatch
from skipstone.table.format.sort_key_arrays import sort_key_input, to_sort_keys
from skipstone.table.lake import Lake
from skipstone.table.scan.fetch_by_id import rows_by_id

MAX_LISTED_KEYS = 100_000
"""With more keys than this, a whole column is scanned."""


class KeyScans:
    """Writes queries of one snapshot's rows. They run on `cursor`, while this object lives."""

    def __init__(
        self, lake: Lake, snapshot: Snapshot, evaluator: Evaluator, cursor: EngineCursor
    ) -> None:
        self._lake, self._snapshot, self._cursor = lake, snapshot, cursor
        self._context = QueryContext.for_internal_query(lake, snapshot, evaluator, cursor)

    def rows_from(self, table: Table, columns: Sequence[Column], first_row: int) -> str:
        """Return a query of the live rows from this id on, at which a cube or log entry starts."""
        lake, data = self._lake, self._snapshot.table_data(table)
        cubes = CubeSet(each for each in data.own_cubes.cubes if each.first_row >= first_row)
        if first_row:
            entries = entries_from(data, first_row)
            log = [MemtableBatch(e.first_row, lake.read_wal_entry(e)).whole for e in entries]
        else:
            log = list(lake.memtables.slices(table, data.log))
        selections = select_blocks(cubes, None, lake.manifest)
        return self._context.scanner.scan(Projection(tuple(columns)), data.deleted, selections, log)

    def rows_with_ids(self, data: TableData, columns: Sequence[Column], ids: BitMap64) -> str:
        """Return a query of some live rows of `data`, which may be of another snapshot."""
        projection, scanner = Projection(tuple(columns), (ROW_ID,)), self._context.scanner
        return rows_by_id(self._lake, self._cursor, scanner, projection, data, ids)

    def rows_with_keys(
        self,
        table: Table,
        projection: Projection,
        key: Sequence[Column],
        wanted: str,
        count: int,
    ) -> str:
        """Return a query of the rows that have one of some keys, and of others near them.

        Args:
            key: Columns of the table, or those of an index's expression keys.
            wanted: A query with a column for each of those, in order.
            count: At most how many rows that has.
        """
        request = ScanRequest(table, projection.columns, None, False, projection.id_names)
        plan = ScanPlan(self._context, request, is_planned=False)
        ordered = {at: each for at, each in enumerate(key, 1) if sort_key_codec(each.type)}
        if ordered and count <= MAX_LISTED_KEYS:
            items = (
                sort_key_input(f"TRY_CAST(#{at} AS {each.type.text})", each.type)
                for at, each in ordered.items()
            )
            values = self._cursor.arrow(f"SELECT {', '.join(items)} FROM ({wanted})").columns
            condition = all_of(
                [
                    InRanges.from_sort_keys(each.id, to_sort_keys(own, each.type).drop_null())
                    for each, own in zip(ordered.values(), values, strict=True)
                ]
            )
            plan.restrict(condition, ("keys", "those of the written rows"))
        return plan.sql()


def entries_from(data: TableData, first_row: int) -> list[WalEntry]:
    """Return the log entries whose ids start at this one or later."""
    log = data.log
    start = bisect_left(range(len(log)), first_row, key=lambda at: log[at].first_row)
    return [log[at] for at in range(start, len(log))]


def ids_with_key(
    lake: Lake,
    cursor: EngineCursor,
    snapshot: Snapshot,
    table: Table,
    key: Sequence[int],
    values: Sequence[pa.ChunkedArray],
) -> list[int] | None:
    """Return the id of the row that has one value of a unique key, if any, by a direct lookup.

    Return None if no layout is sorted on the key, or if DuckDB would be quicker.

    Args:
        key: The ids of the key's columns.
        values: One value for each, as a log entry has it.
    """
    layouts = (
        each
        for each in snapshot.definitions.layouts(table)
        if each.kind == "sorted"
        and {column.column_id for column in each.keys if not column.descending} == set(key)
        and len(each.keys) == len(key)
    )
    if (layout := next(layouts, None)) is None or not lake.shared.expects_lookups():
        return None
    from skipstone.table.direct.block_cache import fill_of  # slow to import
    from skipstone.table.scan.row_finder import find_key

    row = pa.Table.from_arrays(list(values), list(map(str, key)))
    found = find_key(lake, snapshot.table_data(table), layout, row, (), partial(fill_of, cursor))
    return None if found is None else [id_ for each in found for id_ in each.id_list()]
