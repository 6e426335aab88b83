"""New columns, keys and properties of a table, checked."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from skipstone.engine.engine import Engine
from skipstone.engine.link import Columns
from skipstone.errors import ProgrammingError, did_you_mean
from skipstone.index.registry import handler_of, spec_of
from skipstone.model.definitions import ROW_ID, Column, Option, SortKey, Table
from skipstone.model.layout import Layout
from skipstone.model.names import fold, new_id
from skipstone.sql.encoding import check_storable
from skipstone.sql.history import seconds_in
from skipstone.sql.limits import check_columns
from skipstone.sql.statements import KeyName, Options
from skipstone.write.conform import columns_named

_PROPERTIES = {
    "file_rows": "a whole number above 0",
    "write_only": "true or false",
    "retention": "a period, such as '7 days'",
}
# Names that mean something else in a scan of Parquet files.
_RESERVED = frozenset({ROW_ID, "file_index", "file_row_number", "filename"})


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


def define_table(
    schema: str,
    name: str,
    columns: Sequence[Column],
    cluster_by: Sequence[KeyName] = (),
    properties: Options | None = None,
    replaces: Table | None = None,
) -> Table:
    """A table that `replaces` another keeps its id, and those of its namesake columns."""
    table_id, last = new_id(), len(columns)
    if replaces:
        table_id, last, known = replaces.id, replaces.last_column_id, replaces.columns_by_name
        columns = [
            replace(c, id=known[fold(c.name)].id if fold(c.name) in known else (last := last + 1))
            for c in columns
        ]
    table = Table(
        table_id, schema, name, tuple(columns), new_id(), last, properties=properties or {}
    )
    table = replace(table, cluster_by=sort_keys(table, cluster_by))
    layout = Layout.of_table(table)
    if layout.kind:
        handler_of(layout.kind).check(spec_of(layout))
    return table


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


def property_name(spelling: str) -> str:
    name = spelling.replace("-", "_")
    if name not in _PROPERTIES:
        raise ProgrammingError(
            f'Unknown table property "{spelling}".{did_you_mean(name, _PROPERTIES)} '
            f"The properties are {', '.join(_PROPERTIES)}."
        )
    return name


def checked_properties(given: Options) -> dict[str, Option]:
    properties: dict[str, Option] = {}
    for spelling, value in given.items():
        name, text = property_name(spelling), str(value).lower()
        if name == "file_rows" and text.isdecimal() and 0 < int(text) < 2**31:
            properties[name] = int(text)
        elif name == "write_only" and text in ("true", "false"):
            properties[name] = text == "true"
        elif name == "retention" and isinstance(value, str):
            properties[name] = seconds_in(value)
        else:
            raise ProgrammingError(f"{name} must be {_PROPERTIES[name]}, not {value!r}.")
    return properties
