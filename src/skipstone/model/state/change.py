"""Changes: how one version of a lake becomes the next.

A version is a set of immutable metadata entries: definitions, cubes, log entries, deletion vectors,
summaries and refresh states (how current a materialized view is). A change removes some entries,
and then adds some.

The module also has `Commit`, which is all that one transaction stores.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from skipstone.model.schema.definitions import Definition, Index
from skipstone.model.state.cube import Cube
from skipstone.model.state.deletion_vectors import DeletionVector
from skipstone.model.state.matview_state import RefreshState
from skipstone.model.state.summary import Summary
from skipstone.model.state.wal import WalEntry

DataEntry = Cube | WalEntry | DeletionVector | Summary | RefreshState
"""A metadata entry that describes a table's data, as opposed to a definition."""
MetadataEntry = Definition | DataEntry


def owner_of(entry: MetadataEntry) -> str:
    """Return the id of the table, view or schema to whose history the entry belongs."""
    return entry.table_id if isinstance(entry, Index | DataEntry) else entry.id


def entry_key(entry: MetadataEntry) -> Hashable:
    """Return a value that identifies the entry among all those of one version.

    An id alone does not, since a clone shares the ids of its source's cubes and deletion vectors.
    """
    if isinstance(entry, WalEntry):
        return entry.table_id, entry.first_row
    if isinstance(entry, Cube | DeletionVector | Summary | RefreshState):
        return entry.table_id, entry.id
    return entry.id


def folder_of(entry: MetadataEntry) -> str | None:
    """Return the id of the folder that holds the entry's files, or None if it has none."""
    if isinstance(entry, Cube):
        return entry.id if entry.files else None
    if isinstance(entry, Summary):
        return entry.id
    return entry.folder_id if isinstance(entry, WalEntry) else None


@dataclass(frozen=True)
class Change:
    """The metadata entries that one operation removes from a snapshot, and those that it adds.

    The removals apply first. So to alter a definition, a change removes it and adds one with the
    same id. `operation` names the change in the history, as in "INSERT".
    """

    operation: str
    add: Sequence[MetadataEntry] = ()
    remove: Sequence[MetadataEntry] = ()

    @staticmethod
    def net(changes: Iterable[Change]) -> Change:
        """Return one change with the effect of these in turn.

        An entry that is added and later removed does not appear in it.
        """
        added: dict[Hashable, MetadataEntry] = {}
        removed = []
        for change in changes:
            removed += [
                entry for entry in change.remove if added.pop(entry_key(entry), None) is None
            ]
            added.update((entry_key(entry), entry) for entry in change.add)
        return Change("", list(added.values()), removed)


class HistoryEntry(NamedTuple):
    """One line of SHOW HISTORY: what a commit did to one table, view or schema."""

    operation: str
    owner_id: str
    name: str
    rows_added: int
    rows_removed: int


class Commit(NamedTuple):
    """All that one transaction stores in the catalog.

    Attributes:
        change: The net change of its operations.
        history: Its lines of the history.
        new_folders: The ids of the folders that no earlier commit refers to. Each maps to the id of
            its encryption key, or to None.
    """

    change: Change
    history: Sequence[HistoryEntry]
    new_folders: Mapping[str, str | None]
