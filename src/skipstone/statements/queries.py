"""Handlers of SELECT and EXPLAIN. The planning and running are left to `QueryRunner`."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING

from skipstone.errors import AccessError
from skipstone.read.query_runner import PrepareOptions
from skipstone.read.reporting.explain import (
    describe,
    describe_path_taken,
    describe_traffic,
    reads_deleted_rows,
    redact_constants,
    redact_paths,
)
from skipstone.read.visibility import may_see_deleted_values
from skipstone.sql.lexer.parameters import Params
from skipstone.sql.quoting import literal
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.results import StatementResult, explanation

if TYPE_CHECKING:
    from skipstone.sql.ast_statements import Explain, Query


def query(context: TransactionContext, statement: Query, params: Params) -> StatementResult:
    # `TransactionScope.look_up` has tried a direct lookup for an autocommit query, unless
    # its text has since been expanded.
    was_tried = context.is_autocommit and not context.snapshot.definitions.objects
    return StatementResult(*context.query_runner.run(statement.text, params, not was_tried))


def explain(context: TransactionContext, statement: Explain, params: Params) -> StatementResult:
    """Return Skipstone's report on the scans, followed by DuckDB's plan.

    A remote user's plan has no paths of files. Unless that user is an admin, a plan that reads
    files with deleted rows also has no constants, since those may be values of such rows.
    """
    if statement.format and context.privileges:  # paths and constants are found only in text
        raise AccessError("A remote user's EXPLAIN takes no FORMAT.")
    started, traffic = time.perf_counter(), context.lake.storage.traffic
    before = traffic.copy()
    options = PrepareOptions(is_explained=True, may_distribute=statement.analyze)
    with context.query_runner.prepare(statement.query, params, options) as prepared:
        if definer_views := prepared.analyzed.definer_views:
            raise AccessError(f'EXPLAIN needs SELECT on all that "{definer_views[0].name}" reads.')
        planned = time.perf_counter()
        verb = "EXPLAIN ANALYZE" if statement.analyze else "EXPLAIN"
        if statement.format:
            verb = f"EXPLAIN ({'ANALYZE, ' * statement.analyze}FORMAT {literal(statement.format)})"
        plans = prepared.cursor.run(f"{verb} {prepared.sql}", params)
        finished = time.perf_counter()
    text = describe(
        prepared.access_paths, prepared.analyzed.unplannable_reason, prepared.unused_views
    )
    if prepared.access_paths:
        direct = context.query_runner.direct_layout(prepared, statement.query, params)
        text += f"\n\n{describe_path_taken(direct)}"
    if statement.analyze:
        planning, running = (planned - started) * 1000, (finished - planned) * 1000
        if prepared.distributed:
            text += f"\n\n{prepared.distributed.report}\n\n"
            text += f"Planning and the workers took {planning:.1f} ms; "
            text += f"the rest ran here, with profiling, in {running:.1f} ms."
        else:
            text += f"\n\nPlanned in {planning:.1f} ms; ran, with profiling, in {running:.1f} ms."
        if (used := traffic - before) or context.lake.store.backend.is_remote:
            text += f"\n{describe_traffic(used)}"
    if context.lake.hides_location:
        plans = [(key, redact_paths(plan, context.lake.store.backend.name)) for key, plan in plans]
    if not may_see_deleted_values(context.privileges) and any(
        map(reads_deleted_rows, prepared.access_paths)
    ):
        plans = [(key, redact_constants(plan)) for key, plan in plans]
    return explanation(context.engine, [("scans", text), *plans], prepared.access_paths)
