"""Finds the fields whose bounds, or summaries, hold for a term."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from skipstone.common.identifiers import fold_case
from skipstone.model.schema.definitions import Column, ExpressionKey
from skipstone.model.state.cube import CubeSet
from skipstone.model.values.expression_settings import ExpressionSettings
from skipstone.model.values.nested_fields import field_id, shredded_type
from skipstone.model.values.sort_keys import key_space
from skipstone.model.values.types import SqlType
from skipstone.model.values.zone_maps import ColumnStatsArray, FieldId, MonotonicExpr
from skipstone.plan.expr.constants import UNTYPED, Bindings, ConstantExpr, fingerprint
from skipstone.plan.expr.expressions import (
    CAST,
    FIELD,
    Expr,
    FunctionExpr,
    by_id,
    leaves,
    pieces_of,
    reads_clock,
)
from skipstone.plan.pruning.comparisons import PrunableField
from skipstone.plan.pruning.monotone import BoundsStep, MonotonicCall, steps_through

Params = dict[str, Any] | None


class Evaluator(Protocol):
    """What planning asks of DuckDB."""

    @property
    def expr_settings(self) -> ExpressionSettings: ...

    def type_of(self, sql: str, types: Mapping[str, SqlType], params: Params) -> SqlType | None:
        """Of an expression over columns of these names and types. None if it is wrong."""

    def columns_of(self, query: str, params: Params) -> list[tuple[str, SqlType]] | None:
        """None if it is wrong."""

    def may_hold(self, sql: str, params: Params) -> bool:
        """Whether a constant condition is true, or fails."""

    def derive(
        self, chain: BoundsTransform, params: Params, bounds: ColumnStatsArray
    ) -> ColumnStatsArray: ...


class BoundsTransform(NamedTuple):
    """From the bounds of a stored field to those of an expression of it."""

    source: FieldId
    given: SqlType
    steps: tuple[BoundsStep, ...]
    result: SqlType


class Fields:
    """Those of one table, for one run of a query. `computed` are its indexes' expressions."""

    def __init__(
        self,
        cubes: CubeSet,
        computed: Sequence[ExpressionKey],
        values: Bindings,
        evaluator: Evaluator,
    ) -> None:
        self._cubes = cubes
        self._computed = computed
        self._values = values
        self._evaluator = evaluator

    def of(self, expr: Expr) -> list[PrunableField]:
        """Each of them has the term's type, and its values."""
        if isinstance(expr, Column):
            return [PrunableField(expr.id, expr.type)]
        return [] if reads_clock(expr) else list(map(self._field, self._chains(expr)))

    def type_of(self, expr: Expr) -> SqlType | None:
        if isinstance(expr, Column):
            return expr.type
        sql, types = self.sql(expr), {by_id(column): column.type for column in leaves(expr)}
        return self._evaluator.type_of(sql, types, self._values.params_of(sql))

    def sql(self, expr: Expr) -> str:
        return self._values.sql(pieces_of(expr, by_id))

    def _field(self, chain: BoundsTransform) -> PrunableField:
        if not chain.steps:
            return PrunableField(chain.source, chain.result)
        params = self._values.params_of(" ".join(step.high for step in chain.steps))
        key = chain.source, chain.steps, fingerprint(params), self._evaluator.expr_settings
        derive = partial(self._evaluator.derive, chain, params)
        return PrunableField(MonotonicExpr(chain.source, key, derive), chain.result)

    def _chains(self, expr: Expr) -> Iterator[BoundsTransform]:
        if isinstance(expr, Column):
            yield BoundsTransform(expr.id, expr.type, (), expr.type)
        if not isinstance(expr, FunctionExpr):
            return
        if self._computed:
            sql, expr_settings = self.sql(expr), self._evaluator.expr_settings
            same = (each for each in self._computed if each.sql == sql)
            for column in {
                each.column for each in same if not each.unsuited_setting(expr_settings)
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
            chains = [*self._chains(inner), *(self._shredded(inner) if expr.name == CAST else ())]
            yield from filter(None, (self._through(each, expr, varying[0]) for each in chains))

    def _through(
        self, chain: BoundsTransform, expr: FunctionExpr, position: int
    ) -> BoundsTransform | None:
        if key_space(chain.result) is None or (result := self.type_of(expr)) is None:
            return None
        if expr.name == CAST and result == chain.result:
            return chain

        def call_of(end: str) -> str:
            arguments = (
                *expr.arguments[:position],
                ConstantExpr((end,)),
                *expr.arguments[position + 1 :],
            )
            return self.sql(FunctionExpr(expr.name, expr.form, arguments))

        constants = self._values.constants(
            [a for a in expr.arguments if isinstance(a, ConstantExpr)]
        )
        rule = MonotonicCall(expr.name, position, constants, chain.result, result)
        steps = steps_through(rule, call_of("low"), call_of("high"))
        return chain._replace(steps=(*chain.steps, *steps), result=result) if steps else None

    def _struct_field(self, expr: FunctionExpr) -> Iterator[BoundsTransform]:
        column, path = self._path(expr)
        type_, names = column.type if column else None, []
        for name in path:
            children = type_.children if type_ and type_.id == "struct" else ()
            found = {fold_case(own): (own, child) for own, child in children}.get(fold_case(name))
            if found is None:
                return
            names.append(found[0])
            type_ = found[1]
        if column and type_ and not type_.children:
            yield BoundsTransform(field_id(column.id, names), type_, (), type_)

    def _shredded(self, expr: Expr) -> Iterator[BoundsTransform]:
        """A zone has bounds for at most one type of a VARIANT's path: that of all its values."""
        column, path = self._path(expr)
        if column and column.type.id == "variant":
            prefix = field_id(column.id, path)
            for id_ in sorted(each for each in self._cubes.field_ids if each.startswith(prefix)):
                yield BoundsTransform(id_, shredded_type(id_), (), shredded_type(id_))

    def _path(self, expr: Expr) -> tuple[Column | None, list[str]]:
        path: list[str] = []
        while isinstance(expr, FunctionExpr) and expr.name == FIELD and len(expr.arguments) == 2:
            expr, key = expr.arguments
            [(type_, name)] = (
                self._values.constants([key]) if isinstance(key, ConstantExpr) else [("", None)]
            )
            if name is None or type_ != UNTYPED:
                return None, []
            path.insert(0, name)
        return expr if isinstance(expr, Column) else None, path
