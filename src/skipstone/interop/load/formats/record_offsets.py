"""Cuts a text file into records, to name a bad line or to set it aside.

A record is a line, or several lines that quotes join. A load cuts a file up only once something is
wrong with it. `Records` does so with one regular expression, and runs no Python code for a valid
record. The pattern for a CSV field, which the sniffer also uses, is here too.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from enum import IntEnum
from itertools import chain, compress, islice, repeat
from operator import attrgetter, itemgetter, methodcaller
from typing import IO

import numpy as np
from numpy.typing import NDArray

from skipstone.interop.load.input_files import BOM, InputFile
from skipstone.interop.load.line_chunks import LINE, MAX_LINE_BYTES, count_lines
from skipstone.model.values.zone_maps import Mask

_END = rb"(?:\r\n|\n|\r|\Z)"
_LINE = rb"[^\r\n]*+"
_CHUNK_BYTES = 16 << 20
_SHOWN_BYTES = 200
_NOTHING = rb"(?!)"


class RecordKind(IntEnum):
    """What a record is. Each value is the number of its group in the pattern."""

    VALID = 1
    BLANK = 2
    MISCOUNTED = 3
    UNREADABLE = 4


def _pattern(valid: bytes, blank: bytes, miscounted: bytes) -> re.Pattern[bytes]:
    kinds = b"|".join(b"(%s)" % each for each in (valid, blank, miscounted, _LINE))
    return re.compile(rb"(?!\Z)(?:%s)%s" % (kinds, _END), re.DOTALL)


JSON_LINES = _pattern(rb"[ \t]*+[^\s]" + _LINE, rb"[ \t]*+", _NOTHING)


def csv_field(delimiter: str, quote: str, escape: str | None) -> bytes:
    """Return a pattern for one field as DuckDB reads it: a quote counts only at its start."""
    end, mark = re.escape(delimiter.encode()), re.escape(quote.encode())
    is_short = len(delimiter.encode()) == 1
    plain = rb"[^\r\n%s]*+" % end if is_short else rb"(?:(?!%s)[^\r\n])*+" % end
    if not quote:
        return plain
    inside = rb"(?:[^%s]++|%s%s)*+" % (mark, mark, mark)
    if escape not in (None, "", quote):
        sign = re.escape(str(escape).encode())
        inside = rb"(?:[^%s%s]++|%s.)*+" % (mark, sign, sign)
    space = b"" if delimiter == " " else b" "
    before, after = (space + b"?", space + b"*+") if space else (b"", b"")
    return rb"(?:%s%s%s%s%s|(?!%s%s)%s)" % (before, mark, inside, mark, after, before, mark, plain)


def csv_records(field: bytes, delimiter: str, columns: int, width: int) -> re.Pattern[bytes]:
    """Return the pattern that cuts a CSV file into records.

    A valid row has `width` fields, of which those after the first `columns` are empty.
    """
    end = re.escape(delimiter.encode())
    valid = rb"%s(?:%s%s){%d}(?:%s){%d}" % (field, end, field, columns - 1, end, width - columns)
    return _pattern(valid, rb"(?:[ \t\x1a]|%s)*+" % end, rb"%s(?:%s%s)*+" % (field, end, field))


def line_message(name: str, line: int, cause: str, text: bytes) -> str:
    """Return the message for a malformed record."""
    return f'"{name}", line {line}: {cause}: {text[:_SHOWN_BYTES].decode(errors="replace")}'


def first_malformed(
    source: InputFile, pattern: re.Pattern[bytes], skip: int, has_header: bool, among: int | None
) -> tuple[int, RecordKind, bytes] | None:
    """Return the line, kind and text of the first malformed record, and read no further.

    With `among`, only that many records at the start are looked at.
    """
    rest, line, to_skip = b"", 1, [LINE] * skip + [pattern] * has_header
    # Twice the longest line, so that each record that starts in the first half is whole.
    chunks = source.chunks(2 * MAX_LINE_BYTES)
    while (chunk := next(chunks, b"")) or rest:
        text, at = rest + chunk if rest or line > 1 else chunk.removeprefix(BOM), 0
        limit = max(len(text) - MAX_LINE_BYTES, 0) if len(chunk) >= MAX_LINE_BYTES else len(text)
        while to_skip and (skipped := to_skip.pop(0).match(text, at)):
            at = skipped.end()
        for record in islice(pattern.finditer(text, at), among):
            if record.start() >= limit:
                break
            if (kind := record.lastindex or 0) > RecordKind.BLANK:
                return line + count_lines(text[:at]), RecordKind(kind), record[0].rstrip(b"\r\n")
            at = record.end()
        if among:
            break
        rest, line = text[at:], line + count_lines(text[:at])
    return None


class Records:
    """The kinds and byte offsets of a file's records, after `skip` lines and perhaps a header.

    When records are written out, an empty line that is a row becomes `empty`.
    """

    def __init__(
        self,
        source: InputFile,
        pattern: re.Pattern[bytes],
        skip: int = 0,
        has_header: bool = False,
        empty: bytes = b"",
    ) -> None:
        self._bytes, self._temp_files = source.mapped(), source.temp_files
        self._pattern, self._empty = pattern, empty
        self._start = len(BOM) * (self._bytes[: len(BOM)] == BOM)
        for line in islice(LINE.finditer(self._bytes, self._start), skip):
            self._start = line.end()
        self.header = b""
        if has_header and (header := pattern.match(self._bytes, self._start)):
            self.header, self._start = header[0], header.end()
        self.kinds = np.fromiter(map(attrgetter("lastindex"), self._matches()), np.uint8)
        ends = map(methodcaller("end"), self._matches())
        self._bounds: NDArray[np.int64] = np.fromiter(chain([self._start], ends), np.int64)

    @property
    def valid(self) -> NDArray[np.intp]:
        """The numbers of the records that are rows."""
        return np.flatnonzero(self.kinds == RecordKind.VALID)

    @property
    def are_malformed(self) -> Mask:
        return np.asarray(self.kinds > RecordKind.BLANK)

    def text(self, number: int) -> bytes:
        return self._bytes[self._bounds[number] : self._bounds[number + 1]].rstrip(b"\r\n")

    def line(self, number: int) -> int:
        """Return the line on which a record starts, counted from 1."""
        end = int(self._bounds[number])
        starts = range(0, end, _CHUNK_BYTES)
        counts = (
            sum(self._bytes[at : min(at + _CHUNK_BYTES, end)].count(mark) for at in starts)
            for mark in (b"\n", b"\r")
        )
        return 1 + next(filter(None, counts), 0)

    def copy_of_valid(self) -> str:
        """Write the valid records to a temporary file, and return its path."""
        with self._temp_files.writer(path := self._temp_files.new_path()) as copy:
            self.write(copy, self.kinds == RecordKind.VALID)
        return path

    def write(self, file: IO[bytes], chosen: Mask) -> None:
        """Write the chosen records, all with the same kind of line end."""
        matches = compress(self._matches(), chosen.tobytes())
        bodies: Iterator[bytes] = map(methodcaller("rstrip", b"\r\n"), map(itemgetter(0), matches))
        if self._empty:
            bodies = (body or self._empty for body in bodies)
        file.writelines(chain.from_iterable(zip(bodies, repeat(b"\n"), strict=False)))

    def _matches(self) -> Iterator[re.Match[bytes]]:
        return self._pattern.finditer(self._bytes, self._start)
