"""Handlers of SHOW HISTORY, CLONE, RESTORE, UNDROP and VACUUM.

A clone or a restored table shares the files that exist (see revival.py). It is given the *metadata
entries* of those files, the catalog's records of cubes, summaries, log entries and deleted rows.
VACUUM deletes the files that no retained version needs.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import partial

from skipstone.catalog.admin import tuning
from skipstone.common.identifiers import Name, fold_case, new_id
from skipstone.errors import ConflictError, ProgrammingError, did_you_mean
from skipstone.maintain.vacuum.vacuum import Vacuum
from skipstone.model.schema.definitions import Relation, Table, View
from skipstone.model.schema.query_history import QueryStats
from skipstone.model.state.change import Change, DataEntry
from skipstone.model.state.dependencies import without_broken_foreign_keys
from skipstone.model.state.snapshot import Snapshot
from skipstone.model.values.types import BIGINT, TIMESTAMPTZ, VARCHAR
from skipstone.plan.analysis.time_travel import TableVersion
from skipstone.plan.expr.constants import Bindings, ConstantExpr
from skipstone.read.visibility import readable
from skipstone.sql import ast_statements as st
from skipstone.sql.ast_statements import AtClause, CloneTable, Restore, ShowHistory, Undrop
from skipstone.sql.lexer.name_scan import scan_names
from skipstone.sql.lexer.parameters import Params, with_named_parameters
from skipstone.sql.parser.clauses import without_query
from skipstone.sql.quoting import subquery
from skipstone.statements.admin.revival import Revival
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.ddl.common import check_name_available, creation_change
from skipstone.statements.ddl.constraints import without_foreign_keys
from skipstone.statements.ddl.replace_table import create_from_entries, start_generation
from skipstone.statements.results import StatementResult, report
from skipstone.statements.tuning.self_tuning import drop_forgotten

VACUUM_COLUMNS = {"path": VARCHAR, "bytes": BIGINT}
_HISTORY_COLUMNS = {
    "version": BIGINT,
    "time": TIMESTAMPTZ,
    "operation": VARCHAR,
    "table": VARCHAR,
    "rows_added": BIGINT,
    "rows_removed": BIGINT,
}


def show_history(
    context: TransactionContext, statement: ShowHistory, params: Params
) -> StatementResult:
    owner_id = _known_table(context, statement.table).id if statement.table else None
    lines = context.lake.catalog.history.rows(context.snapshot.version, owner_id)
    # The lake's local owner, whose `privileges` are None, sees every table, as an admin does.
    if context.privileges and not (owner_id or context.privileges.is_admin):
        known = {
            each.id
            for each in readable(
                context.privileges,
                context.namespace.definitions.tables,
                context.snapshot.definitions,
            )
        }
        lines = [line for line in lines if line["owner_id"] in known]
    keys = ["name" if column == "table" else column for column in _HISTORY_COLUMNS]
    return report(context.engine, _HISTORY_COLUMNS, [[line[key] for key in keys] for line in lines])


def clone(context: TransactionContext, statement: CloneTable, params: Params) -> StatementResult:
    """Create a table that shares the files and has the indexes of another, at some version.

    A table that the clone replaces keeps its history and its grants.
    """
    context.transaction.check_writable()
    schema, name = context.namespace.schema_for_new(statement.name), statement.name[-1]
    flags = statement.or_replace, statement.if_not_exists
    old = check_name_available(context.snapshot, schema, name, "table", *flags)
    if old and statement.if_not_exists:
        return StatementResult()
    source = _table_at(context, statement.source, statement.at, params)
    context.note_read(source.table)
    table = replace(
        without_foreign_keys(source.table),
        id=new_id(),
        schema=schema,
        name=name,
        generation=new_id(),
    )
    table = create_from_entries(context, "CLONE", context.with_creator(table), source.entries, old)
    source.complete(context, table, "CLONE")
    return StatementResult()


def restore(context: TransactionContext, statement: Restore, params: Params) -> StatementResult:
    """Take a table's rows, columns, primary key, partitions and order back to an earlier version.

    Its name and properties stay as they are, and so do the indexes that fit the earlier columns.
    """
    context.transaction.check_writable()
    table = context.namespace.table(statement.table)
    table = context.snapshot.definitions.table(table.id) or table  # as stored, not as last polled
    then = _table_at(context, statement.table, statement.at, params)
    kept = ("schema", "name", "properties", "last_column_id", "creator_id")
    new = replace(then.table, generation=new_id(), **{name: getattr(table, name) for name in kept})
    new = without_broken_foreign_keys(context.snapshot.definitions, new)
    entries = [each for each in then.entries if isinstance(each, DataEntry)]
    start_generation(context, "RESTORE", table, new, entries=entries)
    then.complete(context, new, "RESTORE")
    return StatementResult()


def undrop(context: TransactionContext, statement: Undrop, params: Params) -> StatementResult:
    """Bring back the table that was last dropped under the name, even in this transaction."""
    context.transaction.check_writable()
    schema, name = context.namespace.schema_for_new(statement.table), statement.table[-1]
    if other := check_name_available(context.snapshot, schema, name, "table", if_not_exists=True):
        raise ProgrammingError(f'The name "{other.name}" is in use. Rename what has it first.')
    dropped = _last_dropped(context, statement.table)
    table = dropped.table
    history, began = context.lake.catalog.history, context.transaction.base.version
    if was_dropped_here := any(table is each for each, _ in context.dropped_tables):
        # Its entries may be older than those that a concurrent compaction is working from.
        table = replace(table, generation=new_id())
    table = without_broken_foreign_keys(context.snapshot.definitions, table)

    def pending_op(snapshot: Snapshot) -> Change:
        if (
            snapshot.version > began
            and not was_dropped_here
            and history.last_change(table.id) > began
        ):
            raise ConflictError(f'Another transaction has brought "{table.name}" back meanwhile.')
        return creation_change(snapshot, "UNDROP TABLE", table, dropped.entries)

    context.transaction.apply(pending_op)
    dropped.complete(context, table, "UNDROP TABLE")
    return StatementResult()


def run_vacuum(
    context: TransactionContext, statement: st.Vacuum, params: Params
) -> StatementResult:
    context.check_autocommit("VACUUM")
    table = _known_table(context, statement.table) if statement.table else None
    table_id = table.id if table else None
    if not statement.dry_run:
        context.connection_state.auto_refresher.before_vacuum()
        if statement.retention is not None:  # the query history's examples hold values too
            tuning.forget(context.lake.catalog.database, statement.retention)
            context.query_log.forget(
                statement.retention,
                partial(_may_have_read, context.snapshot, table) if table else None,
            )
            drop_forgotten(context.connection_state)
    vacuum = Vacuum(context.lake, context.engine, table_id, statement.retention)
    sizes = vacuum.dry_run() if statement.dry_run else vacuum.run()
    rows = [(context.lake.display_path(path), size) for path, size in sizes.items()]
    return report(context.engine, VACUUM_COLUMNS, rows)


def _may_have_read(snapshot: Snapshot, table: Relation, query: QueryStats) -> bool:
    """Whether a query of the history may have read the table.

    If the query's sources are unknown, or one has been dropped (such as an index), it is enough
    that its text names the table.
    """
    definitions = snapshot.definitions
    ids = {table.id}
    if isinstance(table, Table):
        ids.update(index.id for index in definitions.indexes(table))
        ids.update(view.id for view in definitions.views_of(table))
    if not ids.isdisjoint(query.sources):
        return True
    are_sources_known = query.sources and query.sources.keys() <= definitions.by_id.keys()
    return not are_sources_known and fold_case(table.name) in scan_names(query.text).names


def _table_at(
    context: TransactionContext, name: Name, moment: AtClause | None, params: Params
) -> Revival:
    """Return the table as it was at the moment of an AT clause, or now if there is none."""
    table = context.namespace.table(name)
    text, values = with_named_parameters(
        without_query(moment.value, "A version") if moment else "", params
    )
    if moment is None:
        return Revival(table, context.snapshot.entries_of(table)[1:])
    with context.engine.session_cursor() as cursor:
        constants = Bindings((), None, lambda sql, _: cursor.evaluate(sql, values or None))
        operand = ConstantExpr((subquery(text),))
        then = context.query_runner.time_travel(constants).at(table, moment.unit, operand)
    return Revival.of_past(context, then)


def _known_table(context: TransactionContext, name: Name) -> Table:
    """Return the table of that name or, if there is none, the last one dropped.

    For a materialized view, return the table that has its rows.
    """
    found = context.namespace.find(name)
    if isinstance(found, View) and found.backing_table:
        return found.backing_table
    if found is None:
        with suppress(ProgrammingError):
            return _last_dropped(context, name).table
    return context.namespace.table(name)


def _last_dropped(context: TransactionContext, name: Name) -> Revival:
    """Return the last table to be dropped under that name.

    Of the tables that earlier transactions dropped, a remote user who is no admin finds only those
    that they created. The lake's local owner, whose `privileges` are None, finds all.
    """
    wanted = fold_case(context.namespace.schema_for_new(name)), fold_case(name[-1])

    def is_wanted(table: Table) -> bool:
        is_gone = table.id not in context.snapshot.definitions.by_id
        return is_gone and (fold_case(table.schema), fold_case(table.name)) == wanted

    for table, entries in reversed(context.dropped_tables):
        if is_wanted(table):
            return Revival(table, entries)
    history = context.lake.catalog.history
    dropped = list(history.dropped_tables(context.transaction.base))
    dropped = [
        each for each in dropped if context.privileges is None or context.privileges.owns(each[0])
    ]
    for table, version in dropped:
        snapshot = history.table_at(table.id, version) if is_wanted(table) else None
        if snapshot and snapshot.definitions.table(table.id):
            return Revival.of_past(context, TableVersion(table, snapshot))
    hint = did_you_mean(name[-1], (table.name for table, _ in dropped))
    raise ProgrammingError(
        f'No table "{".".join(name)}" has been dropped, or VACUUM has removed it since.{hint}'
    )
