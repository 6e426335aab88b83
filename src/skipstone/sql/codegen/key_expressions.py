"""SQL expressions by which primary keys and sequence values are compared.

A sequence value decides which of the rows with one primary key is the latest. No setting of a
connection, such as a default collation, may change how these values compare.
"""

from __future__ import annotations

from collections.abc import Iterable

from skipstone.model.schema.definitions import Column, Table
from skipstone.model.values.types import SqlType
from skipstone.sql.codegen.storage_encoding import decode
from skipstone.sql.quoting import identifier, literal


def comparable_value(value: str, type_: SqlType) -> str:
    """Return SQL for a value in a form in which equal values are identical.

    Text becomes bytes, and an INTERVAL is normalized, so that 24 hours and 1 day are the same.
    """
    if type_.id == "varchar":
        return f"encode({value})"
    return f"normalized_interval({value})" if type_.id == "interval" else value


def comparable(stored: str, type_: SqlType) -> str:
    """Return `comparable_value` for a value in its stored form, as Parquet has it."""
    return comparable_value(decode(stored, type_), type_)


def key_values(columns: Iterable[Column]) -> list[str]:
    """Return SQL for the comparable value of each of these stored columns."""
    return [comparable(identifier(column.stored_name), column.type) for column in columns]


def canonical_text(value: str, type_: SqlType) -> str | None:
    """Return SQL for a text that equal values, and no others, have in common.

    It serves types that have no min/max statistics. Return None if the type has no such text.
    """
    if type_.collation:
        return f"lower({value})" if type_.collation.lower() == "nocase" else None
    if type_.id == "interval":
        return f"CAST(normalized_interval({value}) AS VARCHAR)"
    return f"CAST({value} AS VARCHAR)" if type_.id in ("bit", "bignum", "varchar") else None


def sort_code(values: Iterable[str]) -> str:
    """Return SQL for one BIGINT or BLOB that orders as the values do, with NULL first."""
    arguments = (f"{value}, 'ASC NULLS FIRST'" for value in values)
    return f"create_sort_key({', '.join(arguments)})"


def key_text(table: Table) -> str:
    """Return SQL for a row's primary key as an error message shows it: `a: 1, b: x`."""
    parts = (
        f"{literal(f'{column.name}: ')} || "
        f"CAST({decode(identifier(column.stored_name), column.type)} AS VARCHAR)"
        for column in table.primary_key_columns
    )
    return " || ', ' || ".join(parts)
