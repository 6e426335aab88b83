"""What analysis finds out about each source of a query's rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from skipstone.model.schema.definitions import Column, Table
from skipstone.model.state.snapshot import Snapshot
from skipstone.plan.expr.constants import ConstantExpr
from skipstone.plan.expr.expressions import Expr
from skipstone.plan.expr.predicates import Predicate
from skipstone.sql.quoting import identifier, identifiers


class Order(NamedTuple):
    """The other fields are as in DuckDB's syntax tree."""

    expr: Expr
    direction: str
    nulls: str = "NULLS LAST"


class TopK(NamedTuple):
    """Of the rows that pass the filter only the first few count: as many as `counts` add up to."""

    counts: tuple[ConstantExpr, ...]
    order: Order | None


class MetadataAggregate(NamedTuple):
    """The query only `counts` the rows that pass the filter, and takes their `extremes`."""

    counts: bool
    extremes: tuple[Order, ...]


@dataclass(eq=False)
class TableRef:
    """One mention of a table. If `keeps_order`, its rows must come as the table has them.

    `id_names` name more columns, of the rows' ids. `past` is read instead of the query's own
    snapshot. A row that fails one of the `predicates` can be left out. Where there is a `goal`,
    they are the whole filter. One that `is_repeated` must get the same SQL as its twin, and so
    reads all the table.
    """

    table: Table
    columns: tuple[Column, ...]
    id_names: tuple[str, ...] = ()
    past: Snapshot | None = None
    keeps_order: bool = False
    predicates: list[Predicate] = field(default_factory=list)
    goal: TopK | MetadataAggregate | None = None
    is_repeated: bool = False


Excerpt = Callable[[], list[Any] | None]
"""Gives the pieces of an item of FROM, if they surely give the same rows when run by themselves."""

FOREIGN = identifier("skipstone source")


def named(pieces: list[Any], aliases: Sequence[str]) -> list[Any]:
    return [*pieces, f" AS {FOREIGN}" + (f"({identifiers(aliases)})" if aliases else "")]


@dataclass(eq=False)
class OpaqueSource:
    """Any other item of FROM. Its `pieces` are looked for only if a join needs them."""

    excerpt: Excerpt | None
    aliases: Sequence[str] = ()
    predicates: list[Predicate] = field(default_factory=list)
    pieces: list[Any] | None = None

    def settle(self) -> bool:
        if self.excerpt and (pieces := self.excerpt()):
            self.pieces = named(pieces, self.aliases)
        self.excerpt = None
        return self.pieces is not None


class ColumnLineage(NamedTuple):
    """A term of a source's columns. With `padded`, an outer join may have put NULL in its place."""

    source: TableRef | OpaqueSource
    expr: Expr
    padded: bool = False


class JoinFilter(NamedTuple):
    """A row of `target` can be left out unless `target operator keys` holds with some row."""

    target: ColumnLineage
    keys: ColumnLineage
    operator: str = "="


class Count(NamedTuple):
    """A count(*) over a reference with Totals, as it was written."""

    reference: TableRef
    text: str
