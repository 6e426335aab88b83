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


def read(database: Database, sequence_id: str) -> int:
    with database.connect() as connection:
        return next((row["taken"] for row in connection.run(_ONE, id=sequence_id)), 0)


def update(database: Database, sequence_id: str, new_count: Callable[[int], int]) -> range:
    """Replace a count by `new_count` of it, durably. Return the range from the old to the new."""
    with database.writing() as connection:
        old = next((row["taken"] for row in connection.run(_ONE, id=sequence_id)), 0)
        record = {"id": sequence_id, "taken": (new := new_count(old))}
        connection.write(_DELETE, [{"id": sequence_id}])
        connection.write(_INSERT, [row_checksums.with_checksum(_rows, record)])
    return range(old, new)
