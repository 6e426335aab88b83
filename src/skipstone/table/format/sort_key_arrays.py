"""Converts whole arrays of values to sort keys, and back.

A sort key is an integer or a byte string that compares as its value does; model/values/sort_keys.py
defines them. The stored form is a value as it is encoded in Parquet. Each way has a step in SQL and
a step in Arrow:

    value ── sort_key_input (SQL) ── to_sort_keys ──> sort key
    sort key ── from_sort_keys ── stored_from_keys (SQL) ──> stored form
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from skipstone.common.arrays import as_numpy, int64_array, null_mask, one_array
from skipstone.engine.cursor import EngineCursor
from skipstone.model.schema.definitions import Column
from skipstone.model.values.sort_keys import (
    INT64_MAX,
    INT64_MIN,
    NAN_KEY,
    TypeFamily,
    decimal_size,
    sort_key_codec,
)
from skipstone.model.values.types import SqlType
from skipstone.sql.codegen.key_expressions import canonical_text
from skipstone.sql.codegen.storage_encoding import decode, encode, for_arrow_stats, stored_type
from skipstone.sql.quoting import identifier
from skipstone.table.format.column_stats import integer_keys

_TEMPORAL = {
    "date": pa.date32(),
    "time": pa.time64("us"),
    "time_ns": pa.time64("ns"),
    "timestamp_ns": pa.timestamp("ns"),
    "timestamp with time zone": pa.timestamp("us", "UTC"),
}


def can_be_summarized(type_: SqlType) -> bool:
    """Whether a summary can index the type: it has sort keys, or else a canonical text."""
    return sort_key_codec(type_) is not None or canonical_text("", type_) is not None


def read_sort_keys(cursor: EngineCursor, columns: Sequence[Column], rows: str) -> list[pa.Array]:
    """Return the sort keys of each column, for the rows of a query of stored columns, in order."""
    items = (
        for_arrow_stats(each)
        if sort_key_codec(each.type)
        else sort_key_input(decode(identifier(each.stored_name), each.type), each.type)
        for each in columns
    )
    found = cursor.arrow(f"SELECT {', '.join(items)} FROM ({rows})")
    return [
        to_sort_keys(each, column.type) for each, column in zip(found.columns, columns, strict=True)
    ]


def sort_key_input(value: str, type_: SqlType) -> str:
    """Return SQL that converts a value to the form that `to_sort_keys` takes."""
    if sort_key_codec(type_) is None:
        return f"encode({canonical_text(value, type_)})"
    stored = encode(value, type_)
    return f"CAST({stored} AS BLOB)" if stored_type(type_) == "UUID" else stored


def to_sort_keys(values: pa.Array | pa.ChunkedArray, type_: SqlType) -> pa.Array:
    """Return the values' sort keys, as int64 or large_binary. NULL stays NULL."""
    codec = sort_key_codec(type_)
    if codec is None or not (codec.has_integer_keys or codec.is_decimal):
        return one_array(values.cast(pa.large_binary()))
    array = one_array(values)
    if not len(array):
        return pa.nulls(0, pa.int64() if codec.has_integer_keys else pa.large_binary())
    is_null = null_mask(array)
    if codec.is_wide:
        raw = np.frombuffer(array.buffers()[1], np.uint8).reshape(-1, 16)[array.offset :]
        # Big-endian with the sign bit flipped, so that the bytes compare as the numbers do.
        digits = raw[: len(array), ::-1].copy()
        digits[:, 0] ^= 0x80
        wide = pa.Array.from_buffers(pa.binary(16), len(array), [None, pa.py_buffer(digits)])
        return wide.take(int64_array(np.arange(len(array)), is_null)).cast(pa.large_binary())
    keys: NDArray[Any] | None
    if codec.family is TypeFamily.FLOAT:
        floats = as_numpy(array.cast(pa.float64()))
        magnitudes = np.abs(floats).view(np.int64)
        keys = np.where(np.isnan(floats), NAN_KEY, np.where(floats < 0, -magnitudes, magnitudes))
    elif codec.highest > INT64_MAX:
        keys = as_numpy(array).view(np.int64) ^ INT64_MIN
    else:
        numbers = array.cast(pa.int8()) if codec.family is TypeFamily.BOOLEAN else array
        keys = integer_keys(numbers, type_)
    return int64_array(keys, is_null)


def from_sort_keys(keys: NDArray[Any], is_known: NDArray[np.bool_], type_: SqlType) -> pa.Array:
    """Return the values of sort keys, for `stored_from_keys`. They are NULL unless `is_known`."""
    codec = sort_key_codec(type_)
    assert codec is not None
    keys = keys[is_known]
    if codec.is_decimal:
        if codec.is_wide:
            digits = np.frombuffer(b"".join(keys), np.uint8).reshape(-1, 16)[:, ::-1].copy()
            digits[:, -1] ^= 0x80
        else:
            digits = np.stack([keys, keys >> 63], axis=1)
        decimal = pa.decimal128(*decimal_size(type_.text))
        array = pa.Array.from_buffers(decimal, len(keys), [None, pa.py_buffer(digits)])
    elif not codec.has_integer_keys:
        array = pa.array(keys, pa.binary())
    elif codec.family is TypeFamily.FLOAT:
        array = pa.array(np.copysign(np.abs(keys).view(np.float64), keys))
    elif codec.highest > INT64_MAX:
        array = pa.array((keys ^ INT64_MIN).view(np.uint64))
    elif codec.family in (TypeFamily.NUMBER, TypeFamily.BOOLEAN):
        array = pa.array(keys)
    else:
        numbers = pa.array(keys.astype(np.int32 if type_.id == "date" else np.int64))
        array = numbers.view(_TEMPORAL.get(type_.id, pa.timestamp("us")))
    return array.take(pa.array(is_known.cumsum() - 1, mask=~is_known))


def stored_from_keys(column: str, type_: SqlType) -> str:
    """Return SQL that gives the type's stored form to a column made by `from_sort_keys`."""
    stored = stored_type(type_)
    return f"decode({column})" if stored == "VARCHAR" else f"CAST({column} AS {stored})"
