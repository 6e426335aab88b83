"""Runs SQLAlchemy Core statements in transactions.

Each is compiled once and then goes straight to the driver: SQLAlchemy's own execution would take
longer than all the rest of a small commit.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from skipstone.catalog import sqlite
from skipstone.errors import OperationalError

Record = dict[str, Any]


def parameter(name: str) -> sa.BindParameter[Any]:
    return sa.bindparam(name, 0)


class Connection:
    def __init__(self, engine: sa.Engine) -> None:
        self._dialect = engine.dialect
        self.driver = engine.raw_connection()
        self.cursor: Any = self.driver.cursor()
        self._compiled = lru_cache(maxsize=256)(self._compile)

    def run(self, statement: sa.ClauseElement, **values: object) -> list[Record]:
        sql, constants = self._compiled(statement)
        rows = self.cursor.execute(sql, constants | values).fetchall()
        names = [column[0] for column in self.cursor.description] if rows else []
        return [dict(zip(names, row, strict=True)) for row in rows]

    def value(self, statement: sa.ClauseElement, **values: object) -> Any:
        """The first value of the first row, or None."""
        sql, constants = self._compiled(statement)
        rows = self.cursor.execute(sql, constants | values).fetchall()
        return rows[0][0] if rows else None

    def run_for_each(self, statement: sa.ClauseElement, records: Sequence[Record]) -> None:
        sql, constants = self._compiled(statement)
        self.cursor.executemany(sql, [constants | record for record in records])

    def _compile(self, statement: sa.ClauseElement) -> tuple[str, Record]:
        compiled = statement.compile(dialect=self._dialect)
        return str(compiled), dict(compiled.params or {})


class Database:
    def __init__(self, path: Path, read_only: bool) -> None:
        self.path = path
        self._engine = sqlite.open_engine(path, read_only)
        self._idle: list[Connection] = []
        self._is_closed = False
        self._write_lock = threading.Lock()

    def close(self) -> None:
        self._is_closed = True
        while self._idle:
            self._idle.pop().driver.close()

    @contextmanager
    def connect(self) -> Iterator[Connection]:
        """Each statement is a transaction of its own. One that is begun and left is undone."""
        with sqlite.explained(self.path):
            try:
                connection = self._idle.pop()
            except IndexError:
                connection = Connection(self._engine)
            try:
                yield connection
            finally:
                connection.driver.rollback()
                self._idle.append(connection)
                if self._is_closed:
                    self.close()

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """Every statement sees the same state."""
        with self.connect() as connection:
            connection.cursor.execute("BEGIN")
            yield connection

    @contextmanager
    def writing(self, patience: float | None = None) -> Iterator[Connection]:
        """Holds the lake's one write lock, and commits durably unless the block raises."""
        patience = patience or sqlite.LOCK_TIMEOUT_SECONDS
        if not self._write_lock.acquire(timeout=patience):
            raise OperationalError(f'Another thread has kept the catalog "{self.path}" locked.')
        try:
            with self.connect() as connection:
                sqlite.begin_writing(connection.cursor, patience)
                yield connection
                with sqlite.explained(self.path, committing=True):
                    connection.driver.commit()
        finally:
            self._write_lock.release()
