"""Parses INSERT."""

from skipstone.sql import clauses
from skipstone.sql import statements as st
from skipstone.sql.quoting import subquery
from skipstone.sql.tokens import TokenReader


def parse_insert(reader: TokenReader, ctes: str = "") -> st.Insert:
    reader.expect("INSERT")
    on_conflict = reader.accept("OR REPLACE") or reader.accept("OR IGNORE")
    reader.expect("INTO")
    table = reader.name()
    alias = reader.identifier() if reader.accept("AS") else table[-1]
    start = reader.peek().start
    by_name = clauses.by_name(reader)
    columns = clauses.column_names(reader)
    by_name = clauses.by_name(reader) or by_name
    modifiers = reader.text[start : reader.peek().start]

    depth = 0
    while reader.peek(depth).keyword == "(":
        depth += 1
    first = reader.peek(depth).keyword
    query = None
    if not reader.accept("DEFAULT VALUES"):
        if first not in clauses.QUERY_STARTS:
            reader.fail("VALUES or a query")
        query = reader.until("ON CONFLICT", "RETURNING")
        if ctes:
            nested = depth or first == "WITH"
            query = f"{ctes}\n" + (f"SELECT * FROM {subquery(query)}" if nested else query)
    on_conflict = bool(reader.until("RETURNING")) or on_conflict
    return st.Insert(
        reader.text, table, alias, modifiers, columns, by_name, query,
        has_values=first in ("VALUES", "DEFAULT"), on_conflict=on_conflict,
        returning=clauses.returning(reader),
    )  # fmt: skip
