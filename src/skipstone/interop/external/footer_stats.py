"""Reads column statistics from another writer's footer, as far as they can be trusted.

The bounds need not be tight. Arrow already withholds those that a writer is known to get wrong, or
has ordered in another way.
"""

from __future__ import annotations

import json
import math
from contextlib import suppress
from typing import Any

from skipstone.model.values.sort_keys import LONGEST_KEY, SortKeyCodec, TypeFamily, sort_key_codec
from skipstone.model.values.types import SqlType
from skipstone.model.values.zone_maps import UNKNOWN_STATS, ColumnStats
from skipstone.sql.codegen.storage_encoding import is_native
from skipstone.table.format.column_stats import stats_between

_NANOSECONDS = {"milliseconds": 1_000_000, "microseconds": 1_000, "nanoseconds": 1}
_ALIKE = (
    {"tinyint", "smallint", "integer", "bigint"},
    {"float", "double"},
    {"timestamp", "timestamp with time zone"},
)


def stats_in(chunks: list[Any], rows: int, stored: SqlType, type_: SqlType) -> ColumnStats:
    """Return the statistics of one column in one row group.

    DuckDB reads its `chunks` as `stored`, and the table's column has `type_`.
    """
    statistics, space = chunks[0].statistics, sort_key_codec(type_)
    if statistics is None or len(chunks) > 1 or stored.children or not is_native(type_):
        return UNKNOWN_STATS
    nulls = statistics.null_count if statistics.has_null_count else None
    has_nulls, has_values = nulls != 0, nulls != rows
    is_alike = stored == type_ or any({stored.id, type_.id} <= each for each in _ALIKE)
    if space and is_alike and has_values and statistics.has_min_max:
        ends = _ends(statistics, space)
        stats = ends and stats_between(*ends, has_nulls, space)
        if stats and (stats.low is None or stats.low <= stats.high):  # type: ignore[operator]
            return stats
    return ColumnStats(None, None, has_nulls, has_values)


def _ends(statistics: Any, space: SortKeyCodec) -> tuple[Any, Any] | None:
    """Return a chunk's minimum and maximum in the column's units, or None if unusable."""
    low, high, family = statistics.min_raw, statistics.max_raw, space.family
    if family is TypeFamily.FLOAT:  # NaN, which is greatest, is left out of the bounds
        return (low, math.nan) if isinstance(low, float) and low == low and high == high else None
    if family in (TypeFamily.MOMENT, TypeFamily.INSTANT, TypeFamily.TIME):
        unit = json.loads(statistics.logical_type.to_json()).get("timeUnit")
        if statistics.logical_type.type == "DATE":
            return low, high
        scale = _NANOSECONDS.get(unit, 0) // space.tick
        is_small = scale and isinstance(low, int) and max(-low, high) * scale < 2**63
        return (low * scale, high * scale) if is_small else None
    if family is TypeFamily.TEXT:  # an end may have been cut inside a character
        with suppress(UnicodeError):
            return (low, high) if len(low) <= LONGEST_KEY and (low + high).decode() else None
        return None
    if family is TypeFamily.BLOB:
        return low[:LONGEST_KEY], high
    return (low, high) if family in (TypeFamily.NUMBER, TypeFamily.BOOLEAN) else None
