"""Whether a materialized view has what a block needs, and the block in terms of its columns.

The view's tables must be among the block's, its joins among the block's joins, and its filter
implied by the block's. All else must be made of what it stores, or of the block's other tables.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from skipstone.model.schema.definitions import Table
from skipstone.plan.analysis.plan_cache import ScanRequest
from skipstone.plan.analysis.query_blocks import QueryBlock, TableColumn, is_aggregate
from skipstone.plan.expr.constants import Bindings, ConstantExpr, fingerprint
from skipstone.plan.expr.expressions import Expr, FunctionExpr, leaves, replaced
from skipstone.plan.expr.predicates import Comparison, group, predicate_of, project
from skipstone.plan.matviews.canonical_form import (
    Canonicalizer,
    Classes,
    classes_of,
    equated,
    readable,
    type_of,
)
from skipstone.plan.matviews.implication import Box, RangeDnf, both, overlap
from skipstone.plan.matviews.rollups import MismatchError, Rollups
from skipstone.plan.matviews.storage_plan import ViewStoragePlan
from skipstone.plan.matviews.time_grains import Grain, bucketing
from skipstone.plan.pruning.prunable_fields import Evaluator


class StructuralMatch(NamedTuple):
    """All of a match but its filter. It `needs_extremes` if it reads what cannot be subtracted.

    If it `keeps_groups`, each of its groups is one of the view's.
    """

    block: QueryBlock
    needs_extremes: bool
    keeps_groups: bool


class ViewMatch(NamedTuple):
    """`block` is of the store's columns. Its rows may also be made to pass the `hints`."""

    storage_plan: ViewStoragePlan
    outline: StructuralMatch
    conditions: list[Expr]
    hints: list[Expr]

    def use(self, store: Table) -> ScanRequest:
        def of_store(test: Comparison) -> Expr:
            is_others = any(isinstance(each, TableColumn) for each in leaves(test.subject))
            return None if is_others else test.subject

        tests = filter(None, map(predicate_of, (*self.conditions, *self.hints)))
        predicate = group(False, [project(each, of_store) for each in tests])
        read = {c for expr in self.conditions for c in leaves(expr)} | self.outline.block.columns
        return ScanRequest(store, tuple(c for c in store.columns if c in read), predicate, False)


@dataclass
class MatchCache:
    """What holds for all runs that differ only in the values of the filter."""

    outlines: dict[ViewStoragePlan, StructuralMatch | str] = field(default_factory=dict)
    names: list[str] | None = None


class Matcher:
    """For one block, and the values of one run."""

    def __init__(self, block: QueryBlock, values: Bindings, evaluator: Evaluator) -> None:
        self._block = block
        self._values = values
        self._evaluator = evaluator
        self._filters: dict[object, _Filter] = {}
        texts = tuple(values.sql([each]) for each in block.constants)
        key = texts, fingerprint(values.params_of(",".join(texts)))
        self.known: MatchCache = block.matches.get_or_make(key, MatchCache)

    def match(self, storage_plan: ViewStoragePlan) -> ViewMatch | str:
        """Or else why there is none, as a clause."""
        if (outline := self.known.outlines.get(storage_plan)) is None:
            try:
                outline = self._outline(storage_plan)
            except MismatchError as why:
                outline = str(why)
            self.known.outlines[storage_plan] = outline
        if isinstance(outline, str):
            return outline
        own = self._filter(storage_plan.classes)
        for needed in storage_plan.filters:
            if needed.spelling not in own.conditions and overlap(own.passing, needed.failing):
                return f"the query's filter does not imply {needed.text}"
        try:
            return ViewMatch(storage_plan, outline, *self._conditions(storage_plan, own))
        except MismatchError as why:
            return str(why)

    def _outline(self, storage_plan: ViewStoragePlan) -> StructuralMatch:
        block, theirs = self._block, storage_plan.block
        if theirs is None or (storage_plan.remark and block.view_id != storage_plan.view.id):
            raise MismatchError(storage_plan.remark)
        if lacking := [t.name for id_, t in theirs.tables.items() if id_ not in block.tables]:
            raise MismatchError(f"it joins {lacking[0]}, and the query does not")
        classes = classes_of(block.conditions)
        for condition in theirs.conditions:
            if (pair := equated(condition)) and classes.get(pair[0], 0) != classes.get(pair[1], 1):
                raise MismatchError(f"the query does not join by {self._text(condition)}")
        if theirs.keys is not None and block.keys is None:
            raise MismatchError("it groups, and the query does not")
        spell = self._filter(storage_plan.classes).spell
        rows = _Rows(storage_plan, spell, self._values)
        rollups = Rollups(storage_plan, spell, rows.of, self._text)
        keys = {spell(key): rows.of(key) for key in block.keys or ()}

        def result(expr: Expr) -> Expr:
            if block.keys is None:
                return rows.of(expr)
            if isinstance(expr, ConstantExpr) or spell(expr) in keys:
                return expr if isinstance(expr, ConstantExpr) else keys[spell(expr)]
            if not isinstance(expr, FunctionExpr):
                raise MismatchError(f"the query does not group by {self._text(expr)}")
            if is_aggregate(expr):
                return rollups.of(expr)
            return FunctionExpr(expr.name, expr.form, tuple(map(result, expr.arguments)))

        new = replace(
            block,
            conditions=(),
            items=tuple(map(result, block.items)),
            keys=None if block.keys is None else tuple(keys.values()),
            having=tuple(map(result, block.having)),
            orders=tuple(each._replace(expr=result(each.expr)) for each in block.orders),
        )
        own = {column for _, column in storage_plan.values}
        is_same = (
            bool(keys) and set(keys.values()) == own and len(block.tables) == len(theirs.tables)
        )
        keeps_groups = is_same and theirs.keys is not None and rollups.are_plain
        return StructuralMatch(new, rollups.need_extremes, keeps_groups)

    def _conditions(
        self, storage_plan: ViewStoragePlan, own: _Filter
    ) -> tuple[list[Expr], list[Expr]]:
        rows, classes = _Rows(storage_plan, own.spell, self._values), storage_plan.classes
        applied = {each.spelling for each in storage_plan.filters}
        conditions, hints = [], []
        for spelling, expr in own.conditions.items():
            pair = equated(expr)
            if spelling in applied or (pair and classes.get(pair[0], 0) == classes.get(pair[1], 1)):
                continue
            try:
                conditions.append(self._condition(expr, rows, own))
            except MismatchError:
                theirs = both(each.passing for each in storage_plan.filters)
                if overlap(theirs, own.boxes.failing(predicate_of(expr))):
                    raise
        for expr in self._block.hints:
            try:
                hints.append(self._condition(expr, rows, own))
            except MismatchError:
                continue
        return conditions, hints

    def _condition(self, expr: Expr, rows: _Rows, own: _Filter) -> Expr:
        if isinstance(expr, FunctionExpr) and expr.name in ("AND", "OR", "NOT"):
            parts = (self._condition(each, rows, own) for each in expr.arguments)
            return FunctionExpr(expr.name, expr.form, tuple(parts))
        try:
            return rows.of(expr)
        except MismatchError:
            test = predicate_of(expr)
            buckets = rows.buckets_of(test.subject) if isinstance(test, Comparison) else ()
            if not (isinstance(test, Comparison) and buckets):
                raise
        sides = own.boxes.passing(test), own.boxes.passing(test.negated)
        ranges = [r for side in sides for box in side for each, _ in box.values() for r in each]
        type_ = type_of(test.subject, self._values, self._evaluator)
        for grain, start in buckets if type_ and not overlap(*sides) else ():
            if type_ and all(grain.starts_at(edge, type_) for each in ranges for edge in each):
                return replaced(expr, test.subject, start)
        raise MismatchError(f"{self._text(expr)} cuts through its time buckets")

    def _filter(self, classes: Classes) -> _Filter:
        key = tuple(classes.items()) if classes else ()
        if key not in self._filters:
            spell = Canonicalizer(self._values, classes)
            self._filters[key] = _Filter(
                self._block, spell, RangeDnf(spell, self._values, self._evaluator)
            )
        return self._filters[key]

    def _text(self, expr: Expr) -> str:
        return readable(expr, self._values)


class _Filter:
    """A block's own."""

    def __init__(self, block: QueryBlock, spell: Canonicalizer, boxes: RangeDnf) -> None:
        self.spell, self.boxes = spell, boxes
        self.conditions = {spell(expr): expr for expr in block.conditions}
        self._block = block

    @cached_property
    def passing(self) -> list[Box]:
        exprs = (*self.conditions.values(), *self._block.hints)
        return both(self.boxes.passing(predicate_of(expr)) for expr in exprs)


class _Rows:
    """Makes a term of one row of the block into one of a row of the store."""

    def __init__(
        self, storage_plan: ViewStoragePlan, spell: Canonicalizer, values: Bindings
    ) -> None:
        self._storage_plan = storage_plan
        self._spell = spell
        self._values = values

    def of(self, expr: Expr) -> Expr:
        storage_plan = self._storage_plan
        if isinstance(expr, ConstantExpr):
            return expr
        if column := storage_plan.offered.get(self._spell(expr)):
            return column
        if isinstance(expr, TableColumn):
            if storage_plan.block and expr.table_id in storage_plan.block.tables:
                how = "keep" if storage_plan.block.keys is None else "group by"
                raise MismatchError(f"it does not {how} {expr.name}")
            return expr
        assert isinstance(expr, FunctionExpr)
        if storage_plan.buckets and (wanted := bucketing(expr, self._values)):
            time = expr.arguments[wanted.position]
            for grain, start in self.buckets_of(time):
                if grain.lies_within(wanted.grain):
                    return replaced(expr, time, start)
        return FunctionExpr(expr.name, expr.form, tuple(map(self.of, expr.arguments)))

    def buckets_of(self, time: Expr) -> list[tuple[Grain, Expr]]:
        return self._storage_plan.buckets.get(self._spell(time), [])
