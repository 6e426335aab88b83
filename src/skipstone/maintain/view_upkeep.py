"""When materialized views are refreshed without being asked. Each refresh is a commit."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable, Sequence

from skipstone.catalog.leases import lease
from skipstone.engine.engine import Engine
from skipstone.maintain import policy
from skipstone.maintain.policy import Effort
from skipstone.maintain.refresh import Refresher
from skipstone.maintain.upkeep import Upkeep, put_off_on_failure
from skipstone.model.coverage import Lag
from skipstone.model.definitions import Table, View
from skipstone.model.snapshot import Snapshot
from skipstone.read.catch_up import rows_to_read
from skipstone.read.outlook import Outlook
from skipstone.table.lake import Lake
from skipstone.write.transaction import Transaction

_log = logging.getLogger("skipstone.maintenance")

# Until then, each query works these rows in by itself.
ADDED_ROWS = 4096
REMOVED_ROWS = 16
_CHANGES_FOR_A_REBUILD = 64
_ROWS_READ_FOR_A_CHANGE = 1024
_READING_SCALE = 16  # reading a row takes far less than rewriting it


class ViewUpkeep:
    def __init__(self, lake: Lake, engine: Engine, outlook: Outlook, upkeep: Upkeep) -> None:
        self._lake = lake
        self._engine = engine
        self._outlook = outlook
        self._upkeep = upkeep
        self._failed_at: dict[str, int] = {}

    def after_write(self, table: Table, added: int, removed: int) -> None:
        """The write is committed, so nothing that goes wrong here may fail it."""
        snapshot = self._lake.catalog.last_seen
        if not table.properties.get("write_only"):
            for view in snapshot.definitions.views_of(table):
                lags = snapshot.lags(view)
                if lags is None or _are_many(lags, self._failed_at.get(view.id, 0)):
                    self.try_to_refresh(
                        view, policy.writers_share(snapshot.contents(table), added, removed)
                    )

    def after_refresh(self, view: View) -> None:
        """After one that was asked for, which had to leave out its transaction's own writes."""
        self.try_to_refresh(view, policy.STRATEGIES["eager"])
        self._tidy(view, policy.SMALL)

    def before_vacuum(self) -> None:
        """It may take the deleted rows that a view has yet to subtract."""
        snapshot = self._lake.catalog.snapshot()
        for view in snapshot.definitions.materialized:
            has_removed = any(lag.removed for lag in snapshot.lags(view) or ())
            if has_removed and self._outlook.views(snapshot.definitions).blueprint(view).totals:
                self.try_to_refresh(view, policy.STRATEGIES["eager"])

    def try_to_refresh(self, view: View, effort: Effort) -> None:
        lags = self._lake.catalog.last_seen.lags(view) or ()
        # A query that fails on a row would otherwise be tried again at every write.
        self._failed_at[view.id] = sum(lag.changes for lag in lags)
        with put_off_on_failure(view), lease(self._lake.catalog.database, view.id, 0) as granted:
            if granted:
                self.refresh([view], effort)
            del self._failed_at[view.id]

    def refresh(self, views: Iterable[View], effort: Effort) -> int:
        """Those that are due. It counts its commits."""
        commits = 0
        for view in views:
            commits += (is_refreshed := self._refresh(view.id, effort))
            if is_refreshed or effort is policy.FULL:
                self._tidy(view, effort)
        return commits

    def _refresh(self, view_id: str, effort: Effort) -> bool:
        started = time.monotonic()
        with Transaction(self._lake) as transaction:
            view = transaction.snapshot.definitions.by_id.get(view_id)
            if not (isinstance(view, View) and self._is_due(view, transaction.snapshot, effort)):
                return False
            report = Refresher(self._lake, self._engine, self._outlook, transaction).refresh(view)
            if not transaction.commit():
                return False
        took = time.monotonic() - started
        _log.info(
            "%s.%s: refreshed the view, and %s (%.2f s)", view.schema, view.name, report, took
        )
        return True

    def _tidy(self, view: View, effort: Effort) -> None:
        """Each refresh adds a run to a large store."""
        if store := self._lake.catalog.last_seen.definitions.table(view.id):
            if effort is policy.FULL:
                self._upkeep.optimize(store, {})
            else:
                self._upkeep.after_write(store, 0, 1)

    def _is_due(self, view: View, snapshot: Snapshot, effort: Effort) -> bool:
        coverage = snapshot.contents(view).coverage
        if (view.index and view.index.is_deferred) or (
            coverage and not coverage.suits(self._engine.semantics)
        ):
            return False
        views = self._outlook.views(snapshot.definitions)
        blueprint, lags = views.blueprint(view), views.lags(view, snapshot)
        rows: float = sum(snapshot.contents(table).live_rows for table in blueprint.tables)
        if isinstance(lags, str):
            return blueprint.store is not None and rows <= effort.max_rows * _READING_SCALE
        changes = sum(lag.changes for lag in lags)
        if effort.is_eager:
            return changes > 0
        is_exact = all(each.can_subtract for each in blueprint.partials)
        if blueprint.block and (is_exact or not any(lag.removed for lag in lags)):
            rows = min(rows, rows_to_read(lags, bool(blueprint.totals)))
        elif changes < _CHANGES_FOR_A_REBUILD:
            return False
        allowed = min(changes * _ROWS_READ_FOR_A_CHANGE, effort.max_rows * _READING_SCALE)
        return _are_many(lags) and rows <= max(allowed, policy.SMALL.max_rows / 4)


def _are_many(lags: Sequence[Lag], failed_at: int = 0) -> bool:
    added, removed = sum(lag.added for lag in lags), sum(lag.removed for lag in lags)
    return (added >= ADDED_ROWS or removed >= REMOVED_ROWS) and added + removed >= 2 * failed_at
