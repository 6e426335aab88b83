"""Handlers of SHOW QUERIES, which lists the query history, and of ADVISE.

From that history, ADVISE proposes indexes and materialized views to create or drop. With APPLY it
also runs the proposals, each in a commit of its own.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator

from skipstone.errors import ProgrammingError
from skipstone.maintain.advisor.advisor import Advice, Advisor, Study
from skipstone.maintain.advisor.selection import StorageBudget, indexes_and_views_of
from skipstone.model.values.types import BIGINT, DOUBLE, TIMESTAMPTZ, VARCHAR
from skipstone.sql import ast_statements as st
from skipstone.sql.lexer.parameters import Params
from skipstone.sql.parser.script import parse_script
from skipstone.statements.context.connection_state import ConnectionState
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.context.transaction_scope import run_autocommit
from skipstone.statements.ddl import drop
from skipstone.statements.results import StatementResult, report
from skipstone.statements.tuning.applier import Applier

_log = logging.getLogger("skipstone")
_QUERIES_COLUMNS = {
    "query": VARCHAR,
    "count": BIGINT,
    **dict.fromkeys(("total_ms", "mean_ms"), DOUBLE),
    "mean_bytes": BIGINT,
    "sources": VARCHAR,
    "last_run": TIMESTAMPTZ,
}
ADVICE_COLUMNS = {
    "statement": VARCHAR,
    "bytes": BIGINT,
    "queries_helped": BIGINT,
    "expected_speedup": DOUBLE,
}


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
    """Return the advisor's statements. With APPLY, run them, and leave out those that do not help.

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
    study, room = advisor.study(history, tables), StorageBudget(statement.budget, snapshot, tables)
    for each in study.drops:
        room.spend(each.table, each.bytes if each.may_apply else 0)
    drops, creations = study.drops, study.design(room)
    if not creations:
        why = "fits the budget" if study.would_pay_with_room else "would clearly pay"
        _log.warning("No new index or view %s.", why)
    if statement.applies:
        state = context.connection_state
        drops = [each for each in drops if not each.may_apply or _drop(state, each)]
        with state.twin() as timer:
            applier = Applier(state, timer, history, statement.budget, tables, is_tuning=False)
            creations = list(_create_all(applier, study, room))
    rows = [each[: len(ADVICE_COLUMNS)] for each in (*creations, *drops)]
    return report(context.engine, ADVICE_COLUMNS, rows)


def _create_all(applier: Applier, study: Study, room: StorageBudget) -> Iterator[Advice]:
    """Try the proposals, the best first, and yield those that were committed."""
    while trial := study.next_trial(room):
        outcome = applier.create(trial)
        for advice in trial:
            study.note_tried(advice, outcome.is_committed)
            if outcome.is_committed:
                yield advice
            else:
                _log.warning("Left out, since %s: %s", outcome.reason, advice.statement)


def _drop(connection_state: ConnectionState, advice: Advice) -> bool:
    """Run a DROP in a commit of its own. Return False if it had to be left out."""
    [statement] = parse_script(advice.statement)
    assert isinstance(statement, st.Drop)
    try:
        run_autocommit(connection_state, lambda context: drop.drop(context, statement, None))
    except ProgrammingError as why:
        _log.warning("Left out, since %s: %s", why, advice.statement)
        return False
    return True
