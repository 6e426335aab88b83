"""Upgrades a catalog of format version 1, or reads it as if it had been upgraded.

Both jobs use one query for each table that has changed, which gives that table's rows in the
current form. No file is rewritten: those of version 1 keep their one checksum each.
"""

from __future__ import annotations

import json
from functools import lru_cache
from itertools import count
from typing import Any, cast

import sqlalchemy as sa
from sqlalchemy.sql import visitors

from skipstone.catalog.db import row_checksums, schema
from skipstone.catalog.db.connection import CatalogConnection, Record, parameter
from skipstone.catalog.db.database import Database

_BATCH_ROWS = 256
_old = sa.MetaData()
_NULL, _ZERO = sa.cast(sa.null(), sa.BigInteger), sa.literal_column("0", sa.BigInteger)


def _old_table(table: sa.Table, *names: str) -> sa.Table:
    return sa.Table(table.name, _old, *map(sa.Column, [*table.c.keys(), *names]))


def _with_new_columns(old: sa.Table, table: sa.Table, **values: Any) -> sa.Select[Any]:
    """Select the current table's columns from the old one, with these values for the new ones."""
    values = {row_checksums.COLUMN: _ZERO} | values
    items = (values[name].label(name) if name in values else old.c[name] for name in table.c.keys())  # noqa: SIM118
    return sa.select(*items).select_from(old)


_lake = _old_table(schema.lake, "version", "time")
_ONLY_WITH_CHECKSUMS = (
    *schema.VERSIONED_TABLES,
    schema.folders,
    schema.horizons,
    schema.principals,
)
# Format 1 kept the lake's latest version in the column `lake.version`. Once that column is gone, a
# program that was written for format 1, and is still running, can no longer commit.
_UPGRADED_ROWS: dict[sa.Table, sa.Select[Any]] = {
    schema.commits: _with_new_columns(_lake, schema.commits, stamp=_lake.c.time, digest=_ZERO),
    schema.checkpoints: _with_new_columns(
        _lake,
        schema.checkpoints,
        **dict.fromkeys(schema.checkpoints.c.keys(), _ZERO) | {"owner_id": _lake.c.uuid},
    ).where(sa.false()),
    schema.tuning: _with_new_columns(
        _lake,
        schema.tuning,
        **dict.fromkeys(schema.tuning.c.keys(), _lake.c.uuid)
        | {"time": _ZERO, "sealed": sa.cast(sa.null(), sa.LargeBinary)},
    ).where(sa.false()),
    schema.sequence_counters: _with_new_columns(
        _lake, schema.sequence_counters, id=_lake.c.uuid, taken=_ZERO, least=_ZERO
    ).where(sa.false()),
    schema.lake: _with_new_columns(_lake, schema.lake, expired=_lake.c.purged),
    schema.grants: _with_new_columns(_old_table(schema.grants), schema.grants, since=_ZERO),
    schema.history: _with_new_columns(
        _old_table(schema.history), schema.history, next_row=_NULL, deleted_rows=_NULL
    ),
    **{table: _with_new_columns(_old_table(table), table) for table in _ONLY_WITH_CHECKSUMS},
}
_SUBQUERIES = {table: rows.subquery(table.name) for table, rows in _UPGRADED_ROWS.items()}
_FORMAT = sa.select(schema.lake.c.format_version)
_SET_FORMAT = sa.update(schema.lake).values(format_version=schema.FORMAT_VERSION)
_ADD_TO_DIGEST = [
    sa.update(schema.commits).values(digest=schema.commits.c.digest + total.scalar_subquery())
    for table in schema.VERSIONED_TABLES
    for total in [sa.select(row_checksums.total(table)).where(table.c.removed.is_(None))]
]


def upgrade(database: Database, connection: CatalogConnection) -> None:
    """Rewrite the changed tables in the connection's write transaction, if that is still to do."""
    if connection.value(_FORMAT) >= schema.FORMAT_VERSION:
        return
    for table, rows in _UPGRADED_ROWS.items():
        _rewrite(database, connection, table, rows)
    for statement in (*_ADD_TO_DIGEST, _SET_FORMAT):
        connection.run(statement)


def _rewrite(
    database: Database, connection: CatalogConnection, table: sa.Table, rows: sa.Select[Any]
) -> None:
    """Make the table anew with these rows. They may be many, and so wait in another table."""
    # Under other names, the rows are neither verified nor decrypted as they are read.
    names = {f"old_{column.name}": column for column in table.c}
    waiting = sa.Table(
        f"old_{table.name}",
        sa.MetaData(),
        sa.Column("number", sa.BigInteger, primary_key=True, autoincrement=False),
        *(sa.Column(name, column.type) for name, column in names.items()),
    )
    connection.create(waiting)
    numbered = rows.with_only_columns(sa.func.row_number().over(), *rows.selected_columns)
    connection.run(sa.insert(waiting).from_select(waiting.c.keys(), numbered))
    connection.run(sa.schema.DropTable(table, if_exists=True))
    connection.create(table)
    first, insert = parameter("first"), sa.insert(table)
    batch = sa.select(waiting).where(
        waiting.c.number > first, waiting.c.number <= first + _BATCH_ROWS
    )
    for start in count(0, _BATCH_ROWS):
        if not (found := connection.run(batch, first=start)):
            break
        records = ({column.name: row[name] for name, column in names.items()} for row in found)
        connection.write(insert, [_upgraded(database, connection, table, each) for each in records])
    connection.run(sa.schema.DropTable(waiting))


def _upgraded(
    database: Database, connection: CatalogConnection, table: sa.Table, record: Record
) -> Record:
    """Return a row with its checksum. A table gets `auto_vacuum` off, to keep its history."""
    if table is schema.definitions and record["kind"] == "table":
        record = database.keyring.decrypt_row(record) if database.keyring else record
        body = json.loads(record["body"])
        body["properties"] = body.get("properties", {}) | {"auto_vacuum": False}
        record["body"] = json.dumps(body, separators=(",", ":"))
        return database.stored_record(connection, table, record, record["owner_id"])
    return row_checksums.with_checksum(table, record) if row_checksums.COLUMN in record else record


@lru_cache(maxsize=256)
def for_version_1(query: sa.ClauseElement) -> sa.ClauseElement:
    """Rewrite a query of the current tables, for a catalog that has not been upgraded."""

    def replace(element: Any, **_: Any) -> Any:
        if isinstance(element, sa.Column) and element.table in _SUBQUERIES:
            return _SUBQUERIES[element.table].c[element.name]
        return _SUBQUERIES.get(element) if isinstance(element, sa.Table) else None

    return cast(sa.ClauseElement, visitors.replacement_traverse(query, {}, replace))
