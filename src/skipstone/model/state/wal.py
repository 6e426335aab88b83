"""The log: a table's write-ahead log, of committed rows that are in no cube yet.

A small write appends an entry here instead of writing Parquet. Queries read the log together with
the cubes, and a flush later turns its entries into a cube.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class WalEntry:
    """One record of a table's log: rows with consecutive ids, as an Arrow IPC stream.

    The rows are in id order, from `first_row` up to but not including `end_row`.

    Attributes:
        size: The length of the stream, in bytes.
        body: The stream itself, if it is small enough to be stored in the catalog.
        folder_id: For a larger stream, the folder that holds it as a file.
    """

    table_id: str
    first_row: int
    end_row: int
    size: int
    checksum: int
    body: bytes | None = None
    folder_id: str | None = None


class Log:
    """A table's log entries at one version, in order of row id. It never changes.

    The ids may have gaps, since a large write goes straight to a cube without flushing the log
    first. For example, the log can hold the ids 0-9 and 1,000,010-1,000,019, and a cube those
    between.
    """

    def __init__(self, entries: Iterable[WalEntry] = ()) -> None:
        self._shared = sorted(entries, key=lambda entry: entry.first_row)
        self._count = len(self._shared)
        self.rows = sum(entry.end_row - entry.first_row for entry in self._shared)
        self.bytes = sum(entry.size for entry in self._shared)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, position: int) -> WalEntry:
        return self._shared[range(self._count)[position]]

    def entries(self) -> list[WalEntry]:
        return self._shared[: self._count]

    @property
    def end_row(self) -> int:
        return self[-1].end_row if self else 0

    def appended(self, entry: WalEntry) -> Log:
        """Return a log with one more entry at its end.

        The new log shares this one's list where it can, and each log reads only its own prefix.
        Otherwise a long transaction would copy the whole list at each write.
        """
        if self and len(self._shared) == self._count:
            self._shared.append(entry)
        if not self or self._shared[self._count] is not entry:
            return Log([*self.entries(), entry])
        longer = Log()
        longer._shared, longer._count = self._shared, self._count + 1
        longer.rows = self.rows + entry.end_row - entry.first_row
        longer.bytes = self.bytes + entry.size
        return longer

    def contiguous_groups(self) -> list[list[WalEntry]]:
        """Return the entries in groups, each of which has consecutive row ids."""
        groups: list[list[WalEntry]] = []
        for entry in self.entries():
            if groups and groups[-1][-1].end_row == entry.first_row:
                groups[-1].append(entry)
            else:
                groups.append([entry])
        return groups
