"""Parses CREATE statements."""

from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.model.definitions import Option
from skipstone.model.names import TEMP, Name, fold
from skipstone.sql import clauses
from skipstone.sql.history import at_clause
from skipstone.sql.limits import check_columns
from skipstone.sql.statements import (
    CloneTable,
    CreateIndex,
    CreatePrivate,
    CreateSchema,
    CreateTable,
    CreateView,
    KeyName,
    Statement,
)
from skipstone.sql.tokens import TokenReader

_UNKEPT_CONSTRAINTS = {
    "PRIMARY": "PRIMARY KEY",
    "UNIQUE": "UNIQUE",
    "CHECK": "CHECK",
    "FOREIGN": "FOREIGN KEY",
    "REFERENCES": "FOREIGN KEY",
    "AS": "A generated column",
}


def parse_create(reader: TokenReader) -> Statement:
    reader.expect("CREATE")
    or_replace = reader.accept("OR REPLACE")
    temporary = any(map(reader.accept, ("TEMP", "TEMPORARY", "LOCAL TEMP", "LOCAL TEMPORARY")))
    if reader.accept("INDEX"):
        return _index(reader, or_replace)
    if reader.sees("UNIQUE INDEX"):
        raise NotSupportedError("An index cannot enforce uniqueness. Leave out UNIQUE.")
    if reader.accept("MACRO") or reader.accept("FUNCTION"):
        if not temporary:
            raise NotSupportedError("The lake does not keep macros. Use CREATE TEMP MACRO.")
        reader.accept("IF NOT EXISTS")
        return CreatePrivate(reader.text, reader.name(), is_macro=True)
    if reader.peek().kind != "word":
        reader.fail("TABLE, VIEW, INDEX or SCHEMA")
    kind = reader.next().keyword
    if kind not in ("TABLE", "VIEW", "SCHEMA"):
        raise NotSupportedError(
            f"CREATE {kind} is not supported. A lake holds tables, views, indexes and schemas."
        )
    if_not_exists = reader.accept("IF NOT EXISTS")
    if or_replace and if_not_exists:
        raise ProgrammingError("OR REPLACE and IF NOT EXISTS contradict each other. Use one.")
    name = reader.name()
    if kind == "SCHEMA":
        reader.finish()
        return CreateSchema(reader.text, name, or_replace, if_not_exists)
    temporary = temporary or (len(name) > 1 and fold(name[0]) == TEMP)
    if kind == "VIEW":
        aliases = clauses.column_names(reader) or ()
        reader.expect("AS")
        query = reader.rest()
        return CreateView(reader.text, name, or_replace, if_not_exists, aliases, query, temporary)
    if temporary:
        return _temporary_table(reader, name)
    if reader.accept("CLONE"):
        source, moment = reader.name(), at_clause(reader)
        reader.finish()
        return CloneTable(reader.text, name, or_replace, if_not_exists, source, moment)
    return _table(reader, name, or_replace, if_not_exists)


def _temporary_table(reader: TokenReader, name: Name) -> CreatePrivate:
    if reader.sees("CLONE"):
        raise NotSupportedError("A clone cannot be temporary.")
    reader.until("AS")
    return CreatePrivate(reader.text, name, reader.rest() if reader.accept("AS") else None)


def _table(reader: TokenReader, name: Name, or_replace: bool, if_not_exists: bool) -> CreateTable:
    columns, query = None, None
    aliases: tuple[str, ...] = ()
    if reader.sees("(") and reader.peek(2).keyword in (",", ")"):
        aliases = reader.each(reader.identifier)
    elif reader.sees("("):
        definitions = reader.each(lambda: column_definition(reader))
        check_columns(len(definitions))
        columns = ",\n".join(definitions)

    cluster_by: tuple[KeyName, ...] = ()
    properties: dict[str, Option] = {}
    while True:
        if reader.accept("CLUSTER BY"):
            listed = reader.sees("(")
            cluster_by = _keys(reader) if listed else (clauses.sort_key(reader),)
        elif reader.accept("WITH") or reader.accept("TBLPROPERTIES"):
            properties |= clauses.options(reader)
        elif reader.sees("ROW FORMAT"):
            raise NotSupportedError("ROW FORMAT is not supported in CREATE TABLE.")
        elif reader.sees("PARTITIONED BY"):
            raise NotSupportedError("PARTITIONED BY is not supported. Use CLUSTER BY.")
        else:
            break

    with_data = True
    if columns is None:
        if not reader.accept("AS"):
            reader.fail("columns with their types, or AS and a query")
        reader.rest()
        query = reader.until("WITH NO DATA", "WITH DATA")
        with_data = not reader.accept("WITH NO DATA")
        reader.accept("WITH DATA")
    reader.finish()
    return CreateTable(
        reader.text, name, or_replace, if_not_exists,
        columns, query, aliases, with_data, cluster_by, properties,
    )  # fmt: skip


def column_definition(reader: TokenReader) -> str:
    definition = reader.until(",", ")", *_UNKEPT_CONSTRAINTS)
    if constraint := _UNKEPT_CONSTRAINTS.get(reader.peek().keyword):
        raise NotSupportedError(
            f"{constraint} is not supported. Columns may have NOT NULL, DEFAULT and COLLATE."
        )
    return definition


def _keys(reader: TokenReader) -> tuple[KeyName, ...]:
    return reader.each(lambda: clauses.sort_key(reader))


def _index(reader: TokenReader, or_replace: bool) -> CreateIndex:
    if_not_exists = reader.accept("IF NOT EXISTS")
    if reader.sees("ON"):
        reader.fail("the index's name")
    name = (reader.identifier(),)
    reader.expect("ON")
    if reader.sees("TABLE"):
        raise NotSupportedError("Hive's form is not supported. Use CREATE INDEX i ON t (column).")
    table = reader.name()
    kind = fold(reader.identifier()) if reader.accept("USING") else "sorted"
    keys = _keys(reader)
    include = reader.each(reader.identifier) if reader.accept("INCLUDE") else None
    options = clauses.options(reader) if reader.accept("WITH") else {}
    reader.finish()
    return CreateIndex(
        reader.text, name, or_replace, if_not_exists, table, kind, keys, include, options
    )
