"""A catalog in SQLite."""

import shutil
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from sqlalchemy.dialects import sqlite

from skipstone.catalog.connection import (
    LOCK_TIMEOUT_SECONDS,
    Connection,
    Found,
    Record,
    UnknownOutcomeError,
)
from skipstone.errors import AccessError, CorruptionError, OperationalError

_LONGEST_PAUSE = 0.004
_LITTLE_SPACE = 64 << 10
_DIALECT = sqlite.dialect(paramstyle="named")


class Sqlite:
    def __init__(self, path: Path, read_only: bool) -> None:
        self.name = str(path)
        self._path, self._read_only = path, read_only

    def may_exist(self) -> bool:
        return self._path.exists()

    def connect(self) -> Connection:
        if not self._read_only:
            with suppress(OSError):  # it is there, or SQLite will say what is wrong
                self._path.touch(0o660, exist_ok=False)  # SQLite's own would let everyone read
        driver = sqlite3.connect(
            f"{self._path.as_uri()}?mode={'ro' if self._read_only else 'rwc'}",
            uri=True,
            timeout=LOCK_TIMEOUT_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )
        try:
            driver.execute("PRAGMA synchronous = FULL")
        except BaseException:
            driver.close()
            raise
        return _Connection(driver)

    def destroy(self) -> None:
        for ending in ("", "-wal", "-shm"):
            Path(f"{self._path}{ending}").unlink(missing_ok=True)

    @contextmanager
    def explained(self, committing: bool = False) -> Iterator[None]:
        path = self._path
        try:
            yield
        except sqlite3.Error as error:
            code, cause = _code(error), str(error)
            if code == sqlite3.SQLITE_IOERR and shutil.disk_usage(path.parent).free < _LITTLE_SPACE:
                cause = "the disk is full"
            if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
                raise CorruptionError(f'The catalog "{path}" is damaged: {cause}.') from error
            if code in (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM):
                raise AccessError(f'Cannot write the catalog "{path}": {cause}.') from error
            if committing and code != sqlite3.SQLITE_FULL:
                raise UnknownOutcomeError(
                    f'The commit to the catalog "{path}" failed: {cause}. It is stored whole or '
                    "not at all; reconnect to see which."
                ) from error
            raise OperationalError(f'Cannot use the catalog "{path}": {cause}.') from error


class _Connection(Connection):
    def __init__(self, driver: sqlite3.Connection) -> None:
        super().__init__(_DIALECT)
        self._driver, self._cursor = driver, driver.cursor()

    def _execute(self, sql: str, values: Record) -> Found:
        rows = self._cursor.execute(sql, values).fetchall()
        return [column[0] for column in self._cursor.description] if rows else [], rows

    def _write(self, sql: str, records: Sequence[Record]) -> None:
        self._cursor.executemany(sql, records)

    def begin_reading(self) -> None:
        self._cursor.execute("BEGIN")

    def begin_writing(self, patience: float) -> None:
        """SQLite's own wait for the lock ignores Ctrl-C, and its long pauses starve a process."""
        if self.unseal:  # a key that is destroyed must not linger in a free page
            self._cursor.execute("PRAGMA secure_delete = ON")
        self._cursor.execute("PRAGMA busy_timeout = 0")
        try:
            _when_free(self._cursor, "BEGIN IMMEDIATE", patience)
        finally:
            self._cursor.execute(f"PRAGMA busy_timeout = {LOCK_TIMEOUT_SECONDS * 1000}")

    def commit(self) -> None:
        self._driver.commit()

    def rollback(self) -> None:
        self._driver.rollback()

    def close(self) -> None:
        self._driver.close()

    def has_tables(self) -> bool:
        return bool(self._execute("SELECT 1 FROM sqlite_master WHERE name = 'lake'", {})[1])

    def prepare_new(self) -> None:
        """Let the file shrink, and switch to the write-ahead log, in which readers never wait."""
        _when_free(self._cursor, "PRAGMA auto_vacuum = INCREMENTAL")
        _when_free(self._cursor, "PRAGMA journal_mode = WAL")

    def give_back_space(self) -> None:
        """The log stays as it is if a reader is using it just then."""
        self._cursor.executescript(
            "PRAGMA incremental_vacuum; PRAGMA busy_timeout = 100; PRAGMA wal_checkpoint(TRUNCATE);"
            f"PRAGMA busy_timeout = {LOCK_TIMEOUT_SECONDS * 1000}"
        )

    def damage(self) -> list[str]:
        return [text for (text,) in self._cursor.execute("PRAGMA integrity_check") if text != "ok"]


def _when_free(cursor: Any, statement: str, patience: float = LOCK_TIMEOUT_SECONDS) -> None:
    deadline, pause = time.monotonic() + patience, _LONGEST_PAUSE / 16
    while True:
        try:
            cursor.execute(statement).fetchall()
            return
        except sqlite3.OperationalError as error:
            if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


def _code(error: Exception) -> int:
    extended: int = getattr(error, "sqlite_errorcode", 0)
    return extended & 0xFF
