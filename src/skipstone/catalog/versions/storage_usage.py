"""Adds up the bytes that only earlier versions take, for SHOW STORAGE."""

from __future__ import annotations

from collections import Counter, defaultdict

import sqlalchemy as sa

from skipstone.catalog.db import schema
from skipstone.catalog.db.connection import CatalogConnection

_cubes, _summaries, _log, _vectors = (
    schema.cubes,
    schema.summaries,
    schema.log,
    schema.deletion_vectors,
)


def _files(table: sa.Table, layout: sa.Column[str], size: sa.Column[int]) -> sa.ClauseElement:
    """Select the folders that no table has now. A clone or RESTORE may list one several times."""
    live = sa.select(table.c.id).where(table.c.removed.is_(None))
    owner = table.c.owner_id.label("owner")
    return (
        sa.select(table.c.id, owner, layout.label("layout"), size.label("bytes"))
        .where(table.c.id.not_in(live))
        .order_by(table.c.removed)
    )


def _totals(table: sa.Table, size: sa.ColumnElement[int]) -> sa.ClauseElement:
    return (
        sa.select(table.c.owner_id, sa.func.sum(size).label("bytes"))
        .where(table.c.removed.is_not(None))
        .group_by(table.c.owner_id)
    )


_FILES = [
    _files(_cubes, _cubes.c.layout_id, _cubes.c.bytes),
    _files(_summaries, _summaries.c.index_id, _summaries.c.size),
]
_TOTALS = [
    _totals(_log, _log.c.size),
    _totals(_vectors, sa.func.length(sa.func.coalesce(_vectors.c.sealed, _vectors.c.body))),
]


def history_bytes(connection: CatalogConnection) -> defaultdict[str, Counter[str]]:
    """Return the bytes by table id, and then by the id of the layout or index that has them."""
    found: defaultdict[str, Counter[str]] = defaultdict(Counter)
    folders = {row["id"]: row for rows in connection.run_together(_FILES) for row in rows}
    for row in folders.values():
        found[row["owner"]][row["layout"]] += row["bytes"]
    for row in (row for rows in connection.run_together(_TOTALS) for row in rows):
        found[row["owner_id"]][row["owner_id"]] += int(row["bytes"])
    return found
