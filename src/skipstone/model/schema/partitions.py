"""A partition, and how it is shown."""

from __future__ import annotations

import re
from collections.abc import Mapping

from skipstone.model.schema.definitions import PartitionField, Table

Partition = tuple[str | None, ...]
"""The text of the value of each of a table's partition fields."""

Choice = Mapping[int, str | None]
"""The partitions that have these values, each under its position among the fields."""

PERIODS = {"year": "%Y", "month": "%Y-%m", "day": "%Y-%m-%d", "hour": "%Y-%m-%d-%H"}
NULL_NAME = "__HIVE_DEFAULT_PARTITION__"

_ESCAPED = re.compile(rf"[\x00-\x1f\x7f%/=]|\A_(?={NULL_NAME[1:]}\Z)")


def field_name(table: Table, field: PartitionField) -> str:
    name = table.columns_by_id[field.column_id].name
    return f"{name}_{field.period}" if field.period else name


def partition_name(table: Table, partition: Partition) -> str:
    """As in Hive: `dt=2012-08-10/zone=a%2Fb`."""
    return "/".join(
        f"{_escaped(field_name(table, field))}={NULL_NAME if value is None else _escaped(value)}"
        for field, value in zip(table.partition_by, partition, strict=False)
    )


def is_chosen(partition: Partition, choice: Choice) -> bool:
    return all(partition[at] == value for at, value in choice.items())


def _escaped(text: str) -> str:
    return _ESCAPED.sub(lambda match: f"%{ord(match[0]):02X}", text)
