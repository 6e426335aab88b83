"""Reads and edits the VALUES list of an INSERT.

A short list of plain literals is read straight into Python values, so DuckDB need not evaluate it.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from decimal import Decimal

from skipstone.sql.lexer.tokenizer import TokenReader

PARAMETER = object()
"""Stands for a `?` in the rows that `literal_rows` returns."""

_MAX_LENGTH = 16 << 10
_NUMBER = r"-?[0-9]{1,18}(?:\.[0-9]{1,18})?"
_VALUE = rf"'(?:[^']|'')*+'|{_NUMBER}|\?|null|true|false"
_ROW = rf"\(\s*(?:{_VALUE})\s*(?:,\s*(?:{_VALUE})\s*)*+\)"
_FLAGS = re.IGNORECASE | re.ASCII
_LIST = re.compile(rf"values\s*{_ROW}\s*(?:,\s*{_ROW}\s*)*+", _FLAGS)
_ROWS, _VALUES = re.compile(_ROW, _FLAGS), re.compile(_VALUE, _FLAGS)
_WORDS = {"?": PARAMETER, "null": None, "true": True, "false": False}


def literal_rows(query: str) -> list[list[object]] | None:
    """Return the rows of a VALUES list as Python values.

    Return None unless the query is short, and holds nothing but strings, simple numbers, booleans,
    NULL and `?`.
    """
    if len(query) > _MAX_LENGTH or not _LIST.fullmatch(query):
        return None
    return [list(map(_value, _VALUES.findall(row_end))) for row_end in _ROWS.findall(query)]


def _value(text: str) -> object:
    if text[0] == "'":
        return text[1:-1].replace("''", "'")
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    return Decimal(text) if "." in text else int(text)


def with_more_values(query: str, values: Sequence[str]) -> str | None:
    """Return a VALUES query with these expressions added to each row; None for another query."""
    reader, parts, at = TokenReader(query), [], 0
    if reader.sees("WITH"):
        reader.until("VALUES", "SELECT", "FROM")
    is_listing = reader.accept("VALUES")
    while is_listing and reader.accept("("):
        row_end = reader.peek().start + len(reader.until(")"))
        parts += [query[at:row_end].rstrip(","), *(f", {value}" for value in values)]
        at = reader.next().start
        reader.accept(",")
    return "".join([*parts, query[at:]]) if is_listing and reader.at_end else None


def is_one_row(query: str) -> bool:
    """Whether the query is a short VALUES list of one row, with no DEFAULT.

    INSERT treats such a list as it does any other query.
    """
    reader = TokenReader(query)
    if len(query) > _MAX_LENGTH or not reader.accept("VALUES ("):
        return False
    reader.until(")", "DEFAULT")
    return reader.accept(")") and reader.at_end
