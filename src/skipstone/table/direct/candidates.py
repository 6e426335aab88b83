"""Chooses the blocks that a direct lookup searches, by their statistics."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from skipstone.model.state.cube import Cube, CubeSet, Manifest
from skipstone.model.state.deletion_vectors import Ids
from skipstone.model.state.layout import Layout
from skipstone.model.state.snapshot import TableData
from skipstone.model.values.zone_maps import ZoneMap
from skipstone.plan.access_path import LayoutOption
from skipstone.plan.pruning.key_ranges import KeyRange, ZoneBounds
from skipstone.plan.pruning.zone_pruning import LoadManifest
from skipstone.table.direct.search import Search

_MAX_BLOCKS = 32  # besides one for each range that is searched
_MAX_SEARCHED_ROWS = 250_000  # of unsorted blocks, for each range
_NO_TAIL = CubeSet()


class Candidate(NamedTuple):
    """The blocks of one cube that may have a match.

    Attributes:
        blocks: By each one's number, the ranges of the first key that it overlaps.
        is_cut: Whether blocks were left out because the first rows are likely to lie in these.
    """

    cube: Cube
    manifest: Manifest
    blocks: dict[int, list[KeyRange]]
    is_cut: bool

    def searched_rows(self) -> int:
        """Count the rows of its blocks, once for each of their ranges."""
        rows = self.manifest.block_rows
        return sum(rows.item(number) * len(ranges) for number, ranges in self.blocks.items())


def layout_read(layout: Layout, table_data: TableData) -> LayoutOption:
    """Return a layout's cubes and its tail, with no block selected yet."""
    cubes, own = table_data.cubes(layout.id), table_data.own_cubes
    has_tail = own.end_row > cubes.end_row and layout.is_copy
    return LayoutOption(layout, cubes, own.tail(cubes.end_row) if has_tail else _NO_TAIL, [])


def candidates_of(
    read: LayoutOption, search: Search, load_manifest: LoadManifest
) -> list[Candidate] | None:
    """Return the blocks to search in each cube, or None if they are too many for a lookup."""
    ranges, found = search.key_ranges[0].ranges, []
    blocks_left, rows_left = _MAX_BLOCKS + len(ranges), _MAX_SEARCHED_ROWS * len(ranges)
    for cubes in (read.cubes, read.tail) if read.tail.cubes else (read.cubes,):
        for number, in_cube in _zones(cubes.zone_map, search, ranges).items():
            if not (cube := cubes.cubes[number]).files:
                continue
            candidate = _candidate(cube, load_manifest(cube), search, in_cube)
            if candidate is None or (blocks_left := blocks_left - len(candidate.blocks)) < 0:
                return None
            if not search.is_sorted and (rows_left := rows_left - candidate.searched_rows()) < 0:
                return None
            if candidate.blocks:
                found.append(candidate)
    return found


def _candidate(
    cube: Cube, manifest: Manifest, search: Search, ranges: Sequence[KeyRange]
) -> Candidate | None:
    """Return the cube's blocks that overlap the search, or None if too many of their rows do."""
    blocks = _zones(manifest.blocks, search, ranges)
    if len(blocks) > 2 and search.is_sorted and cube.layout_id == search.layout.id:
        numbers, rows = list(blocks), manifest.block_rows
        if search.first is not None:
            is_backwards = search.from_top != search.layout.keys[len(search.keys) - 1].descending
            leading = {n: blocks[n] for n in _leading(numbers, rows, search.first, is_backwards)}
            return Candidate(cube, manifest, leading, len(leading) < len(blocks))
        if len(search.key_ranges[0].ranges) == 1 and rows[numbers[1:-1]].sum() > search.max_rows:
            return None
    return Candidate(cube, manifest, blocks, False)


def _zones(zones: ZoneMap, search: Search, ranges: Sequence[KeyRange]) -> dict[int, list[KeyRange]]:
    """Return the zones that may have a match, each with its ranges of the first key."""
    found = ZoneBounds.of(zones, search.keys[0].column.id).assign(ranges)
    if len(found) > 1:
        later = zip(search.keys[1:], search.key_ranges[1:], strict=True)
        for column, wanted in (*later, *search.filters):
            if not wanted.nulls:
                kept = ZoneBounds.of(zones, column.column.id).assign(wanted.ranges)
                found = {at: own for at, own in found.items() if at in kept}
    return found


def _leading(numbers: list[int], rows: Ids, count: int, is_backwards: bool) -> list[int]:
    """Return the first block, which may have no match, and enough others to have `count` rows."""
    in_order = numbers[::-1] if is_backwards else numbers
    enough = int(rows[in_order[1:]].cumsum().searchsorted(2 * count))  # some may be deleted
    return sorted(in_order[: enough + 2])
