"""What a statement returns, and the usual kinds of result that handlers build."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from skipstone.engine.engine import Engine
from skipstone.engine.results import Rows
from skipstone.interop.frames.dtype_metadata import ResultMetadata, result_metadata
from skipstone.model.values.types import VARCHAR, SqlType
from skipstone.plan.access_path import AccessPath
from skipstone.read.reporting.scan_stats import Scan

_EXPLAIN_COLUMNS = {"explain_key": VARCHAR, "explain_value": VARCHAR}


@dataclass(frozen=True)
class StatementResult:
    """The result of one statement, before the client wraps it in a `Result`.

    Attributes:
        rows: None for a statement that returns no rows.
        access_paths: How each table reference was read.
        rowcount: The number of rows written, or -1 if the statement has no such count.
        is_text: Whether the rows are prose, to be printed as it is and not as a grid.
        is_receipt: Whether the rows only say what the statement did.
    """

    rows: Rows | None = None
    access_paths: Sequence[AccessPath] = ()
    rowcount: int = -1
    is_text: bool = False
    is_receipt: bool = False

    def scans(self) -> list[Scan]:
        return [Scan.of(path) for path in self.access_paths]

    def dtype_metadata(self) -> ResultMetadata:
        """Return the data frame dtype metadata that the result's columns take from their tables."""
        if self.rows is None:
            return {}
        tables = (path.stands_for or path.request.table for path in self.access_paths)
        return result_metadata(self.rows.names, list(map(str, self.rows.duckdb_types)), tables)


def report(
    engine: Engine, columns: Mapping[str, SqlType], rows: Sequence[Sequence[Any]]
) -> StatementResult:
    """Return rows computed in Python, as by SHOW. Give timestamps as microseconds since 1970."""
    return StatementResult(engine.constant_rows(columns, rows))


def receipt(engine: Engine, columns: Mapping[str, SqlType], row: Sequence[Any]) -> StatementResult:
    """Return one row that says what a statement did, such as the size of the index it built."""
    return StatementResult(engine.constant_rows(columns, [row]), is_receipt=True)


def row_count(
    engine: Engine, count: int, access_paths: Sequence[AccessPath] = ()
) -> StatementResult:
    """Return the receipt of a write: the number of rows, in DuckDB's column `Count`."""
    return StatementResult(engine.count_result(count), access_paths, count, is_receipt=True)


def explanation(
    engine: Engine, sections: Sequence[Sequence[str]], access_paths: Sequence[AccessPath] = ()
) -> StatementResult:
    """Return the result of an EXPLAIN. Each section is a title and a text, as in DuckDB."""
    rows = engine.constant_rows(_EXPLAIN_COLUMNS, sections)
    return StatementResult(rows, access_paths, is_text=True)
