"""SQL for the expressions that a table stores of its own rows: checks and generated columns.

Those refer to each column by `input_name` of its id, so that it can be renamed.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from skipstone.model.schema.definitions import Column, Table
from skipstone.sql.codegen.projection import input_name, with_inputs_as
from skipstone.sql.codegen.storage_encoding import decode, encode
from skipstone.sql.quoting import identifier


def readable(sql: str, columns: Sequence[Column]) -> str:
    """Return the expression with the columns under their present names."""
    return with_inputs_as(sql, {each.id: identifier(each.name) for each in columns})


def inputs_of(sql: str, columns: Sequence[Column]) -> list[Column]:
    """Return the columns that the expression names."""
    return [each for each in columns if input_name(each.id) in sql]


def with_generated_values(table: Table, values: Mapping[int, str]) -> dict[int, str]:
    """Return SQL for each column's value, by id. `values` has it for all but the generated ones."""
    known = {each.id: values[each.id] for each in table.writable_columns}
    while len(known) < len(table.columns):  # DuckDB has made sure that there is no cycle
        for column in table.generated_columns:
            sql = column.generated or ""
            if all(each.id in known for each in inputs_of(sql, table.columns)):
                known[column.id] = f"CAST({with_inputs_as(sql, known)} AS {column.type.text})"
    return known


def with_generated_columns(table: Table, rows: str) -> str:
    """Return `rows`, a query of the table's stored columns, with the generated ones computed."""
    if not table.generated_columns:
        return rows
    decoded = {c.id: f"({decode(identifier(c.stored_name), c.type)})" for c in table.columns}
    values = with_generated_values(table, decoded)
    names = {each: input_name(each.id) for each in table.generated_columns}
    computed = ", ".join(f"{values[column.id]} AS {name}" for column, name in names.items())
    stored = ", ".join(
        f"{encode(name, column.type)} AS {identifier(column.stored_name)}"
        for column, name in names.items()
    )
    rows = f"SELECT *, {computed} FROM ({rows})"
    return f"SELECT * EXCLUDE ({', '.join(names.values())}) REPLACE ({stored}) FROM ({rows})"
