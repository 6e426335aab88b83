"""Gets DuckDB's optimized plan for a query that is to run on workers, without reading any rows.

Each source is replaced by a placeholder that has its types and its estimated number of rows. In the
plan, subqueries have become joins, and the joins are ordered, so Skipstone needs no optimizer of
its own. For each source, this module also makes the fragment that reads it: the SQL, with its input
divided among the workers. A query whose result could depend on where it runs is refused.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import NamedTuple

from skipstone.cluster.plan.operators import Operator, SourceScan
from skipstone.cluster.plan.plan_parser import parse_plan, placeholder
from skipstone.cluster.query.file_splits import FileCall, file_calls
from skipstone.cluster.tasks.fragments import Fragment
from skipstone.cluster.tasks.task_inputs import (
    FileFunctionInput,
    TableInput,
    TaskInput,
    scan_splits,
)
from skipstone.engine.cursor import Columns, EngineCursor, registrations_in
from skipstone.engine.engine import Engine
from skipstone.engine.frozen_time import frozen_clock
from skipstone.errors import AccessError, InternalError, NotSupportedError, ProgrammingError
from skipstone.model.state.deletion_vectors import DeletedRows
from skipstone.plan.expr.duckdb_ast import UnplannableError
from skipstone.sql.codegen.projection import Projection
from skipstone.sql.lexer.name_scan import scan_names
from skipstone.sql.lexer.time_functions import clock_functions
from skipstone.sql.lexer.token_tree import TokenTree
from skipstone.sql.quoting import identifier
from skipstone.table.executor import TableScan, UnboundQuery
from skipstone.table.file_context import FileContext
from skipstone.table.format.read_sql import declared_rows
from skipstone.table.scan.scanner import FileScanner

# statistics_propagation would take a placeholder's row count for exact, and drop a LIMIT above it.
# The others make plans that cannot be exported, or that read a source twice.
_UNWANTED_OPTIMIZERS = (
    "statistics_propagation,in_clause,grouping_sets,compressed_materialization,"
    "late_materialization,partial_aggregate_pushdown"
)
# With these, values that compare equal may differ in their bytes, which breaks hash partitioning.
_UNSPLITTABLE = frozenset({"collate", "variant"})
_HIDDEN_COLUMNS = frozenset({"filename", "file_index", "file_row_number"})
# Functions whose result depends on which DuckDB instance evaluates them.
_ENGINE_DEPENDENT = re.compile(
    r"current_(?!date|time|localtime)|duckdb_|pragma_|(getvariable|stats|txid_current|in_search_path)$"
)
_GUESSED_ROWS = 10_000  # for a source that only the coordinator can read

CANNOT_DISTRIBUTE = (UnplannableError, ProgrammingError, NotSupportedError, InternalError)
"""The errors which, from a query known to be valid, mean only that it cannot be distributed."""


class PlanSource(NamedTuple):
    """A source of rows that a placeholder stands for.

    Attributes:
        rows: The number of rows that DuckDB is told to expect.
        fragment: Makes the fragment that reads the source, under the given column names.
    """

    columns: Columns
    rows: int
    fragment: Callable[[Sequence[str]], Fragment]


class OptimizedPlan(NamedTuple):
    """A query's operators and result columns. The tag of a SourceScan indexes `sources`."""

    plan: Operator
    columns: Columns
    sources: Sequence[PlanSource]

    def scan(self, scan: SourceScan) -> Fragment:
        """Return the fragment that reads a SourceScan's source."""
        return self.sources[int(scan.tag)].fragment(scan.columns)


class PlanExporter:
    """Optimizes queries on a separate DuckDB instance, which can open no file.

    Args:
        engine: The connection's own engine, which is asked about functions and external files.
        statements: SET statements that give the separate instance the connection's settings.
    """

    def __init__(
        self, file_context: FileContext, engine: Engine, statements: Sequence[str]
    ) -> None:
        self.statements = statements
        self._file_context, self._engine = file_context, engine
        self._planner = Engine("", None, 1)
        own = (
            f"SET disabled_optimizers = '{_UNWANTED_OPTIMIZERS}'",
            "SET enable_external_access = false",
        )
        for statement in statements:
            self._planner.apply_setting(statement, statement)
        with self._planner.cursor() as cursor:
            for statement in own:
                cursor.run(statement)
        self.columns_of = lru_cache(256)(self._columns_of)

    @contextmanager
    def cursor(self) -> Iterator[EngineCursor]:
        """Borrow a cursor of the separate instance."""
        with self._planner.cursor() as cursor:
            yield cursor

    def over_placeholders(self, query: UnboundQuery) -> str:
        """Return the query with placeholders for its scans, which binds just as the query does."""
        sql = query.sql
        for scan in query.scans:
            sql = sql.replace(scan.name, f"({_placeholder(0, self.source_of(scan))})")
        return sql

    def file_calls(self, sql: str) -> list[FileCall]:
        """Return the query's calls that read external files."""
        if "read_" not in sql.lower():
            return []
        with self._engine.cursor() as cursor:
            return list(file_calls(cursor, TokenTree.from_text(sql)))

    def optimize(self, query: UnboundQuery, calls: Sequence[FileCall], now: int) -> OptimizedPlan:
        """Return the query's optimized plan, or raise one of CANNOT_DISTRIBUTE.

        Args:
            calls: The query's calls that read external files.
            now: The statement's time, which functions such as `now()` are fixed at.
        """
        sources: list[PlanSource] = []

        def placeholder_for(source: PlanSource) -> str:
            sources.append(source)
            return f"({_placeholder(len(sources) - 1, source)})"

        sql = query.sql
        if calls:
            changes = [(each.text, placeholder_for(self._file_source(each))) for each in calls]
            sql = TokenTree.from_text(sql).replacing(changes)
        words = scan_names(sql)
        if calls and words.names & _HIDDEN_COLUMNS:
            raise UnplannableError("it may use a hidden column of a file")
        is_volatile = self._engine.are_volatile(words.calls) or any(
            map(_ENGINE_DEPENDENT.match, words.names)
        )
        if is_volatile or words.names & _UNSPLITTABLE or not self._engine.expr_settings.binary_text:
            raise UnplannableError("it has a collation, or a function that must run in one place")
        for scan in query.scans:
            sql = sql.replace(scan.name, placeholder_for(self.source_of(scan)))
        for name in registrations_in(sql):
            sql = sql.replace(name, placeholder_for(self._coordinator_source(f"FROM {name}")))
        if any(part.collation for s in sources for _, t in s.columns for part in t.walk()):
            raise UnplannableError("it reads a column that has a collation")
        with self.cursor() as cursor, frozen_clock(cursor, clock_functions(words.names), now):
            try:
                columns = cursor.columns(sql, query.params)
            except AccessError:
                raise UnplannableError("it opens files in a way of its own") from None
            exported = cursor.plan_as_sql(sql, query.params)
        plan = parse_plan(exported, self._engine.is_aggregate)
        if columns is None or len(columns) != len(plan.columns):
            raise UnplannableError("its columns depend on the data")
        return OptimizedPlan(plan, columns, sources)

    def source_of(self, scan: TableScan) -> PlanSource:
        """Return the source for a scan of one of the lake's tables."""

        def fragment(names: Sequence[str]) -> Fragment:
            rows = TableInput.from_scan(scan, [type_ for _, type_ in columns])
            return Fragment.from_splits(rows, names, scan_splits(scan))

        columns = self.columns_of(scan.projection)
        return PlanSource(columns, declared_rows(scan.rows, scan.is_pruned), fragment)

    def _columns_of(self, projection: Projection) -> Columns:
        with self.cursor() as cursor:
            return (
                cursor.columns(
                    FileScanner(self._file_context, cursor).scan(projection, DeletedRows(), [])
                )
                or []
            )

    def _coordinator_source(self, query: str) -> PlanSource:
        """Return the source for a query that only the coordinator can run."""
        with self._engine.cursor() as cursor:
            columns = cursor.columns(query) or []
        types = [type_ for _, type_ in columns]
        return PlanSource(
            columns,
            _GUESSED_ROWS,
            lambda names: Fragment.from_shared(TaskInput(types), names, [query], 0),
        )

    def _file_source(self, call: FileCall) -> PlanSource:
        on_coordinator = self._coordinator_source(f"FROM {call.text.text}")
        if not call.input_splits:
            return on_coordinator
        rows = partial(
            FileFunctionInput,
            [type_ for _, type_ in on_coordinator.columns],
            call.function,
            call.options,
        )
        count = sum(each.rows for each in call.input_splits)
        return PlanSource(
            on_coordinator.columns,
            count,
            lambda names: Fragment.from_splits(rows(), names, call.input_splits),
        )


def _placeholder(tag: int, source: PlanSource) -> str:
    columns = [(identifier(name), type_.text) for name, type_ in source.columns]
    return placeholder(str(tag), columns, source.rows)
