"""Writes a query's rows as an xlsx workbook.

A value that a number or date cell would change is written as text.
"""

from __future__ import annotations

import datetime as dt
import math
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

from skipstone.engine.cursor import Columns, EngineCursor
from skipstone.errors import DataError, OperationalError, require
from skipstone.model.values.types import SqlType
from skipstone.sql.codegen.exports import for_csv
from skipstone.sql.lexer.parameters import Params
from skipstone.sql.lexer.size_limits import check_columns
from skipstone.sql.quoting import subquery

_MAX_ROWS, _MAX_CHARACTERS, _SURE_DIGITS = 1_048_576, 32_767, 15
# Spreadsheets disagree on the days before March 1900, and keep whole milliseconds.
_DAY_ZERO, _FIRST_DAY = dt.datetime(1899, 12, 30), dt.datetime(1900, 3, 1)
_TO_MILLISECONDS = len("2000-01-01 00:00:00.000")
_FORMATS = {"date": "yyyy-mm-dd", "time": "hh:mm:ss", "timestamp": "yyyy-mm-dd hh:mm:ss"}


class _Exact(float):
    """A float that prints all its digits. XlsxWriter prints 16, and a float may need 17."""

    def __format__(self, spec: str) -> str:
        return repr(float(self)).removesuffix(".0")


def write_workbook(cursor: EngineCursor, query: str, params: Params, path: str, sheet: str) -> int:
    """Write the rows as one sheet, and return how many there were.

    The file is not touched until all the rows are known to fit.
    """
    require("excel")
    from xlsxwriter import Workbook
    from xlsxwriter.exceptions import XlsxWriterException

    columns = cursor.columns(query, params)
    if columns is None:
        raise DataError("The columns of this query depend on its data. Store it in a table first.")
    check_columns(len(columns))
    texts = ", ".join(f"CAST(#{at} AS VARCHAR) AS c{at}" for at in range(1, len(columns) + 1))
    marked = for_csv(query, columns)  # a row of NULLs gets an empty string
    batches = cursor.batches(f"SELECT {texts} FROM {subquery(marked)}", params)
    rows = (
        row
        for batch in batches
        for start in range(0, len(batch), 256)
        for row in zip(
            *(each[start : start + 256].to_pylist() for each in batch.columns), strict=True
        )
    )
    try:
        with tempfile.TemporaryDirectory() as folder:
            book = Workbook(path, {"constant_memory": True, "tmpdir": folder, "use_zip64": True})
            cells = book.add_worksheet(sheet)
            try:
                count = _fill(book, cells, columns, rows)
                book.close()
            finally:
                cells.row_data_fh.close()
    except (OSError, XlsxWriterException) as error:
        raise OperationalError(f'Cannot write "{path}": {error}') from None
    return count


def _fill(book: Any, cells: Any, columns: Columns, rows: Iterator[tuple[str | None, ...]]) -> int:
    """Write the header and the rows, whose values are texts, and return the number of rows."""
    styles = {id_: book.add_format({"num_format": form}) for id_, form in _FORMATS.items()}
    kinds = [_kind(type_) for _, type_ in columns]
    for at, (name, _) in enumerate(columns):
        _write_text(cells, 0, at, name, name)
        if kinds[at] in _FORMATS:  # a narrower column shows ####
            cells.set_column(at, at, len(_FORMATS[kinds[at]]) + 1)
    count, is_empty = 0, False
    for count, row in enumerate(rows, 1):
        if count >= _MAX_ROWS:
            raise DataError(f"A sheet holds {_MAX_ROWS - 1:,} rows. Write CSV or Parquet.")
        if (is_empty := row.count(None) == len(row)) and len(row) > 1:
            raise _empty_row(count)
        for at, (text, kind) in enumerate(zip(row, kinds, strict=True)):
            if text is None:
                continue
            if text and kind == "boolean":
                cells.write_boolean(count, at, text == "true")
            elif text and (number := _number(text, kind)) is not None:
                cells.write_number(count, at, _Exact(number), styles.get(kind))
            else:
                _write_text(cells, count, at, text, columns[at][0])
    if is_empty:  # with one column, an empty row is a NULL, unless it is the last
        if columns[0][1].id in ("varchar", "enum", "blob"):
            raise _empty_row(count)
        cells.write_string(count, 0, "")
    return count


def _empty_row(number: int) -> DataError:
    return DataError(
        f"Row {number} has only NULLs, which a sheet of text cannot tell from no row. "
        "Leave it out, or add a column of another type."
    )


def _kind(type_: SqlType) -> str:
    """Return the kind of cell for a type. Integers count as "decimal"."""
    if type_.id == "decimal" or type_.id.endswith(("int", "integer")):
        return "decimal"
    if type_.id.startswith("timestamp") and "zone" not in type_.id:
        return "timestamp"
    return "double" if type_.id == "float" else type_.id


def _number(text: str, kind: str) -> float | None:
    """Return the number that a cell holds for the value, or None if none is exactly that."""
    if kind == "double":
        return number if math.isfinite(number := float(text)) else None
    if kind == "decimal":
        digits = text.partition(".")[0] + text.partition(".")[2].rstrip("0")
        return float(text) if len(Decimal(digits).as_tuple().digits) <= _SURE_DIGITS else None
    full = f"{_DAY_ZERO.date()} {text}" if kind == "time" else text
    if kind in _FORMATS and len(full) <= _TO_MILLISECONDS:
        with suppress(ValueError):  # infinity, 24:00:00, or a year outside 1 to 9999
            moment = dt.datetime.fromisoformat(full)
            if kind == "time" or moment >= _FIRST_DAY:
                return (moment - _DAY_ZERO) / dt.timedelta(days=1)
    return None


def _write_text(cells: Any, row: int, at: int, text: str, column: str) -> None:
    if len(text.encode("utf-16-le")) > 2 * _MAX_CHARACTERS:
        raise DataError(
            f'Column "{column}" has a text in row {row} that is longer than the '
            f"{_MAX_CHARACTERS:,} characters of a cell. Write CSV or Parquet."
        )
    if text.startswith("<r>") and text.endswith("</r>"):  # XlsxWriter would take it for markup
        if not text.isprintable() or "_x" in text:
            raise DataError(f'Column "{column}" has a text in row {row} that a cell would change.')
        cells.write_rich_string(row, at, text[0], text[1], text[2:])
    else:
        cells.write_string(row, at, text)
