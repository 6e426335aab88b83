"""The table by which Hive shows a summary."""

from __future__ import annotations

from dataclasses import replace

from skipstone.common.identifiers import DEFAULT_SCHEMA, HIVE_DEFAULT, distinct, fold_case
from skipstone.model.schema.definitions import Column, Index, IndexTable, Table
from skipstone.model.values.types import BIGINT, VARCHAR, SqlType

BUCKET = Column(-1, "_bucketname", "_bucketname", VARCHAR)
OFFSETS = Column(-2, "_offsets", "_offsets", SqlType("list", "BIGINT[]", (("child", BIGINT),)))


def default_name(table: Table, index_name: str) -> str:
    database = HIVE_DEFAULT if fold_case(table.schema) == DEFAULT_SCHEMA else table.schema
    return fold_case(f"{database}__{table.name}_{index_name}__")


def index_table(table: Table, index: Index) -> IndexTable | None:
    """Its other columns keep the ids that they have in the table."""
    if index.hive is None or not index.is_summary:
        return None
    keys, known = index.key_columns(table), table.columns_by_id
    partitions = (known[id_] for id_ in index.hive.partition_ids if id_ in known)
    columns = [*keys, BUCKET, OFFSETS, *(each for each in partitions if each not in keys)]
    plain = (
        replace(column, name=name, not_null=False, default=None)
        for column, name in zip(columns, distinct(each.name for each in columns), strict=True)
    )
    return IndexTable(
        f"table of {index.id}", table.schema, index.hive.table_name, tuple(plain), "", 0,
        index_id=index.id,
    )  # fmt: skip
