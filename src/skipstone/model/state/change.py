"""A version of the lake is a set of parts. A change removes some, and then adds some."""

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

Content = Cube | WalEntry | DeletionVector | Summary | RefreshState
MetadataEntry = Definition | Content


def owner_of(part: MetadataEntry) -> str:
    """The id of the table, view or schema to whose history the part belongs."""
    return part.table_id if isinstance(part, Index | Content) else part.id


def key_of(part: MetadataEntry) -> Hashable:
    """No two parts of one version have the same key. Clones share the ids of cubes and deaths."""
    if isinstance(part, WalEntry):
        return part.table_id, part.first_row
    if isinstance(part, Cube | DeletionVector | Summary | RefreshState):
        return part.table_id, part.id
    return part.id


def folder_of(part: MetadataEntry) -> str | None:
    """The id of the folder that holds its files, if it has any."""
    if isinstance(part, Cube):
        return part.id if part.files else None
    if isinstance(part, Summary):
        return part.id
    return part.folder_id if isinstance(part, WalEntry) else None


@dataclass(frozen=True)
class Change:
    operation: str
    add: Sequence[MetadataEntry] = ()
    remove: Sequence[MetadataEntry] = ()

    @staticmethod
    def net(changes: Iterable[Change]) -> Change:
        """One change that does what these do in turn."""
        added: dict[Hashable, MetadataEntry] = {}
        removed = []
        for change in changes:
            removed += [part for part in change.remove if added.pop(key_of(part), None) is None]
            added.update((key_of(part), part) for part in change.add)
        return Change("", list(added.values()), removed)


class HistoryEntry(NamedTuple):
    """A line of the history: what one commit did to one table, view or schema."""

    operation: str
    owner_id: str
    name: str
    rows_added: int
    rows_removed: int


class Commit(NamedTuple):
    """What one transaction stores: its net change, and its lines of the history.

    `new_folders` has those that no earlier commit has named, with the ids of their keys.
    """

    change: Change
    events: Sequence[HistoryEntry]
    new_folders: Mapping[str, str | None]
