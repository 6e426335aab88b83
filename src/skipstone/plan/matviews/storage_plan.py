"""What a materialized view stores, for its query as that reads now.

a block that groups    a row for each group, with sums and counts from which others follow
any other block        its rows, each with the ids of those that it was made of
any other query        its rows, which serve only until a table changes
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

from skipstone.errors import NotSupportedError
from skipstone.model.schema.definitions import FIRST_HIDDEN_ID, Column, SortKey, Table, View
from skipstone.model.values.sort_keys import DAY
from skipstone.model.values.types import BIGINT, SqlType
from skipstone.plan.analysis.plan_cache import AnalyzedQuery
from skipstone.plan.analysis.query_blocks import (
    AVG,
    COUNT,
    DISTINCT,
    ROWS,
    SUM,
    QueryBlock,
    aggregate,
    aggregates_in,
    is_aggregate,
)
from skipstone.plan.expr.constants import Bindings, ConstantExpr
from skipstone.plan.expr.expressions import Expr, FunctionExpr, call, cast, parts_of, reads_clock
from skipstone.plan.expr.predicates import predicate_of
from skipstone.plan.matviews.canonical_form import (
    Canonicalizer,
    Classes,
    classes_of,
    equated,
    is_exact,
    readable,
    type_of,
)
from skipstone.plan.matviews.digest import view_digest
from skipstone.plan.matviews.implication import Box, RangeDnf
from skipstone.plan.matviews.time_grains import TIMES, Grain, bucketing
from skipstone.plan.pruning.prunable_fields import Evaluator
from skipstone.sql.codegen.storage_encoding import check_storable
from skipstone.sql.lexer.time_functions import clock_functions_in

_WHOLE_NUMBER = SqlType("decimal", "DECIMAL(38,0)")  # Parquet has it, and no HUGEINT
_MAKES_ZONE = re.compile(r"(?i)timestamptz|timetz|time\s*zone|to_timestamp|extract_timestamp|%z")


class PartialAggregate(NamedTuple):
    """An aggregate that is stored for each group. `type` is that of its result.

    A sum is `counted_in` a column that says when it has become NULL.
    """

    expr: FunctionExpr
    column: Column
    type: SqlType
    counted_in: Column | None = None

    @property
    def can_subtract(self) -> bool:
        return self.expr.name == COUNT or (self.expr.name == SUM and self.type.id != "double")


class ViewFilter(NamedTuple):
    text: str
    spelling: str
    passing: list[Box]
    failing: list[Box]


@dataclass(eq=False)
class ViewStoragePlan:
    """`shape` reads the view from its tables. With no `store`, `remark` says why there is none;
    and otherwise, if it has a text, why no other query is rewritten to use the view.

    `values` pairs the block's keys, or its items, with their columns in the store.
    """

    view: View
    shape: AnalyzedQuery
    store: Table | None = None
    remark: str = ""
    depends_on_zone: bool = False
    block: QueryBlock | None = None
    values: Sequence[tuple[Expr, Column]] = ()
    classes: Classes = field(default_factory=dict)
    offered: dict[str, Column] = field(default_factory=dict)
    totals: dict[str, PartialAggregate] = field(default_factory=dict)
    buckets: dict[str, list[tuple[Grain, Expr]]] = field(default_factory=dict)
    filters: Sequence[ViewFilter] = ()

    @cached_property
    def tables(self) -> list[Table]:
        return list({use.table.id: use.table for use in self.shape.uses}.values())

    @property
    def partials(self) -> Sequence[PartialAggregate]:
        return list(self.totals.values())

    @property
    def id_columns(self) -> Sequence[Column]:
        """For a block that does not group: one for each of its tables."""
        return [c for c in (self.store.columns if self.store else ()) if c.id >= FIRST_HIDDEN_ID]


class _UnfitError(Exception):
    """The block's rows cannot be kept up piece by piece."""


class ViewStoragePlanner:
    """`columns` are the names and types of the view."""

    def __init__(
        self,
        view: View,
        shape: AnalyzedQuery,
        columns: Sequence[tuple[str, SqlType]],
        values: Bindings,
        evaluator: Evaluator,
    ) -> None:
        self._view = view
        self._shape = shape
        self._columns = [Column(n, name, f"c{n}", t) for n, (name, t) in enumerate(columns, 1)]
        self._values = values
        self._evaluator = evaluator
        keys = view.materialization.cluster_by if view.materialization else ()
        self._cluster_by = [key for key in keys if key.column_id <= len(columns)]

    def design(self) -> ViewStoragePlan:
        view, blocks = self._view, self._shape.blocks
        block = next((b for b in (blocks.found if blocks else ()) if b.view_id == view.id), None)
        try:
            if block is None:
                why = blocks.obstacles.get(view.id) if blocks else None
                raise _UnfitError(f"its query {why or 'is not one SELECT'}")
            if not self._evaluator.expr_settings.binary_text:
                raise _UnfitError("a default collation is set")
            return self._of_block(block)
        except (_UnfitError, NotSupportedError) as why:
            return self._of_rows(str(why))

    def _of_rows(self, why: str) -> ViewStoragePlan:
        try:
            store = self._store(self._columns, self._cluster_by)
        except NotSupportedError as error:
            return ViewStoragePlan(self._view, self._shape, remark=str(error).removesuffix("."))
        # Only a block's expressions are understood well enough to rule that out.
        return ViewStoragePlan(self._view, self._shape, store, why, depends_on_zone=True)

    def _of_block(self, block: QueryBlock) -> ViewStoragePlan:
        plan = ViewStoragePlan(
            self._view, self._shape, block=block, classes=classes_of(block.conditions)
        )
        spell = Canonicalizer(self._values, plan.classes)
        if block.keys is None:
            self._keep_rows(plan, block)
        else:
            self._keep_groups(plan, block, spell)
        plan.offered = {spell(expr): column for expr, column in plan.values}
        for time, grain, start in self._buckets(plan.values):
            plan.buckets.setdefault(spell(time), []).append((grain, start))
        boxes = RangeDnf(spell, self._values, self._evaluator)
        plan.filters = [
            ViewFilter(
                readable(each, self._values), spell(each), boxes.passing(test), boxes.failing(test)
            )
            for each in block.conditions
            for test in [predicate_of(each)]
            if not equated(each)
        ]
        exprs = (*block.results, *block.conditions, *(expr for expr, _ in plan.values))
        plan.depends_on_zone = any(map(self._depends_on_zone, exprs))
        plan.remark = "it depends on the time zone" if plan.depends_on_zone else ""
        return plan

    def _keep_rows(self, plan: ViewStoragePlan, block: QueryBlock) -> None:
        if not block.passes_rows:
            raise _UnfitError("it has ORDER BY or LIMIT, and does not group")
        ids = range(FIRST_HIDDEN_ID, FIRST_HIDDEN_ID + len(block.tables))
        hidden = [Column(id_, f"skipstone source {id_}", f"c{id_}", BIGINT) for id_ in ids]
        plan.values = list(zip(block.items, self._columns, strict=True))
        plan.store = self._store([*self._columns, *hidden], self._cluster_by)

    def _keep_groups(self, plan: ViewStoragePlan, block: QueryBlock, spell: Canonicalizer) -> None:
        columns: list[Column] = []

        def column(type_: SqlType) -> Column:
            number = len(columns) + 1
            columns.append(Column(number, f"c{number}", f"c{number}", type_))
            return columns[-1]

        keys = {spell(key): key for key in block.keys or ()}
        values = [(key, column(self._type(key))) for key in keys.values()]
        for key, own in list(values):
            if any(part.id in ("variant", "geometry", "union") for part in own.type.walk()):
                raise _UnfitError(f"it groups by a value of type {own.type.text}")
            if not is_exact(own.type):  # so that a group of the store has only one of equal values
                text = call("encode", [cast(key, "VARCHAR")])
                values.append((text, column(self._type(text))))
        partials = plan.totals
        for spelling, expr in {spell(each): each for each in _partials_for(block)}.items():
            stored = type_ = self._type(expr)
            if expr.name == SUM and type_.id not in ("hugeint", "decimal", "double"):
                raise _UnfitError(f"it sums values of type {type_.text}")
            if type_.id == "hugeint" and self._type(expr.arguments[0]) != type_:
                stored = _WHOLE_NUMBER
            count = (
                partials[spell(aggregate(COUNT, expr.arguments[0]))] if expr.name == SUM else None
            )
            partials[spelling] = PartialAggregate(
                expr, column(stored), type_, count and count.column
            )
        by_key = {spell(key): own for key, own in values}
        wanted = [(by_key.get(spell(block.items[k.column_id - 1])), k) for k in self._cluster_by]
        order = [replace(key, column_id=own.id) for own, key in wanted if own]
        if len(order) < len(wanted):
            raise _UnfitError("it is clustered by a column that it does not group by")
        plan.values = values
        first = [SortKey(own.id) for _, own in values if own.can_be_key][:1]
        plan.store = self._store(columns, order or first)

    def _buckets(self, values: Sequence[tuple[Expr, Column]]) -> Iterator[tuple[Expr, Grain, Expr]]:
        """Each time that a value is the bucket of, and the start of that in the time's type."""
        for expr, column in values:
            if isinstance(expr, FunctionExpr) and (found := bucketing(expr, self._values)):
                type_ = self._type(time := expr.arguments[found.position])
                is_cut = type_.id == "date" and found.grain.width % DAY  # to a date again
                if found.is_start and type_.id in TIMES and not is_cut:
                    start = column if column.type == type_ else cast(column, type_.text)
                    yield time, found.grain, start

    def _depends_on_zone(self, expr: Expr) -> bool:
        """Whether a time with a zone goes into a function. A constant's parts have no types."""
        calls = [part for part in parts_of(expr) if isinstance(part, FunctionExpr)]
        constants = (
            part for part in parts_of(expr) if isinstance(part, ConstantExpr) and not part.plain
        )
        return any(_MAKES_ZONE.search(self._values.sql(each.pieces)) for each in constants) or any(
            _may_have_zone(self._type(each))
            for call_ in calls
            if not (is_aggregate(call_) or equated(call_) or call_.name.endswith("NULL"))
            for each in (call_, *call_.arguments)
            if not isinstance(each, ConstantExpr)
        )

    def _type(self, expr: Expr) -> SqlType:
        if reads_clock(expr) or (found := type_of(expr, self._values, self._evaluator)) is None:
            raise _UnfitError("an expression of it has no type by itself")
        return found

    def _store(self, columns: Sequence[Column], order: Sequence[SortKey]) -> Table:
        for column in columns:
            check_storable(column.name, column.type)
        order = [k for k in order if any(c.id == k.column_id and c.can_be_key for c in columns)]
        view, shape = self._view, self._shape
        read = [(use.table, use.columns) for use in shape.uses]
        digest = view_digest([each for each, _ in shape.views], read, columns, order)
        return Table(view.id, view.schema, view.name, tuple(columns), digest, 0, tuple(order))


def _partials_for(block: QueryBlock) -> Iterator[FunctionExpr]:
    yield ROWS
    for expr in aggregates_in(*block.results):
        if expr.name.endswith(DISTINCT):
            raise _UnfitError("it has an aggregate with DISTINCT")
        if expr.name in (SUM, AVG):
            yield from (aggregate(name, expr.arguments[0]) for name in (COUNT, SUM))
        else:
            yield expr


def may_depend_on_zone(shape: AnalyzedQuery) -> bool:
    """Judged by its texts and its columns alone."""
    texts = [view.sql for view, _ in shape.views]
    return any(_MAKES_ZONE.search(text) or clock_functions_in(text) for text in texts) or any(
        _may_have_zone(column.type) for use in shape.uses for column in use.columns
    )


def _may_have_zone(type_: SqlType) -> bool:
    return "TIME ZONE" in type_.text or "TIMESTAMPTZ" in type_.text or type_.id == "variant"
