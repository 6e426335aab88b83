"""The catalog's database: a pool of connections, and their transactions."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import sqlalchemy as sa

from skipstone.catalog.db.connection import (
    LOCK_TIMEOUT_SECONDS,
    CatalogConnection,
    CatalogDriver,
    ConnectionLostError,
    Record,
)
from skipstone.catalog.db.pool import ConnectionPool
from skipstone.catalog.db.sqlite.driver import Sqlite
from skipstone.errors import (
    AccessError,
    CorruptionError,
    NotSupportedError,
    OperationalError,
    ProgrammingError,
    require,
)
from skipstone.store.interrupts import check_interrupt

if TYPE_CHECKING:
    from skipstone.catalog.db.keyring import Keyring

T = TypeVar("T")

_ATTEMPTS = 5
_WAKE_SECONDS = 0.1


def server_at(url: object, read_only: bool) -> CatalogDriver:
    try:
        parsed = sa.make_url(url)  # type: ignore[arg-type]
    except (sa.exc.ArgumentError, ValueError):  # its text may hold a password
        raise ProgrammingError(
            "A catalog is a URL, such as postgresql://user@host/database or sqlite:///lake.db."
        ) from None
    if "@" in f"{parsed.host}{parsed.database}" and parsed.password:  # it has the rest of that
        raise ProgrammingError('In the URL of a catalog, write a password\'s "@" as %40.')
    if (kind := parsed.get_backend_name()) in ("postgresql", "postgres"):
        require("postgres")
        from skipstone.catalog.db.postgres import Postgres

        return Postgres(parsed, read_only)
    if kind != "sqlite" or parsed.database in (None, "", ":memory:"):
        raise NotSupportedError("A catalog is in PostgreSQL, or in a file of SQLite.")
    return Sqlite(Path(parsed.database or "").expanduser().absolute(), read_only)


class Database:
    """The catalog's database, shared by the threads of a connection.

    An encrypted lake's has a `keyring`. One of an earlier format, which could not be upgraded, has
    `translate` to rewrite the queries, and cannot be written.
    """

    def __init__(self, server: CatalogDriver) -> None:
        self.name = server.name
        self.lake_id = ""
        self.keyring: Keyring | None = None
        self.translate: Callable[[sa.ClauseElement], sa.ClauseElement] | None = None
        self._server = server
        self._pool = ConnectionPool(server)
        self._write_lock = threading.Lock()

    def close(self) -> None:
        self._pool.close()

    def destroy(self) -> None:
        self.close()
        self._server.destroy()

    @contextmanager
    def connect(self) -> Iterator[CatalogConnection]:
        """Each statement is a transaction of its own. One that is begun and left is undone."""
        try:
            with self._pool.borrow() as connection:
                connection.unseal = self.keyring.unseal if self.keyring else None
                connection.translate = self.translate
                yield connection
        except Exception as error:
            if (ours := self._server.explain(error)) is error:
                raise
            if isinstance(ours, CorruptionError) and self.lake_id:
                hint = "If another program has just upgraded or restored the lake, connect again."
                ours = CorruptionError(f"{ours} {hint}")
            raise ours from None

    @contextmanager
    def reading(self) -> Iterator[CatalogConnection]:
        """Every statement sees the same state."""
        with self.connect() as connection:
            connection.begin_reading()
            yield connection

    @contextmanager
    def writing(self, patience: float | None = None) -> Iterator[CatalogConnection]:
        """Holds the lake's one write lock, and commits durably unless the block raises."""
        if self.translate:
            raise AccessError(
                f'The catalog "{self.name}" has an earlier format, and this connection may not '
                "upgrade it. Open the lake once as the owner of the catalog's tables or files."
            )
        patience = patience or LOCK_TIMEOUT_SECONDS
        waited = 0.0
        while not self._write_lock.acquire(timeout=_WAKE_SECONDS):
            check_interrupt()
            if (waited := waited + _WAKE_SECONDS) > patience:
                raise OperationalError(f'Another thread has kept the catalog "{self.name}" locked.')
        try:
            with self.connect() as connection:
                connection.sealed_with.clear()
                connection.begin_writing(patience)
                yield connection
                try:
                    connection.commit()
                except Exception as error:
                    raise self._server.explain(error, committing=True) from None
        finally:
            self._write_lock.release()

    def read(self, work: Callable[[CatalogConnection], T]) -> T:
        """In a transaction, which is begun again if its connection is lost."""
        return _repeated(self.reading, work)

    def write(self, work: Callable[[CatalogConnection], T]) -> T:
        return _repeated(self.writing, work)

    def sealed(
        self, connection: CatalogConnection, table: sa.Table, record: Record, owner_id: str
    ) -> Record:
        """A record as it is to be stored, in a transaction that writes."""
        if self.keyring is None:
            return record | {"key_id": None, "sealed": None}
        return self.keyring.seal(connection, table, record, owner_id)


def _repeated(
    transaction: Callable[[], AbstractContextManager[CatalogConnection]],
    work: Callable[[CatalogConnection], T],
) -> T:
    attempts_left = _ATTEMPTS
    while True:
        try:
            with transaction() as connection:
                return work(connection)
        except ConnectionLostError:
            if not (attempts_left := attempts_left - 1):
                raise
