"""The one place where names, values and paths become SQL."""

import glob
from collections.abc import Iterable, Sequence

from skipstone.model.values.types import SqlType

BUILTIN = "system.main."
"""Before a function's name in our own SQL, it keeps a user's macro from taking its place."""


def identifier(*parts: str) -> str:
    return ".".join('"' + part.replace('"', '""') + '"' for part in parts)


def identifiers(names: Iterable[str]) -> str:
    return ", ".join(map(identifier, names))


def literal(value: str | int | float | bool) -> str:
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    return str(value)


def literal_list(values: Iterable[str | int]) -> str:
    return "[" + ", ".join(map(literal, values)) + "]"


def exact_path(path: str) -> str:
    """The path as a pattern that matches only itself, since DuckDB's readers expand `*?[`."""
    # DuckDB splits a pattern at backslashes, finds nothing, and then tries it as a plain path.
    return path if "\\" in path else glob.escape(path)


def subquery(sql: str) -> str:
    """In parentheses, even if it ends in a comment."""
    return f"({sql}\n)"


def with_parts(type_: SqlType, parts: Sequence[str]) -> str:
    """A list, map, struct or union like this one, but of those types. An array becomes a list."""
    if type_.id in ("list", "array"):
        return f"{parts[0]}[]"
    if type_.id == "map":
        return f"MAP({', '.join(parts)})"
    pairs = zip(type_.children, parts, strict=True)
    fields = ", ".join(f"{identifier(name)} {text}" for (name, _), text in pairs)
    return f"{type_.id.upper()}({fields})"
