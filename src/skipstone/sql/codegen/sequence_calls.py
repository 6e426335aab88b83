"""The SQL by which DuckDB draws values from the lake's sequences.

DuckDB's own counters end with its process, so functions of Skipstone's take the place of its
sequence functions. They take a sequence's *handle*: a text that has all that is needed to draw from
it, and so works under any search path and for any user. Where a call could not be given a handle
beforehand, a macro passes the sequence's name instead.
"""

from __future__ import annotations

import json
import re

from skipstone.common.identifiers import CATALOG, DEFAULT_SCHEMA, REGISTERED_PREFIX
from skipstone.model.schema.schema_objects import Progression, SchemaObject
from skipstone.sql.quoting import identifier, literal

FUNCTIONS = {name: f"{REGISTERED_PREFIX}{name}" for name in ("nextval", "currval", "setval")}
"""What stands for each of DuckDB's functions. A remote user may write no name with this prefix."""

BY_NAME = "name:"
"""What a macro puts before a name, so that no user's text can pass for a handle."""

_NAME = f"{literal(BY_NAME)} || CAST(name AS VARCHAR)"
_BODIES = {
    "nextval": f"(name) AS {FUNCTIONS['nextval']}({_NAME})",
    "currval": f"(name) AS {FUNCTIONS['currval']}({_NAME})",
    "setval": f"(name, value, is_called := true) "
    f"AS {FUNCTIONS['setval']}({_NAME}, value, is_called)",
}
MACROS = [
    f"CREATE MACRO IF NOT EXISTS {identifier(CATALOG, DEFAULT_SCHEMA, name)}{body}"
    for name, body in _BODIES.items()
]
_OPENING = re.compile(rf"{REGISTERED_PREFIX}({'|'.join(FUNCTIONS)})\('((?:[^']|'')*)'")
_PLAIN_NAME = re.compile(r"[^\W\d]\w*")


def call(function: str, sequence: SchemaObject, *arguments: str) -> str:
    """Return SQL that calls one of the `FUNCTIONS` on the sequence."""
    parts = [sequence.schema] * (sequence.schema != DEFAULT_SCHEMA) + [sequence.name]
    name = ".".join(each if _PLAIN_NAME.fullmatch(each) else identifier(each) for each in parts)
    handle = json.dumps([sequence.id, name, sequence.progression], separators=(",", ":"))
    return f"{FUNCTIONS[function]}({', '.join([literal(handle), *arguments])})"


def drawn_from(sql: str) -> str | None:
    """Return the handle, if the SQL does nothing but draw a value."""
    match = _OPENING.match(sql)
    is_draw = match and match[1] == "nextval" and sql[match.end() :] == ")"
    return _handle(match) if match and is_draw else None


def with_names(sql: str) -> str:
    """Return the SQL as a user writes it, with names in the place of handles."""
    return _OPENING.sub(lambda match: f"{match[1]}({literal(read_handle(_handle(match))[1])}", sql)


def read_handle(handle: str) -> tuple[str, str, Progression]:
    """Return a sequence's id, name and values."""
    id_, name, progression = json.loads(handle)
    return id_, name, Progression(*progression)


def _handle(opening: re.Match[str]) -> str:
    return opening[2].replace("''", "'")
