"""Declared columns and sort keys of a table, checked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from skipstone.engine.engine import Engine
from skipstone.errors import ProgrammingError
from skipstone.model.schema.definitions import Column, SortKey, Table
from skipstone.sql.ast_statements import KeyName
from skipstone.table.schema_change import new_columns
from skipstone.write.coercion import columns_named


def declared_columns(engine: Engine, definitions: str, table: Table | None = None) -> list[Column]:
    """DuckDB reads the definitions, on a cursor that no temporary object can leak in from."""
    with engine.link() as link, link.scratch_table() as scratch:
        link.run(f"CREATE TEMP TABLE {scratch} ({definitions}\n)")
        columns = new_columns(link.columns(f"FROM {scratch}") or [], table)
        described = link.run(f"DESCRIBE {scratch}")
    return [
        replace(column, not_null=nullable == "NO", default=default)
        for column, (_, _, nullable, _, default, _) in zip(columns, described, strict=True)
    ]


def sort_keys(table: Table, keys: Sequence[KeyName]) -> tuple[SortKey, ...]:
    columns = columns_named(table, [key.column for key in keys])
    for column in columns:
        check_key(column)
    return tuple(SortKey(c.id, key.descending) for c, key in zip(columns, keys, strict=True))


def check_key(column: Column) -> None:
    if not column.can_be_key:
        raise ProgrammingError(
            f'Column "{column.name}" cannot be a key: {column.type.text} has no bounds.'
        )
