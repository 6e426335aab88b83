"""The accounts as a server holds them: one lake for all of an account's sessions."""

from __future__ import annotations

import logging
import threading
from contextlib import closing

from skipstone.client.local import LocalBackend
from skipstone.common.identifiers import fold_case
from skipstone.errors import Error
from skipstone.server import metrics
from skipstone.statements.context.connection_state import ConnectionState
from skipstone.store.config import ConnectOptions
from skipstone.store.interrupts import InterruptibleCall
from skipstone.table.lake import Restrictions, SharedLake
from skipstone.table.tenancy import Tenancy

_log = logging.getLogger("skipstone.maintenance")


class Tenant:
    """A statement runs while it has one of the `turns`."""

    def __init__(self, settings: ConnectOptions, lake: SharedLake, concurrency: int) -> None:
        self.settings, self.lake = settings, lake
        self.turns = threading.Semaphore(concurrency)
        self.is_gone = False
        self._job = threading.Thread()
        self._compaction = InterruptibleCall()
        self._tidy_at, self._last_failure = 0, ""

    def maintain(self) -> None:
        """As `skipstone compact --watch` does. On a thread, so that it holds up no other."""
        if not self._job.is_alive() and self.lake.catalog.snapshot().version != self._tidy_at:
            self._job = threading.Thread(target=self._compact, daemon=True)
            self._job.start()

    def close(self) -> None:
        self.is_gone = True
        self._compaction.interrupt()
        if self._job.is_alive():
            self._job.join()
        self.lake.close()

    def _compact(self) -> None:
        try:
            version = self.lake.catalog.snapshot().version
            as_owner = Restrictions.for_owner(read_only=self.settings.read_only)
            state = ConnectionState(self.settings, self.lake, as_owner, owns_lake=False)
            with closing(LocalBackend(state)) as worker, self._compaction:
                commits = worker.compact(worker.new_scope(None), None, None, {}, "minor")
            metrics.MAINTENANCE.inc(commits)
            self._tidy_at, self._last_failure = 0 if commits else version, ""
        except Error as error:
            if str(error) != self._last_failure and not self.is_gone:
                _log.warning('Put off in account "%s": %s', self.lake.account.name, error)
            self._last_failure = str(error)


class Tenants:
    """`settings` are those of each engine."""

    def __init__(self, settings: ConnectOptions, default: SharedLake, concurrency: int) -> None:
        self.tenancy = Tenancy(default)
        self._settings, self._concurrency = settings, concurrency
        self._open: dict[str, Tenant] = {}
        self._lock = threading.Lock()

    def find(self, name: str) -> Tenant | None:
        if (account := self.tenancy.all().get(fold_case(name))) is None:
            return None
        with self._lock:
            if (tenant := self._open.get(account.id)) is None:
                lake = self.tenancy.open(account)
                tenant = self._open[account.id] = Tenant(self._settings, lake, self._concurrency)
        return tenant

    def names(self) -> list[str]:
        """Of those that there are now. The dropped ones are closed."""
        with self._lock:
            accounts = self.tenancy.all().values()
            dropped = self._open.keys() - {each.id for each in accounts}
            gone = [self._open.pop(id_) for id_ in dropped]
        for tenant in gone:
            tenant.close()
        return [each.name for each in accounts]

    def close(self) -> None:
        for tenant in self._open.values():
            tenant.close()
        self.tenancy.default.close()
