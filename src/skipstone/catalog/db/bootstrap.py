"""Opens a lake's catalog, and creates or upgrades it if need be.

The *marker*, a small file in the lake's folder or S3 prefix, has the same UUID as the catalog,
which ties the two together. The marker is written last, so a creation that was cut short is simply
done again.
"""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from pathlib import Path

import sqlalchemy as sa

from skipstone.catalog.db import schema
from skipstone.catalog.db.connection import CatalogConnection, CatalogDriver, Record
from skipstone.catalog.db.database import Database, driver_for_url
from skipstone.catalog.db.keyring import Keyring, add_keys, first_account_key
from skipstone.catalog.db.schema import FORMAT_VERSION
from skipstone.catalog.db.sqlite.driver import SqliteDriver
from skipstone.common.identifiers import new_id
from skipstone.errors import AccessError, CorruptionError, NotSupportedError, OperationalError
from skipstone.store.backend.base import CATALOG_FILE, MARKER, LakeMarker, StorageBackend
from skipstone.store.crypto.root_keys import RootKey

_LAKE = sa.select(*(each for each in schema.lake.c if each.name != "expired"))  # as in any format
_NOTE_MARKER_WRITTEN = sa.update(schema.lake).values(is_placed=True)


def open_database(
    backend: StorageBackend, url: str | None, root: RootKey | None, read_only: bool
) -> Database:
    """Return the catalog's database for the lake at this location, creating the lake if need be.

    Nothing is written unless the location, the catalog and the root key belong together.

    Args:
        url: The catalog's URL, or None for the SQLite file in the lake's own folder.
        root: The root key of an encrypted lake.
    """
    own_catalog = Path(backend.name, CATALOG_FILE)
    driver = SqliteDriver(own_catalog, read_only) if url is None else driver_for_url(url, read_only)
    if (marker := backend.read_marker()) is not None:
        _check_can_open(backend, marker, root)
        if url is None and not driver.may_exist():
            raise CorruptionError(
                f'The catalog "{own_catalog}" is missing. If the lake has it elsewhere, name that '
                "catalog."
            )
    elif read_only:
        raise OperationalError(f'There is no lake at "{backend.name}".')
    database = Database(driver)
    try:
        lake = _lake_row(database, driver)
        if marker is None:
            lake = lake or _create(database, backend, root)
            if lake["is_placed"]:
                marker = backend.read_marker()  # another process may just have made it
        if lake is None or (marker is None and lake["is_placed"]):
            raise _mismatch_error(backend, database, lake, marker, url is None)
        expected = LakeMarker(lake["uuid"], lake["format_version"], bool(lake["is_encrypted"]))
        if marker and marker.uuid != expected.uuid:
            raise _mismatch_error(backend, database, lake, marker, url is None)
        _check_can_open(backend, expected, root)
        database.lake_id = expected.uuid
        if root:
            database.keyring = Keyring(database, root, expected.uuid)
            database.keyring.check_root()
        if not (lake["is_placed"] or read_only):
            backend.create()
            backend.write_marker(expected)
            if backend.read_marker() != expected:
                raise _mismatch_error(backend, database, lake, expected, url is None)
            database.write(lambda connection: connection.write(_NOTE_MARKER_WRITTEN, [{}]))
        if min(expected.format_version, (marker or expected).format_version) < FORMAT_VERSION:
            _upgrade(backend, database, expected, read_only)
        database.refill_reserve()
    except BaseException:
        database.close()
        raise
    return database


def _lake_row(database: Database, driver: CatalogDriver) -> Record | None:
    """Return the one row of the table `lake`, or None if the catalog has not been created."""
    if not driver.may_exist():
        return None
    with database.connect() as connection:
        rows = connection.run(_LAKE) if connection.has_tables() else []
    return rows[0] if rows else None


def _create(database: Database, backend: StorageBackend, root: RootKey | None) -> Record:
    """Create the catalog's tables, unless another process just has. Return the row of `lake`."""
    uuid = new_id()
    keys = [first_account_key(root, uuid)] if root else []
    backend.create()
    with database.connect() as connection:
        connection.prepare_new()

    def create(connection: CatalogConnection) -> Record:
        if not connection.has_tables():
            for table in schema.metadata.sorted_tables:
                connection.create(table)
            connection.run(
                sa.insert(schema.lake), uuid=uuid, format_version=FORMAT_VERSION, purged=0,
                expired=0, key_changes=0, roster_changes=0, is_encrypted=bool(root),
                is_placed=False,
            )  # fmt: skip
            connection.run(
                sa.insert(schema.commits), version=0, time=0, stamp=schema.new_stamp(), digest=0
            )
            add_keys(connection, keys)
        return connection.run(_LAKE)[0]

    return database.write(create)


def _upgrade(
    backend: StorageBackend, database: Database, expected: LakeMarker, read_only: bool
) -> None:
    """Upgrade the catalog's format, and then the marker's.

    Without write access, leave both, and have each query rewritten to suit the old tables.
    """
    from skipstone.catalog.db import migration  # most lakes never need it

    is_current = expected.format_version == FORMAT_VERSION
    if not read_only:
        with suppress(AccessError):
            database.write(partial(migration.upgrade, database))
            is_current = True
            backend.replace_marker(expected._replace(format_version=FORMAT_VERSION))
    if not is_current:
        database.translate = migration.for_version_1


def _check_can_open(backend: StorageBackend, marker: LakeMarker, root: RootKey | None) -> None:
    """Raise if the format is too new, or if a root key is missing or is not needed."""
    if marker.format_version > FORMAT_VERSION:
        raise NotSupportedError(
            f'The lake "{backend.name}" has format version {marker.format_version}, and this '
            f"Skipstone reads up to version {FORMAT_VERSION}. Upgrade Skipstone."
        )
    if marker.is_encrypted and root is None:
        raise AccessError(f'The lake "{backend.name}" is encrypted. Give its key.')
    if root and not marker.is_encrypted:
        raise AccessError(
            f'The lake "{backend.name}" is not encrypted. Only a new lake can be given a key.'
        )


def _mismatch_error(
    backend: StorageBackend,
    database: Database,
    lake: Record | None,
    marker: LakeMarker | None,
    is_own: bool,
) -> OperationalError:
    """Return the error for a catalog and a location that do not belong together.

    Args:
        is_own: The catalog is the one in the lake's own folder, so the mismatch must be damage.
    """
    start = f'The catalog "{database.name}"'
    if lake is None and is_own:
        return CorruptionError(f"{start} is damaged: it names no lake.")
    if lake is None:
        return OperationalError(
            f'{start} is empty, so it is not that of the lake "{backend.name}".'
        )
    if marker is None and is_own:
        return CorruptionError(f'"{backend.display_path(MARKER)}" is missing.')
    kind = CorruptionError if is_own else OperationalError
    return kind(f'{start} is another lake\'s, and not that of "{backend.name}".')
