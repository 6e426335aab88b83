"""The one place where names, values and paths become SQL."""

import glob
from collections.abc import Iterable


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
