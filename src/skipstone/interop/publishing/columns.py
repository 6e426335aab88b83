"""Maps a table's columns to Iceberg's types.

A column keeps its stored form, the type that it has in the lake's Parquet files, if Iceberg has
that type and the values mean the same in it. Otherwise it gets the nearest type that changes none
of its present values, or else text.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from skipstone.engine.cursor import EngineCursor
from skipstone.errors import NotSupportedError
from skipstone.model.schema.definitions import Column, Table
from skipstone.model.values.sort_keys import decimal_size
from skipstone.model.values.types import SqlType
from skipstone.sql.codegen.storage_encoding import decode, is_native, stored_type
from skipstone.sql.quoting import identifier, with_child_types
from skipstone.table.format.field_ids import nested_ids

_ICEBERG = {
    "boolean": "boolean", "tinyint": "int", "smallint": "int", "integer": "int", "bigint": "long",
    "float": "float", "double": "double", "date": "date", "time": "time", "timestamp": "timestamp",
    "timestamp with time zone": "timestamptz", "uuid": "uuid", "varchar": "string",
    "blob": "binary",
}  # fmt: skip
# These are stored as text, TIMESTAMP or BLOB, and are published as that.
_STORED_AS_SUCH = (
    "enum",
    "bit",
    "bignum",
    "time with time zone",
    "timestamp_s",
    "timestamp_ms",
    "geometry",
)
# Iceberg's stand-ins for types that it lacks. These hold every value.
_WIDER = {
    "utinyint": "INTEGER", "usmallint": "INTEGER", "uinteger": "BIGINT",
    "ubigint": "DECIMAL(20,0)", "timestamp_s": "TIMESTAMP", "timestamp_ms": "TIMESTAMP",
}  # fmt: skip
# These hold most values, but not all.
_NARROWER = {
    "hugeint": "DECIMAL(38,0)", "uhugeint": "DECIMAL(38,0)", "timestamp_ns": "TIMESTAMP",
    "timestamptz_ns": "TIMESTAMPTZ", "time_ns": "TIME",
}  # fmt: skip


class IcebergColumn(NamedTuple):
    """A column as it is published.

    `value` is the SQL that converts the stored column to `type`, or None if the files have that
    type.
    """

    column: Column
    type: SqlType
    value: str | None

    @property
    def field(self) -> dict[str, Any]:
        """The column as a field in the JSON of an Iceberg schema."""
        column = self.column
        ids = nested_ids(column.id, self.type)
        if ids is None and self.type.children:
            raise NotSupportedError(f'Column "{column.name}" has too many parts to be published.')
        comment = {"doc": column.comment} if column.comment else {}
        return _field(column.id, column.name, self.type, ids or iter(())) | comment

    @property
    def last_id(self) -> int:
        """The greatest field id of the column and the fields inside it."""
        ids = nested_ids(self.column.id, self.type) or ()
        return max(
            [
                self.column.id,
                *(id_ for id_, _ in zip(ids, list(self.type.walk())[1:], strict=False)),
            ]
        )


def published_columns(cursor: EngineCursor, table: Table, rows: str) -> list[IcebergColumn]:
    """Return the table's columns for Iceberg. `rows` is a query of its stored rows."""
    values = [_value(cursor, column, rows) for column in table.columns]
    items = (
        value or f"CAST(NULL AS {stored_type(column.type)})"
        for column, value in zip(table.columns, values, strict=True)
    )
    types = cursor.columns(f"SELECT {', '.join(items)} FROM ({rows})") or []
    return [
        IcebergColumn(c, t, v) for c, (_, t), v in zip(table.columns, types, values, strict=True)
    ]


def _value(cursor: EngineCursor, column: Column, rows: str) -> str | None:
    """Return SQL that converts a stored column for Iceberg, or None if it needs no change.

    It may read all the `rows`, to see whether a narrower type holds the values.
    """
    type_ = column.type
    if type_.id in _STORED_AS_SUCH or (is_native(type_) and all(map(_is_in_iceberg, type_.walk()))):
        return None
    value = decode(identifier(column.stored_name), type_)
    if type_.id == "variant":
        return f"CASE WHEN {value} IS NOT NULL THEN CAST(CAST({value} AS JSON) AS VARCHAR) END"
    narrow, safe = _nearest(type_, _WIDER | _NARROWER), _nearest(type_, _WIDER)
    changes = f"TRY_CAST(TRY_CAST({value} AS {narrow}) AS {type_.text}) IS DISTINCT FROM {value}"
    fits = narrow == safe or not cursor.run(f"SELECT 1 FROM ({rows}) WHERE {changes} LIMIT 1")
    return f"CAST({value} AS {narrow if fits else safe})"


def _is_in_iceberg(type_: SqlType) -> bool:
    return type_.text != "JSON" and (type_.id in (*_ICEBERG, "decimal") or bool(type_.children))


def _nearest(type_: SqlType, stand_ins: Mapping[str, str]) -> str:
    """Return SQL for the type, with a stand-in, or else VARCHAR, for each part Iceberg lacks."""
    inner = [_nearest(child, stand_ins) for _, child in type_.children]
    if inner and type_.id not in ("union", "tuple"):
        return with_child_types(type_, inner)
    return type_.text if _is_in_iceberg(type_) and not inner else stand_ins.get(type_.id, "VARCHAR")


def _field(id_: int, name: str, type_: SqlType, ids: Iterator[int]) -> dict[str, Any]:
    return {"id": id_, "name": name, "required": False, "type": _type(type_, ids)}


def _type(type_: SqlType, ids: Iterator[int]) -> Any:
    fields = [_field(next(ids), name, child, ids) for name, child in type_.children]
    if type_.id == "struct":
        return {"type": "struct", "fields": fields}
    if fields:
        names = ["element"] if type_.id == "list" else ["key", "value"]
        found: dict[str, Any] = {"type": type_.id, f"{names[-1]}-required": False}
        for name, field in zip(names, fields, strict=True):
            found |= {name: field["type"], f"{name}-id": field["id"]}
        return found
    if type_.id == "decimal":
        return "decimal({}, {})".format(*decimal_size(type_.text))
    return _ICEBERG[type_.id]
