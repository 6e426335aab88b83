"""Computes min/max statistics of a column, as sort keys, from its stored values.

A *sort key* is an integer or a byte string that compares as its value does. A min and max of None
mean that the bounds are unknown, or that there are only NULLs.
"""

import math
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from skipstone.common.arrays import as_numpy, one_array
from skipstone.model.values.sort_keys import (
    LONGEST_KEY,
    Key,
    SortKeyCodec,
    TypeFamily,
    float_key,
    sort_key_codec,
)
from skipstone.model.values.types import SqlType
from skipstone.model.values.zone_maps import UNKNOWN_STATS, ColumnStats, ColumnStatsArray


def stats_between(low: Any, high: Any, has_nulls: bool, codec: SortKeyCodec) -> ColumnStats:
    """Return the statistics for a minimum and a maximum that are Parquet's physical values.

    If the maximum is longer than LONGEST_KEY, both bounds are unknown.
    """
    low, high = _key(low, codec), _key(high, codec)
    if isinstance(high, bytes) and len(high) > LONGEST_KEY:
        return ColumnStats(None, None, has_nulls, has_values=True)
    return ColumnStats(low, high, has_nulls, has_values=True)


def stats_of(values: pa.ChunkedArray, type_: SqlType) -> ColumnStats:
    import pyarrow.compute as pc  # slow to import, and most programs do not need it

    codec = sort_key_codec(type_)
    if codec is None:
        return UNKNOWN_STATS
    has_nulls, has_values = values.null_count > 0, values.null_count < len(values)
    physical = _physical_type(values.type, codec)
    if physical is None or not has_values:
        return ColumnStats(None, None, has_nulls, has_values)
    values = values.cast(physical)
    low, high = pc.min_max(values).as_py().values()
    if codec.family is TypeFamily.FLOAT and pc.any(pc.is_nan(values)).as_py():
        high = math.nan
    return stats_between(low, high, has_nulls, codec)


def integer_keys(values: pa.Array | pa.ChunkedArray, type_: SqlType) -> NDArray[np.int64] | None:
    """Return each value's sort key, if that is just the integer which Arrow holds, or else None.

    The key of a NULL is arbitrary.
    """
    array = one_array(values)
    codec = sort_key_codec(type_)
    if codec is None or codec.is_wide or array.type == pa.uint64():
        return None
    if pa.types.is_decimal128(array.type):
        # The low half of each 128-bit number, which is all of it unless the decimal is wide.
        return np.frombuffer(array.buffers()[1], np.int64)[2 * array.offset :: 2][: len(array)]
    if pa.types.is_temporal(array.type):
        array = array.view(_physical_type(array.type, codec))
    if not pa.types.is_integer(array.type):
        return None
    return as_numpy(array).astype(np.int64, copy=False)


def stats_per_row(values: pa.ChunkedArray, type_: SqlType) -> ColumnStatsArray | None:
    """Return statistics with a zone for each row, or None unless `integer_keys` has the keys."""
    if (keys := integer_keys(values, type_)) is None:
        return None
    is_null = np.asarray(values.is_null()) if values.null_count else np.zeros(len(keys), bool)
    return ColumnStatsArray.from_arrays(keys, keys, is_null, ~is_null)


def merge_column_stats(column_stats: Iterable[ColumnStats]) -> ColumnStats:
    """Return statistics that cover all of these. If any has unknown bounds, so has the result."""
    column_stats = list(column_stats)
    filled = [stats for stats in column_stats if stats.has_values]
    has_nulls = any(stats.has_nulls for stats in column_stats)
    lows: list[Any] = [stats.low for stats in filled]
    highs: list[Any] = [stats.high for stats in filled]
    if not filled or None in lows:
        return ColumnStats(None, None, has_nulls, bool(filled))
    return ColumnStats(min(lows), max(highs), has_nulls, has_values=True)


def _physical_type(type_: pa.DataType, codec: SortKeyCodec) -> pa.DataType | None:
    """Return the Arrow type of Parquet's physical values, or None if a cast cannot give them."""
    if codec.family in (TypeFamily.TEXT, TypeFamily.ENUM, TypeFamily.BLOB) or type_ == pa.binary():
        return pa.large_binary()
    if pa.types.is_temporal(type_):
        return pa.int32() if type_.bit_width == 32 else pa.int64()
    if pa.types.is_decimal(type_):
        return pa.decimal128(type_.precision, type_.scale)
    return type_ if pa.types.is_primitive(type_) else None


def _key(raw: Any, codec: SortKeyCodec) -> Key:
    """Return the sort key of a physical value.

    Parquet may give an unsigned integer as a negative one, and a wide decimal as big-endian bytes.
    """
    if codec.family is TypeFamily.FLOAT:
        return float_key(raw)
    if isinstance(raw, Decimal):
        numerator, denominator = raw.as_integer_ratio()
        return codec.key(numerator * 10**codec.scale // denominator)
    if isinstance(raw, bytes):
        return codec.key(int.from_bytes(raw, "big", signed=True)) if codec.is_decimal else raw
    return codec.key(int(raw) % (codec.highest + 1) if codec.lowest == 0 else int(raw))
