"""PostgreSQL's rules for transactions, on top of a session's default scope."""

from __future__ import annotations

import logging
from collections.abc import Callable

from skipstone.server.postgres.sqlstates import ProtocolError
from skipstone.server.session import ServerSession
from skipstone.statements.context.transaction_scope import TransactionScope

_log = logging.getLogger("skipstone")


class Transactions:
    """The state of one connection's transaction. Call the methods within a request.

    Several statements that are sent together run in an *implicit* transaction, which commits after
    the last. A BEGIN among them makes it an ordinary one.

    Attributes:
        status: As in ReadyForQuery: b"I" with no transaction, b"T" in one, and b"E" once it failed.
        ended: How many transactions have ended, and so the number of the current one.
        last_committed: The number of the last one that has committed.
    """

    def __init__(self, session: ServerSession) -> None:
        self.status, self.is_implicit, self.ended = b"I", False, 0
        self.last_committed = -1
        self._session, self._is_unused = session, False

    @property
    def scope(self) -> TransactionScope:
        return self._session.scope([""])

    def note_failure(self) -> None:
        """Refuse all but the end of an open transaction. This needs no request."""
        self.status = b"I" if self.status == b"I" else b"E"

    def check_usable(self) -> None:
        if self.status == b"E":
            raise ProtocolError(
                "25P02", "A statement of this transaction has failed. ROLLBACK ends it."
            )

    def before_statement(self, is_alone: bool, read_only: bool) -> None:
        """Begin an implicit transaction, unless one is open or autocommit will do."""
        if self.status == b"I" and (read_only or not is_alone):
            self.begin(read_only)
            self.is_implicit = True
        self._is_unused = False

    def begin(self, read_only: bool) -> None:
        if self.status == b"I":
            self.scope.begin(read_only)
            self.status, self._is_unused = b"T", True
        elif not self.is_implicit:
            _log.warning("A transaction is already open.")
        elif read_only:
            raise ProtocolError("25001", "BEGIN READ ONLY must come before any statement.")
        self.is_implicit = False

    def set_access(self, read_only: bool) -> None:
        """Run SET TRANSACTION, by beginning the transaction again."""
        if self.status == b"I":
            _log.warning("SET TRANSACTION has no effect outside a transaction.")
        elif self._is_unused:
            self.scope.end(commits=False)
            self.scope.begin(read_only)
        else:
            raise ProtocolError("25001", "SET TRANSACTION must come before any statement.")

    def use_savepoint(self, verb: str, name: str, on_rollback: Callable[[], None]) -> None:
        if self.status == b"I" or self.is_implicit:
            raise ProtocolError("25P01", "No transaction is open. BEGIN starts one.")
        self.scope.use_savepoint(verb, name, on_rollback)
        self.status, self._is_unused = b"T", False

    def end(self, commits: bool) -> bool:
        """End the transaction, and return whether it has committed. A failed one never does."""
        if self.status == b"I":
            _log.warning("No transaction is open.")
            return commits
        commits &= self.status == b"T"
        try:
            self.scope.end_if_open(commits)
            self.last_committed = self.ended if commits else self.last_committed
        finally:
            self.status = b"E" if self.scope.is_open else b"I"
            self.is_implicit, self.ended = False, self.ended + 1
        return commits
