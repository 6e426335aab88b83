"""Finds the live rows that have given keys, in a sorted layout, its tail and the table's log.

It is exact: a row is found if and only if it passes every test. It gives up, and returns None,
where DuckDB would be the quicker way: for many rows, and for blocks that are not decoded yet and
cannot be read by pages.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from skipstone.model.state.cube import Cube, CubeSet, Manifest
from skipstone.model.state.deletion_vectors import DeletionVector, Ids
from skipstone.model.state.layout import Layout
from skipstone.model.state.snapshot import TableData
from skipstone.plan.access_path import LayoutOption
from skipstone.plan.pruning.key_ranges import KeyRange, KeyRanges, ZoneBounds
from skipstone.plan.pruning.zone_pruning import RowGroupSelection
from skipstone.table.direct.block_cache import FileBlock
from skipstone.table.direct.blocks import BlockColumn, ColumnSet, DecodedBlock, FillValue
from skipstone.table.direct.key_columns import FEW_ROWS, RowPositions, as_array, as_list
from skipstone.table.direct.paged_block import PagedBlock
from skipstone.table.lake import Lake, SharedLake

_MAX_ROWS = 131_072
_MAX_BLOCKS = 32  # besides one for each range that is searched
_NO_TAIL = CubeSet()


@dataclass(slots=True)
class Search:
    """What a lookup asks for.

    Attributes:
        keys: The first sort columns of the layout, as far as they are searched.
        key_ranges: What is wanted of each of those, which is never NULL.
        filters: What is wanted of other columns.
        columns: All the columns that are needed, those above included.
        first: If given, only so many rows matter: those with the lowest values in the last of
            `keys`. Each of the other keys must then have one wanted value.
        from_top: Whether those are instead the rows with the highest values.
        max_rows: With more rows than this, the search gives up.
        is_unique: Whether at most one live row can have these keys.
    """

    layout: Layout
    keys: Sequence[BlockColumn]
    key_ranges: Sequence[KeyRanges]
    filters: Sequence[tuple[BlockColumn, KeyRanges]]
    columns: ColumnSet
    first: int | None = None
    from_top: bool = False
    max_rows: int = _MAX_ROWS
    is_unique: bool = False


class Match(NamedTuple):
    """The rows that were found in one block. `first_id` is the id of a block's first row.

    It does not apply to a block that has `stored_ids`.
    """

    block: DecodedBlock
    positions: RowPositions
    first_id: int

    def ids(self) -> Ids:
        positions, stored = as_array(self.positions), self.block.stored_ids
        return positions + self.first_id if stored is None else stored[positions]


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
    shared, layout, cubes = lake.shared, search.layout, table_data.cubes(search.layout.id)
    has_tail = layout.is_copy and table_data.own_cubes.end_row > cubes.end_row
    tail = table_data.own_cubes.tail(cubes.end_row) if has_tail else _NO_TAIL
    found = FoundRows([], LayoutOption(layout, cubes, tail, []))
    if shared.damage and found.read.last_damage(shared.damage):
        return None
    ranges, matches = search.key_ranges[0].ranges, found.matches
    blocks_left = _MAX_BLOCKS + len(ranges)
    for searched in (cubes, tail) if has_tail else (cubes,):
        bounds = ZoneBounds.of(searched.zone_map, search.keys[0].column.id)
        for number, in_cube in bounds.assign(ranges).items():
            if not (cube := searched.cubes[number]).files:
                continue
            candidate = _candidate(cube, shared.manifest(cube), search, in_cube)
            if candidate is None or (blocks_left := blocks_left - len(candidate.blocks)) < 0:
                return None
            if not _search_cube(shared, table_data, search, fill, candidate, found):
                return None
            if matches and search.is_unique:
                return found
    deleted = table_data.deleted.vectors
    for batch in shared.memtables.batches(table_data.log):
        block = shared.block_cache.decoded_batch(batch, search.columns, fill)
        if match := _search_block(block, batch.first_row, search, ranges, deleted, 0):
            matches.append(match)
    return found if count_rows(matches) <= search.max_rows else None


def count_rows(matches: Sequence[Match]) -> int:
    return sum([len(each.positions) for each in matches])


class _Candidate(NamedTuple):
    """The blocks of one cube that may have a match.

    Attributes:
        blocks: By each one's number, the ranges of the first key that it overlaps.
        is_cut: Whether blocks were left out because the first rows are likely to lie in these.
    """

    cube: Cube
    manifest: Manifest
    blocks: dict[int, list[KeyRange]]
    is_cut: bool


def _candidate(
    cube: Cube, manifest: Manifest, search: Search, ranges: Sequence[KeyRange]
) -> _Candidate | None:
    """Return the cube's blocks that overlap the search, or None if too many of their rows do."""
    blocks = ZoneBounds.of(manifest.blocks, search.keys[0].column.id).assign(ranges)
    if len(blocks) > 1:
        for key, wanted in zip(search.keys[1:], search.key_ranges[1:], strict=True):
            kept = ZoneBounds.of(manifest.blocks, key.column.id).assign(wanted.ranges)
            blocks = {at: own for at, own in blocks.items() if at in kept}
    if len(blocks) > 2 and cube.layout_id == search.layout.id:
        numbers, rows = list(blocks), manifest.block_rows
        if search.first is not None:
            is_backwards = search.from_top != search.layout.keys[len(search.keys) - 1].descending
            leading = {n: blocks[n] for n in _leading(numbers, rows, search.first, is_backwards)}
            return _Candidate(cube, manifest, leading, len(leading) < len(blocks))
        if len(search.key_ranges[0].ranges) == 1 and rows[numbers[1:-1]].sum() > search.max_rows:
            return None
    return _Candidate(cube, manifest, blocks, False)


def _search_cube(
    lake: SharedLake,
    table_data: TableData,
    search: Search,
    fill: FillValue,
    candidate: _Candidate,
    found: FoundRows,
) -> bool:
    """Add what is found in one cube. Return False if that may not be all."""
    (cube, manifest, blocks, is_cut), (matches, read) = candidate, found
    if not blocks:
        return True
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
                        matches += _search_pages(paged, first_id, search, ranges, deleted)
                        continue
            except (pa.ArrowException, OSError):  # a scan finds the cause
                return False
        size = block.nbytes
        if match := _search_block(block, first_id, search, ranges, deleted, least_id):
            matches.append(match)
        if block.nbytes > size:
            cache.note_growth(cube, number, block)
    return not is_cut or count_rows(matches[earlier:]) >= (search.first or 0)


def _leading(numbers: list[int], rows: Ids, count: int, is_backwards: bool) -> list[int]:
    """Return the first block, which may have no match, and enough others to have `count` rows."""
    in_order = numbers[::-1] if is_backwards else numbers
    enough = int(rows[in_order[1:]].cumsum().searchsorted(2 * count))  # some may be deleted
    return sorted(in_order[: enough + 2])


def _search_pages(
    paged: PagedBlock,
    first_id: int,
    search: Search,
    ranges: Sequence[KeyRange],
    deleted: Sequence[DeletionVector],
) -> Iterator[Match]:
    """Decode and search the columns that are tested, and then decode the others of the matches."""
    tested = [*search.keys, *(column for column, _ in search.filters)]
    if len(search.columns.all) <= len(tested) + 1:  # one more column costs less than a second read
        tested = list(search.columns.all)
    for span in paged.spans(search.keys, ranges, search.key_ranges[1:]):
        paged.decode(block := DecodedBlock(len(span), is_kept=False), span.start, tested)
        if match := _search_block(block, first_id + span.start, search, ranges, deleted, 0):
            positions = match.positions
            rows = range(positions[0], positions[-1] + 1)
            paged.decode(part := block.part(rows), span.start + rows.start, search.columns.all)
            is_run = len(rows) == len(positions)
            positions = range(len(rows)) if is_run else as_array(positions) - rows.start
            yield Match(part, positions, match.first_id + rows.start)


def _search_block(
    block: DecodedBlock,
    first_id: int,
    search: Search,
    ranges: Sequence[KeyRange],
    deleted: Sequence[DeletionVector],
    least_id: int,
) -> Match | None:
    """Return the block's rows that pass all tests, or None. Those below `least_id` are left out."""

    def passing(positions: RowPositions) -> RowPositions:
        for column, wanted in search.filters:
            positions = block.keys(column).passing(positions, wanted)
        if deleted or least_id:
            positions = _live(Match(block, positions, first_id), deleted, least_id)
        return positions

    positions = block.scan(search.keys, search.key_ranges) if search.first is None else None
    if positions is None:
        positions = block.search(search.keys, ranges, search.key_ranges[1:])
    if not len(positions):
        return None
    if search.first is None:
        positions = passing(positions)
    else:
        count = search.first + FEW_ROWS // 4
        while True:
            tried = positions[-count:] if search.from_top else positions[:count]
            if len(found := passing(tried)) >= search.first or count >= len(positions):
                break
            count *= 8
        positions = found
    if isinstance(positions, np.ndarray) and len(positions) > 1:
        positions = np.sort(positions)
    return Match(block, positions, first_id) if len(positions) else None


def _live(match: Match, deleted: Sequence[DeletionVector], least_id: int) -> RowPositions:
    """Return the positions of the match's rows that are not deleted, from `least_id` on."""
    positions, stored = match.positions, match.block.stored_ids
    if len(positions) > FEW_ROWS:
        ids = match.ids()
        is_gone = ids < least_id
        for vector in deleted:
            is_gone |= vector.contains(ids)
        return as_array(positions)[~is_gone] if is_gone.any() else positions
    kept = []
    for at in as_list(positions):
        id_ = match.first_id + at if stored is None else stored.item(at)
        if id_ >= least_id and not any(id_ in vector.ids for vector in deleted):
            kept.append(at)
    return positions if len(kept) == len(positions) else np.array(kept, np.int64)
