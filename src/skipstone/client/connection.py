"""`connect` and `Connection`, the entry points of the Python API."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import copy_context
from functools import wraps
from types import SimpleNamespace
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from skipstone.client.backend import Backend, TransactionScopeProtocol
from skipstone.client.cursor import Cursor
from skipstone.client.local import LocalBackend
from skipstone.client.parameters import Parameters, checked_parameters
from skipstone.client.result import Result
from skipstone.common.identifiers import DEFAULT_ACCOUNT
from skipstone.errors import InterfaceError, NotSupportedError, ProgrammingError
from skipstone.interop.load.options import FileOptions
from skipstone.model.schema.definitions import Option
from skipstone.sql.parser.script import parse_name
from skipstone.statements.context.connection_state import ConnectionState
from skipstone.statements.results import StatementResult
from skipstone.store.config import ConnectOptions
from skipstone.store.forks import OwningProcess, never_destroy_in_forks
from skipstone.store.interrupts import InterruptibleCall

PathName = str | os.PathLike[str]

P = ParamSpec("P")
T = TypeVar("T")


def connect(
    location: PathName,
    *,
    catalog: str | None = None,
    storage_options: Mapping[str, str] | None = None,
    cache_dir: PathName | None = None,
    cache_size: str | int | None = None,
    spill_size: str | int | None = None,
    key: str | None = None,
    read_only: bool = False,
    memory_limit: str | None = None,
    threads: int | None = None,
    account: str | None = None,
    user: str | None = None,
    password: str | None = None,
    tls_ca: PathName | None = None,
) -> Connection:
    """Open a lake, or log in to a server, and return the connection.

    Example:
        with skipstone.connect("lake") as db:
            db.write("people", [{"name": "Ada", "born": 1815}])
            db.sql("SELECT name FROM people WHERE born < ?", [1900]).fetchall()

    Args:
        location: A folder, s3://bucket/prefix, or a server at grpc://host:port or
            grpc+tls://host:port. A missing or empty folder or prefix becomes a new lake, unless
            `read_only` is set.
        catalog: The URL of a PostgreSQL or SQLite database that holds the lake's catalog. By
            default, the catalog is a SQLite file in the lake's folder.
        storage_options: Settings for S3, such as the endpoint and the credentials.
        cache_dir: The local folder for the scan cache, and for data cached from S3.
        cache_size: The size limit of that cache, in bytes or as text such as "10GB".
        spill_size: The limit on local disk space for spilled data. Beyond it, a lake in S3 spills
            to its bucket, unless `read_only` is set.
        key: The root encryption key, as file:PATH or aws-kms:KEY_ID.
        read_only: Refuse every statement that writes.
        memory_limit: The limit on all that Skipstone holds in memory, such as "2GB". Larger sorts
            spill to disk. By default, it follows the machine's or the container's memory.
        threads: The number of DuckDB's threads.
        account: The account to use instead of the default one.
        user: For a server: the user to log in as, either "user" or "account/user".
        password: For a server: that user's password.
        tls_ca: For a server: a file of the certificates to trust, instead of the system's.

    A server has its own catalog, storage, cache, spill space, key, memory limit and threads, so
    those options cannot be given with one.
    """
    if not isinstance(storage_options, Mapping | None):
        raise InterfaceError("storage_options must be a dict.")
    options = ConnectOptions(
        os.fspath(location), catalog, storage_options or {}, os.fspath(cache_dir or ""),
        cache_size, spill_size, key, read_only, memory_limit, threads,
    )  # fmt: skip
    if not is_server(options.location):
        if (user, password, tls_ca) != (None, None, None):
            raise InterfaceError("user, password and tls_ca are for a server, at grpc://host:port.")
        return Connection(
            LocalBackend(ConnectionState.for_owner(options, account or DEFAULT_ACCOUNT))
        )
    if options != ConnectOptions(options.location, cache_dir="", read_only=read_only):
        raise InterfaceError("A server has its own catalog, key, cache, memory limit and threads.")
    if not (isinstance(user, str) and isinstance(password, str)):
        raise InterfaceError("A server needs user and password.")
    from skipstone.client.flight_client import FlightClient  # Flight is slow to import
    from skipstone.client.remote import RemoteBackend

    login = f"{account}/{user}" if account else user
    return Connection(
        RemoteBackend(FlightClient(options.location, login, password, tls_ca, read_only))
    )


def is_server(location: str) -> bool:
    """Whether the location is the address of a server, and not that of a lake."""
    return location.startswith(("grpc://", "grpc+tcp://", "grpc+tls://"))


class _ThreadSentinel:
    """A thread-local object that is freed when its thread ends, to roll back its transaction."""


def _interruptible(
    method: Callable[Concatenate[Connection, P], T],
) -> Callable[Concatenate[Connection, P], T]:
    """Decorate a method so that `Connection.interrupt` can stop each call of it."""

    @wraps(method)
    def run(self: Connection, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        def work() -> T:
            with call:
                return method(self, *arguments, **keywords)

        call = InterruptibleCall()
        try:
            self._calls.add(call)
            return copy_context().run(work)  # in a copy, so Ctrl-C cannot leave the call current
        finally:
            self._calls.discard(call)

    return run


class Connection:
    """A connection to a lake. Get one from `skipstone.connect`.

    Outside a transaction, each statement commits by itself. Each thread has its own transactions,
    and any thread of the process that opened the connection may use it. In a forked child, `close`
    does nothing, and every other call raises InterfaceError.

    As a context manager, the connection closes itself at the end of the block.
    """

    def __init__(self, backend: Backend[Any]) -> None:
        self._owner, self._owned_backend = OwningProcess(), never_destroy_in_forks(backend)
        self._thread: Any = threading.local()
        self._calls: set[InterruptibleCall] = set()
        self._release = weakref.finalize(self, self._owner.run, backend.release)  # also at exit

    @property
    def version(self) -> int:
        """The version that this thread's transaction reads or, outside one, the lake's latest."""
        return self._backend.version(self._thread_scope())

    @property
    def in_transaction(self) -> bool:
        """Whether this thread has a transaction open."""
        self._owner.check()
        return self._thread_scope().is_open

    def sql(self, text: str, params: Parameters | None = None) -> Result:
        """Run one or more SQL statements now, and return the result of the last.

        Args:
            text: The statements, separated by semicolons.
            params: The parameters of the last statement: a list for ? or $1, or a dict for $name.
        """
        return self._run_script(self._thread_scope(), text, params)

    execute = sql
    """The same as `sql`, under the name that DuckDB has for it."""

    def executemany(self, text: str, runs: Iterable[Parameters]) -> Result:
        """Run a statement once for each set of parameters. The result has only a `rowcount`.

        The runs of an INSERT, UPDATE, DELETE or MERGE are one commit: all are stored, or none.
        """
        return Result(StatementResult(rowcount=self._run_many(self._thread_scope(), text, runs)))

    def create_function(
        self, name: str, function: Callable[..., Any], *arguments: Any, **options: Any
    ) -> None:
        """Let this local connection's SQL call a Python function, until `remove_function`.

        The further arguments are those of DuckDB's `create_function`. Without them, the types come
        from the function's annotations.

        Example:
            db.create_function("initials", lambda name: name[0], ["VARCHAR"], "VARCHAR")
        """
        self._local().create_function(name, function, *arguments, **options)

    def remove_function(self, name: str) -> None:
        """Undo `create_function`."""
        self._local().remove_function(name)

    @_interruptible
    def write(
        self, table: str, data: object, mode: str = "append", *, add_columns: bool = False
    ) -> Result:
        """Write rows to a table in one commit, matching columns by name.

        Args:
            table: The table's name, as in SQL, such as "shop.sales".
            data: A pandas or Polars data frame, an Arrow table or stream, or a list of dicts.
            mode: "append" adds the rows, and creates the table if it is missing. "upsert" replaces
                or merges the rows that have the same primary keys. "overwrite" replaces all rows.
                "overwrite_partitions" replaces the rows of the partitions that occur in the data.
            add_columns: Add the columns and struct fields that the table lacks, in the same commit.

        Returns:
            A result whose `rowcount` is the number of rows written.
        """
        scope, name = self._thread_scope(), parse_name(table)
        return Result(self._backend.write(scope, name, data, str(mode), bool(add_columns)))

    @_interruptible
    def load(
        self, /, table: str, *paths: PathName, **options: Option | PathName | list[str]
    ) -> Result:
        """Append CSV, TSV, JSON or Parquet files to a table in one commit.

        Args:
            table: The table's name, as in SQL. A missing table is created.
            *paths: Files, glob patterns, folders, or "-" for standard input.
            **options: The options of the COPY statement, such as `header=False`.

        Returns:
            A result whose `rowcount` is the number of rows loaded.
        """
        if not paths:
            raise ProgrammingError("Name at least one file to load.")
        given = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in options.items()}
        files, parsed = [os.fspath(path) for path in paths], FileOptions.from_options(given)
        return Result(self._backend.load(self._thread_scope(), parse_name(table), files, parsed))

    @_interruptible
    def register(self, name: str, data: object) -> None:
        """Let this connection's SQL read `data` under `name`, until DROP VIEW removes it.

        The data may be of any kind that `write` takes. It is not stored in the lake.
        """
        self._backend.register(name, data)

    def cursor(self) -> Cursor:
        """Return a new DB-API 2.0 cursor."""
        return Cursor(self)

    def interrupt(self) -> None:
        """Make this connection's running calls fail. Call it from another thread.

        Nothing that they have not yet committed is stored.
        """
        backend = self._backend
        for call in self._calls.copy():
            call.interrupt()
        backend.interrupt()

    def progress(self) -> float | None:
        """Return the fraction of a running statement that is done, or None if it is unknown.

        Call it from another thread. DuckDB tracks progress only after `SET enable_progress_bar =
        true`, and a server does not report it.
        """
        return self._backend.progress()

    @_interruptible
    def compact(
        self,
        table: str | None = None,
        *,
        database: str | None = None,
        partition: Mapping[str, object] | None = None,
        strategy: str = "eager",
    ) -> int:
        """Compact a table, a schema or the whole lake, and return the number of commits made.

        The logger "skipstone.maintenance" reports what was done, and why.

        Args:
            table: Compact only this table.
            database: Compact only the tables of this schema.
            partition: Compact only these partitions of `table`, such as {"dt": "2012-08-10"}.
            strategy: "minor" does only the work that is due, "eager" also the work that is cheap,
                and "full" all that OPTIMIZE does.
        """
        if not all(isinstance(each, str | None) for each in (table, database, strategy)):
            raise InterfaceError("table, database and strategy must be texts.")
        if not isinstance(partition, Mapping | None):
            raise InterfaceError('partition must be a dict, such as {"dt": "2012-08-10"}.')
        name = None if table is None else parse_name(table)
        scope = self._thread_scope()
        return self._backend.compact(scope, database, name, partition or {}, strategy)

    @_interruptible
    def check(self, *, repair: bool = False) -> list[str]:
        """Read all the data of the account, and return a description of each problem found.

        The list is empty if nothing is damaged.

        Args:
            repair: Rebuild what is damaged from what is whole, and return only the problems that
                are left. The logger "skipstone" reports each repair.
        """
        return self._backend.check(bool(repair))

    @contextmanager
    def transaction(self) -> Iterator[Self]:
        """Run a `with` block as one transaction of this thread.

        The transaction commits at the end of the block. An exception rolls it back.

        Example:
            with db.transaction():
                db.sql("UPDATE accounts SET balance = balance - 10 WHERE id = 1")
                db.sql("UPDATE accounts SET balance = balance + 10 WHERE id = 2")
        """
        scope = self._thread_scope()
        self._backend.sql(scope, "BEGIN", None)
        try:
            yield self
        except BaseException:
            self._owner.run(scope.end_if_open, False)
            raise
        self._commit(scope)

    def commit(self) -> None:
        """Commit this thread's transaction, and any that it began through cursors.

        If none is open, do nothing.
        """
        self._end_all(commits=True)

    def rollback(self) -> None:
        """Roll back this thread's transaction, and any that it began through cursors.

        If none is open, do nothing.
        """
        self._end_all(commits=False)

    def close(self) -> None:
        """Close the connection, and roll back its open transactions.

        Results that it has returned stay readable.
        """
        self._release.detach()
        self._owner.run(self._owned_backend.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _backend(self) -> Backend[Any]:
        self._owner.check()
        return self._owned_backend

    def _local(self) -> LocalBackend:
        if not isinstance(backend := self._backend, LocalBackend):
            raise NotSupportedError("A server cannot call the functions of its client.")
        return backend

    @_interruptible
    def _commit(self, scope: TransactionScopeProtocol) -> None:
        self._backend.check_open()
        scope.end_if_open(commits=True)

    def _new_scope(self, for_cursor: bool) -> TransactionScopeProtocol:
        scope: TransactionScopeProtocol = self._backend.new_scope(
            self._thread_scope if for_cursor else None
        )
        return scope

    def _share_transactions(self) -> None:
        """Give all threads one transaction between them. They must then take turns."""
        self._thread = SimpleNamespace()

    def _thread_scope(self) -> TransactionScopeProtocol:
        """Return the calling thread's scope (its transaction state), making it on first use."""
        if not hasattr(self._thread, "scope"):
            self._thread.scope = self._new_scope(for_cursor=False)
            self._thread.sentinel = sentinel = _ThreadSentinel()
            end = self._thread.scope.end_if_open
            weakref.finalize(sentinel, self._owner.run, end, False).atexit = False
        scope: TransactionScopeProtocol = self._thread.scope
        return scope

    @_interruptible
    def _end_all(self, commits: bool) -> None:
        self._backend.check_open()
        for scope in self._backend.open_scopes():
            if scope.thread is threading.current_thread() or scope is self._thread_scope():
                scope.end_if_open(commits)

    @_interruptible
    def _run_script(
        self, scope: TransactionScopeProtocol, text: str, params: Parameters | None
    ) -> Result:
        return Result(self._backend.sql(scope, _checked_sql(text), checked_parameters(params)))

    @_interruptible
    def _run_many(
        self, scope: TransactionScopeProtocol, text: str, runs: Iterable[Parameters]
    ) -> int:
        return self._backend.sql_many(
            scope, _checked_sql(text), [checked_parameters(each) for each in runs]
        )


def _checked_sql(text: object) -> str:
    if not isinstance(text, str):
        raise InterfaceError(f"SQL must be a str, not {type(text).__name__}.")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeError as error:
            raise ProgrammingError(f"The SQL is not valid Unicode: {error}.") from None
    return text
