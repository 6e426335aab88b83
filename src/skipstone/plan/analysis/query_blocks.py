"""Blocks: SELECTs that only join, filter and group the lake's tables, as terms of their columns.

Two blocks can be compared whatever their aliases, and the order of their joins and conditions.
A subquery or view that only joins and filters becomes part of the block that reads it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

from skipstone.common.identifiers import fold_case
from skipstone.common.lru import LruCache
from skipstone.model.schema.definitions import Column, Table, View
from skipstone.plan.analysis.table_refs import Order, TableRef
from skipstone.plan.expr.constants import ConstantExpr, Parameter
from skipstone.plan.expr.expressions import Expr, FunctionExpr, leaves, parts_of, substituted
from skipstone.plan.expr.parameterize import LiteralSlot
from skipstone.plan.expr.predicates import conjuncts, expr_of, predicate_of
from skipstone.sql.quoting import identifier

COUNT, SUM, AVG, MIN, MAX = AGGREGATES = ("COUNT", "SUM", "AVG", "MIN", "MAX")
_MAX_CACHED_MATCHES = 64
DISTINCT = " DISTINCT"
ROWS = FunctionExpr(COUNT, ("count(*)",), ())


@dataclass(frozen=True)
class TableColumn(Column):
    """No block has a table twice, so this tells a column from all its others."""

    table_id: str = ""

    @staticmethod
    def of(table: Table, column: Column) -> TableColumn:
        return TableColumn(column.id, column.name, "", column.type, table_id=table.id)


def column_sql(column: Column) -> str:
    if isinstance(column, TableColumn):
        return f'"{column.table_id} {column.id}"'
    return identifier(column.name)


def aggregate(name: str, argument: Expr, is_distinct: bool = False) -> FunctionExpr:
    opening = f"{name.lower()}({'DISTINCT ' * is_distinct}"
    return FunctionExpr(name + DISTINCT * is_distinct, (opening, ")"), (argument,))


def is_aggregate(expr: Expr) -> bool:
    return isinstance(expr, FunctionExpr) and expr.name.removesuffix(DISTINCT) in AGGREGATES


def aggregates_in(*exprs: Expr) -> list[FunctionExpr]:
    parts = (part for expr in exprs for part in parts_of(expr))
    return [part for part in parts if isinstance(part, FunctionExpr) and is_aggregate(part)]


def and_parts(expr: Expr) -> Iterator[Expr]:
    if isinstance(expr, FunctionExpr) and expr.name == "AND":
        for argument in expr.arguments:
            yield from and_parts(argument)
    else:
        yield expr


@dataclass(eq=False)
class QueryBlock:
    """`keys` is None unless it groups. `names` are the items' own, folded, where they have any.

    The term of an order may be an Operand, which is then a position. `limits` has LIMIT and
    OFFSET. `text` has its pieces, if one of the `views` may take its place, and `view_id` is set
    where it is the whole query of a view. `matches` keeps what matching has found, by the values
    of its `constants`.
    """

    references: tuple[TableRef, ...]
    conditions: tuple[Expr, ...]
    items: tuple[Expr, ...]
    names: tuple[str | None, ...]
    keys: tuple[Expr, ...] | None = None
    having: tuple[Expr, ...] = ()
    is_distinct: bool = False
    orders: tuple[Order, ...] = ()
    limits: tuple[tuple[str, ConstantExpr], ...] = ()
    text: list[Any] | None = None
    views: Sequence[View] = ()
    view_id: str = ""
    matches: LruCache[Any, Any] = field(default_factory=lambda: LruCache(_MAX_CACHED_MATCHES))

    @staticmethod
    def of(reference: TableRef) -> QueryBlock:
        table = reference.table
        items = tuple(TableColumn.of(table, column) for column in table.columns)
        return QueryBlock((reference,), (), items, tuple(fold_case(each.name) for each in items))

    @property
    def passes_rows(self) -> bool:
        return self.keys is None and not (self.is_distinct or self.orders or self.limits)

    @cached_property
    def tables(self) -> dict[str, Table]:
        return {each.table.id: each.table for each in self.references}

    @cached_property
    def results(self) -> tuple[Expr, ...]:
        """All its terms but the conditions."""
        return (*self.items, *(self.keys or ()), *self.having, *(o.expr for o in self.orders))

    @cached_property
    def columns(self) -> frozenset[TableColumn]:
        return frozenset(c for expr in (*self.results, *self.conditions) for c in leaves(expr))

    @cached_property
    def constants(self) -> list[LiteralSlot | Parameter]:
        """Those that may vary, outside the conditions."""
        parts = (part for expr in self.results for part in parts_of(expr))
        pieces = (
            piece for part in parts if isinstance(part, ConstantExpr) for piece in part.pieces
        )
        return [each for each in pieces if isinstance(each, LiteralSlot | Parameter)]

    @cached_property
    def hints(self) -> list[Expr]:
        """What the query around it demands of its tables, which is known once all is analysed."""
        own = {each for expr in self.conditions for each in conjuncts(predicate_of(expr))}
        demanded = (
            substituted(expr_of(part), partial(TableColumn.of, reference.table))
            for reference in self.references
            for predicate in reference.predicates
            for part in conjuncts(predicate)
        )
        return [expr for expr in demanded if predicate_of(expr) not in own]

    def columns_of(self, table: Table) -> tuple[Column, ...]:
        """A scan needs a column to count rows by, though the block may read none."""
        ids = {column.id for column in self.columns if column.table_id == table.id}
        return tuple(column for column in table.columns if column.id in ids) or table.columns[:1]

    @property
    def can_be_replaced(self) -> bool:
        return self.text is not None and not any(
            each.keeps_order or each.is_repeated for each in self.references
        )


class BlockStart(NamedTuple):
    """The pieces from here to the Leave are the block's."""

    block: QueryBlock


class BlockEnd(NamedTuple):
    block: QueryBlock
