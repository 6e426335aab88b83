"""Takes back a transaction's changes to temporary tables and views, which DuckDB has committed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from skipstone.common.identifiers import TEMP, fold_case
from skipstone.engine.cursor import EngineCursor, RegisteredData
from skipstone.engine.engine import Engine
from skipstone.engine.introspection import Temporary, temporaries
from skipstone.errors import ConflictError, NotSupportedError
from skipstone.model.schema.definitions import View
from skipstone.read.planner_state import PlannerState
from skipstone.sql.codegen.ddl import view_query
from skipstone.sql.quoting import identifier, identifiers
from skipstone.store.interrupts import uninterrupted

FOREIGN_KEYS = "A temporary table with a foreign key cannot be changed inside a transaction."

_FOREIGN_KEYS = """
    SELECT 1 FROM duckdb_constraints()
    WHERE constraint_type = 'FOREIGN KEY'
        AND lower($1) IN (lower(table_name), lower(referenced_table))
"""
_STORED_COLUMNS = """
    SELECT column_name FROM duckdb_columns()
    WHERE database_name = 'temp' AND table_name = ? AND NOT is_generated ORDER BY column_index
"""


class TempUndoLog:
    """`in_use` has, for the whole connection, the relations that open transactions changed."""

    def __init__(
        self, engine: Engine, planner_state: PlannerState, in_use: dict[str, TempUndoLog]
    ) -> None:
        self._engine = engine
        self._planner_state = planner_state
        self._in_use = in_use
        self._tables: list[tuple[Temporary, RegisteredData]] = []
        self._views: list[View] = []
        self._is_finished = False

    @contextmanager
    def changing(self, name: str, may_be_undone: bool) -> Iterator[None]:
        """Around a statement that creates, changes, renames or drops the relation."""
        with self._engine.home() as home:
            self.check_free([name])
            if not may_be_undone:
                yield
                return
            before = temporaries(home)
            if fold_case(name) not in self._in_use and fold_case(name) in before:
                self._keep(home, before[fold_case(name)])
            yield
            with uninterrupted():
                self._in_use |= dict.fromkeys(temporaries(home).keys() - before.keys(), self)

    @property
    def holds_tables(self) -> bool:
        return bool(self._tables)

    def check_free(self, names: Iterable[str]) -> None:
        for name in names:
            if self._in_use.get(fold_case(name), self) is not self:
                raise ConflictError(f'An open transaction has changed the temporary "{name}".')

    @uninterrupted()
    def finish(self, undoes: bool) -> None:
        """It can be called again if it is interrupted."""
        touched = [name for name, undo in list(self._in_use.items()) if undo is self]
        if touched and undoes and not self._is_finished:
            with self._engine.home() as home:
                self._restore(home, touched)
        self._is_finished = True
        for name in touched:
            del self._in_use[name]

    def _restore(self, home: EngineCursor, touched: list[str]) -> None:
        with home.transaction():
            for name, relation in temporaries(home).items():
                if name in touched:
                    home.run(f"DROP {relation.kind} {identifier(TEMP, name)}")
            for relation, rows in self._tables:
                home.run(relation.create)
                home.run(f"INSERT INTO {identifier(TEMP, relation.name)} FROM {rows.name}")
            for view in self._views:
                home.run(f"CREATE TEMP VIEW {identifier(view.name)} {view_query(view)}")
        for each in (None, *self._views):
            self._planner_state.reread_private(view=each)

    def _keep(self, home: EngineCursor, relation: Temporary) -> None:
        if relation.kind == "TABLE":
            if home.run(_FOREIGN_KEYS, [relation.name]):
                raise NotSupportedError(FOREIGN_KEYS)
            columns = identifiers(name for (name,) in home.run(_STORED_COLUMNS, [relation.name]))
            rows = home.keep(f"SELECT {columns} FROM {identifier(TEMP, relation.name)}")
            self._tables.append((relation, rows))
        elif view := self._planner_state.private.views.get(fold_case(relation.name)):
            self._views.append(view)
        self._in_use[fold_case(relation.name)] = self
