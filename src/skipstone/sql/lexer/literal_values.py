"""Recognises the VALUES of a small INSERT, which need not be staged in DuckDB."""

from __future__ import annotations

import re
from collections.abc import Sequence
from decimal import Decimal

from skipstone.sql.lexer.tokenizer import TokenReader

PARAMETER = object()

_MAX_LENGTH = 16 << 10
_NUMBER = r"-?[0-9]{1,18}(?:\.[0-9]{1,18})?"
_VALUE = rf"'(?:[^']|'')*+'|{_NUMBER}|\?|null|true|false"
_ROW = rf"\(\s*(?:{_VALUE})\s*(?:,\s*(?:{_VALUE})\s*)*+\)"
_FLAGS = re.IGNORECASE | re.ASCII
_LIST = re.compile(rf"values\s*{_ROW}\s*(?:,\s*{_ROW}\s*)*+", _FLAGS)
_ROWS, _VALUES = re.compile(_ROW, _FLAGS), re.compile(_VALUE, _FLAGS)
_WORDS = {"?": PARAMETER, "null": None, "true": True, "false": False}


def plain_values(query: str) -> list[list[object]] | None:
    """The rows, if they hold nothing but plain literals and `?`."""
    if len(query) > _MAX_LENGTH or not _LIST.fullmatch(query):
        return None
    return [list(map(_value, _VALUES.findall(row))) for row in _ROWS.findall(query)]


def _value(text: str) -> object:
    if text[0] == "'":
        return text[1:-1].replace("''", "'")
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    return Decimal(text) if "." in text else int(text)


def with_more_values(query: str, values: Sequence[str]) -> str | None:
    """VALUES with these after those of each row. None for any other query."""
    reader, pieces, at = TokenReader(query), [], 0
    if reader.sees("WITH"):
        reader.until("VALUES", "SELECT", "FROM")
    is_listing = reader.accept("VALUES")
    while is_listing and reader.accept("("):
        row = reader.peek().start + len(reader.until(")"))
        pieces += [query[at:row].rstrip(","), *(f", {value}" for value in values)]
        at = reader.next().start
        reader.accept(",")
    return "".join([*pieces, query[at:]]) if is_listing and reader.at_end else None


def is_one_row(query: str) -> bool:
    """Whether it is VALUES with one row and no DEFAULT, which INSERT takes as any other query."""
    reader = TokenReader(query)
    if len(query) > _MAX_LENGTH or not reader.accept("VALUES ("):
        return False
    reader.until(")", "DEFAULT")
    return reader.accept(")") and reader.at_end
