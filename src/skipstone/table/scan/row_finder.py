"""Finds the live rows that have given keys, in one layout, its tail and the table's log.

It is exact: a row is found if and only if it passes every test. It gives up, and returns None,
where DuckDB would be the quicker way: for many rows, and for blocks that are not decoded yet and
cannot be read by pages.
"""

from __future__ import annotations

from collections.abc import Sequence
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
from skipstone.table.direct.search import Match, Search, count_rows, search_block, search_pages
from skipstone.table.lake import Lake, SharedLake

_MAX_UNSORTED_ROWS = 4096
_MAX_UNSORTED_SPAN = 32_768  # the rows of a block's pages that one lookup may have to sort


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
    found = FoundRows([], read)
    matches = found.matches
    for candidate in candidates:
        if not _search_cube(shared, table_data, search, fill, candidate, found):
            return None
        if matches and search.is_unique:
            return found
    ranges, deleted = search.key_ranges[0].ranges, table_data.deleted.vectors
    for batch in shared.memtables.batches(table_data.log):
        block = shared.block_cache.decoded_batch(batch, search.columns, fill)
        if match := search_block(block, batch.first_row, search, ranges, deleted, 0):
            matches.append(match)
    max_rows = search.max_rows if search.is_sorted else _MAX_UNSORTED_ROWS
    return found if count_rows(matches) <= max_rows else None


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
    search = Search(layout, keys, ranges, (), columns, is_unique=True)
    found = find_rows(lake, table_data, search, fill)
    return None if found is None else found.matches


def all_rows(layout: Layout, table_data: TableData) -> FoundRows:
    """Return a table's live rows as one match, which has no columns and can only be counted."""
    match = Match(DecodedBlock(0), range(table_data.live_rows), 0)
    return FoundRows([match], layout_read(layout, table_data))


def _search_cube(
    lake: SharedLake,
    table_data: TableData,
    search: Search,
    fill: FillValue,
    candidate: Candidate,
    found: FoundRows,
) -> bool:
    """Add what is found in one cube. Return False if that may not be all."""
    (cube, manifest, blocks, is_cut), (matches, read) = candidate, found
    read.selections.append(RowGroupSelection(cube, manifest, np.array(list(blocks))))
    cache, deleted, earlier = lake.block_cache, table_data.deleted.newer_than(cube), len(matches)
    is_tail = cube.layout_id != search.layout.id
    least_id = read.cubes.end_row if is_tail else 0
    for number, ranges in blocks.items():
        first_id = cube.first_row + manifest.block_starts[number]
        if (block := cache.cached(cube, number, search.columns)) is None:
            source, rows = FileBlock(cube, manifest, number), read.cubes.rows + read.tail.rows
            try:
                with lake.reading(cube.id):
                    block = cache.note_miss(source, search.columns, search.layout.id, rows, fill)
                    if block is None:
                        # A tail is in another order, so that all its pages would be read.
                        if is_tail or not (paged := cache.paged(source, search.columns, fill)):
                            return False
                        spans = paged.spans(search.keys, ranges, search.key_ranges[1:])
                        if not search.is_sorted and sum(map(len, spans)) > _MAX_UNSORTED_SPAN:
                            return False
                        matches += search_pages(paged, spans, first_id, search, ranges, deleted)
                        continue
            except (pa.ArrowException, OSError):  # a scan finds the cause
                return False
        size = block.nbytes
        if match := search_block(block, first_id, search, ranges, deleted, least_id):
            matches.append(match)
        if block.nbytes > size:
            cache.note_growth(cube, number, block)
    return not is_cut or count_rows(matches[earlier:]) >= (search.first or 0)
