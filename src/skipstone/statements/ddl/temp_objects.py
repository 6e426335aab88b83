"""Temporary tables, macros and variables, which DuckDB keeps for one connection."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from skipstone.common.identifiers import Name, fold_case
from skipstone.engine.cursor import EngineCursor
from skipstone.engine.private_api import Params
from skipstone.errors import NotSupportedError
from skipstone.model.schema.definitions import View
from skipstone.model.state.name_resolution import Namespace
from skipstone.read.query_runner import PrepareOptions
from skipstone.sql.ast_statements import CreateTemporary, Insert, SetVariable
from skipstone.sql.lexer.name_scan import words_in
from skipstone.statements.context.temp_undo import FOREIGN_KEYS
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.results import StatementResult, row_count


def run_privately(
    context: TransactionContext,
    table: Name | None,
    text: str,
    params: Params,
    query: str | None = None,
) -> StatementResult:
    """Run a statement that changes only this temporary table, or a variable. It may read the lake.

    If all that it reads is the `query` in which it ends, that is planned as any other.
    """
    head = text.removesuffix(query) if query else ""
    clock = context.namespace.private.clock
    plan = context.reader.prepare(
        query or text, params, PrepareOptions(text, private=True, as_written=not query, clock=clock)
    )
    with _changing(context, table), plan as prepared:
        rows = prepared.cursor.hold(head + prepared.sql, params)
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


def define_privately(
    context: TransactionContext,
    name: Name | None,
    text: str,
    params: Params = None,
    view: View | None = None,
) -> None:
    """For a statement that reads no rows."""
    mirrored = context.mirrored
    query = view.sql if view else ""
    with _changing(context, name), mirrored.at_home(text) as home, mirrored.files_of(home, query):
        home.run_as_written(text, params)
    context.planner_state.reread_private(view=view)


def change_privately(
    context: TransactionContext, table: Name, text: str, params: Params
) -> StatementResult:
    check_not_a_view(context.namespace, table)
    return run_privately(context, table, text, params)


def check_not_a_view(namespace: Namespace, table: Name) -> None:
    if fold_case(table[-1]) in namespace.private.views:
        raise NotSupportedError("A temporary view can be replaced or dropped, but not changed.")


def insert_privately(
    context: TransactionContext, statement: Insert, params: Params
) -> StatementResult:
    text, query = statement.text, statement.query
    ends_in_query = statement.on_conflict is None and statement.returning is None
    is_plain = query is not None and ends_in_query and text.endswith(query)
    return run_privately(context, statement.table, text, params, query if is_plain else None)


@contextmanager
def filling_privately(context: TransactionContext, table: Name) -> Iterator[EngineCursor]:
    """The cursor on which to write to a temporary table, with rows that are not the lake's."""
    clock = context.namespace.private.clock
    with (
        _changing(context, table),
        context.engine.home() as home,
        context.reader.clock_stopped(home, clock),
    ):
        yield home


def create_private(
    context: TransactionContext, statement: CreateTemporary, params: Params
) -> StatementResult:
    if statement.query is not None:
        outcome = run_privately(context, statement.name, statement.text, params, statement.query)
        context.planner_state.reread_private()
        return outcome
    if not context.is_autocommit and "references" in words_in(statement.text).names:
        raise NotSupportedError(FOREIGN_KEYS)
    define_privately(
        context, None if statement.is_macro else statement.name, statement.text, params
    )
    if statement.is_macro:
        context.planner_state.reread_private(macro=statement.name[-1])
    return StatementResult()


def set_variable(
    context: TransactionContext, statement: SetVariable, params: Params
) -> StatementResult:
    run_privately(context, None, statement.text, params)
    context.planner_state.reread_private(variable=True)
    return StatementResult()


def _changing(context: TransactionContext, name: Name | None) -> AbstractContextManager[None]:
    return (
        context.undo.changing(name[-1], may_be_undone=not context.is_autocommit)
        if name
        else nullcontext()
    )
