"""Converts a few Arrow values to the Python values that DuckDB would make of them.

A query in DuckDB takes longer than converting a thousand values here. Types whose conversion is in
any doubt have no converter, and are left to DuckDB.
"""

from __future__ import annotations

from collections.abc import Callable
from datetime import datetime
from operator import methodcaller
from typing import Any
from uuid import UUID

import pyarrow as pa

from skipstone.model.values.types import SqlType

Converter = Callable[[pa.Array | pa.ChunkedArray], list[Any]]
"""Returns an array's values. It raises OverflowError or ValueError for a time beyond Python's."""

FEW_VALUES = 2_000

_as_they_are: Converter = methodcaller("to_pylist")

_SAME_IN_PYTHON = frozenset({
    "boolean", "tinyint", "smallint", "integer", "bigint", "utinyint", "usmallint", "uinteger",
    "ubigint", "float", "double", "decimal", "varchar", "blob", "date", "timestamp", "timestamp_s",
    "timestamp_ms", "enum",
})  # fmt: skip


def converter_for(type_: SqlType, arrow_type: pa.DataType) -> Converter | None:
    """Return the converter for a type, which DuckDB gives to Arrow as `arrow_type`."""
    if type_.id == "hugeint":
        return _with(int)
    if type_.id == "uuid":
        return _with(lambda value: UUID(value) if isinstance(value, str) else UUID(bytes=value))
    if type_.id == "timestamp with time zone":
        return lambda values: _in_zone(values, arrow_type)
    return _as_they_are if _is_same_in_python(type_) else None


def uuid_texts(values: pa.Array | pa.ChunkedArray, text_type: pa.DataType) -> pa.Array:
    """Return UUIDs of 16 bytes as text, which is how DuckDB gives them to Arrow."""
    return pa.array([each and str(UUID(bytes=each)) for each in values.to_pylist()], text_type)


def _is_same_in_python(type_: SqlType) -> bool:
    if type_.id == "list":
        return _is_same_in_python(type_.children[0][1])
    return type_.id in _SAME_IN_PYTHON


def _with(convert: Callable[[Any], Any]) -> Converter:
    return lambda values: [None if each is None else convert(each) for each in values.to_pylist()]


def _in_zone(values: pa.Array, arrow_type: pa.DataType) -> list[datetime | None]:
    return (values if values.type == arrow_type else values.cast(arrow_type)).to_pylist()  # type: ignore[no-any-return]
