"""The catalog's database, as a pool of connections and their transactions.

All writers of a lake, in any process, take turns under one write lock. Readers do not take it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import sqlalchemy as sa

from skipstone.catalog.db import row_checksums
from skipstone.catalog.db.connection import (
    LOCK_TIMEOUT_SECONDS,
    CatalogConnection,
    CatalogDriver,
    ConnectionLostError,
    Record,
    Translate,
)
from skipstone.catalog.db.pool import ConnectionPool
from skipstone.catalog.db.sqlite.driver import SqliteDriver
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
_INTERRUPT_POLL_SECONDS = 0.1


def driver_for_url(url: object, read_only: bool) -> CatalogDriver:
    """Return the driver for a catalog's URL, without connecting. No error shows a password."""
    try:
        parsed = sa.make_url(url)  # type: ignore[arg-type]
    except (sa.exc.ArgumentError, ValueError):  # its text may hold a password
        raise ProgrammingError(
            "A catalog is a URL, such as postgresql://user@host/database or sqlite:///lake.db."
        ) from None
    if "@" in f"{parsed.host}{parsed.database}" and parsed.password:  # the password was cut short
        raise ProgrammingError('In the URL of a catalog, write a password\'s "@" as %40.')
    if (kind := parsed.get_backend_name()) in ("postgresql", "postgres"):
        require("postgres")
        from skipstone.catalog.db.postgres import PostgresDriver

        return PostgresDriver(parsed, read_only)
    if kind != "sqlite" or parsed.database in (None, "", ":memory:"):
        raise NotSupportedError("A catalog is in PostgreSQL, or in a file of SQLite.")
    return SqliteDriver(Path(parsed.database or "").expanduser().absolute(), read_only)


class Database:
    """A catalog's database. Threads may share it, and its errors are Skipstone's.

    Attributes:
        name: The catalog's path or URL for messages, with no password.
        lake_id: The lake's UUID, once the catalog has been opened.
        keyring: The encryption keys, if the lake is encrypted.
        translate: Rewrites each query, if the catalog has an earlier format and could not be
            upgraded. Such a catalog cannot be written.
    """

    def __init__(self, driver: CatalogDriver) -> None:
        self.name = driver.name
        self.lake_id = ""
        self.keyring: Keyring | None = None
        self.translate: Translate | None = None
        self._driver = driver
        self._pool = ConnectionPool(driver)
        self._write_lock = threading.Lock()

    def close(self) -> None:
        self._pool.close()

    def destroy(self) -> None:
        self.close()
        self._driver.destroy()

    @contextmanager
    def connect(self) -> Iterator[CatalogConnection]:
        """Lend a connection in autocommit mode. A transaction that is left open is rolled back."""
        try:
            with self._pool.borrow() as connection:
                connection.decrypt_row = self.keyring.decrypt_row if self.keyring else None
                connection.translate = self.translate
                yield connection
        except Exception as error:
            self._raise_translated(error)

    def poll(self, statement: sa.ClauseElement) -> Any:
        """Return the one value of a statement that is run often, and reads nothing encrypted."""
        try:
            return self._pool.poll(statement, self.translate)
        except Exception as error:
            self._raise_translated(error)

    def _raise_translated(self, error: Exception) -> NoReturn:
        if (translated := self._driver.translate_error(error)) is error:
            raise error
        if isinstance(translated, CorruptionError) and self.lake_id:
            hint = "If another program has just upgraded or restored the lake, connect again."
            translated = CorruptionError(f"{translated} {hint}")
        raise translated from None

    @contextmanager
    def reading(self) -> Iterator[CatalogConnection]:
        """Lend a connection in a transaction, in which every statement sees the same state."""
        with self.connect() as connection:
            connection.begin_reading()
            yield connection

    @contextmanager
    def writing(self, timeout: float | None = None) -> Iterator[CatalogConnection]:
        """Lend a connection that holds the lake's one write lock, and commit durably at the end.

        Nothing is stored if the `with` block raises.

        Args:
            timeout: How many seconds to wait for the lock. The default is LOCK_TIMEOUT_SECONDS.
        """
        if self.translate:
            raise AccessError(
                f'The catalog "{self.name}" has an earlier format, and this connection may not '
                "upgrade it. Open the lake once as the owner of the catalog's tables or files."
            )
        timeout = LOCK_TIMEOUT_SECONDS if timeout is None else timeout
        waited = 0.0
        while not self._write_lock.acquire(timeout=_INTERRUPT_POLL_SECONDS):
            check_interrupt()
            if (waited := waited + _INTERRUPT_POLL_SECONDS) > timeout:
                raise OperationalError(f'Another thread has kept the catalog "{self.name}" locked.')
        try:
            with self.connect() as connection:
                connection.verified_key_ids.clear()
                connection.begin_writing(timeout)
                yield connection
                try:
                    connection.commit()
                except Exception as error:
                    raise self._driver.translate_error(error, committing=True) from None
        finally:
            self._write_lock.release()

    def read(self, work: Callable[[CatalogConnection], T]) -> T:
        """Return what `work` gives in a read transaction. It is run again after a disconnect."""
        return _with_reconnects(self.reading, work)

    def write(self, work: Callable[[CatalogConnection], T]) -> T:
        """Like `read`, in a write transaction.

        `work` is run again only after a disconnect by which surely nothing was stored.
        """
        return _with_reconnects(self.writing, work)

    def release_reserve(self, is_for_vacuum: bool) -> bool:
        return self._driver.release_reserve(is_for_vacuum)

    def refill_reserve(self) -> None:
        self._driver.refill_reserve()

    def stored_record(
        self, connection: CatalogConnection, table: sa.Table, record: Record, owner_id: str
    ) -> Record:
        """Return a record as it is stored: with any checksum, and with its secrets encrypted.

        Call this in the write transaction that stores the record. The encryption key is the one
        that the record names as `key_id`, or else the active key of `owner_id`, such as a table.
        """
        if self.keyring is None:
            record = record | {"key_id": None, "sealed": None}
        else:
            record = self.keyring.encrypt_row(connection, table, record, owner_id)
        return (
            row_checksums.with_checksum(table, record)
            if row_checksums.COLUMN in table.c
            else record
        )


def _with_reconnects(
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
