"""Quoting: the one place where names, values and paths become SQL text."""

import glob
from collections.abc import Iterable, Sequence

from skipstone.model.values.types import SqlType

BUILTIN = "system.main."
"""A prefix for function names in generated SQL, so that a user's macro cannot shadow them."""


def identifier(*parts: str) -> str:
    """Return a quoted name. Several parts are joined with dots."""
    return ".".join('"' + part.replace('"', '""') + '"' for part in parts)


def identifiers(names: Iterable[str]) -> str:
    """Return quoted names, separated by commas."""
    return ", ".join(map(identifier, names))


def literal(value: str | int | float | bool) -> str:
    if isinstance(value, str):
        return "'" + value.replace("'", "''") + "'"
    return str(value)


def literal_list(values: Iterable[str | int]) -> str:
    return "[" + ", ".join(map(literal, values)) + "]"


def exact_path(path: str) -> str:
    """Return a glob pattern that matches only this path, since DuckDB's readers expand `*?[`."""
    # DuckDB splits a pattern at backslashes, finds nothing, and then tries it as a plain path.
    return path if "\\" in path else glob.escape(path)


def subquery(sql: str) -> str:
    """Return the SQL in parentheses, which close even if it ends in a `--` comment."""
    return f"({sql}\n)"


def with_child_types(type_: SqlType, child_types: Sequence[str]) -> str:
    """Return the SQL of a nested type like `type_`, but with other types inside it.

    `type_` is a list, array, map, struct or union. An array becomes a list.
    """
    if type_.id in ("list", "array"):
        return f"{child_types[0]}[]"
    if type_.id == "map":
        return f"MAP({', '.join(child_types)})"
    pairs = zip(type_.children, child_types, strict=True)
    fields = ", ".join(f"{identifier(name)} {text}" for (name, _), text in pairs)
    return f"{type_.id.upper()}({fields})"
