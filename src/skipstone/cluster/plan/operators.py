"""A query's plan, as operators over expressions in SQL. No two columns have the same name."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

MARK = "__mark_join_marker"
"""The column in which a MARK join says whether a row has a match."""

_COLUMN = re.compile(rf'"(?:r[0-9]+|exported_query)\.\w+"|{MARK}')


def columns_in(expressions: Iterable[str]) -> set[str]:
    """And perhaps more, out of their literals."""
    return {name for each in expressions for name in _COLUMN.findall(each)}


class SourceScan(NamedTuple):
    """Of a source of rows that was given this `tag`."""

    columns: Sequence[str]
    tag: str


class ConstantScan(NamedTuple):
    """`sql` reads no source."""

    columns: Sequence[str]
    sql: str


class With(NamedTuple):
    columns: Sequence[str]
    name: str
    definition: Operator
    body: Operator


class CteScan(NamedTuple):
    """The rows to which a `With` has given the name."""

    columns: Sequence[str]
    name: str


class Filter(NamedTuple):
    columns: Sequence[str]
    source: Operator
    condition: str


class Project(NamedTuple):
    """An item may unnest a list."""

    columns: Sequence[str]
    source: Operator
    items: Sequence[str]


class Lateral(NamedTuple):
    """Each row with those that a table function gives for it."""

    columns: Sequence[str]
    source: Operator
    join: str


class Window(NamedTuple):
    """All of its windows are partitioned by the `keys`, and perhaps by more."""

    columns: Sequence[str]
    source: Operator
    items: Sequence[str]
    keys: Sequence[str]


class AggregateCall(NamedTuple):
    """An aggregate, as `text`. `ending` is its FILTER. A plain one has no DISTINCT or ORDER BY."""

    text: str
    function: str
    arguments: Sequence[str]
    ending: str
    is_plain: bool


class Aggregate(NamedTuple):
    """In the `items`, the names that `groups` and `calls` give stand for their values.

    `sets` are grouping sets of those names, unless there is just the one of all the groups.
    """

    columns: Sequence[str]
    source: Operator
    items: Sequence[str]
    groups: Mapping[str, str]
    calls: Mapping[str, AggregateCall]
    sets: str | None


class Distinct(NamedTuple):
    """For each value of the keys, the first row in that order."""

    columns: Sequence[str]
    source: Operator
    keys: Sequence[str]
    order: str


class Sort(NamedTuple):
    """The `order` may be empty."""

    columns: Sequence[str]
    source: Operator
    order: str
    limit: int | None
    offset: int


class Equality(NamedTuple):
    left: str
    right: str
    operator: str


class Join(NamedTuple):
    """DuckDB would build its hash table of the `right`. `keys` are a part of the `condition`."""

    columns: Sequence[str]
    kind: str
    left: Operator
    right: Operator
    condition: str
    keys: Sequence[Equality]


class SetOperation(NamedTuple):
    """`kind` is such as UNION ALL or EXCEPT."""

    columns: Sequence[str]
    kind: str
    parts: Sequence[Operator]


Operator = (
    SourceScan | ConstantScan | With | CteScan | Filter | Project | Lateral | Window | Aggregate
    | Distinct | Sort | Join | SetOperation
)  # fmt: skip


def keeps_every_row(plan: Operator) -> bool:
    """Whether it only scans, computes and sorts."""
    if isinstance(plan, Project) or (isinstance(plan, Sort) and plan.limit is None):
        return keeps_every_row(plan.source)
    return isinstance(plan, SourceScan)
