"""Connections."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self

from skipstone.client.cursor import Cursor
from skipstone.client.result import Result
from skipstone.engine.native import Params
from skipstone.errors import InterfaceError, NotSupportedError, ProgrammingError
from skipstone.interop.frames import readable
from skipstone.interop.options import FileOptions
from skipstone.model.definitions import Option
from skipstone.sql.parser import parse_name
from skipstone.statements import dispatch, loading
from skipstone.statements.session import Session

Parameters = Sequence[Any] | Mapping[str, Any]
PathName = str | os.PathLike[str]


def connect(
    location: PathName,
    *,
    catalog: str | None = None,
    storage_options: Mapping[str, str] | None = None,
    cache_dir: PathName | None = None,
    cache_size: str | int | None = None,
    key: str | None = None,
    read_only: bool = False,
    memory_limit: str | None = None,
    threads: int | None = None,
) -> Connection:
    """Open the lake in a folder. Unless `read_only`, a missing or empty folder becomes one."""
    remote = {
        "catalog": catalog,
        "storage_options": storage_options,
        "cache_dir": cache_dir,
        "cache_size": cache_size,
        "key": key,
    }
    if given := [name for name, value in remote.items() if value is not None]:
        raise NotSupportedError(
            f"{given[0]} is not supported: a lake is a local, unencrypted folder."
        )
    path = os.fspath(location)
    if "://" in path or path in ("", ":memory:") or "\0" in path:
        raise NotSupportedError(f"A lake is a folder on a local disk, which {path!r} is not.")
    return Connection(Session(Path(path), read_only, memory_limit, threads))


class Connection:
    """May be used from several threads. Each statement commits by itself."""

    def __init__(self, session: Session) -> None:
        self._open_session: Session | None = session

    @property
    def version(self) -> int:
        """The lake's latest version. Every commit adds one."""
        return self._session.lake.catalog.snapshot().version

    def sql(self, text: str, params: Parameters | None = None) -> Result:
        """Run the statements now, and return the result of the last, which gets the parameters."""
        return Result(dispatch.run_script(self._session, _checked(text), _params(params)))

    def write(self, table: str, data: object, mode: str = "append") -> Result:
        """Append a data frame, an Arrow table or stream, or a list of dicts, by column name.

        A missing table is created.
        """
        if mode in ("upsert", "overwrite", "overwrite_partitions"):
            raise NotSupportedError(
                f'The mode "{mode}" is not supported; tables only take new rows.'
            )
        if mode != "append":
            raise ProgrammingError(f'Unknown mode "{mode}". Did you mean "append"?')
        return Result(loading.write_data(self._session, parse_name(table), data))

    def load(self, table: str, *paths: PathName, **options: Option) -> Result:
        """Append CSV, TSV, JSON or Parquet files in one commit, with the options of COPY.

        A missing table is created.
        """
        if not paths:
            raise ProgrammingError("Name at least one file to load.")
        files, parsed = [os.fspath(path) for path in paths], FileOptions.of(options)
        return Result(loading.load_files(self._session, parse_name(table), files, parsed))

    def register(self, name: str, data: object) -> None:
        """Let this connection's SQL read a data frame under a name, until DROP VIEW."""
        session = self._session
        session.engine.register(name, readable(data, repeatedly=True))
        session.outlook.reread_private(forget=name)

    def cursor(self) -> Cursor:
        return Cursor(self)

    def interrupt(self) -> None:
        """From another thread: make the running statements fail, with nothing of them stored."""
        self._session.engine.interrupt()

    def progress(self) -> float | None:
        """From another thread: the share that is done of a running statement, if it is known.

        DuckDB counts it after SET enable_progress_bar = true.
        """
        return self._session.engine.progress()

    def transaction(self) -> NoReturn:
        raise NotSupportedError("Transactions are not supported: each statement commits by itself.")

    def commit(self) -> None:
        """For DB-API 2.0. Every statement has already committed."""

    def rollback(self) -> None:
        """For DB-API 2.0. No transaction is ever open, so there is nothing to undo."""

    def close(self) -> None:
        """Results that were returned stay readable."""
        session, self._open_session = self._open_session, None
        if session is not None:
            session.lake.catalog.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run_many(self, text: str, runs: Iterable[Parameters]) -> int:
        return dispatch.run_many(self._session, _checked(text), [_params(each) for each in runs])

    @property
    def _session(self) -> Session:
        if self._open_session is None:
            raise InterfaceError("The connection is closed.")
        return self._open_session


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
