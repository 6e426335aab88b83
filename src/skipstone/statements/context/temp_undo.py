"""Rolls back a transaction's changes to temporary tables and views.

Temporary objects live in DuckDB, which commits each statement on them at once. So ROLLBACK restores
them from copies.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from skipstone.common.identifiers import TEMP, fold_case
from skipstone.engine.cursor import EngineCursor, RegisteredData
from skipstone.engine.engine import Engine
from skipstone.engine.introspection import TempRelation, temp_indexes, temp_relations
from skipstone.errors import ConflictError, NotSupportedError
from skipstone.model.schema.definitions import View
from skipstone.read.planner_state import PlannerState
from skipstone.sql.codegen.ddl import view_query
from skipstone.sql.quoting import identifier, identifiers
from skipstone.store.interrupts import uninterrupted

FOREIGN_KEY_REFUSAL = "A temporary table with a foreign key cannot be changed inside a transaction."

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
    """One transaction's copies of the temporary relations that it has changed.

    A relation is copied before the transaction first changes it. Until the transaction ends, no
    other transaction of the connection may change that relation, since a rollback would undo that
    change too.

    Args:
        in_use: Shared by the whole connection. Maps the case-folded name of each relation that an
            open transaction has changed to that transaction's undo log.

    Attributes:
        changes: How many statements have changed a relation.
    """

    def __init__(
        self, engine: Engine, planner_state: PlannerState, in_use: dict[str, TempUndoLog]
    ) -> None:
        self._engine = engine
        self._planner_state = planner_state
        self._in_use = in_use
        self._tables: list[tuple[TempRelation, RegisteredData]] = []
        self._indexes: list[str] = []  # their CREATE statements
        self._views: list[View] = []
        self._is_finished = False
        self.changes = 0

    @contextmanager
    def changing(self, name: str, may_be_undone: bool) -> Iterator[None]:
        """Wrap a statement that creates, changes, renames or drops the temporary relation.

        Args:
            may_be_undone: False for an autocommit statement, for which no copy is made.
        """
        with self._engine.session_cursor() as cursor:
            self.check_free([name])
            if not may_be_undone:
                yield
                return
            before = temp_relations(cursor)
            if fold_case(name) not in self._in_use and fold_case(name) in before:
                self._save(cursor, before[fold_case(name)])
            yield
            with uninterrupted():
                self.changes += 1
                self._in_use |= dict.fromkeys(temp_relations(cursor).keys() - before.keys(), self)

    @property
    def holds_tables(self) -> bool:
        """Whether a rollback would have to create a table again."""
        return bool(self._tables)

    def check_free(self, names: Iterable[str]) -> None:
        """Raise a conflict if another open transaction has changed any of these relations."""
        for name in names:
            if self._in_use.get(fold_case(name), self) is not self:
                raise ConflictError(f'An open transaction has changed the temporary "{name}".')

    @uninterrupted()
    def finish(self, undoes: bool) -> None:
        """Release the changed relations, after restoring them if `undoes` is true.

        It can be called again if it is interrupted. Once it has finished, a call restores nothing.
        """
        touched = [name for name, undo in list(self._in_use.items()) if undo is self]
        if touched and undoes and not self._is_finished:
            with self._engine.session_cursor() as cursor:
                self._restore(cursor, touched)
        self._is_finished = True
        for name in touched:
            del self._in_use[name]

    def _restore(self, cursor: EngineCursor, touched: list[str]) -> None:
        """Drop what now has the `touched` names, and recreate what was saved."""
        with cursor.transaction():
            for name, relation in temp_relations(cursor).items():
                if name in touched:
                    cursor.run(f"DROP {relation.kind} {identifier(TEMP, name)}")
            for relation, rows in self._tables:
                cursor.run(relation.create)
                cursor.run(f"INSERT INTO {identifier(TEMP, relation.name)} FROM {rows.name}")
            for create in self._indexes:
                cursor.run(create)
            for view in self._views:
                cursor.run(f"CREATE TEMP VIEW {identifier(view.name)} {view_query(view)}")
        for each in (None, *self._views):
            self._planner_state.reread_temp_objects(view=each)

    def _save(self, cursor: EngineCursor, relation: TempRelation) -> None:
        """Save a table's definition, rows and indexes, or a view's definition."""
        if relation.kind == "TABLE":
            if cursor.run(_FOREIGN_KEYS, [relation.name]):
                raise NotSupportedError(FOREIGN_KEY_REFUSAL)
            columns = identifiers(name for (name,) in cursor.run(_STORED_COLUMNS, [relation.name]))
            rows = cursor.register_query(f"SELECT {columns} FROM {identifier(TEMP, relation.name)}")
            self._tables.append((relation, rows))
            indexes = temp_indexes(cursor).values()
            self._indexes += [e.create for e in indexes if e.table == fold_case(relation.name)]
        elif view := self._planner_state.temp_objects.views.get(fold_case(relation.name)):
            self._views.append(view)
        self._in_use[fold_case(relation.name)] = self
