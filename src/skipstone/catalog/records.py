"""Definitions and cubes as catalog rows, and back."""

import json
from dataclasses import asdict, fields
from typing import Any

from sqlalchemy import Row

from skipstone.model.cube import Cube
from skipstone.model.definitions import Column, Definition, Index, Schema, SortKey, Table, View
from skipstone.model.keys import Key
from skipstone.model.types import SqlType
from skipstone.model.zones import Extent

Record = dict[str, Any]

_PLAIN_CUBE_FIELDS = [field.name for field in fields(Cube) if field.name != "extents"]


def definition_record(definition: Definition) -> Record:
    body = asdict(definition)
    return {"id": body.pop("id"), "kind": type(definition).__name__.lower(), "body": _dump(body)}


def read_definition(row: Row[Any]) -> Definition:
    body: Record = {"id": row.id, **json.loads(row.body)}
    if row.kind == "table":
        body["columns"] = tuple(map(_read_column, body["columns"]))
        body["cluster_by"] = _read_keys(body["cluster_by"])
        return Table(**body)
    if row.kind == "index":
        body["keys"] = _read_keys(body["keys"])
        body["include"] = None if body["include"] is None else tuple(body["include"])
        return Index(**body)
    if row.kind == "view":
        body["aliases"] = tuple(body["aliases"])
        return View(**body)
    return Schema(**body)


def cube_record(cube: Cube) -> Record:
    extents = {
        column_id: [_write_key(extent.low), _write_key(extent.high), *extent[2:]]
        for column_id, extent in cube.extents.items()
    }
    return {name: getattr(cube, name) for name in _PLAIN_CUBE_FIELDS} | {"extents": _dump(extents)}


def read_cube(row: Row[Any]) -> Cube:
    extents = {
        int(column_id): Extent(_read_key(low), _read_key(high), has_nulls, has_values)
        for column_id, (low, high, has_nulls, has_values) in json.loads(row.extents).items()
    }
    return Cube(**{name: getattr(row, name) for name in _PLAIN_CUBE_FIELDS}, extents=extents)


def _dump(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _read_column(record: Record) -> Column:
    return Column(type=_read_type(record.pop("type")), **record)


def _read_type(record: Record) -> SqlType:
    children = tuple((name, _read_type(child)) for name, child in record["children"])
    return SqlType(record["id"], record["text"], children, record["collation"])


def _read_keys(records: list[Record]) -> tuple[SortKey, ...]:
    return tuple(SortKey(**record) for record in records)


def _write_key(key: Key | None) -> int | str | None:
    return key.hex() if isinstance(key, bytes) else key


def _read_key(value: int | str | None) -> Key | None:
    return bytes.fromhex(value) if isinstance(value, str) else value
