"""CREATE, REFRESH and SHOW of materialized views."""

from __future__ import annotations

import logging
from dataclasses import replace

from skipstone.common.identifiers import Name, fold_case, new_id
from skipstone.engine.private_api import Params
from skipstone.errors import AccessError, ProgrammingError, did_you_mean
from skipstone.model.schema.definitions import DefinerView, Materialization, SortKey, Table, View
from skipstone.model.state.privileges import Privilege
from skipstone.model.state.snapshot import Definitions
from skipstone.model.values.types import BIGINT, VARCHAR
from skipstone.read.visibility import require
from skipstone.sql import ast_statements as st
from skipstone.statements.context.transaction_context import StatementResult, TransactionContext
from skipstone.statements.ddl.common import creation, kind_of, occupant
from skipstone.statements.ddl.external import catch_up_all
from skipstone.statements.ddl.table_definition import sort_keys
from skipstone.statements.ddl.views import check_readers, check_view
from skipstone.table.schema_change import new_columns

_log = logging.getLogger("skipstone")
_KIND = "materialized view"
_BUILT = {"view": VARCHAR, "rows": BIGINT, "files": BIGINT, "bytes": BIGINT}
_SHOWN = {
    **dict.fromkeys(("name", "schema", "tables"), VARCHAR),
    **dict.fromkeys(("rows", "bytes", "pending_rows"), BIGINT),
    **dict.fromkeys(("refresh", "remark", "definition"), VARCHAR),
}


def create(
    session: TransactionContext, statement: st.CreateMaterializedView, params: Params
) -> StatementResult:
    session.transaction.check_writable()
    schema, name = session.namespace.schema_for_new(statement.name), statement.name[-1]
    flags = statement.or_replace, statement.if_not_exists
    old = occupant(session.snapshot, schema, name, _KIND, *flags)
    if old and statement.if_not_exists:
        return StatementResult()
    catch_up_all(session, session.external_tables_in(statement.query))
    view_id = old.id if old else new_id()  # to which grants belong
    view = session.owning(View(view_id, schema, name, statement.query, statement.aliases))
    columns = check_view(session, view)
    order: tuple[SortKey, ...] = ()
    if statement.cluster_by:
        order = sort_keys(
            Table("", schema, name, tuple(new_columns(columns)), "", 0), statement.cluster_by
        )
    view = define(
        session,
        replace(view, materialization=Materialization((), order, is_advised=statement.is_advised)),
        old,
    )
    if order and session.views.blueprint(view).block is None and _is_ordered(session, view):
        raise ProgrammingError("This view's rows are stored in one order: ORDER BY, or CLUSTER BY.")
    if remark := session.views.blueprint(view).remark:
        _log.warning('No query will be rewritten to use "%s", since %s.', name, remark)
    return (
        refresh_now(session, view, operation="CREATE MATERIALIZED VIEW")
        if statement.with_data
        else StatementResult()
    )


def define(
    session: TransactionContext,
    view: View,
    old: Table | View | None = None,
    operation: str = "CREATE MATERIALIZED VIEW",
) -> View:
    """Add it to the transaction, with what it needs."""
    trial = replace(view, id=new_id(), name=f"trial_{view.id}")
    views = session.outlook.views(
        Definitions([*session.snapshot.definitions.by_id.values(), trial])
    )
    shape, needs = views.blueprint(trial).shape, views.needs(trial)
    if (shape.unclear or shape.asks_catalog) and (lacking := _only_on_the_path(session, view)):
        raise ProgrammingError(f'A {_KIND} does not follow USE. Name the schema of "{lacking}".')
    if rights := session.rights:  # a refresh knows nothing of grants
        for read in shape.relations:
            if read.id != trial.id:
                require(rights, Privilege.SELECT, read, session.snapshot.definitions)
    if any(each.id == (old and old.id) for each, _ in shape.views):
        raise ProgrammingError(f'"{view.name}" cannot read itself.')
    assert view.materialization is not None
    view = replace(view, materialization=replace(view.materialization, needs=needs))
    session.transaction.apply(lambda now: creation(now, operation, view, old=old))
    session.refreshed += check_readers(session, view)
    return view


def refresh(
    session: TransactionContext, statement: st.RefreshView, params: Params
) -> StatementResult:
    session.transaction.check_writable()
    catch_up_all(session, session.external_tables_in(statement.text))
    return refresh_now(session, find_view(session, statement.name), statement.in_full)


def refresh_now(
    session: TransactionContext, view: View, in_full: bool = False, operation: str = "REFRESH"
) -> StatementResult:
    session.refresher.refresh(view, in_full, operation)
    session.refreshed.append(view)
    contents = session.snapshot.contents(view)
    row = (view.name, contents.live_rows, contents.own.files, contents.own.bytes)
    return StatementResult(session.engine.constant_rows(_BUILT, [row]), is_receipt=True)


def show(
    session: TransactionContext, statement: st.ShowMaterializedViews, params: Params
) -> StatementResult:
    snapshot, rows = session.seen, []
    known = session.namespace.definitions.by_id
    for view in (each for each in snapshot.definitions.materialized if known.get(each.id) is each):
        blueprint, lags = session.views.blueprint(view), session.views.lags(view, snapshot)
        contents, tables = snapshot.contents(view), ", ".join(t.name for t in blueprint.tables)
        pending = None if isinstance(lags, str) else sum(lag.changes for lag in lags)
        how = "incremental" if blueprint.block else "full" if blueprint.store else "none"
        remark = lags if isinstance(lags, str) else blueprint.remark
        sizes = contents.live_rows, contents.own.bytes, pending
        rows.append((view.name, view.schema, tables, *sizes, how, remark or None, view.sql))
    return session.report(
        _SHOWN, sorted(rows, key=lambda row: (fold_case(row[1]), fold_case(row[0])))
    )


def find_view(session: TransactionContext, name: Name) -> View:
    found = session.namespace.find(name)
    if found is None:
        views = session.readable(session.snapshot.definitions.materialized)
        hint = did_you_mean(name[-1], (view.name for view in views))
        raise ProgrammingError(f'Materialized view "{".".join(name)}" does not exist.{hint}')
    if not isinstance(found, View) or kind_of(found) != _KIND:
        raise ProgrammingError(f'"{found.name}" is a {kind_of(found)}, not a {_KIND}.')
    if isinstance(found, DefinerView):
        raise AccessError(f'A refresh needs SELECT on all that "{found.name}" reads.')
    return found


def _is_ordered(session: TransactionContext, view: View) -> bool:
    with session.engine.link() as link:
        return any("orders" in each for each in (link.parse(view.sql) or {}).get("modifiers", ()))


def _only_on_the_path(session: TransactionContext, view: View) -> str | None:
    """A name in it that is found only through the connection's search path."""
    namespace = session.namespace
    own = replace(namespace, search_path=(fold_case(view.schema),))
    names = sorted(session.shapes.words(view.sql).names)
    return next((name for name in names if namespace.find((name,)) and not own.find((name,))), None)
