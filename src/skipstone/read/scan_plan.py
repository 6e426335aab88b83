"""The plan for reading one table reference, and the context of the query that it is part of.

A plan has an *access path*: the chosen layout, and those of its blocks that survive pruning. The
plan's SQL may give rows that fail the reference's filter, which the query around it still applies.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import pyarrow as pa

from skipstone.engine.cursor import EngineCursor, RegisteredData
from skipstone.model.schema.definitions import Column, IndexTable
from skipstone.model.state.snapshot import Snapshot, TableData
from skipstone.plan.access_path import AccessPath, LayoutOption, UseIndexes, choose_access_path
from skipstone.plan.analysis.analyzed_query import ScanRequest
from skipstone.plan.expr.constants import Bindings
from skipstone.plan.expr.expressions import Expr, sql_by_name, sql_parts
from skipstone.plan.expr.predicates import expr_of
from skipstone.plan.pruning.predicate_binding import PredicateBinder
from skipstone.plan.pruning.prunable_fields import Evaluator, Params
from skipstone.plan.pruning.pruning_predicates import PruningCondition, all_of
from skipstone.plan.pruning.zone_pruning import RowGroupSelection
from skipstone.read.expression_evaluator import SQL_ERRORS
from skipstone.read.hive_index_tables import index_table_rows
from skipstone.sql.codegen.projection import Projection
from skipstone.sql.quoting import identifier
from skipstone.table.caches.point_lookup import Lookup
from skipstone.table.executor import TableScan
from skipstone.table.lake import Lake
from skipstone.table.scan.scanner import Scanner
from skipstone.table.scan.small_tables import kept_rows
from skipstone.table.scan_cache.cache_file import column_keys

T = TypeVar("T")

ScanPlaceholder = Callable[["ScanPlan", TableScan], str]
"""Returns the SQL that stands in for a scan which workers are to run."""


@dataclass
class QueryContext:
    """All that planning needs for one run of a query. The planned SQL must run on `cursor`.

    If it `finds_rows`, a scan of a few rows may read them from decoded blocks. If it
    `keeps_small_tables`, those may be read from DuckDB's memory.
    """

    lake: Lake
    snapshot: Snapshot
    use_indexes: UseIndexes
    evaluator: Evaluator
    values: Bindings
    cursor: EngineCursor
    scanner: Scanner
    finds_rows: bool = False
    keeps_small_tables: bool = False

    @staticmethod
    def for_internal_query(
        lake: Lake, snapshot: Snapshot, evaluator: Evaluator, cursor: EngineCursor
    ) -> QueryContext:
        """Return a context for internal SQL, which has no parameters and no literals that vary."""
        values = Bindings((), None, cursor.evaluate)
        return QueryContext(
            lake, snapshot, UseIndexes.BY_COST, evaluator, values, cursor, Scanner(lake, cursor)
        )

    @property
    def ignores_cost(self) -> bool:
        """Whether every optimization is to be tried, even where it is not expected to pay."""
        return self.use_indexes is UseIndexes.ALWAYS

    def sql(self, expr: Expr, column_sql: Callable[[Column], str] = sql_by_name) -> str:
        """Return the SQL of an expression, with this run's literals."""
        return self.values.sql(sql_parts(expr, column_sql))

    def try_probe(self, method: Callable[[str, Params], T], query: str) -> T | None:
        """Run a query for planning, with a method of the cursor. Return None if its SQL fails.

        Inside a DuckDB transaction the error is raised instead, since it has aborted that.
        """
        try:
            return method(query, self.values.params_of(query))
        except SQL_ERRORS:
            if self.cursor.in_transaction:
                raise
            return None


class ScanPlan:
    """How one table reference is read.

    It starts as the cheapest access path for the reference's own filter, or as a full scan unless
    `is_planned`. Dynamic pruning and view rewriting then refine it, and `sql` gives the result.

    Attributes:
        replacement_sql: A query to read in place of the scan, or "".
        extra_rows_sql: A query of further rows to add, or "".
        count_sql: An expression to take the place of count(*), or "".
        filter_sql: A further condition that all the rows which matter pass, or "".
    """

    def __init__(self, context: QueryContext, request: ScanRequest, is_planned: bool) -> None:
        self.context, self.request = context, request
        self.replacement_sql = self.extra_rows_sql = self.count_sql = self.filter_sql = ""
        self._is_narrowed = False
        self._found: tuple[AccessPath, pa.Table | None] | None = None
        self.access_path = self._access_path(
            self.binder.bind(request.predicate) if is_planned and request.predicate else None
        )

    @cached_property
    def binder(self) -> PredicateBinder:
        """The binder that turns predicates on this table into pruning conditions."""
        context, table = self.context, self.request.table
        snapshot = self.request.past_snapshot or context.snapshot
        indexes = snapshot.definitions.indexes(table)
        return PredicateBinder(
            snapshot.table_data(table).own_cubes, indexes, context.values, context.evaluator
        )

    def restrict(self, condition: PruningCondition | None, note: tuple[str, str]) -> None:
        """Choose the access path again, under one more condition, which DuckDB does not see.

        `note` is a label and a text for EXPLAIN.
        """
        before, notes = self.access_path.files, self.access_path.notes
        self.access_path = self._access_path(all_of([self.access_path.condition, condition]))
        self._is_narrowed = True
        self.access_path.notes = [
            *notes,
            (note[0], f"{note[1]}; {self.access_path.files:,} files of {before:,} are left"),
        ]

    def keep_only(self, selections: list[RowGroupSelection], note: tuple[str, str]) -> None:
        """Read only these blocks. `note` is a label and a text for EXPLAIN."""
        self.access_path.chosen.selections, self.access_path.chosen.is_costed = selections, False
        self.access_path.notes.append(note)

    def filtered(self, rows: str) -> str:
        """Return the query `rows` with the reference's own filter applied."""
        predicate = self.request.predicate
        return (
            f"FROM ({rows}) WHERE {self.context.sql(expr_of(predicate)) if predicate else 'true'}"
        )

    def scan_of(self, selections: Sequence[RowGroupSelection]) -> str:
        """Return a query of the live rows in just these blocks."""
        return self.context.scanner.scan(
            self.projection, self.access_path.table_data.deleted, selections
        )

    def sql(self, placeholder: ScanPlaceholder | None = None) -> str:
        """Return the query that takes the place of the table reference."""
        if isinstance(table := self.request.table, IndexTable):
            return index_table_rows(
                self.context.lake, self.context.scanner, self.context.snapshot, table
            )
        rows = self.replacement_sql or self._scan(placeholder)
        if self.extra_rows_sql:
            rows = f"({rows}) UNION ALL ({self.extra_rows_sql})"
        return f"FROM ({rows}) WHERE {self.filter_sql}" if self.filter_sql else rows

    def as_cached_table(self, sql: str) -> str | None:
        """Return the name of a table of the scan cache that can stand for `sql`, if there is one.

        That table has further columns. A query that has no `*` cannot see them, as long as they
        are helpers, or the table's own under their present names: it requests any that it names.
        """
        cache, request = self.context.scanner.cache_reader, self.request
        if not (cache and cache.scans) or len(request.columns) == len(request.table.columns):
            return None
        scan, names = cache.scans[-1], (identifier(each.name) for each in self.projection.columns)
        if sql != f"SELECT {', '.join(names)} FROM {scan.table}":
            return None
        unrenamed = (each for each in request.table.columns if each.name == each.stored_name)
        return scan.table if scan.file.contents.columns <= column_keys(unrenamed) else None

    def found_rows(self) -> pa.Table | None:
        """Return the scan's rows as `Scanner.in_memory` takes them, if they are few and at hand."""
        context, request, path = self.context, self.request, self.access_path
        layout = path.chosen.layout
        if not (
            context.finds_rows
            and path.condition
            and layout.kind == "sorted"
            and layout.keys[0].column_id in path.condition.column_ids
            and not (request.pushdown or request.past_snapshot or request.table.external)
            and context.lake.shared.expects_lookups()
        ):
            return None
        if self._found is None or self._found[0] is not path:
            from skipstone.read.direct.scans import rows_of_scan

            columns = self.projection.columns
            self._found = path, rows_of_scan(context.lake, context.cursor, path, columns)
        return self._found[1]

    def _kept_rows(self) -> RegisteredData | None:
        """Return all the rows of a small table, if they are in DuckDB's memory."""
        context, request, path = self.context, self.request, self.access_path
        # With a pushdown, the selected blocks may be all that the query must see.
        is_plain = not (request.pushdown or request.keeps_order or request.id_names)
        is_own = not (request.past_snapshot or request.table.external or path.chosen.layout.is_copy)
        if not (context.keeps_small_tables and is_plain and is_own) or context.lake.damage:
            return None
        if sum(len(each.blocks) for each in path.chosen.selections) < path.chosen.cubes.blocks:
            return None  # or a cast could fail on a row that earlier runs have skipped
        columns = self.projection.columns
        return kept_rows(context.lake, context.cursor, request.table, path.table_data, columns)

    def _access_path(self, condition: PruningCondition | None) -> AccessPath:
        context = self.context
        return choose_access_path(
            self.request,
            condition,
            context.snapshot,
            context.lake.manifest,
            context.use_indexes,
            context.lake.summary_reader,
            context.lake.damage,
            self._is_cached if context.scanner.cache_reader else None,
        )

    @property
    def is_cached(self) -> bool:
        """Whether most of the rows would come from the scan cache."""
        return self._is_cached(self.access_path.chosen, self.access_path.table_data)

    def _is_cached(self, option: LayoutOption, table_data: TableData) -> bool:
        cache = self.context.scanner.cache_reader
        if not (cache and cache.has_layout(option.layout.id)):
            return False
        return cache.has(self.request.projection, table_data.deleted, option.selections)

    @property
    def projection(self) -> Projection:
        if self.request.columns:
            return self.request.projection
        # A query needs a column to count rows by, though it reads none.
        return Projection(self.access_path.chosen.layout.columns[:1], self.request.id_names)

    def _scan(self, placeholder: ScanPlaceholder | None) -> str:
        request, chosen, lake = self.request, self.access_path.chosen, self.context.lake
        table_data = self.access_path.table_data
        condition = self.access_path.condition
        projection = self.projection
        cache = self.context.scanner.cache_reader
        if not placeholder and not self.is_cached and (kept := self._kept_rows()):
            if cache:  # only there does DuckDB have the statistics by which it orders joins
                cache.note_wanted(projection, chosen.selections)
            return f"SELECT {projection.items({}, '')} FROM {self.context.scanner.keep_alive(kept)}"
        if not placeholder and (rows := self.found_rows()) is not None:
            scanner = self.context.scanner
            return scanner.in_memory(projection, rows) if rows.num_rows else self.scan_of([])
        selections, lookup = chosen.selections, None
        if table_data.deleted.count and chosen.layout.kind == "sorted" and self._gains_by_lookup:
            lookup = Lookup.from_condition(condition, request.table, chosen.layout.key_columns[0])
        if self._is_narrowed or not request.compares_bare_columns:
            selections = [each.with_row_ranges() for each in selections]
        blocks = sum(len(each.blocks) for each in selections)
        is_pruned = (
            request.predicate is not None and blocks < chosen.cubes.blocks + chosen.tail.blocks
        )

        if placeholder:
            log = lake.memtables.slices(request.table, table_data.log, condition)
            return placeholder(
                self, TableScan(projection, table_data.deleted, selections, log, is_pruned)
            )

        def scan(scanner: Scanner) -> str:
            log = lake.memtables.slices(request.table, table_data.log, condition)
            filter_ids = None if self.access_path.notes else request.filter_column_ids
            return scanner.scan(
                projection, table_data.deleted, selections, log, lookup, is_pruned, filter_ids
            )

        scanner = self.context.scanner
        if cache:
            if better := self.access_path.best_if_cached:
                cache.note_wanted(projection, better.selections)
            if cache.has_layout(chosen.layout.id):
                earlier, sql = len(cache.scans), scan(scanner)
                self.access_path.cached_rows = sum(each.rows for each in cache.scans[earlier:])
                return sql
        if condition or self.access_path.notes or not table_data.deleted.count:
            return scan(scanner)
        if cache:
            cache.note_wanted(projection, selections)
        return scanner.cached_full_scan(projection, table_data, chosen.layout.id, scan)

    @property
    def _gains_by_lookup(self) -> bool:
        """Whether reading a block's sort keys is likely to pay.

        With a primary key, the lookup may rule out a whole file. If several of the selected
        cubes have deleted rows, it may narrow their files to rows that need no delete filter.
        """
        deleted = self.access_path.table_data.deleted
        selections = self.access_path.chosen.selections
        return (
            bool(self.request.table.primary_key)
            or sum(deleted.count_in(s.cube) > 0 for s in selections) > 1
        )
