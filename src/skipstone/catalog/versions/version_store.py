"""Reads the parts of a version, and stores a change to them."""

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
    live: sa.Select[Any]
    came: sa.Select[Any]
    went: sa.Select[Any]
    past: sa.Select[Any]
    insert: sa.Insert
    retire: sa.Update


def _statements(table: sa.Table) -> _Statements:
    version, owner, key = (parameter(name) for name in ("version", "owner", "key"))
    added, removed, is_live = table.c.added, table.c.removed, table.c.removed.is_(None)
    is_owned, rows = table.c.owner_id == owner, sa.select(table)
    # Each has one column that an index serves; the sums keep the database off the other's index.
    return _Statements(
        live=rows.where(is_live),
        came=rows.where(added > version, (removed + 0).is_(None)),
        went=rows.where(removed > version, added + 0 <= version),
        past=rows.where(is_owned, added <= version, is_live | (removed > version)),
        insert=sa.insert(table),
        retire=sa.update(table)
        .where(is_live, is_owned, table.c[table.info["key"]] == key)
        .values(removed=version),
    )


_STATEMENTS = {table: _statements(table) for table in schema.PARTS}
_IS_KEPT = sa.select(sa.func.count()).where(schema.folders.c.id == parameter("id"))
_KEEP = sa.insert(schema.folders)


def catch_up(
    connection: CatalogConnection, snapshot: Snapshot, version: int, purged: int
) -> Snapshot:
    """The latest version, which is `version`, from an earlier one."""
    if version == snapshot.version:
        return snapshot
    # VACUUM may have deleted the record of a removal that the snapshot has yet to see.
    if snapshot.version < max(purged, 1):
        empty = Snapshot(lineage=snapshot.lineage)
        return empty.after(Change("", *_read(connection, "live")), version)
    came, went = _read(connection, "came", "went", version=snapshot.version)
    return snapshot.after(Change("", came, went), version)


def read_past(connection: CatalogConnection, table_id: str, version: int) -> Snapshot:
    """One table at an earlier version."""
    [parts] = _read(connection, "past", owner=table_id, version=version)
    return Snapshot().after(Change("", parts), version)


def _read(
    connection: CatalogConnection, *names: str, **values: object
) -> list[list[MetadataEntry]]:
    """The parts that each kind of statement finds, in the order of their commits."""
    statements = [getattr(each, name) for name in names for each in _STATEMENTS.values()]
    results, found = iter(connection.run_together(statements, **values)), []
    for _ in names:
        rows = [(row["added"], table, row) for table in _STATEMENTS for row in next(results)]
        rows.sort(key=lambda each: each[0])
        try:
            found.append([serialization.read_part(table, row) for _, table, row in rows])
        except (ValueError, KeyError, TypeError) as error:
            raise CorruptionError(f"A row of the catalog is damaged: {error!r}.") from None
    return found


def store(database: Database, connection: CatalogConnection, commit: Commit, version: int) -> None:
    retired: dict[sa.Table, list[Record]] = defaultdict(list)
    inserted: dict[sa.Table, list[Record]] = defaultdict(list)
    for part in commit.change.remove:
        retired[serialization.table_of(part)].append(
            serialization.key_record(part) | {"version": version}
        )
    for part in commit.change.add:
        table, record = (
            serialization.table_of(part),
            serialization.record_of(part) | {"added": version},
        )
        inserted[table].append(database.sealed(connection, table, record, owner_of(part)))
    if folders := {id_: part for part in commit.change.add if (id_ := folder_of(part))}:
        check_kept(connection, folders.keys() - commit.new_folders.keys())
    for id_, part in folders.items():
        if id_ in commit.new_folders:
            manifest = part.manifest if isinstance(part, Cube) else None
            record = {"id": id_, "manifest": manifest, "key_id": commit.new_folders[id_]}
            keep(database, connection, record, owner_of(part))
    for table, rows in retired.items():
        connection.write(_STATEMENTS[table].retire, rows)
    for table, rows in inserted.items():
        connection.write(_STATEMENTS[table].insert, rows)


def keep(database: Database, connection: CatalogConnection, folder: Record, owner_id: str) -> None:
    connection.write(_KEEP, [database.sealed(connection, schema.folders, folder, owner_id)])


def check_kept(connection: CatalogConnection, folder_ids: Iterable[str]) -> None:
    if not all(connection.value(_IS_KEPT, id=id_) for id_ in folder_ids):
        raise ConflictError("VACUUM has removed files that this statement was to use.")
