"""Opens a catalog in SQLite, and explains SQLite's errors."""

import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa

from skipstone.errors import AccessError, CorruptionError, OperationalError

LOCK_TIMEOUT_SECONDS = 60
_LITTLE_SPACE = 64 << 10


class UnknownOutcomeError(OperationalError):
    """A commit failed in a way that may still have stored it, so its files must stay."""


def open_database(path: Path, read_only: bool) -> sa.Engine:
    def connect() -> sqlite3.Connection:
        connection = sqlite3.connect(
            f"{path.as_uri()}?mode={'ro' if read_only else 'rwc'}",
            uri=True,
            timeout=LOCK_TIMEOUT_SECONDS,
            # SQLite ignores the timeout when a reading transaction turns into a writing one.
            isolation_level="IMMEDIATE",
            check_same_thread=False,
        )
        connection.execute("PRAGMA synchronous = FULL")
        return connection

    return sa.create_engine("sqlite://", creator=connect, poolclass=sa.QueuePool, max_overflow=-1)


def begin_creation(connection: sa.Connection) -> None:
    """Switch to the write-ahead log, in which readers never wait, and take the write lock."""
    deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
    while True:
        try:
            connection.exec_driver_sql("PRAGMA journal_mode = WAL")
            break
        except sa.exc.OperationalError as error:
            # This switch does not wait for other processes that are creating the same lake.
            if _code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
    connection.exec_driver_sql("BEGIN IMMEDIATE")


@contextmanager
def explained(path: Path, committing: bool = False) -> Iterator[None]:
    try:
        yield
    except (sa.exc.DBAPIError, sqlite3.Error) as error:
        code, cause = _code(error), getattr(error, "orig", error)
        if code == sqlite3.SQLITE_IOERR and shutil.disk_usage(path.parent).free < _LITTLE_SPACE:
            cause = "the disk is full"
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_ERROR):
            raise CorruptionError(f'The catalog "{path}" is damaged: {cause}.') from error
        if code in (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_PERM):
            raise AccessError(f'Cannot write the catalog "{path}": {cause}.') from error
        if committing and code != sqlite3.SQLITE_FULL:
            raise UnknownOutcomeError(
                f'The commit to the catalog "{path}" failed: {cause}. It is stored whole or not '
                "at all; reconnect to see which."
            ) from error
        raise OperationalError(f'Cannot use the catalog "{path}": {cause}.') from error


def _code(error: Exception) -> int:
    extended: int = getattr(getattr(error, "orig", error), "sqlite_errorcode", 0)
    return extended & 0xFF
