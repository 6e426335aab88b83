"""Plan fragments: SQL that has yet to run, with the splits into which its input divides.

Workers can run the SQL on any of the splits, with no exchange of rows between them. A fragment with
no splits runs on the coordinator, which is the connection's own process. Nothing here runs a
fragment: the methods only wrap its SQL or regroup its splits.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from skipstone.cluster.tasks.task_inputs import InputReader, InputSplit, TaskInput

Parts = Mapping[str, Sequence[Any]]
"""The parts to read of each input, such as files or stored batches of rows, by the input's name."""

PartitionKeys = tuple[frozenset[str], ...]
"""For each key that rows are hash-partitioned by, the SQL expressions known to equal that key."""

DUMMY_COLUMN = '"r0.nothing"'
"""The only column of a fragment whose rows are just counted, since SQL needs at least one."""


class Split(NamedTuple):
    """The smallest share of a fragment that can go to a worker. It may read several inputs.

    Attributes:
        affinity: Picks the preferred worker. It is the path of the file that is read, or any
            number.
    """

    affinity: str | int
    rows: int
    parts: Parts


@dataclass(frozen=True)
class Fragment:
    """A piece of a plan that can run on each of its splits separately.

    Its rows are the union of what `sql` gives for each split. A task may also run `sql` over
    several splits at once, so the plan's later steps must be right for any such grouping.

    Attributes:
        columns: The quoted names of the result's columns.
        shared: The parts that every task reads in full, such as the broadcast side of a join. They
            have `shared_rows` rows.
        splits: None if the fragment runs just once, on the coordinator.
        keys: If there are any, split n has all the rows whose keys hash to partition n.
        is_ordered: Whether one process would give the rows in the order of the splits.
    """

    sql: str
    columns: Sequence[str]
    inputs: tuple[TaskInput, ...] = ()
    shared: Parts = field(default_factory=dict)
    splits: Sequence[Split] | None = None
    keys: PartitionKeys = ()
    is_ordered: bool = False
    shared_rows: int = 0

    @staticmethod
    def from_splits(
        source: TaskInput, columns: Sequence[str], input_splits: Iterable[InputSplit]
    ) -> Fragment:
        """Return a fragment that reads the input in these splits, under these column names."""
        splits = [
            Split(each.affinity, each.rows, {source.name: each.parts}) for each in input_splits
        ]
        return Fragment(
            _scan_sql(source, columns), columns, (source,), splits=splits, is_ordered=True
        )

    @staticmethod
    def from_shared(
        source: TaskInput, columns: Sequence[str], parts: Sequence[Any], rows: int
    ) -> Fragment:
        """Return a fragment that reads all these parts of the input at once."""
        shared = {source.name: parts}
        return Fragment(_scan_sql(source, columns), columns, (source,), shared, shared_rows=rows)

    @property
    def is_single(self) -> bool:
        """Whether the fragment has no splits, and so runs once, on the coordinator."""
        return self.splits is None

    @property
    def rows(self) -> int:
        """The number of rows that the fragment reads, not the number that it gives."""
        return self.shared_rows if self.splits is None else sum(each.rows for each in self.splits)

    def followed_by(self, clauses: str) -> Fragment:
        """Return the fragment with clauses such as WHERE or LIMIT applied to its result."""
        return replace(self, sql=f"FROM ({self.sql}) {clauses}")

    def select(self, items: Mapping[str, str], clauses: str = "") -> Fragment:
        """Return a projection of the fragment. `items` maps each new column to its expression.

        The result stays partitioned only if every partition key is still among its columns.
        """
        items = items or {DUMMY_COLUMN: "true"}
        listed = ", ".join(n if n == each else f"{each} AS {n}" for n, each in items.items())
        keys = (frozenset(n for n, each in items.items() if each in key) for key in self.keys)
        sql = f"SELECT {listed} FROM ({self.sql}) {clauses}"
        return replace(self, sql=sql, columns=list(items), keys=_if_complete(tuple(keys)))

    def only(self, needed: Collection[str]) -> Fragment:
        """Return the fragment without the columns that are not needed."""
        kept = {name: name for name in self.columns if name in needed}
        return self if len(kept) == len(self.columns) else self.select(kept)

    def renamed(self, names: Sequence[str]) -> Fragment:
        return self.select(dict(zip(names, self.columns, strict=True)))

    def is_partitioned_by(self, expressions: Collection[str]) -> bool:
        """Whether rows that are equal in all these expressions are certain to be in one split."""
        return self.is_single or (
            bool(self.keys) and not any(k.isdisjoint(expressions) for k in self.keys)
        )

    def as_one_split(self) -> Fragment:
        return self.coalesced(2 * self.rows + 1)

    def coalesced(self, rows: int) -> Fragment:
        """Return the fragment with adjacent splits merged, so that each has about `rows` rows."""
        groups: list[list[Split]] = []
        size = 0
        for split in self.splits or ():
            if not groups or size + split.rows / 2 > rows:
                groups.append([])
                size = 0
            groups[-1].append(split)
            size += split.rows
        return replace(
            self, splits=[merge_splits(group, at) for at, group in enumerate(groups)], keys=()
        )


def merge_splits(splits: Sequence[Split], affinity: int = 0) -> Split:
    """Return one split that reads all the parts of these splits, in order."""
    parts: dict[str, list[Any]] = {}
    for split in splits:
        for name, own in split.parts.items():
            parts.setdefault(name, []).extend(own)
    return Split(affinity, sum(each.rows for each in splits), parts)


def combine_fragments(sql: str, columns: Sequence[str], fragments: Sequence[Fragment]) -> Fragment:
    """Return a fragment for `sql`, which is a query over the SQL of these fragments.

    If several of them have splits, they must be partitioned alike: split n of the result reads
    split n of each.
    """
    divided = [each.splits for each in fragments if each.splits is not None]
    splits = divided[0] if divided else None
    if len(divided) > 1:
        splits = [merge_splits(each, at) for at, each in enumerate(zip(*divided, strict=True))]
    inputs = {each.name: each for fragment in fragments for each in fragment.inputs}
    shared = {name: parts for fragment in fragments for name, parts in fragment.shared.items()}
    rows = sum(each.shared_rows for each in fragments)
    return Fragment(sql, columns, tuple(inputs.values()), shared, splits, shared_rows=rows)


def bind_inputs(
    sql: str, inputs: Sequence[TaskInput], parts: Parts, reader: InputReader | None
) -> str:
    """Return `sql` with each input defined as a CTE that reads these parts.

    With no `reader`, the inputs are empty, which is enough to find the result's types.
    """
    named = (
        f"{each.name} AS NOT MATERIALIZED ({each.query(parts.get(each.name, ()), reader)})"
        for each in inputs
    )
    return f"WITH {', '.join(named)} FROM ({sql})" if inputs else sql


def _scan_sql(source: TaskInput, columns: Sequence[str]) -> str:
    return f"FROM {source.name} AS own({', '.join(columns)})"


def _if_complete(keys: PartitionKeys) -> PartitionKeys:
    """Return the keys, or none at all if some key has no expression left."""
    return keys if all(keys) else ()
