"""The partition of a row, as SQL. No setting of a connection may change it."""

from __future__ import annotations

from skipstone.model.definitions import Column, PartitionField, Table
from skipstone.model.partitions import PERIODS
from skipstone.sql.encoding import decode
from skipstone.sql.quoting import identifier, literal


def partition_of(table: Table) -> str:
    """A list of texts, from the stored columns."""
    texts = []
    for field in table.partition_by:
        column = table.columns_by_id[field.column_id]
        texts.append(field_text(field, column, decode(identifier(column.stored_name), column.type)))
    return f"[{', '.join(texts)}]"


def field_text(field: PartitionField, column: Column, value: str) -> str:
    """For a value of the column's type. Periods of a TIMESTAMPTZ are those of UTC."""
    suffix = ""
    if column.type.id == "timestamp with time zone":
        value, suffix = f"timezone('UTC', {value})", f" || if(isfinite({value}), '+00', '')"
    if field.period:
        return f"strftime({value}, {literal(PERIODS[field.period])})"
    if column.type.id in ("float", "double"):
        value = f"CASE WHEN {value} = 0 OR isnan({value}) THEN abs({value}) ELSE {value} END"
    return f"CAST({value} AS VARCHAR){suffix}"


def partition_code(table: Table) -> str:
    """A short text that is safe in a path, and differs between partitions."""
    return f"sha256(CAST(to_json({partition_of(table)}) AS VARCHAR))"
