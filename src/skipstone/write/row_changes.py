"""The pending operation that adds rows to a table and deletes rows from it.

A *pending operation* is a function from a snapshot to a change, which the commit replays if other
transactions have committed first. So the ids of a transaction's new rows are *provisional*: they
move up, past the rows that the others have added.
"""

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
    """Rows that are written but not yet in a table: one log entry, or a cube for each partition.

    Their ids count from 0. They get their place in the table's ids when the operation is applied.
    """

    parts: Sequence[Cube | WalEntry] = ()

    @property
    def rows(self) -> int:
        return self.parts[-1].end_row if self.parts else 0

    def appended_to(self, table: Table, snapshot: Snapshot) -> list[MetadataEntry]:
        """Return the parts with ids that follow the table's last one in this snapshot."""
        first = snapshot.table_data(table).next_row
        parts: list[MetadataEntry] = []
        for part in self.parts:
            if isinstance(part, Cube):
                part = replace(part, layout_id=table.id, built_at=snapshot.version)
            first_row, end_row = first + part.first_row, first + part.end_row
            parts.append(replace(part, table_id=table.id, first_row=first_row, end_row=end_row))
        return parts


def rebase_ids(ids: BitMap64, first_provisional: int, shift: int) -> BitMap64:
    """Return the ids as they are after other transactions have added `shift` rows.

    Committed ids stay, and provisional ones move up. With `first_provisional` 100 and `shift` 10,
    the ids {7, 100, 101} become {7, 110, 111}.
    """
    if not (shift and ids):
        return ids
    provisional = ids & BitMap64(range(first_provisional, ids.max() + 1))
    return ids - provisional | provisional.shift(shift)


def row_change(
    operation: str,
    table: Table,
    snapshot: Snapshot,
    pending_rows: PendingRows,
    deleted: BitMap64 | None,
) -> Change | None:
    """Return the change that appends the rows and deletes the ids, or None if it is empty."""
    add = pending_rows.appended_to(table, snapshot)
    if not deleted:
        return Change(operation, add) if add else None
    # Small deletion vectors are merged into the new one, so that a table never has many.
    absorbed = snapshot.table_data(table).deleted.absorbed_by(len(deleted))
    ids = deleted.union(*(each.ids for each in absorbed))
    return Change(
        operation, [*add, DeletionVector.from_ids(table.id, ids, snapshot.version + 1)], absorbed
    )


def apply_row_changes(
    transaction: Transaction,
    operation: str,
    table: Table,
    pending_rows: PendingRows,
    deleted: BitMap64 | None = None,
) -> None:
    """Add to the transaction an operation that appends these rows and deletes these ids.

    `deleted` are ids of live rows, as the transaction sees them. The commit conflicts if another
    transaction has deleted any of them by then.
    """
    next_row = transaction.snapshot.table_data(table).next_row
    first_provisional = transaction.first_provisional_id(table)

    def apply_to(snapshot: Snapshot) -> Change | None:
        check_unchanged(snapshot, table)
        table_data = snapshot.table_data(table)
        ids = deleted and rebase_ids(deleted, first_provisional, table_data.next_row - next_row)
        if ids and any(ids.intersect(each.ids) for each in table_data.deleted.vectors):
            raise ConflictError(
                f'Another transaction has updated or deleted the same rows of "{table.name}".'
            )
        return row_change(operation, table, snapshot, pending_rows, ids)

    transaction.apply(apply_to)
