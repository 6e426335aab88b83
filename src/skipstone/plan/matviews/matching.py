"""View matching: whether a materialized view can answer a query block, and the rewrite if so.

A query block is a SELECT that only joins, filters and groups. The rewrite reads the view's *backing
table*, the hidden table that has its stored rows. The view's tables must be among the query
block's, its joins among the query block's joins, and its filter implied by the query block's.
Everything else must be computable from what the view stores, or from the query block's other
tables.

    view      SELECT shop, day, sum(x) FROM t WHERE x > 0 GROUP BY shop, day
    query     SELECT shop, sum(x) FROM t WHERE x > 0 AND day = $1 GROUP BY shop
    rewrite   SELECT shop, sum(<stored sum>) FROM <view> WHERE day = $1 GROUP BY shop
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from skipstone.common.identifiers import fold_case
from skipstone.model.schema.definitions import Table
from skipstone.plan.analysis.analyzed_query import ScanRequest
from skipstone.plan.analysis.opaque_operands import is_opaque
from skipstone.plan.analysis.query_blocks import QueryBlock, TableColumn, is_aggregate
from skipstone.plan.analysis.table_refs import TableRef
from skipstone.plan.expr.constants import Bindings, ConstantExpr, params_cache_key
from skipstone.plan.expr.expressions import Expr, FunctionExpr, columns_in, replaced
from skipstone.plan.expr.predicates import Comparison, combine_predicates, predicate_of, project
from skipstone.plan.matviews.canonical_form import (
    Canonicalizer,
    EquivalenceClasses,
    equated_columns,
    equivalence_classes,
    readable,
    type_of,
)
from skipstone.plan.matviews.implication import Box, RangeDnf, intersection, overlap
from skipstone.plan.matviews.rollups import MismatchError, Rollups
from skipstone.plan.matviews.storage_plan import ViewStoragePlan
from skipstone.plan.matviews.time_grains import Grain, as_bucket_call
from skipstone.plan.pruning.prunable_fields import Evaluator


class StructuralMatch(NamedTuple):
    """The part of a match that does not depend on the values in the filter, and so is cached.

    Attributes:
        query_block: The query block over the backing table, without its conditions.
        needs_extremes: Whether it reads a partial aggregate that cannot be subtracted from: a min,
            a max or a sum of floats.
        keeps_groups: Whether each of its groups is exactly one of the view's, and all its
            aggregates are made of stored ones.
    """

    query_block: QueryBlock
    needs_extremes: bool
    keeps_groups: bool


class ViewMatch(NamedTuple):
    """A query block, rewritten to read a view's backing table.

    Attributes:
        conditions: The query block's conditions that the view has not already applied.
        hints: Conditions from the queries around it. They may be used for pruning, but need not be.
    """

    storage_plan: ViewStoragePlan
    structure: StructuralMatch
    conditions: list[Expr]
    hints: list[Expr]

    def split(self, query_block: QueryBlock) -> tuple[list[TableRef], dict[str, TableRef]]:
        """Return the table references that the view stands in for, and the others by occurrence."""
        own, occurrences = self.storage_plan.requests, query_block.occurrences
        others = {name: each for name, each in occurrences.items() if name not in own}
        return [occurrences[name] for name in own], others

    def scan_request(self, backing_table: Table) -> ScanRequest:
        """Return what the rewritten query block needs from the scan of the backing table."""

        def stored_subject(comparison: Comparison) -> Expr:
            is_others = any(
                isinstance(each, TableColumn) for each in columns_in(comparison.subject)
            )
            return None if is_others or is_opaque(comparison.subject) else comparison.subject

        predicates = filter(None, map(predicate_of, (*self.conditions, *self.hints)))
        predicate = combine_predicates(
            False, [project(each, stored_subject) for each in predicates]
        )
        read = {
            c for expr in self.conditions for c in columns_in(expr)
        } | self.structure.query_block.columns
        return ScanRequest(
            backing_table, tuple(c for c in backing_table.columns if c in read), predicate, False
        )


@dataclass
class MatchCache:
    """What holds for all executions of a query block that differ only in the filter's values.

    Attributes:
        structures: For each view, its structural match, or why there is none.
        names: The names that DuckDB gives to the query block's columns, once they are known.
    """

    structures: dict[ViewStoragePlan, StructuralMatch | str] = field(default_factory=dict)
    names: list[str] | None = None


class ViewMatcher:
    """Matches one query block against views, with the constants of one execution."""

    def __init__(self, query_block: QueryBlock, bindings: Bindings, evaluator: Evaluator) -> None:
        self._query_block = query_block
        self._bindings = bindings
        self._evaluator = evaluator
        self._filters: dict[object, _QueryFilter] = {}
        texts = tuple(bindings.sql([each]) for each in query_block.constants)
        key = texts, params_cache_key(bindings.params_of(",".join(texts)))
        self.cache: MatchCache = query_block.matches.get_or_make(key, MatchCache)

    def match(self, storage_plan: ViewStoragePlan) -> ViewMatch | str:
        """Return the query block in terms of the view, or else a string that says why not."""
        if (structure := self.cache.structures.get(storage_plan)) is None:
            try:
                structure = self._match_structure(storage_plan)
            except MismatchError as why:
                structure = str(why)
            self.cache.structures[storage_plan] = structure
        if isinstance(structure, str):
            return structure
        own = self._filter(storage_plan.classes)
        for needed in storage_plan.filters:
            if needed.canonical_text not in own.conditions and overlap(own.passing, needed.failing):
                return f"the query's filter does not imply {needed.text}"
        try:
            return ViewMatch(storage_plan, structure, *self._conditions(storage_plan, own))
        except MismatchError as why:
            return str(why)

    def _match_structure(self, storage_plan: ViewStoragePlan) -> StructuralMatch:
        """Match all but the filter, or raise MismatchError."""
        query_block, theirs = self._query_block, storage_plan.query_block
        if theirs is None or (storage_plan.remark and query_block.view_id != storage_plan.view.id):
            raise MismatchError(storage_plan.remark)
        for occurrence, table in theirs.tables.items():
            if occurrence not in query_block.tables:
                again = " once more" * (table.id in query_block.tables)
                raise MismatchError(f"it joins {table.name}{again}, and the query does not")
        classes = equivalence_classes(query_block.conditions)
        for condition in theirs.conditions:
            if (pair := equated_columns(condition)) and not _are_joined(pair, classes):
                raise MismatchError(f"the query does not join by {self._text(condition)}")
        needs_rows = query_block.group_keys is None and not query_block.ignores_repeats
        if theirs.group_keys is not None and needs_rows:
            raise MismatchError("it groups, and the query does not")
        for column in storage_plan.backing_table.columns if storage_plan.backing_table else ():
            if not query_block.outer_names.isdisjoint(
                map(fold_case, [column.name, column.stored_name])
            ):
                raise MismatchError(f"its column {column.name} would hide that of an outer query")
        canonical = self._filter(storage_plan.classes).canonical
        rows = _RowRewriter(storage_plan, canonical, self._bindings)
        rollups = Rollups(storage_plan, canonical, rows.rewrite, self._bindings)
        keys = {canonical(key): rows.rewrite(key) for key in query_block.group_keys or ()}
        if query_block.group_sets and len({*keys.values()}) < len(query_block.group_keys or ()):
            raise MismatchError("it has one column for two keys of the grouping sets")

        def result(expr: Expr) -> Expr:
            if query_block.group_keys is None:
                return rows.rewrite(expr)
            if isinstance(expr, ConstantExpr) or canonical(expr) in keys:
                return expr if isinstance(expr, ConstantExpr) else keys[canonical(expr)]
            if not isinstance(expr, FunctionExpr):
                raise MismatchError(f"the query does not group by {self._text(expr)}")
            if is_aggregate(expr):
                return rollups.roll_up(expr)
            return FunctionExpr(expr.name, expr.syntax, tuple(map(result, expr.arguments)))

        new = replace(
            query_block,
            conditions=(),
            items=tuple(map(result, query_block.items)),
            group_keys=None if query_block.group_keys is None else tuple(keys.values()),
            having=tuple(map(result, query_block.having)),
            orders=tuple(each._replace(expr=result(each.expr)) for each in query_block.orders),
        )
        own = {column for _, column in storage_plan.stored_exprs}
        is_same = (
            bool(keys)
            and not query_block.group_sets
            and set(keys.values()) == own
            and len(query_block.tables) == len(theirs.tables)
        )
        keeps_groups = is_same and theirs.group_keys is not None and rollups.are_all_stored
        return StructuralMatch(new, rollups.need_extremes, keeps_groups)

    def _conditions(
        self, storage_plan: ViewStoragePlan, own: _QueryFilter
    ) -> tuple[list[Expr], list[Expr]]:
        """Return the conditions and the hints that remain, in terms of the backing table.

        A condition that cannot be rewritten is dropped if the view's own filter implies it.
        """
        rows = _RowRewriter(storage_plan, own.canonical, self._bindings)
        applied = {each.canonical_text for each in storage_plan.filters}
        conditions, hints = [], []
        for canonical_text, expr in own.conditions.items():
            pair = equated_columns(expr)
            if canonical_text in applied or (pair and _are_joined(pair, storage_plan.classes)):
                continue
            try:
                conditions.append(self._condition(expr, rows, own))
            except MismatchError:
                theirs = intersection(each.passing for each in storage_plan.filters)
                if overlap(theirs, own.boxes.failing(predicate_of(expr))):
                    raise
        for expr in self._query_block.hints:
            try:
                hints.append(self._condition(expr, rows, own))
            except MismatchError:
                continue
        return conditions, hints

    def _condition(self, expr: Expr, rows: _RowRewriter, own: _QueryFilter) -> Expr:
        """Return one condition in terms of the backing table, or raise MismatchError.

        A comparison of a time can be made on its stored bucket if the answer changes only where a
        bucket starts. With daily buckets, `t >= '2024-03-01'` can, and `t > '2024-03-01'` cannot:
        it is false at midnight and true for the rest of that day.
        """
        if isinstance(expr, FunctionExpr) and expr.name in ("AND", "OR", "NOT"):
            parts = (self._condition(each, rows, own) for each in expr.arguments)
            return FunctionExpr(expr.name, expr.syntax, tuple(parts))
        try:
            return rows.rewrite(expr)
        except MismatchError:
            comparison = predicate_of(expr)
            buckets = (
                rows.buckets_of(comparison.subject) if isinstance(comparison, Comparison) else ()
            )
            if not (isinstance(comparison, Comparison) and buckets):
                raise
        sides = own.boxes.passing(comparison), own.boxes.passing(comparison.negated)
        ranges = [r for side in sides for box in side for each, _ in box.values() for r in each]
        type_ = type_of(comparison.subject, self._bindings, self._evaluator)
        for grain, start in buckets if type_ and not overlap(*sides) else ():
            if type_ and all(grain.starts_at(edge, type_) for each in ranges for edge in each):
                return replaced(expr, comparison.subject, start)
        raise MismatchError(f"{self._text(expr)} cuts through its time buckets")

    def _filter(self, classes: EquivalenceClasses) -> _QueryFilter:
        """Return the query block's filter, in the canonical form of a view with these classes."""
        key = tuple(classes.items()) if classes else ()
        if key not in self._filters:
            canonical = Canonicalizer(self._bindings, classes)
            self._filters[key] = _QueryFilter(
                self._query_block, canonical, RangeDnf(canonical, self._bindings, self._evaluator)
            )
        return self._filters[key]

    def _text(self, expr: Expr) -> str:
        return readable(expr, self._bindings)


def _are_joined(columns: tuple[str, str], classes: EquivalenceClasses) -> bool:
    one, other = columns
    return one in classes and classes[one] == classes.get(other)


class _QueryFilter:
    """A query block's conditions by their canonical text, and ranges that hold passing rows."""

    def __init__(self, query_block: QueryBlock, canonical: Canonicalizer, boxes: RangeDnf) -> None:
        self.canonical, self.boxes = canonical, boxes
        self.conditions = {canonical(expr): expr for expr in query_block.conditions}
        self._query_block = query_block

    @cached_property
    def passing(self) -> list[Box]:
        exprs = (*self.conditions.values(), *self._query_block.hints)
        return intersection(self.boxes.passing(predicate_of(expr)) for expr in exprs)


class _RowRewriter:
    """Rewrites an expression of one row of the query block to read a row of the backing table."""

    def __init__(
        self, storage_plan: ViewStoragePlan, canonical: Canonicalizer, bindings: Bindings
    ) -> None:
        self._storage_plan = storage_plan
        self._canonical = canonical
        self._bindings = bindings

    def rewrite(self, expr: Expr) -> Expr:
        """Return the rewritten expression, or raise MismatchError if the view lacks a column.

        A function of a time may read a finer bucket instead: `year(t)` is the year of t's day.
        """
        storage_plan = self._storage_plan
        if isinstance(expr, ConstantExpr):
            return expr
        if column := storage_plan.columns_by_expr.get(self._canonical(expr)):
            return column
        if isinstance(expr, TableColumn):
            if storage_plan.query_block and expr.occurrence in storage_plan.query_block.tables:
                how = "keep" if storage_plan.query_block.group_keys is None else "group by"
                raise MismatchError(f"it does not {how} {expr.name}")
            return expr
        assert isinstance(expr, FunctionExpr)
        if storage_plan.buckets and (wanted := as_bucket_call(expr, self._bindings)):
            time = expr.arguments[wanted.position]
            for grain, start in self.buckets_of(time):
                if grain.lies_within(wanted.grain):
                    return replaced(expr, time, start)
        return FunctionExpr(expr.name, expr.syntax, tuple(map(self.rewrite, expr.arguments)))

    def buckets_of(self, time: Expr) -> list[tuple[Grain, Expr]]:
        """Return the grain and the start of each bucket that the view stores of this time."""
        return self._storage_plan.buckets.get(self._canonical(time), [])
