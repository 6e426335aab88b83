"""Parses COPY."""

from skipstone.errors import NotSupportedError
from skipstone.model.definitions import Option
from skipstone.model.names import fold
from skipstone.sql import clauses
from skipstone.sql import statements as st
from skipstone.sql.quoting import identifier, identifiers
from skipstone.sql.tokens import TokenReader


def parse_copy(reader: TokenReader) -> st.Statement:
    reader.expect("COPY")
    if reader.sees("FROM DATABASE"):
        raise NotSupportedError("COPY FROM DATABASE is not supported.")
    if reader.accept("("):
        query = reader.until(")")
        reader.expect(") TO")
        return st.CopyTo(reader.text, query, clauses.without_query(reader.until(), "A destination"))
    table = reader.name()
    columns = clauses.column_names(reader)
    if reader.accept("TO"):
        query = f"SELECT {identifiers(columns) if columns else '*'} FROM {identifier(*table)}"
        return st.CopyTo(reader.text, query, clauses.without_query(reader.until(), "A destination"))
    if not reader.accept("FROM"):
        reader.fail("FROM or TO")
    path = None
    if reader.accept("$"):
        reader.next()
    elif reader.peek().kind in ("string", "quoted"):
        path = reader.next().value
    elif not reader.accept("?"):
        reader.fail("a path in quotes")
    reader.accept("WITH")
    options = clauses.options(reader) if reader.sees("(") else _bare_options(reader)
    reader.finish()
    return st.CopyFrom(reader.text, table, columns, path, options)


def _bare_options(reader: TokenReader) -> dict[str, Option]:
    """PostgreSQL's older form: CSV HEADER DELIMITER ';'."""
    options: dict[str, Option] = {}
    while reader.peek().kind == "word":
        name = fold(reader.next().text)
        reader.accept("AS")
        if name == "csv":
            options["format"] = name
        else:
            options[name] = reader.next().value if reader.peek().kind == "string" else True
    return options
