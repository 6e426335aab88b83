"""The statements that define sequences, types and macros, and COMMENT ON, with their parsers."""

from __future__ import annotations

from dataclasses import dataclass

from skipstone.common.identifiers import Name
from skipstone.errors import NotSupportedError
from skipstone.model.schema.schema_objects import ObjectKind
from skipstone.sql.ast_statements import Create, Statement
from skipstone.sql.lexer.tokenizer import TokenReader

KINDS = {
    "SEQUENCE": ObjectKind.SEQUENCE,
    "TYPE": ObjectKind.TYPE,
    "MACRO TABLE": ObjectKind.TABLE_MACRO,
    "MACRO": ObjectKind.MACRO,
    "FUNCTION": ObjectKind.MACRO,
}
"""The kind of object that each phrase names."""

_COMMENTED = ("TABLE", "MATERIALIZED VIEW", "VIEW", "COLUMN", "INDEX", *KINDS)


@dataclass(frozen=True)
class CreateObject(Create):
    """`CREATE SEQUENCE name ...`, `CREATE TYPE name AS ...` or `CREATE MACRO name (...) AS ...`.

    `definition` is all that follows the name.
    """

    is_stored_as_written = True

    kind: ObjectKind
    definition: str


@dataclass(frozen=True)
class OwnSequence(Statement):
    """`ALTER SEQUENCE [IF EXISTS] name OWNED BY table[.column]`"""

    reads = "none"

    name: Name
    if_exists: bool
    owner: Name


@dataclass(frozen=True)
class CommentOn(Statement):
    """`COMMENT ON kind name IS 'comment'`. None, for `IS NULL`, removes the comment."""

    reads = "none"

    kind: str
    name: Name
    comment: str | None


def parse_create_object(
    reader: TokenReader, kind: ObjectKind, name: Name, or_replace: bool, if_not_exists: bool
) -> CreateObject:
    """Parse what follows the name in the CREATE of a sequence, a type or a macro."""
    definition = "" if reader.at_end else reader.rest()
    if kind is ObjectKind.MACRO:
        reader.until("AS")
        kind = ObjectKind.TABLE_MACRO if reader.sees("AS TABLE") else kind
    return CreateObject(reader.text, name, or_replace, if_not_exists, kind, definition)


def parse_alter_sequence(reader: TokenReader) -> OwnSequence:
    """Parse ALTER SEQUENCE, from after the word SEQUENCE."""
    if_exists, name = reader.accept("IF EXISTS"), reader.name()
    if not reader.accept("OWNED BY"):
        raise NotSupportedError("ALTER SEQUENCE takes only OWNED BY. setval() moves a sequence on.")
    owner = reader.name()
    reader.finish()
    return OwnSequence(reader.text, name, if_exists, owner)


def parse_comment(reader: TokenReader) -> CommentOn:
    reader.expect("COMMENT ON")
    if not (kind := next(filter(reader.accept, _COMMENTED), "")):
        raise NotSupportedError(f"COMMENT ON {reader.peek().keyword} is not supported.")
    name = reader.name()
    reader.expect("IS")
    if not (reader.sees("NULL") or reader.peek().kind == "string"):
        reader.fail("a text in quotes, or NULL")
    comment = None if reader.accept("NULL") else reader.next().value
    reader.finish()
    return CommentOn(reader.text, kind, name, comment)
