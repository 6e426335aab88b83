"""The sources of rows that a task reads. Each comes in parts, of which a task may get any."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from skipstone.cluster.tasks.shuffle_data import ShuffleBlock, ShuffleReader, WireCodec
from skipstone.engine.cursor import EngineCursor
from skipstone.errors import Error
from skipstone.model.state.deletion_vectors import DeletedRows
from skipstone.model.values.types import SqlType
from skipstone.plan.expr.duckdb_ast import UnplannableError
from skipstone.plan.pruning.zone_pruning import RowGroupSelection
from skipstone.sql.codegen.projection import Projection
from skipstone.sql.codegen.storage_encoding import decode, encode, from_arrow
from skipstone.sql.quoting import literal_list
from skipstone.table.caches.memtable import MemtableBatch, Slice
from skipstone.table.executor import TableScan
from skipstone.table.file_context import FileContext
from skipstone.table.scan.scanner import FileScanner, in_order

_numbers = itertools.count()


class InputReader:
    """The SQL that inputs make for it can run on the link for as long as it lives."""

    def __init__(self, file_context: FileContext, cursor: EngineCursor, seal: WireCodec) -> None:
        self.file_context, self.cursor, self.seal = file_context, cursor, seal
        self.scanner = FileScanner(file_context, cursor)
        self.streams: list[ShuffleReader] = []

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """An error that a stream has caused is raised as it was."""
        try:
            yield
        except Error as error:
            raise next((each.failure for each in self.streams if each.failure), error) from None


class InputSplit(NamedTuple):
    """The least of an input that can go to a worker. `home` is a file's path, or any number."""

    home: str | int
    rows: int
    parts: Sequence[Any]


@dataclass(frozen=True)
class TaskInput:
    types: Sequence[SqlType]
    name: str = field(default_factory=lambda: f"input_{next(_numbers)}", kw_only=True)

    def query(self, parts: Sequence[Any], reading: InputReader | None) -> str:
        if parts and reading:
            return self._query(parts, reading)
        nulls = (
            decode(f"CAST(NULL AS {t.text})", t) if t.collation else f"CAST(NULL AS {t.text})"
            for t in self.types
        )
        return f"SELECT {', '.join(nulls)} LIMIT 0"

    def _query(self, parts: Sequence[Any], reading: InputReader) -> str:
        """Here the one part is a query, which only the coordinator can run."""
        return str(parts[0])


@dataclass(frozen=True)
class TableRows(TaskInput):
    """Its parts are files of a layout, and slices of the log."""

    projection: Projection
    deleted: DeletedRows
    is_pruned: bool

    @staticmethod
    def of(scan: TableScan, types: Sequence[SqlType]) -> TableRows:
        deleted = DeletedRows(map(replace, scan.deleted.records))  # without what they have cached
        return TableRows(types, scan.projection, deleted, scan.is_pruned)

    def _query(self, parts: Sequence[Any], reading: InputReader) -> str:
        files = [each for each in parts if isinstance(each, RowGroupSelection)]
        log = [each for each in parts if isinstance(each, Slice)]
        return reading.scanner.scan(self.projection, self.deleted, files, log, None, self.is_pruned)


def portions_of(scan: TableScan) -> list[InputSplit]:
    found = []
    sources = in_order(scan.selections, scan.log)
    for is_log, alike in itertools.groupby(sources, lambda each: isinstance(each, Slice)):
        files, log = [], []
        for each in alike:
            if isinstance(each, RowGroupSelection):
                files += each.apart()
            else:
                log.append(
                    Slice(MemtableBatch(each.segment.first_row, each.segment.rows), each.ids)
                )
        found += [InputSplit(0, sum(len(each.ids) for each in log), log)] if is_log else []
        found += [InputSplit(file.files()[0].path, file.rows(), [file]) for file in files]
    return found


def foreign_paths(selections: Iterable[RowGroupSelection]) -> Iterator[str]:
    """Of the files that are not the lake's."""
    foreign = (each for each in selections if each.manifest.files[0].foreign)
    return (file.path for each in foreign for file in each.files())


class FileRows(NamedTuple):
    """Of a file as DuckDB's readers name it. Only of Parquet can it be just some `rows`."""

    pattern: str
    rows: range | None = None


@dataclass(frozen=True)
class FileFunctionInput(TaskInput):
    """A call of `function` on a list of files, with `options` after it."""

    function: str
    options: str

    def _query(self, parts: Sequence[FileRows], reading: InputReader) -> str:
        queries = []
        for rows, alike in itertools.groupby(_joined(parts), lambda each: each.rows):
            files = literal_list(each.pattern for each in alike)
            test = rows and f" WHERE file_row_number BETWEEN {rows.start} AND {rows.stop - 1}"
            queries.append(f"FROM {self.function}({files}, {self.options}){test or ''}")
        return " UNION ALL ".join(queries)


def _joined(parts: Sequence[FileRows]) -> list[FileRows]:
    joined = list(parts[:1])
    for part in parts[1:]:
        pattern, rows = joined[-1]
        if pattern == part.pattern and rows and part.rows and rows.stop == part.rows.start:
            joined[-1] = FileRows(pattern, range(rows.start, part.rows.stop))
        else:
            joined.append(part)
    return joined


@dataclass(frozen=True)
class ShuffleInput(TaskInput):
    """Its parts are pieces, of the columns that `for_arrow` gives."""

    def _query(self, parts: Sequence[ShuffleBlock], reading: InputReader) -> str:
        reading.streams.append(
            stream := ShuffleReader(parts, reading.seal, reading.file_context.store.place)
        )
        registered = reading.cursor.register_stream(stream, sum(each.rows for each in parts))
        return self.of_lent(reading.scanner.hold(registered))

    def of_lent(self, name: str) -> str:
        items = (_from_arrow(f"c{at}", type_) for at, type_ in enumerate(self.types))
        return f"SELECT {', '.join(items)} FROM {name}"


def for_arrow(names: Sequence[str], types: Sequence[SqlType]) -> str:
    """A select list that Arrow carries unchanged."""
    for part in (part for type_ in types for part in type_.walk()):
        if part.id == "variant" or part.text == "AGGREGATE_STATE":
            raise UnplannableError(f"{part.text} cannot be sent")
    values = (n if t.id == "hugeint" else encode(n, t) for n, t in zip(names, types, strict=True))
    return ", ".join(f"{value} AS c{at}" for at, value in enumerate(values))


def _from_arrow(name: str, type_: SqlType) -> str:
    is_sum = type_.id == "hugeint"  # which Arrow holds exactly, and faster than Parquet's form
    return f"CAST({name} AS HUGEINT)" if is_sum else decode(from_arrow(name, type_), type_)
