"""SQL expressions that compute a row's partition from its columns as Parquet stores them.

A partition is a list of texts, one for each item of PARTITIONED BY. No setting of a connection,
such as its time zone, may change the result.
"""

from __future__ import annotations

from collections.abc import Iterator

from skipstone.model.schema.definitions import Column, PartitionField, Table
from skipstone.model.schema.partitions import PERIODS
from skipstone.sql.codegen.storage_encoding import decode
from skipstone.sql.quoting import identifier, literal

_LONGEST_CODE = 128


def partition_of(table: Table) -> str:
    """Return SQL for a row's partition: a list with the text of each partition field."""
    return f"[{', '.join(_texts(table))}]"


def by_partition(table: Table, rows: str, *aggregates: str) -> str:
    """Return a query of each partition that occurs in `rows`, with these aggregates."""
    items = ", ".join([f"any_value({partition_of(table)})", *aggregates])
    return (
        f"SELECT {items} FROM ({rows}) GROUP BY {', '.join(f'encode({t})' for t in _texts(table))}"
    )


def partition_code(table: Table) -> str:
    """Return SQL for a text that identifies a row's partition, and is safe in a path."""
    code = " || ".join(f"coalesce(hex({text}), 'N') || '-'" for text in _texts(table))
    return f"CASE WHEN strlen({code}) <= {_LONGEST_CODE} THEN {code} ELSE sha256({code}) END"


def field_text(field: PartitionField, column: Column, value: str) -> str:
    """Return SQL for a partition field's text, given SQL for a value of its column.

    A TIMESTAMPTZ is taken in UTC, also for its periods. -0.0 has the text of 0.0.
    """
    suffix = ""
    if column.type.id == "timestamp with time zone":
        value, suffix = f"timezone('UTC', {value})", f" || if(isfinite({value}), '+00', '')"
    if field.period:
        return f"strftime({value}, {literal(PERIODS[field.period])})"
    if column.type.id in ("float", "double"):
        value = f"CASE WHEN {value} = 0 OR isnan({value}) THEN abs({value}) ELSE {value} END"
    return f"CAST({value} AS VARCHAR){suffix}"


def _texts(table: Table) -> Iterator[str]:
    for field in table.partition_by:
        column = table.columns_by_id[field.column_id]
        yield field_text(field, column, decode(identifier(column.stored_name), column.type))
