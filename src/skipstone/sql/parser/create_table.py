"""Parses what follows the name in CREATE TABLE: the columns, the clauses, and any query."""

from __future__ import annotations

from dataclasses import replace

from skipstone.common.identifiers import Name
from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.sql.ast_statements import ColumnSpec, CreateTable, PartitionFieldSpec, TableOptions
from skipstone.sql.lexer.size_limits import check_columns
from skipstone.sql.lexer.tokenizer import TokenReader, unescaped
from skipstone.sql.parser import clauses, hive
from skipstone.sql.parser.table_elements import (
    AnyConstraint,
    PrimaryKeySpec,
    column_definition,
    constraint,
    sees_constraint,
)

_UNSUPPORTED_CLAUSES = {
    "CLUSTERED BY": "A table has no buckets. CLUSTER BY (column) orders its rows.",
    "SKEWED BY": "Leave the clause out.",
    "LOCATION": "A table's files are in its lake. LOAD DATA copies rows there.",
}


def parse_table(
    reader: TokenReader, name: Name, or_replace: bool, if_not_exists: bool
) -> CreateTable:
    """Parse the rest of a CREATE TABLE, which must have either column definitions or a query."""
    parser = _TableParser(reader, or_replace)
    if reader.sees("("):
        reader.bracketed_list(parser.read_element)
    while parser.read_clause():
        pass
    check_columns(len(parser.definitions))
    if parser.definitions and parser.aliases:
        raise ProgrammingError(f'Column "{parser.aliases[0]}" needs a type.')
    query, with_data = None, True
    if not parser.definitions:
        if not reader.accept("AS"):
            reader.fail("columns with their types, or AS and a query")
        reader.rest()  # fails if no query follows
        query = reader.until("WITH NO DATA", "WITH DATA")
        with_data = not reader.accept("WITH NO DATA")
        reader.accept("WITH DATA")
    reader.finish()
    return CreateTable(
        reader.text, name, or_replace, if_not_exists, tuple(parser.definitions),
        query, tuple(parser.aliases), with_data, parser.options,
    )  # fmt: skip


def copied_name(query: str) -> Name | None:
    """Return the table's name if the query is just `SELECT * FROM t`, `FROM t` or `TABLE t`."""
    reader = TokenReader(query)
    if not any(map(reader.accept, ("SELECT * FROM", "FROM", "TABLE"))) or reader.sees("("):
        return None
    name = reader.name()
    return name if reader.at_end else None


class _TableParser:
    """Collects the columns and clauses of one CREATE TABLE as they are read."""

    def __init__(self, reader: TokenReader, or_replace: bool) -> None:
        self._or_replace = or_replace
        self.definitions: list[ColumnSpec] = []
        self.aliases: list[str] = []
        self.options = TableOptions()
        self._reader = reader

    def read_element(self) -> None:
        """Read one item in the parentheses: a column's definition, an alias, or a constraint."""
        reader = self._reader
        if self._read_empty_clause("PRIMARY KEY"):
            return
        if reader.peek(1).keyword in (",", ")"):
            self.aliases.append(reader.identifier())
        elif reader.sees(","):
            reader.fail("a column")
        elif sees_constraint(reader):
            self._add_constraint(constraint(reader))
        else:
            self._read_column()

    def _read_column(self) -> ColumnSpec:
        column, constraints = column_definition(self._reader)
        self.definitions.append(column)
        for each in constraints:
            self._add_constraint(each)
        return column

    def read_clause(self) -> bool:
        """Read one clause after the parentheses, and return whether there was one."""
        reader, so_far = self._reader, self.options
        if any(map(self._read_empty_clause, ("PRIMARY KEY", "PARTITIONED BY", "CLUSTER BY"))):
            pass
        elif reader.accept("CLUSTER BY"):
            keys = (
                clauses.sort_columns(reader) if reader.sees("(") else (clauses.sort_column(reader),)
            )
            self.options = replace(so_far, cluster_by=keys)
        elif reader.accept("WITH") or reader.accept("TBLPROPERTIES"):
            properties = {**so_far.properties, **clauses.options(reader)}
            names = {hive.NULL_TEXT, hive.HEADER_LINES} & properties.keys()
            text_format = {
                **so_far.text_format,
                **{n: unescaped(str(properties.pop(n))) for n in names},
            }
            self.options = replace(so_far, properties=properties, text_format=text_format)
        elif not so_far.partition_by and reader.accept("PARTITIONED BY"):
            fields = reader.bracketed_list(self._partition_field)
            self.options = replace(self.options, partition_by=fields)
        elif reader.sees("PRIMARY KEY"):
            self._add_constraint(constraint(reader))
        elif so_far.comment is None and reader.accept("COMMENT"):
            self.options = replace(so_far, comment=hive.string(reader))
        elif (storage := hive.storage_clause(reader)) is not None:
            self.options = replace(so_far, text_format={**so_far.text_format, **storage})
        elif phrase := next(filter(reader.sees, _UNSUPPORTED_CLAUSES), None):
            raise NotSupportedError(f"{phrase} is not supported. {_UNSUPPORTED_CLAUSES[phrase]}")
        else:
            return False
        return True

    def _read_empty_clause(self, name: str) -> bool:
        """Read a clause with an empty list, such as `CLUSTER BY ()`, if that comes next.

        It removes what the old table had, so only CREATE OR REPLACE takes it.
        """
        if is_there := self._or_replace and self._reader.accept(f"{name} ( )"):
            empty = self.options.empty_clauses | {name}
            self.options = replace(self.options, empty_clauses=empty)
        return is_there

    def _add_constraint(self, new: AnyConstraint) -> None:
        so_far = self.options
        if not isinstance(new, PrimaryKeySpec):
            self.options = replace(so_far, constraints=(*so_far.constraints, new))
        elif so_far.primary_key:
            raise ProgrammingError(
                "A table has only one PRIMARY KEY. For several columns, write PRIMARY KEY (a, b)."
            )
        else:
            self.options = replace(so_far, primary_key=new.columns, enforced=new.is_enforced)

    def _partition_field(self) -> PartitionFieldSpec:
        """Read one item of PARTITIONED BY. As in Hive, one with a type defines a new column."""
        reader = self._reader
        if reader.sees(")") or reader.peek(1).keyword in ("(", ",", ")"):
            return clauses.partition_field(reader)
        if not self.definitions:
            reader.next()
            reader.fail("a comma or a closing bracket")
        return PartitionFieldSpec(self._read_column().name)
