"""Connections."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import copy_context
from functools import wraps
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from skipstone.client.backend import Backend, TransactionScopeProtocol
from skipstone.client.cursor import Cursor
from skipstone.client.local import LocalBackend
from skipstone.client.parameters import Parameters, exact
from skipstone.client.result import Result
from skipstone.common.identifiers import DEFAULT_ACCOUNT
from skipstone.errors import InterfaceError, ProgrammingError
from skipstone.interop.load.options import FileOptions
from skipstone.model.schema.definitions import Option
from skipstone.sql.parser.script import parse_name
from skipstone.statements.context.connection_state import ConnectionState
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
    """Open the lake in a folder or at s3://bucket/prefix. Unless `read_only`, it is made if absent.

    `catalog` is a URL of PostgreSQL or SQLite. `key` is file:PATH or aws-kms:KEY_ID.

    At grpc://host:port or grpc+tls://host:port it logs in to a server, as "account/user" or "user".
    `tls_ca` is a file of the certificates to trust there, in the place of the system's.
    """
    if not isinstance(storage_options, Mapping | None):
        raise InterfaceError("storage_options must be a dict.")
    settings = ConnectOptions(
        os.fspath(location), catalog, storage_options or {}, os.fspath(cache_dir or ""),
        cache_size, spill_size, key, read_only, memory_limit, threads,
    )  # fmt: skip
    if not is_server(settings.location):
        if (user, password, tls_ca) != (None, None, None):
            raise InterfaceError("user, password and tls_ca are for a server, at grpc://host:port.")
        return Connection(
            LocalBackend(ConnectionState.of_owner(settings, account or DEFAULT_ACCOUNT))
        )
    if settings != ConnectOptions(settings.location, cache_dir="", read_only=read_only):
        raise InterfaceError("A server has its own catalog, key, cache, memory limit and threads.")
    if not (isinstance(user, str) and isinstance(password, str)):
        raise InterfaceError("A server needs user and password.")
    from skipstone.client.flight_client import FlightClient  # Flight is slow to import
    from skipstone.client.remote import RemoteBackend

    login = f"{account}/{user}" if account else user
    return Connection(
        RemoteBackend(FlightClient(settings.location, login, password, tls_ca, read_only))
    )


def is_server(location: str) -> bool:
    return location.startswith(("grpc://", "grpc+tcp://", "grpc+tls://"))


class _Lifeline:
    """It goes when its thread ends, and that thread's transaction is then rolled back."""


def _interruptible(
    method: Callable[Concatenate[Connection, P], T],
) -> Callable[Concatenate[Connection, P], T]:
    """Make each run of the method one call, which `Connection.interrupt` stops."""

    @wraps(method)
    def run(self: Connection, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        def work() -> T:
            with call:
                return method(self, *arguments, **keywords)

        call = InterruptibleCall()
        try:
            self._calls.add(call)
            return copy_context().run(work)  # so that not even Ctrl-C leaves the call current
        finally:
            self._calls.discard(call)

    return run


class Connection:
    """A connection to a lake. Outside a transaction, each statement commits by itself.

    Any thread of the process that opened it may use it. In a fork, closing it does nothing, and
    all else raises InterfaceError.
    """

    def __init__(self, backend: Backend[Any]) -> None:
        self._owner, self._owned_backend = OwningProcess(), never_destroy_in_forks(backend)
        self._thread = threading.local()
        self._calls: set[InterruptibleCall] = set()
        self._release = weakref.finalize(self, self._owner.run, backend.release)  # also at exit

    @property
    def version(self) -> int:
        """The version that this thread's transaction reads or, outside one, the lake's latest."""
        return self._backend.version(self._thread_scope())

    @property
    def in_transaction(self) -> bool:
        """Whether this thread has a transaction open."""
        return self._thread_scope().is_open

    def sql(self, text: str, params: Parameters | None = None) -> Result:
        """Run the statements now, and return the result of the last, which gets the parameters."""
        return self._run_script(self._thread_scope(), text, params)

    @_interruptible
    def write(
        self, table: str, data: object, mode: str = "append", *, add_columns: bool = False
    ) -> Result:
        """Store a data frame, an Arrow table or stream, or a list of dicts, by column name.

        "append" creates a missing table. "upsert" replaces or merges the rows with the same keys.
        "overwrite" replaces all rows, and "overwrite_partitions" those of the data's partitions.
        With `add_columns`, the table gets the data's other columns and fields, in the same commit.
        """
        scope, name = self._thread_scope(), parse_name(table)
        return Result(self._backend.write(scope, name, data, str(mode), bool(add_columns)))

    @_interruptible
    def load(self, /, table: str, *paths: PathName, **options: Option | PathName) -> Result:
        """Append CSV, TSV, JSON or Parquet files in one commit, with the options of COPY.

        A path may be a pattern, a folder, or "-" for standard input. A missing table is created.
        """
        if not paths:
            raise ProgrammingError("Name at least one file to load.")
        given = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in options.items()}
        files, parsed = [os.fspath(path) for path in paths], FileOptions.of(given)
        return Result(self._backend.load(self._thread_scope(), parse_name(table), files, parsed))

    @_interruptible
    def register(self, name: str, data: object) -> None:
        """Let this connection's SQL read a data frame under a name, until DROP VIEW."""
        self._backend.register(name, data)

    def cursor(self) -> Cursor:
        return Cursor(self)

    def interrupt(self) -> None:
        """From another thread: make the running statements fail, with nothing of them stored."""
        backend = self._backend
        for call in self._calls.copy():
            call.interrupt()
        backend.interrupt()

    def progress(self) -> float | None:
        """From another thread: the share that is done of a running statement, if it is known.

        DuckDB counts it after SET enable_progress_bar = true.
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
        """Do the maintenance of a table, a schema or the lake, and count the commits that it made.

        "minor" is only what is due, "eager" also what is cheap, and "full" is OPTIMIZE. The logger
        "skipstone.maintenance" says what was done, and why.
        """
        if not all(isinstance(each, str | None) for each in (table, database, strategy)):
            raise InterfaceError("table, database and strategy must be texts.")
        if not isinstance(partition, Mapping | None):
            raise InterfaceError('partition must be a dict, such as {"dt": "2012-08-10"}.')
        name = None if table is None else parse_name(table)
        scope = self._thread_scope()
        return self._backend.compact(scope, database, name, partition or {}, strategy)

    @_interruptible
    def check(self) -> list[str]:
        """Read all of the account, and describe what is damaged. A sound one gives nothing."""
        return self._backend.check()

    @contextmanager
    def transaction(self) -> Iterator[Self]:
        """For this thread: it commits at the end of the block, and an exception rolls it back."""
        scope = self._thread_scope()
        self._backend.sql(scope, "BEGIN", None)
        try:
            yield self
        except BaseException:
            self._owner.run(scope.end_if_open, False)
            raise
        self._commit(scope)

    def commit(self) -> None:
        """Commit what is open of this thread's transaction and of those that its cursors began."""
        self._end_all(commits=True)

    def rollback(self) -> None:
        """Roll back what `commit` would commit."""
        self._end_all(commits=False)

    def close(self) -> None:
        """Open transactions are rolled back. Results that were returned stay readable."""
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

    @_interruptible
    def _commit(self, scope: TransactionScopeProtocol) -> None:
        self._backend.check_open()
        scope.end_if_open(commits=True)

    def _new_scope(self, for_cursor: bool) -> TransactionScopeProtocol:
        scope: TransactionScopeProtocol = self._backend.new_scope(
            self._thread_scope if for_cursor else None
        )
        return scope

    def _thread_scope(self) -> TransactionScopeProtocol:
        if not hasattr(self._thread, "scope"):
            self._thread.scope = self._new_scope(for_cursor=False)
            self._thread.lifeline = lifeline = _Lifeline()
            end = self._thread.scope.end_if_open
            weakref.finalize(lifeline, self._owner.run, end, False).atexit = False
        scope: TransactionScopeProtocol = self._thread.scope
        return scope

    @_interruptible
    def _end_all(self, commits: bool) -> None:
        self._backend.check_open()
        for scope in self._backend.open_scopes():
            if scope.thread is threading.current_thread():
                scope.end_if_open(commits)

    @_interruptible
    def _run_script(
        self, scope: TransactionScopeProtocol, text: str, params: Parameters | None
    ) -> Result:
        return Result(self._backend.sql(scope, _checked(text), exact(params)))

    @_interruptible
    def _run_many(
        self, scope: TransactionScopeProtocol, text: str, runs: Iterable[Parameters]
    ) -> int:
        return self._backend.sql_many(scope, _checked(text), [exact(each) for each in runs])


def _checked(text: object) -> str:
    if not isinstance(text, str):
        raise InterfaceError(f"SQL must be a str, not {type(text).__name__}.")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeError as error:
            raise ProgrammingError(f"The SQL is not valid Unicode: {error}.") from None
    return text
