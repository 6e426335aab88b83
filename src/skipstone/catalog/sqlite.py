"""A catalog in SQLite, in WAL mode."""

from __future__ import annotations

import os
import shutil
import sqlite3
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import sqlite

from skipstone.catalog import sqlite_host
from skipstone.catalog.connection import (
    LOCK_TIMEOUT_SECONDS,
    Connection,
    Found,
    Record,
    UnknownOutcomeError,
)
from skipstone.catalog.sqlite_locks import Locks, attempts
from skipstone.catalog.sqlite_wal import check_log, mark_index
from skipstone.errors import AccessError, CorruptionError, OperationalError
from skipstone.store.disk import explained as file_errors_explained
from skipstone.store.forks import never_destroy_in_forks

_BUSY_SECONDS = 0.1
_CLOSING_SECONDS = 1
_LITTLE_SPACE = 64 << 10
_DIALECT = sqlite.dialect(paramstyle="named")

_Part = Locks | sqlite3.Connection | sqlite3.Cursor

_open: weakref.WeakSet[_Connection] = weakref.WeakSet()
_inherited_inodes: set[int] = set()
# By inode: the locks of a closed connection, which protect the process's others, such as one that
# the program has made with sqlite3. Closing their descriptors has dropped SQLite's own locks.
_lingering: dict[int, Locks] = {}


class Sqlite:
    def __init__(self, path: Path, read_only: bool) -> None:
        self.name = str(path)
        self._path, self._read_only = path, read_only
        self._may_create = not read_only

    def may_exist(self) -> bool:
        return self._path.exists()

    def connect(self) -> Connection:
        with file_errors_explained("open the catalog", self._path):
            if self._may_create and not self._path.exists():
                self._path.touch(0o660)  # SQLite's own would let everyone read
            self._may_create = False
            return _Connection(self._path.resolve(), self._read_only)

    def destroy(self) -> None:
        for ending in ("", "-wal", "-shm", "-host"):
            Path(f"{self._path}{ending}").unlink(missing_ok=True)

    def explain(self, error: Exception, committing: bool = False) -> Exception:
        if not isinstance(error, sqlite3.Error):
            return error
        path, code, cause = self._path, _code(error), str(error)
        if code == sqlite3.SQLITE_IOERR and shutil.disk_usage(path.parent).free < _LITTLE_SPACE:
            cause = "the disk is full"
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
            return CorruptionError(f'The catalog "{path}" is damaged: {cause}.')
        if code in (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM):
            return AccessError(f'Cannot write the catalog "{path}": {cause}.')
        if committing and code != sqlite3.SQLITE_FULL:
            return UnknownOutcomeError(
                f'The commit to the catalog "{path}" failed: {cause}. It is stored whole or not at '
                "all; reconnect to see which."
            )
        return OperationalError(f'Cannot use the catalog "{path}": {cause}.')


class _Connection(Connection):
    def __init__(self, path: Path, read_only: bool) -> None:
        super().__init__(_DIALECT)
        self._path, self._locks = path, Locks(path)
        self._polled: dict[sa.ClauseElement, object] = {}
        self._expected: dict[sa.ClauseElement, object] = {}
        self._polled_at = b""
        # If it is just dropped, SQLite closes first, and so leaves the log to the next connection.
        self._parts: list[_Part] = [self._locks]
        self._close_parts = weakref.finalize(self, _close_all, self._parts)
        self._close_parts.atexit = False
        try:
            with self._locks.opening():
                self._check_process()
                sqlite_host.claim(path, is_in_use := self._locks.is_in_use())
                try:
                    self._open(read_only, is_in_use)
                except BaseException:
                    if not is_in_use:
                        sqlite_host.release(path)
                    raise
        except BaseException:
            self._close_parts()
            raise
        _open.add(never_destroy_in_forks(self))

    def _check_process(self) -> None:
        if self._locks.inode in _inherited_inodes:
            raise OperationalError(
                f'This process was forked during a transaction on the catalog "{self._path}", and '
                "so cannot use it. Start the process in another way, such as by spawning."
            )
        if (lingering := _lingering.get(self._locks.inode)) and not lingering.is_open_here():
            _lingering.pop(self._locks.inode).close()

    def _open(self, read_only: bool, is_in_use: bool) -> None:
        self._locks.check_others()
        if not is_in_use:
            check_log(self._path)
        driver = self._driver = sqlite3.connect(
            f"{self._path.as_uri()}?mode={'ro' if read_only else 'rw'}",
            uri=True,
            timeout=_BUSY_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )
        self._cursor = driver.cursor()
        self._parts += driver, self._cursor
        self._when_free("PRAGMA synchronous = FULL")
        # Erased values and destroyed keys must not linger in free space. Builds differ in this.
        self._when_free("PRAGMA secure_delete = ON")
        if self._locks.may_write and not read_only:
            if self._when_free("PRAGMA page_count") == [(0,)]:
                self._when_free("PRAGMA auto_vacuum = INCREMENTAL")  # so that the file can shrink
            self._when_free("PRAGMA journal_mode = WAL")
        self._when_free("PRAGMA schema_version")  # the first read opens the log
        if self._when_free("PRAGMA journal_mode") == [("wal",)]:
            self._locks.join()
        if not is_in_use:
            mark_index(self._path)

    def poll(self, statement: sa.ClauseElement) -> Any:
        """Every commit changes the header of the log's index, which is far quicker to read."""
        self._locks.check_index()
        if not (header := self._locks.index_header()) or header != self._polled_at:
            self._polled, self._polled_at = {}, header
        if statement not in self._polled:
            self._polled[statement] = self.value(statement)
        return self._polled[statement]

    def expect(self, statement: sa.ClauseElement, value: object) -> None:
        self._expected[statement] = value

    def _execute(self, sql: str, values: Record) -> Found:
        if not self._locks.in_transaction:
            self._locks.begin_reading()  # until the rollback that ends each loan
        rows = self._when_free(sql, values)
        return [column[0] for column in self._cursor.description] if rows else [], rows

    def _write(self, sql: str, records: Sequence[Record]) -> None:
        self._cursor.executemany(sql, records)

    def begin_reading(self) -> None:
        self._cursor.execute("BEGIN")

    def begin_writing(self, patience: float) -> None:
        self._locks.begin_writing(patience)
        self._when_free("BEGIN IMMEDIATE", patience=patience)

    def commit(self) -> None:
        self._driver.commit()
        self._polled, self._polled_at = self._expected, self._locks.index_header()

    def rollback(self) -> None:
        try:
            self._expected = {}
            self._driver.rollback()
        finally:
            self._locks.end_transaction()

    def close(self) -> None:
        """The last connection to close moves the log into the database, and deletes it."""
        _open.discard(self)
        try:
            with suppress(OperationalError, OSError), self._locks.opening(_CLOSING_SECONDS):
                if lingering := _lingering.pop(self._locks.inode, None):
                    lingering.close()
                self._locks.check_files()
                self._locks.leave()
                self._cursor.close()  # whose last statement would keep SQLite open
                self._parts.remove(self._cursor)
                self._driver.close()
                if self._locks.is_open_here():
                    self._locks.join()
                    _lingering[self._locks.inode] = self._locks
                    self._parts.remove(self._locks)
                elif not self._locks.is_in_use():
                    sqlite_host.release(self._path)
        finally:
            self._close_parts()

    def disown(self) -> None:
        """In a fork. SQLite would share this connection's state with the child's own ones."""
        _inherited_inodes.add(self._locks.inode)
        self._locks.close()  # or the locks would outlive the parent

    def has_tables(self) -> bool:
        return bool(self._execute("SELECT 1 FROM sqlite_master WHERE name = 'lake'", {})[1])

    def prepare_new(self) -> None:
        """Opening has done that."""

    def give_back_space(self) -> None:
        """The log stays as it is if a reader is using it just then."""
        self._locks.begin_writing(LOCK_TIMEOUT_SECONDS)
        self._cursor.executescript("PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE)")

    def damage(self) -> list[str]:
        return [text for (text,) in self._execute("PRAGMA integrity_check", {})[1] if text != "ok"]

    def _when_free(
        self, sql: str, values: Record | tuple[()] = (), patience: float = LOCK_TIMEOUT_SECONDS
    ) -> list[Any]:
        """Run a statement. Another program, such as SQLite's shell, may have SQLite's own locks."""
        for _ in attempts(patience):
            try:
                return self._cursor.execute(sql, values).fetchall()
            except sqlite3.OperationalError as error:
                if _code(error) != sqlite3.SQLITE_BUSY:
                    raise
        raise OperationalError(f'Another program has kept the catalog "{self._path}" locked.')


def _close_all(parts: list[_Part]) -> None:
    while parts:
        parts.pop().close()


def _disown_all() -> None:
    """A fork closes the pools' connections first, so these are left only if it could not wait."""
    while _open:
        _open.pop().disown()


def _code(error: Exception) -> int:
    extended: int = getattr(error, "sqlite_errorcode", 0)
    return extended & 0xFF


os.register_at_fork(after_in_child=_disown_all)
