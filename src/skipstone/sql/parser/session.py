"""The statements that keep something for one connection, with their parsers.

Those are PREPARE, EXECUTE and DEALLOCATE, and ATTACH and DETACH.
"""

from __future__ import annotations

from dataclasses import dataclass

from skipstone.common.identifiers import fold_case
from skipstone.errors import NotSupportedError
from skipstone.sql.ast import Statement
from skipstone.sql.lexer.tokenizer import TokenReader
from skipstone.sql.parser import clauses

_ATTACH_OPTIONS = {("read_only", "true"), ("readonly", "true"), ("type", "duckdb")}


@dataclass(frozen=True)
class Prepare(Statement):
    """`PREPARE name AS statement`"""

    reads = "none"
    is_stored_as_written = True

    name: str
    statement: str


@dataclass(frozen=True)
class Execute(Statement):
    """`EXECUTE name [(arguments)]`. Each argument is an expression, by its name or its number."""

    reads = "none"

    name: str
    arguments: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Deallocate(Statement):
    """`DEALLOCATE [PREPARE] name`, or with None `DEALLOCATE ALL`."""

    reads = "none"

    name: str | None


@dataclass(frozen=True)
class Attach(Statement):
    """`ATTACH [DATABASE] [IF NOT EXISTS] 'path' [AS name] [(READ_ONLY)]`"""

    reads = "none"

    path: str
    name: str | None
    if_not_exists: bool


@dataclass(frozen=True)
class Detach(Statement):
    """`DETACH [DATABASE] [IF EXISTS] name`"""

    reads = "none"

    name: str
    if_exists: bool


def parse_prepare(reader: TokenReader) -> Prepare:
    reader.expect("PREPARE")
    name = fold_case(reader.identifier())
    reader.expect("AS")
    return Prepare(reader.text, name, reader.rest())


def parse_execute(reader: TokenReader) -> Execute:
    def argument() -> tuple[str, str]:
        name = ""
        if reader.peek(1).text + reader.peek(2).text in (":=", "=>"):
            name = fold_case(reader.identifier())
            reader.accept(": =") or reader.accept("= >")
        return name, clauses.without_query(reader.expression(",", ")"), "An argument")

    reader.expect("EXECUTE")
    name = fold_case(reader.identifier())
    given = () if reader.at_end or reader.accept("( )") else reader.bracketed_list(argument)
    reader.finish()
    numbered = ((each or str(number), value) for number, (each, value) in enumerate(given, 1))
    return Execute(reader.text, name, tuple(numbered))


def parse_deallocate(reader: TokenReader) -> Deallocate:
    reader.expect("DEALLOCATE")
    reader.accept("PREPARE")
    name = None if reader.accept("ALL") else fold_case(reader.identifier())
    reader.finish()
    return Deallocate(reader.text, name)


def parse_attach(reader: TokenReader) -> Attach:
    reader.expect("ATTACH")
    reader.accept("DATABASE")
    if_not_exists = reader.accept("IF NOT EXISTS")
    if reader.peek().kind != "string":
        reader.fail("a path in quotes")
    path = reader.next().value
    name = reader.identifier() if reader.accept("AS") else None
    options = clauses.options(reader) if reader.sees("(") else {}
    reader.finish()
    if not {(key, str(value).lower()) for key, value in options.items()} <= _ATTACH_OPTIONS:
        raise NotSupportedError(
            "ATTACH opens a DuckDB file for reading, and takes no other option."
        )
    return Attach(reader.text, path, name, if_not_exists)


def parse_detach(reader: TokenReader) -> Detach:
    reader.expect("DETACH")
    reader.accept("DATABASE")
    if_exists, name = reader.accept("IF EXISTS"), reader.identifier()
    reader.finish()
    return Detach(reader.text, name, if_exists)
