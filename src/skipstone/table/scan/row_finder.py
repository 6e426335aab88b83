"""Finds the live rows that have given keys, in a sorted layout, its tail and the table's log.

It is exact: a row is found if and only if it passes every test. It gives up, and returns None,
where DuckDB would be the quicker way: for many rows, and for blocks that are not decoded yet.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from skipstone.model.state.cube import Cube, CubeSet
from skipstone.model.state.deletion_vectors import DeletionVector, Ids
from skipstone.model.state.layout import Layout
from skipstone.model.state.snapshot import TableData
from skipstone.plan.access_path import last_damage
from skipstone.plan.pruning.key_ranges import KeyRange, KeyRanges, ZoneBounds
from skipstone.plan.pruning.zone_pruning import RowGroupSelection
from skipstone.table.direct.block_cache import FileBlock, FillValue
from skipstone.table.direct.blocks import BlockColumn, DecodedBlock
from skipstone.table.direct.key_columns import FEW_ROWS, RowPositions, as_array, as_list
from skipstone.table.lake import Lake

_MAX_ROWS = 131_072
_MAX_BLOCKS = 32  # besides one for each range that is searched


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
    columns: Sequence[BlockColumn]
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
    selections: list[RowGroupSelection]


def find_rows(
    lake: Lake, table_data: TableData, search: Search, fill: FillValue
) -> FoundRows | None:
    """Return the live rows that a search asks for, or None to leave it to DuckDB.

    With `search.first`, they include that many of the first rows, and perhaps others.
    """
    cubes, deleted = table_data.cubes(search.layout.id), table_data.deleted
    watermark, searched = cubes.end_row, [cubes]
    if search.layout.is_copy and table_data.own_cubes.end_row > watermark:
        searched.append(table_data.own_cubes.tail(watermark))
    if lake.damage and any(last_damage(each, lake.damage) for each in searched):
        return None
    candidates = [found for each in searched for found in _candidates(lake, each, search)]
    wanted = [FileBlock(cube, s.manifest, at) for s, cube, blocks, _ in candidates for at in blocks]
    if len(wanted) > _MAX_BLOCKS + len(search.key_ranges[0].ranges):
        return None
    if any(each.has_too_many_rows(search) for each in candidates):
        return None
    cache, rows = lake.shared.block_cache, sum(each.rows for each in searched)
    try:
        decoded = cache.decoded(lake, wanted, search.columns, search.layout.id, rows, fill)
    except (pa.ArrowException, OSError):  # a scan finds the cause
        return None
    if decoded is None:
        return None

    matches, in_turn = list[Match](), zip(wanted, decoded, strict=True)
    for selection, cube, blocks, is_cut in candidates:
        vectors, count = deleted.newer_than(cube), 0
        least_id = watermark if cube.layout_id != search.layout.id else 0
        for ranges, (source, block) in zip(blocks.values(), in_turn, strict=False):
            first_id = (
                cube.first_row + int(selection.manifest.block_ends[source.number]) - block.rows
            )
            size = block.nbytes
            if match := _search_block(block, first_id, search, ranges, vectors, least_id):
                matches.append(match)
                count += len(match.positions)
            if block.nbytes > size:
                cache.note_growth(source, block)
            if matches and search.is_unique:
                return FoundRows(matches, [each.selection for each in candidates])
        if is_cut and count < (search.first or 0):
            return None
    all_ranges = search.key_ranges[0].ranges
    for batch in lake.memtables.batches(table_data.log):
        block = cache.decoded_batch(batch, search.columns, fill)
        if match := _search_block(block, batch.first_row, search, all_ranges, deleted.vectors, 0):
            matches.append(match)
    if sum(len(each.positions) for each in matches) > search.max_rows:
        return None
    return FoundRows(matches, [each.selection for each in candidates])


class _Candidate(NamedTuple):
    """The blocks of one cube that may have a match.

    Attributes:
        blocks: By each one's number, the ranges of the first key that it overlaps.
        is_cut: Whether blocks were left out because the first rows are likely to lie in these.
    """

    selection: RowGroupSelection
    cube: Cube
    blocks: dict[int, list[KeyRange]]
    is_cut: bool

    def has_too_many_rows(self, search: Search) -> bool:
        """Whether one range covers many rows, in the blocks between its first and its last."""
        cube, manifest, numbers, *_ = self.selection
        is_one_run = len(search.key_ranges[0].ranges) == 1 and cube.layout_id == search.layout.id
        is_long = len(numbers) > 2 and is_one_run and search.first is None
        return is_long and int(manifest.block_rows[numbers[1:-1]].sum()) > search.max_rows


def _candidates(lake: Lake, cubes: CubeSet, search: Search) -> list[_Candidate]:
    first_id, found = search.keys[0].column.id, []
    in_cubes = ZoneBounds.of(cubes.zone_map, first_id).assign(search.key_ranges[0].ranges)
    for number, ranges in in_cubes.items():
        if not (cube := cubes.cubes[number]).files:
            continue
        manifest = lake.manifest(cube)
        blocks = ZoneBounds.of(manifest.blocks, first_id).assign(ranges)
        if len(blocks) > 1:
            for key, wanted in zip(search.keys[1:], search.key_ranges[1:], strict=True):
                kept = ZoneBounds.of(manifest.blocks, key.column.id).assign(wanted.ranges)
                blocks = {at: own for at, own in blocks.items() if at in kept}
        is_cut = False
        if search.first is not None and len(blocks) > 2 and cube.layout_id == search.layout.id:
            is_backwards = search.from_top != search.layout.keys[len(search.keys) - 1].descending
            kept_numbers = _leading(list(blocks), manifest.block_rows, search.first, is_backwards)
            is_cut, blocks = len(kept_numbers) < len(blocks), {n: blocks[n] for n in kept_numbers}
        if blocks:
            selection = RowGroupSelection(cube, manifest, np.array(list(blocks)))
            found.append(_Candidate(selection, cube, blocks, is_cut))
    return found


def _leading(numbers: list[int], rows: Ids, count: int, is_backwards: bool) -> list[int]:
    """Return the first block, which may have no match, and enough others to have `count` rows."""
    in_order = numbers[::-1] if is_backwards else numbers
    enough = int(rows[in_order[1:]].cumsum().searchsorted(2 * count))  # some may be deleted
    return sorted(in_order[: enough + 2])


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
