"""Arrow's durations, which have a unit, as INTERVAL, which keeps microseconds."""

import pyarrow as pa

from skipstone.model.types import SqlType
from skipstone.sql.encoding import map_children
from skipstone.sql.quoting import literal

_MICROSECONDS = {"s": 1_000_000, "ms": 1000, "us": 1}


def has_durations(type_: pa.DataType) -> bool:
    return pa.types.is_duration(type_) or any(map(has_durations, _children(type_)))


def with_intervals(value: str, type_: SqlType, noted: pa.DataType, column: str) -> str:
    """Return SQL for a Parquet value, with an INTERVAL for each integer `noted` as a duration."""
    if not has_durations(noted):
        return value
    if type_.children:
        in_turn = iter(_children(noted))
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


def too_fine(column: object) -> str:
    return f'Column "{column}" has nanoseconds, and an INTERVAL keeps microseconds.'


def _children(type_: pa.DataType) -> list[pa.DataType]:
    if pa.types.is_map(type_):
        return [type_.key_type, type_.item_type]
    return [type_.field(at).type for at in range(type_.num_fields)]
