"""Reads the metadata entries of a version, and stores those that a commit adds and removes.

A *metadata entry* is the catalog's row for a definition, a cube, a log entry or the like. A commit
deletes no such row. It sets `removed`, so that earlier versions stay readable until VACUUM. The
module also records each new data folder, which VACUUM would otherwise delete as a leftover.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import sqlalchemy as sa

from skipstone.catalog.db import row_checksums, schema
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
        deduct: Takes the entries that a version has removed out of that version's digest.
    """

    live: sa.Select[Any]
    added_since: sa.Select[Any]
    removed_since: sa.Select[Any]
    past: sa.Select[Any]
    insert: sa.Insert
    retire: sa.Update
    deduct: sa.Update


def _statements(table: sa.Table) -> _Statements:
    version, owner, key = (parameter(name) for name in ("version", "owner", "key"))
    added, removed, is_live = table.c.added, table.c.removed, table.c.removed.is_(None)
    is_owned, rows = table.c.owner_id == owner, sa.select(table)
    commits, lost = (
        schema.commits,
        sa.select(row_checksums.total(table)).where(removed == parameter("commit")),
    )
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
        deduct=sa.update(commits)
        .where(commits.c.version == parameter("commit"))
        .values(digest=commits.c.digest - lost.scalar_subquery()),
    )


_STATEMENTS = {table: _statements(table) for table in schema.VERSIONED_TABLES}
_IS_RETAINED = sa.select(sa.func.count()).where(schema.folders.c.id == parameter("id"))
_ADD_FOLDER = sa.insert(schema.folders)
_last_digest = sa.select(schema.commits.c.digest).where(
    schema.commits.c.version == parameter("last")
)
_ADD_COMMIT = sa.insert(schema.commits).values(
    **{name: parameter(name) for name in ("version", "time", "stamp")},
    digest=_last_digest.scalar_subquery() + parameter("gained"),
)
_RAISE_PURGED = (
    sa.update(schema.lake)
    .where(schema.lake.c.purged < parameter("version"))
    .values(purged=parameter("version"))
)


class _Found(NamedTuple):
    """Metadata entries in the order of their commits, with the sum of their rows' checksums."""

    entries: list[MetadataEntry]
    digest: int


def catch_up(
    connection: CatalogConnection, snapshot: Snapshot, digest: int, head: Record, purged: int
) -> Snapshot:
    """Return the latest snapshot, by applying to an earlier one the changes since.

    Args:
        digest: The earlier version's digest.
        head: The latest version's row of `commits`.
        purged: The version up to which VACUUM may have deleted removed entries.
    """
    # VACUUM may have deleted the record of a removal that the snapshot has yet to see.
    if snapshot.version < max(purged, 1):
        snapshot, [added], removed = (
            Snapshot(lineage=snapshot.lineage),
            _read(connection, "live"),
            _Found([], 0),
        )
        digest = 0
    elif head["version"] == snapshot.version:
        return snapshot
    else:
        added, removed = _read(connection, "added_since", "removed_since", version=snapshot.version)
    if digest + added.digest - removed.digest != head["digest"]:
        raise row_checksums.damaged_catalog("it lacks a part of the latest version")
    return snapshot.after(Change("", added.entries, removed.entries), head["version"])


def read_entries(connection: CatalogConnection, table_id: str, version: int) -> list[MetadataEntry]:
    """Return the entries that the catalog has of one table at a version."""
    return _read(connection, "past", owner=table_id, version=version)[0].entries


def _read(connection: CatalogConnection, *names: str, **values: object) -> list[_Found]:
    """Return what each of the named `_Statements` finds."""
    statements = [getattr(each, name) for name in names for each in _STATEMENTS.values()]
    results, found = iter(connection.run_together(statements, **values)), []
    for _ in names:
        rows = [(row["added"], table, row) for table in _STATEMENTS for row in next(results)]
        rows.sort(key=lambda each: each[0])
        try:
            entries = [serialization.read_metadata_entry(table, row) for _, table, row in rows]
        except (ValueError, KeyError, TypeError) as error:
            raise CorruptionError(f"A row of the catalog is damaged: {error!r}.") from None
        found.append(_Found(entries, sum(row[row_checksums.COLUMN] for _, _, row in rows)))
    return found


def store(database: Database, connection: CatalogConnection, commit: Commit, head: Record) -> None:
    """Write a commit's entries and new folders, in the caller's transaction.

    `head` has the `version`, `time` and `stamp` that the commit is to get.
    """
    version, gained = head["version"], 0
    retired: dict[sa.Table, list[Record]] = defaultdict(list)
    inserted: dict[sa.Table, list[Record]] = defaultdict(list)
    for entry in commit.change.remove:
        table = serialization.table_of(entry)
        retired[table].append(serialization.key_record(entry) | {"version": version})
    for entry in commit.change.add:
        table = serialization.table_of(entry)
        record = serialization.record_of(entry) | {"added": version}
        inserted[table].append(
            row := database.stored_record(connection, table, record, owner_of(entry))
        )
        gained += row[row_checksums.COLUMN]
    if folders := {id_: entry for entry in commit.change.add if (id_ := folder_of(entry))}:
        check_retained(connection, folders.keys() - commit.new_folders.keys())
    for id_, entry in folders.items():
        if id_ in commit.new_folders:
            manifest = entry.manifest if isinstance(entry, Cube) else None
            record = {"id": id_, "manifest": manifest, "key_id": commit.new_folders[id_]}
            retain_folder(database, connection, record, owner_of(entry))
    connection.write(_ADD_COMMIT, [head | {"last": version - 1, "gained": gained}])
    for table, rows in retired.items():
        connection.write(_STATEMENTS[table].retire, rows)
        connection.write(_STATEMENTS[table].deduct, [{"commit": version}])
    for table, rows in inserted.items():
        connection.write(_STATEMENTS[table].insert, rows)


def store_undo(
    database: Database, connection: CatalogConnection, entry: MetadataEntry, version: int
) -> None:
    """Write an entry that belongs to no version, and expires with the versions before this one."""
    table = serialization.table_of(entry)
    record = serialization.record_of(entry) | {"added": version, "removed": version}
    row = database.stored_record(connection, table, record, owner_of(entry))
    connection.write(_STATEMENTS[table].insert, [row])


def note_purged(connection: CatalogConnection, version: int) -> None:
    """Record that entries which were removed by this version have been deleted, or soon will be."""
    if version:
        connection.run(_RAISE_PURGED, version=version)


def retain_folder(
    database: Database, connection: CatalogConnection, folder: Record, owner_id: str
) -> None:
    """Record a new data folder, so that VACUUM does not take it for a leftover."""
    connection.write(
        _ADD_FOLDER, [database.stored_record(connection, schema.folders, folder, owner_id)]
    )


def is_retained(connection: CatalogConnection, folder_id: str) -> bool:
    return bool(connection.value(_IS_RETAINED, id=folder_id))


def check_retained(connection: CatalogConnection, folder_ids: Iterable[str]) -> None:
    """Raise ConflictError unless VACUUM still retains all these folders."""
    if not all(is_retained(connection, id_) for id_ in folder_ids):
        raise ConflictError("VACUUM has removed files that this statement was to use.")
