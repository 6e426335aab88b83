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
from skipstone.read.matviews.delta_cache import ids_of, living_groups, without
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
    dead: BitMap64 | None = None


class Refresher:
    def __init__(
        self, lake: Lake, engine: Engine, outlook: PlannerState, transaction: Transaction
    ) -> None:
        self._lake = lake
        self._engine = engine
        self._outlook = outlook
        self._transaction = transaction

    def refresh(self, view: View, in_full: bool = False, operation: str = OPERATION) -> str:
        """It says what it did. Rows that the transaction itself wrote have no lasting ids yet."""
        snapshot, base = self._transaction.snapshot, self._transaction.base
        views = self._outlook.views(snapshot.definitions)
        blueprint, lags = views.blueprint(view), views.lags(view, snapshot)
        states = tuple(map(snapshot.state_of, blueprint.tables))
        tables = (base.definitions.table(table.id) for table in blueprint.tables)
        if blueprint.store is None or states != tuple(t and base.state_of(t) for t in tables):
            return ""
        if not (in_full or isinstance(lags, str) or any(lag.changes for lag in lags)):
            return ""
        semantics = self._engine.semantics
        report, made = "worked its changes in", None
        are_held = can_hold(self._lake, snapshot, blueprint)
        if not (in_full or isinstance(lags, str)) and _pays(blueprint, lags, are_held):
            with suppress(ConflictError, OperationalError):  # a file that it needs is gone
                made = self._make(blueprint, _increment)
        if made is None:
            report, made = "computed it in full", self._make(blueprint, _whole)
        if semantics != self._engine.semantics:
            raise ConflictError("A setting was changed while a view was being refreshed.")
        semantics = semantics if blueprint.depends_on_zone else semantics._replace(timezone="")
        coverage = RefreshState(new_id(), view.id, base.version, states, semantics)
        assert view.materialization is not None
        new = replace(view.materialization, store=blueprint.store, needs=views.needs(view))
        self._apply(operation, view, new, coverage, *made)
        return report

    def discard(self, view: View) -> None:
        """Its stored rows."""
        self._transaction.apply(lambda now: Change(OPERATION, remove=now.contents(view).parts()))

    def _make(
        self,
        blueprint: ViewStoragePlan,
        make: Callable[[QueryContext, ViewStoragePlan, ExitStack], _Rows],
    ) -> tuple[PendingRows, BitMap64 | None]:
        lake, snapshot = self._lake, self._transaction.snapshot
        assert blueprint.store is not None
        try:
            with ExitStack() as stack:
                link = stack.enter_context(self._engine.link())
                run = QueryContext.of_our_own(lake, snapshot, self._outlook.evaluator, link)
                query, dead = make(run, blueprint, stack)
                return self._write(link, blueprint.store, query), dead
        except DataError as error:
            raise DataError(_in_users_words(blueprint, str(error))) from None
        except OperationalError as error:
            layouts = (c for t in blueprint.tables for c in snapshot.contents(t).layouts.values())
            lake.blame(error, (s for cubes in layouts for s in select(cubes, None, lake.manifest)))

    def _write(self, link: EngineCursor, store: Table, query: str) -> PendingRows:
        if not query:
            return PendingRows()
        rows = RowWriter(self._lake, self._engine, self._transaction, store, may_log=False)
        given = [(column.name, column.type) for column in store.columns]
        rows.write(link, conform(store, query, given, store.columns))
        return rows.finish()

    def _apply(
        self,
        operation: str,
        view: View,
        new: Materialization,
        coverage: RefreshState,
        batch: PendingRows,
        dead: BitMap64 | None,
    ) -> None:
        old, store = self._transaction.snapshot.contents(view).coverage, new.store
        assert store is not None

        def step(snapshot: Snapshot) -> Change | None:
            now, contents = snapshot.definitions.by_id.get(view.id), snapshot.contents(view)
            if not isinstance(now, View) or replace(now, name=view.name) != view:
                return None
            if contents.coverage != old:
                return None
            gone = contents.parts() if dead is None else [old] if old else []
            cleared = snapshot.after(Change("", remove=gone), snapshot.version)
            change = change_of(operation, store, cleared, batch, dead) or Change(operation)
            add, remove = [*change.add, coverage], [*change.remove, *gone]
            if now.store is None or (now.store.generation, now.needs) != (
                store.generation,
                new.needs,
            ):
                add, remove = [replace(now, materialization=new), *add], [now, *remove]
            return Change(operation, add, remove)

        self._transaction.apply(step)


def _pays(blueprint: ViewStoragePlan, lags: Sequence[Lag], are_held: bool) -> bool:
    most = max(sum(lag.rows for lag in lags), _SMALL_STORE_ROWS)
    return bool(blueprint.block) and rows_to_read(lags, bool(blueprint.totals), are_held) < most


def _increment(run: QueryContext, blueprint: ViewStoragePlan, stack: ExitStack) -> _Rows:
    link, changes, parts = run.link, DeltaQueries(run, blueprint), []
    if blueprint.totals:
        merged = stack.enter_context(link.scratch_table())
        link.run(f"CREATE TEMP TABLE {merged} AS {changes.merged()}")
        dead, groups = ids_of(link, merged), living_groups(blueprint, merged)
        parts.append(f"{groups} AND NOT {DOUBT}")
        if link.run(f"{groups} AND {DOUBT} LIMIT 1"):
            parts.append(changes.whole(only=f"({groups} AND {DOUBT})"))
    else:
        dead = ids_of(link, f"({changes.outdated()})") if changes.has_removed else BitMap64()
        parts += changes.added()
    store = blueprint.store
    assert store is not None
    if run.snapshot.contents(store).own.rows > _SMALL_STORE_ROWS:
        return _Rows(" UNION ALL ".join(parts), dead)
    # One file with no dead row is the quickest to read.
    rest = replace(run, snapshot=without(run.snapshot, blueprint, dead))
    parts.append(
        ScanPlan(rest, ScanRequest(store, store.columns, None, False), is_planned=False).sql()
    )
    return _Rows(" UNION ALL ".join(f"({part})" for part in parts))


def _whole(run: QueryContext, blueprint: ViewStoragePlan, stack: ExitStack) -> _Rows:
    if blueprint.block:
        return _Rows(DeltaQueries(run, blueprint).whole())
    planner = Planner(run, blueprint.shape)
    planner.plan(stack)
    return _Rows(planner.splice(blueprint.shape.pieces))


def _in_users_words(blueprint: ViewStoragePlan, message: str) -> str:
    for column in sorted(blueprint.block.columns if blueprint.block else (), key=lambda c: -c.id):
        message = message.replace(column_sql(column).strip('"'), column.name)
    return f'The query of view "{blueprint.view.name}" fails: {message}'
