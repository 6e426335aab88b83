"""BEGIN, COMMIT and ROLLBACK, and the transaction that a statement gets where there is none."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import TypeVar

from skipstone.catalog.admin.usage import Usage
from skipstone.errors import ConflictError, ProgrammingError
from skipstone.statements.context.connection_state import ConnectionState
from skipstone.statements.context.transaction_context import StatementResult, TransactionContext
from skipstone.store.interrupts import check_interrupt
from skipstone.write.transaction import LONGEST_LOCK_SECONDS, Transaction

T = TypeVar("T")

StatementFn = Callable[[TransactionContext], StatementResult]

_ATTEMPTS = 10
_HOPEFUL_ATTEMPTS = 2


class TransactionScope:
    """A thread or a cursor, which may have a transaction open.

    A cursor with none of its own works in that of its thread, which `outer` gives. While a
    transaction is open, its context is among the connection's `open_contexts`.
    """

    def __init__(
        self, open_contexts: set[TransactionScope], outer: Callable[[], TransactionScope] | None
    ) -> None:
        self.thread: threading.Thread | None = None
        self._open_contexts = open_contexts
        self._outer = outer
        self._session: TransactionContext | None = None
        self._has_failed = False

    @property
    def is_open(self) -> bool:
        return self._session is not None

    @property
    def version(self) -> int | None:
        """The version that its statements read, if they are in a transaction."""
        if self._session is not None:
            return self._session.transaction.base.version
        return self._outer().version if self._outer else None

    def begin(self, workspace: ConnectionState, read_only: bool = False) -> None:
        if self._session is not None:
            self.fail()
            raise ProgrammingError("A transaction was already open, and has now failed.")
        transaction = Transaction(workspace.lake, read_only=read_only)
        self._session, self._has_failed = (
            TransactionContext(workspace, transaction, is_lone=False),
            False,
        )
        self.thread = threading.current_thread()
        self._open_contexts.add(self)

    def end(self, commits: bool) -> None:
        """If clearing up is interrupted, the transaction stays open and failed, for ROLLBACK."""
        session = self._session
        if session is None:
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
                session.transaction.commit()
                session.undo.finish(undoes=False)
        finally:
            session.transaction.close()
            session.undo.finish(undoes=True)
            self._take_session()
        if commits:
            _maintain(session)

    def end_if_open(self, commits: bool) -> None:
        if self.is_open:
            self.end(commits)

    def abandon(self) -> None:
        """Roll back, on a connection whose temporary objects are going anyway."""
        if session := self._take_session():
            session.transaction.close()

    def fail(self) -> None:
        """For a statement that fails before it can run."""
        if self._session is not None:
            self._has_failed = True
        elif self._outer is not None:
            self._outer().fail()

    def run(self, workspace: ConnectionState, work: StatementFn) -> StatementResult:
        if self._session is None and self._outer:
            return self._outer().run(workspace, work)
        started = time.perf_counter()
        try:
            workspace.follow_grants()
            return self._run(workspace, work)
        finally:
            workspace.query_log.spend(Usage(time.perf_counter() - started))

    def look(self, workspace: ConnectionState, question: Callable[[TransactionContext], T]) -> T:
        """It must change nothing. If it fails, the transaction does not."""
        if self._session is None and self._outer:
            return self._outer().look(workspace, question)
        workspace.follow_grants()
        if self._session is not None:
            return question(self._session)
        with Transaction(workspace.lake, read_only=True) as transaction:
            return question(TransactionContext(workspace, transaction, is_lone=True))

    def _run(self, workspace: ConnectionState, work: StatementFn) -> StatementResult:
        if self._session is None:
            return run_alone(workspace, work)
        if self._has_failed:
            raise ProgrammingError("A statement of this transaction has failed. ROLLBACK ends it.")
        self._has_failed = True
        check_interrupt()
        outcome = work(self._session)
        self._has_failed = False
        return outcome

    def _take_session(self) -> TransactionContext | None:
        session, self._session = self._session, None
        self._open_contexts.discard(self)
        return session


def run_alone(workspace: ConnectionState, work: StatementFn) -> StatementResult:
    """After a conflict, it runs again. If it is short, it then takes the lock, and cannot lose."""
    locks = False
    for attempts_left in reversed(range(_ATTEMPTS)):
        check_interrupt()
        started = time.monotonic()
        with Transaction(workspace.lake) as transaction:
            session = TransactionContext(workspace, transaction, is_lone=True)
            try:
                outcome = _locked(session, work) if locks else work(session)
                if not locks:
                    transaction.commit()
                break
            except ConflictError:
                if not (attempts_left and session.can_repeat):
                    raise
        is_short = time.monotonic() - started < LONGEST_LOCK_SECONDS
        has_hope = _ATTEMPTS - attempts_left < _HOPEFUL_ATTEMPTS
        locks = is_short and not has_hope and transaction.has_steps
    _maintain(session)
    return outcome


def _locked(session: TransactionContext, work: StatementFn) -> StatementResult:
    outcomes = []
    session.transaction.commit_locked(lambda: outcomes.append(work(session)))
    return outcomes[0]


def _maintain(session: TransactionContext) -> None:
    written: dict[str, tuple[int, int]] = {}
    for event in session.transaction.events:
        added, removed = written.get(event.owner_id, (0, 0))
        written[event.owner_id] = added + event.rows_added, removed + event.rows_removed
    for table_id, rows in written.items():
        if any(rows) and (table := session.snapshot.definitions.table(table_id)):
            session.workspace.upkeep.after_write(table, *rows)
            session.workspace.view_upkeep.after_write(table, *rows)
    for view in session.refreshed:  # with the rows that the transaction itself wrote
        session.workspace.view_upkeep.after_refresh(view)
