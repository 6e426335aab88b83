"""Reads CSV and TSV files. DuckDB is told their dialect, and reads every field as text.

The dialect (delimiter, quote, header) comes from csv_sniffer.py, and csv_prescan.py checks it
against the whole file. For a file that DuckDB would misread, the reader raises DataError. The
loader then names the bad line, or goes on with a temporary copy of the valid records.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from skipstone.common.formatting import counted
from skipstone.common.identifiers import fold_case
from skipstone.engine.cursor import Columns, EngineCursor
from skipstone.errors import DataError
from skipstone.interop.load.column_matching import normalized_name
from skipstone.interop.load.formats.base import FormatReader
from skipstone.interop.load.formats.csv_prescan import PrescanResult, prescan
from skipstone.interop.load.formats.csv_sniffer import CsvDialect, sniff_dialect
from skipstone.interop.load.formats.record_offsets import (
    RecordKind,
    Records,
    csv_field,
    csv_records,
    first_malformed,
    line_message,
)
from skipstone.interop.load.inference.value_profile import UntypedColumn
from skipstone.interop.load.input_files import InputFile
from skipstone.interop.load.line_chunks import HOW_TO_UNQUOTE, MAX_LINE_BYTES
from skipstone.model.schema.definitions import Option
from skipstone.model.values.types import VARCHAR
from skipstone.sql.lexer.size_limits import check_columns
from skipstone.sql.quoting import exact_path, identifier, literal, literal_list
from skipstone.store.backend.external_files import in_parallel

_SHORT_LINE_BYTES = 4 << 20
_FIRST_RECORDS = 100_000
_NO_NULL_TEXT = "\n"  # as DuckDB's `nullstr`: no field without quotes can be this


class CsvReader(FormatReader):
    """The reader of CSV and TSV files, each of which may have its own dialect and columns."""

    def inspect_files(self) -> None:
        expected = [column.name for column in self.expected]

        def read(source: InputFile) -> PrescanResult:
            return prescan(source, sniff_dialect(source, self.options, expected), self.options)

        self._prescans = in_parallel(read, self.inputs, self.inputs[0].name)
        dialects = _alike_named([each.dialect for each in self._prescans])
        self._given = list(zip(self.inputs, dialects, strict=True))
        self._dialects = {each.path: dialect for each, dialect in self._given}
        self._copies: set[str] = set()
        # With smaller buffers, one thread parses while another unpacks. The prescan's lengths are
        # unsure where quotes have an escape of their own.
        are_short = all(each.longest_chunk < _SHORT_LINE_BYTES // 4 for each in self._prescans)
        self._has_short_lines = are_short and self.options.escape is None
        # Where no field is "", the widths can be checked as the rows are read, at no cost.
        self._has_no_null_text = (
            not any(self.options.null)
            and any(each.ends_in_delimiter for each in self._prescans)
            and all(1 < each.dialect.width == len(each.dialect.names) for each in self._prescans)
            and not any(each.has_empty_string for each in self._prescans)
        )

    def _own_columns(self, cursor: EngineCursor) -> Columns:
        dialects = [dialect for _, dialect in self._given]
        names = {fold_case(name): name for dialect in reversed(dialects) for name in dialect.names}
        check_columns(len(names))
        if not self._copies:
            self._check_widths(cursor)
        ordered = dict.fromkeys(
            names[fold_case(name)] for dialect in dialects for name in dialect.names
        )
        self.has_names = dialects[0].has_header
        self.delimiters = frozenset(dialect.delimiter for dialect in dialects)
        self.quotes_all = all(dialect.quotes_all for dialect in dialects)
        self.unnamed = {name for dialect in dialects for name in dialect.unnamed}
        # Where NULL is spelled out, a row of NULLs is no line of delimiters.
        keeps_empty_rows = self.options.keep_empty_rows or any(self.options.null)
        self.skips_empty_rows = len(ordered) > 1 and not keeps_empty_rows
        self.texts = {name: UntypedColumn(identifier(name)) for name in ordered}
        return [(name, VARCHAR) for name in ordered]

    def _check_widths(self, cursor: EngineCursor) -> None:
        """Raise DataError unless DuckDB can be trusted with the files as they are.

        DuckDB overlooks extra fields that are NULL. So the files that may have some are read once
        with a `nullstr` that no field matches.
        """
        unsure = []
        for source, found in zip(self.inputs, self._prescans, strict=True):
            if found.needs_copy:
                raise DataError(
                    f'"{source.name}" has a stray quote, blank lines or mixed line ends.'
                )
            if (
                found.ends_in_delimiter
                or any(self.options.null)
                or found.dialect.width > len(found.dialect.names)
            ):
                unsure.append(source)
        for dialect, alike in self._groups([] if self._has_no_null_text else unsure):
            call = self._call(dialect, alike, dialect.width, [_NO_NULL_TEXT])
            cursor.run(f"SELECT count(*) FROM {call}")

    def records(self, cursor: EngineCursor, at: int) -> Records:
        source, dialect = self._given[at]
        empty = dialect.quote.encode() * 2 if self.options.spells_null else b""
        return Records(source, self._pattern(dialect), dialect.skip, dialect.has_header, empty)

    def check_records(self, at: int) -> None:
        source, dialect = self._given[at]
        among = None if source.compression else _FIRST_RECORDS  # `records` would unpack to disk
        pattern = self._pattern(dialect)
        if found := first_malformed(source, pattern, dialect.skip, dialect.has_header, among):
            line, kind, text = found
            raise DataError(line_message(source.name, line, self._cause(dialect, kind, text), text))

    def rejection_cause(self, records: Records, at: int, number: int) -> str:
        return self._cause(
            self._given[at][1], RecordKind(records.kinds[number]), records.text(number)
        )

    def _cause(self, dialect: CsvDialect, kind: RecordKind, text: bytes) -> str:
        if kind == RecordKind.UNREADABLE:
            return f"A quote is never closed, or has text after it. {HOW_TO_UNQUOTE}"
        end = dialect.delimiter.encode()
        field = re.compile(self._field(dialect) + re.escape(end), re.DOTALL)
        found, names = field.subn(b"", text + end)[1], dialect.names
        counts = f"It has {counted(found, 'field')}, and should have {len(names)}"
        if found < len(names):
            return f'{counts}, so it lacks column "{names[found]}"'
        if dialect.width > len(names):
            return f"{counts} and then end in a delimiter, as the other rows do"
        hint = "If the header is further down, give --skip, which in COPY is SKIP"
        return f'{counts}, the last being column "{names[-1]}". {hint}'

    def use_copy(self, at: int, path: str) -> None:
        self.inputs[at] = replace(self.inputs[at], path=path, compression=None)
        self._copies.add(path)
        self._dialects[path] = replace(self._given[at][1], skip=0, has_header=False)

    def _field(self, dialect: CsvDialect) -> bytes:
        return csv_field(dialect.delimiter, dialect.quote, self.options.escape)

    def _pattern(self, dialect: CsvDialect) -> re.Pattern[bytes]:
        return csv_records(
            self._field(dialect), dialect.delimiter, len(dialect.names), dialect.width
        )

    def _calls(
        self, cursor: EngineCursor, inputs: Sequence[InputFile]
    ) -> Iterator[tuple[str, Sequence[str], Sequence[InputFile]]]:
        for dialect, alike in self._groups(inputs):
            null = [_NO_NULL_TEXT] if self._has_no_null_text else self.options.null or [""]
            yield self._call(dialect, alike, len(dialect.names), null), dialect.names, alike

    @property
    def has_lone_texts(self) -> bool:
        return len(self.file_column_names) == 1

    def _value(self, inputs: Sequence[InputFile], at: int) -> str:
        return f"nullif(c{at}, '')" if self._has_no_null_text else f"c{at}"

    def _groups(self, inputs: Sequence[InputFile]) -> Iterator[tuple[CsvDialect, list[InputFile]]]:
        """Yield the runs of files that one call can read."""
        runs = groupby(inputs, lambda each: (self._dialects[each.path], each.compression))
        return ((dialect, list(alike)) for (dialect, _), alike in runs)

    def _call(
        self, dialect: CsvDialect, alike: Sequence[InputFile], width: int, null: Sequence[str]
    ) -> str:
        """Return a call of read_csv that gives `width` text columns, with `null` as NULL."""
        escape = self.options.escape
        is_short = self._has_short_lines and alike[0].compression
        line_bytes = _SHORT_LINE_BYTES if is_short else MAX_LINE_BYTES
        arguments: dict[str, Option] = {
            "auto_detect": False,
            "delim": dialect.delimiter,
            "header": dialect.has_header,
            "skip": dialect.skip,
            "quote": dialect.quote,
            "escape": dialect.quote if escape is None else escape,
            "compression": alike[0].compression or "none",
            "allow_quoted_nulls": False,
            "hive_partitioning": False,
            "max_line_size": line_bytes,
            "buffer_size": 2 * line_bytes,
        }
        if alike[0].path in self._copies:  # DuckDB would go by a line end inside quotes
            arguments["new_line"] = "\\n"
        files = literal_list(exact_path(each.path) for each in alike)
        columns = ", ".join(f"c{at}: 'VARCHAR'" for at in range(width))
        listed = ", ".join(f"{name} = {literal(value)}" for name, value in arguments.items())
        return (
            f"read_csv({files}, columns = {{{columns}}}, nullstr = {literal_list(null)}, {listed})"
        )


def _alike_named(dialects: Sequence[CsvDialect]) -> Iterator[CsvDialect]:
    """Yield the dialects with each column spelled as in the first file that has it."""
    first: dict[str, str] = {}
    for dialect in dialects:
        if len(set(map(normalized_name, dialect.names))) == len(dialect.names):
            dialect = replace(
                dialect, names=[first.setdefault(normalized_name(n), n) for n in dialect.names]
            )
        yield dialect
