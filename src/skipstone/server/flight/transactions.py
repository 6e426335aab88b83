"""The transactions that a Flight SQL client has begun, by id."""

from __future__ import annotations

from skipstone.common.identifiers import new_id
from skipstone.errors import OperationalError, ProgrammingError
from skipstone.server.limits import MAX_TRANSACTIONS
from skipstone.server.session import ServerSession
from skipstone.statements.context.transaction_scope import TransactionScope


class Transactions:
    """Drivers begin one long before they use it, so it takes its snapshot at its first statement.

    One that a failed commit, or SQL, has ended stays the client's until it rolls back or begins
    another. Otherwise the calls that name none would each commit, unknown to the client.
    """

    def __init__(self) -> None:
        self._has_started: dict[str, bool] = {}

    @staticmethod
    def of(visit: ServerSession) -> Transactions:
        found: Transactions = visit.notes.setdefault("transactions", Transactions())
        return found

    def begin(self, visit: ServerSession) -> bytes:
        self._has_started = {
            id_: has for id_, has in self._has_started.items() if not has or visit.has_scope(id_)
        }
        if len(self._has_started) >= MAX_TRANSACTIONS:
            raise OperationalError(f"A session can have {MAX_TRANSACTIONS} transactions open.")
        self._has_started[id_ := new_id()] = False
        return id_.encode()

    def end(self, visit: ServerSession, transaction_id: bytes, commits: bool) -> None:
        id_ = transaction_id.decode("latin-1")
        if visit.has_scope(id_) or (commits and self._has_started.get(id_, True)):
            self.scope(visit, transaction_id or b"none").end(commits)
        self._has_started.pop(id_, None)

    def scope(
        self, visit: ServerSession, transaction_id: bytes, starts: bool = True
    ) -> TransactionScope:
        """With no id, the session's own, in which SQL may begin a transaction."""
        if not (id_ := transaction_id.decode("latin-1")) or visit.has_scope(id_):
            return visit.scope([id_])
        if self._has_started.get(id_, True):
            raise ProgrammingError("The transaction has ended. Roll back, or connect again.")
        if starts:
            visit.backend.sql(visit.scope([id_]), "BEGIN", None)
            self._has_started[id_] = True
        return visit.scope([id_])

    def current(self, named: bytes = b"") -> bytes:
        """The one that is `named`, if it is still the client's; or else the client's only one."""
        if named.decode("latin-1") in self._has_started:
            return named
        if len(self._has_started) > 1:
            raise ProgrammingError("Several transactions are open, so the call must name its own.")
        return "".join(self._has_started).encode()
