"""Runs statements on temporary tables, views, macros and variables.

DuckDB keeps these objects on the *session cursor*, the connection's long-lived cursor, and runs the
statements itself. This module supplies the lake's tables to those statements, and records changes
to temporary tables and views for ROLLBACK. Macros and variables are not rolled back.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from skipstone.common.identifiers import Name, fold_case
from skipstone.engine.cursor import EngineCursor
from skipstone.errors import NotSupportedError
from skipstone.model.schema.definitions import View
from skipstone.model.state.name_resolution import Namespace
from skipstone.read.query_runner import PrepareOptions
from skipstone.sql.ast_statements import CreateTemporary, Drop, Insert, SetVariable
from skipstone.sql.lexer.name_scan import scan_names
from skipstone.sql.lexer.parameters import Params
from skipstone.statements.context.temp_undo import FOREIGN_KEY_REFUSAL
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.results import StatementResult, row_count


def run_temp_statement(
    context: TransactionContext,
    table: Name | None,
    text: str,
    params: Params,
    query: str | None = None,
) -> StatementResult:
    """Run a statement that changes only a temporary table or a variable. It may read the lake.

    Args:
        table: The table that it changes, or None for a variable.
        query: The query in which the text ends, if the statement reads nothing else. That query is
            planned like any other. Without one, the statement runs as written, and scans the lake's
            tables in full.
    """
    head = text.removesuffix(query) if query else ""
    clock = context.namespace.temp_objects.clock_functions
    plan = context.query_runner.prepare(
        query or text,
        params,
        PrepareOptions(
            text, needs_session_cursor=True, as_written=not query, clock_functions=clock
        ),
    )
    with _changing(context, table), plan as prepared:
        rows = prepared.cursor.materialize(head + prepared.sql, params)
        context.note_side_effect()
    if rows.names != ["Count"]:
        return (
            StatementResult()
            if rows.names in ([], ["Success"])
            else StatementResult(rows, prepared.access_paths)
        )
    counts = rows.tuples()
    return (
        row_count(context.engine, counts[0][0], prepared.access_paths)
        if counts
        else StatementResult()
    )


def run_temp_ddl(
    context: TransactionContext,
    name: Name | None,
    text: str,
    params: Params = None,
    view: View | None = None,
) -> None:
    """Run a CREATE, ALTER or DROP of a temporary object that reads no rows.

    Args:
        name: The table or view, or None for a macro.
        view: The definition, if the statement creates a view.
    """
    shadow_catalog = context.shadow_catalog
    query = view.sql if view else ""
    with (
        _changing(context, name),
        shadow_catalog.session_cursor(text) as cursor,
        shadow_catalog.files_as_views(cursor, query),
    ):
        cursor.run_as_written(text, params)
    context.planner_state.reread_temp_objects(view=view)


def table_of_temp_index(namespace: Namespace, statement: Drop) -> Name | None:
    """Return the temporary table whose index a DROP INDEX names, if it names such an index."""
    *qualifiers, name = map(fold_case, statement.name)
    table = None if statement.table else namespace.temp_objects.indexes.get(name)
    return (table,) if table and namespace.is_temporary((*qualifiers, table)) else None


def modify_temp_table(
    context: TransactionContext, table: Name, text: str, params: Params
) -> StatementResult:
    """Run an UPDATE, DELETE or MERGE of a temporary table."""
    check_not_temp_view(context.namespace, table)
    return run_temp_statement(context, table, text, params)


def check_not_temp_view(namespace: Namespace, table: Name) -> None:
    if fold_case(table[-1]) in namespace.temp_objects.views:
        raise NotSupportedError("A temporary view can be replaced or dropped, but not changed.")


def insert_into_temp_table(
    context: TransactionContext, statement: Insert, params: Params
) -> StatementResult:
    text, query = statement.text, statement.query
    ends_in_query = statement.on_conflict is None and statement.returning is None
    reads_only_query = query is not None and ends_in_query and text.endswith(query)
    return run_temp_statement(
        context, statement.table, text, params, query if reads_only_query else None
    )


@contextmanager
def temp_table_cursor(context: TransactionContext, table: Name) -> Iterator[EngineCursor]:
    """Yield the cursor on which to write to a temporary table, with rows from outside the lake."""
    clock = context.namespace.temp_objects.clock_functions
    with (
        _changing(context, table),
        context.engine.session_cursor() as cursor,
        context.query_runner.freeze_time(cursor, clock),
    ):
        yield cursor


def create_temporary(
    context: TransactionContext, statement: CreateTemporary, params: Params
) -> StatementResult:
    """Run CREATE of a temporary table or a macro."""
    if statement.query is not None:
        result = run_temp_statement(
            context, statement.name, statement.text, params, statement.query
        )
        context.planner_state.reread_temp_objects()
        return result
    if not context.is_autocommit and "references" in scan_names(statement.text).names:
        raise NotSupportedError(FOREIGN_KEY_REFUSAL)
    run_temp_ddl(context, None if statement.is_macro else statement.name, statement.text, params)
    if statement.is_macro:
        context.planner_state.reread_temp_objects(macro=statement.name[-1])
    return StatementResult()


def set_variable(
    context: TransactionContext, statement: SetVariable, params: Params
) -> StatementResult:
    run_temp_statement(context, None, statement.text, params)
    context.planner_state.reread_temp_objects(variable=True)
    return StatementResult()


def _changing(context: TransactionContext, name: Name | None) -> AbstractContextManager[None]:
    return (
        context.temp_undo.changing(name[-1], may_be_undone=not context.is_autocommit)
        if name
        else nullcontext()
    )
