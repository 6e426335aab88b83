"""One arrangement of a table's rows: its own, or a copy's. A summary's keys are told alike."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from skipstone.model.schema.definitions import Column, ExpressionKey, Index, Option, SortKey, Table
from skipstone.model.schema.partitions import Partition, is_chosen
from skipstone.model.state.cube import Cube


@dataclass(frozen=True)
class Layout:
    """`kind` names the handler that orders the rows; None keeps them as they were written."""

    id: str
    name: str
    table: Table
    kind: str | None
    keys: tuple[SortKey, ...]
    columns: tuple[Column, ...]
    index: Index | None = None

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
            held = {*index.include, *index.input_ids}
            columns = tuple(column for column in columns if column.id in held)
        return Layout(index.id, index.name, table, index.kind, index.keys, columns, index)

    @property
    def is_copy(self) -> bool:
        return self.index is not None and not self.index.is_summary

    @property
    def is_summary(self) -> bool:
        return self.index is not None and self.index.is_summary

    @property
    def options(self) -> Mapping[str, Option]:
        return self.index.options if self.index else {}

    @property
    def computed(self) -> tuple[ExpressionKey, ...]:
        return self.index.computed if self.index else ()

    @property
    def written_columns(self) -> tuple[Column, ...]:
        """A copy stores its expressions' values, which so get bounds."""
        return (*self.columns, *(each.column for each in self.computed))

    def has_dropped_column(self, cube: Cube) -> bool:
        """Whether the files of one of its cubes still hold a column that the table has dropped."""
        return cube.holds_other_than({column.id for column in self.written_columns})

    def is_kept_up(self, partition: Partition = ()) -> bool:
        only_for = self.index.only_for if self.index else None
        return only_for is None or any(is_chosen(partition, dict(each)) for each in only_for)

    @property
    def is_partitioned(self) -> bool:
        """A copy spans the partitions, so that a lookup opens one file and not one for each."""
        return bool(self.table.partition_by) and not self.is_copy

    @cached_property
    def key_columns(self) -> list[Column]:
        if self.index:
            return self.index.key_columns(self.table)
        return [self.table.columns_by_id[key.column_id] for key in self.keys]

    @cached_property
    def column_ids(self) -> frozenset[int]:
        return frozenset(column.id for column in self.columns)

    @property
    def order_text(self) -> str:
        return f"{self.kind} on {self.key_text}" if self.kind else "in the order written"

    @property
    def key_text(self) -> str:
        return ", ".join(
            column.name + (" DESC" if key.descending else "")
            for key, column in zip(self.keys, self.key_columns, strict=True)
        )
