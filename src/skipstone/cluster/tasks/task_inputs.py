"""The sources of rows that a worker's task can read: tables, external files and shuffle data.

An input says how to read, and its parts say what: files, slices of the log, or shuffle blocks
(batches of rows that an earlier step of the query has stored). A task may get any subset of an
input's parts, for which the input then gives the SQL.
"""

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
from skipstone.table.caches.memtable import BatchSlice, MemtableBatch
from skipstone.table.executor import TableScan
from skipstone.table.file_context import FileContext
from skipstone.table.scan.scanner import FileScanner, in_id_order
from skipstone.table.scan_cache.cache import ScanCache
from skipstone.table.scan_cache.cached_scans import CacheReader

_numbers = itertools.count()


class InputReader:
    """Opens a task's inputs on one cursor.

    The SQL that the inputs return refers to data that is registered through this object. Keep the
    object alive until that SQL has run.
    """

    def __init__(
        self,
        file_context: FileContext,
        cursor: EngineCursor,
        codec: WireCodec,
        scan_cache: ScanCache | None = None,
    ) -> None:
        self.file_context, self.cursor, self.codec = file_context, cursor, codec
        self.scanner = FileScanner(file_context, cursor)
        if scan_cache and scan_cache.is_enabled:
            self.scanner.cache_reader = CacheReader(scan_cache, cursor)
        self.streams: list[ShuffleReader] = []

    @contextmanager
    def original_errors(self) -> Iterator[None]:
        """Raise a shuffle reader's own exception in place of DuckDB's, which has only its text."""
        try:
            yield
        except Error as error:
            if self.scanner.cache_reader:
                self.scanner.cache_reader.check_failure(error)
            raise next((each.failure for each in self.streams if each.failure), error) from None


class InputSplit(NamedTuple):
    """The smallest share of one input that can go to a worker.

    Attributes:
        affinity: Picks the preferred worker. It is the path of the file that is read, or any
            number.
    """

    affinity: str | int
    rows: int
    parts: Sequence[Any]


@dataclass(frozen=True)
class TaskInput:
    """A source of rows with columns of these `types`. A fragment's SQL refers to it by `name`.

    The base class is for rows that only the coordinator can read: its one part is a query's SQL.
    """

    types: Sequence[SqlType]
    name: str = field(default_factory=lambda: f"input_{next(_numbers)}", kw_only=True)

    def query(self, parts: Sequence[Any], reader: InputReader | None) -> str:
        """Return a query of the rows of these parts. It gives none without parts or reader."""
        if parts and reader:
            return self._query(parts, reader)
        nulls = (
            decode(f"CAST(NULL AS {t.text})", t) if t.collation else f"CAST(NULL AS {t.text})"
            for t in self.types
        )
        return f"SELECT {', '.join(nulls)} LIMIT 0"

    def _query(self, parts: Sequence[Any], reader: InputReader) -> str:
        """Return a query of one or more parts. Each subclass has its own kind of part."""
        return str(parts[0])


@dataclass(frozen=True)
class TableInput(TaskInput):
    """A scan of a table's live rows. Its parts are files of one layout, and slices of the log."""

    projection: Projection
    deleted: DeletedRows
    is_pruned: bool

    @staticmethod
    def from_scan(scan: TableScan, types: Sequence[SqlType]) -> TableInput:
        deleted = DeletedRows(map(replace, scan.deleted.vectors))  # copies, without cached bitmaps
        return TableInput(types, scan.projection, deleted, scan.is_pruned)

    def _query(self, parts: Sequence[Any], reader: InputReader) -> str:
        files = [each for each in parts if isinstance(each, RowGroupSelection)]
        log = [each for each in parts if isinstance(each, BatchSlice)]
        return reader.scanner.scan(self.projection, self.deleted, files, log, None, self.is_pruned)


def scan_splits(scan: TableScan) -> list[InputSplit]:
    """Return a scan's splits in order: one for each file, and one for adjacent log slices."""
    found = []
    sources = in_id_order(scan.selections, scan.log)
    for is_log, alike in itertools.groupby(sources, lambda each: isinstance(each, BatchSlice)):
        files, log = [], []
        for each in alike:
            if isinstance(each, RowGroupSelection):
                files += each.split_by_file()
            else:
                log.append(
                    BatchSlice(MemtableBatch(each.batch.first_row, each.batch.rows), each.ids)
                )
        found += [InputSplit(0, sum(len(each.ids) for each in log), log)] if is_log else []
        found += [InputSplit(file.files()[0].path, file.rows(), [file]) for file in files]
    return found


def external_paths(selections: Iterable[RowGroupSelection]) -> Iterator[str]:
    """Yield the paths of the selected files that are outside the lake."""
    external = (each for each in selections if each.manifest.files[0].external)
    return (file.path for each in external for file in each.files())


class FileRows(NamedTuple):
    """An external file, or a range of its rows. Only a Parquet file can have a range.

    `pattern` is the path as DuckDB's readers take it, which is as a glob.
    """

    pattern: str
    rows: range | None = None


@dataclass(frozen=True)
class FileFunctionInput(TaskInput):
    """A call such as `read_csv([files], options)`. `options` is SQL, and the parts are FileRows."""

    function: str
    options: str

    def _query(self, parts: Sequence[FileRows], reader: InputReader) -> str:
        queries = []
        for rows, alike in itertools.groupby(_coalesced(parts), lambda each: each.rows):
            files = literal_list(each.pattern for each in alike)
            test = rows and f" WHERE file_row_number BETWEEN {rows.start} AND {rows.stop - 1}"
            queries.append(f"FROM {self.function}({files}, {self.options}){test or ''}")
        return " UNION ALL ".join(queries)


def _coalesced(parts: Sequence[FileRows]) -> list[FileRows]:
    """Join adjacent ranges of one file: rows 0-99 and rows 100-199 become rows 0-199."""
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
    """An earlier stage's output. Its parts are shuffle blocks, encoded by `arrow_select_list`."""

    def _query(self, parts: Sequence[ShuffleBlock], reader: InputReader) -> str:
        reader.streams.append(
            stream := ShuffleReader(parts, reader.codec, reader.file_context.store.backend)
        )
        registered = reader.cursor.register_stream(stream, sum(each.rows for each in parts))
        return self.query_registered(reader.scanner.keep_alive(registered))

    def query_registered(self, name: str) -> str:
        """Return a query that decodes the Arrow data that is registered under `name`."""
        items = (_from_arrow(f"c{at}", type_) for at, type_ in enumerate(self.types))
        return f"SELECT {', '.join(items)} FROM {name}"


def arrow_select_list(names: Sequence[str], types: Sequence[SqlType]) -> str:
    """Return a select list that encodes these columns, as c0, c1..., so that Arrow loses nothing.

    Raises UnplannableError for a type that has no such encoding.
    """
    for part in (part for type_ in types for part in type_.walk()):
        if part.id == "variant" or part.text == "AGGREGATE_STATE":
            raise UnplannableError(f"{part.text} cannot be sent")
    values = (n if t.id == "hugeint" else encode(n, t) for n, t in zip(names, types, strict=True))
    return ", ".join(f"{value} AS c{at}" for at, value in enumerate(values))


def _from_arrow(name: str, type_: SqlType) -> str:
    # Sums are HUGEINT. Arrow carries that exactly, and faster than in its encoding for Parquet.
    is_sum = type_.id == "hugeint"
    return f"CAST({name} AS HUGEINT)" if is_sum else decode(from_arrow(name, type_), type_)
