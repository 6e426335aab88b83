"""The interface to a catalog's database, which SQLite and PostgreSQL both implement.

Each SQLAlchemy Core statement is compiled once, and then goes straight to the DB-API driver.
SQLAlchemy's own execution would take longer than all the rest of a small commit.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Protocol

import sqlalchemy as sa

from skipstone.catalog.db import row_checksums
from skipstone.errors import ConflictError, OperationalError

LOCK_TIMEOUT_SECONDS = 60

Record = dict[str, Any]
RawResult = tuple[Sequence[str], Sequence[Sequence[Any]]]
"""A statement's result as the database gives it: the column names, and the rows."""


class UnknownOutcomeError(OperationalError):
    """A commit failed in a way that may still have stored it, so its files must not be deleted."""


class DiskFullError(OperationalError):
    """The catalog's disk has no room for a transaction, of which certainly nothing was stored."""


class ConnectionLostError(ConflictError):
    """The connection was lost during a transaction, of which certainly nothing was stored."""


Translate = Callable[[sa.ClauseElement], sa.ClauseElement]
"""Rewrites a query for a catalog of an earlier format."""


def parameter(name: str) -> sa.BindParameter[Any]:
    """Return a named placeholder, whose value is passed when the statement is run, or is 0."""
    return sa.bindparam(name, 0)


class CatalogDriver(Protocol):
    """Opens connections to one catalog. Its `name` is for messages, and has no password in it."""

    name: str

    def may_exist(self) -> bool:
        """Return False if the catalog certainly does not exist, and connecting would create it."""

    def connect(self) -> CatalogConnection: ...

    def destroy(self) -> None:
        """Remove the whole catalog."""

    def release_reserve(self, is_for_vacuum: bool) -> bool:
        """Make room on a full disk, from space that was set aside. Return False if none is left."""

    def refill_reserve(self) -> None:
        """Set space aside for a full disk, if the catalog is a local file."""

    def translate_error(self, error: Exception, committing: bool = False) -> Exception:
        """Return Skipstone's error for one of the database library's, and any other unchanged.

        Args:
            committing: The error came from COMMIT, so the outcome may be unknown.
        """


class CatalogConnection(ABC):
    """A connection to the catalog's database, for one thread at a time.

    Attributes:
        decrypt_row: For an encrypted lake, decrypts each row that is read with its column `sealed`.
        translate: For a catalog of an earlier format, rewrites a query to suit it.
        verified_key_ids: The encryption keys that the open transaction has made sure are stored.
    """

    def __init__(self, dialect: sa.Dialect, schema: str | None = None) -> None:
        self.decrypt_row: Callable[[Record], Record] | None = None
        self.translate: Translate | None = None
        self.verified_key_ids: set[str] = set()
        self._dialect, self._schema = dialect, schema

    def run(self, statement: sa.ClauseElement, **values: object) -> list[Record]:
        sql, constants = self._compiled(statement)
        return self._records(self._execute(sql, constants | values))

    def run_together(
        self, statements: Sequence[sa.ClauseElement], **values: object
    ) -> list[list[Record]]:
        """Run several statements in one round trip, and return the rows of each."""
        compiled = [(sql, constants | values) for sql, constants in map(self._compiled, statements)]
        return list(map(self._records, self._execute_all(compiled)))

    def value(self, statement: sa.ClauseElement, **values: object) -> Any:
        """Return the first value of the first row, or None if there are no rows."""
        sql, constants = self._compiled(statement)
        rows = self._execute(sql, constants | values)[1]
        return rows[0][0] if rows else None

    def poll(self, statement: sa.ClauseElement) -> Any:
        """Like `value`, outside a transaction. The answer may be reused until anyone commits."""
        return self.value(statement)

    def expect(self, statement: sa.ClauseElement, value: object) -> None:  # noqa: B027
        """Tell `poll` what the statement will give once the open transaction has committed."""

    def write(self, statement: sa.ClauseElement, records: Sequence[Record]) -> None:
        """Run a statement once for each record.

        It may be queued, and so take effect or fail only with the next query or the commit.
        """
        sql, constants = self._compiled(statement)
        self._write(sql, [constants | record for record in records])

    def create(self, table: sa.Table) -> None:
        self.run(sa.schema.CreateTable(table))
        for index in table.indexes:
            self.run(sa.schema.CreateIndex(index))

    def _compiled(self, statement: sa.ClauseElement) -> tuple[str, Record]:
        translated = self.translate(statement) if self.translate else statement
        return _compile(translated, self._dialect, self._schema)

    def _records(self, result: RawResult) -> list[Record]:
        names, rows = result
        records = [dict(zip(names, row, strict=True)) for row in rows]
        if row_checksums.COLUMN in names and not self.translate:  # format 1 has no checksums
            for record in records:
                row_checksums.verify(record)
        return (
            list(map(self.decrypt_row, records))
            if self.decrypt_row and "sealed" in names
            else records
        )

    def _execute_all(self, statements: Sequence[tuple[str, Record]]) -> list[RawResult]:
        return [self._execute(*each) for each in statements]

    @abstractmethod
    def _execute(self, sql: str, values: Record) -> RawResult: ...

    @abstractmethod
    def _write(self, sql: str, records: Sequence[Record]) -> None: ...

    @abstractmethod
    def begin_reading(self) -> None: ...

    @abstractmethod
    def begin_writing(self, timeout: float) -> None:
        """Begin a transaction that holds the lake's write lock, waiting up to `timeout` seconds."""

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def rollback(self) -> None:
        """Roll back the open transaction, if there is one."""

    @abstractmethod
    def suspend(self) -> None:
        """Close the underlying connection, which a fork must not inherit."""

    @abstractmethod
    def resume(self) -> None:
        """Reopen the underlying connection, if it is suspended."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def has_tables(self) -> bool: ...

    @abstractmethod
    def prepare_new(self) -> None:
        """Prepare the database for the catalog's tables. Call this outside a transaction."""

    @abstractmethod
    def reclaim_space(self) -> None:
        """Free the space of deleted rows. Call this outside a transaction."""

    @abstractmethod
    def integrity_problems(self) -> list[str]:
        """Return the problems that the database's own integrity check finds, if it has one."""


@lru_cache(maxsize=4096)
def _compile(
    statement: sa.ClauseElement, dialect: sa.Dialect, schema: str | None
) -> tuple[str, Record]:
    """Return the statement's SQL, with each table qualified by `schema`, and its constants."""
    names: Record = {"schema_translate_map": {None: schema}, "render_schema_translate": True}
    compiled = statement.compile(dialect=dialect, **(names if schema else {}))
    return str(compiled), dict(compiled.params or {})
