"""The catalog's SQL tables. Their names and columns are the stored format, and must not change.

A versioned row, or *metadata entry*, belongs to the versions from `added` up to, but not including,
`removed`, which is NULL while the latest version has the entry. Its *owner* is the table, view or
schema to whose history it belongs. In an encrypted lake, a row's *secret* columns are blank, and
their values are encrypted together in the column `sealed`.

docs/internals/storage-format.md describes every column.
"""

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
    """Return a random number that names a catalog state. A count would repeat after a restore."""
    return int.from_bytes(os.urandom(8)) >> 1


def _required(type_: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, type_, nullable=False) for name in names]


def _encryption_columns() -> list[Column[Any]]:
    """Return the columns that, in an encrypted lake, have the values of the `secret` columns."""
    return [Column("key_id", Text), Column("sealed", LargeBinary)]


def _row_checksum() -> Column[int]:
    return Column("row_checksum", BigInteger, nullable=False)


def _versioned_table(
    name: str, key: Column[Any], *columns: Column[Any], secret: tuple[str, ...] = ()
) -> Table:
    """Declare a table of metadata entries.

    Args:
        key: The column that identifies an entry among those of its owner.
        secret: The columns that are encrypted in an encrypted lake.
    """
    return Table(
        name,
        metadata,
        Column("added", BigInteger, primary_key=True),
        Column("removed", BigInteger),
        Column("owner_id", Text, primary_key=True),
        key,
        *columns,
        *_encryption_columns(),
        _row_checksum(),
        Index(f"{name}_by_removal", "removed", "owner_id", key.name),
        info={"key": key.name, "secret": secret},
    )


# One row. VACUUM has deleted no entry that was removed after version `purged`, and has moved no
# horizon beyond `expired`. Each change to the encryption keys puts a new stamp in `key_changes`,
# and each to users, roles or grants one in `roster_changes`. `is_placed` is set once the lake's
# marker file has been written.
lake = Table(
    "lake",
    metadata,
    Column("uuid", Text, primary_key=True),
    *_required(Integer, "format_version"),
    *_required(BigInteger, "purged", "expired", "key_changes", "roster_changes"),
    *_required(Boolean, "is_encrypted", "is_placed"),
)

# The latest version, and those that an open connection may still be at. `digest` is the sum of the
# checksums of the version's metadata entries, and shows if one is missing.
commits = Table(
    "commits",
    metadata,
    Column("version", BigInteger, primary_key=True),
    *_required(BigInteger, "time", "stamp", "digest"),
    sqlite_with_rowid=False,
)

# What each commit did, as SHOW HISTORY lists it, and the state in which it left a table.
history = Table(
    "history",
    metadata,
    Column("version", BigInteger, primary_key=True),
    Column("line", Integer, primary_key=True),
    *_required(Text, "operation", "owner_id", "name"),
    *_required(BigInteger, "time", "rows_added", "rows_removed"),
    Column("next_row", BigInteger),
    Column("deleted_rows", BigInteger),
    _row_checksum(),
    sqlite_with_rowid=False,
)

# Schemas, tables, views, indexes, sequences, types and macros, as JSON.
definitions = _versioned_table(
    "definitions",
    Column("id", Text, primary_key=True),
    *_required(Text, "kind", "body"),
    secret=("body",),
)

# `extents` has the cube's column statistics.
cubes = _versioned_table(
    "cubes",
    Column("id", Text, primary_key=True),
    *_required(Text, "layout_id", "partition", "extents"),
    *_required(Boolean, "stores_ids"),
    *_required(BigInteger, "first_row", "end_row", "built_at", "rows", "bytes", "files", "blocks"),
    *_required(BigInteger, "rows_written"),
    Column("only_ids", LargeBinary),
    secret=("partition", "extents"),
)

# Log entries: committed rows that are in no cube yet.
log = _versioned_table(
    "log",
    Column("first_row", BigInteger, primary_key=True),
    *_required(BigInteger, "end_row", "size", "checksum"),
    Column("folder_id", Text),
    Column("body", LargeBinary),
    secret=("checksum", "body"),
)

# Deletion vectors: the ids of deleted rows.
deletion_vectors = _versioned_table(
    "deaths",
    Column("id", Text, primary_key=True),
    *_required(BigInteger, "died_at", "count", "checksum"),
    *_required(LargeBinary, "body"),
    secret=("checksum", "body"),
)

summaries = _versioned_table(
    "summaries",
    Column("id", Text, primary_key=True),
    *_required(Text, "index_id", "cube_id"),
    *_required(BigInteger, "size"),
)

# For each materialized view, the state of its tables at its last refresh.
refresh_states = _versioned_table(
    "coverages",
    Column("id", Text, primary_key=True),
    *_required(BigInteger, "version"),
    *_required(Text, "states", "semantics"),
)

VERSIONED_TABLES = (definitions, cubes, log, deletion_vectors, summaries, refresh_states)

# The data folders that VACUUM retains. `manifest` lists a cube's files and blocks. It is NULL if
# that list is itself a file, or the folder is not a cube's. A folder's files are under the same
# encryption key as its row, except as `rekey_leases` says.
folders = Table(
    "folders",
    metadata,
    Column("id", Text, primary_key=True),
    Column("manifest", LargeBinary),
    *_encryption_columns(),
    _row_checksum(),
    info={"secret": ("manifest",)},
)

# A table's horizon is its first version that can still be read.
horizons = Table(
    "horizons",
    metadata,
    Column("owner_id", Text, primary_key=True),
    *_required(BigInteger, "version"),
    _row_checksum(),
)

# A table's versions from `first_version` on, and before `version`, are read through `version`.
checkpoints = Table(
    "checkpoints",
    metadata,
    Column("owner_id", Text, primary_key=True),
    Column("version", BigInteger, primary_key=True),
    *_required(BigInteger, "first_version", "undo_rows"),
    _row_checksum(),
)

# Folders that VACUUM has found unused, and has yet to delete.
garbage = Table("garbage", metadata, Column("id", Text, primary_key=True))

# Published Iceberg snapshots, and the folders that each of them pins. Not versioned.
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

# The query history. Queries that differ only in their literals share a row. Not versioned.
queries = Table(
    "queries",
    metadata,
    Column("id", Text, primary_key=True),
    *_required(BigInteger, "last_seen", "worth"),
    *_required(Text, "body"),
    *_encryption_columns(),
    info={"secret": ("body",)},
)

# The budget of self-tuning, its state, and the lines of its log. Not versioned.
tuning = Table(
    "tuning",
    metadata,
    Column("id", Text, primary_key=True),
    *_required(BigInteger, "time"),
    *_required(Text, "body"),
    *_encryption_columns(),
    info={"secret": ("body",)},
)

# How many values of each sequence are taken, and the least that setval() has asked for. Not
# versioned.
sequence_counters = Table(
    "sequence_counters",
    metadata,
    Column("id", Text, primary_key=True),
    *_required(BigInteger, "taken", "least"),
    _row_checksum(),
)

ENCRYPTED_TABLES = [
    table for table in (*VERSIONED_TABLES, folders, queries, tuning) if table.info["secret"]
]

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

# REKEY's leases. Some files of the folder may be under the encryption key `key_id`, and not under
# the one that the folder's row names.
rekey_leases = Table(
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

# Which process is doing a piece of maintenance, and which versions long queries are reading.
leases = Table(
    "leases",
    metadata,
    Column("work", Text, primary_key=True),
    *_required(Text, "holder"),
    *_required(Double, "expires"),
)

# Not versioned. `key` is the case-folded name.
warehouses = Table(
    "warehouses",
    metadata,
    Column("key", Text, primary_key=True),
    *_required(Text, "id", "name", "size"),
    *_required(Double, "auto_suspend"),
    *_required(Integer, "threads"),
)

# The uptime of each worker. Not versioned.
worker_uptimes = Table(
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
    _row_checksum(),
)

# A grant was made when the lake was at version `since`.
grants = Table(
    "grants",
    metadata,
    *(Column(name, Text, primary_key=True) for name in ("grantee_id", "privilege", "object_id")),
    *_required(BigInteger, "since"),
    _row_checksum(),
)

# Every account but the default one. In an encrypted lake, each has a key, `wrapped` by the root.
accounts = Table(
    "accounts",
    metadata,
    Column("id", Text, primary_key=True),
    *_required(Text, "name"),
    Column("wrapped", LargeBinary),
)
