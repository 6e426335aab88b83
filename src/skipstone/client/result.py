"""The result of a statement."""

from __future__ import annotations

import html
import os
import shutil
from collections.abc import Iterator
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING, Any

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
_NOTHING = pa.table({})


class Result:
    """The statement has run. Its rows can be read in any form, as often as needed.

    `fetchone`, `fetchmany` and iteration move through the rows, and `fetchall` gives those that
    they have not taken. Every other form has all the rows.
    """

    def __init__(self, outcome: StatementResult) -> None:
        self._outcome = outcome
        self._rows = outcome.rows
        self._position = 0
        self._buffer: list[Row] = []  # the next rows, last first

    @property
    def columns(self) -> list[str]:
        return list(self._rows.names) if self._rows else []

    @property
    def types(self) -> list[str]:
        """DuckDB's names for the types of the columns."""
        return [str(type_) for type_ in self._rows.duckdb_types] if self._rows else []

    @property
    def description(self) -> list[tuple[Any, ...]] | None:
        """As in DB-API 2.0."""
        if self._rows is None:
            return None
        columns = zip(self._rows.names, self._rows.duckdb_types, strict=True)
        return [(name, type_, None, None, None, None, None) for name, type_ in columns]

    @property
    def rowcount(self) -> int:
        """The number of rows that the statement wrote, or -1."""
        return self._outcome.rowcount

    @property
    def is_receipt(self) -> bool:
        """Whether the rows only report what a statement did, as those of INSERT do."""
        return self._outcome.is_receipt

    @cached_property
    def scans(self) -> list[Scan]:
        """What each table reference read, in the order of the text."""
        return self._outcome.scans()

    def fetchone(self) -> Row | None:
        rows = self.fetchmany(1)
        return rows[0] if rows else None

    def fetchmany(self, size: int = 1) -> list[Row]:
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
        return self._rows.tuples(self._position) if self._rows else []

    def __iter__(self) -> Iterator[Row]:
        return iter(self.fetchone, None)

    def to_arrow_table(self) -> pa.Table:
        return (
            dtype_metadata.arrow(self._rows.arrow_table(), self._forms) if self._rows else _NOTHING
        )

    def to_arrow_reader(self) -> pa.RecordBatchReader:
        """Streams a large result in bounded memory, after which that result is used up."""
        if self._rows is None or (self._forms and not self._rows.is_streaming):
            return self.to_arrow_table().to_reader()
        return dtype_metadata.stream(self._rows.arrow_reader(), self._forms)

    def __arrow_c_stream__(self, requested_schema: object | None = None) -> Any:
        if self._rows is None or not self._rows.is_streaming:
            return self.to_arrow_reader().__arrow_c_stream__(requested_schema)

        def batches() -> Iterator[pa.RecordBatch]:
            """Not before the first is wanted: DuckDB, for one, first asks just for the schema."""
            yield from rows.arrow_reader()

        rows = self._rows
        reader = pa.RecordBatchReader.from_batches(rows.arrow_schema(), batches())
        return dtype_metadata.stream(reader, self._forms).__arrow_c_stream__(requested_schema)

    def df(self) -> pandas.DataFrame:
        pandas = _library("pandas")
        if self._rows is None:
            return pandas.DataFrame()
        return dtype_metadata.pandas_frame(self._rows, self.to_arrow_table, self._forms)

    def pl(self) -> polars.DataFrame:
        _library("polars")
        frame = dtype_metadata.polars_frame(self.to_arrow_table(), self._forms)
        return dtype_metadata.with_exact_columns(frame, self._rows) if self._rows else frame

    def _polars_batches(self, rows: int) -> Iterator[polars.DataFrame]:
        for batch in self.to_arrow_reader():
            frame = dtype_metadata.polars_frame(pa.table(batch), self._forms)
            yield from frame.iter_slices(rows)

    @cached_property
    def _forms(self) -> dtype_metadata.Forms:
        return self._outcome.forms()

    def to_file(self, path: str | os.PathLike[str], format: str = "csv") -> None:
        """Write "csv", "tsv", "json" or "jsonl". Like `to_arrow_reader`, it uses up a large result.

        CSV has tabs if the path ends in `.tsv`.
        """
        if format not in EXPORT_FORMATS:
            raise InterfaceError(f"The format must be one of {', '.join(EXPORT_FORMATS)}.")
        if self._rows is None:
            raise InterfaceError("This statement has no rows to write.")
        path = os.fspath(path)
        format = "tsv" if format == "csv" and names_tsv(path) else format
        self._rows.export(checked_destination(path), format)

    def show(self, max_rows: int = _SHOWN_ROWS, max_width: int | None = None) -> None:
        print(self.to_text(max_rows, max_width))

    def __repr__(self) -> str:
        return self.to_text() or "<Result with no rows>"

    def _repr_html_(self) -> str | None:
        if self._rows is None:
            return None
        if self._outcome.is_text:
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
        """What `show` prints."""
        if self._rows is None:
            return ""
        if self._outcome.is_text:
            return printable("\n\n".join(row[-1].rstrip() for row in self._rows.tuples()))
        width = max_width or shutil.get_terminal_size((120, 0)).columns
        return printable(self._rows.box(max_rows, width).rstrip())


def _html_cell(value: object) -> str:
    return "<td><i>NULL</i></td>" if value is None else f"<td>{html.escape(str(value))}</td>"


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError:
        raise InterfaceError(f"This needs {name}: pip install {name}") from None
