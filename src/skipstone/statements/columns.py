"""New columns and sort keys of a table, checked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from skipstone.engine.engine import Engine
from skipstone.engine.link import Columns
from skipstone.errors import ProgrammingError
from skipstone.model.definitions import ROW_ID, SEQUENCES, Column, SortKey, Table
from skipstone.model.names import fold
from skipstone.sql.encoding import check_storable
from skipstone.sql.limits import check_columns
from skipstone.sql.statements import KeyName
from skipstone.table.writer import PARTITION
from skipstone.write.conform import columns_named

# Names that mean something else in a scan of Parquet files.
_RESERVED = frozenset({ROW_ID, SEQUENCES, PARTITION, "file_index", "file_row_number", "filename"})


def new_columns(given: Columns, table: Table | None = None) -> list[Column]:
    """Those of a new table, or more for this one."""
    old = table.columns if table else ()
    check_columns(len(old) + len(given))
    names = {fold(column.name) for column in old}
    for name, type_ in given:
        if fold(name) in names:
            raise ProgrammingError(f'Column "{name}" is given twice.')
        names.add(fold(name))
        check_storable(name, type_)
    taken = {*_RESERVED, *(fold(column.stored_name) for column in old)}
    columns = []
    for id_, (name, type_) in enumerate(given, table.last_column_id + 1 if table else 1):
        stored_name = name
        while fold(stored_name) in taken or (stored_name != name and fold(stored_name) in names):
            stored_name += "_"
        taken.add(fold(stored_name))
        columns.append(Column(id_, name, stored_name, type_))
    return columns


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
