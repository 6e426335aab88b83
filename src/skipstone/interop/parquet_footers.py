"""Checks of the footers of Parquet files that other programs have written.

They tell which files DuckDB reads alike, which decimals it would round, and which statistics it
must not prune by.
"""

from __future__ import annotations

import re
from typing import Any

from skipstone.errors import NotSupportedError
from skipstone.model.values.types import DECIMAL_DIGITS
from skipstone.table.format.footers import chunk_count

# These writers compared the bytes of decimals in the wrong way. So may one that gives no name.
_UNSOUND_DECIMALS = re.compile(r"parquet-cpp version|parquet-mr( version 1\.[0-9]\.| *$)|impala|$")
_DECIMAL = re.compile(r"field_id=\S+ (.*) \(Decimal\(precision=([0-9]+)")


def schema_text(footer: Any) -> str:
    """Return a text that is equal for all files whose columns DuckDB reads alike.

    It says whether the file has GeoParquet's metadata, which turns a BLOB into a GEOMETRY.
    """
    _address, _, columns = str(footer.schema).partition("\n")
    return f"{columns}{b'geo' in (footer.metadata or {})}"


def check_decimals(schema: str, path: str) -> None:
    """Refuse a decimal of over 38 digits, which DuckDB would round to a DOUBLE."""
    for name, digits in _DECIMAL.findall(schema):
        if int(digits) > DECIMAL_DIGITS:
            raise NotSupportedError(
                f'Column "{name}" of "{path}" has decimals of {digits} digits, and a DECIMAL has '
                f"at most {DECIMAL_DIGITS}. To round them to DOUBLE, select from read_parquet()."
            )


def columns_with_unsafe_stats(footer: Any) -> frozenset[int]:
    """Return the positions of the columns whose statistics may be wrong.

    Some writers ordered the bytes of decimals wrongly. A page index is not trusted where its writer
    has not also given the bounds of the whole column chunk.
    """
    if not footer.num_row_groups:
        return frozenset()
    is_unsound = bool(_UNSOUND_DECIMALS.match(footer.created_by or ""))
    group, found, first = footer.row_group(0), set(), 0
    for at, field in enumerate(footer.schema.to_arrow_schema()):
        for number in range(first, first := first + chunk_count(field.type)):
            chunk, column = group.column(number), footer.schema.column(number)
            is_decimal = column.logical_type.type == "DECIMAL" and "BYTE" in column.physical_type
            if (is_decimal and is_unsound) or (chunk.has_column_index and not chunk.is_stats_set):
                found.add(at)
    return frozenset(found)


def without_statistics(value: str) -> str:
    """Return SQL for the same value, which DuckDB will not prune by statistics."""
    return f"TRY({value})"
