"""The core of a worker, which its front ends share: accounts, logins, sessions.

Each login gets a `ServerSession`, which later calls find by its token. A *tenant* is an account
that the server has open.
"""

from __future__ import annotations

import logging
import secrets
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import pyarrow as pa

from skipstone.engine.engine import release_freed_memory
from skipstone.errors import AccessError, Error, OperationalError
from skipstone.server import metrics
from skipstone.server.limits import MAX_LOGINS, MAX_SESSIONS, SHUTDOWN_GRACE, Limits
from skipstone.server.logins import Logins
from skipstone.server.requests import StoppingError, Watchdog
from skipstone.server.session import ServerSession
from skipstone.server.tenants import Tenant, Tenants
from skipstone.server.workers import Worker
from skipstone.store.config import ConnectOptions, StorageContext
from skipstone.store.memory_budget import MemoryBudget
from skipstone.table.lake import SharedLake

_log = logging.getLogger("skipstone.server")
_HOUSEKEEPING_SECONDS = 1
_PERMIT_SECONDS = 0.01

LOGIN_ENDED = "The login has ended. Log in again."


class LoginError(AccessError):
    """The caller is not authenticated: the password is wrong, or the login has ended."""


class Service:
    """Logs users in, and owns their sessions and the open accounts. Each worker has one.

    Once a second, a housekeeping thread ends expired sessions, closes idle DuckDBs, and in the
    first worker starts the compaction that is due.
    """

    def __init__(self, options: ConnectOptions, limits: Limits, worker: Worker) -> None:
        options = replace(
            options,
            memory=MemoryBudget.from_limit(limits.memory // worker.count)._replace(
                engine_bytes=limits.query_memory
            ),
        )
        self.limits, self.worker = limits, worker
        default = SharedLake(StorageContext(options))
        self.tenants = Tenants(options, default, limits.concurrency, worker)
        self._logins = Logins(self.tenants, worker)
        self._watchdog = Watchdog(limits, worker)
        self._sessions: dict[str, ServerSession] = {}
        self._is_closed = threading.Event()
        self._housekeeper = threading.Thread(target=self._housekeep_until_closed, daemon=True)
        self._housekeeper.start()

    def check_health(self) -> None:
        """Raise if the server is stopping, or cannot read its catalog."""
        if self._watchdog.is_closing:
            raise StoppingError
        self.tenants.tenancy.default.catalog.snapshot()

    def log_in(self, login: str, password: str, *, read_only: bool) -> ServerSession:
        """Check a password, and return a new session. Raise LoginError if it is refused."""
        if self._watchdog.is_closing:
            raise StoppingError
        if (
            self._watchdog.memory_limit.is_tight
        ):  # hashing needs memory that DuckDB may have retained
            self._watchdog.memory_limit.recover()
        try:
            tenant, user = self._logins.check(login, password)
        except AccessError as error:
            raise LoginError(str(error)) from None
        except Error as error:  # its text is not for a caller who has not logged in
            _log.warning("A login could not be checked: %s", error)
            raise OperationalError("The server cannot check logins just now.") from None
        own = [each for each in self._all() if each.user.id == user.id and not each.has_expired]
        if len(own) >= MAX_LOGINS // self.worker.count:
            min(own, key=lambda each: each.last_used).end()
        token = f"{self.worker.number}.{secrets.token_urlsafe(32)}"
        session = self._sessions[token] = ServerSession(
            token, tenant, user, self.limits, self._watchdog, self._make_room, read_only=read_only
        )
        self._count_sessions()
        return session

    def worker_of(self, token: str) -> int:
        """Return the number of the worker that has issued a token, or else this worker's."""
        numbers = {str(each): each for each in range(self.worker.count)}
        return numbers.get(token.partition(".")[0], self.worker.number)

    def find_session(self, token: str) -> ServerSession:
        """Return the session of a token, or raise LoginError if it is no longer valid."""
        if (session := self._sessions.get(token)) is None or not session.is_valid():
            raise LoginError(LOGIN_ENDED)
        return session

    def close(self) -> None:
        """Give running statements some time to finish, and roll back the open transactions."""
        self._watchdog.close(SHUTDOWN_GRACE)
        self._is_closed.set()
        self._housekeeper.join()
        for session in self._all():
            session.close()
        self.tenants.close()

    def _all(self) -> list[ServerSession]:
        return list(self._sessions.copy().values())

    def _make_room(self, tenant: Tenant) -> None:
        """Take a permit for a DuckDB, if need be from the longest idle one, or raise."""
        while not tenant.engines.acquire(timeout=_PERMIT_SECONDS):
            others = [each for each in self._all() if each.tenant is tenant and each.has_engine]
            oldest_first = sorted(others, key=lambda each: each.last_used)
            if not any(each.close_engine_if_idle(0) for each in oldest_first):
                raise OperationalError(
                    f"The account has {MAX_SESSIONS} sessions in use. Close some."
                )

    def _count_sessions(self) -> None:
        metrics.SESSIONS.set(sum(not each.has_expired for each in self._all()))

    def _housekeep_until_closed(self) -> None:
        last_failures: list[str] = []
        while not self._is_closed.wait(_HOUSEKEEPING_SECONDS):
            failures = self._housekeep()
            for failure in (each for each in failures if each not in last_failures):
                _log.warning("Housekeeping was deferred: %s", failure)
            last_failures = failures

    def _housekeep(self) -> list[str]:
        """Do one round of housekeeping, and return the messages of what failed.

        A failure in one session or account does not hold up the others.
        """
        failures: list[str] = []
        self._logins.forget_old()
        for session in self._all():
            with _recording_failure(failures):
                self._expire(session)
        self._count_sessions()
        with _recording_failure(failures):
            if self._watchdog.memory_limit.is_tight:
                release_freed_memory()
            pa.system_memory_pool().release_unused()  # what closed engines left in the C heap
            for name in self.tenants.names():
                with _recording_failure(failures):
                    if not self.worker.number and (tenant := self.tenants.find(name)):
                        tenant.maintain()
        return failures

    def _expire(self, session: ServerSession) -> None:
        """End a session whose login is over, and forget it once its DuckDB is closed.

        Also close the DuckDB of a session that is only idle.
        """
        if session.has_engine and not session.has_expired and not session.is_valid():
            session.results.drop_idle(0)  # its user has been dropped, or has a new password
            session.end()
        if (has_expired := session.has_expired) and not session.is_busy:
            session.end()
        if session.close_engine_if_idle() and has_expired:
            del self._sessions[session.token]


@contextmanager
def _recording_failure(failures: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        failures.append(str(error) if isinstance(error, Error) else repr(error))
