"""Where a connection is: in which account, and with which transactions open."""

from __future__ import annotations

import gc

from skipstone.errors import AccessError, InterfaceError, ProgrammingError
from skipstone.statements.context.connection_state import ConnectionState
from skipstone.statements.context.transaction_scope import TransactionScope


class Session:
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
        """Whether a new connection would not do just as well."""
        connection_state = self.connection_state
        return bool(
            self.active_scopes
            or connection_state.has_settings
            or connection_state.planner_state.private
        )

    def use_account(self, name: str) -> None:
        """It is a new connection there: settings and temporary objects do not come along."""
        if self.connection_state.user_id is not None:
            raise AccessError("A login is to one account. Only a local connection can USE ACCOUNT.")
        if self.active_scopes:
            raise ProgrammingError("USE ACCOUNT cannot run while a transaction is open.")
        new = ConnectionState.of_owner(self.connection_state.settings, name)
        old, self._connection_state = self.connection_state, new
        old.close()

    def release(self) -> None:
        if self._connection_state:
            self._connection_state.release()

    def close(self) -> None:
        """Open transactions are rolled back."""
        connection_state, self._connection_state = self._connection_state, None
        if connection_state is not None:
            for scope in list(self.active_scopes):
                scope.abandon()
            connection_state.close()
            has_spilled = connection_state.has_spilled
            del connection_state
            if has_spilled:
                gc.collect()  # that goes once nothing refers to the engine, cycles included
