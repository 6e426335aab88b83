"""Parses a script, and runs each statement with its handler, in a transaction.

A *scope* (`TransactionScope`) is where one thread or cursor runs its statements: in the transaction
that it has open, or else each in one of its own. Every handler runs inside `admitted`, which checks
a remote user's privileges.

Only the handler of queries is imported at once, so that a program which just reads starts quickly.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from skipstone.engine.current_query import STATEMENT
from skipstone.errors import Error, ProgrammingError
from skipstone.sql.ast import Query, Statement
from skipstone.sql.lexer.parameters import Params, values_of
from skipstone.sql.parser.script import parse_script
from skipstone.statements import queries
from skipstone.statements.context.transaction_context import Handler, TransactionContext
from skipstone.statements.context.transaction_scope import TransactionScope
from skipstone.statements.results import StatementResult

_SHOW = re.compile(r"\(\s*SHOW\s", re.IGNORECASE)


def run_script(scope: TransactionScope, text: str, params: Params) -> StatementResult:
    """Run the statements of a script in order, and return the last one's result.

    As in DuckDB, the parameters belong to the last statement.
    """
    statements = parse_statements(scope, text)
    last = statements.pop() if statements else None
    if params and not (last and last.takes_parameters):
        scope.mark_failed()
        raise ProgrammingError("Parameters were given, but the last statement takes none.")
    for statement in statements:
        run_statement(scope, statement, None, drains=True)
    return run_statement(scope, last, params) if last else StatementResult()


def parse_statements(scope: TransactionScope, text: str) -> list[Statement]:
    """Parse a script. A syntax error fails the open transaction, as any other error does."""
    try:
        return parse_script(text)
    except Error:
        scope.mark_failed()
        raise


def run_statement(
    scope: TransactionScope,
    statement: Statement,
    params: Params,
    drains: bool = False,
) -> StatementResult:
    """Run one statement in the scope's open transaction, or else in one of its own.

    Args:
        drains: Whether to read a streaming result to its end, as for one that nobody will fetch.
    """
    if isinstance(statement, Query) and (found := scope.look_up(statement.text, params)):
        return found

    def work(context: TransactionContext) -> StatementResult:
        with admitted(context, statement, [params]):
            result = context.avoiding_damage(lambda: handle(context, statement, params))
        if drains and result.rows and result.rows.is_streaming:
            for _ in result.rows.arrow_reader():
                pass  # an error in a late row must stop the script too
        return result

    if not statement.is_session_control:
        return scope.run(work)
    from skipstone.statements.handlers import run_session_control

    run_session_control(scope, statement)
    return StatementResult()


def handle(context: TransactionContext, statement: Statement, params: Params) -> StatementResult:
    """Run a statement that has been `admitted`."""
    if context.planner_state.shadow_catalog.objects_not_in(context.namespace.definitions):
        context.shadow_catalog.hide_dropped_objects(statement.text, params)
    if not needs_rewriting(context, statement):
        return handler_for(statement)(context, statement, params)
    from skipstone.statements.rewriting import rewritten

    with rewritten(context, statement, params, run_nested) as (statement, params, has_reports):
        result = handler_for(statement)(context, statement, params)
        if has_reports and result.rows and result.rows.is_streaming:
            result.rows.arrow_table()  # while the reports can still be read
    return result


def needs_rewriting(context: TransactionContext, statement: Statement) -> bool:
    """Whether the statement may use a lake's macro, type or sequence, or SHOW as a subquery."""
    if statement.is_stored_as_written:
        return False
    text, has_objects = statement.text, context.snapshot.definitions.objects
    return has_show_as_subquery(text) or bool(
        has_objects and context.plan_cache.expander.may_change(text)
    )


def has_show_as_subquery(text: str) -> bool:
    return bool(_SHOW.search(text))


def run_nested(
    context: TransactionContext, statement: Statement, params: Params
) -> StatementResult:
    """Run a statement as a part of another, under the privileges that it needs itself."""
    with admitted(context, statement, [params]):
        return handle(context, statement, params)


def handler_for(statement: Statement) -> Handler:
    if isinstance(statement, Query):
        return queries.query
    from skipstone.statements.handlers import COMPOUND_HANDLERS, HANDLERS

    if compound := COMPOUND_HANDLERS.get(type(statement)):
        return partial(compound, run_nested)
    return HANDLERS[type(statement)]


@contextmanager
def admitted(
    context: TransactionContext, statement: Statement, runs: Iterable[Params] = ()
) -> Iterator[None]:
    """Wrap the run of any statement: make its inputs readable, and check its privileges.

    Inside, `current_query()` returns the statement's text.

    Args:
        runs: The sets of parameters that the statement will run with.
    """
    context.expect_paths([statement.text])
    for params in runs:
        context.expect_paths(values_of(params))
    _poll_sources(context, statement)
    context.connection_state.sequences.namespace = context.namespace
    token = STATEMENT.set(statement.original or STATEMENT.get())
    try:
        if context.privileges is None:  # the lake's local owner, whom nothing limits
            yield
            return
        from skipstone.statements.auth.permissions import Permissions

        with Permissions(context, context.privileges).running(statement):
            yield
    finally:
        STATEMENT.reset(token)


def _poll_sources(context: TransactionContext, statement: Statement) -> None:
    """Look for changes in the sources of the external tables that the statement may read."""
    if (tables := context.snapshot.definitions.external) and statement.reads != "none":
        if statement.reads == "named":
            tables = context.external_tables_in(context.plan_cache.expander.expand(statement.text))
        context.source_snapshots.poll(context.snapshot, tables)
