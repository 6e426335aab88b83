"""Detects the dialect of a CSV file: its delimiter, its header, and any titles above that.

DuckDB's own sniffer drops the lines that do not fit its guess. So the first lines are read here,
and DuckDB is then told to guess nothing.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice

from skipstone.common.identifiers import distinct
from skipstone.errors import DataError, NotSupportedError
from skipstone.interop.load.formats import csv_titles
from skipstone.interop.load.formats.csv_titles import (
    COLUMN_NAME,
    MAJORITY,
    CsvRecord,
    names_any,
    usual_width,
)
from skipstone.interop.load.formats.record_offsets import csv_field
from skipstone.interop.load.input_files import BOM, InputFile, head_text
from skipstone.interop.load.line_chunks import (
    DELIMITERS,
    HOW_TO_QUOTE,
    HOW_TO_UNQUOTE,
    LINE,
    line_chunks,
)
from skipstone.interop.load.options import FileOptions, how_to_give
from skipstone.sql.lexer.size_limits import MAX_COLUMNS

_log = logging.getLogger("skipstone")

_HEAD_LINES = 200
_SHOWN_CELLS = 5
_HEAD_BYTES = 4 << 20
_DECLARED_DELIMITER = re.compile(rb"sep=([ -~\t])\r?\n")  # a line that Excel reads


@dataclass(frozen=True)
class CsvDialect:
    """How one CSV file is written.

    Attributes:
        skip: The number of lines before the header, or before the first row if there is no header.
        width: The number of fields in each row. Those beyond the `names` must be empty.
        unnamed: The names that were made up for columns whose header is empty.
        quotes_all: Whether most rows quote every field.
        quotes_names: Whether the header quotes every name.
    """

    delimiter: str
    quote: str
    skip: int
    names: list[str]
    width: int
    has_header: bool
    unnamed: list[str]
    quotes_all: bool
    quotes_names: bool = False
    has_odd_start: bool = False
    """Whether DuckDB could miscount the lines above the rows, for their quotes or line ends."""


def sniff_dialect(source: InputFile, options: FileOptions, expected: Sequence[str]) -> CsvDialect:
    """Return the dialect of a file. Raise DataError, naming an option, if it is in doubt.

    `expected` are the names of the table's columns, if there is a table.
    """
    path, quote = source.name, options.quote_mark
    skipped, head = _head(source, options.skip)
    declared = _DECLARED_DELIMITER.fullmatch(head[0]) if head else None
    if declared and not names_any([declared[0].decode()], expected):
        delimiter = options.delimiter or declared[1].decode()
        options = replace(options, delimiter=delimiter, skip=options.skip + 1)
        return sniff_dialect(source, options, expected)
    text = b"".join(head)
    candidates = [options.delimiter] if options.delimiter else list(DELIMITERS)
    if source.format == "tsv":  # the first wins a tie
        candidates.sort(key=lambda each: each != "\t")
    splits = {each: list(_records(text, each, options)) for each in candidates}
    fitting = [each for each, records in splits.items() if _fills(records, expected)]
    if options.header is False and len(expected) > 1 and len(fitting) > 1:
        raise DataError(
            f'The delimiter of "{path}" may be {fitting[0]!r} or {fitting[1]!r}. '
            f"Give {how_to_give('delimiter', fitting[0])}."
        )
    delimiter, titles = _best_delimiter(splits, options, expected)
    if titles and not options.delimiter:
        title, header = splits[delimiter][0], splits[delimiter][titles]
        is_usual = delimiter == ("\t" if source.format == "tsv" else ",")
        is_name = len(title.fields) == 1 and not names_any(header.fields, expected)
        if source.format == "tsv" and is_name and not is_usual:
            return sniff_dialect(source, replace(options, delimiter="\t"), expected)
        if csv_titles.may_be_one_column(splits[delimiter], titles, expected, is_usual):
            raise DataError(_one_column_or_title(f'"{path}", line {options.skip + 1}'))
    records = splits[delimiter][titles:]
    if not records:
        if not (expected and options.header is False):
            raise DataError(f'The file "{path}" is empty.')
        records = [CsvRecord(0, [""] * len(expected), b"", has_stray_quote=False)]
    first = records[0]
    location = f'"{path}", line {options.skip + first.lines_above + 1}'
    if len(first.fields) > MAX_COLUMNS:
        raise NotSupportedError(f"{location}: A table can have at most {MAX_COLUMNS:,} columns.")
    if options.header is not False and not _is_expected(first, expected):
        _check_quotes(location, first, delimiter, options)
        if len(first.fields) == 1:
            _check_one_column(location, first, splits, expected)
    if options.header is None and (other := csv_titles.doubtful_header(records, expected)):
        skip = options.skip + other.lines_above
        raise DataError(
            f"{location}: This may be the header, or a title above the header in line {skip + 1}. "
            f"Give --skip {skip} or --header, which in COPY are (SKIP {skip}) and (HEADER)."
        )
    has_header = options.header
    if has_header is None:
        has_header = csv_titles.is_header(first.fields, [r.fields for r in records[1:]], expected)
        if has_header is None:
            skip = options.skip + first.lines_above if titles else 0
            raise _header_in_doubt(location, first.fields, skip)
        if not (has_header or expected):
            _log.warning(
                'Took the first line of "%s" for a row. If it has names, give --header.', path
            )
        elif has_header and not expected and any(map(csv_titles.DATUM.fullmatch, first.fields)):
            _log.warning('Took the first line of "%s" for names. If not, give --no-header.', path)
    if titles and has_header:
        line, count = options.skip + first.lines_above + 1, f" ({titles} lines)" * (titles > 1)
        _log.warning('Skipped the title%s above line %d of "%s".', count, line, path)
    rows = records[has_header:]
    cells, width = _columns(first.fields, rows) if has_header else (first.fields, len(first.fields))
    cells = [(cell if cell in expected else _name(cell, quote)) * has_header for cell in cells]
    names = distinct(cell or f"column{i}" for i, cell in enumerate(cells))
    unnamed = [n for n, cell in zip(names, cells, strict=True) if has_header and not cell]
    above = first.lines_above if has_header else 0
    quoted = re.compile(
        b'(?:"(?:[^"]|"")*+"(?:%s|\\s*$)){%d}' % (re.escape(delimiter.encode()), len(names))
    )
    start = head[: rows[0].lines_above + 1] if rows else head
    return CsvDialect(
        delimiter,
        quote,
        options.skip + above,
        names,
        width,
        has_header,
        unnamed * (len(names) > 1),
        quotes_all=sum(bool(quoted.match(row.text)) for row in rows) > len(rows) * MAJORITY,
        quotes_names=bool(quoted.match(first.text)),
        has_odd_start=_has_mixed_ends(skipped + start)
        or any(
            r.has_stray_quote
            for line in skipped + head[:above]
            for r in _records(line, delimiter, options)
        ),
    )


def _header_in_doubt(location: str, cells: Sequence[str], skip: int) -> DataError:
    """Return the error for a line that may be a row or a header, below `skip` lines of titles."""
    shown = ", ".join(cells if len(cells) <= _SHOWN_CELLS else [*cells[:3], "...", cells[-1]])
    also = f" For the lines above it, also give --skip {skip}, or (SKIP {skip})." if skip else ""
    return DataError(
        f"{location}: This line ({shown}) may be a header or a row. Give --header "
        f"or --no-header, or (HEADER true | false) in COPY.{also}"
    )


def _head(source: InputFile, skip: int) -> tuple[list[bytes], list[bytes]]:
    """Return the lines that are to be skipped, and the first whole lines after them."""
    head_text(source, _HEAD_BYTES)  # refuses another encoding
    lines, size = list[bytes](), 0
    for block in line_chunks(source.name, source.chunks(), "", None):
        found = LINE.finditer(block if lines else block.removeprefix(BOM))
        lines += [line[0] for line in islice(found, skip + _HEAD_LINES - len(lines))]
        size += len(block) * (len(lines) > skip)
        if len(lines) == skip + _HEAD_LINES or size > _HEAD_BYTES:
            break
    return lines[:skip], lines[skip:]


def _records(text: bytes, delimiter: str, options: FileOptions) -> Iterator[CsvRecord]:
    """Yield the records that are not blank. One with a stray quote ends with its line."""
    end, quote = delimiter.encode(), options.quote_mark
    field = csv_field(delimiter, quote, options.escape)
    whole = re.compile(
        rb"%s(?:%s%s)*+(?:\r\n|\n|\r|\Z)" % (field, re.escape(end), field), re.DOTALL
    )
    cell = re.compile(b"(%s)%s" % (field, re.escape(end)), re.DOTALL)
    at = before = 0
    was_empty_row = False
    while line := LINE.match(text, at):
        has_quotes = bool(quote) and quote.encode() in line[0]
        quoted = whole.match(text, at) if has_quotes else None
        record = (quoted or line)[0]
        body = record.rstrip(b"\r\n")
        if quoted:
            found = islice(cell.finditer(body + end), MAX_COLUMNS + 1)
            fields = [_unquoted(each[1].decode(errors="replace"), options) for each in found]
        else:
            fields = body.decode(errors="replace").split(delimiter, MAX_COLUMNS)
        if is_filled := any(map(str.strip, fields)):
            yield CsvRecord(before, fields, body, has_quotes and not quoted, was_empty_row)
        was_empty_row = len(fields) > 1 and not is_filled
        at, before = at + len(record), before + len(record.splitlines())


def _unquoted(field: str, options: FileOptions) -> str:
    quote = options.quote_mark
    if not field.removeprefix(" ").startswith(quote):
        return field
    escape = re.escape(options.escape or quote)
    return re.sub(f"{escape}(.)", r"\1", field.strip(" ")[1:-1], flags=re.DOTALL)


def _name(cell: str, quote: str) -> str:
    """Return a header's cell without the spaces around it, and the quotes that those hid."""
    name = cell.strip()
    is_quoted = cell[:1].isspace() and len(name) > 1 and name[0] == name[-1] == quote
    return name[1:-1].strip() if is_quoted else name


def _best_delimiter(
    splits: dict[str, list[CsvRecord]], options: FileOptions, expected: Sequence[str]
) -> tuple[str, int]:
    """Return the delimiter that fits best, and the number of titles when it is used."""
    titles = {
        each: csv_titles.count_titles(records, expected) if options.header is None else 0
        for each, records in splits.items()
    }

    def fit(delimiter: str) -> tuple[int, ...]:
        """Return a delimiter's rank. A comma loses a tie, since values often have commas."""
        records = splits[delimiter][titles[delimiter] :]
        if not records:  # the lines have nothing but this delimiter
            return (2,) if len(expected) != 1 else ()
        width = len(records[0].fields)
        is_even = all(len(record.fields) == width for record in records[:-1])
        fills_table = _fills(records, expected) and (width > 1 or delimiter == ",")
        splits_only_a_title = any(titles.values()) and usual_width(records[1:]) == 1
        return (
            fills_table if options.header is False else _is_expected(records[0], expected),
            width > 1 and not splits_only_a_title,
            is_even,
            not records[0].has_stray_quote,
            -titles[delimiter],
            width > 1 and delimiter != ",",
            width,
            len(records),
        )

    best = max(splits, key=fit)
    return best, titles[best]


def _fills(records: Sequence[CsvRecord], expected: Sequence[str]) -> bool:
    """Whether each record has as many fields as the table has columns."""
    return {len(record.fields) for record in records} == {len(expected)}


def _is_expected(header: CsvRecord, expected: Sequence[str]) -> bool:
    """Whether a record has nothing but the exact names of columns of the table."""
    return not header.has_stray_quote and set(header.fields) <= set(expected)


def _columns(header: list[str], rows: Sequence[CsvRecord]) -> tuple[list[str], int]:
    """Return the header's cells and the width of a row.

    The two differ if the rows end in extra delimiters. Extra ones in the header alone are dropped.
    """
    width = usual_width(rows)
    if 0 < width < len(header) and not any(map(str.strip, header[width:])):
        return header[:width], width
    extras = (row.fields[len(header) :] for row in rows if len(row.fields) == width)
    is_on_every_row = all(len(row.fields) != len(header) for row in rows)
    if width > len(header) and is_on_every_row and not all(map(any, extras)):
        return header, width
    return header, len(header)


def _check_quotes(location: str, header: CsvRecord, delimiter: str, options: FileOptions) -> None:
    """Refuse a header whose quote is not closed, or is closed only in what looks like a row."""
    counts = [line.count(delimiter.encode()) + 1 for line in header.text.splitlines() if line]
    has_rows = len(counts) > 1 and counts[0] > 1 and counts[0] >= len(header.fields)
    if header.has_stray_quote:
        raise DataError(
            f"{location}: A quote is never closed, or has text after it. {HOW_TO_UNQUOTE}."
        )
    if has_rows and counts[0] in counts[1:] and options.quote is None:
        raise DataError(
            f"{location}: A quote would join rows to the header. {HOW_TO_UNQUOTE}. {HOW_TO_QUOTE}."
        )


def _check_one_column(
    location: str, header: CsvRecord, splits: dict[str, list[CsvRecord]], expected: Sequence[str]
) -> None:
    """Raise or warn if a file that seems to have one column may be a table below a title."""
    for delimiter, records in splits.items():
        width = usual_width(rows := records[1:])
        alike = [row for row in rows if len(row.fields) == width and not row.has_stray_quote]
        if width < 2 or len(splits) == 1 or len(alike) <= len(rows) * MAJORITY:
            continue
        doubt = _one_column_or_title(location)
        is_name = COLUMN_NAME.fullmatch(header.fields[0])
        is_text = all(map(csv_titles.is_prose, alike)) or (delimiter in ";|" and is_name)
        if len(expected) > 1 or not (is_text or names_any(header.fields, expected)):
            raise DataError(doubt)
        _log.warning("%s", doubt)


def _one_column_or_title(location: str) -> str:
    return (
        f"{location}: This has one field, and most lines below it have more. If it is a title, "
        "give --skip, and if the file has one column, a --delimiter that it lacks. In COPY, they "
        "are SKIP and DELIMITER."
    )


def _has_mixed_ends(lines: Sequence[bytes]) -> bool:
    return len({line[len(line.rstrip(b"\r\n")) :] for line in lines} - {b""}) > 1
