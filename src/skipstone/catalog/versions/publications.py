"""Stores the Iceberg snapshots that PUBLISH has made of tables.

Each publication *pins* the folders that it reads, and VACUUM retains every pinned folder.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection

import sqlalchemy as sa

from skipstone.catalog.db import schema
from skipstone.catalog.db.connection import CatalogConnection, parameter
from skipstone.catalog.db.database import Database
from skipstone.catalog.versions.version_store import check_retained, retain_folder
from skipstone.common.record_format import RecordFormat
from skipstone.errors import ConflictError
from skipstone.model.schema.iceberg_publication import Publication

_publications, _pins = schema.publications, schema.pins
_owner, _number = parameter("owner"), parameter("number")
_FORMAT = RecordFormat(
    Publication, "table_id", "number", "time", "table_schema", "table_name", "uuid", "schema",
    "spec", "snapshot", "last_column_id", "last_partition_id", "rewritten",
)  # fmt: skip

_ALL = sa.select(_publications).order_by(_publications.c.owner_id, _publications.c.number)
_OF_A_TABLE = _ALL.where(_publications.c.owner_id == _owner)
_TIMES = sa.select(*(_publications.c[name] for name in ("owner_id", "number", "time")))
_ADD, _PIN = sa.insert(_publications), sa.insert(_pins)
_REMOVE_BELOW = [
    sa.delete(table).where(table.c.owner_id == _owner, table.c.number < _number)
    for table in (_publications, _pins)
]


def read(
    connection: CatalogConnection, table_id: str | None = None
) -> dict[str, list[Publication]]:
    """Return the publications of one table or of all, by table id, oldest first."""
    found: dict[str, list[Publication]] = {}
    for row in connection.run(_OF_A_TABLE, owner=table_id) if table_id else connection.run(_ALL):
        found.setdefault(row["owner_id"], []).append(_FORMAT.read(json.loads(row["body"])))
    return found


def add(
    database: Database,
    connection: CatalogConnection,
    new: Publication,
    previous: Publication | None,
    own_folder: str,
    other_folders: Collection[str],
) -> None:
    """Store a publication, and pin its folders.

    Args:
        previous: The table's latest publication, as the caller saw it. If another has been stored
            since, raise ConflictError.
        own_folder: The id of the new folder that was written for this publication.
        other_folders: The ids of the existing folders that it reads.
    """
    if read(connection, new.table_id).get(new.table_id, [])[-1:] != [previous] * bool(previous):
        raise ConflictError(f'Another statement has published "{new.table_name}" meanwhile.')
    key = {"owner_id": new.table_id, "number": new.number}
    connection.run(_ADD, **key, time=new.time, body=json.dumps(_FORMAT.write(new)))
    check_retained(connection, set(other_folders) - {own_folder})
    retain_folder(database, connection, {"id": own_folder, "manifest": None}, new.table_id)
    connection.write(_PIN, [key | {"folder_id": id_} for id_ in {own_folder, *other_folders}])


def remove(connection: CatalogConnection, table_id: str, below: int = 2**62) -> None:
    """Delete the table's publications and their pins: all, or those numbered under `below`."""
    for statement in _REMOVE_BELOW:
        connection.run(statement, owner=table_id, number=below)


def expire(connection: CatalogConnection, cutoff_of: Callable[[str], int | None]) -> None:
    """Delete each publication whose successor was made at or before its table's cutoff.

    So a table's last publication always stays.

    Args:
        cutoff_of: Returns the cutoff for a table's id, in microseconds since 1970, or None to leave
            the table alone.
    """
    for row in connection.run(_TIMES):
        if (cutoff := cutoff_of(row["owner_id"])) is not None and row["time"] <= cutoff:
            remove(connection, row["owner_id"], below=row["number"])
