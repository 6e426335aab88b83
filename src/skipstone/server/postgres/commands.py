"""The statements that only PostgreSQL's clients send, with their parsers.

They are about the connection, and not about the lake: its parameters, its cursors, and COPY through
it. Any other statement is parsed as Skipstone's.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from skipstone.common.identifiers import Name, fold_case
from skipstone.errors import NotSupportedError
from skipstone.server.postgres import settings
from skipstone.server.postgres.copy_format import CopyFormat, parse_copy_format
from skipstone.server.postgres.rewrites import with_duckdb_literals
from skipstone.sql.ast import Query, Statement
from skipstone.sql.lexer.tokenizer import TokenReader
from skipstone.sql.parser import clauses
from skipstone.sql.parser.parser import split_with_offsets, transaction_modes
from skipstone.sql.parser.script import parse_script
from skipstone.sql.quoting import identifier, identifiers


@dataclass(frozen=True)
class SetParameter(Statement):
    """`SET name TO value`, or with None `RESET name`. With no name, `RESET ALL`."""

    name: str
    value: str | None


@dataclass(frozen=True)
class ShowParameter(Statement):
    """`SHOW name`"""

    name: str


@dataclass(frozen=True)
class SetTransaction(Statement):
    """`SET TRANSACTION modes`. `read_only` is None if the modes do not say."""

    read_only: bool | None


@dataclass(frozen=True)
class Discard(Statement):
    """`DISCARD ALL`"""


@dataclass(frozen=True)
class Unlisten(Statement):
    """`UNLISTEN *`, which pools send. It does nothing, since nobody can listen."""


@dataclass(frozen=True)
class DeclareCursor(Statement):
    """`DECLARE name [BINARY] [NO SCROLL] CURSOR [WITH | WITHOUT HOLD] FOR query`"""

    takes_parameters = True

    name: str
    query: Statement
    is_binary: bool
    is_held: bool


@dataclass(frozen=True)
class Fetch(Statement):
    """`FETCH [FORWARD] [count | ALL] [FROM] name`. With ALL, `count` is None."""

    name: str
    count: int | None


@dataclass(frozen=True)
class CloseCursor(Statement):
    """`CLOSE name`, or with None `CLOSE ALL`."""

    name: str | None


@dataclass(frozen=True)
class CopyIn(Statement):
    """`COPY table [(columns)] FROM STDIN [options]`"""

    table: Name
    columns: tuple[str, ...] | None
    format: CopyFormat


@dataclass(frozen=True)
class CopyOut(Statement):
    """`COPY {table [(columns)] | (query)} TO STDOUT [options]`"""

    query: Statement
    format: CopyFormat


def parse_commands(text: str) -> list[Statement]:
    """Return all statements of a script, so that a syntax error is raised before any runs."""
    statements = []
    for each, _ in split_with_offsets(with_duckdb_literals(text)):
        reader = TokenReader(each)
        parse = _PARSERS.get(reader.next().keyword)
        statements += [found] if parse and (found := parse(reader)) else parse_script(each)
    return statements


def _set(reader: TokenReader) -> Statement | None:
    if reader.accept("SESSION CHARACTERISTICS AS TRANSACTION"):
        if (read_only := transaction_modes(reader)) is None:
            return SetTransaction(reader.text, None)
        return SetParameter(reader.text, settings.READ_ONLY, str(read_only))
    if reader.accept("TRANSACTION"):
        return SetTransaction(reader.text, transaction_modes(reader))
    reader.accept("SESSION")
    if not settings.is_own(name := fold_case(reader.next().value)):
        return None
    any(map(reader.accept, ("=", "TO")))
    if reader.accept("DEFAULT"):
        return SetParameter(reader.text, name, None)
    values = reader.comma_list(lambda: str(clauses.option_value(reader)))
    reader.finish()
    return SetParameter(reader.text, name, ", ".join(values))


def _reset(reader: TokenReader) -> Statement | None:
    name = fold_case(reader.until())
    if name == "all" or settings.is_own(name):
        return SetParameter(reader.text, "" if name == "all" else name, None)
    return None


def _show(reader: TokenReader) -> Statement | None:
    name = " ".join(fold_case(reader.until()).strip('"').split())
    name = settings.SPELLINGS.get(name, name)
    is_known = settings.is_own(name) or name in settings.OF_THE_LAKE
    return ShowParameter(reader.text, name) if is_known else None


def _discard(reader: TokenReader) -> Statement:
    reader.expect("ALL")
    reader.finish()
    return Discard(reader.text)


def _declare(reader: TokenReader) -> Statement:
    name, is_binary = _name(reader), reader.accept("BINARY")
    reader.accept("NO SCROLL")
    if reader.sees("SCROLL"):
        raise NotSupportedError("A cursor only moves forward.")
    reader.expect("CURSOR")
    is_held = not reader.accept("WITHOUT HOLD") and reader.accept("WITH HOLD")
    reader.expect("FOR")
    return DeclareCursor(reader.text, name, _query(reader.rest()), is_binary, is_held)


def _fetch(reader: TokenReader) -> Statement:
    if reader.peek().keyword in ("PRIOR", "FIRST", "LAST", "ABSOLUTE", "RELATIVE", "BACKWARD", "-"):
        raise NotSupportedError("A cursor only moves forward.")
    any(map(reader.accept, ("FORWARD", "NEXT")))
    count = None if reader.accept("ALL") else 1
    if reader.peek().text.isdecimal() and len(reader.peek().text) < 19:
        count = int(reader.next().text)
    any(map(reader.accept, ("FROM", "IN")))
    name = _name(reader)
    reader.finish()
    return Fetch(reader.text, name, count)


def _close(reader: TokenReader) -> Statement:
    name = None if reader.accept("ALL") else _name(reader)
    reader.finish()
    return CloseCursor(reader.text, name)


def _copy(reader: TokenReader) -> Statement | None:
    if reader.accept("("):
        query = reader.until(")")
        reader.expect(")")
    else:
        table, columns = reader.name(), clauses.column_names(reader)
        if reader.accept("FROM STDIN"):
            return CopyIn(reader.text, table, columns, parse_copy_format(reader))
        query = f"SELECT {identifiers(columns) if columns else '*'} FROM {identifier(*table)}"
    if not reader.accept("TO STDOUT"):
        return None
    return CopyOut(reader.text, _query(query), parse_copy_format(reader))


def _name(reader: TokenReader) -> str:
    """Read the name of a cursor, whose letter case counts if it is quoted."""
    is_quoted, name = reader.peek().kind == "quoted", reader.identifier()
    return name if is_quoted else fold_case(name)


def _query(text: str) -> Statement:
    statements = parse_script(text)
    if not statements or not isinstance(statements[0], Query):
        raise NotSupportedError("A cursor, or COPY TO, takes a query.")
    return statements[0]


_PARSERS: dict[str, Callable[[TokenReader], Statement | None]] = {
    "CLOSE": _close,
    "COPY": _copy,
    "DECLARE": _declare,
    "DISCARD": _discard,
    "FETCH": _fetch,
    "RESET": _reset,
    "SET": _set,
    "SHOW": _show,
    "UNLISTEN": lambda reader: Unlisten(reader.text),
}
