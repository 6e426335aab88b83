"""All that the ways into a server share: its accounts, its sessions, and their upkeep."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import pyarrow as pa

from skipstone.engine.engine import give_back_memory
from skipstone.errors import AccessError, Error, OperationalError
from skipstone.server import metrics
from skipstone.server.limits import MAX_LOGINS, MAX_SESSIONS, PARTING, Limits
from skipstone.server.logins import Logins
from skipstone.server.requests import StoppingError, Watchdog
from skipstone.server.session import ServerSession
from skipstone.server.tenants import Tenant, Tenants
from skipstone.store.config import ConnectOptions, StorageContext
from skipstone.table.lake import SharedLake

_log = logging.getLogger("skipstone.server")
_ROUND_SECONDS = 1


class LoginError(AccessError):
    """The caller is not known."""


class Service:
    def __init__(self, settings: ConnectOptions, limits: Limits) -> None:
        settings = replace(settings, memory_limit=f"{limits.query_memory} B")
        self.limits = limits
        self.tenants = Tenants(settings, SharedLake(StorageContext(settings)), limits.concurrency)
        self._logins = Logins(self.tenants)
        self._watchdog = Watchdog(limits)
        self._visits: dict[str, ServerSession] = {}
        self._is_closed = threading.Event()
        self._janitor = threading.Thread(target=self._do_rounds, daemon=True)
        self._janitor.start()
        metrics.SESSIONS.set_function(lambda: sum(not each.has_expired for each in self._all()))

    def has_users(self) -> bool:
        tenants = filter(None, map(self.tenants.find, self.tenants.names()))
        return any(each.lake.catalog.principal_store.latest().users for each in tenants)

    def check_health(self) -> None:
        if self._watchdog.is_closing:
            raise StoppingError
        self.tenants.tenancy.default.catalog.snapshot()

    def log_in(self, login: str, password: str, *, read_only: bool) -> ServerSession:
        if self._watchdog.is_closing:
            raise StoppingError
        if self._watchdog.ceiling.is_near:  # a password's hash needs what DuckDB may have kept
            self._watchdog.ceiling.recover()
        try:
            tenant, user = self._logins.check(login, password)
        except AccessError as error:
            raise LoginError(str(error)) from None
        except Error as error:  # whose text is not for strangers
            _log.warning("A login could not be checked: %s", error)
            raise OperationalError("The server cannot check logins just now.") from None
        own = [each for each in self._all() if each.user.id == user.id and not each.has_expired]
        if len(own) >= MAX_LOGINS:
            min(own, key=lambda each: each.used).end()
        visit = ServerSession(
            tenant, user, self.limits, self._watchdog, self._make_room, read_only=read_only
        )
        self._visits[visit.token] = visit
        return visit

    def visit(self, token: str) -> ServerSession:
        if (visit := self._visits.get(token)) is None or not visit.is_valid():
            raise LoginError("The login has ended. Log in again.")
        return visit

    def close(self) -> None:
        """Running statements get some time to finish. Open transactions are rolled back."""
        self._watchdog.close(PARTING)
        self._is_closed.set()
        self._janitor.join()
        for visit in self._all():
            visit.results.drop_idle(0)
            visit.end()
            visit.tidy()
        self.tenants.close()

    def _all(self) -> list[ServerSession]:
        return list(self._visits.copy().values())

    def _make_room(self, tenant: Tenant) -> None:
        others = [each for each in self._all() if each.tenant is tenant and each.has_engine]
        oldest_first = sorted(others, key=lambda each: each.used)
        if len(others) >= MAX_SESSIONS and not any(each.tidy(0) for each in oldest_first):
            raise OperationalError(f"The account has {MAX_SESSIONS} sessions in use. Close some.")

    def _do_rounds(self) -> None:
        last_failures: list[str] = []
        while not self._is_closed.wait(_ROUND_SECONDS):
            failures = self._round()
            for failure in (each for each in failures if each not in last_failures):
                _log.warning("Upkeep was put off: %s", failure)
            last_failures = failures

    def _round(self) -> list[str]:
        """What went wrong. One session's or account's trouble does not hold up the others."""
        failures: list[str] = []
        self._logins.forget_old()
        for visit in self._all():
            with _noting(failures):
                self._tidy(visit)
        with _noting(failures):
            if self._watchdog.ceiling.is_near:
                give_back_memory()
            pa.system_memory_pool().release_unused()  # what closed engines left in the C heap
            for name in self.tenants.names():
                with _noting(failures):
                    if tenant := self.tenants.find(name):
                        tenant.maintain()
        return failures

    def _tidy(self, visit: ServerSession) -> None:
        if visit.has_engine and not visit.has_expired and not visit.is_valid():
            visit.results.drop_idle(0)  # its user has been dropped, or has a new password
            visit.end()
        if (has_expired := visit.has_expired) and not visit.is_busy:
            visit.end()
        if visit.tidy() and has_expired:
            del self._visits[visit.token]


@contextmanager
def _noting(failures: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        failures.append(str(error) if isinstance(error, Error) else repr(error))
