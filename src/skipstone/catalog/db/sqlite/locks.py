"""Locks on a SQLite catalog that hold whatever else the process opens and closes.

SQLite takes POSIX locks, and a process loses all of those on a file when it closes any descriptor
of it, as a copy of the lake's folder does. Another process would then delete the write-ahead log
under it, or write at the same time. So each connection also takes open file description (OFD)
locks, which belong to its own descriptor. They conflict with SQLite's, also in other programs.

    file      bytes         lock       held         so that
    database  SHARED        shared     while open   no one deletes the log as its last user
    -shm      DEAD_MAN      shared     while open   no one clears the log's index as its first user
    -shm      CHECKPOINT    shared     to read      no one overwrites the pages that are being read
    database  OPENING       exclusive  to open or close
    database  WRITING       exclusive  to write
    both      PRESENT       shared     while open   a newcomer notices if one of them was replaced

The first three are SQLite's own bytes: see https://www.sqlite.org/walformat.html. OFD locks are
taken only on Linux. Elsewhere, SQLite's own locks are all that there is.
"""

from __future__ import annotations

import fcntl
import os
import struct
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

from skipstone.catalog.db.connection import LOCK_TIMEOUT_SECONDS
from skipstone.errors import OperationalError
from skipstone.store.interrupts import check_interrupt

_SHARED = range(0x40000002, 0x40000200)
_PRESENT, _OPENING, _WRITING = (range(at, at + 1) for at in range(_SHARED.stop, _SHARED.stop + 3))
_CHECKPOINT, _DEAD_MAN, _PRESENT_IN_INDEX = range(123, 124), range(128, 129), range(129, 130)
_READERS = range(123, 128)

_INDEX_HEADER_BYTES = 96
_DESCRIPTORS = "/proc/self/fd"
_HAS_LOCKS = sys.platform == "linux"
_FLOCK = struct.Struct("hhqqi4x")  # the type, whence, start, length and process
_LONGEST_PAUSE = 0.004
_SETTLING_SECONDS = 1


def lock_attempts(timeout: float) -> Iterator[None]:
    """Yield once for each try to take a lock, with pauses between, for up to `timeout` seconds.

    A blocking lock would have no time limit, and SQLite's own wait ignores Ctrl-C.
    """
    yield
    deadline, pause = time.monotonic() + timeout, _LONGEST_PAUSE / 16
    while time.monotonic() < deadline:
        check_interrupt()
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
        yield


def _try_lock(file: FileIO, kind: int, span: range) -> bool:
    try:
        if _HAS_LOCKS:
            fcntl.fcntl(file, fcntl.F_OFD_SETLK, _FLOCK.pack(kind, 0, span.start, len(span), 0))
    except (BlockingIOError, PermissionError):
        return False
    return True


def _is_locked(file: FileIO, span: range) -> bool:
    """Whether any other descriptor has a lock on these bytes."""
    if not _HAS_LOCKS:
        return False
    request = _FLOCK.pack(fcntl.F_WRLCK, 0, span.start, len(span), 0)
    return bool(_FLOCK.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, request))[0] != fcntl.F_UNLCK)


def _has_descriptor(test: Callable[[int], bool]) -> bool:
    """Whether this process has a writable descriptor that passes the test.

    That excludes our own descriptors of the WAL index, which are read-only, and leaves SQLite's.
    """
    for descriptor in map(int, os.listdir(_DESCRIPTORS)) if _HAS_LOCKS else ():
        with suppress(OSError):  # it has been closed since
            if test(descriptor) and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_RDWR:
                return True
    return False


class CatalogLocks:
    """The OFD locks of one connection to a SQLite catalog.

    "The index" is the WAL index, the file -shm.

    Args:
        path: The database file, with no symbolic link in its path.

    Attributes:
        has_lost_index: SQLite has given this connection a deleted index, which another connection
            of this process still has open.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._index_path, self._log_path = path, f"{path}-shm", f"{path}-wal"
        self._database = FileIO(path, "r+" if os.access(path, os.W_OK) else "r")
        self._index: FileIO | None = None
        self._is_pinned = self.has_lost_index = False
        self._inodes = {str(path): os.fstat(self._database.fileno()).st_ino}
        self._transaction_lock: tuple[FileIO, range] | None = None

    @property
    def may_write(self) -> bool:
        return self._database.writable()

    @property
    def in_transaction(self) -> bool:
        return self._transaction_lock is not None

    @property
    def inode(self) -> int:
        return self._inodes[str(self._path)]

    @contextmanager
    def opening(self, timeout: float = LOCK_TIMEOUT_SECONDS) -> Iterator[None]:
        """Keep other connections from opening or closing the catalog, for the `with` block.

        Two connections do not exclude each other if neither may write the file.
        """
        kind = fcntl.F_WRLCK if self.may_write else fcntl.F_RDLCK
        try:
            self._lock(self._database, kind, _OPENING, timeout)
            yield
        finally:
            _try_lock(self._database, fcntl.F_UNLCK, _OPENING)

    def is_in_use(self) -> bool:
        """Whether another connection, of any program, has the catalog open."""
        return not _HAS_LOCKS or _is_locked(self._database, _SHARED)

    def has_other_connections(self) -> bool:
        """Whether another Skipstone connection, in any process, has the catalog open."""
        return _is_locked(self._database, _PRESENT)

    def has_readers(self) -> bool:
        """Whether any connection, of any program, is in a transaction."""
        return self._index is not None and _is_locked(self._index, _READERS)

    def is_open_here(self) -> bool:
        """Whether SQLite has the index open in this process, whose connections all share it."""
        if self._index is None or self._index.closed:
            return False
        index = os.fstat(self._index.fileno())
        return _has_descriptor(lambda each: os.path.samestat(os.fstat(each), index))

    def has_deleted_index_here(self) -> bool:
        """Whether SQLite, in this process, has an index open that has since been deleted."""
        deleted = f"{self._index_path} (deleted)"
        return _has_descriptor(lambda each: os.readlink(f"{_DESCRIPTORS}/{each}") == deleted)

    def check_others(self) -> None:
        """Raise unless the other open connections use these same files, and not deleted ones.

        If they do, their PRESENT locks are on both the database and the index, or on neither.
        """
        for _ in lock_attempts(_SETTLING_SECONDS):  # a process that ends drops its locks one by one
            has_log = self._is_index_locked(_PRESENT_IN_INDEX) and os.path.exists(self._log_path)
            if _is_locked(self._database, _PRESENT) == has_log:
                return
        raise self._replaced_error()

    def pin_wal(self) -> None:
        """Take the locks that keep the log and its index in place, until `unpin_wal`.

        Call this once SQLite has opened the log.
        """
        if self._index and os.fstat(self._index.fileno()).st_nlink == 0:
            self._index.close()  # another program was its last user, and has just deleted it
            self._index = None
        is_maintained, is_writable = (
            self._is_index_locked(_DEAD_MAN),
            os.access(self._index_path, os.W_OK),
        )
        if _HAS_LOCKS and (is_writable or not self._index) and not self.is_open_here():
            self.has_lost_index = True
            self._lock(self._database, fcntl.F_RDLCK, _SHARED)
            raise OperationalError(
                f'This process has a connection of its own to "{self._path}", through sqlite3, '
                "whose file -shm has been deleted. Close that connection, and connect again. If a "
                "fork has inherited it, close it before forking."
            )
        # An index that this user cannot write, and that no one maintains, must not seem current.
        if self._index and (is_maintained or is_writable):
            self._lock(self._database, fcntl.F_RDLCK, range(_SHARED.start, _PRESENT.stop))
            self._lock(self._index, fcntl.F_RDLCK, range(_DEAD_MAN.start, _PRESENT_IN_INDEX.stop))
            self._inodes[self._index_path] = os.fstat(self._index.fileno()).st_ino
            self._is_pinned = True

    def unpin_wal(self) -> None:
        """Let SQLite empty and delete the log, if the connection that is closing is the last."""
        _try_lock(self._database, fcntl.F_UNLCK, range(_SHARED.start, _PRESENT.stop))
        if self._index:
            _try_lock(self._index, fcntl.F_UNLCK, range(_DEAD_MAN.start, _PRESENT_IN_INDEX.stop))

    def check_files(self) -> None:
        """Raise if the database, the log or the index has been moved, replaced or deleted.

        A commit to a deleted file would be acknowledged, and lost.
        """
        for path in self._inodes:
            self._check_file(path)
        # After a stat, Linux would give the log a finer time, which makes its next sync slower.
        if self._is_pinned and not os.access(self._log_path, os.F_OK):
            raise self._replaced_error()

    def check_index(self) -> None:
        """Raise if the index has been moved, replaced or deleted.

        That is enough for a read: while the index is in place, no one commits to a replacement of
        the database or of the log.
        """
        if self._is_pinned:
            self._check_file(self._index_path)

    def index_header(self) -> bytes:
        """Return the index's header, which every commit changes, or b"" if it is not pinned."""
        if not (self._index and self._is_pinned):
            return b""
        return os.pread(self._index.fileno(), _INDEX_HEADER_BYTES, 0)

    def begin_reading(self) -> None:
        """Keep checkpoints from overwriting the database's pages, until `end_transaction`."""
        if self._index and self._is_pinned:
            self.check_index()
            self._transaction_lock = self._index, _CHECKPOINT
            self._lock(self._index, fcntl.F_RDLCK, _CHECKPOINT)

    def begin_reading_without_log(self) -> None:
        """Keep writers from opening the catalog, until `end_transaction`."""
        self._transaction_lock = self._database, _OPENING
        self._lock(self._database, fcntl.F_RDLCK, _OPENING)

    def begin_writing(self, timeout: float) -> None:
        """Take the write lock. It also protects the writer's reads, as only writers checkpoint."""
        self.check_files()
        if self.may_write:  # otherwise SQLite itself refuses the write
            self._transaction_lock = self._database, _WRITING
            self._lock(self._database, fcntl.F_WRLCK, _WRITING, timeout)

    def end_transaction(self) -> None:
        if held := self._transaction_lock:
            _try_lock(held[0], fcntl.F_UNLCK, held[1])
            self._transaction_lock = None

    def close(self) -> None:
        self._database.close()
        if self._index:
            self._index.close()

    def _check_file(self, path: str) -> None:
        try:
            if os.stat(path).st_ino == self._inodes[path]:
                return
        except OSError:
            pass
        raise self._replaced_error()

    def _is_index_locked(self, span: range) -> bool:
        """Whether another descriptor has a lock on these bytes of the index.

        The index is kept open afterwards, since closing it would drop SQLite's locks in other
        threads.
        """
        with suppress(FileNotFoundError):
            self._index = self._index or FileIO(self._index_path)
        return self._index is not None and _is_locked(self._index, span)

    def _lock(
        self, file: FileIO, kind: int, span: range, timeout: float = LOCK_TIMEOUT_SECONDS
    ) -> None:
        for _ in lock_attempts(timeout):
            if _try_lock(file, kind, span):
                return
        raise OperationalError(f'Another connection has kept the catalog "{self._path}" locked.')

    def _replaced_error(self) -> OperationalError:
        return OperationalError(
            f'The catalog "{self._path}", or its file -wal or -shm, was moved, replaced or deleted '
            "while it was open. Close every connection to it, and connect again. A catalog that is "
            "restored from a backup must not keep the -wal and -shm of the old one."
        )
