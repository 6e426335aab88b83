"""Offers a planned query to the executor, with a name in the place of each scan."""

from __future__ import annotations

from skipstone.engine.private_api import Params
from skipstone.plan.analysis.plan_cache import AnalyzedQuery
from skipstone.read.planner import Planner
from skipstone.read.scan_plan import QueryContext, ScanPlan
from skipstone.table.executor import DistributedResult, TableScan, UnboundQuery


def _is_worth_it(run: QueryContext, planner: Planner) -> bool:
    access_paths = planner.access_paths
    chosen = [
        (each, access_path.use.column_ids)
        for access_path in access_paths
        for each in access_path.chosen.selections
    ]
    rows = sum(each.rows() for each, _ in chosen) + sum(
        each.table_data.log.rows for each in access_paths
    )
    return run.lake.executor.takes(rows, sum(each.bytes(ids) for each, ids in chosen))


def spread(
    run: QueryContext, planner: Planner, shape: AnalyzedQuery, params: Params
) -> DistributedResult | None:
    if shape.asks_catalog or not _is_worth_it(run, planner):
        return None
    scans: list[TableScan] = []
    filters: dict[str, UnboundQuery] = {}
    sees_one_time = run.cursor.in_transaction or not shape.reads_clock

    def place(access: ScanPlan, scan: TableScan) -> str:
        scans.append(scan)
        if access.use.predicate and sees_one_time:
            passing = access.passing(f"FROM {scan.name}")
            filters[scan.name] = UnboundQuery(passing, run.values.params_of(passing), [scan])
        return f"FROM {scan.name}"

    sql = planner.splice(shape.pieces, place)
    if not any(scan.rows for scan in scans):
        return None
    query = UnboundQuery(sql, params, scans)
    if answer := run.lake.executor.answer(run.cursor, query, filters):
        run.scanner.registrations += answer.registrations
    return answer
