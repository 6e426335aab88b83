"""What users create: schemas, tables, views and indexes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from skipstone.errors import ProgrammingError, did_you_mean
from skipstone.model.names import fold
from skipstone.model.types import SqlType

ROW_ID = "_row_id"
DEFAULT_FILE_ROWS = 500_000

Option = str | int | float | bool


@dataclass(frozen=True)
class Schema:
    id: str
    name: str


@dataclass(frozen=True)
class Column:
    """`id` and `stored_name` identify the column in files, and never change."""

    id: int
    name: str
    stored_name: str
    type: SqlType
    not_null: bool = False
    default: str | None = None


@dataclass(frozen=True)
class SortKey:
    column_id: int
    descending: bool = False


@dataclass(frozen=True)
class Table:
    id: str
    schema: str
    name: str
    columns: tuple[Column, ...]
    cluster_by: tuple[SortKey, ...] = ()
    properties: Mapping[str, Option] = field(default_factory=dict)

    @cached_property
    def columns_by_id(self) -> dict[int, Column]:
        return {column.id: column for column in self.columns}

    @cached_property
    def columns_by_name(self) -> dict[str, Column]:
        """Keyed by folded name."""
        return {fold(column.name): column for column in self.columns}

    @property
    def file_rows(self) -> int:
        return int(self.properties.get("file_rows", DEFAULT_FILE_ROWS))

    def column(self, name: str) -> Column:
        if column := self.columns_by_name.get(fold(name)):
            return column
        hint = did_you_mean(name, (column.name for column in self.columns))
        raise ProgrammingError(f'Table "{self.name}" has no column "{name}".{hint}')


@dataclass(frozen=True)
class View:
    id: str
    schema: str
    name: str
    sql: str
    aliases: tuple[str, ...] = ()


@dataclass(frozen=True)
class Index:
    """`include` is None where the copy holds every column."""

    id: str
    table_id: str
    name: str
    kind: str
    keys: tuple[SortKey, ...]
    include: tuple[int, ...] | None = None
    options: Mapping[str, Option] = field(default_factory=dict)


Relation = Table | View
Definition = Schema | Table | View | Index
