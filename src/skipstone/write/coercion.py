"""SQL that fits incoming rows to a table: casts, defaults, NOT NULL, then the stored form.

In the *stored form*, columns have the names and the encodings that they have in Parquet files. A
value that does not fit raises its error only when the SQL runs.
"""

from __future__ import annotations

from collections.abc import Sequence

from skipstone.engine.cursor import Columns
from skipstone.errors import ProgrammingError
from skipstone.model.schema.definitions import Column, Table
from skipstone.sql.codegen.storage_encoding import encode, fill_value
from skipstone.sql.quoting import identifier, literal, subquery
from skipstone.write.lossless_cast import cast_unchanged

NOT_NULL_FAILED = "Constraint Error: NOT NULL constraint failed"


def columns_named(table: Table, names: Sequence[str]) -> list[Column]:
    columns = [table.column(name) for name in names]
    if len({column.id for column in columns}) < len(columns):
        twice = next(column for column in columns if columns.count(column) > 1)
        raise ProgrammingError(f'Column "{twice.name}" is given twice.')
    return columns


def columns_to_fill(table: Table, names: Sequence[str] | None) -> Sequence[Column]:
    """Return the columns that a write gives values for: those that it names, or else all it may."""
    if names is None:
        return table.writable_columns
    columns = columns_named(table, names)
    for column in (each for each in columns if each.generated):
        raise ProgrammingError(f'Column "{column.name}" is generated, and takes no values.')
    return columns


def identity_refusal(column: Column) -> ProgrammingError:
    return ProgrammingError(
        f'Column "{column.name}" is GENERATED ALWAYS AS IDENTITY, and takes only DEFAULT.'
    )


def conform(
    table: Table, source: str, given: Columns, targets: Sequence[Column], lossless: bool = False
) -> str:
    """Return a query of the table's stored columns, made from the query `source`.

    Args:
        given: The names and types of the source's columns.
        targets: The table's column that each of those fills. The others get their defaults.
        lossless: Make it an error if a cast would change a value. SQL's own casts round.
    """
    if len(given) != len(targets):
        raise ProgrammingError(
            f'{len(targets)} columns of table "{table.name}" are to be filled, '
            f"but the rows have {len(given)}."
        )
    values = {}
    for i, (column, (_, type_)) in enumerate(zip(targets, given, strict=True)):
        values[column.id] = cast_unchanged(f"c{i}", type_, column) if lossless else f"c{i}"
    typed = ", ".join(
        f"CAST({values.get(column.id) or column.default or 'NULL'} AS {column.type.text})"
        f" AS {identifier(column.name)}"
        for column in table.columns
    )
    names = ", ".join(f"c{i}" for i in range(len(given)))
    rows = f"SELECT * FROM {subquery(source)} AS incoming({names})"
    return stored_form(table, f"(SELECT {typed} FROM ({rows}))")


def stored_form(table: Table, source: str, names: Sequence[str] | None = None) -> str:
    """Return a query that checks NOT NULL, and encodes each column as it is stored.

    `source` is a FROM item whose columns already have the table's types. They have the quoted
    `names`, or by default the table's.
    """
    names = names or [identifier(column.name) for column in table.columns]
    stored = (_stored(table, *each) for each in zip(table.columns, names, strict=True))
    items = ", ".join(stored)
    if hidden := table.hidden_column:
        items += f", {fill_value(hidden)} AS {identifier(hidden.stored_name)}"
    return f"SELECT {items} FROM {source}"


def null_failure(table: Table, column: Column) -> str:
    return f"{NOT_NULL_FAILED}: {table.name}.{column.name}"


def _stored(table: Table, column: Column, name: str) -> str:
    value = encode(name, column.type)
    if column.not_null:
        failure = literal(null_failure(table, column))
        value = f"CASE WHEN {name} IS NULL THEN error({failure}) ELSE {value} END"
    return f"{value} AS {identifier(column.stored_name)}"
