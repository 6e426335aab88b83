"""SELECT and EXPLAIN."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from skipstone.engine.private_api import Params
from skipstone.errors import AccessError
from skipstone.read.query_runner import PrepareOptions
from skipstone.read.reporting.explain import (
    describe,
    describe_traffic,
    reads_deleted_rows,
    without_constants,
    without_files,
)
from skipstone.read.visibility import may_see_deleted_values
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.results import StatementResult, explanation

if TYPE_CHECKING:
    from skipstone.sql.ast_statements import Explain, Query


def query(context: TransactionContext, statement: Query, params: Params) -> StatementResult:
    reader = context.reader
    with reader.prepare(statement.text, params) as prepared:
        return StatementResult(reader.rows(prepared, params), prepared.access_paths)


def explain(context: TransactionContext, statement: Explain, params: Params) -> StatementResult:
    """Skipstone's part comes first, then DuckDB's plan, in DuckDB's two columns."""
    started, traffic = time.perf_counter(), context.lake.storage.traffic
    before = traffic.copy()
    purpose = PrepareOptions(is_shown=True, may_spread=statement.analyze)
    with context.reader.prepare(statement.query, params, purpose) as prepared:
        if closed := prepared.shape.closed_views:
            raise AccessError(f'EXPLAIN needs SELECT on all that "{closed[0].name}" reads.')
        planned = time.perf_counter()
        verb = "EXPLAIN ANALYZE" if statement.analyze else "EXPLAIN"
        plans = prepared.cursor.run(f"{verb} {prepared.sql}", params)
        finished = time.perf_counter()
    text = describe(prepared.access_paths, prepared.shape.unclear, prepared.unused_views)
    if statement.analyze:
        planning, running = (planned - started) * 1000, (finished - planned) * 1000
        if prepared.answer:
            text += f"\n\n{prepared.answer.report}\n\nPlanning and the workers took {planning:.1f} "
            text += f"ms; the rest ran here, with profiling, in {running:.1f} ms."
        else:
            text += f"\n\nPlanned in {planning:.1f} ms; ran, with profiling, in {running:.1f} ms."
        if (used := traffic - before) or context.lake.store.place.is_remote:
            text += f"\n{describe_traffic(used)}"
    if context.lake.hides_place:
        plans = [(key, without_files(plan, context.lake.store.place.name)) for key, plan in plans]
    if not may_see_deleted_values(context.privileges) and any(
        map(reads_deleted_rows, prepared.access_paths)
    ):
        plans = [(key, without_constants(plan)) for key, plan in plans]
    return explanation(context.engine, [("scans", text), *plans], prepared.access_paths)
