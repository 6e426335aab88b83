"""A connection's DuckDB instance, and its cursors.

Most statements borrow a cursor from a pool, so threads run side by side. Temporary objects live
on one cursor, the home, which is used under a lock. Settings hold on all of them.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from functools import lru_cache
from typing import Any

import duckdb
import pyarrow as pa
from duckdb import sqltypes

from skipstone.common.identifiers import CATALOG
from skipstone.engine import private_api, sandbox
from skipstone.engine.cursor import EngineCursor
from skipstone.engine.error_translation import translated
from skipstone.engine.introspection import Functions
from skipstone.engine.results import ArrowRows, Rows
from skipstone.errors import Error, ProgrammingError
from skipstone.model.values.expression_settings import ExpressionSettings
from skipstone.model.values.types import (
    BIGINT,
    BOOLEAN,
    DATE,
    DOUBLE,
    TIMESTAMPTZ,
    VARCHAR,
    SqlType,
)
from skipstone.sql.quoting import literal
from skipstone.store.backend.file_handles import Mount
from skipstone.store.forks import never_destroy_in_forks
from skipstone.store.interrupts import uninterrupted

_CONFIG: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
    "pandas_analyze_sample": 2**40,  # a type from a sample would round the other values
}
_REPORTED_TYPES = {
    VARCHAR: (pa.string(), sqltypes.VARCHAR),
    BOOLEAN: (pa.bool_(), sqltypes.BOOLEAN),
    DATE: (pa.date32(), sqltypes.DATE),
    BIGINT: (pa.int64(), sqltypes.BIGINT),
    DOUBLE: (pa.float64(), sqltypes.DOUBLE),
    TIMESTAMPTZ: (pa.timestamp("us", "UTC"), sqltypes.TIMESTAMP_TZ),
}
_OF_SPILLING = ("temp_directory", "temp_file_encryption")
_WAITING_PER_CORE = 3
_MIN_READ = "external_file_cache_remote_min_block_size"
_FUNCTIONS: list[Functions] = []


@lru_cache(maxsize=16)
def _count_table(count: int) -> pa.Table:
    return pa.table({"Count": pa.array([count], pa.int64())})


def _expr_settings(cursor: EngineCursor) -> ExpressionSettings:
    settings = (
        f"CAST(current_setting('{name}') AS VARCHAR)" for name in ExpressionSettings._fields
    )
    found = ExpressionSettings(*cursor.run(f"SELECT {', '.join(settings)}")[0])
    order, zone = found.default_order.removesuffix("ENDING"), found.timezone.removeprefix("Etc/")
    return found._replace(default_order=order, timezone=zone)


def give_back_memory() -> None:
    """DuckDB's allocator keeps what has been freed, until some instance ends."""
    with translated:
        duckdb.connect(config=_CONFIG | {"threads": 1}).close()


class _Instance:
    """Results keep this alive, and not the engine, so that a closed engine frees its memory."""

    def __init__(self, root: private_api.Cursor) -> None:
        self._root = root
        never_destroy_in_forks(self)
        self.settings: dict[str, str] = {}
        self.preamble = ""

    def open_cursor(self) -> private_api.Cursor:
        cursor = self._root.cursor()
        if self.preamble:
            cursor.execute(self.preamble)
        for statement in self.settings.values():
            with suppress(duckdb.CatalogException):  # the schema of a USE has been dropped
                cursor.execute(statement)
        return cursor


class Engine:
    def __init__(self, spill_folder: str, memory_limit: str | None, threads: int | None) -> None:
        with translated:
            root = duckdb.connect(config=_CONFIG | {"temp_directory": spill_folder})
            root.execute(f"ATTACH ':memory:' AS {CATALOG}; USE {CATALOG}; DETACH memory")
            root.execute("SET GLOBAL parquet_metadata_cache = true")
            # Bounds are Gregorian, whatever the machine's locale.
            root.execute("SET GLOBAL Calendar = 'gregorian'")
        for name, value in {"memory_limit": memory_limit, "threads": threads}.items():
            try:
                if value is not None:
                    root.execute(f"SET {name} = {literal(value)}")
            except duckdb.Error as error:
                cause = str(error).partition("\n")[0]
                raise ProgrammingError(f"{name} cannot be {value!r}. {cause}") from None
        self.threads = threads or os.cpu_count() or 1
        self._instance = _Instance(root)
        self._spill = spill_folder
        self._types: dict[str, sqltypes.DuckDBPyType] = {}
        self._arrow_types: dict[tuple[str, str], pa.DataType] = {}
        self._idle: list[EngineCursor] = []
        self._busy: set[EngineCursor] = set()
        self._being_read: list[EngineCursor] = []
        self._home = EngineCursor(self._instance.open_cursor, self._being_read)
        self._home_lock = threading.RLock()
        self._home_users = 0
        self._mounting, self._has_mounts = threading.Lock(), False
        self.expr_settings = _expr_settings(self._home)
        self.first_zone = self.expr_settings.timezone
        self.waits_side_by_side = False

    @property
    def settings(self) -> Mapping[str, str]:
        """The statement by which each was last changed."""
        return self._instance.settings

    @contextmanager
    def cursor(self) -> Iterator[EngineCursor]:
        idle = self._idle
        try:
            cursor = idle.pop()
        except IndexError:
            cursor = EngineCursor(self._instance.open_cursor, self._being_read)
        self._busy.add(cursor)
        try:
            cursor.repair()
            yield cursor
        finally:
            self._busy.discard(cursor)
            if not cursor.is_streaming:
                idle.append(cursor)

    @contextmanager
    def home(self) -> Iterator[EngineCursor]:
        with self._home_lock:
            self._home_users += 1
            try:
                if self._home_users == 1:
                    self._home.repair()
                yield self._home
            finally:
                self._home_users -= 1

    def is_home(self, cursor: EngineCursor) -> bool:
        return cursor is self._home

    @uninterrupted()
    def apply_setting(self, name: str, statement: str, is_reset: bool = False) -> None:
        with self.home() as home:
            home.run_as_written(statement)
            if name in _OF_SPILLING:  # they hold on all cursors, and cannot be said again
                if is_reset and name == "temp_directory":  # DuckDB's own default is a plain folder
                    home.run(f"SET temp_directory = {literal(self._spill)}")
                return
            # The latest statement goes last, since some settings have two names.
            kept = {each: sql for each, sql in self._instance.settings.items() if each != name}
            self._instance.settings = kept | {name: statement}
            self.renew_cursors()
            self.expr_settings = _expr_settings(home)

    def renew_cursors(self) -> None:
        """From now on, borrowed cursors are new ones, which take the settings afresh."""
        self._idle = []

    @uninterrupted()
    def mount(self, mounts: Mapping[str, Mount], spill_url: str | None = None) -> None:
        """Only the first call counts. With a `spill_url`, DuckDB spills there."""
        with self._mounting:
            if self._has_mounts:
                return
            from skipstone.engine.filesystem import FileSystem  # slow to import

            with self.cursor() as cursor, translated:
                cursor.raw.register_filesystem(FileSystem(mounts))
                # A read costs a call into Python, and more if another thread has to make it.
                cursor.run(f"SET GLOBAL {_MIN_READ} = {128 << 10}")
                cursor.run("SET GLOBAL async_threads = 0")
                if spill_url:
                    self._spill = spill_url
                    cursor.run(f"SET GLOBAL temp_directory = {literal(spill_url)}")
                    cursor.run("SET GLOBAL max_temp_directory_size = '1000TB'")  # the mount has one
            self._has_mounts = True

    def wait_side_by_side(self) -> None:
        """For remote files. With more threads, reads from the cache would queue for the GIL."""
        count = _WAITING_PER_CORE * max(2, self.threads)
        with self.cursor() as cursor:
            cursor.run(f"SET GLOBAL async_threads = {count}")
            cursor.run(f"SET GLOBAL {_MIN_READ} = {64 << 10}")  # or a cold lookup fetches too much
        self.waits_side_by_side = True

    @property
    def is_confined(self) -> bool:
        return bool(self._instance.preamble)

    def confine(self, paths: Sequence[str]) -> None:
        """For good: it reaches no other files, and keeps all but a connection's own settings."""
        with self.home() as home:
            for statement in sandbox.statements(paths):
                home.run(statement)
            self._instance.preamble = sandbox.PREAMBLE
            home.raw.execute(sandbox.PREAMBLE)
        self.renew_cursors()

    @uninterrupted()
    def forget_files(self) -> None:
        """Free what it has kept of those that it read through a mount."""
        if self._has_mounts:
            with self.cursor() as cursor:
                for value in ("false", "true"):
                    cursor.run(f"SET GLOBAL {sandbox.FILE_CACHE} = {value}")

    def stop_caching_footers(self) -> None:
        """DuckDB knows a Parquet footer by its file's path and time, and cannot forget just one."""
        with suppress(Error), self.cursor() as cursor:  # it may have been closed
            cursor.run(f"SET GLOBAL {sandbox.FOOTER_CACHE} = false")

    def functions(self) -> Functions:
        """DuckDB's own, which are the same in every instance."""
        if not _FUNCTIONS:
            with self.cursor() as cursor:
                _FUNCTIONS.append(Functions(cursor))
        return _FUNCTIONS[0]

    def register(self, name: str, data: object) -> None:
        with self.home() as home, translated:
            home.raw.register(name, data)

    def unregister(self, name: str) -> None:
        with self.home() as home, translated:
            home.raw.unregister(name)

    def are_volatile(self, functions: Set[str]) -> bool:
        """Whether one of them may give another value at each call."""
        return bool(functions) and not self.functions().volatile.isdisjoint(functions)

    def is_pure(self, function: str) -> bool:
        return function in self.functions().pure

    def is_aggregate(self, function: str) -> bool:
        return function in self.functions().aggregates

    def progress(self) -> float | None:
        """The share that is done of a running statement, if DuckDB is tracking one."""
        in_use = [self._home, *self._busy.copy(), *self._being_read]
        percent = max(cursor.raw.query_progress() for cursor in in_use)
        return percent / 100 if percent >= 0 else None

    def interrupt_reading(self) -> None:
        """Stop the streaming results that are being read."""
        for cursor in self._being_read.copy():
            cursor.raw.interrupt()

    def constant_rows(self, columns: Mapping[str, SqlType], rows: Sequence[Sequence[Any]]) -> Rows:
        """Rows that Skipstone itself reports. A time is given in microseconds."""
        table = pa.table(
            {
                name: pa.array([row[i] for row in rows], _REPORTED_TYPES[type_][0])
                for i, (name, type_) in enumerate(columns.items())
            }
        )
        description = [(name, _REPORTED_TYPES[type_][1]) for name, type_ in columns.items()]
        return ArrowRows(description, self._instance.open_cursor, table)

    def arrow_type(self, type_: str) -> pa.DataType:
        if (key := (type_, self.expr_settings.timezone)) not in self._arrow_types:
            with self.cursor() as cursor:
                self._arrow_types[key] = cursor.schema(f"SELECT CAST(NULL AS {type_})").types[0]
        return self._arrow_types[key]

    def arrow_rows(self, types: Sequence[str], reader: pa.RecordBatchReader) -> Rows:
        """Those that another DuckDB gave as these types."""
        known = self._types
        for text in {*types} - known.keys():
            with self.cursor() as cursor, translated:
                known[text] = cursor.raw.sqltype(text)
        description = [(n, known[t]) for n, t in zip(reader.schema.names, types, strict=True)]
        return ArrowRows(description, self._instance.open_cursor, reader)

    def count_rows(self, count: int) -> Rows:
        description = [("Count", sqltypes.BIGINT)]
        return ArrowRows(description, self._instance.open_cursor, _count_table(count))
