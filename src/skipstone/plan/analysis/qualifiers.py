"""A table's place is taken by a subquery, which has no schema, so `main.t.c` must become `t.c`."""

from __future__ import annotations

from collections import defaultdict

from skipstone.common.identifiers import CATALOG, Name, fold
from skipstone.model.schema.definitions import Relation
from skipstone.plan.analysis.sql_template import FileName, Template
from skipstone.plan.expr import duckdb_ast
from skipstone.plan.expr.duckdb_ast import UnclearError
from skipstone.plan.expr.parameterize import Node


class Qualifiers:
    """It must have been shown every node of the query before any table is replaced."""

    def __init__(self, template: Template) -> None:
        self._template = template
        self._aliases: dict[str, set[object]] = defaultdict(set)
        self._columns: list[Node] = []
        self._prefixes: dict[str, list[Name]] = {}

    def survey(self, node: Node) -> None:
        kind = node.get("type")
        if kind == "BASE_TABLE":
            self._note_table(node)
        elif kind == "COLUMN_REF" and len(node["column_names"]) > 1:
            self._columns.append(node)
        elif kind in ("SUBQUERY", "TABLE_FUNCTION", "PIVOT", "JOIN") and "alias" in node:
            self._aliases[fold(node["alias"])].add(id(node))
        elif kind == "TABLE_FUNCTION":
            self._aliases[duckdb_ast.function_name(node)].add(id(node))

    def drop_for(self, relation: Relation) -> None:
        """For one that has been replaced, and has no alias."""
        name, schema = fold(relation.name), fold(relation.schema)
        self._prefixes[name] = [(CATALOG, schema, name), (schema, name), (CATALOG, name)]
        for column in self._columns:
            parts = tuple(map(fold, column["column_names"]))
            if (extra := len(parts) - len(self.unqualified(parts))) and parts[extra] == name:
                is_shared = len(self._aliases[name]) > 1 or self._aliases[parts[0]]
                if is_shared or extra + 1 == len(parts):
                    raise UnclearError(f'"{relation.name}" is named in several ways')
                self._template.drop_qualifiers(column, extra)

    def unqualified(self, name: Name) -> Name:
        """The name without the catalog and schema of a table that has been replaced."""
        for table in map(fold, name[1:3]):
            for prefix in self._prefixes.get(table, ()):
                if tuple(map(fold, name[: len(prefix)])) == prefix:
                    return name[len(prefix) - 1 :]
        return name

    def are_dropped_in(self, expression: Node) -> bool:
        names = (tuple(node.get("column_names", ())) for node in duckdb_ast.walk(expression))
        return any(self.unqualified(name) != name for name in names)

    def _note_table(self, table: Node) -> None:
        """Mentions with one schema count as one thing, since no qualifier tells them apart."""
        name = tuple(map(fold, duckdb_ast.name_of(table)))
        is_qualified = len(name) > 1 and "alias" not in table
        self._aliases[duckdb_ast.alias_of(table)].add(name if is_qualified else id(table))
        if "alias" not in table and len(name) == 1:  # it may be a file
            self._aliases[FileName(name[0]).alias].add(id(table))
