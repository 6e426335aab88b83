"""How one table reference is read. It starts from the reference's filter, and can then narrow."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from skipstone.engine.cursor import EngineCursor
from skipstone.model.schema.definitions import Column, IndexTable
from skipstone.model.state.snapshot import Snapshot
from skipstone.plan.access_path import AccessPath, UseIndexes, access_path
from skipstone.plan.analysis.plan_cache import ScanRequest
from skipstone.plan.expr.constants import Bindings
from skipstone.plan.expr.expressions import Expr, by_name, pieces_of
from skipstone.plan.expr.predicates import expr_of
from skipstone.plan.pruning.predicate_binding import Binder
from skipstone.plan.pruning.prunable_fields import Evaluator, Params
from skipstone.plan.pruning.pruning_predicates import PruningCondition, all_of
from skipstone.plan.pruning.zone_pruning import RowGroupSelection
from skipstone.read.expression_evaluator import OF_THE_SQL
from skipstone.read.hive_index_tables import index_table_rows
from skipstone.sql.codegen.projection import Projection
from skipstone.table.caches.point_lookup import Lookup
from skipstone.table.executor import TableScan
from skipstone.table.lake import Lake
from skipstone.table.scan.scanner import Scanner

T = TypeVar("T")

ScanPlaceholder = Callable[["ScanPlan", TableScan], str]
"""Gives the query that stands for a scan which others are to run."""


@dataclass
class QueryContext:
    """One run of a query, on `link`."""

    lake: Lake
    snapshot: Snapshot
    mode: UseIndexes
    evaluator: Evaluator
    values: Bindings
    cursor: EngineCursor
    scanner: Scanner

    @staticmethod
    def of_our_own(
        lake: Lake, snapshot: Snapshot, evaluator: Evaluator, cursor: EngineCursor
    ) -> QueryContext:
        """For SQL with no literal that varies."""
        values = Bindings((), None, cursor.evaluate)
        return QueryContext(
            lake, snapshot, UseIndexes.BY_COST, evaluator, values, cursor, Scanner(lake, cursor)
        )

    @property
    def spares_no_cost(self) -> bool:
        return self.mode is UseIndexes.ALWAYS

    def sql(self, expr: Expr, column_sql: Callable[[Column], str] = by_name) -> str:
        return self.values.sql(pieces_of(expr, column_sql))

    def attempt(self, method: Callable[[str, Params], T], query: str) -> T | None:
        """For a first look, with a method of the link. None if its SQL fails.

        A failure ends the link's transaction, if it has one, and so is then raised.
        """
        try:
            return method(query, self.values.params_of(query))
        except OF_THE_SQL:
            if self.cursor.in_transaction:
                raise
            return None


class ScanPlan:
    """`rows` is a query that stands for all the rows, if there is one; `more_rows` add to them.

    `count` takes the place of count(*). `filter` is SQL that the rows can be made to pass.
    """

    def __init__(self, run: QueryContext, use: ScanRequest, is_planned: bool) -> None:
        self.run, self.use = run, use
        self.rows = self.more_rows = self.count = self.filter = ""
        self._is_narrowed = False
        self.access_path = self._access_path(
            self.binder.bind(use.predicate) if is_planned and use.predicate else None
        )

    @cached_property
    def binder(self) -> Binder:
        run, table = self.run, self.use.table
        snapshot = self.use.past or run.snapshot
        indexes = snapshot.definitions.indexes(table)
        return Binder(snapshot.table_data(table).own, indexes, run.values, run.evaluator)

    def restrict(self, condition: PruningCondition | None, note: tuple[str, str]) -> None:
        """By a condition that DuckDB does not see."""
        before, notes = self.access_path.files, self.access_path.notes
        self.access_path, self._is_narrowed = (
            self._access_path(all_of([self.access_path.condition, condition])),
            True,
        )
        self.access_path.notes = [
            *notes,
            (note[0], f"{note[1]}; {self.access_path.files:,} files of {before:,} are left"),
        ]

    def keep_only(self, selections: list[RowGroupSelection], note: tuple[str, str]) -> None:
        self.access_path.chosen.selections, self.access_path.chosen.is_costed = selections, False
        self.access_path.notes.append(note)

    def passing(self, rows: str) -> str:
        """A query of those of the rows that pass the reference's filter."""
        predicate = self.use.predicate
        return f"FROM ({rows}) WHERE {self.run.sql(expr_of(predicate)) if predicate else 'true'}"

    def some_rows(self, selections: Sequence[RowGroupSelection]) -> str:
        return self.run.scanner.scan(
            self.projection, self.access_path.table_data.deleted, selections
        )

    def sql(self, place: ScanPlaceholder | None = None) -> str:
        if isinstance(table := self.use.table, IndexTable):
            return index_table_rows(self.run.lake, self.run.scanner, self.run.snapshot, table)
        rows = self.rows or self._scan(place)
        if self.more_rows:
            rows = f"({rows}) UNION ALL ({self.more_rows})"
        return f"FROM ({rows}) WHERE {self.filter}" if self.filter else rows

    def _access_path(self, condition: PruningCondition | None) -> AccessPath:
        run = self.run
        return access_path(
            self.use, condition, run.snapshot, run.lake.manifest, run.mode, run.lake.summaries
        )

    @property
    def projection(self) -> Projection:
        if self.use.columns:
            return self.use.projection
        # A query needs a column to count rows by, though it reads none.
        return Projection(self.access_path.chosen.layout.columns[:1], self.use.id_names)

    def _scan(self, place: ScanPlaceholder | None) -> str:
        use, chosen, lake = self.use, self.access_path.chosen, self.run.lake
        table_data, condition, projection = (
            self.access_path.table_data,
            self.access_path.condition,
            self.projection,
        )
        selections, lookup = chosen.selections, None
        if table_data.deleted.count and chosen.layout.kind == "sorted" and self._has_rival_runs:
            lookup = Lookup.of(condition, use.table, chosen.layout.key_columns[0])
        if self._is_narrowed or not use.is_plain:
            selections = [each.narrowed() for each in selections]
        blocks = sum(len(each.blocks) for each in selections)
        is_pruned = use.predicate is not None and blocks < chosen.cubes.blocks + chosen.tail.blocks

        if place:
            log = lake.memtables.slices(use.table, table_data.log, condition)
            return place(
                self, TableScan(projection, table_data.deleted, selections, log, is_pruned)
            )

        def scan(by: Scanner) -> str:
            log = lake.memtables.slices(use.table, table_data.log, condition)
            return by.scan(projection, table_data.deleted, selections, log, lookup, is_pruned)

        if condition or self.access_path.notes:
            return scan(self.run.scanner)
        return self.run.scanner.all_rows(projection, table_data, chosen.layout.id, scan)

    @property
    def _has_rival_runs(self) -> bool:
        """Reading a block's keys pays where it may rule out a file, or spare a test for each."""
        deleted, selections = (
            self.access_path.table_data.deleted,
            self.access_path.chosen.selections,
        )
        return bool(self.use.table.key) or sum(deleted.count_in(s.cube) > 0 for s in selections) > 1
