"""Reads xlsx workbooks, by copying a sheet to CSV.

The kinds of its cells then limit the types that its columns can get, so a text cell stays text.
"""

from __future__ import annotations

import datetime as dt
import logging
import zipfile
import zlib
from array import array
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import IO, Any
from xml.parsers.expat import ExpatError

from skipstone.common.identifiers import fold_case
from skipstone.engine.cursor import Columns, EngineCursor
from skipstone.errors import DataError, ProgrammingError, did_you_mean, require
from skipstone.interop.load.column_matching import column_for
from skipstone.interop.load.formats.csv_reader import CsvReader
from skipstone.interop.load.formats.record_offsets import Records
from skipstone.interop.load.formats.workbook_archive import Sheet, WorkbookArchive
from skipstone.interop.load.inference.type_notices import report_outlier
from skipstone.interop.load.inference.value_profile import MISSING, ValueKinds
from skipstone.interop.load.input_files import InputFile
from skipstone.interop.load.options import FileOptions, how_to_give
from skipstone.model.values.types import SqlType

_log = logging.getLogger("skipstone")

_INTERVAL = SqlType("interval", "INTERVAL")
_DAMAGE = (zipfile.BadZipFile, zlib.error, ExpatError, LookupError, ValueError, RuntimeError)
_WHOLE_BELOW = 1e15
_TEXT, _DURATION, _OTHER = "text", "duration", "other"


class _Copy:
    """A sheet as a temporary CSV file, with a record for each row.

    Attributes:
        last_lines: For each column and kind of cell, the last line with such a cell, from 0.
        counts: For each of those, the number of such cells.
        last_texts: The last text in each column, as a field of CSV.
    """

    def __init__(self, source: InputFile, options: FileOptions) -> None:
        self.last_lines: dict[tuple[int, str], int] = {}
        self.counts, self.last_texts = Counter[tuple[int, str]](), dict[int, str]()
        self._starts, self._options = array("q"), options
        path = source.temp_files.new_path()
        with source.open() as file, source.temp_files.writer(path) as copy:
            self._write(_rows(file, source.name, options.sheet), copy)
        self.input = replace(source, path=path, format="csv")

    def row_at(self, line: int) -> int:
        """Return the sheet's number for the row on a line of the copy. Both count from 1."""
        return bisect_right(self._starts, line - 1)

    def _write(self, rows: Iterator[list[Any]], copy: IO[bytes]) -> None:
        line, options = 0, self._options
        for number, row in enumerate(rows):
            fields = []
            for column, cell in enumerate(row if number >= options.skip else ()):
                kind, field = _field(cell, options.decimal_separator or ".")
                if field in options.null or cell in options.null:
                    kind = field = ""
                self.last_lines[column, kind] = line
                self.counts[column, kind] += 1
                if kind == _TEXT:
                    self.last_texts[column] = field
                fields.append(field)
            text = ",".join(fields) + "\n"
            copy.write(text.encode())
            self._starts.append(line)
            line += text.count("\n")


class WorkbookReader(CsvReader):
    """The reader of workbooks. Titles, headers and rejects work as for CSV."""

    def inspect_files(self) -> None:
        require("excel")
        self._sheets = [_Copy(each, self.options) for each in self.inputs]
        self.inputs = [each.input for each in self._sheets]
        self.options = replace(self.options, delimiter=",", quote='"', escape=None, null=())
        super().inspect_files()

    def _own_columns(self, cursor: EngineCursor) -> Columns:
        columns, kinds = super()._own_columns(cursor), dict[str, set[str]]()
        for sheet, (_, dialect) in zip(self._sheets, self._given, strict=True):
            for (at, kind), line in sheet.last_lines.items():
                if kind and at < len(dialect.names) and line >= dialect.skip + dialect.has_header:
                    kinds.setdefault(fold_case(dialect.names[at]), set()).add(kind)
        self.quotes_all, self._durations = False, set[str]()
        for name, _ in columns:
            found = kinds.get(fold_case(name), set())
            column = column_for(name, self.expected)
            is_new = not self.expected or (self.has_names and not column)
            if found == {_TEXT} and (not self.expected or (column and column.type.id == "varchar")):
                # Nor is its 1,5 a sign that the numbers of other columns have decimal commas.
                self.unnamed.discard(name)
                del self.texts[name]
            elif _TEXT in found:  # a text cell stays text, whatever it looks like
                self.texts[name] = self.texts[name]._replace(may_be=ValueKinds(0))
                if is_new and not self.options.all_varchar and len(found) > 1:
                    self._report_text(name)
            elif found == {_DURATION} and is_new and not self.options.all_varchar:
                self._durations.add(fold_case(name))
                self.unnamed.discard(name)
                del self.texts[name]
        return [
            (n, _INTERVAL if fold_case(n) in self._durations else type_) for n, type_ in columns
        ]

    def _report_text(self, name: str) -> None:
        """Give a notice if at least half the cells of a column that stays text are not text."""
        for sheet, (_, dialect) in zip(self._sheets, self._given, strict=True):
            for at, own in enumerate(dialect.names):
                texts = sheet.counts[at, _TEXT] - dialect.has_header
                others = sheet.counts[at, _OTHER] + sheet.counts[at, _DURATION]
                is_row = sheet.last_lines.get((at, _TEXT), -1) >= dialect.skip + dialect.has_header
                if fold_case(own) == fold_case(name) and is_row and texts <= others:
                    cell = sheet.last_texts[at][1:-1].replace('""', '"')
                    report_outlier(name, "numbers or times", cell)
                    return

    @property
    def has_lone_texts(self) -> bool:
        return False

    def _value(self, inputs: Sequence[InputFile], at: int) -> str:
        value = super()._value(inputs, at)
        is_duration = fold_case(self._dialects[inputs[0].path].names[at]) in self._durations
        # What does not cast is a missing value, such as #N/A.
        return f"TRY_CAST({value} AS INTERVAL)" if is_duration else value

    def line(self, records: Records, at: int, number: int) -> int:
        return self._sheets[at].row_at(records.line(number))


def _rows(file: IO[bytes], name: str, wanted: str | None) -> Iterator[list[Any]]:
    """Yield the rows of a sheet from its first, without the empty columns on the left."""
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        archive = WorkbookArchive(file, name)
        sheet = _chosen(archive, name, wanted)
        scan = archive.scan(sheet)
        file.seek(0)
        with CalamineWorkbook.from_filelike(file) as book:
            cells = book.get_sheet_by_name(sheet.name, load_merged_cells=True)
            if cells.start is None:
                return
            if cells.merged_cell_ranges:
                _log.warning('"%s" has merged cells. Only the first of each has its value.', name)
            for number, row in enumerate(cells.iter_rows(preserve_errors=True, empty_as_none=True)):
                scan.correct(number, cells.start[1], row)
                yield row
    except (*_DAMAGE, CalamineError) as error:
        raise DataError(
            f'Cannot read "{name}" as a workbook: {error}. Save it as .xlsx, with no password.'
        ) from None


def _chosen(archive: WorkbookArchive, name: str, wanted: str | None) -> Sheet:
    """Return the sheet of the `wanted` name, or else the only one that has values."""
    sheets = archive.sheets()
    if wanted is not None:
        for sheet in (each for each in sheets if each.name.casefold() == wanted.casefold()):
            return sheet
        near = did_you_mean(wanted, (each.name for each in sheets))
        raise ProgrammingError(f'"{name}" has no sheet "{wanted}", only {_listed(sheets)}.{near}')
    filled = [each for each in sheets if archive.has_values(each)]
    if len(filled) > 1:
        raise ProgrammingError(
            f'"{name}" has data in several sheets: {_listed(filled)}. '
            f"Give {how_to_give('sheet', filled[0].name)}."
        )
    return (filled or sheets)[0]


def _listed(sheets: list[Sheet]) -> str:
    return ", ".join(f'"{each.name}"' + " (hidden)" * each.is_hidden for each in sheets)


def _field(cell: Any, decimal_separator: str) -> tuple[str, str]:
    """Return a cell's kind, which is "" for a missing value, and the cell as a field of CSV."""
    if cell is None:
        return "", ""
    if isinstance(cell, float):
        text = repr(cell)
        if abs(cell) < _WHOLE_BELOW and text != "-0.0":
            text = text.removesuffix(".0")
        return _OTHER, text if decimal_separator == "." else f'"{text.replace(".", ",")}"'
    if isinstance(cell, int):
        return _OTHER, str(cell).lower()
    if isinstance(cell, dt.date | dt.time):
        return _OTHER, str(cell)
    if isinstance(cell, dt.timedelta):
        minutes, rest = divmod(abs(cell), dt.timedelta(minutes=1))
        seconds = f"{rest.seconds:02}" + f".{rest.microseconds:06}" * bool(rest.microseconds)
        return _DURATION, f"{'-' * (cell.days < 0)}{minutes // 60:02}:{minutes % 60:02}:{seconds}"
    text = cell if isinstance(cell, str) else cell.value  # an error, such as #DIV/0!
    return "" if text in MISSING else _TEXT, '"' + text.replace('"', '""') + '"'
