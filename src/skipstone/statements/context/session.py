"""Where a connection is: in which account, and with which transactions open."""

from __future__ import annotations

import gc

from skipstone.errors import AccessError, InterfaceError, ProgrammingError
from skipstone.statements.context.connection_state import ConnectionState
from skipstone.statements.context.transaction_scope import TransactionScope


class Session:
    def __init__(self, workspace: ConnectionState) -> None:
        self.open_contexts: set[TransactionScope] = set()
        self._workspace: ConnectionState | None = workspace

    @property
    def workspace(self) -> ConnectionState:
        if self._workspace is None:
            raise InterfaceError("The connection is closed.")
        return self._workspace

    @property
    def has_state(self) -> bool:
        """Whether a new connection would not do just as well."""
        workspace = self.workspace
        return bool(self.open_contexts or workspace.has_settings or workspace.outlook.private)

    def use_account(self, name: str) -> None:
        """It is a new connection there: settings and temporary objects do not come along."""
        if self.workspace.user_id is not None:
            raise AccessError("A login is to one account. Only a local connection can USE ACCOUNT.")
        if self.open_contexts:
            raise ProgrammingError("USE ACCOUNT cannot run while a transaction is open.")
        new = ConnectionState.of_owner(self.workspace.settings, name)
        old, self._workspace = self.workspace, new
        old.close()

    def release(self) -> None:
        if self._workspace:
            self._workspace.release()

    def close(self) -> None:
        """Open transactions are rolled back."""
        workspace, self._workspace = self._workspace, None
        if workspace is not None:
            for context in list(self.open_contexts):
                context.abandon()
            workspace.close()
            has_spilled = workspace.has_spilled
            del workspace
            if has_spilled:
                gc.collect()  # that goes once nothing refers to the engine, cycles included
