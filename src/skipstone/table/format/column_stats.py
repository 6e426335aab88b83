"""The bounds of one column, from its stored values."""

import math
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from skipstone.model.values.sort_keys import (
    LONGEST_KEY,
    Key,
    SortKeyCodec,
    TypeFamily,
    float_key,
    key_space,
)
from skipstone.model.values.types import SqlType
from skipstone.model.values.zone_maps import UNKNOWN_STATS, ColumnStats, ColumnStatsArray


def stats_between(low: Any, high: Any, has_nulls: bool, space: SortKeyCodec) -> ColumnStats:
    """The ends are Parquet's physical values."""
    low, high = _key(low, space), _key(high, space)
    if isinstance(high, bytes) and len(high) > LONGEST_KEY:
        return ColumnStats(None, None, has_nulls, has_values=True)
    return ColumnStats(low, high, has_nulls, has_values=True)


def stats_of(values: pa.ChunkedArray, type_: SqlType) -> ColumnStats:
    import pyarrow.compute as pc  # slow to import, and most programs do not need it

    space = key_space(type_)
    if space is None:
        return UNKNOWN_STATS
    has_nulls, has_values = values.null_count > 0, values.null_count < len(values)
    physical = _physical_type(values.type, space)
    if physical is None or not has_values:
        return ColumnStats(None, None, has_nulls, has_values)
    values = values.cast(physical)
    low, high = pc.min_max(values).as_py().values()
    if space.family is TypeFamily.FLOAT and pc.any(pc.is_nan(values)).as_py():
        high = math.nan
    return stats_between(low, high, has_nulls, space)


def integer_keys(values: pa.ChunkedArray, type_: SqlType) -> NDArray[np.int64] | None:
    """The key of each value, where that is the number which Arrow holds. NULL gives any."""
    array = values.chunk(0) if values.num_chunks == 1 else values.combine_chunks()
    space = key_space(type_)
    if space is None or space.is_wide or array.type == pa.uint64():
        return None
    if pa.types.is_decimal128(array.type):
        return np.frombuffer(array.buffers()[1], np.int64)[2 * array.offset :: 2][: len(array)]
    if pa.types.is_temporal(array.type):
        array = array.view(_physical_type(array.type, space))
    if not pa.types.is_integer(array.type):
        return None
    return np.asarray(array.fill_null(0) if array.null_count else array, np.int64)


def row_bounds(values: pa.ChunkedArray, type_: SqlType) -> ColumnStatsArray | None:
    """With a zone for each row, where the keys are integers."""
    if (keys := integer_keys(values, type_)) is None:
        return None
    is_null = np.asarray(values.is_null()) if values.null_count else np.zeros(len(keys), bool)
    return ColumnStatsArray.with_ends(keys, keys, is_null, ~is_null)


def merge_column_stats(column_stats: Iterable[ColumnStats]) -> ColumnStats:
    column_stats = list(column_stats)
    filled = [stats for stats in column_stats if stats.has_values]
    has_nulls = any(stats.has_nulls for stats in column_stats)
    lows: list[Any] = [stats.low for stats in filled]
    highs: list[Any] = [stats.high for stats in filled]
    if not filled or None in lows:
        return ColumnStats(None, None, has_nulls, bool(filled))
    return ColumnStats(min(lows), max(highs), has_nulls, has_values=True)


def _physical_type(type_: pa.DataType, space: SortKeyCodec) -> pa.DataType | None:
    """None where Arrow holds the values in another form than Parquet does."""
    if space.family in (TypeFamily.TEXT, TypeFamily.ENUM, TypeFamily.BLOB) or type_ == pa.binary():
        return pa.large_binary()
    if pa.types.is_temporal(type_):
        return pa.int32() if type_.bit_width == 32 else pa.int64()
    if pa.types.is_decimal(type_):
        return pa.decimal128(type_.precision, type_.scale)
    return type_ if pa.types.is_primitive(type_) else None


def _key(raw: Any, space: SortKeyCodec) -> Key:
    """Integers may have lost their sign, and wide ones are big-endian bytes."""
    if space.family is TypeFamily.FLOAT:
        return float_key(raw)
    if isinstance(raw, Decimal):
        numerator, denominator = raw.as_integer_ratio()
        return space.key(numerator * 10**space.scale // denominator)
    if isinstance(raw, bytes):
        return space.key(int.from_bytes(raw, "big", signed=True)) if space.is_decimal else raw
    return space.key(int(raw) % (space.highest + 1) if space.lowest == 0 else int(raw))
