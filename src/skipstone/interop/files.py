"""The loader behind `FROM 'file'`, COPY FROM and `skipstone load`."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from skipstone.engine.link import Link
from skipstone.errors import DataError, OperationalError, ProgrammingError
from skipstone.interop import csv_types
from skipstone.interop.csv_layout import CsvLayout, read_layout
from skipstone.interop.options import FileOptions
from skipstone.model.definitions import Column, Option
from skipstone.model.names import fold
from skipstone.model.types import VARCHAR
from skipstone.sql.quoting import exact_path, literal, literal_list
from skipstone.store.local import is_pipe

_ENDING = re.compile(r"\.(csv|tsv|txt|json|jsonl|ndjson|parquet)(\.gz|\.zst)?$", re.IGNORECASE)
_FORMATS = {"tsv": "csv", "txt": "csv", "jsonl": "json", "ndjson": "json"}
MAX_LINE_BYTES = 16 << 20


def is_file(name: str) -> bool:
    """Whether a name in FROM, which names no table, is a file for this loader."""
    return _ENDING.search(name) is not None and "://" not in name


def read_file(link: Link, path: str, must_exist: bool) -> str:
    """An item of FROM, or nothing if there is no such file and need not be."""
    if not must_exist and not _matches(path):
        return ""
    source = FileSource.find([path], FileOptions())
    # A bare call keeps DuckDB's hidden columns, such as `filename`.
    return f"({source.query(link)})" if source.format == "csv" else source.call()


@dataclass(frozen=True)
class FileSource:
    paths: list[str]
    format: str
    options: FileOptions
    from_pattern: bool

    @staticmethod
    def find(patterns: Sequence[str], options: FileOptions) -> FileSource:
        paths = [path for pattern in patterns for path in _expand(pattern)]
        formats = {options.format or _format_of(path) for path in paths}
        if len(formats) > 1:
            raise ProgrammingError(
                f"One load takes one format, not {' and '.join(sorted(formats))}."
            )
        return FileSource(paths, formats.pop(), options, any(p not in paths for p in patterns))

    def query(self, link: Link) -> str:
        """The files' rows, with the types that fit all of them."""
        if self.format != "csv":
            return f"FROM {self.call()}"
        layouts = [read_layout(path, self.options) for path in self.paths]
        source, names = self._text(layouts)
        return csv_types.typed(link, source, names)

    def query_for(
        self, link: Link, columns: Sequence[Column], names_may_differ: bool
    ) -> tuple[str, bool]:
        """The rows for an existing table, and whether they match its columns by name."""
        by_name = {fold(column.name): column for column in columns}

        def is_named(names: Iterable[str]) -> bool:
            return not names_may_differ or any(fold(name) in by_name for name in names)

        if self.format != "csv":
            source = f"FROM {self.call()}"
            return source, self.format == "json" or is_named(
                n for n, _ in link.columns(source) or ()
            )
        layouts = [read_layout(path, self.options, list(by_name)) for path in self.paths]
        source, names = self._text(layouts)
        named = layouts[0].has_header and is_named(names)
        targets = [by_name.get(fold(name)) for name in names] if named else list(columns)
        if len(targets) != len(names):
            raise DataError(
                f'The file "{self.paths[0]}" has {len(names)} columns, '
                f"and {len(columns)} are to be filled."
            )
        types = {n: t.type if t else VARCHAR for n, t in zip(names, targets, strict=True)}
        may_have_commas = any(layout.delimiter != "," for layout in layouts)
        return csv_types.for_types(link, source, types, self.options, may_have_commas), named

    def call(self) -> str:
        """DuckDB's reader, for a format that has its own types."""
        paths = literal_list(map(exact_path, self.paths))
        # A key=value folder counts as a column only where a pattern ranges over folders.
        options = "union_by_name = true" + (
            "" if self.from_pattern else ", hive_partitioning = false"
        )
        if self.format == "json":
            return f"read_json({paths}, {options}, sample_size = -1, maximum_sample_files = -1)"
        # Other writers leave NaN out of their bounds.
        return f"read_parquet({paths}, {options}, can_have_nan = true)"

    def _text(self, layouts: Sequence[CsvLayout]) -> tuple[str, list[str]]:
        """A query of every file's columns as text, matched by name."""
        names = {fold(name): name for layout in reversed(layouts) for name in layout.names}
        ordered = dict.fromkeys(names[fold(name)] for layout in layouts for name in layout.names)
        reads = [f"FROM {self._read_csv(*each)}" for each in zip(self.paths, layouts, strict=True)]
        return f"FROM ({' UNION ALL BY NAME '.join(reads)})", list(ordered)

    def _read_csv(self, path: str, layout: CsvLayout) -> str:
        options = self.options
        arguments: dict[str, Option] = {
            "auto_detect": False,
            "delim": layout.delimiter,
            "header": layout.has_header,
            "skip": layout.skip,
            "quote": options.quote,
            "escape": options.quote if options.escape is None else options.escape,
            "nullstr": options.null or "",
            "encoding": options.encoding,
            "allow_quoted_nulls": False,
            "hive_partitioning": False,
            "max_line_size": MAX_LINE_BYTES,
        }
        columns = ", ".join(f"{literal(name)}: 'VARCHAR'" for name in layout.names)
        listed = ", ".join(f"{name} = {literal(value)}" for name, value in arguments.items())
        return f"read_csv({literal(exact_path(path))}, columns = {{{columns}}}, {listed})"


def _matches(pattern: str) -> list[str]:
    path = os.path.expanduser(pattern)
    paths = [path] if os.path.exists(path) else sorted(glob.glob(path, recursive=True))
    return list(filter(os.path.isfile, paths))


def _expand(pattern: str) -> list[str]:
    if matches := _matches(pattern):
        return matches
    if os.path.isdir(os.path.expanduser(pattern)):
        raise OperationalError(f'"{pattern}" is a folder. Name its files, as in "{pattern}/*.csv".')
    if is_pipe(pattern):
        raise OperationalError(f'"{pattern}" is a pipe, and a load reads twice. Save it to a file.')
    raise OperationalError(f'No file matches "{pattern}".')


def _format_of(path: str) -> str:
    ending = match[1].lower() if (match := _ENDING.search(path)) else "csv"
    return _FORMATS.get(ending, ending)
