"""The DB-API 2.0 cursor."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, Self

from skipstone.client.result import Result
from skipstone.engine.results import Row
from skipstone.errors import InterfaceError

if TYPE_CHECKING:
    from skipstone.client.connection import Connection
    from skipstone.client.parameters import Parameters


def _register_with_polars() -> None:
    """Add Skipstone to Polars' private registry of database drivers, if Polars has loaded it.

    For a driver that it does not know, `polars.read_database` guesses the types from the first
    rows.
    """
    module = sys.modules.get("polars.io.database._arrow_registry")
    driver = {
        "fetch_all": "_to_polars", "fetch_batches": "_to_polars_batches", "exact_batch_size": True,
        "repeat_batch_calls": False, "minimum_version": None,
    }  # fmt: skip
    getattr(module, "ARROW_DRIVER_REGISTRY", {}).setdefault("skipstone", [driver])


class Cursor:
    """A DB-API 2.0 cursor. Get one from `Connection.cursor`.

    Executing BEGIN gives the cursor a transaction of its own. Without one, it works in the
    transaction of the calling thread, or else commits each statement by itself.

    Attributes:
        connection: The connection that made this cursor.
        arraysize: The number of rows that `fetchmany` returns by default.
        rowcount: The number of rows that the last statement wrote, or -1.
        description: A tuple for each column of the result, starting with its name and its type.
            None if there is no result set.
    """

    def __init__(self, connection: Connection) -> None:
        _register_with_polars()
        self.connection = connection
        self._scope = connection._new_scope(for_cursor=True)
        self.arraysize = 1
        self.rowcount = -1
        self.description: list[tuple[Any, ...]] | None = None
        self._result: Result | None = None
        self._is_drained = False
        self._is_closed = False

    @property
    def version(self) -> int:
        """The version that this cursor's transaction reads or, outside one, the lake's latest."""
        return self.connection._backend.version(self._scope)

    def execute(self, operation: str, parameters: Parameters | None = None) -> Self:
        """Run SQL as `Connection.sql` does, and return the cursor, to fetch the rows from."""
        self._reset()
        result = self._result = self.connection._run_script(self._scope, operation, parameters)
        self.description, self.rowcount = result.description, result.rowcount
        return self

    def executemany(self, operation: str, seq_of_parameters: Iterable[Parameters]) -> Self:
        """Run a statement once for each set of parameters, and return the cursor.

        The runs of an INSERT, UPDATE, DELETE or MERGE are one commit: all are stored, or none.
        """
        self._reset()
        self.rowcount = self.connection._run_many(self._scope, operation, seq_of_parameters)
        return self

    def fetchone(self) -> Row | None:
        """Return the next row, or None if there are no more."""
        rows = self.fetchmany(1)
        return rows[0] if rows else None

    def fetchmany(self, size: int | None = None) -> list[Row]:
        """Return up to `size` more rows, by default `arraysize`."""
        result = self._current()
        return (
            [] if self._is_drained else result.fetchmany(self.arraysize if size is None else size)
        )

    def fetchall(self) -> list[Row]:
        """Return all the remaining rows. Later fetches return none."""
        result = self._current()
        rows = [] if self._is_drained else result.fetchall()
        self._is_drained = True
        return rows

    def __iter__(self) -> Iterator[Row]:
        return iter(self.fetchone, None)

    def _to_polars(self) -> list[Any]:
        return [self._current().pl()]

    def _to_polars_batches(self, rows: int) -> Iterator[Any]:
        return self._current()._polars_batches(rows)

    def setinputsizes(self, sizes: object) -> None:
        """Required by DB-API 2.0, which allows it to do nothing."""

    def setoutputsize(self, size: int, column: int | None = None) -> None:
        """Required by DB-API 2.0, which allows it to do nothing."""

    def close(self) -> None:
        """Close the cursor, and roll back its own transaction if one is open."""
        self._result, self._is_closed = None, True
        self.connection._owner.run(self._scope.end_if_open, False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _reset(self) -> None:
        if self._is_closed:
            raise InterfaceError("The cursor is closed.")
        self._result, self.description, self.rowcount, self._is_drained = None, None, -1, False

    def _current(self) -> Result:
        if self._result is None:
            raise InterfaceError(
                "The cursor is closed." if self._is_closed else "Execute a query first."
            )
        return self._result
