"""A session: one login, with an engine of its own that runs one request at a time.

So a limit of memory and an interruption are of one statement, and what one user's engine has seen,
no other's has.
"""

from __future__ import annotations

import secrets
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
from skipstone.server.notices import collecting
from skipstone.server.requests import CancelledError, IsCancelled, Request, Watchdog
from skipstone.server.results import GONE, PendingResult, Results
from skipstone.server.tenants import Tenant
from skipstone.statements.context.connection_state import ConnectionState
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.context.transaction_scope import TransactionScope
from skipstone.table.lake import Restrictions

T = TypeVar("T")


def never() -> bool:
    return False


class State(NamedTuple):
    """A session's after so many turns, with the scopes that have a transaction `open`."""

    turn: int = 0
    has_state: bool = False
    open: tuple[str, ...] = ()


class ServerSession:
    """`make_room` is called before it opens an engine. `notes` are for whoever serves it."""

    def __init__(
        self,
        tenant: Tenant,
        user: Principal,
        limits: Limits,
        watchdog: Watchdog,
        make_room: Callable[[Tenant], None],
        *,
        read_only: bool,
    ) -> None:
        self.token = secrets.token_urlsafe(32)
        self.tenant, self.user, self.limits = tenant, user, limits
        self._restrictions = Restrictions.for_remote_user(user.id, read_only=read_only)
        self.results = Results()
        self.notes: dict[str, Any] = {}
        self.used = time.monotonic()
        self.state = State()
        self._ends = self.used + limits.token_seconds
        self._watchdog, self._make_room = watchdog, make_room
        self._lock = threading.Lock()
        self._seat: LocalBackend | None = None
        self._scopes: dict[str, TransactionScope] = {}
        self._serving_thread: int | None = None
        self._interruptions, self._is_ended = 0, False

    @property
    def backend(self) -> LocalBackend:
        assert self._seat and self._serving_thread == threading.get_ident(), "not in a request"
        return self._seat

    @property
    def has_engine(self) -> bool:
        return self._seat is not None

    @property
    def is_busy(self) -> bool:
        return self._lock.locked()

    @property
    def has_expired(self) -> bool:
        is_idle = time.monotonic() - self.used > IDLE_SESSION and not self.is_busy
        return self._is_ended or self.tenant.is_gone or is_idle or time.monotonic() > self._ends

    def is_valid(self) -> bool:
        """A new password ends the user's logins too."""
        if self.has_expired:
            return False
        return (
            self.tenant.lake.catalog.principal_store.latest().by_id.get(self.user.id) == self.user
        )

    @contextmanager
    def working(self, is_cancelled: IsCancelled = never, seconds: float = 0) -> Iterator[Request]:
        interruptions = self._interruptions
        request = Request(
            self.limits.query_seconds,
            lambda: interruptions != self._interruptions or is_cancelled(),
            seconds,
        )
        with request.holding(self._lock), request.holding(self.tenant.turns):
            seat = self._seat = self._seat or self._new_seat()
            try:
                self._serving_thread = threading.get_ident()
                with self._watchdog.watching(request), collecting(request.notices):
                    yield request
                self._make_memory()
            finally:
                self._serving_thread = None
                self._scopes = {id_: each for id_, each in self._scopes.items() if each.is_open}
                self.state = State(self.state.turn + 1, seat.has_state, tuple(self._scopes))
                self.used = time.monotonic()

    def scope(self, ids: Sequence[str]) -> TransactionScope:
        """That of the first id. Without a transaction, it works in that of the next."""
        backend = self.backend
        if len(backend.active_scopes) >= MAX_TRANSACTIONS and ids[0] not in self._scopes:
            raise OperationalError(f"A session can have {MAX_TRANSACTIONS} transactions open.")
        scope = self._scopes.setdefault(ids[0], backend.new_scope(None))
        outer = self._scopes.get(ids[1]) if len(ids) > 1 else None
        if outer is not None and not scope.is_open:
            scope = self._scopes[ids[0]] = backend.new_scope(lambda: outer)
        return scope

    def has_scope(self, id_: str) -> bool:
        return id_ in self._scopes

    def look(
        self, question: Callable[[TransactionContext], T], is_cancelled: IsCancelled = never
    ) -> T:
        """At the lake as the session sees it; in its transaction, if it has just one."""
        with self.working(is_cancelled):
            return self.scope(list(self._scopes) if len(self._scopes) == 1 else [""]).look(question)

    def batches(self, kept: PendingResult, is_cancelled: IsCancelled) -> Iterator[pa.RecordBatch]:
        """While the client takes a batch, the session and its account's turn are free."""
        while (batch := self._next(kept, is_cancelled)) is not None:
            yield batch

    def interrupt(self) -> None:
        self._interruptions += 1

    def end(self) -> None:
        """Its token is void. The streams that have begun go on."""
        self._is_ended = True
        self.results.drop_idle(0, but_taken=True)
        if not self.results:
            self.interrupt()

    def tidy(self, idle_seconds: float = IDLE_ENGINE) -> bool:
        """Close the engine if nothing is lost by that. True if it has none."""
        self.results.drop_idle(min(IDLE_RESULT, max(self.limits.query_seconds, IDLE_ENGINE)))
        if self._seat and not self.results and self._lock.acquire(blocking=False):
            try:
                is_idle = time.monotonic() - self.used >= idle_seconds and not self.state.has_state
                if self._seat and (is_idle or self._is_ended):
                    seat, self._seat, self._scopes = self._seat, None, {}
                    seat.close()
                self._make_memory()
            finally:
                self._lock.release()
        return self._seat is None

    def without_place(self, text: str) -> str:
        """For a message. Where the lake lies is the server's own affair."""
        lake = self.tenant.lake
        text = text.replace(lake.catalog.database.name, "catalog")
        return text.replace(lake.store.show(""), "").replace(lake.store.place.name, "lake")

    def _make_memory(self) -> None:
        """Each engine would fill its own limit with what it has read from S3, or decrypted."""
        if self._seat and self._watchdog.ceiling.is_near:
            with suppress(Error):
                self._seat.connection_state.engine.forget_files()

    def _new_seat(self) -> LocalBackend:
        if self._is_ended:
            raise CancelledError("The login has ended.")
        self._make_room(self.tenant)
        settings, lake = self.tenant.settings, self.tenant.lake
        return LocalBackend(ConnectionState(settings, lake, self._restrictions, owns_lake=False))

    def _next(self, kept: PendingResult, is_cancelled: IsCancelled) -> pa.RecordBatch | None:
        kept.used = self.used = time.monotonic()
        if (reader := kept.reader) is None:
            raise CancelledError(GONE)
        if not kept.is_lazy:
            return next(reader, None)
        with self.working(lambda: kept.is_dropped or is_cancelled(), kept.seconds):
            started = time.perf_counter()
            try:
                return next(reader, None)
            finally:
                kept.seconds += (seconds := time.perf_counter() - started)
                self.backend.connection_state.query_log.spend(Usage(seconds))
