"""Connections and transactions. Each node of a dbt run has a Skipstone connection of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dbt.adapters.contracts.connection import AdapterResponse, Connection, ConnectionState
from dbt.adapters.exceptions import FailedToConnectError
from dbt.adapters.sql import SQLConnectionManager
from dbt_common.clients.agate_helper import empty_table
from dbt_common.exceptions import DbtDatabaseError

import skipstone


class Handle:
    """A Skipstone connection, in the shape that dbt expects of a driver.

    Attributes:
        after_commit: Statements to run once the open transaction has committed.
    """

    def __init__(self, db: skipstone.Connection) -> None:
        self.db = db
        self.after_commit: list[str] = []

    def cursor(self) -> "_Cursor":
        return _Cursor(self.db)

    def rollback(self) -> None:
        self.after_commit.clear()
        self.db.rollback()

    def close(self) -> None:
        self.db.close()


class _Cursor:
    """The result of one statement, which runs in the connection's transaction.

    dbt takes a new cursor for each statement. Skipstone's own would keep a BEGIN to itself.
    """

    def __init__(self, db: skipstone.Connection) -> None:
        self._db = db

    def execute(self, sql: str, bindings: Any = None) -> None:
        result = self._db.sql(sql, bindings)
        self.description, self.rowcount = result.description, result.rowcount
        self.fetchone, self.fetchmany = result.fetchone, result.fetchmany
        self.fetchall = result.fetchall


class SkipstoneConnectionManager(SQLConnectionManager):
    """Opens connections, and keeps dbt's record of the open transaction true."""

    TYPE = "skipstone"

    @classmethod
    def open(cls, connection: Connection) -> Connection:
        if connection.state != ConnectionState.OPEN:
            try:
                connection.handle = Handle(connection.credentials.connect())
            except skipstone.Error as error:
                connection.handle, connection.state = None, ConnectionState.FAIL
                raise FailedToConnectError(str(error)) from error
            connection.state = ConnectionState.OPEN
        return connection

    @property
    def handle(self) -> Handle:
        """This thread's connection."""
        handle: Handle = self.get_thread_connection().handle
        return handle

    @contextmanager
    def exception_handler(self, sql: str) -> Iterator[None]:
        connection, handle = self.get_thread_connection(), self.handle
        try:
            yield
        except skipstone.Error as error:
            self._rollback_handle(connection)
            connection.transaction_open = False
            raise DbtDatabaseError(str(error)) from error
        # A hook may have its own BEGIN or COMMIT.
        connection.transaction_open = handle.db.in_transaction

    def execute(
        self, sql: str, auto_begin: bool = False, fetch: bool = False, limit: int | None = None
    ) -> tuple[AdapterResponse, Any]:
        # dbt sends this before hooks that run outside a transaction, even if none is open.
        if sql.strip().lower() == "commit;":
            self.commit()
            return AdapterResponse(_message="OK"), empty_table()
        try:
            response, table = super().execute(sql, auto_begin, fetch, limit)
        except skipstone.Error:  # in a late row of a result, which dbt fetches unguarded
            with self.exception_handler(sql):
                raise
        return response, table

    def commit(self) -> Connection:
        """Commit the transaction if one is open, and run the statements that waited for that."""
        connection = self.get_thread_connection()
        if connection.transaction_open:
            super().commit()
        while self.handle.after_commit:
            self.execute(self.handle.after_commit.pop(0))
        return connection

    def cancel(self, connection: Connection) -> None:
        connection.handle.db.interrupt()

    @classmethod
    def get_response(cls, cursor: _Cursor) -> AdapterResponse:
        if cursor.rowcount < 0:
            return AdapterResponse(_message="OK", code="OK")
        rows = cursor.rowcount
        return AdapterResponse(_message=f"OK {rows}", code="OK", rows_affected=rows)

    @classmethod
    def data_type_code_to_name(cls, type_code: object) -> str:
        return str(type_code)
