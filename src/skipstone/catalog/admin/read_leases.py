"""Tells VACUUM which versions long transactions and streaming results are still reading.

VACUUM leaves replaced files alone for `QUERY_GRACE_SECONDS`, so a short read tells nobody. For one
that lasts, a thread keeps a lease in the catalog. A connection that cannot write the catalog gets
only the grace period.
"""

from __future__ import annotations

import os
import threading
import time
from contextlib import suppress
from weakref import WeakKeyDictionary

import sqlalchemy as sa

from skipstone.catalog.db import commit_times
from skipstone.catalog.db.connection import CatalogConnection, parameter
from skipstone.catalog.db.database import Database
from skipstone.catalog.db.schema import leases
from skipstone.common.identifiers import new_id
from skipstone.common.weak_keys import live_keys
from skipstone.errors import Error

QUERY_GRACE_SECONDS = 3600
_RENEWAL_SECONDS = QUERY_GRACE_SECONDS / 6
_LEASE_SECONDS = 3 * _RENEWAL_SECONDS
_PREFIX = "read/"

_is_read = leases.c.work.startswith(_PREFIX)
_HELD = sa.select(leases.c.holder).where(_is_read, leases.c.expires > parameter("now"))
_CLEAR = sa.delete(leases).where(
    (leases.c.work == parameter("name")) | (_is_read & (leases.c.expires <= parameter("now")))
)
_GRANT = sa.insert(leases)

_all: WeakKeyDictionary[ReadLeases, None] = WeakKeyDictionary()
_renewers: list[threading.Thread] = []


class ReadLeases:
    """The versions that one open catalog's readers hold. A reader that is freed holds none."""

    def __init__(self, database: Database) -> None:
        self._database, self._name = database, f"{_PREFIX}{new_id()}"
        self._readers: WeakKeyDictionary[object, tuple[int, float]] = WeakKeyDictionary()
        _all[self] = None

    def hold(self, reader: object, version: int, is_past: bool = False) -> None:
        """Hold a version. A past one is leased at once, as its files may have no grace left."""
        self._readers[reader] = version, 0 if is_past else time.time()
        if is_past:
            self.renew()
        if not _renewers:
            _renewers.append(thread := threading.Thread(target=_keep_renewing, daemon=True))
            with suppress(RuntimeError):  # the program is ending
                thread.start()

    def release(self, reader: object) -> None:
        self._readers.pop(reader, None)

    def last_unread(self, connection: CatalogConnection) -> int:
        """Return the last version whose removed entries no reader, of any process, still needs."""
        leased = (int(row["holder"]) for row in connection.run(_HELD, now=time.time()))
        here = (
            each for each in live_keys(_all) if each._database.lake_id == self._database.lake_id
        )
        own = (version for each in here for version, _ in each._held())
        return min(
            [commit_times.last_version_older_than(connection, QUERY_GRACE_SECONDS), *leased, *own]
        )

    def renew(self) -> None:
        """Take a lease on the oldest version that has been held for a while, if there is one."""
        now, held = time.time(), self._held()
        if versions := [version for version, since in held if now - since > _RENEWAL_SECONDS]:
            lease = {
                "work": self._name,
                "holder": str(min(versions)),
                "expires": now + _LEASE_SECONDS,
            }
            with suppress(Error), self._database.writing() as connection:
                connection.run(_CLEAR, name=self._name, now=now)
                connection.write(_GRANT, [lease])

    def _held(self) -> list[tuple[int, float]]:
        """Return each reader's version, and since when it has held that."""
        return list(filter(None, map(self._readers.get, live_keys(self._readers))))


def _keep_renewing() -> None:
    while True:
        time.sleep(_RENEWAL_SECONDS)
        renew_all()


def renew_all() -> None:
    for each in live_keys(_all):
        each.renew()


def _forget_parents() -> None:
    _all.clear()
    _renewers.clear()


os.register_at_fork(after_in_child=_forget_parents)
