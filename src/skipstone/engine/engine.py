"""One connection's DuckDB instance, and its cursors.

Most statements borrow a cursor from a pool, so that threads run side by side. Temporary objects
live on one cursor, the *session cursor*, which is used under a lock. A setting applies to all
cursors.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from typing import Any, TypeVar

import duckdb
import pyarrow as pa
from duckdb import sqltypes

from skipstone.common.arrays import int64_array
from skipstone.common.identifiers import CATALOG, fold_case
from skipstone.engine import private_api, sandbox
from skipstone.engine.attached import Attachments
from skipstone.engine.cursor import EngineCursor
from skipstone.engine.direct_rows import DirectRows, ResultHeader, RowParts
from skipstone.engine.error_translation import translated
from skipstone.engine.introspection import BuiltinFunctions
from skipstone.engine.memory_limits import EngineMemory
from skipstone.engine.results import ArrowRows, Rows
from skipstone.errors import CorruptionError, Error, OperationalError, ProgrammingError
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
from skipstone.sql.lexer.name_scan import scan_names
from skipstone.sql.quoting import literal
from skipstone.store.backend.file_handles import Mount
from skipstone.store.forks import never_destroy_in_forks
from skipstone.store.interrupts import is_interrupted, uninterrupted

T = TypeVar("T")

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
_SPILL_SETTINGS = ("temp_directory", "temp_file_encryption")
_READ_THREADS_PER_CORE = 3
_SORT_BYTES, _SORT_BYTES_PER_THREAD = 3 << 30, 512 << 20
_MIN_READ_SETTING = "external_file_cache_remote_min_block_size"
_FUNCTIONS: list[BuiltinFunctions] = []  # a cache of one item, for the whole process


@lru_cache(maxsize=16)
def _count_array(count: int) -> pa.Array:
    return int64_array([count])


def _first_part(parts: RowParts) -> list[pa.Array]:
    return list(parts[0])


def _expr_settings(cursor: EngineCursor) -> ExpressionSettings:
    """Return the cursor's settings that affect what an expression evaluates to, normalized."""
    settings = (
        f"CAST(current_setting('{name}') AS VARCHAR)" for name in ExpressionSettings._fields
    )
    found = ExpressionSettings(*cursor.run(f"SELECT {', '.join(settings)}")[0])
    order, zone = found.default_order.removesuffix("ENDING"), found.timezone.removeprefix("Etc/")
    return found._replace(default_order=order, timezone=zone)


def release_freed_memory() -> None:
    """Make DuckDB's allocator return freed memory to the operating system.

    It does so only when an instance ends, so this opens and closes one.
    """
    with translated:
        duckdb.connect(config=_CONFIG | {"threads": 1}).close()


class _Instance:
    """A DuckDB database, and the statements that each new cursor on it runs first.

    Results refer to this object, and not to the `Engine`, so that a closed engine frees its memory.
    """

    def __init__(self, root: private_api.Cursor) -> None:
        self._root = root
        never_destroy_in_forks(self)
        self.settings: dict[str, str] = {}
        self.preamble = ""
        self.attachments = Attachments(self.open_cursor)

    def open_cursor(self) -> private_api.Cursor:
        cursor = self._root.cursor()
        if self.preamble:
            cursor.execute(self.preamble)
        for statement in self.settings.values():
            with suppress(duckdb.CatalogException):  # the schema of a USE has been dropped
                cursor.execute(statement)
        return cursor


class Engine:
    """An in-memory DuckDB database that runs one connection's SQL. Threads may share it.

    It stores none of the lake's data: queries read files, and registered Arrow data.

    Attributes:
        expr_settings: The current settings that affect what an expression evaluates to.
        initial_time_zone: The time zone that the engine started with.
        has_async_reads: Whether `enable_async_reads` has been called.
    """

    def __init__(self, spill_folder: str, memory_bytes: int | None, threads: int | None) -> None:
        with translated:
            root = duckdb.connect(config=_CONFIG | {"temp_directory": spill_folder})
            root.execute(f"ATTACH ':memory:' AS {CATALOG}; USE {CATALOG}; DETACH memory")
            root.execute("SET GLOBAL parquet_metadata_cache = true")
            # Column statistics are Gregorian, whatever the machine's locale.
            root.execute("SET GLOBAL Calendar = 'gregorian'")
        try:
            if threads is not None:
                root.execute(f"SET threads = {literal(threads)}")
        except duckdb.Error as error:
            cause = str(error).partition("\n")[0]
            raise ProgrammingError(f"threads cannot be {threads!r}. {cause}") from None
        self.threads = threads or os.cpu_count() or 1
        self._instance = _Instance(root)
        self._spill_location = spill_folder
        self._types: dict[str, sqltypes.DuckDBPyType] = {}
        self._arrow_types: dict[tuple[str, str], pa.DataType] = {}
        self._function_owners: dict[str, EngineCursor] = {}
        self._idle: list[EngineCursor] = []
        self._busy: set[EngineCursor] = set()
        self._being_read: list[EngineCursor] = []
        busy, being_read = self._busy, self._being_read  # not `self`, which would make a cycle
        self.memory = EngineMemory(root.cursor, lambda: bool(busy or being_read))
        if memory_bytes:
            self.memory.set_limit(memory_bytes)
        self._session_cursor = self._new_cursor()
        self._session_lock = threading.RLock()
        self._session_depth = 0
        self._mount_lock, self._has_mounts = threading.Lock(), False
        self.expr_settings = _expr_settings(self._session_cursor)
        self.initial_time_zone = self.expr_settings.timezone
        self.has_async_reads = False

    @property
    def settings(self) -> Mapping[str, str]:
        """The statement that last changed each setting, by the setting's name."""
        return self._instance.settings

    @contextmanager
    def cursor(self) -> Iterator[EngineCursor]:
        """Lend a cursor from the pool. It sees none of the connection's temporary objects.

        If a result is still streaming from the cursor afterwards, that result keeps the cursor.
        """
        idle = self._idle
        if self.memory.cap:
            self.memory.set_cap(None)
        try:
            cursor = idle.pop()
        except IndexError:
            cursor = self._new_cursor()
        self._busy.add(cursor)
        try:
            cursor.reset()
            yield cursor
        finally:
            self._busy.discard(cursor)
            if not cursor.is_streaming:
                idle.append(cursor)

    @contextmanager
    def session_cursor(self) -> Iterator[EngineCursor]:
        """Lend the cursor that owns the temporary objects. Other threads wait; it is reentrant."""
        if self.memory.cap:
            self.memory.set_cap(None)
        with self._session_lock:
            self._session_depth += 1
            try:
                if self._session_depth == 1:
                    self._busy.add(self._session_cursor)
                    self._session_cursor.reset()
                yield self._session_cursor
            finally:
                self._session_depth -= 1
                if not self._session_depth:
                    self._busy.discard(self._session_cursor)

    def _new_cursor(self) -> EngineCursor:
        instance = self._instance
        return EngineCursor(instance.open_cursor, self._being_read, instance.attachments)

    def is_session_cursor(self, cursor: EngineCursor) -> bool:
        return cursor is self._session_cursor

    @uninterrupted()
    def apply_setting(self, name: str, statement: str, is_reset: bool = False) -> None:
        """Run the user's SET, RESET or USE statement, so that it applies to every cursor."""
        with self.session_cursor() as cursor:
            cursor.run_as_written(statement)
            if name in _SPILL_SETTINGS:  # these are global, and DuckDB refuses to repeat them
                if is_reset and name == "temp_directory":  # DuckDB's default would not be encrypted
                    cursor.run(f"SET temp_directory = {literal(self._spill_location)}")
                return
            # The latest statement goes last, since some settings have two names.
            others = {each: sql for each, sql in self._instance.settings.items() if each != name}
            self._instance.settings = others | {name: statement}
            self.renew_cursors()
            self.expr_settings = _expr_settings(cursor)

    def sort_sparingly(self, sort: Callable[[], T]) -> T:
        """Return what `sort` gives, which sorts many rows on a borrowed cursor, and may run twice.

        DuckDB would fill all of its memory before it spills, and gain little time by that. So its
        limit is lowered, for as long as nothing else uses this engine. If the memory or the disk
        then runs out, the sort is done again under the whole limit.
        """
        lower = max(_SORT_BYTES, self.threads * _SORT_BYTES_PER_THREAD)
        is_alone = len(self._busy) == 1 and not self._being_read
        if self.is_sandboxed or not is_alone or lower >= self.memory.limit:
            return sort()
        try:
            self.memory.set_cap(lower)
            return sort()
        except OperationalError as error:
            if isinstance(error, CorruptionError) or is_interrupted():
                raise
        finally:
            self.memory.set_cap(None)
        return sort()

    def renew_cursors(self) -> None:
        """Discard the pool, so that each cursor lent from now on has run the current settings."""
        self._idle = []

    @uninterrupted()
    def mount(self, mounts: Mapping[str, Mount], spill_url: str | None = None) -> None:
        """Let DuckDB open the URLs under these prefixes. Only the first call has an effect.

        Args:
            mounts: The objects that serve the files, by URL prefix, the longer prefixes first.
            spill_url: A folder in one of the mounts, to which DuckDB spills from now on.
        """
        with self._mount_lock:
            if self._has_mounts:
                return
            from skipstone.engine.filesystem import FileSystem  # slow to import

            with self.cursor() as cursor, translated:
                cursor.raw.register_filesystem(FileSystem(mounts))
                # A read costs a call into Python, and more if another thread has to make it.
                cursor.run(f"SET GLOBAL {_MIN_READ_SETTING} = {128 << 10}")
                cursor.run("SET GLOBAL async_threads = 0")
                if spill_url:
                    self._spill_location = spill_url
                    cursor.run(f"SET GLOBAL temp_directory = {literal(spill_url)}")
                    # The mount has a limit of its own.
                    cursor.run("SET GLOBAL max_temp_directory_size = '1000TB'")
            self._has_mounts = True

    def enable_async_reads(self) -> None:
        """Give DuckDB threads for reading, so that several requests to S3 can wait at once.

        Their number is modest: with more, reads from the disk cache would queue for the GIL.
        """
        count = _READ_THREADS_PER_CORE * max(2, self.threads)
        with self.cursor() as cursor:
            cursor.run(f"SET GLOBAL async_threads = {count}")
            # With larger reads, a lookup that misses the cache would fetch too much.
            cursor.run(f"SET GLOBAL {_MIN_READ_SETTING} = {64 << 10}")
        self.has_async_reads = True

    @property
    def is_sandboxed(self) -> bool:
        return bool(self._instance.preamble)

    def enter_sandbox(self, paths: Sequence[str]) -> None:
        """Sandbox DuckDB for good: it can open only these paths, and most settings are locked."""
        with self.session_cursor() as cursor:
            for statement in sandbox.statements(paths):
                cursor.run(statement)
            self._instance.preamble = sandbox.PREAMBLE
            cursor.raw.execute(sandbox.PREAMBLE)
        self.renew_cursors()

    @uninterrupted()
    def clear_file_cache(self) -> None:
        """Free the bytes that DuckDB has cached of the files that it read through a mount."""
        if self._has_mounts:
            with self.cursor() as cursor:
                for value in ("false", "true"):
                    cursor.run(f"SET GLOBAL {sandbox.FILE_CACHE} = {value}")

    def stop_caching_footers(self) -> None:
        """Turn off DuckDB's cache of Parquet footers, since a file has changed but kept its time.

        That cache identifies a file by its path and time, and cannot drop a single entry.
        """
        with suppress(Error), self.cursor() as cursor:  # the engine may have been closed
            cursor.run(f"SET GLOBAL {sandbox.FOOTER_CACHE} = false")

    def functions(self) -> BuiltinFunctions:
        """Return DuckDB's built-in functions. They are listed once for the whole process."""
        if not _FUNCTIONS:
            with self.cursor() as cursor:
                _FUNCTIONS.append(BuiltinFunctions(cursor))
        return _FUNCTIONS[0]

    def register(self, name: str, data: object) -> None:
        """Make a data frame or Arrow data readable under this name, on the session cursor."""
        with self.session_cursor() as cursor, translated:
            cursor.raw.register(name, data)

    @property
    def python_functions(self) -> Set[str]:
        """The names of the functions from `create_function`, which no other engine has."""
        return self._function_owners.keys()

    def create_function(self, name: str, *arguments: Any, **options: Any) -> None:
        """Let the SQL of all cursors call a Python function. The arguments are DuckDB's."""
        owner = self._new_cursor()  # the function lasts as long as that
        with translated:
            owner.raw.create_function(name, *arguments, **options)
        self._function_owners[fold_case(name)] = owner

    def remove_function(self, name: str) -> None:
        if (owner := self._function_owners.pop(fold_case(name), None)) is None:
            raise ProgrammingError(f'This connection has created no function "{name}".')
        with translated:
            owner.raw.remove_function(name)

    def unregister(self, name: str) -> None:
        with self.session_cursor() as cursor, translated:
            cursor.raw.unregister(name)

    def are_volatile(self, functions: Set[str]) -> bool:
        """Whether any of these functions may give a different value at each call."""
        return bool(functions) and not (
            self.functions().volatile.isdisjoint(functions)
            and self._function_owners.keys().isdisjoint(functions)
        )

    def parse(self, query: str) -> dict[str, Any] | None:
        with self.cursor() as cursor:
            return cursor.parse(query)

    def column_name(self, item: str) -> str | None:
        """Return the name that DuckDB makes of a select item's text, unless it has its own."""
        query = f"SELECT {item}\n"
        with self.cursor() as cursor:
            [node, *_] = (cursor.parse(query) or {}).get("select_list") or [{"alias": ""}]
            if "alias" in node or "columns" in scan_names(item).calls or node["class"] == "STAR":
                return None
            [(text,)] = cursor.run("SELECT json_deserialize_sql(json_serialize_sql(?))", [query])
        return str(text).removeprefix("SELECT ")

    def is_pure(self, function: str) -> bool:
        return function in self.functions().pure

    def is_aggregate(self, function: str) -> bool:
        return function in self.functions().aggregates

    def progress(self) -> float | None:
        """Return how much of a running statement is done, from 0 to 1, if DuckDB tracks that."""
        in_use = [self._session_cursor, *self._busy.copy(), *self._being_read]
        percent = max(cursor.raw.query_progress() for cursor in in_use)
        return percent / 100 if percent >= 0 else None

    def interrupt_reading(self) -> None:
        """Stop the streaming results that are being read."""
        for cursor in self._being_read.copy():
            cursor.raw.interrupt()

    def constant_rows(self, columns: Mapping[str, SqlType], rows: Sequence[Sequence[Any]]) -> Rows:
        """Return a result of rows that Skipstone itself reports. Give times in microseconds."""
        table = pa.table(
            {
                name: pa.array([row[i] for row in rows], _REPORTED_TYPES[type_][0])
                for i, (name, type_) in enumerate(columns.items())
            }
        )
        description = [(name, _REPORTED_TYPES[type_][1]) for name, type_ in columns.items()]
        return ArrowRows(description, self._instance.open_cursor, table)

    def arrow_type(self, type_: str) -> pa.DataType:
        """Return the Arrow type in which DuckDB returns this SQL type, in the current time zone."""
        if (key := (type_, self.expr_settings.timezone)) not in self._arrow_types:
            with self.cursor() as cursor:
                self._arrow_types[key] = cursor.schema(f"SELECT CAST(NULL AS {type_})").types[0]
        return self._arrow_types[key]

    def arrow_rows(self, types: Sequence[str], reader: pa.RecordBatchReader) -> Rows:
        """Return a result of Arrow rows that another DuckDB produced with these SQL types."""
        known = self._types
        for text in {*types} - known.keys():
            with self.cursor() as cursor, translated:
                known[text] = cursor.raw.sqltype(text)
        description = [(n, known[t]) for n, t in zip(reader.schema.names, types, strict=True)]
        return ArrowRows(description, self._instance.open_cursor, reader)

    def count_result(self, count: int) -> Rows:
        """Return the one-row result in which a write reports how many rows it changed."""
        return DirectRows(self._count_header, [[_count_array(count)]], None, _first_part)

    @cached_property
    def _count_header(self) -> ResultHeader:
        no_rows = pa.Table.from_batches([], pa.schema({"Count": pa.int64()}))
        description = [("Count", sqltypes.BIGINT)]
        return ResultHeader(ArrowRows(description, self._instance.open_cursor, no_rows))
