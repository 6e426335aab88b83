"""DB-API 2.0 cursors."""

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


def _introduce_to_polars() -> None:
    """With a driver that it does not know, read_database guesses types from the first rows."""
    module = sys.modules.get("polars.io.database._arrow_registry")
    driver = {
        "fetch_all": "_to_polars", "fetch_batches": "_to_polars_batches", "exact_batch_size": True,
        "repeat_batch_calls": False, "minimum_version": None,
    }  # fmt: skip
    getattr(module, "ARROW_DRIVER_REGISTRY", {}).setdefault("skipstone", [driver])


class Cursor:
    """BEGIN gives it a transaction of its own. Without one, it works in that of its thread."""

    def __init__(self, connection: Connection) -> None:
        _introduce_to_polars()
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
        self._reset()
        result = self._result = self.connection._run_script(self._scope, operation, parameters)
        self.description, self.rowcount = result.description, result.rowcount
        return self

    def executemany(self, operation: str, seq_of_parameters: Iterable[Parameters]) -> Self:
        """All the runs of an INSERT, UPDATE, DELETE or MERGE are stored, or none."""
        self._reset()
        self.rowcount = self.connection._run_many(self._scope, operation, seq_of_parameters)
        return self

    def fetchone(self) -> Row | None:
        rows = self.fetchmany(1)
        return rows[0] if rows else None

    def fetchmany(self, size: int | None = None) -> list[Row]:
        result = self._current()
        return (
            [] if self._is_drained else result.fetchmany(self.arraysize if size is None else size)
        )

    def fetchall(self) -> list[Row]:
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
        """A transaction of its own is rolled back."""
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
