"""The definitions of schemas, tables, views and indexes, as immutable values.

A definition has an id that survives renaming and ALTER, and holds no data: for that, see
`model/state`. `catalog/versions/definition_formats.py` declares how each field is stored.

Some fields mention the *advisor*, which creates indexes and materialized views to suit the recorded
queries. Others serve Hive's form of CREATE INDEX, in which an index can be queried as a table.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property

from skipstone.common.identifiers import fold_case
from skipstone.errors import NotSupportedError, ProgrammingError, did_you_mean
from skipstone.model.schema.constraints import Constraint, ConstraintKind
from skipstone.model.schema.schema_objects import SchemaObject
from skipstone.model.values.expression_settings import ExpressionSettings
from skipstone.model.values.types import INTEGER, SqlType

ROW_ID = "_row_id"
ROW_ID_FIELD = 2_147_483_540  # its id in Parquet, which Iceberg reserves for it
SEQUENCES = "_sequences"  # the name of `Table.hidden_column`
SEQUENCES_ID = 1_000_000_000
FIRST_HIDDEN_ID = 100_000
"""In a materialized view's backing table, the columns from this id on are hidden from users."""

DEFAULT_FILE_ROWS = 500_000
DEFAULT_RETENTION = 7 * 86_400  # seconds

Option = str | int | float | bool


@dataclass(frozen=True)
class Schema:
    """A namespace for tables and views.

    Here, as in `Table` and `View`, `creator_id` is the id of the user who created the object, or
    None if the lake's owner did.
    """

    id: str
    name: str
    creator_id: str | None = None


@dataclass(frozen=True)
class Column:
    """One column of a table.

    Files and log entries know a column by its `id` and `stored_name`, which never change. So
    renaming, adding or dropping a column rewrites no data.

    Attributes:
        default: The DEFAULT expression, in SQL.
        fill: The value, in SQL, of the rows that were stored before the column was added.
        dtype_metadata: For a column that was made from a data frame, JSON that describes its dtype
            there.
        identity: "ALWAYS" or "BY DEFAULT" for an identity column, whose default is a sequence's.
        generated: The expression of a generated column, which refers to columns by id. Its values
            are stored like any others.
        type_ids: The ids of the lake's types that its definition named.
    """

    id: int
    name: str
    stored_name: str
    type: SqlType
    not_null: bool = False
    default: str | None = None
    fill: str | None = None
    comment: str | None = None
    dtype_metadata: str | None = None
    identity: str | None = None
    generated: str | None = None
    type_ids: tuple[str, ...] = ()

    @property
    def can_be_key(self) -> bool:
        """Whether an index can have this column among its keys."""
        return not self.type.children and self.type.id not in ("variant", "geometry")


@dataclass(frozen=True)
class ExpressionKey:
    """An index key that is an expression of the table's columns, such as `lower(email)`.

    Attributes:
        column: A column that stands for the expression. Its name is the user's text.
        sql: The expression, which refers to columns by id, so that they can be renamed.
        inputs: The id and the SQL type of each column that it reads.
        time_zone: If the value may depend on the time zone, the only zone in which the key is
            valid.
    """

    column: Column
    sql: str
    inputs: tuple[tuple[int, str], ...]
    time_zone: str | None = None

    def conflicting_setting(self, expr_settings: ExpressionSettings) -> str | None:
        """Return the name of a setting that could change the expression's value, if any.

        Stored values are those under DuckDB's default settings, and in the key's time zone.
        """
        if self.time_zone not in (None, expr_settings.timezone):
            return "TimeZone"
        defaults = ExpressionSettings(timezone=expr_settings.timezone)
        changed = (
            name
            for name in defaults._fields
            if getattr(expr_settings, name) != getattr(defaults, name)
        )
        return next(changed, None)


@dataclass(frozen=True)
class SortColumn:
    """One column of a table's order or of an index's keys, with its direction."""

    column_id: int
    descending: bool = False


class MergeEngine(StrEnum):
    """How a table combines the rows that are written with the same primary key.

    DEDUPLICATE keeps the last row, and FIRST_ROW the first. PARTIAL_UPDATE keeps the last value of
    each column that is not NULL. AGGREGATION applies an aggregate function to each column.
    """

    DEDUPLICATE = "deduplicate"
    PARTIAL_UPDATE = "partial-update"
    AGGREGATION = "aggregation"
    FIRST_ROW = "first-row"

    @property
    def merges_columns(self) -> bool:
        """Whether the resulting row can have values from several of the written rows."""
        return self in (MergeEngine.PARTIAL_UPDATE, MergeEngine.AGGREGATION)


@dataclass(frozen=True)
class PrimaryKey:
    """A table's primary key, and what happens when a write repeats one of its values.

    Attributes:
        engine: How such rows are merged. With None the key is enforced, as in standard SQL.
        sequence_id: The id of the column that decides which row is later. With None, the order of
            writing decides.
        functions: The aggregate functions that the user chose, by column id.
    """

    column_ids: tuple[int, ...]
    engine: MergeEngine | None = None
    sequence_id: int | None = None
    functions: Mapping[int, str] = field(default_factory=dict)


@dataclass(frozen=True)
class PartitionField:
    """One item of PARTITIONED BY: a column, or a period of a date or timestamp column.

    `period` is "year", "month", "day" or "hour"; or None to partition by the column's own value.
    """

    column_id: int
    period: str | None = None


@dataclass(frozen=True)
class ExternalLocation:
    """The source of an external table: Parquet, Delta or Iceberg files that others write.

    Attributes:
        location: The source's path or, with a `catalog`, the table's name in that catalog.
        state: Identifies the state of the source that the table's cubes reflect.
        field_digest: A digest of the ids and names by which the source's fields were matched to the
            table's columns.
        catalog: The name of an Iceberg catalog.
        folders: The folders outside `location` in which the source has data files, or in which its
            metadata says that they go.
    """

    location: str
    format: str
    state: str = ""
    field_digest: str = ""
    catalog: str | None = None
    folders: tuple[str, ...] = ()

    @property
    def data_paths(self) -> tuple[str, ...]:
        """The paths under which the source's data files are expected."""
        return self.folders if self.catalog else (self.location, *self.folders)


@dataclass(frozen=True)
class Table:
    """The definition of a table.

    Attributes:
        generation: Identifies the table's life between two replacements of all its rows. Row ids
            count from 0 in each generation, so they can be compared only within one.
        last_column_id: The highest id that any column has had, even a dropped one.
        cluster_by: The columns by which the table's own files are ordered.
        properties: The options of WITH (...), such as `file_rows` and `retention`.
        text_format: What Hive's ROW FORMAT and STORED AS said, for use by LOAD DATA.
        external: The source of the files, if this is an external table.
    """

    id: str
    schema: str
    name: str
    columns: tuple[Column, ...]
    generation: str
    last_column_id: int
    cluster_by: tuple[SortColumn, ...] = ()
    properties: Mapping[str, Option] = field(default_factory=dict)
    primary_key: PrimaryKey | None = None
    partition_by: tuple[PartitionField, ...] = ()
    text_format: Mapping[str, str] = field(default_factory=dict)
    comment: str | None = None
    external: ExternalLocation | None = None
    creator_id: str | None = None
    constraints: tuple[Constraint, ...] = ()

    @cached_property
    def generated_columns(self) -> tuple[Column, ...]:
        return tuple(each for each in self.columns if each.generated)

    @cached_property
    def writable_columns(self) -> tuple[Column, ...]:
        """The columns that a write may give values for: all but the generated ones."""
        return tuple(each for each in self.columns if not each.generated)

    def enforced(self, kind: ConstraintKind) -> list[Constraint]:
        return [each for each in self.constraints if each.kind is kind and each.is_enforced]

    @cached_property
    def primary_key_columns(self) -> tuple[Column, ...]:
        """The columns of the primary key, if there is one."""
        return (
            tuple(self.columns_by_id[id_] for id_ in self.primary_key.column_ids)
            if self.primary_key
            else ()
        )

    @property
    def sequence_column(self) -> Column | None:
        """The column that decides which of two rows with one primary key is the later."""
        return (
            self.columns_by_id[id_]
            if self.primary_key and (id_ := self.primary_key.sequence_id)
            else None
        )

    @cached_property
    def hidden_column(self) -> Column | None:
        """The extra stored column of a table that merges columns by a sequence column.

        The values of one merged row can come from writes with different sequence values. This
        column records those sequence values, as a map from column id.
        """
        sequence, engine = self.sequence_column, self.primary_key and self.primary_key.engine
        if sequence is None or not (engine and engine.merges_columns):
            return None
        children = ("key", INTEGER), ("value", sequence.type)
        type_ = SqlType("map", f"MAP(INTEGER, {sequence.type.text})", children)
        return Column(SEQUENCES_ID, SEQUENCES, SEQUENCES, type_)

    @cached_property
    def stored_columns(self) -> tuple[Column, ...]:
        """The columns of the log and of the table's own files, including the hidden one."""
        return (*self.columns, self.hidden_column) if self.hidden_column else self.columns

    @cached_property
    def columns_by_id(self) -> dict[int, Column]:
        return {column.id: column for column in self.columns}

    @cached_property
    def columns_by_name(self) -> dict[str, Column]:
        """The columns, by case-folded name."""
        return {fold_case(column.name): column for column in self.columns}

    @property
    def file_rows(self) -> int:
        return int(self.properties.get("file_rows", DEFAULT_FILE_ROWS))

    @property
    def retention(self) -> float:
        """How long VACUUM keeps the table's earlier versions, in seconds."""
        return float(self.properties.get("retention", DEFAULT_RETENTION))

    @property
    def auto_vacuums(self) -> bool:
        """Whether the table's history is vacuumed unasked."""
        return bool(self.properties.get("auto_vacuum", True))

    @property
    def history_properties(self) -> dict[str, Option]:
        """The properties that protect the history. A table that takes that over keeps them."""
        return {k: v for k, v in self.properties.items() if k in ("retention", "auto_vacuum")}

    def check_changeable(self) -> None:
        """Raise NotSupportedError if the table is external."""
        if self.external:
            raise NotSupportedError(
                f'"{self.name}" is external, and Skipstone never writes there. '
                f"CREATE TABLE ... AS FROM {self.name} makes a table that can be changed."
            )

    def same_column(self, column: Column) -> Column | None:
        """Given a column of another version of the table, return it as it is in this version.

        A renamed column is found too. The id alone does not tell, since a clone that replaces a
        table brings its own ids. So the stored name or the name must match as well.
        """
        found = self.columns_by_id.get(column.id)
        if found and (
            found.stored_name == column.stored_name or found is self.column_named_like(column)
        ):
            return found
        return None

    def column_named_like(self, column: Column) -> Column | None:
        return self.columns_by_name.get(fold_case(column.name))

    def column(self, name: str) -> Column:
        """Return the column of this name, in any letter case, or raise ProgrammingError."""
        if column := self.columns_by_name.get(fold_case(name)):
            return column
        hint = did_you_mean(name, (column.name for column in self.columns))
        raise ProgrammingError(f'Table "{self.name}" has no column "{name}".{hint}')


@dataclass(frozen=True)
class Dependency:
    """A table or view that a materialized view reads, with the columns that it reads.

    All names are case-folded.
    """

    schema: str
    name: str
    columns: tuple[str, ...] = ()


@dataclass(frozen=True)
class AggregateIndex:
    """The details of a materialized view that was created as Hive's aggregate index.

    Such an index stores aggregates for each value of its `keys`. `table_id` is the indexed table,
    and `name` the name of the index. The view itself serves as the index's table.
    """

    table_id: str
    name: str
    keys: tuple[str, ...]
    partition_by: tuple[str, ...]
    properties: Mapping[str, Option]
    comment: str | None = None
    is_deferred: bool = False


@dataclass(frozen=True)
class Materialization:
    """The part of a view's definition that makes it a materialized view.

    Attributes:
        cluster_by: The order of the stored rows. Here each `column_id` is a position among the
            view's columns, counted from 1.
        backing_table: The hidden table that holds the rows. Its generation is a digest of what the
            query meant when they were computed, so that rows of another meaning are not used.
        index: Set if the view is Hive's aggregate index.
        is_advised: Whether the advisor created the view, and so may drop it.
        is_tuned: Whether it did so unasked, in a round of self-tuning.
    """

    dependencies: tuple[Dependency, ...]
    cluster_by: tuple[SortColumn, ...] = ()
    backing_table: Table | None = None
    index: AggregateIndex | None = None
    is_advised: bool = False
    is_tuned: bool = False


@dataclass(frozen=True)
class View:
    """The definition of a view, which is a materialized one if it has a `materialization`.

    `sql` alone defines the view's rows: stored ones only make it faster. `aliases` rename the
    query's columns.
    """

    id: str
    schema: str
    name: str
    sql: str
    aliases: tuple[str, ...] = ()
    materialization: Materialization | None = None
    creator_id: str | None = None
    comment: str | None = None
    column_comments: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def backing_table(self) -> Table | None:
        """The hidden table with a materialized view's rows. It has the view's id and name."""
        store = self.materialization.backing_table if self.materialization else None
        return store and replace(store, name=self.name)

    @property
    def dependencies(self) -> tuple[Dependency, ...]:
        return self.materialization.dependencies if self.materialization else ()

    @property
    def is_advised(self) -> bool:
        return self.materialization is not None and self.materialization.is_advised

    @property
    def is_tuned(self) -> bool:
        return self.materialization is not None and self.materialization.is_tuned

    @property
    def index(self) -> AggregateIndex | None:
        return self.materialization.index if self.materialization else None


@dataclass(frozen=True)
class HiveClauses:
    """The clauses of a summary index that was created with Hive's form of CREATE INDEX.

    Attributes:
        table_name: The name of its index table.
        partition_ids: The ids of the partition columns that the index table shows.
        properties: IDXPROPERTIES.
        storage: ROW FORMAT, STORED AS and TBLPROPERTIES.
    """

    table_name: str
    partition_ids: tuple[int, ...]
    properties: Mapping[str, Option]
    storage: Mapping[str, Option]
    comment: str | None = None
    location: str | None = None


@dataclass(frozen=True)
class Index:
    """The definition of an index, which is either a copy or a summary index.

    A copy stores the table's rows a second time, in another order. A summary index stores no rows,
    and only rules out files and blocks of the table. Neither ever changes an answer.

    Attributes:
        kind: The name of its handler, such as "sorted" or "bloom".
        include: The ids of the columns that a copy holds besides its keys. None means all.
        inherited: Whether the index has outlived a CREATE OR REPLACE TABLE. If so, CREATE INDEX may
            use its name again.
        expression_keys: The keys that are expressions. `keys` refers to each by its column's id.
        only_for: For an index WITH DEFERRED REBUILD, the partitions that have been rebuilt, and so
            are maintained. Each item is a partition filter, as pairs of a field's position and its
            value. None means that the whole index is maintained.
        is_advised: Whether the advisor created the index, and so may drop it.
        is_tuned: Whether it did so unasked, in a round of self-tuning.
        is_unique: Whether no two rows may have the same keys, unless one of those is NULL.
        is_implicit: Whether it came with a UNIQUE constraint, to speed up its checks.
    """

    id: str
    table_id: str
    name: str
    kind: str
    keys: tuple[SortColumn, ...]
    include: tuple[int, ...] | None = None
    options: Mapping[str, Option] = field(default_factory=dict)
    inherited: bool = False
    is_summary: bool = False
    expression_keys: tuple[ExpressionKey, ...] = ()
    only_for: tuple[tuple[tuple[int, str | None], ...], ...] | None = None
    hive: HiveClauses | None = None
    is_advised: bool = False
    is_tuned: bool = False
    is_unique: bool = False
    is_implicit: bool = False
    comment: str | None = None

    @property
    def input_ids(self) -> set[int]:
        """The ids of the table's columns that the keys read, directly or in an expression."""
        keys = {key.column_id for key in self.keys} - {
            each.column.id for each in self.expression_keys
        }
        return keys | {id_ for each in self.expression_keys for id_, _ in each.inputs}

    def key_columns(self, table: Table) -> list[Column]:
        """Return a column for each key: the table's, or one that stands for an expression."""
        columns = table.columns_by_id | {
            each.column.id: each.column for each in self.expression_keys
        }
        return [columns[key.column_id] for key in self.keys]

    def is_valid_for(self, table: Table) -> bool:
        """Whether the index can exist on this version of the table.

        The table must have every column that the keys read. The inputs of an expression key must
        also have the types that it was created for, and no collation.
        """
        columns = table.columns_by_id
        if not columns.keys() >= self.input_ids:
            return False
        inputs = [pair for each in self.expression_keys for pair in each.inputs]
        return all(column.can_be_key for column in self.key_columns(table)) and all(
            (columns[id_].type.text, columns[id_].type.collation) == (text, "")
            for id_, text in inputs
        )


@dataclass(frozen=True)
class IndexTable(Table):
    """The read-only table through which Hive shows a summary index.

    It tells where each value of the index's keys is. Its rows are computed, and it stores none.
    """

    index_id: str = ""


@dataclass(frozen=True)
class DefinerView(View):
    """A view that runs with its creator's privileges, as it appears to a user.

    The user may read the view, but not what the view reads. So `sql` is a stand-in, which has the
    view's columns and no rows.
    """

    was_materialized: bool = False


Relation = Table | View
"""Anything that a query can name in FROM."""
Definition = Schema | Table | View | Index | SchemaObject
