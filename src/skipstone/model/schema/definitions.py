"""What users create: schemas, tables, views and indexes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property

from skipstone.common.identifiers import fold_case
from skipstone.errors import NotSupportedError, ProgrammingError, did_you_mean
from skipstone.model.values.expression_settings import ExpressionSettings
from skipstone.model.values.types import INTEGER, SqlType

ROW_ID = "_row_id"
SEQUENCES = "_sequences"
SEQUENCES_ID = 1_000_000_000
FIRST_HIDDEN_ID = 100_000
"""Columns of a view's store from this id on are not the view's."""

DEFAULT_FILE_ROWS = 500_000
DEFAULT_RETENTION = 7 * 86_400

Option = str | int | float | bool


@dataclass(frozen=True)
class Schema:
    """As for a table or view, `creator_id` is that of a user, or None for the lake's owner."""

    id: str
    name: str
    creator_id: str | None = None


@dataclass(frozen=True)
class Column:
    """`id` and `stored_name` identify the column in files, and never change.

    `fill` is the value, as SQL, of the rows that were stored before the column was added. `form`
    says, in JSON, what the column was in the data frame that made it.
    """

    id: int
    name: str
    stored_name: str
    type: SqlType
    not_null: bool = False
    default: str | None = None
    fill: str | None = None
    comment: str | None = None
    form: str | None = None

    @property
    def can_be_key(self) -> bool:
        return not self.type.children and self.type.id not in ("variant", "geometry")


@dataclass(frozen=True)
class ExpressionKey:
    """An index's key that is an expression. `column` is named by the user's text for it.

    `sql` calls each column that it reads by its id. `inputs` has those ids, with the types. One
    that may depend on the time zone holds only in its `zone`.
    """

    column: Column
    sql: str
    inputs: tuple[tuple[int, str], ...]
    zone: str | None = None

    def unsuited_setting(self, expr_settings: ExpressionSettings) -> str | None:
        """One under which it might have another value than it was built with."""
        if self.zone not in (None, expr_settings.timezone):
            return "TimeZone"
        usual = ExpressionSettings(timezone=expr_settings.timezone)
        changed = (
            name for name in usual._fields if getattr(expr_settings, name) != getattr(usual, name)
        )
        return next(changed, None)


@dataclass(frozen=True)
class SortKey:
    column_id: int
    descending: bool = False


class MergeEngine(StrEnum):
    DEDUPLICATE = "deduplicate"
    PARTIAL_UPDATE = "partial-update"
    AGGREGATION = "aggregation"
    FIRST_ROW = "first-row"

    @property
    def merges_columns(self) -> bool:
        return self in (MergeEngine.PARTIAL_UPDATE, MergeEngine.AGGREGATION)


@dataclass(frozen=True)
class PrimaryKey:
    """`functions` has the aggregate functions that the user chose, by column id."""

    column_ids: tuple[int, ...]
    engine: MergeEngine | None = None
    sequence_id: int | None = None
    functions: Mapping[int, str] = field(default_factory=dict)


@dataclass(frozen=True)
class PartitionField:
    """`period` is year, month, day or hour; or None for the column's own value."""

    column_id: int
    period: str | None = None


@dataclass(frozen=True)
class ExternalLocation:
    """Where a table's files lie, if others write them.

    Its cubes are those of the source's `state`, and were matched to columns by the `keys` with
    that digest. With a `catalog` of Iceberg, `location` is the table's name there. `folders` are
    where it has data files, or where its metadata says that they go, besides the location.
    """

    location: str
    format: str
    state: str = ""
    keys: str = ""
    catalog: str | None = None
    folders: tuple[str, ...] = ()

    @property
    def places(self) -> tuple[str, ...]:
        """The paths under which its data files are expected."""
        return self.folders if self.catalog else (self.location, *self.folders)


@dataclass(frozen=True)
class Table:
    """Row ids count from 0 in each `generation`. No column has had an id above `last_column_id`.

    `text_format` has what Hive's ROW FORMAT and STORED AS said, for LOAD DATA.
    """

    id: str
    schema: str
    name: str
    columns: tuple[Column, ...]
    generation: str
    last_column_id: int
    cluster_by: tuple[SortKey, ...] = ()
    properties: Mapping[str, Option] = field(default_factory=dict)
    key: PrimaryKey | None = None
    partition_by: tuple[PartitionField, ...] = ()
    text_format: Mapping[str, str] = field(default_factory=dict)
    comment: str | None = None
    external: ExternalLocation | None = None
    creator_id: str | None = None

    @cached_property
    def key_columns(self) -> tuple[Column, ...]:
        return tuple(self.columns_by_id[id_] for id_ in self.key.column_ids) if self.key else ()

    @property
    def sequence_column(self) -> Column | None:
        return self.columns_by_id[id_] if self.key and (id_ := self.key.sequence_id) else None

    @cached_property
    def hidden_column(self) -> Column | None:
        """Where a merged row's values differ in age: the sequence value of each, by column id."""
        sequence, engine = self.sequence_column, self.key and self.key.engine
        if sequence is None or not (engine and engine.merges_columns):
            return None
        parts = ("key", INTEGER), ("value", sequence.type)
        type_ = SqlType("map", f"MAP(INTEGER, {sequence.type.text})", parts)
        return Column(SEQUENCES_ID, SEQUENCES, SEQUENCES, type_)

    @cached_property
    def stored_columns(self) -> tuple[Column, ...]:
        """Those of the log and of the table's own files."""
        return (*self.columns, self.hidden_column) if self.hidden_column else self.columns

    @cached_property
    def columns_by_id(self) -> dict[int, Column]:
        return {column.id: column for column in self.columns}

    @cached_property
    def columns_by_name(self) -> dict[str, Column]:
        """Keyed by folded name."""
        return {fold_case(column.name): column for column in self.columns}

    @property
    def file_rows(self) -> int:
        return int(self.properties.get("file_rows", DEFAULT_FILE_ROWS))

    @property
    def retention(self) -> float:
        """In seconds."""
        return float(self.properties.get("retention", DEFAULT_RETENTION))

    def check_changeable(self) -> None:
        if self.external:
            raise NotSupportedError(
                f'"{self.name}" is external, and Skipstone never writes there. '
                f"CREATE TABLE ... AS FROM {self.name} makes a table that can be changed."
            )

    def same_column(self, column: Column) -> Column | None:
        """A column of another version of the table, as it is in this one, also if it was renamed.

        The id alone does not tell, since a clone that replaces a table brings its own ids.
        """
        found = self.columns_by_id.get(column.id)
        if found and (found.stored_name == column.stored_name or found is self.namesake(column)):
            return found
        return None

    def namesake(self, column: Column) -> Column | None:
        return self.columns_by_name.get(fold_case(column.name))

    def column(self, name: str) -> Column:
        if column := self.columns_by_name.get(fold_case(name)):
            return column
        hint = did_you_mean(name, (column.name for column in self.columns))
        raise ProgrammingError(f'Table "{self.name}" has no column "{name}".{hint}')


@dataclass(frozen=True)
class Dependency:
    """A table or view that a materialized view reads, and its columns; all by folded name."""

    schema: str
    name: str
    columns: tuple[str, ...] = ()


@dataclass(frozen=True)
class AggregateIndex:
    """A materialized view that Hive's form of CREATE INDEX has made."""

    table_id: str
    name: str
    keys: tuple[str, ...]
    partition_by: tuple[str, ...]
    properties: Mapping[str, Option]
    comment: str | None = None
    is_deferred: bool = False


@dataclass(frozen=True)
class Materialization:
    """`cluster_by` has positions among the view's columns, from 1.

    `store` holds the rows. Its generation is a digest of what the query meant when they were made.
    """

    needs: tuple[Dependency, ...]
    cluster_by: tuple[SortKey, ...] = ()
    store: Table | None = None
    index: AggregateIndex | None = None
    is_advised: bool = False


@dataclass(frozen=True)
class View:
    id: str
    schema: str
    name: str
    sql: str
    aliases: tuple[str, ...] = ()
    materialization: Materialization | None = None
    creator_id: str | None = None

    @cached_property
    def store(self) -> Table | None:
        """It has the view's id, and its name."""
        store = self.materialization.store if self.materialization else None
        return store and replace(store, name=self.name)

    @property
    def needs(self) -> tuple[Dependency, ...]:
        return self.materialization.needs if self.materialization else ()

    @property
    def is_advised(self) -> bool:
        return self.materialization is not None and self.materialization.is_advised

    @property
    def index(self) -> AggregateIndex | None:
        return self.materialization.index if self.materialization else None


@dataclass(frozen=True)
class HiveClauses:
    """What Hive's form says of an index. `partition_ids` are columns of its index table."""

    table_name: str
    partition_ids: tuple[int, ...]
    properties: Mapping[str, Option]
    storage: Mapping[str, Option]
    comment: str | None = None
    location: str | None = None


@dataclass(frozen=True)
class Index:
    """A copy, or a summary. `include` is None where a copy holds every column.

    An `inherited` index has outlived CREATE OR REPLACE TABLE, and may be created again. A deferred
    one is kept up `only_for` the partitions that were rebuilt: each choice has pairs of a field's
    position and its value. The advisor may drop one that `is_advised`, since it made it.
    """

    id: str
    table_id: str
    name: str
    kind: str
    keys: tuple[SortKey, ...]
    include: tuple[int, ...] | None = None
    options: Mapping[str, Option] = field(default_factory=dict)
    inherited: bool = False
    is_summary: bool = False
    computed: tuple[ExpressionKey, ...] = ()
    only_for: tuple[tuple[tuple[int, str | None], ...], ...] | None = None
    hive: HiveClauses | None = None
    is_advised: bool = False

    @property
    def input_ids(self) -> set[int]:
        """Those of the table's columns that its keys are made of."""
        keys = {key.column_id for key in self.keys} - {each.column.id for each in self.computed}
        return keys | {id_ for each in self.computed for id_, _ in each.inputs}

    def key_columns(self, table: Table) -> list[Column]:
        columns = table.columns_by_id | {each.column.id: each.column for each in self.computed}
        return [columns[key.column_id] for key in self.keys]

    def suits(self, table: Table) -> bool:
        """Whether the table has the columns of its keys, and each expression its types."""
        columns = table.columns_by_id
        if not columns.keys() >= self.input_ids:
            return False
        inputs = [pair for each in self.computed for pair in each.inputs]
        return all(column.can_be_key for column in self.key_columns(table)) and all(
            (columns[id_].type.text, columns[id_].type.collation) == (text, "")
            for id_, text in inputs
        )


@dataclass(frozen=True)
class IndexTable(Table):
    """Hive's view of a summary: where each value of its keys is. It has no rows of its own."""

    index_id: str = ""


@dataclass(frozen=True)
class DefinerView(View):
    """A view as one sees it who may not read what is behind it. Its `sql` has only the columns."""

    was_materialized: bool = False


Relation = Table | View
Definition = Schema | Table | View | Index
