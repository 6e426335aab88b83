"""Opens and closes a SQLite catalog, so that no connection is left with files that others replace.

The first connection checks SQLite's write-ahead log ("the log" here), and the last one moves the
log into the database and deletes the log. In between, each connection holds the file locks of
locks.py, which keep the log in place.

The hard case is a program that also opens the catalog itself, through sqlite3. Closing any
descriptor of a file drops all of the process's POSIX locks on that file, so Skipstone's descriptors
cannot always be closed at once.

On a read-only mount, SQLite cannot create the log. While there is none, the database is opened as
immutable, and each transaction keeps writers, who may use another mount, from opening it.
"""

from __future__ import annotations

import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from skipstone.catalog.db.connection import LOCK_TIMEOUT_SECONDS, Record
from skipstone.catalog.db.pool import delaying_forks
from skipstone.catalog.db.sqlite import host_claim
from skipstone.catalog.db.sqlite.locks import CatalogLocks, lock_attempts
from skipstone.catalog.db.sqlite.wal_check import check_log, mark_index
from skipstone.errors import CorruptionError, OperationalError
from skipstone.store.forks import OwningProcess, never_destroy_in_forks

_BUSY_SECONDS = 0.1
_CLOSING_SECONDS = 1
_POLL_SECONDS = 0.1
_LOG_PAGES = 256
_FAILURES = OperationalError, OSError, sqlite3.Error

_Resource = CatalogLocks | sqlite3.Connection | sqlite3.Cursor

_open_handles: weakref.WeakSet[SqliteHandle] = weakref.WeakSet()
_inherited_inodes: set[int] = set()


def error_code(error: Exception) -> int:
    """Return SQLite's primary result code for an error, or 0 if it has none."""
    extended: int = getattr(error, "sqlite_errorcode", 0)
    return extended & 0xFF


class SqliteHandle:
    """One SQLite connection to the catalog, together with its `CatalogLocks`.

    While it is suspended, SQLite is closed and the locks stay.
    """

    cursor: sqlite3.Cursor

    def __init__(self, path: Path, read_only: bool) -> None:
        self.locks = CatalogLocks(path)
        self.path, self._read_only = path, read_only
        self._immutable_since: int | None = None  # the file's change time, if opened as immutable
        # Closed last to first. So if the handle is just dropped, SQLite leaves the log as it is.
        self._resources: list[_Resource] = [self.locks]
        self._close_resources = weakref.finalize(self, _close_from, self._resources, 0)
        self._close_resources.atexit = False
        try:
            with self.locks.opening():
                self._open_first_time()
        except BaseException:
            self.suspend()
            if self.locks.has_lost_index:
                self._defer_unlock()
            else:
                self._close_resources()
            raise

    @property
    def is_suspended(self) -> bool:
        return len(self._resources) <= 1

    def run(
        self, sql: str, values: Record | tuple[()] = (), timeout: float = LOCK_TIMEOUT_SECONDS
    ) -> list[Any]:
        """Run a statement and return its rows, waiting up to `timeout` seconds if SQLite is busy.

        It is busy if another program, such as SQLite's shell, holds SQLite's own locks.
        """
        for _ in lock_attempts(timeout):
            try:
                return self.cursor.execute(sql, values).fetchall()
            except sqlite3.OperationalError as error:
                if error_code(error) != sqlite3.SQLITE_BUSY:
                    raise
            except UnicodeDecodeError as error:  # SQLite's message quotes a damaged schema
                raise CorruptionError(f'The catalog "{self.path}" is damaged.') from error
        raise OperationalError(f'Another program has kept the catalog "{self.path}" locked.')

    def begin_reading(self) -> None:
        """Keep the database's pages from being overwritten, until `locks.end_transaction`."""
        if self._immutable_since is None:
            self.locks.begin_reading()
            return
        self.locks.begin_reading_without_log()
        if self._immutable_since != self._change_time_if_immutable():
            self.suspend()
            self._reopen()

    def suspend(self) -> None:
        _close_from(self._resources, 1)

    def resume(self) -> None:
        if self.is_suspended:
            with self.locks.opening():
                self._reopen()

    def close(self) -> None:
        """Close SQLite, and then release the locks: at once, or when that has become safe."""
        end: Callable[[], object] = self._close_resources
        try:
            with suppress(*_FAILURES), self.locks.opening(_CLOSING_SECONDS):
                _open_handles.discard(self)
                self._reopen()
                self.locks.unpin_wal()
                self.suspend()
                is_last = all(each.locks.inode != self.locks.inode for each in list(_open_handles))
                if not self.locks.is_open_here():
                    self._release_host()
                elif is_last:
                    self.locks.pin_wal()
                    end = self._defer_unlock
                elif self.locks.has_readers():  # closing our descriptors would drop their locks
                    # The lambda keeps this handle alive, and so its finalizer from running early.
                    end = partial(
                        _when_unneeded, self.locks.has_readers, lambda: self._close_resources()
                    )
        finally:
            _open_handles.discard(self)
            end()

    def disown(self) -> None:
        """Give up the inherited handle in a forked child.

        Unless the handle was suspended, the child may never open this catalog, since SQLite would
        share the inherited state with the new connection.
        """
        if not self.is_suspended:
            _inherited_inodes.add(self.locks.inode)
        self.locks.close()  # or the locks would outlive the parent

    def _open_first_time(self) -> None:
        if self.locks.inode in _inherited_inodes:
            raise OperationalError(
                f'This process was forked during a transaction on the catalog "{self.path}", and '
                "so cannot use it. Start the process in another way, such as by spawning."
            )
        host_claim.claim(self.path, is_in_use := self.locks.is_in_use())
        try:
            self.locks.check_others()
            if not is_in_use:
                check_log(self.path)
            self._connect()
        except BaseException:
            self._release_host()
            raise
        if not is_in_use:
            mark_index(self.path)
        _open_handles.add(never_destroy_in_forks(self))

    def _reopen(self) -> None:
        """Check that the files are still the same, and open SQLite again if it is suspended."""
        self.locks.check_files()
        if self.is_suspended:
            try:
                self._connect()
            except BaseException:
                self.suspend()
                raise

    def _change_time_if_immutable(self) -> int | None:
        if os.access(self.path.parent, os.W_OK) or os.path.exists(f"{self.path}-wal"):
            return None
        return self.path.stat().st_ctime_ns

    def _connect(self) -> None:
        self._immutable_since = self._change_time_if_immutable() if self._read_only else None
        mode = "rw" if not self._read_only else "ro&immutable=1" if self._immutable_since else "ro"
        raw = sqlite3.connect(
            f"{self.path.as_uri()}?mode={mode}",
            uri=True,
            timeout=_BUSY_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )
        self.cursor = raw.cursor()
        self._resources += raw, self.cursor  # an open cursor would delay the closing
        self.run("PRAGMA synchronous = FULL")
        # Erased values and destroyed keys must not linger in free space. Builds differ in this.
        self.run("PRAGMA secure_delete = ON")
        if self.locks.may_write and not self._read_only:
            if self.run("PRAGMA page_count") == [(0,)]:
                self.run("PRAGMA auto_vacuum = INCREMENTAL")  # so that the file can shrink
            self.run("PRAGMA journal_mode = WAL")
            # On a full disk, the reserve must hold what the log has yet to move into the database.
            self.run(f"PRAGMA wal_autocheckpoint = {_LOG_PAGES}")
        self.run("PRAGMA schema_version")  # the first read opens the log
        if self.run("PRAGMA journal_mode") == [("wal",)]:
            self.locks.pin_wal()

    def _defer_unlock(self) -> None:
        """Keep the locks until the program has closed a connection of its own, made with sqlite3.

        That connection loses its locks when our descriptors are closed. It might then take itself
        for the last one, and delete a log that has other processes' commits.
        """

        def is_needed() -> bool:
            return self.locks.is_open_here() or self.locks.has_deleted_index_here()

        def release_host() -> None:
            with suppress(*_FAILURES), self.locks.opening(timeout=0):
                self._release_host()

        def end() -> None:
            """Release the locks, but leave the log in place: a backup may be copying it."""
            at_exit()
            _open_handles.discard(self)
            self._close_resources()

        _open_handles.add(never_destroy_in_forks(self))
        at_exit = weakref.finalize(self, OwningProcess().run, release_host)
        _when_unneeded(is_needed, end)

    def _release_host(self) -> None:
        if not self.locks.has_other_connections():
            host_claim.release(self.path)


def _when_unneeded(is_needed: Callable[[], bool], end: Callable[[], object]) -> None:
    """Call `end` from another thread, once `is_needed` returns False."""

    def wait() -> None:
        while is_needed():
            time.sleep(_POLL_SECONDS)
        with delaying_forks():
            end()

    with suppress(RuntimeError):  # the program is ending
        threading.Thread(target=wait, daemon=True).start()


def _close_from(resources: list[_Resource], first: int) -> None:
    """Close and remove the resources from index `first` on, the last one first."""
    while len(resources) > first:
        resources.pop().close()


def _disown_all() -> None:
    while _open_handles:
        _open_handles.pop().disown()


os.register_at_fork(after_in_child=_disown_all)
