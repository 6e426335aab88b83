"""Finds the fields whose bounds or summaries hold for an expression.

A *field* is anything that can have min/max bounds or a summary. A comparison can prune only if some
field stands for the expression that it compares with constants:

    expression          field
    a                   the column
    s.x                 the struct's member, which has bounds of its own
    CAST(v.x AS INT)    the VARIANT's path, where a file stores it with one type
    lower(a)            the stored value of an index on lower(a)
    year(d)             a monotonic function of any of the above, with derived bounds

The module also has `Evaluator`, the interface through which planning asks DuckDB questions.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from skipstone.common.identifiers import fold_case
from skipstone.model.schema.definitions import Column, ExpressionKey
from skipstone.model.state.cube import CubeSet
from skipstone.model.values.expression_settings import ExpressionSettings
from skipstone.model.values.nested_fields import field_id, shredded_type
from skipstone.model.values.sort_keys import sort_key_codec
from skipstone.model.values.types import SqlType
from skipstone.model.values.zone_maps import ColumnStatsArray, FieldId, MonotonicExpr
from skipstone.plan.expr.constants import UNTYPED, Bindings, ConstantExpr, params_cache_key
from skipstone.plan.expr.expressions import (
    CAST,
    FIELD,
    Expr,
    FunctionExpr,
    columns_in,
    reads_clock,
    sql_by_id,
    sql_parts,
)
from skipstone.plan.pruning.comparisons import PrunableField
from skipstone.plan.pruning.monotone import BoundsStep, MonotonicCall, bounds_steps

Params = dict[str, Any] | None


class Evaluator(Protocol):
    """The questions that planning asks of DuckDB."""

    @property
    def expr_settings(self) -> ExpressionSettings: ...

    def type_of(self, sql: str, types: Mapping[str, SqlType], params: Params) -> SqlType | None:
        """Return the type of `sql` over columns of these `types`, or None if it is invalid."""

    def columns_of(self, query: str, params: Params) -> list[tuple[str, SqlType]] | None:
        """Return the names and types of a query's columns, or None if the query is invalid."""

    def may_hold(self, sql: str, params: Params) -> bool:
        """Whether a constant condition is true, or raises an error when it is evaluated."""

    def derive(
        self, transform: BoundsTransform, params: Params, bounds: ColumnStatsArray
    ) -> ColumnStatsArray:
        """Return the bounds of an expression in each zone, given those of its stored field."""


class BoundsTransform(NamedTuple):
    """The way from the bounds of a stored field, `source`, to those of an expression of it.

    With no `steps`, the expression is the field itself.
    """

    source: FieldId
    input_type: SqlType
    steps: tuple[BoundsStep, ...]
    result_type: SqlType


class FieldResolver:
    """Finds the prunable fields of one table, for one execution of a query.

    Args:
        cubes: The table's own cubes, which say what paths of VARIANT columns have bounds.
        computed: The expressions whose values the table's indexes store.
    """

    def __init__(
        self,
        cubes: CubeSet,
        computed: Sequence[ExpressionKey],
        bindings: Bindings,
        evaluator: Evaluator,
    ) -> None:
        self._cubes = cubes
        self._computed = computed
        self._bindings = bindings
        self._evaluator = evaluator

    def fields_for(self, expr: Expr) -> list[PrunableField]:
        """Return the fields that have the expression's type and values. There may be several."""
        if isinstance(expr, Column):
            return [PrunableField(expr.id, expr.type)]
        return [] if reads_clock(expr) else list(map(self._field, self._transforms(expr)))

    def type_of(self, expr: Expr) -> SqlType | None:
        """Return the expression's type, or None if DuckDB rejects the expression."""
        if isinstance(expr, Column):
            return expr.type
        sql, types = self.sql(expr), {sql_by_id(column): column.type for column in columns_in(expr)}
        return self._evaluator.type_of(sql, types, self._bindings.params_of(sql))

    def sql(self, expr: Expr) -> str:
        """Return the expression's SQL, with columns named by id, as in an index's definition."""
        return self._bindings.sql(sql_parts(expr, sql_by_id))

    def _field(self, transform: BoundsTransform) -> PrunableField:
        if not transform.steps:
            return PrunableField(transform.source, transform.result_type)
        params = self._bindings.params_of(" ".join(step.high for step in transform.steps))
        key = (
            transform.source,
            transform.steps,
            params_cache_key(params),
            self._evaluator.expr_settings,
        )
        derive = partial(self._evaluator.derive, transform, params)
        return PrunableField(MonotonicExpr(transform.source, key, derive), transform.result_type)

    def _transforms(self, expr: Expr) -> Iterator[BoundsTransform]:
        """Yield each way in which the expression's bounds follow from those of a stored field."""
        if isinstance(expr, Column):
            yield BoundsTransform(expr.id, expr.type, (), expr.type)
        if not isinstance(expr, FunctionExpr):
            return
        if self._computed:
            sql, expr_settings = self.sql(expr), self._evaluator.expr_settings
            same = (each for each in self._computed if each.sql == sql)
            for column in {
                each.column for each in same if not each.conflicting_setting(expr_settings)
            }:
                yield BoundsTransform(column.id, column.type, (), column.type)
        if expr.name == FIELD:
            yield from self._struct_field(expr)
            return
        varying = [
            at for at, each in enumerate(expr.arguments) if not isinstance(each, ConstantExpr)
        ]
        if len(varying) == 1:
            inner = expr.arguments[varying[0]]
            transforms = [
                *self._transforms(inner),
                *(self._shredded(inner) if expr.name == CAST else ()),
            ]
            yield from filter(
                None, (self._through_call(each, expr, varying[0]) for each in transforms)
            )

    def _through_call(
        self, transform: BoundsTransform, expr: FunctionExpr, position: int
    ) -> BoundsTransform | None:
        """Extend an argument's transform through the call, if the call is monotonic."""
        if sort_key_codec(transform.result_type) is None or (result := self.type_of(expr)) is None:
            return None
        if expr.name == CAST and result == transform.result_type:
            return transform

        def call_of(end: str) -> str:
            arguments = (
                *expr.arguments[:position],
                ConstantExpr((end,)),
                *expr.arguments[position + 1 :],
            )
            return self.sql(FunctionExpr(expr.name, expr.syntax, arguments))

        constants = self._bindings.constants(
            [a for a in expr.arguments if isinstance(a, ConstantExpr)]
        )
        call = MonotonicCall(expr.name, position, constants, transform.result_type, result)
        steps = bounds_steps(call, call_of("low"), call_of("high"))
        return (
            transform._replace(steps=(*transform.steps, *steps), result_type=result)
            if steps
            else None
        )

    def _struct_field(self, expr: FunctionExpr) -> Iterator[BoundsTransform]:
        column, path = self._path(expr)
        type_, names = column.type if column else None, []
        for name in path:
            children = type_.children if type_ and type_.id == "struct" else ()
            found = {
                fold_case(stored_name): (stored_name, child) for stored_name, child in children
            }.get(fold_case(name))
            if found is None:
                return
            names.append(found[0])
            type_ = found[1]
        if column and type_ and not type_.children:
            yield BoundsTransform(field_id(column.id, names), type_, (), type_)

    def _shredded(self, expr: Expr) -> Iterator[BoundsTransform]:
        """Yield a transform for each type in which files store this path of a VARIANT.

        A zone has bounds for at most one of those types: the one that all its values have.
        """
        column, path = self._path(expr)
        if column and column.type.id == "variant":
            prefix = field_id(column.id, path)
            for id_ in sorted(each for each in self._cubes.field_ids if each.startswith(prefix)):
                yield BoundsTransform(id_, shredded_type(id_), (), shredded_type(id_))

    def _path(self, expr: Expr) -> tuple[Column | None, list[str]]:
        """Return c and ["x", "y"] for `c.x.y`. For any other expression, the column is None."""
        path: list[str] = []
        while isinstance(expr, FunctionExpr) and expr.name == FIELD and len(expr.arguments) == 2:
            expr, key = expr.arguments
            [(type_, name)] = (
                self._bindings.constants([key]) if isinstance(key, ConstantExpr) else [("", None)]
            )
            if name is None or type_ != UNTYPED:
                return None, []
            path.insert(0, name)
        return expr if isinstance(expr, Column) else None, path
