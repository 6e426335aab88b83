"""Parts as catalog rows, and back."""

import json
from dataclasses import asdict, fields
from typing import Any

import sqlalchemy as sa
from pyroaring import BitMap64

from skipstone.catalog import tables
from skipstone.catalog.connection import Record
from skipstone.model.change import Part, owner_of
from skipstone.model.coverage import Coverage, TableState
from skipstone.model.cube import Cube
from skipstone.model.deaths import Deaths
from skipstone.model.definitions import (
    AggregateIndex,
    Column,
    Computed,
    Definition,
    External,
    HiveClauses,
    Index,
    Materialization,
    MergeEngine,
    Need,
    PartitionField,
    PrimaryKey,
    Schema,
    SortKey,
    Table,
    View,
)
from skipstone.model.fields import read_field_id
from skipstone.model.keys import Key
from skipstone.model.log import Entry
from skipstone.model.semantics import Semantics
from skipstone.model.summary import Summary
from skipstone.model.types import SqlType
from skipstone.model.zones import Extent

_TABLES: dict[type, sa.Table] = {
    Cube: tables.cubes,
    Entry: tables.log,
    Deaths: tables.deaths,
    Summary: tables.summaries,
    Coverage: tables.coverages,
}
_CONVERTED = ("extents", "partition", "only_ids", "states", "semantics")
_PLAIN_FIELDS = {
    table: [f.name for f in fields(kind) if f.name in table.columns and f.name not in _CONVERTED]
    for kind, table in _TABLES.items()
}


def table_of(part: Part) -> sa.Table:
    return _TABLES.get(type(part), tables.definitions)


def key_record(part: Part) -> Record:
    key = part.first_row if isinstance(part, Entry) else part.id
    return {"owner": owner_of(part), "key": key}


def record_of(part: Part) -> Record:
    record: Record = {"owner_id": owner_of(part), "removed": None}
    if isinstance(part, Definition):
        body = asdict(part)
        kind = type(part).__name__.lower()
        return record | {"id": body.pop("id"), "kind": kind, "body": _dump(body)}
    if isinstance(part, Cube):
        extents = {
            column_id: [_write_key(extent.low), _write_key(extent.high), *extent[2:]]
            for column_id, extent in part.extents.items()
        }
        record["extents"], record["partition"] = _dump(extents), _dump(part.partition)
        record["only_ids"] = part.only_ids and part.only_ids.serialize()
    if isinstance(part, Coverage):
        record["states"], record["semantics"] = _dump(part.states), _dump(part.semantics._asdict())
    return record | {name: getattr(part, name) for name in _PLAIN_FIELDS[table_of(part)]}


def read_part(table: sa.Table, row: Record) -> Part:
    if table is tables.definitions:
        return read_definition(row)
    if table is tables.cubes:
        return read_cube(row)
    if table is tables.summaries:
        return Summary(**_plain(table, row))
    if table is tables.coverages:
        states = tuple(TableState(*each) for each in json.loads(row["states"]))
        semantics = Semantics(**json.loads(row["semantics"]))
        return Coverage(states=states, semantics=semantics, **_plain(table, row))
    return read_entry(row) if table is tables.log else Deaths(**_plain(table, row))


def read_entry(row: Record) -> Entry:
    return Entry(**_plain(tables.log, row))


def read_cube(row: Record) -> Cube:
    extents = {
        read_field_id(id_): Extent(_read_key(low), _read_key(high), has_nulls, has_values)
        for id_, (low, high, has_nulls, has_values) in json.loads(row["extents"]).items()
    }
    return Cube(
        extents=extents,
        partition=tuple(json.loads(row["partition"])),
        only_ids=BitMap64.deserialize(row["only_ids"]) if row["only_ids"] else None,
        **_plain(tables.cubes, row),
    )


def _plain(table: sa.Table, row: Record) -> Record:
    return {"table_id": row["owner_id"], **{name: row[name] for name in _PLAIN_FIELDS[table]}}


def read_definition(row: Record) -> Definition:
    body: Record = {"id": row["id"], **json.loads(row["body"])}
    if row["kind"] == "table":
        return _read_table(body)
    if row["kind"] == "index":
        return _read_index(body)
    if row["kind"] == "view":
        body["aliases"] = tuple(body["aliases"])
        body["materialization"] = _read_materialization(body["materialization"])
        return View(**body)
    return Schema(**body)


def _read_table(body: Record) -> Table:
    body["columns"] = tuple(map(_read_column, body["columns"]))
    body["cluster_by"] = _read_keys(body["cluster_by"])
    body["key"] = body["key"] and _read_primary_key(body["key"])
    body["partition_by"] = tuple(PartitionField(**each) for each in body["partition_by"])
    if external := body["external"]:
        body["external"] = External(**{name: _tuples(value) for name, value in external.items()})
    return Table(**body)


def _read_materialization(body: Record | None) -> Materialization | None:
    if body is None:
        return None
    body["needs"] = tuple(Need(**n | {"columns": tuple(n["columns"])}) for n in body["needs"])
    body["cluster_by"] = _read_keys(body["cluster_by"])
    body["store"] = body["store"] and _read_table(body["store"])
    if index := body["index"]:
        body["index"] = AggregateIndex(**{name: _tuples(value) for name, value in index.items()})
    return Materialization(**body)


def _read_index(body: Record) -> Index:
    body["keys"] = _read_keys(body["keys"])
    body["include"], body["only_for"] = _tuples(body["include"]), _tuples(body["only_for"])
    body["computed"] = tuple(
        Computed(_read_column(each["column"]), each["sql"], _tuples(each["inputs"]), each["zone"])
        for each in body["computed"]
    )
    if hive := body["hive"]:
        body["hive"] = HiveClauses(**hive | {"partition_ids": _tuples(hive["partition_ids"])})
    return Index(**body)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _dump(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _read_column(record: Record) -> Column:
    return Column(type=_read_type(record.pop("type")), **record)


def _read_type(record: Record) -> SqlType:
    children = tuple((name, _read_type(child)) for name, child in record["children"])
    return SqlType(record["id"], record["text"], children, record["collation"])


def _read_primary_key(record: Record) -> PrimaryKey:
    return PrimaryKey(
        tuple(record["column_ids"]),
        record["engine"] and MergeEngine(record["engine"]),
        record["sequence_id"],
        {int(column_id): name for column_id, name in record["functions"].items()},
    )


def _read_keys(records: list[Record]) -> tuple[SortKey, ...]:
    return tuple(SortKey(**record) for record in records)


def _write_key(key: Key | None) -> int | str | None:
    return key.hex() if isinstance(key, bytes) else key


def _read_key(value: int | str | None) -> Key | None:
    return bytes.fromhex(value) if isinstance(value, str) else value
