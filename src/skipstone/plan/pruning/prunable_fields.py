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
    def semantics(self) -> ExpressionSettings: ...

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

    def of(self, term: Expr) -> list[PrunableField]:
        """Each of them has the term's type, and its values."""
        if isinstance(term, Column):
            return [PrunableField(term.id, term.type)]
        return [] if reads_clock(term) else list(map(self._field, self._chains(term)))

    def type_of(self, term: Expr) -> SqlType | None:
        if isinstance(term, Column):
            return term.type
        sql, types = self.sql(term), {by_id(column): column.type for column in leaves(term)}
        return self._evaluator.type_of(sql, types, self._values.params_of(sql))

    def sql(self, term: Expr) -> str:
        return self._values.sql(pieces_of(term, by_id))

    def _field(self, chain: BoundsTransform) -> PrunableField:
        if not chain.steps:
            return PrunableField(chain.source, chain.result)
        params = self._values.params_of(" ".join(step.high for step in chain.steps))
        key = chain.source, chain.steps, fingerprint(params), self._evaluator.semantics
        derive = partial(self._evaluator.derive, chain, params)
        return PrunableField(MonotonicExpr(chain.source, key, derive), chain.result)

    def _chains(self, term: Expr) -> Iterator[BoundsTransform]:
        if isinstance(term, Column):
            yield BoundsTransform(term.id, term.type, (), term.type)
        if not isinstance(term, FunctionExpr):
            return
        if self._computed:
            sql, semantics = self.sql(term), self._evaluator.semantics
            same = (each for each in self._computed if each.sql == sql)
            for column in {each.column for each in same if not each.unsuited_setting(semantics)}:
                yield BoundsTransform(column.id, column.type, (), column.type)
        if term.name == FIELD:
            yield from self._struct_field(term)
            return
        varying = [
            at for at, each in enumerate(term.arguments) if not isinstance(each, ConstantExpr)
        ]
        if len(varying) == 1:
            inner = term.arguments[varying[0]]
            chains = [*self._chains(inner), *(self._shredded(inner) if term.name == CAST else ())]
            yield from filter(None, (self._through(each, term, varying[0]) for each in chains))

    def _through(
        self, chain: BoundsTransform, term: FunctionExpr, position: int
    ) -> BoundsTransform | None:
        if key_space(chain.result) is None or (result := self.type_of(term)) is None:
            return None
        if term.name == CAST and result == chain.result:
            return chain

        def call_of(end: str) -> str:
            arguments = (
                *term.arguments[:position],
                ConstantExpr((end,)),
                *term.arguments[position + 1 :],
            )
            return self.sql(FunctionExpr(term.name, term.form, arguments))

        constants = self._values.constants(
            [a for a in term.arguments if isinstance(a, ConstantExpr)]
        )
        rule = MonotonicCall(term.name, position, constants, chain.result, result)
        steps = steps_through(rule, call_of("low"), call_of("high"))
        return chain._replace(steps=(*chain.steps, *steps), result=result) if steps else None

    def _struct_field(self, term: FunctionExpr) -> Iterator[BoundsTransform]:
        column, path = self._path(term)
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

    def _shredded(self, term: Expr) -> Iterator[BoundsTransform]:
        """A zone has bounds for at most one type of a VARIANT's path: that of all its values."""
        column, path = self._path(term)
        if column and column.type.id == "variant":
            prefix = field_id(column.id, path)
            for id_ in sorted(each for each in self._cubes.field_ids if each.startswith(prefix)):
                yield BoundsTransform(id_, shredded_type(id_), (), shredded_type(id_))

    def _path(self, term: Expr) -> tuple[Column | None, list[str]]:
        path: list[str] = []
        while isinstance(term, FunctionExpr) and term.name == FIELD and len(term.arguments) == 2:
            term, key = term.arguments
            [(type_, name)] = (
                self._values.constants([key]) if isinstance(key, ConstantExpr) else [("", None)]
            )
            if name is None or type_ != UNTYPED:
                return None, []
            path.insert(0, name)
        return term if isinstance(term, Column) else None, path
