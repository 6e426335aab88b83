"""A flow is a query that is yet to run, with the way in which its inputs can be divided."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from skipstone.cluster.tasks.task_inputs import InputReader, InputSplit, TaskInput

Parts = Mapping[str, Sequence[Any]]
"""By the names of their inputs."""

PartitionKeys = tuple[frozenset[str], ...]
"""For each key, the expressions that are known to equal it."""

NOTHING = '"r0.nothing"'
"""The one column of rows that are only counted."""


class Split(NamedTuple):
    """The least work that can go to a worker."""

    home: str | int
    rows: int
    parts: Parts


@dataclass(frozen=True)
class Fragment:
    """Its rows are those that `sql` gives for each of the `units`, or for any several at once.

    Every run reads all the `shared` parts. A flow with no units runs once, on the coordinator.
    With `keys`, a unit has all the rows whose keys hash to its number. If it `is_ordered`, one
    process would give the rows in the order of the units.
    """

    sql: str
    columns: Sequence[str]
    inputs: tuple[TaskInput, ...] = ()
    shared: Parts = field(default_factory=dict)
    units: Sequence[Split] | None = None
    keys: PartitionKeys = ()
    is_ordered: bool = False
    shared_rows: int = 0

    @staticmethod
    def over(source: TaskInput, columns: Sequence[str], portions: Iterable[InputSplit]) -> Fragment:
        units = [Split(each.home, each.rows, {source.name: each.parts}) for each in portions]
        return Fragment(_named(source, columns), columns, (source,), units=units, is_ordered=True)

    @staticmethod
    def whole(
        source: TaskInput, columns: Sequence[str], parts: Sequence[Any], rows: int
    ) -> Fragment:
        shared = {source.name: parts}
        return Fragment(_named(source, columns), columns, (source,), shared, shared_rows=rows)

    @property
    def is_single(self) -> bool:
        return self.units is None

    @property
    def rows(self) -> int:
        """Those that it reads."""
        return self.shared_rows if self.units is None else sum(each.rows for each in self.units)

    def followed_by(self, clauses: str) -> Fragment:
        return replace(self, sql=f"FROM ({self.sql}) {clauses}")

    def select(self, items: Mapping[str, str], clauses: str = "") -> Fragment:
        """The expression for each column."""
        items = items or {NOTHING: "true"}
        listed = ", ".join(n if n == each else f"{each} AS {n}" for n, each in items.items())
        keys = (frozenset(n for n, each in items.items() if each in key) for key in self.keys)
        sql = f"SELECT {listed} FROM ({self.sql}) {clauses}"
        return replace(self, sql=sql, columns=list(items), keys=_if_whole(tuple(keys)))

    def only(self, needed: Collection[str]) -> Fragment:
        kept = {name: name for name in self.columns if name in needed}
        return self if len(kept) == len(self.columns) else self.select(kept)

    def renamed(self, names: Sequence[str]) -> Fragment:
        return self.select(dict(zip(names, self.columns, strict=True)))

    def is_divided_by(self, expressions: Collection[str]) -> bool:
        """Whether rows that agree in these are in one unit."""
        return self.is_single or (
            bool(self.keys) and not any(k.isdisjoint(expressions) for k in self.keys)
        )

    def as_one_unit(self) -> Fragment:
        return self.in_runs(2 * self.rows + 1)

    def in_runs(self, rows: int) -> Fragment:
        """With neighbouring units joined, so that each has about so many rows."""
        runs: list[list[Split]] = []
        size = 0
        for unit in self.units or ():
            if not runs or size + unit.rows / 2 > rows:
                runs.append([])
                size = 0
            runs[-1].append(unit)
            size += unit.rows
        return replace(self, units=[merged(run, at) for at, run in enumerate(runs)], keys=())


def merged(units: Sequence[Split], home: int = 0) -> Split:
    parts: dict[str, list[Any]] = {}
    for unit in units:
        for name, own in unit.parts.items():
            parts.setdefault(name, []).extend(own)
    return Split(home, sum(each.rows for each in units), parts)


def combined(sql: str, columns: Sequence[str], fragments: Sequence[Fragment]) -> Fragment:
    """A query over flows that are single, but for one or for several with alike keys."""
    divided = [each.units for each in fragments if each.units is not None]
    units = divided[0] if divided else None
    if len(divided) > 1:
        units = [merged(each, at) for at, each in enumerate(zip(*divided, strict=True))]
    inputs = {each.name: each for fragment in fragments for each in fragment.inputs}
    shared = {name: parts for fragment in fragments for name, parts in fragment.shared.items()}
    rows = sum(each.shared_rows for each in fragments)
    return Fragment(sql, columns, tuple(inputs.values()), shared, units, shared_rows=rows)


def runnable(
    sql: str, inputs: Sequence[TaskInput], parts: Parts, reading: InputReader | None
) -> str:
    """With no `reading`, it has no rows."""
    named = (
        f"{each.name} AS NOT MATERIALIZED ({each.query(parts.get(each.name, ()), reading)})"
        for each in inputs
    )
    return f"WITH {', '.join(named)} FROM ({sql})" if inputs else sql


def _named(source: TaskInput, columns: Sequence[str]) -> str:
    return f"FROM {source.name} AS own({', '.join(columns)})"


def _if_whole(keys: PartitionKeys) -> PartitionKeys:
    return keys if all(keys) else ()
