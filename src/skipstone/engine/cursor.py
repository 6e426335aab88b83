"""A wrapper of one DuckDB cursor, through which the other layers run all their SQL."""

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
from skipstone.engine.attached import Attachments
from skipstone.engine.error_translation import (
    ArrowCapacityError,
    translated,
    translated_with_context,
)
from skipstone.engine.results import BATCH_ROWS, ArrowRows, NativeResult, Row, Rows, survives_arrow
from skipstone.errors import Error
from skipstone.model.values.types import SqlType
from skipstone.sql.lexer.parameters import Params
from skipstone.sql.quoting import identifier, literal
from skipstone.store.forks import never_destroy_in_forks
from skipstone.store.interrupts import Stoppable, uninterrupted

Columns = list[tuple[str, SqlType]]

_LINE = re.compile(r"^LINE ([0-9]+):", re.MULTILINE)
_REGISTERED = re.compile(r'"__duckdb_[a-z]+_[0-9a-f_]+"')
_PARSE = "SELECT json_serialize_sql(?, skip_null := true, skip_empty := true, skip_default := true)"
_PARSER = '"skipstone parser"'
_ALWAYS_SURVIVE_ARROW = frozenset({"integer", "bigint", "decimal", "double", "date", "varchar"})


def registrations_in(sql: str) -> set[str]:
    """Return the quoted names of the `RegisteredData` objects that the SQL refers to."""
    return set(_REGISTERED.findall(sql))


class RegisteredData:
    """In-memory rows that SQL on any cursor can read by `name`, while this object lives."""

    def __init__(self, cursor: EngineCursor, handle: Any) -> None:
        self.name = identifier(handle.name)
        self._keep_alive = cursor, handle


class EngineCursor:
    """A DuckDB cursor whose errors are Skipstone's, and whose queries can be interrupted.

    One thread at a time may use it. Borrow one with `Engine.cursor()`, or with
    `Engine.session_cursor()` if the SQL needs the connection's temporary objects.

    Args:
        open_cursor: Opens a new DuckDB cursor on the same database.
        being_read: The engine's list of the cursors whose streaming results are being read. Such a
            result outlives the call that made it, so it has to be interrupted through this list.

    Attributes:
        raw: DuckDB's own cursor.
        attachments: The files that are attached to its database.
        is_streaming: Whether an unfinished result has taken the cursor over.
        frozen_at: The time in microseconds at which `frozen_time.py` has fixed now(), if it has.
    """

    def __init__(
        self,
        open_cursor: Callable[[], private_api.Cursor],
        being_read: list[EngineCursor],
        attachments: Attachments,
    ) -> None:
        self.attachments = attachments
        self._open_cursor, self._being_read = open_cursor, being_read
        never_destroy_in_forks(self)
        with translated:
            self.raw = open_cursor()
        self.is_streaming = False
        self.in_transaction = False
        self.frozen_at: int | None = None
        self._pending_drops: list[str] = []
        self._has_prepared_parser = False

    def run(self, sql: str, params: Params = None) -> list[Row]:
        """Run a statement, and return its rows as tuples. An error does not quote the SQL."""
        with translated, self._stoppable():
            return list(private_api.submit(self.raw, sql, params, "rows").fetchall())

    def run_as_written(self, sql: str, params: Params = None) -> list[Row]:
        """Like `run`, for SQL that the user wrote, which an error may therefore quote."""
        with translated_with_context, self._stoppable():
            return list(private_api.submit(self.raw, sql, params, "rows").fetchall())

    def arrow(self, sql: str, params: Params = None) -> pa.Table:
        with translated, self._stoppable():
            return private_api.submit(self.raw, sql, params, "arrow").arrow_table()

    def arrow_if_small(self, sql: str, params: Params = None) -> pa.Table | None:
        """Like `arrow`, but return None if a column exceeds the 2 GB of one Arrow array."""
        try:
            return self.arrow(sql, params)
        except ArrowCapacityError:
            return None

    def batches(self, sql: str, params: Params = None) -> Iterator[pa.RecordBatch]:
        with translated, self._stoppable():
            yield from private_api.batch_reader(self.raw, sql, params, BATCH_ROWS)

    def schema(self, sql: str) -> pa.Schema:
        """Return the Arrow schema of a query, to whose text a LIMIT can be appended."""
        return self.arrow(f"{sql} LIMIT 0").schema

    def type_named(self, text: str) -> SqlType:
        with translated:
            return private_api.sql_type(self.raw.sqltype(text))

    def materialize(self, sql: str, params: Params = None) -> Rows:
        """Run a statement to its end, and return its result, which stays in DuckDB's memory."""
        with translated, self._stoppable():
            return NativeResult(
                private_api.submit(self.raw, sql, params, "rows"), self._open_cursor
            )

    def stream(self, sql: str, params: Params) -> ArrowRows | None:
        """Start a query, and return a result that reads the remaining rows on demand.

        Return None if Arrow would change the values of one of its columns.
        """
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
        """Return a statement's columns, and the parameter types that DuckDB can infer.

        The columns are None if they depend on the data. Parameters are keyed by name or number.
        """
        with translated:
            return private_api.signature(self.raw, sql)

    def columns(self, sql: str, params: Params = None) -> Columns | None:
        """Return a statement's columns without running it, or None if they depend on the data."""
        with translated:
            columns = private_api.bind(self.raw, sql, params)
        return None if columns is None else [(name, private_api.sql_type(t)) for name, t in columns]

    def check(self, sql: str, params: Params) -> None:
        """Bind SQL that the user wrote, and raise any error with a caret under its position."""
        try:
            self.columns(sql, params)
        except Error as bind_error:
            try:
                # Binding alone gives no caret. EXPLAIN does, and counts its own line.
                self.run_as_written(f"EXPLAIN\n{sql}", params)
            except Error as with_caret:
                raise type(bind_error)(_LINE.sub(_one_line_up, str(with_caret))) from None
            raise

    def parse(self, query: str) -> dict[str, Any] | None:
        """Return DuckDB's syntax tree of a query, or None if it offers none for this text."""
        if not self._has_prepared_parser:  # a prepared statement takes half the time
            self.run(f"PREPARE {_PARSER} AS {_PARSE}")
            self._has_prepared_parser = True
        tree = json.loads(self.run(f"EXECUTE {_PARSER}({literal(query)})")[0][0])
        return None if tree["error"] else dict(tree["statements"][0]["node"])

    def plan_as_sql(self, query: str, params: Params) -> str:
        """Return the query's optimized plan, written as SQL."""
        return str(self.run(f"EXPLAIN (SQL) {query}", params)[0][1])

    def evaluate(self, expressions: Sequence[str], params: Params) -> list[tuple[str, str | None]]:
        """Return the type and the value, both as text, of each constant SQL expression."""
        pairs = ", ".join(f"[typeof({each}), CAST({each} AS VARCHAR)]" for each in expressions)
        return [(type_, text) for type_, text in self.run(f"SELECT [{pairs}]", params)[0][0]]

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Run the body in a DuckDB transaction, or in the one that is already open.

        The transaction stays open if a result is still streaming from it.
        """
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
        """Yield the full name for a temporary object, and drop the object afterwards if it exists.

        Args:
            kind: What the caller will create, such as "TABLE" or "MACRO".
        """
        drop = f"DROP {kind} IF EXISTS {identifier(TEMP, name)}"
        self._pending_drops.append(drop)
        try:
            yield identifier(TEMP, name)
        finally:
            with suppress(Error), uninterrupted():  # it fails in a transaction that has failed
                self.run(drop)
                self._pending_drops.remove(drop)

    def memory_per_thread(self) -> int:
        """Return DuckDB's memory limit divided by its number of threads, in bytes."""
        limit = "parse_formatted_bytes(current_setting('memory_limit'))"
        return int(self.run(f"SELECT {limit} // current_setting('threads')")[0][0])

    def scratch_table(self) -> AbstractContextManager[str]:
        return self.temporary("TABLE", f"scratch_{new_id()}")

    def reset(self) -> None:
        """Undo what the last borrower left behind: an open transaction, or temporary objects."""
        if self.in_transaction:
            self._roll_back()
        while self._pending_drops:
            self.run(self._pending_drops[-1])
            self._pending_drops.pop()

    def _roll_back(self) -> None:
        with translated, suppress(duckdb.TransactionException):
            self.raw.rollback()
        self.in_transaction = False

    def register(self, data: object) -> RegisteredData:
        """Let SQL read a data frame, or an Arrow table or stream."""
        with translated:
            return RegisteredData(self, private_api.register_object(self.raw, data))

    def register_stream(self, stream: object, rows: int) -> RegisteredData:
        """Let SQL read an Arrow stream that can be opened repeatedly, and has `rows` rows."""
        return self.register(private_api.SizedArrowStream(stream, rows))

    def register_query(self, sql: str, params: Params = None) -> RegisteredData:
        """Run a query, and let SQL read its rows from memory."""
        with translated, self._stoppable():
            rows = private_api.submit(self.raw, sql, params, "rows")
            return RegisteredData(self, private_api.register_result(self.raw, rows))

    @contextmanager
    def function(self, body: Callable[..., pa.Array], types: Sequence[str]) -> Iterator[str]:
        """Yield a name under which SQL can call `body`.

        `body` gets one Arrow array for each of the SQL `types`, and returns a UBIGINT for each row.
        """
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
    return type_.id in _ALWAYS_SURVIVE_ARROW or survives_arrow(private_api.sql_type(type_))
