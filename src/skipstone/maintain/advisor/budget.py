"""What a budget leaves."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from skipstone.model.schema.definitions import Index, Table, View
from skipstone.model.state.snapshot import Snapshot
from skipstone.sql.ast_statements import Budget


def extras_of(snapshot: Snapshot, table: Table) -> Iterator[tuple[Index | View, int]]:
    """Its indexes, and the views of which it is the largest table, with their bytes."""
    definitions, contents = snapshot.definitions, snapshot.contents(table)
    for index in definitions.indexes(table):
        summaries = contents.summaries.get(index.id, {}).values()
        yield index, contents.cubes(index.id).bytes + sum(each.size for each in summaries)
    for view in definitions.views_of(table):
        read = (definitions.relations[need.schema, need.name] for need in view.needs)
        tables = (each for each in read if isinstance(each, Table))
        if max(tables, key=lambda each: snapshot.contents(each).live_rows).id == table.id:
            yield view, snapshot.contents(view).own.bytes


class Room:
    """For the indexes and views of these tables: of each by itself, or of all together."""

    def __init__(self, budget: Budget, snapshot: Snapshot, tables: Sequence[Table]) -> None:
        self._is_shared = not budget.is_factor
        self._left: dict[str, float] = {"": budget.amount}
        for table in tables:
            if budget.is_factor:
                self._left[table.id] = (budget.amount - 1) * snapshot.contents(table).own.bytes
            self.take(table, sum(size for _, size in extras_of(snapshot, table)))

    def take(self, table: Table, size: int) -> None:
        self._left[self._key(table)] -= size

    def has(self, sizes: Iterable[tuple[Table, float]]) -> bool:
        left: dict[str, float] = {}
        for table, size in sizes:
            key = self._key(table)
            left[key] = left.get(key, self._left[key]) - size
        return all(each >= 0 for each in left.values())

    def _key(self, table: Table) -> str:
        return "" if self._is_shared else table.id
