"""Derives the definition of the index table through which Hive shows a summary index.

In Hive, an index can be queried as a table, which lists for each value of the index's keys the file
(`_bucketname`) and the positions in it (`_offsets`) that have the value. Here that table is not
stored: its definition follows from those of the index and of the indexed table.
"""

from __future__ import annotations

from dataclasses import replace

from skipstone.common.identifiers import DEFAULT_SCHEMA, HIVE_DEFAULT, distinct, fold_case
from skipstone.model.schema.definitions import Column, Index, IndexTable, Table
from skipstone.model.values.types import BIGINT, VARCHAR, SqlType

BUCKET = Column(-1, "_bucketname", "_bucketname", VARCHAR)
OFFSETS = Column(-2, "_offsets", "_offsets", SqlType("list", "BIGINT[]", (("child", BIGINT),)))


def default_name(table: Table, index_name: str) -> str:
    """Return Hive's name for an index table, such as `default__sales_by_city__`."""
    database = HIVE_DEFAULT if fold_case(table.schema) == DEFAULT_SCHEMA else table.schema
    return fold_case(f"{database}__{table.name}_{index_name}__")


def index_table(table: Table, index: Index) -> IndexTable | None:
    """Return the index's table, or None unless it is a summary index in Hive's form.

    The columns are the index's keys, `_bucketname`, `_offsets` and the partition columns. Those
    that come from the indexed table keep their ids.
    """
    if index.hive is None or not index.is_summary:
        return None
    keys, by_id = index.key_columns(table), table.columns_by_id
    partitions = (by_id[id_] for id_ in index.hive.partition_ids if id_ in by_id)
    columns = [*keys, BUCKET, OFFSETS, *(each for each in partitions if each not in keys)]
    unconstrained = (
        replace(column, name=name, not_null=False, default=None)
        for column, name in zip(columns, distinct(each.name for each in columns), strict=True)
    )
    return IndexTable(
        f"table of {index.id}", table.schema, index.hive.table_name, tuple(unconstrained), "", 0,
        index_id=index.id,
    )  # fmt: skip
