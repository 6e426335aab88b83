"""Which of DuckDB's own functions are pure, and which aggregate."""

from collections.abc import Iterable

from skipstone.engine.link import Link
from skipstone.sql.words import words_in

_LISTED = """
    SELECT function_name, function_type, stability, macro_definition FROM duckdb_functions()
    WHERE internal AND function_type IN ('scalar', 'macro', 'aggregate')
"""
# These read the clock in one of their forms, depend on DuckDB's version, or give several rows.
_IMPURE = {"age", "ago", "hash", "unnest", "unlist", "error", "typeof", "alias"}
_IMPURE |= {"struct_pack", "struct_insert", "struct_update", "union_value"}  # they take names
_KEYWORDS = {"cast", "try_cast", "coalesce", "in", "not", "and", "or", "when", "then", "else"}


def pure_functions(link: Link) -> frozenset[str]:
    """Each gives one value a row, which depends only on its arguments and on the settings."""
    listed = link.run(_LISTED)
    pure = {
        name for name, kind, stability, _ in listed if (kind, stability) == ("scalar", "CONSISTENT")
    }
    impure = {
        name
        for name, kind, stability, _ in listed
        if "aggregate" in kind or stability == "VOLATILE"
    }
    pure -= impure | _IMPURE
    macros: dict[str, set[str]] = {}
    for name, _, _, definition in (row for row in listed if row[1] == "macro"):
        macros.setdefault(name, set()).update(_calls(definition))
    while found := {name for name, calls in macros.items() if calls <= pure} - pure - _IMPURE:
        pure |= found
    return frozenset(pure)


def aggregate_functions(link: Link) -> frozenset[str]:
    return frozenset(name for name, kind, _, _ in link.run(_LISTED) if kind == "aggregate")


def _calls(definition: str) -> Iterable[str]:
    words = words_in(definition)
    unsteady = (name for name in words.names if name == "select" or name.startswith("current_"))
    return {*words.calls - _KEYWORDS, *unsteady}
