"""The parsed form of each statement, as immutable values.

Queries, column definitions and expressions stay text, for DuckDB to parse. Each docstring shows the
usual spelling of its statement; square brackets mark what is optional. A `table` of None, where a
statement allows it, means that none was named.

Some statements are declared beside their parsers: in `parser/accounts.py`,
`parser/schema_objects.py` and `parser/session.py`. The details of ALTER TABLE are in
`parser/alter.py`, and those of UPDATE, DELETE and MERGE in `parser/update_delete_merge.py`.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from skipstone.common.identifiers import Name
from skipstone.model.schema.constraints import ConstraintKind
from skipstone.model.schema.definitions import Option
from skipstone.sql.ast import Query as Query
from skipstone.sql.ast import Statement as Statement

Options = Mapping[str, Option]
CopyOption = Option | tuple[str, ...]


@dataclass(frozen=True)
class Explain(Statement):
    """`EXPLAIN [ANALYZE] query`, or `EXPLAIN ([ANALYZE,] FORMAT format) query`."""

    takes_parameters = True

    query: str
    analyze: bool
    format: str | None = None


@dataclass(frozen=True)
class Create(Statement):
    """The common start of `CREATE [OR REPLACE] ... [IF NOT EXISTS] name`."""

    name: Name
    or_replace: bool
    if_not_exists: bool


@dataclass(frozen=True)
class SortColumnSpec:
    """One item of CLUSTER BY, or one key of an index: `column [ASC | DESC]`.

    With `is_expression`, which only an index allows, `column` is the text of an expression.
    """

    column: str
    descending: bool
    is_expression: bool = False


@dataclass(frozen=True)
class PartitionFieldSpec:
    """One item of PARTITIONED BY: `column`, or `period(column)` as in `month(started)`."""

    column: str
    period: str | None = None


PartitionValues = tuple[tuple[PartitionFieldSpec, str | None], ...]
"""The items of `PARTITION (field = value, ...)`. Each value is text, or None for NULL."""


@dataclass(frozen=True)
class Identity:
    """`GENERATED when AS IDENTITY [(options)]`, where `when` is ALWAYS or BY DEFAULT."""

    when: str
    options: str = ""


@dataclass(frozen=True)
class ColumnSpec:
    """The definition of a column, without its constraints.

    Attributes:
        written_name: The name with any quotes that it had.
        type: Empty for a generated column that takes the type of its expression.
        rest: Its NOT NULL, DEFAULT and COLLATE, as they were written.
        generated: The expression of a generated column.
    """

    name: str
    written_name: str
    type: str
    rest: str = ""
    generated: str | None = None
    identity: Identity | None = None
    comment: str | None = None


@dataclass(frozen=True)
class ConstraintSpec:
    """`[CONSTRAINT name]`, and then one of these, and then `[NOT ENFORCED]`:

    CHECK (condition)
    UNIQUE (columns)
    FOREIGN KEY (columns) REFERENCES parent [(parent_columns)]
    """

    kind: ConstraintKind
    name: str | None
    columns: tuple[str, ...] = ()
    condition: str = ""
    parent: Name = ()
    parent_columns: tuple[str, ...] = ()
    is_enforced: bool = True


@dataclass(frozen=True)
class TableOptions:
    """The clauses of CREATE TABLE other than its columns and its query.

    Attributes:
        primary_key: The columns of `PRIMARY KEY (...)`.
        enforced: False for `NOT ENFORCED`, under which rows with one primary key are merged.
        properties: `WITH (...)` or `TBLPROPERTIES (...)`.
        text_format: Hive's `ROW FORMAT` and `STORED AS`, under the names of Hive's properties.
        empty_clauses: The clauses that were given an empty list, such as "PARTITIONED BY". With
            one, CREATE OR REPLACE gives up what the old table had.
    """

    primary_key: tuple[str, ...] = ()
    enforced: bool = True
    partition_by: tuple[PartitionFieldSpec, ...] = ()
    cluster_by: tuple[SortColumnSpec, ...] = ()
    properties: Options = field(default_factory=dict)
    text_format: Mapping[str, str] = field(default_factory=dict)
    comment: str | None = None
    constraints: tuple[ConstraintSpec, ...] = ()
    empty_clauses: frozenset[str] = frozenset()


@dataclass(frozen=True)
class CreateTable(Create):
    """`CREATE TABLE name (columns) ...`, or `CREATE TABLE name [(aliases)] ... AS query`.

    Exactly one of `columns` and `query` is set. `aliases` rename the query's columns. `with_data`
    is false for `WITH NO DATA`.
    """

    takes_parameters = True

    columns: tuple[ColumnSpec, ...]
    query: str | None
    aliases: tuple[str, ...]
    with_data: bool
    options: TableOptions


@dataclass(frozen=True)
class CreateTableLike(Create):
    """Hive's `CREATE TABLE name LIKE source`."""

    source: Name


@dataclass(frozen=True)
class AtClause:
    """A point in a table's history: `AT (VERSION => value)` or `AT (TIMESTAMP => value)`.

    `unit` is "VERSION" or "TIMESTAMP", and `value` is an expression.
    """

    unit: str
    value: str


@dataclass(frozen=True)
class CloneTable(Create):
    """`CREATE TABLE name CLONE source [AT (...)]`"""

    reads = "none"
    takes_parameters = True

    source: Name
    at: AtClause | None


@dataclass(frozen=True)
class CreateView(Create):
    """`CREATE [TEMP] VIEW name [(aliases)] AS query`"""

    is_stored_as_written = True

    aliases: tuple[str, ...]
    query: str
    temporary: bool


@dataclass(frozen=True)
class CreateMaterializedView(Create):
    """`CREATE MATERIALIZED VIEW name [(aliases)] [CLUSTER BY (...)] AS query [WITH NO DATA]`

    `is_advised` and `is_tuned` have no SQL: the advisor sets them on what it applies.
    """

    is_stored_as_written = True

    aliases: tuple[str, ...]
    query: str
    cluster_by: tuple[SortColumnSpec, ...] = ()
    with_data: bool = True
    is_advised: bool = False
    is_tuned: bool = False


@dataclass(frozen=True)
class RefreshView(Statement):
    """`REFRESH MATERIALIZED VIEW name [FULL]`, or Hive's `ALTER MATERIALIZED VIEW name REBUILD`."""

    name: Name
    in_full: bool


class ShowMaterializedViews(Statement):
    """`SHOW MATERIALIZED VIEWS`"""

    reads = "all"


class CreateSchema(Create):
    """`CREATE SCHEMA name`, or Hive's `CREATE DATABASE name`."""


@dataclass(frozen=True)
class HiveIndex:
    """The clauses that follow `AS 'handler'` in Hive's form of CREATE INDEX.

        [WITH DEFERRED REBUILD] [IDXPROPERTIES (properties)] [IN TABLE table]
        [PARTITIONED BY (...)] [LOCATION '...'] [COMMENT '...']

    `storage` holds any ROW FORMAT, STORED AS and TBLPROPERTIES.
    """

    is_deferred: bool = False
    properties: Options = field(default_factory=dict)
    table: Name | None = None
    partition_by: tuple[str, ...] | None = None
    storage: Options = field(default_factory=dict)
    location: str | None = None
    comment: str | None = None


@dataclass(frozen=True)
class CreateIndex(Create):
    """`CREATE [UNIQUE] INDEX name ON table [USING kind] (keys) [INCLUDE (...)] [WITH (options)]`

    Hive's form, `CREATE INDEX name ON TABLE table (keys) AS 'kind' ...`, sets `hive`. `is_advised`
    has no SQL: the advisor sets it on the statements that it applies.
    """

    table: Name
    kind: str
    keys: tuple[SortColumnSpec, ...]
    include: tuple[str, ...] | None
    options: Options
    hive: HiveIndex | None = None
    is_unique: bool = False
    is_advised: bool = False
    is_tuned: bool = False


@dataclass(frozen=True)
class CreateTemporary(Statement):
    """`CREATE TEMP TABLE name ...` or `CREATE TEMP MACRO name ...`, which live in DuckDB.

    For `CREATE TEMP TABLE name AS query`, `query` is the end of the statement's text.
    """

    takes_parameters = True

    name: Name
    query: str | None = None
    is_macro: bool = False


@dataclass(frozen=True)
class Drop(Statement):
    """`DROP kind [IF EXISTS] name [ON table] [CASCADE]`

    `kind` is TABLE, VIEW, MATERIALIZED VIEW, SCHEMA, INDEX, SEQUENCE, TYPE, MACRO, MACRO TABLE or
    FUNCTION. Only an index takes `ON table`.
    """

    reads = "none"

    kind: str
    name: Name
    if_exists: bool
    cascade: bool
    table: Name | None


@dataclass(frozen=True)
class RebuildIndex(Statement):
    """`ALTER INDEX name [ON table] [PARTITION (...)] REBUILD`"""

    name: Name
    table: Name | None
    partition: PartitionValues = ()


@dataclass(frozen=True)
class SetIndexProperties(Statement):
    """`ALTER INDEX name [ON table] SET IDXPROPERTIES (properties)`"""

    name: Name
    table: Name | None
    properties: Options


@dataclass(frozen=True)
class ShowIndexProperties(Statement):
    """`SHOW IDXPROPERTIES name [ON table]`"""

    name: Name
    table: Name | None


@dataclass(frozen=True)
class ExplainIndex(Statement):
    """`EXPLAIN statement`, where that is CREATE INDEX, ALTER INDEX ... REBUILD or SHOW INDEXES."""

    statement: Statement


@dataclass(frozen=True)
class PartitionSpec:
    """Where Hive's INSERT or LOAD DATA writes: `[OVERWRITE] ... [PARTITION (a = 1, b)]`.

    Attributes:
        fixed: The partition columns that are given a value, such as `a`.
        dynamic: The partition columns whose values come from the rows, such as `b`.
        if_not_exists: Whether `IF NOT EXISTS` follows, which only OVERWRITE allows.
    """

    fixed: PartitionValues = ()
    dynamic: tuple[str, ...] = ()
    overwrites: bool = False
    if_not_exists: bool = False


@dataclass(frozen=True)
class LoadData(Statement):
    """`LOAD DATA [LOCAL] INPATH 'path' [OVERWRITE] INTO TABLE table [PARTITION (...)]`"""

    table: Name
    path: str
    destination: PartitionSpec


@dataclass(frozen=True)
class OnConflict:
    """`ON CONFLICT [(key)] DO ...`, or the `OR REPLACE` or `OR IGNORE` of an INSERT.

    `verb` is REPLACE, IGNORE (also for DO NOTHING) or UPDATE. For UPDATE, `update` is the text from
    SET on. `key` has the conflict's columns, or is None if none are named.
    """

    verb: str
    key: tuple[str, ...] | None = None
    update: str = ""


@dataclass(frozen=True)
class Insert(Statement):
    """`INSERT INTO table [AS alias] [(columns)] [BY NAME] query [ON CONFLICT ...] [RETURNING ...]`

    Attributes:
        alias: The table's own name, if it was given no alias.
        modifiers: The text between the alias and the query: the columns, and BY NAME.
        query: The source of the rows, which includes any WITH that came before INSERT. None for
            DEFAULT VALUES.
        has_values: Whether that source is VALUES or DEFAULT VALUES.
        head: The text before the query.
        tail: The text after the query.
        destination: Set for Hive's INSERT OVERWRITE and PARTITION (...).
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
class InsertDirectory(Statement):
    """Hive's `INSERT OVERWRITE [LOCAL] DIRECTORY 'path' [ROW FORMAT ...] [STORED AS ...] query`."""

    takes_parameters = True

    path: str
    text_format: Mapping[str, str]
    query: str


@dataclass(frozen=True)
class MultiInsert(Statement):
    """Hive's `FROM source INSERT ... SELECT ... [INSERT ... SELECT ...]`, as separate inserts."""

    inserts: tuple[Statement, ...]


@dataclass(frozen=True)
class Modify(Statement):
    """`UPDATE table ...`, `DELETE FROM table ...` or `MERGE INTO table ...`.

    The rest is parsed later, by `parse_modification`, and only if the table is the lake's.
    """

    takes_parameters = True

    table: Name


@dataclass(frozen=True)
class Truncate(Statement):
    """`TRUNCATE [TABLE] table [PARTITION (...)]`"""

    table: Name
    partition: PartitionValues = ()


@dataclass(frozen=True)
class Alter(Statement):
    """`ALTER kind [IF EXISTS] table ...`, where `kind` is TABLE or VIEW.

    The text from offset `rest_at` on is parsed later, by `parse_alteration`, and only if the table
    or view is the lake's.
    """

    reads = "none"

    kind: str
    table: Name
    if_exists: bool
    rest_at: int


@dataclass(frozen=True)
class CreateExternalTable(Statement):
    """`CREATE EXTERNAL TABLE name FROM 'location' [FORMAT format] [WITH (catalog = '...')]`"""

    reads = "none"

    name: Name
    or_replace: bool
    if_not_exists: bool
    location: str
    format: str | None
    catalog: str | None


@dataclass(frozen=True)
class RefreshTable(Statement):
    """`REFRESH TABLE table`, which stores what has changed in an external table's source."""

    table: Name


@dataclass(frozen=True)
class Publish(Statement):
    """`PUBLISH TABLE table AS ICEBERG`"""

    table: Name


@dataclass(frozen=True)
class Unpublish(Statement):
    """`UNPUBLISH TABLE table`"""

    table: Name


class ShowPublications(Statement):
    """`SHOW PUBLICATIONS`"""


@dataclass(frozen=True)
class RotateKeys(Statement):
    """`ROTATE KEYS [FOR table]`, which retires the active encryption keys."""

    table: Name | None


@dataclass(frozen=True)
class RotateRoot(Statement):
    """`ROTATE ROOT KEY TO 'key'`, where the key is `file:PATH` or `aws-kms:KEY_ID`."""

    key: str


@dataclass(frozen=True)
class Rekey(Statement):
    """`REKEY [table]`, which encrypts anew whatever is under retired keys."""

    table: Name | None


class ShowKeys(Statement):
    """`SHOW KEYS`, which lists the encryption keys."""


@dataclass(frozen=True)
class CopyFrom(Statement):
    """`COPY table [(columns)] FROM 'path' [(options)]`"""

    takes_parameters = True

    table: Name
    columns: tuple[str, ...] | None
    path: str | None  # None where it is a parameter
    options: Mapping[str, CopyOption]


@dataclass(frozen=True)
class CopyTo(Statement):
    """`COPY (query) TO target [(options)]`. For `COPY table TO ...`, the parser writes the query.

    `target` is the path as an expression, and `options` is all the text after it. `table` is set if
    the statement names a table, and none of its columns.
    """

    takes_parameters = True

    query: str
    target: str
    options: str
    table: Name | None = None


@dataclass(frozen=True)
class Set(Statement):
    """`SET [scope] name = value`, `RESET name`, `USE schema` or `USE WAREHOUSE name`.

    The last two set `search_path` and `warehouse`.

    Attributes:
        value: None for RESET, for the value DEFAULT, and for Hive's settings, which are ignored.
        expression: The value as SQL if it is more than one token, and otherwise "".
        scope: GLOBAL, SESSION, LOCAL or "".
    """

    reads = "none"

    name: str
    value: str | None
    expression: str = ""
    scope: str = ""


class SetVariable(Statement):
    """`SET VARIABLE name = expression`, or `RESET VARIABLE name`."""

    takes_parameters = True


@dataclass(frozen=True)
class ShowFiles(Statement):
    """`SHOW FILES FROM table`"""

    table: Name


@dataclass(frozen=True)
class ShowPartitions(Statement):
    """`SHOW PARTITIONS table [PARTITION (...)]`"""

    table: Name
    partition: PartitionValues = ()


@dataclass(frozen=True)
class ShowCreate(Statement):
    """`SHOW CREATE TABLE table`, or `SHOW CREATE [MATERIALIZED] VIEW view`."""

    reads = "none"

    table: Name


@dataclass(frozen=True)
class ShowTableDetails(Statement):
    """Hive's `DESCRIBE EXTENDED table` or `DESCRIBE FORMATTED table`."""

    table: Name


@dataclass(frozen=True)
class ShowTableProperties(Statement):
    """`SHOW TBLPROPERTIES table [('name')]`"""

    reads = "none"

    table: Name
    name: str | None


@dataclass(frozen=True)
class Analyze(Statement):
    """`[VACUUM] ANALYZE [table [(columns)]]`, which has nothing to do: statistics are current."""

    reads = "none"

    table: Name | None
    columns: tuple[str, ...] = ()


class ShowDatabases(Statement):
    """`SHOW DATABASES`"""


@dataclass(frozen=True)
class ShowLayouts(Statement):
    """`SHOW LAYOUTS [FROM table]`"""

    reads = "all"

    table: Name | None


@dataclass(frozen=True)
class ShowIndexes(Statement):
    """`SHOW [FORMATTED] INDEXES [ON table]`"""

    reads = "all"

    table: Name | None


class ShowQueries(Statement):
    """`SHOW QUERIES`"""


@dataclass(frozen=True)
class AdviceBudget:
    """The storage that the advisor may use: `BUDGET '20GB'` or `BUDGET '3x'`.

    `amount` is the bytes for all indexes and views together. With `is_factor`, it is instead how
    many times its own size each table may take, together with its indexes and views.
    """

    amount: float
    is_factor: bool


@dataclass(frozen=True)
class Advise(Statement):
    """`ADVISE [table] [BUDGET '...'] [APPLY]`"""

    reads = "all"

    table: Name | None
    budget: AdviceBudget
    applies: bool


@dataclass(frozen=True)
class AlterLake(Statement):
    """`ALTER LAKE SET (name = value)` or `ALTER LAKE RESET (name)`, whose value is None."""

    settings: Mapping[str, Option | None]


class ShowTuning(Statement):
    """`SHOW TUNING`"""


class Checkpoint(Statement):
    """`CHECKPOINT`, which flushes the log of every table."""


@dataclass(frozen=True)
class Optimize(Statement):
    """`OPTIMIZE [table] [PARTITION (...)]`, which compacts each layout fully."""

    table: Name | None
    partition: PartitionValues = ()


@dataclass(frozen=True)
class Begin(Statement):
    """`BEGIN [TRANSACTION] [modes]`. `read_only` is None if the modes do not say."""

    is_session_control = True

    read_only: bool | None = None


@dataclass(frozen=True)
class EndTransaction(Statement):
    """`COMMIT` or `ROLLBACK`, or their synonyms `END` and `ABORT`."""

    is_session_control = True

    commits: bool


@dataclass(frozen=True)
class Savepoint(Statement):
    """`SAVEPOINT name`, `RELEASE name` or `ROLLBACK TO name`. `verb` is its first word."""

    is_session_control = True

    verb: str
    name: str


@dataclass(frozen=True)
class ShowHistory(Statement):
    """`SHOW HISTORY [FOR table]`"""

    table: Name | None


@dataclass(frozen=True)
class Restore(Statement):
    """`RESTORE TABLE table TO VERSION value`, or `... TO TIMESTAMP value`."""

    takes_parameters = True

    table: Name
    at: AtClause


@dataclass(frozen=True)
class Undrop(Statement):
    """`UNDROP TABLE table`"""

    table: Name


@dataclass(frozen=True)
class Vacuum(Statement):
    """`VACUUM [table] [RETAIN period] [DRY RUN]`. `retention` is the period in seconds."""

    reads = "none"

    table: Name | None
    retention: float | None
    dry_run: bool


@dataclass(frozen=True)
class CreateWarehouse(Statement):
    """`CREATE [OR REPLACE] WAREHOUSE [IF NOT EXISTS] name [WITH (options)]`"""

    name: str
    or_replace: bool
    if_not_exists: bool
    options: Options


@dataclass(frozen=True)
class AlterWarehouse(Statement):
    """`ALTER WAREHOUSE name action`, where `action` is SET (options), SUSPEND or RESUME."""

    name: str
    action: str
    options: Options


@dataclass(frozen=True)
class DropWarehouse(Statement):
    """`DROP WAREHOUSE [IF EXISTS] name`"""

    name: str
    if_exists: bool


class ShowWarehouses(Statement):
    """`SHOW WAREHOUSES`"""


@dataclass(frozen=True)
class ShowStorage(Statement):
    """`SHOW STORAGE [FROM table]`"""

    table: Name | None


@dataclass(frozen=True)
class CacheTable(Statement):
    """`CACHE TABLE table`."""

    table: Name


class ShowCaches(Statement):
    """`SHOW CACHES`"""


class ShowUsage(Statement):
    """`SHOW USAGE`"""
