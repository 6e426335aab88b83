"""Incremental view maintenance: the SQL for what a view has gained and lost since its refresh.

A table's rows *now* are those that it *kept* plus those that were *added*. Its rows *before* are
those that it kept plus those that were *removed*. Each changed row of a join is found exactly once,
through the first of its tables that changed. So each changed table gives one join of each form,
or one for each of its occurrences if it is joined several times:

    added      kept, ..., kept, ADDED,   now, ..., now
    removed    kept, ..., kept, REMOVED, before, ..., before

A view's *stored rows* are those that its last refresh wrote. This module also estimates the cost of
running these joins.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import pyarrow as pa
from pyroaring import BitMap64

from skipstone.errors import ConflictError
from skipstone.model.schema.definitions import Table
from skipstone.model.state.deletion_vectors import id_array
from skipstone.model.state.matview_state import Lag, RefreshState
from skipstone.model.state.snapshot import Snapshot
from skipstone.plan.analysis.analyzed_query import ScanRequest
from skipstone.plan.analysis.query_blocks import column_sql
from skipstone.plan.matviews import view_sql
from skipstone.plan.matviews.storage_plan import ViewStoragePlan
from skipstone.plan.matviews.view_sql import STORED_ID, id_name
from skipstone.plan.pruning.zone_pruning import select_blocks
from skipstone.read.scan_plan import QueryContext, ScanPlan
from skipstone.sql.quoting import identifier
from skipstone.table.lake import Lake
from skipstone.table.scan.fetch_by_id import rows_by_id

# The cost of fetching one removed row, in rows scanned: from a file, and from the row cache.
_COST_FROM_FILE = 16_384
_COST_FROM_CACHE = 256
_FETCH_SHARE = 1 / 2  # the weight of fetching removed rows, beside reading added ones


def rows_to_read(lags: Sequence[Lag], subtracts: bool, are_cached: bool = False) -> float:
    """Estimate how many rows must be read to bring a view up to date.

    Args:
        lags: How far each of the view's tables has moved on.
        subtracts: Whether the values of removed rows are needed, to take them out of aggregates.
        are_cached: Whether those come from the row cache, and so need no scan.
    """
    # Each table costs its added rows, and its removed ones up to the cost of a whole scan. Each
    # of the two kinds of change is also joined with all the rows of the other tables.
    rows, total = 0.0, sum(lag.rows for lag in lags)
    fetch_cost = _COST_FROM_CACHE if are_cached else _COST_FROM_FILE
    for lag in lags:
        removed = lag.removed if subtracts else 0
        rows += lag.added + min(removed * fetch_cost, lag.rows + removed) * _FETCH_SHARE
        rows += (total - lag.rows) * (bool(lag.added) + bool(removed))
    return rows


def fits_row_cache(lake: Lake, snapshot: Snapshot, storage_plan: ViewStoragePlan) -> bool:
    """Whether the row cache is likely to have room for what the view reads of its tables."""
    block = storage_plan.query_block
    return block is not None and all(
        lake.row_cache.may_have_room(
            block.columns_of(occurrence), snapshot.table_data(table).own_cubes.rows
        )
        for occurrence, table in block.tables.items()
    )


class DeltaQueries:
    """Writes the maintenance queries of a view that is a single query block.

    The SQL can run for as long as the context's scanner is alive.
    """

    def __init__(self, context: QueryContext, storage_plan: ViewStoragePlan) -> None:
        assert storage_plan.query_block is not None and storage_plan.backing_table is not None
        self._context = context
        self._storage_plan = storage_plan
        self._backing_table = storage_plan.backing_table
        self._refresh_state = context.snapshot.table_data(storage_plan.view).refresh_state
        self._tables = [
            _TableChanges(context, occurrence, request, self._refresh_state)
            for occurrence, request in storage_plan.requests.items()
        ]

    @property
    def has_added(self) -> bool:
        return any(each.has_added for each in self._tables)

    @property
    def has_removed(self) -> bool:
        return any(each.has_removed for each in self._tables)

    def recomputed(self, only: str = "") -> str:
        """Return a query of all that the view should store.

        `only` names a DuckDB table of group keys. If it is given, just those groups are computed.
        """
        sources = (each.item(each.now(self._needs_ids)) for each in self._tables)
        return view_sql.stored_rows(self._storage_plan, sources, only)

    def added(self) -> list[str]:
        """Return queries of the view's new rows: one for each table that has gained rows."""
        changed = [each for each in self._tables if each.has_added]
        return self._joins(changed, _TableChanges.added, lambda each: each.now(self._needs_ids))

    def merged(self) -> str:
        """Return a query of the changed groups of an aggregating view, with their new totals."""
        changed = [each for each in self._tables if each.has_removed]
        removed = self._joins(changed, _TableChanges.removed, _TableChanges.before)
        return view_sql.merged_groups(self._storage_plan, self.stored(), self.added(), removed)

    def outdated(self) -> str:
        """Return a query of the ids of the stored rows that were made from a removed row.

        This is for a view that does not aggregate.
        """
        tests = (
            f"{column_sql(column)} IN (FROM {each.deleted_ids()})"
            for each, column in zip(self._tables, self._storage_plan.id_columns, strict=True)
            if each.has_removed
        )
        return f"SELECT {identifier(STORED_ID)} FROM ({self.stored()}) WHERE {' OR '.join(tests)}"

    def stored(self) -> str:
        """Return a query of the view's stored rows, with their ids."""
        request = ScanRequest(
            self._backing_table, self._backing_table.columns, None, False, (STORED_ID,)
        )
        return ScanPlan(self._context, request, is_planned=False).sql()

    @property
    def _needs_ids(self) -> bool:
        return not self._storage_plan.partials_by_expr

    def _joins(
        self,
        changed: Sequence[_TableChanges],
        own: Callable[[_TableChanges], str],
        later: Callable[[_TableChanges], str],
    ) -> list[str]:
        """Return one join for each changed table, in the form that the module's docstring shows."""
        joins = []
        for table in changed:
            at = self._tables.index(table)
            sources = [each.item(each.kept(self._needs_ids)) for each in self._tables[:at]]
            sources.append(table.item(own(table)))
            sources += (each.item(later(each)) for each in self._tables[at + 1 :])
            joins.append(view_sql.stored_rows(self._storage_plan, sources))
        return joins


class _TableChanges:
    """Queries of one table's rows: now, before, kept, added and removed since the refresh."""

    def __init__(
        self,
        context: QueryContext,
        occurrence: str,
        request: ScanRequest,
        refresh_state: RefreshState | None,
    ) -> None:
        self._context = context
        self._occurrence = occurrence
        self._table: Table = request.table
        self._request = replace(request, pushdown=None, id_names=(id_name(occurrence),))
        self._version = refresh_state.version if refresh_state else 0
        states = refresh_state.states if refresh_state else ()
        now = context.snapshot.state_of(request.table)
        then = next((each for each in states if each.table_id == request.table.id), now)
        self._watermark = then.next_row
        self.has_added, self.has_removed = now.next_row > then.next_row, now.deleted > then.deleted
        self._table_data = context.snapshot.table_data(request.table)

    def item(self, rows: str) -> str:
        return view_sql.from_item(self._occurrence, self._request.columns, rows)

    def now(self, with_ids: bool) -> str:
        request = self._request if with_ids else replace(self._request, id_names=())
        return ScanPlan(self._context, request, is_planned=True).sql()

    def kept(self, with_ids: bool) -> str:
        if not self.has_added:
            return self.now(with_ids)
        id_ = identifier(id_name(self._occurrence))
        return f"FROM ({self.now(with_ids=True)}) WHERE {id_} < {self._watermark}"

    def before(self) -> str:
        if not self.has_removed:
            return self.kept(with_ids=False)
        return f"({self.kept(with_ids=True)}) UNION ALL ({self.removed()})"

    def added(self) -> str:
        context, table_data, watermark = self._context, self._table_data, self._watermark
        selections = select_blocks(
            table_data.own_cubes.tail(watermark), None, context.lake.manifest, watermark
        )
        whole = context.lake.memtables.slices(self._table, table_data.log)
        log = [replace(each, ids=each.ids[each.ids >= watermark]) for each in whole]
        log = [each for each in log if len(each.ids)]
        return context.scanner.scan(self._request.projection, table_data.deleted, selections, log)

    def removed(self) -> str:
        return self._removed

    def deleted_ids(self) -> str:
        """Return the name of a table of the ids deleted since the refresh, and perhaps before."""
        ids = id_array(self._table_data.deleted.ids(self._version))
        return self._context.scanner.keep_alive(
            self._context.cursor.register(pa.table({"id": ids}))
        )

    @cached_property
    def _removed(self) -> str:
        """A query of the removed rows. It reads the refresh's version, as compaction drops them."""
        past = self._context.lake.catalog.history.table_at(self._table.id, self._version)
        if past is None or past.definitions.table(self._table.id) is None:
            raise ConflictError(f'VACUUM has taken deleted rows of "{self._table.name}".')
        then = past.table_data(self._table)
        ids = then.deleted.live(self._table_data.deleted.ids(self._version))
        context, older = self._context, ids & BitMap64(range(self._watermark))
        return rows_by_id(
            context.lake, context.cursor, context.scanner, self._request.projection, then, older
        )
