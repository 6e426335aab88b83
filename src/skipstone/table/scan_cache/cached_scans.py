"""Replaces the selected blocks of data files by rows of the scan cache, and writes their SQL."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

from pyroaring import BitMap64

from skipstone.engine.attached import AttachedDatabase
from skipstone.engine.cursor import EngineCursor
from skipstone.errors import Error
from skipstone.model.state.deletion_vectors import DeletedRows
from skipstone.plan.pruning.zone_pruning import RowGroupSelection
from skipstone.sql.codegen.projection import Projection
from skipstone.table.caches.memtable import BatchSlice
from skipstone.table.format.bitmap_sql import Blob
from skipstone.table.scan_cache.cache import ScanCache, holder
from skipstone.table.scan_cache.cache_file import (
    ID,
    IS_LIVE,
    POSITION,
    TABLE,
    CacheFile,
    Source,
    column_keys,
)
from skipstone.table.scan_cache.demand import Demand
from skipstone.table.scan_cache.id_filter import id_not_among, id_test_bytes
from skipstone.table.scan_cache.log_tables import LogTables

# Beyond these, the SQL would cost more than the cache saves.
_MAX_RANGES = 24
_MAX_EXTRA_SCANS = 16


@dataclass(eq=False)
class CachedScan:
    """Rows of one cache file.

    Attributes:
        ranges: Their positions, ascending.
        deleted: The ids among them that must be left out, and perhaps others.
        first_row: Only rows with this id or a higher one are wanted.
    """

    file: CacheFile
    database: AttachedDatabase
    ranges: list[range]
    deleted: BitMap64
    first_row: int

    @property
    def rows(self) -> int:
        return sum(map(len, self.ranges))

    @property
    def table(self) -> str:
        return f"{self.database.name}.{TABLE}"

    def sql(self, projection: Projection, blob: Blob) -> str:
        tests = []
        if self.rows < self.file.contents.rows:
            within = (f"{POSITION} BETWEEN {each[0]} AND {each[-1]}" for each in self.ranges)
            tests.append(f"({' OR '.join(within)})")
        if self.file.contents.has_marks:
            tests.append(f"{IS_LIVE} = true")
        if self.first_row:
            tests.append(f"{ID} >= {self.first_row}")
        if self.deleted:
            tests.append(id_not_among(self.deleted, blob))
        rows = f"SELECT {projection.items({}, ID)} FROM {self.table}"
        return f"{rows} WHERE {' AND '.join(tests)}" if tests else rows


ScanSource = RowGroupSelection | BatchSlice | CachedScan


class _Part(NamedTuple):
    """Those files of a selection that follow one another in one cache file, or are in none."""

    selection: RowGroupSelection
    numbers: list[int]
    file: CacheFile | None

    def as_selection(self) -> RowGroupSelection:
        blocks = self.selection.blocks
        files = self.selection.manifest.block_file[blocks]
        first, end = files.searchsorted([self.numbers[0], self.numbers[-1] + 1]).tolist()
        return self.selection._replace(blocks=blocks[first:end])

    def ranges(self, selection: RowGroupSelection) -> Iterator[range]:
        """Yield the positions in the cache file of the `row_ranges`, or else of whole files."""
        assert self.file is not None
        for number in self.numbers:
            file = selection.manifest.files[number]
            start = self.file.contents.positions[Source.of(selection.cube, file)]
            for each in selection.row_ranges.get(number) or [range(file.rows)]:
                yield range(start + each.start, start + each.stop)


class CacheReader:
    """Reads the scan cache for the scans of one query.

    Attributes:
        demand: Is told what the cache lacked.
        start_fill: Is called when that makes a fill due.
        is_repeat: Whether the query has run before, perhaps with other values.
        scans: What has been taken from the cache. Their SQL is valid while they are alive.
        log_tables: If set, the rows of the log beside a large scan are read from there.
    """

    def __init__(self, cache: ScanCache, cursor: EngineCursor) -> None:
        self.demand: Demand | None = None
        self.start_fill: Callable[[], None] = lambda: None
        self.is_repeat = False
        self.scans: list[CachedScan] = []
        self.log_tables: LogTables | None = None
        self._log_copies: list[AttachedDatabase] = []
        self._cache, self._cursor = cache, cursor
        self._files: dict[str, list[CacheFile]] = {}

    def has_layout(self, layout_id: str) -> bool:
        """Whether the cache has anything of a layout."""
        if layout_id not in self._files:
            self._files[layout_id] = self._cache.files(layout_id)
        return bool(self._files[layout_id])

    def has(
        self, projection: Projection, deleted: DeletedRows, selections: Sequence[RowGroupSelection]
    ) -> bool:
        """Whether the cache has most of the selected rows."""
        parts = (part for each in selections for part in self._parts(projection, deleted, each))
        cached = sum(part.as_selection().rows() for part in parts if part.file)
        return 2 * cached > sum(each.rows() for each in selections)

    def note_wanted(self, projection: Projection, selections: Sequence[RowGroupSelection]) -> None:
        """Count blocks that a scan would have read from the cache, if that had them."""
        for selection in selections:
            if self.demand and self.demand.add_miss(
                selection, projection.column_ids, self.is_repeat
            ):
                self.start_fill()

    def substitute(
        self,
        projection: Projection,
        deleted: DeletedRows,
        sources: Sequence[RowGroupSelection | BatchSlice],
    ) -> Sequence[ScanSource]:
        """Return the same rows in the same order, with cached ones in the place of blocks."""
        parts: list[_Part | BatchSlice] = []
        for each in sources:
            parts += (
                [each] if isinstance(each, BatchSlice) else self._parts(projection, deleted, each)
            )
        lacking = [each for each in parts if isinstance(each, _Part) and not each.file]
        if len(lacking) == sum(isinstance(each, _Part) for each in parts):
            self.note_wanted(projection, [each.selection for each in lacking])
            return sources
        self.note_wanted(projection, [each.as_selection() for each in lacking])

        def kind(part: _Part | BatchSlice) -> tuple[CacheFile, int] | None:
            if isinstance(part, _Part) and part.file:
                return part.file, part.selection.wanted_from
            return None

        runs = [(key, list(run)) for key, run in groupby(parts, kind)]
        if len(runs) > _MAX_EXTRA_SCANS:
            return sources
        found: list[ScanSource] = []
        for key, run in runs:
            cached = [each for each in run if isinstance(each, _Part)]
            if key and (scan := self._scan(key[0], cached, deleted, key[1])):
                found.append(scan)
            else:
                found += [each.as_selection() if isinstance(each, _Part) else each for each in run]
        return found

    def log_table(
        self,
        projection: Projection,
        deleted: DeletedRows,
        slices: Sequence[BatchSlice],
        cached_rows: int,
        query: Callable[[Projection], str],
    ) -> str | None:
        """Return the name of the table that `LogTables.get` gives, and keep that alive."""
        tables, cursor = self.log_tables, self._cursor
        if not (
            copy := tables and tables.get(cursor, projection, deleted, slices, cached_rows, query)
        ):
            return None
        self._log_copies.append(copy)
        return f"{copy.name}.{TABLE}"

    def check_failure(self, error: Error) -> None:
        """Raise DamagedCacheError if the query's error came from a cache file."""
        self._cache.check_failure(error, [each.file.path for each in self.scans])

    def _parts(
        self, projection: Projection, deleted: DeletedRows, selection: RowGroupSelection
    ) -> list[_Part]:
        cube, data_files = selection.cube, selection.manifest.files
        if not self.has_layout(cube.layout_id):
            return [_Part(selection, selection.file_numbers(), None)]
        columns = column_keys(projection.columns)
        files = [
            each
            for each in self._files[cube.layout_id]
            if columns <= each.contents.columns and each.deleted_since(deleted) is not None
        ]
        runs = groupby(
            selection.file_numbers(), lambda at: holder(files, Source.of(cube, data_files[at]))
        )
        return [_Part(selection, list(numbers), file) for file, numbers in runs]

    def _scan(
        self, file: CacheFile, parts: Sequence[_Part], deleted: DeletedRows, first_row: int
    ) -> CachedScan | None:
        """Return one scan of these parts, or None if their data files are to be read instead."""
        ranges = _joined(r for each in parts for r in each.ranges(each.selection.with_row_ranges()))
        if len(ranges) > _MAX_RANGES:  # DuckDB can do the skipping within files
            ranges = _joined(r for each in parts for r in each.ranges(each.selection))
        is_in_order = all(a.stop < b.start for a, b in pairwise(ranges))
        if len(ranges) > _MAX_RANGES or not is_in_order:
            return None
        ids, rows = file.deleted_since(deleted) or BitMap64(), sum(map(len, ranges))
        cube = parts[0].selection.cube
        if ids and self.demand and self.demand.add_filtering(file, cube, rows, ids):
            self.start_fill()
        if id_test_bytes(ids) > rows or not (database := self._cache.attach(file, self._cursor)):
            return None
        self.scans.append(scan := CachedScan(file, database, ranges, ids, first_row))
        return scan


def _joined(ranges: Iterator[range]) -> list[range]:
    """Return the ranges, with those that touch as one."""
    joined: list[range] = []
    for each in ranges:
        if joined and joined[-1].stop == each.start:
            joined[-1] = range(joined[-1].start, each.stop)
        else:
            joined.append(each)
    return joined
