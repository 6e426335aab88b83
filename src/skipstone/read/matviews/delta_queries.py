"""The queries for what a view's tables have gained and lost since its rows were stored.

A table's rows are now those that it kept and those that were added; before, those that it kept and
those that were removed. So each changed row of a join is found once, by the first of its tables
that changed:

    added      kept, ..., kept, ADDED,   now, ..., now
    removed    kept, ..., kept, REMOVED, before, ..., before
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
from skipstone.plan.analysis.plan_cache import ScanRequest
from skipstone.plan.analysis.query_blocks import column_sql
from skipstone.plan.matviews import view_sql
from skipstone.plan.matviews.storage_plan import ViewStoragePlan
from skipstone.plan.matviews.view_sql import STORED_ID, id_name
from skipstone.plan.pruning.zone_pruning import select
from skipstone.read.scan_plan import QueryContext, ScanPlan
from skipstone.sql.quoting import identifier
from skipstone.table.lake import Lake
from skipstone.table.scan.fetch_by_id import pick

_ROWS_AROUND_ONE = 16_384
_ROWS_FOR_A_HELD_ONE = 256
_PICKING_SHARE = 1 / 2


def rows_to_read(lags: Sequence[Lag], subtracts: bool, are_held: bool = False) -> float:
    """About how many it takes to catch up. Removed rows that `are_held` in memory need no scan."""
    rows, total = 0.0, sum(lag.rows for lag in lags)
    around = _ROWS_FOR_A_HELD_ONE if are_held else _ROWS_AROUND_ONE
    for lag in lags:
        removed = lag.removed if subtracts else 0
        rows += lag.added + min(removed * around, lag.rows + removed) * _PICKING_SHARE
        rows += (total - lag.rows) * (bool(lag.added) + bool(removed))
    return rows


def can_hold(lake: Lake, snapshot: Snapshot, storage_plan: ViewStoragePlan) -> bool:
    """Whether the row index is likely to have room for what the view reads of its tables."""
    block = storage_plan.block
    return block is not None and all(
        lake.row_index.may_have_room(block.columns_of(table), snapshot.table_data(table).own.rows)
        for table in storage_plan.tables
    )


class DeltaQueries:
    """For a view of a block. Its SQL can run for as long as the run's scanner lives."""

    def __init__(self, run: QueryContext, storage_plan: ViewStoragePlan) -> None:
        assert storage_plan.block is not None and storage_plan.store is not None
        self._run = run
        self._storage_plan = storage_plan
        self._store = storage_plan.store
        self._refresh_state = run.snapshot.table_data(storage_plan.view).refresh_state
        uses, block = {use.table.id: use for use in storage_plan.shape.uses}, storage_plan.block
        self._tables = [
            _Changes(run, replace(uses[id_], columns=block.columns_of(table)), self._refresh_state)
            for id_, table in block.tables.items()
        ]

    @property
    def has_added(self) -> bool:
        return any(each.has_added for each in self._tables)

    @property
    def has_removed(self) -> bool:
        return any(each.has_removed for each in self._tables)

    def whole(self, only: str = "") -> str:
        """All that the store should have, or `only` its groups that are in that table."""
        sources = (each.item(each.now(self._needs_ids)) for each in self._tables)
        return view_sql.stored_rows(self._storage_plan, sources, only)

    def added(self) -> list[str]:
        changed = [each for each in self._tables if each.has_added]
        return self._joins(changed, _Changes.added, lambda each: each.now(self._needs_ids))

    def merged(self) -> str:
        """For a view that groups."""
        changed = [each for each in self._tables if each.has_removed]
        removed = self._joins(changed, _Changes.removed, _Changes.before)
        return view_sql.merged(self._storage_plan, self.stored(), self.added(), removed)

    def outdated(self) -> str:
        """For one that does not: the ids of the stored rows that were made of a removed one."""
        tests = (
            f"{column_sql(column)} IN (FROM {each.deleted_ids()})"
            for each, column in zip(self._tables, self._storage_plan.id_columns, strict=True)
            if each.has_removed
        )
        return f"SELECT {identifier(STORED_ID)} FROM ({self.stored()}) WHERE {' OR '.join(tests)}"

    def stored(self) -> str:
        """With the rows' ids."""
        use = ScanRequest(self._store, self._store.columns, None, False, (STORED_ID,))
        return ScanPlan(self._run, use, is_planned=False).sql()

    @property
    def _needs_ids(self) -> bool:
        return not self._storage_plan.totals

    def _joins(
        self,
        changed: Sequence[_Changes],
        own: Callable[[_Changes], str],
        later: Callable[[_Changes], str],
    ) -> list[str]:
        joins = []
        for table in changed:
            at = self._tables.index(table)
            sources = [each.item(each.kept(self._needs_ids)) for each in self._tables[:at]]
            sources.append(table.item(own(table)))
            sources += (each.item(later(each)) for each in self._tables[at + 1 :])
            joins.append(view_sql.stored_rows(self._storage_plan, sources))
        return joins


class _Changes:
    """Those of one table."""

    def __init__(
        self, run: QueryContext, use: ScanRequest, refresh_state: RefreshState | None
    ) -> None:
        self._run = run
        self._table: Table = use.table
        self._use = replace(use, goal=None, id_names=(id_name(use.table),))
        self._version = refresh_state.version if refresh_state else 0
        states, now = (
            refresh_state.states if refresh_state else (),
            run.snapshot.state_of(use.table),
        )
        then = next((each for each in states if each.table_id == use.table.id), now)
        self._watermark = then.next_row
        self.has_added, self.has_removed = now.next_row > then.next_row, now.deleted > then.deleted
        self._table_data = run.snapshot.table_data(use.table)

    def item(self, rows: str) -> str:
        return view_sql.source(self._table, self._use.columns, rows)

    def now(self, with_ids: bool) -> str:
        use = self._use if with_ids else replace(self._use, id_names=())
        return ScanPlan(self._run, use, is_planned=True).sql()

    def kept(self, with_ids: bool) -> str:
        if not self.has_added:
            return self.now(with_ids)
        id_ = identifier(id_name(self._table))
        return f"FROM ({self.now(with_ids=True)}) WHERE {id_} < {self._watermark}"

    def before(self) -> str:
        if not self.has_removed:
            return self.kept(with_ids=False)
        return f"({self.kept(with_ids=True)}) UNION ALL ({self.removed()})"

    def added(self) -> str:
        run, table_data, watermark = self._run, self._table_data, self._watermark
        selections = select(table_data.own.tail(watermark), None, run.lake.manifest, watermark)
        whole = run.lake.memtables.slices(self._table, table_data.log)
        log = [replace(each, ids=each.ids[each.ids >= watermark]) for each in whole]
        log = [each for each in log if len(each.ids)]
        return run.scanner.scan(self._use.projection, table_data.deleted, selections, log)

    def removed(self) -> str:
        return self._removed

    def deleted_ids(self) -> str:
        """The name of those that died since, and perhaps of older ones."""
        ids = id_array(self._table_data.deleted.ids(self._version))
        return self._run.scanner.hold(self._run.cursor.register(pa.table({"id": ids})))

    @cached_property
    def _removed(self) -> str:
        """From the version of the refresh, since a merge may have dropped them."""
        past = self._run.lake.catalog.history.table_at(self._table.id, self._version)
        if past is None or past.definitions.table(self._table.id) is None:
            raise ConflictError(f'VACUUM has taken deleted rows of "{self._table.name}".')
        then = past.table_data(self._table)
        ids = then.deleted.live(self._table_data.deleted.ids(self._version))
        run, older = self._run, ids & BitMap64(range(self._watermark))
        return pick(run.lake, run.cursor, run.scanner, self._use.projection, then, older)
