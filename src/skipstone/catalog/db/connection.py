"""One connection to the catalog's database, whichever kind that is.

Each SQLAlchemy Core statement is compiled once and then goes straight to the driver: SQLAlchemy's
own execution would take longer than all the rest of a small commit.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, Protocol

import sqlalchemy as sa

from skipstone.errors import ConflictError, OperationalError

LOCK_TIMEOUT_SECONDS = 60

Record = dict[str, Any]
Found = tuple[Sequence[str], Sequence[Sequence[Any]]]
"""The names of some columns, and rows of them."""


class UnknownOutcomeError(OperationalError):
    """A commit failed in a way that may still have stored it, so its files must stay."""


class ConnectionLostError(ConflictError):
    """The connection was lost in a transaction, of which surely nothing was stored."""


def parameter(name: str) -> sa.BindParameter[Any]:
    return sa.bindparam(name, 0)


class CatalogDriver(Protocol):
    """`name` holds no password."""

    name: str

    def may_exist(self) -> bool:
        """False if connecting would create it."""

    def connect(self) -> CatalogConnection: ...

    def destroy(self) -> None:
        """Remove the whole catalog."""

    def explain(self, error: Exception, committing: bool = False) -> Exception:
        """Skipstone's error for one of the driver's. Any other is given back."""


class CatalogConnection(ABC):
    """A connection to the catalog's database, for one thread at a time.

    Attributes:
        unseal: For an encrypted lake, opens a row.
        translate: For a catalog of an earlier format, rewrites a query to suit it.
        sealed_with: The ids of the keys that the open transaction has made sure of.
    """

    def __init__(self, dialect: sa.Dialect, schema: str | None = None) -> None:
        self.unseal: Callable[[Record], Record] | None = None
        self.translate: Callable[[sa.ClauseElement], sa.ClauseElement] | None = None
        self.sealed_with: set[str] = set()
        self._dialect, self._schema = dialect, schema

    def run(self, statement: sa.ClauseElement, **values: object) -> list[Record]:
        sql, constants = self._compiled(statement)
        return self._records(self._execute(sql, constants | values))

    def run_together(
        self, statements: Sequence[sa.ClauseElement], **values: object
    ) -> list[list[Record]]:
        """In one round trip."""
        compiled = [(sql, constants | values) for sql, constants in map(self._compiled, statements)]
        return list(map(self._records, self._execute_all(compiled)))

    def value(self, statement: sa.ClauseElement, **values: object) -> Any:
        """The first value of the first row, or None."""
        sql, constants = self._compiled(statement)
        rows = self._execute(sql, constants | values)[1]
        return rows[0][0] if rows else None

    def poll(self, statement: sa.ClauseElement) -> Any:
        """As `value`, outside a transaction. It may give the last answer if nothing has changed."""
        return self.value(statement)

    def expect(self, statement: sa.ClauseElement, value: object) -> None:  # noqa: B027
        """Tell `poll` what the statement gives once the open transaction has committed."""

    def write(self, statement: sa.ClauseElement, records: Sequence[Record]) -> None:
        """Once for each record. It may wait, to travel with the transaction's next statement."""
        sql, constants = self._compiled(statement)
        self._write(sql, [constants | record for record in records])

    def create(self, table: sa.Table) -> None:
        self.run(sa.schema.CreateTable(table))
        for index in table.indexes:
            self.run(sa.schema.CreateIndex(index))

    def _compiled(self, statement: sa.ClauseElement) -> tuple[str, Record]:
        suited = self.translate(statement) if self.translate else statement
        return _compile(suited, self._dialect, self._schema)

    def _records(self, found: Found) -> list[Record]:
        names, rows = found
        records = [dict(zip(names, row, strict=True)) for row in rows]
        return list(map(self.unseal, records)) if self.unseal and "sealed" in names else records

    def _execute_all(self, statements: Sequence[tuple[str, Record]]) -> list[Found]:
        return [self._execute(*each) for each in statements]

    @abstractmethod
    def _execute(self, sql: str, values: Record) -> Found: ...

    @abstractmethod
    def _write(self, sql: str, records: Sequence[Record]) -> None: ...

    @abstractmethod
    def begin_reading(self) -> None: ...

    @abstractmethod
    def begin_writing(self, patience: float) -> None:
        """With the lake's one write lock."""

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def rollback(self) -> None:
        """Whatever is open."""

    @abstractmethod
    def suspend(self) -> None:
        """Close the driver's connection, which a fork must not inherit."""

    @abstractmethod
    def resume(self) -> None:
        """Open it again, if it is suspended."""

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def has_tables(self) -> bool: ...

    @abstractmethod
    def prepare_new(self) -> None:
        """Before the tables are created, and outside a transaction."""

    @abstractmethod
    def give_back_space(self) -> None:
        """Outside a transaction."""

    @abstractmethod
    def damage(self) -> list[str]: ...


@lru_cache(maxsize=4096)
def _compile(
    statement: sa.ClauseElement, dialect: sa.Dialect, schema: str | None
) -> tuple[str, Record]:
    """The statement's SQL, in which each table has the schema's name, and its constants."""
    names: Record = {"schema_translate_map": {None: schema}, "render_schema_translate": True}
    compiled = statement.compile(dialect=dialect, **(names if schema else {}))
    return str(compiled), dict(compiled.params or {})
