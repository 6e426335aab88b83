"""Brings the stored rows of a materialized view up to a transaction's snapshot.

The work is done with no lock held, and its step applies unless another refresh has come first.
Writes that come meanwhile need no care, since the rows say what they cover.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import NamedTuple

from pyroaring import BitMap64

from skipstone.common.identifiers import new_id
from skipstone.engine.cursor import EngineCursor
from skipstone.engine.engine import Engine
from skipstone.errors import ConflictError, DataError, OperationalError
from skipstone.model.schema.definitions import Materialization, Table, View
from skipstone.model.state.change import Change
from skipstone.model.state.matview_state import Lag, RefreshState
from skipstone.model.state.snapshot import Snapshot
from skipstone.plan.analysis.plan_cache import ScanRequest
from skipstone.plan.analysis.query_blocks import column_sql
from skipstone.plan.matviews.storage_plan import ViewStoragePlan
from skipstone.plan.matviews.view_sql import DOUBT
from skipstone.plan.pruning.zone_pruning import select
from skipstone.read.matviews.delta_cache import ids_of, live_groups, without
from skipstone.read.matviews.delta_queries import DeltaQueries, can_hold, rows_to_read
from skipstone.read.planner import Planner
from skipstone.read.planner_state import PlannerState
from skipstone.read.scan_plan import QueryContext, ScanPlan
from skipstone.table.lake import Lake
from skipstone.write.coercion import conform
from skipstone.write.row_changes import PendingRows, change_of
from skipstone.write.row_writer import RowWriter
from skipstone.write.transaction import Transaction

OPERATION = "REFRESH"

_SMALL_STORE_ROWS = 65_536


class _Rows(NamedTuple):
    """A query of new rows, if any. They replace the `dead` stored ones or, with None, all."""

    query: str
    deleted: BitMap64 | None = None


class Refresher:
    def __init__(
        self, lake: Lake, engine: Engine, planner_state: PlannerState, transaction: Transaction
    ) -> None:
        self._lake = lake
        self._engine = engine
        self._planner_state = planner_state
        self._transaction = transaction

    def refresh(self, view: View, in_full: bool = False, operation: str = OPERATION) -> str:
        """It says what it did. Rows that the transaction itself wrote have no lasting ids yet."""
        snapshot, base = self._transaction.snapshot, self._transaction.base
        views = self._planner_state.views(snapshot.definitions)
        storage_plan, lags = views.storage_plan(view), views.lags(view, snapshot)
        states = tuple(map(snapshot.state_of, storage_plan.tables))
        tables = (base.definitions.table(table.id) for table in storage_plan.tables)
        if storage_plan.store is None or states != tuple(t and base.state_of(t) for t in tables):
            return ""
        if not (in_full or isinstance(lags, str) or any(lag.changes for lag in lags)):
            return ""
        expr_settings = self._engine.expr_settings
        report, made = "worked its changes in", None
        are_held = can_hold(self._lake, snapshot, storage_plan)
        if not (in_full or isinstance(lags, str)) and _pays(storage_plan, lags, are_held):
            with suppress(ConflictError, OperationalError):  # a file that it needs is gone
                made = self._make(storage_plan, _increment)
        if made is None:
            report, made = "computed it in full", self._make(storage_plan, _whole)
        if expr_settings != self._engine.expr_settings:
            raise ConflictError("A setting was changed while a view was being refreshed.")
        expr_settings = (
            expr_settings if storage_plan.depends_on_zone else expr_settings._replace(timezone="")
        )
        refresh_state = RefreshState(new_id(), view.id, base.version, states, expr_settings)
        assert view.materialization is not None
        new = replace(view.materialization, store=storage_plan.store, needs=views.needs(view))
        self._apply(operation, view, new, refresh_state, *made)
        return report

    def discard(self, view: View) -> None:
        """Its stored rows."""
        self._transaction.apply(lambda now: Change(OPERATION, remove=now.table_data(view).parts()))

    def _make(
        self,
        storage_plan: ViewStoragePlan,
        make: Callable[[QueryContext, ViewStoragePlan, ExitStack], _Rows],
    ) -> tuple[PendingRows, BitMap64 | None]:
        lake, snapshot = self._lake, self._transaction.snapshot
        assert storage_plan.store is not None
        try:
            with ExitStack() as stack:
                cursor = stack.enter_context(self._engine.cursor())
                run = QueryContext.of_our_own(lake, snapshot, self._planner_state.evaluator, cursor)
                query, deleted = make(run, storage_plan, stack)
                return self._write(cursor, storage_plan.store, query), deleted
        except DataError as error:
            raise DataError(_in_users_words(storage_plan, str(error))) from None
        except OperationalError as error:
            layouts = (
                c for t in storage_plan.tables for c in snapshot.table_data(t).layouts.values()
            )
            lake.blame(error, (s for cubes in layouts for s in select(cubes, None, lake.manifest)))

    def _write(self, cursor: EngineCursor, store: Table, query: str) -> PendingRows:
        if not query:
            return PendingRows()
        rows = RowWriter(self._lake, self._engine, self._transaction, store, may_log=False)
        given = [(column.name, column.type) for column in store.columns]
        rows.write(cursor, conform(store, query, given, store.columns))
        return rows.finish()

    def _apply(
        self,
        operation: str,
        view: View,
        new: Materialization,
        refresh_state: RefreshState,
        batch: PendingRows,
        deleted: BitMap64 | None,
    ) -> None:
        old, store = self._transaction.snapshot.table_data(view).refresh_state, new.store
        assert store is not None

        def step(snapshot: Snapshot) -> Change | None:
            now, table_data = snapshot.definitions.by_id.get(view.id), snapshot.table_data(view)
            if not isinstance(now, View) or replace(now, name=view.name) != view:
                return None
            if table_data.refresh_state != old:
                return None
            gone = table_data.parts() if deleted is None else [old] if old else []
            cleared = snapshot.after(Change("", remove=gone), snapshot.version)
            change = change_of(operation, store, cleared, batch, deleted) or Change(operation)
            add, remove = [*change.add, refresh_state], [*change.remove, *gone]
            if now.store is None or (now.store.generation, now.needs) != (
                store.generation,
                new.needs,
            ):
                add, remove = [replace(now, materialization=new), *add], [now, *remove]
            return Change(operation, add, remove)

        self._transaction.apply(step)


def _pays(storage_plan: ViewStoragePlan, lags: Sequence[Lag], are_held: bool) -> bool:
    most = max(sum(lag.rows for lag in lags), _SMALL_STORE_ROWS)
    return (
        bool(storage_plan.block) and rows_to_read(lags, bool(storage_plan.totals), are_held) < most
    )


def _increment(run: QueryContext, storage_plan: ViewStoragePlan, stack: ExitStack) -> _Rows:
    cursor, changes, parts = run.cursor, DeltaQueries(run, storage_plan), []
    if storage_plan.totals:
        merged = stack.enter_context(cursor.scratch_table())
        cursor.run(f"CREATE TEMP TABLE {merged} AS {changes.merged()}")
        deleted, groups = ids_of(cursor, merged), live_groups(storage_plan, merged)
        parts.append(f"{groups} AND NOT {DOUBT}")
        if cursor.run(f"{groups} AND {DOUBT} LIMIT 1"):
            parts.append(changes.whole(only=f"({groups} AND {DOUBT})"))
    else:
        deleted = ids_of(cursor, f"({changes.outdated()})") if changes.has_removed else BitMap64()
        parts += changes.added()
    store = storage_plan.store
    assert store is not None
    if run.snapshot.table_data(store).own.rows > _SMALL_STORE_ROWS:
        return _Rows(" UNION ALL ".join(parts), deleted)
    # One file with no dead row is the quickest to read.
    rest = replace(run, snapshot=without(run.snapshot, storage_plan, deleted))
    parts.append(
        ScanPlan(rest, ScanRequest(store, store.columns, None, False), is_planned=False).sql()
    )
    return _Rows(" UNION ALL ".join(f"({part})" for part in parts))


def _whole(run: QueryContext, storage_plan: ViewStoragePlan, stack: ExitStack) -> _Rows:
    if storage_plan.block:
        return _Rows(DeltaQueries(run, storage_plan).whole())
    planner = Planner(run, storage_plan.shape)
    planner.plan(stack)
    return _Rows(planner.splice(storage_plan.shape.pieces))


def _in_users_words(storage_plan: ViewStoragePlan, message: str) -> str:
    for column in sorted(
        storage_plan.block.columns if storage_plan.block else (), key=lambda c: -c.id
    ):
        message = message.replace(column_sql(column).strip('"'), column.name)
    return f'The query of view "{storage_plan.view.name}" fails: {message}'
