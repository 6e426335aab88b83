"""The driver for a catalog in a schema of PostgreSQL.

Statements whose answers nobody waits for, BEGIN among them, are sent with the next one that has an
answer. So a small commit takes two round trips. Each commit also writes a *receipt*, a row with the
connection's count of commits. From that row, a connection that has lost the reply to COMMIT learns
whether the commit succeeded.

Nothing relies on the server's session, which a pooler such as PgBouncer may swap between
transactions. Each table is named with its schema, and settings and locks last for one transaction.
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
    RawResult,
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
_LOGIN_FAILURES = ("authentication failed", "no password supplied", "pg_hba.conf", 'role "')
# The timeouts keep a machine that goes silent while it has the lock from holding it for hours.
_WRITE_SETTINGS = """
    SELECT set_config('synchronous_commit', 'on', true),
        set_config('tcp_keepalives_idle', '20', true),
        set_config('tcp_keepalives_interval', '5', true),
        set_config('tcp_keepalives_count', '4', true),
        set_config('idle_in_transaction_session_timeout', '10min', true),
        set_config('lock_timeout', %(wait)s, true),
        set_config('application_name', %(id)s, true)
"""
_CLIENT_DEFAULTS = {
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


class PostgresDriver:
    """The `CatalogDriver` for PostgreSQL. The lake's write lock is an advisory lock.

    The URL's parameter `schema` names the catalog's schema. Its other parameters go to libpq.
    """

    def __init__(self, url: sa.URL, read_only: bool) -> None:
        query = {name: str(value) for name, value in url.query.items()}
        self.schema = query.pop("schema", _SCHEMA)
        given = url.translate_connect_args(username="user", database="dbname")
        self._arguments: dict[str, Any] = _CLIENT_DEFAULTS | given | query
        self.read_only, self._has_connected = read_only, False
        host, port, name = (self._arguments.get(each, "") for each in ("host", "port", "dbname"))
        self.name = f"postgresql://{host}{f':{port}' * bool(port)}/{name}?schema={self.schema}"

    def may_exist(self) -> bool:
        return True

    def connect(self) -> CatalogConnection:
        return _PostgresConnection(self)

    def destroy(self) -> None:
        try:
            with self.open() as raw:
                raw.execute(f"DROP SCHEMA IF EXISTS {identifier(self.schema)} CASCADE")
        except psycopg.Error as error:
            raise self.translate_error(error) from None

    def open(self) -> psycopg.Connection[Any]:
        """Return a new psycopg connection.

        If the server has been reached before, retry for a while, since it may be restarting.
        """
        deadline, pause = time.monotonic() + RECONNECT_SECONDS * self._has_connected, 0.02
        while True:
            raw = None
            try:
                raw = psycopg.connect(autocommit=True, **self._arguments)
                # Prepared statements belong to a session, so turn them off behind a pooler. A
                # pooler gives itself away by announcing a made-up process id.
                [(process,)] = raw.execute("SELECT pg_backend_pid()").fetchall()
                if process != raw.info.backend_pid:
                    raw.prepare_threshold = None
                self._has_connected = True
                return raw
            except psycopg.Error as error:
                if raw:
                    raw.close()
                is_refused = any(each in str(error) for each in _LOGIN_FAILURES)
                if is_refused or time.monotonic() >= deadline:
                    kind = AccessError if is_refused else OperationalError
                    cause = self._cause(error)
                    raise kind(f'Cannot connect to the catalog "{self.name}": {cause}') from None
            check_interrupt()
            time.sleep(pause := min(2 * pause, 1))

    def release_reserve(self, is_for_vacuum: bool) -> bool:
        return False

    def refill_reserve(self) -> None:
        """Do nothing: the database's disk is not the lake's."""

    def translate_error(self, error: Exception, committing: bool = False) -> Exception:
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
        """Return the gist of an error as a sentence, with any password masked."""
        text = str(error).strip().partition("\n")[0].rpartition("failed: FATAL:")[2].strip()
        password = self._arguments.get("password")
        return (text.replace(password, "...") if password else text).rstrip(".") + "."


class _PostgresConnection(CatalogConnection):
    """A connection to PostgreSQL, which queues statements and reconnects when it safely can."""

    def __init__(self, server: PostgresDriver) -> None:
        super().__init__(_DIALECT, server.schema)
        self._server, self._id, self._commit_count = server, f"skipstone {new_id()}", 0
        self._raw = server.open()
        self._queued: list[Statement] = []
        key = zlib.crc32(f"skipstone {server.schema}".encode())
        self._take_lock: Statement = f"SELECT pg_advisory_xact_lock({key})", None

    def _execute(self, sql: str, values: Record) -> RawResult:
        return self._execute_all([(sql, values)])[0]

    def _execute_all(self, statements: Sequence[Statement]) -> list[RawResult]:
        """Send the queued statements and then `statements`. Return the results of the latter.

        If the connection is lost, reconnect and send them again, unless an earlier batch had begun
        a transaction: then raise ConnectionLostError.
        """
        batch, self._queued = [*self._queued, *statements], []
        deadline = time.monotonic() + RECONNECT_SECONDS
        waits_for_lock = self._take_lock in batch
        while True:
            has_begun = self._raw.info.transaction_status == TransactionStatus.INTRANS
            with Stoppable(self._cancel) if waits_for_lock else nullcontext():
                found = self._send(batch)
            if found is not None:
                return found[len(batch) - len(statements) :]
            if has_begun or time.monotonic() > deadline:
                raise self._connection_lost()
            self._reconnect()

    def _write(self, sql: str, records: Sequence[Record]) -> None:
        self._queued += ((sql, record) for record in records)

    def begin_reading(self) -> None:
        self._queued = [("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY", None)]

    def begin_writing(self, timeout: float) -> None:
        self._queued = self._begin_statements(timeout)

    def commit(self) -> None:
        self._commit_count += 1
        receipt = {"connection": self._id, "number": self._commit_count, "time": int(time.time())}
        self.write(_RECEIPT, [receipt])
        batch, self._queued = [*self._queued, ("COMMIT", None)], []
        if self._send(batch) is None and not self._has_committed():
            raise self._connection_lost()

    def rollback(self) -> None:
        self._queued = []
        status = self._raw.info.transaction_status
        if status in (TransactionStatus.INTRANS, TransactionStatus.INERROR):
            self._send([("ROLLBACK", None)])
        elif status == TransactionStatus.ACTIVE:  # Ctrl-C has left a statement running
            self._raw.close()

    def suspend(self) -> None:
        self._raw.close()

    def resume(self) -> None:
        if self._raw.closed:
            self._reconnect()

    def close(self) -> None:
        self._raw.close()

    def has_tables(self) -> bool:
        return self._exists("to_regclass", identifier(self._server.schema, "lake"))

    def prepare_new(self) -> None:
        """Create the schema only if it is missing: the user may lack the right to create one."""
        self.begin_writing(LOCK_TIMEOUT_SECONDS)
        if not self._exists("to_regnamespace", identifier(self._server.schema)):
            self._queued.append((f"CREATE SCHEMA {identifier(self._server.schema)}", None))
        self._execute_all([("COMMIT", None)])

    def reclaim_space(self) -> None:
        """Delete old receipts. PostgreSQL frees the space of deleted rows by itself."""
        self.run(_EXPIRE_RECEIPTS, time=int(time.time()) - _RECEIPT_SECONDS)

    def integrity_problems(self) -> list[str]:
        return []

    def _exists(self, function: str, name: str) -> bool:
        """Whether a lookup function, such as to_regclass, finds an object of this name."""
        return self._execute(f"SELECT {function}(%(name)s)", {"name": name})[1][0][0] is not None

    def _begin_statements(self, timeout: float) -> list[Statement]:
        """Return the statements that begin a write transaction and take the write lock."""
        mode = "READ ONLY" if self._server.read_only else ""
        return [
            (f"BEGIN ISOLATION LEVEL READ COMMITTED {mode}", None),
            (_WRITE_SETTINGS, {"wait": f"{math.ceil(timeout * 1000)}ms", "id": self._id}),
            self._take_lock,
        ]

    def _cancel(self) -> None:
        with suppress(psycopg.Error):
            self._raw.cancel_safe()

    @uninterrupted()
    def _has_committed(self) -> bool:
        """Whether the commit whose reply was lost has been stored, according to its receipt.

        This takes the write lock, which is free only once that transaction has ended either way.
        """
        try:
            self.begin_writing(LOCK_TIMEOUT_SECONDS)
            number: int | None = self.value(_LAST_RECEIPT, id=self._id)
        except (Error, psycopg.Error):
            raise UnknownOutcomeError(
                f'The catalog "{self._server.name}" was lost during a commit, and has not come '
                "back. The commit is stored whole or not at all; reconnect to see which."
            ) from None
        self.rollback()
        return number == self._commit_count

    def _reconnect(self) -> None:
        """Open a new connection, and end the old one's transaction on the server.

        The server may not have noticed that the old connection is gone, and so still hold its lock.
        """
        self._raw.close()
        self._raw = self._server.open()
        end = """SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                 WHERE application_name = %(id)s AND pid <> pg_backend_pid()"""
        with suppress(codes.InsufficientPrivilege):
            self._send([(end, {"id": self._id})])

    def _send(self, statements: Sequence[Statement]) -> list[RawResult] | None:
        """Send statements in one round trip. Return their results, or None after a disconnect."""
        raw = self._raw
        try:
            if len(statements) == 1:
                return [_result_of(raw.execute(*statements[0]))]
            return list(map(_result_of, _send_pipelined(raw, statements)))
        except psycopg.Error as error:
            if isinstance(error, codes.QueryCanceled):
                check_interrupt()
            # The SQLSTATE 08... is a failed connection, and 57P... a session that the server ended.
            if not (raw.closed or (error.sqlstate or "").startswith(("08", "57P"))):
                raise
        raw.close()
        return None

    def _connection_lost(self) -> ConnectionLostError:
        return ConnectionLostError(
            f'The connection to the catalog "{self._server.name}" was lost. Nothing was stored; '
            "try again."
        )


def _send_pipelined(
    raw: psycopg.Connection[Any], statements: Sequence[Statement]
) -> list[psycopg.Cursor[Any]]:
    """Send statements in a pipeline, and return their cursors.

    The first error is raised only after the pipeline has ended, since psycopg would otherwise print
    the error that follows from it.
    """
    first = None
    try:
        with raw.pipeline():
            try:
                cursors = [raw.execute(*each) for each in statements]
            except psycopg.Error as error:
                first = error
    except psycopg.Error as error:
        first = first or error
    if first:
        raise first
    return cursors


def _result_of(cursor: psycopg.Cursor[Any]) -> RawResult:
    result = cursor.pgresult
    if result is None or not result.ntuples:
        return (), ()
    return [(result.fname(at) or b"").decode() for at in range(result.nfields)], cursor.fetchall()
