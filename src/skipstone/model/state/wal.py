"""The write-ahead log: a table's rows that are in no cube yet."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class WalEntry:
    """The rows with ids in first_row..end_row (exclusive), in order, as an Arrow IPC stream.

    That has `size` bytes. It is the `body` or, if large, a file in the folder `folder_id`.
    """

    table_id: str
    first_row: int
    end_row: int
    size: int
    checksum: int
    body: bytes | None = None
    folder_id: str | None = None


class Log:
    """A table's entries at one version, in id order. A large write leaves a gap between two."""

    def __init__(self, entries: Iterable[WalEntry] = ()) -> None:
        self._shared = sorted(entries, key=lambda entry: entry.first_row)
        self._count = len(self._shared)
        self.rows = sum(entry.end_row - entry.first_row for entry in self._shared)
        self.bytes = sum(entry.size for entry in self._shared)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, at: int) -> WalEntry:
        return self._shared[range(self._count)[at]]

    def entries(self) -> list[WalEntry]:
        return self._shared[: self._count]

    @property
    def end_row(self) -> int:
        return self[-1].end_row if self else 0

    def plus(self, entry: WalEntry) -> Log:
        """Later logs share this one's list, or a long transaction would copy it at each write."""
        if self and len(self._shared) == self._count:
            self._shared.append(entry)
        if not self or self._shared[self._count] is not entry:
            return Log([*self.entries(), entry])
        longer = Log()
        longer._shared, longer._count = self._shared, self._count + 1
        longer.rows = self.rows + entry.end_row - entry.first_row
        longer.bytes = self.bytes + entry.size
        return longer

    def runs(self) -> list[list[WalEntry]]:
        """The entries, divided at the gaps."""
        runs: list[list[WalEntry]] = []
        for entry in self.entries():
            if runs and runs[-1][-1].end_row == entry.first_row:
                runs[-1].append(entry)
            else:
                runs.append([entry])
        return runs
