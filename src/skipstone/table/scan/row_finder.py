"""Finds the live rows that have given keys, in one layout, its tail and the table's log.

It is exact: a row is found if and only if it passes every test. It gives up, and returns None,
where DuckDB would be the quicker way: for many rows, and for blocks that are not decoded yet and
cannot be read by pages.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from skipstone.model.schema.definitions import Column
from skipstone.model.state.layout import Layout
from skipstone.model.state.snapshot import TableData
from skipstone.model.values.sort_keys import TypeFamily, sort_key_codec
from skipstone.plan.access_path import LayoutOption
from skipstone.plan.analysis.direct_shapes import can_return
from skipstone.plan.pruning.key_ranges import KeyRanges, point_range
from skipstone.plan.pruning.zone_pruning import RowGroupSelection
from skipstone.table.direct.block_cache import FileBlock
from skipstone.table.direct.blocks import BlockColumn, ColumnSet, DecodedBlock, FillValue
from skipstone.table.direct.candidates import Candidate, candidates_of, layout_read
from skipstone.table.direct.paged_block import PageBudget, PagedBlock, TooCostlyError
from skipstone.table.direct.search import Match, Search, count_rows, search_block, search_pages
from skipstone.table.lake import Lake, SharedLake

_MAX_UNSORTED_ROWS = 4096
_MAX_PAGED_VALUES, _MAX_PAGED_UNSORTED_ROWS = 1 << 20, 32_768
_MAX_PAGED_KEYS = 4  # DuckDB is slower to start, but then reads each key's pages sooner


class FoundRows(NamedTuple):
    """The outcome of a search: its matches, and the blocks of files that were searched."""

    matches: list[Match]
    read: LayoutOption


def find_rows(
    lake: Lake, table_data: TableData, search: Search, fill: FillValue
) -> FoundRows | None:
    """Return the live rows that a search asks for, or None to leave it to DuckDB.

    With `search.first`, they include that many of the first rows, and perhaps others.
    """
    shared, read = lake.shared, layout_read(search.layout, table_data)
    if shared.damage and read.last_damage(shared.damage):
        return None
    if (candidates := candidates_of(read, search, shared.manifest)) is None:
        return None
    finder = _Finder(shared, table_data, search, fill, read)
    try:
        matches = finder.matches_in(candidates)
    except (TooCostlyError, pa.ArrowException, OSError):  # a scan finds the cause of the last two
        return None
    max_rows = search.max_rows if search.is_sorted else _MAX_UNSORTED_ROWS
    return FoundRows(matches, read) if count_rows(matches) <= max_rows else None


def find_key(
    lake: Lake,
    table_data: TableData,
    layout: Layout,
    new: pa.Table,
    others: Sequence[Column],
    fill: FillValue,
) -> list[Match] | None:
    """Return the live row, if any, with the primary key of one `new` row in the log's form.

    Return None to leave that to DuckDB.

    Args:
        layout: The table's own.
        others: The columns that are wanted besides the key.
    """
    if not all(can_return(each.type) for each in (*layout.key_columns, *others)):
        return None
    keys, row, ranges = list(map(BlockColumn.of, layout.key_columns)), DecodedBlock(1, False), []
    for key in keys:
        codec, values = sort_key_codec(key.column.type), new[str(key.column.id)]
        if codec is None or codec.family is TypeFamily.FLOAT:
            return None
        row.add(key, values)
        ranges.append(KeyRanges([point_range(row.keys(key).key_at(0))]))
    columns = ColumnSet.of([*keys, *map(BlockColumn.of, others)])
    search = Search(layout, keys, ranges, (), columns, limit=1)
    found = find_rows(lake, table_data, search, fill)
    return None if found is None else found.matches


def all_rows(layout: Layout, table_data: TableData) -> FoundRows:
    """Return a table's live rows as one match, which has no columns and can only be counted."""
    match = Match(DecodedBlock(0), range(table_data.live_rows), 0)
    return FoundRows([match], layout_read(layout, table_data))


@dataclass(slots=True)
class _Finder:
    """One search. It notes the blocks that it searches in `read`, and may raise TooCostlyError."""

    lake: SharedLake
    table_data: TableData
    search: Search
    fill: FillValue
    read: LayoutOption
    budget: PageBudget | None = None

    def matches_in(self, candidates: Sequence[Candidate]) -> list[Match]:
        """Search these blocks, and then the log."""
        lake, search, ranges = self.lake, self.search, self.search.key_ranges[0].ranges
        if len(ranges) > _MAX_PAGED_KEYS and self._missed_keys(candidates) > _MAX_PAGED_KEYS:
            raise TooCostlyError
        matches: list[Match] = []
        for candidate in candidates:
            found = self._search_cube(candidate)
            if candidate.is_cut and count_rows(found) < (search.first or 0):
                raise TooCostlyError
            matches += found
            if matches and search.limit is not None and count_rows(matches) >= search.limit:
                return matches
        deleted = self.table_data.deleted.vectors
        for batch in lake.memtables.batches(self.table_data.log):
            block = lake.block_cache.decoded_batch(batch, search.columns, self.fill)
            if match := search_block(block, batch.first_row, search, ranges, deleted, 0):
                matches.append(match)
        return matches

    def _search_cube(self, candidate: Candidate) -> list[Match]:
        (cube, manifest, blocks, _), search, cache = candidate, self.search, self.lake.block_cache
        self.read.selections.append(RowGroupSelection(cube, manifest, np.array(list(blocks))))
        deleted, matches = self.table_data.deleted.newer_than(cube), list[Match]()
        least_id = 0 if cube.layout_id == search.layout.id else self.read.cubes.end_row
        opened = map(partial(self._open, candidate), blocks)
        # With no limit all are searched, so find out first whether that would cost too much.
        for number, block in zip(blocks, opened if search.limit else list(opened), strict=True):
            first_id, ranges = cube.first_row + manifest.block_starts[number], blocks[number]
            if isinstance(block, PagedBlock):
                with self.lake.reading(cube.id):
                    matches += search_pages(block, first_id, search, ranges, deleted)
            else:
                size = block.nbytes
                if match := search_block(block, first_id, search, ranges, deleted, least_id):
                    matches.append(match)
                if block.nbytes > size:
                    cache.note_growth(cube, number, block)
            if matches and search.limit is not None and count_rows(matches) >= search.limit:
                break
        return matches

    def _missed_keys(self, candidates: Sequence[Candidate]) -> int:
        """Count the ranges that fall in blocks which are not decoded."""
        cached, columns = self.lake.block_cache.cached, self.search.columns
        return sum(
            len(ranges)
            for cube, manifest, blocks, _ in candidates
            for number, ranges in blocks.items()
            if not (
                cached(cube, number, columns) or self._note_miss(FileBlock(cube, manifest, number))
            )
        )

    def _note_miss(self, source: FileBlock) -> DecodedBlock | None:
        search, rows = self.search, self.read.cubes.rows + self.read.tail.rows
        with self.lake.reading(source.cube.id):
            cache = self.lake.block_cache
            return cache.note_miss(source, search.columns, search.layout.id, rows, self.fill)

    def _open(self, candidate: Candidate, number: int) -> DecodedBlock | PagedBlock:
        """Return a block as it is decoded, or else with the pages to search."""
        (cube, manifest, blocks, _), search, cache = candidate, self.search, self.lake.block_cache
        if block := cache.cached(cube, number, search.columns):
            return block
        if block := self._note_miss(source := FileBlock(cube, manifest, number)):
            return block
        if cube.layout_id != search.layout.id:  # a tail is in another order
            raise TooCostlyError
        self.budget = self.budget or PageBudget(_most_paged_rows(search))
        with self.lake.reading(cube.id):
            paged = cache.paged(source, search.columns, self.fill, self.budget)
            paged.narrow(search.keys, blocks[number], search.key_ranges[1:])
        return paged


def _most_paged_rows(search: Search) -> float:
    """Return how many rows a search may read from pages. Of most, a limit needs only the keys."""
    if not search.is_sorted:
        return _MAX_PAGED_UNSORTED_ROWS
    has_limit = search.first is not None or search.limit is not None
    return math.inf if has_limit else _MAX_PAGED_VALUES / (len(search.columns.all) + 1)
