"""Gives the partition and the column bounds of each published file, in Iceberg's forms.

Other engines skip files by them. A partition field or a bound that Iceberg cannot hold is left out.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from skipstone.common.identifiers import distinct
from skipstone.engine.cursor import EngineCursor
from skipstone.interop.publishing.columns import IcebergColumn
from skipstone.model.schema.definitions import PartitionField, Table
from skipstone.model.schema.partitions import PERIODS, Partition
from skipstone.model.values.sort_keys import Key
from skipstone.model.values.zone_maps import ZoneMap
from skipstone.sql.quoting import literal

_TIMES = ("date", "timestamp", "timestamp with time zone")
_WIDTHS = {
    **dict.fromkeys(("tinyint", "smallint", "integer", "date"), 4),
    **dict.fromkeys(("bigint", "time", *_TIMES[1:]), 8),
}
_EPOCH = "TIMESTAMP '1970-01-01'"


class IcebergPartitionField(NamedTuple):
    """One field of an Iceberg partition spec.

    Attributes:
        position: Its position among the table's partition fields.
        values: Iceberg's value for each of the table's partition texts.
    """

    position: int
    source_id: int
    transform: str
    name: str
    values: dict[str | None, Any]


def partition_fields(
    cursor: EngineCursor,
    table: Table,
    columns: Sequence[IcebergColumn],
    partitions: Iterable[Partition],
) -> list[IcebergPartitionField]:
    """Return the table's partition fields of which Iceberg can hold every value."""
    by_id, partitions, fields = {each.column.id: each for each in columns}, set(partitions), []
    for at, field in enumerate(table.partition_by):
        published = by_id[field.column_id]
        if (value := _partition_value(field, published)) is None:
            continue
        texts = "unnest(CAST(? AS VARCHAR[])) AS texts(text)"
        found = cursor.run(
            f"SELECT text, {value} FROM {texts}", [[each[at] for each in partitions]]
        )
        if all((text is None) == (value is None) for text, value in found):
            name = published.column.name
            if field.period:
                taken = [*(each.name for each in table.columns), f"{name}_{field.period}"]
                name = distinct(taken)[-1]
            values = {row[0]: row[1] for row in found}
            fields.append(
                IcebergPartitionField(at, field.column_id, field.period or "identity", name, values)
            )
    return fields


def _partition_value(field: PartitionField, published: IcebergColumn) -> str | None:
    """Return SQL for Iceberg's value of a partition's `text`, or None if it has none."""
    type_ = published.type
    if field.period:
        start = f"try_strptime(text, {literal(PERIODS[field.period])})"
        return f"date_diff('{field.period}', {_EPOCH}, {start})" if type_.id in _TIMES else None
    value = f"TRY_CAST(text AS {type_.text})"
    if type_.id in _TIMES:
        return (
            f"date_diff('day', {_EPOCH}, {value})" if type_.id == "date" else f"epoch_us({value})"
        )
    is_plain = type_.id in ("boolean", "decimal") or type_.id.endswith(("int", "integer"))
    is_same_text = type_.id == "varchar" and published.value is None
    return value if is_plain or is_same_text else None


def bounds(
    zone_map: ZoneMap, columns: Sequence[IcebergColumn]
) -> Iterator[tuple[int, bytes, bytes]]:
    """Yield the id, the lower bound and the upper bound of each column that has known bounds."""
    for column, type_, value in columns:
        found = None if value or column.type.id != type_.id else zone_map.stats(column.id)
        if found is None or found.low is None or found.high is None:
            continue
        if found.has_values.any() and found.are_known[found.has_values].all():
            low, high = min(found.low.tolist()), max(found.high.tolist())
            with suppress(ValueError):
                yield column.id, _serialized(low, type_.id), _serialized(high, type_.id)


def _serialized(key: Key, type_id: str) -> bytes:
    """Return a bound in Iceberg's binary form. Raise ValueError if it is not to be published."""
    if isinstance(key, bytes) and type_id == "varchar":
        return key.decode().encode()  # an end may have been cut inside a character
    if isinstance(key, int) and type_id == "decimal":
        return key.to_bytes(max(key, ~key).bit_length() // 8 + 1, "big", signed=True)
    if isinstance(key, int) and type_id in _WIDTHS:
        return key.to_bytes(_WIDTHS[type_id], "little", signed=True)
    raise ValueError(type_id)
