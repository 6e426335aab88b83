"""Partitions as values, and their names in Hive's style.

A table with PARTITIONED BY keeps rows apart by the values of its partition *fields*, each of which
is a column or a period of a time column. A partition is one combination of those values.
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from skipstone.model.schema.definitions import PartitionField, Table

Partition = tuple[str | None, ...]
"""One partition: the value of each of the table's partition fields, as text, or None for NULL."""

PartitionFilter = Mapping[int, str | None]
"""Selects partitions by the values of some of their fields, which are given by position.

For example, {0: "Oslo"} selects every partition whose first field is Oslo, and {} selects all.
"""

PERIODS = {"year": "%Y", "month": "%Y-%m", "day": "%Y-%m-%d", "hour": "%Y-%m-%d-%H"}
NULL_NAME = "__HIVE_DEFAULT_PARTITION__"

# The second branch escapes a text that equals NULL_NAME, so that it is not taken for NULL.
_ESCAPED = re.compile(rf"[\x00-\x1f\x7f%/=]|\A_(?={NULL_NAME[1:]}\Z)")


def field_name(table: Table, field: PartitionField) -> str:
    """Return the name of a partition field, such as `city` or `started_month`."""
    name = table.columns_by_id[field.column_id].name
    return f"{name}_{field.period}" if field.period else name


def partition_name(table: Table, partition: Partition) -> str:
    """Return a partition's name as Hive writes it, such as `dt=2012-08-10/zone=a%2Fb`."""
    return "/".join(
        f"{_escaped(field_name(table, field))}={NULL_NAME if value is None else _escaped(value)}"
        for field, value in zip(table.partition_by, partition, strict=False)
    )


def matches_filter(partition: Partition, partition_filter: PartitionFilter) -> bool:
    return all(partition[position] == value for position, value in partition_filter.items())


def _escaped(text: str) -> str:
    return _ESCAPED.sub(lambda match: f"%{ord(match[0]):02X}", text)
