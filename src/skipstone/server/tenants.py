"""The accounts that a server has open, which are its *tenants*.

An account is a separate part of a lake, with its own tables and users. All its sessions share one
open `SharedLake`, and the server compacts its tables in the background.
"""

from __future__ import annotations

import logging
import threading
from contextlib import closing

from skipstone.client.local import LocalBackend
from skipstone.common.identifiers import fold_case
from skipstone.errors import Error
from skipstone.maintain.vacuum.auto_vacuum import look_number
from skipstone.server import metrics
from skipstone.server.limits import MAX_SESSIONS
from skipstone.server.workers import Worker
from skipstone.statements.context.connection_state import ConnectionState
from skipstone.statements.tuning.self_tuning import JOB_SHARE, is_round_due
from skipstone.store.config import ConnectOptions
from skipstone.store.interrupts import InterruptibleCall
from skipstone.table.lake import Restrictions, SharedLake
from skipstone.table.tenancy import Tenancy

_log = logging.getLogger("skipstone.maintenance")


class Tenant:
    """One open account: its shared lake, its limit on concurrency, and its background compaction.

    Attributes:
        options: The options for the DuckDB of each session.
        slots: A request holds one of these while it runs, in whichever worker.
        engines: A session holds one of these while it has a DuckDB.
        is_closed: Whether the account has been dropped, or the server is stopping.
    """

    def __init__(
        self, options: ConnectOptions, lake: SharedLake, concurrency: int, worker: Worker
    ) -> None:
        self.options, self.lake = options, lake
        self.slots = worker.semaphore(f"slots-{lake.account.id}", concurrency)
        self.engines = worker.semaphore(f"engines-{lake.account.id}", MAX_SESSIONS)
        self.is_closed = False
        self._job = threading.Thread()
        self._compaction = InterruptibleCall()
        self._idle_at: tuple[int, int] | None = None
        self._last_failure = ""

    def maintain(self) -> None:
        """Start the compaction that is due, as `skipstone compact --watch` would.

        It runs on a thread of its own, so that it holds up no other account. Nothing starts if the
        last compaction is still running, or has lately found nothing to do at the current version.
        """
        if not self._job.is_alive() and (
            (self.lake.catalog.snapshot().version, look_number()) != self._idle_at
            or is_round_due(self.lake.catalog.database)
        ):
            self._job = threading.Thread(target=self._compact, daemon=True)
            self._job.start()

    def close(self) -> None:
        self.is_closed = True
        self._compaction.interrupt()
        if self._job.is_alive():
            self._job.join()
        self.lake.close()

    def _compact(self) -> None:
        try:
            state_now = self.lake.catalog.snapshot().version, look_number()
            as_owner = Restrictions.for_owner(read_only=self.options.read_only)
            state = ConnectionState(self.options, self.lake, as_owner, owns_lake=False)
            state.tuning_share = JOB_SHARE
            with closing(LocalBackend(state)) as worker, self._compaction:
                commits = worker.compact(worker.new_scope(None), None, None, {}, "minor")
            metrics.MAINTENANCE.inc(commits)
            self._idle_at, self._last_failure = None if commits else state_now, ""
        except Error as error:
            if str(error) != self._last_failure and not self.is_closed:
                _log.warning('Deferred in account "%s": %s', self.lake.account.name, error)
            self._last_failure = str(error)


class Tenants:
    """The accounts of a server. Each is opened on first use, and closed once it is dropped.

    Args:
        options: The options for the DuckDB of each session.
        default: The lake of the default account, which lists the others.
    """

    def __init__(
        self, options: ConnectOptions, default: SharedLake, concurrency: int, worker: Worker
    ) -> None:
        self.tenancy = Tenancy(default)
        self._options, self._concurrency, self._worker = options, concurrency, worker
        self._open: dict[str, Tenant] = {}
        self._lock = threading.Lock()

    def find(self, name: str) -> Tenant | None:
        """Return the account of this name, opening it if needed, or None if there is none."""
        if (account := self.tenancy.all().get(fold_case(name))) is None:
            return None
        with self._lock:
            if (tenant := self._open.get(account.id)) is None:
                lake = self.tenancy.open(account)
                tenant = self._open[account.id] = Tenant(
                    self._options, lake, self._concurrency, self._worker
                )
        return tenant

    def names(self) -> list[str]:
        """Return the names of the accounts that exist now, and close those that were dropped."""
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
