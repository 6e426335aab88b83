"""Query blocks: SELECTs that only join, filter and group the lake's tables, in a normal form.

Materialized views are matched one query block at a time. All the expressions of a query block are
in terms of its tables' columns, so two query blocks can be compared whatever their aliases, and
whatever the order of their joins and conditions. A subquery or view that only joins and filters is
merged into the query block that reads it. These two give the same query block:

    SELECT x, count(*) FROM (SELECT a AS x FROM t WHERE b > 0) GROUP BY 1
    SELECT t.a AS x, count(*) FROM t WHERE t.b > 0 GROUP BY t.a

A table may be joined several times. Each *occurrence* of it has a name: the first has the table's
id, and the others that with a number. They are numbered by their joins, and not by their place in
the text.

A statement is rewritten through a *template*: its text as a list of parts, some of which are holes
or markers. This module also has the markers that surround a query block there.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain, count
from typing import Any, NamedTuple

from skipstone.common.identifiers import fold_case
from skipstone.common.lru import LruCache
from skipstone.model.schema.definitions import Column, Table, View
from skipstone.plan.analysis.opaque_operands import outer_names
from skipstone.plan.analysis.table_refs import Order, TableRef
from skipstone.plan.expr.constants import ConstantExpr, Parameter
from skipstone.plan.expr.expressions import (
    Expr,
    FunctionExpr,
    columns_in,
    subexpressions,
    substituted,
)
from skipstone.plan.expr.parameterize import LiteralSlot
from skipstone.plan.expr.predicates import conjuncts, expr_of, predicate_of
from skipstone.sql.quoting import identifier

COUNT, SUM, AVG, MIN, MAX = AGGREGATES = ("COUNT", "SUM", "AVG", "MIN", "MAX")
_MAX_CACHED_MATCHES = 64
DISTINCT = " DISTINCT"
COUNT_STAR = FunctionExpr(COUNT, ("count(*)",), ())


@dataclass(frozen=True)
class TableColumn(Column):
    """A column of one occurrence of a table in a query block."""

    occurrence: str = ""

    @staticmethod
    def from_column(occurrence: str, column: Column) -> TableColumn:
        return TableColumn(column.id, column.name, "", column.type, occurrence=occurrence)


def next_occurrence(table: Table, taken: Container[str]) -> str:
    """Return the first name for an occurrence of the table that is not taken."""
    names = chain([table.id], (f"{table.id}#{number}" for number in count(2)))
    return next(name for name in names if name not in taken)


def column_sql(column: Column) -> str:
    """Return a column's quoted name. For a `TableColumn`, it is "<occurrence> <column id>"."""
    if isinstance(column, TableColumn):
        return f'"{column.occurrence} {column.id}"'
    return identifier(column.name)


def aggregate(name: str, argument: Expr, is_distinct: bool = False) -> FunctionExpr:
    opening = f"{name.lower()}({'DISTINCT ' * is_distinct}"
    return FunctionExpr(name + DISTINCT * is_distinct, (opening, ")"), (argument,))


def is_aggregate(expr: Expr) -> bool:
    return isinstance(expr, FunctionExpr) and expr.name.removesuffix(DISTINCT) in AGGREGATES


def aggregates_in(*exprs: Expr) -> list[FunctionExpr]:
    parts = (part for expr in exprs for part in subexpressions(expr))
    return [part for part in parts if isinstance(part, FunctionExpr) and is_aggregate(part)]


def and_parts(expr: Expr) -> Iterator[Expr]:
    """Yield the parts of the expression that are joined by AND, at any depth."""
    if isinstance(expr, FunctionExpr) and expr.name == "AND":
        for argument in expr.arguments:
            yield from and_parts(argument)
    else:
        yield expr


@dataclass(eq=False)
class QueryBlock:
    """One SELECT that only joins, filters and groups tables of the lake.

    Attributes:
        occurrences: Its table references, by the name of each occurrence.
        conditions: The conjuncts of its WHERE and of all its joins.
        items: The select list.
        names: The case-folded name of each item, or None for an expression with no alias.
        group_keys: The GROUP BY expressions. They are empty for an aggregate of all rows, and None
            if the SELECT does not aggregate. A plain SELECT DISTINCT usually becomes a GROUP BY of
            its items.
        group_sets: If there are several grouping sets, the positions in `group_keys` of each.
        orders: The ORDER BY. A constant there is a position in the select list.
        limits: LIMIT and OFFSET, each as its keyword and its count.
        subqueries: The template parts of each subquery in `conditions` and `having`, by its number.
        ignores_repeats: Whether it is the subquery of an IN or EXISTS, and only joins and filters.
            It then does not matter how often it gives a row.
        text: The SELECT as it was written, as a list of SQL strings and of holes for tables,
            literals and parameters. It is None if the SELECT cannot be replaced by a read of a
            materialized view: `views` is empty, the SELECT must stay as written, or its position in
            the statement was not found.
        views: The candidates for answering the SELECT: the materialized views that read some of its
            tables, all the columns that it needs of those, and no column of any other table.
            Matching has yet to test them.
        view_id: If the SELECT is the whole query of a view, that view's id. Otherwise "".
        matches: The cache of view matching, by the values of its `constants`.
    """

    occurrences: Mapping[str, TableRef]
    conditions: tuple[Expr, ...]
    items: tuple[Expr, ...]
    names: tuple[str | None, ...]
    group_keys: tuple[Expr, ...] | None = None
    having: tuple[Expr, ...] = ()
    is_distinct: bool = False
    orders: tuple[Order, ...] = ()
    limits: tuple[tuple[str, ConstantExpr], ...] = ()
    group_sets: tuple[tuple[int, ...], ...] = ()
    subqueries: Sequence[list[Any]] = ()
    ignores_repeats: bool = False
    text: list[Any] | None = None
    views: Sequence[View] = ()
    view_id: str = ""
    matches: LruCache[Any, Any] = field(default_factory=lambda: LruCache(_MAX_CACHED_MATCHES))

    @staticmethod
    def from_table_ref(reference: TableRef) -> QueryBlock:
        """Return the query block of `SELECT * FROM` the table."""
        table = reference.table
        items = tuple(TableColumn.from_column(table.id, column) for column in table.columns)
        names = tuple(fold_case(each.name) for each in items)
        return QueryBlock({table.id: reference}, (), items, names)

    def with_occurrences(self, new_names: Mapping[str, str]) -> QueryBlock:
        """Return the query block with each of its occurrences under a new name."""
        if all(old == new for old, new in new_names.items()):
            return self

        def moved(expr: Expr) -> Expr:
            return substituted(expr, lambda c: TableColumn.from_column(new_names[c.occurrence], c))

        return replace(
            self,
            occurrences={new_names[name]: each for name, each in self.occurrences.items()},
            conditions=tuple(map(moved, self.conditions)),
            items=tuple(map(moved, self.items)),
            group_keys=self.group_keys and tuple(map(moved, self.group_keys)),
            having=tuple(map(moved, self.having)),
            orders=tuple(each._replace(expr=moved(each.expr)) for each in self.orders),
        )

    def with_canonical_occurrences(self) -> QueryBlock:
        """Return the query block with the occurrences of each table numbered by their joins.

        A query and a view then name them alike. If they do not, they only fail to match.
        """
        joins: dict[str, list[tuple[int, str, int]]] = {name: [] for name in self.occurrences}
        for expr in self.conditions:
            if isinstance(expr, FunctionExpr) and expr.name == "=":
                for own, other in (expr.arguments, expr.arguments[::-1]):
                    if isinstance(own, TableColumn) and isinstance(other, TableColumn):
                        partner = self.tables[other.occurrence].id
                        joins[own.occurrence].append((own.id, partner, other.id))
        new_names: dict[str, str] = {}
        for name in sorted(joins, key=lambda name: sorted(joins[name])):
            new_names[name] = next_occurrence(self.tables[name], new_names.values())
        return self.with_occurrences(new_names)

    @property
    def references(self) -> list[TableRef]:
        return list(self.occurrences.values())

    @property
    def passes_rows(self) -> bool:
        """Whether it only joins and filters, with no grouping, DISTINCT, ORDER BY or LIMIT."""
        return self.group_keys is None and not (self.is_distinct or self.orders or self.limits)

    @cached_property
    def tables(self) -> dict[str, Table]:
        """The tables that the query block reads, by occurrence."""
        return {name: each.table for name, each in self.occurrences.items()}

    @cached_property
    def outer_names(self) -> set[str]:
        """The columns or tables of the queries around it that its conditions name."""
        return outer_names(*self.conditions)

    @cached_property
    def results(self) -> tuple[Expr, ...]:
        """The expressions of the select list, GROUP BY, HAVING and ORDER BY."""
        return (*self.items, *(self.group_keys or ()), *self.having, *(o.expr for o in self.orders))

    @cached_property
    def columns(self) -> frozenset[TableColumn]:
        return frozenset(c for expr in (*self.results, *self.conditions) for c in columns_in(expr))

    @cached_property
    def constants(self) -> list[LiteralSlot | Parameter]:
        """The literals and parameters in `results`, which may vary between executions."""
        exprs = (each for expr in self.results for each in subexpressions(expr))
        parts = (part for each in exprs if isinstance(each, ConstantExpr) for part in each.parts)
        return [each for each in parts if isinstance(each, LiteralSlot | Parameter)]

    @cached_property
    def hints(self) -> list[Expr]:
        """The further conditions that the queries around it have pushed down to its tables.

        A row that fails one can be left out, but need not be. Read this only once the whole
        statement is analysed.
        """
        own = {each for expr in self.conditions for each in conjuncts(predicate_of(expr))}
        demanded = (
            substituted(expr_of(part), partial(TableColumn.from_column, occurrence))
            for occurrence, reference in self.occurrences.items()
            for predicate in reference.predicates
            for part in conjuncts(predicate)
        )
        return [expr for expr in demanded if predicate_of(expr) not in own]

    def columns_of(self, occurrence: str) -> tuple[Column, ...]:
        """Return the columns that it reads of a table: at least one, so a scan can count rows."""
        table = self.tables[occurrence]
        ids = {column.id for column in self.columns if column.occurrence == occurrence}
        return tuple(column for column in table.columns if column.id in ids) or table.columns[:1]

    @property
    def can_be_replaced(self) -> bool:
        """Whether a materialized view may be read in the place of its text."""
        return self.text is not None and not any(
            each.keeps_order or each.is_repeated for each in self.references
        )


class QueryBlockStart(NamedTuple):
    """A template part that marks where the text of a query block starts."""

    query_block: QueryBlock


class QueryBlockEnd(NamedTuple):
    """A template part that marks where the text of a query block ends."""

    query_block: QueryBlock
