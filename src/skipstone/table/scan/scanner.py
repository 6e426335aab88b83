"""Writes the SQL that reads chosen blocks and log rows, without the deleted rows.

The SQL is a UNION ALL of Parquet scans and of Arrow data that is registered with DuckDB. It has no
filter of the user's, and is valid only while its scanner is alive.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import pyarrow as pa

from skipstone.common.lru import LruCache
from skipstone.engine.cursor import EngineCursor, RegisteredData
from skipstone.model.schema.definitions import ROW_ID, ROW_ID_FIELD
from skipstone.model.state.cube import Cube, CubeSet, DataFile
from skipstone.model.state.deletion_vectors import DeletedRows
from skipstone.model.state.snapshot import TableData
from skipstone.model.state.wal import WalEntry
from skipstone.plan.pruning.zone_pruning import RowGroupSelection, select_blocks
from skipstone.sql.codegen.projection import Projection
from skipstone.sql.codegen.storage_encoding import from_arrow
from skipstone.sql.quoting import identifier, literal_list
from skipstone.store.checksums import Chunks
from skipstone.table.caches.delete_positions import SMALL_FILE_ROWS, FileRowFilter
from skipstone.table.caches.memtable import BatchSlice, MemtableBatch, live_rows
from skipstone.table.caches.point_lookup import Lookup
from skipstone.table.file_context import FileContext
from skipstone.table.file_reads import FileRead, verify_reads
from skipstone.table.format.bitmap_sql import inline_blob
from skipstone.table.format.read_sql import read_verified_files
from skipstone.table.lake import Lake
from skipstone.table.scan.delete_filter import (
    ALL_LIVE,
    in_row_ranges,
    live_in_files,
    needs_no_filter,
)
from skipstone.table.scan_cache.cached_scans import CachedScan, CacheReader, ScanSource

# Files that need no filter get a scan of their own, if testing them would cost more than that.
_ROWS_WORTH_A_SCAN = 500_000
_MAX_CACHED_SCANS = 4
# DuckDB skips by position only where the test is the same for all the files of a scan.
# So a file that is read in part gets a scan of its own: always if there are _FEW_FILES or fewer,
# and else if that spares enough rows. At most _MAX_SCANS files do.
_FEW_FILES = 8
_SPARED_ROWS_WORTH_A_SCAN = 30_000
_MAX_SCANS = 256


class _ScannedFile(NamedTuple):
    """A file to scan, with the numbers of its selected blocks.

    `row_ranges` are the positions to read, or empty for all.
    """

    cube: Cube
    file: DataFile
    row_filter: FileRowFilter
    blocks: tuple[int, ...]
    row_ranges: Sequence[range] = ()

    @property
    def spared_rows(self) -> int:
        """How many of the file's rows are outside its ranges."""
        return self.file.rows - sum(map(len, self.row_ranges)) if self.row_ranges else 0


class FileScanner:
    """Writes scans of files and memtable batches. It needs no catalog, so workers can use it.

    Its SQL may refer to data that it has registered with DuckDB. Keep the scanner alive until that
    SQL has run.

    Args:
        is_explained: Register delete bitmaps instead of inlining them, so that DuckDB's plan is fit
            to print.

    Attributes:
        reads: What has been verified.
        cache_reader: If set, scans for queries read what they can from the scan cache. Those in
            stored form, from which new files are written, never do.
        verifies: Whether the files are verified as the SQL is written. Turn it off only for SQL
            whose rows nobody will see.
    """

    def __init__(
        self, file_context: FileContext, cursor: EngineCursor, is_explained: bool = False
    ) -> None:
        self._file_context = file_context
        self._cursor = cursor
        self._blob = self._registered_blob if is_explained else inline_blob
        self.registrations: list[RegisteredData] = []
        self.reads: list[FileRead] = []
        self.cache_reader: CacheReader | None = None
        self.verifies = True

    def scan(
        self,
        projection: Projection,
        deleted: DeletedRows,
        selections: Sequence[RowGroupSelection],
        log: Sequence[BatchSlice] = (),
        lookup: Lookup | None = None,
        is_pruned: bool = False,
        filter_ids: frozenset[int] | None = None,
    ) -> str:
        """Return a query of the live rows, with cubes and log slices in the order of their ids.

        Args:
            lookup: A condition on the first sort column, by which to narrow each file further.
            is_pruned: The query's filter has already had its effect on the choice of files, so
                DuckDB should not expect it to drop most of these rows.
            filter_ids: The columns of a filter that the query applies, and that no row outside the
                selected blocks passes. Only those then need verifying in the other blocks.
        """

        def kind(source: ScanSource) -> object:
            """Return a value that is equal for sources which can share a scan, if adjacent."""
            if isinstance(source, CachedScan):
                return source
            if isinstance(source, BatchSlice):
                return projection.column_ids.difference(source.batch.column_ids)
            cube = source.cube
            lacking = projection.column_ids.difference(cube.column_stats)
            external = source.manifest.files[0].external
            reads_ids = bool(projection.id_names) and cube.stores_ids
            return lacking, source.wanted_from, reads_ids, external and external.scan_signature

        parts: list[str] = []
        ordered = in_id_order(selections, log)
        sources: Sequence[ScanSource] = ordered
        if self.cache_reader and projection.decoded and not projection.position_names:
            sources = self.cache_reader.substitute(projection, deleted, ordered)
        cached_rows = sum(each.rows for each in sources if isinstance(each, CachedScan))
        for key, group in groupby(sources, kind):
            alike = list(group)
            if isinstance(key, CachedScan):
                parts.append(key.sql(projection, self._blob))
            elif slices := [each for each in alike if isinstance(each, BatchSlice)]:
                parts.append(self._log_rows(projection, deleted, slices, cached_rows))
            else:
                cubes = [each for each in alike if isinstance(each, RowGroupSelection)]
                parts += self._selections(projection, deleted, cubes, lookup, is_pruned, filter_ids)
        if parts:
            return " UNION ALL ".join(parts)
        items = projection.items(projection.fill_values(()), "CAST(0 AS BIGINT)")
        positions = " FROM (SELECT '' AS filename, 0 AS file_row_number)"
        return f"SELECT {items}{positions if projection.position_names else ''} LIMIT 0"

    def _log_rows(
        self,
        projection: Projection,
        deleted: DeletedRows,
        slices: Sequence[BatchSlice],
        cached_rows: int,
    ) -> str:
        query = partial(self._slices, deleted=deleted, slices=slices)
        reader = self.cache_reader
        table = reader and reader.log_table(projection, deleted, slices, cached_rows, query)
        return f"SELECT {projection.items({}, ROW_ID)} FROM {table}" if table else query(projection)

    def _slices(
        self, projection: Projection, deleted: DeletedRows, slices: Sequence[BatchSlice]
    ) -> str:
        present = [each for each in projection.columns if each.id in slices[0].batch.column_ids]
        return self.in_memory(projection, live_rows(slices, deleted, present))

    def in_memory(self, projection: Projection, rows: pa.Table) -> str:
        """Return a query of Arrow rows that have ROW_ID, and columns named by column id."""
        names = rows.column_names
        present = (each for each in projection.columns if str(each.id) in names)
        values = {each.id: from_arrow(identifier(str(each.id)), each.type) for each in present}
        items = projection.items(values | projection.fill_values(values), ROW_ID)
        return f"SELECT {items} FROM {self._register(rows)}"

    def _selections(
        self,
        projection: Projection,
        deleted: DeletedRows,
        selections: Sequence[RowGroupSelection],
        lookup: Lookup | None,
        is_pruned: bool,
        filter_ids: frozenset[int] | None,
    ) -> Iterator[str]:
        cube, first_row = selections[0].cube, selections[0].wanted_from
        fillings = projection.fill_values(cube.column_stats)
        chosen = [file for each in selections for file in self._files(each, deleted, lookup)]
        column_ids = projection.column_ids
        if cube.stores_ids and (projection.id_names or first_row):
            column_ids |= {ROW_ID_FIELD}
        for files in (part for run in _set_apart(chosen) for part in _divided(run)):
            if self.verifies:
                self._verify(files, column_ids, filter_ids)
            row_id = ROW_ID
            if projection.id_names and not cube.stores_ids:
                firsts = literal_list(each.cube.first_row + each.file.offset for each in files)
                row_id = f"{firsts}[CAST(file_index AS BIGINT) + 1] + file_row_number"
            registrations = len(self.registrations)
            tests = [live_in_files([(each.file, each.row_filter) for each in files], self._blob)]
            tests += [in_row_ranges(files[0].row_ranges)] if len(files) == 1 else []
            tests += [f"{ROW_ID} >= {first_row}"] if first_row else []
            where = " AND ".join(test for test in tests if test != ALL_LIVE)
            # A registered bitmap makes the filter a join, which DuckDB does not run in the scan.
            is_in_scan = bool(where) and len(self.registrations) == registrations
            source = read_verified_files(
                self._file_context.store, [each.file for each in files], is_pruned or is_in_scan
            )
            items = projection.items(fillings, row_id)
            yield f"SELECT {items} FROM {source}" + (f" WHERE {where}" if where else "")

    def _verify(
        self,
        files: list[_ScannedFile],
        column_ids: frozenset[int],
        filter_ids: frozenset[int] | None,
    ) -> None:
        """Verify every chunk of one scan that could affect the answer.

        DuckDB gets whole files, and may read blocks that were not selected. A damaged value there
        could let a row pass the query's filter, unless the scan leaves the row out by position.
        """
        reads = []
        for each in files:
            wanted: tuple[Chunks, ...] = (Chunks(column_ids, each.blocks),)
            if len(files) > 1 or not each.row_ranges:
                wanted += (Chunks(column_ids if filter_ids is None else filter_ids),)
            reads.append(FileRead(each.cube.id, each.file, wanted))
        verify_reads(self._file_context, reads)
        self.reads += reads

    def _files(
        self, selection: RowGroupSelection, deleted: DeletedRows, lookup: Lookup | None
    ) -> list[_ScannedFile]:
        """Return the selection's files that have a row to read, each with its row filter."""
        cube = selection.cube
        deleted_rows, all_files = deleted.count_in(cube), selection.manifest.files
        blocks, row_ranges = selection.blocks_within_files(), selection.row_ranges
        # A lookup seldom matches in a small cube, and its sort column shows that more cheaply than
        # a scan would.
        if not deleted_rows and not (lookup and cube.rows <= SMALL_FILE_ROWS):
            return [
                _ScannedFile(
                    cube,
                    file := all_files[at],
                    FileRowFilter.whole(file),
                    own,
                    row_ranges.get(at, ()),
                )
                for at, own in blocks.items()
            ]
        spans = selection.file_selections() if deleted_rows < cube.rows else ()
        positions = self._file_context.delete_positions
        with self._file_context.reading(cube.id):
            files = [
                _ScannedFile(
                    cube,
                    span.file,
                    positions.row_filter(cube, span, deleted, lookup),
                    own,
                    row_ranges.get(at, ()),
                )
                for span, (at, own) in zip(spans, blocks.items(), strict=False)
            ]
        return [each for each in files if len(each.row_filter.deleted) < len(each.row_filter.rows)]

    def keep_alive(self, registered: RegisteredData) -> str:
        """Keep registered data alive for as long as this scanner is, and return its name."""
        self.registrations.append(registered)
        return registered.name

    def _register(self, rows: pa.Table) -> str:
        return self.keep_alive(self._cursor.register(rows))

    def _registered_blob(self, data: bytes) -> str:
        return f"(FROM {self._register(pa.table({'deleted_rows': [data]}))})"


class Scanner(FileScanner):
    """A FileScanner that also has the lake, and so its manifests, its log and its cached scans."""

    def __init__(self, lake: Lake, cursor: EngineCursor, is_explained: bool = False) -> None:
        super().__init__(lake, cursor, is_explained)
        self._lake = lake

    def cached_full_scan(
        self,
        projection: Projection,
        table_data: TableData,
        layout_id: str,
        make: Callable[[Scanner], str],
    ) -> str:
        """Return the full scan that `make` writes, cached until the table's next write.

        Finding the deleted positions of a whole table takes a while. Nothing is cached for EXPLAIN.
        """
        if self._blob is not inline_blob:
            return make(self)
        cache = self._lake.full_scans.setdefault(table_data, LruCache(_MAX_CACHED_SCANS))
        if (found := cache.get(key := (layout_id, projection))) is None:
            own = Scanner(self._lake, self._cursor)
            cache.put(key, found := (make(own), own.registrations, own.reads))
        sql, registrations, reads = found
        verify_reads(self._lake, reads)  # a file may have changed since
        self.registrations += registrations
        return sql

    def pending_rows(
        self, projection: Projection, parts: Sequence[Cube | WalEntry | MemtableBatch]
    ) -> str:
        """Return a query of all the rows of new parts, which are in no snapshot yet."""
        lake, cubes = self._lake, CubeSet(each for each in parts if isinstance(each, Cube))
        log = [
            (
                MemtableBatch(0, lake.read_wal_entry(each)) if isinstance(each, WalEntry) else each
            ).whole
            for each in parts
            if not isinstance(each, Cube)
        ]
        return self.scan(projection, DeletedRows(), select_blocks(cubes, None, lake.manifest), log)


def _set_apart(files: list[_ScannedFile]) -> Iterator[list[_ScannedFile]]:
    """Split the files into runs. A file that is read in part is a run alone, where that pays."""
    narrowed = sorted((each.spared_rows for each in files if each.row_ranges), reverse=True)
    least = 1 if len(narrowed) <= _FEW_FILES else _SPARED_ROWS_WORTH_A_SCAN
    if len(narrowed) > _MAX_SCANS:
        least = max(least, narrowed[_MAX_SCANS] + 1)
    for _, run in groupby(files, lambda each: each.spared_rows >= least and each.file.path):
        yield list(run)


def _divided(files: list[_ScannedFile]) -> list[list[_ScannedFile]]:
    """Split the files into scans: each long run that needs no filter, and what lies between."""
    scans: list[list[_ScannedFile]] = []
    extends_last = False
    for are_unfiltered, group in groupby(
        files, lambda each: needs_no_filter(each.file, each.row_filter)
    ):
        run = list(group)
        is_long = are_unfiltered and sum(each.file.rows for each in run) > _ROWS_WORTH_A_SCAN
        if extends_last and not is_long:
            scans[-1] += run
        else:
            scans.append(run)
        extends_last = not is_long
    return scans


def in_id_order(
    selections: Sequence[RowGroupSelection], log: Sequence[BatchSlice]
) -> list[RowGroupSelection | BatchSlice]:
    """Return the selections and the log slices together, in the order of their first ids."""
    return sorted([*selections, *log], key=_first_row) if log else list(selections)


def _first_row(source: RowGroupSelection | BatchSlice) -> int:
    return (
        source.cube.first_row if isinstance(source, RowGroupSelection) else source.batch.first_row
    )
