"""Zone map pruning: selects the cubes and blocks of a layout whose bounds allow a match.

A zone map has min/max statistics (bounds). A condition is tested against the bounds of the cubes,
and then against those of the blocks in each cube that is left. In a cube of very many blocks, there
is a level in between: groups of consecutive blocks.

The result is a `RowGroupSelection` for each cube, which also maps its blocks to files and rows.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from skipstone.model.state.cube import BLOCKS_PER_GROUP, Cube, CubeSet, DataFile, Manifest
from skipstone.model.values.zone_maps import UNKNOWN_STATS, Positions, ZoneMap
from skipstone.plan.pruning.pruning_predicates import PruningCondition

LoadManifest = Callable[[Cube], Manifest]

_SAMPLED_GROUPS = 2
_OFFSETS_IN_GROUP = np.arange(BLOCKS_PER_GROUP)
_FEW_BLOCKS = 32


class FileSelection(NamedTuple):
    """The blocks of one file from the first selected to the last, including any in between.

    `row_groups` maps each block's number in the file to the positions of its rows in the file.
    """

    file: DataFile
    row_groups: dict[int, range]

    @property
    def rows(self) -> range:
        return range(
            self.row_groups[min(self.row_groups)].start, self.row_groups[max(self.row_groups)].stop
        )


class RowGroupSelection(NamedTuple):
    """The blocks of one cube that a scan has to read.

    Attributes:
        blocks: Their numbers in the manifest, ascending.
        first_row: Only rows with this id or a higher one are wanted. A copy supplies the lower
            ones.
        scale: If above 1, the blocks are only a sample for costing, and stand for that many times
            as many. Such a selection must not be scanned.
        row_ranges: For some files, by number, the only row positions that need to be read.
    """

    cube: Cube
    manifest: Manifest
    blocks: Positions
    first_row: int = 0
    scale: float = 1.0
    row_ranges: Mapping[int, Sequence[range]] = MappingProxyType({})

    @property
    def wanted_from(self) -> int:
        """The first id to read if the cube's earlier ids are not wanted, and else 0.

        They are not wanted if a copy or a view already has the rows below some id. Only a cube that
        compaction has merged can straddle that id, and such a cube stores its ids.
        """
        return self.first_row if self.first_row > self.cube.first_row else 0

    def file_numbers(self) -> list[int]:
        """Return the numbers in the manifest of the files that have a selected block."""
        return list(dict.fromkeys(self.manifest.block_file[self.blocks].tolist()))

    def files(self) -> list[DataFile]:
        files = self.manifest.files
        return [files[number] for number in self.file_numbers()]

    def file_selections(self) -> list[FileSelection]:
        """Return a `FileSelection` for each file that has a selected block."""
        manifest, blocks = self.manifest, self.blocks.tolist()
        numbers = manifest.block_file[self.blocks].tolist()
        firsts = dict(zip(reversed(numbers), reversed(blocks), strict=True))
        selections = []
        for number, last in dict(zip(numbers, blocks, strict=True)).items():
            file, chosen = manifest.files[number], slice(firsts[number], last + 1)
            ends = (manifest.block_ends[chosen] - file.offset).tolist()
            rows = map(range, [ends[0] - int(manifest.block_rows[chosen.start]), *ends], ends)
            first_group = chosen.start - int(manifest.block_file.searchsorted(number))
            selections.append(FileSelection(file, dict(enumerate(rows, first_group))))
        return selections

    def blocks_within_files(self) -> dict[int, tuple[int, ...]]:
        """Like `by_file`, with the blocks numbered from 0 within each file."""
        found: dict[int, list[int]] = {}
        files, within = self.manifest.block_file, self.manifest.block_in_file
        for number, block in zip(
            files[self.blocks].tolist(), within[self.blocks].tolist(), strict=True
        ):
            found.setdefault(number, []).append(block)
        return {number: tuple(blocks) for number, blocks in found.items()}

    def by_file(self) -> dict[int, Positions]:
        """Return the selected blocks of each file, by the file's number."""
        numbers, firsts = np.unique(self.manifest.block_file[self.blocks], return_index=True)
        return dict(zip(numbers.tolist(), np.split(self.blocks, firsts[1:]), strict=False))

    def split_by_file(self) -> list[RowGroupSelection]:
        """Return a selection for each file, cut down to what a scan needs, to send to a worker."""
        cube = replace(
            self.cube,
            column_stats=dict.fromkeys(self.cube.column_stats, UNKNOWN_STATS),
            manifest=None,
        )
        manifest, found = self.manifest, []
        for number, blocks in self.by_file().items():
            first, end = manifest.block_file.searchsorted([number, number + 1]).tolist()
            rows, zones = manifest.block_rows[first:end], ZoneMap(end - first, _unknown)
            file_manifest = Manifest(
                [manifest.files[number]], zones, np.zeros_like(rows), rows, _unknown
            )
            row_ranges = {0: self.row_ranges[number]} if number in self.row_ranges else {}
            found.append(
                RowGroupSelection(
                    cube, file_manifest, blocks - first, self.first_row, 1.0, row_ranges
                )
            )
        return found

    def positions(self, number: int, blocks: Positions) -> list[range]:
        """Return the row positions, within the file of that number, of each of these blocks."""
        ends = self.manifest.block_ends[blocks] - self.manifest.files[number].offset
        return list(map(range, (ends - self.manifest.block_rows[blocks]).tolist(), ends.tolist()))

    def with_row_ranges(self) -> RowGroupSelection:
        """Return the selection with `row_ranges` for each file that is only partly selected.

        A scan needs them where DuckDB would not skip the other blocks by itself.
        """
        if len(self.blocks) == self.manifest.blocks.count:
            return self
        counts = np.bincount(self.manifest.block_file)
        row_ranges = {
            number: self.positions(number, blocks)
            for number, blocks in self.by_file().items()
            if len(blocks) < counts[number]
        }
        return self._replace(row_ranges={**row_ranges, **self.row_ranges})

    def rows(self) -> int:
        return _total(self.manifest.block_rows[self.blocks])

    def plain_bytes(self) -> int:
        """Return the size of the selected blocks before compression, or 0 if that is unknown."""
        sizes = self.manifest.block_plain_bytes
        return 0 if sizes is None else _total(sizes[self.blocks])

    def bytes(self, column_ids: tuple[int, ...]) -> int:
        """Return the stored size of these columns in the selected blocks."""
        sizes, blocks = self.manifest.block_bytes(column_ids), self.blocks
        return sizes.item(blocks.item()) if len(blocks) == 1 else _total(sizes[blocks])


def _unknown(_: object) -> Any:
    return None


def _total(values: np.ndarray) -> int:
    # For a few values, NumPy's call costs more than the sum.
    return int(sum(values.tolist()) if len(values) <= _FEW_BLOCKS else values.sum())


def select_blocks(
    cubes: CubeSet,
    condition: PruningCondition | None,
    load_manifest: LoadManifest,
    first_row: int = 0,
    sampled: bool = False,
) -> list[RowGroupSelection]:
    """Return the blocks of each cube that may have a row on which the condition holds.

    A cube's manifest is loaded only if the cube's own bounds allow a match.

    Args:
        first_row: The lowest row id that is wanted. It is only recorded in each selection.
        sampled: Whether a sample of a very large cube's blocks will do, as it does for costing.
    """
    survivors = cubes.cubes
    if condition is not None and survivors:
        matches = condition.may_match(cubes.zone_map).tolist()
        survivors = tuple(
            cube for cube, may_match in zip(survivors, matches, strict=True) if may_match
        )
    selections = []
    for cube in (cube for cube in survivors if cube.files):
        manifest = load_manifest(cube)
        blocks, scale = _matching_blocks(manifest, condition, sampled)
        if len(blocks) or scale > 1:
            selections.append(RowGroupSelection(cube, manifest, blocks, first_row, scale))
    return selections


def _matching_blocks(
    manifest: Manifest, condition: PruningCondition | None, sampled: bool
) -> tuple[Positions, float]:
    """Return the numbers of a cube's matching blocks, and the `scale` of that selection.

    If 10 groups may match and a sample will do, only the blocks of groups 2 and 7 of them are
    tested, and the scale is 5.
    """
    count = manifest.blocks.count
    if condition is None or count == 1:  # a cube's only block has the bounds of the cube
        return np.arange(count), 1.0
    if count <= 4 * BLOCKS_PER_GROUP:
        return condition.may_match(manifest.blocks).nonzero()[0], 1.0
    groups = condition.may_match(manifest.block_groups).nonzero()[0]
    scale = 1.0
    if sampled and len(groups) > _SAMPLED_GROUPS:
        scale = len(groups) / _SAMPLED_GROUPS
        groups = groups[((np.arange(_SAMPLED_GROUPS) + 0.5) * scale).astype(np.intp)]
    blocks = (groups[:, None] * BLOCKS_PER_GROUP + _OFFSETS_IN_GROUP).ravel()
    blocks = blocks[blocks < count]
    return blocks[condition.may_match(manifest.blocks.take(blocks))], scale
