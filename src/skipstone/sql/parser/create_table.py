"""Parses what follows the name in CREATE TABLE."""

from __future__ import annotations

from dataclasses import replace

from skipstone.common.identifiers import Name
from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.sql.ast_statements import CreateTable, PartitionFieldSpec, TableOptions
from skipstone.sql.lexer.size_limits import check_columns
from skipstone.sql.lexer.tokenizer import TokenReader, tokenize, unescaped
from skipstone.sql.parser import clauses, hive

_UNKEPT_CONSTRAINTS = {
    "UNIQUE": "UNIQUE",
    "CHECK": "CHECK",
    "FOREIGN": "FOREIGN KEY",
    "REFERENCES": "FOREIGN KEY",
    "AS": "A generated column",
}
_UNKEPT_CLAUSES = {
    "CLUSTERED BY": "A table has no buckets. CLUSTER BY (column) orders its rows.",
    "SKEWED BY": "Leave the clause out.",
    "LOCATION": "A table's files are in its lake. LOAD DATA copies rows there.",
}


def parse_table(
    reader: TokenReader, name: Name, or_replace: bool, if_not_exists: bool
) -> CreateTable:
    parts = _Parts(reader, or_replace)
    if reader.sees("("):
        reader.each(parts.read_element)
    while parts.read_clause():
        pass
    check_columns(len(parts.definitions))
    if parts.definitions and parts.aliases:
        raise ProgrammingError(f'Column "{parts.aliases[0]}" needs a type.')
    query, with_data = None, True
    if not parts.definitions:
        if not reader.accept("AS"):
            reader.fail("columns with their types, or AS and a query")
        reader.rest()
        query = reader.until("WITH NO DATA", "WITH DATA")
        with_data = not reader.accept("WITH NO DATA")
        reader.accept("WITH DATA")
    reader.finish()
    return CreateTable(
        reader.text, name, or_replace, if_not_exists, ",\n".join(parts.definitions) or None,
        query, tuple(parts.aliases), with_data, parts.arrangement,
    )  # fmt: skip


def copied_name(query: str) -> Name | None:
    """The name, if the query is just `FROM name` in any of its spellings."""
    reader = TokenReader(query)
    if not any(map(reader.accept, ("SELECT * FROM", "FROM", "TABLE"))) or reader.sees("("):
        return None
    name = reader.name()
    return name if reader.at_end else None


def column_definition(reader: TokenReader) -> str:
    """Up to its end, or to PRIMARY KEY."""
    definition = reader.until(",", ")", "PRIMARY", "CONSTRAINT", *_UNKEPT_CONSTRAINTS)
    if reader.accept("CONSTRAINT"):
        reader.identifier()
        return f"{definition} {column_definition(reader)}"
    if constraint := _UNKEPT_CONSTRAINTS.get(reader.peek().keyword):
        raise NotSupportedError(
            f"{constraint} is not supported. A table may have a PRIMARY KEY, and its columns "
            "NOT NULL, DEFAULT and COLLATE."
        )
    return definition


class _Parts:
    def __init__(self, reader: TokenReader, or_replace: bool) -> None:
        self._or_replace = or_replace
        self.definitions: list[str] = []
        self.aliases: list[str] = []
        self.arrangement = TableOptions()
        self._reader = reader

    def read_element(self) -> None:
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
            self._read_key((name,) if definition else reader.each(reader.identifier))
            definition += " " + column_definition(reader) if definition else ""
        if definition:
            self._define(name, definition)

    def _define(self, name: str, definition: str) -> None:
        """Hive's COMMENT comes last."""
        tokens = list(tokenize(definition))
        if len(tokens) > 3 and tokens[-2].keyword == "COMMENT":
            comment = hive.string(TokenReader(definition, tokens[-1].start))
            comments = {**self.arrangement.column_comments, name: comment}
            self.arrangement = replace(self.arrangement, column_comments=comments)
            definition = definition[: tokens[-2].start]
        self.definitions.append(definition)

    def read_clause(self) -> bool:
        reader, known = self._reader, self.arrangement
        if any(map(self._read_empty_clause, ("PRIMARY KEY", "PARTITIONED BY", "CLUSTER BY"))):
            pass
        elif reader.accept("CLUSTER BY"):
            keys = clauses.sort_keys(reader) if reader.sees("(") else (clauses.sort_key(reader),)
            self.arrangement = replace(known, cluster_by=keys)
        elif reader.accept("WITH") or reader.accept("TBLPROPERTIES"):
            properties = {**known.properties, **clauses.options(reader)}
            names = {hive.NULL_TEXT, hive.HEADER_LINES} & properties.keys()
            text_format = {
                **known.text_format,
                **{n: unescaped(str(properties.pop(n))) for n in names},
            }
            self.arrangement = replace(known, properties=properties, text_format=text_format)
        elif not known.partition_by and reader.accept("PARTITIONED BY"):
            fields = reader.each(self._partition_field)
            self.arrangement = replace(self.arrangement, partition_by=fields)
        elif reader.accept("PRIMARY KEY"):
            self._read_key(reader.each(reader.identifier))
        elif known.comment is None and reader.accept("COMMENT"):
            self.arrangement = replace(known, comment=hive.string(reader))
        elif (storage := hive.storage_clause(reader)) is not None:
            self.arrangement = replace(known, text_format={**known.text_format, **storage})
        elif phrase := next(filter(reader.sees, _UNKEPT_CLAUSES), None):
            raise NotSupportedError(f"{phrase} is not supported. {_UNKEPT_CLAUSES[phrase]}")
        else:
            return False
        return True

    def _read_empty_clause(self, name: str) -> bool:
        """Only a table that is replaced has something to give up."""
        if is_there := self._or_replace and self._reader.accept(f"{name} ( )"):
            empty = self.arrangement.empty_clauses | {name}
            self.arrangement = replace(self.arrangement, empty_clauses=empty)
        return is_there

    def _read_key(self, names: tuple[str, ...]) -> None:
        if self.arrangement.key:
            raise ProgrammingError(
                "A table has only one PRIMARY KEY. For several columns, write PRIMARY KEY (a, b)."
            )
        enforced = not self._reader.accept("NOT ENFORCED")
        self.arrangement = replace(self.arrangement, key=names, enforced=enforced)

    def _partition_field(self) -> PartitionFieldSpec:
        """As in Hive, one with a type is a new column."""
        reader = self._reader
        if reader.sees(")") or reader.peek(1).keyword in ("(", ",", ")"):
            return clauses.partition_field(reader)
        if not self.definitions:
            reader.next()
            reader.fail("a comma or a closing bracket")
        name = reader.peek().value
        self._define(name, column_definition(reader))
        return PartitionFieldSpec(name)
