"""Storage plans: what a materialized view keeps in its *backing table*, a hidden table.

    the view's query             what is stored
    a query block that groups    a row for each group, with partial aggregates
    any other query block        its rows, each with the ids of the rows that it was made from
    any other query              its rows, which serve only until a table changes

A query block is a SELECT that only joins, filters and groups. The first two kinds can be maintained
incrementally and, unless they depend on the time zone, can answer other queries. A query block that
allows no incremental plan, such as one with count(DISTINCT x), is stored as the third kind. Partial
aggregates are those that can be combined over groups. For `SELECT k, avg(x) FROM t GROUP BY k`, the
view stores k, count(*), count(x) and sum(x).

A plan is not stored. Each connection works it out from the view's SQL, and uses the stored rows
only if their digest (a hash of the SQL and of the columns that are read and stored) matches.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from skipstone.errors import NotSupportedError
from skipstone.model.schema.definitions import FIRST_HIDDEN_ID, Column, SortColumn, Table, View
from skipstone.model.values.sort_keys import DAY
from skipstone.model.values.types import BIGINT, SqlType
from skipstone.plan.analysis.analyzed_query import AnalyzedQuery, ScanRequest
from skipstone.plan.analysis.query_blocks import (
    AVG,
    COUNT,
    COUNT_STAR,
    DISTINCT,
    SUM,
    QueryBlock,
    aggregate,
    aggregates_in,
    is_aggregate,
)
from skipstone.plan.analysis.windows import has_window
from skipstone.plan.expr.constants import Bindings, ConstantExpr
from skipstone.plan.expr.expressions import (
    Expr,
    FunctionExpr,
    call,
    cast,
    reads_clock,
    subexpressions,
)
from skipstone.plan.expr.predicates import predicate_of
from skipstone.plan.matviews.canonical_form import (
    Canonicalizer,
    EquivalenceClasses,
    equal_means_identical,
    equated_columns,
    equivalence_classes,
    readable,
    type_of,
)
from skipstone.plan.matviews.digest import view_digest
from skipstone.plan.matviews.implication import Box, RangeDnf
from skipstone.plan.matviews.time_grains import BUCKETED_TYPES, Grain, as_bucket_call
from skipstone.plan.pruning.prunable_fields import Evaluator
from skipstone.sql.codegen.storage_encoding import check_storable
from skipstone.sql.lexer.time_functions import clock_functions_in

_WHOLE_NUMBER = SqlType("decimal", "DECIMAL(38,0)")  # for sums, since Parquet has no HUGEINT
_MAKES_ZONE = re.compile(r"(?i)timestamptz|timetz|time\s*zone|to_timestamp|extract_timestamp|%z")


class PartialAggregate(NamedTuple):
    """An aggregate that is stored for each group of a view.

    Attributes:
        column: Its column in the backing table.
        type: The type of the aggregate's result, which may differ from the column's.
        counted_in: For sum(x), the column of count(x). When that falls to 0, the sum is NULL.
    """

    expr: FunctionExpr
    column: Column
    type: SqlType
    counted_in: Column | None = None

    @property
    def can_subtract(self) -> bool:
        """Whether a deleted row can be subtracted exactly. Not from min, max or a float sum."""
        return self.expr.name == COUNT or (self.expr.name == SUM and self.type.id != "double")


class ViewFilter(NamedTuple):
    """One conjunct of a view's filter, other than a join that makes two columns identical.

    Attributes:
        text: Its SQL, for people to read.
        passing: Boxes (ranges of values, as in `implication.py`) that hold every row on which it is
            true.
        failing: Boxes that hold every row on which it is false or NULL.
    """

    text: str
    canonical_text: str
    passing: list[Box]
    failing: list[Box]


@dataclass(eq=False)
class ViewStoragePlan:
    """What one materialized view stores, and what matching needs to know about that.

    `columns_by_expr`, `partials_by_expr` and `buckets` are keyed by the canonical text of an
    expression.

    Attributes:
        query: The analysed query that computes the view from its tables.
        backing_table: The table that has its rows, or None if they cannot be stored.
        remark: With no backing table, why there is none. Otherwise, if it is not empty, why no
            other query is rewritten to use the view.
        depends_on_zone: Whether its rows may depend on the time zone.
        query_block: The view's query, if the view can be maintained incrementally.
        stored_exprs: The group keys, or the select items if it does not group, each with its column
            in the backing table.
        classes: The columns that the view's joins make equal.
        columns_by_expr: The columns of `stored_exprs`.
        partials_by_expr: The stored aggregates.
        buckets: For a time of which buckets are stored: each bucket's grain, and its start as an
            expression of the backing table.
    """

    view: View
    query: AnalyzedQuery
    backing_table: Table | None = None
    remark: str = ""
    depends_on_zone: bool = False
    query_block: QueryBlock | None = None
    stored_exprs: Sequence[tuple[Expr, Column]] = ()
    classes: EquivalenceClasses = field(default_factory=dict)
    columns_by_expr: dict[str, Column] = field(default_factory=dict)
    partials_by_expr: dict[str, PartialAggregate] = field(default_factory=dict)
    buckets: dict[str, list[tuple[Grain, Expr]]] = field(default_factory=dict)
    filters: Sequence[ViewFilter] = ()

    @cached_property
    def tables(self) -> list[Table]:
        return list({request.table.id: request.table for request in self.query.requests}.values())

    @cached_property
    def requests(self) -> dict[str, ScanRequest]:
        """What `query_block` needs from the scan of each of its tables, by occurrence."""
        query, block = self.query, self.query_block
        assert block is not None
        return {
            name: replace(
                query.requests[query.request_numbers[each]], columns=block.columns_of(name)
            )
            for name, each in block.occurrences.items()
        }

    @property
    def partials(self) -> Sequence[PartialAggregate]:
        return list(self.partials_by_expr.values())

    @property
    def id_columns(self) -> Sequence[Column]:
        """The hidden columns of source row ids: one for each table, if the view does not group."""
        return [
            c
            for c in (self.backing_table.columns if self.backing_table else ())
            if c.id >= FIRST_HIDDEN_ID
        ]


class _NotIncrementalError(Exception):
    """The view cannot be maintained incrementally. The message says why."""


class ViewStoragePlanner:
    """Works out the `ViewStoragePlan` of one view.

    Args:
        query: The analysis of a query that reads the whole view, with the view expanded.
        columns: The names and types of the view's columns.
    """

    def __init__(
        self,
        view: View,
        query: AnalyzedQuery,
        columns: Sequence[tuple[str, SqlType]],
        bindings: Bindings,
        evaluator: Evaluator,
    ) -> None:
        self._view = view
        self._query = query
        self._columns = [Column(n, name, f"c{n}", t) for n, (name, t) in enumerate(columns, 1)]
        self._bindings = bindings
        self._evaluator = evaluator
        keys = view.materialization.cluster_by if view.materialization else ()
        self._cluster_by = [key for key in keys if key.column_id <= len(columns)]

    def plan(self) -> ViewStoragePlan:
        """Return an incremental plan if the view allows one, or else a plan for full refreshes."""
        view, query_blocks = self._view, self._query.query_blocks
        found = query_blocks.found if query_blocks else ()
        query_block = next((each for each in found if each.view_id == view.id), None)
        try:
            if query_block is None:
                why = query_blocks.obstacles.get(view.id) if query_blocks else None
                raise _NotIncrementalError(f"its query {why or 'is not one SELECT'}")
            if query_block.group_sets or has_window(query_block.results):
                raise _NotIncrementalError("its query has a window or several grouping sets")
            if query_block.subqueries:
                raise _NotIncrementalError("its query has a subquery")
            if not self._evaluator.expr_settings.binary_text:
                raise _NotIncrementalError("a default collation is set")
            return self._plan_incremental(query_block)
        except (_NotIncrementalError, NotSupportedError) as why:
            return self._plan_full_refresh(str(why))

    def _plan_full_refresh(self, why: str) -> ViewStoragePlan:
        try:
            backing_table = self._backing_table(self._columns, self._cluster_by)
        except NotSupportedError as error:
            return ViewStoragePlan(self._view, self._query, remark=str(error).removesuffix("."))
        # Only in a query block are the expressions understood well enough to rule the zone out.
        return ViewStoragePlan(self._view, self._query, backing_table, why, depends_on_zone=True)

    def _plan_incremental(self, query_block: QueryBlock) -> ViewStoragePlan:
        plan = ViewStoragePlan(
            self._view,
            self._query,
            query_block=query_block,
            classes=equivalence_classes(query_block.conditions),
        )
        canonical = Canonicalizer(self._bindings, plan.classes)
        if query_block.group_keys is None:
            self._store_rows(plan, query_block)
        else:
            self._store_groups(plan, query_block, canonical)
        plan.columns_by_expr = {canonical(expr): column for expr, column in plan.stored_exprs}
        for time, grain, start in self._buckets(plan.stored_exprs):
            plan.buckets.setdefault(canonical(time), []).append((grain, start))
        boxes = RangeDnf(canonical, self._bindings, self._evaluator)
        plan.filters = [
            ViewFilter(
                readable(each, self._bindings),
                canonical(each),
                boxes.passing(predicate),
                boxes.failing(predicate),
            )
            for each in query_block.conditions
            for predicate in [predicate_of(each)]
            if not equated_columns(each)
        ]
        exprs = (
            *query_block.results,
            *query_block.conditions,
            *(expr for expr, _ in plan.stored_exprs),
        )
        plan.depends_on_zone = any(map(self._depends_on_zone, exprs))
        plan.remark = "it depends on the time zone" if plan.depends_on_zone else ""
        return plan

    def _store_rows(self, plan: ViewStoragePlan, query_block: QueryBlock) -> None:
        """Plan the backing table of a view that does not group: its columns, and source row ids."""
        if not query_block.passes_rows:
            raise _NotIncrementalError("it has ORDER BY or LIMIT, and does not group")
        ids = range(FIRST_HIDDEN_ID, FIRST_HIDDEN_ID + len(query_block.tables))
        hidden = [Column(id_, f"skipstone source {id_}", f"c{id_}", BIGINT) for id_ in ids]
        plan.stored_exprs = list(zip(query_block.items, self._columns, strict=True))
        plan.backing_table = self._backing_table([*self._columns, *hidden], self._cluster_by)

    def _store_groups(
        self, plan: ViewStoragePlan, query_block: QueryBlock, canonical: Canonicalizer
    ) -> None:
        """Plan the backing table of a view that groups: group keys, then partial aggregates."""
        columns: list[Column] = []

        def column(type_: SqlType) -> Column:
            number = len(columns) + 1
            columns.append(Column(number, f"c{number}", f"c{number}", type_))
            return columns[-1]

        keys = {canonical(key): key for key in query_block.group_keys or ()}
        stored_exprs = [(key, column(self._type(key))) for key in keys.values()]
        for key, key_type in [(key, stored.type) for key, stored in stored_exprs]:
            if any(part.id in ("variant", "geometry", "union") for part in key_type.walk()):
                raise _NotIncrementalError(f"it groups by a value of type {key_type.text}")
            # Equal values that differ, such as 0.0 and -0.0, are kept in separate groups by text.
            if not equal_means_identical(key_type):
                text = call("encode", [cast(key, "VARCHAR")])
                stored_exprs.append((text, column(self._type(text))))
        partials = plan.partials_by_expr
        needed = {canonical(each): each for each in _partials_for(query_block)}
        for canonical_text, expr in needed.items():
            stored = type_ = self._type(expr)
            if expr.name == SUM and type_.id not in ("hugeint", "decimal", "double"):
                raise _NotIncrementalError(f"it sums values of type {type_.text}")
            if type_.id == "hugeint" and self._type(expr.arguments[0]) != type_:
                stored = _WHOLE_NUMBER
            counted_in = None
            if expr.name == SUM:
                counted_in = partials[canonical(aggregate(COUNT, expr.arguments[0]))].column
            partials[canonical_text] = PartialAggregate(expr, column(stored), type_, counted_in)
        by_key = {canonical(key): own for key, own in stored_exprs}
        wanted = [
            (by_key.get(canonical(query_block.items[k.column_id - 1])), k) for k in self._cluster_by
        ]
        order = [replace(key, column_id=own.id) for own, key in wanted if own]
        if len(order) < len(wanted):
            raise _NotIncrementalError("it is clustered by a column that it does not group by")
        plan.stored_exprs = stored_exprs
        first = [SortColumn(own.id) for _, own in stored_exprs if own.can_be_key][:1]
        plan.backing_table = self._backing_table(columns, order or first)

    def _buckets(
        self, stored_exprs: Sequence[tuple[Expr, Column]]
    ) -> Iterator[tuple[Expr, Grain, Expr]]:
        """Yield (time, grain, start) for each stored expression that starts a time's bucket.

        `start` reads the stored column, in the type of the time.
        """
        for expr, column in stored_exprs:
            if isinstance(expr, FunctionExpr) and (found := as_bucket_call(expr, self._bindings)):
                type_ = self._type(time := expr.arguments[found.position])
                # A bucket that starts within a day would lose its start in the cast back to DATE.
                is_cut = type_.id == "date" and found.grain.width % DAY
                if found.is_start and type_.id in BUCKETED_TYPES and not is_cut:
                    start = column if column.type == type_ else cast(column, type_.text)
                    yield time, found.grain, start

    def _depends_on_zone(self, expr: Expr) -> bool:
        """Whether a time with a zone may go into or come out of a function in the expression.

        The parts of a constant have no known types, so a constant is judged by its text.
        """
        calls = [part for part in subexpressions(expr) if isinstance(part, FunctionExpr)]
        constants = (
            part
            for part in subexpressions(expr)
            if isinstance(part, ConstantExpr) and not part.atom
        )
        if any(_MAKES_ZONE.search(self._bindings.sql(each.parts)) for each in constants):
            return True
        return any(
            _may_have_zone(self._type(each))
            for call_ in calls
            if not (is_aggregate(call_) or equated_columns(call_) or call_.name.endswith("NULL"))
            for each in (call_, *call_.arguments)
            if not isinstance(each, ConstantExpr)
        )

    def _type(self, expr: Expr) -> SqlType:
        if reads_clock(expr) or (found := type_of(expr, self._bindings, self._evaluator)) is None:
            raise _NotIncrementalError("an expression of it has no type by itself")
        return found

    def _backing_table(self, columns: Sequence[Column], order: Sequence[SortColumn]) -> Table:
        """Return the backing table. Its generation is the digest of what the view means."""
        for column in columns:
            check_storable(column.name, column.type)
        order = [k for k in order if any(c.id == k.column_id and c.can_be_key for c in columns)]
        view, query = self._view, self._query
        read = [(request.table, request.columns) for request in query.requests]
        digest = view_digest([each for each, _ in query.views], read, columns, order)
        return Table(view.id, view.schema, view.name, tuple(columns), digest, 0, tuple(order))


def _partials_for(query_block: QueryBlock) -> Iterator[FunctionExpr]:
    """Yield the aggregates to store. A sum comes after the count that it depends on."""
    yield COUNT_STAR
    for expr in aggregates_in(*query_block.results):
        if expr.name.endswith(DISTINCT):
            raise _NotIncrementalError("it has an aggregate with DISTINCT")
        if expr.name in (SUM, AVG):
            yield from (aggregate(name, expr.arguments[0]) for name in (COUNT, SUM))
        else:
            yield expr


def may_depend_on_zone(query: AnalyzedQuery) -> bool:
    """Whether the query may depend on the time zone, judged by view texts and column types."""
    texts = [view.sql for view, _ in query.views]
    return any(_MAKES_ZONE.search(text) or clock_functions_in(text) for text in texts) or any(
        _may_have_zone(column.type) for request in query.requests for column in request.columns
    )


def _may_have_zone(type_: SqlType) -> bool:
    return "TIME ZONE" in type_.text or "TIMESTAMPTZ" in type_.text or type_.id == "variant"
