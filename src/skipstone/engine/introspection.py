"""Reads DuckDB's own catalog: its built-in functions, and a connection's temporary relations."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from skipstone.common.identifiers import fold_case
from skipstone.engine.cursor import EngineCursor
from skipstone.engine.results import Row
from skipstone.sql.lexer.name_scan import scan_names

_LIST_FUNCTIONS = """
    SELECT function_name, function_type, stability, macro_definition FROM duckdb_functions()
    WHERE internal AND function_type <> 'pragma'
"""
# These read the clock in one of their forms, depend on DuckDB's version, or give several rows.
_IMPURE = {"age", "ago", "hash", "unnest", "unlist", "error", "typeof", "alias"}
_IMPURE |= {"struct_pack", "struct_insert", "struct_update", "union_value"}  # they take names
# A bracket may follow these in a macro's text, though they are not functions.
_KEYWORDS = {"cast", "try_cast", "coalesce", "in", "not", "and", "or", "when", "then", "else"}


class BuiltinFunctions:
    """The names of DuckDB's built-in functions, grouped by what the planner may assume of them.

    Attributes:
        pure: Those that give one value a row, which depends only on the arguments and the settings.
        aggregates: The aggregate functions.
        volatile: Those that may give a different value at each call, such as random().
        names: All of them.
        tables: Those that can stand only in FROM.
    """

    def __init__(self, cursor: EngineCursor) -> None:
        functions = cursor.run(_LIST_FUNCTIONS)
        value_functions = [row for row in functions if not row[1].startswith("table")]
        self.pure = _pure_functions(value_functions)
        self.aggregates = frozenset(name for name, kind, _, _ in functions if kind == "aggregate")
        self.volatile = frozenset(row[0] for row in functions if row[2] == "VOLATILE") - {"error"}
        self.names = frozenset(row[0] for row in functions)
        self.tables = self.names - {row[0] for row in value_functions}


def _pure_functions(functions: Sequence[Row]) -> frozenset[str]:
    """Return the pure scalar functions, and the macros that call only those, at any depth."""
    pure = {
        name
        for name, kind, stability, _ in functions
        if (kind, stability) == ("scalar", "CONSISTENT")
    }
    impure = {
        name
        for name, kind, stability, _ in functions
        if "aggregate" in kind or stability == "VOLATILE"
    }
    pure -= impure | _IMPURE
    macros: dict[str, set[str]] = {}
    for name, _, _, definition in (row for row in functions if row[1] == "macro"):
        macros.setdefault(name, set()).update(_macro_dependencies(definition))
    while found := {name for name, calls in macros.items() if calls <= pure} - pure - _IMPURE:
        pure |= found
    return frozenset(pure)


def _macro_dependencies(definition: str) -> Iterable[str]:
    """Return the functions that a macro calls, and its words that make it impure.

    Those words are SELECT and the like of current_date, which need no brackets.
    """
    words = scan_names(definition)
    impure_words = (name for name in words.names if name == "select" or name.startswith("current_"))
    return {*words.calls - _KEYWORDS, *impure_words}


_LIST_TEMP_RELATIONS = """
    SELECT table_name, 'TABLE', sql FROM duckdb_tables() WHERE temporary
    UNION ALL SELECT view_name, 'VIEW', sql FROM duckdb_views() WHERE temporary AND NOT internal
"""


class TempRelation(NamedTuple):
    """A temporary table or view. `kind` is TABLE or VIEW, and `create` its CREATE statement."""

    name: str
    kind: str
    create: str


def temp_relations(session_cursor: EngineCursor) -> dict[str, TempRelation]:
    """Return the temporary tables and views of the session cursor, by case-folded name."""
    return {
        fold_case(row[0]): TempRelation(*row) for row in session_cursor.run(_LIST_TEMP_RELATIONS)
    }


class TempIndex(NamedTuple):
    """An index of a temporary table. `table` is case-folded, and `create` is its statement."""

    table: str
    create: str


def temp_indexes(session_cursor: EngineCursor) -> dict[str, TempIndex]:
    """Return the indexes of the session cursor's temporary tables, by case-folded name."""
    query = "SELECT index_name, table_name, sql FROM duckdb_indexes() WHERE database_name = 'temp'"
    rows = session_cursor.run(query)
    return {fold_case(name): TempIndex(fold_case(table), sql) for name, table, sql in rows}


def temp_macros(session_cursor: EngineCursor) -> frozenset[str]:
    """Return the case-folded names of the session cursor's temporary macros."""
    query = "SELECT function_name FROM duckdb_functions() WHERE database_name = 'temp'"
    return frozenset(fold_case(name) for (name,) in session_cursor.run(query))
