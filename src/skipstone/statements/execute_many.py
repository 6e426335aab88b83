"""`executemany`: runs one SQL text with many sets of parameters.

All the runs of a single INSERT, UPDATE, DELETE or MERGE commit together. Any other text is run as a
separate script for each set.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from skipstone.sql import ast_statements as st
from skipstone.sql.lexer.parameters import Params
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.context.transaction_scope import TransactionScope
from skipstone.statements.dispatch import (
    admitted,
    handle,
    needs_rewriting,
    parse_statements,
    run_script,
)
from skipstone.statements.dml import insert
from skipstone.statements.results import StatementResult


def run_many(scope: TransactionScope, text: str, runs: Sequence[Params]) -> int:
    """Run the text once for each set of parameters, and return the number of rows written."""
    match parse_statements(scope, text):
        case [st.Insert() | st.Modify() as statement] if runs:
            work = partial(_run_all, statement=statement, runs=runs)
            return scope.run(work).rowcount
    return sum(max(0, run_script(scope, text, params).rowcount) for params in runs)


def _run_all(
    context: TransactionContext, statement: st.Insert | st.Modify, runs: Sequence[Params]
) -> StatementResult:
    """Run the statement for every set of parameters in one transaction, as one write if it can."""
    with admitted(context, statement, runs), ExitStack() as stack:
        if (
            isinstance(statement, st.Insert)
            and insert.can_batch(context.plan_cache, statement)
            and not needs_rewriting(context, statement)
        ):
            return insert.insert_many(context, statement, runs)
        if context.namespace.is_temporary(statement.table):
            cursor = stack.enter_context(context.engine.session_cursor())
            # Update DuckDB's empty copies of the lake's tables first, or a rollback would undo it.
            context.shadow_catalog.sync()
            stack.enter_context(cursor.transaction())
        return StatementResult(
            rowcount=sum(max(0, handle(context, statement, p).rowcount) for p in runs)
        )
