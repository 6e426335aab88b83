"""Parsers for the clauses that several statements share."""

from collections.abc import Callable
from itertools import pairwise
from typing import TypeVar

from skipstone.common.identifiers import fold_case
from skipstone.errors import NotSupportedError, ProgrammingError
from skipstone.model.schema.definitions import Option
from skipstone.model.schema.partitions import NULL_NAME, PERIODS
from skipstone.sql.ast import QUERY_STARTS
from skipstone.sql.ast_statements import PartitionFieldSpec, PartitionValues, SortColumnSpec
from skipstone.sql.lexer.tokenizer import Token, TokenReader, tokenize

T = TypeVar("T")


def column_names(reader: TokenReader) -> tuple[str, ...] | None:
    """Read `(name, ...)` if that comes next, and not a query in parentheses."""
    if not reader.sees("(") or reader.peek(1).keyword in QUERY_STARTS:
        # VALUES is not a reserved word, so it may also name a column.
        names_a_column = reader.sees("( VALUES") and reader.peek(2).keyword in (",", ")")
        if not names_a_column:
            return None
    return reader.bracketed_list(reader.identifier)


def by_name(reader: TokenReader) -> bool:
    """Read an optional BY POSITION or BY NAME, and return whether it was BY NAME."""
    reader.accept("BY POSITION")
    return reader.accept("BY NAME")


def returning(reader: TokenReader) -> str | None:
    """Read an optional RETURNING clause, and return its select list."""
    return without_query(reader.expression(), "RETURNING") if reader.accept("RETURNING") else None


def without_query(text: str, clause: str) -> str:
    """Return the text, or raise NotSupportedError if it has a subquery.

    This guards text that goes to DuckDB without being planned. A query in it would read the empty
    stand-ins that DuckDB has for the lake's tables. `clause` names the text in the error.
    """
    keywords = [token.keyword for token in tokenize(text)]
    if any(a == "(" != b and b in QUERY_STARTS for a, b in pairwise(keywords)):
        raise NotSupportedError(f"{clause} cannot hold a query. Use columns and constants.")
    return text


def sort_column(reader: TokenReader) -> SortColumnSpec:
    """Read one item of CLUSTER BY, which must be a column."""
    if reader.sees("(") or reader.peek(1).keyword in ("(", ".", "+", "-", "*", "/", "|", ":"):
        raise NotSupportedError("CLUSTER BY takes columns. An index can be on an expression.")
    return SortColumnSpec(reader.identifier(), _descends(reader))


def index_key(reader: TokenReader) -> SortColumnSpec:
    """Read one key of an index, which is a column or an expression."""
    if reader.peek(1).keyword in (",", ")", "ASC", "DESC") or reader.sees(")"):
        return SortColumnSpec(reader.identifier(), _descends(reader))
    expression = without_query(reader.expression(",", ")", "ASC", "DESC"), "A key")
    return SortColumnSpec(expression, _descends(reader), is_expression=True)


def _descends(reader: TokenReader) -> bool:
    return not reader.accept("ASC") and reader.accept("DESC")


def sort_columns(reader: TokenReader) -> tuple[SortColumnSpec, ...]:
    return reader.bracketed_list(lambda: sort_column(reader))


def partition_field(reader: TokenReader) -> PartitionFieldSpec:
    """Read `column`, or a period of one, such as `month(column)` or `months(column)`."""
    name = reader.identifier()
    if not reader.accept("("):
        return PartitionFieldSpec(name)
    if (period := fold_case(name).removesuffix("s")) not in PERIODS:
        raise NotSupportedError(
            f"A partition is by a column, or by {'(), '.join(PERIODS)}() of one; not by {name}()."
        )
    column = reader.identifier()
    reader.expect(")")
    return PartitionFieldSpec(column, period)


def partition(reader: TokenReader) -> PartitionValues:
    """Read `PARTITION (field = literal, ...)`, if that comes next."""
    return partition_values(reader) if reader.accept("PARTITION") else ()


def partition_values(reader: TokenReader) -> PartitionValues:
    """Read `(field = literal, ...)`."""
    return reader.bracketed_list(lambda: (partition_field(reader), partition_value(reader)))


def partition_value(reader: TokenReader) -> str | None:
    """Read `= literal`, and return the value as text, or None for NULL."""
    reader.expect("=")
    if reader.accept("NULL"):
        return None
    if reader.peek().kind == "word" and reader.peek(1).kind == "string":
        reader.next()  # a type's name, as in DATE '2012-08-10'
    sign, token = "-" * reader.accept("-"), reader.peek()
    if not (is_text(token) or token.kind == "number" or token.keyword in ("TRUE", "FALSE")):
        reader.fail("a literal")
    value = sign + reader.next().value
    return None if value == NULL_NAME else value


def is_text(token: Token) -> bool:
    """Whether the token is a string, in a place where no name can stand.

    Since no identifier is allowed there, double quotes also make a string, as in Hive.
    """
    return token.kind == "string" or token.text.startswith('"')


def options(reader: TokenReader) -> dict[str, Option]:
    """Read `(name = value, ...)`. The `=` is optional, and a name alone means true."""
    return named_values(reader, option_value)


def named_values(reader: TokenReader, read: Callable[[TokenReader], T]) -> dict[str, T | bool]:
    """Like `options`, with a function that reads a value."""

    def option() -> tuple[str, T | bool]:
        name = fold_case(".".join(reader.name()))
        if reader.sees(",") or reader.sees(")"):
            return name, True
        reader.accept("=")
        return name, read(reader)

    found: dict[str, T | bool] = {}
    for name, value in reader.bracketed_list(option):
        if name in found:
            raise ProgrammingError(f'The option "{name}" is given twice.')
        found[name] = value
    return found


def option_value(reader: TokenReader) -> Option:
    sign = -1 if reader.accept("-") else 1
    token = reader.peek()
    if token.kind == "number":
        digits = reader.next().text.replace("_", "")
        return sign * (int(digits) if digits.isdigit() else float(digits))
    if sign < 0 or token.kind not in ("word", "quoted", "string"):
        reader.fail("a value")
    reader.next()
    return token.keyword == "TRUE" if token.keyword in ("TRUE", "FALSE") else token.value
