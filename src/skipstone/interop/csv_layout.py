"""How a CSV file is laid out: its delimiter, its header, and any title above that.

DuckDB's own sniffer drops the lines that do not fit its guess, so the first lines are read here,
and DuckDB is then told to guess nothing.
"""

from __future__ import annotations

import csv
import io
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile, islice
from operator import not_

from skipstone.errors import DataError
from skipstone.interop.inputs import Input, head_text
from skipstone.interop.looks import MISSING
from skipstone.interop.names import loose
from skipstone.interop.options import FileOptions
from skipstone.model.names import distinct

_log = logging.getLogger("skipstone")

_DELIMITERS = (",", "\t", ";", "|")
_HEAD_LINES = 200
_HEAD_CHARACTERS = 4 << 20
_TITLE_LINES = 10
_MOST = 0.5
_DECLARED_DELIMITER = re.compile(r"sep=(.)\r?\n")  # a line that Excel reads
_COLUMN_NAME = re.compile("[a-z_][a-z0-9_]*")
_YEAR = re.compile("(19|20)[0-9]{2}")
_DATUM = re.compile(r"[+-]?[0-9.][0-9.,:/eETZ +-]*|true|false", re.IGNORECASE)

Line = tuple[int, list[str]]
"""A record, and the number of lines before it."""


@dataclass(frozen=True)
class CsvLayout:
    """`skip` counts the lines before the header, or before the first row if there is none."""

    delimiter: str
    skip: int
    names: list[str]
    has_header: bool
    unnamed: list[str]
    quotes_all: bool


def read_layout(source: Input, options: FileOptions, expected: Sequence[str] = ()) -> CsvLayout:
    """`expected` are the names of the columns that the rows are for, if there is a table."""
    path, head = source.name, _head(source, options.skip)
    if head and (declared := _DECLARED_DELIMITER.fullmatch(head[0])):
        delimiter = options.delimiter or declared[1]
        options = replace(options, delimiter=delimiter, skip=options.skip + 1)
        return read_layout(source, options, expected)
    candidates = [options.delimiter] if options.delimiter else list(_DELIMITERS)
    if source.format == "tsv":  # the first wins a tie
        candidates.sort(key=lambda each: each != "\t")
    readings = {each: _records(head, each, options) for each in candidates}
    starts = {
        each: _start(records, expected) if options.header is None else 0
        for each, records in readings.items()
    }

    def fit(delimiter: str) -> tuple[bool, bool, int, bool, int]:
        """Values have commas far more often than one of the others in every line."""
        records = [fields for _, fields in readings[delimiter][starts[delimiter] :]]
        width = len(records[0]) if records else 0
        is_even = all(len(fields) == width for fields in records[:-1])
        return width > 1, is_even, -starts[delimiter], width > 1 and delimiter != ",", width

    delimiter = max(candidates, key=fit)
    records = readings[delimiter][starts[delimiter] :]
    if not records:
        raise DataError(f'The file "{path}" is empty.')
    if starts[delimiter]:
        _log.warning('Skipped the title above line %d of "%s".', records[0][0] + 1, path)
    (before, first), rest = records[0], [fields for _, fields in records[1:]]
    has_header = _is_header(first, rest, expected) if options.header is None else options.header
    if not (has_header or expected or options.header is False):
        _log.warning('Took the first line of "%s" for a row. If it has names, give --header.', path)
    names = [(has_header and name.strip()) or f"column{i}" for i, name in enumerate(first)]
    names = distinct(names)
    unnamed = [n for n, cell in zip(names, first, strict=True) if has_header and not cell.strip()]
    skip = options.skip + (before if has_header else 0)
    quoted = re.compile(f'("([^"]|"")*"({re.escape(delimiter)}|\\s*$)){{{len(names)}}}')
    rows = [head[line] for line, _ in records[has_header:]]
    quotes_all = sum(map(bool, map(quoted.match, rows))) > len(rows) * _MOST
    return CsvLayout(delimiter, skip, names, has_header, unnamed * (len(names) > 1), quotes_all)


def _head(source: Input, skip: int) -> list[str]:
    lines = io.StringIO(head_text(source, _HEAD_CHARACTERS), newline="")
    return list(islice(lines, skip, skip + _HEAD_LINES))


def _records(head: list[str], delimiter: str, options: FileOptions) -> list[Line]:
    """Those that are not blank."""
    escape = None if options.escape in (options.quote, "") else options.escape
    reader = csv.reader(
        (line.replace(delimiter, "\x1f") for line in head),
        delimiter="\x1f",
        quotechar=options.quote or None,
        quoting=csv.QUOTE_MINIMAL if options.quote else csv.QUOTE_NONE,
        escapechar=escape,
    )
    records, before = [], 0
    try:
        for fields in reader:
            if any(field.strip() for field in fields):
                records.append((before, [field.replace("\x1f", delimiter) for field in fields]))
            before = reader.line_num
    except csv.Error:
        pass  # a huge field: what came before it is enough, and DuckDB reads the rest
    return records


def _start(records: list[Line], expected: Sequence[str]) -> int:
    """Lines of one field are a title only if a wider header and a row like it follow."""
    for i, (before, fields) in enumerate(records[:_TITLE_LINES]):
        if _names_any(fields, expected) and not any(map(str.strip, fields[1:])):
            return 0
        if any(map(str.strip, fields[1:])):
            rest = [row for _, row in records[i + 1 :]]
            alike = [row for row in rest if len(row) == len(fields)]
            names = list(dropwhile(not_, map(str.strip, reversed(fields[1:]))))
            is_header = all(names) and not any(map(_DATUM.fullmatch, names))
            is_header |= _are_years(fields, alike)
            # A spreadsheet pads a title with empty cells, but so looks a row of missing values.
            is_padded = any(len(title) > 1 for _, title in records[:i])
            may_be_none = is_padded or bool(_COLUMN_NAME.fullmatch(records[0][1][0]))
            stands_out = before > i or any(_typed(fields, alike)) or _names_any(fields, expected)
            # The last may be cut off. Where the header is plain to see, others may be faulty.
            is_table = alike and len(alike) >= (len(rest) * _MOST if stands_out else len(rest) - 1)
            return i if is_table and is_header and (stands_out or not may_be_none) else 0
    return 0


def _names_any(fields: list[str], expected: Sequence[str]) -> bool:
    return not set(map(loose, fields)).isdisjoint(map(loose, expected))


def _typed(first: list[str], rest: list[list[str]]) -> list[str]:
    """The first line's cells in those columns that hold only numbers or dates below it."""
    if not rest:
        return [cell for cell in map(str.strip, first) if _DATUM.fullmatch(cell)]
    columns = [
        (cell, [row[i].strip() for row in rest if i < len(row) and row[i].strip()])
        for i, cell in enumerate(map(str.strip, first))
    ]
    return [cell for cell, below in columns if below and all(map(_DATUM.fullmatch, below))]


def _are_years(first: list[str], rest: list[list[str]]) -> bool:
    """As in a pivot table: names that are rising years, over values that are no years."""
    years = _typed(first, rest)
    below = [row[first.index(years[0])] for row in rest if years and years[0] in first[: len(row)]]
    are_years = all(map(_YEAR.fullmatch, years)) and years == sorted(set(years))
    return bool(below) and are_years and not any(map(_YEAR.fullmatch, below))


def _is_header(first: list[str], rest: list[list[str]], expected: Sequence[str]) -> bool:
    """It is, unless it has numbers or dates wherever the rows below it have."""
    if _names_any(first, expected) or (not expected and len(first) > 2 and _are_years(first, rest)):
        return True
    typed = [cell for cell in _typed(first, rest) if cell not in MISSING]
    if expected and not any(typed):
        raise DataError(
            f"The first line ({', '.join(first[:4])}) names none of the table's columns. Say "
            "whether it is a header: --header or --no-header, or (HEADER true | false) in COPY."
        )
    return not any(typed) or not all(_DATUM.fullmatch(cell) for cell in typed if cell)
