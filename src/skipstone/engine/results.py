"""The result of a query, which can be read many times, and as tuples, Arrow, frames or files.

Rows are normally stored as Arrow (`ArrowRows`), which needs no conversion for the forms that large
results are read in. Where Arrow would change a value, they stay in DuckDB (`NativeResult`). Either
way, the Python values are those that DuckDB would make.
"""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from itertools import chain
from typing import Any, NoReturn

import pyarrow as pa

from skipstone.engine import private_api
from skipstone.engine.error_translation import translated
from skipstone.engine.python_values import FEW_VALUES, Converter, converter_for
from skipstone.errors import Error, InterfaceError
from skipstone.model.values.types import SqlType
from skipstone.sql.codegen.exports import for_arrow, for_csv, may_look_like_rows
from skipstone.sql.codegen.frame_exports import (
    as_polars_text,
    as_python,
    changed_by_polars,
    float_limit,
    for_pandas,
)
from skipstone.sql.quoting import identifier, literal
from skipstone.store.forks import OwningProcess

Row = tuple[Any, ...]

BATCH_ROWS = 32_768  # a batch's column holds at most 2 GB
EXPORT_FORMATS = {
    "csv": "FORMAT csv, HEADER",
    "tsv": "FORMAT csv, HEADER, DELIMITER '\t'",
    "json": "FORMAT json, ARRAY",
    "jsonl": "FORMAT json",
}

_CHANGED_BY_ARROW = frozenset({
    "uhugeint", "time with time zone", "bit", "bignum", "interval", "variant", "geometry", "union",
    "null",
})  # fmt: skip
_UNNAMEABLE = ("AGGREGATE_STATE", "TUPLE")  # no cast can bring these back from Arrow
_ARROW_DEPTH = 30  # Arrow imports 64 levels of nesting, and a map takes two
_READ_AHEAD_BYTES, _PART_BYTES = 64 << 20, 4 << 20


def survives_arrow(type_: SqlType) -> bool:
    """Whether every value of the type comes back unchanged from a round trip through Arrow."""
    is_changed = any(
        part.id in _CHANGED_BY_ARROW or part.text in _UNNAMEABLE for part in type_.walk()
    )
    return not is_changed and type_.depth <= _ARROW_DEPTH


def _in_parts(batch: pa.RecordBatch) -> Iterator[pa.Table]:
    rows = batch.num_rows * _PART_BYTES // (batch.nbytes + 1) + 1
    for at in range(0, batch.num_rows, rows):
        yield pa.Table.from_batches([batch.slice(at, rows)])


def _raise(error: Error) -> NoReturn:
    raise error


class Rows(ABC):
    """A query's result. It converts its rows by running further SQL on a cursor of its own.

    A result that is too large to keep in memory can be streamed only once, which *uses it up*.

    Attributes:
        while_reading: A context around each read, which makes a streaming query interruptible.
    """

    def __init__(
        self, description: Sequence[Any], open_cursor: Callable[[], private_api.Cursor]
    ) -> None:
        self.names: list[str] = [column[0] for column in description]
        self.duckdb_types = [column[1] for column in description]
        self.open_cursor = open_cursor
        self._owner = OwningProcess()
        self.while_reading: Callable[[], AbstractContextManager[None]] = nullcontext

    @property
    def is_streaming(self) -> bool:
        """Whether the query has rows yet to come."""
        return False

    @abstractmethod
    def arrow_table(self) -> pa.Table: ...

    @abstractmethod
    def arrow_reader(self) -> pa.RecordBatchReader: ...

    def arrow_schema(self) -> pa.Schema:
        return self.arrow_reader().schema

    @abstractmethod
    def tuples(self, start: int = 0, count: int | None = None) -> list[Row]:
        """Return `count` rows from position `start` on, or all the rest if `count` is None."""

    def few_tuples(self) -> list[Row] | None:
        """Return all the rows if they are few, and Python holds them exactly. Runs no query."""
        return None

    @abstractmethod
    @contextmanager
    def _query(self, streaming: bool = False) -> Iterator[str]:
        """Yield SQL that gives all the rows on `_cursor`, under their own names and types."""

    @abstractmethod
    @contextmanager
    def _head(self, count: int) -> Iterator[str]:
        """Like `_query`, for the first `count` rows."""

    @property
    def columns(self) -> list[tuple[str, SqlType]]:
        return list(zip(self.names, map(private_api.sql_type, self.duckdb_types), strict=True))

    def head(self, items: str, count: int) -> list[Row]:
        """Return the first `count` rows of a select list over the result.

        `items` is the select list as SQL text, which names the result's columns as #1, #2, ...
        """
        with self._head(count) as sql, translated:
            query = f"SELECT {items} FROM ({sql})"
            return list(private_api.submit(self._cursor, query, None, "rows").fetchall())

    def project(self, items: str) -> pa.RecordBatchReader:
        """Stream a select list's values, as in `head`, for all rows. Uses up a large result."""

        def batches() -> Iterator[Any]:
            with self._query(streaming=True) as sql, translated:
                query = f"SELECT {items} FROM ({sql})"
                reader = private_api.batch_reader(self.open_cursor(), query, None, BATCH_ROWS)
                yield reader.schema
                yield from reader

        return pa.RecordBatchReader.from_batches(next(started := batches()), started)

    def data_frame(self) -> tuple[Any, list[int]]:
        """Return a pandas frame, and the positions of the columns in which a value has changed.

        A value changes if pandas' type cannot hold it. Whether a value has lost precision as a
        float is checked only if some value is large enough.
        """
        frame, changed = self._data_frame(checks_floats=False)
        for at, (_, type_) in enumerate(self.columns):
            if (limit := float_limit(type_)) is not None:
                floats = frame.iloc[:, at].to_numpy()
                if (floats >= limit).any() or (floats <= -limit).any():
                    return self._data_frame(checks_floats=True)
        return frame, changed

    def _data_frame(self, checks_floats: bool) -> tuple[Any, list[int]]:
        with self._query() as sql, translated:
            query, positions = for_pandas(sql, self.columns, checks_floats)
            frame = private_api.submit(self._cursor, query, None, "rows").df()
        flags = [frame.pop(name) for name in frame.columns[len(self.names) :]]
        return frame, [at for at, flag in zip(positions, flags, strict=True) if flag.any()]

    def python_column(self, at: int, times_as_text: bool = False) -> list[Any]:
        """Return the column at this position as Python values.

        Args:
            times_as_text: Give dates, times and intervals as text, since Python's own types cannot
                hold all of them.
        """
        item = as_python(at, self.columns[at][1]) if times_as_text else f"#{at + 1}"
        with self._query() as sql, translated:
            query = f"SELECT {item} FROM ({sql})"
            return [
                value
                for (value,) in private_api.submit(self._cursor, query, None, "rows").fetchall()
            ]

    def texts_for_polars(self) -> dict[int, pa.ChunkedArray]:
        """Return as text, by position, the columns in which Polars would change a value."""
        texts = {}
        for at, (_, type_) in enumerate(self.columns):
            if (test := changed_by_polars(at, type_)) and self._has_row(test):
                with self._query() as sql, translated:
                    query = f"SELECT {as_polars_text(at, type_)} FROM ({sql})"
                    texts[at] = private_api.submit(
                        self._cursor, query, None, "arrow"
                    ).arrow_table()[0]
        return texts

    def box(self, max_rows: int, max_width: int) -> str:
        """Return the rows as DuckDB draws them in a terminal."""
        with self._query() as sql, translated:
            result = private_api.submit(self._cursor, sql, None, "rows")
            return str(result.to_box(max_width=max_width, max_rows=max_rows))

    def export(self, path: str, format: str) -> None:
        """Write the rows to a file or a pipe. Uses up a large result."""
        from skipstone.sql.codegen.json_exports import has_json, json_copy

        options = EXPORT_FORMATS[format]
        if format == "tsv" and (is_ambiguous := may_look_like_rows(self.columns)):
            options += ", FORCE_QUOTE *" * (self.is_streaming or self._has_row(is_ambiguous))
        options += "" if os.path.isfile(path) else ", use_tmp_file false"
        options = f"({options})"
        with self.while_reading(), self._query(streaming=True) as sql, translated:
            if format in ("csv", "tsv"):
                sql = for_csv(sql, self.columns)
            elif has_json(self.columns):
                sql, options = json_copy(sql, self.columns, options, is_array=format == "json")
            private_api.submit(
                self._cursor, f"COPY ({sql}) TO {literal(path)} {options}", None, "rows"
            )

    def _has_row(self, condition: str) -> bool:
        with self._query() as sql, translated:
            query = f"SELECT 1 FROM ({sql}) WHERE {condition} LIMIT 1"
            return bool(private_api.submit(self._cursor, query, None, "rows").fetchall())

    @property
    def _cursor(self) -> private_api.Cursor:
        self._owner.check()
        return self._own_cursor

    @cached_property
    def _own_cursor(self) -> private_api.Cursor:
        return self.open_cursor()


class NativeResult(Rows):
    """A complete result that stays in DuckDB's own form, and so keeps every value exactly."""

    def __init__(self, result: Any, open_cursor: Callable[[], private_api.Cursor]) -> None:
        super().__init__(result.description, open_cursor)
        self._handle = private_api.register_result(self._cursor, result)

    def arrow_table(self) -> pa.Table:
        with self._query() as sql, translated:
            query = for_arrow(sql, self.columns)
            return private_api.submit(self._cursor, query, None, "arrow").arrow_table()

    def arrow_reader(self) -> pa.RecordBatchReader:
        with self._query() as sql, translated:
            self._owner.check()
            cursor = self.open_cursor()  # since another use of the rows would end the stream
            reader = private_api.submit(
                cursor, for_arrow(sql, self.columns), None, "stream"
            ).arrow_reader()
        return pa.RecordBatchReader.from_batches(reader.schema, self._batches(reader))

    def _batches(self, reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
        """Yield the reader's batches. This is a method so that the stream keeps `self` alive."""
        with translated:
            yield from reader

    def tuples(self, start: int = 0, count: int | None = None) -> list[Row]:
        window = f" LIMIT {'ALL' if count is None else count} OFFSET {start}"
        with self._query() as sql, translated:
            return list(private_api.submit(self._cursor, sql + window, None, "rows").fetchall())

    @contextmanager
    def _query(self, streaming: bool = False) -> Iterator[str]:
        columns = (f"#{i} AS {identifier(name)}" for i, name in enumerate(self.names, 1))
        yield f"SELECT {', '.join(columns)} FROM {identifier(self._handle.name)}"

    @contextmanager
    def _head(self, count: int) -> Iterator[str]:
        with self._query() as sql:
            yield f"{sql} LIMIT {count}"


class ArrowRows(Rows):
    """A result in Arrow batches. The first 64 MiB are read at once, and the rest on demand.

    Once reading has failed, every later read raises, so that a part never passes for the whole.

    Attributes:
        explain_failure: Is given an error from the stream, and raises it or a better one.
    """

    def __init__(
        self,
        description: Sequence[Any],
        open_cursor: Callable[[], private_api.Cursor],
        rows: pa.RecordBatchReader | pa.Table,
    ) -> None:
        super().__init__(description, open_cursor)
        self.explain_failure: Callable[[Error], NoReturn] = _raise
        is_complete = isinstance(rows, pa.Table)
        self._schema = rows.schema
        self._unread: pa.RecordBatchReader | None = None if is_complete else rows
        self._batches: list[pa.RecordBatch] = rows.to_batches() if is_complete else []
        self._row_count: int = rows.num_rows if is_complete else 0
        self._failure: Error | None = None
        size = 0
        # Each row counts one more byte, so that rows without buffers also reach the limit.
        while size < _READ_AHEAD_BYTES and self._read_batch():
            size += self._batches[-1].get_total_buffer_size() + self._batches[-1].num_rows

    @property
    def is_streaming(self) -> bool:
        return self._unread is not None

    def arrow_table(self) -> pa.Table:
        return self._read_up_to(None)

    def arrow_schema(self) -> pa.Schema:
        return self._schema

    def arrow_reader(self) -> pa.RecordBatchReader:
        self._raise_if_failed()
        if self._unread is None:
            return self.arrow_table().to_reader()
        batches = chain(self._batches, self._stream(self._unread))
        self._batches, self._unread = [], None
        self._failure = InterfaceError(
            "This result was too large to keep, and has been streamed. Run the query again."
        )
        return pa.RecordBatchReader.from_batches(self._schema, batches)

    def tuples(self, start: int = 0, count: int | None = None) -> list[Row]:
        table = self._read_up_to(None if count is None else start + count).slice(start, count)
        if (rows := self._few_tuples(table)) is not None:
            return rows
        with self._query_over(table) as sql, translated:
            return list(private_api.submit(self._cursor, sql, None, "rows").fetchall())

    def project(self, items: str) -> pa.RecordBatchReader:
        """Run a query for each batch, since one for the whole stream would read far ahead."""

        def of(table: pa.Table) -> pa.Table:
            with self._query_over(table) as sql, translated:
                query = f"SELECT {items} FROM ({sql})"
                return private_api.submit(self._cursor, query, None, "arrow").arrow_table()

        def batches() -> Iterator[pa.RecordBatch]:
            yield from first.to_batches()
            for part in parts:
                yield from of(part).to_batches()

        parts = chain.from_iterable(map(_in_parts, self.arrow_reader()))
        first = of(next(parts, self._schema.empty_table()))
        return pa.RecordBatchReader.from_batches(first.schema, batches())

    def few_tuples(self) -> list[Row] | None:
        return None if self.is_streaming else self._few_tuples(self.arrow_table())

    def data_frame(self) -> tuple[Any, list[int]]:
        from skipstone.engine.small_frames import small_frame  # it imports pandas

        frame = None if self.is_streaming else small_frame(self.arrow_table(), self.duckdb_types)
        return super().data_frame() if frame is None else (frame, [])

    def _few_tuples(self, table: pa.Table) -> list[Row] | None:
        """Convert a small table of simple types without a DuckDB query, or else return None."""
        if table.num_rows * table.num_columns > FEW_VALUES or not (converters := self.converters):
            return None
        try:
            columns = [f(column) for f, column in zip(converters, table.columns, strict=True)]
        except (OverflowError, ValueError):
            return None
        return list(zip(*columns, strict=True))

    @cached_property
    def converters(self) -> list[Converter] | None:
        """Each column's converter to Python values, or None if some column has none."""
        types = [type_ for _, type_ in self.columns]
        found = list(filter(None, map(converter_for, types, self._schema.types)))
        return found if len(found) == len(types) else None

    @contextmanager
    def _query(self, streaming: bool = False) -> Iterator[str]:
        with self._query_over(self.arrow_reader() if streaming else self.arrow_table()) as sql:
            yield sql

    @contextmanager
    def _head(self, count: int) -> Iterator[str]:
        with self._query_over(self._read_up_to(count).slice(0, count)) as sql:
            yield sql

    @contextmanager
    def _query_over(self, data: pa.Table | pa.RecordBatchReader) -> Iterator[str]:
        """Yield SQL that reads this Arrow data under the result's names and types."""
        handle = private_api.register_object(self._cursor, data)
        columns = (
            f"CAST(#{i} AS {type_}) AS {identifier(name)}"
            for i, (name, type_) in enumerate(zip(self.names, self.duckdb_types, strict=True), 1)
        )
        yield f"SELECT {', '.join(columns)} FROM {identifier(handle.name)}"

    def _read_up_to(self, rows: int | None) -> pa.Table:
        """Return at least the first `rows` rows, as far as they exist, or all if that is None."""
        self._raise_if_failed()
        with self.while_reading():  # also between the batches
            while (rows is None or self._row_count < rows) and self._read_batch():
                pass
        return pa.Table.from_batches(self._batches, self._schema)

    def _read_batch(self) -> bool:
        """Read and keep one more batch. Return False at the end of the rows."""
        if self._unread is None:
            return False
        # A stream that broke off reads as ended, which must never pass for the whole answer.
        self._failure = InterfaceError("Reading this result was interrupted. Run the query again.")
        try:
            batch = self._next_batch(self._unread)
        except Error as error:
            self._failure = error
            raise
        if batch is None:
            self._unread = None
        else:
            self._batches.append(batch)
            self._row_count += batch.num_rows
        self._failure = None
        return batch is not None

    def _stream(self, reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
        while (batch := self._next_batch(reader)) is not None:
            yield batch

    def _next_batch(self, reader: pa.RecordBatchReader) -> pa.RecordBatch | None:
        self._owner.check()
        try:
            with self.while_reading(), translated:
                return next(reader, None)
        except Error as error:
            self.explain_failure(error)

    def _raise_if_failed(self) -> None:
        if self._failure is not None:
            raise self._failure
