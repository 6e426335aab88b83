"""The transactions that a Flight SQL client has begun with BeginTransaction.

Each runs in a *scope* of the session: a named place to run statements, with at most one open
transaction.
"""

from __future__ import annotations

from skipstone.common.identifiers import new_id
from skipstone.errors import OperationalError, ProgrammingError
from skipstone.server.limits import MAX_TRANSACTIONS
from skipstone.server.session import ServerSession
from skipstone.statements.context.transaction_scope import TransactionScope


class ClientTransactions:
    """The transaction ids of one session. Each id also names the session's scope for it.

    Drivers begin a transaction long before they use it, so it really starts, and takes its
    snapshot, only at its first statement.

    A transaction that has ended by a failed commit, or by SQL, keeps its id until the client rolls
    back or begins another. Otherwise the calls that name no transaction would each commit, while
    the client believed itself to be in one.

    Call the methods that take a session within `ServerSession.serving`.
    """

    def __init__(self) -> None:
        self._has_started: dict[str, bool] = {}

    @staticmethod
    def from_session(session: ServerSession) -> ClientTransactions:
        """Return the session's instance, making it on first use."""
        found: ClientTransactions = session.attachments.setdefault(
            "transactions", ClientTransactions()
        )
        return found

    def begin(self, session: ServerSession) -> bytes:
        """Return the id of a new transaction, and forget those that have ended."""
        self._has_started = {
            id_: has for id_, has in self._has_started.items() if not has or session.has_scope(id_)
        }
        if len(self._has_started) >= MAX_TRANSACTIONS:
            raise OperationalError(f"A session can have {MAX_TRANSACTIONS} transactions open.")
        self._has_started[id_ := new_id()] = False
        return id_.encode()

    def end(self, session: ServerSession, transaction_id: bytes, commits: bool) -> None:
        """Commit or roll back. Committing a transaction that has already ended is an error."""
        id_ = transaction_id.decode("latin-1")
        if session.has_scope(id_) or (commits and self._has_started.get(id_, True)):
            # "none" is an unknown id, so that an empty id cannot end the default scope's work.
            self.scope(session, transaction_id or b"none").end(commits)
        self._has_started.pop(id_, None)

    def scope(
        self, session: ServerSession, transaction_id: bytes, starts: bool = True
    ) -> TransactionScope:
        """Return the scope of a transaction. An empty id means the session's default scope.

        In the default scope, the client's own SQL may begin a transaction.

        Args:
            starts: Whether to start the transaction if it has run no statement yet.
        """
        if not (id_ := transaction_id.decode("latin-1")) or session.has_scope(id_):
            return session.scope([id_])
        if self._has_started.get(id_, True):
            raise ProgrammingError("The transaction has ended. Roll back, or connect again.")
        if starts:
            session.backend.sql(session.scope([id_]), "BEGIN", None)
            self._has_started[id_] = True
        return session.scope([id_])

    def current(self, named: bytes = b"") -> bytes:
        """Return the `named` id if the client still has it, or else the client's only id.

        Return b"" if the client has no id, and raise if it has several.
        """
        if named.decode("latin-1") in self._has_started:
            return named
        if len(self._has_started) > 1:
            raise ProgrammingError("Several transactions are open, so the call must name its own.")
        return "".join(self._has_started).encode()
