"""Converts a few Arrow rows to the pandas frame that DuckDB would make of them.

A query in DuckDB takes several times as long. Any type or value whose conversion is in doubt leaves
the whole frame to DuckDB.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any
from uuid import UUID

import numpy as np
import pandas
import pyarrow as pa

from skipstone.common.arrays import as_numpy, null_mask, one_array
from skipstone.engine.python_values import FEW_VALUES

_INTEGERS = frozenset({
    "tinyint", "smallint", "integer", "bigint", "utinyint", "usmallint", "uinteger", "ubigint",
})  # fmt: skip
_TIMES = frozenset({"date", "timestamp", "timestamp with time zone"})
_FIRST_DAY, _LAST_DAY = np.datetime64("0001-01-02"), np.datetime64("9999-12-30")
# Below these, a decimal's digits and its power of ten are both exact as floats.
_MAX_DIGITS, _MAX_SCALE = 10**15, 15
_TEXT = pandas.Series(["text"]).dtype  # since pandas 3, this is not `object`


def small_frame(rows: pa.Table, duckdb_types: Sequence[Any]) -> pandas.DataFrame | None:
    """Return the rows as a frame, or None to leave that to DuckDB."""
    names = rows.column_names
    if not 0 < rows.num_rows * len(names) <= FEW_VALUES:
        return None
    columns = {}
    for name, values, type_ in zip(names, rows.columns, duckdb_types, strict=True):
        if (column := _column(one_array(values), type_.id)) is None:
            return None
        columns[name] = column
    are_distinct = len({name.lower() for name in names}) == len(names)
    return pandas.DataFrame(columns, copy=False) if are_distinct else None


def _column(values: pa.Array, type_id: str) -> Any:
    """Return a new array of the values that a frame can own, or None."""
    is_null = null_mask(values)
    if type_id in _INTEGERS:
        numbers = as_numpy(values).copy()
        return numbers if is_null is None else pandas.arrays.IntegerArray(numbers, is_null)
    if type_id in ("float", "double"):
        return _with_nan(as_numpy(values).copy(), is_null)
    if type_id in ("decimal", "hugeint") and pa.types.is_decimal128(values.type):
        return _floats(values, is_null)
    if type_id == "varchar" and hasattr(_TEXT, "__from_arrow__"):
        return _TEXT.__from_arrow__(values) if values.null_count < len(values) else None
    if type_id in _TIMES:
        return _times(values)
    if type_id == "boolean" and is_null is None:
        return np.array(values.to_pylist())
    if type_id == "uuid" and is_null is None:
        return np.array(list(map(UUID, values.to_pylist())), object)
    return None


def _floats(decimals: pa.Array, is_null: Any) -> Any:
    halves = np.frombuffer(decimals.buffers()[1], np.int64, 2 * len(decimals), 16 * decimals.offset)
    low, high = halves[::2], halves[1::2]
    is_exact = (high == low >> 63) & (low > -_MAX_DIGITS) & (low < _MAX_DIGITS)
    if (
        decimals.type.scale > _MAX_SCALE
        or not (is_exact if is_null is None else is_exact | is_null).all()
    ):
        return None
    return _with_nan(low / 10.0**decimals.type.scale, is_null)


def _times(values: pa.Array) -> Any:
    times = values.to_numpy(zero_copy_only=False)
    days = times.astype("datetime64[D]")
    if ((days < _FIRST_DAY) | (days > _LAST_DAY)).any():
        return None
    times = times.astype("datetime64[us]")
    if zone := getattr(values.type, "tz", None):
        return pandas.array(times).tz_localize("UTC").tz_convert(zone)
    return times


def _with_nan(floats: Any, is_null: Any) -> Any:
    if is_null is not None:
        floats[is_null] = np.nan
    return floats
