"""Answers a query: split if it can be, or else on the coordinator over the workers' scans."""

from __future__ import annotations

from collections.abc import Mapping, Set
from contextlib import suppress

from skipstone.cluster.plan.operators import keeps_every_row
from skipstone.cluster.query.fragmenter import Fragmenter
from skipstone.cluster.query.optimizer import CANNOT_SPLIT, OptimizedPlan, PlanExporter
from skipstone.cluster.scheduling.exchange import Exchange
from skipstone.cluster.scheduling.job import describe
from skipstone.cluster.tasks.fragments import Fragment
from skipstone.cluster.tasks.task_inputs import foreign_paths
from skipstone.common.identifiers import TEMP
from skipstone.engine.cursor import Columns, EngineCursor, RegisteredData
from skipstone.engine.frozen_time import time_on
from skipstone.plan.expr.duckdb_ast import UnplannableError
from skipstone.sql.lexer.name_scan import words_in
from skipstone.sql.lexer.parameters import parameters_in
from skipstone.sql.quoting import identifier, subquery
from skipstone.table.executor import DistributedResult, TableScan, UnboundQuery


class DistributedQuery:
    """Making it raises what is wrong with the query. `temporaries` are the link's own tables."""

    def __init__(
        self,
        planning: PlanExporter,
        cursor: EngineCursor,
        query: UnboundQuery,
        temporaries: Set[str],
    ) -> None:
        self._planning, self._cursor, self._query, self._now = (
            planning,
            cursor,
            query,
            time_on(cursor),
        )
        self._registrations: list[RegisteredData] = []
        self._columns = cursor.columns(planning.over_placeholders(query), query.params) or []
        self._outline: OptimizedPlan | None = None
        self._unsplit = ""
        try:
            self._outline = self._outlined(self._with_copies(temporaries))
        except CANNOT_SPLIT as error:
            self._unsplit = str(error)

    @property
    def only_copies(self) -> bool:
        """Whether the coordinator would get every row."""
        return self._outline is not None and keeps_every_row(self._outline.plan)

    def answer(self, filters: Mapping[str, UnboundQuery], exchange: Exchange) -> DistributedResult:
        query, sql = self._query, None
        exchange.job.check_reach(foreign_paths(s for scan in query.scans for s in scan.selections))
        try:
            sql = self._outline and self._split(exchange, self._outline, self._columns)
        except CANNOT_SPLIT as error:
            self._unsplit = str(error)
        if sql is None:
            sql = query.sql
            for scan in query.scans:
                sql = sql.replace(scan.name, f"({self._scanned(exchange, scan, filters)})")
        elif unused := parameters_in(query.sql):
            sql = f"WITH unused AS (SELECT {', '.join(unused)}) {sql}"
        scanned = sum(each.bytes for each in query.scans)
        return DistributedResult(
            sql, self._registrations, describe(exchange.job, scanned, self._unsplit)
        )

    def _with_copies(self, temporaries: Set[str]) -> UnboundQuery:
        """Only one cursor can read a temporary table, but any can read a loan."""
        query, copies = self._query, []
        for name in temporaries and temporaries & words_in(query.sql).names:
            self._registrations.append(
                registered := self._cursor.keep(f"FROM {identifier(TEMP, name)}")
            )
            copies.append(f"{identifier(name)} AS NOT MATERIALIZED (FROM {registered.name})")
        if not copies:
            return query
        return query._replace(sql=f"WITH {', '.join(copies)} FROM {subquery(query.sql)}")

    def _outlined(self, query: UnboundQuery) -> OptimizedPlan:
        calls = [each._replace(portions=()) for each in self._planning.file_calls(query.sql)]
        return self._planning.outline(query, calls, self._now)

    def _split(self, exchange: Exchange, outline: OptimizedPlan, columns: Columns) -> str:
        fragment = Fragmenter(exchange, outline.scan).fragment(outline.plan)
        if exchange.types(fragment) != [type_ for _, type_ in columns]:
            raise UnplannableError("its plan has other types")
        return self._fetched(exchange, fragment, columns)

    def _scanned(
        self, exchange: Exchange, scan: TableScan, filters: Mapping[str, UnboundQuery]
    ) -> str:
        columns, _, fragment = self._planning.source_of(scan)
        if scan.name in filters:
            with suppress(*CANNOT_SPLIT):
                return self._split(exchange, self._outlined(filters[scan.name]), columns)
        return self._fetched(exchange, fragment([f"c{at}" for at in range(len(columns))]), columns)

    def _fetched(self, exchange: Exchange, fragment: Fragment, columns: Columns) -> str:
        sql, reading = exchange.fetch(fragment, self._cursor)
        self._registrations += reading.scanner.registrations
        pairs = zip(fragment.columns, columns, strict=True)
        items = (f"{own} AS {identifier(name)}" for own, (name, _) in pairs)
        return f"SELECT {', '.join(items)} FROM ({sql})"
