"""Parses what follows the name in CREATE TABLE: the columns, the clauses, and any query."""

from __future__ import annotations

from dataclasses import replace

from skipstone.common.identifiers import Name
from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.sql.ast_statements import CreateTable, PartitionFieldSpec, TableOptions
from skipstone.sql.lexer.size_limits import check_columns
from skipstone.sql.lexer.tokenizer import TokenReader, tokenize, unescaped
from skipstone.sql.parser import clauses, hive

_UNSUPPORTED_CONSTRAINTS = {
    "UNIQUE": "UNIQUE",
    "CHECK": "CHECK",
    "FOREIGN": "FOREIGN KEY",
    "REFERENCES": "FOREIGN KEY",
    "AS": "A generated column",
}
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
        reader.text, name, or_replace, if_not_exists, ",\n".join(parser.definitions) or None,
        query, tuple(parser.aliases), with_data, parser.options,
    )  # fmt: skip


def copied_name(query: str) -> Name | None:
    """Return the table's name if the query is just `SELECT * FROM t`, `FROM t` or `TABLE t`."""
    reader = TokenReader(query)
    if not any(map(reader.accept, ("SELECT * FROM", "FROM", "TABLE"))) or reader.sees("("):
        return None
    name = reader.name()
    return name if reader.at_end else None


def column_definition(reader: TokenReader) -> str:
    """Read a column's definition up to its end, or up to PRIMARY KEY.

    The name of a constraint is dropped, and an unsupported constraint is refused.
    """
    definition = reader.until(",", ")", "PRIMARY", "CONSTRAINT", *_UNSUPPORTED_CONSTRAINTS)
    if reader.accept("CONSTRAINT"):
        reader.identifier()
        return f"{definition} {column_definition(reader)}"
    if constraint := _UNSUPPORTED_CONSTRAINTS.get(reader.peek().keyword):
        raise NotSupportedError(
            f"{constraint} is not supported. A table may have a PRIMARY KEY, and its columns "
            "NOT NULL, DEFAULT and COLLATE."
        )
    return definition


class _TableParser:
    """Collects the columns and clauses of one CREATE TABLE as they are read."""

    def __init__(self, reader: TokenReader, or_replace: bool) -> None:
        self._or_replace = or_replace
        self.definitions: list[str] = []
        self.aliases: list[str] = []
        self.options = TableOptions()
        self._reader = reader

    def read_element(self) -> None:
        """Read one item in the parentheses: a column's definition, an alias, or a primary key."""
        reader = self._reader
        if self._read_empty_clause("PRIMARY KEY"):
            return
        if reader.peek(1).keyword in (",", ")"):
            self.aliases.append(reader.identifier())
            return
        if reader.sees(","):
            reader.fail("a column")
        name, definition = reader.peek().value, column_definition(reader).strip()
        if reader.accept("PRIMARY KEY"):
            self._read_primary_key(
                (name,) if definition else reader.bracketed_list(reader.identifier)
            )
            definition += " " + column_definition(reader) if definition else ""
        if definition:
            self._define(name, definition)

    def _define(self, name: str, definition: str) -> None:
        """Add a column's definition, after splitting off Hive's COMMENT, which comes last."""
        tokens = list(tokenize(definition))
        if len(tokens) > 3 and tokens[-2].keyword == "COMMENT":
            comment = hive.string(TokenReader(definition, tokens[-1].start))
            comments = {**self.options.column_comments, name: comment}
            self.options = replace(self.options, column_comments=comments)
            definition = definition[: tokens[-2].start]
        self.definitions.append(definition)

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
        elif reader.accept("PRIMARY KEY"):
            self._read_primary_key(reader.bracketed_list(reader.identifier))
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

    def _read_primary_key(self, names: tuple[str, ...]) -> None:
        if self.options.primary_key:
            raise ProgrammingError(
                "A table has only one PRIMARY KEY. For several columns, write PRIMARY KEY (a, b)."
            )
        enforced = not self._reader.accept("NOT ENFORCED")
        self.options = replace(self.options, primary_key=names, enforced=enforced)

    def _partition_field(self) -> PartitionFieldSpec:
        """Read one item of PARTITIONED BY. As in Hive, one with a type defines a new column."""
        reader = self._reader
        if reader.sees(")") or reader.peek(1).keyword in ("(", ",", ")"):
            return clauses.partition_field(reader)
        if not self.definitions:
            reader.next()
            reader.fail("a comma or a closing bracket")
        name = reader.peek().value
        self._define(name, column_definition(reader))
        return PartitionFieldSpec(name)
