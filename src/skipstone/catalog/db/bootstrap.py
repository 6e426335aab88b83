"""Opens a lake's catalog, or creates or upgrades it. The lake's marker ties it to its place.

The marker is written last, so a creation that was cut short is simply done again.
"""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path

import sqlalchemy as sa

from skipstone.catalog.db import schema
from skipstone.catalog.db.connection import CatalogConnection, CatalogDriver, Record
from skipstone.catalog.db.database import Database, server_at
from skipstone.catalog.db.keyring import Keyring, add_keys, first_account_key
from skipstone.catalog.db.schema import FORMAT_VERSION
from skipstone.catalog.db.sqlite.driver import Sqlite
from skipstone.common.identifiers import new_id
from skipstone.errors import AccessError, CorruptionError, NotSupportedError, OperationalError
from skipstone.store.backend.base import CATALOG_FILE, MARKER, LakeMarker, StorageBackend
from skipstone.store.crypto.root_keys import RootKey

_LAKE = sa.select(schema.lake)
_NOTE_PLACED = sa.update(schema.lake).values(is_placed=True)


def open_database(
    place: StorageBackend, url: str | None, root: RootKey | None, read_only: bool
) -> Database:
    """Nothing is written unless the place, the catalog and the key belong together."""
    own = Path(place.name, CATALOG_FILE)
    server = Sqlite(own, read_only) if url is None else server_at(url, read_only)
    if (marker := place.identity()) is not None:
        _check(place, marker, root)
        if url is None and not server.may_exist():
            raise CorruptionError(
                f'The catalog "{own}" is missing. If the lake has it elsewhere, name that catalog.'
            )
    elif read_only:
        raise OperationalError(f'There is no lake at "{place.name}".')
    database = Database(server)
    try:
        lake = _lake_of(database, server)
        if marker is None:
            lake = lake or _create(database, place, root)
            if lake["is_placed"]:
                marker = place.identity()  # another process may just have made it
        if lake is None or (marker is None and lake["is_placed"]):
            raise _mismatch(place, database, lake, marker, url is None)
        identity = LakeMarker(lake["uuid"], lake["format_version"], bool(lake["is_encrypted"]))
        if marker and marker.uuid != identity.uuid:
            raise _mismatch(place, database, lake, marker, url is None)
        _check(place, identity, root)
        database.lake_id = identity.uuid
        if root:
            database.keyring = Keyring(database, root, identity.uuid)
            database.keyring.check_root()
        if not (lake["is_placed"] or read_only):
            place.create()
            place.write_identity(identity)
            if place.identity() != identity:
                raise _mismatch(place, database, lake, identity, url is None)
            database.write(lambda connection: connection.write(_NOTE_PLACED, [{}]))
        if min(identity.format_version, (marker or identity).format_version) < FORMAT_VERSION:
            _upgrade(place, database, identity, read_only)
    except BaseException:
        database.close()
        raise
    return database


def _lake_of(database: Database, server: CatalogDriver) -> Record | None:
    if not server.may_exist():
        return None
    with database.connect() as connection:
        rows = connection.run(_LAKE) if connection.has_tables() else []
    return rows[0] if rows else None


def _create(database: Database, place: StorageBackend, root: RootKey | None) -> Record:
    """Unless another process just has."""
    uuid = new_id()
    keys = [first_account_key(root, uuid)] if root else []
    place.create()
    with database.connect() as connection:
        connection.prepare_new()

    def create(connection: CatalogConnection) -> Record:
        if not connection.has_tables():
            for table in schema.metadata.sorted_tables:
                connection.create(table)
            connection.run(
                sa.insert(schema.lake), uuid=uuid, format_version=FORMAT_VERSION, purged=0,
                key_changes=0, roster_changes=0, is_encrypted=bool(root), is_placed=False,
            )  # fmt: skip
            connection.run(sa.insert(schema.commits), version=0, time=0, stamp=schema.new_stamp())
            add_keys(connection, keys)
        return connection.run(_LAKE)[0]

    return database.write(create)


def _upgrade(
    place: StorageBackend, database: Database, identity: LakeMarker, read_only: bool
) -> None:
    """Upgrade the catalog, and then the marker. A connection that may not write reads as it is."""
    from skipstone.catalog.db import migration  # most lakes never need it

    is_current = identity.format_version == FORMAT_VERSION
    if not read_only:
        with suppress(AccessError):
            database.write(migration.upgrade)
            is_current = True
            place.replace_identity(identity._replace(format_version=FORMAT_VERSION))
    if not is_current:
        database.translate = migration.for_version_1


def _check(place: StorageBackend, identity: LakeMarker, root: RootKey | None) -> None:
    if identity.format_version > FORMAT_VERSION:
        raise NotSupportedError(
            f'The lake "{place.name}" has format version {identity.format_version}, and this '
            f"Skipstone reads up to version {FORMAT_VERSION}. Upgrade Skipstone."
        )
    if identity.is_encrypted and root is None:
        raise AccessError(f'The lake "{place.name}" is encrypted. Give its key.')
    if root and not identity.is_encrypted:
        raise AccessError(
            f'The lake "{place.name}" is not encrypted. Only a new lake can be given a key.'
        )


def _mismatch(
    place: StorageBackend,
    database: Database,
    lake: Record | None,
    marker: LakeMarker | None,
    is_own: bool,
) -> OperationalError:
    start = f'The catalog "{database.name}"'
    if lake is None and is_own:
        return CorruptionError(f"{start} is damaged: it names no lake.")
    if lake is None:
        return OperationalError(f'{start} is empty, so it is not that of the lake "{place.name}".')
    if marker is None and is_own:
        return CorruptionError(f'"{place.show(MARKER)}" is missing.')
    kind = CorruptionError if is_own else OperationalError
    return kind(f'{start} is another lake\'s, and not that of "{place.name}".')
