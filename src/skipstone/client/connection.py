"""Connections."""

from __future__ import annotations

import gc
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Self

from skipstone.client.cursor import Cursor
from skipstone.client.result import Result
from skipstone.engine.native import Params
from skipstone.errors import InterfaceError, ProgrammingError
from skipstone.interop.frames import readable
from skipstone.interop.options import FileOptions
from skipstone.maintain.check import problems
from skipstone.model.definitions import Option
from skipstone.sql.parser import parse_name
from skipstone.statements import dispatch, file_loads, loading, storage
from skipstone.statements.session import Workspace
from skipstone.statements.transactions import Context, Work
from skipstone.store.settings import Settings

Parameters = Sequence[Any] | Mapping[str, Any]
PathName = str | os.PathLike[str]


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
) -> Connection:
    """Open the lake in a folder or at s3://bucket/prefix. Unless `read_only`, it is made if absent.

    `catalog` is a URL of PostgreSQL or SQLite. `key` is file:PATH or aws-kms:KEY_ID.
    """
    if not isinstance(storage_options, Mapping | None):
        raise InterfaceError("storage_options must be a dict.")
    settings = Settings(
        os.fspath(location), catalog, storage_options or {}, os.fspath(cache_dir or ""),
        cache_size, spill_size, key, read_only, memory_limit, threads,
    )  # fmt: skip
    return Connection(Workspace(settings))


class _Lifeline:
    """It goes when its thread ends, and that thread's transaction is then rolled back."""


class Connection:
    """May be used from several threads. Outside a transaction, each statement commits by itself."""

    def __init__(self, workspace: Workspace) -> None:
        self._open_workspace: Workspace | None = workspace
        self._thread = threading.local()
        self._open_contexts: set[Context] = set()
        self._store_queries = weakref.finalize(self, workspace.query_log.close)  # also at exit
        self._release = weakref.finalize(self, workspace.compute.release)

    @property
    def version(self) -> int:
        """The lake's latest version. Every commit adds one."""
        return self._workspace.lake.catalog.snapshot().version

    @property
    def in_transaction(self) -> bool:
        """Whether this thread has a transaction open."""
        return self._thread_context().is_open

    def sql(self, text: str, params: Parameters | None = None) -> Result:
        """Run the statements now, and return the result of the last, which gets the parameters."""
        return self._run_script(self._thread_context(), text, params)

    def write(self, table: str, data: object, mode: str = "append") -> Result:
        """Store a data frame, an Arrow table or stream, or a list of dicts, by column name.

        "append" creates a missing table. "upsert" replaces or merges the rows with the same keys.
        "overwrite" replaces all rows, and "overwrite_partitions" those of the data's partitions.
        """
        if not isinstance(mode, str) or mode not in loading.MODES:
            modes = ", ".join(f'"{each}"' for each in loading.MODES)
            raise ProgrammingError(f'Unknown mode "{mode}". The modes are {modes}.')
        name = parse_name(table)
        return self._run(lambda session: loading.write_data(session, name, data, mode))

    def load(self, table: str, *paths: PathName, **options: Option | PathName) -> Result:
        """Append CSV, TSV, JSON or Parquet files in one commit, with the options of COPY.

        A path may be a pattern, a folder, or "-" for standard input. A missing table is created.
        """
        if not paths:
            raise ProgrammingError("Name at least one file to load.")
        given = {k: os.fspath(v) if isinstance(v, os.PathLike) else v for k, v in options.items()}
        files, parsed = [os.fspath(path) for path in paths], FileOptions.of(given)
        name = parse_name(table)
        return self._run(lambda session: file_loads.load_files(session, name, files, parsed))

    def register(self, name: str, data: object) -> None:
        """Let this connection's SQL read a data frame under a name, until DROP VIEW."""
        workspace = self._workspace
        workspace.engine.register(name, readable(data, repeatedly=True))
        workspace.outlook.reread_private(forget=name)

    def cursor(self) -> Cursor:
        return Cursor(self)

    def interrupt(self) -> None:
        """From another thread: make the running statements fail, with nothing of them stored."""
        self._workspace.compute.interrupt()
        self._workspace.engine.interrupt()

    def progress(self) -> float | None:
        """From another thread: the share that is done of a running statement, if it is known.

        DuckDB counts it after SET enable_progress_bar = true.
        """
        return self._workspace.engine.progress()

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
        return self._run(
            lambda session: storage.compact(session, database, name, partition or {}, strategy)
        ).rowcount

    def check(self) -> list[str]:
        """Read the whole lake, and describe whatever is damaged. A sound one gives no problem."""
        if self._workspace.lake.catalog.snapshot().definitions.names_s3:
            self._workspace.reach_s3()
        return list(problems(self._workspace.lake, self._workspace.engine))

    @contextmanager
    def transaction(self) -> Iterator[Self]:
        """For this thread: it commits at the end of the block, and an exception rolls it back."""
        context = self._thread_context()
        context.begin(self._workspace)
        try:
            yield self
        except BaseException:
            context.end_if_open(commits=False)
            raise
        self._check_open()
        context.end_if_open(commits=True)

    def commit(self) -> None:
        """Commit what is open of this thread's transaction and of those that its cursors began."""
        self._end_all(commits=True)

    def rollback(self) -> None:
        """Roll back what `commit` would commit."""
        self._end_all(commits=False)

    def close(self) -> None:
        """Open transactions are rolled back. Results that were returned stay readable."""
        workspace, self._open_workspace = self._open_workspace, None
        if workspace is not None:
            for context in list(self._open_contexts):
                context.abandon()
            self._store_queries()
            self._release()
            workspace.compute.close()
            workspace.lake.catalog.close()
            has_spilled = workspace.has_spilled
            del workspace
            if has_spilled:
                gc.collect()  # that goes once nothing refers to the engine, cycles included

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _new_context(self, for_cursor: bool) -> Context:
        return Context(self._open_contexts, self._thread_context if for_cursor else None)

    def _thread_context(self) -> Context:
        if not hasattr(self._thread, "context"):
            self._thread.context = self._new_context(for_cursor=False)
            self._thread.lifeline = lifeline = _Lifeline()
            weakref.finalize(lifeline, self._thread.context.end_if_open, False).atexit = False
        context: Context = self._thread.context
        return context

    def _end_all(self, commits: bool) -> None:
        self._check_open()
        for context in list(self._open_contexts):
            if context.thread is threading.current_thread():
                context.end_if_open(commits)

    def _run(self, work: Work) -> Result:
        return Result(self._thread_context().run(self._workspace, work))

    def _run_script(self, context: Context, text: str, params: Parameters | None) -> Result:
        return Result(
            dispatch.run_script(self._workspace, context, _checked(text), _params(params))
        )

    def _run_many(self, context: Context, text: str, runs: Iterable[Parameters]) -> int:
        params = [_params(each) for each in runs]
        return dispatch.run_many(self._workspace, context, _checked(text), params)

    @property
    def _workspace(self) -> Workspace:
        return self._check_open()

    def _check_open(self) -> Workspace:
        if self._open_workspace is None:
            raise InterfaceError("The connection is closed.")
        return self._open_workspace


def _checked(text: object) -> str:
    if not isinstance(text, str):
        raise InterfaceError(f"SQL must be a str, not {type(text).__name__}.")
    if not text.isascii():
        try:
            text.encode()
        except UnicodeError as error:
            raise ProgrammingError(f"The SQL is not valid Unicode: {error}.") from None
    return text


def _params(params: Parameters | None) -> Params:
    if params is None:
        return None
    if isinstance(params, Mapping):
        return dict(params) or None
    if isinstance(params, str | bytes) or not isinstance(params, Iterable):
        raise ProgrammingError(f"Parameters go in a list or a dict, not a {type(params).__name__}.")
    return list(params) or None
