"""Answers a query: split if it can be, or else on the coordinator over the workers' scans."""

from __future__ import annotations

from collections.abc import Mapping, Set

from skipstone.cluster.exchange import Exchange
from skipstone.cluster.flows import Flow
from skipstone.cluster.planning import Planning
from skipstone.cluster.report import describe
from skipstone.cluster.splitter import Splitter
from skipstone.engine.link import Columns, Link, Loan
from skipstone.errors import InternalError, NotSupportedError, ProgrammingError
from skipstone.model.names import TEMP
from skipstone.plan.tree import UnclearError
from skipstone.sql.parameters import parameters_in
from skipstone.sql.quoting import identifier, subquery
from skipstone.sql.words import words_in
from skipstone.table.executor import Answer, TableScan, Template

CANNOT_SPLIT = (UnclearError, ProgrammingError, NotSupportedError, InternalError)
"""The query has been bound as it is written, so none of these is its own fault."""


class Answering:
    """`now` is the time that the query sees."""

    def __init__(self, exchange: Exchange, planning: Planning, link: Link, now: int) -> None:
        self._exchange, self._planning, self._link, self._now = exchange, planning, link, now
        self._loans: list[Loan] = []

    def answer(
        self,
        query: Template,
        columns: Columns | None,
        filters: Mapping[str, Template],
        temporaries: Set[str],
    ) -> Answer:
        """`temporaries` are the connection's own tables and frames."""
        unsplit = ""
        try:
            if columns is None:
                raise UnclearError("its columns depend on the data")
            sql = self._split(self._with_copies(query, temporaries), columns)
            if unused := parameters_in(query.sql):
                sql = f"WITH unused AS (SELECT {', '.join(unused)}) {sql}"
        except CANNOT_SPLIT as error:
            sql, unsplit = query.sql, str(error).partition("\n")[0]
            for scan in query.scans:
                sql = sql.replace(scan.name, f"({self._scanned(scan, filters.get(scan.name))})")
        scanned = sum(each.bytes for each in query.scans)
        return Answer(sql, self._loans, describe(self._exchange.job, scanned, unsplit))

    def _with_copies(self, query: Template, temporaries: Set[str]) -> Template:
        """Only one cursor can read a temporary table, but any can read a loan."""
        copies = []
        for name in temporaries & words_in(query.sql).names if temporaries else ():
            self._loans.append(loan := self._link.keep(f"FROM {identifier(TEMP, name)}"))
            copies.append(f"{identifier(name)} AS NOT MATERIALIZED (FROM {loan.name})")
        return (
            query._replace(sql=f"WITH {', '.join(copies)} FROM {subquery(query.sql)}")
            if copies
            else query
        )

    def _split(self, query: Template, columns: Columns) -> str:
        calls = [each._replace(portions=()) for each in self._planning.file_calls(query.sql)]
        outline = self._planning.outline(query, calls, self._now)
        flow = Splitter(self._exchange, outline.scan).flow(outline.plan)
        if self._exchange.types(flow) != [type_ for _, type_ in columns]:
            raise UnclearError("its plan has other types")
        return self._fetched(flow, columns)

    def _scanned(self, scan: TableScan, filtered: Template | None) -> str:
        source = self._planning.source_of(scan)
        if filtered:
            try:
                return self._split(filtered, source.columns)
            except CANNOT_SPLIT:
                pass
        return self._fetched(
            source.flow([f"c{at}" for at in range(len(source.columns))]), source.columns
        )

    def _fetched(self, flow: Flow, columns: Columns) -> str:
        sql, reading = self._exchange.fetch(flow, self._link)
        self._loans += reading.scanner.loans
        items = (
            f"{own} AS {identifier(name)}"
            for own, (name, _) in zip(flow.columns, columns, strict=True)
        )
        return f"SELECT {', '.join(items)} FROM ({sql})"
