"""Decides when materialized views are refreshed without being asked.

A view's rows are stored in a hidden backing table. A refresh is normally due once the view's tables
have had enough changes (their `Lag`), and the compaction budget covers the rows that it must read.
This module also compacts backing tables, and under a full compaction discards stored rows that
cannot be refreshed.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager

from skipstone.catalog.admin.leases import lease
from skipstone.engine.engine import Engine
from skipstone.errors import DataError
from skipstone.maintain.compaction import policy
from skipstone.maintain.compaction.compactor import Compactor, deferred_on_failure
from skipstone.maintain.compaction.policy import CompactionBudget
from skipstone.maintain.matviews.refresh import Refresher
from skipstone.model.schema.definitions import Table, View
from skipstone.model.state.matview_state import Lag
from skipstone.model.state.snapshot import Snapshot
from skipstone.model.values.expression_settings import ExpressionSettings
from skipstone.plan.matviews.storage_plan import ViewStoragePlan
from skipstone.read.matviews.delta_queries import fits_row_cache, rows_to_read
from skipstone.read.planner_state import PlannerState
from skipstone.table.lake import Lake
from skipstone.write.transaction import Transaction

_log = logging.getLogger("skipstone.maintenance")

# A refresh is due at this many added, or removed, rows. Until then, queries apply the changes.
ADDED_ROWS = 4096
REMOVED_ROWS = 16
_MIN_CHANGES_TO_RECOMPUTE = 64  # for a view that cannot just apply the changes
_MAX_ROWS_READ_PER_CHANGE = 1024
_SCATTERED_ROWS = 4096  # fewer removed rows are not worth caching the table's columns for
_FEW_ROWS = 250_000  # a refresh that reads no more than this is always affordable
_EAGER = policy.STRATEGIES["eager"]
_READING_SCALE = 16  # reading a row takes far less than rewriting it


class AutoRefresher:
    """Refreshes views after writes, during compaction and before VACUUM.

    Each refresh is a commit of its own. Skipping one never changes an answer.

    Args:
        with_settings: Gives the refresher of another connection, which has the settings passed to
            it. A view is refreshed under the settings, such as the time zone, that its rows were
            computed with.
    """

    def __init__(
        self,
        lake: Lake,
        engine: Engine,
        planner_state: PlannerState,
        compactor: Compactor,
        with_settings: Callable[[ExpressionSettings], AbstractContextManager[AutoRefresher]],
    ) -> None:
        self._lake = lake
        self._engine = engine
        self._planner_state = planner_state
        self._compactor = compactor
        self._with_settings = with_settings
        self._backoffs: dict[str, _Backoff] = {}
        self._failed_at: dict[str, object] = {}

    def after_write(self, table: Table, added: int, removed: int) -> None:
        """Refresh the table's views that are due, within the budget of this write.

        The write is already committed, so a failure here is only logged. Nobody asked for the views
        of self-tuning, so no write waits for them: they are left to the maintenance job.
        """
        snapshot = self._lake.catalog.last_seen
        views = () if table.properties.get("write_only") else snapshot.definitions.views_of(table)
        for view in (each for each in views if not each.is_tuned):
            if (lags := snapshot.lags(view)) is None or _has_many_changes(lags):
                backoff = self._backoffs.setdefault(view.id, _Backoff())
                budget = policy.writer_budget(snapshot.table_data(table), added, removed)
                if backoff.is_over(added + removed) and self._try_refresh(view, budget):
                    self._backoffs.pop(view.id, None)

    def after_refresh(self, view: View) -> None:
        """Follow up on an explicit refresh, which had to leave out its transaction's writes."""
        if not self._try_refresh(view, _EAGER):
            self._compact_backing_table(view, policy.SMALL)

    def before_vacuum(self) -> None:
        """Refresh the aggregating views that have yet to subtract rows which VACUUM may remove."""
        snapshot = self._lake.catalog.snapshot()
        for view in snapshot.definitions.materialized:
            has_removed = any(lag.removed for lag in snapshot.lags(view) or ())
            if (
                has_removed
                and self._planner_state.matviews(snapshot.definitions)
                .storage_plan(view)
                .partials_by_expr
            ):
                self._try_refresh(view, _EAGER)

    def refresh(self, views: Iterable[View], budget: CompactionBudget) -> int:
        """Refresh those of the views that are due, and return how many were.

        A view whose query fails is logged, and does not stop the others. It is not tried again
        under the same budget until its tables change.
        """
        commits = 0
        for view in views:
            state = self._lake.catalog.snapshot().lags(view), budget
            if self._failed_at.get(view.id) == state and state[0]:
                continue
            try:
                commits += (is_refreshed := self._refresh(view.id, budget))
                if budget is policy.FULL and self._is_obsolete(view):
                    self._discard(view)
                if is_refreshed or budget is policy.FULL:
                    self._compact_backing_table(view, budget)
            except DataError as error:
                self._failed_at[view.id] = state
                # Nobody asked for a view of self-tuning's, which drops it once it is idle.
                level = logging.INFO if view.is_tuned else logging.WARNING
                _log.log(level, "A refresh was deferred. %s", error)
                if budget is policy.FULL:
                    self._discard(view)
        return commits

    def _is_obsolete(self, view: View) -> bool:
        """Whether the view has rows from a table that was since replaced. No query can use them."""
        snapshot = self._lake.catalog.snapshot()
        return snapshot.table_data(view).refresh_state is not None and snapshot.lags(view) is None

    def _discard(self, view: View) -> None:
        """Drop stored rows that cannot be refreshed, since they may hold values to be erased."""
        with Transaction(self._lake) as transaction:
            self._refresher(transaction).discard(view)
            transaction.commit()

    def _try_refresh(self, view: View, budget: CompactionBudget) -> bool:
        """Refresh a view if it is due and no one else is refreshing it. Return whether it was."""
        work = f"{view.id}/refresh"  # the id alone is the lease for compacting its backing table
        with deferred_on_failure(view), lease(self._lake.catalog.database, work, 0) as granted:
            return granted and self.refresh([view], budget) > 0
        return False

    def _refresh(self, view_id: str, budget: CompactionBudget) -> bool:
        """Refresh a view in a transaction of its own, if it is due. Return whether it was."""
        started = time.monotonic()
        with Transaction(self._lake) as transaction:
            snapshot = transaction.snapshot
            view = snapshot.definitions.by_id.get(view_id)
            if not isinstance(view, View) or (view.index and view.index.is_deferred):
                return False
            refresh_state, lags = snapshot.table_data(view).refresh_state, snapshot.lags(view)
            if refresh_state and not refresh_state.is_valid_under(self._engine.expr_settings):
                if lags is not None and not any(lag.changes for lag in lags):
                    return False
                with self._with_settings(refresh_state.expr_settings) as other:
                    return refresh_state.is_valid_under(
                        other._engine.expr_settings
                    ) and other._refresh(view_id, budget)
            views = self._planner_state.matviews(snapshot.definitions)
            storage_plan = views.storage_plan(view)
            if not _is_due(self._lake, storage_plan, views.lags(view, snapshot), snapshot, budget):
                return False
            report = self._refresher(transaction).refresh(view)
            if not transaction.commit():
                return False
        took = time.monotonic() - started
        _log.info(
            "%s.%s: refreshed the view, and %s (%.2f s)", view.schema, view.name, report, took
        )
        return True

    def _refresher(self, transaction: Transaction) -> Refresher:
        return Refresher(self._lake, self._engine, self._planner_state, transaction)

    def _compact_backing_table(self, view: View, budget: CompactionBudget) -> None:
        """Compact the view's backing table. If that is large, each refresh adds a cube to it."""
        if backing_table := self._lake.catalog.snapshot().definitions.table(view.id):
            if budget is policy.FULL:
                self._compactor.optimize(backing_table, {})
            else:
                self._compactor.after_write(backing_table, 0, 1)


class _Backoff:
    """Spaces out the attempts to refresh a view: each waits until the changed rows have doubled."""

    def __init__(self) -> None:
        self._written = self._next_try = 0

    def is_over(self, rows: int) -> bool:
        """Count these changed rows, and return whether another attempt is due."""
        self._written += rows
        if is_over := self._written >= self._next_try:
            self._next_try = 2 * self._written + REMOVED_ROWS
        return is_over


def _is_due(
    lake: Lake,
    storage_plan: ViewStoragePlan,
    lags: list[Lag] | str,
    snapshot: Snapshot,
    budget: CompactionBudget,
) -> bool:
    """Whether a view has enough changes to refresh, and the budget covers the rows to read.

    Under an eager budget, any change is enough. If the stored rows are usable, every budget covers
    `_FEW_ROWS` rows.

    Args:
        lags: The changes to each of the view's tables. A string instead is the reason why its
            stored rows cannot be used: then only the budget matters.
    """
    rows: float = sum(snapshot.table_data(table).live_rows for table in storage_plan.tables)
    max_rows_read = budget.max_rows * _READING_SCALE
    if isinstance(lags, str):  # the stored rows are of no use
        return storage_plan.backing_table is not None and rows <= max_rows_read
    changes = sum(lag.changes for lag in lags)
    if budget.is_eager:
        return changes > 0
    can_subtract = all(each.can_subtract for each in storage_plan.partials)
    if storage_plan.query_block and (can_subtract or not any(lag.removed for lag in lags)):
        is_scattered = sum(lag.removed for lag in lags) >= _SCATTERED_ROWS
        are_cached = is_scattered and fits_row_cache(lake, snapshot, storage_plan)
        rows = min(rows, rows_to_read(lags, bool(storage_plan.partials_by_expr), are_cached))
    elif changes < _MIN_CHANGES_TO_RECOMPUTE:
        return False
    return _has_many_changes(lags) and rows <= max(
        _FEW_ROWS, min(max_rows_read, changes * _MAX_ROWS_READ_PER_CHANGE)
    )


def _has_many_changes(lags: Sequence[Lag]) -> bool:
    added, removed = sum(lag.added for lag in lags), sum(lag.removed for lag in lags)
    return added >= ADDED_ROWS or removed >= REMOVED_ROWS
