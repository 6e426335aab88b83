"""A catalog in a schema of PostgreSQL.

Statements whose answers nobody waits for, BEGIN among them, travel with the next one that has an
answer. So a small commit takes two round trips. Each commit leaves a receipt, by which a
connection that has lost the reply finds out what happened.

Nothing relies on the session, which a pooler such as PgBouncer may swap between transactions: each
table is named with its schema, and settings and locks last for one transaction.
"""

from __future__ import annotations

import math
import time
import zlib
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

import psycopg
import sqlalchemy as sa
from psycopg import errors as codes
from psycopg.pq import TransactionStatus
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.dialects.postgresql.base import PGDialect

from skipstone.catalog.db.connection import (
    LOCK_TIMEOUT_SECONDS,
    CatalogConnection,
    ConnectionLostError,
    Found,
    Record,
    UnknownOutcomeError,
    parameter,
)
from skipstone.catalog.db.schema import receipts
from skipstone.common.identifiers import new_id
from skipstone.errors import AccessError, CorruptionError, Error, OperationalError
from skipstone.sql.quoting import identifier
from skipstone.store.interrupts import Stoppable, check_interrupt, uninterrupted

RECONNECT_SECONDS = 30.0

_SCHEMA = "skipstone"
_DIALECT = PGDialect(paramstyle="pyformat")  # type: ignore[no-untyped-call]
_REFUSALS = ("authentication failed", "no password supplied", "pg_hba.conf", 'role "')
# A machine that goes silent with the lock must not keep it for hours.
_WHILE_WRITING = """
    SELECT set_config('synchronous_commit', 'on', true),
        set_config('tcp_keepalives_idle', '20', true),
        set_config('tcp_keepalives_interval', '5', true),
        set_config('tcp_keepalives_count', '4', true),
        set_config('idle_in_transaction_session_timeout', '10min', true),
        set_config('lock_timeout', %(wait)s, true),
        set_config('application_name', %(id)s, true)
"""
_CLIENT = {
    "connect_timeout": 10, "keepalives_idle": 20, "keepalives_interval": 5, "keepalives_count": 4,
    "tcp_user_timeout": 40_000, "fallback_application_name": "skipstone",
}  # fmt: skip
_new_receipt = insert(receipts)
_RECEIPT = _new_receipt.on_conflict_do_update(
    index_elements=[receipts.c.connection],
    set_={name: _new_receipt.excluded[name] for name in ("number", "time")},
)
_LAST_RECEIPT = sa.select(receipts.c.number).where(receipts.c.connection == parameter("id"))
_EXPIRE_RECEIPTS = sa.delete(receipts).where(receipts.c.time < parameter("time"))
_RECEIPT_SECONDS = 7 * 86_400

Statement = tuple[str, Record | None]


class Postgres:
    def __init__(self, url: sa.URL, read_only: bool) -> None:
        query = {name: str(value) for name, value in url.query.items()}
        self.schema = query.pop("schema", _SCHEMA)
        given = url.translate_connect_args(username="user", database="dbname")
        self._arguments: dict[str, Any] = _CLIENT | given | query
        self.read_only, self._has_connected = read_only, False
        host, port, name = (self._arguments.get(each, "") for each in ("host", "port", "dbname"))
        self.name = f"postgresql://{host}{f':{port}' * bool(port)}/{name}?schema={self.schema}"

    def may_exist(self) -> bool:
        return True

    def connect(self) -> CatalogConnection:
        return _Connection(self)

    def destroy(self) -> None:
        try:
            with self.open() as driver:
                driver.execute(f"DROP SCHEMA IF EXISTS {identifier(self.schema)} CASCADE")
        except psycopg.Error as error:
            raise self.explain(error) from None

    def open(self) -> psycopg.Connection[Any]:
        """A server that has been reached before is waited for, since it may be restarting."""
        deadline, pause = time.monotonic() + RECONNECT_SECONDS * self._has_connected, 0.02
        while True:
            driver = None
            try:
                driver = psycopg.connect(autocommit=True, **self._arguments)
                # Prepared statements belong to a session. A pooler announces a made-up process id.
                [(process,)] = driver.execute("SELECT pg_backend_pid()").fetchall()
                if process != driver.info.backend_pid:
                    driver.prepare_threshold = None
                self._has_connected = True
                return driver
            except psycopg.Error as error:
                if driver:
                    driver.close()
                is_refused = any(each in str(error) for each in _REFUSALS)
                if is_refused or time.monotonic() >= deadline:
                    kind = AccessError if is_refused else OperationalError
                    cause = self._cause(error)
                    raise kind(f'Cannot connect to the catalog "{self.name}": {cause}') from None
            check_interrupt()
            time.sleep(pause := min(2 * pause, 1))

    def explain(self, error: Exception, committing: bool = False) -> Exception:
        if not isinstance(error, psycopg.Error):
            return error
        start, cause = f'the catalog "{self.name}"', self._cause(error)
        if isinstance(error, codes.LockNotAvailable):
            return OperationalError(f"Another writer has kept {start} locked.")
        if isinstance(error, codes.InsufficientPrivilege | codes.ReadOnlySqlTransaction):
            return AccessError(f"Cannot use {start}: {cause}")
        if isinstance(error, codes.UndefinedTable | codes.UndefinedColumn):
            return CorruptionError(f"Something is missing in {start}: {cause}")
        return OperationalError(f"Cannot use {start}: {cause}")

    def _cause(self, error: psycopg.Error) -> str:
        text = str(error).strip().partition("\n")[0].rpartition("failed: FATAL:")[2].strip()
        password = self._arguments.get("password")
        return (text.replace(password, "...") if password else text).rstrip(".") + "."


class _Connection(CatalogConnection):
    def __init__(self, server: Postgres) -> None:
        super().__init__(_DIALECT, server.schema)
        self._server, self._id, self._commits = server, f"skipstone {new_id()}", 0
        self._driver = server.open()
        self._waiting: list[Statement] = []
        key = zlib.crc32(f"skipstone {server.schema}".encode())
        self._take_lock: Statement = f"SELECT pg_advisory_xact_lock({key})", None

    def _execute(self, sql: str, values: Record) -> Found:
        return self._execute_all([(sql, values)])[0]

    def _execute_all(self, statements: Sequence[Statement]) -> list[Found]:
        """What is lost before any of a transaction has been answered is simply sent again."""
        batch, self._waiting = [*self._waiting, *statements], []
        deadline = time.monotonic() + RECONNECT_SECONDS
        waits_for_lock = self._take_lock in batch
        while True:
            has_begun = self._driver.info.transaction_status == TransactionStatus.INTRANS
            with Stoppable(self._cancel) if waits_for_lock else nullcontext():
                found = self._send(batch)
            if found is not None:
                return found[len(batch) - len(statements) :]
            if has_begun or time.monotonic() > deadline:
                raise self._cut_off()
            self._reconnect()

    def _write(self, sql: str, records: Sequence[Record]) -> None:
        self._waiting += ((sql, record) for record in records)

    def begin_reading(self) -> None:
        self._waiting = [("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY", None)]

    def begin_writing(self, patience: float) -> None:
        self._waiting = self._locking(patience)

    def commit(self) -> None:
        self._commits += 1
        receipt = {"connection": self._id, "number": self._commits, "time": int(time.time())}
        self.write(_RECEIPT, [receipt])
        batch, self._waiting = [*self._waiting, ("COMMIT", None)], []
        if self._send(batch) is None and not self._has_committed():
            raise self._cut_off()

    def rollback(self) -> None:
        self._waiting = []
        status = self._driver.info.transaction_status
        if status in (TransactionStatus.INTRANS, TransactionStatus.INERROR):
            self._send([("ROLLBACK", None)])
        elif status == TransactionStatus.ACTIVE:  # Ctrl-C has left it in the middle of something
            self._driver.close()

    def suspend(self) -> None:
        self._driver.close()

    def resume(self) -> None:
        if self._driver.closed:
            self._reconnect()

    def close(self) -> None:
        self._driver.close()

    def has_tables(self) -> bool:
        return self._finds("to_regclass", identifier(self._server.schema, "lake"))

    def prepare_new(self) -> None:
        """A user who owns the schema need not have the right to create one."""
        self.begin_writing(LOCK_TIMEOUT_SECONDS)
        if not self._finds("to_regnamespace", identifier(self._server.schema)):
            self._waiting.append((f"CREATE SCHEMA {identifier(self._server.schema)}", None))
        self._execute_all([("COMMIT", None)])

    def give_back_space(self) -> None:
        """PostgreSQL does that by itself, once the rows are deleted."""
        self.run(_EXPIRE_RECEIPTS, time=int(time.time()) - _RECEIPT_SECONDS)

    def damage(self) -> list[str]:
        return []

    def _finds(self, function: str, name: str) -> bool:
        return self._execute(f"SELECT {function}(%(name)s)", {"name": name})[1][0][0] is not None

    def _locking(self, patience: float) -> list[Statement]:
        mode = "READ ONLY" if self._server.read_only else ""
        return [
            (f"BEGIN ISOLATION LEVEL READ COMMITTED {mode}", None),
            (_WHILE_WRITING, {"wait": f"{math.ceil(patience * 1000)}ms", "id": self._id}),
            self._take_lock,
        ]

    def _cancel(self) -> None:
        with suppress(psycopg.Error):
            self._driver.cancel_safe()

    @uninterrupted()
    def _has_committed(self) -> bool:
        """The lock is free only once the lost transaction has ended, one way or the other."""
        try:
            self.begin_writing(LOCK_TIMEOUT_SECONDS)
            number: int | None = self.value(_LAST_RECEIPT, id=self._id)
        except (Error, psycopg.Error):
            raise UnknownOutcomeError(
                f'The catalog "{self._server.name}" was lost during a commit, and has not come '
                "back. The commit is stored whole or not at all; reconnect to see which."
            ) from None
        self.rollback()
        return number == self._commits

    def _reconnect(self) -> None:
        """The server may not have noticed that the old transaction is gone, lock and all."""
        self._driver.close()
        self._driver = self._server.open()
        end = """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                 WHERE application_name = %(id)s AND pid <> pg_backend_pid()"""
        with suppress(codes.InsufficientPrivilege):
            self._send([(end, {"id": self._id})])

    def _send(self, statements: Sequence[Statement]) -> list[Found] | None:
        """None if the connection is lost."""
        driver = self._driver
        try:
            if len(statements) == 1:
                return [_found(driver.execute(*statements[0]))]
            return list(map(_found, _in_a_pipeline(driver, statements)))
        except psycopg.Error as error:
            if isinstance(error, codes.QueryCanceled):
                check_interrupt()
            if not (driver.closed or (error.sqlstate or "").startswith(("08", "57P"))):
                raise
        driver.close()
        return None

    def _cut_off(self) -> ConnectionLostError:
        return ConnectionLostError(
            f'The connection to the catalog "{self._server.name}" was lost. Nothing was stored; '
            "try again."
        )


def _in_a_pipeline(
    driver: psycopg.Connection[Any], statements: Sequence[Statement]
) -> list[psycopg.Cursor[Any]]:
    """An error is held back until its end, since psycopg would print the one that follows."""
    first = None
    try:
        with driver.pipeline():
            try:
                cursors = [driver.execute(*each) for each in statements]
            except psycopg.Error as error:
                first = error
    except psycopg.Error as error:
        first = first or error
    if first:
        raise first
    return cursors


def _found(cursor: psycopg.Cursor[Any]) -> Found:
    result = cursor.pgresult
    if result is None or not result.ntuples:
        return (), ()
    return [(result.fname(at) or b"").decode() for at in range(result.nfields)], cursor.fetchall()
