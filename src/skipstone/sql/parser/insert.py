"""Parses INSERT, in DuckDB's form and in Hive's."""

from skipstone.errors import NotSupportedError
from skipstone.sql import ast_statements as st
from skipstone.sql.ast import QUERY_STARTS
from skipstone.sql.lexer.tokenizer import TokenReader
from skipstone.sql.parser import clauses, hive
from skipstone.sql.quoting import subquery


def parse_insert(reader: TokenReader, ctes: str = "") -> st.Insert:
    """Parse an INSERT. `ctes` is a WITH clause that came before it, and is moved into its query."""
    opening = reader.peek().start
    reader.expect("INSERT")
    verb = next((each for each in ("REPLACE", "IGNORE") if reader.accept(f"OR {each}")), None)
    overwrites = verb is None and reader.accept("OVERWRITE")
    if overwrites and (reader.sees("DIRECTORY") or reader.sees("LOCAL DIRECTORY")):
        raise NotSupportedError("INSERT OVERWRITE DIRECTORY is not supported. Use COPY ... TO.")
    if not reader.accept("INTO") and not overwrites:
        reader.fail("INTO")
    head = reader.text[opening : reader.peek().start]
    reader.accept("TABLE")  # as in Hive's INSERT INTO TABLE t
    name_at = reader.peek().start
    table = reader.name()
    is_hive_form = overwrites or reader.sees("PARTITION (")
    destination = hive.destination(reader, overwrites) if is_hive_form else None
    alias = reader.identifier() if reader.accept("AS") else table[-1]
    start = reader.peek().start
    by_name = clauses.by_name(reader)
    columns = clauses.column_names(reader)
    by_name = clauses.by_name(reader) or by_name
    modifiers = reader.text[start : reader.peek().start]

    head += reader.text[name_at : reader.peek().start]
    depth = 0
    while reader.peek(depth).keyword == "(":
        depth += 1
    first = reader.peek(depth).keyword
    query = None
    if reader.accept("DEFAULT VALUES"):
        head = f"{ctes}\n{head} DEFAULT VALUES"
    else:
        if first not in QUERY_STARTS:
            reader.fail("VALUES or a query")
        query = reader.until("ON CONFLICT", "RETURNING")
        if ctes:
            nested = depth or first == "WITH"
            query = f"{ctes}\n" + (f"SELECT * FROM {subquery(query)}" if nested else query)
    tail = reader.text[reader.peek().start :]
    on_conflict = st.OnConflict(verb) if verb else _on_conflict(reader)
    returning = clauses.returning(reader)
    reader.finish()
    if destination and (by_name or query is None or returning or (overwrites and on_conflict)):
        raise NotSupportedError(
            "INSERT with OVERWRITE or PARTITION takes VALUES or a query, by position, and no "
            "RETURNING. OVERWRITE takes no ON CONFLICT."
        )
    return st.Insert(
        reader.text, table, alias, modifiers, columns, by_name, query,
        has_values=first in ("VALUES", "DEFAULT"), on_conflict=on_conflict, returning=returning,
        head=head, tail=tail, destination=destination,
    )  # fmt: skip


def _on_conflict(reader: TokenReader) -> st.OnConflict | None:
    if not reader.accept("ON CONFLICT"):
        return None
    key = reader.bracketed_list(reader.identifier) if reader.sees("(") else None
    if reader.accept("DO NOTHING"):
        return st.OnConflict("IGNORE", key)
    if not reader.accept("DO UPDATE"):
        reader.fail("DO NOTHING or DO UPDATE")
    return st.OnConflict("UPDATE", key, reader.expression("RETURNING"))
