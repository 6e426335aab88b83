"""The changes that ALTER TABLE and ALTER VIEW can make, and their parser.

Each class is one change. Its docstring shows the SQL that follows the table's name.
"""

from __future__ import annotations

from dataclasses import dataclass

from skipstone.common.identifiers import fold_case
from skipstone.errors import NotSupportedError
from skipstone.sql.ast_statements import Options, PartitionValues
from skipstone.sql.lexer.tokenizer import TokenReader
from skipstone.sql.parser import clauses
from skipstone.sql.parser.create_table import column_definition
from skipstone.sql.quoting import identifier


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
class AddColumn:
    """`ADD [COLUMN] [IF NOT EXISTS] definition`. The definition starts with the column's name."""

    column: str
    definition: str
    if_not_exists: bool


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
    """`ADD` or `DROP PRIMARY KEY`, `SET` or `RESET PARTITIONED BY`, or `CLUSTER BY`.

    Attributes:
        clause: The same request as a clause of CREATE TABLE, such as "PARTITIONED BY (day)".
        new_column: For `ADD COLUMN ... PRIMARY KEY`, the column, which would have to be added
            first.
    """

    clause: str
    new_column: str | None = None


Alteration = (
    DropPartitions
    | ChangeLayout
    | Rename
    | SetProperties
    | AddColumn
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
        column = _column(reader)
        reader.expect("TO")
        return RenameColumn(column, reader.identifier())
    if reader.accept("ADD"):
        return _add(reader)
    if reader.accept("DROP"):
        if reader.accept("PARTITION") or reader.accept("IF EXISTS PARTITION"):
            return _drop_partitions(reader)
        if reader.sees("CONSTRAINT"):
            raise NotSupportedError("DROP CONSTRAINT is not supported.")
        reader.accept("COLUMN")
        if_exists = reader.accept("IF EXISTS")
        column = _column(reader)
        cascade = not reader.accept("RESTRICT") and reader.accept("CASCADE")
        return DropColumn(column, if_exists, cascade)
    if reader.accept("ALTER"):
        return _alter_column(reader, _column(reader))
    if reader.accept("SET"):
        reader.accept("TBLPROPERTIES")
        if not reader.sees("("):
            raise NotSupportedError("Only properties can be set, as in SET (file_rows = 1000).")
        return SetProperties(clauses.options(reader))
    if not reader.accept("RESET"):
        reader.fail("ADD, DROP, RENAME, ALTER, SET or RESET")
    return SetProperties({}, tuple(map(fold_case, reader.bracketed_list(reader.identifier))))


def _layout_clause(reader: TokenReader) -> str | None:
    """Read a change of primary key, partitioning or order, as a clause of CREATE TABLE."""
    if reader.sees("ADD CONSTRAINT") and reader.peek(3).keyword == "PRIMARY":
        reader.expect("ADD")
        return f"({reader.expression(',')})"
    if reader.accept("ADD PRIMARY KEY"):
        return f"(PRIMARY KEY {reader.expression(',')})"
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


def _add(reader: TokenReader) -> AddColumn | ChangeLayout:
    if reader.sees("PARTITION (") or reader.sees("IF NOT EXISTS PARTITION ("):
        raise NotSupportedError("A partition need not be added: it exists while it has rows.")
    if reader.sees("CONSTRAINT"):
        raise NotSupportedError("ADD CONSTRAINT is not supported.")
    reader.accept("COLUMN")
    if_not_exists = reader.accept("IF NOT EXISTS")
    column = _column(TokenReader(reader.text, reader.peek().start))
    definition = column_definition(reader)
    if reader.accept("PRIMARY KEY"):
        reader.until(",")
        return ChangeLayout(f"(PRIMARY KEY ({identifier(column)}))", column)
    return AddColumn(column, definition, if_not_exists)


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


def _column(reader: TokenReader) -> str:
    reader.accept("COLUMN")
    name = reader.identifier()
    if reader.sees("."):
        raise NotSupportedError(f'To change the fields of "{name}", change its TYPE.')
    return name
