"""Converts metadata entries to rows of the catalog, and back.

A *metadata entry* is one versioned item of a lake: a definition, a cube, a log entry, a deletion
vector, a summary, or a materialized view's state at its last refresh. The stored names are declared
here and in `definition_formats.py`, so that they stay when Python's names change.
"""

import json
from collections.abc import Mapping
from typing import Any

import sqlalchemy as sa
from pyroaring import BitMap64

from skipstone.catalog.db import schema
from skipstone.catalog.db.connection import Record
from skipstone.catalog.versions.definition_formats import FORMATS, KINDS
from skipstone.common.record_format import (
    TUPLES,
    Codec,
    RecordFormat,
    Stored,
    as_json_text,
    sequence_of,
)
from skipstone.model.schema.definitions import Definition
from skipstone.model.state.change import MetadataEntry, owner_of
from skipstone.model.state.cube import Cube
from skipstone.model.state.deletion_vectors import DeletionVector
from skipstone.model.state.matview_state import RefreshState, TableState
from skipstone.model.state.summary import Summary
from skipstone.model.state.wal import WalEntry
from skipstone.model.values.expression_settings import ExpressionSettings
from skipstone.model.values.nested_fields import read_field_id
from skipstone.model.values.sort_keys import Key
from skipstone.model.values.zone_maps import ColumnStats, FieldId


def _write_column_stats(column_stats: Mapping[FieldId, ColumnStats]) -> dict[FieldId, list[object]]:
    return {
        id_: [
            _write_sort_key(each.low),
            _write_sort_key(each.high),
            each.has_nulls,
            each.has_values,
        ]
        for id_, each in column_stats.items()
    }


def _read_column_stats(stored: Mapping[str, Any]) -> dict[FieldId, ColumnStats]:
    return {
        read_field_id(id_): ColumnStats(
            _read_sort_key(low), _read_sort_key(high), has_nulls, has_values
        )
        for id_, (low, high, has_nulls, has_values) in stored.items()
    }


def _write_sort_key(key: Key | None) -> int | str | None:
    """Return a column's minimum or maximum for JSON: bytes as hex, and a number as it is."""
    return key.hex() if isinstance(key, bytes) else key


def _read_sort_key(value: int | str | None) -> Key | None:
    return bytes.fromhex(value) if isinstance(value, str) else value


_OWNER = Stored("owner_id", attribute="table_id")
_CUBE = RecordFormat(
    Cube,
    "id",
    _OWNER,
    "layout_id",
    "first_row",
    "end_row",
    "built_at",
    "stores_ids",
    "rows",
    "bytes",
    "files",
    "blocks",
    Stored("extents", as_json_text(Codec(_write_column_stats, _read_column_stats)), "column_stats"),
    "rows_written",
    Stored("partition", as_json_text(TUPLES)),
    Stored("only_ids", Codec(BitMap64.serialize, BitMap64.deserialize)),
    unstored=["manifest"],
)
_WAL_ENTRY = RecordFormat(
    WalEntry, _OWNER, "first_row", "end_row", "size", "checksum", "body", "folder_id"
)
_DELETION_VECTOR = RecordFormat(
    DeletionVector,
    "id",
    _OWNER,
    Stored("died_at", attribute="deleted_at"),
    "count",
    "body",
    "checksum",
)
_SUMMARY = RecordFormat(Summary, "id", _OWNER, "index_id", "cube_id", "size")
_TABLE_STATE = RecordFormat(
    TableState, "table_id", "generation", "next_row", Stored("dead", attribute="deleted")
)
# The fields are named after DuckDB's settings, and so do not change.
_SETTINGS = RecordFormat(ExpressionSettings, *ExpressionSettings._fields)
_REFRESH_STATE = RecordFormat(
    RefreshState,
    "id",
    _OWNER,
    "version",
    Stored("states", as_json_text(sequence_of(_TABLE_STATE.as_array))),
    Stored("semantics", as_json_text(_SETTINGS.as_object), "expr_settings"),
)

_TABLES: dict[type, sa.Table] = {
    Cube: schema.cubes,
    WalEntry: schema.log,
    DeletionVector: schema.deletion_vectors,
    Summary: schema.summaries,
    RefreshState: schema.refresh_states,
}
_FORMATS: dict[sa.Table, RecordFormat[Any]] = {
    schema.cubes: _CUBE,
    schema.log: _WAL_ENTRY,
    schema.deletion_vectors: _DELETION_VECTOR,
    schema.summaries: _SUMMARY,
    schema.refresh_states: _REFRESH_STATE,
}

read_cube, read_wal_entry, read_deletion_vector = _CUBE.read, _WAL_ENTRY.read, _DELETION_VECTOR.read


def table_of(entry: MetadataEntry) -> sa.Table:
    """Return the catalog table in which this kind of entry is stored."""
    return _TABLES.get(type(entry), schema.definitions)


def key_record(entry: MetadataEntry) -> Record:
    """Return the values that identify the entry's row in its catalog table."""
    key = entry.first_row if isinstance(entry, WalEntry) else entry.id
    return {"owner": owner_of(entry), "key": key}


def record_of(entry: MetadataEntry) -> Record:
    """Return the row to store for an entry, without the version that adds it."""
    if not isinstance(entry, Definition):
        return _FORMATS[table_of(entry)].write(entry) | {"removed": None}
    body = FORMATS[kind := KINDS[type(entry)]].write(entry)
    record = {"id": body.pop("id"), "owner_id": owner_of(entry), "kind": kind, "removed": None}
    return record | {"body": json.dumps(body, separators=(",", ":"))}


def read_metadata_entry(table: sa.Table, row: Record) -> MetadataEntry:
    return read_definition(row) if table is schema.definitions else _FORMATS[table].read(row)


def read_definition(row: Record) -> Definition:
    definition: Definition = FORMATS[row["kind"]].read({"id": row["id"], **json.loads(row["body"])})
    return definition
