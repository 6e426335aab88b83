"""Converts Arrow's durations, which have a unit, to INTERVAL, which keeps microseconds.

A duration with a finer part is an error.
"""

import numpy as np
import pyarrow as pa

from skipstone.model.values.sort_keys import DAY
from skipstone.model.values.types import SqlType
from skipstone.sql.codegen.storage_encoding import map_children
from skipstone.sql.quoting import literal

INTERVAL_PARTS = np.dtype([("months", "i4"), ("days", "i4"), ("nanoseconds", "i8")])
_MICROSECONDS = {"s": 1_000_000, "ms": 1000, "us": 1}


def has_durations(type_: pa.DataType) -> bool:
    return pa.types.is_duration(type_) or any(map(has_durations, children_of(type_)))


def with_intervals(value: str, type_: SqlType, noted: pa.DataType, column: str) -> str:
    """Return SQL for a Parquet value, with an INTERVAL for each integer that is a duration.

    `value` is SQL, and `type_` its type in DuckDB. `noted` is its type in the footer's Arrow
    schema. `column` is for the error.
    """
    if not has_durations(noted):
        return value
    if type_.children:
        in_turn = iter(children_of(noted))
        return map_children(
            value, type_, lambda part, its: with_intervals(part, its, next(in_turn), column)
        )
    if noted.unit != "ns":
        return f"to_microseconds({value} * {_MICROSECONDS[noted.unit]})"
    failure = f"error({literal(too_fine(column))})"
    return f"CASE WHEN {value} % 1000 <> 0 THEN {failure} ELSE to_microseconds({value} // 1000) END"


def with_microseconds(type_: pa.DataType) -> pa.DataType:
    """Return the type with microseconds for each duration in nanoseconds."""
    if type_ == pa.duration("ns"):
        return pa.duration("us")
    fields = [type_.field(at) for at in range(type_.num_fields)]
    coarse = [field.with_type(with_microseconds(field.type)) for field in fields]
    if coarse == fields or pa.types.is_union(type_):
        return type_
    if pa.types.is_map(type_):
        return pa.map_(*coarse[0].type)
    return pa.struct(coarse) if pa.types.is_struct(type_) else pa.large_list(coarse[0])


def in_days(durations: pa.Array) -> pa.Array:
    """Return durations as intervals of days and a time. DuckDB would make a month of 30 days."""
    counts = durations.cast(pa.duration("us")).view(pa.int64()).fill_null(0).to_numpy()
    parts, rest = np.zeros(len(counts), INTERVAL_PARTS), np.fmod(counts, DAY // 1000)
    parts["days"], parts["nanoseconds"] = (counts - rest) // (DAY // 1000), rest * 1000
    buffers = [durations.is_valid().buffers()[1], pa.py_buffer(parts.view(np.uint8))]
    return pa.Array.from_buffers(pa.month_day_nano_interval(), len(counts), buffers)


def too_fine(column: object) -> str:
    return f'Column "{column}" has nanoseconds, and an INTERVAL keeps microseconds.'


def children_of(type_: pa.DataType) -> list[pa.DataType]:
    if pa.types.is_map(type_):
        return [type_.key_type, type_.item_type]
    return [type_.field(at).type for at in range(type_.num_fields)]
