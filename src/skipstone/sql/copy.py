"""Parses COPY."""

import re
from itertools import pairwise

from skipstone.errors import NotSupportedError
from skipstone.model.definitions import Option
from skipstone.model.names import fold
from skipstone.sql import clauses
from skipstone.sql import statements as st
from skipstone.sql.quoting import identifier, identifiers
from skipstone.sql.tokens import TokenReader, tokenize

_ENDING = re.compile(r"\.(parquet|json|jsonl|ndjson)(\.gz|\.zst)?$")
_RESPELLING = frozenset({
    "null", "nullstr", "quote", "force_quote", "dateformat", "date_format", "timestampformat",
    "timestamp_format", "partition_by", "order_by",
})  # fmt: skip


def parse_copy(reader: TokenReader) -> st.Statement:
    reader.expect("COPY")
    if reader.sees("FROM DATABASE"):
        raise NotSupportedError("COPY FROM DATABASE is not supported.")
    if reader.accept("("):
        query = reader.until(")")
        reader.expect(") TO")
        return _copy_to(reader, query)
    table = reader.name()
    columns = clauses.column_names(reader)
    if reader.accept("TO"):
        query = f"SELECT {identifiers(columns) if columns else '*'} FROM {identifier(*table)}"
        return _copy_to(reader, query)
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


def _copy_to(reader: TokenReader, query: str) -> st.CopyTo:
    destination = clauses.without_query(reader.until(), "A destination")
    words = [fold(token.value) for token in tokenize(destination)]
    named = [after for word, after in pairwise(words) if word == "format"]
    ending = _ENDING.search(words[0]) if words else None
    form = named[0] if named else ending[1] if ending else "csv"
    is_respelled = form == "csv" and not _RESPELLING.isdisjoint(words)
    return st.CopyTo(reader.text, query, destination, "" if is_respelled else form)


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
