"""Takes a damaged cube out of the earlier versions that have it, once it has been repaired."""

from __future__ import annotations

from dataclasses import replace

import sqlalchemy as sa

from skipstone.catalog.db import schema
from skipstone.catalog.db.connection import CatalogConnection, parameter
from skipstone.catalog.db.database import Database
from skipstone.catalog.versions import serialization, version_store
from skipstone.model.state.cube import Cube

_cubes = schema.cubes
_is_retired = sa.and_(_cubes.c.id == parameter("cube"), _cubes.c.removed.is_not(None))
_RETIRED = sa.select(_cubes).where(_is_retired)
_REMOVE = sa.delete(_cubes).where(_is_retired)
_ADD = sa.insert(_cubes)


def replace_cube(
    database: Database, connection: CatalogConnection, cube_id: str, equal: Cube | None
) -> None:
    """Put a cube with the same rows and columns in the place of another, in all earlier versions.

    With None, only remove the cube, which must be of a copy or a materialized view.
    """
    rows = connection.run(_RETIRED, cube=cube_id)
    connection.run(_REMOVE, cube=cube_id)
    if equal:
        version_store.check_retained(connection, [equal.id])
        for row in rows:
            cube = replace(equal, table_id=row["owner_id"], layout_id=row["layout_id"])
            record = serialization.record_of(cube)
            record |= {"added": row["added"], "removed": row["removed"]}
            stored = database.stored_record(connection, _cubes, record, cube.table_id)
            connection.write(_ADD, [stored])
    version_store.note_purged(connection, max((row["removed"] for row in rows), default=0))
