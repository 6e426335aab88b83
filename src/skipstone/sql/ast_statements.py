"""Statements as values. Queries, column definitions and expressions stay text, for DuckDB."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from skipstone.common.identifiers import Name
from skipstone.model.schema.definitions import Option
from skipstone.sql.ast import Query as Query
from skipstone.sql.ast import Statement as Statement

Options = Mapping[str, Option]


@dataclass(frozen=True)
class Explain(Statement):
    takes_parameters = True

    query: str
    analyze: bool


@dataclass(frozen=True)
class Create(Statement):
    name: Name
    or_replace: bool
    if_not_exists: bool


@dataclass(frozen=True)
class SortKeySpec:
    """`column` is a name, or the text of an expression."""

    column: str
    descending: bool
    is_expression: bool = False


@dataclass(frozen=True)
class PartitionFieldSpec:
    """A partition field: a column, or with `period` a function of one."""

    column: str
    period: str | None = None


PartitionValues = tuple[tuple[PartitionFieldSpec, str | None], ...]
"""What PARTITION (k = v, ...) says. Each value is text, or None for NULL."""


@dataclass(frozen=True)
class TableOptions:
    """How a table keeps its rows. A key that is not `enforced` merges them.

    `empty_clauses` names those that were given with an empty list, such as "PARTITIONED BY".
    """

    key: tuple[str, ...] = ()
    enforced: bool = True
    partition_by: tuple[PartitionFieldSpec, ...] = ()
    cluster_by: tuple[SortKeySpec, ...] = ()
    properties: Options = field(default_factory=dict)
    text_format: Mapping[str, str] = field(default_factory=dict)
    comment: str | None = None
    column_comments: Mapping[str, str] = field(default_factory=dict)
    empty_clauses: frozenset[str] = frozenset()


@dataclass(frozen=True)
class CreateTable(Create):
    """Has `columns` (their definitions) or `query` (whose columns `aliases` may rename)."""

    takes_parameters = True

    columns: str | None
    query: str | None
    aliases: tuple[str, ...]
    with_data: bool
    arrangement: TableOptions


@dataclass(frozen=True)
class AtClause:
    """`unit` is VERSION or TIMESTAMP, and `value` an expression."""

    unit: str
    value: str


@dataclass(frozen=True)
class CloneTable(Create):
    reads = "none"
    takes_parameters = True

    source: Name
    moment: AtClause | None


@dataclass(frozen=True)
class CreateView(Create):
    aliases: tuple[str, ...]
    query: str
    temporary: bool


@dataclass(frozen=True)
class CreateMaterializedView(Create):
    aliases: tuple[str, ...]
    query: str
    cluster_by: tuple[SortKeySpec, ...] = ()
    with_data: bool = True
    is_advised: bool = False


@dataclass(frozen=True)
class RefreshView(Statement):
    name: Name
    in_full: bool


class ShowMaterializedViews(Statement):
    reads = "all"


class CreateSchema(Create):
    pass


@dataclass(frozen=True)
class HiveIndex:
    """The clauses of Hive's form. `storage` has ROW FORMAT, STORED AS and TBLPROPERTIES."""

    is_deferred: bool = False
    properties: Options = field(default_factory=dict)
    table: Name | None = None
    partition_by: tuple[str, ...] | None = None
    storage: Options = field(default_factory=dict)
    location: str | None = None
    comment: str | None = None


@dataclass(frozen=True)
class CreateIndex(Create):
    table: Name
    kind: str
    keys: tuple[SortKeySpec, ...]
    include: tuple[str, ...] | None
    options: Options
    hive: HiveIndex | None = None
    is_advised: bool = False


@dataclass(frozen=True)
class CreateTemporary(Statement):
    """A macro, or a temporary table, perhaps of the `query` that ends the text."""

    takes_parameters = True

    name: Name
    query: str | None = None
    is_macro: bool = False


@dataclass(frozen=True)
class Drop(Statement):
    """`kind` is TABLE, VIEW, MATERIALIZED VIEW, SCHEMA, INDEX, MACRO or FUNCTION."""

    reads = "none"

    kind: str
    name: Name
    if_exists: bool
    cascade: bool
    table: Name | None


@dataclass(frozen=True)
class RebuildIndex(Statement):
    name: Name
    table: Name | None
    partition: PartitionValues = ()


@dataclass(frozen=True)
class SetIndexProperties(Statement):
    name: Name
    table: Name | None
    properties: Options


@dataclass(frozen=True)
class ShowIndexProperties(Statement):
    name: Name
    table: Name | None


@dataclass(frozen=True)
class ExplainIndex(Statement):
    statement: Statement


@dataclass(frozen=True)
class PartitionSpec:
    """Hive's PARTITION (...): columns that get a `fixed` value, and those that the rows `give`."""

    fixed: PartitionValues = ()
    given: tuple[str, ...] = ()
    overwrites: bool = False
    if_not_exists: bool = False


@dataclass(frozen=True)
class LoadData(Statement):
    table: Name
    path: str
    destination: PartitionSpec


@dataclass(frozen=True)
class OnConflict:
    """`verb` is REPLACE, IGNORE or UPDATE. For that, `update` is the text from SET on."""

    verb: str
    key: tuple[str, ...] | None = None
    update: str = ""


@dataclass(frozen=True)
class Insert(Statement):
    """`modifiers` is the text between the table's name and the query: columns, BY NAME.

    `head` and `tail` are the text before and after the query, which has any leading WITH.
    """

    takes_parameters = True

    table: Name
    alias: str
    modifiers: str
    columns: tuple[str, ...] | None
    by_name: bool
    query: str | None
    has_values: bool
    on_conflict: OnConflict | None
    returning: str | None
    head: str
    tail: str
    destination: PartitionSpec | None = None


@dataclass(frozen=True)
class Modify(Statement):
    """UPDATE, DELETE or MERGE. The rest is parsed only for a table of the lake."""

    takes_parameters = True

    table: Name


@dataclass(frozen=True)
class Truncate(Statement):
    table: Name
    partition: PartitionValues = ()


@dataclass(frozen=True)
class Alter(Statement):
    """`kind` is TABLE or VIEW. The text from `rest_at` is parsed only for one of the lake."""

    reads = "none"

    kind: str
    table: Name
    if_exists: bool
    rest_at: int


@dataclass(frozen=True)
class CreateExternalTable(Statement):
    reads = "none"

    name: Name
    or_replace: bool
    if_not_exists: bool
    location: str
    format: str | None
    catalog: str | None


@dataclass(frozen=True)
class RefreshTable(Statement):
    table: Name


@dataclass(frozen=True)
class Publish(Statement):
    table: Name


@dataclass(frozen=True)
class Unpublish(Statement):
    table: Name


class ShowPublications(Statement):
    pass


@dataclass(frozen=True)
class RotateKeys(Statement):
    table: Name | None


@dataclass(frozen=True)
class RotateRoot(Statement):
    key: str


@dataclass(frozen=True)
class Rekey(Statement):
    table: Name | None


class ShowKeys(Statement):
    pass


@dataclass(frozen=True)
class CopyFrom(Statement):
    takes_parameters = True

    table: Name
    columns: tuple[str, ...] | None
    path: str | None  # None where it is a parameter
    options: Options


@dataclass(frozen=True)
class CopyTo(Statement):
    """`target` is the path as an expression, and `options` is all the text after it."""

    takes_parameters = True

    query: str
    target: str
    options: str


@dataclass(frozen=True)
class Set(Statement):
    """SET, RESET (`value` is None) or USE.

    `expression` is the value as SQL, where that is more than one word or literal.
    """

    reads = "none"

    name: str
    value: str | None
    expression: str = ""
    scope: str = ""


class SetVariable(Statement):
    takes_parameters = True


@dataclass(frozen=True)
class ShowFiles(Statement):
    table: Name


@dataclass(frozen=True)
class ShowPartitions(Statement):
    table: Name
    partition: PartitionValues = ()


class ShowDatabases(Statement):
    pass


@dataclass(frozen=True)
class ShowLayouts(Statement):
    reads = "all"

    table: Name | None


@dataclass(frozen=True)
class ShowIndexes(Statement):
    reads = "all"

    table: Name | None


class ShowQueries(Statement):
    pass


@dataclass(frozen=True)
class AdviceBudget:
    """Bytes for all indexes and views; or for each table with its own, a factor of its size."""

    amount: float
    is_factor: bool


@dataclass(frozen=True)
class Advise(Statement):
    reads = "all"

    table: Name | None
    budget: AdviceBudget
    applies: bool


class Checkpoint(Statement):
    pass


@dataclass(frozen=True)
class Optimize(Statement):
    table: Name | None
    partition: PartitionValues = ()


@dataclass(frozen=True)
class Begin(Statement):
    is_session_control = True

    read_only: bool = False


@dataclass(frozen=True)
class EndTransaction(Statement):
    """COMMIT or ROLLBACK."""

    is_session_control = True

    commits: bool


@dataclass(frozen=True)
class ShowHistory(Statement):
    table: Name | None


@dataclass(frozen=True)
class Restore(Statement):
    takes_parameters = True

    table: Name
    moment: AtClause


@dataclass(frozen=True)
class Undrop(Statement):
    table: Name


@dataclass(frozen=True)
class Vacuum(Statement):
    """`retention` is in seconds."""

    reads = "none"

    table: Name | None
    retention: float | None
    dry_run: bool


@dataclass(frozen=True)
class CreateWarehouse(Statement):
    name: str
    or_replace: bool
    if_not_exists: bool
    options: Options


@dataclass(frozen=True)
class AlterWarehouse(Statement):
    """`action` is SET, SUSPEND or RESUME."""

    name: str
    action: str
    options: Options


@dataclass(frozen=True)
class DropWarehouse(Statement):
    name: str
    if_exists: bool


class ShowWarehouses(Statement):
    pass


class ShowUsage(Statement):
    pass
