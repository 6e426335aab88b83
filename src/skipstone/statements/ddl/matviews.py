"""Handlers of CREATE, REFRESH and SHOW for materialized views.

A view is defined, and its rows are computed, in the statement's own transaction. The refresh itself
is done by `maintain/matviews`. A view's *storage plan* says what rows it stores, and whether they
can be refreshed incrementally.
"""

from __future__ import annotations

import logging
from dataclasses import replace

from skipstone.common.identifiers import Name, fold_case, new_id
from skipstone.engine.engine import Engine
from skipstone.errors import AccessError, ConflictError, ProgrammingError, did_you_mean
from skipstone.model.schema.definitions import DefinerView, Materialization, SortColumn, Table, View
from skipstone.model.state.change import Change
from skipstone.model.state.privileges import Privilege
from skipstone.model.state.snapshot import Definitions, Snapshot
from skipstone.model.values.types import BIGINT, VARCHAR
from skipstone.plan.analysis.plan_cache import PlanCache
from skipstone.read.visibility import readable, require
from skipstone.sql import ast_statements as st
from skipstone.sql.lexer.parameters import Params
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.common import check_name_available, creation_change, kind_of
from skipstone.statements.ddl.external import record_all_source_changes
from skipstone.statements.ddl.table_definition import sort_keys
from skipstone.statements.ddl.views import check_dependent_views, check_view
from skipstone.statements.results import StatementResult, receipt, report
from skipstone.table.schema_change import new_columns

_log = logging.getLogger("skipstone")
_KIND = "materialized view"
_RECEIPT_COLUMNS = {"view": VARCHAR, "rows": BIGINT, "files": BIGINT, "bytes": BIGINT}
_SHOW_COLUMNS = {
    **dict.fromkeys(("name", "schema", "tables"), VARCHAR),
    **dict.fromkeys(("rows", "bytes", "pending_rows"), BIGINT),
    **dict.fromkeys(("refresh", "remark", "definition"), VARCHAR),
}


def create(
    context: TransactionContext, statement: st.CreateMaterializedView, params: Params
) -> StatementResult:
    """Define a materialized view and, unless it is WITH NO DATA, store its rows."""
    context.transaction.check_writable()
    schema, name = context.namespace.schema_for_new(statement.name), statement.name[-1]
    flags = statement.or_replace, statement.if_not_exists
    old = check_name_available(context.snapshot, schema, name, _KIND, *flags)
    if old and statement.if_not_exists:
        return StatementResult()
    record_all_source_changes(context, context.external_tables_in(statement.query))
    view_id = old.id if old else new_id()  # grants refer to the id, so a replacement keeps them
    view = context.with_creator(View(view_id, schema, name, statement.query, statement.aliases))
    columns = check_view(context, view)
    order: tuple[SortColumn, ...] = ()
    if statement.cluster_by:
        order = sort_keys(
            Table("", schema, name, tuple(new_columns(columns)), "", 0), statement.cluster_by
        )
    materialization = Materialization(
        (), order, is_advised=statement.is_advised, is_tuned=statement.is_tuned
    )
    view = define_matview(context, replace(view, materialization=materialization), old)
    if (
        order
        and context.matviews.storage_plan(view).query_block is None
        and _is_ordered(context.engine, view)
    ):
        raise ProgrammingError("This view's rows are stored in one order: ORDER BY, or CLUSTER BY.")
    if remark := context.matviews.storage_plan(view).remark:
        _log.warning('No query will be rewritten to use "%s", since %s.', name, remark)
    return (
        refresh_now(context, view, operation="CREATE MATERIALIZED VIEW")
        if statement.with_data
        else StatementResult()
    )


def define_matview(
    context: TransactionContext,
    view: View,
    old: Table | View | None = None,
    operation: str = "CREATE MATERIALIZED VIEW",
) -> View:
    """Add a materialized view to the transaction, and return it with its dependencies recorded.

    No rows are stored yet. The view is analyzed under a trial name, so that any `old` one that it
    replaces still resolves, and a view that would read itself is found.
    """
    trial = replace(view, id=new_id(), name=f"trial_{view.id}")
    views = context.planner_state.matviews(
        Definitions([*context.snapshot.definitions.by_id.values(), trial])
    )
    query, dependencies = views.storage_plan(trial).query, views.dependencies(trial)
    if (query.unplannable_reason or query.reads_catalog) and (
        lacking := _only_on_the_path(context.plan_cache, view)
    ):
        raise ProgrammingError(f'A {_KIND} does not follow USE. Name the schema of "{lacking}".')
    if privileges := context.privileges:  # a remote user; check now, since a refresh does not
        for read in query.relations:
            if read.id != trial.id:
                require(privileges, Privilege.SELECT, read, context.snapshot.definitions)
    if any(each.id == (old and old.id) for each, _ in query.views):
        raise ProgrammingError(f'"{view.name}" cannot read itself.')
    assert view.materialization is not None
    view = replace(view, materialization=replace(view.materialization, dependencies=dependencies))
    objects = context.snapshot.definitions.objects
    names = context.plan_cache.mentioned_names(view.sql).names

    def pending_op(snapshot: Snapshot) -> Change:
        for key, each in objects.items():
            if fold_case(each.name) in names and snapshot.definitions.objects.get(key) != each:
                raise ConflictError(f'Another transaction has replaced or dropped "{each.name}".')
        return creation_change(snapshot, operation, view, old=old)

    context.transaction.apply(pending_op)
    context.refreshed_views += check_dependent_views(context, view)
    return view


def refresh(
    context: TransactionContext, statement: st.RefreshView, params: Params
) -> StatementResult:
    context.transaction.check_writable()
    record_all_source_changes(context, context.external_tables_in(statement.text))
    return refresh_now(context, find_view(context, statement.name), statement.in_full)


def refresh_now(
    context: TransactionContext, view: View, in_full: bool = False, operation: str = "REFRESH"
) -> StatementResult:
    """Refresh the view in this transaction, and return a receipt with its size."""
    context.refresher.refresh(view, in_full, operation)
    context.refreshed_views.append(view)
    table_data = context.snapshot.table_data(view)
    row = (view.name, table_data.live_rows, table_data.own_cubes.files, table_data.own_cubes.bytes)
    return receipt(context.engine, _RECEIPT_COLUMNS, row)


def show(
    context: TransactionContext, statement: st.ShowMaterializedViews, params: Params
) -> StatementResult:
    """List the materialized views whose definitions the user may see."""
    snapshot, rows = context.query_snapshot, []
    visible = context.namespace.definitions.by_id
    for view in (
        each for each in snapshot.definitions.materialized if visible.get(each.id) is each
    ):
        storage_plan, lags = (
            context.matviews.storage_plan(view),
            context.matviews.lags(view, snapshot),
        )
        table_data = snapshot.table_data(view)
        tables = ", ".join(table.name for table in storage_plan.tables)
        # `lags` has how far the view is behind each table, or is a string: why it is unusable.
        pending = None if isinstance(lags, str) else sum(lag.changes for lag in lags)
        refresh_kind = (
            "incremental"
            if storage_plan.query_block
            else "full"
            if storage_plan.backing_table
            else "none"
        )
        remark = lags if isinstance(lags, str) else storage_plan.remark
        sizes = table_data.live_rows, table_data.own_cubes.bytes, pending
        rows.append(
            (view.name, view.schema, tables, *sizes, refresh_kind, remark or None, view.sql)
        )
    return report(
        context.engine,
        _SHOW_COLUMNS,
        sorted(rows, key=lambda row: (fold_case(row[1]), fold_case(row[0]))),
    )


def find_view(context: TransactionContext, name: Name) -> View:
    """Return the materialized view of that name, if the user may refresh it."""
    found = context.namespace.find(name)
    if found is None:
        views = readable(
            context.privileges,
            context.snapshot.definitions.materialized,
            context.snapshot.definitions,
        )
        hint = did_you_mean(name[-1], (view.name for view in views))
        raise ProgrammingError(f'Materialized view "{".".join(name)}" does not exist.{hint}')
    if not isinstance(found, View) or kind_of(found) != _KIND:
        raise ProgrammingError(f'"{found.name}" is a {kind_of(found)}, not a {_KIND}.')
    if isinstance(found, DefinerView):
        raise AccessError(f'A refresh needs SELECT on all that "{found.name}" reads.')
    return found


def _is_ordered(engine: Engine, view: View) -> bool:
    """Whether the view's query ends in ORDER BY."""
    with engine.cursor() as cursor:
        return any("orders" in each for each in (cursor.parse(view.sql) or {}).get("modifiers", ()))


def _only_on_the_path(plan_cache: PlanCache, view: View) -> str | None:
    """Return a name in the view that resolves only through the connection's search path, if any."""
    namespace = plan_cache.namespace
    own = replace(namespace, search_path=(fold_case(view.schema),))
    names = sorted(plan_cache.mentioned_names(view.sql).names)
    return next((name for name in names if namespace.find((name,)) and not own.find((name,))), None)
