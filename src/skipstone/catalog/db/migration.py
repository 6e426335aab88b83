"""Upgrades a catalog of format version 1, or reads it as if it had been upgraded.

Both jobs use one query for each table that has changed, which gives that table's rows in the
current form. Parquet files are the same in both versions.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any, cast

import sqlalchemy as sa
from sqlalchemy.sql import visitors

from skipstone.catalog.db import schema
from skipstone.catalog.db.connection import CatalogConnection

_old = sa.MetaData()
_lake = sa.Table("lake", _old, *map(sa.Column, ["version", "time", *schema.lake.c.keys()]))
_grants = sa.Table("grants", _old, *map(sa.Column, ["grantee_id", "privilege", "object_id"]))

# Format 1 kept the lake's latest version in the column `lake.version`. Once that column is gone, a
# program that was written for format 1, and is still running, can no longer commit.
_UPGRADED_ROWS: dict[sa.Table, sa.Select[Any]] = {
    schema.lake: sa.select(*(_lake.c[column.name] for column in schema.lake.c)),
    schema.commits: sa.select(_lake.c.version, _lake.c.time, _lake.c.time.label("stamp")),
    schema.grants: sa.select(_grants, sa.literal_column("0").label("since")),
}
_SUBQUERIES = {table: rows.subquery(table.name) for table, rows in _UPGRADED_ROWS.items()}
_FORMAT = sa.select(schema.lake.c.format_version)
_SET_FORMAT = sa.update(schema.lake).values(format_version=schema.FORMAT_VERSION)


def upgrade(connection: CatalogConnection) -> None:
    """Rewrite the changed tables in the connection's write transaction, if that is still to do."""
    if connection.value(_FORMAT) >= schema.FORMAT_VERSION:
        return
    found = {table: connection.run(rows) for table, rows in _UPGRADED_ROWS.items()}
    for table, rows in found.items():
        connection.run(sa.schema.DropTable(table, if_exists=True))
        connection.create(table)
        connection.write(sa.insert(table), rows)
    connection.run(_SET_FORMAT)


@lru_cache(maxsize=256)
def for_version_1(query: sa.ClauseElement) -> sa.ClauseElement:
    """Rewrite a query of the current tables, for a catalog that has not been upgraded."""

    def replace(element: Any, **_: Any) -> Any:
        if isinstance(element, sa.Column) and element.table in _SUBQUERIES:
            return _SUBQUERIES[element.table].c[element.name]
        return _SUBQUERIES.get(element) if isinstance(element, sa.Table) else None

    return cast(sa.ClauseElement, visitors.replacement_traverse(query, {}, replace))
