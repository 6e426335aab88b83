"""A pool of connections to a catalog's database, none of which is open during a fork.

A child would inherit SQLite's record of its locks without the locks, or keep its parent's lock in
PostgreSQL alive. So a fork waits for the running transactions, and suspends every connection.
The parent reopens each connection when it next needs it.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

import sqlalchemy as sa

from skipstone.catalog.db.connection import (
    LOCK_TIMEOUT_SECONDS,
    CatalogConnection,
    CatalogDriver,
    Translate,
)

# A thread that has a connection may be waiting for a thread that needs one. So a fork that is
# waiting for the first thread must open the barrier after this long, and then shut it again.
_SHUT_SECONDS = 0.05
_PAUSE_SECONDS = 0.002


class ConnectionPool:
    """The idle connections to one catalog. After `close`, it still lends, but keeps none."""

    def __init__(self, driver: CatalogDriver) -> None:
        self._driver = driver
        self._idle: list[CatalogConnection] = []
        self._is_closed = False
        _pools[id(self)] = self

    @contextmanager
    def borrow(self) -> Iterator[CatalogConnection]:
        """Lend a connection. A transaction that the borrower leaves open is rolled back."""
        barrier, ticket = _barrier, object()  # delaying_forks, inlined for speed
        try:
            barrier.enter(ticket)
            connection = self._take()
            try:
                yield connection
            finally:
                self._give_back(connection)
        finally:
            barrier.inside.pop(ticket, None)

    def poll(self, statement: sa.ClauseElement, translate: Translate | None) -> Any:
        """Call `poll` of a connection. Every statement does, so this saves the cost of `borrow`."""
        barrier, ticket = _barrier, object()
        try:
            barrier.enter(ticket)
            connection = self._take()
            try:
                connection.translate = translate
                return connection.poll(statement)
            finally:
                self._give_back(connection)
        finally:
            barrier.inside.pop(ticket, None)

    def close(self) -> None:
        self._is_closed = True
        with delaying_forks():
            self._close_idle()

    def suspend_idle(self) -> None:
        for connection in self._idle.copy():
            connection.suspend()

    def _take(self) -> CatalogConnection:
        connection = self._take_idle() or self._driver.connect()
        connection.resume()
        return connection

    def _give_back(self, connection: CatalogConnection) -> None:
        try:
            connection.rollback()
        except KeyboardInterrupt:  # its traceback would keep the write lock held
            connection.rollback()
            raise
        self._idle.append(connection)
        if self._is_closed:
            self._close_idle()

    def _close_idle(self) -> None:
        while connection := self._take_idle():
            connection.close()

    def _take_idle(self) -> CatalogConnection | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None


class _ForkBarrier:
    """Keeps threads from using connections while the process forks. Otherwise it takes no lock.

    Attributes:
        inside: For each use of a connection that is under way, its ticket and its thread's id.
    """

    def __init__(self) -> None:
        self.inside: dict[object, int] = {}
        self._pending_forks: list[None] = []
        self._lock = threading.RLock()

    def enter(self, ticket: object) -> None:
        """Record a use of a connection, after waiting for any fork that is under way."""
        self.inside[ticket] = threading.get_ident()
        if self._pending_forks:
            del self.inside[ticket]
            with self._lock:
                self.inside[ticket] = threading.get_ident()

    def shut(self) -> None:
        """Keep threads from entering, and wait until the others have left or time runs out."""
        self._pending_forks.append(None)
        self._lock.acquire()
        deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
        while not self._wait_until_empty() and time.monotonic() < deadline:
            self._lock.release()
            try:
                time.sleep(_PAUSE_SECONDS)
            finally:
                self._lock.acquire()

    def open(self) -> None:
        self._pending_forks.pop()
        self._lock.release()

    def _wait_until_empty(self) -> bool:
        """Wait briefly for the other threads to leave. Return whether they have."""
        deadline = time.monotonic() + _SHUT_SECONDS
        while set(self.inside.copy().values()) - {threading.get_ident()}:
            if time.monotonic() > deadline:
                return False
            time.sleep(_PAUSE_SECONDS)
        return True


_pools: WeakValueDictionary[int, ConnectionPool] = WeakValueDictionary()
_barrier = _ForkBarrier()


@contextmanager
def delaying_forks() -> Iterator[None]:
    """Make forks wait for the `with` block, which uses a connection that no pool has lent."""
    barrier, ticket = _barrier, object()
    try:
        barrier.enter(ticket)
        yield
    finally:
        barrier.inside.pop(ticket, None)


def _before_fork() -> None:
    _barrier.shut()
    for reference in _pools.valuerefs():
        if pool := reference():
            pool.suspend_idle()


def _in_child() -> None:
    global _barrier
    _barrier = _ForkBarrier()
    _pools.clear()


os.register_at_fork(
    before=_before_fork, after_in_parent=lambda: _barrier.open(), after_in_child=_in_child
)
