"""Takes back a transaction's changes to temporary tables and views, which DuckDB has committed."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from skipstone.engine.engine import Engine
from skipstone.engine.link import Link, Loan
from skipstone.model.definitions import View
from skipstone.model.names import TEMP, fold
from skipstone.read.outlook import Outlook
from skipstone.sql.ddl import view_query
from skipstone.sql.quoting import identifier, identifiers

_RELATIONS = """
    SELECT table_name, 'TABLE', sql FROM duckdb_tables() WHERE temporary
    UNION ALL SELECT view_name, 'VIEW', sql FROM duckdb_views() WHERE temporary AND NOT internal
"""
_STORED_COLUMNS = """
    SELECT column_name FROM duckdb_columns()
    WHERE database_name = 'temp' AND table_name = ? AND NOT is_generated ORDER BY column_index
"""


class _Relation(NamedTuple):
    name: str
    kind: str
    create: str


class Undo:
    def __init__(self, engine: Engine, outlook: Outlook) -> None:
        self._engine = engine
        self._outlook = outlook
        self._touched: set[str] = set()
        self._tables: list[tuple[_Relation, Loan]] = []
        self._views: list[View] = []

    @contextmanager
    def changing(self, name: str) -> Iterator[None]:
        """Around a statement that creates, changes, renames or drops the relation."""
        with self._engine.home() as home:
            before = _relations(home)
            if fold(name) not in self._touched:
                self._keep(home, before.get(fold(name)))
            yield
            self._touched |= _relations(home).keys() - before.keys()

    def run(self) -> None:
        if not self._touched:
            return
        with self._engine.home() as home:
            for name, relation in _relations(home).items():
                if name in self._touched:
                    home.run(f"DROP {relation.kind} {identifier(TEMP, name)}")
            for relation, rows in self._tables:
                home.run(relation.create)
                home.run(f"INSERT INTO {identifier(TEMP, relation.name)} FROM {rows.name}")
            self._outlook.reread_private()
            for view in self._views:
                home.run(f"CREATE TEMP VIEW {identifier(view.name)} {view_query(view)}")
                self._outlook.reread_private(view=view)

    def _keep(self, home: Link, relation: _Relation | None) -> None:
        if relation is None:
            return
        if relation.kind == "TABLE":
            columns = identifiers(name for (name,) in home.run(_STORED_COLUMNS, [relation.name]))
            rows = home.keep(f"SELECT {columns} FROM {identifier(TEMP, relation.name)}")
            self._tables.append((relation, rows))
        elif view := self._outlook.private.views.get(fold(relation.name)):
            self._views.append(view)
        self._touched.add(fold(relation.name))


def _relations(home: Link) -> dict[str, _Relation]:
    return {fold(row[0]): _Relation(*row) for row in home.run(_RELATIONS)}
