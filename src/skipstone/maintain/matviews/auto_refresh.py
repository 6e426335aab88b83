"""When materialized views are refreshed without being asked. Each refresh is a commit."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager

from skipstone.catalog.admin.leases import lease
from skipstone.engine.engine import Engine
from skipstone.errors import DataError
from skipstone.maintain.compaction import policy
from skipstone.maintain.compaction.compactor import Compactor, put_off_on_failure
from skipstone.maintain.compaction.policy import CompactionBudget
from skipstone.maintain.matviews.refresh import Refresher
from skipstone.model.schema.definitions import Table, View
from skipstone.model.state.matview_state import Lag
from skipstone.model.state.snapshot import Snapshot
from skipstone.model.values.expression_settings import ExpressionSettings
from skipstone.plan.matviews.storage_plan import ViewStoragePlan
from skipstone.read.matviews.delta_queries import can_hold, rows_to_read
from skipstone.read.planner_state import PlannerState
from skipstone.table.lake import Lake
from skipstone.write.transaction import Transaction

_log = logging.getLogger("skipstone.maintenance")

# Until then, each query works these rows in by itself.
ADDED_ROWS = 4096
REMOVED_ROWS = 16
_CHANGES_FOR_A_REBUILD = 64
_ROWS_READ_FOR_A_CHANGE = 1024
_SCATTERED_ROWS = 4096  # fewer are not worth reading a table into memory
_FEW_ROWS = 250_000
_EAGER = policy.STRATEGIES["eager"]
_READING_SCALE = 16  # reading a row takes far less than rewriting it


class AutoRefresher:
    """`under` gives that of another connection, which has other settings."""

    def __init__(
        self,
        lake: Lake,
        engine: Engine,
        planner_state: PlannerState,
        compactor: Compactor,
        under: Callable[[ExpressionSettings], AbstractContextManager[AutoRefresher]],
    ) -> None:
        self._lake = lake
        self._engine = engine
        self._planner_state = planner_state
        self._compactor = compactor
        self._under = under
        self._pauses: dict[str, _Pause] = {}
        self._failed_at: dict[str, object] = {}

    def after_write(self, table: Table, added: int, removed: int) -> None:
        """The write is committed, so nothing that goes wrong here may fail it."""
        snapshot = self._lake.catalog.last_seen
        for view in (
            () if table.properties.get("write_only") else snapshot.definitions.views_of(table)
        ):
            if (lags := snapshot.lags(view)) is None or _are_many(lags):
                pause = self._pauses.setdefault(view.id, _Pause())
                effort = policy.writers_share(snapshot.table_data(table), added, removed)
                if pause.is_over(added + removed) and self._try(view, effort):
                    self._pauses.pop(view.id, None)

    def after_refresh(self, view: View) -> None:
        """After one that was asked for, which had to leave out its transaction's own writes."""
        if not self._try(view, _EAGER):
            self._tidy(view, policy.SMALL)

    def before_vacuum(self) -> None:
        """It may take the deleted rows that a view has yet to subtract."""
        snapshot = self._lake.catalog.snapshot()
        for view in snapshot.definitions.materialized:
            has_removed = any(lag.removed for lag in snapshot.lags(view) or ())
            if (
                has_removed
                and self._planner_state.views(snapshot.definitions).storage_plan(view).totals
            ):
                self._try(view, _EAGER)

    def refresh(self, views: Iterable[View], effort: CompactionBudget) -> int:
        """Those that are due. It counts its commits. A view whose query fails stops no other."""
        commits = 0
        for view in views:
            state = self._lake.catalog.snapshot().lags(view), effort
            if self._failed_at.get(view.id) == state and state[0]:
                continue
            try:
                commits += (is_refreshed := self._refresh(view.id, effort))
                if effort is policy.FULL and self._is_obsolete(view):
                    self._discard(view)
                if is_refreshed or effort is policy.FULL:
                    self._tidy(view, effort)
            except DataError as error:
                self._failed_at[view.id] = state
                _log.warning("A refresh was put off. %s", error)
                if effort is policy.FULL:
                    self._discard(view)
        return commits

    def _is_obsolete(self, view: View) -> bool:
        """Whether it stores rows of a table that was replaced since, which no query can use."""
        snapshot = self._lake.catalog.snapshot()
        return snapshot.table_data(view).refresh_state is not None and snapshot.lags(view) is None

    def _discard(self, view: View) -> None:
        """Give up stored rows that cannot be refreshed: they may have values to be erased."""
        with Transaction(self._lake) as transaction:
            self._refresher(transaction).discard(view)
            transaction.commit()

    def _try(self, view: View, effort: CompactionBudget) -> bool:
        with put_off_on_failure(view), lease(self._lake.catalog.database, view.id, 0) as granted:
            return granted and self.refresh([view], effort) > 0
        return False

    def _refresh(self, view_id: str, effort: CompactionBudget) -> bool:
        started = time.monotonic()
        with Transaction(self._lake) as transaction:
            snapshot = transaction.snapshot
            view = snapshot.definitions.by_id.get(view_id)
            if not isinstance(view, View) or (view.index and view.index.is_deferred):
                return False
            refresh_state, lags = snapshot.table_data(view).refresh_state, snapshot.lags(view)
            if refresh_state and not refresh_state.suits(self._engine.expr_settings):
                if lags is not None and not any(lag.changes for lag in lags):
                    return False
                with self._under(refresh_state.expr_settings) as other:
                    return refresh_state.suits(other._engine.expr_settings) and other._refresh(
                        view_id, effort
                    )
            views = self._planner_state.views(snapshot.definitions)
            storage_plan = views.storage_plan(view)
            if not _is_due(self._lake, storage_plan, views.lags(view, snapshot), snapshot, effort):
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

    def _tidy(self, view: View, effort: CompactionBudget) -> None:
        """Each refresh adds a run to a large store."""
        if store := self._lake.catalog.snapshot().definitions.table(view.id):
            if effort is policy.FULL:
                self._compactor.optimize(store, {})
            else:
                self._compactor.after_write(store, 0, 1)


class _Pause:
    """After each vain try, a writer waits for twice as many changed rows."""

    def __init__(self) -> None:
        self._written = self._next_try = 0

    def is_over(self, rows: int) -> bool:
        self._written += rows
        if is_over := self._written >= self._next_try:
            self._next_try = 2 * self._written + REMOVED_ROWS
        return is_over


def _is_due(
    lake: Lake,
    storage_plan: ViewStoragePlan,
    lags: list[Lag] | str,
    snapshot: Snapshot,
    effort: CompactionBudget,
) -> bool:
    rows: float = sum(snapshot.table_data(table).live_rows for table in storage_plan.tables)
    most = effort.max_rows * _READING_SCALE
    if isinstance(lags, str):  # the stored rows are of no use
        return storage_plan.store is not None and rows <= most
    changes = sum(lag.changes for lag in lags)
    if effort.is_eager:
        return changes > 0
    can_subtract = all(each.can_subtract for each in storage_plan.partials)
    if storage_plan.block and (can_subtract or not any(lag.removed for lag in lags)):
        is_scattered = sum(lag.removed for lag in lags) >= _SCATTERED_ROWS
        are_held = is_scattered and can_hold(lake, snapshot, storage_plan)
        rows = min(rows, rows_to_read(lags, bool(storage_plan.totals), are_held))
    elif changes < _CHANGES_FOR_A_REBUILD:
        return False
    return _are_many(lags) and rows <= max(_FEW_ROWS, min(most, changes * _ROWS_READ_FOR_A_CHANGE))


def _are_many(lags: Sequence[Lag]) -> bool:
    added, removed = sum(lag.added for lag in lags), sum(lag.removed for lag in lags)
    return added >= ADDED_ROWS or removed >= REMOVED_ROWS
