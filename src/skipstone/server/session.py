"""A server's session: one login, with a DuckDB of its own that runs one request at a time.

A *request* is one piece of work, such as a statement or one batch of its result. Since no DuckDB is
shared, a memory limit or an interruption affects only one statement, and nothing that one user's
DuckDB has seen can reach another user.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from skipstone.catalog.admin.usage import Usage
from skipstone.client.local import LocalBackend
from skipstone.errors import Error, OperationalError
from skipstone.model.state.privileges import Principal
from skipstone.server.limits import (
    IDLE_ENGINE,
    IDLE_RESULT,
    IDLE_SESSION,
    MAX_TRANSACTIONS,
    Limits,
)
from skipstone.server.notices import collecting_notices
from skipstone.server.requests import CancelledError, IsCancelled, Request, Watchdog
from skipstone.server.results import RESULT_GONE, PendingResult, PendingResults
from skipstone.server.tenants import Tenant
from skipstone.statements.context.connection_state import ConnectionState
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.context.transaction_scope import TransactionScope
from skipstone.table.lake import Restrictions

T = TypeVar("T")


def never_cancelled() -> bool:
    return False


class SessionState(NamedTuple):
    """A summary of a session, which each response of the native protocol carries.

    The names of the fields are keys of that protocol.

    Attributes:
        turn: The number of requests served, by which a client tells the latest summary.
        has_state: Whether there are transactions, settings or temporary objects to lose.
        open: The ids of the scopes that have a transaction open.
    """

    turn: int = 0
    has_state: bool = False
    open: tuple[str, ...] = ()


class ServerSession:
    """One login, from the check of its password until it ends or expires.

    The `Service` above finds it by its token. It owns the pending results, and below it a `Session`
    (as `backend`) with its transaction scopes. That `Session` has a DuckDB, which is costly, so it
    is opened by the first request that needs it, and closed again while the login is idle and has
    no state.

    All work on the backend goes through `serving`:

        with session.serving(is_cancelled):
            result = session.backend.sql(session.scope([""]), "SELECT 1", None)

    Args:
        make_room: Takes one of the account's permits for a DuckDB, before one is opened.

    Attributes:
        attachments: What the front ends store with the session, such as prepared statements.
    """

    def __init__(
        self,
        token: str,
        tenant: Tenant,
        user: Principal,
        limits: Limits,
        watchdog: Watchdog,
        make_room: Callable[[Tenant], None],
        *,
        read_only: bool,
    ) -> None:
        self.token = token
        self.tenant, self.user, self.limits = tenant, user, limits
        self._restrictions = Restrictions.for_remote_user(user.id, read_only=read_only)
        self.results = PendingResults()
        self.attachments: dict[str, Any] = {}
        self.last_used = time.monotonic()
        self.state = SessionState()
        self._expires_at = self.last_used + limits.token_seconds
        self._watchdog, self._make_room = watchdog, make_room
        self._lock = threading.Lock()
        self._backend: LocalBackend | None = None
        self._scopes: dict[str, TransactionScope] = {}
        self._serving_thread: int | None = None
        self._interrupt_count, self._is_ended = 0, False

    @property
    def backend(self) -> LocalBackend:
        """The session's connection to the lake. Use it only within `serving`."""
        assert self._backend and self._serving_thread == threading.get_ident(), "not in a request"
        return self._backend

    @property
    def has_engine(self) -> bool:
        return self._backend is not None

    @property
    def is_busy(self) -> bool:
        return self._lock.locked()

    @property
    def has_expired(self) -> bool:
        is_idle = time.monotonic() - self.last_used > IDLE_SESSION and not self.is_busy
        return (
            self._is_ended
            or self.tenant.is_closed
            or is_idle
            or time.monotonic() > self._expires_at
        )

    def is_valid(self) -> bool:
        """Whether the login still holds. Dropping the user or changing the password ends it."""
        if self.has_expired:
            return False
        return (
            self.tenant.lake.catalog.principal_store.latest().by_id.get(self.user.id) == self.user
        )

    @contextmanager
    def serving(
        self, is_cancelled: IsCancelled = never_cancelled, seconds: float = 0
    ) -> Iterator[Request]:
        """Run a `with` block as one request, with sole use of `backend` and `scope`.

        First wait for the session's earlier requests, and for a slot of the account.

        Args:
            seconds: The time that earlier requests have spent on the same statement.
        """
        interruptions = self._interrupt_count
        request = Request(
            self.limits.query_seconds,
            lambda: interruptions != self._interrupt_count or is_cancelled(),
            seconds,
        )
        with request.acquiring(self._lock), request.acquiring(self.tenant.slots):
            self._backend = self._backend or self._open_backend()
            try:
                self._serving_thread = threading.get_ident()
                with self._watchdog.watching(request), collecting_notices(request.notices):
                    yield request
                self._drop_cached_files_if_tight()
            finally:
                self._serving_thread = None
                self._scopes = {id_: each for id_, each in self._scopes.items() if each.is_open}
                has_state = self._backend is not None and self._backend.has_state
                self.state = SessionState(self.state.turn + 1, has_state, tuple(self._scopes))
                self.last_used = time.monotonic()

    def scope(self, ids: Sequence[str]) -> TransactionScope:
        """Return the transaction scope named `ids[0]`, making it if needed. Use within `serving`.

        While that scope has no transaction, it works in the one named `ids[1]`, as a cursor does in
        its thread's. The client chooses the ids, and "" is the session's default scope. A scope
        outlives the request only if it has a transaction open.
        """
        backend = self.backend
        if len(backend.active_scopes) >= MAX_TRANSACTIONS and ids[0] not in self._scopes:
            raise OperationalError(f"A session can have {MAX_TRANSACTIONS} transactions open.")
        scope = self._scopes.setdefault(ids[0], backend.new_scope(None))
        outer = self._scopes.get(ids[1]) if len(ids) > 1 else None
        if outer is not None and not scope.is_open:
            scope = self._scopes[ids[0]] = backend.new_scope(lambda: outer)
        return scope

    def has_scope(self, id_: str) -> bool:
        """Whether this scope has a transaction open, or has been used in the current request."""
        return id_ in self._scopes

    def inspect(
        self, read: Callable[[TransactionContext], T], is_cancelled: IsCancelled = never_cancelled
    ) -> T:
        """Call `read` on the lake as this session sees it, in a request of its own.

        If the session has exactly one transaction open, `read` runs in that. Otherwise it runs in
        the default scope.
        """
        with self.serving(is_cancelled):
            return self.scope(list(self._scopes) if len(self._scopes) == 1 else [""]).inspect(read)

    def batches(
        self, pending: PendingResult, is_cancelled: IsCancelled
    ) -> Iterator[pa.RecordBatch]:
        """Yield the batches of a result.

        Computing each batch is a separate request, so a slow client holds neither the session nor a
        slot of its account.
        """
        while (batch := self._next(pending, is_cancelled)) is not None:
            yield batch

    def interrupt(self) -> None:
        """Cancel the requests that are running or waiting now."""
        self._interrupt_count += 1

    def end(self) -> None:
        """Invalidate the token, and drop the results that nobody has begun to fetch.

        Results that are being fetched may finish. If there are none, running requests are
        cancelled.
        """
        self._is_ended = True
        self.results.drop_idle(0, spare_streams=True)
        if not self.results:
            self.interrupt()

    def close(self) -> None:
        """End the login and drop all its results. Unless a request is running, close its DuckDB."""
        self.results.drop_idle(0)
        self.end()
        self.close_engine_if_idle()

    def renew_backend(self) -> None:
        """Drop all settings and temporary objects. Use within `serving`, with no transaction."""
        if self.backend.has_state:
            self._close_backend()
            self._backend = self._open_backend()

    def close_engine_if_idle(self, idle_seconds: float = IDLE_ENGINE) -> bool:
        """Drop stale results, and close DuckDB if that loses nothing or the login has ended.

        Return whether the session is now without a DuckDB.
        """
        self.results.drop_idle(min(IDLE_RESULT, max(self.limits.query_seconds, IDLE_ENGINE)))
        if self._backend and not self.results and self._lock.acquire(blocking=False):
            try:
                is_idle = (
                    time.monotonic() - self.last_used >= idle_seconds and not self.state.has_state
                )
                if self._backend and (is_idle or self._is_ended):
                    self._close_backend()
                self._drop_cached_files_if_tight()
            finally:
                self._lock.release()
        return self._backend is None

    def redact(self, text: str) -> str:
        """Return a message without the location of the lake, which users must not learn."""
        lake = self.tenant.lake
        text = text.replace(lake.catalog.database.name, "catalog")
        return text.replace(lake.store.display_path(""), "").replace(
            lake.store.backend.name, "lake"
        )

    def _drop_cached_files_if_tight(self) -> None:
        """Empty DuckDB's file cache if the process is short of memory.

        Otherwise each session would fill its own limit with what it has read from S3, or decrypted.
        """
        if self._backend and self._watchdog.memory_limit.is_tight:
            with suppress(Error):
                self._backend.connection_state.engine.clear_file_cache()

    def _open_backend(self) -> LocalBackend:
        if self._is_ended:
            raise CancelledError("The login has ended.")
        self._make_room(self.tenant)
        options, lake = self.tenant.options, self.tenant.lake
        try:
            return LocalBackend(ConnectionState(options, lake, self._restrictions, owns_lake=False))
        except BaseException:
            self.tenant.engines.release()
            raise

    def _close_backend(self) -> None:
        backend, self._backend, self._scopes = self._backend, None, {}
        assert backend is not None
        try:
            backend.close()
        finally:
            self.tenant.engines.release()

    def _next(self, pending: PendingResult, is_cancelled: IsCancelled) -> pa.RecordBatch | None:
        pending.last_used = self.last_used = time.monotonic()
        if (reader := pending.reader) is None:
            raise CancelledError(RESULT_GONE)
        if not pending.is_lazy:
            return next(reader, None)
        with self.serving(lambda: pending.is_dropped or is_cancelled(), pending.seconds):
            started = time.perf_counter()
            try:
                return next(reader, None)
            finally:
                pending.seconds += (seconds := time.perf_counter() - started)
                self.backend.connection_state.query_log.add_usage(Usage(seconds))
