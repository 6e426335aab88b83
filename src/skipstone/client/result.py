"""`Result`: the rows of a statement, as tuples, Arrow, data frames, files or text."""

from __future__ import annotations

import html
import os
import shutil
from collections.abc import Iterator
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal, overload

import pyarrow as pa

from skipstone.common.formatting import printable
from skipstone.engine.results import EXPORT_FORMATS, Row
from skipstone.errors import InterfaceError
from skipstone.interop.frames import dtype_metadata
from skipstone.read.reporting.scan_stats import Scan
from skipstone.sql.codegen.exports import names_tsv
from skipstone.statements.results import StatementResult
from skipstone.store.protected_paths import checked_destination

if TYPE_CHECKING:
    import pandas
    import polars

_BUFFERED_ROWS = 8192
_SHOWN_ROWS = 40
_EMPTY_TABLE = pa.table({})


class Result:
    """The result of a statement that has run.

    Its rows can be read in any form, as often as needed, even after the connection is closed. The
    exception is a large result that is streamed with `to_arrow_reader` or `to_file`, which uses it
    up.

    `fetchone`, `fetchmany` and iteration move through the rows, and `fetchall` returns those that
    they have not taken. Every other form has all the rows.
    """

    def __init__(self, result: StatementResult) -> None:
        self._result = result
        self._rows = result.rows
        self._position = 0
        self._buffer: list[Row] = []  # the next rows, last first

    @property
    def columns(self) -> list[str]:
        """The names of the columns."""
        return list(self._rows.names) if self._rows else []

    @property
    def types(self) -> list[str]:
        """DuckDB's names for the types of the columns."""
        return [str(type_) for type_ in self._rows.duckdb_types] if self._rows else []

    @property
    def description(self) -> list[tuple[Any, ...]] | None:
        """The columns as DB-API 2.0 describes them, or None if there is no result set."""
        if self._rows is None:
            return None
        columns = zip(self._rows.names, self._rows.duckdb_types, strict=True)
        return [(name, type_, None, None, None, None, None) for name, type_ in columns]

    @property
    def rowcount(self) -> int:
        """The number of rows that the statement wrote, or -1."""
        return self._result.rowcount

    @property
    def is_receipt(self) -> bool:
        """Whether the rows only report what a statement did, as those of INSERT do."""
        return self._result.is_receipt

    @cached_property
    def scans(self) -> list[Scan]:
        """What the query read and skipped: a `Scan` for each table reference, in text order."""
        return self._result.scans()

    def fetchone(self) -> Row | None:
        """Return the next row as a tuple, or None if there are no more."""
        rows = self.fetchmany(1)
        return rows[0] if rows else None

    def fetchmany(self, size: int = 1) -> list[Row]:
        """Return up to `size` more rows, as tuples."""
        rows = self._buffer[: -size - 1 : -1] if size > 0 else []
        del self._buffer[len(self._buffer) - len(rows) :]
        if len(rows) < size and self._rows:
            wanted = size - len(rows)
            more = self._rows.tuples(self._position + len(rows), max(wanted, _BUFFERED_ROWS))
            rows += more[:wanted]
            self._buffer = more[wanted:][::-1]
        self._position += len(rows)
        return rows

    def fetchall(self) -> list[Row]:
        """Return the rows that `fetchone`, `fetchmany` and iteration have not taken.

        It does not move the position, so a second call returns the same rows.
        """
        return self._rows.tuples(self._position) if self._rows else []

    def __iter__(self) -> Iterator[Row]:
        return iter(self.fetchone, None)

    def to_arrow_table(self) -> pa.Table:
        """Return all the rows as a PyArrow table."""
        return (
            dtype_metadata.arrow_table(self._rows.arrow_table(), self._dtypes)
            if self._rows
            else _EMPTY_TABLE
        )

    def to_arrow_reader(self) -> pa.RecordBatchReader:
        """Return all the rows as a stream of Arrow record batches.

        A large result is streamed in bounded memory, and cannot be read again afterwards.
        """
        if self._rows is None or (self._dtypes and not self._rows.is_streaming):
            return self.to_arrow_table().to_reader()
        return dtype_metadata.arrow_stream(self._rows.arrow_reader(), self._dtypes)

    def __arrow_c_stream__(self, requested_schema: object | None = None) -> Any:
        """Export all the rows through the Arrow PyCapsule interface."""
        if self._rows is None or not self._rows.is_streaming:
            return self.to_arrow_reader().__arrow_c_stream__(requested_schema)

        def batches() -> Iterator[pa.RecordBatch]:
            """Start only when a batch is wanted: some readers first ask only for the schema."""
            yield from rows.arrow_reader()

        rows = self._rows
        reader = pa.RecordBatchReader.from_batches(rows.arrow_schema(), batches())
        return dtype_metadata.arrow_stream(reader, self._dtypes).__arrow_c_stream__(
            requested_schema
        )

    def df(self) -> pandas.DataFrame:
        """Return all the rows as a pandas data frame."""
        pandas = _import_optional("pandas")
        if self._rows is None:
            return pandas.DataFrame()
        return dtype_metadata.pandas_frame(self._rows, self.to_arrow_table, self._dtypes)

    @overload
    def pl(self, *, lazy: Literal[False] = False) -> polars.DataFrame: ...
    @overload
    def pl(self, *, lazy: Literal[True]) -> polars.LazyFrame: ...
    def pl(self, *, lazy: bool = False) -> polars.DataFrame | polars.LazyFrame:
        """Return all the rows as a Polars data frame or, with `lazy`, as a LazyFrame over those."""
        _import_optional("polars")
        frame = dtype_metadata.polars_frame(self.to_arrow_table(), self._dtypes)
        frame = dtype_metadata.with_exact_columns(frame, self._rows) if self._rows else frame
        return frame.lazy() if lazy else frame

    def _polars_batches(self, rows: int) -> Iterator[polars.DataFrame]:
        for batch in self.to_arrow_reader():
            frame = dtype_metadata.polars_frame(pa.table(batch), self._dtypes)
            yield from frame.iter_slices(rows)

    @cached_property
    def _dtypes(self) -> dtype_metadata.ResultMetadata:
        return self._result.dtype_metadata()

    def to_file(self, path: str | os.PathLike[str], format: str = "csv") -> None:
        """Write all the rows to a file. Like `to_arrow_reader`, this uses up a large result.

        Args:
            path: The file to write.
            format: "csv", "tsv", "json" or "jsonl". CSV gets tabs if the path ends in `.tsv`.
        """
        if format not in EXPORT_FORMATS:
            raise InterfaceError(f"The format must be one of {', '.join(EXPORT_FORMATS)}.")
        if self._rows is None:
            raise InterfaceError("This statement has no rows to write.")
        path = os.fspath(path)
        format = "tsv" if format == "csv" and names_tsv(path) else format
        self._rows.export(checked_destination(path), format)

    def show(self, max_rows: int = _SHOWN_ROWS, max_width: int | None = None) -> None:
        """Print the rows as a table.

        Args:
            max_rows: The most rows to print.
            max_width: The width in characters. By default, that of the terminal.
        """
        print(self.to_text(max_rows, max_width))

    def __repr__(self) -> str:
        return self.to_text() or "<Result with no rows>"

    def _repr_html_(self) -> str | None:
        if self._rows is None:
            return None
        if self._result.is_text:
            return f"<pre>{html.escape(repr(self))}</pre>"
        head = "".join(
            f"<th>{html.escape(name)}<br><small>{html.escape(type_)}</small></th>"
            for name, type_ in zip(self.columns, self.types, strict=True)
        )
        rows = self._rows.tuples(0, _SHOWN_ROWS + 1)
        body = "".join(f"<tr>{''.join(map(_html_cell, row))}</tr>" for row in rows[:_SHOWN_ROWS])
        more = f"<small>The first {_SHOWN_ROWS} rows</small>" if len(rows) > _SHOWN_ROWS else ""
        table = f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody>"
        return f'<table class="dataframe">{table}</table>{more}'

    def to_text(self, max_rows: int = _SHOWN_ROWS, max_width: int | None = None) -> str:
        """Return the text that `show` prints."""
        if self._rows is None:
            return ""
        if self._result.is_text:
            return printable("\n\n".join(row[-1].rstrip() for row in self._rows.tuples()))
        width = max_width or shutil.get_terminal_size((120, 0)).columns
        return printable(self._rows.box(max_rows, width).rstrip())


def _html_cell(value: object) -> str:
    return "<td><i>NULL</i></td>" if value is None else f"<td>{html.escape(str(value))}</td>"


def _import_optional(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise InterfaceError(f"This needs {name}: pip install {name}") from None
