"""Offers a planned query to a warehouse: a group of worker processes that can share its scans.

Each scan is left in the SQL as a placeholder name. The lake's executor decides how much the workers
run, and returns SQL for the rest.
"""

from __future__ import annotations

from skipstone.plan.analysis.analyzed_query import AnalyzedQuery
from skipstone.read.planner import Planner
from skipstone.read.scan_plan import QueryContext, ScanPlan
from skipstone.sql.lexer.parameters import Params
from skipstone.table.executor import DistributedResult, TableScan, UnboundQuery


def _is_worth_it(context: QueryContext, planner: Planner) -> bool:
    """Whether the executor takes a query that scans this many rows and bytes."""
    access_paths = planner.access_paths
    chosen = [
        (each, access_path.request.column_ids)
        for access_path in access_paths
        for each in access_path.chosen.selections
    ]
    rows = sum(each.rows() for each, _ in chosen) + sum(
        each.table_data.log.rows for each in access_paths
    )
    return context.lake.executor.is_worth_distributing(
        rows, sum(each.bytes(ids) for each, ids in chosen)
    )


def try_distribute(
    context: QueryContext, planner: Planner, analyzed: AnalyzedQuery, params: Params
) -> DistributedResult | None:
    """Run what workers can of the query. Return None if it is all to run locally."""
    if analyzed.reads_catalog or not _is_worth_it(context, planner):
        return None
    scans: list[TableScan] = []
    filters: dict[str, UnboundQuery] = {}
    # A filter runs apart from the query, so both must see the same now(), as in a transaction.
    sees_one_time = context.cursor.in_transaction or not analyzed.reads_clock

    def placeholder(scan_plan: ScanPlan, scan: TableScan) -> str:
        scans.append(scan)
        if scan_plan.request.predicate and sees_one_time:
            filtered = scan_plan.filtered(f"FROM {scan.name}")
            filters[scan.name] = UnboundQuery(filtered, context.values.params_of(filtered), [scan])
        return f"FROM {scan.name}"

    sql = planner.render(analyzed.parts, placeholder)
    if not any(scan.rows for scan in scans):
        return None
    query = UnboundQuery(sql, params, scans)
    if result := context.lake.executor.run_query(context.cursor, query, filters):
        context.scanner.registrations += result.registrations
    return result
