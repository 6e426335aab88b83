"""A pool of connections to a catalog's database, none of which is open during a fork.

A child would inherit SQLite's record of its locks without the locks, or keep its parent's lock in
PostgreSQL alive. So a fork waits for the running transactions, and suspends every connection.
The parent resumes them as it needs them.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakValueDictionary

from skipstone.catalog.db.connection import LOCK_TIMEOUT_SECONDS, CatalogConnection, CatalogDriver

# A thread with a connection may be waiting for one that wants another, so the gate opens at times.
_SHUT_SECONDS = 0.05
_PAUSE_SECONDS = 0.002


class ConnectionPool:
    """After `close`, it still lends connections, but keeps none."""

    def __init__(self, server: CatalogDriver) -> None:
        self._server = server
        self._idle: list[CatalogConnection] = []
        self._is_closed = False
        _pools[id(self)] = self

    @contextmanager
    def borrow(self) -> Iterator[CatalogConnection]:
        """Lend a connection. A transaction that the borrower leaves open is rolled back."""
        gate, ticket = _gate, object()  # as in delaying_forks, but each commit is spared a context
        try:
            gate.enter(ticket)
            connection = self._take_idle() or self._server.connect()
            connection.resume()
            try:
                yield connection
            finally:
                try:
                    connection.rollback()
                except KeyboardInterrupt:  # whose traceback would keep the write lock alive
                    connection.rollback()
                    raise
                self._idle.append(connection)
                if self._is_closed:
                    self._close_idle()
        finally:
            gate.inside.pop(ticket, None)

    def close(self) -> None:
        self._is_closed = True
        with delaying_forks():
            self._close_idle()

    def suspend_idle(self) -> None:
        for connection in self._idle.copy():
            connection.suspend()

    def _close_idle(self) -> None:
        while connection := self._take_idle():
            connection.close()

    def _take_idle(self) -> CatalogConnection | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None


class _ForkBarrier:
    """Keeps threads from connections while the process forks. At other times it takes no lock.

    `inside` has the id of the thread for each ticket with which one is using a connection.
    """

    def __init__(self) -> None:
        self.inside: dict[object, int] = {}
        self._forks: list[None] = []
        self._lock = threading.RLock()

    def enter(self, ticket: object) -> None:
        self.inside[ticket] = threading.get_ident()
        if self._forks:
            del self.inside[ticket]
            with self._lock:
                self.inside[ticket] = threading.get_ident()

    def shut(self) -> None:
        """Wait for the other threads to leave, or for the time limit, and let none enter."""
        self._forks.append(None)
        self._lock.acquire()
        deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
        while not self._empties() and time.monotonic() < deadline:
            self._lock.release()
            try:
                time.sleep(_PAUSE_SECONDS)
            finally:
                self._lock.acquire()

    def open(self) -> None:
        self._forks.pop()
        self._lock.release()

    def _empties(self) -> bool:
        deadline = time.monotonic() + _SHUT_SECONDS
        while set(self.inside.copy().values()) - {threading.get_ident()}:
            if time.monotonic() > deadline:
                return False
            time.sleep(_PAUSE_SECONDS)
        return True


_pools: WeakValueDictionary[int, ConnectionPool] = WeakValueDictionary()
_gate = _ForkBarrier()


@contextmanager
def delaying_forks() -> Iterator[None]:
    """For work on a connection that no pool lends."""
    gate, ticket = _gate, object()
    try:
        gate.enter(ticket)
        yield
    finally:
        gate.inside.pop(ticket, None)


def _before_fork() -> None:
    _gate.shut()
    for reference in _pools.valuerefs():
        if pool := reference():
            pool.suspend_idle()


def _in_child() -> None:
    global _gate
    _gate = _ForkBarrier()
    _pools.clear()


os.register_at_fork(
    before=_before_fork, after_in_parent=lambda: _gate.open(), after_in_child=_in_child
)
