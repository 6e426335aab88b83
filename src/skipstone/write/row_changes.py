"""The step by which rows are added and deleted."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pyroaring import BitMap64

from skipstone.errors import ConflictError
from skipstone.model.schema.definitions import Table
from skipstone.model.state.change import Change, MetadataEntry
from skipstone.model.state.cube import Cube
from skipstone.model.state.deletion_vectors import DeletionVector
from skipstone.model.state.snapshot import Snapshot
from skipstone.model.state.wal import WalEntry
from skipstone.write.transaction import Transaction, check_unchanged


@dataclass(frozen=True)
class PendingRows:
    """New rows, with ids from 0 until they are placed: an entry, or a cube for each partition."""

    parts: Sequence[Cube | WalEntry] = ()

    @property
    def rows(self) -> int:
        return self.parts[-1].end_row if self.parts else 0

    def placed(self, table: Table, snapshot: Snapshot) -> list[MetadataEntry]:
        """After the table's last row."""
        first = snapshot.table_data(table).next_row
        parts: list[MetadataEntry] = []
        for part in self.parts:
            if isinstance(part, Cube):
                part = replace(part, layout_id=table.id, built_at=snapshot.version)
            first_row, end_row = first + part.first_row, first + part.end_row
            parts.append(replace(part, table_id=table.id, first_row=first_row, end_row=end_row))
        return parts


def moved(ids: BitMap64, settled: int, shift: int) -> BitMap64:
    """Where provisional ids, which start at `settled`, are after others have added rows."""
    if not (shift and ids):
        return ids
    own = ids & BitMap64(range(settled, ids.max() + 1))
    return ids - own | own.shift(shift)


def change_of(
    operation: str, table: Table, snapshot: Snapshot, batch: PendingRows, deleted: BitMap64 | None
) -> Change | None:
    add = batch.placed(table, snapshot)
    if not deleted:
        return Change(operation, add) if add else None
    absorbed = snapshot.table_data(table).deleted.absorbed_by(len(deleted))
    ids = deleted.union(*(each.ids for each in absorbed))
    return Change(
        operation, [*add, DeletionVector.of(table.id, ids, snapshot.version + 1)], absorbed
    )


def write(
    transaction: Transaction,
    operation: str,
    table: Table,
    batch: PendingRows,
    deleted: BitMap64 | None = None,
) -> None:
    """`dead` are ids of live rows, as the transaction sees them."""
    next_row = transaction.snapshot.table_data(table).next_row
    settled = transaction.settled_rows(table)

    def step(snapshot: Snapshot) -> Change | None:
        check_unchanged(snapshot, table)
        table_data = snapshot.table_data(table)
        ids = deleted and moved(deleted, settled, table_data.next_row - next_row)
        if ids and any(ids.intersect(each.ids) for each in table_data.deleted.records):
            raise ConflictError(
                f'Another transaction has updated or deleted the same rows of "{table.name}".'
            )
        return change_of(operation, table, snapshot, batch, ids)

    transaction.apply(step)
