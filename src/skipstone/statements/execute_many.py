"""One text that is run with many sets of parameters."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from skipstone.engine.private_api import Params
from skipstone.sql import ast_statements as st
from skipstone.statements.context.session import Session
from skipstone.statements.context.transaction_context import StatementResult, TransactionContext
from skipstone.statements.context.transaction_scope import TransactionScope
from skipstone.statements.dispatch import admitted, run_script, runner_of, statements_of
from skipstone.statements.dml import insert


def run_many(seat: Session, context: TransactionScope, text: str, runs: Sequence[Params]) -> int:
    """Counts the rows written. The runs of one statement that writes rows commit together."""
    match statements_of(context, text):
        case [st.Insert() | st.Modify() as statement] if runs:
            work = partial(_run_all, statement=statement, runs=runs)
            return context.run(seat.workspace, work).rowcount
    return sum(max(0, run_script(seat, context, text, params).rowcount) for params in runs)


def _run_all(
    session: TransactionContext, statement: st.Insert | st.Modify, runs: Sequence[Params]
) -> StatementResult:
    run = runner_of(statement)
    with admitted(session, statement), ExitStack() as stack:
        if isinstance(statement, st.Insert) and insert.can_batch(session, statement):
            return insert.insert_many(session, statement, runs)
        if session.namespace.is_private(statement.table):
            home = stack.enter_context(session.engine.home())
            session.mirrored.follow()  # first, since a failure must not undo that
            stack.enter_context(home.transaction())
        return StatementResult(
            rowcount=sum(max(0, run(session, statement, p).rowcount) for p in runs)
        )
