"""An open connection, and a map of the objects that a statement runs in.

From the longest-lived to the shortest:

    Session                  one connection: its current account and its open transactions
      ConnectionState        the connection in that account: DuckDB, `Lake`, `PlannerState`
      TransactionScope       one thread or cursor: BEGIN, COMMIT and autocommit
        TransactionContext   one transaction: all that a statement's handler is given

A statement is run by handing it to a scope, which reaches everything else. Above the session is a
`Connection` or, in a server, a `ServerSession`.
"""

from __future__ import annotations

import gc

from skipstone.errors import AccessError, InterfaceError, ProgrammingError
from skipstone.statements.context.connection_state import ConnectionState
from skipstone.statements.context.transaction_scope import TransactionScope


class Session:
    """One connection, from when it is opened until it is closed.

    It owns the `ConnectionState`, which USE ACCOUNT replaces, and knows which of its scopes have a
    transaction open, so that closing can roll them back. The `Connection` or `ServerSession` above
    holds it as a `LocalBackend`, the subclass that adds the calls of the Python API.

    Attributes:
        active_scopes: The scopes with an open transaction. Each adds and removes itself.
    """

    def __init__(self, connection_state: ConnectionState) -> None:
        self.active_scopes: set[TransactionScope] = set()
        self._connection_state: ConnectionState | None = connection_state

    @property
    def connection_state(self) -> ConnectionState:
        if self._connection_state is None:
            raise InterfaceError("The connection is closed.")
        return self._connection_state

    @property
    def has_state(self) -> bool:
        """Whether the session has open transactions, changed settings or temporary objects."""
        connection_state = self.connection_state
        return bool(
            self.active_scopes
            or connection_state.prepared
            or connection_state.has_changed_settings
            or connection_state.planner_state.temp_objects
        )

    def use_account(self, name: str) -> None:
        """Switch to another account, leaving all settings and temporary objects behind."""
        if self.connection_state.user_id is not None:
            raise AccessError("A login is to one account. Only a local connection can USE ACCOUNT.")
        if self.active_scopes:
            raise ProgrammingError("USE ACCOUNT cannot run while a transaction is open.")
        new = ConnectionState.for_owner(self.connection_state.options, name)
        old, self._connection_state = self.connection_state, new
        old.close()

    def release(self) -> None:
        """Do the part of `close` that is safe in the garbage collector and at exit."""
        if self._connection_state:
            self._connection_state.release()

    def close(self) -> None:
        """Roll back the open transactions, and free DuckDB and its spill files."""
        connection_state, self._connection_state = self._connection_state, None
        if connection_state is not None:
            for scope in list(self.active_scopes):
                scope.abandon()
            connection_state.close()
            has_spilled = connection_state.has_spilled
            del connection_state
            if has_spilled:
                gc.collect()  # spill files go only with the engine, which a cycle may still hold
