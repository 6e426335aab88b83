"""SELECT and EXPLAIN."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from skipstone.engine.private_api import Params
from skipstone.errors import AccessError
from skipstone.model.values.types import VARCHAR
from skipstone.read.query_runner import PrepareOptions
from skipstone.read.reporting.explain import (
    describe,
    describe_traffic,
    reads_dead_rows,
    without_constants,
    without_files,
)
from skipstone.read.visibility import may_see_dead_values
from skipstone.statements.context.transaction_context import StatementResult, TransactionContext

if TYPE_CHECKING:
    from skipstone.sql.ast_statements import Explain, Query


def query(session: TransactionContext, statement: Query, params: Params) -> StatementResult:
    reader = session.reader
    with reader.prepare(statement.text, params) as prepared:
        return StatementResult(reader.rows(prepared, params), prepared.routes)


def explain(session: TransactionContext, statement: Explain, params: Params) -> StatementResult:
    """Skipstone's part comes first, then DuckDB's plan, in DuckDB's two columns."""
    started, traffic = time.perf_counter(), session.lake.storage.traffic
    before = traffic.copy()
    purpose = PrepareOptions(is_shown=True, may_spread=statement.analyze)
    with session.reader.prepare(statement.query, params, purpose) as prepared:
        if closed := prepared.shape.closed_views:
            raise AccessError(f'EXPLAIN needs SELECT on all that "{closed[0].name}" reads.')
        planned = time.perf_counter()
        verb = "EXPLAIN ANALYZE" if statement.analyze else "EXPLAIN"
        plans = prepared.link.run(f"{verb} {prepared.sql}", params)
        finished = time.perf_counter()
    text = describe(prepared.routes, prepared.shape.unclear, prepared.unused_views)
    if statement.analyze:
        planning, running = (planned - started) * 1000, (finished - planned) * 1000
        if prepared.answer:
            text += f"\n\n{prepared.answer.report}\n\nPlanning and the workers took {planning:.1f} "
            text += f"ms; the rest ran here, with profiling, in {running:.1f} ms."
        else:
            text += f"\n\nPlanned in {planning:.1f} ms; ran, with profiling, in {running:.1f} ms."
        if (used := traffic - before) or session.lake.store.place.is_remote:
            text += f"\n{describe_traffic(used)}"
    if session.lake.hides_place:
        plans = [(key, without_files(plan, session.lake.store.place.name)) for key, plan in plans]
    if not may_see_dead_values(session.rights) and any(map(reads_dead_rows, prepared.routes)):
        plans = [(key, without_constants(plan)) for key, plan in plans]
    columns = {"explain_key": VARCHAR, "explain_value": VARCHAR}
    rows = session.engine.constant_rows(columns, [("scans", text), *plans])
    return StatementResult(rows, prepared.routes, is_text=True)
