"""Transaction control: BEGIN, COMMIT, ROLLBACK, and autocommit with its retries.

Only an autocommit statement is run again after a conflict. After a commit, the committing thread
also does the compaction and the view refreshes that its writes have made due.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, TypeVar

from skipstone.catalog.admin.usage import Usage
from skipstone.engine.error_translation import OutOfMemoryError
from skipstone.engine.memory_limits import WATCHER
from skipstone.errors import ConflictError, ProgrammingError
from skipstone.sql.lexer.parameters import Params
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
_OPTIMISTIC_ATTEMPTS = 2


class TransactionScope:
    """The place where one thread or cursor runs statements, with at most one open transaction.

    It belongs to a `Session`, and lives as long as its thread or cursor. (A server keeps one only
    while it has a transaction open.) It owns the `TransactionContext` from BEGIN to COMMIT or
    ROLLBACK. Outside a transaction, each statement gets a context of its own.

    After a statement fails in a transaction, every later one is refused, and COMMIT rolls back.

    Args:
        outer: For a cursor, returns the scope of the calling thread. A cursor with no transaction
            of its own works in that scope.

    Attributes:
        thread: The thread that began the transaction.
    """

    def __init__(self, session: Session, outer: Callable[[], TransactionScope] | None) -> None:
        self.thread: threading.Thread | None = None
        self.session = session
        self._outer = outer
        self._context: TransactionContext | None = None
        self._has_failed = False
        self._savepoints: list[tuple[str, list[Callable[[], None]]]] = []

    @property
    def is_open(self) -> bool:
        """Whether this scope itself, and not the outer one, has a transaction open."""
        return self._context is not None

    @property
    def version(self) -> int | None:
        """The version that its statements read, or None outside a transaction."""
        if self._context is not None:
            return self._context.transaction.base.version
        return self._outer().version if self._outer else None

    def begin(self, read_only: bool = False) -> None:
        connection_state = self.session.connection_state
        if self._context is not None:
            self._has_failed = True
            raise ProgrammingError("A transaction was already open, and has now failed.")
        transaction = Transaction(connection_state.lake, read_only=read_only)
        self._context, self._has_failed = (
            TransactionContext(connection_state, transaction, is_autocommit=False),
            False,
        )
        self.thread = threading.current_thread()
        self.session.active_scopes.add(self)

    def end(self, commits: bool) -> None:
        """Commit or roll back the transaction, or else that of the outer scope.

        If the clean-up is interrupted, the transaction stays open and failed, so that ROLLBACK can
        finish it.
        """
        context = self._context
        if context is None:
            if self._outer is None:
                raise ProgrammingError("No transaction is open. BEGIN starts one.")
            self._outer().end(commits)
            return
        had_failed, self._has_failed, self._savepoints = self._has_failed, True, []
        try:
            if commits and had_failed:
                raise ProgrammingError(
                    "A statement of the transaction failed, so it was rolled back."
                )
            if commits:
                context.transaction.commit()
                context.temp_undo.finish(undoes=False)
        finally:
            context.transaction.close()
            context.temp_undo.finish(undoes=True)
            self._detach_context()
        if commits:
            _maintain_after_commit(context)

    def use_savepoint(self, verb: str, name: str, *also: Callable[[], None]) -> None:
        """Run SAVEPOINT, RELEASE or ROLLBACK TO. The last lets a failed transaction go on.

        Args:
            also: For SAVEPOINT, the caller's own functions for each ROLLBACK TO it to run.
        """
        if self._context is None:
            if self._outer is None:
                raise ProgrammingError("No transaction is open. BEGIN starts one.")
            self._outer().use_savepoint(verb, name, *also)
            return
        if verb != "ROLLBACK":
            self._check_not_failed()
        self._has_failed = True  # until this succeeds
        places = [at for at, (each, _) in enumerate(self._savepoints) if each == name]
        if verb == "SAVEPOINT":
            self._savepoints.append((name, [self._context.savepoint(), *also]))
        elif not places:
            raise ProgrammingError(f'Savepoint "{name}" does not exist.')
        elif verb == "ROLLBACK":
            for roll_back in self._savepoints[places[-1]][1]:
                roll_back()
            del self._savepoints[places[-1] + 1 :]
        else:
            del self._savepoints[places[-1] :]
        self._has_failed = False

    def end_if_open(self, commits: bool) -> None:
        if self.is_open:
            self.end(commits)

    def abandon(self) -> None:
        """Roll back without restoring temporary objects, since the connection is closing."""
        if context := self._detach_context():
            context.transaction.close()

    def mark_failed(self) -> None:
        """Mark the open transaction as failed, for a statement that failed before it could run."""
        if self._context is not None:
            self._has_failed |= not self.session.connection_state.forgives_mistakes
        elif self._outer is not None:
            self._outer().mark_failed()

    def run(self, work: StatementFn) -> StatementResult:
        """Run a statement in the open transaction, or else with autocommit, and meter its time."""
        if self._context is None and self._outer:
            return self._outer().run(work)
        connection_state, started = self.session.connection_state, time.perf_counter()
        try:
            connection_state.refresh_privileges()
            return self._run(connection_state, work)
        finally:
            connection_state.query_log.add_usage(Usage(time.perf_counter() - started))

    def look_up(self, query: str, params: Params) -> StatementResult | None:
        """Answer a query by a direct lookup alone, if that needs no transaction."""
        if self._context is not None:
            return None
        if self._outer:
            return self._outer().look_up(query, params)
        connection_state = self.session.connection_state
        connection_state.refresh_privileges()
        answer = connection_state.lookups.answer_alone(query, params)
        return StatementResult(*answer) if answer else None

    def inspect(self, read: Callable[[TransactionContext], T]) -> T:
        """Return what `read` finds in the context that a statement would get.

        `read` must change nothing. An error in it does not fail the open transaction.
        """
        if self._context is None and self._outer:
            return self._outer().inspect(read)
        connection_state = self.session.connection_state
        connection_state.refresh_privileges()
        if self._context is not None:
            return read(self._context)
        with Transaction(connection_state.lake, read_only=True) as transaction:
            return read(TransactionContext(connection_state, transaction, is_autocommit=True))

    def _run(self, connection_state: ConnectionState, work: StatementFn) -> StatementResult:
        if self._context is None:
            return run_autocommit(connection_state, work)
        self._check_not_failed()
        self._has_failed = True  # until it succeeds, so that even Ctrl-C fails the transaction
        check_interrupt()
        transaction = self._context.transaction
        snapshot, side_effects = transaction.snapshot, transaction.side_effects
        try:
            result = work(self._context)
        except ProgrammingError:
            had_effect = (
                transaction.snapshot is not snapshot or transaction.side_effects > side_effects
            )
            self._has_failed = had_effect or not connection_state.forgives_mistakes
            raise
        transaction.check_constraints()
        self._has_failed = False
        return result

    def _check_not_failed(self) -> None:
        if self._has_failed:
            raise ProgrammingError("A statement of this transaction has failed. ROLLBACK ends it.")

    def _detach_context(self) -> TransactionContext | None:
        context, self._context, self._savepoints = self._context, None, []
        self.session.active_scopes.discard(self)
        return context


def run_autocommit(connection_state: ConnectionState, work: StatementFn) -> StatementResult:
    """Run a statement in a transaction of its own, and commit it.

    After a conflict the statement is run again, up to `_ATTEMPTS` times in all, unless it has had a
    side effect. The first `_OPTIMISTIC_ATTEMPTS` take no lock while they run. After those, if the
    last attempt had changes to commit and took under `LONGEST_LOCK_SECONDS`, the next one holds the
    write lock while it runs, and so cannot lose.

    A statement that ran out of memory because other connections took some is run again too, once
    they are done.
    """
    locks = takes_turns = False
    memory = connection_state.engine.memory
    for attempts_left in reversed(range(_ATTEMPTS)):
        check_interrupt()
        started, draws = time.monotonic(), connection_state.sequences.draws
        turn = WATCHER.turn(memory) if takes_turns else nullcontext()
        with turn, Transaction(connection_state.lake) as transaction:
            context = TransactionContext(connection_state, transaction, is_autocommit=True)
            try:
                result = _run_under_lock(context, work) if locks else work(context)
                if not locks:
                    transaction.commit()
                break
            except ConflictError:
                if not (attempts_left and context.can_retry):
                    raise
            except OutOfMemoryError:
                takes_turns = memory.shared_at >= started
                if not (takes_turns and attempts_left and context.can_retry):
                    raise
        is_short = time.monotonic() - started < LONGEST_LOCK_SECONDS
        stays_optimistic = _ATTEMPTS - attempts_left < _OPTIMISTIC_ATTEMPTS
        stays_optimistic |= connection_state.sequences.draws > draws  # a draw may need the lock
        locks = is_short and not stays_optimistic and transaction.has_operations
    _maintain_after_commit(context)
    return result


def _run_under_lock(context: TransactionContext, work: StatementFn) -> StatementResult:
    results = []
    with context.connection_state.sequences.under_write_lock():
        context.transaction.commit_locked(lambda: results.append(work(context)))
    return results[0]


def _maintain_after_commit(context: TransactionContext) -> None:
    """Do the compaction, the view refreshes and the vacuuming that are due after a write."""
    written: dict[str, tuple[int, int]] = {}
    for event in context.transaction.events:
        added, removed = written.get(event.owner_id, (0, 0))
        written[event.owner_id] = added + event.rows_added, removed + event.rows_removed
    for table_id, rows in written.items():
        if any(rows) and (table := context.snapshot.definitions.table(table_id)):
            context.connection_state.compactor.after_write(table, *rows)
            context.connection_state.auto_refresher.after_write(table, *rows)
    for view in context.refreshed_views:  # with the rows that the transaction itself wrote
        context.connection_state.auto_refresher.after_refresh(view)
    if written:
        context.connection_state.auto_vacuum.after_write()
