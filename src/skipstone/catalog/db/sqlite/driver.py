"""The driver for a catalog in a SQLite file, in WAL mode."""

from __future__ import annotations

import shutil
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import sqlite

from skipstone.catalog.db.connection import (
    LOCK_TIMEOUT_SECONDS,
    CatalogConnection,
    DiskFullError,
    RawResult,
    Record,
    UnknownOutcomeError,
)
from skipstone.catalog.db.sqlite import reserve
from skipstone.catalog.db.sqlite.handle import SqliteHandle, error_code
from skipstone.errors import AccessError, CorruptionError, OperationalError
from skipstone.store.backend.disk import translating_os_errors as file_errors_explained

_LITTLE_SPACE = 64 << 10
_PAGE_BYTES, _RECLAIMED_PAGES = 4096, 64
_MAY_MEAN_FULL = (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN)
_MEAN_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR)
_HOW_TO_FREE = "DROP and VACUUM still work"
_DIALECT = sqlite.dialect(paramstyle="named")


class SqliteDriver:
    """The `CatalogDriver` for SQLite. Only its first connection may create the file."""

    def __init__(self, path: Path, read_only: bool) -> None:
        self.name = str(path)
        self._path, self._read_only = path, read_only
        self._may_create = not read_only

    def may_exist(self) -> bool:
        return self._path.exists()

    def connect(self) -> CatalogConnection:
        with file_errors_explained("open the catalog", self._path):
            if shutil.disk_usage(self._path.parent).free < _LITTLE_SPACE:
                self.release_reserve(is_for_vacuum=False)  # opening writes three small files
            if self._may_create and not self._path.exists():
                self._path.touch(0o660)  # SQLite would create it readable by everyone
            self._may_create = False
            return _SqliteConnection(SqliteHandle(self._path.resolve(), self._read_only))

    def destroy(self) -> None:
        for ending in ("", "-wal", "-shm", "-host", "-reserve"):
            Path(f"{self._path}{ending}").unlink(missing_ok=True)

    def release_reserve(self, is_for_vacuum: bool) -> bool:
        return reserve.release(self._path, is_for_vacuum)

    def refill_reserve(self) -> None:
        if not self._read_only:
            reserve.refill(self._path)

    def translate_error(self, error: Exception, committing: bool = False) -> Exception:
        if not isinstance(error, sqlite3.Error):
            return error
        path, code, cause = self._path, error_code(error), str(error)
        is_full = code == sqlite3.SQLITE_FULL
        if code in _MAY_MEAN_FULL and shutil.disk_usage(path.parent).free < _LITTLE_SPACE:
            cause, is_full = "the disk is full", not committing
        if is_full:
            return DiskFullError(f'Cannot use the catalog "{path}": {cause}. {_HOW_TO_FREE}.')
        if code in _MEAN_DAMAGE or cause.startswith("Could not decode to UTF-8"):
            return CorruptionError(f'The catalog "{path}" is damaged: {cause}.')
        if code in (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM):
            return AccessError(f'Cannot write the catalog "{path}": {cause}.')
        if committing:
            return UnknownOutcomeError(
                f'The commit to the catalog "{path}" failed: {cause}. It is stored whole or not at '
                "all; reconnect to see which."
            )
        return OperationalError(f'Cannot use the catalog "{path}": {cause}.')


class _SqliteConnection(CatalogConnection):
    """A connection to SQLite, which also takes the locks of locks.py for each transaction."""

    def __init__(self, handle: SqliteHandle) -> None:
        super().__init__(_DIALECT)
        self._handle, self._locks = handle, handle.locks
        self._polled: dict[sa.ClauseElement, object] = {}
        self._expected: dict[sa.ClauseElement, object] = {}
        self._polled_at = b""

    def poll(self, statement: sa.ClauseElement) -> Any:
        """Reuse the last answer while the header of the WAL index is unchanged.

        Every commit changes that header, and it is far quicker to read than to run a statement.
        """
        self._locks.check_index()
        if not (header := self._locks.index_header()) or header != self._polled_at:
            self._polled, self._polled_at = {}, header
        if statement not in self._polled:
            self._polled[statement] = self.value(statement)
        return self._polled[statement]

    def expect(self, statement: sa.ClauseElement, value: object) -> None:
        self._expected[statement] = value

    def _execute(self, sql: str, values: Record) -> RawResult:
        if not self._locks.in_transaction:
            self._handle.begin_reading()  # held until the pool takes this connection back
        rows = self._handle.run(sql, values)
        # The names come from the stored schema, where a flipped bit can change a letter's case.
        return [each[0].lower() for each in self._handle.cursor.description] if rows else [], rows

    def _write(self, sql: str, records: Sequence[Record]) -> None:
        self._handle.cursor.executemany(sql, records)

    def begin_reading(self) -> None:
        if not self._locks.in_transaction:
            self._handle.begin_reading()
        self._handle.cursor.execute("BEGIN")

    def begin_writing(self, timeout: float) -> None:
        self._locks.begin_writing(timeout)
        self._handle.run("BEGIN IMMEDIATE", timeout=timeout)

    def commit(self) -> None:
        self._handle.cursor.connection.commit()
        self._polled, self._polled_at = self._expected, self._locks.index_header()

    def rollback(self) -> None:
        try:
            self._expected = {}
            self._handle.cursor.connection.rollback()
        finally:
            self._locks.end_transaction()

    def suspend(self) -> None:
        self._handle.suspend()

    def resume(self) -> None:
        self._handle.resume()

    def close(self) -> None:
        self._handle.close()

    def has_tables(self) -> bool:
        return bool(self._execute("SELECT 1 FROM sqlite_master WHERE name = 'lake'", {})[1])

    def prepare_new(self) -> None:
        """Do nothing: opening the file has prepared it."""

    def reclaim_space(self) -> None:
        """Shrink the file, and empty the write-ahead log unless a reader is using it just then."""
        self._locks.begin_writing(LOCK_TIMEOUT_SECONDS)
        # Moving pages goes through the log, so on a full disk it must be done in steps.
        step = f"PRAGMA incremental_vacuum({_RECLAIMED_PAGES}); PRAGMA wal_checkpoint(TRUNCATE)"
        [(free_pages,)] = self._handle.run("PRAGMA freelist_count")
        is_tight = shutil.disk_usage(self._handle.path.parent).free < free_pages * _PAGE_BYTES * 2
        for _ in range(free_pages // _RECLAIMED_PAGES if is_tight else 0):
            self._handle.cursor.executescript(step)
        self._handle.cursor.executescript(
            "PRAGMA incremental_vacuum; PRAGMA wal_checkpoint(TRUNCATE)"
        )

    def integrity_problems(self) -> list[str]:
        return [text for (text,) in self._execute("PRAGMA integrity_check", {})[1] if text != "ok"]
