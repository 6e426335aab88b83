"""The SQL that reads chosen files and rows of the log, without the dead ones."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import NamedTuple

import pyarrow as pa

from skipstone.common.lru import LruCache
from skipstone.engine.cursor import EngineCursor, RegisteredData
from skipstone.model.schema.definitions import ROW_ID
from skipstone.model.state.cube import Cube, CubeSet, DataFile
from skipstone.model.state.deletion_vectors import DeletedRows
from skipstone.model.state.snapshot import TableData
from skipstone.model.state.wal import WalEntry
from skipstone.plan.pruning.zone_pruning import RowGroupSelection, select
from skipstone.sql.codegen.projection import Projection
from skipstone.sql.codegen.storage_encoding import from_arrow
from skipstone.sql.quoting import identifier, literal_list
from skipstone.table.caches.delete_positions import SMALL_FILE_ROWS, FileRowFilter
from skipstone.table.caches.memtable import MemtableBatch, Slice, live_rows
from skipstone.table.caches.point_lookup import Lookup
from skipstone.table.file_context import FileContext
from skipstone.table.format.read_sql import read_files
from skipstone.table.lake import Lake
from skipstone.table.scan.delete_filter import (
    ALL_LIVE,
    in_stretches,
    inline_blob,
    is_clean,
    live_in_files,
)

# Clean files get a scan of their own once testing their rows would cost more than planning it.
_ROWS_WORTH_A_SCAN = 500_000
_KEPT_SCANS = 4
# DuckDB skips by position only where the test is the same for all the files of a scan.
_FEW_FILES = 8
_SPARED_ROWS_WORTH_A_SCAN = 30_000
_MAX_SCANS = 256


class _File(NamedTuple):
    cube: Cube
    file: DataFile
    sifted: FileRowFilter
    stretches: Sequence[range] = ()

    @property
    def spared_rows(self) -> int:
        return self.file.rows - sum(map(len, self.stretches)) if self.stretches else 0


class FileScanner:
    """Its SQL can run for as long as it lives. With `is_shown`, DuckDB's plan is fit to print."""

    def __init__(
        self, file_context: FileContext, cursor: EngineCursor, is_shown: bool = False
    ) -> None:
        self._file_context = file_context
        self._cursor = cursor
        self._blob = self._lent_blob if is_shown else inline_blob
        self.registrations: list[RegisteredData] = []

    def scan(
        self,
        projection: Projection,
        deleted: DeletedRows,
        selections: Sequence[RowGroupSelection],
        log: Sequence[Slice] = (),
        lookup: Lookup | None = None,
        is_pruned: bool = False,
    ) -> str:
        """The rows in the order of their cubes' ids, with those of the log in their place.

        `is_pruned` says that the query's filter has already had its effect on the choice of files.
        """

        def kind(source: RowGroupSelection | Slice) -> object:
            """Neighbours of one kind share a scan."""
            if isinstance(source, Slice):
                return projection.column_ids.difference(source.segment.column_ids)
            cube = source.cube
            lacking = projection.column_ids.difference(cube.column_stats)
            foreign = source.manifest.files[0].foreign
            reads_ids = bool(projection.id_names) and cube.stores_ids
            return lacking, _wanted_from(source), reads_ids, foreign and foreign.form

        parts: list[str] = []
        for _, group in groupby(in_order(selections, log), kind):
            alike = list(group)
            if slices := [each for each in alike if isinstance(each, Slice)]:
                parts.append(self._slices(projection, deleted, slices))
            else:
                cubes = [each for each in alike if isinstance(each, RowGroupSelection)]
                parts += self._selections(projection, deleted, cubes, lookup, is_pruned)
        if parts:
            return " UNION ALL ".join(parts)
        return f"SELECT {projection.items(projection.fillings(()), 'CAST(0 AS BIGINT)')} LIMIT 0"

    def _slices(self, projection: Projection, deleted: DeletedRows, slices: Sequence[Slice]) -> str:
        held = [each for each in projection.columns if each.id in slices[0].segment.column_ids]
        return self.in_memory(projection, live_rows(slices, deleted, held))

    def in_memory(self, projection: Projection, rows: pa.Table) -> str:
        """`rows` has ROW_ID, and columns that are named as in the log."""
        names = rows.column_names
        held = (each for each in projection.columns if str(each.id) in names)
        values = {each.id: from_arrow(identifier(str(each.id)), each.type) for each in held}
        items = projection.items(values | projection.fillings(values), ROW_ID)
        return f"SELECT {items} FROM {self._register(rows)}"

    def _selections(
        self,
        projection: Projection,
        deleted: DeletedRows,
        selections: Sequence[RowGroupSelection],
        lookup: Lookup | None,
        is_pruned: bool,
    ) -> Iterator[str]:
        cube, first_row = selections[0].cube, _wanted_from(selections[0])
        fillings = projection.fillings(cube.column_stats)
        chosen = [file for each in selections for file in self._files(each, deleted, lookup)]
        for files in (part for run in _set_apart(chosen) for part in _divided(run)):
            row_id = ROW_ID
            if projection.id_names and not cube.stores_ids:
                firsts = literal_list(each.cube.first_row + each.file.offset for each in files)
                row_id = f"{firsts}[CAST(file_index AS BIGINT) + 1] + file_row_number"
            registrations = len(self.registrations)
            tests = [live_in_files([(each.file, each.sifted) for each in files], self._blob)]
            tests += [in_stretches(files[0].stretches)] if len(files) == 1 else []
            tests += [f"{ROW_ID} >= {first_row}"] if first_row else []
            where = " AND ".join(test for test in tests if test != ALL_LIVE)
            is_in_scan = (
                bool(where) and len(self.registrations) == registrations
            )  # a lent bitmap makes a join
            source = read_files(
                self._file_context.store, [each.file for each in files], is_pruned or is_in_scan
            )
            items = projection.items(fillings, row_id)
            yield f"SELECT {items} FROM {source}" + (f" WHERE {where}" if where else "")

    def _files(
        self, selection: RowGroupSelection, deleted: DeletedRows, lookup: Lookup | None
    ) -> list[_File]:
        cube = selection.cube
        deleted_rows, all_files = deleted.count_in(cube), selection.manifest.files
        stretches = {all_files[at].path: each for at, each in selection.stretches.items()}
        # A lookup seldom has a match in a minor run, which its keys show for less than a scan.
        if not deleted_rows and not (lookup and cube.rows <= SMALL_FILE_ROWS):
            return [
                _File(cube, file, FileRowFilter.whole(file), stretches.get(file.path, ()))
                for file in selection.files()
            ]
        spans, sieve = (
            selection.spans() if deleted_rows < cube.rows else (),
            self._file_context.sieve,
        )
        with self._file_context.reading(cube.id):
            files = [
                _File(
                    cube,
                    span.file,
                    sieve.sift(cube, span, deleted, lookup),
                    stretches.get(span.file.path, ()),
                )
                for span in spans
            ]
        return [each for each in files if len(each.sifted.deleted) < len(each.sifted.rows)]

    def hold(self, registered: RegisteredData) -> str:
        """Its name, which is good for as long as this scanner lives."""
        self.registrations.append(registered)
        return registered.name

    def _register(self, rows: pa.Table) -> str:
        return self.hold(self._cursor.register(rows))

    def _lent_blob(self, data: bytes) -> str:
        return f"(FROM {self._register(pa.table({'dead_rows': [data]}))})"


class Scanner(FileScanner):
    """One that has the catalog too."""

    def __init__(self, lake: Lake, cursor: EngineCursor, is_shown: bool = False) -> None:
        super().__init__(lake, cursor, is_shown)
        self._lake = lake

    def all_rows(
        self,
        projection: Projection,
        table_data: TableData,
        layout_id: str,
        make: Callable[[Scanner], str],
    ) -> str:
        """What `make` gives, kept until the next write: sifting a whole table takes a while."""
        if self._blob is not inline_blob or not table_data.deleted.count:
            return make(self)
        known = self._lake.full_scans.setdefault(table_data, LruCache(_KEPT_SCANS))
        if (found := known.get(key := (layout_id, projection))) is None:
            own = Scanner(self._lake, self._cursor)
            found = make(own), own.registrations
            known.put(key, found)
        self.registrations += found[1]
        return found[0]

    def whole(
        self, projection: Projection, parts: Sequence[Cube | WalEntry | MemtableBatch]
    ) -> str:
        """Of new rows, which are in no snapshot yet."""
        lake, cubes = self._lake, CubeSet(each for each in parts if isinstance(each, Cube))
        log = [
            (MemtableBatch(0, lake.read_entry(each)) if isinstance(each, WalEntry) else each).whole
            for each in parts
            if not isinstance(each, Cube)
        ]
        return self.scan(projection, DeletedRows(), select(cubes, None, lake.manifest), log)


def _set_apart(files: list[_File]) -> Iterator[list[_File]]:
    """A file of which only some stretches are wanted gets a scan of its own, where that pays."""
    narrowed = sorted((each.spared_rows for each in files if each.stretches), reverse=True)
    least = 1 if len(narrowed) <= _FEW_FILES else _SPARED_ROWS_WORTH_A_SCAN
    if len(narrowed) > _MAX_SCANS:
        least = max(least, narrowed[_MAX_SCANS] + 1)
    for _, run in groupby(files, lambda each: each.spared_rows >= least and each.file.path):
        yield list(run)


def _divided(files: list[_File]) -> list[list[_File]]:
    """Into scans: each long run of clean files, and all that lies between two."""
    scans: list[list[_File]] = []
    goes_on = False
    for are_clean, group in groupby(files, lambda each: is_clean(each.file, each.sifted)):
        run = list(group)
        is_long = are_clean and sum(each.file.rows for each in run) > _ROWS_WORTH_A_SCAN
        if goes_on and not is_long:
            scans[-1] += run
        else:
            scans.append(run)
        goes_on = not is_long
    return scans


def in_order(
    selections: Sequence[RowGroupSelection], log: Sequence[Slice]
) -> list[RowGroupSelection | Slice]:
    return sorted([*selections, *log], key=_first_row) if log else list(selections)


def _first_row(source: RowGroupSelection | Slice) -> int:
    return (
        source.cube.first_row if isinstance(source, RowGroupSelection) else source.segment.first_row
    )


def _wanted_from(selection: RowGroupSelection) -> int:
    """Only a merged cube can lie across a copy's watermark, and a merged cube stores its ids."""
    return selection.first_row if selection.first_row > selection.cube.first_row else 0
