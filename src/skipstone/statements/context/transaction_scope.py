"""BEGIN, COMMIT and ROLLBACK, and the transaction that a statement gets where there is none."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from skipstone.catalog.admin.usage import Usage
from skipstone.errors import ConflictError, ProgrammingError
from skipstone.statements.context.connection_state import ConnectionState
from skipstone.statements.context.transaction_context import TransactionContext
from skipstone.statements.results import StatementResult
from skipstone.store.interrupts import check_interrupt
from skipstone.write.transaction import LONGEST_LOCK_SECONDS, Transaction

if TYPE_CHECKING:
    from skipstone.statements.context.session import Session

T = TypeVar("T")

StatementFn = Callable[[TransactionContext], StatementResult]

_ATTEMPTS = 10
_HOPEFUL_ATTEMPTS = 2


class TransactionScope:
    """A thread or a cursor, which may have a transaction open.

    A cursor with none of its own works in that of its thread, which `outer` gives. While a
    transaction is open, its context is among the connection's `active_scopes`.
    """

    def __init__(self, session: Session, outer: Callable[[], TransactionScope] | None) -> None:
        self.thread: threading.Thread | None = None
        self.session = session
        self._outer = outer
        self._context: TransactionContext | None = None
        self._has_failed = False

    @property
    def is_open(self) -> bool:
        return self._context is not None

    @property
    def version(self) -> int | None:
        """The version that its statements read, if they are in a transaction."""
        if self._context is not None:
            return self._context.transaction.base.version
        return self._outer().version if self._outer else None

    def begin(self, read_only: bool = False) -> None:
        connection_state = self.session.connection_state
        if self._context is not None:
            self.fail()
            raise ProgrammingError("A transaction was already open, and has now failed.")
        transaction = Transaction(connection_state.lake, read_only=read_only)
        self._context, self._has_failed = (
            TransactionContext(connection_state, transaction, is_autocommit=False),
            False,
        )
        self.thread = threading.current_thread()
        self.session.active_scopes.add(self)

    def end(self, commits: bool) -> None:
        """If clearing up is interrupted, the transaction stays open and failed, for ROLLBACK."""
        context = self._context
        if context is None:
            if self._outer is None:
                raise ProgrammingError("No transaction is open. BEGIN starts one.")
            self._outer().end(commits)
            return
        had_failed, self._has_failed = self._has_failed, True
        try:
            if commits and had_failed:
                raise ProgrammingError(
                    "A statement of the transaction failed, so it was rolled back."
                )
            if commits:
                context.transaction.commit()
                context.undo.finish(undoes=False)
        finally:
            context.transaction.close()
            context.undo.finish(undoes=True)
            self._take_session()
        if commits:
            _maintain(context)

    def end_if_open(self, commits: bool) -> None:
        if self.is_open:
            self.end(commits)

    def abandon(self) -> None:
        """Roll back, on a connection whose temporary objects are going anyway."""
        if context := self._take_session():
            context.transaction.close()

    def fail(self) -> None:
        """For a statement that fails before it can run."""
        if self._context is not None:
            self._has_failed = True
        elif self._outer is not None:
            self._outer().fail()

    def run(self, work: StatementFn) -> StatementResult:
        if self._context is None and self._outer:
            return self._outer().run(work)
        connection_state, started = self.session.connection_state, time.perf_counter()
        try:
            connection_state.follow_grants()
            return self._run(connection_state, work)
        finally:
            connection_state.query_log.spend(Usage(time.perf_counter() - started))

    def look(self, question: Callable[[TransactionContext], T]) -> T:
        """It must change nothing. If it fails, the transaction does not."""
        if self._context is None and self._outer:
            return self._outer().look(question)
        connection_state = self.session.connection_state
        connection_state.follow_grants()
        if self._context is not None:
            return question(self._context)
        with Transaction(connection_state.lake, read_only=True) as transaction:
            return question(TransactionContext(connection_state, transaction, is_autocommit=True))

    def _run(self, connection_state: ConnectionState, work: StatementFn) -> StatementResult:
        if self._context is None:
            return run_alone(connection_state, work)
        if self._has_failed:
            raise ProgrammingError("A statement of this transaction has failed. ROLLBACK ends it.")
        self._has_failed = True
        check_interrupt()
        outcome = work(self._context)
        self._has_failed = False
        return outcome

    def _take_session(self) -> TransactionContext | None:
        context, self._context = self._context, None
        self.session.active_scopes.discard(self)
        return context


def run_alone(connection_state: ConnectionState, work: StatementFn) -> StatementResult:
    """After a conflict, it runs again. If it is short, it then takes the lock, and cannot lose."""
    locks = False
    for attempts_left in reversed(range(_ATTEMPTS)):
        check_interrupt()
        started = time.monotonic()
        with Transaction(connection_state.lake) as transaction:
            context = TransactionContext(connection_state, transaction, is_autocommit=True)
            try:
                outcome = _locked(context, work) if locks else work(context)
                if not locks:
                    transaction.commit()
                break
            except ConflictError:
                if not (attempts_left and context.can_retry):
                    raise
        is_short = time.monotonic() - started < LONGEST_LOCK_SECONDS
        has_hope = _ATTEMPTS - attempts_left < _HOPEFUL_ATTEMPTS
        locks = is_short and not has_hope and transaction.has_steps
    _maintain(context)
    return outcome


def _locked(context: TransactionContext, work: StatementFn) -> StatementResult:
    outcomes = []
    context.transaction.commit_locked(lambda: outcomes.append(work(context)))
    return outcomes[0]


def _maintain(context: TransactionContext) -> None:
    written: dict[str, tuple[int, int]] = {}
    for event in context.transaction.events:
        added, removed = written.get(event.owner_id, (0, 0))
        written[event.owner_id] = added + event.rows_added, removed + event.rows_removed
    for table_id, rows in written.items():
        if any(rows) and (table := context.snapshot.definitions.table(table_id)):
            context.connection_state.compactor.after_write(table, *rows)
            context.connection_state.auto_refresher.after_write(table, *rows)
    for view in context.refreshed:  # with the rows that the transaction itself wrote
        context.connection_state.auto_refresher.after_refresh(view)
