"""DuckDB's own functions, by what they do."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from skipstone.common.identifiers import fold_case
from skipstone.engine.cursor import EngineCursor
from skipstone.engine.results import Row
from skipstone.sql.lexer.name_scan import words_in

_LISTED = """
    SELECT function_name, function_type, stability, macro_definition FROM duckdb_functions()
    WHERE internal AND function_type <> 'pragma'
"""
# These read the clock in one of their forms, depend on DuckDB's version, or give several rows.
_IMPURE = {"age", "ago", "hash", "unnest", "unlist", "error", "typeof", "alias"}
_IMPURE |= {"struct_pack", "struct_insert", "struct_update", "union_value"}  # they take names
_KEYWORDS = {"cast", "try_cast", "coalesce", "in", "not", "and", "or", "when", "then", "else"}


class Functions:
    """One that is `pure` gives one value a row, which depends only on its arguments and on the
    settings. One of `tables` can stand only in FROM.
    """

    def __init__(self, cursor: EngineCursor) -> None:
        listed = cursor.run(_LISTED)
        of_values = [row for row in listed if not row[1].startswith("table")]
        self.pure = _pure(of_values)
        self.aggregates = frozenset(name for name, kind, _, _ in listed if kind == "aggregate")
        self.volatile = frozenset(row[0] for row in listed if row[2] == "VOLATILE") - {"error"}
        self.tables = frozenset(row[0] for row in listed) - {row[0] for row in of_values}


def _pure(listed: Sequence[Row]) -> frozenset[str]:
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


def _calls(definition: str) -> Iterable[str]:
    words = words_in(definition)
    unsteady = (name for name in words.names if name == "select" or name.startswith("current_"))
    return {*words.calls - _KEYWORDS, *unsteady}


_RELATIONS = """
    SELECT table_name, 'TABLE', sql FROM duckdb_tables() WHERE temporary
    UNION ALL SELECT view_name, 'VIEW', sql FROM duckdb_views() WHERE temporary AND NOT internal
"""


class Temporary(NamedTuple):
    name: str
    kind: str
    create: str


def temporaries(home: EngineCursor) -> dict[str, Temporary]:
    return {fold_case(row[0]): Temporary(*row) for row in home.run(_RELATIONS)}
