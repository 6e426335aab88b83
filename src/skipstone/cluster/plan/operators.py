"""The operators of a query plan that is to be distributed. All expressions are SQL text.

Each operator has the quoted names of its output `columns`, such as `"r2.column0"`. No two columns
of a plan share a name, so a search of an expression's text finds the columns that it uses.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

MARK = "__mark_join_marker"
"""The column in which a MARK join says whether a row has a match."""

_COLUMN = re.compile(rf'"(?:r[0-9]+|exported_query)\.\w+"|{MARK}')


def columns_in(expressions: Iterable[str]) -> set[str]:
    """Return the columns that the expressions use, and any that a string literal only mentions."""
    return {name for each in expressions for name in _COLUMN.findall(each)}


class SourceScan(NamedTuple):
    """A scan of a table or of files. DuckDB planned it as a placeholder with this `tag`."""

    columns: Sequence[str]
    tag: str


class ConstantScan(NamedTuple):
    """Rows from `sql`, which reads no source: VALUES, or a function such as `range`."""

    columns: Sequence[str]
    sql: str


class With(NamedTuple):
    """A materialized CTE, whose `definition` runs once for all the scans of it in `body`."""

    columns: Sequence[str]
    name: str
    definition: Operator
    body: Operator


class CteScan(NamedTuple):
    """A scan of the CTE that an enclosing `With` defines under this `name`."""

    columns: Sequence[str]
    name: str


class Filter(NamedTuple):
    """The rows of `source` for which the `condition` is true."""

    columns: Sequence[str]
    source: Operator
    condition: str


class Project(NamedTuple):
    """A select list, with an item for each column. An item that unnests a list changes the rows."""

    columns: Sequence[str]
    source: Operator
    items: Sequence[str]


class Lateral(NamedTuple):
    """A lateral join of each row with a table function. `join` is the whole JOIN clause."""

    columns: Sequence[str]
    source: Operator
    join: str


class Window(NamedTuple):
    """A select list with window functions. `keys` are the PARTITION BY terms common to all."""

    columns: Sequence[str]
    source: Operator
    items: Sequence[str]
    keys: Sequence[str]


class AggregateCall(NamedTuple):
    """One call of an aggregate function, such as `sum(x) FILTER (WHERE y)`.

    Attributes:
        text: The whole call.
        ending: Its FILTER clause, if any.
        is_plain: Whether it has neither DISTINCT nor ORDER BY.
    """

    text: str
    function: str
    arguments: Sequence[str]
    ending: str
    is_plain: bool


class Aggregate(NamedTuple):
    """A GROUP BY, or an aggregate over all rows.

    Attributes:
        items: The select list, in terms of the names in `groups` and `calls`.
        groups: The grouping expressions, each under a new name.
        calls: The aggregate calls, each under a new name.
        sets: A GROUPING SETS clause over the groups' names, or None for an ordinary GROUP BY.
    """

    columns: Sequence[str]
    source: Operator
    items: Sequence[str]
    groups: Mapping[str, str]
    calls: Mapping[str, AggregateCall]
    sets: str | None


class Distinct(NamedTuple):
    """DISTINCT ON: for each value of the `keys`, the first row by `order`, which may be empty."""

    columns: Sequence[str]
    source: Operator
    keys: Sequence[str]
    order: str


class Sort(NamedTuple):
    """ORDER BY, LIMIT and OFFSET. For a LIMIT or an OFFSET alone, `order` is empty."""

    columns: Sequence[str]
    source: Operator
    order: str
    limit: int | None
    offset: int


class Equality(NamedTuple):
    """An equi-join key: an expression of each side, compared by = or IS NOT DISTINCT FROM."""

    left: str
    right: str
    operator: str


class Join(NamedTuple):
    """A join, with `right` as the side that DuckDB has chosen for the hash table.

    Attributes:
        kind: Such as INNER, SEMI, MARK or ASOF LEFT.
        keys: The equalities between the sides that are conjuncts of `condition`.
    """

    columns: Sequence[str]
    kind: str
    left: Operator
    right: Operator
    condition: str
    keys: Sequence[Equality]


class SetOperation(NamedTuple):
    """A set operation of one `kind`, such as UNION ALL or EXCEPT, over two or more `parts`."""

    columns: Sequence[str]
    kind: str
    parts: Sequence[Operator]


Operator = (
    SourceScan | ConstantScan | With | CteScan | Filter | Project | Lateral | Window | Aggregate
    | Distinct | Sort | Join | SetOperation
)  # fmt: skip


def keeps_every_row(plan: Operator) -> bool:
    """Whether the plan only scans, projects and sorts, with no filter, join or limit."""
    if isinstance(plan, Project) or (isinstance(plan, Sort) and plan.limit is None):
        return keeps_every_row(plan.source)
    return isinstance(plan, SourceScan)
