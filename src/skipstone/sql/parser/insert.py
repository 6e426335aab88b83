"""Parses INSERT, in DuckDB's form and in Hive's."""

from skipstone.common.identifiers import fold_case
from skipstone.errors import NotSupportedError
from skipstone.sql import ast_statements as st
from skipstone.sql.ast import QUERY_STARTS
from skipstone.sql.lexer.name_scan import scan_names
from skipstone.sql.lexer.tokenizer import TokenReader
from skipstone.sql.parser import clauses, hive
from skipstone.sql.quoting import subquery

_STARTS = ("INSERT INTO", "INSERT OVERWRITE")


def parse_insert(reader: TokenReader, ctes: str = "") -> st.Insert | st.InsertDirectory:
    """Parse an INSERT. `ctes` is a WITH clause that came before it, and is moved into its query."""
    opening = reader.peek().start
    reader.expect("INSERT")
    verb = next((each for each in ("REPLACE", "IGNORE") if reader.accept(f"OR {each}")), None)
    overwrites = verb is None and reader.accept("OVERWRITE")
    if overwrites and (reader.accept("DIRECTORY") or reader.accept("LOCAL DIRECTORY")):
        return _insert_directory(reader, ctes)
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


def _insert_directory(reader: TokenReader, ctes: str) -> st.InsertDirectory:
    path, text_format = hive.local_path(hive.string(reader)), dict[str, str]()
    while (storage := hive.storage_clause(reader)) is not None:
        text_format |= storage
    return st.InsertDirectory(reader.text, path, text_format, f"{ctes}\n{reader.rest()}")


def parse_from(reader: TokenReader) -> st.Statement:
    """Parse a statement that starts with FROM: a query, or Hive's inserts from one source."""
    source, inserts = reader.until(*_STARTS), list[st.Insert | st.InsertDirectory]()
    while not reader.at_end:
        head = f"{reader.next().text} {reader.until('SELECT')}"
        inserts.append(
            parse_insert(TokenReader(f"{head}\n{source}\n{reader.expression(*_STARTS)}"))
        )
    for at, each in enumerate(inserts, 1):
        later = " ".join(other.query or "" for other in inserts[at:])
        if isinstance(each, st.Insert) and fold_case(each.table[-1]) in scan_names(later).names:
            raise NotSupportedError(f'Put the INSERT into "{each.table[-1]}" last: others read it.')
    return st.MultiInsert(reader.text, tuple(inserts)) if inserts else st.Query(reader.text)


def _on_conflict(reader: TokenReader) -> st.OnConflict | None:
    if not reader.accept("ON CONFLICT"):
        return None
    key = reader.bracketed_list(reader.identifier) if reader.sees("(") else None
    if reader.accept("DO NOTHING"):
        return st.OnConflict("IGNORE", key)
    if not reader.accept("DO UPDATE"):
        reader.fail("DO NOTHING or DO UPDATE")
    return st.OnConflict("UPDATE", key, reader.expression("RETURNING"))
