"""Hands each statement of a script to its family's module.

Only that of queries is imported at once, so that a program which just reads starts quickly.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from skipstone.engine.current_query import STATEMENT
from skipstone.engine.private_api import Params, values_of
from skipstone.errors import Error, ProgrammingError
from skipstone.sql.ast import Query, Statement
from skipstone.sql.parser.script import parse_script
from skipstone.statements import queries
from skipstone.statements.context.session import Session
from skipstone.statements.context.transaction_context import (
    Runner,
    StatementResult,
    TransactionContext,
)
from skipstone.statements.context.transaction_scope import TransactionScope


def run_script(
    seat: Session, context: TransactionScope, text: str, params: Params
) -> StatementResult:
    """As in DuckDB, the parameters belong to the last statement."""
    statements = statements_of(context, text)
    last = statements.pop() if statements else None
    if params and not (last and last.takes_parameters):
        context.fail()
        raise ProgrammingError("Parameters were given, but the last statement takes none.")
    for statement in statements:
        run_statement(seat, context, statement, None, drains=True)
    return run_statement(seat, context, last, params) if last else StatementResult()


def statements_of(context: TransactionScope, text: str) -> list[Statement]:
    try:
        return parse_script(text)
    except Error:
        context.fail()
        raise


def run_statement(
    seat: Session,
    context: TransactionScope,
    statement: Statement,
    params: Params,
    drains: bool = False,
) -> StatementResult:
    def work(session: TransactionContext) -> StatementResult:
        with admitted(session, statement):
            outcome = runner_of(statement)(session, statement, params)
        if drains and outcome.rows and outcome.rows.is_streaming:
            for _ in outcome.rows.arrow_reader():
                pass  # an error in a late row must stop the script too
        return outcome

    workspace = seat.workspace
    if any(isinstance(v, str) and "s3://" in v for v in (statement.text, *values_of(params))):
        workspace.reach_s3()
    if not statement.steers:
        return context.run(workspace, work)
    from skipstone.statements.handlers import steer

    steer(seat, context, statement)
    return StatementResult()


def runner_of(statement: Statement) -> Runner:
    if isinstance(statement, Query):
        return queries.query
    from skipstone.statements.handlers import RUNNERS

    return RUNNERS[type(statement)]


@contextmanager
def admitted(session: TransactionContext, statement: Statement) -> Iterator[None]:
    """The statement may run in this context, in which current_query() gives its text."""
    _look_at_sources(session, statement)
    earlier = STATEMENT.set(statement.original or STATEMENT.get())
    try:
        if session.rights is None:
            yield
            return
        from skipstone.statements.auth.permissions import Permissions

        with Permissions(session, session.rights).running(statement):
            yield
    finally:
        STATEMENT.reset(earlier)


def _look_at_sources(session: TransactionContext, statement: Statement) -> None:
    if (tables := session.snapshot.definitions.external) and statement.reads != "none":
        if statement.reads == "named":
            tables = session.external_tables_in(statement.text)
        session.sight.look_at(session.snapshot, tables)
