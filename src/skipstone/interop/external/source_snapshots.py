"""Keeps each external table at one state for the length of a transaction.

The table's source, the files that others write, is polled when the transaction first names the
table. The resulting diff, which says how the source differs from the catalog, is then applied to
each snapshot that the transaction reads.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from skipstone.errors import Error
from skipstone.model.schema.definitions import Table
from skipstone.model.state.snapshot import Snapshot

if TYPE_CHECKING:
    from skipstone.interop.external.source_diff import SourceDiff
    from skipstone.interop.external.sources import Sources


class SourceSnapshots:
    """The state of each source when one transaction first named its table."""

    def __init__(self, sources: Callable[[], Sources]) -> None:
        self._sources = sources
        self._found: dict[str, SourceDiff | Error | None] = {}

    def poll(self, snapshot: Snapshot, tables: Iterable[Table]) -> None:
        """Find how these tables' sources have changed, unless that is known already.

        A failure is kept until the table is read, since the statement may only seem to name it.
        """
        for table in (table for table in tables if table.id not in self._found):
            try:
                self._found[table.id] = self._sources().diff(snapshot, table)
            except Error as error:
                self._found[table.id] = error

    def take(self, snapshot: Snapshot, table: Table) -> SourceDiff | None:
        """Return a table's diff for the transaction to store, and stop applying it."""
        self.poll(snapshot, [table])
        self.check(table.id)
        found, self._found[table.id] = self._found[table.id], None
        if found and not isinstance(found, Error) and found.trusts_times:
            found = self._sources().diff(snapshot, table, may_trust_times=False)
        return found.rebased(snapshot) if found and not isinstance(found, Error) else None

    def forget(self, table_id: str) -> None:
        """Drop what is known of a table's source, since the table has been replaced."""
        self._found.pop(table_id, None)

    def failure(self, table_id: str) -> Error | None:
        return found if isinstance(found := self._found.get(table_id), Error) else None

    def check(self, table_id: str) -> None:
        if failure := self.failure(table_id):
            raise failure

    def apply_to(self, snapshot: Snapshot) -> Snapshot:
        """Return the snapshot with every source's changes applied."""
        if not self._found:
            return snapshot
        diffs = [
            diff
            for found in self._found.values()
            if found and not isinstance(found, Error) and (diff := found.rebased(snapshot))
        ]
        return self._sources().with_diffs(snapshot, diffs) if diffs else snapshot
