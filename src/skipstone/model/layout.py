"""One arrangement of a table's rows: its own, or a copy's."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from skipstone.model.definitions import Column, Index, Option, SortKey, Table


@dataclass(frozen=True)
class Layout:
    """`kind` names the handler that orders the rows; None keeps them as they were written."""

    id: str
    name: str
    table: Table
    kind: str | None
    keys: tuple[SortKey, ...]
    columns: tuple[Column, ...]
    options: Mapping[str, Option] = field(default_factory=dict)

    @staticmethod
    def of_table(table: Table) -> Layout:
        keys = table.cluster_by
        kind = None if not keys else "sorted" if len(keys) == 1 else "kdtree"
        if table.key:
            kind, keys = "sorted", tuple(map(SortKey, table.key.column_ids))
        return Layout(table.id, table.name, table, kind, keys, table.stored_columns)

    @staticmethod
    def of_index(table: Table, index: Index) -> Layout:
        columns = table.columns
        if index.include is not None:
            held = {*index.include, *(key.column_id for key in index.keys)}
            columns = tuple(column for column in columns if column.id in held)
        return Layout(index.id, index.name, table, index.kind, index.keys, columns, index.options)

    @property
    def is_copy(self) -> bool:
        return self.id != self.table.id

    @property
    def is_partitioned(self) -> bool:
        """A copy spans the partitions, so that a lookup opens one file and not one for each."""
        return bool(self.table.partition_by) and not self.is_copy

    @property
    def key_columns(self) -> list[Column]:
        return [self.table.columns_by_id[key.column_id] for key in self.keys]

    @cached_property
    def column_ids(self) -> frozenset[int]:
        return frozenset(column.id for column in self.columns)

    @property
    def key_text(self) -> str:
        return ", ".join(
            column.name + (" DESC" if key.descending else "")
            for key, column in zip(self.keys, self.key_columns, strict=True)
        )
