"""Runs one query on a warehouse's workers: its whole plan if possible, or else only its scans.

In both cases the outcome is SQL over the fetched rows, which the coordinator (the connection's own
process) runs in place of the query.
"""

from __future__ import annotations

from collections.abc import Mapping, Set
from contextlib import suppress

from skipstone.cluster.plan.operators import keeps_every_row
from skipstone.cluster.query.fragmenter import Fragmenter
from skipstone.cluster.query.optimizer import CANNOT_DISTRIBUTE, OptimizedPlan, PlanExporter
from skipstone.cluster.scheduling.exchange import Exchange
from skipstone.cluster.scheduling.job import describe
from skipstone.cluster.tasks.fragments import Fragment
from skipstone.cluster.tasks.task_inputs import external_paths
from skipstone.common.identifiers import TEMP
from skipstone.engine.cursor import Columns, EngineCursor, RegisteredData
from skipstone.engine.frozen_time import current_time
from skipstone.plan.expr.duckdb_ast import UnplannableError
from skipstone.sql.lexer.name_scan import scan_names
from skipstone.sql.lexer.parameters import parameters_in
from skipstone.sql.quoting import identifier, subquery
from skipstone.table.executor import DistributedResult, TableScan, UnboundQuery


class DistributedQuery:
    """One query on its way through a warehouse.

    The constructor binds the query, and raises any error that the query itself has. So a later
    failure to plan or bind means only that the plan cannot be distributed. The workers then run
    just the query's scans, and the coordinator does the rest.

    Args:
        temp_tables: The names of the temporary tables that `cursor` has.
    """

    def __init__(
        self,
        exporter: PlanExporter,
        cursor: EngineCursor,
        query: UnboundQuery,
        temp_tables: Set[str],
    ) -> None:
        self._exporter, self._cursor, self._query = exporter, cursor, query
        self._now = current_time(cursor)
        self._registrations: list[RegisteredData] = []
        self._columns = cursor.columns(exporter.over_placeholders(query), query.params) or []
        self._optimized: OptimizedPlan | None = None
        self._fallback_reason = ""
        try:
            self._optimized = self._optimize(self._with_temp_tables_copied(temp_tables))
        except CANNOT_DISTRIBUTE as error:
            self._fallback_reason = str(error)

    @property
    def keeps_all_rows(self) -> bool:
        """Whether the workers would send every row to the coordinator, and so save it nothing."""
        return self._optimized is not None and keeps_every_row(self._optimized.plan)

    def answer(self, filters: Mapping[str, UnboundQuery], exchange: Exchange) -> DistributedResult:
        """Run the workers' share, and return a query that finishes the work in this process.

        Args:
            filters: By a scan's name, a query of those of its rows that can matter. These queries
                are used only if the whole plan cannot be distributed.
        """
        query, sql = self._query, None
        exchange.job.check_reachable(
            external_paths(s for scan in query.scans for s in scan.selections)
        )
        try:
            sql = self._optimized and self._run_plan(exchange, self._optimized, self._columns)
        except CANNOT_DISTRIBUTE as error:
            self._fallback_reason = str(error)
        if sql is None:
            sql = query.sql
            for scan in query.scans:
                sql = sql.replace(scan.name, f"({self._run_scan(exchange, scan, filters)})")
        elif unused := parameters_in(query.sql):  # the caller will still pass their values
            sql = f"WITH unused AS (SELECT {', '.join(unused)}) {sql}"
        scanned = sum(each.bytes for each in query.scans)
        return DistributedResult(
            sql, self._registrations, describe(exchange.job, scanned, self._fallback_reason)
        )

    def _with_temp_tables_copied(self, temp_tables: Set[str]) -> UnboundQuery:
        """Return the query over registered copies of its temporary tables.

        Only one cursor can read a temporary table, whereas any can read registered data.
        """
        query, copies = self._query, []
        for name in temp_tables and temp_tables & scan_names(query.sql).names:
            self._registrations.append(
                registered := self._cursor.register_query(f"FROM {identifier(TEMP, name)}")
            )
            copies.append(f"{identifier(name)} AS NOT MATERIALIZED (FROM {registered.name})")
        if not copies:
            return query
        return query._replace(sql=f"WITH {', '.join(copies)} FROM {subquery(query.sql)}")

    def _optimize(self, query: UnboundQuery) -> OptimizedPlan:
        """Optimize a query. Any external files that it names are read by the coordinator."""
        calls = [each._replace(input_splits=()) for each in self._exporter.file_calls(query.sql)]
        return self._exporter.optimize(query, calls, self._now)

    def _run_plan(self, exchange: Exchange, optimized: OptimizedPlan, columns: Columns) -> str:
        """Run the plan's stages, and return a local query of the result."""
        fragment = Fragmenter(exchange, optimized.scan).fragment(optimized.plan)
        if exchange.types(fragment) != [type_ for _, type_ in columns]:
            raise UnplannableError("its plan has other types")
        return self._fetch(exchange, fragment, columns)

    def _run_scan(
        self, exchange: Exchange, scan: TableScan, filters: Mapping[str, UnboundQuery]
    ) -> str:
        """Run one scan on the workers, filtered if possible, and return a local query of it."""
        columns, _, fragment = self._exporter.source_of(scan)
        if scan.name in filters:
            with suppress(*CANNOT_DISTRIBUTE):
                return self._run_plan(exchange, self._optimize(filters[scan.name]), columns)
        return self._fetch(exchange, fragment([f"c{at}" for at in range(len(columns))]), columns)

    def _fetch(self, exchange: Exchange, fragment: Fragment, columns: Columns) -> str:
        """Copy the fragment's rows to this process, and return a query of them as these columns."""
        sql, reader = exchange.fetch(fragment, self._cursor)
        self._registrations += reader.scanner.registrations
        pairs = zip(fragment.columns, columns, strict=True)
        items = (f"{own} AS {identifier(name)}" for own, (name, _) in pairs)
        return f"SELECT {', '.join(items)} FROM ({sql})"
