"""Reads one table as it was at an earlier version, and verifies that none of it is missing.

Each line of the history records the table's next row id and its number of deleted rows. A row of
the catalog that has gone missing, or that another version's has replaced, shows in those numbers or
leaves a gap in the row ids.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

import sqlalchemy as sa
from pyroaring import BitMap64

from skipstone.catalog.db import schema
from skipstone.catalog.db.connection import CatalogConnection, Record, parameter
from skipstone.catalog.db.row_checksums import damaged_catalog
from skipstone.catalog.versions import serialization, version_store
from skipstone.model.schema.definitions import Definition, Table
from skipstone.model.state.change import Change, MetadataEntry, entry_key
from skipstone.model.state.cube import Cube
from skipstone.model.state.snapshot import Snapshot, TableData
from skipstone.model.state.undo import undone

_history, _checkpoints = schema.history, schema.checkpoints
_owner, _version = parameter("owner"), parameter("version")

_LAST_LINE = (
    sa.select(_history)
    .where(_history.c.owner_id == _owner, _history.c.version <= _version)
    .order_by(_history.c.version.desc(), _history.c.line.desc())
    .limit(1)
)
_LATER_CHECKPOINTS = (
    sa.select(_checkpoints)
    .where(_checkpoints.c.owner_id == _owner, _checkpoints.c.version > _version)
    .order_by(_checkpoints.c.version)
)
_UNDO_ENTRIES = [
    sa.select(table).where(
        table.c.owner_id == _owner,
        table.c.added == table.c.removed,
        table.c.added > _version,
        table.c.added <= parameter("checkpoint"),
    )
    for table in (schema.cubes, schema.deletion_vectors)
]


class PastTable(NamedTuple):
    """A snapshot of one table at an earlier version.

    Attributes:
        checkpoint: The later version from which it was made, if VACUUM has freed its own files.
    """

    snapshot: Snapshot
    checkpoint: Snapshot | None = None


def read_past(connection: CatalogConnection, table_id: str, version: int) -> PastTable:
    """Return the table at a version that is not before its horizon."""
    chain = _chain(connection.run(_LATER_CHECKPOINTS, owner=table_id, version=version), version)
    if not chain:
        return PastTable(_read_stored(connection, table_id, version))
    checkpoint = _read_stored(connection, table_id, last := chain[-1]["version"])
    entries = version_store.read_entries(connection, table_id, version)
    definitions = _snapshot_of([each for each in entries if isinstance(each, Definition)], version)
    cube_rows, vector_rows = connection.run_together(
        _UNDO_ENTRIES, owner=table_id, version=version, checkpoint=last
    )
    cubes = list(map(serialization.read_cube, cube_rows))
    vectors = list(map(serialization.read_deletion_vector, vector_rows))
    state, table = _recorded_state(connection, table_id, version), _table_in(checkpoint, table_id)
    has_all_rows = sum(cube.rows for cube in cubes) == sum(each["undo_rows"] for each in chain)
    if not (state and table and has_all_rows):
        raise damaged_catalog(f"it lacks a part of version {version}")
    table_data = undone(checkpoint.table_data(table), cubes, vectors, version, state[0])
    snapshot = Snapshot(version, definitions.definitions, {table_id: table_data})
    _verify_state(snapshot, table_id, state)
    return PastTable(snapshot, checkpoint)


def _chain(later: list[Record], version: int) -> list[Record]:
    """Return the checkpoints that lead from the version to one whose entries are still stored."""
    starts = [version, *(each["version"] for each in later)]
    pairs = takewhile(
        lambda pair: pair[0]["first_version"] <= pair[1], zip(later, starts, strict=False)
    )
    return [checkpoint for checkpoint, _ in pairs]


def _read_stored(connection: CatalogConnection, table_id: str, version: int) -> Snapshot:
    entries = version_store.read_entries(connection, table_id, version)
    snapshot = _snapshot_of(_without_broken_copies(entries), version)
    table = _table_in(snapshot, table_id)
    has_twins = len(set(map(entry_key, entries))) < len(entries)
    if has_twins or (table and not _covers_each_id_once(snapshot.table_data(table))):
        raise damaged_catalog(f"it lacks a part of version {version}")
    if state := _recorded_state(connection, table_id, version):
        _verify_state(snapshot, table_id, state)
    return snapshot


def _snapshot_of(entries: Sequence[MetadataEntry], version: int) -> Snapshot:
    return Snapshot().after(Change("", entries), version)


def _table_in(snapshot: Snapshot, table_id: str) -> Table | None:
    found = snapshot.definitions.by_id.get(table_id)
    return found if isinstance(found, Table) else None


def _without_broken_copies(entries: list[MetadataEntry]) -> list[MetadataEntry]:
    """Return the entries, with each copy cut short at its first cube that VACUUM has freed."""
    copied = (
        each for each in entries if isinstance(each, Cube) and each.layout_id != each.table_id
    )
    watermarks: dict[str, int] = {}
    stranded = set[int]()
    for cube in sorted(copied, key=lambda each: each.first_row):
        if cube.first_row == watermarks.get(cube.layout_id, 0):
            watermarks[cube.layout_id] = cube.end_row
        else:
            stranded.add(id(cube))
    return [entry for entry in entries if id(entry) not in stranded]


def _covers_each_id_once(table_data: TableData) -> bool:
    sets = [cube.ids for cube in table_data.own_cubes.cubes]
    sets += (BitMap64(range(each.first_row, each.end_row)) for each in table_data.log.entries())
    return sum(map(len, sets)) == len(BitMap64().union(*sets)) == table_data.next_row


def _recorded_state(
    connection: CatalogConnection, table_id: str, version: int
) -> tuple[int, int] | None:
    """Return the table's next row id and deleted rows, unless its last commit recorded none."""
    lines = connection.run(_LAST_LINE, owner=table_id, version=version)
    is_recorded = lines and lines[0]["next_row"] is not None
    return (lines[0]["next_row"], lines[0]["deleted_rows"]) if is_recorded else None


def _verify_state(snapshot: Snapshot, table_id: str, recorded: tuple[int, int]) -> None:
    table = _table_in(snapshot, table_id)
    found = snapshot.state_of(table) if table else None
    if found is None or (found.next_row, found.deleted) != recorded:
        raise damaged_catalog(f"it lacks a part of version {snapshot.version}")
