"""The core of a server, which Flight and the web console share: accounts, logins, sessions.

Each login gets a `ServerSession`, which later calls find by its token. A *tenant* is an account
that the server has open.
"""

from __future__ import annotations

import logging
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
from skipstone.store.config import ConnectOptions, StorageContext
from skipstone.store.memory_budget import MemoryBudget
from skipstone.table.lake import SharedLake

_log = logging.getLogger("skipstone.server")
_HOUSEKEEPING_SECONDS = 1


class LoginError(AccessError):
    """The caller is not authenticated: the password is wrong, or the login has ended."""


class Service:
    """Logs users in, and owns their sessions and the open accounts. A server has one.

    Once a second, a housekeeping thread ends expired sessions, closes idle DuckDBs, and starts the
    compaction that is due.
    """

    def __init__(self, options: ConnectOptions, limits: Limits) -> None:
        options = replace(
            options,
            memory=MemoryBudget.from_limit(limits.memory)._replace(
                engine_bytes=limits.query_memory
            ),
        )
        self.limits = limits
        self.tenants = Tenants(options, SharedLake(StorageContext(options)), limits.concurrency)
        self._logins = Logins(self.tenants)
        self._watchdog = Watchdog(limits)
        self._sessions: dict[str, ServerSession] = {}
        self._is_closed = threading.Event()
        self._housekeeper = threading.Thread(target=self._housekeep_until_closed, daemon=True)
        self._housekeeper.start()
        metrics.SESSIONS.set_function(lambda: sum(not each.has_expired for each in self._all()))

    def has_users(self) -> bool:
        tenants = filter(None, map(self.tenants.find, self.tenants.names()))
        return any(each.lake.catalog.principal_store.latest().users for each in tenants)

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
        if len(own) >= MAX_LOGINS:
            min(own, key=lambda each: each.last_used).end()
        session = ServerSession(
            tenant, user, self.limits, self._watchdog, self._make_room, read_only=read_only
        )
        self._sessions[session.token] = session
        return session

    def find_session(self, token: str) -> ServerSession:
        """Return the session of a token, or raise LoginError if it is no longer valid."""
        if (session := self._sessions.get(token)) is None or not session.is_valid():
            raise LoginError("The login has ended. Log in again.")
        return session

    def close(self) -> None:
        """Give running statements some time to finish, and roll back the open transactions."""
        self._watchdog.close(SHUTDOWN_GRACE)
        self._is_closed.set()
        self._housekeeper.join()
        for session in self._all():
            session.results.drop_idle(0)
            session.end()
            session.close_engine_if_idle()
        self.tenants.close()

    def _all(self) -> list[ServerSession]:
        return list(self._sessions.copy().values())

    def _make_room(self, tenant: Tenant) -> None:
        """Close the account's least recently used idle DuckDB if it has too many, or raise."""
        others = [each for each in self._all() if each.tenant is tenant and each.has_engine]
        oldest_first = sorted(others, key=lambda each: each.last_used)
        if len(others) >= MAX_SESSIONS and not any(
            each.close_engine_if_idle(0) for each in oldest_first
        ):
            raise OperationalError(f"The account has {MAX_SESSIONS} sessions in use. Close some.")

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
        with _recording_failure(failures):
            if self._watchdog.memory_limit.is_tight:
                release_freed_memory()
            pa.system_memory_pool().release_unused()  # what closed engines left in the C heap
            for name in self.tenants.names():
                with _recording_failure(failures):
                    if tenant := self.tenants.find(name):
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
