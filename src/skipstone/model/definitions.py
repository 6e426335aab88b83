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
DEFAULT_RETENTION = 7 * 86_400

Option = str | int | float | bool


@dataclass(frozen=True)
class Schema:
    id: str
    name: str


@dataclass(frozen=True)
class Column:
    """`id` and `stored_name` identify the column in files, and never change.

    `fill` is the value, as SQL, of the rows that were stored before the column was added.
    """

    id: int
    name: str
    stored_name: str
    type: SqlType
    not_null: bool = False
    default: str | None = None
    fill: str | None = None

    @property
    def can_be_key(self) -> bool:
        return not self.type.children and self.type.id not in ("variant", "geometry")


@dataclass(frozen=True)
class SortKey:
    column_id: int
    descending: bool = False


@dataclass(frozen=True)
class Table:
    """Row ids count from 0 in each `generation`. No column has had an id above `last_column_id`."""

    id: str
    schema: str
    name: str
    columns: tuple[Column, ...]
    generation: str
    last_column_id: int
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

    @property
    def retention(self) -> float:
        """In seconds."""
        return float(self.properties.get("retention", DEFAULT_RETENTION))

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
    """`include` is None where the copy holds every column.

    An `inherited` index has outlived CREATE OR REPLACE TABLE, and may be created again.
    """

    id: str
    table_id: str
    name: str
    kind: str
    keys: tuple[SortKey, ...]
    include: tuple[int, ...] | None = None
    options: Mapping[str, Option] = field(default_factory=dict)
    inherited: bool = False


Relation = Table | View
Definition = Schema | Table | View | Index
