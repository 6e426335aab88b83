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
    both      PRESENT       shared     while open   a newcomer sees if only one file is in use

The first three are SQLite's own bytes: see https://www.sqlite.org/walformat.html. Where the system
has no such locks, SQLite's are all that there is.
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


def attempts(patience: float) -> Iterator[None]:
    """Yield once for each try of a lock, with pauses between them, for so many seconds.

    A blocking lock would have no time limit, and SQLite's own wait ignores Ctrl-C.
    """
    yield
    deadline, pause = time.monotonic() + patience, _LONGEST_PAUSE / 16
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
    """Whether any other descriptor has a lock there."""
    if not _HAS_LOCKS:
        return False
    asked = _FLOCK.pack(fcntl.F_WRLCK, 0, span.start, len(span), 0)
    return bool(_FLOCK.unpack(fcntl.fcntl(file, fcntl.F_OFD_GETLK, asked))[0] != fcntl.F_UNLCK)


def _has_descriptor(test: Callable[[int], bool]) -> bool:
    """Whether one that is open for writing passes the test. Ours of the index are only to read."""
    for descriptor in map(int, os.listdir(_DESCRIPTORS)) if _HAS_LOCKS else ():
        with suppress(OSError):  # it has been closed since
            if test(descriptor) and fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_RDWR:
                return True
    return False


class CatalogLocks:
    """One connection's locks. `path` is that of the database, with no symbolic link in it.

    If it `has_lost_index`, SQLite has given it a deleted one, which this process still has open.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._index_path, self._log_path = path, f"{path}-shm", f"{path}-wal"
        self._database = FileIO(path, "r+" if os.access(path, os.W_OK) else "r")
        self._index: FileIO | None = None
        self._has_joined = self.has_lost_index = False
        self._inodes = {str(path): os.fstat(self._database.fileno()).st_ino}
        self._for_transaction: tuple[FileIO, range] | None = None

    @property
    def may_write(self) -> bool:
        return self._database.writable()

    @property
    def in_transaction(self) -> bool:
        return self._for_transaction is not None

    @property
    def inode(self) -> int:
        return self._inodes[str(self._path)]

    @contextmanager
    def opening(self, patience: float = LOCK_TIMEOUT_SECONDS) -> Iterator[None]:
        """Meanwhile, no other connection opens or closes, unless neither user may write."""
        kind = fcntl.F_WRLCK if self.may_write else fcntl.F_RDLCK
        try:
            self._lock(self._database, kind, _OPENING, patience)
            yield
        finally:
            _try_lock(self._database, fcntl.F_UNLCK, _OPENING)

    def is_in_use(self) -> bool:
        """Whether another connection, of any program, has the catalog open."""
        return not _HAS_LOCKS or _is_locked(self._database, _SHARED)

    def has_company(self) -> bool:
        """Whether another connection of Skipstone's has the catalog open."""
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
        deleted = f"{self._index_path} (deleted)"
        return _has_descriptor(lambda each: os.readlink(f"{_DESCRIPTORS}/{each}") == deleted)

    def check_others(self) -> None:
        """The connections that are open must be using these same files, and not deleted ones."""
        for _ in attempts(_SETTLING_SECONDS):  # a process that ends drops its locks one by one
            has_log = self._index_has(_PRESENT_IN_INDEX) and os.path.exists(self._log_path)
            if _is_locked(self._database, _PRESENT) == has_log:
                return
        raise self._replaced()

    def join(self) -> None:
        """Once SQLite has opened the log: keep that and its index as they are, until `leave`."""
        if self._index and os.fstat(self._index.fileno()).st_nlink == 0:
            self._index.close()  # another program was its last user, and has just deleted it
            self._index = None
        is_kept_up, is_writable = self._index_has(_DEAD_MAN), os.access(self._index_path, os.W_OK)
        if _HAS_LOCKS and (is_writable or not self._index) and not self.is_open_here():
            self.has_lost_index = True
            self._lock(self._database, fcntl.F_RDLCK, _SHARED)
            raise OperationalError(
                f'This process has a connection of its own to "{self._path}", through sqlite3, '
                "whose file -shm has been deleted. Close that connection, and connect again. If a "
                "fork has inherited it, close it before forking."
            )
        # An index that this user cannot write, and no one keeps up, must not seem to be current.
        if self._index and (is_kept_up or is_writable):
            self._lock(self._database, fcntl.F_RDLCK, range(_SHARED.start, _PRESENT.stop))
            self._lock(self._index, fcntl.F_RDLCK, range(_DEAD_MAN.start, _PRESENT_IN_INDEX.stop))
            self._inodes[self._index_path] = os.fstat(self._index.fileno()).st_ino
            self._has_joined = True

    def leave(self) -> None:
        """Let SQLite empty and delete the log, if the connection that is closing is the last."""
        _try_lock(self._database, fcntl.F_UNLCK, range(_SHARED.start, _PRESENT.stop))
        if self._index:
            _try_lock(self._index, fcntl.F_UNLCK, range(_DEAD_MAN.start, _PRESENT_IN_INDEX.stop))

    def check_files(self) -> None:
        """A commit to a file that has been deleted would be acknowledged, and lost."""
        for path in self._inodes:
            self._check_file(path)
        # After a stat, Linux would give the log a finer time, which makes its next sync slower.
        if self._has_joined and not os.access(self._log_path, os.F_OK):
            raise self._replaced()

    def check_index(self) -> None:
        """Enough for a read: while the index is in place, no one writes to any other files."""
        if self._has_joined:
            self._check_file(self._index_path)

    def index_header(self) -> bytes:
        """The header of the log's index, which every commit changes; or nothing."""
        if not (self._index and self._has_joined):
            return b""
        return os.pread(self._index.fileno(), _INDEX_HEADER_BYTES, 0)

    def begin_reading(self) -> None:
        if self._index and self._has_joined:
            self.check_index()
            self._for_transaction = self._index, _CHECKPOINT
            self._lock(self._index, fcntl.F_RDLCK, _CHECKPOINT)

    def begin_writing(self, patience: float) -> None:
        """Only a writer checkpoints, so this also protects what it reads."""
        self.check_files()
        if self.may_write:  # or SQLite refuses
            self._for_transaction = self._database, _WRITING
            self._lock(self._database, fcntl.F_WRLCK, _WRITING, patience)

    def end_transaction(self) -> None:
        if held := self._for_transaction:
            _try_lock(held[0], fcntl.F_UNLCK, held[1])
            self._for_transaction = None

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
        raise self._replaced()

    def _index_has(self, span: range) -> bool:
        """The file is kept open, since closing it would drop SQLite's locks in other threads."""
        with suppress(FileNotFoundError):
            self._index = self._index or FileIO(self._index_path)
        return self._index is not None and _is_locked(self._index, span)

    def _lock(
        self, file: FileIO, kind: int, span: range, patience: float = LOCK_TIMEOUT_SECONDS
    ) -> None:
        for _ in attempts(patience):
            if _try_lock(file, kind, span):
                return
        raise OperationalError(f'Another connection has kept the catalog "{self._path}" locked.')

    def _replaced(self) -> OperationalError:
        return OperationalError(
            f'The catalog "{self._path}", or its file -wal or -shm, was moved, replaced or deleted '
            "while it was open. Close every connection to it, and connect again. A catalog that is "
            "restored from a backup must not keep the -wal and -shm of the old one."
        )
