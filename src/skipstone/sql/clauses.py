"""Clauses that several statements share."""

from itertools import pairwise

from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.model.definitions import Option
from skipstone.model.names import fold
from skipstone.sql.statements import KeyName
from skipstone.sql.tokens import TokenReader, tokenize

QUERY_STARTS = frozenset({
    "(", "SELECT", "FROM", "WITH", "VALUES", "TABLE", "PIVOT", "PIVOT_WIDER", "UNPIVOT",
    "PIVOT_LONGER", "DESCRIBE", "DESC", "SUMMARIZE", "SHOW",
})  # fmt: skip


def column_names(reader: TokenReader) -> tuple[str, ...] | None:
    """A list of names in parentheses, if one comes next."""
    if not reader.sees("(") or reader.peek(1).keyword in QUERY_STARTS:
        # VALUES is no reserved word, so it may also name a column.
        names_a_column = reader.sees("( VALUES") and reader.peek(2).keyword in (",", ")")
        if not names_a_column:
            return None
    return reader.each(reader.identifier)


def by_name(reader: TokenReader) -> bool:
    reader.accept("BY POSITION")
    return reader.accept("BY NAME")


def returning(reader: TokenReader) -> str | None:
    return without_query(reader.expression(), "RETURNING") if reader.accept("RETURNING") else None


def without_query(text: str, place: str) -> str:
    """For text that goes to DuckDB unplanned, where a query would see no rows."""
    keywords = [token.keyword for token in tokenize(text)]
    if any(a == "(" != b and b in QUERY_STARTS for a, b in pairwise(keywords)):
        raise NotSupportedError(f"{place} cannot hold a query.")
    return text


def sort_key(reader: TokenReader) -> KeyName:
    if reader.sees("(") or reader.peek(1).keyword in ("(", ".", "+", "-", "*", "/", "|", ":"):
        raise NotSupportedError("A key must be a column, not an expression.")
    column = reader.identifier()
    descending = reader.accept("DESC")
    if not descending:
        reader.accept("ASC")
    return KeyName(column, descending)


def options(reader: TokenReader) -> dict[str, Option]:
    """`(name = value, ...)`. The sign is optional, and a name alone means true."""

    def option() -> tuple[str, Option]:
        name = fold(reader.identifier())
        if reader.sees(",") or reader.sees(")"):
            return name, True
        reader.accept("=")
        return name, _value(reader)

    found: dict[str, Option] = {}
    for name, value in reader.each(option):
        if name in found:
            raise ProgrammingError(f'The option "{name}" is given twice.')
        found[name] = value
    return found


def _value(reader: TokenReader) -> Option:
    sign = -1 if reader.accept("-") else 1
    token = reader.peek()
    if token.kind == "number":
        digits = reader.next().text.replace("_", "")
        return sign * (int(digits) if digits.isdigit() else float(digits))
    if sign < 0 or token.kind not in ("word", "quoted", "string"):
        reader.fail("a value")
    reader.next()
    return token.keyword == "TRUE" if token.keyword in ("TRUE", "FALSE") else token.value
