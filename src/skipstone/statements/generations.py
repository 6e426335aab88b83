"""Statements that give a table all new rows, whose ids count from 0 again. Its indexes stay."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from skipstone.index.registry import is_known
from skipstone.model.change import Change, Part
from skipstone.model.cube import Cube
from skipstone.model.definitions import Index, Table
from skipstone.model.names import new_id
from skipstone.model.snapshot import Snapshot
from skipstone.statements.session import Session
from skipstone.write.rows import NewRows
from skipstone.write.transaction import changed_meanwhile
from skipstone.write.upsert import add_rows


def check_same(snapshot: Snapshot, table: Table) -> None:
    if snapshot.definitions.table(table.id) != table:
        raise changed_meanwhile(table)


def renewed(table: Table) -> Table:
    """With no row older than any column."""
    columns = tuple(replace(column, fill=None) for column in table.columns)
    return replace(table, columns=columns, generation=new_id())


def start_generation(
    session: Session,
    operation: str,
    old: Table,
    new: Table,
    rows: NewRows | None = None,
    parts: Sequence[Part] = (),
    inherits: bool = False,
) -> int:
    """`new` takes the place of `old`, with `rows`, which it counts, or with those of `parts`.

    An index goes only if a key column does. With `inherits`, each may be created again.
    """

    def step(snapshot: Snapshot) -> Change:
        check_same(snapshot, old)
        indexes = [each for each in snapshot.definitions.indexes(old) if _fits(each, new)]
        indexes = [replace(each, inherited=each.inherited or inherits) for each in indexes]
        layouts = {new.id, *(index.id for index in indexes)}
        kept = (part for part in parts if not isinstance(part, Cube) or part.layout_id in layouts)
        return Change(operation, [new, *indexes, *kept], snapshot.parts_of(old))

    session.discards_rows_of(old)
    session.transaction.apply(step)
    count = add_rows(operation, rows).given if rows else 0
    for copy in session.snapshot.definitions.layouts(new)[1:]:
        if is_known(copy.kind or "") and not session.snapshot.contents(new).cubes(copy.id).cubes:
            session.rewriter.rebuild(copy, operation)
    return count


def _fits(index: Index, table: Table) -> bool:
    columns = (table.columns_by_id.get(key.column_id) for key in index.keys)
    return all(column is not None and column.can_be_key for column in columns)
