"""Flight SQL's metadata commands, which list schemas, tables and primary keys.

A user is told only of the objects that the user's privileges make visible.
"""

from __future__ import annotations

import glob
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

import pyarrow as pa

from skipstone.common.identifiers import CATALOG, fold_case
from skipstone.engine.cursor import Columns
from skipstone.errors import Error
from skipstone.model.schema.definitions import Relation, Table
from skipstone.model.state.name_resolution import Namespace
from skipstone.model.values.sort_keys import decimal_size
from skipstone.server.flight import sql_info
from skipstone.server.flight.describe import portable_schema
from skipstone.server.flight.messages import name_of
from skipstone.sql.codegen.ddl import full_name
from skipstone.statements.context.transaction_context import TransactionContext

_TEXT = pa.string()
_KEY = "ARROW:FLIGHT:SQL:"


def _schema(*fields: str | tuple[str, pa.DataType]) -> pa.Schema:
    """Return an Arrow schema. A bare name is a string field, and a final ? makes it nullable."""
    typed = ((each, _TEXT) if isinstance(each, str) else each for each in fields)
    return pa.schema(pa.field(name.rstrip("?"), type_, "?" in name) for name, type_ in typed)


_TABLE = ("catalog_name?", "db_schema_name?", "table_name")
_FOREIGN_KEYS = _schema(
    *(f"{side}_{name}" for side in ("pk", "fk") for name in (*_TABLE, "column_name")),
    ("key_sequence", pa.int32()), "fk_key_name?", "pk_key_name?",
    ("update_rule", pa.uint8()), ("delete_rule", pa.uint8()),
)  # fmt: skip


def is_metadata(command: Any) -> bool:
    return name_of(command) in _HANDLERS


def run_command(context: TransactionContext, command: Any) -> pa.Table:
    """Return the result of a metadata command, in the schema that Flight SQL prescribes."""
    return _HANDLERS[name_of(command)](context, command)


def _table(schema: pa.Schema, rows: Iterable[Sequence[object]]) -> pa.Table:
    return pa.Table.from_pylist([dict(zip(schema.names, r, strict=True)) for r in rows], schema)


def _schemas(context: TransactionContext, command: Any) -> pa.Table:
    names = sorted(each.name for each in context.namespace.definitions.schemas.values())
    rows = [
        (CATALOG, name) for name in names if _is_like(command, "db_schema_filter_pattern", name)
    ]
    return _table(
        _schema("catalog_name?", "db_schema_name"), rows if _names_our_catalog(command) else []
    )


def _tables(context: TransactionContext, command: Any) -> pa.Table:
    kinds, rows = {each.upper().removeprefix("BASE ") for each in command.table_types}, []
    for relation in _relations(context.namespace, command):
        kind = "TABLE" if isinstance(relation, Table) else "VIEW"
        is_named = _is_like(command, "table_name_filter_pattern", relation.name)
        if (
            is_named
            and _is_like(command, "db_schema_filter_pattern", relation.schema)
            and kind in (kinds or {kind})
        ):
            more = (
                [_relation_schema(context, relation).serialize().to_pybytes()]
                if command.include_schema
                else []
            )
            rows.append((CATALOG, relation.schema, relation.name, kind, *more))
    fields = [("table_schema", pa.binary())] if command.include_schema else []
    return _table(_schema(*_TABLE, "table_type", *fields), rows)


def _primary_keys(context: TransactionContext, command: Any) -> pa.Table:
    rows = [
        (CATALOG, table.schema, table.name, column.name, f"{table.name}_pkey", number)
        for table in _relations(context.namespace, command)
        if isinstance(table, Table) and fold_case(table.name) == fold_case(command.table)
        if not command.HasField("db_schema")
        or fold_case(command.db_schema) == fold_case(table.schema)
        for number, column in enumerate(table.primary_key_columns, 1)
    ]
    return _table(_schema(*_TABLE, "column_name", "key_name?", ("key_sequence", pa.int32())), rows)


def _relations(namespace: Namespace, command: Any) -> Iterator[Relation]:
    relations = namespace.definitions.relations.values() if _names_our_catalog(command) else ()
    return iter(sorted(relations, key=lambda each: (each.schema, each.name)))


def _relation_schema(context: TransactionContext, relation: Relation) -> pa.Schema:
    """Return the Arrow schema of a table or view, with Flight SQL's column metadata.

    A view whose query fails has no columns.
    """
    columns: Columns = []
    required = set()
    if isinstance(relation, Table):
        columns = [(each.name, each.type) for each in relation.columns]
        required = {each.name for each in relation.columns if each.not_null}
    else:
        query = f"FROM {full_name(relation)}"
        with suppress(Error), context.shadow_catalog.session_cursor(query) as cursor:
            columns = cursor.columns(query) or []
    schema, fields = portable_schema(context.engine, columns), []
    for field, (name, type_) in zip(schema, columns, strict=True):
        properties = {"CATALOG_NAME": CATALOG, "DB_SCHEMA_NAME": relation.schema}
        properties |= {"TABLE_NAME": relation.name, "TYPE_NAME": type_.text}
        if type_.id == "decimal":
            properties |= dict(
                zip(("PRECISION", "SCALE"), map(str, decimal_size(type_.text)), strict=True)
            )
        field = field.with_metadata({_KEY + key: value for key, value in properties.items()})
        fields.append(field.with_nullable(name not in required))
    return pa.schema(fields)


def _names_our_catalog(command: Any) -> bool:
    return not command.HasField("catalog") or fold_case(command.catalog) == CATALOG


def _is_like(command: Any, field: str, name: str) -> bool:
    """Whether a name matches the pattern in this field of the command, if that is set.

    The pattern is as for LIKE, with a backslash as the escape. Case is ignored, as it is in names.
    """
    if not command.HasField(field):
        return True
    parts = re.findall(r"\\?.", fold_case(getattr(command, field)), re.DOTALL)
    wild = {"%": "*", "_": "?"}
    return fnmatchcase(fold_case(name), "".join(wild.get(p) or glob.escape(p[-1]) for p in parts))


_HANDLERS: dict[str, Callable[[TransactionContext, Any], pa.Table]] = {
    "CommandGetCatalogs": lambda *_: _table(_schema("catalog_name"), [[CATALOG]]),
    "CommandGetDbSchemas": _schemas,
    "CommandGetTables": _tables,
    "CommandGetTableTypes": lambda *_: _table(_schema("table_type"), [["TABLE"], ["VIEW"]]),
    "CommandGetPrimaryKeys": _primary_keys,
    "CommandGetSqlInfo": lambda context, command: sql_info.sql_info(context, command.info),
    "CommandGetXdbcTypeInfo": lambda _, command: sql_info.type_info(
        command.data_type if command.HasField("data_type") else None
    ),
    **dict.fromkeys(
        ("CommandGetExportedKeys", "CommandGetImportedKeys", "CommandGetCrossReference"),
        lambda *_: _FOREIGN_KEYS.empty_table(),  # a lake has none
    ),
}
