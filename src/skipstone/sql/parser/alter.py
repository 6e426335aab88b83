"""The changes that ALTER TABLE and ALTER VIEW can make, and their parser.

Each class is one change. Its docstring shows the SQL that follows the table's name.
"""

from __future__ import annotations

from dataclasses import dataclass

from skipstone.common.identifiers import Name, fold_case
from skipstone.errors import NotSupportedError
from skipstone.sql.ast_statements import ColumnSpec, Options, PartitionValues
from skipstone.sql.lexer.tokenizer import TokenReader
from skipstone.sql.parser import clauses
from skipstone.sql.parser.table_elements import (
    AnyConstraint,
    column_definition,
    constraint,
    sees_constraint,
)


@dataclass(frozen=True)
class Rename:
    """`RENAME TO name`"""

    name: str


@dataclass(frozen=True)
class SetProperties:
    """`SET (name = value, ...)`, or `RESET (name, ...)`."""

    properties: Options
    reset: tuple[str, ...] = ()


@dataclass(frozen=True)
class AddColumns:
    """`ADD [COLUMN] [IF NOT EXISTS] definition`, or Hive's `ADD COLUMNS (definition, ...)`."""

    columns: tuple[ColumnSpec, ...]
    constraints: tuple[AnyConstraint, ...]
    if_not_exists: bool = False


@dataclass(frozen=True)
class AddConstraint:
    """`ADD [CONSTRAINT name] constraint`"""

    constraint: AnyConstraint


@dataclass(frozen=True)
class DropConstraint:
    """`DROP CONSTRAINT [IF EXISTS] name`"""

    name: str
    if_exists: bool


@dataclass(frozen=True)
class ChangeField:
    """`ADD`, `DROP` or `RENAME [COLUMN] column.field ...`, for a field of a struct.

    Attributes:
        path: The column, and then each step down. `element` leads into a list, and `key` and
            `value` into a map.
        added: For ADD, the field's definition.
        new_name: For RENAME, the name. With neither, the field is dropped.
        may_skip: Whether it has IF EXISTS or IF NOT EXISTS.
    """

    path: Name
    added: ColumnSpec | None = None
    new_name: str | None = None
    may_skip: bool = False


@dataclass(frozen=True)
class Swap:
    """`SWAP WITH other`"""

    other: Name


@dataclass(frozen=True)
class AddPartitions:
    """`ADD [IF NOT EXISTS] PARTITION (...) [PARTITION (...)]`"""

    partitions: tuple[PartitionValues, ...]


@dataclass(frozen=True)
class DropColumn:
    """`DROP [COLUMN] [IF EXISTS] column [CASCADE]`"""

    column: str
    if_exists: bool
    cascade: bool


@dataclass(frozen=True)
class RenameColumn:
    """`RENAME [COLUMN] column TO name`"""

    column: str
    name: str


@dataclass(frozen=True)
class SetType:
    """`ALTER [COLUMN] column TYPE type [USING expression]`. With USING, `type` may be empty."""

    column: str
    type: str
    using: str | None


@dataclass(frozen=True)
class SetDefault:
    """`ALTER [COLUMN] column SET DEFAULT expression`, or with None `... DROP DEFAULT`."""

    column: str
    default: str | None


@dataclass(frozen=True)
class SetNotNull:
    """`ALTER [COLUMN] column SET NOT NULL`, or `... DROP NOT NULL`."""

    column: str
    not_null: bool


@dataclass(frozen=True)
class DropPartitions:
    """`DROP [IF EXISTS] PARTITION (...) [, PARTITION (...)]`"""

    partitions: tuple[PartitionValues, ...]


@dataclass(frozen=True)
class ChangeLayout:
    """`DROP PRIMARY KEY`, `SET` or `RESET PARTITIONED BY`, or `CLUSTER BY`.

    `clause` is the same request as a clause of CREATE TABLE, such as "PARTITIONED BY (day)".
    """

    clause: str


Alteration = (
    DropPartitions
    | ChangeLayout
    | Rename
    | SetProperties
    | AddColumns
    | AddConstraint
    | AddPartitions
    | ChangeField
    | DropConstraint
    | Swap
    | DropColumn
    | RenameColumn
    | SetType
    | SetDefault
    | SetNotNull
)


def parse_alteration(text: str, at: int) -> Alteration:
    """Parse the one change of an ALTER statement. `at` is the offset after the table's name."""
    reader = TokenReader(text, at)
    alteration = _alteration(reader)
    if reader.sees(","):
        raise NotSupportedError("ALTER TABLE makes one change. Put several in a transaction.")
    reader.finish()
    return alteration


def _alteration(reader: TokenReader) -> Alteration:
    """Read one change, choosing its parser by its first words."""
    if clause := _layout_clause(reader):
        return ChangeLayout(clause)
    if reader.accept("RENAME TO"):
        return Rename(reader.identifier())
    if reader.accept("RENAME"):
        path = _column(reader)
        reader.expect("TO")
        name = reader.identifier()
        return ChangeField(path, new_name=name) if path[1:] else RenameColumn(path[0], name)
    if reader.accept("SWAP WITH"):
        return Swap(reader.name())
    if reader.accept("ADD"):
        return _add(reader)
    if reader.accept("DROP"):
        if reader.accept("PARTITION") or reader.accept("IF EXISTS PARTITION"):
            return _drop_partitions(reader)
        if reader.accept("CONSTRAINT"):
            if_exists = reader.accept("IF EXISTS")
            return DropConstraint(reader.identifier(), if_exists)
        reader.accept("COLUMN")
        if_exists = reader.accept("IF EXISTS")
        path = _column(reader)
        cascade = not reader.accept("RESTRICT") and reader.accept("CASCADE")
        if path[1:]:
            return ChangeField(path, may_skip=if_exists)
        return DropColumn(path[0], if_exists, cascade)
    if reader.accept("ALTER"):
        if (path := _column(reader))[1:]:
            raise NotSupportedError(f'To change a field\'s type, change that of "{path[0]}".')
        return _alter_column(reader, path[0])
    if reader.accept("SET"):
        reader.accept("TBLPROPERTIES")
        if not reader.sees("("):
            raise NotSupportedError("Only properties can be set, as in SET (file_rows = 1000).")
        return SetProperties(clauses.options(reader))
    if not reader.accept("RESET"):
        reader.fail("ADD, DROP, RENAME, ALTER, SET, RESET or SWAP WITH")
    return SetProperties({}, tuple(map(fold_case, reader.bracketed_list(reader.identifier))))


def _layout_clause(reader: TokenReader) -> str | None:
    """Read a change of primary key, partitioning or order, as a clause of CREATE TABLE."""
    if reader.accept("DROP PRIMARY KEY"):
        return "(PRIMARY KEY ())"
    if reader.accept("SET PARTITIONED BY"):
        return f"PARTITIONED BY {reader.expression(',')}"
    if reader.accept("RESET PARTITIONED BY"):
        return "PARTITIONED BY ()"
    return f"CLUSTER BY {reader.expression(',')}" if reader.accept("CLUSTER BY") else None


def _drop_partitions(reader: TokenReader) -> DropPartitions:
    partitions = [clauses.partition_values(reader)]
    while reader.accept(", PARTITION"):
        partitions.append(clauses.partition_values(reader))
    reader.accept("PURGE")
    return DropPartitions(tuple(partitions))


def _add(reader: TokenReader) -> Alteration:
    if reader.sees("PARTITION (") or reader.sees("IF NOT EXISTS PARTITION ("):
        return _add_partitions(reader)
    if sees_constraint(reader):
        return AddConstraint(constraint(reader))
    if reader.sees("COLUMNS ("):
        reader.next()
        pairs = reader.bracketed_list(lambda: column_definition(reader))
        any(map(reader.accept, ("CASCADE", "RESTRICT")))
        columns = tuple(column for column, _ in pairs)
        return AddColumns(columns, tuple(each for _, own in pairs for each in own))
    reader.accept("COLUMN")
    if_not_exists, path = reader.accept("IF NOT EXISTS"), []
    while reader.peek(1).keyword == ".":
        path.append(reader.identifier())
        reader.next()
    column, constraints = column_definition(reader)
    if not path:
        return AddColumns((column,), tuple(constraints), if_not_exists)
    if constraints or column.generated or column.identity:
        raise NotSupportedError("A field of a struct has only a type and a DEFAULT.")
    return ChangeField((*path, column.name), added=column, may_skip=if_not_exists)


def _add_partitions(reader: TokenReader) -> AddPartitions:
    reader.accept("IF NOT EXISTS")
    partitions = []
    while reader.accept("PARTITION") or reader.accept(", PARTITION"):
        partitions.append(clauses.partition_values(reader))
    if reader.sees("LOCATION"):
        raise NotSupportedError("A table's files are in its lake. LOAD DATA copies rows there.")
    return AddPartitions(tuple(partitions))


def _alter_column(reader: TokenReader, column: str) -> Alteration:
    if reader.accept("SET DEFAULT"):
        return SetDefault(column, reader.expression(","))
    if reader.accept("DROP DEFAULT"):
        return SetDefault(column, None)
    if (not_null := reader.accept("SET NOT NULL")) or reader.accept("DROP NOT NULL"):
        return SetNotNull(column, not_null)
    if not any(map(reader.accept, ("TYPE", "SET TYPE", "SET DATA TYPE"))):
        reader.fail("TYPE, SET DEFAULT, DROP DEFAULT, SET NOT NULL or DROP NOT NULL")
    type_ = reader.until("USING", ",", "DEFAULT", "NOT", "PRIMARY", "UNIQUE", "CHECK", "REFERENCES")
    using = reader.expression(",") if reader.accept("USING") else None
    if not type_ and not using:
        reader.fail("a type")
    return SetType(column, type_, using)


def _column(reader: TokenReader) -> Name:
    reader.accept("COLUMN")
    return reader.name()
