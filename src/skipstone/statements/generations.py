"""Statements that give a table all new rows, whose ids count from 0 again. Its indexes stay."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from skipstone.maintain.summarize import can_build
from skipstone.model.change import Change, Part
from skipstone.model.cube import Cube
from skipstone.model.definitions import Table
from skipstone.model.names import new_id
from skipstone.model.snapshot import Snapshot
from skipstone.model.summary import Summary
from skipstone.statements.session import Session
from skipstone.statements.views import check_readers
from skipstone.table.fitting import fits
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

    An index goes only if its keys no longer fit. With `inherits`, each may be created again.
    """

    def step(snapshot: Snapshot) -> Change:
        check_same(snapshot, old)
        indexes = [each for each in snapshot.definitions.indexes(old) if fits(each, new)]
        indexes = [replace(each, inherited=each.inherited or inherits) for each in indexes]
        if new.partition_by != old.partition_by:  # the partitions that were rebuilt are no more
            indexes = [replace(each, only_for=each.only_for and ()) for each in indexes]
        layouts = {new.id, *(index.id for index in indexes)}
        kept = (part for part in parts if _layout_of(part) in (None, *layouts))
        return Change(operation, [new, *indexes, *kept], snapshot.parts_of(old))

    session.discards_rows_of(old)
    session.transaction.apply(step)
    if new.columns != old.columns:
        check_readers(session, new)
    count = add_rows(operation, rows).given if rows else 0
    for index in session.snapshot.definitions.index_layouts(new):
        if can_build(session.engine, index):
            session.rewriter.build(index, operation)
    return count


def _layout_of(part: Part) -> str | None:
    if isinstance(part, Summary):
        return part.index_id
    return part.layout_id if isinstance(part, Cube) else None
