"""Leases, which keep two processes from doing the same piece of maintenance at once.

A lease only saves work: correctness does not depend on it. It is short, and renewed by a thread, so
that a holder that is killed soon stops holding others up.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import sqlalchemy as sa

from skipstone.catalog.db.connection import CatalogConnection, parameter
from skipstone.catalog.db.database import Database
from skipstone.catalog.db.schema import leases
from skipstone.common.identifiers import new_id
from skipstone.errors import OperationalError
from skipstone.store.interrupts import check_interrupt, uninterrupted

LEASE_SECONDS = 6.0
_RENEWALS = 3  # in each LEASE_SECONDS
_PAUSE_SECONDS = 0.02

_holder, _now = parameter("id"), parameter("now")
_IS_HELD = sa.select(sa.func.count()).where(
    leases.c.work == parameter("name"), leases.c.expires.between(_now, parameter("latest"))
)
_CLEAR = sa.delete(leases).where(leases.c.work == parameter("name"))
_GRANT = sa.insert(leases)
_RENEW = sa.update(leases).where(leases.c.holder == _holder).values(expires=parameter("until"))
_RELEASE = sa.delete(leases).where(leases.c.holder == _holder)


@contextmanager
def lease(database: Database, work: str, timeout: float = 0) -> Iterator[bool]:
    """Hold the lease named `work` for the `with` block. Yield whether the caller got it.

    Args:
        timeout: How many seconds to wait for another holder to release the lease.
    """
    holder, deadline = new_id(), time.monotonic() + timeout
    while not _take(database, work, holder):
        if time.monotonic() >= deadline:
            yield False
            return
        check_interrupt()
        time.sleep(_PAUSE_SECONDS)
    done = threading.Event()
    threading.Thread(target=_renew, args=(database, holder, done), daemon=True).start()
    try:
        yield True
    finally:
        done.set()
        with suppress(OperationalError), uninterrupted(), database.writing() as connection:
            connection.write(_RELEASE, [{"id": holder}])


def pause(database: Database, work: str, seconds: float) -> None:
    """Make `is_paused` true of this work, in every process, for so many seconds."""
    with database.writing() as connection:
        connection.write(_CLEAR, [{"name": work}])
        connection.write(_GRANT, [{"work": work, "holder": "", "expires": time.time() + seconds}])


def is_paused(database: Database, work: str, seconds: float) -> bool:
    with database.connect() as connection:
        return _is_held(connection, work, seconds)


def _take(database: Database, work: str, holder: str) -> bool:
    # Look without the write lock first, so that waiting for a lease does not hold writers up.
    with database.connect() as connection:
        if _is_held(connection, work):
            return False

    def take(connection: CatalogConnection) -> bool:
        if is_free := not _is_held(connection, work):
            grant = {"work": work, "holder": holder, "expires": time.time() + LEASE_SECONDS}
            connection.write(_CLEAR, [{"name": work}])
            connection.write(_GRANT, [grant])
        return is_free

    return database.write(take)


def _is_held(connection: CatalogConnection, work: str, seconds: float = 0) -> bool:
    """Whether someone holds the lease, which was taken for these `seconds` or the usual ones.

    A lease that expires much too late is ignored: it was taken before the clock was set back.
    """
    now = time.time()
    return bool(
        connection.value(_IS_HELD, name=work, now=now, latest=now + 2 * (seconds or LEASE_SECONDS))
    )


def _renew(database: Database, holder: str, done: threading.Event) -> None:
    while not done.wait(LEASE_SECONDS / _RENEWALS):
        with suppress(OperationalError), database.writing() as connection:
            connection.run(_RENEW, id=holder, until=time.time() + LEASE_SECONDS)
