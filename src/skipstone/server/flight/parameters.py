"""Converts a Flight SQL client's parameters from Arrow to values that DuckDB binds exactly.

A column becomes Python values if that loses nothing, and otherwise texts that the statement casts
back.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import pyarrow as pa

from skipstone.engine.engine import Engine
from skipstone.errors import DataError
from skipstone.interop.frames.dataframes import frame_query

_EXACT_IN_PYTHON = (
    pa.types.is_null, pa.types.is_boolean, pa.types.is_integer, pa.types.is_floating,
    pa.types.is_decimal, pa.types.is_date, pa.types.is_string, pa.types.is_large_string,
    pa.types.is_binary, pa.types.is_large_binary,
)  # fmt: skip


def as_python(column: pa.ChunkedArray) -> list[Any] | None:
    """Return a column as Python values, or None if those would lose something.

    They would for nanoseconds, intervals of months and maps, among others.
    """
    if pa.types.is_timestamp(column.type):
        with suppress(pa.ArrowInvalid):
            column = column.cast(pa.timestamp("us", column.type.tz))
    try:
        return column.to_pylist() if _fits_python(column.type) else None
    except (ValueError, OverflowError):  # such as a year past 9999
        return None


def as_text(engine: Engine, column: pa.ChunkedArray) -> tuple[str, list[str | None]]:
    """Return the SQL type that a column would be ingested as, and its values as text.

    Casting the texts to that type gives the values back.
    """
    with engine.cursor() as cursor, frame_query(cursor, pa.table({"value": column}), ()) as query:
        type_ = dict(cursor.columns(query) or ())["value"]
        if any(part.id in ("union", "variant") for part in type_.walk()):
            raise DataError(f"A parameter cannot be of the type {type_.text}. Ingest the rows.")
        texts = cursor.run(f"SELECT CAST(value AS VARCHAR) FROM ({query})")
    return type_.text, [text for (text,) in texts]


def _fits_python(type_: pa.DataType) -> bool:
    if pa.types.is_list(type_) or pa.types.is_large_list(type_) or pa.types.is_dictionary(type_):
        return _fits_python(type_.value_type)
    if pa.types.is_timestamp(type_) or pa.types.is_time(type_):
        return bool(type_.unit != "ns")
    return any(test(type_) for test in _EXACT_IN_PYTHON)
