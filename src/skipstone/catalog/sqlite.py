"""Opens a catalog in SQLite, and explains SQLite's errors."""

import shutil
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from skipstone.errors import AccessError, CorruptionError, OperationalError

LOCK_TIMEOUT_SECONDS = 60
_LONGEST_PAUSE = 0.004
_LITTLE_SPACE = 64 << 10


class UnknownOutcomeError(OperationalError):
    """A commit failed in a way that may still have stored it, so its files must stay."""


def open_engine(path: Path, read_only: bool) -> sa.Engine:
    def connect() -> sqlite3.Connection:
        connection = sqlite3.connect(
            f"{path.as_uri()}?mode={'ro' if read_only else 'rwc'}",
            uri=True,
            timeout=LOCK_TIMEOUT_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )
        connection.execute("PRAGMA synchronous = FULL")
        return connection

    return sa.create_engine("sqlite://", creator=connect, poolclass=sa.NullPool, paramstyle="named")


def prepare_new(cursor: Any) -> None:
    """Let the file shrink, and switch to the write-ahead log, in which readers never wait."""
    _when_free(cursor, "PRAGMA auto_vacuum = INCREMENTAL")
    _when_free(cursor, "PRAGMA journal_mode = WAL")


def begin_writing(cursor: Any, patience: float) -> None:
    """SQLite's own wait for the lock ignores Ctrl-C, and its long pauses starve a process."""
    cursor.execute("PRAGMA busy_timeout = 0")
    try:
        _when_free(cursor, "BEGIN IMMEDIATE", patience)
    finally:
        cursor.execute(f"PRAGMA busy_timeout = {LOCK_TIMEOUT_SECONDS * 1000}")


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


def give_back_space(cursor: Any) -> None:
    """Outside a transaction. The log stays as it is if a reader is using it just then."""
    cursor.executescript(
        "PRAGMA incremental_vacuum; PRAGMA busy_timeout = 100; PRAGMA wal_checkpoint(TRUNCATE);"
        f"PRAGMA busy_timeout = {LOCK_TIMEOUT_SECONDS * 1000}"
    )


def damage(cursor: Any) -> list[str]:
    return [text for (text,) in cursor.execute("PRAGMA integrity_check") if text != "ok"]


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
