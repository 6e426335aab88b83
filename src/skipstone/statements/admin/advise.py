"""Handlers of SHOW QUERIES, which lists the query history, and of ADVISE.

From that history, ADVISE proposes indexes and materialized views to create or drop. With APPLY it
also runs the proposals, each in a commit of its own.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace

from skipstone.errors import DataError, ProgrammingError
from skipstone.maintain.advisor.advisor import Advice, Advisor
from skipstone.maintain.advisor.selection import StorageBudget, indexes_and_views_of
from skipstone.model.schema.definitions import Table
from skipstone.model.values.types import BIGINT, DOUBLE, TIMESTAMPTZ, VARCHAR
from skipstone.sql import ast_statements as st
from skipstone.sql.lexer.parameters import Params
from skipstone.sql.parser.script import parse_script
from skipstone.statements.context.connection_state import ConnectionState
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.context.transaction_scope import run_autocommit
from skipstone.statements.ddl import drop, matviews
from skipstone.statements.ddl.indexes import commands
from skipstone.statements.results import StatementResult, report

_log = logging.getLogger("skipstone")
_QUERIES_COLUMNS = {
    "query": VARCHAR,
    "count": BIGINT,
    **dict.fromkeys(("total_ms", "mean_ms"), DOUBLE),
    "mean_bytes": BIGINT,
    "sources": VARCHAR,
    "last_run": TIMESTAMPTZ,
}
_ADVICE_COLUMNS = {
    "statement": VARCHAR,
    "bytes": BIGINT,
    "queries_helped": BIGINT,
    "expected_speedup": DOUBLE,
}


class _OverBudgetError(Exception):
    """What was built is larger than was estimated, and exceeds the storage budget."""


def show_queries(
    context: TransactionContext, statement: st.ShowQueries, params: Params
) -> StatementResult:
    rows = [
        (
            each.text, each.count, round(each.seconds * 1000, 3),
            round(each.seconds * 1000 / each.count, 3), each.bytes // each.count,
            ", ".join(sorted({source.name for source in each.sources.values()})), each.last_seen,
        )
        for each in context.query_log.query_stats()
    ]  # fmt: skip
    return report(context.engine, _QUERIES_COLUMNS, rows)


def advise(context: TransactionContext, statement: st.Advise, params: Params) -> StatementResult:
    """Return the advisor's statements. With APPLY, run them, and leave out those that fail.

    A proposal to drop what a user has created is returned, but never run.
    """
    if statement.applies:
        context.check_autocommit("ADVISE ... APPLY")
    snapshot, namespace, history = (
        context.query_snapshot,
        context.namespace,
        context.query_log.query_stats(),
    )
    tables = [namespace.table(statement.table)] if statement.table else snapshot.definitions.tables
    ids = {each.id for table in tables for each, _ in indexes_and_views_of(snapshot, table)}
    if all(ids.union(table.id for table in tables).isdisjoint(each.sources) for each in history):
        of = f' of "{tables[0].name}"' if statement.table else ""
        raise ProgrammingError(
            f"There is no query history{of} to advise from. Run the queries first."
        )
    advisor = Advisor(context.lake, context.engine, context.planner_state, snapshot, namespace)
    advice = advisor.advise(history, tables, statement.budget)
    if statement.applies:
        for each in sorted(advice, key=lambda each: each.bytes > 0):  # drops first, to make room
            if each.may_apply and not _apply(
                context.connection_state, each, tables, statement.budget
            ):
                advice.remove(each)
    return report(
        context.engine, _ADVICE_COLUMNS, [each[: len(_ADVICE_COLUMNS)] for each in advice]
    )


def _apply(
    connection_state: ConnectionState,
    advice: Advice,
    tables: Sequence[Table],
    budget: st.AdviceBudget,
) -> bool:
    """Run one piece of advice in a commit of its own. Return False if it had to be left out."""
    [statement] = parse_script(advice.statement)

    def work(context: TransactionContext) -> StatementResult:
        if isinstance(statement, st.Drop):
            return drop.drop(context, statement, None)
        if isinstance(statement, st.CreateIndex):
            commands.create_index(context, replace(statement, is_advised=True), None)
        elif isinstance(statement, st.CreateMaterializedView):
            matviews.create(context, replace(statement, is_advised=True), None)
        if not StorageBudget(budget, context.snapshot, tables).has_room_for([(advice.table, 0)]):
            raise _OverBudgetError("it turned out larger than the budget allows")
        return StatementResult()

    try:
        run_autocommit(connection_state, work)
    except (_OverBudgetError, DataError, ProgrammingError) as why:
        _log.warning("Left out, since %s: %s", why, advice.statement)
        return False
    return True
