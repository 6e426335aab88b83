"""Temporary tables, macros and variables, which DuckDB keeps for one connection."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from skipstone.common.identifiers import Name, fold_case
from skipstone.engine.cursor import EngineCursor
from skipstone.engine.private_api import Params
from skipstone.errors import NotSupportedError
from skipstone.model.schema.definitions import View
from skipstone.read.query_runner import PrepareOptions
from skipstone.sql.ast_statements import CreateTemporary, Insert, SetVariable
from skipstone.sql.lexer.name_scan import words_in
from skipstone.statements.context.temp_undo import FOREIGN_KEYS
from skipstone.statements.context.transaction_context import StatementResult, TransactionContext


def run_privately(
    session: TransactionContext,
    table: Name | None,
    text: str,
    params: Params,
    query: str | None = None,
) -> StatementResult:
    """Run a statement that changes only this temporary table, or a variable. It may read the lake.

    If all that it reads is the `query` in which it ends, that is planned as any other.
    """
    head = text.removesuffix(query) if query else ""
    clock = session.namespace.private.clock
    plan = session.reader.prepare(
        query or text, params, PrepareOptions(text, private=True, as_written=not query, clock=clock)
    )
    with _changing(session, table), plan as prepared:
        rows = prepared.link.hold(head + prepared.sql, params)
        session.can_repeat = False
    if rows.names != ["Count"]:
        return (
            StatementResult()
            if rows.names in ([], ["Success"])
            else StatementResult(rows, prepared.routes)
        )
    counts = rows.tuples()
    return session.count(counts[0][0], prepared.routes) if counts else StatementResult()


def define_privately(
    session: TransactionContext,
    name: Name | None,
    text: str,
    params: Params = None,
    view: View | None = None,
) -> None:
    """For a statement that reads no rows."""
    mirrored = session.mirrored
    query = view.sql if view else ""
    with _changing(session, name), mirrored.at_home(text) as home, mirrored.files_of(home, query):
        home.run_as_written(text, params)
    session.outlook.reread_private(view=view)


def change_privately(
    session: TransactionContext, table: Name, text: str, params: Params
) -> StatementResult:
    check_not_a_view(session, table)
    return run_privately(session, table, text, params)


def check_not_a_view(session: TransactionContext, table: Name) -> None:
    if fold_case(table[-1]) in session.namespace.private.views:
        raise NotSupportedError("A temporary view can be replaced or dropped, but not changed.")


def insert_privately(
    session: TransactionContext, statement: Insert, params: Params
) -> StatementResult:
    text, query = statement.text, statement.query
    ends_in_query = statement.on_conflict is None and statement.returning is None
    is_plain = query is not None and ends_in_query and text.endswith(query)
    return run_privately(session, statement.table, text, params, query if is_plain else None)


@contextmanager
def filling_privately(session: TransactionContext, table: Name) -> Iterator[EngineCursor]:
    """The cursor on which to write to a temporary table, with rows that are not the lake's."""
    clock = session.namespace.private.clock
    with (
        _changing(session, table),
        session.engine.home() as home,
        session.reader.clock_stopped(home, clock),
    ):
        yield home


def create_private(
    session: TransactionContext, statement: CreateTemporary, params: Params
) -> StatementResult:
    if statement.query is not None:
        outcome = run_privately(session, statement.name, statement.text, params, statement.query)
        session.outlook.reread_private()
        return outcome
    if not session.is_lone and "references" in words_in(statement.text).names:
        raise NotSupportedError(FOREIGN_KEYS)
    define_privately(
        session, None if statement.is_macro else statement.name, statement.text, params
    )
    if statement.is_macro:
        session.outlook.reread_private(macro=statement.name[-1])
    return StatementResult()


def set_variable(
    session: TransactionContext, statement: SetVariable, params: Params
) -> StatementResult:
    run_privately(session, None, statement.text, params)
    session.outlook.reread_private(variable=True)
    return StatementResult()


def _changing(session: TransactionContext, name: Name | None) -> AbstractContextManager[None]:
    return (
        session.undo.changing(name[-1], may_be_undone=not session.is_lone)
        if name
        else nullcontext()
    )
