"""Brings a materialized view's stored rows up to date, incrementally or in full.

The rows are in a hidden backing table. They are committed together with a refresh state, which
records the state of each of the view's tables that they reflect. A `Lag` counts the rows that one
table has gained and lost since then. Where a string stands in place of the lags, it says why the
stored rows cannot be used, and the view must be computed in full.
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
from skipstone.plan.analysis.analyzed_query import ScanRequest
from skipstone.plan.analysis.query_blocks import column_sql
from skipstone.plan.matviews.storage_plan import ViewStoragePlan
from skipstone.plan.matviews.view_sql import DOUBT
from skipstone.plan.pruning.zone_pruning import select_blocks
from skipstone.read.matviews.delta_cache import live_groups, stored_row_ids, without_stored_rows
from skipstone.read.matviews.delta_queries import DeltaQueries, fits_row_cache, rows_to_read
from skipstone.read.planner import Planner
from skipstone.read.planner_state import PlannerState
from skipstone.read.scan_plan import QueryContext, ScanPlan
from skipstone.table.lake import Lake
from skipstone.write.coercion import conform
from skipstone.write.row_changes import PendingRows, row_change
from skipstone.write.row_writer import RowWriter
from skipstone.write.transaction import Transaction

OPERATION = "REFRESH"

# A backing table of up to this many rows is rewritten whole. An incremental refresh that reads
# fewer rows than this also counts as cheap, however small the view's tables are.
_SMALL_BACKING_TABLE_ROWS = 65_536


class _NewRows(NamedTuple):
    """What a refresh writes to the backing table.

    Attributes:
        query: A query of the rows to add, or "" if there are none.
        deleted: The ids of the stored rows to remove, or None to remove all.
    """

    query: str
    deleted: BitMap64 | None = None


class Refresher:
    """Refreshes materialized views within a transaction, as of its snapshot.

    The rows are written with no lock held. At commit they are dropped if another refresh has come
    first, or the view's definition has changed. Concurrent writes to the view's tables need no
    care, since the refresh state records which state of each table the rows reflect.
    """

    def __init__(
        self, lake: Lake, engine: Engine, planner_state: PlannerState, transaction: Transaction
    ) -> None:
        self._lake = lake
        self._engine = engine
        self._planner_state = planner_state
        self._transaction = transaction

    def refresh(self, view: View, in_full: bool = False, operation: str = OPERATION) -> str:
        """Refresh the view, and return a phrase that says how, or "" if nothing was done.

        Nothing is done in three cases:

        - The view's rows cannot be stored, so it has no backing table.
        - The transaction has itself changed one of the view's tables. Rows that it has written have
          only provisional ids.
        - The stored rows are usable and up to date, and `in_full` is false.
        """
        snapshot, base = self._transaction.snapshot, self._transaction.base
        views = self._planner_state.matviews(snapshot.definitions)
        storage_plan, lags = views.storage_plan(view), views.lags(view, snapshot)
        states = tuple(map(snapshot.state_of, storage_plan.tables))
        tables = (base.definitions.table(table.id) for table in storage_plan.tables)
        if storage_plan.backing_table is None or states != tuple(
            t and base.state_of(t) for t in tables
        ):
            return ""
        if not (in_full or isinstance(lags, str) or any(lag.changes for lag in lags)):
            return ""
        expr_settings = self._engine.expr_settings
        report, computed = "applied its changes", None
        are_cached = fits_row_cache(self._lake, snapshot, storage_plan)
        if not (in_full or isinstance(lags, str)) and _is_incremental_cheaper(
            storage_plan, lags, are_cached
        ):
            with suppress(ConflictError, OperationalError):  # a file that it needs is gone
                computed = self._compute(storage_plan, _incremental_rows)
        if computed is None:
            report, computed = "computed it in full", self._compute(storage_plan, _all_rows)
        if expr_settings != self._engine.expr_settings:
            raise ConflictError("A setting was changed while a view was being refreshed.")
        expr_settings = (
            expr_settings if storage_plan.depends_on_zone else expr_settings._replace(timezone="")
        )
        refresh_state = RefreshState(new_id(), view.id, base.version, states, expr_settings)
        assert view.materialization is not None
        new = replace(
            view.materialization,
            backing_table=storage_plan.backing_table,
            dependencies=views.dependencies(view),
        )
        self._apply(operation, view, new, refresh_state, *computed)
        return report

    def discard(self, view: View) -> None:
        """Remove all the view's stored rows, and its refresh state."""
        self._transaction.apply(
            lambda now: Change(OPERATION, remove=now.table_data(view).entries())
        )

    def _compute(
        self,
        storage_plan: ViewStoragePlan,
        query_for: Callable[[QueryContext, ViewStoragePlan, ExitStack], _NewRows],
    ) -> tuple[PendingRows, BitMap64 | None]:
        """Write the rows that `query_for` gives. Return them, and `_NewRows.deleted`."""
        lake, snapshot = self._lake, self._transaction.snapshot
        assert storage_plan.backing_table is not None
        try:
            with ExitStack() as stack:
                cursor = stack.enter_context(self._engine.cursor())
                context = QueryContext.for_internal_query(
                    lake, snapshot, self._planner_state.evaluator, cursor
                )
                query, deleted = query_for(context, storage_plan, stack)
                return self._write(cursor, storage_plan.backing_table, query), deleted
        except DataError as error:
            raise DataError(_with_column_names(storage_plan, str(error))) from None
        except OperationalError as error:
            layouts = (
                c for t in storage_plan.tables for c in snapshot.table_data(t).layouts.values()
            )
            lake.diagnose(
                error, (s for cubes in layouts for s in select_blocks(cubes, None, lake.manifest))
            )

    def _write(self, cursor: EngineCursor, backing_table: Table, query: str) -> PendingRows:
        if not query:
            return PendingRows()
        rows = RowWriter(self._lake, self._engine, self._transaction, backing_table, may_log=False)
        given = [(column.name, column.type) for column in backing_table.columns]
        rows.write(cursor, conform(backing_table, query, given, backing_table.columns))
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
        """Add the operation that stores the new rows together with their refresh state.

        `deleted` has the ids of the stored rows to remove, or is None to remove all.
        """
        old, backing_table = (
            self._transaction.snapshot.table_data(view).refresh_state,
            new.backing_table,
        )
        assert backing_table is not None

        def make_change(snapshot: Snapshot) -> Change | None:
            now, table_data = snapshot.definitions.by_id.get(view.id), snapshot.table_data(view)
            if not isinstance(now, View) or replace(now, name=view.name) != view:
                return None
            if table_data.refresh_state != old:
                return None
            removed = table_data.entries() if deleted is None else [old] if old else []
            cleared = snapshot.after(Change("", remove=removed), snapshot.version)
            change = row_change(operation, backing_table, cleared, batch, deleted) or Change(
                operation
            )
            add, remove = [*change.add, refresh_state], [*change.remove, *removed]
            if now.backing_table is None or (now.backing_table.generation, now.dependencies) != (
                backing_table.generation,
                new.dependencies,
            ):
                add, remove = [replace(now, materialization=new), *add], [now, *remove]
            return Change(operation, add, remove)

        self._transaction.apply(make_change)


def _is_incremental_cheaper(
    storage_plan: ViewStoragePlan, lags: Sequence[Lag], are_cached: bool
) -> bool:
    """Whether the view can be refreshed incrementally, and that reads few enough rows.

    It must read fewer than the view's tables have in all, or fewer than
    `_SMALL_BACKING_TABLE_ROWS`.

    Args:
        are_cached: Whether the values of removed rows can come from the row cache.
    """
    most = max(sum(lag.rows for lag in lags), _SMALL_BACKING_TABLE_ROWS)
    return (
        bool(storage_plan.query_block)
        and rows_to_read(lags, bool(storage_plan.partials_by_expr), are_cached) < most
    )


def _incremental_rows(
    context: QueryContext, storage_plan: ViewStoragePlan, stack: ExitStack
) -> _NewRows:
    """Return the rows that apply the tables' changes since the last refresh.

    A group whose new totals do not follow from the changes alone is computed again from the tables.
    """
    cursor, changes, parts = context.cursor, DeltaQueries(context, storage_plan), []
    if storage_plan.partials_by_expr:  # the view aggregates
        merged = stack.enter_context(cursor.scratch_table())
        cursor.run(f"CREATE TEMP TABLE {merged} AS {changes.merged()}")
        deleted, groups = stored_row_ids(cursor, merged), live_groups(storage_plan, merged)
        parts.append(f"{groups} AND NOT {DOUBT}")
        if cursor.run(f"{groups} AND {DOUBT} LIMIT 1"):
            parts.append(changes.recomputed(only=f"({groups} AND {DOUBT})"))
    else:
        deleted = (
            stored_row_ids(cursor, f"({changes.outdated()})") if changes.has_removed else BitMap64()
        )
        parts += changes.added()
    backing_table = storage_plan.backing_table
    assert backing_table is not None
    if context.snapshot.table_data(backing_table).own_cubes.rows > _SMALL_BACKING_TABLE_ROWS:
        return _NewRows(" UNION ALL ".join(parts), deleted)
    # Rewrite a small backing table whole: one file with no deleted row is the quickest to read.
    rest = replace(context, snapshot=without_stored_rows(context.snapshot, storage_plan, deleted))
    parts.append(
        ScanPlan(
            rest, ScanRequest(backing_table, backing_table.columns, None, False), is_planned=False
        ).sql()
    )
    return _NewRows(" UNION ALL ".join(f"({part})" for part in parts))


def _all_rows(context: QueryContext, storage_plan: ViewStoragePlan, stack: ExitStack) -> _NewRows:
    """Return all the view's rows, computed from its tables."""
    if storage_plan.query_block:
        return _NewRows(DeltaQueries(context, storage_plan).recomputed())
    planner = Planner(context, storage_plan.query)
    planner.plan(stack)
    return _NewRows(planner.render(storage_plan.query.parts))


def _with_column_names(storage_plan: ViewStoragePlan, message: str) -> str:
    """Return the message for a failure of the view's query, with the user's names of columns."""
    for column in sorted(
        storage_plan.query_block.columns if storage_plan.query_block else (), key=lambda c: -c.id
    ):
        message = message.replace(column_sql(column).strip('"'), column.name)
    return f'The query of view "{storage_plan.view.name}" fails: {message}'
