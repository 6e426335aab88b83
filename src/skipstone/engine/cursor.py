"""One DuckDB cursor, used by one thread at a time."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import duckdb
import pyarrow as pa
from duckdb.func import FunctionNullHandling, PythonUDFType

from skipstone.common.identifiers import TEMP, new_id
from skipstone.engine import private_api
from skipstone.engine.error_translation import (
    ArrowCapacityError,
    translated,
    translated_with_context,
)
from skipstone.engine.private_api import Params
from skipstone.engine.results import BATCH_ROWS, ArrowRows, NativeResult, Row, Rows, survives_arrow
from skipstone.errors import Error
from skipstone.model.values.types import SqlType
from skipstone.sql.quoting import identifier
from skipstone.store.forks import never_destroy_in_forks
from skipstone.store.interrupts import Stoppable, uninterrupted

Columns = list[tuple[str, SqlType]]

_LINE = re.compile(r"^LINE ([0-9]+):", re.MULTILINE)
_REGISTERED = re.compile(r'"__duckdb_[a-z]+_[0-9a-f_]+"')
_PARSE = "SELECT json_serialize_sql(?, skip_null := true, skip_empty := true, skip_default := true)"
_ALWAYS_SURVIVE = frozenset({"integer", "bigint", "decimal", "double", "date", "varchar"})


def registrations_in(sql: str) -> set[str]:
    """Their names."""
    return set(_REGISTERED.findall(sql))


class RegisteredData:
    """Rows that SQL on any cursor can read by `name`, for as long as this object lives."""

    def __init__(self, cursor: EngineCursor, handle: Any) -> None:
        self.name = identifier(handle.name)
        self._kept = cursor, handle


class EngineCursor:
    """A DuckDB cursor whose errors are Skipstone's, and whose queries the current call can stop.

    A streaming result outlives its call, so its cursor is among those `being_read` during a read.
    """

    def __init__(
        self, open_cursor: Callable[[], private_api.Cursor], being_read: list[EngineCursor]
    ) -> None:
        self._open_cursor, self._being_read = open_cursor, being_read
        never_destroy_in_forks(self)
        with translated:
            self.raw = open_cursor()
        self.is_streaming = False
        self.in_transaction = False
        self.stopped_at: int | None = None
        self._drops: list[str] = []

    def run(self, sql: str, params: Params = None) -> list[Row]:
        with translated, self._stoppable():
            return list(private_api.submit(self.raw, sql, params, "rows").fetchall())

    def run_as_written(self, sql: str, params: Params = None) -> list[Row]:
        """For the user's own text, which errors may quote."""
        with translated_with_context, self._stoppable():
            return list(private_api.submit(self.raw, sql, params, "rows").fetchall())

    def arrow(self, sql: str, params: Params = None) -> pa.Table:
        with translated, self._stoppable():
            return private_api.submit(self.raw, sql, params, "arrow").arrow_table()

    def arrow_if_small(self, sql: str, params: Params = None) -> pa.Table | None:
        """None if a column has over 2 GB, which one Arrow array cannot hold."""
        try:
            return self.arrow(sql, params)
        except ArrowCapacityError:
            return None

    def batches(self, sql: str, params: Params = None) -> Iterator[pa.RecordBatch]:
        with translated, self._stoppable():
            yield from private_api.in_batches(self.raw, sql, params, BATCH_ROWS)

    def schema(self, sql: str) -> pa.Schema:
        return self.arrow(f"{sql} LIMIT 0").schema

    def type_named(self, text: str) -> SqlType:
        with translated:
            return private_api.sql_type(self.raw.sqltype(text))

    def hold(self, sql: str, params: Params = None) -> Rows:
        """Run the statement to its end."""
        with translated, self._stoppable():
            return NativeResult(
                private_api.submit(self.raw, sql, params, "rows"), self._open_cursor
            )

    def stream(self, sql: str, params: Params) -> ArrowRows | None:
        """Run a query as far as its first rows. None if Arrow would change their values."""
        with translated, self._stoppable():
            result = private_api.submit(self.raw, sql, params, "stream")
            description = result.description
            if not all(_survives_arrow(column[1]) for column in description):
                result.close()
                return None
            self.is_streaming = True
            rows = ArrowRows(description, self._open_cursor, result.arrow_reader())
        if rows.is_streaming:
            never_destroy_in_forks(rows).while_reading = self._reading
        self.is_streaming = rows.is_streaming
        return rows

    @contextmanager
    def _reading(self) -> Iterator[None]:
        self._being_read.append(self)
        try:
            with self._stoppable():
                yield
        finally:
            self._being_read.remove(self)

    def _stoppable(self) -> Stoppable:
        return Stoppable(self.raw.interrupt)

    def signature(self, sql: str) -> tuple[Columns | None, dict[str, SqlType]]:
        """Its columns, and the types of those parameters that it tells, by name or number."""
        with translated:
            return private_api.signature(self.raw, sql)

    def columns(self, sql: str, params: Params = None) -> Columns | None:
        """What the statement would return, or None if that depends on the data."""
        with translated:
            columns = private_api.bind(self.raw, sql, params)
        return None if columns is None else [(name, private_api.sql_type(t)) for name, t in columns]

    def check(self, sql: str, params: Params) -> None:
        """Raise what is wrong with the user's own text, with a caret under the place."""
        try:
            self.columns(sql, params)
        except Error as plain:
            try:
                # Binding alone gives no caret. EXPLAIN does, and counts its own line.
                self.run_as_written(f"EXPLAIN\n{sql}", params)
            except Error as pointed:
                raise type(plain)(_LINE.sub(_one_line_up, str(pointed))) from None
            raise

    def parse(self, query: str) -> dict[str, Any] | None:
        """DuckDB's syntax tree, or None if it offers none for this text."""
        tree = json.loads(self.run(_PARSE, [query])[0][0])
        return None if tree["error"] else dict(tree["statements"][0]["node"])

    def plan_as_sql(self, query: str, params: Params) -> str:
        """A query that spells out the optimized plan of this one."""
        return str(self.run(f"EXPLAIN (SQL) {query}", params)[0][1])

    def evaluate(self, expressions: Sequence[str], params: Params) -> list[tuple[str, str | None]]:
        """The type and the text of each constant expression."""
        pairs = ", ".join(f"[typeof({each}), CAST({each} AS VARCHAR)]" for each in expressions)
        return [(type_, text) for type_, text in self.run(f"SELECT [{pairs}]", params)[0][0]]

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """One inside another is part of it."""
        if self.in_transaction:
            yield
            return
        try:
            self.in_transaction = True
            self.run("BEGIN")
            yield
            if not self.is_streaming:
                self.run("COMMIT")
                self.in_transaction = False
        except BaseException:
            with suppress(Error):
                self._roll_back()
            raise

    @contextmanager
    def temporary(self, kind: str, name: str) -> Iterator[str]:
        """The full name for a temporary object, which is dropped afterwards if it was created."""
        drop = f"DROP {kind} IF EXISTS {identifier(TEMP, name)}"
        self._drops.append(drop)
        try:
            yield identifier(TEMP, name)
        finally:
            with suppress(Error), uninterrupted():  # it fails in a transaction that has failed
                self.run(drop)
                self._drops.remove(drop)

    def scratch_table(self) -> AbstractContextManager[str]:
        return self.temporary("TABLE", f"scratch_{new_id()}")

    def repair(self) -> None:
        """Before each use: clear up whatever the last one could not."""
        if self.in_transaction:
            self._roll_back()
        while self._drops:
            self.run(self._drops[-1])
            self._drops.pop()

    def _roll_back(self) -> None:
        with translated, suppress(duckdb.TransactionException):
            self.raw.rollback()
        self.in_transaction = False

    def register(self, data: object) -> RegisteredData:
        """Let SQL read a data frame, or an Arrow table or stream."""
        with translated:
            return RegisteredData(self, private_api.keep_object(self.raw, data))

    def register_stream(self, stream: object, rows: int) -> RegisteredData:
        """The same for an Arrow stream that can be opened again, and whose rows are counted."""
        return self.register(private_api.SizedArrowStream(stream, rows))

    def keep(self, sql: str, params: Params = None) -> RegisteredData:
        """Run a query, and let SQL read its rows from memory."""
        with translated, self._stoppable():
            rows = private_api.submit(self.raw, sql, params, "rows")
            return RegisteredData(self, private_api.keep_result(self.raw, rows))

    @contextmanager
    def function(self, body: Callable[..., pa.Array], types: Sequence[str]) -> Iterator[str]:
        """A name by which SQL calls `body` on batches of these types, for a UBIGINT a row."""
        name = f"function_{new_id()}"
        self.raw.create_function(
            name,
            body,
            [self.raw.sqltype(type_) for type_ in types],
            self.raw.sqltype("UBIGINT"),
            type=PythonUDFType.ARROW,
            null_handling=FunctionNullHandling.SPECIAL,
        )
        try:
            yield name
        finally:
            self.raw.remove_function(name)


def _one_line_up(match: re.Match[str]) -> str:
    return f"LINE {int(match[1]) - 1:>{len(match[1])}}:"


def _survives_arrow(type_: Any) -> bool:
    return type_.id in _ALWAYS_SURVIVE or survives_arrow(private_api.sql_type(type_))
