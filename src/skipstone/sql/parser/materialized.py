"""Parses the statements of materialized views."""

from skipstone.common.identifiers import Name
from skipstone.sql.ast_statements import CreateMaterializedView, KeyName, RefreshView
from skipstone.sql.lexer.tokenizer import TokenReader
from skipstone.sql.parser import clauses


def parse_materialized_view(
    reader: TokenReader, name: Name, or_replace: bool, if_not_exists: bool
) -> CreateMaterializedView:
    aliases = clauses.column_names(reader) or ()
    keys: tuple[KeyName, ...] = ()
    if reader.accept("CLUSTER BY"):
        keys = clauses.sort_keys(reader) if reader.sees("(") else (clauses.sort_key(reader),)
    reader.expect("AS")
    reader.rest()
    query = reader.until("WITH NO DATA", "WITH DATA", "CLUSTER BY")
    if reader.sees("CLUSTER BY"):
        reader.fail("CLUSTER BY before AS")
    with_data = not reader.accept("WITH NO DATA")
    reader.accept("WITH DATA")
    reader.finish()
    return CreateMaterializedView(
        reader.text, name, or_replace, if_not_exists, aliases, query, keys, with_data
    )


def parse_refresh(reader: TokenReader) -> RefreshView:
    reader.expect("REFRESH MATERIALIZED VIEW")
    if reader.peek(1).kind != "end":
        reader.accept("CONCURRENTLY")  # no refresh blocks a reader
    name, in_full = reader.name(), reader.accept("FULL")
    reader.finish()
    return RefreshView(reader.text, name, in_full)
