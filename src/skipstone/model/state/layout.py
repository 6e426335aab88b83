"""Layouts: the physical orders in which a table's rows are stored.

A layout is the table's own order, or that of a copy, which an index adds. All layouts of a table
give the same rows. `Layout` describes a summary index too, though that stores no rows.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from skipstone.model.schema.definitions import (
    Column,
    ExpressionKey,
    Index,
    Option,
    SortColumn,
    Table,
)
from skipstone.model.schema.partitions import Partition, matches_filter
from skipstone.model.state.cube import Cube


@dataclass(frozen=True)
class Layout:
    """One physical order of a table's rows, with the columns that are stored in that order.

    Every table has its own layout. An index may add a copy: a second layout of some or all columns,
    like a covering index. A query reads whichever layout is cheapest. A copy holds the rows whose
    ids are below some point (its watermark), and the rest (the tail) are read from the table. So a
    copy that falls behind costs time, but never changes an answer.

    A summary index stores no rows. It is described by this class all the same, since it also has a
    kind, keys and options.

    A layout is derived from the definitions, and is not stored.

    Attributes:
        id: The id of the index, or of the table for the table's own layout.
        kind: The index kind whose handler orders the rows or builds the summaries, such as
            "sorted". None keeps the rows in the order in which they were written.
        index: None for the table's own layout.
    """

    id: str
    name: str
    table: Table
    kind: str | None
    keys: tuple[SortColumn, ...]
    columns: tuple[Column, ...]
    index: Index | None = None

    @staticmethod
    def from_table(table: Table) -> Layout:
        """Return the table's own layout.

        A table with a primary key is sorted by that key. Otherwise CLUSTER BY decides: one column
        is sorted, and several are arranged as a k-d tree.
        """
        keys = table.cluster_by
        kind = None if not keys else "sorted" if len(keys) == 1 else "kdtree"
        if table.primary_key:
            kind, keys = "sorted", tuple(map(SortColumn, table.primary_key.column_ids))
        return Layout(table.id, table.name, table, kind, keys, table.stored_columns)

    @staticmethod
    def from_index(table: Table, index: Index) -> Layout:
        """Return the layout of an index. It always includes the columns that its keys read."""
        columns = table.columns
        if index.include is not None:
            included = {*index.include, *index.input_ids}
            columns = tuple(column for column in columns if column.id in included)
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
    def expression_keys(self) -> tuple[ExpressionKey, ...]:
        return self.index.expression_keys if self.index else ()

    @property
    def written_columns(self) -> tuple[Column, ...]:
        """The columns in the layout's files.

        A copy also stores the values of its expression keys, so that they get statistics.
        """
        return (*self.columns, *(each.column for each in self.expression_keys))

    def has_dropped_column(self, cube: Cube) -> bool:
        """Whether the cube's files still hold a column that the table has dropped."""
        return cube.has_column_other_than({column.id for column in self.written_columns})

    def is_maintained(self, partition: Partition = ()) -> bool:
        """Whether compaction maintains this layout for the partition.

        An index that was created WITH DEFERRED REBUILD is maintained only where it has been
        rebuilt.
        """
        only_for = self.index.only_for if self.index else None
        return only_for is None or any(matches_filter(partition, dict(each)) for each in only_for)

    @property
    def is_partitioned(self) -> bool:
        """Whether each cube of this layout holds the rows of just one partition.

        A copy spans the partitions, so that a lookup opens one file and not one for each.
        """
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
        """The order in words, such as "sorted on city, day DESC"."""
        return f"{self.kind} on {self.key_text}" if self.kind else "in the order written"

    @property
    def key_text(self) -> str:
        return ", ".join(
            column.name + (" DESC" if key.descending else "")
            for key, column in zip(self.keys, self.key_columns, strict=True)
        )
