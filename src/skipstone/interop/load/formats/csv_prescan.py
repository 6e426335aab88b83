"""A quick pass over all the bytes of a CSV file, for what its first lines cannot tell.

It finds damage, and the cases that DuckDB would misread. A TSV file with quotes may get a second
pass, to tell whether they enclose values or are plain text.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from skipstone.errors import DataError
from skipstone.interop.load.formats.csv_sniffer import CsvDialect
from skipstone.interop.load.input_files import InputFile
from skipstone.interop.load.line_chunks import (
    HOW_TO_QUOTE,
    HOW_TO_UNQUOTE,
    MAX_LINE_BYTES,
    UnclosedQuoteError,
    count_lines,
    line_chunks,
)
from skipstone.interop.load.options import FileOptions

_log = logging.getLogger("skipstone")

# Quoted fields of a TSV file. Each pattern starts with the quote, which makes the search quick.
# DuckDB allows one space before a quoted field, and any number after it.
_OPENING = rb'"(?:(?<![^\t\r\n]")|(?<= ")(?<![^\t\r\n] "))'
_CLOSING = rb'" *+(?![^\t\r\n])'
_QUOTED = re.compile(_OPENING + rb'[^"\r\n]*+' + _CLOSING)
_ESCAPING = re.compile(_OPENING + rb'(?:[^"\r\n]*+"")++[^"\r\n]*+' + _CLOSING)
_SPANNING = re.compile(_OPENING + rb'[^"\r\n]*+[\r\n](?:[^"]++|" *+")*+' + _CLOSING + rb"[^\r\n]*+")
_NEXT_LINE = re.compile(rb"[\r\n]++([^\r\n]++)")
_ROW_NUMBER = re.compile("[0-9]{1,18}")


class PrescanResult(NamedTuple):
    """What a pass over a CSV file has found.

    Attributes:
        dialect: The final one. Quotes may have turned out to be plain text.
        ends_in_delimiter: Whether some line may end in the delimiter.
        has_empty_string: Whether some field may be "".
        needs_copy: Whether DuckDB would misread the file, and must get a copy of its valid records.
        longest_chunk: A length that no record exceeds.
    """

    dialect: CsvDialect
    ends_in_delimiter: bool
    has_empty_string: bool
    needs_copy: bool
    longest_chunk: int = MAX_LINE_BYTES


def prescan(source: InputFile, dialect: CsvDialect, options: FileOptions) -> PrescanResult:
    """Read a file to its end. Raise DataError if it is cut off or has an overlong line."""
    ends_in_delimiter = has_empty_string = has_quotes = False
    needs_copy, longest = dialect.has_odd_start, 0
    try:
        for chunk in _chunks(source, dialect):
            longest = max(longest, len(chunk))
            ends_in_delimiter = ends_in_delimiter or _ends_in(chunk, dialect.delimiter.encode()[-1])
            if dialect.quote and dialect.quote.encode() in chunk:
                has_quotes = True
                may_be_empty, may_reopen = _check_quotes(chunk, dialect)
                has_empty_string |= may_be_empty
                needs_copy |= may_reopen
            if options.spells_null and dialect.width == 1:  # DuckDB would skip the empty strings
                needs_copy = needs_copy or b"" in chunk.splitlines()
    except UnclosedQuoteError:
        if source.compression or not options.rejects:
            raise
        prescan(source, replace(dialect, quote=""), replace(options, quote=""))
        return PrescanResult(
            dialect, ends_in_delimiter=True, has_empty_string=True, needs_copy=True
        )
    may_guess = options.delimiter is None  # a user who gives it may be loading COPY TO's output
    is_quoting = dialect.quotes_all or dialect.quotes_names
    may_be_text = dialect.delimiter == "\t" and options.quote is None and not is_quoting
    if (
        has_quotes
        and may_be_text
        and dialect.width > 1
        and _quotes_are_text(source, dialect, may_guess)
    ):
        dialect = replace(dialect, quote="")
    return PrescanResult(dialect, ends_in_delimiter, has_empty_string, needs_copy, longest)


def _chunks(source: InputFile, dialect: CsvDialect) -> Iterator[bytes]:
    return line_chunks(source.name, source.chunks(), dialect.quote, dialect.delimiter, dialect.skip)


def _ends_in(chunk: bytes, byte: int) -> bool:
    """Whether any line of the chunk has this last byte."""
    codes = np.frombuffer(chunk, np.uint8)
    is_end = codes[1:] == ord("\n")
    if b"\r" in chunk:
        is_end |= codes[1:] == ord("\r")
    return chunk[-1] == byte or bool((is_end & (codes[:-1] == byte)).any())


def _check_quotes(chunk: bytes, dialect: CsvDialect) -> tuple[bool, bool]:
    """Return whether some field may be `""`, and whether some may be like `"a" "b"`.

    Doubled quotes in a value seldom look like the first. DuckDB drops quotes from the second.
    """
    if len(quote := dialect.quote.encode()) > 1:
        return True, _may_reopen_quote(chunk, dialect)
    codes = np.frombuffer(b"\n%s\n" % chunk, np.uint8)
    quotes = np.flatnonzero(codes == quote[0])
    after = codes[quotes + 1]
    pairs, spaced = quotes[after == quote[0]], quotes[after == ord(" ")]
    is_edge = np.zeros(256, bool)
    is_edge[list(b"\r\n " + dialect.delimiter.encode())] = True
    has_empty_string = bool((is_edge[codes[pairs - 1]] & is_edge[codes[pairs + 2]]).any())
    # This spares most chunks the slower search.
    after_space = codes[spaced + 2]
    is_suspect = ((after_space == ord(" ")) | (after_space == quote[0])).any()
    return has_empty_string, bool(is_suspect) and _may_reopen_quote(chunk, dialect)


def _may_reopen_quote(chunk: bytes, dialect: CsvDialect) -> bool:
    """Whether spaces and another quote follow a quote that does not start a field."""
    quote, edges = re.escape(dialect.quote.encode()), re.escape(dialect.delimiter.encode())
    reopening = rb"%s (?<![\r\n%s]%s ) *%s" % (quote, edges, quote, quote)
    return dialect.delimiter != " " and re.search(reopening, chunk) is not None


def _count_up(cells: Sequence[str]) -> bool:
    """Whether the cells are consecutive whole numbers, as 7, 8 and 9 are."""
    are_numbers = all(map(_ROW_NUMBER.fullmatch, cells))
    return are_numbers and all(int(one) + 1 == int(other) for one, other in pairwise(cells))


def _quotes_are_text(source: InputFile, dialect: CsvDialect, may_guess: bool) -> bool:
    """Whether a TSV file quotes nothing, and has quotes that would join rows into one.

    That is so if the lines between such quotes are as wide as a row, and some column numbers them
    and the next row consecutively. Lines of that width without such numbers may as well be one
    value, and are an error. So they are if some field is quoted within one line, or if `may_guess`
    is false. A doubled quote, or any other value of several lines, shows that the file does quote.
    """
    lines, joining, is_doubtful = 0, 0, not may_guess
    for chunk in _chunks(source, dialect):
        if b'""' in chunk and _ESCAPING.search(chunk):
            return False
        for found in _SPANNING.finditer(chunk):
            start = max(chunk.rfind(end, 0, found.start()) for end in (b"\n", b"\r")) + 1
            joined = filter(None, chunk[start : found.end()].splitlines())
            rows = [row.decode(errors="replace").split("\t") for row in joined]
            if any(len(row) != dialect.width for row in rows):
                return False
            below = _NEXT_LINE.match(chunk, found.end())
            rows.append(below[1].decode(errors="replace").split("\t") if below else [])
            is_doubtful |= not any(map(_count_up, zip(*rows, strict=False)))
            joining = joining or lines + count_lines(chunk[:start]) + 1
        is_doubtful = is_doubtful or bool(_QUOTED.search(chunk))
        lines += count_lines(chunk)
    if not joining:
        return False
    doubt = f'"{source.name}", line {joining}: A quote would join several rows into one'
    if is_doubtful:
        raise DataError(f"{doubt}. {HOW_TO_UNQUOTE}. {HOW_TO_QUOTE}.")
    _log.warning("%s, so quotes were read as plain text. %s.", doubt, HOW_TO_QUOTE)
    return True
