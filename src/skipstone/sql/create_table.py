"""Parses what follows the name in CREATE TABLE."""

from __future__ import annotations

from dataclasses import replace

from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.model.names import Name
from skipstone.sql import clauses
from skipstone.sql.limits import check_columns
from skipstone.sql.statements import Arrangement, CreateTable, FieldName
from skipstone.sql.tokens import TokenReader

_UNKEPT_CONSTRAINTS = {
    "UNIQUE": "UNIQUE",
    "CHECK": "CHECK",
    "FOREIGN": "FOREIGN KEY",
    "REFERENCES": "FOREIGN KEY",
    "AS": "A generated column",
}


def parse_table(
    reader: TokenReader, name: Name, or_replace: bool, if_not_exists: bool
) -> CreateTable:
    parts = _Parts(reader)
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
    def __init__(self, reader: TokenReader) -> None:
        self.definitions: list[str] = []
        self.aliases: list[str] = []
        self.arrangement = Arrangement()
        self._reader = reader

    def read_element(self) -> None:
        reader = self._reader
        if reader.peek(1).keyword in (",", ")"):
            self.aliases.append(reader.identifier())
            return
        name, definition = reader.peek().value, column_definition(reader).strip()
        if reader.accept("PRIMARY KEY"):
            self._read_key((name,) if definition else reader.each(reader.identifier))
            definition += " " + column_definition(reader) if definition else ""
        if definition:
            self.definitions.append(definition)

    def read_clause(self) -> bool:
        reader, known = self._reader, self.arrangement
        if reader.accept("CLUSTER BY"):
            keys = clauses.sort_keys(reader) if reader.sees("(") else (clauses.sort_key(reader),)
            self.arrangement = replace(known, cluster_by=keys)
        elif reader.accept("WITH") or reader.accept("TBLPROPERTIES"):
            properties = {**known.properties, **clauses.options(reader)}
            self.arrangement = replace(known, properties=properties)
        elif not known.partition_by and reader.accept("PARTITIONED BY"):
            self.arrangement = replace(known, partition_by=reader.each(self._partition_field))
        elif reader.accept("PRIMARY KEY"):
            self._read_key(reader.each(reader.identifier))
        elif reader.sees("ROW FORMAT"):
            raise NotSupportedError("ROW FORMAT is not supported in CREATE TABLE.")
        else:
            return False
        return True

    def _read_key(self, names: tuple[str, ...]) -> None:
        if self.arrangement.key:
            raise ProgrammingError(
                "A table has only one PRIMARY KEY. For several columns, write PRIMARY KEY (a, b)."
            )
        enforced = not self._reader.accept("NOT ENFORCED")
        self.arrangement = replace(self.arrangement, key=names, enforced=enforced)

    def _partition_field(self) -> FieldName:
        """As in Hive, one with a type is a new column."""
        reader = self._reader
        if reader.sees(")") or reader.peek(1).keyword in ("(", ",", ")"):
            return clauses.partition_field(reader)
        if not self.definitions:
            reader.next()
            reader.fail("a comma or a closing bracket")
        name = reader.peek().value
        self.definitions.append(column_definition(reader))
        return FieldName(name)
