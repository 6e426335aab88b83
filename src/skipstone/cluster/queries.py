"""Answers a query: split if it can be, or else on the coordinator over the workers' scans."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from skipstone.cluster.exchange import Exchange
from skipstone.cluster.flows import Flow
from skipstone.cluster.outside import FileCall
from skipstone.cluster.planning import Planning
from skipstone.cluster.report import describe
from skipstone.cluster.splitter import Splitter
from skipstone.engine.link import Columns, Link, Loan
from skipstone.errors import InternalError, NotSupportedError, ProgrammingError
from skipstone.plan.tree import UnclearError
from skipstone.sql.parameters import parameters_in
from skipstone.sql.quoting import identifier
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
        calls: Sequence[FileCall],
        filters: Mapping[str, Template],
    ) -> Answer:
        unsplit = ""
        try:
            if columns is None:
                raise UnclearError("its columns depend on the data")
            sql = self._split(query, columns, calls)
            if unused := parameters_in(query.sql):
                sql = f"WITH unused AS (SELECT {', '.join(unused)}) {sql}"
        except CANNOT_SPLIT as error:
            sql, unsplit = query.sql, str(error).partition("\n")[0]
            for scan in query.scans:
                sql = sql.replace(scan.name, f"({self._scanned(scan, filters.get(scan.name))})")
        scanned = sum(each.bytes for each in query.scans)
        return Answer(sql, self._loans, describe(self._exchange.job, scanned, unsplit))

    def _split(self, query: Template, columns: Columns, calls: Sequence[FileCall]) -> str:
        outline = self._planning.outline(query, calls, self._now)
        flow = Splitter(self._exchange, outline.scan).flow(outline.plan)
        if self._exchange.types(flow) != [type_ for _, type_ in columns]:
            raise UnclearError("its plan has other types")
        return self._fetched(flow, columns)

    def _scanned(self, scan: TableScan, filtered: Template | None) -> str:
        source = self._planning.source_of(scan)
        if filtered:
            try:
                return self._split(filtered, source.columns, ())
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
