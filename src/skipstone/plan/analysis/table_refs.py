"""The records that analysis makes about each source of a query's rows.

A *source* is a table of the lake (`TableRef`), or any other item of FROM (`OpaqueSource`).

The records say which columns and rows the query needs of a source, and which joins can prune it. A
*probe query* is a small query that runs first, to read one side's join keys. A *template part* is a
piece of the query's text, or a hole in it that each execution fills.
"""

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
    """One expression of an ORDER BY. `direction` and `nulls` are as in DuckDB's syntax tree."""

    expr: Expr
    direction: str
    nulls: str = "NULLS LAST"


class TopK(NamedTuple):
    """A LIMIT that is pushed down: of the rows that pass the filter, only the first few matter.

    Attributes:
        counts: The LIMIT and any OFFSET. Their sum is the number of rows needed.
        order: The first expression of the ORDER BY, if there is one.
    """

    counts: tuple[ConstantExpr, ...]
    order: Order | None


class MetadataAggregate(NamedTuple):
    """Aggregates that are pushed down: the query wants only count(*), min and max of a table.

    Attributes:
        counts: Whether it wants the number of rows that pass the filter.
        extremes: Each min or max, as the order in which that value comes first.
    """

    counts: bool
    extremes: tuple[Order, ...]


@dataclass(eq=False)
class TableRef:
    """One mention of a table in a query. Analysis fills it in as it goes.

    Attributes:
        columns: The columns that the query may read.
        id_names: The names of extra columns that give the row id.
        past_snapshot: An earlier version to read instead of the query's own snapshot.
        keeps_order: Whether the rows must come in the table's own order, which rules out copies.
        predicates: A row that fails any of these can be left out.
        pushdown: A limit or aggregates. If it is set, the predicates are the whole filter.
        is_repeated: Whether it is in a subquery that DuckDB may have to recognise as equal to
            another. Both must then get the same SQL, so neither is pruned.
    """

    table: Table
    columns: tuple[Column, ...]
    id_names: tuple[str, ...] = ()
    past_snapshot: Snapshot | None = None
    keeps_order: bool = False
    predicates: list[Predicate] = field(default_factory=list)
    pushdown: TopK | MetadataAggregate | None = None
    is_repeated: bool = False


Excerpt = Callable[[], list[Any] | None]
"""Returns the template parts of an item of FROM, or None if its rows may differ when run alone."""

OPAQUE_ALIAS = identifier("skipstone source")


def with_opaque_alias(parts: list[Any], aliases: Sequence[str]) -> list[Any]:
    """Return an item of FROM under `OPAQUE_ALIAS`, with these aliases for its columns."""
    return [*parts, f" AS {OPAQUE_ALIAS}" + (f"({identifiers(aliases)})" if aliases else "")]


@dataclass(eq=False)
class OpaqueSource:
    """An item of FROM that is not traced to a table, such as a data frame or a table function.

    It cannot be pruned, but a probe query can read its join keys, to prune the other side.

    Attributes:
        aliases: The aliases of its columns.
        parts: Its SQL as template parts, once `resolve` has been called. That happens only if a
            join needs the source's keys.
    """

    excerpt: Excerpt | None
    aliases: Sequence[str] = ()
    predicates: list[Predicate] = field(default_factory=list)
    parts: list[Any] | None = None

    def resolve(self) -> bool:
        """Find the source's `parts`, and return whether it can be run by itself."""
        if self.excerpt and (parts := self.excerpt()):
            self.parts = with_opaque_alias(parts, self.aliases)
        self.excerpt = None
        return self.parts is not None


class ColumnLineage(NamedTuple):
    """An *origin* of a column: the expression over one source's columns that gives its values.

    If it is `padded`, an outer join may have put NULL in its place.
    """

    source: TableRef | OpaqueSource
    expr: Expr
    padded: bool = False


class JoinFilter(NamedTuple):
    """A join condition by which one side can prune the other.

    A row of the target's source can be left out unless `target operator keys` holds for some row of
    the keys' source. An inner join on `t.a = u.b` gives two, one in each direction.
    """

    target: ColumnLineage
    keys: ColumnLineage
    operator: str = "="


class CountStar(NamedTuple):
    """A template part for a count(*) that metadata may answer. `text` is the call as written."""

    reference: TableRef
    text: str
