"""CSV and TSV files. DuckDB is told their layout, and reads every field as text."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

from skipstone.engine.link import Columns, Link
from skipstone.interop.csv_layout import CsvLayout, read_layout
from skipstone.interop.inputs import Input
from skipstone.interop.names import loose
from skipstone.interop.reading import Reading, Text
from skipstone.interop.records import Kind, Records, csv_field, csv_records
from skipstone.model.definitions import Option
from skipstone.model.names import fold
from skipstone.model.text import counted
from skipstone.model.types import VARCHAR
from skipstone.sql.quoting import exact_path, identifier, literal, literal_list
from skipstone.store.outside import side_by_side

MAX_LINE_BYTES = 16 << 20


class CsvReading(Reading):
    def look_at_heads(self) -> None:
        expected = [column.name for column in self.expected]
        read = partial(read_layout, options=self.options, expected=expected)
        layouts = _alike_named(side_by_side(read, self.inputs, self.inputs[0].name))
        self._given = list(zip(self.inputs, layouts, strict=True))
        self._layouts = {each.path: layout for each, layout in self._given}
        self._copies: set[str] = set()

    def _own_columns(self, link: Link) -> Columns:
        layouts = [layout for _, layout in self._given]
        names = {fold(name): name for layout in reversed(layouts) for name in layout.names}
        ordered = dict.fromkeys(names[fold(name)] for layout in layouts for name in layout.names)
        self.has_names = layouts[0].has_header
        self.delimiters = frozenset(layout.delimiter for layout in layouts)
        self.quotes_all = all(layout.quotes_all for layout in layouts)
        self.unnamed = {name for layout in layouts for name in layout.unnamed}
        self.skips_empty_rows = len(ordered) > 1 and not self.options.keep_empty_rows
        self.texts = {name: Text(identifier(name)) for name in ordered}
        return [(name, VARCHAR) for name in ordered]

    def records(self, link: Link, at: int) -> Records:
        source, layout = self._given[at]
        pattern = csv_records(self._field(layout), layout.delimiter, len(layout.names))
        return Records(source, pattern, layout.skip, layout.has_header)

    def fault(self, records: Records, at: int, number: int) -> str:
        layout = self._given[at][1]
        if records.kinds[number] == Kind.UNREADABLE:
            return "A quote is never closed, or has text after it"
        end = layout.delimiter.encode()
        field = re.compile(self._field(layout) + re.escape(end), re.DOTALL)
        found, names = len(field.findall(records.text(number) + end)), layout.names
        counts = f"It has {counted(found, 'field')}, and should have {len(names)}"
        if found < len(names):
            return f'{counts}, so it lacks column "{names[found]}"'
        return f'{counts}, the last being column "{names[-1]}"'

    def use_copy(self, at: int, path: str) -> None:
        self.inputs[at] = replace(self.inputs[at], path=path, compression=None)
        self._copies.add(path)
        self._layouts[path] = replace(self._given[at][1], skip=0, has_header=False)

    def _field(self, layout: CsvLayout) -> bytes:
        return csv_field(layout.delimiter, self.options.quote, self.options.escape)

    def _calls(
        self, link: Link, inputs: Sequence[Input]
    ) -> Iterator[tuple[str, Sequence[str], Sequence[Input]]]:
        options = self.options
        for (layout, compression), group in groupby(
            inputs, lambda each: (self._layouts[each.path], each.compression)
        ):
            arguments: dict[str, Option] = {
                "auto_detect": False,
                "delim": layout.delimiter,
                "header": layout.has_header,
                "skip": layout.skip,
                "quote": options.quote,
                "escape": options.quote if options.escape is None else options.escape,
                "nullstr": options.null or "",
                "compression": compression or "none",
                "allow_quoted_nulls": False,
                "hive_partitioning": False,
                "max_line_size": MAX_LINE_BYTES,
            }
            alike = list(group)
            if alike[0].path in self._copies:  # DuckDB would go by a line end inside quotes
                arguments["new_line"] = "\\n"
            files = literal_list(exact_path(each.path) for each in alike)
            columns = ", ".join(f"c{at}: 'VARCHAR'" for at in range(len(layout.names)))
            listed = ", ".join(f"{name} = {literal(value)}" for name, value in arguments.items())
            yield f"read_csv({files}, columns = {{{columns}}}, {listed})", layout.names, alike


def _alike_named(layouts: Sequence[CsvLayout]) -> Iterator[CsvLayout]:
    """Each column gets the spelling of the first file that has it."""
    first: dict[str, str] = {}
    for layout in layouts:
        if len(set(map(loose, layout.names))) == len(layout.names):
            layout = replace(layout, names=[first.setdefault(loose(n), n) for n in layout.names])
        yield layout
