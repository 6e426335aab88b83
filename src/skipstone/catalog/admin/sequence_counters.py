"""Counts how many values of each sequence are taken. The counts are in no version."""

from __future__ import annotations

from collections.abc import Callable

import sqlalchemy as sa

from skipstone.catalog.db import row_checksums, schema
from skipstone.catalog.db.connection import parameter
from skipstone.catalog.db.database import Database

_rows = schema.sequence_counters
_ONE = sa.select(_rows).where(_rows.c.id == parameter("id"))
_DELETE = sa.delete(_rows).where(_rows.c.id == parameter("id"))
_INSERT = sa.insert(_rows)


def update(
    database: Database, sequence_id: str, new_count: Callable[[int], int], least: int = 0
) -> range:
    """Replace a count by `new_count` of it, durably. Return the range from the old to the new.

    Args:
        least: From now on, the count is never below this.
    """
    with database.writing() as connection:
        old = next(iter(connection.run(_ONE, id=sequence_id)), None)
        taken, least = (old["taken"], max(least, old["least"])) if old else (0, least)
        record = {"id": sequence_id, "taken": (new := max(new_count(taken), least)), "least": least}
        connection.write(_DELETE, [{"id": sequence_id}])
        connection.write(_INSERT, [row_checksums.with_checksum(_rows, record)])
    return range(taken, new)
