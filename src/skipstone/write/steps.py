"""The step by which rows are added and deleted."""

from __future__ import annotations

from dataclasses import replace

from pyroaring import BitMap64

from skipstone.errors import ConflictError
from skipstone.model.change import Change, Part
from skipstone.model.cube import Cube
from skipstone.model.deaths import Deaths
from skipstone.model.definitions import Table
from skipstone.model.log import Entry
from skipstone.model.snapshot import Snapshot
from skipstone.write.transaction import Transaction, check_unchanged

Batch = Cube | Entry
"""New rows, with ids from 0 until they are placed."""


def placed(batch: Batch | None, table: Table, snapshot: Snapshot) -> list[Part]:
    """After the table's last row."""
    if batch is None:
        return []
    first = snapshot.contents(table).next_row
    if isinstance(batch, Entry):
        return [Entry(table.id, first, first + batch.end_row, batch.body, batch.checksum)]
    cube = replace(batch, table_id=table.id, layout_id=table.id, built_at=snapshot.version)
    return [replace(cube, first_row=first, end_row=first + batch.end_row)]


def write(
    transaction: Transaction,
    operation: str,
    table: Table,
    batch: Batch | None,
    dead: BitMap64 | None = None,
) -> None:
    """`dead` are ids of live rows, as the transaction sees them."""
    began = transaction.base.version
    next_row = transaction.snapshot.contents(table).next_row
    settled = transaction.settled_rows(table)

    def step(snapshot: Snapshot) -> Change | None:
        check_unchanged(snapshot, table)
        add = placed(batch, table, snapshot)
        if not dead:
            return Change(operation, add) if add else None
        contents = snapshot.contents(table)
        own = dead & BitMap64(range(settled, next_row))
        ids = dead - own | own.shift(contents.next_row - next_row)
        newer = (each for each in contents.dead.records if each.died_at > began)
        if snapshot.version > began and any(ids.intersect(each.ids) for each in newer):
            raise ConflictError(
                f'Another transaction has updated or deleted the same rows of "{table.name}".'
            )
        absorbed = contents.dead.absorbed_by(len(ids))
        ids = ids.union(*(each.ids for each in absorbed))
        return Change(operation, [*add, Deaths.of(table.id, ids, snapshot.version + 1)], absorbed)

    transaction.apply(step)
