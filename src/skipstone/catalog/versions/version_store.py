"""Reads the metadata entries of a version, and stores those that a commit adds and removes.

A *metadata entry* is the catalog's row for a definition, a cube, a log entry or the like. A commit
deletes no such row. It sets `removed`, so that earlier versions stay readable until VACUUM. The
module also records each new data folder, which VACUUM would otherwise delete as a leftover.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import sqlalchemy as sa

from skipstone.catalog.db import schema
from skipstone.catalog.db.connection import CatalogConnection, Record, parameter
from skipstone.catalog.db.database import Database
from skipstone.catalog.versions import serialization
from skipstone.errors import ConflictError, CorruptionError
from skipstone.model.state.change import Change, Commit, MetadataEntry, folder_of, owner_of
from skipstone.model.state.cube import Cube
from skipstone.model.state.snapshot import Snapshot


class _Statements(NamedTuple):
    """The SQL for one table of metadata entries.

    Attributes:
        live: Finds the entries of the latest version.
        added_since: Finds those of the latest version that a given version lacks.
        removed_since: Finds those of a given version that the latest lacks.
        past: Finds the entries of one table or view at a given version.
        retire: Marks one entry of the latest version as removed in a given version.
    """

    live: sa.Select[Any]
    added_since: sa.Select[Any]
    removed_since: sa.Select[Any]
    past: sa.Select[Any]
    insert: sa.Insert
    retire: sa.Update


def _statements(table: sa.Table) -> _Statements:
    version, owner, key = (parameter(name) for name in ("version", "owner", "key"))
    added, removed, is_live = table.c.added, table.c.removed, table.c.removed.is_(None)
    is_owned, rows = table.c.owner_id == owner, sa.select(table)
    # Each query should use one column's index. "+ 0" keeps the database from using the other's.
    return _Statements(
        live=rows.where(is_live),
        added_since=rows.where(added > version, (removed + 0).is_(None)),
        removed_since=rows.where(removed > version, added + 0 <= version),
        past=rows.where(is_owned, added <= version, is_live | (removed > version)),
        insert=sa.insert(table),
        retire=sa.update(table)
        .where(is_live, is_owned, table.c[table.info["key"]] == key)
        .values(removed=version),
    )


_STATEMENTS = {table: _statements(table) for table in schema.VERSIONED_TABLES}
_IS_RETAINED = sa.select(sa.func.count()).where(schema.folders.c.id == parameter("id"))
_ADD_FOLDER = sa.insert(schema.folders)


def catch_up(
    connection: CatalogConnection, snapshot: Snapshot, version: int, purged: int
) -> Snapshot:
    """Return the latest snapshot, by applying to an earlier one the changes since.

    Args:
        version: The latest version.
        purged: The version up to which VACUUM may have deleted removed entries.
    """
    if version == snapshot.version:
        return snapshot
    # VACUUM may have deleted the record of a removal that the snapshot has yet to see.
    if snapshot.version < max(purged, 1):
        empty = Snapshot(lineage=snapshot.lineage)
        return empty.after(Change("", *_read(connection, "live")), version)
    added, removed = _read(connection, "added_since", "removed_since", version=snapshot.version)
    return snapshot.after(Change("", added, removed), version)


def read_past(connection: CatalogConnection, table_id: str, version: int) -> Snapshot:
    """Return a snapshot of one table at an earlier version."""
    [entries] = _read(connection, "past", owner=table_id, version=version)
    return Snapshot().after(Change("", entries), version)


def _read(
    connection: CatalogConnection, *names: str, **values: object
) -> list[list[MetadataEntry]]:
    """Return the entries that each of the named `_Statements` finds, in the order of commits."""
    statements = [getattr(each, name) for name in names for each in _STATEMENTS.values()]
    results, found = iter(connection.run_together(statements, **values)), []
    for _ in names:
        rows = [(row["added"], table, row) for table in _STATEMENTS for row in next(results)]
        rows.sort(key=lambda each: each[0])
        try:
            found.append([serialization.read_metadata_entry(table, row) for _, table, row in rows])
        except (ValueError, KeyError, TypeError) as error:
            raise CorruptionError(f"A row of the catalog is damaged: {error!r}.") from None
    return found


def store(database: Database, connection: CatalogConnection, commit: Commit, version: int) -> None:
    """Write a commit's entries and new folders as `version`, in the caller's transaction."""
    retired: dict[sa.Table, list[Record]] = defaultdict(list)
    inserted: dict[sa.Table, list[Record]] = defaultdict(list)
    for entry in commit.change.remove:
        table = serialization.table_of(entry)
        retired[table].append(serialization.key_record(entry) | {"version": version})
    for entry in commit.change.add:
        table = serialization.table_of(entry)
        record = serialization.record_of(entry) | {"added": version}
        inserted[table].append(database.encrypt_record(connection, table, record, owner_of(entry)))
    if folders := {id_: entry for entry in commit.change.add if (id_ := folder_of(entry))}:
        check_retained(connection, folders.keys() - commit.new_folders.keys())
    for id_, entry in folders.items():
        if id_ in commit.new_folders:
            manifest = entry.manifest if isinstance(entry, Cube) else None
            record = {"id": id_, "manifest": manifest, "key_id": commit.new_folders[id_]}
            retain_folder(database, connection, record, owner_of(entry))
    for table, rows in retired.items():
        connection.write(_STATEMENTS[table].retire, rows)
    for table, rows in inserted.items():
        connection.write(_STATEMENTS[table].insert, rows)


def retain_folder(
    database: Database, connection: CatalogConnection, folder: Record, owner_id: str
) -> None:
    """Record a new data folder, so that VACUUM does not take it for a leftover."""
    connection.write(
        _ADD_FOLDER, [database.encrypt_record(connection, schema.folders, folder, owner_id)]
    )


def check_retained(connection: CatalogConnection, folder_ids: Iterable[str]) -> None:
    """Raise ConflictError unless VACUUM still retains all these folders."""
    if not all(connection.value(_IS_RETAINED, id=id_) for id_ in folder_ids):
        raise ConflictError("VACUUM has removed files that this statement was to use.")
