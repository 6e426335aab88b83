"""Refuses a data frame's times in a zone other than UTC, for a column that has no zone.

A text with an offset is refused likewise. DuckDB keeps only the instant of a zoned time, so the
zone is checked before DuckDB reads the frame.
"""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from skipstone.common.identifiers import fold_case
from skipstone.errors import DataError
from skipstone.interop.durations import children_of
from skipstone.model.schema.definitions import Column
from skipstone.model.values.types import SqlType
from skipstone.write.lossless_cast import lacks_zone

HOW_TO_KEEP_ZONES = "Convert the times to UTC, take their zone off, or use TIMESTAMPTZ."
_UTC = {"UTC", "Etc/UTC", "GMT", "Etc/GMT", "Z", "+00:00", "-00:00", "+0000", "+00"}


def check_zones(schema: pa.Schema, columns: Sequence[Column]) -> None:
    """Raise DataError if a column would drop a zone other than UTC, at any depth."""
    by_name = {fold_case(column.name): column for column in columns}
    for field in schema:
        column = by_name.get(fold_case(field.name))
        if column and (zone := next(_dropped_zones(field.type, column.type), None)):
            raise DataError(
                f'Column "{column.name}" is {column.type.text}, which cannot hold times in the '
                f"zone {zone}. {HOW_TO_KEEP_ZONES}"
            )


def _dropped_zones(type_: pa.DataType, target: SqlType) -> Iterator[str]:
    if pa.types.is_dictionary(type_) or pa.types.is_run_end_encoded(type_):
        type_ = type_.value_type
    if pa.types.is_timestamp(type_):
        if type_.tz and type_.tz not in _UTC and lacks_zone(target):
            yield type_.tz
        return
    targets: list[SqlType | None] = [child for _, child in target.children]
    if target.id in ("struct", "union") and not pa.types.is_map(type_):
        wanted = {fold_case(name): child for name, child in target.children}
        targets = [wanted.get(fold_case(type_.field(at).name)) for at in range(type_.num_fields)]
    elif target.id == "map" and pa.types.is_struct(type_):
        targets = targets[1:] * type_.num_fields
    for child, its in zip(children_of(type_), targets, strict=False):
        yield from _dropped_zones(child, its) if its else ()
