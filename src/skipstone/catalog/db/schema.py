"""The catalog's tables. A part is in the versions from `added` up to, not with, `removed`."""

import os
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
)

FORMAT_VERSION = 2

metadata = MetaData()


def new_stamp() -> int:
    """A random number that names a state of the catalog. A count would repeat after a restore."""
    return int.from_bytes(os.urandom(8)) >> 1


def _required(type_: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, type_, nullable=False) for name in names]


def _sealing() -> list[Column[Any]]:
    """In an encrypted lake, the values of a table's `secret` columns are in here instead."""
    return [Column("key_id", Text), Column("sealed", LargeBinary)]


def _parts(
    name: str, key: Column[Any], *columns: Column[Any], secret: tuple[str, ...] = ()
) -> Table:
    return Table(
        name,
        metadata,
        Column("added", BigInteger, primary_key=True),
        Column("removed", BigInteger),
        Column("owner_id", Text, primary_key=True),
        key,
        *columns,
        *_sealing(),
        Index(f"{name}_by_removal", "removed", "owner_id", key.name),
        info={"key": key.name, "secret": secret},
    )


# No part that VACUUM has deleted outlived version `purged`. Each change to the keys, or to users,
# roles and grants, puts a new stamp in `key_changes` or `roster_changes`. The lake `is_placed` once
# its marker has been written.
lake = Table(
    "lake",
    metadata,
    Column("uuid", Text, primary_key=True),
    *_required(Integer, "format_version"),
    *_required(BigInteger, "purged", "key_changes", "roster_changes"),
    *_required(Boolean, "is_encrypted", "is_placed"),
)

# The latest version, and those that an open connection may still be at.
commits = Table(
    "commits",
    metadata,
    Column("version", BigInteger, primary_key=True),
    *_required(BigInteger, "time", "stamp"),
    sqlite_with_rowid=False,
)

history = Table(
    "history",
    metadata,
    Column("version", BigInteger, primary_key=True),
    Column("line", Integer, primary_key=True),
    *_required(Text, "operation", "owner_id", "name"),
    *_required(BigInteger, "time", "rows_added", "rows_removed"),
    sqlite_with_rowid=False,
)

definitions = _parts(
    "definitions",
    Column("id", Text, primary_key=True),
    *_required(Text, "kind", "body"),
    secret=("body",),
)

cubes = _parts(
    "cubes",
    Column("id", Text, primary_key=True),
    *_required(Text, "layout_id", "partition", "extents"),
    *_required(Boolean, "stores_ids"),
    *_required(BigInteger, "first_row", "end_row", "built_at", "rows", "bytes", "files", "blocks"),
    *_required(BigInteger, "rows_written"),
    Column("only_ids", LargeBinary),
    secret=("partition", "extents"),
)

log = _parts(
    "log",
    Column("first_row", BigInteger, primary_key=True),
    *_required(BigInteger, "end_row", "size", "checksum"),
    Column("folder_id", Text),
    Column("body", LargeBinary),
    secret=("checksum", "body"),
)

deaths = _parts(
    "deaths",
    Column("id", Text, primary_key=True),
    *_required(BigInteger, "died_at", "count", "checksum"),
    *_required(LargeBinary, "body"),
    secret=("checksum", "body"),
)

summaries = _parts(
    "summaries",
    Column("id", Text, primary_key=True),
    *_required(Text, "index_id", "cube_id"),
    *_required(BigInteger, "size"),
)

coverages = _parts(
    "coverages",
    Column("id", Text, primary_key=True),
    *_required(BigInteger, "version"),
    *_required(Text, "states", "semantics"),
)

PARTS = (definitions, cubes, log, deaths, summaries, coverages)

# Those that are kept. A cube's `manifest` is NULL where it is a file too. Their files have
# the same key as their rows.
folders = Table(
    "folders",
    metadata,
    Column("id", Text, primary_key=True),
    Column("manifest", LargeBinary),
    *_sealing(),
    info={"secret": ("manifest",)},
)

# The versions of a table before this one can no longer be read.
horizons = Table(
    "horizons",
    metadata,
    Column("owner_id", Text, primary_key=True),
    *_required(BigInteger, "version"),
)

# Folders that VACUUM has given up, and has yet to delete.
garbage = Table("garbage", metadata, Column("id", Text, primary_key=True))

# Snapshots of Iceberg, and the folders that each of them reads. They are in no version.
publications = Table(
    "publications",
    metadata,
    Column("owner_id", Text, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    *_required(BigInteger, "time"),
    *_required(Text, "body"),
)

pins = Table(
    "pins",
    metadata,
    Column("owner_id", Text, primary_key=True),
    Column("number", BigInteger, primary_key=True),
    Column("folder_id", Text, primary_key=True),
)

# The history of queries. It is in no version.
queries = Table(
    "queries",
    metadata,
    Column("id", Text, primary_key=True),
    *_required(BigInteger, "last_seen", "worth"),
    *_required(Text, "body"),
    *_sealing(),
    info={"secret": ("body",)},
)

SEALED = [table for table in (*PARTS, folders, queries) if table.info["secret"]]

# An account's key is wrapped by the root, and has no parent. A table's is wrapped by its parent.
keys = Table(
    "keys",
    metadata,
    Column("id", Text, primary_key=True),
    *_required(Text, "owner_id"),
    Column("parent_id", Text),
    *_required(LargeBinary, "wrapped"),
    *_required(BigInteger, "created"),
    Column("retired", BigInteger),
)

# Some files of the folder may be under this key, since a REKEY is at it or has stopped in it.
claims = Table(
    "claims",
    metadata,
    Column("id", Text, primary_key=True),
    *_required(Text, "folder_id", "key_id"),
    *_required(BigInteger, "expires"),
)

# The last commit of each connection to PostgreSQL.
receipts = Table(
    "receipts",
    metadata,
    Column("connection", Text, primary_key=True),
    *_required(BigInteger, "number", "time"),
)

leases = Table(
    "leases",
    metadata,
    Column("work", Text, primary_key=True),
    *_required(Text, "holder"),
    *_required(Double, "expires"),
)

# Neither is in a version. `key` is the folded name.
warehouses = Table(
    "warehouses",
    metadata,
    Column("key", Text, primary_key=True),
    *_required(Text, "id", "name", "size"),
    *_required(Double, "auto_suspend"),
    *_required(Integer, "threads"),
)

shifts = Table(
    "shifts",
    metadata,
    Column("id", Text, primary_key=True),
    *_required(Text, "warehouse_id", "warehouse"),
    *_required(Double, "started", "seen", "ends"),
)

usage = Table(
    "usage",
    metadata,
    Column("day", Integer, primary_key=True),
    *_required(Double, "seconds"),
    *_required(BigInteger, "bytes"),
)

# Users and roles. A role has no `password_hash`.
principals = Table(
    "principals",
    metadata,
    Column("id", Text, primary_key=True),
    *_required(Text, "name"),
    Column("password_hash", Text),
)

# A grant was made when the lake was at version `since`.
grants = Table(
    "grants",
    metadata,
    *(Column(name, Text, primary_key=True) for name in ("grantee_id", "privilege", "object_id")),
    *_required(BigInteger, "since"),
)

# All but the default one. In an encrypted lake, each has a key that the root has `wrapped`.
accounts = Table(
    "accounts",
    metadata,
    Column("id", Text, primary_key=True),
    *_required(Text, "name"),
    Column("wrapped", LargeBinary),
)
